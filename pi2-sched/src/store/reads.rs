//! Reading what requests lack: merging, finding buffers, verifying and retrying.
//!
//! Requests get their buffers whole and in order, so the earliest can always finish, however small
//! the cache and the buffers are.

use core::ops::Range;

use pi2_io::{Clock, Priority, ReadId, Reader, Status, Storage};

use super::direct::{DirectReads, Owner};
use super::hints::Hints;
use super::layout::Layout;
use super::lease::{Guard, Loan, MAX_UNITS};
use super::table::Residency;
use crate::error::{Error, require};
use crate::memory::{Arena, Slab};
use crate::workers::{Workers, try_for_each};

/// Reads are submitted in batches of about this many, so the device starts while lookups go on.
pub(crate) const SUBMIT_BATCH: usize = 32;
/// How often a read is repeated when its checksum fails. The reader repeats those that fail.
const REREADS: u8 = 3;

/// Says whether the rest of a unit is needed, from its place in the request and its verified head.
pub(crate) type NeedsRest<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<bool, Error>;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Progress {
    /// Only this many bytes, the head of its one unit, have been asked for.
    Head(u32),
    #[default]
    Whole,
    Verified,
}

/// One read, for the missing ones among some pieces of a loan.
#[derive(Clone, Default)]
pub(super) struct Fetch {
    pub pieces: Range<u8>,
    pub range: Range<u64>,
    pub read: Option<ReadId>,
    pub progress: Progress,
    /// Whether it began as a hint, and has not been repeated since.
    pub hinted: bool,
    /// Whether it lands in a cache slot, and so belongs to [`DirectReads`].
    pub direct: bool,
    pub rereads: u8,
}

/// The reads of one request.
#[derive(Default)]
pub(super) struct Fetches {
    pub all: heapless::Vec<Fetch, MAX_UNITS>,
    /// Whether they go behind the reads that are needed now.
    pub deferred: bool,
    failure: Option<Error>,
}

pub(super) struct Reads {
    /// By the number of their loan. A store of mapped tables has none.
    pub fetches: Slab<Fetches>,
    pub hints: Hints,
    pub direct: DirectReads,
    /// The request that waits for buffers. No other is accepted meanwhile.
    pub starved: Option<usize>,
    /// How many requests have reads, that one included.
    reading: usize,
    /// Reads that have been queued since the reader was last pumped.
    pub queued: usize,
    /// Whether a request may have got further since the store last said so.
    pub progressed: bool,
}

impl Reads {
    pub fn carve(arena: &mut Arena, layout: &Layout) -> Self {
        let any_direct =
            layout.slots().any(|it| it.0.residency == Residency::Recent && it.1.units > 0);
        Self {
            fetches: arena.filled(layout.unless_mapped(layout.requests), Fetches::default),
            hints: Hints::carve(arena, layout.unless_mapped(layout.hints)),
            direct: DirectReads::carve(arena, if any_direct { MAX_UNITS as u64 } else { 0 }),
            starved: None,
            reading: 0,
            queued: 0,
            progressed: false,
        }
    }

