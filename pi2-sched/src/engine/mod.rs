//! Setting an engine up, and what can be asked of it between calls.

mod accelerator;
mod cache;
mod check;
mod in_place;
mod run;
#[cfg(feature = "std")]
mod saved;

use core::time::Duration;

use pi2_io::{Clock, Counters, Pack, Region, Storage};
use pi2_kernels::Kernels;

pub use self::run::Run;
use crate::accel::Attached;
use crate::config::Config;
use crate::error::{Error, Fault, require};
use crate::ffn::event::Observer;
use crate::ffn::extents::Extents;
use crate::ffn::model::{Descriptions, Model};
use crate::ffn::{Event, Path, Scratch, Stats};
use crate::id::{BankId, LayerId};
use crate::memory::Arena;
use crate::pack::BankInfo;
use crate::plan::{Footprint, Plan};
use crate::store::Store;

/// Runs the FFN layers of a pack, or of other files [in place](Self::new_in_place), keeping as many
/// of their weights in RAM as it has room for.
///
/// For one model, one batching and one kernel set, the output has the same bits whatever the
/// memory, the workers, the storage and the order in which reads complete. Once it is set up it
/// does not allocate. With an [accelerator](crate::accelerator), results also depend on the split.
pub struct Engine<
    #[cfg(feature = "std")] S: Storage = pi2_io::FileStorage,
    #[cfg(feature = "std")] C: Clock = pi2_io::StdClock,
    #[cfg(not(feature = "std"))] S: Storage,
    #[cfg(not(feature = "std"))] C: Clock,
> {
    footprint: Footprint,
    model: Model,
    scratch: Scratch,
    accelerator: Option<Attached>,
    /// Why the accelerator was given up, if it was.
    accelerator_fault: Option<Fault>,
    stats: Stats,
    waiting_since: Option<Duration>,
    /// Whether a call has begun and not been cleared away.
    running: bool,
    /// The call that the store's prefetches are meant for.
    hinted_call: Option<(LayerId, Path)>,
    /// The reader's counters when `stats` was last zero.
    counters: Counters,
    observer: Observer,
    /// It owns the memory that the fields above point into, so it comes last.
    store: Store<Pack<S, C>>,
}

/// The shape of a layer, from [`Engine::layer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerShape {
    /// Its experts, or 1 if it is dense.
    pub banks: usize,
    /// The values in each token of a call's input and output.
    pub width: usize,
    /// The neurons of its first bank.
    pub neurons: usize,
}

#[cfg(feature = "std")]
impl Engine {
    /// Opens the pack at `path` with the best back end here, and [loads](Self::load) it.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn open(path: impl AsRef<std::path::Path>, config: &Config) -> Result<Self, Error> {
        Self::load(Pack::open_file(path, pi2_io::Backend::Auto)?, config)
    }
}

impl<S: Storage, C: Clock> Engine<S, C> {
    /// Maps the memory that `config` asks for, then does as [`new`](Self::new).
    ///
    /// # Errors
    /// [`Error::Memory`] if [`Config::memory`] or its default is too small, naming the least that works,
    /// and otherwise as `new`.
    #[cfg(feature = "std")]
    pub fn load(mut pack: Pack<S, C>, config: &Config) -> Result<Self, Error> {
        let extents = Extents::of(&mut pack, config)?;
        Self::map_and_set_up(pack, extents, config, Self::load_banks)
    }

    /// Sets an engine up in `arena`, reading through the pack's own buffers. It loads the
    /// predictors and fills the cache, which takes what is left unless `config` gives it a size.
    /// [`Footprint`] says how large the two should be. Whole experts are not waited for; see
    /// [`warm`](Self::warm). If the storage [lends](Storage::lend) its bytes, nothing is loaded:
    /// every checksum is verified now, and the weights are used where they lie.
    ///
    /// # Errors
    /// [`Error::Memory`] if the arena or the pack's buffers are too small, [`Error::Io`] for weights
    /// that are damaged, and otherwise as [`Footprint::of`].
    pub fn new(mut pack: Pack<S, C>, config: &Config, arena: Region) -> Result<Self, Error> {
        let footprint = Footprint::within(
            Extents::of(&mut pack, config)?,
            pack.reader(),
            config,
            arena.len() as u64,
        )?;
        Self::set_up(pack, footprint, arena, Self::load_banks)
    }

