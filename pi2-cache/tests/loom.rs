//! The shipped code under loom, which tries the interleavings and the stale reads that the memory
//! model allows.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p pi2-cache --test loom`
#![cfg(loom)]

use std::rc::Rc;

use loom::thread;
use pi2_cache::{Lookup, Pinned, Segment, Shape, Ticket};

const KEYS: u32 = 40;
const RUBBISH: u8 = u8::MAX;

struct World {
    cache: Segment<'static>,
}

impl World {
    fn check(&self, value: &Pinned) {
        assert_eq!(**value, [value.key() as u8]);
    }

    fn fill(&self, mut ticket: Ticket) {
        ticket[0] = ticket.key() as u8;
        self.check(&ticket.publish());
    }

    /// Uses a key as a caller would, and says whether it did the fill.
    fn fetch(&self, key: u32) -> bool {
        match self.cache.lookup(key) {
            Lookup::Fill(ticket) => {
                self.fill(ticket);
                return true;
            }
            Lookup::Hit(value) => self.check(&value),
            Lookup::Pending | Lookup::Full => {}
        }
        false
    }

    /// Discards the freed slots. Returns how many there were, and how many are yet to retire.
    fn reclaim(&self) -> (usize, u32) {
        let mut freed = 0;
        let waiting = self.cache.reclaim(|range, bytes| {
            freed += range.len();
            bytes.fill(RUBBISH);
        });
        (freed, waiting)
    }

    fn assert_no_slot_is_lost(&self) {
        let (cache, slots) = (self.cache, self.cache.shape().slots());
        assert_eq!(cache.in_use(), 0);
        cache.resize(slots).unwrap();
        let cached = (0..KEYS).filter_map(|key| cache.get(key)).inspect(|value| self.check(value));
        assert_eq!(cached.count() as u32, cache.len());
        let free: Vec<_> = (0..KEYS).filter_map(|key| cache.reserve(key)).collect();
        assert_eq!(free.len() as u32, slots - cache.len());
    }
}

/// Checks `test` on a segment of one-byte slots that holds the keys `0..cached`.
fn model(slots: u32, cached: u32, test: fn(&Rc<World>)) {
    // Unbounded takes minutes.
    model_up_to(4, slots, cached, test);
}

fn model_up_to(preemptions: usize, slots: u32, cached: u32, test: fn(&Rc<World>)) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    // LOOM_MAX_PREEMPTIONS overrides this.
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        let shape = Shape::new(KEYS, slots, 1).unwrap();
        let mut memory = vec![0_u8; shape.metadata_bytes() + shape.data_bytes()];
        // SAFETY: loom has no scoped threads. Every test joins its threads, and so drops every
        // guard, before `memory` goes.
        let bytes: &'static mut [u8] = unsafe { &mut *std::ptr::from_mut(&mut memory[..]) };
        let (metadata, data) = bytes.split_at_mut(shape.metadata_bytes());
        let cache = Segment::new(shape, metadata, data).unwrap();
        let world = Rc::new(World { cache });
        (0..cached).for_each(|key| world.fill(cache.reserve(key).unwrap()));
        test(&world);
        world.assert_no_slot_is_lost();
    });
}

/// Runs two closures concurrently.
fn race<A: 'static, B>(
    world: &Rc<World>,
    first: impl FnOnce(&World) -> A + 'static,
    second: impl FnOnce(&World) -> B,
) -> (A, B) {
    let shared = Rc::clone(world);
    let other = thread::spawn(move || first(&shared));
    let second = second(world);
    (other.join().unwrap(), second)
}

#[test]
fn pin_against_evict() {
    model(1, 1, |world| {
        world.cache.seed(2, 1.0);
        let (_, evicted) = race(world, |world| world.fetch(0), |world| world.fetch(2));
        assert_eq!((world.cache.contains(0), world.cache.contains(2)), (!evicted, evicted));
    });
}

