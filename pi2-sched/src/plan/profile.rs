//! What a model asks of a device.

use pi2_io::{Clock, Pack, Reader, Storage};

use super::footprint::extents_in_place;
use crate::config::Config;
use crate::error::Error;
use crate::ffn::extents::Extents;
use crate::ffn::matrices::{self, Ffn};
use crate::ffn::model::{Described, Descriptions, unprofiled_share};
use crate::pack::schema;

/// Neurons are counted by the chance that a token needs them. The chance halves every four bins.
const BINS: usize = 64;

/// Neurons that are needed about equally often.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bin {
    pub neurons: f64,
    /// How many of them one token needs.
    pub needed: f64,
}

/// The whole experts that not every token needs, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Experts {
    pub all: f64,
    /// What one token needs.
    pub needed: f64,
    /// The largest record, which is one read.
    pub each: f64,
}

/// A summary of a model: its sizes, and how often its neurons are needed.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub(super) extents: Extents,
    /// The most frequent first.
    pub(super) bins: [Bin; BINS],
    pub(super) experts: Experts,
    /// The layers that one token passes through.
    pub(super) layers: f64,
    pub(super) dense_bytes: f64,
    pub(super) predictor_bytes: f64,
    /// The share of tokens that use any one predictor.
    pub(super) predictor_usage: f64,
    /// The bytes from one of the largest bundles to the next on flash.
    pub(super) stride: f64,
    /// The bytes of such a bundle's gate, if that is worth reading alone.
    pub(super) head: Option<f64>,
    /// Whether the activation makes exact zeros.
    pub(super) sparse: bool,
    /// Weights in a byte.
    pub(super) density: f64,
}

impl Profile {
    /// Reads the description and the profile of each bank, as an engine with `config` sees them.
    ///
    /// # Errors
    /// As [`Footprint::of`](crate::Footprint::of).
    pub fn of<S: Storage, C: Clock>(pack: &mut Pack<S, C>, config: &Config) -> Result<Self, Error> {
        let mut it = Self::blank(Extents::of(pack, config)?);
        let (mut banks, mut last_layer) = (Descriptions::default(), None);
        for _ in 0..it.extents.banks {
            let Described { id, info, records, .. } =
                banks.next(pack, (config, it.extents.banks))?;
            let usage = f64::from(info.usage);
            if usage > 0.0 {
                it.layers += f64::from(last_layer.replace(info.layer) != Some(info.layer));
                it.predictor_bytes += usage * info.predictor_bytes() as f64;
                it.predictor_usage = usage;
            }
            if info.format.bytes() == it.extents.bundle_bytes {
                let (all, rows) =
                    (records.span(0..info.neurons), 2 + usize::from(info.format.is_gated()));
                it.stride = (all.end - all.start) as f64 / info.neurons as f64;
                it.sparse = info.format.activation().is_sparse();
                it.head = (it.sparse && records.is_split()).then(|| records.head_bytes() as f64);
                it.density = (rows * info.format.width()) as f64 / info.format.bytes() as f64;
            }
            if info.is_whole() && usage < 1.0 {
                it.experts.all += info.bundle_bytes() as f64;
                it.experts.needed += usage * info.bundle_bytes() as f64;
                it.experts.each = it.experts.each.max(records.record_bytes() as f64);
                continue;
            }
            if !info.profiled {
                it.count(info.neurons, info.usage * unprofiled_share(&info));
                continue;
            }
            let section = schema::section(pack, schema::PROFILE, id, 4 * info.neurons as u64)?;
            let (mut word, mut filled) = ([0; 4], 0);
            pack.read_with(&section, |bytes| {
                for &byte in bytes {
                    (word[filled], filled) = (byte, (filled + 1) % 4);
                    if filled == 0 {
                        it.count(1, info.usage * f32::from_le_bytes(word));
                    }
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(it)
    }

    /// The same for `ffns` that are run [in place](crate::Engine::new_in_place) through `reader`.
    ///
    /// # Errors
    /// As [`Footprint::in_place`](crate::Footprint::in_place).
    pub fn in_place<S: Storage, C: Clock>(
        reader: &Reader<S, C>,
        ffns: &[Ffn],
        config: &Config,
    ) -> Result<Self, Error> {
        let mut it = Self::blank(extents_in_place(reader, ffns, config)?);
        let (bundle, mut weights) = (it.extents.bundle_bytes as u64, 0.0);
        matrices::describe(
            ffns,
            reader.size(),
            |matrices::Described { bank, expert, usage, is_expert, .. }| {
                it.layers += f64::from(expert == 0);
                weights +=
                    bank.matrices.iter().map(|it| it.rows as f64 * it.width() as f64).sum::<f64>();
                if is_expert && usage < 1.0 {
                    it.experts.all += bank.bytes() as f64;
                    it.experts.needed += f64::from(usage) * bank.bytes() as f64;
                    it.experts.each =
                        it.experts.each.max(bank.bytes() as f64 / bank.units() as f64);
                } else {
                    it.count((bank.bytes() / bundle) as usize, usage);
                }
                Ok(())
            },
        )?;
        Ok(Self { stride: bundle as f64, density: weights / it.extents.ffn_bytes as f64, ..it })
    }

    fn blank(extents: Extents) -> Self {
        Self {
            extents,
            bins: [Bin::default(); BINS],
            experts: Experts::default(),
            layers: 0.0,
            dense_bytes: 0.0,
            predictor_bytes: 0.0,
            predictor_usage: 1.0,
            stride: 1.0,
            head: None,
            sparse: false,
            density: 1.0,
        }
    }

    /// Says how many bytes the caller reads for each token outside the FFNs: attention weights,
    /// keys and values, and the output matrix.
    #[must_use]
    pub fn dense_bytes(self, bytes: u64) -> Self {
        Self { dense_bytes: bytes as f64, ..self }
    }

    /// Adds `neurons` to the bin for the `chance` that a token needs each.
    fn count(&mut self, neurons: usize, chance: f32) {
        let chance = if chance > 0.0 { chance.min(1.0) } else { 0.0 };
        // A float's exponent and first two fraction bits are its logarithm, in quarters.
        let bin = (1f32.to_bits() - chance.to_bits()) >> 21;
        let bin = &mut self.bins[(bin as usize).min(BINS - 1)];
        bin.neurons += neurons as f64;
        bin.needed += neurons as f64 * f64::from(chance);
    }
}
