//! Sequential reads of any length through a reader of any capacity.

use core::ops::Range;

use crate::{Clock, Error, Priority, ReadId, Reader, Storage};

/// Pieces in flight: enough to keep a device busy while one is consumed.
const WINDOW: usize = 8;
const MAX_PIECE: usize = 1 << 20;

/// Releases its reads however the stream ends.
struct Window<'a, S: Storage, C: Clock> {
    reader: &'a mut Reader<S, C>,
    reads: [Option<ReadId>; WINDOW],
}

impl<S: Storage, C: Clock> Drop for Window<'_, S, C> {
    fn drop(&mut self) {
        self.reads.iter().flatten().for_each(|&id| self.reader.release(id));
    }
}

/// Hands `range` to `consume` in order, piece by piece, with each piece's offset.
pub(crate) fn stream<S: Storage, C: Clock, E: From<Error>>(
    reader: &mut Reader<S, C>,
    range: Range<u64>,
    mut consume: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    if let Some(all) = reader.lent() {
        let mut pieces =
            within(all, range.clone())?.chunks(MAX_PIECE).zip(range.step_by(MAX_PIECE));
        return pieces.try_for_each(|(bytes, offset)| consume(offset, bytes));
    }
    let unit = reader.cost(0..1) as u64;
    let mut piece = (1 << (reader.capacity() / WINDOW).clamp(1, MAX_PIECE).ilog2()).max(unit);
    let mut window = Window { reader, reads: [None; WINDOW] };
    let (mut asked, mut done) = (range.start, range.start);
    let (mut first, mut last) = (0, 0);
    while done < range.end {
        while asked < range.end && window.reads[last].is_none() {
            let part = asked..range.end.min((asked / unit * unit).saturating_add(piece));
            let Some(id) = window.reader.reserve(part.clone()) else { break };
            asked = part.end;
            window.reader.fetch(id, part, Priority::Demand);
            window.reads[last] = Some(id);
            last = (last + 1) % WINDOW;
        }
        let Some(id) = window.reads[first] else {
            // Other reads hold the buffers: squeeze between them, or wait for released ones.
            if piece > unit {
                piece /= 2;
            } else if !window.reader.pump() {
                window.reader.expect_room()?;
                window.reader.idle();
            }
            continue;
        };
        window.reader.pump();
        let bytes = window.reader.wait(id)?;
        consume(done, bytes)?;
        done += bytes.len() as u64;
        window.reader.release(id);
        window.reads[first] = None;
        first = (first + 1) % WINDOW;
    }
    Ok(())
}

/// The `range` of `all` that a storage lends.
pub(crate) fn within(all: &[u8], range: Range<u64>) -> Result<&[u8], Error> {
    let [start, end] = [range.start, range.end].map(|at| usize::try_from(at).unwrap_or(usize::MAX));
    let bytes = if range.is_empty() { Some(&[][..]) } else { all.get(start..end) };
    bytes.ok_or(Error::OutOfRange { offset: range.start })
}

/// Fills `out` with the bytes at `offset`, unverified.
pub(crate) fn copy<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    offset: u64,
    out: &mut [u8],
) -> Result<(), Error> {
    stream(reader, offset..offset + out.len() as u64, |at, bytes| {
        out[(at - offset) as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    })
}
