//! A wrapper that makes any storage slow, disorderly or faulty.

mod settings;

use core::{cell::Cell, fmt, time::Duration};

use settings::Fault;
pub use settings::{DeviceModel, Faults};

use crate::{Buffer, Clock, Completion, DeviceError, Limits, Storage, SubmitError};

const DEPTH: usize = 128;
const MAX_BUFFERS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Not given to the wrapped storage yet.
    Waiting,
    Inside,
    /// Finished, and held until it is due.
    Landed(Result<usize, DeviceError>),
}

#[derive(Clone, Copy)]
struct Request {
    offset: u64,
    buffers: [Buffer; MAX_BUFFERS],
    count: usize,
    tag: u64,
    /// Counts submissions, and is the wrapped storage's tag.
    serial: u64,
    fault: Option<Fault>,
    /// Decides the fault's details.
    random: u64,
    due: Duration,
    stage: Stage,
}

impl Request {
    fn len(&self) -> usize {
        self.buffers[..self.count].iter().map(|buffer| buffer.len).sum()
    }

    /// Cuts the request down to its first `len` bytes.
    fn truncate(&mut self, mut len: usize) {
        for buffer in &mut self.buffers[..self.count] {
            buffer.len = buffer.len.min(len);
            len -= buffer.len;
        }
        self.count = self.buffers.iter().take_while(|buffer| buffer.len > 0).count();
    }

    /// The address of the request's byte `at`.
    fn address(&self, mut at: usize) -> Option<*mut u8> {
        for buffer in &self.buffers[..self.count] {
            if at < buffer.len {
                return Some(buffer.ptr.wrapping_add(at));
            }
            at -= buffer.len;
        }
        None
    }
}

/// Any [`Storage`], made to reorder completions, take a [device's time](DeviceModel) and suffer
/// [`Faults`]. It starts with none of these. With the same seed, clock readings and calls, over
/// storage that is itself repeatable, it does the same things.
///
/// The setters take `&self`, so they work mid-run through [`Reader::storage`](crate::Reader::storage).
///
/// ```
/// # #[cfg(feature = "std")] {
/// use pi2_io::{DeviceModel, Faults, Priority, Reader, Simulated, SliceStorage, StdClock};
///
/// let flash = Simulated::new(SliceStorage::new([7; 8192]), StdClock, 1);
/// flash.set_model(DeviceModel::UFS_4_0);
/// let mut reader = Reader::with_capacity(flash, 8192)?;
/// let id = reader.reserve(0..8192).expect("an empty reader has room");
///
/// let mut faults = Faults::NONE;
/// faults.error = 1.0;
/// reader.storage().set_faults(faults);
/// reader.fetch(id, 0..8192, Priority::Demand);
/// assert!(reader.wait(id).is_err());
///
/// reader.storage().recover();
/// reader.fetch(id, 0..8192, Priority::Demand);
/// assert_eq!(reader.wait(id)?, [7; 8192]);
/// # }
/// # Ok::<(), pi2_io::Error>(())
/// ```
pub struct Simulated<S, #[cfg(feature = "std")] C = crate::StdClock, #[cfg(not(feature = "std"))] C>
{
    inner: S,
    clock: C,
    model: Cell<DeviceModel>,
    faults: Cell<Faults>,
    reorder: Cell<bool>,
    jitter: Cell<Duration>,
    /// Requests with a serial below this are no longer lost or delayed.
    recovered: Cell<u64>,
    /// The first `len` are outstanding.
    requests: [Request; DEPTH],
    len: usize,
    serial: u64,
    injected: u64,
    /// When the modelled channel has sent everything so far.
    channel_free: Duration,
    /// Separate, so that the faults of the nth request do not depend on how often it was polled.
    fault_random: Random,
    order_random: Random,
}

impl<S: Storage, C: Clock> Simulated<S, C> {
    /// Wraps `inner`. Modelled time is measured on `clock`, which should be the reader's.
    pub fn new(inner: S, clock: C, seed: u64) -> Self {
        let blank = Request {
            offset: 0,
            buffers: [Buffer::EMPTY; MAX_BUFFERS],
            count: 0,
            tag: 0,
            serial: 0,
            fault: None,
            random: 0,
            due: Duration::ZERO,
            stage: Stage::Waiting,
        };
        Self {
            inner,
            clock,
            model: Cell::new(DeviceModel::INSTANT),
            faults: Cell::new(Faults::NONE),
            reorder: Cell::new(false),
            jitter: Cell::new(Duration::ZERO),
            recovered: Cell::new(0),
            requests: [blank; DEPTH],
            len: 0,
            serial: 0,
            injected: 0,
            channel_free: Duration::ZERO,
            fault_random: Random(seed),
            order_random: Random(!seed),
        }
    }

