//! Where workers claim the clusters that are ready, and compute them.
//!
//! Floating-point sums depend on their order, and clusters become ready in any. So cluster `c`
//! belongs to lane `c % LANES`; a lane adds its clusters in order into a sum of its own, on
//! whichever worker is free; and the lanes' sums are added in order at the end.

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use pi2_cache::{Pinned, Ticket};

use super::select::{Pick, Selector};
use crate::error::Error;
use crate::ffn::job::Job;
use crate::ffn::model::{Bank, CLUSTER, SHARED_CLUSTER};
use crate::memory::Arena;
use crate::plan::footprint::Extents;
use crate::workers::Lock;

const LANES: usize = 16;
/// Set in a lane's word while a worker computes the cluster that the rest of the word names, and
/// any after it for which it keeps the lane.
const BUSY: u32 = 1 << 31;

/// The most clusters that can hold cold bundles at once.
pub(super) fn window(extents: &Extents) -> u64 {
    extents.layer_clusters.min(if cfg!(target_pointer_width = "64") { 256 } else { 8 })
}

/// Where a cluster has one of its cold bundles.
#[derive(Default)]
pub(super) enum Hold {
    /// Nowhere: the neuron is hot, or its gate is known not to fire.
    #[default]
    Nothing,
    Cached(Pinned<'static>),
    /// On flash, with the slot that the cache has offered it.
    Missing(Option<Ticket<'static>>),
    Landed(InBuffer, Option<Ticket<'static>>),
}

/// A verified bundle in the read buffers.
pub(super) struct InBuffer(NonNull<[u8]>);

// SAFETY: it is only ever read.
unsafe impl Send for InBuffer {}

impl InBuffer {
    /// # Safety
    /// The bytes stay valid and unwritten until this value's cluster is done or abandoned.
    pub unsafe fn new(bundle: &[u8]) -> Self {
        Self(bundle.into())
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the promise of `new`. Holds are dropped when their cluster ends.
        unsafe { self.0.as_ref() }
    }
}

pub(super) type Holds = [Hold; SHARED_CLUSTER];

fn no_holds() -> Lock<Holds> {
    Lock::new(core::array::from_fn(|_| Hold::Nothing))
}

/// For each lane, the next of its clusters to finish. They share one cache line, which a worker
/// then fetches once for each cluster.
#[derive(Default)]
#[repr(align(64))]
struct Lanes([AtomicU32; LANES]);

/// What the workers share, kept between polls.
pub(super) struct Shared {
    lanes: Lanes,
    sums: &'static mut [f32],
    ready: &'static mut [AtomicBool],
    holds: &'static mut [Lock<Holds>],
}

impl Shared {
    pub fn carve(arena: &mut Arena, extents: &Extents, tokens: usize) -> Self {
        let lanes = extents.layer_clusters.min(LANES as u64);
        Self {
            lanes: Lanes::default(),
            sums: arena.plain(lanes * (tokens * extents.width) as u64),
            ready: arena.filled(extents.layer_clusters, AtomicBool::default),
            holds: arena.filled(window(extents), no_holds),
        }
    }

    pub fn begin(&mut self, clusters: usize) {
        self.lanes = Lanes(core::array::from_fn(|lane| AtomicU32::new(lane as u32)));
        self.ready[..clusters].fill_with(AtomicBool::default);
    }

    pub fn drop_holds(&mut self) {
        self.holds.fill_with(no_holds);
    }

    pub fn board<'a>(
        &'a mut self,
        job: &'a Job,
        selector: &'a Selector,
        tokens: Range<usize>,
    ) -> Board<'a> {
        let ready = &self.ready[..selector.clusters().len()];
        let sums = &mut self.sums[..ready.len().min(LANES) * tokens.len() * job.width];
        let sums =
            Sums { start: sums.as_mut_ptr(), len: tokens.len() * job.width, borrow: PhantomData };
        Board { job, selector, tokens, lanes: &self.lanes.0, sums, ready, holds: self.holds }
    }
}

/// A sum of `len` floats for each lane that has a cluster.
struct Sums<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a lane's sum is reached only through the `Claim` on that lane, or by the board's owner.
unsafe impl Sync for Sums<'_> {}

/// The sole right to compute a cluster, and so to write its lane's sum.
pub(super) struct Claim(usize);

pub(super) struct Board<'a> {
    pub job: &'a Job<'a>,
    selector: &'a Selector,
    /// The tokens of the call that make up this group.
    pub tokens: Range<usize>,
    lanes: &'a [AtomicU32; LANES],
    sums: Sums<'a>,
    ready: &'a [AtomicBool],
    holds: &'a [Lock<Holds>],
}

