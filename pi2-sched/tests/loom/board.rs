//! The board and the pipeline under every interleaving. `.ci/sanitizers loom` runs these.

use core::num::NonZeroU32;

use loom::cell::UnsafeCell;
use loom::thread;

use super::{Board, Claim, LANES, Lanes};
use crate::error::Error;
use crate::ffn::decode::pipeline::{Leader, run};
use crate::workers::Workers;
use crate::workers::sync::AtomicU32;

const CLUSTERS: usize = 2 * LANES;

/// Memory whose every access loom checks for a race.
struct Cell<T>(UnsafeCell<T>);

// SAFETY: loom fails the test if two threads ever reach it at once.
unsafe impl<T: Send> Sync for Cell<T> {}

impl<T> Cell<T> {
    fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: as above.
        self.0.with_mut(|value| action(unsafe { &mut *value }))
    }
}

struct Two;

impl Workers for Two {
    fn count(&self) -> usize {
        2
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        // SAFETY: the thread is joined before the job's borrow ends.
        let job: &'static (dyn Fn() + Sync) = unsafe { core::mem::transmute(job) };
        let other = thread::spawn(job);
        job();
        other.join().unwrap();
    }

    fn relax(&self, _: u32) {
        thread::yield_now();
    }
}

/// Lends each cluster its weights, the last first, and takes back those of clusters that are done.
struct Lender<'a> {
    board: &'a Board<'a, Cell<Vec<usize>>>,
    weights: &'a [Cell<Option<usize>>],
    left: usize,
}

impl Leader for Lender<'_> {
    fn step(&mut self) -> Result<bool, Error> {
        for cluster in (self.left..CLUSTERS).filter(|&cluster| self.board.is_done(cluster)) {
            self.weights[cluster].with(|weights| *weights = None);
        }
        let Some(cluster) = self.left.checked_sub(1) else { return Ok(false) };
        self.weights[cluster].with(|weights| *weights = Some(cluster));
        self.board.set_ready(cluster, NonZeroU32::MIN);
        self.left = cluster;
        Ok(true)
    }

    fn set_idle(&mut self, _: bool) {}
}

/// Runs a pass in which the cluster `failing` gives an error, and returns each lane's clusters.
fn pass(failing: usize, keeps_lanes: bool) -> Result<Vec<Vec<usize>>, Error> {
    let (mut lanes, ready) = (Lanes::default(), [(); CLUSTERS].map(|()| AtomicU32::new(0)));
    let mut sums = [(); LANES].map(|()| Cell(UnsafeCell::new(vec![])));
    let weights = [(); CLUSTERS].map(|()| Cell(UnsafeCell::new(None)));
    let board = Board::new(&mut lanes, &ready, &mut sums, 1);
    let lender = Lender { board: &board, weights: &weights, left: CLUSTERS };
    run(&Two, &board, lender, |mut claim: Claim<_>| {
        let cluster = weights[claim.cluster()].with(|weights| weights.unwrap());
        if cluster == failing {
            return Err(Error::NoBanks);
        }
        claim.sum()[0].with(|sum| sum.push(cluster));
        Ok(match claim.next_tag().filter(|_| keeps_lanes) {
            Some(tag) => Some(claim.keep_lane(tag)),
            None => {
                claim.finish();
                None
            }
        })
    })?;
    Ok(board.into_sums().unwrap().map(|sum| sum[0].with(|it| it.clone())).collect())
}

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(2), 100_000);
    builder.check(check);
}

#[test]
fn each_lane_adds_its_clusters_once_and_in_order() {
    for keeps_lanes in [false, true] {
        model(move || assert_eq!(pass(CLUSTERS, keeps_lanes), Ok(vec![vec![0, 2], vec![1, 3]])));
    }
}

#[test]
fn a_failure_on_either_worker_ends_the_pass() {
    model(|| assert_eq!(pass(0, false), Err(Error::NoBanks)));
}