    /// The wrapped storage.
    pub fn inner(&self) -> &S {
        &self.inner
    }

    /// Sets the timing of later requests. It can only add to the wrapped storage's own.
    pub fn set_model(&self, model: DeviceModel) {
        self.model.set(model);
    }

    /// Sets the faults of later requests.
    pub fn set_faults(&self, faults: Faults) {
        self.faults.set(faults);
    }

    /// Makes requests start and complete in random order, and some polls find nothing. This takes
    /// no time on the clock.
    pub fn set_reorder(&self, reorder: bool) {
        self.reorder.set(reorder);
    }

    /// Adds a random delay of up to `at_most` to each later request.
    pub fn set_jitter(&self, at_most: Duration) {
        self.jitter.set(at_most);
    }

    /// Makes the device healthy: no more faults, and lost and delayed requests go ahead.
    pub fn recover(&self) {
        self.faults.set(Faults::NONE);
        self.recovered.set(self.serial);
    }

    /// The number of faults so far.
    pub fn injected(&self) -> u64 {
        self.injected
    }

    /// When `request` can next move by itself; `None` if it is lost or with the wrapped storage.
    fn due(&self, request: &Request) -> Option<Duration> {
        match (request.stage, request.fault) {
            (Stage::Inside, _) => None,
            (_, Some(Fault::Lost | Fault::Delayed)) if request.serial < self.recovered.get() => {
                Some(Duration::ZERO)
            }
            (Stage::Waiting, Some(Fault::Lost)) => None,
            (Stage::Waiting, Some(Fault::Delayed)) | (Stage::Landed(_), _) => Some(request.due),
            (Stage::Waiting, _) => Some(Duration::ZERO),
        }
    }

    /// Gives the wrapped storage the waiting requests that may start, and takes what it has finished.
    fn advance(&mut self, now: Duration) {
        let inside = self.requests[..self.len].iter().filter(|it| it.stage == Stage::Inside);
        let mut room = self.inner.limits().queue_depth.saturating_sub(inside.count());
        let mut started = false;
        for at in 0..self.len {
            if room == 0 {
                break;
            }
            let request = &self.requests[at];
            if request.stage != Stage::Waiting
                || self.due(request).is_none_or(|due| due > now)
                || (self.reorder.get() && self.order_random.below(2) == 0)
            {
                continue;
            }
            // SAFETY: these are the buffers that our caller lent, or the first whole blocks of them,
            // and our own completion comes only after the wrapped storage's.
            let accepted = unsafe {
                self.inner.submit(request.offset, &request.buffers[..request.count], request.serial)
            };
            self.requests[at].stage = match accepted {
                Ok(()) => Stage::Inside,
                Err(SubmitError::Full) => break,
                Err(SubmitError::Device(error)) => Stage::Landed(Err(error)),
            };
            room -= usize::from(accepted.is_ok());
            started = true;
        }
        if started {
            self.inner.flush();
        }
        while let Some(Completion { tag, mut result }) = self.inner.poll() {
            let Some(request) = self.requests[..self.len].iter_mut().find(|r| r.serial == tag)
            else {
                continue;
            };
            match (request.fault, result) {
                (Some(Fault::FlippedBit), Ok(len @ 1..)) => {
                    if let Some(byte) = request.address((request.random >> 3) as usize % len) {
                        // SAFETY: the byte is in a buffer that the wrapped storage has finished with
                        // and our caller has not got back.
                        unsafe { *byte ^= 1 << (request.random & 7) };
                    }
                }
                (Some(Fault::Misdirected), Ok(_)) => result = Ok(request.len()),
                _ => {}
            }
            request.stage = Stage::Landed(result);
        }
    }

