//! Paging weights between flash and RAM, for the engine or for your own kernels.
//!
//! A [`Table`] is a list of equal *units*: neurons, experts, embedding rows. It says where their
//! bytes lie, how they are checked and how long they stay in RAM. A [`Store`] serves any number of
//! tables under one budget, in three steps: [`request`](Store::request) some units,
//! [`poll`](Store::poll) until they are there, and compute from the [`Lease`]. It knows nothing of
//! FFNs or kernels, needs no `std`, and allocates nothing after set-up.
//!
//! If the storage [lends](pi2_io::Storage::lend) its bytes, leases point straight at them. Nothing is
//! read or cached, whatever the budget, and every checksum is verified once, at set-up.
//!
//! ```
//! # #[cfg(feature = "std")] {
//! use pi2_sched::Inline;
//! use pi2_sched::io::{Backend, FileStorage, Priority, Reader};
//! use pi2_sched::store::{Residency, Store, Strided, Table, TableId};
//! # let file = tempfile::NamedTempFile::new()?;
//! # let (path, bytes) = (file.path(), (0..128).flat_map(|slice| [slice as u8; 5000]));
//! # std::fs::write(path, Vec::from_iter([0; 32].into_iter().chain(bytes)))?;
//!
//! // After a header, your file has two stacked tensors: 64 up matrices, then 64 down matrices.
//! let up = Strided { offset: 32, bytes: 5000, stride: 5000 };
//! let down = Strided { offset: 32 + 64 * 5000, ..up };
//! let experts = Table::ranges(64, &[up, down], Residency::Recent)?;
//! let reader = Reader::with_capacity(FileStorage::open(path, Backend::Auto)?, 1 << 20)?;
//! let mut store = Store::with_budget(reader, &[experts], 16 * 10_000)?;
//!
//! for (chosen, misses) in [([3, 40], 2), ([3, 41], 1)] {
//!     let request = store.request(TableId(0), chosen, Priority::Demand)?.ok_or("no room")?;
//!     // Or `poll`, with other work in between.
//!     let lease = store.wait(request, &Inline)?;
//!     // Your kernels come here.
//!     assert_eq!(lease.part(0, 0), Some(&[3; 5000][..]));
//!     assert_eq!(lease.part(0, 1), Some(&[64 + 3; 5000][..]));
//!     assert_eq!(lease.misses(), misses);
//! }
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod direct;
mod hints;
mod layout;
mod lease;
mod mapped;
mod reads;
mod request;
#[cfg(feature = "std")]
mod resize;
mod source;
mod table;
mod warm;

use core::mem::ManuallyDrop;
use core::task::Poll;
use core::time::Duration;

pub(crate) use layout::Layout;
pub use lease::{Lease, MAX_UNITS, Request};
use pi2_cache::Pinned;
use pi2_io::Region;
pub(crate) use reads::{NeedsRest, SUBMIT_BATCH};
pub(crate) use request::Options;
#[cfg(feature = "std")]
pub use resize::CacheControl;
pub use source::Source;
pub use table::{MAX_PARTS, Residency, Strided, Table, TableId};

use self::cache::Cache;
use self::lease::Loans;
use self::mapped::Mapped;
use self::reads::Reads;
use self::warm::Warming;
use crate::error::{Error, require};
use crate::memory::Arena;
use crate::workers::Workers;

const SPENT: Error = Error::Invalid("the request has been answered already, or is another store's");

/// Serves units of [tables](Table) from RAM or from a [`Source`]. See [the module](self).
///
/// If it is dropped while a [`Request`] or a [`Lease`] exists, or while a device that does not answer
/// may still write to its cache, it leaks its memory.
pub struct Store<R: Source> {
    source: ManuallyDrop<R>,
    /// The storage's bytes, if it lends them.
    mapped: Option<Mapped>,
    cache: Cache,
    loans: Loans,
    reads: Reads,
    warming: Warming,
    merge_gap: u64,
    /// While the caller may have changed the reader, its id.
    lent_source: Option<usize>,
    /// Whether a reader that the store no longer has may write to the arena.
    must_leak: bool,
    #[cfg(feature = "std")]
    _reservation: crate::host::Reservation,
    /// What the fields above point into.
    #[cfg(feature = "std")]
    memory: ManuallyDrop<std::sync::Arc<resize::Memory>>,
    #[cfg(not(feature = "std"))]
    memory: ManuallyDrop<Region>,
}

