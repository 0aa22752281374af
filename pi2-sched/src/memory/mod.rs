//! Cutting one region into typed slices.

use core::mem::MaybeUninit;

use bytemuck::Pod;
use pi2_io::Region;

/// Every slice starts on its own pair of cache lines.
const ALIGN: usize = 128;

/// Hands out slices of a region, or only adds up their sizes. The same code runs against both, so
/// the size that is asked for beforehand cannot drift from the size that is used.
pub(crate) struct Arena {
    /// What is left of the region: nothing, when measuring.
    rest: &'static mut [u8],
    used: u64,
}

impl Arena {
    /// An arena whose slices are all empty.
    pub fn measure() -> Self {
        Self { rest: &mut [], used: 0 }
    }

    /// # Safety
    /// The slices are `'static` in name only: `region` must outlive their last use, and must not be
    /// used in any other way meanwhile.
    pub unsafe fn over(region: &Region) -> Self {
        // SAFETY: a region owns its bytes at a fixed address, and the caller lends them all.
        let all = unsafe { core::slice::from_raw_parts_mut(region.as_mut_ptr(), region.len()) };
        let skip = all.as_ptr().align_offset(ALIGN).min(all.len());
        Self { rest: &mut all[skip..], used: 0 }
    }

    /// The size of a region, at any alignment, that holds everything taken so far.
    pub fn needed(&self) -> u64 {
        self.used.saturating_add(ALIGN as u64)
    }

    /// `len` values with whatever the region held. Pages stay untouched.
    pub fn plain<T: Pod>(&mut self, len: u64) -> &'static mut [T] {
        bytemuck::try_cast_slice_mut(self.bytes::<T>(len)).unwrap_or_default()
    }

    /// `len` values from `make`. They will never be dropped.
    pub fn filled<T>(&mut self, len: u64, make: impl Fn() -> T) -> &'static mut [T] {
        let values = self.uninit(len);
        values.iter_mut().for_each(|value| _ = value.write(make()));
        // SAFETY: each has just been written.
        unsafe { values.assume_init_mut() }
    }

    pub fn uninit<T>(&mut self, len: u64) -> &'static mut [MaybeUninit<T>] {
        // SAFETY: `MaybeUninit` holds any bytes, and these are never seen as `u8` again.
        unsafe { self.bytes::<T>(len).align_to_mut().1 }
    }

    /// The bytes of `len` values, or none if the region has run out.
    fn bytes<T>(&mut self, len: u64) -> &'static mut [u8] {
        const { assert!(align_of::<T>() <= ALIGN) };
        let size = len.saturating_mul(size_of::<T>() as u64);
        let padded = size.div_ceil(ALIGN as u64).saturating_mul(ALIGN as u64);
        self.used = self.used.saturating_add(padded);
        let taken = usize::try_from(padded).ok().and_then(|len| self.rest.split_off_mut(..len));
        taken.map_or(&mut [], |bytes| &mut bytes[..size as usize])
    }
}
