//! What a segment keeps in the metadata buffer, and how slots change hands.
//!
//! At any moment a slot belongs to exactly one of: the free set; a published key, whose pins may
//! read it; or one thread, which took it from either of those and may write it. All the `unsafe`
//! that touches slots rests on this.

use core::ops::Range;
use core::ptr::{self, NonNull};

use crate::arena::{Arena, assert_unpadded};
use crate::entry::{Entry, Status};
use crate::free::FreeSet;
use crate::policy::{Clock, Frequent, History, Recent};
use crate::sync::{AtomicU32, Relaxed};
use crate::{Error, Policy, Shape};

/// All that is known about two neighbouring keys, together so that a hit touches one cache line.
pub(crate) struct Pair {
    entries: [Entry; 2],
    pub(crate) policy: AtomicU32,
}

impl Pair {
    #[inline]
    pub(crate) fn entry(&self, key: u32) -> &Entry {
        &self.entries[key as usize % 2]
    }
}

/// The owner of a slot that has been reported as freed and not handed out since. No key is this.
pub(crate) const RECLAIMED: u32 = u32::MAX;

/// `capacity`, `len` and `owners` are accessed Relaxed throughout. None of them grants a right to
/// a slot: only the entries and the free set do.
pub(crate) struct State<'m> {
    pub(crate) shape: Shape,
    data: Data,
    pairs: &'m [Pair],
    /// Slots from this one up are retired, or will be when their guards end.
    pub(crate) capacity: AtomicU32,
    /// The number of published keys.
    pub(crate) len: AtomicU32,
    /// The key that each slot was last handed to. That key's entry says whether it is still there.
    pub(crate) owners: &'m [AtomicU32],
    pub(crate) free: FreeSet<'m>,
    pub(crate) frequent: Frequent<'m>,
    /// The two parts of [`Self::recent`]. As one `Option`, `None` would leave bytes uninitialised.
    histories: &'m [History],
    clock: Option<&'m Clock>,
    #[cfg(loom)]
    shadows: &'m [crate::sync::Shadow],
}

assert_unpadded!(Pair: [u32; 2], u32);
assert_unpadded!(
    State: Shape, Data, &[Pair], u32, u32, &[u32], FreeSet, Frequent, &[History], Option<&Clock>
);

/// The start of the data buffer, which the state borrows exclusively for `'m`.
struct Data(NonNull<u8>);

// SAFETY: it stands for a `&mut [u8]`, which is Send.
unsafe impl Send for Data {}
// SAFETY: threads reach the bytes only by the rule of ownership at the top of this file.
unsafe impl Sync for Data {}

