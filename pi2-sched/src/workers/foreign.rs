//! Passing a job through a thread pool that is written in another language.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
#[cfg(feature = "std")]
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
#[cfg(feature = "std")]
use std::sync::{Mutex, PoisonError};

/// The job of a [`Workers::broadcast`](super::Workers::broadcast), in a form that C code may call.
///
/// ```
/// use core::ffi::c_void;
/// use pi2_sched::ForeignJob;
/// # unsafe fn c_pool_run(work: unsafe extern "C" fn(*const c_void), argument: *const c_void) {
/// #     unsafe { work(argument) }
/// # }
///
/// unsafe extern "C" fn work(job: *const c_void) {
///     // SAFETY: the pool passes its argument on, and returns only when every call has ended.
///     unsafe { &*job.cast::<ForeignJob>() }.run();
/// }
///
/// fn broadcast(job: &(dyn Fn() + Sync)) {
///     // SAFETY: the argument is what `work` expects.
///     ForeignJob::scope(job, |job| unsafe { c_pool_run(work, core::ptr::from_ref(job).cast()) });
/// }
/// # broadcast(&|| ());
/// ```
pub struct ForeignJob<'a> {
    job: &'a (dyn Fn() + Sync),
    has_run: AtomicBool,
    #[cfg(feature = "std")]
    panic: Mutex<Option<Box<dyn core::any::Any + Send>>>,
}

impl<'a> ForeignJob<'a> {
    /// Lends `job` to `broadcast`, which has the pool's threads [`run`](Self::run) it and waits for them.
    /// If none did, as when the pool has failed, it runs here. If it panicked, the panic goes on from here.
    pub fn scope(job: &'a (dyn Fn() + Sync), broadcast: impl FnOnce(&Self)) {
        let lent = Self {
            job,
            has_run: AtomicBool::new(false),
            #[cfg(feature = "std")]
            panic: Mutex::new(None),
        };
        broadcast(&lent);
        #[cfg(feature = "std")]
        if let Some(panic) = lent.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        if !lent.has_run.into_inner() {
            job();
        }
    }

    /// Calls the job on this thread. With `std`, a panic does not unwind into the caller.
    pub fn run(&self) {
        // Relaxed is enough, as `scope` reads it only after the pool has waited for its threads.
        self.has_run.store(true, Relaxed);
        #[cfg(feature = "std")]
        if let Err(panic) = catch_unwind(AssertUnwindSafe(self.job)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
        #[cfg(not(feature = "std"))]
        (self.job)();
    }
}

impl core::fmt::Debug for ForeignJob<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("ForeignJob").finish_non_exhaustive()
    }
}
