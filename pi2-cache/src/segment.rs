//! The handle, and the path of a lookup.

use core::fmt;

use crate::entry::{Entry, Status};
use crate::policy::{clamp, clamp_uses};
use crate::state::State;
use crate::sync::Relaxed;
use crate::{Error, Pinned, Shape, Ticket};

/// The answer to [`Segment::lookup`] or [`Segment::claim`].
#[derive(Debug)]
#[must_use = "dropping the answer unpins a hit and aborts a fill"]
pub enum Lookup<'m> {
    /// The value is cached.
    Hit(Pinned<'m>),
    /// The value is not cached, and a slot has been set aside for the caller to fill.
    Fill(Ticket<'m>),
    /// Another ticket is filling it. Ask again later with [`Segment::get`], or do without the cache.
    Pending,
    /// There is no slot for this key now: use the value without caching it.
    ///
    /// Usually the key is not hot enough to displace another. This is also the answer when the
    /// slots examined are all in use, when the key is out of range, when its slot is retiring, and
    /// when it has 253 pins, the most that can be counted.
    Full,
}

/// A cache of equal slots, keyed by the integers `0..keys`.
///
/// This is only a handle: the state lives in the two buffers given to [`Segment::new`]. Copy it
/// freely, also to other threads. No method waits, allocates or panics.
#[derive(Clone, Copy)]
pub struct Segment<'m> {
    pub(crate) state: &'m State<'m>,
}

impl<'m> Segment<'m> {
    /// Builds an empty segment. Both buffers may have any alignment and any contents.
    ///
    /// Slot `n` starts at byte `n * slot_bytes` of `data`, so the slots are as aligned as that
    /// buffer and the slot size make them. Of the segment's own methods, only
    /// [`shrink`](Self::shrink) reads or writes `data`.
    ///
    /// # Errors
    ///
    /// [`Error::MetadataTooSmall`] or [`Error::DataTooSmall`] if a buffer is shorter than `shape`
    /// says.
    pub fn new(shape: Shape, metadata: &'m mut [u8], data: &'m mut [u8]) -> Result<Self, Error> {
        State::build(shape, metadata, data).map(|state| Self { state })
    }

