//! Giving the cache's memory back to the system, and taking it again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use pi2_cache::Segment;
use pi2_io::{Clock, Region, Storage};

use super::Cache;
use crate::engine::Engine;
use crate::error::Error;

/// Resizes an engine's cache from any thread, also in the middle of a call: the answer to
/// `onTrimMemory`. It changes no result. Get one from [`Engine::cache_control`].
#[derive(Clone, Debug)]
pub struct CacheControl(Weak<Memory>);

/// An engine's arena, and the segments that lie in it.
#[derive(Debug)]
pub(crate) struct Memory {
    segments: [Segment<'static>; 2],
    /// Whether a resize has left something for the engine to do.
    unsettled: AtomicBool,
    /// Locked by whoever resizes or reclaims.
    arena: Mutex<Region>,
}

impl Memory {
    pub fn new(arena: Region, cache: &Cache) -> Arc<Self> {
        let (segments, unsettled) = ([cache.hot, cache.cold], AtomicBool::new(false));
        Arc::new(Self { segments, unsettled, arena: Mutex::new(arena) })
    }

    /// Gives each segment `share` of its slots, if there is one, and releases the pages of those
    /// that have retired. Returns their bytes.
    fn resize(&self, share: Option<f64>) -> u64 {
        let mut arena = self.arena.lock().unwrap_or_else(PoisonError::into_inner);
        let (base, mut released) = (arena.as_mut_ptr().addr(), 0);
        for segment in self.segments {
            let most = segment.shape().slots();
            let slots = share.map(|share| most.min((share * f64::from(most)) as u32));
            let resized = slots.is_some_and(|slots| segment.resize(slots).is_ok());
            let pinned = segment.reclaim(|_, bytes| {
                let start = bytes.as_ptr().addr() - base;
                released += arena.release(start..start + bytes.len()) as u64;
            });
            self.unsettled.fetch_or(resized || pinned > 0, Relaxed);
        }
        released
    }
}

impl CacheControl {
    /// Makes the cache `share` of the size that it was set up with, from 0 to 1, and returns the
    /// bytes given back to the system.
    ///
    /// Shrinking gives up the least frequent neurons at once, except that those of a call in
    /// progress follow at the next call. After growing, the next call first reads back what is
    /// missing. Once the engine is dropped this does nothing.
    pub fn resize(&self, share: f64) -> u64 {
        self.0.upgrade().map_or(0, |memory| memory.resize(Some(share)))
    }
}

impl<S: Storage, C: Clock> Engine<S, C> {
    /// A handle that resizes the cache from any thread.
    pub fn cache_control(&self) -> CacheControl {
        CacheControl(Arc::downgrade(&self.memory))
    }

    /// Finishes what a [`CacheControl`] began, while no slot is pinned.
    pub(crate) fn settle(&mut self) -> Result<(), Error> {
        if !self.memory.unsettled.swap(false, Relaxed) {
            return Ok(());
        }
        self.abandon();
        self.memory.resize(None);
        let filled = self.cache.fill_hot(self.model.banks, &mut self.pack, &mut self.scratch.ahead);
        self.abandon();
        filled.inspect_err(|_| self.memory.unsettled.store(true, Relaxed))
    }
}
