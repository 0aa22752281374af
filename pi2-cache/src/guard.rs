//! The two ways to hold a slot: reading it and filling it.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};

use crate::state::State;
use crate::sync::Relaxed;

/// A cached value, which stays in place for as long as this guard lives. It derefs to the slot.
#[must_use = "the value may be evicted as soon as this is dropped"]
pub struct Pinned<'m> {
    state: &'m State<'m>,
    key: u32,
    slot: u32,
}

impl<'m> Pinned<'m> {
    /// Takes over a pin that the caller has put on the entry of `key`, which is in `slot`.
    #[inline]
    pub(crate) fn adopt(state: &'m State<'m>, key: u32, slot: u32) -> Self {
        Self { state, key, slot }
    }

    /// The key that this value belongs to.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The slot's number. Its bytes start at `slot * slot_bytes` in the data buffer.
    pub fn slot(&self) -> u32 {
        self.slot
    }
}

impl Deref for Pinned<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the slot is published, so nobody writes it, and our pin prevents its eviction.
        unsafe { &*self.state.bytes(self.slot) }
    }
}

impl Drop for Pinned<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(entry) = self.state.entry(self.key) {
            entry.unpin();
        }
        // If this misses a racing `resize`, the next lookup of the key or `reclaim` retires it.
        if self.slot >= self.state.capacity() {
            self.state.retire(self.key, self.slot);
        }
    }
}

impl fmt::Debug for Pinned<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("key", &self.key).field("slot", &self.slot).finish()
    }
}

/// The sole right to fill a slot for a key. It derefs mutably to the slot, which still holds
/// whatever was there before.
///
/// Until it is [published](Ticket::publish), lookups of the key answer
/// [`Pending`](crate::Lookup::Pending). Dropping it aborts the fill and frees the slot, so keep it
/// for as long as a device may be writing there.
#[must_use = "dropping a ticket aborts the fill"]
pub struct Ticket<'m> {
    state: &'m State<'m>,
    key: u32,
    slot: u32,
}

impl<'m> Ticket<'m> {
    /// Gives `slot`, which the caller owns, to `key`, or frees it if the key is no longer absent.
    pub(crate) fn claim(state: &'m State<'m>, key: u32, slot: u32) -> Option<Self> {
        if !state.entry(key).is_some_and(|entry| entry.claim(slot)) {
            state.free.put(slot);
            return None;
        }
        state.owners[slot as usize].store(key, Relaxed);
        Some(Self { state, key, slot })
    }

    /// Makes the slot's bytes the key's value, and keeps them pinned.
    pub fn publish(self) -> Pinned<'m> {
        let Self { state, key, slot } = *ManuallyDrop::new(self);
        // Counted first, so that no eviction can take the count below zero.
        state.len.fetch_add(1, Relaxed);
        if let Some(entry) = state.entry(key) {
            entry.publish(slot);
        }
        Pinned::adopt(state, key, slot)
    }

    /// The key being filled.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The slot's number. Its bytes start at `slot * slot_bytes` in the data buffer.
    pub fn slot(&self) -> u32 {
        self.slot
    }
}

impl Deref for Ticket<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the ticket owns the slot until it is published or dropped.
        unsafe { &*self.state.bytes(self.slot) }
    }
}

impl DerefMut for Ticket<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the ticket owns the slot, and is itself borrowed exclusively.
        unsafe { &mut *self.state.bytes_mut(self.slot..self.slot + 1) }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.state.entry(self.key) {
            entry.abort();
        }
        self.state.free.put(self.slot);
    }
}

impl fmt::Debug for Ticket<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("key", &self.key).field("slot", &self.slot).finish()
    }
}