impl<'m> State<'m> {
    pub(crate) fn build(
        shape: Shape,
        metadata: &'m mut [u8],
        data: &'m mut [u8],
    ) -> Result<&'m Self, Error> {
        if data.len() < shape.data_bytes() {
            return Err(Error::DataTooSmall { needed: shape.data_bytes(), given: data.len() });
        }
        let (needed, given) = (shape.metadata_bytes(), metadata.len());
        let too_small = Error::MetadataTooSmall { needed, given };
        let metadata = metadata.get_mut(..needed).ok_or(too_small)?;
        Self::lay_out(shape, Arena(metadata), data).ok_or(too_small)
    }

    fn lay_out(shape: Shape, mut arena: Arena<'m>, data: &'m mut [u8]) -> Option<&'m Self> {
        let header = arena.uninit::<Self>(1)?.first_mut()?;
        #[cfg(loom)]
        let shadows = arena.filled(shape.slots(), |_| Default::default())?;
        let pairs = arena.filled(shape.pairs(), |pair| Pair {
            entries: [Entry::absent(), Entry::absent()],
            policy: AtomicU32::new(Frequent::initial_word(pair)),
        })?;
        let (histories, clock) = match shape.policy() {
            Policy::Frequent => (&[][..], None),
            Policy::Recent => (
                arena.filled(shape.keys(), |_| History::new())?,
                arena.filled(1, |_| Clock::new())?.first(),
            ),
        };
        let owners = arena.filled(shape.slots(), |_| AtomicU32::new(0))?;
        let free = arena.filled(FreeSet::words(shape.slots()), |_| AtomicU32::new(0))?;
        // The policy writes this often, so it goes last, away from the header that lookups read.
        let hand = arena.filled(1, |_| AtomicU32::new(0))?.first()?;
        Some(header.write(Self {
            shape,
            data: Data(NonNull::from(data).cast()),
            pairs,
            capacity: AtomicU32::new(shape.slots()),
            len: AtomicU32::new(0),
            owners,
            free: FreeSet::full(shape.slots(), free),
            frequent: Frequent::new(pairs, hand),
            histories,
            clock,
            #[cfg(loom)]
            shadows,
        }))
    }

    /// The policy, if the shape asks for it in place of `frequent`.
    #[inline]
    pub(crate) fn recent(&self) -> Option<Recent<'m>> {
        self.clock.map(|clock| Recent { keys: self.histories, clock })
    }

    #[inline]
    pub(crate) fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
    }

    /// The pair that holds `key`. With an odd number of keys this admits one key too many, which
    /// saves every hit a check. That key is never given a slot.
    #[inline]
    pub(crate) fn pair(&self, key: u32) -> Option<&'m Pair> {
        self.pairs.get(key as usize / 2)
    }

    #[inline]
    pub(crate) fn entry(&self, key: u32) -> Option<&'m Entry> {
        self.pair(key).map(|pair| pair.entry(key))
    }

    /// The key that `slot` was last handed to, and that key's status now.
    #[inline]
    pub(crate) fn last_owner(&self, slot: u32) -> Option<(u32, Status)> {
        let key = self.owners[slot as usize].load(Relaxed);
        Some((key, self.entry(key)?.status()))
    }

    /// Takes the lowest free slot that is not retired.
    pub(crate) fn take_free(&self) -> Option<u32> {
        self.free.take_lowest(self.capacity()).and_then(|slot| self.unless_retired(slot))
    }

    /// Whether a pin or a ticket holds `slot`.
    pub(crate) fn is_held(&self, slot: u32) -> bool {
        matches!(
            self.last_owner(slot),
            Some((_, Status::Filling { slot: at } | Status::Ready { slot: at, pins: 1.. })) if at == slot
        )
    }

    /// Those of `slots` that hold an unpinned value, as (key, slot).
    pub(crate) fn idle(
        &self,
        slots: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = (u32, u32)> {
        slots.filter_map(|slot| {
            let (key, status) = self.last_owner(slot)?;
            (status == Status::Ready { slot, pins: 0 }).then_some((key, slot))
        })
    }

    /// The slot of `key`, if that holds an unpinned value and is not retired.
    pub(crate) fn idle_slot(&self, key: u32) -> Option<u32> {
        match self.entry(key)?.status() {
            Status::Ready { slot, pins: 0 } if slot < self.capacity() => Some(slot),
            _ => None,
        }
    }

    /// The policy's estimate of the share of steps that use `key`, which must be in range.
    pub(crate) fn heat(&self, key: u32) -> f32 {
        self.recent().map_or_else(|| self.frequent.share(key), |recent| recent.heat(key))
    }

    /// The coldest idle key in a sample, and its slot, if `key` is worth more at `heat`.
    pub(crate) fn frequent_victim(&self, key: u32, heat: u32) -> Option<(u32, u32)> {
        if !Frequent::admits(heat, 0) {
            return None;
        }
        let sample = self.frequent.sample(key, self.capacity());
        // Most newcomers are too cold for every slot. Finding that out first takes no branch on a
        // slot's status, so the loads from RAM overlap.
        let owners = sample.clone().map(|slot| self.owners[slot as usize].load(Relaxed));
        let owners = owners.filter(|&owner| owner < self.shape.keys());
        if !Frequent::admits(heat, owners.map(|owner| self.frequent.heat(owner)).min()?) {
            return None;
        }
        let heats = self.idle(sample).map(|victim| (self.frequent.heat(victim.0), victim));
        let (coldest, victim) = heats.min_by_key(|&(heat, _)| heat)?;
        Frequent::admits(heat, coldest).then_some(victim)
    }

    /// Takes `slot` from `key`, if the key is there and idle and the slot is not retired.
    pub(crate) fn take_from(&self, (key, slot): (u32, u32)) -> Option<u32> {
        self.evict(key, slot).then(|| self.unless_retired(slot))?
    }

    /// Looks at the capacity again once `slot` is ours. If `reclaim` had the slot before us, taking
    /// it synchronised with that thread, so we see its capacity and leave the freed bytes alone.
    pub(crate) fn unless_retired(&self, slot: u32) -> Option<u32> {
        if slot < self.capacity() {
            return Some(slot);
        }
        self.free.put(slot);
        None
    }

    /// Takes `slot` from `key`, if the key is there and idle.
    pub(crate) fn evict(&self, key: u32, slot: u32) -> bool {
        let evicted = self.entry(key).is_some_and(|entry| entry.evict(slot));
        if evicted {
            self.len.fetch_sub(1, Relaxed);
        }
        evicted
    }

    /// Frees a retiring slot, if `key` is there and idle.
    #[cold]
    pub(crate) fn retire(&self, key: u32, slot: u32) {
        if self.evict(key, slot) {
            self.free.put(slot);
        }
    }

    /// Where a run of slots lies in the data buffer.
    #[inline]
    pub(crate) fn byte_range(&self, slots: Range<u32>) -> Range<usize> {
        let stride = self.shape.slot_bytes();
        slots.start as usize * stride..slots.end as usize * stride
    }

    /// The bytes of a slot, which its owner or the holder of a pin may read.
    #[inline]
    pub(crate) fn bytes(&self, slot: u32) -> *const [u8] {
        #[cfg(loom)]
        self.shadows[slot as usize].0.with(|_| ());
        self.pointer(slot..slot + 1)
    }

    /// The bytes of a run of slots, which only their owner may write.
    #[inline]
    pub(crate) fn bytes_mut(&self, slots: Range<u32>) -> *mut [u8] {
        #[cfg(loom)]
        slots.clone().for_each(|slot| self.shadows[slot as usize].0.with_mut(|_| ()));
        self.pointer(slots)
    }

    #[inline]
    fn pointer(&self, slots: Range<u32>) -> *mut [u8] {
        let range = self.byte_range(slots);
        ptr::slice_from_raw_parts_mut(self.data.0.as_ptr().wrapping_add(range.start), range.len())
    }
}