impl<'a> Board<'a> {
    pub fn clusters(&self) -> usize {
        self.ready.len()
    }

    pub fn cluster(&self, cluster: usize) -> (&'a Bank, &'a [Pick]) {
        let cluster = &self.selector.clusters()[cluster];
        (&self.job.banks[cluster.expert], self.selector.picks(cluster))
    }

    /// The holds of a cluster, which it shares with those a window before and after it.
    pub fn with_holds<R>(&self, cluster: usize, action: impl FnOnce(&mut Holds) -> R) -> R {
        self.holds[cluster % self.holds.len()].with(self.job.workers, action)
    }

    /// Says that all the cluster's bundles are in RAM.
    pub fn set_ready(&self, cluster: usize) {
        self.ready[cluster].store(true, Release);
    }

    fn is_ready(&self, cluster: usize) -> bool {
        self.ready.get(cluster).is_some_and(|ready| ready.load(Acquire))
    }

    pub fn is_done(&self, cluster: usize) -> bool {
        (self.lanes[cluster % LANES].load(Acquire) & !BUSY) as usize > cluster
    }

    pub fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| lane.load(Relaxed) & BUSY != 0)
    }

    pub fn is_all_claimed(&self) -> bool {
        let unclaimed =
            |word: u32| (word & !BUSY) as usize + if word & BUSY == 0 { 0 } else { LANES };
        self.lanes.iter().all(|lane| unclaimed(lane.load(Relaxed)) >= self.clusters())
    }

    pub fn is_finished(&self) -> bool {
        (self.clusters().saturating_sub(LANES)..self.clusters())
            .all(|cluster| self.is_done(cluster))
    }

    /// Claims the earliest cluster that is ready and next in its lane.
    pub fn claim(&self) -> Option<Claim> {
        loop {
            // A busy lane's word is beyond every cluster.
            let is_ready = |next: &u32| self.is_ready(*next as usize);
            let next = self.lanes.iter().map(|lane| lane.load(Relaxed)).filter(is_ready).min()?;
            // Acquires the lane's sum from the worker that had it last.
            if self.lanes[next as usize % LANES]
                .compare_exchange(next, next | BUSY, Acquire, Relaxed)
                .is_ok()
            {
                return Some(Claim(next as usize));
            }
        }
    }

    /// Adds a cluster's output to its lane's sum, and copies the bundles that the cache admitted.
    ///
    /// It may claim the worker's `next` cluster too: to keep the lane's sum in this core's cache, or
    /// to fetch that cluster from RAM meanwhile.
    pub fn compute(&self, Claim(cluster): Claim, next: &mut Option<Claim>) -> Result<(), Error> {
        // SAFETY: the lane has a cluster and so a sum, which the claim makes this worker's alone.
        let sums = unsafe {
            core::slice::from_raw_parts_mut(
                self.sums.start.add(cluster % LANES * self.sums.len),
                self.sums.len,
            )
        };
        if cluster < LANES {
            sums.fill(0.0);
        }
        let (bank, picks) = self.cluster(cluster);
        let mut keeps_lane = false;
        let outcome = if is_hot(bank, picks) {
            // The last lanes and clusters are left for whoever is free first.
            let spare = 2 * self.job.workers.count();
            keeps_lane = cluster % LANES + spare < LANES && self.is_ready(cluster + LANES);
            if keeps_lane {
                *next = Some(Claim(cluster + LANES));
            } else if cluster + spare < self.clusters() && self.streams(bank) {
                *next = self.claim();
            }
            let next = next.as_ref().and_then(|next| self.end_to_end(next.0));
            self.add(cluster, &[], next.unwrap_or_default(), sums)
        } else {
            self.with_holds(cluster, |holds| {
                let outcome = self.add(cluster, holds, &[], sums);
                for hold in &mut holds[..picks.len()] {
                    if let Hold::Landed(bundle, Some(mut slot)) = core::mem::take(hold) {
                        slot[..bundle.bytes().len()].copy_from_slice(bundle.bytes());
                        drop(slot.publish());
                    }
                }
                outcome
            })
        };
        if !keeps_lane {
            self.lanes[cluster % LANES].store((cluster + LANES) as u32, Release);
        }
        outcome
    }

    fn streams(&self, bank: &Bank) -> bool {
        self.tokens.len() == 1 && self.job.config.kernels.streams(bank.info.format)
    }

    /// The bundles of a cluster, if they begin a slot of the hot segment and follow each other.
    fn end_to_end(&self, cluster: usize) -> Option<&'a [u8]> {
        let (bank, picks) = self.cluster(cluster);
        let (first, last) = (picks.first()?.neuron(), picks.last()?.neuron());
        let whole = first % CLUSTER == 0 && last + 1 == first + picks.len();
        let slot = self.job.cache.pinned(bank, first / CLUSTER).filter(|_| whole)?;
        slot.get(..picks.len() * bank.info.format.bytes())
    }

    fn add(
        &self,
        cluster: usize,
        holds: &[Hold],
        next: &[u8],
        sums: &mut [f32],
    ) -> Result<(), Error> {
        let (job, expert) = (self.job, self.selector.clusters()[cluster].expert);
        let ((bank, picks), input) = (self.cluster(cluster), job.input()?);
        let (format, size) = (bank.info.format, bank.info.format.bytes());
        let streamed = (self.streams(bank)).then(|| self.end_to_end(cluster)).flatten();
        for (index, (token, sum)) in self.tokens.clone().zip(sums.chunks_mut(job.width)).enumerate()
        {
            let Some((taken, x)) = job.routing.get(expert, token).zip(input.token(token)) else {
                continue;
            };
            if let Some(bundles) = streamed {
                job.config.kernels.ffn_streamed(format, [bundles, next], x, taken.weight, sum)?;
                continue;
            }
            let (mut bundles, mut count): ([&[u8]; CLUSTER], _) = ([&[]; CLUSTER], 0);
            for (position, pick) in picks.iter().enumerate().filter(|it| it.1.is_for(index)) {
                let bundle = match holds.get(position) {
                    Some(Hold::Cached(slot)) => slot.get(..size),
                    Some(Hold::Landed(bundle, _)) => Some(bundle.bytes()),
                    _ => job.cache.hot_bundle(bank, pick.neuron()),
                };
                bundles[count] = bundle.unwrap_or_default();
                count += usize::from(bundle.is_some());
            }
            job.config.kernels.ffn(format, &bundles[..count], x, taken.weight, sum)?;
        }
        Ok(())
    }

    /// Adds the lanes' sums to `out`, once every cluster is done.
    pub fn sum(self, out: &mut [f32]) {
        let len = self.clusters().min(LANES) * self.sums.len;
        // SAFETY: these are all the sums, and no worker has a board that is owned.
        let sums = unsafe { core::slice::from_raw_parts(self.sums.start, len) };
        for sum in sums.chunks(self.sums.len) {
            out.iter_mut().zip(sum).for_each(|(out, value)| *out += value);
        }
    }
}

/// Whether a cluster lies wholly in the hot segment, and so needs no holds.
pub(super) fn is_hot(bank: &Bank, picks: &[Pick]) -> bool {
    picks.last().is_none_or(|pick| pick.neuron() < bank.hot)
}
