//! The safe read queue.

mod guard;
mod pump;
mod queue;
mod space;
pub(crate) mod stream;

use core::{fmt, ops::Range, time::Duration};

pub use queue::bookkeeping_bytes;
use queue::{Failure, Queue, Slot, Span, State};

use crate::{Clock, Error, Limits, MappedStorage, Region, Stopwatch, Storage};

/// Names one reservation of a [`Reader`]. After its last release it is stale, and harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReadId {
    index: u32,
    generation: u32,
}

/// How soon a fetch goes to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// Needed now.
    Demand,
    /// Perhaps needed later: submitted only while no demand is queued.
    Hint,
}

/// How a reservation's latest fetch stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Queued, with the device, or not fetched yet.
    Pending,
    /// The bytes have landed.
    Ready,
    /// The fetch failed, or the id is stale.
    Failed(Error),
}

/// Totals since a [`Reader`] was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests that the device accepted.
    pub requests: u64,
    /// The bytes that those requests asked for.
    pub bytes: u64,
    /// Requests that came back failed or short and were tried again.
    pub retries: u64,
    /// Requests that were given up on.
    pub timeouts: u64,
}

/// A queue of reads from a [`Storage`] into buffers that it owns.
///
/// [`reserve`](Self::reserve) space for a range, [`fetch`](Self::fetch) it, [`pump`](Self::pump)
/// until it is ready, use its [`bytes`](Self::bytes) where they landed, and
/// [`release`](Self::release) it. The reader aligns and splits requests, merges fetches that follow
/// each other both in the queue and in the storage, continues short reads, retries faults three
/// times, and times out. Checking the data is [`Pack`](crate::Pack)'s job; for other files see
/// [`set_guarded`](Self::set_guarded).
///
/// Dropping it waits up to two seconds for reads in flight, then leaks the buffers.
///
/// ```
/// # #[cfg(feature = "std")] {
/// use pi2_io::{Priority, Reader, SliceStorage};
///
/// let mut reader = Reader::with_capacity(SliceStorage::new(b"weights on flash"), 4096)?;
/// let id = reader.reserve(11..16).expect("an empty reader has room");
/// reader.fetch(id, 11..16, Priority::Demand);
/// assert_eq!(reader.wait(id)?, b"flash");
/// reader.release(id);
/// # }
/// # Ok::<(), pi2_io::Error>(())
/// ```
pub struct Reader<
    #[cfg(feature = "std")] S: Storage = crate::FileStorage,
    #[cfg(feature = "std")] C: Clock = crate::StdClock,
    #[cfg(not(feature = "std"))] S: Storage,
    #[cfg(not(feature = "std"))] C: Clock,
> {
    id: usize,
    storage: S,
    clock: C,
    /// Every deadline, here and in the requests, is on this and not on the clock.
    stopwatch: Stopwatch,
    queue: Queue,
    limits: Limits,
    size: u64,
    lent: Option<&'static [u8]>,
    depth: usize,
    timeout: Duration,
    guarded: bool,
    generation: u32,
    /// How many requests are in each phase but `Free`.
    active: usize,
    retrying: usize,
    expired: usize,
    /// The device has answered "full" and completed nothing since.
    device_full: bool,
    /// No request times out before this.
    next_check: Duration,
    /// Since when work has been queued with nothing at the device.
    stalled_since: Option<Duration>,
    /// Since when timed-out requests have been waited for, and how many had been made by then.
    quarantine_wait: Option<(Duration, u64)>,
    counters: Counters,
}

#[cfg(feature = "std")]
impl<S: Storage> Reader<S, crate::StdClock> {
    /// A reader on the system clock, with a [`capacity`](Self::capacity) of at least `bytes`.
    ///
    /// # Errors
    ///
    /// If the memory cannot be mapped, `bytes` exceeds 1 GiB, or the storage's limits are invalid.
    pub fn with_capacity(storage: S, bytes: usize) -> Result<Self, Error> {
        let mut reader = Self::unbuffered(storage, crate::StdClock)?;
        reader.set_capacity(bytes)?;
        Ok(reader)
    }
}