/// A store's share of an arena.
pub(crate) struct Carved {
    cache: Cache,
    loans: Loans,
    reads: Reads,
    warming: Warming,
    #[cfg(feature = "std")]
    segments: crate::memory::List<pi2_cache::Segment<'static>>,
}

impl Carved {
    pub fn carve(arena: &mut Arena, layout: &Layout) -> Result<Self, Error> {
        let blocks = layout.slots().map(|it| it.0.blocks).sum();
        Ok(Self {
            loans: Loans::carve(arena, layout.requests),
            reads: Reads::carve(arena, layout),
            warming: Warming::carve(arena, layout.unless_mapped(blocks)),
            #[cfg(feature = "std")]
            segments: arena.list(2 * layout.slots().count() as u64),
            cache: Cache::carve(arena, layout)?,
        })
    }

    fn bytes(layout: &Layout) -> u64 {
        let mut arena = Arena::default();
        Self::carve(&mut arena, layout).map_or(u64::MAX, |_| arena.needed())
    }
}

impl<R: Source> Store<R> {
    /// The most requests and leases that can exist at once.
    pub const REQUESTS: usize = if cfg!(target_pointer_width = "64") { 64 } else { 8 };

    /// A store that keeps up to `bytes` of units in memory that it maps. It starts empty; see
    /// [`warm`](Self::warm).
    ///
    /// # Errors
    /// As [`new`](Self::new).
    #[cfg(feature = "std")]
    pub fn with_budget(source: R, tables: &[Table], bytes: u64) -> Result<Self, Error> {
        let mut layout = Self::layout(&source, tables)?;
        layout.budget = bytes;
        let arena = usize::try_from(Carved::bytes(&layout)).map_err(|_| crate::error::TOO_LARGE)?;
        Self::set_up(source, tables, &layout, Region::map(arena)?)
    }

    /// A store in the caller's `arena`, which keeps as many units as that has room for.
    ///
    /// # Errors
    /// [`Error::Memory`] if the arena is too small, naming the least that works,
    /// [`Error::Invalid`] for a table that reaches past the end of the storage, and [`Error::Io`] for
    /// a damaged record in a storage that lends its bytes.
    pub fn new(source: R, tables: &[Table], arena: Region) -> Result<Self, Error> {
        let mut layout = Self::layout(&source, tables)?;
        layout.fill(|layout| Carved::bytes(layout) <= arena.len() as u64);
        Self::set_up(source, tables, &layout, arena)
    }

    fn layout(source: &R, tables: &[Table]) -> Result<Layout, Error> {
        let mut layout = Layout::new(source.reader());
        (layout.requests, layout.hints) = (Self::REQUESTS as u64, 4 * Self::REQUESTS as u64);
        for table in tables {
            table.check_within(source.reader().size())?;
            layout.add(table)?;
        }
        Ok(layout)
    }

    fn set_up(source: R, tables: &[Table], layout: &Layout, arena: Region) -> Result<Self, Error> {
        require("the store's arena", Carved::bytes(layout), arena.len() as u64)?;
        // SAFETY: the region goes to the store, together with all that is cut from it.
        let carved = Carved::carve(&mut unsafe { Arena::over(&arena) }, layout)?;
        let mut store = Self::assemble(source, carved, arena);
        tables.iter().try_for_each(|table| store.add(*table).map(drop))?;
        Ok(store)
    }

    /// A store without tables, from what was `carved` from `arena`.
    pub(crate) fn assemble(source: R, mut carved: Carved, arena: Region) -> Self {
        // A firmware's device may reach only the buffers that it was given.
        carved.reads.direct.enabled = arena.is_mapped() && source.reader().has_mapped_buffers();
        #[cfg(feature = "std")]
        let arena = {
            carved.cache.segments.iter().for_each(|&segment| _ = carved.segments.push(segment));
            resize::Memory::new(arena, carved.segments)
        };
        Self {
            mapped: source.reader().lent().map(Mapped),
            source: ManuallyDrop::new(source),
            cache: carved.cache,
            loans: carved.loans,
            reads: carved.reads,
            warming: carved.warming,
            merge_gap: 4096,
            lent_source: None,
            must_leak: false,
            #[cfg(feature = "std")]
            _reservation: arena.reserve(),
            memory: ManuallyDrop::new(arena),
        }
    }

