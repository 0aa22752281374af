//! Getting each cluster's bundles into RAM. Only the leading worker runs this.
//!
//! Clusters get their buffers whole and in order, so the earliest unfinished one always has all
//! that it needs, however small the cache and the buffers are.

use core::ops::Range;

use pi2_cache::Lookup;
use pi2_io::{Clock, Priority, ReadId, Status, Storage};

use super::board::{Board, Hold, Holds, InBuffer, is_hot, window};
use super::select::Pick;
use crate::ahead::{Landed, Retries};
use crate::error::Error;
use crate::ffn::job::Io;
use crate::ffn::model::{Bank, SHARED_CLUSTER};
use crate::memory::Arena;
use crate::plan::footprint::Extents;

/// Reads are submitted in batches of about this many, so the device starts while lookups go on.
pub(crate) const BATCH: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// Only the head of its one bundle has been asked for.
    Head,
    #[default]
    Whole,
    Landed,
}

/// One read, for the missing bundles among a run of a cluster's picks.
#[derive(Clone, Default)]
struct Fetch {
    picks: Range<u8>,
    read: Option<ReadId>,
    /// Whether `read` was started by a prefetch.
    hinted: bool,
    stage: Stage,
    retries: Retries,
}

impl Fetch {
    fn picks(&self) -> Range<usize> {
        self.picks.start.into()..self.picks.end.into()
    }

    fn range(&self, bank: &Bank, picks: &[Pick]) -> Range<u64> {
        bank.records
            .span(picks[self.picks().start].neuron()..picks[self.picks().end - 1].neuron() + 1)
    }
}

/// The reads of one cluster.
struct Fetches {
    all: [Fetch; SHARED_CLUSTER],
    len: usize,
    /// How many have not landed.
    waiting: usize,
}

pub(super) struct Fetcher {
    /// By cluster, modulo their number.
    fetches: &'static mut [Fetches],
    /// The clusters that have buffers, in order.
    open: &'static mut [usize],
    open_count: usize,
    /// The next cluster to be given buffers, and whether it has been looked up.
    next: usize,
    looked_up: bool,
    /// Whether a read may have landed since they were last checked.
    stirred: bool,
}

impl Fetcher {
    pub fn carve(arena: &mut Arena, extents: &Extents) -> Self {
        let (fetches, open) =
            (arena.filled(window(extents), Fetches::new), arena.plain(window(extents)));
        Self { fetches, open, open_count: 0, next: 0, looked_up: false, stirred: false }
    }

    pub fn begin(&mut self) {
        (self.open_count, self.next, self.looked_up) = (0, 0, false);
    }

    /// Whether any cluster waits for the storage.
    pub fn is_waiting(&self) -> bool {
        let waits = |cluster: &usize| self.fetches[cluster % self.fetches.len()].waiting > 0;
        self.looked_up || self.open[..self.open_count].iter().any(waits)
    }

    /// Takes in what has landed and submits what it can. Returns whether anything changed.
    pub fn step<S: Storage, C: Clock>(
        &mut self,
        board: &Board,
        io: &mut Io<S, C>,
    ) -> Result<bool, Error> {
        let stirred =
            core::mem::take(&mut self.stirred) | (io.reader.is_busy() && io.reader.pump());
        let mut queued = 0;
        if stirred {
            for index in 0..self.open_count {
                queued += self.take_in(self.open[index], board, io)?;
            }
        }
        self.retire(board, io);

        let first = self.next;
        while self.next < board.clusters() {
            let Some(reads) = self.submit(board, io)? else { break };
            (self.next, self.looked_up, queued) = (self.next + 1, false, queued + reads);
            if queued >= BATCH {
                (self.stirred, queued) = (true, 0);
                io.reader.pump();
            }
        }
        if queued > 0 {
            self.stirred = true;
            io.reader.pump();
        }
        Ok(stirred || self.next > first)
    }

    /// Frees the buffers of the clusters that are done.
    pub fn retire<S: Storage, C: Clock>(&mut self, board: &Board, io: &mut Io<S, C>) {
        let mut kept = 0;
        for index in 0..self.open_count {
            let cluster = self.open[index];
            let fetches = &self.fetches[cluster % self.fetches.len()];
            if fetches.waiting == 0 && board.is_done(cluster) {
                let reads = fetches.all[..fetches.len].iter().filter_map(|fetch| fetch.read);
                reads.for_each(|read| io.reader.release(read));
            } else {
                self.open[kept] = cluster;
                kept += 1;
            }
        }
        self.open_count = kept;
    }