impl<C: Clock> Reader<MappedStorage, C> {
    /// A reader that [lends](Self::lent) memory-mapped `bytes`. It has no buffers.
    pub fn mapped(bytes: &'static [u8], clock: C) -> Self {
        let storage = MappedStorage::new(bytes);
        Self::assemble(storage.limits(), Some(bytes), storage, clock)
    }
}

fn next_id() -> usize {
    #[cfg(target_has_atomic = "ptr")]
    {
        use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        NEXT.fetch_add(1, Relaxed)
    }
    #[cfg(not(target_has_atomic = "ptr"))]
    0
}

pub(crate) fn checked(limits: Limits) -> Result<Limits, Error> {
    let Limits { alignment, max_transfer, queue_depth, max_buffers } = limits;
    if !alignment.is_power_of_two() || alignment > 1 << 24 {
        return Err(Error::Invalid("a storage's alignment must be a power of two up to 16 MiB"));
    }
    if max_transfer < alignment || queue_depth == 0 || max_buffers == 0 {
        return Err(Error::Invalid("a storage's limits must allow one aligned request"));
    }
    Ok(Limits { max_transfer: max_transfer.min(1 << 30) / alignment * alignment, ..limits })
}

impl<S: Storage, C: Clock> Reader<S, C> {
    /// A reader over the caller's memory. The device writes only to `buffers`, of which the
    /// reader uses at most 1 GiB, starting where both the storage's alignment and 128 bytes are met.
    /// Both regions may be empty if the storage [lends](Storage::lend) its bytes.
    ///
    /// # Errors
    ///
    /// [`Error::TooSmall`] if `buffers` holds no aligned block (of at least 512 bytes) or
    /// `bookkeeping` is smaller than [`bookkeeping_bytes`]; [`Error::Invalid`] for impossible limits.
    pub fn new(storage: S, clock: C, buffers: Region, bookkeeping: Region) -> Result<Self, Error> {
        let mut reader = Self::unbuffered(storage, clock)?;
        reader.set_buffers(buffers, bookkeeping)?;
        Ok(reader)
    }

    fn unbuffered(storage: S, clock: C) -> Result<Self, Error> {
        let (limits, lent) = (checked(storage.limits())?, storage.lend());
        if lent.is_some_and(|bytes| bytes.len() as u64 != storage.size()) {
            return Err(Error::Invalid("a storage must lend as many bytes as its size"));
        }
        Ok(Self::assemble(limits, lent, storage, clock))
    }

    fn assemble(limits: Limits, lent: Option<&'static [u8]>, storage: S, clock: C) -> Self {
        Self {
            id: next_id(),
            size: storage.size(),
            lent,
            storage,
            clock,
            stopwatch: Stopwatch::default(),
            queue: Queue::empty(limits.alignment),
            limits,
            depth: limits.queue_depth.min(128),
            timeout: Duration::from_secs(30),
            guarded: false,
            generation: 0,
            active: 0,
            retrying: 0,
            expired: 0,
            device_full: false,
            next_check: Duration::ZERO,
            stalled_since: None,
            quarantine_wait: None,
            counters: Counters::default(),
        }
    }

    /// Swaps in other memory, as given to [`new`](Self::new), after waiting for released reads
    /// to leave the device.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while a reservation is held or quarantined, or as `new`. The reader then
    /// keeps the memory that it had.
    pub fn set_buffers(&mut self, buffers: Region, bookkeeping: Region) -> Result<(), Error> {
        self.replace_queue(buffers.len(), |alignment| Queue::new(buffers, bookkeeping, alignment))
    }

    /// Like [`set_buffers`](Self::set_buffers), mapping a capacity of at least `bytes`.
    ///
    /// # Errors
    ///
    /// As `set_buffers` and [`with_capacity`](Self::with_capacity).
    #[cfg(feature = "std")]
    pub fn set_capacity(&mut self, bytes: usize) -> Result<(), Error> {
        self.replace_queue(bytes, |alignment| Queue::map(bytes, alignment))
    }

