//! What both paths work with.

use core::time::Duration;

use pi2_io::{Clock, Reader, Storage};
use pi2_kernels::{Input, InputGroup};

use crate::ahead::Ahead;
use crate::cache::Cache;
use crate::error::Error;
use crate::ffn::event::Observer;
use crate::ffn::model::Bank;
use crate::ffn::routing::Routing;
use crate::ffn::{Event, Selection, Stage, Stats};
use crate::id::LayerId;
use crate::plan::Config;
use crate::workers::Workers;

/// A call in progress, as every worker sees it.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub config: &'a Config,
    pub workers: &'a dyn Workers,
    pub cache: &'a Cache,
    /// The layer's banks, by expert.
    pub banks: &'a [Bank],
    /// The next layer's.
    pub following: &'a [Bank],
    pub routing: Routing<'a>,
    pub selection: Selection<'a>,
    /// The quantised input.
    pub groups: &'a [InputGroup],
    pub width: usize,
    pub tokens: usize,
}

impl<'a> Job<'a> {
    pub fn input(&self) -> Result<Input<'a>, Error> {
        Ok(Input::new(self.groups, self.width)?)
    }
}

/// The side of a call that one worker at a time has: the storage, and the counts.
pub(crate) struct Io<'a, S: Storage, C: Clock> {
    pub reader: &'a mut Reader<S, C>,
    pub ahead: &'a mut Ahead,
    pub stats: &'a mut Stats,
    pub waiting_since: &'a mut Option<Duration>,
    pub observer: &'a Observer,
    pub layer: LayerId,
}

impl<S: Storage, C: Clock> Io<'_, S, C> {
    pub fn begin_wait(&mut self) {
        self.waiting_since.get_or_insert_with(|| self.reader.now());
    }

    pub fn end_wait(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.record(Stage::Wait, since);
        }
    }

    /// Counts and reports a stage that ends now.
    pub fn record(&mut self, stage: Stage, since: Duration) {
        let now = self.reader.now();
        *match stage {
            Stage::Call(_) | Stage::Prefetch => &mut self.stats.time,
            Stage::Predict => &mut self.stats.predict_time,
            Stage::Wait => &mut self.stats.io_wait,
        } += now.saturating_sub(since);
        self.observer.tell(Event { stage, layer: self.layer, time: since..now });
    }
}
