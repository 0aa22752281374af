//! Where workers claim the clusters that are ready, in a way that fixes the order of every sum.
//!
//! Floating-point sums depend on their order, and clusters become ready in any. So cluster `c`
//! belongs to lane `c % LANES`; a lane adds its clusters in order into a sum of its own, on
//! whichever worker is free; and the lanes' sums are added in order at the end.

use core::marker::PhantomData;
use core::num::NonZeroU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::workers::sync::{AtomicBool, AtomicU32};

pub(super) const LANES: usize = if cfg!(loom) { 2 } else { 16 };
/// Set in a lane's word while a worker has claimed the cluster that the rest of the word names.
const BUSY: u32 = 1 << 31;

/// For each lane, the next of its clusters to finish. They share one cache line, which a worker
/// then fetches once for each cluster.
#[repr(align(64))]
pub(super) struct Lanes([AtomicU32; LANES]);

impl Default for Lanes {
    fn default() -> Self {
        Self(core::array::from_fn(|lane| AtomicU32::new(lane as u32)))
    }
}

pub(super) struct Board<'a, T = f32> {
    lanes: &'a Lanes,
    /// For each cluster zero, or the tag that it became ready with.
    ready: &'a [AtomicU32],
    /// `len` values for each lane that has a cluster.
    sums: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
    /// Whether a claim has been dropped unfinished, so that its lane can never go on.
    broken: AtomicBool,
}

// SAFETY: a lane's sum is reached only through the `Claim` on that lane, or by the board's owner.
unsafe impl<T: Send> Sync for Board<'_, T> {}

/// The sole right to compute a cluster, and so to write its lane's sum. Dropping it unfinished, as
/// an error or a panic does, breaks the board off.
pub(super) struct Claim<'b, 'a, T = f32> {
    board: &'b Board<'a, T>,
    cluster: usize,
    pub tag: u32,
}

impl<'a, T> Board<'a, T> {
    /// `sums` has room for `len` values in each lane that has a cluster.
    pub fn new(
        lanes: &'a mut Lanes,
        ready: &'a [AtomicU32],
        sums: &'a mut [T],
        len: usize,
    ) -> Self {
        let sums = sums[..ready.len().min(LANES) * len].as_mut_ptr();
        Self { lanes, ready, sums, len, borrow: PhantomData, broken: AtomicBool::new(false) }
    }

    pub fn clusters(&self) -> usize {
        self.ready.len()
    }

    /// Says that all the cluster's bundles are in RAM. Release: pairs with `tag`.
    pub fn set_ready(&self, cluster: usize, tag: NonZeroU32) {
        self.ready[cluster].store(tag.get(), Release);
    }

    fn tag(&self, cluster: usize) -> Option<u32> {
        self.ready.get(cluster).map(|tag| tag.load(Acquire)).filter(|&tag| tag != 0)
    }

    /// Acquire: pairs with `finish`, so that whatever the cluster read may then be freed.
    pub fn is_done(&self, cluster: usize) -> bool {
        (self.lanes.0[cluster % LANES].load(Acquire) & !BUSY) as usize > cluster
    }

    pub fn is_busy(&self) -> bool {
        self.lanes.0.iter().any(|lane| lane.load(Relaxed) & BUSY != 0)
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// Whether any cluster is left to claim, now or later.
    pub fn is_open(&self) -> bool {
        let unclaimed =
            |word: u32| (word & !BUSY) as usize + if word & BUSY == 0 { 0 } else { LANES };
        !self.is_broken()
            && self.lanes.0.iter().any(|lane| unclaimed(lane.load(Relaxed)) < self.clusters())
    }

    /// Claims the earliest cluster that is ready and next in its lane.
    pub fn claim(&self) -> Option<Claim<'_, 'a, T>> {
        loop {
            // A busy lane's word is beyond every cluster.
            let words = self.lanes.0.iter().map(|lane| lane.load(Relaxed));
            let (next, tag) =
                words.filter_map(|next| Some((next, self.tag(next as usize)?))).min()?;
            // Acquire: takes the lane's sum over from the worker that had it last.
            let lane = &self.lanes.0[next as usize % LANES];
            if lane.compare_exchange(next, next | BUSY, Acquire, Relaxed).is_ok() {
                return Some(Claim { board: self, cluster: next as usize, tag });
            }
        }
    }

    /// Each lane's sum in turn, if every cluster is done.
    pub fn into_sums(self) -> Option<core::slice::Chunks<'a, T>> {
        let mut last = self.clusters().saturating_sub(LANES)..self.clusters();
        // SAFETY: these are all the sums, and no claim outlives a borrow of the board.
        let sums = unsafe { core::slice::from_raw_parts(self.sums, last.len() * self.len) };
        last.all(|cluster| self.is_done(cluster)).then(|| sums.chunks(self.len))
    }
}

impl<T> Claim<'_, '_, T> {
    pub fn cluster(&self) -> usize {
        self.cluster
    }

    /// The sum of the lane's earlier clusters. For the first it holds anything.
    pub fn sum(&mut self) -> &mut [T] {
        let Board { sums, len, .. } = *self.board;
        // SAFETY: the lane has a cluster and so a sum, which the claim makes this worker's alone.
        unsafe { core::slice::from_raw_parts_mut(sums.add(self.cluster % LANES * len), len) }
    }

    /// The tag of the lane's next cluster, if that is ready.
    pub fn next_tag(&self) -> Option<u32> {
        self.board.tag(self.cluster + LANES)
    }

    /// Finishes the cluster and goes on to the lane's next, whose `tag` has been seen. Nobody else is
    /// told, so the finished one counts as done only with the next.
    pub fn keep_lane(mut self, tag: u32) -> Self {
        debug_assert_eq!(self.next_tag(), Some(tag));
        (self.cluster, self.tag) = (self.cluster + LANES, tag);
        self
    }

    /// Release: hands the sum to the lane's next worker.
    pub fn finish(self) {
        self.board.lanes.0[self.cluster % LANES].store((self.cluster + LANES) as u32, Release);
        core::mem::forget(self);
    }
}

impl<T> Drop for Claim<'_, '_, T> {
    fn drop(&mut self) {
        self.board.broken.store(true, Relaxed);
    }
}

#[cfg(all(test, loom))]
#[path = "../../../tests/loom/board.rs"]
mod loom;