    /// Shares the budget out, gives the reader its buffers, and maps the arena.
    #[cfg(feature = "std")]
    fn map_and_set_up(
        mut pack: Pack<S, C>,
        extents: Extents,
        config: &Config,
        load: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let _turn = config.memory.is_none().then(crate::host::turn_to_spend);
        let footprint = Footprint::new(extents, config)?;
        footprint.require_budget()?;
        pack.reader_mut().set_capacity(footprint.buffer_bytes() as usize)?;
        let bytes =
            usize::try_from(footprint.arena_bytes()).map_err(|_| crate::error::TOO_LARGE)?;
        Self::set_up(pack, footprint, Region::map(bytes)?, load)
    }

    fn set_up(
        mut pack: Pack<S, C>,
        footprint: Footprint,
        arena: Region,
        load: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        require("the read buffer", footprint.min_buffer_bytes(), pack.reader().capacity() as u64)?;
        require("the engine's arena", footprint.arena_bytes(), arena.len() as u64)?;
        if let Some(depth) = footprint.config.queue_depth {
            pack.reader_mut().set_queue_depth(depth);
        }
        let (config, extents) = (&footprint.config, &footprint.extents);
        // SAFETY: the region goes to the store, which the engine owns and drops last.
        let (model, scratch, store) =
            footprint.carve(&mut unsafe { Arena::over(&arena) }, &extents.store)?;
        let mut engine = Self {
            footprint,
            model,
            scratch,
            accelerator: None,
            accelerator_fault: None,
            stats: Stats::default(),
            waiting_since: None,
            running: false,
            hinted_call: None,
            counters: Counters::default(),
            observer: Observer::Static(&drop),
            store: Store::assemble(pack, store, arena),
        };
        load(&mut engine)?;
        engine.store.set_merge_gap(config.gap());
        engine.store.start_warming()?;
        engine.take_stats();
        Ok(engine)
    }

    fn load_banks(&mut self) -> Result<(), Error> {
        let (config, count) = (self.footprint.config, self.footprint.extents.banks);
        let mut banks = Descriptions::default();
        for _ in 0..count {
            let bank = banks.next(self.pack_mut(), (&config, count))?;
            self.model.load(&mut self.store, bank, self.scratch.paths.decode.scratch())?;
        }
        Ok(())
    }

    /// The pack, for its identity and its storage. For an engine that runs in place it is empty.
    pub fn pack(&self) -> &Pack<S, C> {
        self.store.source()
    }

    /// The pack, for the caller's own sections or to tune its reader. Prefetches go on, and leave at
    /// least an eighth of the buffers free.
    pub fn pack_mut(&mut self) -> &mut Pack<S, C> {
        self.abandon_unfinished_call();
        self.store.source_mut().expect("only a call holds leases")
    }

    /// The memory in use.
    pub fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    /// The kernels in use.
    pub fn kernels(&self) -> Kernels {
        self.footprint.config.kernels
    }

    /// The most tokens in one call: [`Config::max_batch`].
    pub fn max_batch(&self) -> usize {
        self.footprint.config.max_batch
    }

    /// The shape of `layer`, if there is one.
    pub fn layer(&self, layer: LayerId) -> Option<LayerShape> {
        if let banks @ [first, ..] = self.model.matrix_layer(layer) {
            let (width, neurons) = (first.matrices[0].width(), first.neurons());
            return Some(LayerShape { banks: banks.len(), width, neurons });
        }
        let banks = &self.model.banks[self.model.layer(layer)];
        let first = &banks.first()?.info;
        Some(LayerShape { banks: banks.len(), width: first.format.width(), neurons: first.neurons })
    }

    /// One more than the highest layer. In place, some of the lower ones may not exist.
    pub fn layers(&self) -> u32 {
        let packed = self.model.banks.last().map(|it| it.info.layer);
        let last = packed.or(self.model.matrices.last().map(|it| it.layer));
        last.map_or(0, |layer| layer.0.saturating_add(1))
    }

    /// Whether it reads and caches experts whole. Those are what a [prefetch](Self::prefetch) of routes
    /// and the [cache's state](Self::save_cache_state) are for.
    pub fn has_whole_experts(&self) -> bool {
        self.store.learned().next().is_some()
    }

