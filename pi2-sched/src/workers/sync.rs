//! Atomics and threads, swapped for loom's under `--cfg loom` so that it checks the shipped code.

#[cfg(not(loom))]
use core::sync::atomic;
#[cfg(all(feature = "std", not(loom)))]
pub(crate) use std::{sync::Mutex, thread};

#[cfg(loom)]
use loom::sync::atomic;
#[cfg(all(feature = "std", loom))]
pub(crate) use loom::{sync::Mutex, thread};

pub(crate) use atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

/// Makes a constructor `const`, except with loom's atomics, which cannot be made in a constant.
macro_rules! const_unless_loom {
    ($(#[$attribute:meta])* pub fn $($function:tt)*) => {
        #[cfg(not(loom))]
        $(#[$attribute])* pub const fn $($function)*
        #[cfg(loom)]
        $(#[$attribute])* pub fn $($function)*
    };
}
pub(super) use const_unless_loom;
