//! Memory for the code under test.
//!
//! Every input sets up a new store or engine, and faulting in its fresh pages would take longer than
//! the test. So `.ci/fuzz` has the linker send four calls here, and small mappings come from the heap.
//! That also lets AddressSanitizer see a use after unmapping.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use libc::{MADV_DONTNEED, MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, off_t};
use pi2_sched::io::Region;

const LARGEST_ALLOCATION: usize = 256 << 20;
/// From this size a [`Region`] trims its mapping, and may leave most of it untouched.
const HUGE: usize = 2 << 20;

/// The address and layout of each mapping that lies in the heap.
static MAPPINGS: Mutex<Vec<(usize, Layout)>> = Mutex::new(Vec::new());

/// Fails if a store or a reader has leaked its memory.
pub fn assert_all_unmapped() {
    // Not within the assertion, as a backtrace unmaps memory too.
    let count = MAPPINGS.lock().unwrap().len();
    assert_eq!(count, 0, "a mapping has leaked");
}

unsafe extern "C" {
    fn __real_mmap(_: *mut c_void, _: usize, _: c_int, _: c_int, _: c_int, _: off_t)
    -> *mut c_void;
    fn __real_munmap(_: *mut c_void, _: usize) -> c_int;
    fn __real_madvise(_: *mut c_void, _: usize, _: c_int) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_mmap(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    let is_plain = (access, flags) == (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON);
    if !is_plain || !(1..HUGE).contains(&len) {
        // SAFETY: the call is passed on unchanged.
        return unsafe { __real_mmap(at, len, access, flags, file, offset) };
    }
    let layout = Layout::from_size_align(len, Region::page_size()).unwrap().pad_to_align();
    // SAFETY: the size is not zero.
    let start = unsafe { System.alloc_zeroed(layout) };
    if start.is_null() {
        return MAP_FAILED;
    }
    MAPPINGS.lock().unwrap().push((start.addr(), layout));
    start.cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_munmap(at: *mut c_void, len: usize) -> c_int {
    let mapping = MAPPINGS.lock().unwrap().extract_if(.., |it| it.0 == at.addr()).next();
    // SAFETY: the call is passed on unchanged.
    let Some((_, layout)) = mapping else { return unsafe { __real_munmap(at, len) } };
    assert_eq!(len.next_multiple_of(layout.align()), layout.size());
    // SAFETY: `__wrap_mmap` allocated this, and the caller has finished with it.
    unsafe { System.dealloc(at.cast(), layout) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_madvise(at: *mut c_void, len: usize, advice: c_int) -> c_int {
    let holds = |&(start, layout): &(usize, Layout)| {
        start <= at.addr() && at.addr() + len <= start + layout.size()
    };
    if !MAPPINGS.lock().unwrap().iter().any(holds) {
        // SAFETY: the call is passed on unchanged.
        return unsafe { __real_madvise(at, len, advice) };
    }
    if advice == MADV_DONTNEED {
        // SAFETY: the range lies in one allocation, and the caller lets it turn to zeros.
        unsafe { at.cast::<u8>().write_bytes(0, len) };
    }
    0
}

/// The heap keeps its pages for the next input.
#[unsafe(no_mangle)]
extern "C" fn __wrap_malloc_trim(_: usize) -> c_int {
    0
}

/// Aborts on a huge allocation. libFuzzer's own limit works only under a sanitizer.
struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

fn check(size: usize) {
    if size > LARGEST_ALLOCATION {
        eprintln!("an allocation of {size} bytes is over the limit");
        std::process::abort();
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        check(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        check(size);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(old, layout) }
    }
}
