//! The bundles in RAM: each bank's first clusters in a hot segment, and single neurons in a cold one.

#[cfg(feature = "std")]
mod elastic;
mod warm;

#[cfg(feature = "std")]
pub use elastic::CacheControl;
#[cfg(feature = "std")]
pub(crate) use elastic::Memory;
use pi2_cache::{Pinned, Segment, Shape};

use crate::error::{Error, TOO_LARGE};
use crate::ffn::model::{Bank, CLUSTER};
use crate::memory::Arena;
use crate::plan::Footprint;

/// The memory of a [`Cache`], before its segments are set up.
pub(crate) struct Room {
    segments: [(Shape, &'static mut [u8], &'static mut [u8]); 2],
    pins: &'static mut [Option<Pinned<'static>>],
    heat: &'static mut [f32],
    progress: &'static mut [warm::Progress],
}

impl Room {
    pub fn carve(arena: &mut Arena, footprint: &Footprint) -> Result<Self, Error> {
        let (extents, slots) = (&footprint.extents, footprint.slots);
        let pins = arena.filled(extents.layer_clusters, || None);
        let (heat, progress) =
            (arena.plain(extents.clusters), arena.filled(extents.banks, Default::default));
        let mut segment = |keys: u64, slots: u64, slot_bytes: usize| {
            let keys = if slots == 0 { 0 } else { keys };
            let shape = Shape::new(keys as u32, slots as u32, slot_bytes).map_err(|_| TOO_LARGE)?;
            let metadata = arena.plain(shape.metadata_bytes() as u64);
            Ok::<_, Error>((shape, metadata, arena.plain(shape.data_bytes() as u64)))
        };
        let segments = [
            segment(extents.clusters, slots.hot, CLUSTER * extents.bundle_bytes)?,
            segment(extents.clusters * CLUSTER as u64, slots.cold, extents.bundle_bytes)?,
        ];
        Ok(Self { segments, pins, heat, progress })
    }

    pub fn into_cache(self) -> Result<Cache, Error> {
        let [hot, cold] = (self.segments).map(|(shape, metadata, data)| {
            Segment::new(shape, metadata, data).map_err(|_| TOO_LARGE)
        });
        let Self { pins, heat, progress, .. } = self;
        Ok(Cache { hot: hot?, cold: cold?, pins, first_pin: 0, heat, progress })
    }
}

pub(crate) struct Cache {
    hot: Segment<'static>,
    pub cold: Segment<'static>,
    /// The hot clusters of the layer being run. Pinning them once a call lets workers reach a hot
    /// neuron by arithmetic alone.
    pins: &'static mut [Option<Pinned<'static>>],
    /// The key of `pins[0]`.
    first_pin: usize,
    /// For each cluster, the share of decoded tokens that need an average neuron of it.
    heat: &'static mut [f32],
    progress: &'static mut [warm::Progress],
}

impl Cache {
    /// Pins the hot clusters of the `used` banks of one layer, and notes how many each has.
    pub fn pin(&mut self, layer: &mut [Bank], used: impl Fn(usize) -> bool) {
        self.first_pin = layer.first().map_or(0, |bank| bank.first_cluster);
        for (_, bank) in layer.iter_mut().enumerate().filter(|&(expert, _)| used(expert)) {
            let pins = &mut self.pins[bank.first_cluster - self.first_pin..][..bank.clusters()];
            let found = (bank.first_cluster as u32..).map_while(|key| self.hot.get(key));
            let count = pins.iter_mut().zip(found).map(|(pin, found)| *pin = Some(found)).count();
            bank.hot = bank.info.neurons.min(count * CLUSTER);
        }
    }

    pub fn unpin(&mut self) {
        self.pins.iter_mut().filter(|pin| pin.is_some()).for_each(|pin| *pin = None);
    }

    /// The bundle of `neuron`, if it is in a pinned hot cluster.
    #[inline]
    pub fn hot_bundle(&self, bank: &Bank, neuron: usize) -> Option<&[u8]> {
        let size = bank.info.format.bytes();
        self.pinned(bank, neuron / CLUSTER)?.get(neuron % CLUSTER * size..)?.get(..size)
    }

    /// The bundles of one of a bank's clusters, if it is hot and pinned.
    #[inline]
    pub fn pinned(&self, bank: &Bank, cluster: usize) -> Option<&[u8]> {
        self.pins[bank.first_cluster - self.first_pin + cluster].as_deref()
    }

    /// One of a bank's clusters, if it is in the hot segment.
    pub fn hot_cluster(&self, bank: &Bank, cluster: usize) -> Option<Pinned<'static>> {
        self.hot.get((bank.first_cluster + cluster) as u32)
    }

    /// How often the profile expects a neuron of that cluster.
    pub fn heat(&self, bank: &Bank, cluster: usize) -> f32 {
        self.heat[bank.first_cluster + cluster]
    }

    /// The slots that are pinned or being filled.
    pub fn in_use(&self) -> usize {
        (self.hot.in_use() + self.cold.in_use()) as usize
    }
}
