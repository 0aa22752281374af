//! The threads that the caller lends.

#[cfg(feature = "std")]
mod cores;
mod errand;
mod lock;
pub(crate) mod matmul;
#[cfg(feature = "std")]
mod pool;

#[cfg(feature = "std")]
pub(crate) use cores::Cores;
pub(crate) use errand::Errand;
pub(crate) use lock::Lock;
pub use matmul::matmul;
#[cfg(feature = "std")]
pub use pool::Pool;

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
    let items = Lock::new(items.fuse());
    workers.broadcast(&|| {
        while let Some(item) = items.with(workers, Iterator::next) {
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
    let outcome = Lock::new(Ok(()));
    for_each(workers, items, |item| {
        if let Err(error) = task(item) {
            outcome.with(workers, |outcome| *outcome = Err(error));
        }
    });
    outcome.into_inner()
}
