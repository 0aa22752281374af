//! Doing one thing on the side while a job begins.

use spin::mutex::SpinMutex;

use super::Workers;

/// Workers of which the first to take up a job runs a prologue before it.
pub(crate) struct WithPrologue<'a, F> {
    workers: &'a dyn Workers,
    prologue: SpinMutex<Option<F>>,
}

impl<'a, F> WithPrologue<'a, F> {
    pub fn new(workers: &'a dyn Workers, prologue: F) -> Self {
        Self { workers, prologue: SpinMutex::new(Some(prologue)) }
    }
}

impl<F: FnOnce() + Send> Workers for WithPrologue<'_, F> {
    fn count(&self) -> usize {
        self.workers.count()
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        self.workers.broadcast(&|| {
            if let Some(prologue) = self.prologue.try_lock().and_then(|mut it| it.take()) {
                prologue();
            }
            job();
        });
    }

    fn relax(&self, round: u32) {
        self.workers.relax(round);
    }
}
