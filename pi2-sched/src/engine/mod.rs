//! Setting an engine up, and what can be asked of it between calls.

mod run;

use core::time::Duration;

use pi2_io::{Clock, Counters, Pack, Region, Storage};
use pi2_kernels::{InputGroup, Kernels};

pub use self::run::Run;
use crate::accel::Offload;
use crate::ahead::Ahead;
use crate::cache::{self, Cache};
use crate::error::{Error, require};
use crate::ffn::decode::Decode;
use crate::ffn::event::Observer;
use crate::ffn::model::{self, CLUSTER, Model};
use crate::ffn::prefill::Prefill;
use crate::ffn::routing::Table;
use crate::ffn::{Event, Stats};
use crate::id::BankId;
use crate::memory::Arena;
use crate::pack::BankInfo;
use crate::plan::{Config, Footprint, Plan};

/// An engine's arena, cut up.
pub(crate) struct Parts {
    model: model::Room,
    scratch: Scratch,
    cache: cache::Room,
}

/// The working memory of a call.
pub(crate) struct Scratch {
    pub input: &'static mut [InputGroup],
    pub routes: Table,
    pub ahead: Ahead,
    pub prefill: Prefill,
    pub decode: Decode,
}

impl Parts {
    pub fn carve(arena: &mut Arena, footprint: &Footprint) -> Result<Self, Error> {
        let (extents, tokens) = (&footprint.extents, footprint.config.max_batch);
        // A prefetch names single neurons, of which a quarter of a layer is plenty.
        let hints = (extents.layer_clusters * CLUSTER as u64 / 4).clamp(16, 4096);
        Ok(Self {
            model: model::Room::carve(arena, extents),
            scratch: Scratch {
                input: arena.plain(InputGroup::needed(tokens, extents.width) as u64),
                routes: Table::carve(arena, extents.experts, tokens),
                ahead: Ahead::carve(arena, hints),
                prefill: Prefill::carve(arena, footprint),
                decode: Decode::carve(arena, footprint),
            },
            cache: cache::Room::carve(arena, footprint)?,
        })
    }
}

/// Runs the FFN layers of a pack, keeping as many of their weights in RAM as it has room for.
///
/// For one pack, one batching and one kernel set, the output has the same bits whatever the
/// memory, the workers, the storage and the order in which reads complete. Once it is set up it
/// does not allocate. With an [accelerator](crate::accelerator), results also depend on the split.
pub struct Engine<
    #[cfg(feature = "std")] S: Storage = pi2_io::FileStorage,
    #[cfg(feature = "std")] C: Clock = pi2_io::StdClock,
    #[cfg(not(feature = "std"))] S: Storage,
    #[cfg(not(feature = "std"))] C: Clock,