    /// Adds the next of the tables that the layout was made from.
    pub(crate) fn add(&mut self, table: Table) -> Result<TableId, Error> {
        if table.checksums().is_none() {
            self.source.reader_mut().set_guarded(true);
        }
        self.mapped.map_or(Ok(()), |mapped| mapped.verify(&table))?;
        self.cache.add(table)
    }

    /// Gives `request` its lease if every unit is in RAM and verified, without waiting for the
    /// storage. The `workers` share the checksums of a long [`stream`](Self::stream).
    ///
    /// # Errors
    /// [`Error::Io`] if a read keeps failing, times out or does not match its checksum,
    /// [`Error::Memory`] if the read buffers cannot hold the request, and [`Error::Invalid`] if it
    /// has been answered already. The store stays usable.
    pub fn poll(
        &mut self,
        request: &mut Request,
        workers: &dyn Workers,
    ) -> Poll<Result<Lease, Error>> {
        if self.reads.starved.is_some() {
            self.drop_hints();
        }
        self.pump();
        let outcome = self.take(request, workers, &mut |_, _| Ok(true));
        self.flush();
        outcome.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Polls `request` until it is answered, and sleeps in between.
    ///
    /// # Errors
    /// As [`poll`](Self::poll), and [`Busy`](pi2_io::Error::Busy) if it needs buffers that other
    /// requests and leases hold.
    pub fn wait(&mut self, mut request: Request, workers: &dyn Workers) -> Result<Lease, Error> {
        loop {
            if let Poll::Ready(outcome) = self.poll(&mut request, workers) {
                return outcome;
            }
            if !self.reads.progressed {
                self.source.reader_mut().expect_room()?;
                self.idle();
            }
        }
    }

    /// As [`poll`](Self::poll), for a caller with many requests who pumps once for them all.
    pub(crate) fn take(
        &mut self,
        request: &mut Request,
        workers: &dyn Workers,
        needs_rest: NeedsRest,
    ) -> Result<Option<Lease>, Error> {
        let loan = self.loans.of(request).ok_or(SPENT)?;
        match self.reads.verify(self.source.reader_mut(), loan, workers, needs_rest) {
            Ok(false) => Ok(None),
            Ok(true) => Ok(request.spend()),
            Err(error) => {
                drop(request.spend());
                Err(error)
            }
        }
    }

    /// Whether `request` found all its units in RAM.
    pub(crate) fn needs_no_read(&self, request: &mut Request) -> bool {
        self.loans.of(request).is_some_and(|(_, loan)| loan.misses == 0)
    }

    /// Keeps reads flowing, without waiting. Returns whether polling a request may now get further.
    pub fn pump(&mut self) -> bool {
        self.collect();
        let reader = self.source.reader_mut();
        self.reads.pump(reader);
        self.reads.direct.sweep(reader, |_, _| false);
        if let Some(starved) = self.reads.starved {
            self.reads.start(reader, starved);
            self.flush();
        }
        core::mem::take(&mut self.reads.progressed)
    }

    /// Submits the reads that have been queued.
    pub(crate) fn flush(&mut self) {
        if self.reads.queued > 0 {
            self.reads.pump(self.source.reader_mut());
        }
    }

    /// [`pump`](Self::pump), and a step of any [background warming](Self::start_warming). Call it
    /// now and then between requests.
    pub fn tick(&mut self) {
        self.reads.progressed = self.pump();
        self.warm_in_background();
    }

    /// Sleeps in the storage's [`idle`](pi2_io::Storage::idle) hook until a read may have landed.
    pub fn idle(&mut self) {
        if !self.reads.progressed {
            self.source.reader_mut().idle();
        }
    }

    /// Takes back the buffers and slots of the requests and leases that have been dropped.
    pub(crate) fn collect(&mut self) {
        self.check_source();
        let (reads, reader) = (&mut self.reads, self.source.reader_mut());
        self.loans.collect(|index, loan| reads.end(reader, (index, loan), self.cache.granule()));
    }

    /// Two missing units with at most this many bytes between them become one read. It is 4096 at first.
    pub fn set_merge_gap(&mut self, bytes: u32) {
        self.merge_gap = bytes.into();
    }

    /// Says what share of the steps that use `table` need each of its units, in place of what has
    /// been counted. [`warm`](Self::warm) then reads the likeliest.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no such table, [`Error::Kernels`] for another number of shares.
    pub fn seed(&mut self, table: TableId, shares: &[f32]) -> Result<(), Error> {
        self.cache.seed(table, shares)
    }

    /// What the cache has learned: for each unit of the [`Recent`](Residency::Recent) tables in turn,
    /// the share of steps that it expects to need it.
    pub fn learned(&self) -> impl Iterator<Item = f32> {
        self.cache.recent_keys().map(|(segment, key)| segment.heat(key))
    }

    /// Carries on from what a store of the same tables had [`learned`](Self::learned), at any budget.
    pub fn restore(&mut self, learned: impl IntoIterator<Item = f32>) {
        self.cache.recent_keys().zip(learned).for_each(|((it, key), heat)| it.seed(key, heat));
    }

    /// Whether a unit is in RAM at this moment.
    pub fn contains(&self, table: TableId, unit: usize) -> bool {
        self.cache.entry(table, &(unit..unit.wrapping_add(1))).is_ok_and(|it| it.contains(unit))
    }

    /// Counts `uses` of a unit ahead of a request that does not count.
    pub(crate) fn touch(&mut self, table: TableId, unit: usize, uses: f32) {
        let entry = &self.cache.entries[table.0 as usize];
        entry.units.touch(entry.unit_key(unit), uses);
    }

    /// How many units a table has.
    pub(crate) fn units(&self, table: TableId) -> usize {
        self.cache.entries[table.0 as usize].table.units
    }

    /// How many of a table's first units are resident.
    pub(crate) fn resident(&self, table: TableId) -> usize {
        self.cache.entries[table.0 as usize].resident
    }

    /// Pins a table's first blocks for as long as they are in RAM. A [`Recent`](Residency::Recent)
    /// table's are its units.
    pub(crate) fn pin(&self, table: TableId) -> impl Iterator<Item = Pinned<'static>> {
        let entry = &self.cache.entries[table.0 as usize];
        let recent = if entry.table.residency == Residency::Recent { entry.table.units } else { 0 };
        entry
            .pin_blocks(0)
            .chain((0..recent).map_while(|unit| entry.units.get(entry.unit_key(unit))))
    }