#[test]
fn two_misses_on_one_key() {
    // With a free slot for each, one between them, and a victim for each.
    for (slots, cached) in [(2, 0), (1, 0), (2, 2)] {
        model(slots, cached, |world| {
            world.cache.seed(2, 1.0);
            let (first, second) = race(world, |world| world.fetch(2), |world| world.fetch(2));
            assert!(first != second, "exactly one of them fills");
            assert!(world.cache.contains(2));
        });
    }
}

#[test]
fn a_failed_fill() {
    // The other thread wants the same key, or just the slot.
    fn against<const KEY: u32>(world: &Rc<World>) {
        let Lookup::Fill(mut ticket) = world.cache.lookup(0) else { panic!("the slot is free") };
        let fail = move |_: &World| {
            ticket.fill(RUBBISH);
            drop(ticket);
        };
        let ((), filled) = race(world, fail, |world| world.fetch(KEY));
        assert!(filled != world.fetch(KEY), "the slot came back, and was filled once");
    }
    model(1, 0, against::<0>);
    model(1, 0, against::<2>);
}

#[test]
fn shrinking_under_a_reader_or_a_filler() {
    for cached in [1, 0] {
        model(1, cached, |world| {
            let shrink = |world: &World| {
                world.cache.resize(0).unwrap();
                world.reclaim()
            };
            let (_, (freed, waiting)) = race(world, |world| world.fetch(0), shrink);
            assert_eq!(freed + waiting as usize, 1);
            assert_eq!(world.reclaim(), (1 - freed, 0), "reported exactly once");
            assert!(world.cache.is_empty());
        });
    }
}

/// Shrinks two slots to one, whose key 0 is colder than key 1 in the other, and discards the rest.
fn keep_the_hotter(world: &World) {
    world.cache.shrink(1).unwrap();
    world.reclaim();
}

#[test]
fn a_move_against_a_reader() {
    // Of the value that is overwritten, and of the one that moves.
    fn against<const KEY: u32>(world: &Rc<World>) {
        world.cache.seed(1, 1.0);
        let read = |world: &World| world.cache.get(KEY).map(|value| world.check(&value));
        let (seen, ()) = race(world, read, keep_the_hotter);
        assert!(seen.is_some() || world.cache.contains(1), "only a pin prevents the move");
    }
    model(2, 2, against::<0>);
    model(2, 2, against::<1>);
}

#[test]
fn a_move_against_a_miss_or_another_shrink() {
    fn against<const OTHER: u8>(world: &Rc<World>) {
        world.cache.seed(1, 0.5);
        world.cache.seed(2, 1.0);
        let other = |world: &World| match OTHER {
            0 => _ = world.fetch(2),
            1 => world.cache.shrink(1).unwrap(),
            _ => _ = (world.cache.resize(0), world.reclaim()),
        };
        race(world, other, |world| world.cache.shrink(1).unwrap());
    }
    // A shrink has many steps.
    [against::<0>, against::<1>, against::<2>]
        .into_iter()
        .for_each(|test| model_up_to(2, 2, 2, test));
}

#[test]
fn regrowing_under_a_release() {
    model(1, 1, |world| {
        world.cache.resize(0).unwrap();
        let regrow = |world: &World| {
            world.cache.resize(1).unwrap();
            world.fetch(2)
        };
        let (_, filled) = race(world, World::reclaim, regrow);
        assert!(filled || world.fetch(2));
    });
}

#[test]
fn two_reclaims_report_a_slot_once() {
    model(2, 1, |world| {
        world.cache.resize(0).unwrap();
        let ((first, _), (second, _)) = race(world, World::reclaim, World::reclaim);
        assert_eq!(first + second, 2);
    });
}

#[test]
fn a_slot_freed_while_its_bitmap_is_pruned_is_found() {
    // Two levels of bitmap, with the first leaf just emptied.
    model(33, 31, |world| {
        let ticket = world.cache.reserve(31).unwrap();
        race(world, move |_| drop(ticket), |world| world.fill(world.cache.reserve(32).unwrap()));
    });
}