    /// Counts a use of `key`, and pins its value or offers a slot for it.
    ///
    /// A miss takes the lowest free slot. If there is none, it evicts an idle key that the
    /// [`Policy`](crate::Policy) values less than `key`.
    ///
    /// Lookups are also the policy's clock, so there is nothing to tick: look a key up once for
    /// each use, and poll with [`get`](Self::get).
    #[inline]
    pub fn lookup(&self, key: u32) -> Lookup<'m> {
        if self.state.recent().is_some() {
            return self.touch_and_claim(key);
        }
        let Some(pair) = self.state.pair(key) else { return Lookup::Full };
        let (entry, heat) = (pair.entry(key), self.state.frequent.count(pair, key));
        match entry.pin(self.capacity()) {
            Ok(slot) => Lookup::Hit(Pinned::adopt(self.state, key, slot)),
            Err(_) => self.frequent_miss(key, entry, heat),
        }
    }

    // These two are out of line, so that the inlined hit stays short.
    fn touch_and_claim(&self, key: u32) -> Lookup<'m> {
        self.touch(key, 1.0);
        self.claim(key, 0.0)
    }

    fn frequent_miss(&self, key: u32, entry: &Entry, heat: u32) -> Lookup<'m> {
        self.pin_or_offer(key, entry, || self.state.frequent_victim(key, heat))
    }

    /// Counts `uses` of `key` and advances the policy's time, without pinning or evicting.
    ///
    /// Touch all the keys that are needed together before you [`claim`](Self::claim) any, so that
    /// one's miss does not evict another. `uses` is clamped to between 0 and 1,024, NaN counts as 0,
    /// and a key out of range is ignored.
    pub fn touch(&self, key: u32, uses: f32) {
        let state = self.state;
        if key < state.shape.keys() {
            match state.recent() {
                None => state.frequent.touch(key, clamp_uses(uses)),
                Some(recent) => recent.touch(key, clamp_uses(uses)),
            }
        }
    }

    /// A [`lookup`](Self::lookup) that counts nothing. A miss is judged as if `key` had just had
    /// `expected_uses` more uses: pass 0 after a [`touch`](Self::touch), and 1 to read ahead.
    pub fn claim(&self, key: u32, expected_uses: f32) -> Lookup<'m> {
        let (state, uses) = (self.state, clamp_uses(expected_uses));
        let Some(entry) = state.entry(key).filter(|_| key < state.shape.keys()) else {
            return Lookup::Full;
        };
        if let Some(recent) = state.recent() {
            recent.claim(key, uses);
        }
        self.pin_or_offer(key, entry, || match state.recent() {
            None => state.frequent_victim(key, state.frequent.expected(key, uses)),
            Some(recent) => {
                let sample = state.idle(recent.sample(key, self.capacity())).map(|(key, _)| key);
                recent.victim((key, uses), sample, |key| state.idle_slot(key))
            }
        })
    }

    /// Pins `key`, or if it has no slot offers a free one, or that of the key which `victim` names.
    fn pin_or_offer(
        &self,
        key: u32,
        entry: &Entry,
        victim: impl FnOnce() -> Option<(u32, u32)>,
    ) -> Lookup<'m> {
        let state = self.state;
        if self.needs_slot(key, entry)
            && let Some(slot) = state.take_free().or_else(|| state.take_from(victim()?))
            && let Some(ticket) = Ticket::claim(state, key, slot)
        {
            return Lookup::Fill(ticket);
        }
        // Another thread may have begun or even finished a fill meanwhile.
        match entry.pin(self.capacity()) {
            Ok(slot) => Lookup::Hit(Pinned::adopt(state, key, slot)),
            Err(Status::Filling { .. }) => Lookup::Pending,
            Err(_) => Lookup::Full,
        }
    }

    /// Whether `key` is in range and has no slot. If it is idle in a retiring slot, it is evicted first.
    fn needs_slot(&self, key: u32, entry: &Entry) -> bool {
        match entry.status() {
            Status::Ready { slot, pins: 0 } if slot >= self.capacity() => {
                self.state.retire(key, slot);
                entry.status() == Status::Absent
            }
            status => status == Status::Absent && key < self.state.shape.keys(),
        }
    }

    /// Pins the value of `key` if it is cached, without counting a use or evicting. As with
    /// [`Lookup::Full`], a value that is retiring or has 253 pins takes no new one.
    #[inline]
    pub fn get(&self, key: u32) -> Option<Pinned<'m>> {
        let slot = self.state.entry(key)?.pin(self.capacity()).ok()?;
        Some(Pinned::adopt(self.state, key, slot))
    }

    /// Whether `key` is cached at this moment, without counting a use or pinning.
    #[inline]
    pub fn contains(&self, key: u32) -> bool {
        let status = self.state.entry(key).map(Entry::status);
        matches!(status, Some(Status::Ready { slot, .. }) if slot < self.capacity())
    }

    /// Sets the lowest free slot aside for `key`, without counting a use or evicting. This is for
    /// warming: in a new segment, consecutive calls give adjacent slots.
    ///
    /// Returns `None` if no slot is free, or the key is cached, being filled or out of range.
    pub fn reserve(&self, key: u32) -> Option<Ticket<'m>> {
        if !self.needs_slot(key, self.state.entry(key)?) {
            return None;
        }
        Ticket::claim(self.state, key, self.state.take_free()?)
    }

    /// Tells the policy the probability that one step (a token) uses `key`, in place of what it
    /// had counted. Lookups then pull the estimate toward what really happens.
    ///
    /// Seed all keys, also those that are not warmed, and before the first lookup if you can: the
    /// sum of the shares tells the policy how many lookups make a step. `share` is clamped to
    /// between 0 and 1, NaN counts as 0, and a key out of range is ignored.
    pub fn seed(&self, key: u32, share: f32) {
        if key < self.state.shape.keys() {
            match self.state.recent() {
                None => self.state.frequent.seed(key, share),
                Some(recent) => recent.seed(key, clamp(share, 1.0)),
            }
        }
    }

    /// The policy's estimate of the probability that a step uses `key`, from 0 to 1. Give it to
    /// [`seed`](Self::seed) in a later run to carry on from here. It is 0 for a key out of range.
    pub fn heat(&self, key: u32) -> f32 {
        if key < self.state.shape.keys() { self.state.heat(key) } else { 0.0 }
    }

    /// The shape that the segment was built with.
    pub fn shape(&self) -> Shape {
        self.state.shape
    }

    /// The number of slots that may be filled: the shape's, or what it was last resized to.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.state.capacity()
    }

    /// The number of published values. After a shrink it includes those still pinned in retiring
    /// slots.
    pub fn len(&self) -> u32 {
        self.state.len.load(Relaxed)
    }

    /// Whether no value is published.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of slots held by a [`Pinned`] or a [`Ticket`], for finding leaks. It visits every
    /// slot, and is exact when no other call is running.
    pub fn in_use(&self) -> u32 {
        (0..self.state.shape.slots()).filter(|&slot| self.state.is_held(slot)).count() as u32
    }
}

impl fmt::Debug for Segment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segment")
            .field("shape", &self.shape())
            .field("capacity", &self.capacity())
            .field("len", &self.len())
            .finish()
    }
}