    pub fn pump<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) {
        self.progressed |= reader.pump() | (core::mem::take(&mut self.queued) > 0);
    }

    pub fn push(&mut self, index: usize, fetch: Fetch) {
        let all = &mut self.fetches[index].all;
        self.reading += usize::from(all.is_empty());
        let pushed = all.push(fetch);
        debug_assert!(pushed.is_ok(), "a loan has no more reads than pieces");
    }

    /// Queues the reads of request `index` if they all get buffers, and otherwise keeps it waiting.
    pub fn start<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>, index: usize) {
        let mut granted = self.fetches[index].reserve(reader);
        if !granted && self.reading == 1 {
            // No other request will free anything, so only hints and warming can be in the way.
            self.drop_hints(reader);
            self.fetches[index].release_buffers(reader, |_| true);
            self.pump(reader);
            let it = &mut self.fetches[index];
            granted = it.reserve(reader);
            if !granted && !reader.is_busy() {
                // Background warming takes no buffers, but the reader holds only so many reads.
                self.direct.sweep(reader, |_, read| read.owner == Owner::Warming);
                granted = it.reserve(reader);
            }
            if !granted {
                let buffered = it.all.iter().filter(|fetch| !fetch.direct);
                let needed = buffered.map(|fetch| reader.cost(fetch.range.clone()) as u64).sum();
                let fits = require("the read buffer", needed, reader.capacity() as u64);
                it.failure = fits.and_then(|()| Ok(reader.expect_room()?)).err();
            }
        }
        let it = &self.fetches[index];
        self.starved = (!granted && it.failure.is_none()).then_some(index);
        self.progressed |= self.starved.is_none();
        if granted {
            self.queued += it.queue(reader);
        }
        if self.queued >= SUBMIT_BATCH {
            self.pump(reader);
        }
    }

    /// Verifies the reads of request `index` that have landed, and says whether that was all of them.
    pub fn verify<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        (index, loan): (usize, &mut Loan),
        workers: &dyn Workers,
        needs_rest: NeedsRest,
    ) -> Result<bool, Error> {
        let Some(Fetches { all, failure, .. }) = self.fetches.get_mut(index) else {
            return Ok(true);
        };
        failure.map_or(Ok(()), Err)?;
        if self.starved == Some(index) {
            return Ok(false);
        }
        let mut complete = true;
        for fetch in all.iter_mut().filter(|fetch| fetch.progress != Progress::Verified) {
            let read = fetch.read.ok_or(pi2_io::Error::NoSuchRead)?;
            let again = match reader.status(read) {
                Status::Pending => None,
                // A hint may have failed before it was needed, on storage that has recovered since.
                Status::Failed(_) if core::mem::take(&mut fetch.hinted) => {
                    Some(fetch.range.clone())
                }
                Status::Failed(error) => return Err(error.into()),
                Status::Ready => {
                    let bytes = reader.bytes(read).ok_or(pi2_io::Error::NoSuchRead)?;
                    match fetch.accept(bytes, loan, workers, needs_rest) {
                        Ok(None) => continue,
                        Err(Error::Io(_)) if fetch.rereads < REREADS => {
                            fetch.rereads += 1;
                            Some(fetch.range.clone())
                        }
                        rest => rest?,
                    }
                }
            };
            if let Some(range) = again {
                reader.fetch(read, range, Priority::Demand);
                (fetch.progress, self.queued) = (Progress::Whole, self.queued + 1);
            }
            complete = false;
        }
        if complete && all.iter().any(|fetch| fetch.direct) {
            self.publish(reader, loan)?;
        }
        Ok(complete)
    }

    /// Makes the units of a complete loan that landed in their slots part of the cache.
    fn publish<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        loan: &mut Loan,
    ) -> Result<(), Error> {
        let (table, granule) = (&loan.table, reader.cost(0..1));
        for pieces in loan.pieces.chunks_mut(table.parts()) {
            let Guard::Direct(read) = pieces[0].guard else { continue };
            let slot = self.direct.publish(reader, read).ok_or(pi2_io::Error::NoSuchRead)?;
            for (part, piece) in pieces.iter_mut().enumerate() {
                piece.bytes = Some(slot[table.in_slot(piece.unit as usize, part, granule)].into());
            }
            pieces[0].guard = Guard::Cached(slot);
        }
        Ok(())
    }

    /// Ends a loan whose request or lease has been dropped, and lets go of its reads.
    pub fn end<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        (index, loan): (usize, &mut Loan),
        granule: usize,
    ) {
        let Some(it) = self.fetches.get_mut(index) else { return loan.end(granule) };
        if it.all.iter().any(|fetch| fetch.direct) {
            let is_ours = |read| {
                loan.pieces.iter().any(|it| matches!(it.guard, Guard::Direct(at) if at == read))
            };
            self.direct.sweep(reader, |read, _| is_ours(read));
        }
        loan.end(granule);
        it.release_buffers(reader, |_| true);
        self.reading -= usize::from(!it.all.is_empty());
        it.all.clear();
        it.failure = None;
        self.starved.take_if(|starved| *starved == index);
    }

    pub fn drop_hints<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) {
        self.hints.reads().for_each(|read| reader.release(read));
        self.hints.forget();
        self.direct.sweep(reader, |_, it| it.owner == Owner::Hint);
    }
}

