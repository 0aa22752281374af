//! llama.cpp's threads as the engine's workers.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pi2_sched::{ForeignJob, Workers};

use crate::ffi::{Backend, pi2_broadcast};

pub struct Threads {
    /// Held during a broadcast, as a back end runs one graph at a time.
    cpu: Mutex<Backend>,
    count: usize,
}

// SAFETY: a CPU back end may be used from any one thread at a time.
unsafe impl Send for Backend {}

impl Threads {
    pub fn new(cpu: Backend, count: usize) -> Self {
        Self { cpu: Mutex::new(cpu), count }
    }
}

impl Workers for Threads {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        let Some(cpu) = self.cpu.try_lock().ok().filter(|_| self.count > 1) else { return job() };
        ForeignJob::scope(job, move |job| {
            // SAFETY: the back end is idle while ours computes, and the call waits for all its threads.
            unsafe { pi2_broadcast(*cpu, work, std::ptr::from_ref(job).cast()) };
        });
    }

    fn relax(&self, round: u32) {
        if round < 2000 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

unsafe extern "C" fn work(_node: *mut c_void, _thread: c_int, _of: c_int, job: *const c_void) {
    // SAFETY: it is what `broadcast` passed.
    unsafe { &*job.cast::<ForeignJob>() }.run();
}
