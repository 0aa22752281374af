//! Set-up shared by the tests.
#![allow(dead_code, reason = "each test uses a part")]

use pi2_cache::{Lookup, Pinned, Policy, Segment, Shape};

/// Runs `test` on a new segment over dirty memory.
pub fn with_segment<R>(
    keys: u32,
    slots: u32,
    slot_bytes: usize,
    test: impl FnOnce(Segment) -> R,
) -> R {
    with_policy(Policy::Frequent, keys, slots, slot_bytes, test)
}

pub const POLICIES: [Policy; 2] = [Policy::Frequent, Policy::Recent];

pub fn with_policy<R>(
    policy: Policy,
    keys: u32,
    slots: u32,
    slot_bytes: usize,
    test: impl FnOnce(Segment) -> R,
) -> R {
    let shape = Shape::new(keys, slots, slot_bytes).unwrap().with_policy(policy);
    let mut metadata = vec![0xa5; shape.metadata_bytes()];
    let mut data = vec![0xa5; shape.data_bytes()];
    test(Segment::new(shape, &mut metadata, &mut data).unwrap())
}

/// Looks a key up, and fills it with its low byte if asked to.
pub fn fetch(cache: Segment<'_>, key: u32) -> Option<Pinned<'_>> {
    match cache.lookup(key) {
        Lookup::Hit(value) => Some(value),
        Lookup::Fill(mut ticket) => {
            ticket.fill(key as u8);
            Some(ticket.publish())
        }
        Lookup::Pending | Lookup::Full => None,
    }
}
