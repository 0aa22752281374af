//! What a step of decoding costs under a plan.
//!
//! It takes neurons to be needed independently, at the profile's rates, and the cache to hold the
//! most frequent. Real text repeats itself, so a real model hits more often than this says.

use core::time::Duration;

use super::experts::Step;
use super::profile::Experts;
use super::{Device, Plan, Profile};
use crate::ffn::decode::COVERED;
use crate::pack::schema::CLUSTER;
use crate::store::SUBMIT_BATCH;

/// The share of a sparse FFN's selected neurons whose gate fires: the paper's figure.
const FIRING: f64 = 0.8;
/// The share of prefetched bundles that are then needed.
const FORESIGHT: f64 = 0.85;
/// Checking a bundle that has landed and finding it a slot cost about this many passes over it.
const HANDLING: f64 = 3.0;
/// The share of the reads' cost that only the leader can pay. The rest slows every worker.
const LEADING: f64 = 0.5;
/// A prefetch runs about this share of the predictor.
const GUESSING: f64 = 0.6;

/// One step of decoding, in which each sequence of the batch gains a token.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Forecast {
    /// The tokens in the step.
    pub tokens: usize,
    /// The caller's own work.
    pub dense: Duration,
    /// Selecting neurons.
    pub predict: Duration,
    /// Computing them, and handling their reads.
    pub ffn: Duration,
    /// Waiting for the storage.
    pub io_wait: Duration,
    /// The share of bundles found in RAM.
    pub hit_rate: f64,
    /// Requests made of the storage.
    pub reads: f64,
    /// The bytes that they ask for.
    pub flash_bytes: f64,
}

/// The bundles of one step.
#[derive(Default)]
struct Traffic {
    /// Counted for each token, and once.
    selected: f64,
    touched: f64,
    misses: f64,
    /// Runs of misses that lie near enough to be one read.
    runs: f64,
    /// Bundles that are read only because they lie inside a run.
    bridged: f64,
}

impl Forecast {
    /// The whole step.
    pub fn time(&self) -> Duration {
        [self.predict, self.ffn, self.io_wait]
            .into_iter()
            .fold(self.dense, Duration::saturating_add)
    }

