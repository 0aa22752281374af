//! What whole experts add to a step of decoding.
//!
//! Which of them a text needs follows the text and no profile, so their hit rate comes from a curve
//! that was fitted to the recorded routes of Qwen3-30B-A3B and Granite.

use super::profile::Experts;
use super::{Device, Plan, Profile};

/// The share of the caller's own work that lies between a prefetch and its call.
const ATTENTION: f64 = 0.8;

/// Bytes, and seconds.
#[derive(Default)]
pub(super) struct Step {
    pub touched: f64,
    pub missed: f64,
    pub reads: f64,
    /// Submitting reads and taking in what has landed, and waiting for the storage.
    pub handling: f64,
    pub waiting: f64,
}

impl Step {
    /// For `touched` bytes of experts, which take `compute` after the caller's own `dense` work.
    pub fn new(
        plan: &Plan,
        device: &Device,
        profile: &Profile,
        touched: f64,
        [dense, compute]: [f64; 2],
    ) -> Self {
        let Experts { all, each, .. } = profile.experts;
        // Whatever else there is, more tokens need, so it is cached first.
        let on_flash = plan.footprint.paged_bytes() as f64;
        if all == 0.0 || on_flash == 0.0 || touched == 0.0 {
            return Self { touched, ..Self::default() };
        }
        // Texts come back to their experts, the more so the more steps' worth of them is cached.
        let steps = (all - on_flash).max(0.0) / touched;
        let missed =
            touched * (on_flash / all).min(1.0) / (1.0 + 0.42 * steps + 0.03 * steps * steps);
        let (reads, layers) = (missed / each, profile.layers);

        // A layer waits for as much of its reads as its other work does not cover. Its misses vary
        // about geometrically, as a new topic brings many at once, or less where most experts miss.
        let lead = if plan.lookahead { ATTENTION * dense } else { 0.0 };
        let cover = (lead + compute * (1.0 - missed / touched)) / layers;
        let (read, mean) = (device.busy(1.0, each), reads / layers);
        let with_misses = (mean / (1.0 + mean)).max(mean.min(2.0) / 2.0);
        let reading = device.flash.latency.as_secs_f64() + read * mean / with_misses;
        let waiting = layers * with_misses * (reading - cover).max(0.0);
        // A pack's bytes are checked. Those of other files cost about as much, in pinning their pages
        // and in fetching them from where the device left them.
        let handling = reads * device.cpu_per_read.as_secs_f64() + missed / device.core_rate;
        Self { touched, missed, reads, handling, waiting }
    }
}
