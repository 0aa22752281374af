//! What the fuzz targets share.

use std::ops::Range;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use pi2_sched::Config;
use twox_hash::XxHash3_64;

pub mod device;
pub mod files;
pub mod memory;
/// The scheduler's own test models.
#[path = "../../pi2-sched/tests/engine/model.rs"]
pub mod model;

/// The default. Detecting the kernels for each input would be slow in a virtual machine.
pub static CONFIG: LazyLock<Config> = LazyLock::new(Config::default);

/// Overwrites a little of a file.
#[derive(Arbitrary, Debug)]
pub struct Edit {
    /// Which of the places to edit.
    place: u8,
    offset: u16,
    value: u64,
    length: u8,
}

impl Edit {
    /// Applies the edit inside one of `places`, so that small parts get their share of edits.
    pub fn apply(&self, image: &mut [u8], places: &[Range<usize>]) {
        let place = &mut image[places[usize::from(self.place) % places.len()].clone()];
        let at = usize::from(self.offset) % place.len().max(1);
        let value = self.value.to_le_bytes().into_iter().take(1 + usize::from(self.length % 8));
        place[at..].iter_mut().zip(value).for_each(|(byte, value)| *byte = value);
    }
}

const PAGE: usize = 1024;
const ENTRY: usize = 48;

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Where each entry of a pack's directory lies, as docs/pack-format.md has it.
fn entries(image: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let (count, length) = (word(image, 8).unwrap_or(0) >> 32, image.len());
    let directory = word(image, 32).unwrap_or(length).min(length);
    let starts = (0..count).map(move |index| directory + index / 21 * PAGE + index % 21 * ENTRY);
    starts.take_while(move |start| start + ENTRY <= length)
}

fn contents(image: &[u8], entry: usize) -> Option<Range<usize>> {
    let start = word(image, entry + 8)?;
    Some(start..start.checked_add(word(image, entry + 16)?).filter(|&end| end <= image.len())?)
}

/// A sound pack's header, each of its directory's entries, and their contents.
pub fn places(image: &[u8]) -> Vec<Range<usize>> {
    let parts = entries(image).flat_map(|at| [at..at + ENTRY, contents(image, at).unwrap()]);
    std::iter::once(0..64).chain(parts).collect()
}

/// The contents of a sound pack's first entry with `tag`.
pub fn section(image: &[u8], tag: &[u8; 4]) -> Range<usize> {
    contents(image, entries(image).find(|&at| image[at..].starts_with(tag)).unwrap()).unwrap()
}

/// Recomputes the checksums of the sections, the directory and the header.
pub fn reseal(image: &mut [u8]) {
    let (Some(id), Some(directory)) = (word(image, 16), word(image, 32)) else { return };
    let seal = |image: &mut [u8], range: Range<usize>, at: usize| {
        let offset = (range.start as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let sum = XxHash3_64::oneshot_with_seed(offset.wrapping_add(id as u64), &image[range]);
        image[at..at + 8].copy_from_slice(&sum.to_le_bytes());
    };
    for entry in entries(image) {
        if let (1, Some(range)) = (image[entry + 24], contents(image, entry)) {
            seal(image, range, entry + 40);
        }
    }
    for page in (directory..(image.len() + 1).saturating_sub(PAGE)).step_by(PAGE) {
        seal(image, page..page + PAGE - 8, page + PAGE - 8);
    }
    if image.len() >= 64 {
        seal(image, 0..56, 56);
    }
}
