//! Real threads on a small segment. Slots are read and written as plain memory, so under
//! ThreadSanitizer a missing ordering shows as a data race.

mod common;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use common::{POLICIES, fetch, with_policy};
use pi2_cache::{Lookup, Pinned, Segment};

const KEYS: u32 = 120;
const SLOTS: u32 = 40;
const READERS: u64 = 4;
const CALLS: usize = 100_000;
/// No key's byte.
const RUBBISH: u8 = 0xff;

fn check(value: &Pinned) {
    assert!(value.iter().all(|&byte| byte == value.key() as u8), "{value:?} holds {:?}", &**value);
}

/// Holds a few pins at a time, and keeps changing which keys are hot so that evictions go on.
fn read(cache: Segment, seed: u64, seen: &AtomicUsize) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut held = VecDeque::new();
    for _ in 0..CALLS {
        let key = rng.u32(..KEYS);
        match rng.u32(..64) {
            0..8 => cache.seed(key, rng.f32()),
            8..16 => held.extend(cache.get(key)),
            16..20 => cache.reserve(key).into_iter().for_each(|mut failed| failed.fill(RUBBISH)),
            20..24 => {
                if let Lookup::Fill(mut failed) = cache.lookup(key) {
                    failed.fill(RUBBISH);
                }
            }
            24 => thread::yield_now(),
            _ => held.extend(fetch(cache, key)),
        }
        if held.len() > 3 || rng.bool() {
            let Some(value) = held.pop_front() else { continue };
            check(&value);
            seen.fetch_add(1, Relaxed);
        }
    }
}

fn resize(cache: Segment, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..CALLS / 50 {
        let slots = if rng.bool() { SLOTS } else { rng.u32(..SLOTS) };
        if rng.bool() { cache.resize(slots) } else { cache.shrink(slots) }.unwrap();
        cache.reclaim(|_, bytes| bytes.fill(RUBBISH));
        thread::yield_now();
    }
    cache.resize(SLOTS).unwrap();
}

#[test]
fn readers_fillers_and_resizers_never_share_a_slot() {
    for policy in POLICIES {
        with_policy(policy, KEYS, SLOTS, 32, |cache| {
            let seen = &AtomicUsize::new(0);
            thread::scope(|scope| {
                for seed in 0..READERS {
                    scope.spawn(move || read(cache, seed, seen));
                }
                for seed in READERS..READERS + 2 {
                    scope.spawn(move || resize(cache, seed));
                }
            });
            assert!(seen.load(Relaxed) > 0);

            assert_eq!(cache.in_use(), 0);
            let cached: Vec<_> =
                (0..KEYS).filter_map(|key| cache.get(key)).inspect(check).collect();
            let free: Vec<_> = (0..KEYS).filter_map(|key| cache.reserve(key)).collect();
            assert_eq!(
                (cached.len() as u32, free.len() as u32),
                (cache.len(), SLOTS - cache.len())
            );
        });
    }
}
