//! Taking the cache's pages from the system, and giving them back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use pi2_cache::Segment;
use pi2_io::Region;

use super::layout::CLASSES;
use super::{Source, Store, TableId};
use crate::error::Error;
use crate::host::Reservation;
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
    /// For each class, how many slots for units were given pages ahead of their use.
    populated: [AtomicUsize; CLASSES],
    /// Whether a resize has left something for the store to do.
    unsettled: AtomicBool,
    /// Written by whoever resizes or reclaims, and read by whoever fetches pages.
    arena: RwLock<Region>,
}

impl Memory {
    pub fn new(arena: Region, segments: List<Segment<'static>>) -> Arc<Self> {
        Arc::new(Self {
            segments,
            populated: [const { AtomicUsize::new(0) }; _],
            unsettled: AtomicBool::new(false),
            arena: RwLock::new(arena),
        })
    }

    /// Keeps the slots that have no pages yet out of the default budget. The store holds the result,
    /// so that it ends even if this memory is leaked.
    pub fn reserve(self: &Arc<Self>) -> Reservation {
        let memory = Arc::downgrade(self);
        Reservation::new(move || memory.upgrade().map_or(0, |it| it.unfilled()))
    }

    fn unfilled(&self) -> u64 {
        let unfilled = |(index, segment): (usize, &Segment)| {
            let populated = self.populated(index).map_or(0, |it| it.load(Relaxed));
            let filled = populated.max(segment.len() as usize);
            (segment.capacity() as usize).saturating_sub(filled) * segment.shape().slot_bytes()
        };
        self.segments.iter().enumerate().map(unfilled).sum::<usize>() as u64
    }

    fn populated(&self, segment: usize) -> Option<&AtomicUsize> {
        (segment % 2 == 1).then(|| &self.populated[segment / 2])
    }

    /// Gives each segment `share` of its slots, if there is one, and releases the pages of those
    /// that have retired. Returns their bytes.
    fn resize(&self, share: Option<f64>) -> u64 {
        let mut arena = self.arena.write().unwrap_or_else(PoisonError::into_inner);
        let (base, mut released) = (arena.as_mut_ptr().addr(), 0);
        // Resident blocks lie in order of use already, and single units have to be sorted out.
        let ways = [Segment::resize, Segment::shrink].into_iter().cycle();
        for (index, (segment, resize)) in self.segments.iter().zip(ways).enumerate() {
            let most = segment.shape().slots();
            let slots = share.map(|share| most.min((share * f64::from(most)) as u32));
            let resized = slots.is_some_and(|slots| resize(segment, slots).is_ok());
            if let Some(populated) = self.populated(index) {
                populated.fetch_min(segment.capacity() as usize, Relaxed);
            }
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

    /// Has the `workers` fetch the pages of the slots that the missing units of `tables` will take, if those are
    /// new. Otherwise the one worker that submits reads would fault them all in.
    pub(crate) fn populate(
        &mut self,
        tables: impl Iterator<Item = TableId>,
        workers: &dyn Workers,
    ) {
        let mut counts = [0; CLASSES];
        for entry in tables.map(|table| &self.cache.entries[table.0 as usize]) {
            counts[entry.class] += (0..entry.table.units).filter(|&it| !entry.contains(it)).count();
        }
        for (class, count) in counts.into_iter().enumerate().filter(|it| it.1 > 0) {
            self.populate_class(class, count, workers);
        }
    }

    /// The same for the next `count` slots of a class.
    pub(super) fn populate_class(&mut self, class: usize, count: usize, workers: &dyn Workers) {
        /// A huge page, so that no two workers wait for one.
        const TASK: usize = 2 << 20;
        let (units, memory) = (self.cache.segments[2 * class + 1], &*self.memory);
        let (done, slot) = (&memory.populated[class], units.shape().slot_bytes());
        let entries = &self.cache.entries;
        let reading = self.reads.direct.iter().map(|it| entries[it.1.table.0 as usize].class);
        let wanted = units.len() as usize + reading.filter(|&it| it == class).count() + count;
        if wanted <= done.load(Relaxed) {
            return;
        }
        let end = (wanted + (workers.count() * TASK).div_ceil(slot)).min(units.capacity() as usize);
        let first = self.cache.first_slots[class];
        let (start, stop) = (first + done.swap(end, Relaxed) * slot, first + end * slot);
        let pages = if start < stop { start / TASK..stop.div_ceil(TASK) } else { 0..0 };
        for_each(workers, pages, |page| {
            // A resize waits for one page at most, and the slots that it retires get none.
            let Ok(arena) = memory.arena.try_read() else { return };
            let stop = stop.min(first + units.capacity() as usize * slot).min((page + 1) * TASK);
            let (base, start) = (arena.as_mut_ptr().addr(), start.max(page * TASK));
            arena.populate(start - base..stop.max(start) - base);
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

#[cfg(test)]
mod tests {
    use pi2_io::{Backend, FileStorage, Priority, Reader};

    use super::super::{Residency, Strided, Table};
    use super::*;
    use crate::workers::Inline;

    #[test]
    fn a_store_reserves_only_the_slots_that_have_no_pages_yet() {
        const UNIT: u64 = 1 << 16;
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(64 * UNIT).unwrap();
        let parts = [Strided { offset: 0, bytes: UNIT as _, stride: UNIT as _ }];
        let table = Table::ranges(64, &parts, Residency::Recent).unwrap();
        let storage = FileStorage::open(file.path(), Backend::Auto).unwrap();
        let reader = Reader::with_capacity(storage, 1 << 20).unwrap();
        let mut store = Store::with_budget(reader, &[table], 32 * UNIT).unwrap();
        let (memory, control) = (Arc::clone(&store.memory), store.cache_control());
        let (slots, slot) =
            (memory.segments[1].capacity(), memory.segments[1].shape().slot_bytes());
        let reserved = store._reservation.gauge();
        let unfilled = || (reserved() / slot as u64) as u32;
        assert!(slots > 16 && unfilled() == slots);

        let request = store.request(TableId(0), [3, 40], Priority::Demand).unwrap().unwrap();
        drop(store.wait(request, &Inline).unwrap());
        store.tick();
        assert_eq!(unfilled(), slots - 2);
        store.warm().unwrap();
        assert_eq!(unfilled(), 0);
        control.resize(0.5);
        assert_eq!(unfilled(), 0);
        control.resize(1.0);
        assert_eq!(unfilled(), slots - slots / 2);
        // `memory` outlives the store, as it would if it were leaked.
        drop(store);
        assert_eq!(unfilled(), 0);
    }
}
