//! Telling an observer where the time goes.

use core::ops::Range;
use core::time::Duration;

use super::call::Path;
use crate::id::LayerId;

/// Something that an engine has just finished. See [`Engine::observe`](crate::Engine::observe).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// What it was.
    pub stage: Stage,
    /// The layer that it was for.
    pub layer: LayerId,
    /// When, on the pack's clock.
    pub time: Range<Duration>,
}

/// A part of an engine's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// A whole call, which the next two lie within.
    Call(Path),
    /// Selecting neurons.
    Predict,
    /// Waiting for the storage with nothing to compute.
    Wait,
    /// A [`prefetch`](crate::Engine::prefetch), with its own prediction.
    Prefetch,
}

pub(crate) enum Observer {
    Static(&'static (dyn Fn(Event) + Sync)),
    #[cfg(feature = "std")]
    Owned(Box<dyn Fn(Event) + Send + Sync>),
}

impl Observer {
    pub fn tell(&self, event: Event) {
        match self {
            Self::Static(observer) => observer(event),
            #[cfg(feature = "std")]
            Self::Owned(observer) => observer(event),
        }
    }
}
