//! The word that says where a key is and who is using it.
//!
//! The slot is in the high bits and the status in the low ones, so one compare-and-swap both
//! checks the slot and pins or evicts it. No generation count is needed: if a key was evicted and
//! came back to the same slot between a load and the swap, the swap is still right.
//!
//! ```text
//!           claim            publish             unpin
//!   absent ───────▶ filling ─────────▶ pinned ◀────────▶ idle
//!     ▲ ▲    abort     │                          pin      │
//!     │ └──────────────┘             evict                 │
//!     └────────────────────────────────────────────────────┘
//! ```

use crate::Shape;
use crate::sync::{AcqRel, Acquire, AtomicU32, Relaxed, Release};

const STATUS_BITS: u32 = u32::BITS - Shape::MAX_SLOTS.ilog2();
const STATUS_MASK: u32 = (1 << STATUS_BITS) - 1;

const ABSENT: u32 = 0;
const FILLING: u32 = 1;
/// Published and unpinned. Each pin adds one.
const IDLE: u32 = 2;
const MAX_PINS: u32 = STATUS_MASK - IDLE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Absent,
    Filling { slot: u32 },
    Ready { slot: u32, pins: u32 },
}

#[repr(transparent)]
pub(crate) struct Entry(AtomicU32);

impl Entry {
    pub(crate) fn absent() -> Self {
        Self(AtomicU32::new(ABSENT))
    }

    /// Relaxed: this is only a hint, which the swaps below confirm before any byte is touched.
    #[inline]
    pub(crate) fn status(&self) -> Status {
        decode(self.0.load(Relaxed))
    }

    /// Pins a published key whose slot is below `capacity`, or says what stood in the way.
    #[inline]
    pub(crate) fn pin(&self, capacity: u32) -> Result<u32, Status> {
        let mut word = self.0.load(Relaxed);
        loop {
            let slot = match decode(word) {
                Status::Ready { slot, pins } if slot < capacity && pins < MAX_PINS => slot,
                other => return Err(other),
            };
            // Acquire: pairs with `publish`, so that the reader sees the bytes. Pins and unpins in
            // between are read-modify-writes, which continue its release sequence.
            match self.0.compare_exchange_weak(word, word + 1, Acquire, Relaxed) {
                Ok(_) => return Ok(slot),
                Err(now) => word = now,
            }
        }
    }

    /// Release: pairs with `evict`, so that this reader is done before the slot is overwritten.
    #[inline]
    pub(crate) fn unpin(&self) {
        self.0.fetch_sub(1, Release);
    }

    /// Makes the caller the one filler of an absent key. Relaxed: the caller already owns `slot`,
    /// and nobody reads a slot that is filling.
    pub(crate) fn claim(&self, slot: u32) -> bool {
        self.0.compare_exchange(ABSENT, encode(slot, FILLING), Relaxed, Relaxed).is_ok()
    }

    /// Ends a fill with one pin held. Release: pairs with `pin`. Only the filler writes the word
    /// while it is filling, here or in `abort`, so a store will do.
    pub(crate) fn publish(&self, slot: u32) {
        self.0.store(encode(slot, IDLE + 1), Release);
    }

    /// Relaxed: the slot's bytes pass to their next owner through the free set, not this word.
    pub(crate) fn abort(&self) {
        self.0.store(ABSENT, Relaxed);
    }

    /// Points the key at a copy of its value, if the caller's pin is the only one, and so takes
    /// `from`. This is an `evict` and a `publish` in one, and has the ordering of both.
    pub(crate) fn relocate(&self, from: u32, to: u32) -> bool {
        let (old, new) = (encode(from, IDLE + 1), encode(to, IDLE + 1));
        self.0.compare_exchange(old, new, AcqRel, Relaxed).is_ok()
    }

    /// Takes `slot` from this key if the key is there and idle. Acquire: pairs with every `unpin`.
    pub(crate) fn evict(&self, slot: u32) -> bool {
        self.0.compare_exchange(encode(slot, IDLE), ABSENT, Acquire, Relaxed).is_ok()
    }
}

fn encode(slot: u32, status: u32) -> u32 {
    slot << STATUS_BITS | status
}

#[inline]
fn decode(word: u32) -> Status {
    let slot = word >> STATUS_BITS;
    match word & STATUS_MASK {
        ABSENT => Status::Absent,
        FILLING => Status::Filling { slot },
        status => Status::Ready { slot, pins: status - IDLE },
    }
}
