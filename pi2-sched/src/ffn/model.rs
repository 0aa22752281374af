//! What the engine keeps of each bank for as long as it lives.

use core::mem::MaybeUninit;
use core::ops::Range;

use pi2_io::{Clock, Pack, Records, Storage};

use crate::error::Error;
use crate::id::{BankId, LayerId};
use crate::memory::Arena;
use crate::pack::schema::{self, BankInfo};
use crate::plan::Config;
use crate::plan::footprint::Extents;

/// The most neurons in a cluster of several tokens, each of which wants only some.
pub(crate) const SHARED_CLUSTER: usize = 2 * CLUSTER;
/// With every neuron selected, GEMM wins from this many tokens.
pub(crate) const SMALLEST_PREFILL: usize = 3;

pub(crate) use crate::pack::schema::{CLUSTER, follows};

pub(crate) struct Bank {
    pub info: BankInfo,
    pub records: Records,
    /// The key of its first cluster in the hot segment. Cold keys are [`CLUSTER`] times these.
    pub first_cluster: usize,
    /// The predictor's weights. If they were not loaded, `info` has no predictor either.
    pub predictor: &'static [u8],
    /// Where each neuron of the original weights lies, or nothing if they were not reordered.
    pub positions: &'static [u32],
    /// From this many tokens, a predicted batch touches too many neurons for the decode path.
    pub prefill_from: usize,
    /// How many of its first neurons are in the hot segment.
    pub hot: usize,
    /// How many of its first neurons the accelerator holds.
    pub held: usize,
}

impl Bank {
    pub fn clusters(&self) -> usize {
        self.info.neurons.div_ceil(CLUSTER)
    }

    pub fn cold_key(&self, neuron: usize) -> u32 {
        (self.first_cluster * CLUSTER + neuron) as u32
    }

    /// Reads how often each neuron is selected into `scratch`.
    pub fn profile<'s, S: Storage, C: Clock>(
        &self,
        id: usize,
        pack: &mut Pack<S, C>,
        scratch: &'s mut [f32],
    ) -> Result<&'s mut [f32], Error> {
        let (shares, id) = (&mut scratch[..self.info.neurons], BankId(id as u32));
        if self.info.profiled {
            schema::read_words(pack, schema::PROFILE, id, shares)?;
        } else {
            shares.fill(unprofiled_share(&self.info));
        }
        if !shares.iter().all(|share| (0.0..=1.0).contains(share)) {
            return Err(Error::Bank(id, "a profile that is out of range"));
        }
        Ok(shares)
    }
}

/// How often each neuron is taken to be selected, in a bank without a profile.
pub(crate) fn unprofiled_share(info: &BankInfo) -> f32 {
    // What PowerInfer's predictors select, roughly.
    if info.predictor.is_some() { 0.2 } else { 1.0 }
}

/// The description of bank `id` as an engine with `config` sees it.
pub(crate) fn describe<S: Storage, C: Clock>(
    pack: &mut Pack<S, C>,
    id: BankId,
    config: &Config,
) -> Result<(BankInfo, Records), Error> {
    let mut info = BankInfo::read(pack, id)?;
    if let Some(predictor) = info.predictor {
        schema::section(pack, schema::PREDICTOR, id, predictor.bytes())?;
        if !config.predictors {
            // The profile describes what the predictor selects.
            (info.predictor, info.profiled) = (None, false);
        }
    }
    Ok((info, info.records(pack, id)?))
}

/// The memory of a [`Model`], before it is loaded.
pub(crate) struct Room {
    banks: &'static mut [MaybeUninit<Bank>],
    predictors: &'static mut [u8],
    positions: &'static mut [u32],
}

impl Room {
    pub fn carve(arena: &mut Arena, extents: &Extents) -> Self {
        Self {
            banks: arena.uninit(extents.banks),
            predictors: arena.plain(extents.predictor_bytes),
            positions: arena.plain(extents.reordered_neurons),
        }
    }

    /// Loads every bank's description, predictor and order. `scratch` holds a float for each neuron
    /// of a bank.
    pub fn load<S: Storage, C: Clock>(
        mut self,
        pack: &mut Pack<S, C>,
        config: &Config,
        scratch: &mut [f32],
    ) -> Result<Model, Error> {
        let mut first_cluster = 0;
        for (index, slot) in self.banks.iter_mut().enumerate() {
            let id = BankId(index as u32);
            let (info, records) = describe(pack, id, config)?;
            let changed = Error::Bank(id, "changed while it was being read");
            let predictor = self.predictors.split_off_mut(..info.predictor_bytes() as usize);
            let predictor = predictor.ok_or(changed)?;
            if info.predictor.is_some() {
                let section = schema::section(pack, schema::PREDICTOR, id, info.predictor_bytes())?;
                pack.read(&section, predictor)?;
            }
            let positions =
                self.positions.split_off_mut(..info.neurons * usize::from(info.reordered));
            let positions = positions.ok_or(changed)?;
            if info.reordered {
                schema::read_words(pack, schema::POSITIONS, id, positions)?;
                if positions.iter().any(|&position| position as usize >= info.neurons) {
                    return Err(Error::Bank(id, "an order that is out of range"));
                }
            }
            let mut bank = Bank {
                info,
                records,
                first_cluster,
                predictor,
                positions,
                prefill_from: 0,
                hot: 0,
                held: 0,
            };
            bank.prefill_from = prefill_from(bank.profile(index, pack, scratch)?);
            first_cluster += slot.write(bank).clusters();
        }
        // SAFETY: the loop wrote every bank.
        Ok(Model { banks: unsafe { self.banks.assume_init_mut() } })
    }
}

/// The smallest batch that is expected to select half of the neurons between its tokens.
fn prefill_from(shares: &[f32]) -> usize {
    let covers_half = |doublings: &u32| {
        let missed = shares.iter().map(|share| (0..*doublings).fold(1.0 - share, |p, _| p * p));
        missed.sum::<f32>() <= shares.len() as f32 / 2.0
    };
    (0..6).find(covers_half).map_or(64, |doublings| SMALLEST_PREFILL.max(1 << doublings))
}

pub(crate) struct Model {
    /// In order of layer.
    pub banks: &'static mut [Bank],
}

impl Model {
    /// The positions of a layer's banks: none if there is no such layer.
    pub fn layer(&self, layer: LayerId) -> Range<usize> {
        let start = self.banks.partition_point(|bank| bank.info.layer < layer);
        start..self.banks.partition_point(|bank| bank.info.layer <= layer)
    }
}
