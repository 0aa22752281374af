//! The totals and maxima of a pack, which size everything.

use pi2_io::{Clock, Pack, Storage};

use super::model::{Described, Descriptions, Model};
use crate::config::Config;
use crate::error::Error;
use crate::memory::Arena;
use crate::pack::schema::{BankInfo, CLUSTER};
use crate::store::Layout;

/// The most neurons in a cluster of several tokens, each of which wants only some.
pub(crate) const SHARED_CLUSTER: usize = 2 * CLUSTER;
/// The kernels sum this many neurons at a time, so chunks cut at its multiples give the same bits.
pub(crate) const SPAN: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extents {
    /// The banks' tables, with no budget yet.
    pub store: Layout,
    /// The storage's.
    pub alignment: usize,
    /// The settings that the rest were found for.
    pub merge_gap: u32,
    pub predictors: bool,
    pub banks: u64,
    pub ffn_bytes: u64,
    pub predictor_bytes: u64,
    pub reordered_neurons: u64,
    // The largest of each:
    pub width: usize,
    pub neurons: usize,
    pub bundle_bytes: usize,
    pub rank: usize,
    pub predictor_scratch: usize,
    pub experts: u64,
    pub layer_clusters: u64,
    /// The buffers that a record of a whole expert takes.
    pub expert_read: u64,
    /// The read buffers that one cluster, one span of the prefill path or one expert may need.
    pub buffers: u64,
}

impl Extents {
    pub fn of<S: Storage, C: Clock>(pack: &mut Pack<S, C>, config: &Config) -> Result<Self, Error> {
        let granule = pack.reader().cost(0..1);
        let mut all = Self {
            store: Layout::new(granule),
            alignment: pack.reader().limits().alignment,
            banks: BankInfo::count(pack)?.into(),
            merge_gap: config.gap(),
            predictors: config.predictors,
            ..Self::default()
        };
        let (mut banks, mut layer_clusters) = (Descriptions::default(), 0);
        for _ in 0..all.banks {
            let Described { info, records, expert, tables, .. } =
                banks.next(pack, (config, all.banks))?;
            tables.iter().try_for_each(|table| all.store.add(table))?;
            layer_clusters =
                info.neurons.div_ceil(CLUSTER) as u64 + if expert > 0 { layer_clusters } else { 0 };
            all.experts = all.experts.max(expert as u64 + 1);
            all.layer_clusters = all.layer_clusters.max(layer_clusters);
            all.ffn_bytes += info.bundle_bytes();
            all.reordered_neurons += info.neurons as u64 * u64::from(info.reordered);
            all.width = all.width.max(info.format.width());
            all.neurons = all.neurons.max(info.neurons);
            all.bundle_bytes = all.bundle_bytes.max(info.format.bytes());
            if let Some(predictor) = info.predictor {
                all.predictor_bytes += predictor.bytes();
                all.rank = all.rank.max(predictor.rank().unwrap_or(0));
                all.predictor_scratch = all.predictor_scratch.max(predictor.scratch());
            }

            // A read is rounded outwards at both ends, and may start anywhere.
            let rounding = 2 * granule as u64;
            let cost = |count: usize| {
                let reads =
                    (0..records.count().min(SPAN)).map(|first| records.span(first..first + count));
                reads.map(|range| range.end - range.start).max().unwrap_or(0) + rounding
            };
            all.expert_read = all.expert_read.max(if info.is_whole() { cost(1) } else { 0 });
            all.buffers = all.buffers.max(if info.is_whole() {
                // An accelerator's run of neurons may lie across two records.
                cost(2) + rounding
            } else {
                let cluster =
                    SHARED_CLUSTER.min(info.neurons) as u64 * (cost(1) + u64::from(config.gap()));
                cluster.min(cost(info.neurons) + SHARED_CLUSTER as u64 * rounding).max(cost(SPAN))
            });
        }
        all.store.requests =
            all.layer_clusters.min(if cfg!(target_pointer_width = "64") { 256 } else { 8 });
        // A prefetch names single neurons, of which a quarter of a layer is plenty.
        all.store.hints = (all.layer_clusters * CLUSTER as u64 / 4).clamp(16, 4096);
        Ok(all)
    }

    /// With room for reads that are merged across `gap`, if that is wider.
    pub fn widened(self, gap: u32) -> Self {
        let more = SHARED_CLUSTER as u64 * u64::from(gap.saturating_sub(self.merge_gap));
        Self { merge_gap: gap.max(self.merge_gap), buffers: self.buffers + more, ..self }
    }

    /// Room for a model of these extents, with no bank loaded yet.
    pub fn carve_model(&self, arena: &mut Arena) -> Model {
        Model {
            banks: arena.list(self.banks),
            predictors: arena.plain(self.predictor_bytes),
            positions: arena.plain(self.reordered_neurons),
            pins: arena.filled(self.layer_clusters, || None),
        }
    }
}
