//! Filling, saving and resizing an engine's cache.

use pi2_io::{Clock, Storage};

use super::Engine;
use crate::error::{Error, expect};

impl<S: Storage, C: Clock> Engine<S, C> {
    /// Waits until the system has given the cache its memory, and the cache holds all that it is meant to
    /// start with. Set-up has done that for everything but whole experts. Without this, those are read
    /// during the first calls, if they all fit or a [restored state](Self::restore_cache_state) names them.
    ///
    /// # Errors
    /// [`Error::Io`] if a read fails. The engine stays usable.
    pub fn warm(&mut self) -> Result<(), Error> {
        self.abandon();
        self.store.warm()
    }

    /// The size of the [cache's state](Self::save_cache_state): 8 bytes, and 4 for each whole expert, or
    /// in place for each of its matrices.
    pub fn cache_state_bytes(&self) -> usize {
        8 + 4 * self.store.learned().count()
    }

    /// Writes what the cache has learned of the use of whole experts, for a later run of this model
    /// at any budget. It holds no weights and no text.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless `state` is [`cache_state_bytes`](Self::cache_state_bytes) long.
    pub fn save_cache_state(&self, state: &mut [u8]) -> Result<(), Error> {
        expect("bytes of the cache's state", self.cache_state_bytes(), state.len())?;
        let (id, heats) = state.split_at_mut(8);
        id.copy_from_slice(&self.pack().id().to_le_bytes());
        let heats = heats.as_chunks_mut().0.iter_mut().zip(self.store.learned());
        heats.for_each(|(bytes, heat)| *bytes = heat.to_le_bytes());
        Ok(())
    }

    /// Carries on from a [saved](Self::save_cache_state) state, and starts to read the experts that it
    /// expects most. It changes no result.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the state is another model's or cut short, or [`Error::Io`].
    pub fn restore_cache_state(&mut self, state: &[u8]) -> Result<(), Error> {
        let heats = state.strip_prefix(&self.pack().id().to_le_bytes());
        let heats = heats.filter(|_| state.len() == self.cache_state_bytes());
        let heats =
            heats.ok_or(Error::Invalid("the cache's state is another model's, or cut short"))?;
        self.abandon();
        self.store.restore(heats.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        self.store.start_warming()
    }

    /// A handle that resizes the cache from any thread.
    #[cfg(feature = "std")]
    pub fn cache_control(&self) -> crate::store::CacheControl {
        self.store.cache_control()
    }

    /// The cache slots that a call has pinned or is filling: none between calls. It visits every slot.
    pub fn slots_in_use(&self) -> usize {
        self.store.slots_in_use()
    }
}