    /// Each bank of the pack, in the order of their [`BankId`]s, with its present threshold.
    pub fn banks(&self) -> impl ExactSizeIterator<Item = &BankInfo> {
        self.model.banks.iter().map(|bank| &bank.info)
    }

    /// Sets the lowest score that a bank's predictor selects, from the next call on. Lower is
    /// slower and more exact.
    ///
    /// # Errors
    /// [`Error::NoSuchBank`], [`Error::NoPredictor`], or [`Error::Invalid`] for NaN.
    pub fn set_threshold(&mut self, bank: BankId, threshold: f32) -> Result<(), Error> {
        if threshold.is_nan() {
            return Err(Error::Invalid("a threshold must be a number"));
        }
        self.predicted(bank, threshold == f32::NEG_INFINITY)?.threshold = threshold;
        Ok(())
    }

    /// Sets the largest share of a bank's neurons that its predictor selects for one token, from
    /// the next call on. With a threshold of minus infinity it selects just that share.
    ///
    /// # Errors
    /// [`Error::NoSuchBank`], [`Error::NoPredictor`], or [`Error::Invalid`] unless `share` lies from 0 to 1.
    pub fn set_max_share(&mut self, bank: BankId, share: f32) -> Result<(), Error> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::Invalid("a share of neurons must lie from 0 to 1"));
        }
        self.predicted(bank, share == 1.0)?.max_share = share;
        Ok(())
    }

    /// Reads as `plan` says from the next call on, as when the batch has changed. The memory stays
    /// as it was set up.
    pub fn follow(&mut self, plan: &Plan) {
        let config = &mut self.footprint.config;
        // The buffers were sized for the first gap.
        let gap = plan.merge_gap().min(self.footprint.extents.merge_gap);
        *config = config.two_phase(plan.two_phase()).merge_gap(gap);
        self.store.set_merge_gap(gap);
        self.pack_mut().reader_mut().set_queue_depth(plan.queue_depth());
    }

    /// Reports each [`Stage`](crate::Stage) to `observer` as it ends, on whichever thread did the
    /// work. It should be quick. It replaces any earlier one.
    #[cfg(feature = "std")]
    pub fn observe(&mut self, observer: impl Fn(Event) + Send + Sync + 'static) {
        self.observer = Observer::Owned(Box::new(observer));
    }

    /// The same without an allocator.
    pub fn observe_static(&mut self, observer: &'static (dyn Fn(Event) + Sync)) {
        self.observer = Observer::Static(observer);
    }

    /// What has been done since set-up, or since [`take_stats`](Self::take_stats).
    pub fn stats(&self) -> Stats {
        let (now, then) = (self.pack().reader().counters(), self.counters);
        let reads = now.requests.saturating_sub(then.requests);
        Stats { reads, flash_bytes: now.bytes.saturating_sub(then.bytes), ..self.stats }
    }

    /// Returns the [`stats`](Self::stats) and starts them again from zero.
    pub fn take_stats(&mut self) -> Stats {
        let stats = self.stats();
        (self.stats, self.counters) = (Stats::default(), self.pack().reader().counters());
        stats
    }

    /// The description of `bank`, to change a setting of its predictor. Without one it computes every
    /// neuron, so only a setting that `selects_all` is accepted.
    fn predicted(&mut self, bank: BankId, selects_all: bool) -> Result<&mut BankInfo, Error> {
        let info =
            &mut self.model.banks.get_mut(bank.0 as usize).ok_or(Error::NoSuchBank(bank))?.info;
        if info.predictor.is_some() || selects_all {
            Ok(info)
        } else {
            Err(Error::NoPredictor(bank))
        }
    }
}

impl<S: Storage, C: Clock> core::fmt::Debug for Engine<S, C> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Engine")
            .field("banks", &self.model.banks.len())
            .field("cache_bytes", &self.footprint.cache_bytes())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}

impl<S: Storage, C: Clock> Drop for Engine<S, C> {
    /// Returns the leases of a call that was leaked, as the store would otherwise leak its memory.
    fn drop(&mut self) {
        self.abandon_unfinished_call();
    }
}
