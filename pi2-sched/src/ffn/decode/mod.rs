//! The decode path: clusters of selected neurons, each computed as soon as its weights are there.
//!
//! A cluster passes through five stages, with no barrier between them:
//!
//! | Stage | Where |
//! |---|---|
//! | predict | [`select`] picks each token's neurons and cuts their union into clusters |
//! | read gate | [`fetch`] looks them up and submits every miss |
//! | compute gate | [`fetch`], for a bundle of which only the head was read |
//! | read up and down | [`fetch`] again, if that gate fired |
//! | compute up and down | [`board`], on any worker, fused with the gate |
//!
//! The first worker to arrive leads: it alone talks to the storage, and computes in between.

mod board;
mod fetch;
mod select;

use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Poll;

use pi2_io::{Clock, Storage};

use self::board::{Board, Shared};
pub(crate) use self::fetch::BATCH;
use self::fetch::Fetcher;
pub(crate) use self::select::Pick;
use self::select::{Divert, Selector};
use crate::error::Error;
use crate::ffn::Stage;
use crate::ffn::job::{Io, Job};
use crate::ffn::model::{Bank, CLUSTER};
use crate::memory::Arena;
use crate::plan::Footprint;
use crate::workers::Lock;

/// Tokens that share one pass over their neurons. Longer batches take several.
pub(crate) const GROUP: usize = 8;

/// The share of the selections outside the hot segment that a prefetch looks for.
pub(crate) const COVERED: f32 = 0.875;

pub(crate) struct Decode {
    selector: Selector,
    shared: Shared,
    fetcher: Fetcher,
    /// The first token of the group in hand, and whether its neurons have been selected.
    first: usize,
    selected: bool,
}

impl Decode {
    pub fn carve(arena: &mut Arena, footprint: &Footprint) -> Self {
        let (extents, tokens) = (&footprint.extents, footprint.config.max_batch.min(GROUP));
        let shared = Shared::carve(arena, extents, tokens);
        let (selector, fetcher) =
            (Selector::carve(arena, extents, tokens), Fetcher::carve(arena, extents));
        Self { selector, shared, fetcher, first: 0, selected: false }
    }

    /// Room for a float for each neuron of a bank, while no call is running.
    pub fn scratch(&mut self) -> &mut [f32] {
        self.selector.scratch()
    }

    /// Forgets the call, and its pins and tickets. Its reads are the caller's to release.
    pub fn reset(&mut self) {
        if self.selected {
            self.shared.drop_holds();
        }
        (self.first, self.selected) = (0, false);
    }

    /// Writes `out` until the layer is done or every remaining cluster waits for a read.
    pub fn poll<S: Storage + Send, C: Clock + Send>(
        &mut self,
        job: &Job,
        io: &mut Io<S, C>,
        out: &mut [f32],
    ) -> Result<Poll<()>, Error> {
        while self.first < job.tokens {
            let tokens = self.first..job.tokens.min(self.first + GROUP);
            if !self.selected {
                self.select(job, io, &mut |_, _| Ok(0))?;
            }

            let board = self.shared.board(job, &self.selector, tokens.clone());
            run(&board, &mut self.fetcher, io)?;
            if !board.is_finished() {
                return Ok(Poll::Pending);
            }
            io.end_wait();
            self.fetcher.retire(&board, io);
            board.sum(&mut out[tokens.start * job.width..tokens.end * job.width]);
            (self.first, self.selected) = (tokens.end, false);
        }
        Ok(Poll::Ready(()))
    }

    /// Selects the next group's neurons, and forms clusters of those that `divert` leaves.
    pub fn select<S: Storage, C: Clock>(
        &mut self,
        job: &Job,
        io: &mut Io<S, C>,
        divert: Divert,
    ) -> Result<(), Error> {
        let (tokens, started) = (self.first..job.tokens.min(self.first + GROUP), io.reader.now());
        let alone = tokens.len() == 1;
        let (neurons, selected) = self.selector.pick(job, tokens, |bank| 0..bank.info.neurons)?;
        io.stats.neurons += neurons;
        io.stats.selected += selected;
        io.record(Stage::Predict, started);
        self.selector.cluster(job, alone, divert)?;
        self.shared.begin(self.selector.clusters().len());
        self.fetcher.begin();
        self.selected = true;
        Ok(())
    }

