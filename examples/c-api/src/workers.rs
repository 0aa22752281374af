//! The threads that an engine computes on: the C side's, its own, or the calling one alone.

use core::ffi::c_void;
#[cfg(feature = "std")]
use std::sync::{Arc, Weak};

#[cfg(feature = "std")]
use pi2_sched::Pool;
use pi2_sched::{ForeignJob, Workers};

use crate::pointers::required;
use crate::status::Result;
use crate::system::pi2_system;

/// The caller's own threads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pi2_workers {
    /// Passed to `broadcast`. It must outlive the engine.
    pub context: *mut c_void,
    /// How many threads there are, with the calling one. It never changes a result.
    pub count: usize,
    /// Calls `job(argument)` on this thread and on as many others as are free, and returns when
    /// every call that began has ended. Any one call can do all the work.
    pub broadcast: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            job: unsafe extern "C" fn(argument: *mut c_void),
            argument: *mut c_void,
        ),
    >,
}

pub(crate) enum Threads {
    Lent(Lent),
    #[cfg(feature = "std")]
    Pool(Arc<Pool>),
    #[cfg(not(feature = "std"))]
    Inline,
}

impl Threads {
    /// `workers`, or else as many of the library's own as a configuration's `threads` asks for.
    pub fn new(workers: Option<&pi2_workers>, threads: usize, system: pi2_system) -> Result<Self> {
        match (workers, threads) {
            (Some(&workers), _) => {
                required("broadcast", workers.broadcast).map(|_| Self::Lent(Lent(workers, system)))
            }
            #[cfg(feature = "std")]
            (None, 0) => Ok(Self::Pool(Arc::default())),
            #[cfg(feature = "std")]
            (None, _) => Ok(Self::Pool(Arc::new(Pool::new(threads)))),
            #[cfg(not(feature = "std"))]
            (None, 0 | 1) => Ok(Self::Inline),
            #[cfg(not(feature = "std"))]
            (None, _) => Err(crate::status::Failure(
                crate::status::PI2_ERROR_UNSUPPORTED,
                crate::platform::message(&"this build cannot start threads; give it `workers`"),
            )),
        }
    }

    pub fn get(&self) -> &dyn Workers {
        match self {
            Self::Lent(workers) => workers,
            #[cfg(feature = "std")]
            Self::Pool(pool) => &**pool,
            #[cfg(not(feature = "std"))]
            Self::Inline => &pi2_sched::Inline,
        }
    }

    /// The same, if they are the engine's own.
    #[cfg(feature = "std")]
    pub fn pool(&self) -> Weak<Pool> {
        if let Self::Pool(pool) = self { Arc::downgrade(pool) } else { Weak::new() }
    }
}

/// The C side's threads, and the system that they yield to.
pub(crate) struct Lent(pi2_workers, pi2_system);

// SAFETY: the header says that the functions are called from any thread.
unsafe impl Send for Lent {}
// SAFETY: the engine makes one broadcast at a time, and the header lets several threads relax at once.
unsafe impl Sync for Lent {}

unsafe extern "C" fn work(job: *mut c_void) {
    // SAFETY: `broadcast` passed this, and does not return before every call has ended.
    unsafe { &*job.cast::<ForeignJob>() }.run();
}

impl Workers for Lent {
    fn count(&self) -> usize {
        self.0.count.max(1)
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        let Some(broadcast) = self.0.broadcast else { return job() };
        ForeignJob::scope(job, |job| {
            // SAFETY: the context is alive, and the argument is the one that `work` expects.
            unsafe { broadcast(self.0.context, work, core::ptr::from_ref(job).cast_mut().cast()) };
        });
    }

    fn relax(&self, round: u32) {
        if round < 200 { core::hint::spin_loop() } else { self.1.relax() }
    }
}

#[cfg(test)]
mod tests {
    use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;
    use crate::status::{PI2_ERROR_PANIC, guard};

    type Job = unsafe extern "C" fn(*mut c_void);

    fn workers(broadcast: unsafe extern "C" fn(*mut c_void, Job, *mut c_void)) -> Lent {
        let workers =
            pi2_workers { context: std::ptr::null_mut(), count: 2, broadcast: Some(broadcast) };
        Lent(workers, pi2_system::HOSTED)
    }

    #[test]
    fn a_panic_in_a_job_passes_around_the_callback() {
        unsafe extern "C" fn call(_: *mut c_void, job: Job, argument: *mut c_void) {
            // SAFETY: the job is given its own argument.
            unsafe { job(argument) }
        }
        let status = guard(|| {
            workers(call).broadcast(&|| panic!("a bug"));
            Ok(())
        });
        assert_eq!(status, PI2_ERROR_PANIC);
    }

    #[test]
    fn a_job_that_the_callback_drops_is_still_done() {
        extern "C" fn ignore(_: *mut c_void, _: Job, _: *mut c_void) {}
        let done = AtomicBool::new(false);
        workers(ignore).broadcast(&|| done.store(true, Relaxed));
        assert!(done.into_inner());
    }
}
