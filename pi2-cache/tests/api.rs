//! The documented behaviour at the edges: memory, sizes, bad input and leaks.

mod common;

use std::panic::{AssertUnwindSafe, catch_unwind};

use common::{POLICIES, fetch, with_segment};
use pi2_cache::{Error, Lookup, Pinned, Segment, Shape, Ticket};

#[test]
fn guards_are_small_and_cross_threads() {
    fn small_and_shared<T: Send + Sync>() -> bool {
        size_of::<Option<T>>() <= 16
    }
    assert!(small_and_shared::<Segment>());
    assert!(small_and_shared::<Pinned>());
    assert!(small_and_shared::<Ticket>());
}

#[test]
fn any_alignment_works_and_nothing_else_is_written() {
    let shape = Shape::new(9, 5, 3).unwrap();
    for offset in 0..16 {
        let mut metadata = vec![0xee; shape.metadata_bytes() + 32];
        let mut data = vec![0xee; shape.data_bytes() + 32];
        let start = data[offset..].as_ptr();
        let cache = Segment::new(shape, &mut metadata[offset..], &mut data[offset..]).unwrap();
        assert!(cache.is_empty());
        for key in 0..2 {
            assert_eq!(fetch(cache, key).unwrap().as_ptr(), start.wrapping_add(3 * key as usize));
        }
        assert_eq!(data.drain(offset..offset + 6).as_slice(), [0, 0, 0, 1, 1, 1]);
        metadata.drain(offset..offset + shape.metadata_bytes());
        assert!(data.iter().chain(&metadata).all(|&byte| byte == 0xee));
    }
}

#[test]
fn bad_sizes_are_typed_errors() {
    let max = Shape::MAX_SLOTS;
    assert_eq!(Shape::new(1, max + 1, 1), Err(Error::TooManySlots { slots: max + 1, max }));
    assert!(matches!(Shape::new(1, 2, usize::MAX / 2), Err(Error::Overflow { .. })));
    assert!(matches!(Shape::new(1, max, usize::MAX), Err(Error::Overflow { .. })));

    let shape = Shape::new(10, 2, 4).unwrap();
    let needed = shape.metadata_bytes();
    let error = Segment::new(shape, &mut vec![0; needed - 1], &mut [0; 8]).unwrap_err();
    assert_eq!(error, Error::MetadataTooSmall { needed, given: needed - 1 });
    let error = Segment::new(shape, &mut vec![0; needed], &mut [0; 7]).unwrap_err();
    assert_eq!(error, Error::DataTooSmall { needed: 8, given: 7 });

    with_segment(10, 2, 4, |cache| {
        assert_eq!(cache.resize(3), Err(Error::TooManySlots { slots: 3, max: 2 }));
        assert_eq!(cache.capacity(), 2);
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn metadata_is_under_one_percent_for_a_47b_model() {
    let shape = Shape::new(32 * 8 * 14336, (3_000_000_000_u64 / 6912) as u32, 6912).unwrap();
    assert!(shape.metadata_bytes() * 100 < shape.data_bytes());
}

#[test]
fn no_keys_no_slots_and_keys_out_of_range_are_full() {
    for (keys, slots, key) in [(0, 0, 0), (0, 4, 0), (4, 0, 1), (5, 4, 5), (5, 4, u32::MAX)] {
        with_segment(keys, slots, 8, |cache| {
            cache.seed(key, 1.0);
            assert!((0..100).all(|_| matches!(cache.lookup(key), Lookup::Full)));
            assert!(cache.get(key).is_none() && cache.reserve(key).is_none());
            assert!(!cache.contains(key));
            assert_eq!((cache.len(), cache.in_use()), (0, 0));
        });
    }
}

#[test]
fn free_slots_come_in_ascending_order_at_every_depth() {
    for slots in [1, 31, 32, 33, 1024, 1025, 32769] {
        with_segment(slots + 1, slots, 0, |cache| {
            let mut tickets: Vec<_> = (0..=slots).map_while(|key| cache.reserve(key)).collect();
            assert!(tickets.iter().map(Ticket::slot).eq(0..slots));
            tickets.retain(|ticket| ticket.slot() % 97 != 0);
            let again: Vec<_> = (0..=slots).filter_map(|key| cache.reserve(key)).collect();
            assert!(again.iter().map(Ticket::slot).eq((0..slots).step_by(97)));
        });
    }
}

#[test]
fn pins_stop_before_their_count_overflows() {
    with_segment(2, 2, 1, |cache| {
        let pins: Vec<_> = (0..1000).map_while(|_| fetch(cache, 1)).collect();
        assert!(pins.len() == 253 && pins.iter().all(|value| **value == [1]));
        assert!(matches!(cache.lookup(1), Lookup::Full) && cache.get(1).is_none());
        drop(pins);
        assert_eq!((cache.in_use(), cache.contains(1)), (0, true));
    });
}

#[test]
fn a_forgotten_guard_only_costs_its_slot() {
    with_segment(4, 2, 1, |cache| {
        std::mem::forget((fetch(cache, 0), cache.reserve(1)));
        cache.seed(2, 1.0);
        assert!(matches!(cache.lookup(1), Lookup::Pending));
        assert!(matches!(cache.lookup(2), Lookup::Full));
        assert_eq!(cache.in_use(), 2);
    });
}

#[test]
fn bytes_being_released_survive_a_regrowth() {
    with_segment(8, 4, 1, |cache| {
        cache.resize(0).unwrap();
        let mut reports = 0;
        cache.reclaim(|range, _| {
            reports += 1;
            cache.resize(4).unwrap();
            assert_eq!(range, 0..4);
            assert!(matches!(cache.lookup(0), Lookup::Full));
        });
        assert_eq!((reports, fetch(cache, 0).unwrap().slot()), (1, 0));
    });
}

#[test]
fn a_panicking_release_loses_nothing() {
    with_segment(8, 4, 1, |cache| {
        cache.resize(1).unwrap();
        catch_unwind(AssertUnwindSafe(|| cache.reclaim(|_, _| panic!("expected")))).unwrap_err();
        let mut freed = None;
        assert_eq!(cache.reclaim(|range, _| freed = Some(range)), 0);
        assert_eq!(freed, Some(1..4));
    });
}

/// The caller may read the buffer afterwards, so no byte of it may be left uninitialised.
#[test]
fn every_byte_of_the_metadata_is_written() {
    for policy in POLICIES {
        let shape = Shape::new(9, 5, 0).unwrap().with_policy(policy);
        let mut metadata = vec![0; shape.metadata_bytes()];
        let [over_zeros, over_ones] = [0x00, 0xff].map(|byte| {
            metadata.fill(byte);
            Segment::new(shape, &mut metadata, &mut []).unwrap();
            metadata.clone()
        });
        let untouched = over_zeros.iter().zip(&over_ones).filter(|(a, b)| a != b).count();
        assert_eq!(untouched, align_of::<usize>() - 1, "{policy:?}: only the room for alignment");
    }
}