    /// The share of steps that the seeds expect to need `unit`, on average over its block.
    pub(crate) fn expected(&self, table: TableId, unit: usize) -> f32 {
        let entry = &self.cache.entries[table.0 as usize];
        self.cache.heat[entry.heat.start + unit / entry.table.block]
    }

    /// The size of the read buffers. Mapped tables set no limit.
    pub(crate) fn buffer_bytes(&self) -> usize {
        self.mapped.map_or(self.source.reader().capacity(), |_| usize::MAX)
    }

    pub(crate) fn now(&self) -> Duration {
        self.source.reader().now()
    }

    /// The cache slots that are leased or that a request is filling. It visits every slot.
    pub fn slots_in_use(&self) -> usize {
        let own = self.reads.direct.iter().filter(|it| it.1.owner != direct::Owner::Request);
        let held: usize = self.cache.segments.iter().map(|it| it.in_use() as usize).sum();
        held.saturating_sub(own.count())
    }
}

impl<R: Source> Drop for Store<R> {
    fn drop(&mut self) {
        self.collect();
        if !self.loans.are_all_back() {
            return;
        }
        let (reader, direct) = (self.source.reader_mut(), &mut self.reads.direct);
        // A read that timed out may have ended since.
        reader.pump();
        direct.sweep(reader, |_, _| true);
        let started = reader.now();
        while direct.count > 0
            && reader.is_busy()
            && reader.now().saturating_sub(started).as_secs() < 2
        {
            reader.idle();
            reader.pump();
            direct.sweep(reader, |_, _| false);
        }
        // SAFETY: neither is used again, no handle points into them, and no device writes to the arena.
        unsafe {
            ManuallyDrop::drop(&mut self.source);
            if direct.count == 0 && !self.must_leak {
                ManuallyDrop::drop(&mut self.memory);
            }
        }
    }
}

impl<R: Source> core::fmt::Debug for Store<R> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Store").field("tables", &self.cache.entries.len()).finish_non_exhaustive()
    }
}
