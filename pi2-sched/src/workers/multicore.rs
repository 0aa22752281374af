//! [`Workers`] for a board with several cores and no operating system.
//!
//! Start the other cores as your board does, give each a stack, and have it call
//! [`serve`](SpinPool::serve). The cores must have coherent caches and atomics that work between them,
//! which on aarch64 means that each has turned its MMU on.
//!
//! ```
//! use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
//! use pi2_sched::multicore::{Spin, SpinPool};
//!
//! static POOL: SpinPool = SpinPool::new(Spin);
//! static DONE: AtomicBool = AtomicBool::new(false);
//!
//! // A thread stands in for the second core.
//! let second = std::thread::spawn(|| POOL.serve_until(|| DONE.load(Relaxed)));
//! let mut squares = [0; 100];
//! pi2_sched::for_each(&POOL, squares.iter_mut().zip(0..), |(out, n)| *out = n * n);
//! assert_eq!(squares[9], 81);
//! DONE.store(true, Relaxed);
//! POOL.wake();
//! second.join().unwrap();
//! ```

use core::sync::atomic::Ordering::Relaxed;

use super::Workers;
use super::broadcast::{Broadcast, Finally, Job};
use super::sync::{AtomicBool, AtomicUsize, const_unless_loom};

/// How the cores of a [`SpinPool`] sleep between jobs. A wake-up that is lost costs speed, and never
/// a result.
pub trait Signal: Sync {
    /// Sleeps, unless [`wake`](Self::wake) has been called since this core last returned from here.
    /// It may return early.
    fn wait(&self);

    /// Wakes every core, once they can see what this one has written.
    fn wake(&self);

    /// As [`Workers::relax`]. No `wake` ends this wait, so it must not sleep until one.
    fn relax(&self, _round: u32) {
        core::hint::spin_loop();
    }
}

/// Cores never sleep. It suits any processor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spin;

impl Signal for Spin {
    fn wait(&self) {
        core::hint::spin_loop();
    }

    fn wake(&self) {}
}

/// Cores sleep in Arm's `wfe`, and `sev` wakes them.
#[cfg(any(target_arch = "aarch64", all(target_arch = "arm", target_os = "none")))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Wfe;

#[cfg(any(target_arch = "aarch64", all(target_arch = "arm", target_os = "none")))]
impl Signal for Wfe {
    #[inline]
    fn wait(&self) {
        // SAFETY: it only pauses this core.
        unsafe { core::arch::asm!("wfe", options(nostack, preserves_flags)) };
    }

    #[inline]
    fn wake(&self) {
        // Without the barrier the event could overtake the writes that it announces.
        // SAFETY: neither instruction changes a register or memory.
        unsafe { core::arch::asm!("dsb sy", "sev", options(nostack, preserves_flags)) };
    }
}

/// [`Workers`] of the caller and of whichever cores are [serving](Self::serve). It needs no allocator,
/// and can be a `static`.
///
/// A broadcast never waits for a core to wake: latecomers find it closed. One that is made while
/// another is under way runs on its caller alone.
pub struct SpinPool<S = Spin> {
    broadcast: Broadcast,
    /// The cores that are serving.
    helpers: AtomicUsize,
    /// Whether a helper has left this broadcast by unwinding. Its leaving orders the flag.
    panicked: AtomicBool,
    signal: S,
}

impl<S: Signal> SpinPool<S> {
    const_unless_loom! {
        /// A pool that no core has joined yet.
        pub fn new(signal: S) -> Self {
            Self {
                broadcast: Broadcast::new(),
                helpers: AtomicUsize::new(0),
                panicked: AtomicBool::new(false),
                signal,
            }
        }
    }

    /// Gives this core to the pool for good. Cores may join at any time.
    pub fn serve(&self) -> ! {
        loop {
            self.serve_until(|| false);
        }
    }

    /// Gives this core to the pool until `done`, as when it is to be powered down. That is asked between
    /// jobs: [`wake`](Self::wake) the pool after changing the answer.
    pub fn serve_until(&self, done: impl Fn() -> bool) {
        // Relaxed: the count only sizes tasks.
        self.helpers.fetch_add(1, Relaxed);
        let _leave = Finally(|| _ = self.helpers.fetch_sub(1, Relaxed));
        let mut helper = self.broadcast.helper();
        while !done() {
            if !helper.try_help(|job| self.work(job)) {
                self.signal.wait();
            }
        }
    }

    /// Wakes the cores that are serving.
    pub fn wake(&self) {
        self.signal.wake();
    }

    fn work(&self, job: Job) {
        let unwinding = Finally(|| self.panicked.store(true, Relaxed));
        job();
        core::mem::forget(unwinding);
    }
}

impl<S: Signal> Workers for SpinPool<S> {
    fn count(&self) -> usize {
        1 + self.helpers.load(Relaxed)
    }

    /// # Panics
    /// If the job panics on any core, where panics unwind.
    fn broadcast(&self, job: Job) {
        let Some(mut turn) = self.broadcast.try_turn() else { return job() };
        self.panicked.store(false, Relaxed);
        turn.run(job, |_| self.signal.wake(), |round| self.signal.relax(round));
        // Its share of the work would otherwise be silently missing.
        assert!(!self.panicked.load(Relaxed), "a job panicked on another core");
    }

    fn relax(&self, round: u32) {
        self.signal.relax(round);
    }
}

impl<S: Signal> core::fmt::Debug for SpinPool<S> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("SpinPool").field("count", &self.count()).finish()
    }
}
