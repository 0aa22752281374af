//! Which keys are worth a slot.
//!
//! Every access in these modules is Relaxed, and most updates are a plain load and store. A race
//! can lose a count, which may change what is cached but never what a slot holds.

mod frequent;
mod recent;

pub(crate) use frequent::Frequent;
pub(crate) use recent::{Clock, History, Recent};

/// How a [`Segment`](crate::Segment) chooses what to keep. Set it with
/// [`Shape::with_policy`](crate::Shape::with_policy).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
// A whole word, so that a `Shape` has no padding.
#[repr(usize)]
pub enum Policy {
    /// Keeps the keys that are used most over hundreds of steps, and replaces few. It suits
    /// millions of small values, such as neurons: a miss examines eight slots.
    #[default]
    Frequent,
    /// Keeps the keys that the next few steps are expected to use. It suits up to tens of thousands
    /// of large values, such as whole experts: a miss examines 512 slots, and a step visits every key.
    ///
    /// Number the keys roughly in the order that a step uses them, as in `layer * experts + expert`,
    /// and count each key once in a step. A new step is taken to begin when a key is used again, or
    /// is more than half of the keys below the highest so far.
    Recent,
}

/// More uses at once than this count as this many, which is enough to saturate any heat.
const MAX_USES: f32 = 1024.0;

/// Clamps `value` to between 0 and `max`, and takes NaN to 0.
pub(crate) fn clamp(value: f32, max: f32) -> f32 {
    if value > 0.0 { value.min(max) } else { 0.0 }
}

/// A caller's count of uses, made safe to compute with.
pub(crate) fn clamp_uses(uses: f32) -> f32 {
    clamp(uses, MAX_USES)
}

/// `count` slots, or all if there are fewer. They are evenly spaced from a start that `hash` picks,
/// as warming leaves the slots sorted by heat.
fn sample(mut hash: u32, count: u32, capacity: u32) -> impl Iterator<Item = u32> + Clone {
    for _ in 0..2 {
        hash = (hash ^ hash >> 15).wrapping_mul(0x9e37_79b1);
    }
    let start = ((u64::from(hash) * u64::from(capacity)) >> 32) as u32;
    let stride = (capacity / count).max(1);
    (0..capacity.min(count)).map(move |i| {
        let slot = start + i * stride;
        slot.checked_sub(capacity).unwrap_or(slot)
    })
}
