//! How much memory an engine takes, and how a budget is shared out.

use pi2_io::{Clock, Pack, Storage, bookkeeping_bytes};

use crate::engine::Parts;
use crate::error::{Error, TOO_LARGE, require};
use crate::ffn::model::{self, CLUSTER, SHARED_CLUSTER};
use crate::ffn::prefill::SPAN;
use crate::id::BankId;
use crate::memory::Arena;
use crate::pack::BankInfo;
use crate::plan::Config;
use crate::plan::config::CacheSize;

/// Enough reads in flight to keep flash busy through a prefill layer's attention.
const LARGEST_BUFFERS: u64 = 32 << 20;
/// Enough to load a model that will never be read again.
const LOADING_BUFFERS: u64 = 2 << 20;

/// The totals and maxima of a pack, which size everything.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extents {
    /// The storage's.
    pub alignment: usize,
    /// The settings that the rest were found for.
    pub merge_gap: u32,
    pub predictors: bool,
    pub banks: u64,
    pub clusters: u64,
    pub ffn_bytes: u64,
    pub predictor_bytes: u64,
    pub reordered_neurons: u64,
    /// Whether a bank that has a predictor lacks a profile.
    pub unprofiled: bool,
    // The largest of each:
    pub width: usize,
    pub neurons: usize,
    pub bundle_bytes: usize,
    pub rank: usize,
    pub predictor_scratch: usize,
    pub experts: u64,
    pub layer_clusters: u64,
    /// The read buffers that one cluster, or one span of the prefill path, may need.
    pub buffers: u64,
}

impl Extents {
    pub fn of<S: Storage, C: Clock>(pack: &mut Pack<S, C>, config: &Config) -> Result<Self, Error> {
        let (alignment, banks) = (pack.reader().limits().alignment, BankInfo::count(pack)?.into());
        let mut all = Self {
            alignment,
            banks,
            merge_gap: config.gap() as u32,
            predictors: config.predictors,
            ..Self::default()
        };
        let (mut last, mut experts, mut layer_clusters) = (None, 0, 0);
        for id in (0..all.banks as u32).map(BankId) {
            let (info, records) = model::describe(pack, id, config)?;
            let this = (info.layer, info.format.row().width());
            model::follows(last, this).map_err(|what| Error::Bank(id, what))?;
            if last.replace(this) != Some(this) {
                (experts, layer_clusters) = (0, 0);
            }
            let clusters = info.neurons.div_ceil(CLUSTER) as u64;
            (experts, layer_clusters) = (experts + 1, layer_clusters + clusters);
            all.experts = all.experts.max(experts);
            all.layer_clusters = all.layer_clusters.max(layer_clusters);
            all.clusters += clusters;
            all.ffn_bytes += info.bundle_bytes();
            all.reordered_neurons += info.neurons as u64 * u64::from(info.reordered);
            all.width = all.width.max(this.1);
            all.neurons = all.neurons.max(info.neurons);
            all.bundle_bytes = all.bundle_bytes.max(info.format.bytes());
            if let Some(predictor) = info.predictor {
                all.predictor_bytes += predictor.bytes();
                all.rank = all.rank.max(predictor.rank().unwrap_or(0));
                all.predictor_scratch = all.predictor_scratch.max(predictor.scratch());
                all.unprofiled |= !info.profiled;
            }

            // A read is rounded outwards at both ends, and may start anywhere.
            let rounding = 2 * pack.reader().cost(0..1) as u64;
            let cost = |neurons: usize| {
                let starts = (0..info.neurons.min(SPAN))
                    .map(|n| records.span(n..info.neurons.min(n + neurons)));
                starts.map(|range| range.end - range.start).max().unwrap_or(0) + rounding
            };
            let cluster = SHARED_CLUSTER.min(info.neurons) as u64 * (cost(1) + config.gap());
            let bank = cost(info.neurons) + SHARED_CLUSTER as u64 * rounding;
            all.buffers = all.buffers.max(cluster.min(bank)).max(cost(SPAN));
        }
        if all.clusters * CLUSTER as u64 > u32::MAX.into() {
            return Err(TOO_LARGE);
        }
        Ok(all)
    }

