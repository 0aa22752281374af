//! Sequences of cache operations against a plain model of what each key holds.

#![no_main]

use std::collections::HashMap;

use arbitrary::Arbitrary;
use pi2_cache::{Lookup, Pinned, Policy, Segment, Shape, Ticket};
// For its allocator.
use pi2_fuzz as _;

/// A value takes no more than these.
const MOST_PINS: usize = 253;

#[derive(Arbitrary, Debug)]
enum Operation {
    Lookup(u8),
    Get(u8),
    Reserve(u8),
    Seed(u8, f32),
    Publish(u8, u8),
    Abort(u8),
    Unpin(u8),
    Resize(u8),
    Reclaim,
    Claim(u8, f32),
    Touch(u8, f32),
    Shrink(u8),
}

#[derive(Default)]
struct Model<'m> {
    /// The byte that was last published for each key, unless it was given a slot since.
    values: HashMap<u32, u8>,
    tickets: Vec<Ticket<'m>>,
    pins: Vec<Pinned<'m>>,
}

impl<'m> Model<'m> {
    fn is_filling(&self, key: u32) -> bool {
        self.tickets.iter().any(|ticket| ticket.key() == key)
    }

    fn held(&self) -> impl Iterator<Item = u32> {
        self.tickets.iter().map(Ticket::slot).chain(self.pins.iter().map(Pinned::slot))
    }

    fn fill(&mut self, cache: Segment, key: u32, ticket: Ticket<'m>) {
        assert!(ticket.key() == key && !self.is_filling(key) && ticket.slot() < cache.capacity());
        assert!(self.held().all(|slot| slot != ticket.slot()), "a slot in use was given out");
        self.values.remove(&key);
        self.tickets.push(ticket);
    }

    fn hit(&mut self, key: u32, value: Pinned<'m>) {
        assert_eq!(value.key(), key);
        self.pins.push(value);
    }

    fn ask(&mut self, cache: Segment, key: u32, ask: impl FnOnce(u32) -> Lookup<'m>) {
        let cached = cache.contains(key);
        match ask(key) {
            Lookup::Hit(value) if cached => self.hit(key, value),
            Lookup::Fill(ticket) if !cached => self.fill(cache, key, ticket),
            Lookup::Pending => assert!(self.is_filling(key)),
            Lookup::Full if cached => {
                assert_eq!(self.pins.iter().filter(|it| it.key() == key).count(), MOST_PINS);
            }
            Lookup::Full => assert!(!self.is_filling(key)),
            _ => panic!("the answer contradicts `contains`"),
        }
    }

    fn apply(&mut self, cache: Segment<'m>, operation: Operation) {
        match operation {
            Operation::Lookup(key) => self.ask(cache, key.into(), |key| cache.lookup(key)),
            Operation::Claim(key, uses) => {
                self.ask(cache, key.into(), |key| cache.claim(key, uses))
            }
            Operation::Touch(key, uses) => cache.touch(key.into(), uses),
            Operation::Get(key) => {
                cache.get(key.into()).into_iter().for_each(|it| self.hit(key.into(), it));
            }
            Operation::Reserve(key) => {
                cache
                    .reserve(key.into())
                    .into_iter()
                    .for_each(|it| self.fill(cache, key.into(), it));
            }
            Operation::Seed(key, share) => cache.seed(key.into(), share),
            Operation::Publish(index, byte) => {
                let Some(mut ticket) = pick(&mut self.tickets, index) else { return };
                ticket.fill(byte);
                self.values.insert(ticket.key(), byte);
                self.pins.push(ticket.publish());
            }
            Operation::Abort(index) => drop(pick(&mut self.tickets, index)),
            Operation::Unpin(index) => drop(pick(&mut self.pins, index)),
            Operation::Resize(slots) => drop(cache.resize(slots.into())),
            Operation::Shrink(slots) => drop(cache.shrink(slots.into())),
            // Scribbling shows if any of this memory was still in use.
            Operation::Reclaim => drop(cache.reclaim(|_, bytes| bytes.fill(0xee))),
        }
    }

    fn check(&self, cache: Segment) {
        for value in &self.pins {
            assert_eq!(**value, [self.values[&value.key()]; 3]);
        }
        let mut held: Vec<_> = self.held().collect();
        held.sort_unstable();
        held.dedup();
        assert_eq!(cache.in_use() as usize, held.len());
    }
}

fn pick<T>(items: &mut Vec<T>, index: u8) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(usize::from(index) % items.len()))
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, u8, bool, Vec<Operation>)| {
    let (keys, slots, dirt, is_recent, operations) = input;
    let policy = if is_recent { Policy::Recent } else { Policy::Frequent };
    let shape = Shape::new(keys.into(), u32::from(slots % 48), 3).unwrap().with_policy(policy);
    let (mut metadata, mut data) =
        (vec![dirt; shape.metadata_bytes()], vec![dirt; shape.data_bytes()]);
    let cache = Segment::new(shape, &mut metadata, &mut data).unwrap();
    let mut model = Model::default();
    for operation in operations {
        model.apply(cache, operation);
        model.check(cache);
    }
    drop(model);
    assert_eq!(cache.in_use(), 0);
});
