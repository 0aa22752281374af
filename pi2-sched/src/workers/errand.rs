use super::{Lock, Workers};

/// Workers of which the first to take up a job does something else before it.
pub(crate) struct Errand<'a, F> {
    workers: &'a dyn Workers,
    errand: Lock<Option<F>>,
}

impl<'a, F> Errand<'a, F> {
    pub fn new(workers: &'a dyn Workers, errand: F) -> Self {
        Self { workers, errand: Lock::new(Some(errand)) }
    }
}

impl<F: FnOnce() + Send> Workers for Errand<'_, F> {
    fn count(&self) -> usize {
        self.workers.count()
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        self.workers.broadcast(&|| {
            if let Some(errand) = self.errand.with(self.workers, Option::take) {
                errand();
            }
            job();
        });
    }

    fn relax(&self, round: u32) {
        self.workers.relax(round);
    }
}