> {
    pub(crate) pack: Pack<S, C>,
    pub(crate) footprint: Footprint,
    pub(crate) model: Model,
    pub(crate) cache: Cache,
    pub(crate) scratch: Scratch,
    pub(crate) offload: Offload,
    pub(crate) stats: Stats,
    pub(crate) waiting_since: Option<Duration>,
    /// Whether a call has begun and not been cleared away.
    pub(crate) running: bool,
    /// The reader's counters when `stats` was last zero.
    counters: Counters,
    pub(crate) observer: Observer,
    /// What the fields above borrow, so it comes last.
    #[cfg(feature = "std")]
    pub(crate) memory: std::sync::Arc<cache::Memory>,
    #[cfg(not(feature = "std"))]
    _arena: Region,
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
    /// [`Error::Memory`] if [`Config::memory`] is too small, naming the least that works, and
    /// otherwise as `new`.
    #[cfg(feature = "std")]
    pub fn load(mut pack: Pack<S, C>, config: &Config) -> Result<Self, Error> {
        let footprint = Footprint::of(&mut pack, config)?;
        footprint.require_budget()?;
        pack.reader_mut().set_capacity(footprint.buffer_bytes() as usize)?;
        let arena =
            usize::try_from(footprint.arena_bytes()).map_err(|_| crate::error::TOO_LARGE)?;
        Self::set_up(pack, footprint, Region::map(arena)?)
    }

    /// Sets an engine up in `arena`, reading through the pack's own buffers. It loads the
    /// predictors and fills the cache, which takes what is left unless `config` gives it a size.
    /// [`Footprint`] says how large the two should be.
    ///
    /// # Errors
    /// [`Error::Memory`] if the arena or the pack's buffers are too small, and otherwise as
    /// [`Footprint::of`].
    pub fn new(mut pack: Pack<S, C>, config: &Config, arena: Region) -> Result<Self, Error> {
        let footprint = Footprint::within(&mut pack, config, arena.len() as u64)?;
        require("the engine's budget", footprint.total_bytes(), config.memory)?;
        Self::set_up(pack, footprint, arena)
    }

    fn set_up(mut pack: Pack<S, C>, footprint: Footprint, arena: Region) -> Result<Self, Error> {
        require("the read buffer", footprint.min_buffer_bytes(), pack.reader().capacity() as u64)?;
        require("the engine's arena", footprint.arena_bytes(), arena.len() as u64)?;
        if let Some(depth) = footprint.config.queue_depth {
            pack.reader_mut().set_queue_depth(depth);
        }
        // SAFETY: the engine owns the region and drops it last. Only the segments can outlive a
        // borrow of the engine, and they are kept together with the region.
        let Parts { model, mut scratch, cache } =
            Parts::carve(&mut unsafe { Arena::over(&arena) }, &footprint)?;
        let model = model.load(&mut pack, &footprint.config, scratch.decode.scratch())?;
        let mut cache = cache.into_cache()?;
        cache.warm(model.banks, &mut pack, &mut scratch.ahead, scratch.decode.scratch())?;
        let counters = pack.reader().counters();
        let (stats, waiting_since, running) = (Stats::default(), None, false);
        Ok(Self {
            #[cfg(feature = "std")]
            memory: cache::Memory::new(arena, &cache),
            #[cfg(not(feature = "std"))]
            _arena: arena,
            observer: Observer::Static(&drop),
            pack,
            footprint,
            model,
            cache,
            scratch,
            offload: Offload::default(),
            stats,
            waiting_since,
            running,
            counters,
        })
    }

    /// The pack, for its identity and its storage.
    pub fn pack(&self) -> &Pack<S, C> {
        &self.pack
    }

    /// The pack, for the caller's own sections or to tune its reader. Prefetches are dropped.
    pub fn pack_mut(&mut self) -> &mut Pack<S, C> {
        self.abandon();
        &mut self.pack
    }

    /// The memory in use.
    pub fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    /// The kernels in use.
    pub fn kernels(&self) -> Kernels {
        self.footprint.config.kernels
    }

    /// Each bank, in the order of their [`BankId`]s, with its present threshold.
    pub fn banks(&self) -> impl ExactSizeIterator<Item = &BankInfo> {
        self.model.banks.iter().map(|bank| &bank.info)
    }

    /// Sets the lowest score that a bank's predictor selects, from the next call on. Lower is
    /// slower and more exact.
    ///
    /// # Errors
    /// [`Error::NoSuchBank`], or [`Error::Invalid`] for NaN.
    pub fn set_threshold(&mut self, bank: BankId, threshold: f32) -> Result<(), Error> {
        if threshold.is_nan() {
            return Err(Error::Invalid("a threshold must be a number"));
        }
        self.model.banks.get_mut(bank.0 as usize).ok_or(Error::NoSuchBank(bank))?.info.threshold =
            threshold;
        Ok(())
    }

    /// Sets the largest share of a bank's neurons that its predictor selects for one token, from
    /// the next call on. With a threshold of minus infinity it selects just that share.
    ///
    /// # Errors
    /// [`Error::NoSuchBank`], or [`Error::Invalid`] unless `share` lies from 0 to 1.
    pub fn set_max_share(&mut self, bank: BankId, share: f32) -> Result<(), Error> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::Invalid("a share of neurons must lie from 0 to 1"));
        }
        self.model.banks.get_mut(bank.0 as usize).ok_or(Error::NoSuchBank(bank))?.info.max_share =
            share;
        Ok(())
    }

    /// Reads as `plan` says from the next call on, as when the batch has changed. The memory stays
    /// as it was set up.
    pub fn follow(&mut self, plan: &Plan) {
        let config = &mut self.footprint.config;
        // The buffers were sized for the first gap.
        let gap = plan.merge_gap().min(self.footprint.extents.merge_gap);
        *config = config.two_phase(plan.two_phase()).merge_gap(gap);
        self.pack.reader_mut().set_queue_depth(plan.queue_depth());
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
        let (now, then) = (self.pack.reader().counters(), self.counters);
        let reads = now.requests.saturating_sub(then.requests);
        Stats { reads, flash_bytes: now.bytes.saturating_sub(then.bytes), ..self.stats }
    }

    /// Returns the [`stats`](Self::stats) and starts them again from zero.
    pub fn take_stats(&mut self) -> Stats {
        let stats = self.stats();
        (self.stats, self.counters) = (Stats::default(), self.pack.reader().counters());
        stats
    }

    /// The cache slots that are pinned or being filled: none between calls. It visits every slot.
    pub fn slots_in_use(&self) -> usize {
        self.cache.in_use()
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