    /// Looks the next cluster up and queues its reads. Returns their number, or `None` if it has to
    /// wait for room.
    fn submit<S: Storage, C: Clock>(
        &mut self,
        board: &Board,
        io: &mut Io<S, C>,
    ) -> Result<Option<usize>, Error> {
        let (cluster, window) = (self.next, self.fetches.len());
        let (bank, picks) = board.cluster(cluster);
        if let Some(earlier) = cluster.checked_sub(window) {
            let still_open = self.open[..self.open_count].first() == Some(&earlier);
            if still_open || !board.is_done(earlier) {
                return Ok(None);
            }
        }
        if is_hot(bank, picks) {
            io.stats.hits += picks.len() as u64;
            board.set_ready(cluster);
            return Ok(Some(0));
        }

        let fetches = &mut self.fetches[cluster % window];
        if !core::mem::replace(&mut self.looked_up, true) {
            board.with_holds(cluster, |holds| fetches.look_up(board, (bank, picks), holds, io));
        }
        if !fetches.reserve(bank, picks, io) {
            if self.open_count > 0 {
                return Ok(None);
            }
            // No cluster will free anything, so only prefetches can be in the way.
            io.ahead.clear(io.reader);
            for fetch in &mut fetches.all[..fetches.len] {
                fetch.read.take().into_iter().for_each(|read| io.reader.release(read));
                fetch.hinted = false;
            }
            self.stirred |= io.reader.pump();
            if !fetches.reserve(bank, picks, io) {
                return Ok(io.reader.expect_room().map(|()| None)?);
            }
        }
        fetches.start(bank, picks, io);
        if fetches.len == 0 {
            board.set_ready(cluster);
        } else {
            self.open[self.open_count] = cluster;
            self.open_count += 1;
        }
        Ok(Some(fetches.len))
    }

    /// Checks the reads of `cluster` that have landed. Returns how many further reads that led to.
    fn take_in<S: Storage, C: Clock>(
        &mut self,
        cluster: usize,
        board: &Board,
        io: &mut Io<S, C>,
    ) -> Result<usize, Error> {
        let window = self.fetches.len();
        let (fetches, (bank, picks)) =
            (&mut self.fetches[cluster % window], board.cluster(cluster));
        if fetches.waiting == 0 {
            return Ok(0);
        }
        let mut queued = 0;
        for fetch in fetches.all[..fetches.len].iter_mut().filter(|it| it.stage != Stage::Landed) {
            let read = fetch.read.ok_or(pi2_io::Error::NoSuchRead)?;
            match io.reader.status(read) {
                Status::Pending => continue,
                Status::Failed(_) if fetch.retries.after_failure() => {
                    io.reader.fetch(read, fetch.range(bank, picks), Priority::Demand);
                    queued += 1;
                    continue;
                }
                Status::Failed(error) => return Err(error.into()),
                Status::Ready => {}
            }
            let range = fetch.range(bank, picks);
            let bytes = io.reader.bytes(read).ok_or(pi2_io::Error::NoSuchRead)?;
            let landed = Landed { records: &bank.records, start: range.start, bytes };
            let rest = match board
                .with_holds(cluster, |holds| accept(fetch, landed, board, cluster, holds))
            {
                Ok(true) => {
                    fetch.stage = Stage::Landed;
                    fetches.waiting -= 1;
                    continue;
                }
                Ok(false) => {
                    bank.records.head_range(picks[fetch.picks().start].neuron()).end..range.end
                }
                Err(Error::Io(_)) if fetch.retries.after_damage() => range,
                Err(error) => return Err(error),
            };
            fetch.stage = Stage::Whole;
            io.reader.fetch(read, rest, Priority::Demand);
            queued += 1;
        }
        if fetches.waiting == 0 {
            board.set_ready(cluster);
        }
        Ok(queued)
    }
}

impl Fetches {
    fn new() -> Self {
        Self { all: core::array::from_fn(|_| Fetch::default()), len: 0, waiting: 0 }
    }