    /// With room for reads that are merged across `gap`, if that is wider.
    pub fn widened(self, gap: u32) -> Self {
        let more = SHARED_CLUSTER as u64 * u64::from(gap.saturating_sub(self.merge_gap));
        Self { merge_gap: gap.max(self.merge_gap), buffers: self.buffers + more, ..self }
    }
}

/// The slots of each cache segment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slots {
    pub hot: u64,
    pub cold: u64,
}

/// The memory that an [`Engine`](crate::Engine) takes for a pack and a [`Config`], in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub(crate) extents: Extents,
    pub(crate) slots: Slots,
    pub(crate) config: Config,
    buffers: u64,
    /// The buffers with their bookkeeping.
    reader: u64,
    min_bytes: u64,
}

impl Footprint {
    /// Works it out from the pack's description, reading no weights. A budget that is too small
    /// is no error here: compare it with [`min_bytes`](Self::min_bytes).
    ///
    /// # Errors
    /// [`Error::NoBanks`], [`Error::Bank`] or [`Error::Io`] for a pack that cannot be run, and
    /// [`Error::Invalid`] for a share outside 0 to 1.
    pub fn of<S: Storage, C: Clock>(pack: &mut Pack<S, C>, config: &Config) -> Result<Self, Error> {
        Self::new(Extents::of(pack, config)?, config)
    }

    pub(crate) fn new(extents: Extents, config: &Config) -> Result<Self, Error> {
        let mut footprint = Self::smallest(extents, config)?;
        let least = footprint.buffers;
        if config.buffers.is_none() {
            footprint.grow_cache(config.memory.saturating_sub(footprint.reader));
            let wanted = if footprint.slots.hot == footprint.extents.clusters {
                LOADING_BUFFERS
            } else {
                let layer = footprint.extents.layer_clusters * footprint.cluster_bytes();
                LARGEST_BUFFERS.min(4 * layer)
            };
            // Past a sixteenth of what is to spare, memory does more good in the cache.
            let spare = config.memory.saturating_sub(footprint.min_bytes) / 16;
            footprint.set_buffers(wanted.clamp(least, least.saturating_add(spare)));
            footprint.grow_cache(0);
            // Rounding to pages can take more than was to spare.
            if footprint.total_bytes() > config.memory {
                footprint.set_buffers(least);
            }
        }
        footprint.grow_cache(config.memory.saturating_sub(footprint.reader));
        Ok(footprint)
    }

    /// The footprint with the pack's own read buffers, in an arena of `arena` bytes.
    pub(crate) fn within<S: Storage, C: Clock>(
        pack: &mut Pack<S, C>,
        config: &Config,
        arena: u64,
    ) -> Result<Self, Error> {
        let mut footprint = Self::smallest(Extents::of(pack, config)?, config)?;
        footprint.buffers = pack.reader().capacity() as u64;
        footprint.reader = pack.reader().memory_bytes() as u64;
        footprint.grow_cache(arena.min(config.memory.saturating_sub(footprint.reader)));
        Ok(footprint)
    }

    pub(crate) fn require_budget(&self) -> Result<(), Error> {
        require("the engine's budget", self.min_bytes, self.config.memory)
    }

    fn smallest(extents: Extents, config: &Config) -> Result<Self, Error> {
        let cache = match config.cache {
            None => 0,
            Some(CacheSize::Bytes(bytes)) => bytes,
            Some(CacheSize::Share(share @ 0.0..=1.0)) => (extents.ffn_bytes as f64 * share) as u64,
            Some(CacheSize::Share(_)) => {
                return Err(Error::Invalid("a cache's share must lie from 0 to 1"));
            }
        };
        if !config.hot_share.is_none_or(|share| (0.0..=1.0).contains(&share)) {
            return Err(Error::Invalid("the hot share must lie from 0 to 1"));
        }
        let slots = Slots::default();
        let mut it = Self { extents, slots, config: *config, buffers: 0, reader: 0, min_bytes: 0 };
        it.slots = it.slots_for(cache);
        it.set_buffers(extents.buffers.max(config.buffers.unwrap_or(0) as u64));
        it.min_bytes = it.total_bytes();
        Ok(it)
    }