impl Fetches {
    /// Finds buffers for all the reads that lack one, or for none.
    fn reserve<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) -> bool {
        let complete = self.all.iter_mut().filter(|fetch| fetch.read.is_none()).all(|fetch| {
            (fetch.read, fetch.hinted) = (reader.reserve(fetch.range.clone()), false);
            fetch.read.is_some()
        });
        if !complete {
            self.release_buffers(reader, |fetch| !fetch.hinted);
        }
        complete
    }

    fn release_buffers<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        chosen: fn(&Fetch) -> bool,
    ) {
        let fetches = self.all.iter_mut().filter(|fetch| !fetch.direct && chosen(fetch));
        fetches.filter_map(|fetch| fetch.read.take()).for_each(|read| reader.release(read));
    }

    /// Returns how many reads there are.
    fn queue<S: Storage, C: Clock>(&self, reader: &mut Reader<S, C>) -> usize {
        let priority = if self.deferred { Priority::Hint } else { Priority::Demand };
        for (fetch, read) in self.all.iter().filter_map(|fetch| Some((fetch, fetch.read?))) {
            if !fetch.hinted && !fetch.direct {
                let end = match fetch.progress {
                    Progress::Head(len) => fetch.range.start + u64::from(len),
                    _ => fetch.range.end,
                };
                reader.fetch(read, fetch.range.start..end, priority);
            } else if !self.deferred {
                reader.promote(read);
            }
        }
        self.all.len()
    }
}

impl Fetch {
    /// Verifies the `bytes` that have landed and gives them to `loan`, or says what else to read.
    fn accept(
        &mut self,
        bytes: &[u8],
        loan: &mut Loan,
        workers: &dyn Workers,
        needs_rest: NeedsRest,
    ) -> Result<Option<Range<u64>>, Error> {
        /// Units that one worker verifies at a time.
        const TASK: usize = 32;
        let (table, start, first) = (&loan.table, self.range.start, usize::from(self.pieces.start));
        let pieces = &mut loan.pieces[first..self.pieces.end.into()];
        if let (Progress::Head(len), Some(records)) = (self.progress, table.checksums()) {
            if needs_rest(first, records.verify_head(pieces[0].unit as usize, bytes)?)? {
                return Ok(Some(start + u64::from(len)..self.range.end));
            }
            pieces[0].bytes = Some(bytes[..0].into());
        } else if let Some(run) = &loan.stream {
            let end = run.units.end;
            try_for_each(workers, (run.missing..end).step_by(TASK), |first| {
                (first..end.min(first + TASK)).try_for_each(|unit| table.verify(unit, bytes, start))
            })?;
            pieces[0].bytes = Some(bytes.into());
        } else {
            // All are checked before any is handed over, because a reread overwrites them all.
            let mut missing = pieces.iter().filter(|piece| piece.bytes.is_none());
            missing.try_for_each(|piece| table.verify(piece.unit as usize, bytes, start))?;
            for piece in pieces.iter_mut().filter(|piece| piece.bytes.is_none()) {
                let payload = table.payload(piece.unit as usize, first % table.parts(), start);
                piece.bytes = Some(bytes[payload].into());
            }
        }
        self.progress = Progress::Verified;
        Ok(None)
    }
}