    /// The total of all sequences.
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time().as_secs_f64()
    }

    pub(super) fn of(plan: &Plan, device: &Device, profile: &Profile, tokens: usize) -> Self {
        let (batch, bundle) = (tokens as f64, profile.extents.bundle_bytes as f64);
        let cores = device.strength(plan.threads);
        let rate = device.memory_rate.min(cores * device.core_rate);
        // Weights are streamed once and multiplied by each token.
        let product_at = |rate: f64, streamed: f64, multiplied: f64| {
            (streamed / rate).max(multiplied * profile.density / (cores * device.core_macs))
        };
        let dense = product_at(rate, profile.dense_bytes, batch * profile.dense_bytes);
        // Mapped weights come from the flash as they are multiplied.
        let limit = if plan.footprint.is_mapped() { device.flash.bandwidth as f64 } else { rate };
        let product = |streamed, multiplied| product_at(rate.min(limit), streamed, multiplied);
        let predictors = any(profile.predictor_usage, tokens) / profile.predictor_usage;
        let predict =
            product(predictors * profile.predictor_bytes, batch * profile.predictor_bytes);

        let traffic = Traffic::of(plan, profile, tokens);
        let read_share = if profile.sparse { (1.0 + 2.0 * FIRING) / 3.0 } else { 1.0 };
        let [streamed, multiplied] =
            [traffic.touched, traffic.selected].map(|n| n * bundle * read_share);
        let compute = product(streamed, multiplied) / device.sparse_efficiency;
        let compute = compute * (1.0 - plan.accelerator_share);

        let slack = profile.extents.alignment as f64 / 2.0;
        let mut reads = traffic.runs;
        let mut bytes = traffic.misses * bundle + traffic.bridged * profile.stride + reads * slack;
        let mut round_trips = if traffic.misses > 0.0 { profile.layers } else { 0.0 };
        // A prefetch reads whole bundles.
        if let Some(head) = profile.head.filter(|_| plan.two_phase() && !plan.lookahead) {
            bytes -= reads * (1.0 - FIRING) * (bundle - head);
            (reads, round_trips) = (reads * (1.0 + FIRING), 2.0 * round_trips);
        }
        let lookahead = plan.lookahead && traffic.misses > 0.0;
        if lookahead {
            (reads, bytes) = (reads * (2.0 - FORESIGHT), bytes * (2.0 - FORESIGHT));
        }
        let (flash, latency) = (device.flash, device.flash.latency.as_secs_f64());
        let depth = plan.queue_depth().min(flash.queue_depth) as f64;
        let channel = device.busy(reads, bytes);
        let reading = channel.max((channel + reads * latency) / depth) + round_trips * latency;

        // Reading begins once a layer's neurons are guessed, and overlaps whatever follows.
        // Other workers compute while the leader submits.
        let submitting = reads * device.cpu_per_read.as_secs_f64()
            + HANDLING * traffic.misses * bundle / device.core_rate;
        // The device rests while a layer's first batch is queued, and its last one taken in.
        let ends = submitting * (2.0 * SUBMIT_BATCH as f64 * profile.layers / reads).min(1.0);
        let (ffn, overlapped) = if lookahead {
            let ffn = (LEADING * submitting - dense).max(compute + submitting / cores);
            let foreseen = FORESIGHT * f64::from(COVERED) * reading;
            (ffn, ffn - ends + foreseen.min(dense + predict))
        } else {
            let ffn = (LEADING * submitting).max(compute + submitting / cores);
            (ffn, ffn - ends)
        };
        let Experts { all, needed, .. } = profile.experts;
        let touched = all * any(needed / all.max(1.0), tokens);
        let streaming = product(touched, batch * needed) / device.sparse_efficiency
            * (1.0 - plan.accelerator_share);
        let experts = Step::new(plan, device, profile, touched, [dense, streaming]);
        let missed = traffic.misses * bundle + experts.missed;
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Self {
            tokens,
            dense: seconds(dense),
            predict: seconds(if lookahead { (1.0 + GUESSING) * predict } else { predict }),
            ffn: seconds(ffn + streaming + experts.handling),
            io_wait: seconds((reading - overlapped).max(0.0) + experts.waiting),
            hit_rate: 1.0 - missed / (traffic.touched * bundle + experts.touched).max(1.0),
            reads: reads + experts.reads,
            flash_bytes: bytes + experts.missed,
        }
    }
}

impl Traffic {
    fn of(plan: &Plan, profile: &Profile, tokens: usize) -> Self {
        let by_neuron = plan.footprint.ffn_bytes() as f64 - profile.experts.all;
        let cached = plan.footprint.cache_bytes() as f64 / by_neuron.max(1.0);
        let all: f64 = profile.bins.iter().map(|bin| bin.neurons).sum();
        let is_paged = cached < 1.0 && !plan.footprint.is_mapped();
        let mut room = if is_paged { cached * all } else { f64::INFINITY };
        let bundle = profile.extents.bundle_bytes as f64;
        // How many of the bundles before a miss would join its read, had they missed too.
        let reach = ((f64::from(plan.merge_gap()) + bundle) / profile.stride) as usize;
        let mut it = Self::default();
        for bin in profile.bins.iter().filter(|bin| bin.neurons > 0.0) {
            let chance = any(bin.needed / bin.neurons, tokens);
            let misses = (bin.neurons - room).max(0.0) * chance;
            room = (room - bin.neurons).max(0.0);
            it.selected += bin.needed * tokens as f64;
            it.touched += bin.neurons * chance;
            it.misses += misses;
            // Neighbours are of one expert, which is known to be in use.
            let chance = (chance / any(profile.predictor_usage, tokens)).min(1.0);
            let joins = any(chance, reach);
            it.runs += misses * (1.0 - joins).max(1.0 / CLUSTER as f64);
            // The gap before a miss is geometric. This is its mean, with zero for those out of reach.
            let gap = joins / chance.max(f64::MIN_POSITIVE) - joins - reach as f64 * (1.0 - joins);
            it.bridged += misses * gap.max(0.0);
        }
        it
    }
}

/// The chance that something happens at least once in `tries`.
fn any(chance: f64, tries: usize) -> f64 {
    let (mut never, mut square, mut tries) = (1.0, 1.0 - chance, tries);
    while tries > 0 {
        never *= if tries % 2 == 1 { square } else { 1.0 };
        (square, tries) = (square * square, tries / 2);
    }
    1.0 - never
}
