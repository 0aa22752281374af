//! Reads that are started before they are needed.

use core::ops::Range;

use pi2_io::{Clock, Priority, ReadId, Reader, Storage};

use crate::error::Error;
use crate::ffn::Path;
use crate::id::LayerId;
use crate::memory::Arena;

/// How often a read is repeated when its checksum fails.
const REREADS: u8 = 3;

/// Decides whether a read that went wrong is repeated.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retries {
    rereads: u8,
    hinted: bool,
}

impl Retries {
    /// For a read that began as a hint.
    pub const HINTED: Self = Self { rereads: 0, hinted: true };

    /// A hint may have failed before the call began, on storage that has recovered since.
    pub fn after_failure(&mut self) -> bool {
        core::mem::take(&mut self.hinted)
    }

    pub fn after_damage(&mut self) -> bool {
        self.rereads += 1;
        self.rereads <= REREADS
    }
}

#[derive(Clone, Default)]
struct Hint {
    range: Range<u64>,
    /// Until it is taken.
    read: Option<ReadId>,
}

/// Reads that nobody owns yet, in the order of their offsets.
pub(crate) struct Ahead {
    hints: &'static mut [Hint],
    len: usize,
    /// Where the latest hint ended.
    end: u64,
    /// The call that they are meant for.
    pub purpose: Option<(LayerId, Path)>,
}

impl Ahead {
    pub fn carve(arena: &mut Arena, hints: u64) -> Self {
        Self { hints: arena.filled(hints, Hint::default), len: 0, end: 0, purpose: None }
    }

    /// Starts reading `range`, which lies beyond every hint so far. Returns whether there was room.
    pub fn push<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        range: Range<u64>,
    ) -> bool {
        let Some(hint) = self.hints.get_mut(self.len) else { return false };
        let Some(read) = reader.reserve(range.clone()) else { return false };
        reader.fetch(read, range.clone(), Priority::Hint);
        (self.len, self.end) = (self.len + 1, range.end);
        *hint = Hint { range, read: Some(read) };
        true
    }

    /// Starts as many of the ascending `ranges` as fit, passing over those already started.
    pub fn extend<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        ranges: impl Iterator<Item = Range<u64>>,
    ) {
        let end = self.end;
        ranges.filter(|range| range.start >= end).all(|range| self.push(reader, range));
    }

    /// Hands over the read of exactly `range`, if there is one.
    pub fn take(&mut self, range: &Range<u64>) -> Option<ReadId> {
        let hints = &mut self.hints[..self.len];
        let index = hints.binary_search_by_key(&range.start, |hint| hint.range.start).ok()?;
        let hint = &mut hints[index];
        hint.read.take_if(|_| hint.range.end == range.end)
    }

    /// The next read of a stream, which gives up the hints that it has passed. `None` means that
    /// buffers are still coming free.
    pub fn claim<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        range: Range<u64>,
    ) -> Result<Option<(ReadId, Retries)>, Error> {
        if let Some(read) = self.take(&range) {
            self.drop_before(reader, range.end);
            reader.promote(read);
            return Ok(Some((read, Retries::HINTED)));
        }
        self.clear(reader);
        reader.pump();
        let Some(read) = reader.reserve(range.clone()) else {
            return Ok(reader.expect_room().map(|()| None)?);
        };
        self.end = range.end;
        reader.fetch(read, range, Priority::Demand);
        Ok(Some((read, Retries::default())))
    }

    pub fn clear<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) {
        self.drop_before(reader, u64::MAX);
        self.end = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn drop_before<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>, offset: u64) {
        let hints = &mut self.hints[..self.len];
        let passed = hints.partition_point(|hint| hint.range.start < offset);
        hints[..passed].iter().filter_map(|hint| hint.read).for_each(|read| reader.release(read));
        hints.rotate_left(passed);
        self.len -= passed;
    }
}

/// Bundles that have landed: a run of a bank's records, as they lie on flash.
#[derive(Clone, Copy)]
pub(crate) struct Landed<'a> {
    pub records: &'a pi2_io::Records,
    /// The offset of `bytes` in the pack.
    pub start: u64,
    pub bytes: &'a [u8],
}

impl<'a> Landed<'a> {
    /// The record of `neuron`, with its checksums.
    pub fn stored(self, neuron: usize) -> &'a [u8] {
        let range = self.records.range(neuron);
        &self.bytes[(range.start - self.start) as usize..(range.end - self.start) as usize]
    }

    /// The bundle of `neuron`, checked.
    pub fn verified(self, neuron: usize) -> Result<&'a [u8], pi2_io::Error> {
        self.records.verify(neuron, self.stored(neuron))
    }

    /// The bundle of `neuron`, which has been checked before.
    pub fn bundle(self, neuron: usize) -> &'a [u8] {
        &self.stored(neuron)[self.records.payload_offset()..][..self.records.record_bytes()]
    }
}