    /// Rewrites a new request as its fault demands.
    fn spoil(&self, request: &mut Request) {
        let (len, alignment) = (request.len(), self.inner.limits().alignment);
        match request.fault {
            Some(Fault::Error) => request.stage = Stage::Landed(Err(DeviceError::Transient(0))),
            Some(Fault::PermanentError) => {
                request.stage = Stage::Landed(Err(DeviceError::Permanent(0)))
            }
            Some(Fault::Untouched) => request.stage = Stage::Landed(Ok(len)),
            Some(Fault::ShortRead) => {
                request.truncate(request.random as usize % len.max(1) / alignment * alignment);
                if request.count == 0 {
                    request.stage = Stage::Landed(Ok(0));
                }
            }
            Some(Fault::Misdirected) => {
                // Whole blocks away where there is room, so that a record can land on its like.
                let (size, step) = (self.inner.size(), alignment.max(4096) as u64);
                let step = if size > 2 * step { step } else { alignment as u64 };
                let blocks = size.div_ceil(step).max(2);
                request.offset =
                    (request.offset + (1 + request.random % (blocks - 1)) * step) % (blocks * step);
                let room = size.saturating_sub(request.offset).next_multiple_of(alignment as u64);
                if room < len as u64 {
                    request.offset =
                        size.saturating_sub(len as u64) / alignment as u64 * alignment as u64;
                }
            }
            Some(Fault::Delayed) => {
                request.due = request.due.saturating_add(self.faults.get().delay)
            }
            Some(Fault::FlippedBit | Fault::Lost) | None => {}
        }
    }
}

// SAFETY: a request's buffers go to the wrapped storage at most once, and its one completion is
// returned only when that has finished with them.
unsafe impl<S: Storage, C: Clock> Storage for Simulated<S, C> {
    fn limits(&self) -> Limits {
        let inner = self.inner.limits();
        Limits { queue_depth: DEPTH, max_buffers: inner.max_buffers.min(MAX_BUFFERS), ..inner }
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn has_changed(&mut self, offset: u64) -> bool {
        self.inner.has_changed(offset)
    }

    unsafe fn submit(
        &mut self,
        offset: u64,
        buffers: &[Buffer],
        tag: u64,
    ) -> Result<(), SubmitError> {
        let model = self.model.get();
        if self.len >= model.queue_depth.clamp(1, DEPTH) {
            return Err(SubmitError::Full);
        }
        let mut request = Request {
            offset,
            buffers: [Buffer::EMPTY; MAX_BUFFERS],
            count: buffers.len(),
            tag,
            serial: self.serial,
            fault: self.faults.get().pick(self.fault_random.fraction()),
            random: self.fault_random.next(),
            due: Duration::ZERO,
            stage: Stage::Waiting,
        };
        request.buffers[..buffers.len()].copy_from_slice(buffers);
        self.channel_free =
            self.channel_free.max(self.clock.now()).saturating_add(model.transfer(request.len()));
        let jitter = self.fault_random.below(self.jitter.get().as_nanos() as u64);
        request.due = self
            .channel_free
            .saturating_add(model.latency)
            .saturating_add(Duration::from_nanos(jitter));
        self.spoil(&mut request);
        self.injected += u64::from(request.fault.is_some());
        self.serial += 1;
        self.requests[self.len] = request;
        self.len += 1;
        Ok(())
    }

    fn poll(&mut self) -> Option<Completion> {
        if self.len == 0 {
            return None;
        }
        let now = self.clock.now();
        self.advance(now);
        let reorder = self.reorder.get();
        if reorder && self.order_random.below(4) == 0 {
            return None;
        }
        let salt = self.order_random.next();
        let ready = self.requests[..self.len].iter().enumerate().filter_map(|(at, request)| {
            let Stage::Landed(result) = request.stage else { return None };
            (self.due(request)? <= now).then_some((at, request.serial, result))
        });
        let rank = |serial| if reorder { Random(serial ^ salt).next() } else { serial };
        let (at, _, result) = ready.min_by_key(|&(_, serial, _)| rank(serial))?;
        let tag = self.requests[at].tag;
        self.len -= 1;
        self.requests[at] = self.requests[self.len];
        Some(Completion { tag, result })
    }

    fn flush(&mut self) {
        self.advance(self.clock.now());
    }

    fn idle(&mut self, at_most: Duration) {
        let requests = &self.requests[..self.len];
        let next = requests.iter().filter_map(|request| self.due(request)).min();
        let wait = next.map_or(at_most, |due| due.saturating_sub(self.clock.now()).min(at_most));
        if wait.is_zero() {
            return;
        }
        if requests.iter().any(|request| request.stage == Stage::Inside) {
            self.inner.idle(wait);
        } else {
            self.clock.sleep(wait);
        }
    }
}

impl<S: fmt::Debug, C> fmt::Debug for Simulated<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulated")
            .field("inner", &self.inner)
            .field("model", &self.model.get())
            .field("faults", &self.faults.get())
            .finish_non_exhaustive()
    }
}

/// The SplitMix64 generator.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        x ^ x >> 31
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound.max(1)
    }

    fn fraction(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 24) as f32
    }
}
