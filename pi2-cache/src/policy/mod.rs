//! Which keys are worth a slot.
//!
//! Every access in these modules is Relaxed, and most updates are a plain load and store. A race
//! can lose a count, which may change what is cached but never what a slot holds.

mod frequent;
mod recent;

pub(crate) use frequent::Frequent;
pub(crate) use recent::{History, Recent};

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
    /// Follows what the last few steps used. It suits up to tens of thousands of large values, such
    /// as whole experts: a miss examines every slot.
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
