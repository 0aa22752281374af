//! How much memory an engine takes, and how a budget is shared out.

use pi2_io::{Clock, Pack, Reader, Storage, bookkeeping_bytes};

use crate::config::{CacheSize, Config};
use crate::error::{Error, require};
use crate::ffn::Scratch;
use crate::ffn::extents::Extents;
use crate::ffn::matrices::Ffn;
use crate::ffn::model::Model;
use crate::memory::Arena;
use crate::store::{self, Layout};

/// Enough reads in flight to keep flash busy through a prefill layer's attention.
const LARGEST_BUFFERS: u64 = 32 << 20;
/// Enough to load a model that will never be read again.
const LOADING_BUFFERS: u64 = 2 << 20;

/// The memory that an [`Engine`](crate::Engine) takes for a model and a [`Config`], in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub(crate) extents: Extents,
    pub(crate) config: Config,
    /// [`Config::memory`], or its default.
    budget: u64,
    buffers: u64,
    /// The buffers with their bookkeeping.
    reader: u64,
    min_bytes: u64,
}

impl Footprint {
    /// Works it out from the pack's description, reading no weights. A budget that is too small
    /// is no error here: compare it with [`min_bytes`](Self::min_bytes). Without a budget, the
    /// answer is for the memory that is free now.
    ///
    /// # Errors
    /// [`Error::NoBanks`], [`Error::Bank`] or [`Error::Io`] for a pack that cannot be run, and
    /// [`Error::Invalid`] for a share outside 0 to 1.
    pub fn of<S: Storage, C: Clock>(pack: &mut Pack<S, C>, config: &Config) -> Result<Self, Error> {
        Self::new(Extents::of(pack, config)?, config)
    }

    /// The same for `ffns` that are run [in place](crate::Engine::new_in_place) through `reader`.
    ///
    /// # Errors
    /// [`Error::Ffn`] for a description that cannot be run, and [`Error::Invalid`] for none, or for a
    /// share outside 0 to 1.
    pub fn in_place<S: Storage, C: Clock>(
        reader: &Reader<S, C>,
        ffns: &[Ffn],
        config: &Config,
    ) -> Result<Self, Error> {
        Self::new(extents_in_place(reader, ffns, config)?, config)
    }

    pub(crate) fn new(extents: Extents, config: &Config) -> Result<Self, Error> {
        Self::with_budget(extents, config, config.memory.unwrap_or_else(default_budget))
    }

    /// Shares `budget` out. What cannot shrink comes first, then read buffers to suit the weights that
    /// stay on flash, and the cache takes the rest.
    fn with_budget(extents: Extents, config: &Config, budget: u64) -> Result<Self, Error> {
        let mut footprint = Self::smallest(extents, config, budget)?;
        if config.memory.is_none() && footprint.min_bytes > budget {
            // The caller set no limit, and a smaller cache gives the same results.
            footprint = Self::smallest(extents, &Config { cache: None, ..*config }, budget)?;
        }
        let least = footprint.buffers;
        if config.buffers.is_none() && !footprint.is_mapped() {
            footprint.grow_cache(budget.saturating_sub(footprint.reader));
            let loading = LOADING_BUFFERS.min(extents.ffn_bytes / 8);
            // Leaving weights on flash is to save memory, so their buffers take little of it back.
            let on_flash = extents.ffn_bytes - footprint.cache_bytes();
            let wanted =
                LARGEST_BUFFERS.min(4 * extents.layer_bytes).min(on_flash / 8).max(loading);
            // One expert to compute, one to read ahead, and room for one that was not foreseen.
            let wanted = wanted.max(if on_flash > 0 { 3 * extents.expert_read } else { 0 });
            // Past a sixteenth of what is to spare, memory does more good in the cache.
            let spare = budget.saturating_sub(footprint.min_bytes) / 16;
            footprint.set_buffers(wanted.clamp(least, least.saturating_add(spare)));
            // The cache is sized again below, once the buffers are known to fit.
            footprint.grow_cache(0);
            // Rounding to pages can take more than was to spare.
            if footprint.total_bytes() > budget {
                footprint.set_buffers(least);
            }
        }
        footprint.grow_cache(budget.saturating_sub(footprint.reader));
        Ok(footprint)
    }

