//! The arithmetic of a layer.

mod call;
pub(crate) mod decode;
pub(crate) mod event;
pub(crate) mod job;
pub(crate) mod model;
pub(crate) mod prefill;
pub(crate) mod routing;
mod stats;

pub use call::{Call, Path, Route, Selection};
pub use event::{Event, Stage};
pub use stats::Stats;
