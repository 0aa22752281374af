//! Sharing out the memory of the whole process. The scheduler gets what the rest leaves.

use anyhow::{Result, bail};
use pi2_sched::{Config, Footprint, host};

use super::multiplier::Multiplier;
use super::{Forward, Options};
use crate::attention::KvCache;
use crate::memory::{self, Resident};
use crate::pack::ModelFile;
use crate::size::Size;
use crate::spec::Stack;

const MIB: u64 = 1 << 20;
/// For code that has not run yet, the allocator's slack, text and the sampler.
const MARGIN: u64 = 4 * MIB;
/// The stack that a thread touches, with its room for attention.
const THREAD: u64 = 256 << 10;
/// For each token of a sequence: its place in the history and in the answer, which grows by doubling.
const SEQUENCE_TOKEN: usize = 16;
/// For each token of the context: its text, and its place in a report.
const REPORTED_TOKEN: usize = 96;
/// How much the baseline may differ between two runs of one command.
const JITTER: u64 = MIB;

/// Where a model's memory goes, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// What all of it must fit in, if that is known.
    pub limit: Option<u64>,
    /// The program, its threads and whatever it has loaded already, such as the tokenizer.
    pub baseline: u64,
    /// Attention weights, norms, the output matrix, and the embeddings unless they stay on flash.
    pub resident: u64,
    /// Whether they do, which leaves more for the cache.
    pub embeddings_on_flash: bool,
    /// Keys and values, once the context is full.
    pub context: u64,
    /// Activations, logits, tables, and what is left for an accelerator.
    pub scratch: u64,
    /// Predictors, read buffers and the cache.
    pub engine: Footprint,
}

impl Budget {
    /// Works it out without reading any weights, and refuses a limit that is too small. Also
    /// returns the scheduler's configuration.
    pub fn plan(file: &mut ModelFile, options: &Options) -> Result<(Self, Config)> {
        let (spec, &Options { batch, context, .. }) = (file.spec(), options);
        let layers = spec.stack(Stack::Decoder).len();
        let context_bytes = KvCache::bytes(layers, spec.heads, options.forks.positions(context))
            + spec.encoder.map_or(0, |_| KvCache::bytes(layers, spec.heads, batch));
        // Two more rows of logits are each sampler's candidates, and one is the prompt's.
        let rows = options.logit_rows + 2 * options.forks.count + 1;
        let floats = batch * spec.width + rows * spec.vocabulary;
        let scratch = Forward::bytes(spec, batch, context)
            + Multiplier::bytes(spec, batch)
            + floats * size_of::<f32>()
            + context * (options.forks.count * SEQUENCE_TOKEN + REPORTED_TOKEN)
            + (options.reserved + options.text) as usize;

        memory::trim();
        let Resident { now, peak } = Resident::measure().unwrap_or(Resident { now: 0, peak: 0 });
        let baseline = now + MARGIN + options.threads as u64 * THREAD;
        // The embeddings that can stay on flash do so, unless there is room for the whole model.
        let spare = file.spare_bytes()?;
        let resident = file.manifest.resident_bytes()? - spare;
        let own = baseline + resident + context_bytes as u64 + scratch as u64;
        let limit = limit(options.memory, now);

        let config = options.config(limit.map_or(u64::MAX, |limit| limit.saturating_sub(own)));
        let engine = file.footprint(&config)?;
        let (context, scratch) = (context_bytes as u64, scratch as u64);
        let all_fits = engine.is_fully_cached()
            && limit.is_none_or(|limit| own + spare + engine.total_bytes() <= limit);
        let embeddings_on_flash = spare > 0 && !all_fits;
        let resident = resident + if embeddings_on_flash { 0 } else { spare };
        let budget =
            Self { limit, baseline, resident, embeddings_on_flash, context, scratch, engine };

        let least = (own + engine.min_bytes()).max(peak);
        match limit {
            Some(limit) if limit < least => bail!(budget.refusal(limit, least, options)),
            _ => Ok((budget, config)),
        }
    }

    /// What the process may still take before a model is loaded, given `--memory`.
    pub fn room(memory: Option<Size>) -> u64 {
        memory::trim();
        let now = memory::held();
        limit(memory, now).map_or(u64::MAX, |limit| limit.saturating_sub(now + MARGIN))
    }

    /// Refuses to go on unless the process has [room](Self::room) for so many more `bytes`.
    pub fn require_room(memory: Option<Size>, bytes: u64) -> Result<()> {
        if Self::room(memory) < bytes {
            let least = (memory::held() + MARGIN + bytes + JITTER).div_ceil(MIB);
            bail!("there is too little memory; the smallest that works is --memory {least}M");
        }
        Ok(())
    }

    /// All of it.
    pub fn total(&self) -> u64 {
        self.baseline + self.resident + self.context + self.scratch + self.engine.total_bytes()
    }

    fn refusal(&self, limit: u64, least: u64, options: &Options) -> String {
        let problem = match options.memory {
            Some(size) => format!("--memory {size} is too small"),
            None => format!("only {} of memory is available", Size(limit)),
        };
        let remedy = if options.cache.is_some() {
            " (a smaller --cache needs less)".to_owned()
        } else if self.context > least / 10 {
            format!(" ({} of it is for the context, which --ctx sets)", Size(self.context))
        } else {
            String::new()
        };
        let least = (least + JITTER).div_ceil(MIB);
        format!("{problem}; the smallest that works is --memory {least}M{remedy}")
    }
}

/// The limit for a process that holds `now`.
fn limit(memory: Option<Size>, now: u64) -> Option<u64> {
    memory.map(|Size(bytes)| bytes).or_else(|| Some(now + host::default_budget()?))
}
