//! Flash in memory, with any block size.

use std::time::Duration;

use pi2_sched::io::{
    Buffer, Completion, Faults, Limits, Reader, Region, Simulated, SliceStorage, Storage,
    SubmitError, bookkeeping_bytes,
};

use crate::model::Ticks;

pub type Flash = Simulated<Blocks, Ticks>;

/// Bytes that must be read in aligned blocks, as a file is.
pub struct Blocks {
    bytes: SliceStorage<&'static [u8]>,
    size: usize,
}

// SAFETY: every read goes to a `SliceStorage`, which keeps the contract.
unsafe impl Storage for Blocks {
    fn limits(&self) -> Limits {
        let mut limits = self.bytes.limits();
        limits.alignment = self.size;
        limits
    }

    fn size(&self) -> u64 {
        self.bytes.size()
    }

    unsafe fn submit(&mut self, at: u64, buffers: &[Buffer], tag: u64) -> Result<(), SubmitError> {
        let bits = buffers.iter().fold(at as usize, |bits, it| bits | it.ptr.addr() | it.len);
        assert!(bits.is_multiple_of(self.size), "a read is not aligned");
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { self.bytes.submit(at, buffers, tag) }
    }

    fn poll(&mut self) -> Option<Completion> {
        self.bytes.poll()
    }
}

/// A reader of `image` whose reads end in any order. The `seed` also chooses the block size.
pub fn reader(image: &'static [u8], seed: u8, buffers: usize) -> Reader<Flash, Ticks> {
    let (clock, size) = (Ticks::default(), [1, 1, 512, 4096][usize::from(seed >> 6)]);
    let blocks = Blocks { bytes: SliceStorage::new(image), size };
    let flash = Simulated::new(blocks, clock.clone(), seed.into());
    flash.set_reorder(true);
    let [buffers, bookkeeping] =
        [buffers, bookkeeping_bytes(buffers, size)].map(|bytes| Region::map(bytes).unwrap());
    Reader::new(flash, clock, buffers, bookkeeping).unwrap()
}

/// The faults that a reader notices without checksums, each with its chance.
pub fn noticeable_faults(chances: [f32; 6], delay: Duration) -> Faults {
    let mut faults = Faults::NONE;
    [
        faults.error,
        faults.permanent_error,
        faults.short_read,
        faults.untouched,
        faults.delayed,
        faults.lost,
    ] = chances;
    faults.delay = delay;
    faults
}
