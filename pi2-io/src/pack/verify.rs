//! Checking a whole pack.

use super::format::{CHECKSUM, Checksummer, Content};
use super::retry::{resume, retry};
use super::{Directory, Entry, Pack, Records, read_header};
use crate::reader::stream::stream;
use crate::{Clock, Error, Part, Storage};

impl<S: Storage, C: Clock> Pack<S, C> {
    /// Reads the whole pack again and checks every checksum.
    ///
    /// # Errors
    ///
    /// [`Error::Checksum`] naming the first damaged part, or if reading fails.
    pub fn verify(&mut self) -> Result<(), Error> {
        let header = read_header(&mut self.reader)?;
        if header.id != self.id() {
            return Err(Error::Checksum(Part::Header));
        }
        self.directory = Directory::load(&mut self.reader, header)?;
        (0..header.entries).try_for_each(|position| {
            let entry = self.directory.get(&mut self.reader, position)?;
            self.verify_entry(&entry)
        })
    }

    /// Checks one entry, for a caller that shows progress or wants every damaged entry. One of an
    /// unknown kind passes.
    ///
    /// # Errors
    ///
    /// As [`verify`](Self::verify).
    pub fn verify_entry(&mut self, entry: &Entry) -> Result<(), Error> {
        match &entry.content {
            Content::Section(section) => retry(|| self.read_with(section, |_| Ok(()))),
            Content::Records(records) => resume(|next| {
                let mut partial = Partial::default();
                stream(&mut self.reader, records.span(*next..records.count()), |offset, bytes| {
                    verify_piece(records, next, &mut partial, offset, bytes)
                })
            }),
            Content::Unknown => Ok(()),
        }
    }
}

/// Verifies the records from `*next` that end in `bytes`, and begins any that runs on.
fn verify_piece(
    records: &Records,
    next: &mut usize,
    partial: &mut Partial,
    offset: u64,
    bytes: &[u8],
) -> Result<(), Error> {
    let end = offset + bytes.len() as u64;
    while *next < records.count() {
        let range = records.range(*next);
        if range.start >= end {
            break;
        }
        let here = &bytes[range.start.saturating_sub(offset) as usize..];
        if range.start >= offset && range.end <= end {
            records.verify(*next, here)?;
        } else {
            partial.feed(records, *next, here);
            if range.end > end {
                break;
            }
            if !core::mem::take(partial).is_sound(records) {
                return Err(records.damaged(*next));
            }
        }
        *next += 1;
    }
    Ok(())
}

/// A record that arrives in several pieces, as it must when it is larger than the buffers.
#[derive(Default)]
struct Partial {
    seen: usize,
    /// The head's and the tail's.
    stored: [[u8; CHECKSUM]; 2],
    computed: [Option<Checksummer>; 2],
}

impl Partial {
    fn feed(&mut self, records: &Records, i: usize, bytes: &[u8]) {
        let (tail, trailer) = (CHECKSUM + records.head_bytes(), CHECKSUM + records.record_bytes());
        // The part of `bytes` that lies in `start..end` of the record, and how far into that it is.
        let clip = |start: usize, end: usize| {
            let [from, to] = [start, end].map(|at| at.saturating_sub(self.seen).min(bytes.len()));
            (&bytes[from..to], self.seen.clamp(start, end) - start)
        };
        let parts = [
            (clip(0, CHECKSUM), clip(CHECKSUM, tail).0, records.range(i).start),
            (clip(trailer, trailer + CHECKSUM), clip(tail, trailer).0, records.tail_range(i).start),
        ];
        for (part, ((sum, at), payload, offset)) in parts.into_iter().enumerate() {
            self.stored[part][at..][..sum.len()].copy_from_slice(sum);
            self.computed[part]
                .get_or_insert_with(|| Checksummer::new(records.id, offset))
                .update(payload);
        }
        self.seen += bytes.len();
    }

    fn is_sound(&self, records: &Records) -> bool {
        (0..1 + usize::from(records.is_split())).all(|part| {
            self.computed[part]
                .as_ref()
                .is_some_and(|sum| sum.finish().to_le_bytes() == self.stored[part])
        })
    }
}