    /// Pins the cluster's cached bundles, and groups the missing ones into reads.
    fn look_up<S: Storage, C: Clock>(
        &mut self,
        board: &Board,
        (bank, picks): (&Bank, &[Pick]),
        holds: &mut Holds,
        io: &mut Io<S, C>,
    ) {
        let config = board.job.config;
        let two_phase = config.two_phase == Some(true)
            && bank.records.is_split()
            && bank.info.format.activation().is_sparse();
        // Where the last read ends, if another bundle may join it.
        let mut joinable = None;
        let mut misses = 0;
        self.len = 0;
        for (position, (pick, hold)) in (0u8..).zip(picks.iter().zip(holds)) {
            if pick.neuron() < bank.hot {
                continue;
            }
            let ticket = match board.job.cache.cold.lookup(bank.cold_key(pick.neuron())) {
                Lookup::Hit(slot) => {
                    *hold = Hold::Cached(slot);
                    continue;
                }
                Lookup::Fill(ticket) => Some(ticket),
                Lookup::Pending | Lookup::Full => None,
            };
            let range = bank.records.range(pick.neuron());
            let read = if io.ahead.is_empty() { None } else { io.ahead.take(&range) };
            // The cache keeps only whole bundles.
            let stage = if two_phase && ticket.is_none() && read.is_none() {
                Stage::Head
            } else {
                Stage::Whole
            };
            *hold = Hold::Missing(ticket);
            misses += 1;

            let near = joinable.is_some_and(|end| range.start - end <= config.gap());
            if near && read.is_none() {
                let last = &mut self.all[self.len - 1];
                (last.picks.end, last.stage) = (position + 1, Stage::Whole);
            } else {
                let (picks, hinted) = (position..position + 1, read.is_some());
                let retries = if hinted { Retries::HINTED } else { Retries::default() };
                self.all[self.len] = Fetch { picks, read, hinted, stage, retries };
                self.len += 1;
            }
            joinable = read.is_none().then_some(range.end);
        }
        self.waiting = self.len;
        io.stats.hits += picks.len() as u64 - misses;
        io.stats.misses += misses;
    }

    /// Finds buffers for all the reads, or for none.
    fn reserve<S: Storage, C: Clock>(
        &mut self,
        bank: &Bank,
        picks: &[Pick],
        io: &mut Io<S, C>,
    ) -> bool {
        let fetches = &mut self.all[..self.len];
        let complete = fetches.iter_mut().filter(|fetch| !fetch.hinted).all(|fetch| {
            fetch.read = io.reader.reserve(fetch.range(bank, picks));
            fetch.read.is_some()
        });
        if !complete {
            let reserved = fetches
                .iter_mut()
                .filter(|fetch| !fetch.hinted)
                .filter_map(|fetch| fetch.read.take());
            reserved.for_each(|read| io.reader.release(read));
        }
        complete
    }

    fn start<S: Storage, C: Clock>(&self, bank: &Bank, picks: &[Pick], io: &mut Io<S, C>) {
        for fetch in &self.all[..self.len] {
            let Some(read) = fetch.read else { continue };
            if fetch.hinted {
                io.reader.promote(read);
                io.stats.prefetch_hits += 1;
            } else if fetch.stage == Stage::Head {
                let head = bank.records.head_range(picks[fetch.picks().start].neuron());
                io.reader.fetch(read, head, Priority::Demand);
            } else {
                io.reader.fetch(read, fetch.range(bank, picks), Priority::Demand);
            }
        }
    }
}

/// Verifies a read that has landed and hands its bundles to the cluster. Returns `false` for a head
/// whose gate fires, which needs its tail.
fn accept(
    fetch: &Fetch,
    landed: Landed,
    board: &Board,
    cluster: usize,
    holds: &mut Holds,
) -> Result<bool, Error> {
    let (bank, picks) = board.cluster(cluster);
    let (picks, holds) = (&picks[fetch.picks()], &mut holds[fetch.picks()]);
    if fetch.stage == Stage::Head {
        let (neuron, input) = (picks[0].neuron(), board.job.input()?);
        let range = bank.records.head_range(neuron);
        let head = bank
            .records
            .verify_head(neuron, &landed.bytes[..(range.end - range.start) as usize])?;
        let wanting = board.tokens.clone().enumerate().filter(|&(index, _)| picks[0].is_for(index));
        for x in wanting.filter_map(|(_, token)| input.token(token)) {
            if board.job.config.kernels.fires(bank.info.format, head, x)? {
                return Ok(false);
            }
        }
        holds[0] = Hold::Nothing;
        return Ok(true);
    }

    // All are checked before any is handed over, because a reread overwrites them all.
    for (pick, _) in picks.iter().zip(&*holds).filter(|(_, hold)| matches!(hold, Hold::Missing(_)))
    {
        landed.verified(pick.neuron())?;
    }
    for (pick, hold) in picks.iter().zip(holds) {
        if let Hold::Missing(ticket) = hold {
            // SAFETY: a read that has landed is not fetched again, and is released only when its
            // cluster is done or after the holds of an abandoned call have been dropped.
            *hold =
                Hold::Landed(unsafe { InBuffer::new(landed.bundle(pick.neuron())) }, ticket.take());
        }
    }
    Ok(true)
}
