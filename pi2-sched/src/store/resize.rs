//! Taking the cache's pages from the system, and giving them back.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use pi2_cache::Segment;
use pi2_io::Region;

use super::{Source, Store, TableId};
use crate::error::Error;
use crate::memory::List;
use crate::workers::{Workers, for_each};

/// Resizes a cache from any thread, also in the middle of a call: the answer to `onTrimMemory`. It
/// changes no result. Get one from [`Engine::cache_control`](crate::Engine::cache_control) or
/// [`Store::cache_control`].
#[derive(Clone, Debug)]
pub struct CacheControl(Weak<Memory>);

/// A store's arena, and the segments that lie in it.
pub(super) struct Memory {
    /// For each class, its blocks and then its units.
    segments: List<Segment<'static>>,
    /// Whether a resize has left something for the store to do.
    unsettled: AtomicBool,
    /// Locked by whoever resizes or reclaims.
    arena: Mutex<Region>,
}

impl Memory {
    pub fn new(arena: Region, segments: List<Segment<'static>>) -> Arc<Self> {
        Arc::new(Self { segments, unsettled: AtomicBool::new(false), arena: Mutex::new(arena) })
    }

    /// Gives each segment `share` of its slots, if there is one, and releases the pages of those
    /// that have retired. Returns their bytes.
    fn resize(&self, share: Option<f64>) -> u64 {
        let mut arena = self.arena.lock().unwrap_or_else(PoisonError::into_inner);
        let (base, mut released) = (arena.as_mut_ptr().addr(), 0);
        // Resident blocks lie in order of use already, and single units have to be sorted out.
        let ways = [Segment::resize, Segment::shrink].into_iter().cycle();
        for (segment, resize) in self.segments.iter().zip(ways) {
            let most = segment.shape().slots();
            let slots = share.map(|share| most.min((share * f64::from(most)) as u32));
            let resized = slots.is_some_and(|slots| resize(segment, slots).is_ok());
            let pinned = segment.reclaim(|_, bytes| {
                let start = bytes.as_ptr().addr() - base;
                released += arena.release(start..start + bytes.len()) as u64;
            });
            self.unsettled.fetch_or(resized || pinned > 0, Relaxed);
        }
        released
    }
}

impl CacheControl {
    /// Makes the cache `share` of the size that it was set up with, from 0 to 1, and returns the
    /// bytes given back to the system.
    ///
    /// Shrinking gives up the least used weights at once, except that those of a call in progress
    /// follow at the next call. After growing, the next call reads back the most used of what is
    /// missing. Once the engine is dropped this does nothing.
    pub fn resize(&self, share: f64) -> u64 {
        self.0.upgrade().map_or(0, |memory| memory.resize(Some(share)))
    }
}

impl<R: Source> Store<R> {
    /// A handle that resizes the cache from any thread.
    pub fn cache_control(&self) -> CacheControl {
        CacheControl(Arc::downgrade(&self.memory))
    }

    /// Has the `workers` fetch the pages of the slots that the next `count` misses of `table` will
    /// take, if those are new. Otherwise the one worker that submits reads would fault them all in.
    pub(crate) fn populate(&mut self, table: TableId, count: usize, workers: &dyn Workers) {
        /// A huge page, so that no two workers wait for one.
        const TASK: usize = 2 << 20;
        let entry = &self.cache.entries[table.0 as usize];
        let ((first, done), slot) =
            (&mut self.cache.populated[entry.class], entry.units.shape().slot_bytes());
        let taken = entry.units.len() as usize + self.reads.direct.count;
        // While a resize has the lock, the slots may be about to retire.
        let (true, Ok(arena)) = (taken + count > *done, self.memory.arena.try_lock()) else {
            return;
        };
        let end = (taken + count + (workers.count() * TASK).div_ceil(slot))
            .min(entry.units.capacity() as usize);
        let [start, stop] = [core::mem::replace(done, end), end].map(|at| *first + at * slot);
        let (base, arena) = (arena.as_mut_ptr().addr(), &*arena);
        let pages = if start < stop { start / TASK..stop.div_ceil(TASK) } else { 0..0 };
        for_each(workers, pages, |page| {
            arena.populate(start.max(page * TASK) - base..stop.min((page + 1) * TASK) - base);
        });
    }

    /// Finishes what a [`CacheControl`] began, if anything: it releases the slots that were leased
    /// then, and [starts warming](Self::start_warming) new ones. Call it between steps.
    ///
    /// # Errors
    /// As [`wait`](Self::wait). The next call tries again.
    pub fn settle(&mut self) -> Result<(), Error> {
        if !self.memory.unsettled.swap(false, Relaxed) {
            return Ok(());
        }
        self.collect();
        self.drop_hints();
        self.memory.resize(None);
        self.start_warming().inspect_err(|_| self.memory.unsettled.store(true, Relaxed))
    }
}
