//! Owned memory that does not move.

#[cfg(feature = "std")]
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use core::fmt;
use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;

/// Owned bytes at a fixed address: a `&'static mut [u8]`, or with `std` an anonymous mapping.
///
/// Memory that a device writes has to be owned, not borrowed: a read can outlive the call that
/// began it, and a borrow would end with a `mem::forget`.
pub struct Region {
    ptr: NonNull<u8>,
    len: usize,
    #[cfg(feature = "std")]
    mapped: bool,
}

// SAFETY: a region owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// Maps `len` zeroed, page-aligned bytes, which take up memory only once touched. It uses
    /// transparent huge pages where it can, yet never occupies more than `len` rounded up to a page.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) if the system refuses the memory.
    #[cfg(feature = "std")]
    pub fn map(len: usize) -> Result<Self, crate::Error> {
        if len == 0 {
            return Ok(Self::default());
        }
        let fits = len < isize::MAX as usize - (1 << 22);
        let ptr = if fits { os::map(len) } else { Err(std::io::ErrorKind::OutOfMemory.into()) };
        Ok(Self { ptr: ptr.map_err(crate::Error::io("map memory"))?, len, mapped: true })
    }

    /// The size of the system's pages, which is 16 KiB on some phones.
    #[cfg(feature = "std")]
    pub fn page_size() -> usize {
        os::page_size()
    }

    /// The number of bytes. Unlike the slice's method, it forms no reference to them.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is a mapping, and not the caller's static memory.
    pub const fn is_mapped(&self) -> bool {
        #[cfg(feature = "std")]
        return self.mapped;
        #[cfg(not(feature = "std"))]
        false
    }

    /// The first byte. The pointer stays valid until the region is dropped, wherever the region
    /// moves. Dereferencing the region borrows all its bytes, so do not mix that with writes here.
    pub const fn as_mut_ptr(&self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// Has the system back the pages of `range` now, and not at their first use. It changes no byte,
    /// and does nothing for a static region or where the system cannot be asked.
    pub fn populate(&self, range: Range<usize>) {
        #[cfg(all(feature = "std", any(target_os = "linux", target_os = "android")))]
        if self.mapped && range.start < range.end.min(self.len) {
            /// `MADV_POPULATE_WRITE`, from Linux 5.14.
            const POPULATE: libc::c_int = 23;
            let start = range.start / os::page_size() * os::page_size();
            let (first, len) =
                (self.as_mut_ptr().wrapping_add(start), range.end.min(self.len) - start);
            // SAFETY: the range lies in our own mapping, and this advice changes no contents.
            unsafe { libc::madvise(first.cast(), len, POPULATE) };
        }
        let _ = range;
    }

    /// Gives the whole pages inside `range` back to the system, and returns their size in bytes.
    /// They stay usable, holding zeros or their old contents. A static region gives back nothing.
    pub fn release(&mut self, range: Range<usize>) -> usize {
        #[cfg(feature = "std")]
        if self.mapped {
            let page = os::page_size();
            let start = range.start.min(self.len).next_multiple_of(page);
            let end = if range.end >= self.len {
                self.len.next_multiple_of(page)
            } else {
                range.end / page * page
            };
            // SAFETY: these are whole pages of our own mapping, which `&mut self` says is unborrowed.
            if start < end && unsafe { os::release(self.ptr, self.len, start..end) } {
                return end - start;
            }
        }
        let _ = range;
        0
    }
}

impl From<&'static mut [u8]> for Region {
    fn from(bytes: &'static mut [u8]) -> Self {
        Self {
            len: bytes.len(),
            ptr: NonNull::from(bytes).cast(),
            #[cfg(feature = "std")]
            mapped: false,
        }
    }
}

impl Default for Region {
    /// An empty region.
    fn default() -> Self {
        Self::from(<&mut [u8]>::default())
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: we own `len` initialised bytes at `ptr`.
        unsafe { core::slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: we own `len` initialised bytes at `ptr`, and `self` is borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

// Present without `std` too, so that enabling the feature changes no borrow checking.
impl Drop for Region {
    fn drop(&mut self) {
        #[cfg(feature = "std")]
        if self.mapped {
            // SAFETY: this is the mapping that `map` made, and nothing borrows it any more.
            unsafe { os::unmap(self.ptr, self.len) };
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("ptr", &self.ptr).field("len", &self.len).finish()
    }
}