    fn set_buffers(&mut self, bytes: u64) {
        // Mappings are whole pages, of up to 64 KiB.
        let pages = |bytes: u64| bytes.next_multiple_of(64 << 10);
        let bytes = bytes.min(1 << 30);
        self.buffers = bytes;
        self.reader = pages(bytes)
            + pages(bookkeeping_bytes(pages(bytes) as usize, self.extents.alignment) as u64);
    }

    /// Unless it has been given a size, makes the cache the largest with which the arena fits.
    fn grow_cache(&mut self, arena: u64) {
        if self.config.cache.is_some() {
            return;
        }
        let (mut fits, mut too_large) = (0, self.extents.ffn_bytes + 1);
        // The whole model comes first: it needs no cold segment, so it can fit where less does not.
        let mut bytes = self.extents.ffn_bytes;
        while too_large - fits > 1 {
            self.slots = self.slots_for(bytes);
            *(if self.arena_bytes() <= arena { &mut fits } else { &mut too_large }) = bytes;
            bytes = fits.midpoint(too_large);
        }
        self.slots = self.slots_for(fits);
    }

    fn slots_for(&self, bytes: u64) -> Slots {
        let extents = &self.extents;
        if bytes >= extents.ffn_bytes {
            return Slots { hot: extents.clusters, cold: 0 };
        }
        let hot_share = self.config.hot_share.unwrap_or(match extents {
            Extents { unprofiled: true, .. } => 0.0,
            Extents { predictor_bytes: 1.., .. } | Extents { experts: 2.., .. } => 0.75,
            // Every token needs every neuron, so there is nothing to adapt to.
            _ => 1.0,
        });
        let hot = (bytes as f64 * f64::from(hot_share)) as u64 / self.cluster_bytes();
        let cold = (bytes - hot * self.cluster_bytes()) / extents.bundle_bytes as u64;
        let most = u64::from(pi2_cache::Shape::MAX_SLOTS);
        Slots { hot: hot.min(most), cold: if hot_share < 1.0 { cold.min(most) } else { 0 } }
    }

    pub(crate) fn cluster_bytes(&self) -> u64 {
        (CLUSTER * self.extents.bundle_bytes) as u64
    }

    /// Everything: the arena, and the read buffers with their bookkeeping.
    pub fn total_bytes(&self) -> u64 {
        self.arena_bytes().saturating_add(self.reader)
    }

    /// The smallest [`Config::memory`] that works with the rest of this configuration.
    pub fn min_bytes(&self) -> u64 {
        self.min_bytes
    }

    /// The region that [`Engine::new`](crate::Engine::new) needs: predictors, scratch and cache.
    pub fn arena_bytes(&self) -> u64 {
        let mut arena = Arena::measure();
        Parts::carve(&mut arena, self).map_or(u64::MAX, |_| arena.needed())
    }

    /// The bundles that the cache holds.
    pub fn cache_bytes(&self) -> u64 {
        let cold = self.slots.cold * self.extents.bundle_bytes as u64;
        (self.slots.hot * self.cluster_bytes() + cold).min(self.extents.ffn_bytes)
    }

    /// The part of the cache that holds the profile's most frequent clusters for good.
    pub fn hot_bytes(&self) -> u64 {
        (self.slots.hot * self.cluster_bytes()).min(self.extents.ffn_bytes)
    }

    /// The predictors that are loaded.
    pub fn predictor_bytes(&self) -> u64 {
        self.extents.predictor_bytes
    }

    /// The buffers that reads land in.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffers
    }

    /// The smallest read buffers that work.
    pub fn min_buffer_bytes(&self) -> u64 {
        self.extents.buffers
    }

    /// All the pack's bundles, resident or not.
    pub fn ffn_bytes(&self) -> u64 {
        self.extents.ffn_bytes
    }
}
