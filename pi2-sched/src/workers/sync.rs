//! Atomics and threads, swapped for loom's under `--cfg loom` so that it checks the shipped code.

#[cfg(not(loom))]
use core::sync::atomic;
#[cfg(all(feature = "std", not(loom)))]
pub(crate) use std::{sync::Mutex, thread};

#[cfg(loom)]
use loom::sync::atomic;
#[cfg(all(feature = "std", loom))]
pub(crate) use loom::{sync::Mutex, thread};

#[cfg_attr(not(feature = "std"), allow(unused_imports, reason = "the pool needs std"))]
pub(crate) use atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
