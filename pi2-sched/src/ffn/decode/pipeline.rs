//! Running a pass on the workers. The first to arrive leads: it alone talks to the store, since
//! flash with one queue slows down when several cores use it, and it computes in between.
//!
//! ```text
//! leader:    while a cluster is unclaimed { step(); compute one that is ready, or else wait }
//! followers: while a cluster is unclaimed and the leader is there { compute one that is ready }
//! ```

use core::sync::atomic::Ordering::Relaxed;

use spin::mutex::SpinMutex;

use super::board::{Board, Claim};
use crate::error::Error;
use crate::workers::sync::AtomicBool;
use crate::workers::{Workers, lock};

/// The leader's side of a pass.
pub(super) trait Leader {
    /// Makes clusters ready where it can. Returns whether anything changed.
    fn step(&mut self) -> Result<bool, Error>;

    /// Is told whether the leader has nothing to compute.
    fn set_idle(&mut self, idle: bool);
}

/// Computes a cluster, and returns the worker's next claim if it has made one already.
pub(super) trait Compute<'b, 'a: 'b, T: 'a>:
    Fn(Claim<'b, 'a, T>) -> Result<Option<Claim<'b, 'a, T>>, Error> + Sync
{
}

impl<'b, 'a: 'b, T: 'a, F> Compute<'b, 'a, T> for F where
    F: Fn(Claim<'b, 'a, T>) -> Result<Option<Claim<'b, 'a, T>>, Error> + Sync
{
}

/// One broadcast, which lasts until nothing more can be done without waiting for the storage.
pub(super) fn run<'b, 'a, T: Send>(
    workers: &dyn Workers,
    board: &'b Board<'a, T>,
    leader: impl Leader + Send,
    compute: impl Compute<'b, 'a, T>,
) -> Result<(), Error> {
    /// Tells the followers that the leader has left, even by a driver's panic.
    struct Leaving<'a>(&'a AtomicBool);
    impl Drop for Leaving<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let (leader, outcome) = (SpinMutex::<_>::new(Some(leader)), SpinMutex::new(Ok(())));
    let left = AtomicBool::new(false);
    workers.broadcast(&|| {
        let leader = leader.try_lock().and_then(|mut leader| leader.take());
        let result = match leader {
            Some(leader) => {
                let _leaving = Leaving(&left);
                lead(workers, board, leader, &compute)
            }
            None => follow(workers, board, &left, &compute),
        };
        if result.is_err() {
            *lock(workers, &outcome) = result;
        }
    });
    outcome.into_inner()?;
    // Workers that do not pass a panic on.
    if board.is_broken() { Err(Error::Invalid("a worker panicked")) } else { Ok(()) }
}

fn lead<'b, 'a, T>(
    workers: &dyn Workers,
    board: &'b Board<'a, T>,
    mut leader: impl Leader,
    compute: &impl Compute<'b, 'a, T>,
) -> Result<(), Error> {
    let (mut round, mut next) = (0u32, None);
    while next.is_some() || board.is_open() {
        // A cluster that ends may free buffers or unblock its lane, so look before and after.
        let others_were_busy = next.is_some() || board.is_busy();
        let changed = leader.step()?;
        if let Some(claim) = next.take().or_else(|| board.claim()) {
            leader.set_idle(false);
            (next, round) = (compute(claim)?, 0);
        } else if !changed {
            leader.set_idle(true);
            if !others_were_busy && !board.is_busy() {
                break;
            }
            workers.relax(round);
            round = round.saturating_add(1);
        }
    }
    Ok(())
}

fn follow<'b, 'a, T>(
    workers: &dyn Workers,
    board: &'b Board<'a, T>,
    leader_left: &AtomicBool,
    compute: &impl Compute<'b, 'a, T>,
) -> Result<(), Error> {
    let (mut round, mut next) = (0u32, None);
    loop {
        if let Some(claim) = next.take().or_else(|| board.claim()) {
            (next, round) = (compute(claim)?, 0);
        } else if leader_left.load(Relaxed) || !board.is_open() {
            return Ok(());
        } else {
            workers.relax(round);
            round = round.saturating_add(1);
        }
    }
}