    /// The footprint with the reader's own buffers, in an arena of `arena` bytes.
    pub(crate) fn within<S: Storage, C: Clock>(
        extents: Extents,
        reader: &Reader<S, C>,
        config: &Config,
        arena: u64,
    ) -> Result<Self, Error> {
        let budget = config.memory.unwrap_or(u64::MAX);
        let mut footprint = Self::smallest(extents, config, budget)?;
        footprint.buffers = reader.capacity() as u64;
        footprint.reader = reader.memory_bytes() as u64;
        footprint.grow_cache(arena.min(budget.saturating_sub(footprint.reader)));
        require("the engine's budget", footprint.total_bytes(), budget)?;
        Ok(footprint)
    }

    pub(crate) fn require_budget(&self) -> Result<(), Error> {
        let what = match self.config.memory {
            Some(_) => "the engine's budget",
            None => "the engine's default budget, nine tenths of the free memory,",
        };
        require(what, self.min_bytes, self.budget)
    }

    /// The footprint with the least buffers, and with a cache only if `config` gives it a size.
    fn smallest(extents: Extents, config: &Config, budget: u64) -> Result<Self, Error> {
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
        let mut it = Self { extents, config: *config, budget, buffers: 0, reader: 0, min_bytes: 0 };
        // A large expert's last record is padded, so the store may count more bytes.
        it.extents.store.budget = if cache < extents.ffn_bytes { cache } else { u64::MAX };
        it.set_buffers(extents.buffers.max(config.buffers.unwrap_or(0) as u64));
        it.min_bytes = it.total_bytes();
        Ok(it)
    }

    fn set_buffers(&mut self, bytes: u64) {
        // Mappings are whole pages, of up to 64 KiB.
        let pages = |bytes: u64| bytes.next_multiple_of(64 << 10);
        let bytes = bytes.min(1 << 30);
        self.buffers = bytes;
        let bookkeeping = bookkeeping_bytes(pages(bytes) as usize, self.extents.alignment) as u64;
        self.reader = if bytes == 0 { 0 } else { pages(bytes) + pages(bookkeeping) };
    }

    /// Unless it has been given a size, makes the cache the largest with which the arena fits.
    fn grow_cache(&mut self, arena: u64) {
        if self.config.cache.is_none() {
            let before = *self;
            self.extents.store.fill(|layout| before.arena_with(layout) <= arena);
        }
    }

    /// Cuts an engine's arena up, with the store's share last.
    pub(crate) fn carve(
        &self,
        arena: &mut Arena,
        layout: &Layout,
    ) -> Result<(Model, Scratch, store::Carved), Error> {
        let model = self.extents.carve_model(arena);
        let scratch = Scratch::carve(arena, &self.extents, self.config.max_batch);
        Ok((model, scratch, store::Carved::carve(arena, layout)?))
    }

    fn arena_with(&self, layout: &Layout) -> u64 {
        let mut arena = Arena::default();
        self.carve(&mut arena, layout).map_or(u64::MAX, |_| arena.needed())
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
        self.arena_with(&self.extents.store)
    }

    /// The weights that the cache holds.
    pub fn cache_bytes(&self) -> u64 {
        self.extents.store.kept_bytes().iter().sum::<u64>().min(self.extents.ffn_bytes)
    }

    /// Whether the cache has room for all the FFNs' weights.
    pub fn is_fully_cached(&self) -> bool {
        self.cache_bytes() == self.ffn_bytes()
    }

    /// The part of the cache that always holds the profile's most frequent clusters.
    pub fn hot_bytes(&self) -> u64 {
        self.extents.store.kept_bytes()[0]
    }

    /// The predictors that are loaded.
    pub fn predictor_bytes(&self) -> u64 {
        self.extents.store.unless_mapped(self.extents.predictor_bytes)
    }

    /// The buffers that reads land in.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffers
    }

    /// The smallest read buffers that work.
    pub fn min_buffer_bytes(&self) -> u64 {
        self.extents.buffers
    }

    /// All the FFNs' weights, resident or not.
    pub fn ffn_bytes(&self) -> u64 {
        self.extents.ffn_bytes
    }

    /// Whether the storage [lends](Storage::lend) its bytes. Weights and predictors are then used where
    /// they lie, with no cache and no read buffers.
    pub fn is_mapped(&self) -> bool {
        self.extents.store.mapped
    }

    /// The weights that have to be read when they are needed.
    pub(super) fn paged_bytes(&self) -> u64 {
        self.extents.store.unless_mapped(self.ffn_bytes() - self.cache_bytes())
    }
}