    /// Queues reads of what the first tokens of `job` would miss, into at most half of the buffers.
    pub fn prefetch<S: Storage, C: Clock>(
        &mut self,
        job: &Job,
        io: &mut Io<S, C>,
    ) -> Result<(), Error> {
        let started = io.reader.now();
        self.selector.pick(job, 0..job.tokens.min(GROUP), |bank| worth_guessing(job, bank))?;
        io.record(Stage::Predict, started);
        for (expert, pick) in self.selector.picked(job) {
            let (bank, neuron) = (&job.banks[expert], pick.neuron());
            if neuron < bank.hot || job.cache.cold.contains(bank.cold_key(neuron)) {
                continue;
            }
            let roomy = io.reader.available() > io.reader.capacity() / 2;
            if !(roomy && io.ahead.push(io.reader, bank.records.range(neuron))) {
                break;
            }
            io.stats.prefetched += 1;
        }
        Ok(())
    }
}

/// The neurons that a prefetch runs the predictor for. Past the hot ones, a short run has most of
/// the misses. The others are read on demand, which keeps the device busy during the FFN as well.
fn worth_guessing(job: &Job, bank: &Bank) -> Range<usize> {
    // A share is of all the scores.
    if bank.info.max_share < 1.0 {
        return 0..bank.info.neurons;
    }
    let heats = (bank.hot / CLUSTER..bank.clusters()).map(|cluster| job.cache.heat(bank, cluster));
    let mut left = COVERED * heats.clone().sum::<f32>();
    let needed = |heat: &f32| {
        let was = left;
        left -= heat;
        was >= 0.0
    };
    bank.hot..bank.info.neurons.min(bank.hot + CLUSTER * heats.take_while(needed).count())
}

/// One broadcast, which lasts until nothing more can be done without waiting.
fn run<S: Storage + Send, C: Clock + Send>(
    board: &Board,
    fetcher: &mut Fetcher,
    io: &mut Io<S, C>,
) -> Result<(), Error> {
    /// Sends the others home when the leader leaves, even by a driver's panic.
    struct Dismiss<'a>(&'a AtomicBool);
    impl Drop for Dismiss<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let workers = board.job.workers;
    let (led, dismissed) = (AtomicBool::new(false), AtomicBool::new(false));
    let (leader, outcome) = (Lock::new((fetcher, io)), Lock::new(Ok(())));
    workers.broadcast(&|| {
        let result = if led.swap(true, Relaxed) {
            follow(board, &dismissed)
        } else {
            let _dismiss = Dismiss(&dismissed);
            leader.with(workers, |(fetcher, io)| lead(board, fetcher, io))
        };
        if result.is_err() {
            outcome.with(workers, |outcome| *outcome = result);
        }
    });
    outcome.into_inner()
}

fn lead<S: Storage, C: Clock>(
    board: &Board,
    fetcher: &mut Fetcher,
    io: &mut Io<S, C>,
) -> Result<(), Error> {
    let (mut round, mut next) = (0u32, None);
    while next.is_some() || !board.is_all_claimed() {
        // A cluster that ends may free buffers or unblock its lane, so look before and after.
        let others_were_busy = next.is_some() || board.is_busy();
        let advanced = fetcher.step(board, io)?;
        if let Some(claim) = next.take().or_else(|| board.claim()) {
            io.end_wait();
            board.compute(claim, &mut next)?;
            round = 0;
        } else if !advanced {
            if fetcher.is_waiting() {
                io.begin_wait();
            }
            if !others_were_busy && !board.is_busy() {
                break;
            }
            board.job.workers.relax(round);
            round = round.saturating_add(1);
        }
    }
    Ok(())
}

fn follow(board: &Board, dismissed: &AtomicBool) -> Result<(), Error> {
    let (mut round, mut next) = (0u32, None);
    loop {
        if let Some(claim) = next.take().or_else(|| board.claim()) {
            board.compute(claim, &mut next)?;
            round = 0;
        } else if dismissed.load(Relaxed) || board.is_all_claimed() {
            return Ok(());
        } else {
            board.job.workers.relax(round);
            round = round.saturating_add(1);
        }
    }
}
