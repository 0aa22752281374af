//! Asking the scheduler's planner about a whole model.

use anyhow::Result;
use pi2_sched::Config;
use pi2_sched::plan::{Device, Limits, Plan, Profile};

use super::Options;
use crate::attention::KvCache;
use crate::pack::{Manifest, ModelFile};
use crate::spec::{Dense, Stack};

/// Plans one model on one device, for any batch.
pub struct Planner {
    device: Device,
    profile: Profile,
    limits: Limits,
}

impl Planner {
    /// `config` is the scheduler's share of the [`Budget`](super::Budget) of `options`.
    pub fn new(
        device: Device,
        file: &mut ModelFile,
        (config, options): (Config, &Options),
    ) -> Result<Self> {
        let profile = file.profile(&config)?.dense_bytes(dense_bytes(&file.manifest, options)?);
        let mut limits = Limits::new(config);
        (limits.threads, limits.lookahead) = (Some(options.threads), options.reads.lookahead);
        Ok(Self { device, profile, limits })
    }

    /// Fixes the number of threads, or leaves it to the plan.
    #[must_use]
    pub fn threads(mut self, threads: Option<usize>) -> Self {
        self.limits.threads = threads;
        self
    }

    /// The plan for decoding `batch` sequences together.
    pub fn plan(&self, batch: usize) -> Result<Plan> {
        let mut limits = self.limits;
        limits.batch = batch;
        Ok(Plan::new(&self.device, &self.profile, &limits)?)
    }
}

/// What decoding a token reads outside the FFNs, with the context half full.
fn dense_bytes(manifest: &Manifest, options: &Options) -> Result<u64> {
    /// A layer's norms, routing and hand-overs between cores take about as long as reading this.
    const OVERHEAD: usize = 1 << 20;
    let (spec, decoder) = (&manifest.spec, manifest.spec.stack(Stack::Decoder));
    let mut bytes = KvCache::position_bytes(decoder.len(), spec.heads) * options.context / 2
        + decoder.len() * OVERHEAD;
    for entry in &manifest.matrices {
        let read = match entry.role {
            Dense::Embedding => manifest.is_tied(),
            Dense::CrossKey | Dense::CrossValue => false,
            _ => entry.layer.is_none_or(|layer| decoder.contains(&layer)),
        };
        bytes += if read { entry.bytes(spec)? } else { 0 };
    }
    Ok(bytes as u64)
}
