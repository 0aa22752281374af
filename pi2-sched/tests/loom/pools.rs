//! Both pools under loom, which tries the interleavings and the stale reads that the memory model
//! allows. `Pool`'s helpers sleep as soon as they are idle, so every test races with that too.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p pi2-sched --lib loom`

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;

use super::Pool;
use crate::Workers;
use crate::multicore::{Signal, SpinPool};
use crate::workers::sync::{AtomicBool, AtomicUsize, thread};

/// Plain memory. loom fails the test if a write is not ordered with every other access.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and checks each access before it is made.
unsafe impl Sync for Plain {}

impl Plain {
    fn get(&self) -> usize {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: usize) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

fn model(preemptions: usize, test: fn()) {
    let mut builder = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS overrides this.
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(test);
}

/// Broadcasts a job that reads what the caller wrote and writes what the caller will read.
/// Returns how many workers ran it.
fn exchange(pool: &dyn Workers) -> usize {
    let (input, outputs) = (Plain::default(), <[Plain; 3]>::default());
    let calls = AtomicUsize::new(0);
    input.set(7);
    pool.broadcast(&|| outputs[calls.fetch_add(1, Relaxed)].set(input.get()));
    // This races with any helper that is still inside.
    input.set(0);
    let calls = calls.load(Relaxed);
    assert_eq!(outputs.iter().map(Plain::get).sum::<usize>(), 7 * calls);
    calls
}

/// Broadcasts a job that the caller does not leave until a helper has come. If none wakes, loom
/// fails the test for spinning.
fn meet(pool: &Pool) {
    let (caller, helpers) = (thread::current().id(), AtomicUsize::new(0));
    pool.broadcast(&|| {
        if thread::current().id() != caller {
            helpers.fetch_add(1, Relaxed);
        }
        while helpers.load(Relaxed) == 0 {
            thread::yield_now();
        }
    });
}

#[test]
fn writes_are_visible_and_no_helper_is_inside_afterwards() {
    model(4, || {
        let pool = Pool::new(2);
        assert!((0..2).all(|_| (1..=2).contains(&exchange(&pool))));
    });
    model(2, || assert!(exchange(&Pool::new(3)) >= 1));
}

#[test]
fn a_helper_going_to_sleep_misses_no_broadcast() {
    model(4, || {
        let pool = Pool::new(2);
        (0..2).for_each(|_| meet(&pool));
    });
}

#[test]
fn a_helper_comes_back_when_the_count_is_raised() {
    model(3, || {
        let pool = Arc::new(Pool::new(2));
        pool.set_count(1);
        assert_eq!(exchange(&*pool), 1);
        let other = Arc::clone(&pool);
        let raise = thread::spawn(move || other.set_count(2));
        exchange(&*pool);
        raise.join().unwrap();
        meet(&pool);
    });
}

#[test]
fn two_callers_take_turns_or_work_alone() {
    model(2, || {
        let pool = Arc::new(Pool::new(2));
        let other = Arc::clone(&pool);
        let second = thread::spawn(move || exchange(&*other));
        assert!(exchange(&*pool) >= 1 && second.join().unwrap() >= 1);
    });
}

/// loom reports a deadlock if a helper sleeps on.
#[test]
fn dropping_ends_helpers_that_are_starting_asleep_or_unused() {
    model(3, || {
        let pool = Pool::new(3);
        pool.set_count(2);
        let shared = Arc::downgrade(&pool.shared);
        drop(pool);
        assert_eq!(shared.strong_count(), 0);
    });
}

/// It orders nothing, so the pool's own atomics have to.
struct Yield;

impl Signal for Yield {
    fn wait(&self) {
        thread::yield_now();
    }

    fn wake(&self) {}

    fn relax(&self, _: u32) {
        thread::yield_now();
    }
}

#[test]
fn a_core_that_joins_a_spin_pool_sees_each_job_once() {
    static MOST: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    model(4, || {
        let shared = Arc::new((SpinPool::new(Yield), AtomicBool::new(false)));
        let other = Arc::clone(&shared);
        let helper = thread::spawn(move || other.0.serve_until(|| other.1.load(Relaxed)));
        MOST.fetch_max(exchange(&shared.0) + exchange(&shared.0), Relaxed);
        shared.1.store(true, Relaxed);
        helper.join().unwrap();
    });
    assert_eq!(MOST.load(Relaxed), 4, "in some order the helper takes part in both");
}
