//! Shrinking and regrowing under readers.
//!
//! A retired slot is simply a free slot at or above the capacity, which is never handed out.
//! Growing is therefore one store. To report a slot, `reclaim` takes it as any filler would, which
//! is what keeps a regrowth from handing it out meanwhile.

use core::ops::Range;

use crate::state::{RECLAIMED, State};
use crate::sync::Relaxed;
use crate::{Error, Segment};

impl Segment<'_> {
    /// Changes the capacity to `slots`, at any time and from any thread.
    ///
    /// A shrink retires the highest slots, whatever they hold: [`shrink`](Self::shrink) saves the
    /// hottest values first. Idle slots retire at once. The others take no new pins, and retire
    /// when their guards end. Call [`reclaim`](Self::reclaim) to learn which bytes have become free.
    ///
    /// # Errors
    ///
    /// [`Error::TooManySlots`] if the segment was built with fewer than `slots`.
    pub fn resize(&self, slots: u32) -> Result<(), Error> {
        let state = self.state;
        if slots > state.shape.slots() {
            return Err(Error::TooManySlots { slots, max: state.shape.slots() });
        }
        let before = state.capacity.swap(slots, Relaxed);
        for slot in slots..before {
            state.retire(state.owners[slot as usize].load(Relaxed), slot);
        }
        Ok(())
    }

    /// Reports the bytes that shrinking has freed, and returns how many slots are yet to retire.
    /// Call it again later until that is zero. It visits every slot above the capacity.
    ///
    /// `release` gets each run of adjacent freed slots, as a range of the data buffer and as the
    /// bytes themselves. It may discard their contents, with `madvise` for example: even if another
    /// thread regrows the segment, they are not handed out before it returns. A slot is reported
    /// once, and not again until a ticket has had it.
    ///
    /// ```
    /// # use pi2_cache::{Segment, Shape};
    /// let shape = Shape::new(100, 4, 4096)?;
    /// # let (mut metadata, mut data) = (vec![0; shape.metadata_bytes()], vec![0; shape.data_bytes()]);
    /// let cache = Segment::new(shape, &mut metadata, &mut data)?;
    /// let reader = cache.reserve(7).unwrap().publish(); // In the first slot.
    /// cache.resize(0)?;
    ///
    /// let mut freed = Vec::new();
    /// assert_eq!(cache.reclaim(|range, _bytes| freed.push(range)), 1);
    /// drop(reader);
    /// assert_eq!(cache.reclaim(|range, _bytes| freed.push(range)), 0);
    /// assert_eq!(freed, [4096..16384, 0..4096]);
    /// # Ok::<(), pi2_cache::Error>(())
    /// ```
    pub fn reclaim(&self, mut release: impl FnMut(Range<usize>, &mut [u8])) -> u32 {
        let state = self.state;
        let first = state.capacity();
        let mut run = Run { state, slots: first..first };
        let mut waiting = 0;
        for slot in first..state.shape.slots() {
            let owner = &state.owners[slot as usize];
            if slot < state.capacity() {
                // Regrown since we began.
            } else if !(state.free.take(slot) || state.evict(owner.load(Relaxed), slot)) {
                waiting += 1;
            } else if owner.load(Relaxed) == RECLAIMED {
                // That load was exact, as only a slot's holder writes its owner.
                state.free.put(slot);
            } else {
                run.slots.end += 1;
                continue;
            }
            run.report(&mut release);
            run = Run { state, slots: slot + 1..slot + 1 };
        }
        run.report(&mut release);
        waiting
    }
}

/// Adjacent slots that `reclaim` owns. Dropping it frees them, also if the callback panics.
struct Run<'m> {
    state: &'m State<'m>,
    slots: Range<u32>,
}

impl Run<'_> {
    fn report(self, release: &mut impl FnMut(Range<usize>, &mut [u8])) {
        if self.slots.is_empty() {
            return;
        }
        // SAFETY: the run owns these slots until it is dropped, and the callback cannot keep the
        // reference.
        let bytes = unsafe { &mut *self.state.bytes_mut(self.slots.clone()) };
        release(self.state.byte_range(self.slots.clone()), bytes);
        for slot in self.slots.clone() {
            self.state.owners[slot as usize].store(RECLAIMED, Relaxed);
        }
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.slots.clone().for_each(|slot| self.state.free.put(slot));
    }
}