fn default_budget() -> u64 {
    #[cfg(feature = "std")]
    if let Some(bytes) = crate::host::default_budget() {
        return bytes;
    }
    u64::MAX
}

pub(crate) fn extents_in_place<S: Storage, C: Clock>(
    reader: &Reader<S, C>,
    ffns: &[Ffn],
    config: &Config,
) -> Result<Extents, Error> {
    Extents::in_place((reader.size(), reader.limits(), Layout::new(reader)), ffns, config)
}

#[cfg(all(test, feature = "std"))]
mod tests {
    use pi2_io::{Buffer, Completion, Limits, SubmitError};
    use pi2_kernels::{Activation, Encoding, RowFormat};

    use super::*;
    use crate::ffn::matrices::Tensor;
    use crate::id::LayerId;

    const GIB: u64 = 1 << 30;

    /// Room for any model, of which nothing is read.
    struct Vast;

    // SAFETY: it accepts no buffer.
    unsafe impl Storage for Vast {
        fn limits(&self) -> Limits {
            Limits::new(4096, 1 << 20, 32)
        }

        fn size(&self) -> u64 {
            1 << 50
        }

        unsafe fn submit(&mut self, _: u64, _: &[Buffer], _: u64) -> Result<(), SubmitError> {
            Err(SubmitError::Full)
        }

        fn poll(&mut self) -> Option<Completion> {
            None
        }
    }

    /// Each layer has 2.1 GiB.
    fn model(layers: u32) -> Extents {
        model_of_width(layers, 2048)
    }

    fn model_of_width(layers: u32, width: usize) -> Extents {
        let tensor = Tensor::new(0, RowFormat::new(Encoding::Q8_0, width).unwrap(), width);
        let ffn = |layer| Ffn::new(LayerId(layer), Activation::Relu, tensor, tensor).experts(256);
        let (reader, ffns) = (Reader::with_capacity(Vast, 1 << 20), (0..layers).map(ffn));
        extents_in_place(&reader.unwrap(), &Vec::from_iter(ffns), &Config::default()).unwrap()
    }

    #[test]
    fn the_default_budget_bounds_the_cache_and_leaves_a_model_that_fits_alone() {
        let sizes = |it: Footprint| (it.total_bytes(), it.cache_bytes(), it.buffer_bytes());
        let all = Config::default();
        for config in [all, all.cache_share(0.75), all.cache_bytes(20 * GIB)] {
            let large = Footprint::with_budget(model(14), &config, 14 * GIB).unwrap();
            assert_eq!(large.require_budget(), Ok(()));
            assert!(large.total_bytes() <= 14 * GIB && large.cache_bytes() > 13 * GIB);

            let small = Footprint::with_budget(model(4), &config, 14 * GIB).unwrap();
            let unlimited = Footprint::new(model(4), &config.memory(u64::MAX)).unwrap();
            assert_eq!(sizes(small), sizes(unlimited));
        }
    }

    #[test]
    fn a_model_larger_than_any_machine_is_not_cached_whole_by_default() {
        let footprint = Footprint::new(model_of_width(256, 16_384), &Config::default()).unwrap();
        assert!(footprint.ffn_bytes() > 32 << 40 && footprint.cache_bytes() < 30 << 40);
    }

    #[test]
    fn what_cannot_fit_is_refused() {
        let refusal = |it: Result<Footprint, Error>| it.unwrap().require_budget().unwrap_err();
        let starved = refusal(Footprint::with_budget(model(14), &Config::default(), 1 << 20));
        assert!(starved.to_string().contains("free memory"), "{starved}");
        // Only the default budget reduces a cache.
        let config = Config::default().cache_share(0.75).memory(14 * GIB);
        let given = refusal(Footprint::new(model(14), &config));
        assert!(matches!(given, Error::Memory { needed, .. } if needed > 22 * GIB), "{given}");
    }
}