    /// Takes the queue of `bytes` that `make` gives for the storage's alignment.
    fn replace_queue(
        &mut self,
        bytes: usize,
        make: impl FnOnce(usize) -> Result<Queue, Error>,
    ) -> Result<(), Error> {
        self.drain(Duration::MAX);
        if !self.is_empty() {
            return Err(Error::Busy);
        }
        self.queue = match self.lent {
            Some(_) if bytes == 0 => Queue::empty(self.limits.alignment),
            _ => make(self.limits.alignment)?,
        };
        Ok(())
    }

    /// Sets the most requests kept at the device, within its limits and at most 512. The default
    /// is 128. A demand can find this many hints ahead of it.
    pub fn set_queue_depth(&mut self, depth: usize) {
        self.depth = depth.clamp(1, self.limits.queue_depth.min(512));
    }

    /// The most requests kept at the device.
    pub fn queue_depth(&self) -> usize {
        self.depth
    }

    /// Sets how long the device may take over a request, or refuse to take any. The default is 30 s.
    ///
    /// It is measured by a [`Stopwatch`]: a pause between two pumps, as when the process is
    /// suspended, counts for a sixteenth of the time-out at most.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.next_check = Duration::ZERO;
    }

    /// The bytes of buffer space. An empty reader fits any ranges whose costs sum to no more.
    pub fn capacity(&self) -> usize {
        self.queue.space.units() * self.queue.unit
    }

    /// The bytes of buffer space that are free now, perhaps not in one piece.
    pub fn available(&self) -> usize {
        self.queue.space.free() * self.queue.unit
    }

    /// A number that no other reader has. It is zero on targets without atomics.
    pub fn id(&self) -> usize {
        self.id
    }

    /// Whether the buffers are [mapped](Region::is_mapped), so that the device reaches such memory.
    pub fn has_mapped_buffers(&self) -> bool {
        self.queue.buffers.is_mapped()
    }

    /// The size of both regions together.
    pub fn memory_bytes(&self) -> usize {
        self.queue.memory_bytes()
    }

    /// The buffer space that `range` takes: itself, rounded outwards to the storage's alignment
    /// or 512 bytes, whichever is larger.
    pub fn cost(&self, range: Range<u64>) -> usize {
        let units = self.queue.units(range.start, range.end.saturating_sub(range.start));
        units.saturating_mul(self.queue.unit)
    }

    /// Whether nothing is reserved, and so all the buffer space is free.
    pub fn is_empty(&self) -> bool {
        self.queue.slots_in_use == 0
    }

    /// Whether any fetch, released or not, has still to land, fail or time out.
    pub fn is_busy(&self) -> bool {
        self.active + self.retrying > 0 || self.queue.first_queued().is_some()
    }

    /// After [`reserve`](Self::reserve) found no room, says whether to pump, idle and try again.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if waiting will free nothing, or if reads that timed out have kept their
    /// buffers for a further time-out.
    pub fn expect_room(&mut self) -> Result<(), Error> {
        if self.is_busy() {
            return Ok(());
        }
        let (now, requests) = (self.waited(), self.counters.requests);
        let since = self.quarantine_wait.filter(|it| it.1 == requests).map_or(now, |it| it.0);
        let keep_waiting = self.expired > 0 && now.saturating_sub(since) <= self.timeout;
        self.quarantine_wait = keep_waiting.then_some((since, requests));
        if keep_waiting { Ok(()) } else { Err(Error::Busy) }
    }

    /// The storage. There is no mutable access, since a completion must reach this reader.
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// The storage's limits.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The storage's size.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The storage's bytes, unverified, if it [lends](Storage::lend) them.
    pub fn lent(&self) -> Option<&'static [u8]> {
        self.lent
    }

    /// The clock's time.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// What has been asked of the device so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Takes contiguous buffer space for `range`, with one reference, or returns `None` if there
    /// is no room now. A byte's address and its offset in the storage are equal modulo 128.
    pub fn reserve(&mut self, range: Range<u64>) -> Option<ReadId> {
        let len = range.end.saturating_sub(range.start);
        let address = self.queue.take_space(range.start, len)?;
        Some(self.hold(range, address))
    }

    /// As [`reserve`](Self::reserve), but the read lands in `memory`, such as a cache's slot. The
    /// range's first byte goes to its offset modulo [`cost(0..1)`](Self::cost).
    ///
    /// `None` means that seven eighths of the reader's reservations are taken, or that `memory` is shorter than the
    /// range's cost or not aligned as the storage demands.
    ///
    /// # Safety
    ///
    /// The device must be able to write to `memory`. It must stay valid, and be used only through
    /// this reader, until the read [`is_retired`](Self::is_retired): for ever, if the reader is
    /// dropped before that.
    pub unsafe fn reserve_in(&mut self, range: Range<u64>, memory: &mut [u8]) -> Option<ReadId> {
        let address = memory.as_mut_ptr().expose_provenance();
        let suits = self.cost(range.clone()) <= memory.len().min(queue::MAX_CAPACITY)
            && address.is_multiple_of(self.limits.alignment);
        // Otherwise the buffers could be free, and yet no read could use them.
        let most = self.queue.slots.len() - self.queue.slots.len().div_ceil(8);
        (suits && self.queue.slots_in_use < most).then(|| self.hold(range, address))
    }

    /// Whether `id` has been released, and the device has let go of its memory.
    pub fn is_retired(&self, id: ReadId) -> bool {
        let slot = self.queue.slots.get(id.index as usize);
        slot.is_none_or(|it| it.generation != id.generation || !it.held && it.requests == 0)
    }

    /// Takes a free slot for `range`, whose first unit lies at `address`.
    fn hold(&mut self, range: Range<u64>, address: usize) -> ReadId {
        let queue = &mut self.queue;
        self.generation = self.generation.wrapping_add(1);
        let id = ReadId { index: queue.free_slot, generation: self.generation };
        queue.free_slot = queue.slot(id.index).next;
        queue.slots_in_use += 1;
        *queue.slot(id.index) = Slot {
            offset: range.start,
            len: range.end.saturating_sub(range.start) as u32,
            address,
            generation: id.generation,
            held: true,
            ..Slot::default()
        };
        id
    }

    /// Queues a read of `part`, which is in storage offsets and within the reserved range. Nothing
    /// reaches the device before [`pump`](Self::pump), and any failure shows in
    /// [`status`](Self::status).
    ///
    /// The device overwrites `part` rounded outwards to its alignment. If an earlier fetch is still
    /// pending, the read becomes ready when both have landed. After a time-out, the read stays
    /// failed for as long as the device holds its buffer.
    pub fn fetch(&mut self, id: ReadId, part: Range<u64>, priority: Priority) {
        let Some(&slot) = self.slot(id) else { return };
        let pending = slot.state == State::Pending;
        if !pending && slot.requests > 0 {
            return;
        }
        let end = self.size.min(slot.offset + u64::from(slot.len));
        if part.start < slot.offset || part.end < part.start || part.end > end {
            self.queue.fail(id.index, Failure::OutOfRange);
            self.queue.settle(id.index);
            return;
        }
        if part.is_empty() {
            if !pending {
                let slot = self.queue.slot(id.index);
                (slot.state, slot.failure) = (State::Finished, None);
            }
            return;
        }
        let (base, mask) = (slot.base(self.queue.unit), self.limits.alignment as u32 - 1);
        let span = Span {
            start: (part.start - base) as u32 & !mask,
            end: ((part.end - base) as u32 + mask) & !mask,
        };
        if !pending {
            return self.queue.begin(id.index, span, priority);
        }
        let slot = self.queue.slot(id.index);
        if slot.sent == 0 && span.start <= slot.fetch.end && slot.fetch.start <= span.end {
            slot.fetch = slot.fetch.hull(span);
        } else if !slot.fetch.covers(span) {
            slot.later = slot.later.hull(span);
        }
        if priority == Priority::Demand {
            self.promote(id);
        }
    }

    /// Turns a hint into a demand, behind the demands already queued.
    pub fn promote(&mut self, id: ReadId) {
        if self.slot(id).is_some_and(|slot| slot.hint) {
            let queued = self.queue.dequeue(id.index);
            self.queue.slot(id.index).hint = false;
            if queued {
                self.queue.enqueue(id.index, false);
            }
        }
    }

    /// How the latest fetch of `id` stands.
    pub fn status(&self, id: ReadId) -> Status {
        match self.slot(id) {
            None => Status::Failed(Error::NoSuchRead),
            Some(slot) if slot.state != State::Finished => Status::Pending,
            Some(Slot { failure: Some(failure), offset, .. }) => {
                Status::Failed(failure.at(*offset))
            }
            Some(_) => Status::Ready,
        }
    }

    /// Exactly the reserved range, if the read is ready. Parts never fetched hold arbitrary bytes.
    pub fn bytes(&self, id: ReadId) -> Option<&[u8]> {
        let slot = self.slot(id).filter(|s| s.state == State::Finished && s.failure.is_none())?;
        // SAFETY: the range lies in the slot's own space. A ready slot has no request, and can get
        // none while `self` is borrowed.
        Some(unsafe { core::slice::from_raw_parts(self.first_byte(slot), slot.len as usize) })
    }

    /// The address of the reserved range, or `None` for a stale id.
    ///
    /// Once the read is ready, its bytes stay valid and unwritten until the next `fetch` or the
    /// `release` of this id (or `release_all`, or the reader's drop), whatever other methods run
    /// and wherever the reader moves. So other threads may read them while this one pumps.
    pub fn as_ptr(&self, id: ReadId) -> Option<*const u8> {
        self.slot(id).map(|slot| self.first_byte(slot))
    }

    /// Pumps and idles until `id` is no longer pending, and returns its [`bytes`](Self::bytes).
    ///
    /// # Errors
    ///
    /// The fetch's failure, or [`Error::NoSuchRead`] if `id` is stale or was never fetched.
    pub fn wait(&mut self, id: ReadId) -> Result<&[u8], Error> {
        while self.slot(id).is_some_and(|slot| slot.state == State::Pending) {
            if !self.pump() {
                self.idle();
            }
        }
        match self.status(id) {
            Status::Failed(error) => Err(error),
            _ => self.bytes(id).ok_or(Error::NoSuchRead),
        }
    }

    /// Fills `out` with the bytes at `offset`, in pieces that fit the buffers, reading ahead meanwhile.
    ///
    /// # Errors
    ///
    /// As [`wait`](Self::wait), and [`Error::Busy`] if other reservations leave no room.
    pub fn read_into(&mut self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        offset.checked_add(out.len() as u64).ok_or(Error::OutOfRange { offset })?;
        stream::copy(self, offset, out)
    }

    /// Gives the read up: queued work is cancelled and `id` goes stale. Its space is free as soon
    /// as the device has completed whatever it was given.
    pub fn release(&mut self, id: ReadId) {
        if self.slot(id).is_some() {
            self.queue.slot(id.index).held = false;
            self.queue.dequeue(id.index);
            self.queue.settle(id.index);
        }
    }

    /// Releases every read.
    pub fn release_all(&mut self) {
        self.quarantine_wait = None;
        for index in 0..self.queue.slots.len() as u32 {
            if self.is_empty() {
                break;
            }
            if core::mem::take(&mut self.queue.slot(index).held) {
                self.queue.dequeue(index);
                self.queue.settle(index);
            }
        }
    }

    fn slot(&self, id: ReadId) -> Option<&Slot> {
        let slot = self.queue.slots.get(id.index as usize)?;
        (slot.generation == id.generation && slot.held).then_some(slot)
    }

    fn first_byte(&self, slot: &Slot) -> *const u8 {
        self.queue.address(slot, (slot.offset - slot.base(self.queue.unit)) as u32)
    }
}

impl<S: Storage, C: Clock> Drop for Reader<S, C> {
    fn drop(&mut self) {
        // Held aside so that a driver or clock that panics below leaks the buffers too.
        let buffers = core::mem::ManuallyDrop::new(core::mem::take(&mut self.queue.buffers));
        self.release_all();
        self.drain(Duration::from_secs(2));
        if self.active + self.expired == 0 {
            drop(core::mem::ManuallyDrop::into_inner(buffers));
        }
    }
}

impl<S: Storage, C: Clock> fmt::Debug for Reader<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .field("counters", &self.counters)
            .finish_non_exhaustive()
    }
}
