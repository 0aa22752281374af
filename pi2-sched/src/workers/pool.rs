//! A thread pool made for broadcasts that last microseconds.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::Workers;
use super::broadcast::{Broadcast, INSIDE, Job};
use super::cores::{Cores, prefer};
use super::sync::thread::{self, JoinHandle};
use super::sync::{AtomicBool, AtomicUsize, Mutex};

#[cfg(all(test, loom))]
#[path = "../../tests/loom/pools.rs"]
mod loom;

/// How long a helper stays awake after its last job. Waking one costs tens of microseconds.
const LINGER: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 500 });
/// Waits longer than this many rounds give the core to any other thread that wants it.
const SPINS: u32 = if cfg!(loom) { 0 } else { 200 };

/// [`Workers`] on threads of their own, which sleep when there is nothing to do.
///
/// A broadcast never waits for a helper to wake: latecomers find it closed. One that is made
/// while another is under way runs on its caller alone.
pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

struct Shared {
    broadcast: Broadcast,
    /// Helpers from this number on stay asleep.
    active: AtomicUsize,
    stop: AtomicBool,
    /// Whether `panic` is set, which saves each broadcast the lock.
    panicked: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// A pool of `threads` workers, of which the caller is one. It has fewer if the system will
    /// not start that many. The others keep to the big cores, if there are enough of those.
    ///
    /// On Apple systems they take the calling thread's quality-of-service class instead, or
    /// user-initiated if it has chosen none.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            broadcast: Broadcast::new(),
            active: AtomicUsize::new(0),
            stop: AtomicBool::new(false),
            panicked: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let cores = if threads > 1 { Cores::detect().for_pool(threads) } else { None };
        #[cfg(target_vendor = "apple")]
        let class = super::apple::Class::for_helpers();
        let helpers = (0..threads.saturating_sub(1).min(INSIDE as usize)).map_while(|index| {
            let (shared, cores) = (Arc::clone(&shared), cores.clone());
            let serve = move || {
                cores.iter().for_each(|cores| prefer(cores));
                #[cfg(target_vendor = "apple")]
                class.adopt();
                shared.serve(index);
            };
            thread::Builder::new().name("pi2-worker".into()).spawn(serve).ok()
        });
        let pool = Self { helpers: helpers.collect(), shared };
        pool.set_count(threads);
        pool
    }

    /// How many of the cores that this process may use are at least half as fast as the fastest.
    pub fn big_cores() -> usize {
        Cores::detect().big()
    }

    /// Uses `threads` of the workers from the next broadcast on, at least one and at most all: for
    /// a device that is hot or low on charge. Any thread may call it.
    pub fn set_count(&self, threads: usize) {
        // Relaxed: unparking shows it to the helpers that must act on it.
        self.shared.active.store(threads.saturating_sub(1).min(self.helpers.len()), Relaxed);
        self.wake();
    }

    fn wake(&self) {
        let active = &self.helpers[..self.shared.active.load(Relaxed)];
        active.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Shared {
    fn take_panic(&self) -> Option<Box<dyn Any + Send>> {
        // Relaxed: a helper sets it before it leaves the broadcast.
        if !self.panicked.load(Relaxed) {
            return None;
        }
        self.panicked.store(false, Relaxed);
        self.panic.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn serve(&self, index: usize) {
        let (mut helper, mut round, mut since) = (self.broadcast.helper(), 0, None);
        while !self.stop.load(Relaxed) {
            if index >= self.active.load(Relaxed) {
                thread::park();
            } else if helper.try_help(|job| self.work(job)) {
                (round, since) = (0, None);
            } else if round < SPINS || since.get_or_insert_with(Instant::now).elapsed() < LINGER {
                relax(round);
                round = round.saturating_add(1);
            } else {
                if helper.may_sleep() {
                    thread::park();
                }
                (round, since) = (0, None);
            }
        }
    }

    /// Runs `job`, and keeps any panic for the caller.
    fn work(&self, job: Job) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(job)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            self.panicked.store(true, Relaxed);
        }
    }
}

fn relax(round: u32) {
    if round < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
}

impl Workers for Pool {
    fn count(&self) -> usize {
        1 + self.shared.active.load(Relaxed)
    }

    fn broadcast(&self, job: Job) {
        let shared = &*self.shared;
        let turn = if self.count() > 1 { shared.broadcast.try_turn() } else { None };
        let Some(mut turn) = turn else { return job() };
        // One is left over if the last caller's own share panicked too.
        shared.take_panic();
        let wake = |any_asleep| {
            if any_asleep {
                self.wake();
            }
        };
        turn.run(job, wake, relax);
        if let Some(panic) = shared.take_panic() {
            resume_unwind(panic);
        }
    }

    fn relax(&self, round: u32) {
        relax(round);
    }
}

impl Default for Pool {
    /// A worker for each big core that this process may use.
    fn default() -> Self {
        Self::new(Self::big_cores())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper catches its jobs' panics, so it has none to report.
            let _ = helper.join();
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("count", &self.count()).finish()
    }
}
