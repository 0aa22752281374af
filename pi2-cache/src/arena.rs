//! Cutting typed values out of the caller's bytes.

use core::mem::{self, MaybeUninit};
use core::slice;

/// Fails the build unless a type is exactly as large as its fields, and so has no padding.
macro_rules! assert_unpadded {
    ($whole:ty: $($field:ty),+) => {
        #[cfg(not(loom))]
        const _: () = assert!(size_of::<$whole>() == 0 $(+ size_of::<$field>())+);
    };
}
pub(crate) use assert_unpadded;

/// The part of a buffer that is still unused.
///
/// The caller gets the buffer back as `[u8]` and may read it. Padding would leave uninitialised
/// bytes there, so every type placed in it must pass `assert_unpadded!`. That cannot see an enum
/// whose variants differ in size, so these types hold none.
pub(crate) struct Arena<'m>(pub(crate) &'m mut [u8]);

impl<'m> Arena<'m> {
    pub(crate) fn uninit<T>(&mut self, count: usize) -> Option<&'m mut [MaybeUninit<T>]> {
        let padding = self.0.as_ptr().addr().wrapping_neg() % align_of::<T>();
        let aligned = mem::take(&mut self.0).get_mut(padding..)?;
        let (bytes, rest) = aligned.split_at_mut_checked(count.checked_mul(size_of::<T>())?)?;
        self.0 = rest;
        // SAFETY: `bytes` is ours alone for `'m`, aligned for `T` and `count` of them long, and any
        // contents are a valid `MaybeUninit`.
        Some(unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) })
    }

    pub(crate) fn filled<T>(&mut self, count: u32, make: impl Fn(u32) -> T) -> Option<&'m [T]> {
        let items = self.uninit(count as usize)?;
        for (item, index) in items.iter_mut().zip(0..count) {
            item.write(make(index));
        }
        // SAFETY: every item has just been written, and `MaybeUninit<T>` is laid out as `T`.
        Some(unsafe { slice::from_raw_parts(items.as_ptr().cast(), items.len()) })
    }
}
