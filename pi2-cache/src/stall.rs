//! Tests that a stalled thread blocks no other, by stopping one before each of its atomic
//! operations in turn.

use std::cell::RefCell;
use std::sync::atomic::{self, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::{Lookup, Policy, Segment, Shape};

thread_local! {
    /// Runs before each of this thread's atomic operations.
    static HOOK: RefCell<Box<dyn FnMut()>> = RefCell::new(Box::new(|| {}));
}

pub(crate) struct AtomicU32(atomic::AtomicU32);

impl AtomicU32 {
    pub(crate) fn new(value: u32) -> Self {
        Self(value.into())
    }

    /// Written out, so that a thread can also stall between the load and the swap.
    pub(crate) fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        change: impl Fn(u32) -> Option<u32>,
    ) -> Result<u32, u32> {
        loop {
            let old = self.load(fetch);
            if self.compare_exchange(old, change(old).ok_or(old)?, set, fetch).is_ok() {
                return Ok(old);
            }
        }
    }
}

impl std::ops::Deref for AtomicU32 {
    type Target = atomic::AtomicU32;

    fn deref(&self) -> &Self::Target {
        HOOK.with_borrow_mut(|hook| hook());
        &self.0
    }
}

const KEYS: u32 = 64;
/// Enough for two levels in the free set.
const SLOTS: u32 = 34;
const UNUSED: u8 = 0xff;

/// Uses a key as a caller would, and says whether it is now cached.
fn fetch(cache: Segment, key: u32) -> bool {
    let value = match cache.lookup(key) {
        Lookup::Hit(value) => value,
        Lookup::Fill(mut ticket) => {
            ticket.fill(key as u8);
            ticket.publish()
        }
        Lookup::Pending | Lookup::Full => return false,
    };
    assert_eq!(*value, [key as u8]);
    true
}

/// Takes every path: hit, abort, fill, eviction, refusal, shrinking and regrowth.
fn every_operation(cache: Segment) {
    fetch(cache, 0);
    drop(cache.reserve(40));
    for key in 40..44 {
        cache.seed(key, 0.5);
        fetch(cache, key);
    }
    fetch(cache, 44);
    let pinned = cache.get(40);
    cache.shrink(SLOTS - 3).unwrap();
    cache.reclaim(|_, bytes| bytes.fill(UNUSED));
    drop(pinned);
    cache.resize(SLOTS).unwrap();
}

/// Uses the same keys and slots as the stalled thread, and must get work done.
fn carry_on(cache: Segment) {
    let mut budget = 100_000;
    HOOK.set(Box::new(move || {
        budget -= 1;
        assert!(budget > 0, "spinning on the stalled thread");
    }));
    every_operation(cache);
    for key in 50..54 {
        cache.seed(key, 1.0);
        assert!(fetch(cache, key), "a hot key was kept out");
    }
    HOOK.set(Box::new(|| {}));
}

/// Returns false if the thread finished in fewer than `steps` operations.
fn stall_after(steps: u32, policy: Policy) -> bool {
    let shape = Shape::new(KEYS, SLOTS, 1).unwrap().with_policy(policy);
    let (mut metadata, mut data) = (vec![0; shape.metadata_bytes()], vec![0; shape.data_bytes()]);
    let cache = Segment::new(shape, &mut metadata, &mut data).unwrap();
    assert!((0..SLOTS - 2).all(|key| fetch(cache, key)));

    let stalled = thread::scope(|scope| {
        let (has_stalled, stall) = mpsc::channel();
        let (_resume_on_drop, resumed) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut count = 0..;
            HOOK.set(Box::new(move || {
                if count.next() == Some(steps) {
                    has_stalled.send(()).unwrap();
                    resumed.recv().unwrap_err();
                }
            }));
            every_operation(cache);
            HOOK.set(Box::new(|| {}));
        });
        stall.recv().map(|()| carry_on(cache)).is_ok()
    });

    // Once it has resumed and finished, no slot is lost or held twice.
    assert_eq!(cache.in_use(), 0);
    let cached: Vec<_> = (0..KEYS).filter_map(|key| cache.get(key)).collect();
    assert!(cached.iter().all(|value| **value == [value.key() as u8]));
    let free: Vec<_> = (0..KEYS).filter_map(|key| cache.reserve(key)).collect();
    assert_eq!((cached.len() as u32, free.len() as u32), (cache.len(), SLOTS - cache.len()));
    stalled
}

#[test]
fn a_thread_stalled_at_any_step_blocks_no_other() {
    for policy in [Policy::Frequent, Policy::Recent] {
        let stalls = (0..).take_while(|&steps| stall_after(steps, policy)).count();
        assert!(stalls > 100, "only {stalls} steps were seen: is the hook in use?");
    }
}
