//! The threads that the caller lends.

#[cfg(all(feature = "std", any(target_vendor = "apple", test)))]
mod apple;
mod broadcast;
#[cfg(feature = "std")]
mod cores;
mod foreign;
pub(crate) mod matmul;
pub mod multicore;
#[cfg(feature = "std")]
mod pool;
mod prologue;
pub(crate) mod sync;

#[cfg(feature = "std")]
pub(crate) use cores::Cores;
pub use foreign::ForeignJob;
pub use matmul::matmul;
#[cfg(feature = "std")]
pub use pool::Pool;
pub(crate) use prologue::WithPrologue;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Cores that can run a job together. An engine shares them with its own attention.
///
/// Jobs divide their work by claiming it, so any one worker can finish a job alone and a slow or
/// absent worker holds nobody up.
pub trait Workers: Sync {
    /// How many calls of a job may run at once. It sizes tasks and never changes a result.
    fn count(&self) -> usize;

    /// Calls `job` at least once, and on as many other cores as are free. Returns when every call
    /// that began has ended.
    fn broadcast(&self, job: &(dyn Fn() + Sync));

    /// Called over and over by a worker that waits for another, with how often it has been called
    /// in this wait. Where workers may share a core, it should soon yield.
    fn relax(&self, _round: u32) {
        core::hint::spin_loop();
    }
}

/// The calling thread alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inline;

impl Workers for Inline {
    fn count(&self) -> usize {
        1
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        job();
    }
}

/// Runs `task` on each item, on whichever worker is free, without allocating.
///
/// ```
/// let mut squares = [0; 100];
/// pi2_sched::for_each(&pi2_sched::Inline, squares.iter_mut().zip(0..), |(out, n)| *out = n * n);
/// assert_eq!(squares[9], 81);
/// ```
pub fn for_each<I: Iterator + Send>(
    workers: &dyn Workers,
    items: I,
    task: impl Fn(I::Item) + Sync,
) {
    if workers.count() == 1 || items.size_hint().1.is_some_and(|most| most <= 1) {
        return items.for_each(task);
    }
    let items = SpinMutex::new(items.fuse());
    workers.broadcast(&|| {
        let next = || lock(workers, &items).next();
        while let Some(item) = next() {
            task(item);
        }
    });
}

/// [`for_each`] for tasks that can fail. It returns one of the errors.
pub(crate) fn try_for_each<I: Iterator + Send, E: Send>(
    workers: &dyn Workers,
    items: I,
    task: impl Fn(I::Item) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let outcome = SpinMutex::new(Ok(()));
    for_each(workers, items, |item| {
        if let Err(error) = task(item) {
            *lock(workers, &outcome) = Err(error);
        }
    });
    outcome.into_inner()
}

/// Takes a lock that guards a few instructions. Its holder may have lost its core, so waiters
/// [`relax`](Workers::relax).
pub(crate) fn lock<'a, T>(workers: &dyn Workers, mutex: &'a SpinMutex<T>) -> SpinMutexGuard<'a, T> {
    let mut round = 0u32;
    loop {
        if let Some(guard) = mutex.try_lock() {
            return guard;
        }
        while mutex.is_locked() {
            workers.relax(round);
            round = round.saturating_add(1);
        }
    }
}
