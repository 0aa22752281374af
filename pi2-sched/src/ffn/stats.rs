//! What an engine counts.

use core::time::Duration;

/// What an engine has done since it was made, or since
/// [`take_stats`](crate::Engine::take_stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Neurons that could have been computed, counted for each token.
    pub neurons: u64,
    /// Those that were selected.
    pub selected: u64,
    /// Those of the selected that an accelerator computed.
    pub accelerated: u64,
    /// Products that [`multiply`](crate::Engine::multiply) ran there.
    pub accelerated_products: u64,
    /// Time for which the CPU had finished its part of a decode call and the accelerator had not.
    pub accelerator_wait: Duration,
    /// Bundles that were found in RAM, or in mapped flash. A batch counts each once.
    pub hits: u64,
    /// Bundles that had to come from the storage.
    pub misses: u64,
    /// Bundles that [`prefetch`](crate::Engine::prefetch) asked for.
    pub prefetched: u64,
    /// Those that a call then needed.
    pub prefetch_hits: u64,
    /// Requests made of the device.
    pub reads: u64,
    /// The bytes that they asked for.
    pub flash_bytes: u64,
    /// Time spent in calls and prefetches, of which the next two are parts.
    pub time: Duration,
    /// Time spent selecting neurons.
    pub predict_time: Duration,
    /// Time for which the worker that submits reads had nothing to do but wait for them.
    pub io_wait: Duration,
}

impl Stats {
    /// The share of neurons that were selected, or 1 before any call.
    pub fn selected_share(&self) -> f64 {
        share(self.selected, self.neurons)
    }

    /// The share of the selected neurons that an accelerator computed, or 0 before any call.
    pub fn accelerator_share(&self) -> f64 {
        self.accelerated as f64 / self.selected.max(1) as f64
    }

    /// The share of bundles that were found in RAM, or 1 before any call.
    pub fn hit_rate(&self) -> f64 {
        share(self.hits, self.hits + self.misses)
    }
}

fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 { 1.0 } else { part as f64 / whole as f64 }
}
