//! The one atomic type, swapped so that the checkers run the shipped code.

pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

#[cfg(all(test, not(loom)))]
pub(crate) use crate::stall::AtomicU32;
#[cfg(not(any(loom, test)))]
pub(crate) use core::sync::atomic::AtomicU32;
#[cfg(loom)]
pub(crate) use loom::sync::atomic::AtomicU32;

/// Stands for a slot's bytes, which loom cannot see. It checks the order of accesses to this.
#[cfg(loom)]
#[derive(Default)]
pub(crate) struct Shadow(pub(crate) loom::cell::UnsafeCell<()>);

// SAFETY: there is no value to race on.
#[cfg(loom)]
unsafe impl Sync for Shadow {}
