//! Setting an engine up on weights that stay in the caller's own files.

use pi2_io::{Clock, Pack, Reader, Region, Storage};

use super::Engine;
use crate::config::Config;
use crate::error::Error;
use crate::ffn::matrices::{Described, Ffn, describe, identify};
use crate::plan::Footprint;
use crate::plan::footprint::extents_in_place;

/// Without the feature no engine runs in place, so the compiler can drop that path.
pub(super) const ENABLED: bool = cfg!(feature = "in-place");

impl<S: Storage, C: Clock> Engine<S, C> {
    /// An engine for `ffns` where they lie, in their own encodings, such as the tensors of a GGUF file.
    /// The caller parses the header; a [`Chain`](pi2_io::Chain) joins the parts of a split file. Nothing
    /// is written, and no expert is read yet.
    ///
    /// Layers ascend, perhaps with gaps, and several `ffns` of one layer are its experts in turn. Every
    /// neuron is computed, on the CPU. There are no checksums, so the reader is
    /// [guarded](Reader::set_guarded). The engine's [`pack`](Self::pack) is an empty one that holds it.
    ///
    /// ```
    /// use pi2_sched::io::{Backend, FileStorage, Reader};
    /// use pi2_sched::kernels::{Activation, Encoding, RowFormat};
    /// use pi2_sched::{Call, Config, Engine, Ffn, Inline, LayerId, Route, Tensor};
    /// # let file = tempfile::NamedTempFile::new()?;
    /// # let (path, block) = (file.path(), [&[0x00, 0x3C], &[1; 32][..]].concat());
    /// # std::fs::write(path, [vec![0; 96], block.repeat(3 * 8 * 64)].concat())?;
    ///
    /// // After a header come three stacks of 8 experts, each of 64 neurons and 32 wide. All weights are 1.
    /// let inward = RowFormat::new(Encoding::Q8_0, 32)?;
    /// let stack = 8 * 64 * inward.bytes() as u64;
    /// let [gate, up] = [96, 96 + stack].map(|offset| Tensor::new(offset, inward, 64));
    /// let down = Tensor::new(96 + 2 * stack, RowFormat::new(Encoding::Q8_0, 64)?, 32);
    /// let ffn = Ffn::new(LayerId(0), Activation::Relu, up, down).gate(gate).experts(8);
    ///
    /// let reader = Reader::with_capacity(FileStorage::open(path, Backend::Auto)?, 1 << 20)?;
    /// let mut engine = Engine::in_place(reader, &[ffn], &Config::default().cache_share(0.25))?;
    /// let (routes, mut out) = ([Route { token: 0, expert: 5, weight: 0.5 }], [0.0; 32]);
    /// engine.run(Call::new(LayerId(0), &[0.125; 32]).routes(&routes), &mut out, &Inline)?;
    /// assert_eq!(out[0].round(), 0.5 * 64.0 * 4.0 * 4.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Ffn`] for a description that cannot be run, [`Error::Memory`] if [`Config::memory`] or
    /// its default is too small, naming the least that works, and [`Error::Io`] if a dense FFN cannot be read.
    #[cfg(feature = "std")]
    pub fn in_place(reader: Reader<S, C>, ffns: &[Ffn], config: &Config) -> Result<Self, Error> {
        let extents = extents_in_place(&reader, ffns, config)?;
        Self::map_and_set_up(empty_pack(reader, ffns), extents, config, |it| it.load_ffns(ffns))
    }

    /// The same in `arena`, through the reader's own buffers, as [`new`](Self::new) is for a pack.
    /// Without `std`, it needs the feature `in-place`.
    ///
    /// # Errors
    /// [`Error::Memory`] if the arena or the buffers are too small, and otherwise as
    /// [`Footprint::in_place`].
    pub fn new_in_place(
        reader: Reader<S, C>,
        ffns: &[Ffn],
        config: &Config,
        arena: Region,
    ) -> Result<Self, Error> {
        const { assert!(ENABLED, "this needs pi2-sched's feature `in-place`") };
        let extents = extents_in_place(&reader, ffns, config)?;
        let footprint = Footprint::within(extents, &reader, config, arena.len() as u64)?;
        Self::set_up(empty_pack(reader, ffns), footprint, arena, |engine| engine.load_ffns(ffns))
    }

    fn load_ffns(&mut self, ffns: &[Ffn]) -> Result<(), Error> {
        describe(ffns, self.pack().reader().size(), |Described { bank, tables, .. }| {
            tables.into_iter().try_for_each(|table| self.store.add(table).map(drop))?;
            self.model.matrices.push(bank).map(drop).ok_or(crate::error::TOO_LARGE)
        })
    }
}

/// It holds the reader, and an id for the model's saved state.
fn empty_pack<S: Storage, C: Clock>(reader: Reader<S, C>, ffns: &[Ffn]) -> Pack<S, C> {
    let id = identify(ffns, reader.size());
    Pack::empty(reader, id)
}
