//! Shrinking that keeps the hottest values.
//!
//! ```text
//! find the rank of the coldest idle value that will fit
//! for each idle value of that rank or more in a retiring slot:
//!     take a free slot that stays, or else the next one whose value ranks lower
//!     pin the value, copy it there, and point its entry at the copy
//! resize
//! ```
//!
//! Readers go on hitting the original during the copy. Other threads may change heats and slots
//! meanwhile, which can only make the choice less exact.

use core::ops::Range;

use crate::state::State;
use crate::sync::Relaxed;
use crate::{Error, Pinned, Segment};

/// The low bits of a rank, which break ties between equal heats.
const TIE_BITS: u32 = 18;

impl Segment<'_> {
    /// As [`resize`](Self::resize), but first copies the hottest idle values out of the retiring
    /// slots, into free ones or over colder values. What is lost is then the least used, and among
    /// equals an even spread of the keys.
    ///
    /// A value that is pinned or being filled stays where it is, and retires if its slot does. The
    /// call visits each slot a few times, and copies each value at most once.
    ///
    /// # Errors
    ///
    /// [`Error::TooManySlots`] if the segment was built with fewer than `slots`.
    pub fn shrink(&self, slots: u32) -> Result<(), Error> {
        let retiring = slots..self.capacity();
        if !retiring.is_empty() {
            self.state.rescue(retiring);
        }
        self.resize(slots)
    }
}

impl State<'_> {
    fn rescue(&self, retiring: Range<u32>) {
        let staying = 0..retiring.start;
        let room = staying.clone().filter(|&slot| !self.is_held(slot)).count() as u32;
        let Some(cutoff) = self.nth_highest_rank(room, retiring.end) else { return };
        let mut victims = self
            .idle(staying)
            .filter(|&(key, slot)| self.rank(key) < cutoff && self.evict(key, slot));
        // A slot that we own, left over from a move that a reader got in the way of.
        let mut spare = None;
        for (key, _) in self.idle(retiring.clone()).filter(|&(key, _)| self.rank(key) >= cutoff) {
            let taken = (spare.take())
                .or_else(|| self.free.take_lowest(retiring.start))
                .or_else(|| victims.next().map(|(_, slot)| slot));
            let Some(to) = taken.and_then(|slot| self.unless_retired(slot)) else { break };
            spare = (!self.relocate(key, to)).then_some(to);
        }
        if let Some(slot) = spare {
            self.free.put(slot);
        }
    }

    /// Moves the value of `key` to the slot `to`, which the caller owns, and still owns if this
    /// returns false.
    fn relocate(&self, key: u32, to: u32) -> bool {
        let Some(entry) = self.entry(key) else { return false };
        let Ok(from) = entry.pin(self.capacity()) else { return false };
        // SAFETY: the pin keeps `from` unwritten, and `to` is ours, so it is another slot.
        unsafe { (*self.bytes_mut(to..to + 1)).copy_from_slice(&*self.bytes(from)) };
        self.owners[to as usize].store(key, Relaxed);
        let moved = entry.relocate(from, to);
        if moved {
            self.free.put(from);
        }
        drop(Pinned::adopt(self, key, if moved { to } else { from }));
        moved
    }

    /// Orders keys by heat. Multiples of the golden ratio break ties, as any threshold on them
    /// picks evenly from every run of keys.
    fn rank(&self, key: u32) -> u32 {
        let heat = (self.heat(key) * (u32::MAX >> TIE_BITS) as f32 + 0.5) as u32;
        heat << TIE_BITS | key.wrapping_mul(0x9e37_79b9) >> (u32::BITS - TIE_BITS)
    }

    /// The `n`th highest rank among the idle values in `0..slots`, or 0 if there are fewer. This is
    /// a radix selection, a byte at a time.
    fn nth_highest_rank(&self, n: u32, slots: u32) -> Option<u32> {
        let (mut higher, mut prefix) = (n.checked_sub(1)?, 0);
        for shift in [24, 16, 8, 0] {
            let mut counts = [0; 256];
            for digits in self.idle(0..slots).map(|(key, _)| self.rank(key) >> shift) {
                counts[digits as usize % 256] += u32::from(digits >> 8 == prefix);
            }
            let mut digit = 255;
            while digit > 0 && counts[digit] <= higher {
                (higher, digit) = (higher - counts[digit], digit - 1);
            }
            prefix = prefix << 8 | digit as u32;
        }
        Some(prefix)
    }
}
