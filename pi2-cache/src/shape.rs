//! A segment's dimensions, and the memory that they take.

use crate::arena::assert_unpadded;
use crate::free::FreeSet;
use crate::policy::{Clock, History};
use crate::state::{Pair, State};
use crate::sync::AtomicU32;
use crate::{Error, Policy};

/// The dimensions of a [`Segment`](crate::Segment), from which its memory can be sized beforehand.
///
/// Everything here is `const`, so firmware can size its arrays at compile time:
///
/// ```
/// use pi2_cache::{Segment, Shape};
///
/// const SHAPE: Shape = match Shape::new(4096, 32, 512) {
///     Ok(shape) => shape,
///     Err(_) => panic!("the cache is too large"),
/// };
/// let mut metadata = [0; SHAPE.metadata_bytes()];
/// let mut data = [0; SHAPE.data_bytes()];
/// assert_eq!(Segment::new(SHAPE, &mut metadata, &mut data)?.capacity(), 32);
/// # Ok::<(), pi2_cache::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    keys: u32,
    slots: u32,
    slot_bytes: usize,
    policy: Policy,
}

assert_unpadded!(Shape: u32, u32, usize, Policy);

impl Shape {
    /// The most slots that one segment can have.
    pub const MAX_SLOTS: u32 = 1 << 24;

    /// Describes a cache of the keys `0..keys` in `slots` slots of `slot_bytes` each. Any of the
    /// three may be zero.
    ///
    /// # Errors
    ///
    /// [`Error::TooManySlots`] above [`Shape::MAX_SLOTS`], and [`Error::Overflow`] if the metadata
    /// or the data would exceed `isize::MAX` bytes.
    pub const fn new(keys: u32, slots: u32, slot_bytes: usize) -> Result<Self, Error> {
        if slots > Self::MAX_SLOTS {
            return Err(Error::TooManySlots { slots, max: Self::MAX_SLOTS });
        }
        let shape = Self { keys, slots, slot_bytes, policy: Policy::Frequent };
        let largest = isize::MAX as u64;
        if shape.wide_metadata_bytes() > largest
            || (slot_bytes as u64).saturating_mul(slots as u64) > largest
        {
            return Err(Error::Overflow { keys, slots, slot_bytes });
        }
        Ok(shape)
    }

    /// The same dimensions with another policy. The default is [`Policy::Frequent`].
    #[must_use]
    pub const fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// The number of keys.
    pub const fn keys(&self) -> u32 {
        self.keys
    }

    /// The number of slots, before any resizing.
    pub const fn slots(&self) -> u32 {
        self.slots
    }

    /// The size of a slot, which is also the distance between slots.
    #[inline]
    pub const fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The bytes of metadata needed, at any alignment: 6 for each key, a little over 4 for each
    /// slot, and a few hundred more. [`Policy::Recent`] adds 32 for each key, and 524.
    pub const fn metadata_bytes(&self) -> usize {
        // `with_policy` can pass a small address space, and then no buffer is long enough.
        let bytes = self.wide_metadata_bytes();
        if bytes > usize::MAX as u64 { usize::MAX } else { bytes as usize }
    }

    /// The bytes of data needed: slots times their size, with no padding.
    pub const fn data_bytes(&self) -> usize {
        self.slots as usize * self.slot_bytes
    }

    pub(crate) const fn policy(&self) -> Policy {
        self.policy
    }

    pub(crate) const fn pairs(&self) -> u32 {
        self.keys.div_ceil(2)
    }

    /// The parts come in order of falling alignment, so only the first needs padding.
    const fn wide_metadata_bytes(&self) -> u64 {
        let header = align_of::<State>() - 1 + size_of::<State>();
        // The owners, the free set and the policy's hand.
        let words = self.slots + FreeSet::words(self.slots) + 1;
        #[cfg(loom)]
        let header = header + self.slots as usize * size_of::<crate::sync::Shadow>();
        let recent = match self.policy {
            Policy::Frequent => 0,
            Policy::Recent => {
                self.keys as u64 * size_of::<History>() as u64 + size_of::<Clock>() as u64
            }
        };
        header as u64
            + self.pairs() as u64 * size_of::<Pair>() as u64
            + recent
            + words as u64 * size_of::<AtomicU32>() as u64
    }
}
