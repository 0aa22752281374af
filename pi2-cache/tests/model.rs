//! Random calls against a plain model. The model leaves open only what the policy decides: whether
//! a miss on a full segment is admitted, and which idle slot it takes.

mod common;

use pi2_cache::{Lookup, Pinned, Segment, Ticket};
use proptest::prelude::*;
use proptest::sample::Index;

const SLOT_BYTES: usize = 3;

#[derive(Clone, Debug)]
enum Call {
    Lookup(u32),
    Touch(u32, f32),
    Claim(u32, f32),
    Get(u32),
    Reserve(u32),
    Seed(u32, f32),
    Publish(Index, u8),
    Abort(Index),
    Unpin(Index),
    Resize(Index),
    Shrink(Index),
    Reclaim,
}

fn call(keys: u32) -> impl Strategy<Value = Call> {
    // Including one key out of range.
    let key = || 0..=keys;
    let uses = || prop_oneof![4 => 0.0_f32..4.0, 1 => prop::num::f32::ANY];
    prop_oneof![
        8 => key().prop_map(Call::Lookup),
        2 => (key(), uses()).prop_map(|(key, uses)| Call::Touch(key, uses)),
        3 => (key(), uses()).prop_map(|(key, uses)| Call::Claim(key, uses)),
        1 => key().prop_map(Call::Get),
        2 => key().prop_map(Call::Reserve),
        3 => (key(), -0.5_f32..1.5).prop_map(|(key, share)| Call::Seed(key, share)),
        6 => any::<(Index, u8)>().prop_map(|(ticket, byte)| Call::Publish(ticket, byte)),
        1 => any::<Index>().prop_map(Call::Abort),
        8 => any::<Index>().prop_map(Call::Unpin),
        1 => any::<Index>().prop_map(Call::Resize),
        1 => any::<Index>().prop_map(Call::Shrink),
        1 => Just(Call::Reclaim),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slot {
    Free { reported: bool },
    Filling { key: u32 },
    Ready { key: u32, byte: u8, pins: u32 },
}

struct Model<'m> {
    cache: Segment<'m>,
    slots: Vec<Slot>,
    capacity: usize,
    tickets: Vec<Ticket<'m>>,
    pins: Vec<Pinned<'m>>,
}

impl<'m> Model<'m> {
    fn slot_of(&self, wanted: u32) -> Option<usize> {
        self.slots.iter().position(
            |slot| matches!(*slot, Slot::Filling { key } | Slot::Ready { key, .. } if key == wanted),
        )
    }

    fn is_cached(&self, key: u32) -> bool {
        self.slot_of(key)
            .is_some_and(|at| at < self.capacity && matches!(self.slots[at], Slot::Ready { .. }))
    }

    fn is_filling(&self, key: u32) -> bool {
        self.slots.contains(&Slot::Filling { key })
    }

    /// The free slot that `key` must be given, if any.
    fn free_slot_for(&self, key: u32) -> Option<usize> {
        let absent = key < self.cache.shape().keys() && self.slot_of(key).is_none();
        self.slots[..self.capacity]
            .iter()
            .position(|slot| absent && matches!(slot, Slot::Free { .. }))
    }

    fn pinned(&mut self, key: u32, value: Pinned<'m>) {
        assert_eq!((value.key(), Some(value.slot() as usize)), (key, self.slot_of(key)));
        let Slot::Ready { pins, .. } = &mut self.slots[value.slot() as usize] else { panic!() };
        *pins += 1;
        self.pins.push(value);
    }

    fn filling(&mut self, key: u32, ticket: Ticket<'m>) {
        let at = ticket.slot() as usize;
        assert!(ticket.key() == key && at < self.capacity && self.slot_of(key).is_none());
        match self.free_slot_for(key) {
            Some(lowest) => assert_eq!(at, lowest),
            None => assert!(matches!(self.slots[at], Slot::Ready { pins: 0, .. })),
        }
        self.slots[at] = Slot::Filling { key };
        self.tickets.push(ticket);
    }

    fn reclaim(&mut self) {
        let mut freed = Vec::new();
        let waiting = self.cache.reclaim(|range, bytes| {
            assert_eq!(range.len(), bytes.len());
            bytes.fill(0);
            freed.push(range);
        });
        assert!(freed.windows(2).all(|pair| pair[0].end < pair[1].start), "runs are maximal");
        for at in freed.into_iter().flat_map(|range| range.step_by(SLOT_BYTES)) {
            let at = at / SLOT_BYTES;
            assert!(at >= self.capacity && self.slots[at] == Slot::Free { reported: false });
            self.slots[at] = Slot::Free { reported: true };
        }
        let retiring = &self.slots[self.capacity..];
        assert!(!retiring.contains(&Slot::Free { reported: false }));
        assert_eq!(waiting, count(retiring, |slot| !matches!(slot, Slot::Free { .. })));
    }

    /// Only idle values move or go, no slot that stays is wasted, and none that goes is hotter than
    /// an idle one that stays.
    fn shrink(&mut self, capacity: usize) {
        let cache = self.cache;
        cache.shrink(capacity as u32).unwrap();
        let (mut coldest_kept, mut hottest_lost) = (f32::INFINITY, f32::NEG_INFINITY);
        let mut moves = Vec::new();
        for (at, slot) in self.slots.iter_mut().enumerate() {
            let Slot::Ready { key, byte, pins: 0 } = *slot else { continue };
            if let Some(value) = cache.get(key) {
                assert_eq!(*value, [byte; SLOT_BYTES]);
                assert!(value.slot() as usize == at || at >= capacity);
                moves.push((value.slot() as usize, *slot));
                coldest_kept = coldest_kept.min(cache.heat(key));
            } else {
                hottest_lost = hottest_lost.max(cache.heat(key));
            }
            *slot = Slot::Free { reported: false };
        }
        for (to, value) in moves {
            assert!(to < capacity && matches!(self.slots[to], Slot::Free { .. }));
            self.slots[to] = value;
        }
        assert!(hottest_lost <= coldest_kept + 1e-4, "{hottest_lost} went, {coldest_kept} stayed");
        let unused = count(&self.slots[..capacity], |slot| matches!(slot, Slot::Free { .. }));
        assert!(unused == 0 || hottest_lost < 0.0);
        self.capacity = capacity;
    }

    fn answered(&mut self, key: u32, answer: Lookup<'m>) {
        match answer {
            Lookup::Hit(value) => {
                assert!(self.is_cached(key));
                self.pinned(key, value);
            }
            Lookup::Fill(ticket) => self.filling(key, ticket),
            Lookup::Pending => assert!(self.is_filling(key)),
            Lookup::Full => {
                assert!(!self.is_cached(key) && !self.is_filling(key));
                assert_eq!(self.free_slot_for(key), None);
            }
        }
    }

    fn apply(&mut self, call: Call) {
        match call {
            Call::Lookup(key) => self.answered(key, self.cache.lookup(key)),
            Call::Touch(key, uses) => self.cache.touch(key, uses),
            Call::Claim(key, uses) => self.answered(key, self.cache.claim(key, uses)),
            Call::Get(key) => {
                let value = self.cache.get(key);
                assert_eq!(value.is_some(), self.is_cached(key));
                value.into_iter().for_each(|value| self.pinned(key, value));
            }
            Call::Reserve(key) => {
                let ticket = self.cache.reserve(key);
                assert_eq!(ticket.is_some(), self.free_slot_for(key).is_some());
                ticket.into_iter().for_each(|ticket| self.filling(key, ticket));
            }
            Call::Seed(key, share) => self.cache.seed(key, share),
            Call::Publish(index, byte) => {
                let Some(mut ticket) = pick(&mut self.tickets, index) else { return };
                let key = ticket.key();
                self.slots[ticket.slot() as usize] = Slot::Ready { key, byte, pins: 0 };
                ticket.fill(byte);
                self.pinned(key, ticket.publish());
            }
            Call::Abort(index) => {
                let Some(ticket) = pick(&mut self.tickets, index) else { return };
                self.slots[ticket.slot() as usize] = Slot::Free { reported: false };
            }
            Call::Unpin(index) => {
                let Some(value) = pick(&mut self.pins, index) else { return };
                let Slot::Ready { pins, .. } = &mut self.slots[value.slot() as usize] else {
                    panic!()
                };
                *pins -= 1;
            }
            Call::Resize(index) => {
                self.capacity = index.index(self.slots.len() + 1);
                self.cache.resize(self.capacity as u32).unwrap();
            }
            Call::Shrink(index) => self.shrink(index.index(self.slots.len() + 1)),
            Call::Reclaim => self.reclaim(),
        }
    }

    fn retire_and_check(&mut self) {
        for slot in &mut self.slots[self.capacity..] {
            if matches!(slot, Slot::Ready { pins: 0, .. }) {
                *slot = Slot::Free { reported: false };
            }
        }
        let (cache, slots) = (self.cache, &self.slots);
        let held =
            |slot: &Slot| matches!(slot, Slot::Filling { .. } | Slot::Ready { pins: 1.., .. });
        assert_eq!(cache.capacity() as usize, self.capacity);
        assert_eq!(cache.len(), count(slots, |slot| matches!(slot, Slot::Ready { .. })));
        assert_eq!(cache.in_use(), count(slots, held));
        assert!((0..=cache.shape().keys()).all(|key| cache.contains(key) == self.is_cached(key)));
        assert!((0..=cache.shape().keys()).all(|key| (0.0..=1.0).contains(&cache.heat(key))));
        for value in &self.pins {
            let Slot::Ready { byte, .. } = slots[value.slot() as usize] else { panic!() };
            assert_eq!(**value, [byte; SLOT_BYTES]);
        }
    }
}

fn pick<T>(items: &mut Vec<T>, index: Index) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(index.index(items.len())))
}

fn count(slots: &[Slot], test: impl Fn(&Slot) -> bool) -> u32 {
    slots.iter().filter(|slot| test(slot)).count() as u32
}

fn case() -> impl Strategy<Value = (u32, u32, Vec<Call>)> {
    prop_oneof![(0..12_u32, 0..6_u32), (40..80_u32, 30..40_u32)].prop_flat_map(|(keys, slots)| {
        (Just(keys), Just(slots), prop::collection::vec(call(keys), 0..400))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_segment_agrees_with_the_model(
        (keys, slots, calls) in case(),
        policy in prop::sample::select(&common::POLICIES),
    ) {
        common::with_policy(policy, keys, slots, SLOT_BYTES, |cache| {
            let capacity = slots as usize;
            let slots = vec![Slot::Free { reported: false }; capacity];
            let mut model = Model { cache, slots, capacity, tickets: vec![], pins: vec![] };
            for call in calls {
                model.apply(call);
                model.retire_and_check();
            }
        });
    }
}
