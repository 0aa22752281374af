#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), no_std)]

mod arena;
mod entry;
mod error;
mod free;
mod guard;
mod policy;
mod resize;
mod segment;
mod shape;
mod shrink;
#[cfg(all(test, not(loom)))]
mod stall;
mod state;
mod sync;

pub use error::Error;
pub use guard::{Pinned, Ticket};
pub use policy::Policy;
pub use segment::{Lookup, Segment};
pub use shape::Shape;
