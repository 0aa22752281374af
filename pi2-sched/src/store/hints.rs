//! Lookahead: reads that are started before they are asked for.

use core::ops::Range;

use pi2_cache::Lookup;
use pi2_io::{Clock, Priority, ReadId, Reader, Storage};

use super::direct::Owner;
use super::table::{Residency, TableId};
use super::{Source, Store};
use crate::memory::{Arena, Slab};

#[derive(Clone, Default)]
struct Hint {
    range: Range<u64>,
    table: u32,
    /// Until a request takes it over.
    read: Option<ReadId>,
}

/// The hints that land in the read buffers, in the order of their offsets.
pub(super) struct Hints {
    all: Slab<Hint>,
    len: usize,
}

impl Hints {
    pub fn carve(arena: &mut Arena, most: u64) -> Self {
        Self { all: arena.filled(most, Hint::default), len: 0 }
    }

    /// Where the hint of `range` is, or else where it would go.
    fn search(&self, range: &Range<u64>) -> Result<usize, usize> {
        let key = |range: &Range<u64>| (range.start, range.end);
        self.all[..self.len].binary_search_by_key(&key(range), |hint| key(&hint.range))
    }

    pub fn has(&self, range: &Range<u64>) -> bool {
        self.search(range).is_ok_and(|index| self.all[index].read.is_some())
    }

    /// Hands over the read of exactly `range`, if there is one.
    pub fn take(&mut self, range: &Range<u64>) -> Option<ReadId> {
        self.search(range).ok().and_then(|index| self.all[index].read.take())
    }

    pub fn reads(&self) -> impl Iterator<Item = ReadId> {
        self.all[..self.len].iter().filter_map(|hint| hint.read)
    }

    /// Forgets every hint, without telling the reader.
    pub fn forget(&mut self) {
        self.len = 0;
    }

    /// Starts reading `range`, unless that has been done. `None` means that there is no room.
    fn start<S: Storage, C: Clock>(
        &mut self,
        reader: &mut Reader<S, C>,
        (table, range): (TableId, Range<u64>),
        keep_free: usize,
    ) -> Option<()> {
        if self.has(&range) {
            return Some(());
        }
        if self.len == self.all.len() {
            self.all.sort_unstable_by_key(|it| (it.read.is_none(), it.range.start, it.range.end));
            self.len = self.reads().count();
        }
        let spare = reader.available().checked_sub(reader.cost(range.clone()))?;
        if spare < keep_free || self.len == self.all.len() {
            return None;
        }
        let read = reader.reserve(range.clone())?;
        reader.fetch(read, range.clone(), Priority::Hint);
        let index = self.search(&range).unwrap_or_else(|index| {
            self.len += 1;
            self.all[index..self.len].rotate_right(1);
            index
        });
        self.all[index] = Hint { range, table: table.0, read: Some(read) };
        Some(())
    }
}

impl<R: Source> Store<R> {
    /// Starts reading `units` unless they are in RAM, behind all other reads, and returns whether
    /// there was room. One unit is for a later [`request`](Self::request) to take over, and several
    /// for a [`stream`](Self::stream) of the same run. Those of a [`Recent`](Residency::Recent)
    /// table are always read one by one, for requests.
    ///
    /// A hint keeps its buffer or its cache slot until then, or until
    /// [`drop_hints`](Self::drop_hints), or until a request needs the room.
    pub fn hint(&mut self, table: TableId, units: Range<usize>) -> bool {
        self.hint_expecting(table, units, 1.0)
    }

    /// The same, where the cache is to expect `uses` of each unit beyond those that it has counted.
    pub(crate) fn hint_expecting(&mut self, id: TableId, units: Range<usize>, uses: f32) -> bool {
        self.check_source();
        let Ok(entry) = self.cache.entry(id, &units) else { return false };
        let (table, reader, hints) =
            (&entry.table, self.source.reader_mut(), &mut self.reads.hints);
        // Some room is left for whoever else uses the reader, and for a large unit that was not foreseen.
        let is_recent = table.residency == Residency::Recent;
        let large = if is_recent { table.slot_offset(table.parts(), reader.cost(0..1)) } else { 0 };
        let keep_free = large.max(reader.capacity() / 8);
        let buffer = |hints: &mut Hints, reader: &mut _, units: Range<usize>| {
            (0..table.parts()).all(|part| {
                hints.start(reader, (id, table.stored(units.clone(), part)), keep_free).is_some()
            })
        };
        if !is_recent {
            let missing = entry.resident.clamp(units.start, units.end)..units.end;
            return missing.clone().all(|unit| entry.contains(unit)) && missing.len() <= 1
                || buffer(hints, reader, missing);
        }
        let direct = &mut self.reads.direct;
        units.filter(|&unit| !entry.contains(unit)).all(|unit| {
            if direct.find(id, unit).is_some() || hints.has(&table.stored(unit..unit + 1, 0)) {
                return true;
            }
            let slot = direct.has_room().then(|| entry.units.claim(entry.unit_key(unit), uses));
            let owner = (Owner::Hint, Priority::Hint);
            matches!(slot, Some(Lookup::Hit(_)))
                || slot
                    .and_then(ticket)
                    .is_some_and(|it| direct.start(reader, (id, table, unit), it, owner).is_ok())
                || buffer(hints, reader, unit..unit + 1)
        })
    }

    /// Hints at those of some small `units`, in ascending order, that are not in RAM. It stops when
    /// half of the buffers are taken, and returns how many it hinted at.
    ///
    /// A gap that a request would read across gets a hint too, since the reader merges only reads
    /// that touch.
    pub(crate) fn hint_each(&mut self, id: TableId, units: impl Iterator<Item = usize>) -> usize {
        self.check_source();
        let Ok(entry) = self.cache.entry(id, &(0..0)) else { return 0 };
        let (reader, hints) = (self.source.reader_mut(), &mut self.reads.hints);
        let (block, keep_free) = (reader.limits().alignment as u64, reader.capacity() / 2);
        let mut last_end = None;
        let start = |&unit: &usize| {
            let range = entry.table.stored(unit..unit + 1, 0);
            let gap = (last_end.replace(range.end))
                .filter(|end| range.start - end <= self.merge_gap)
                .map(|end| end.next_multiple_of(block)..range.start - range.start % block);
            let mut ranges = gap.filter(|gap| !gap.is_empty()).into_iter().chain([range]);
            ranges.all(|range| hints.start(reader, (id, range), keep_free).is_some())
        };
        units.filter(|&unit| !entry.contains(unit)).take_while(start).count()
    }

    /// Gives up every hint that no request has taken over.
    pub fn drop_hints(&mut self) {
        self.check_source();
        self.reads.drop_hints(self.source.reader_mut());
    }

    /// The same, except for the hints of tables that are `wanted`.
    pub(crate) fn drop_hints_unless(&mut self, wanted: impl Fn(TableId) -> bool) {
        self.check_source();
        let (reader, hints) = (self.source.reader_mut(), &mut self.reads.hints);
        let held = hints.all[..hints.len].iter_mut().filter(|it| it.read.is_some());
        let unwanted = held.filter(|it| !wanted(TableId(it.table)));
        unwanted.filter_map(|it| it.read.take()).for_each(|read| reader.release(read));
        self.reads.direct.sweep(reader, |_, it| it.owner == Owner::Hint && !wanted(it.table));
    }
}

fn ticket(lookup: Lookup<'static>) -> Option<pi2_cache::Ticket<'static>> {
    if let Lookup::Fill(ticket) = lookup { Some(ticket) } else { None }
}
