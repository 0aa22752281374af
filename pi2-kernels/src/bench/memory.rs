//! Weights in huge pages, and the part of them that each iteration reads.

use std::ops::Range;
use std::vec;
use std::vec::Vec;

use crate::random::Random;
use crate::{BLOCK, RowFormat};

const HUGE_PAGE: usize = 2 << 20;
/// What a benchmark in cache reads: half of a small second-level cache.
pub const CACHE_BYTES: usize = 256 << 10;

/// Where the weights are when a kernel asks for them.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Cache,
    Ram,
}

impl Place {
    pub const ALL: [Self; 2] = [Self::Cache, Self::Ram];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cache => "cache",
            Self::Ram => "ram",
        }
    }

    pub fn stream_bytes(self) -> usize {
        match self {
            Self::Cache => CACHE_BYTES,
            Self::Ram => 32 << 20,
        }
    }
}

/// How the rows of the crate's own encodings lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Pack,
    Gguf,
}

/// Far more rows than any cache holds.
pub struct Memory {
    bytes: Vec<u8>,
    /// The part of `bytes` that is used, from the start of a huge page.
    used: Range<usize>,
    holds: Option<(RowFormat, Layout)>,
}

impl Memory {
    pub fn new(len: usize) -> Self {
        let mut bytes = vec![0; len + HUGE_PAGE];
        let start = bytes.as_ptr().align_offset(HUGE_PAGE);
        let used = &mut bytes[start..][..len];
        #[cfg(any(target_os = "linux", target_os = "android"))]
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        if unsafe { libc::madvise(used.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) } != 0 {
            std::eprintln!("note: this system has no transparent huge pages");
        }
        // Pages that were never written are all one page, in cache.
        used.fill(1);
        Self { bytes, used: start..start + len, holds: None }
    }

    /// Fills it with rows of `format`, unless it holds those.
    pub fn fill(&mut self, format: RowFormat, layout: Layout) {
        if self.holds.replace((format, layout)) != Some((format, layout)) {
            let pool = pool(format, layout);
            self.bytes[self.used.clone()]
                .chunks_mut(pool.len())
                .for_each(|it| it.copy_from_slice(&pool[..it.len()]));
        }
    }

    /// `len` bytes of whole rows: always the same in cache, and from RAM the next in rotation.
    pub fn take(&self, place: Place, len: usize, iteration: usize) -> &[u8] {
        let copy = if place == Place::Ram { iteration % (self.used.len() / len.max(1)) } else { 0 };
        &self.bytes[self.used.start + copy * len..][..len]
    }
}

/// Weights of a usual size, since subnormal numbers can be slow. In the crate's own encodings, an
/// input of unit power gives products of the same.
fn pool(format: RowFormat, layout: Layout) -> Vec<u8> {
    const COUNT: usize = 1021;
    let (mut random, encoding, width) = (Random(1), format.encoding(), format.width());
    if !encoding.is_writable() {
        return (0..COUNT).flat_map(|_| random.gguf_block(encoding, 1.0)).collect();
    }
    // Rows of one block lie as in GGUF.
    let row = RowFormat::new(encoding, if layout == Layout::Gguf { BLOCK } else { width });
    let mut pool = vec![0; COUNT.min((8 << 20) / width + 1) * format.bytes()];
    for bytes in pool.chunks_mut(format.bytes()) {
        let values = values(&mut random, width, (width as f32).powf(-0.5));
        row.and_then(|row| row.quantize(&values, bytes)).expect("the sizes agree");
    }
    pool
}

/// Uniform around zero, with the given deviation.
pub fn values(random: &mut Random, count: usize, deviation: f32) -> Vec<f32> {
    (0..count).map(|_| random.unit() * deviation * 3f32.sqrt()).collect()
}
