//! Data, clocks, and a device that the test drives by hand.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::{io::Cursor, ops::Range, rc::Rc, time::Duration};

use pi2_io::*;

/// Repeatable bytes in which no stretch looks like another.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..len).map(|_| next()).collect()
}

pub fn part<'a>(data: &'a [u8], range: &Range<u64>) -> &'a [u8] {
    &data[range.start as usize..range.end as usize]
}

/// A folder on the build's disk: the system's own may be in memory, without direct reads.
pub fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A clock that moves only when slept on.
#[derive(Clone, Debug, Default)]
pub struct Virtual(Rc<Cell<Duration>>);

impl Clock for Virtual {
    fn now(&self) -> Duration {
        self.0.get()
    }

    fn sleep(&self, time: Duration) {
        self.0.set(self.0.get() + time);
    }
}

pub fn reader_on<S: Storage>(storage: S, clock: &Virtual, bytes: usize) -> Reader<S, Virtual> {
    let bookkeeping = Region::map(bookkeeping_bytes(bytes, storage.limits().alignment)).unwrap();
    let mut reader =
        Reader::new(storage, clock.clone(), Region::map(bytes).unwrap(), bookkeeping).unwrap();
    reader.set_timeout(Duration::from_secs(1));
    reader
}

pub fn demand<S: Storage, C: Clock>(reader: &mut Reader<S, C>, range: Range<u64>) -> ReadId {
    let id = reader.reserve(range.clone()).expect("room");
    reader.fetch(id, range, Priority::Demand);
    id
}

pub fn image(id: u64, fill: impl FnOnce(&mut PackWriter<Cursor<Vec<u8>>>)) -> Vec<u8> {
    let mut writer = PackWriter::new(Cursor::new(Vec::new()), id);
    fill(&mut writer);
    writer.finish().unwrap().into_inner()
}

/// Adds a table whose record `i` is `noise(i, bytes)`.
pub fn add_table(
    writer: &mut PackWriter<Cursor<Vec<u8>>>,
    tag: Tag,
    count: usize,
    bytes: usize,
    head: usize,
) {
    let mut table = writer.records(tag, 0, bytes, head).unwrap();
    (0..count).for_each(|i| table.push(&noise(i as u64, bytes)).unwrap());
    table.finish().unwrap();
}

pub fn open(image: &[u8], buffers: usize) -> Result<Pack<SliceStorage<&[u8]>>, Error> {
    Pack::open(Reader::with_capacity(SliceStorage::new(image), buffers)?)
}

/// Checks every request against the contract, and completes at once unless told to hold.
#[derive(Clone)]
pub struct Device(Rc<RefCell<DeviceState>>);

pub struct DeviceState {
    pub data: Vec<u8>,
    limits: Limits,
    clock: Virtual,
    pub hold: bool,
    /// Errors for the next calls of `submit`.
    pub refusals: VecDeque<SubmitError>,
    /// Requests that include this offset fail.
    pub bad: Option<u64>,
    /// Every request accepted.
    pub log: Vec<Range<u64>>,
    pub held: VecDeque<(u64, Vec<Buffer>, u64)>,
    done: VecDeque<Completion>,
}

impl Device {
    pub fn new(data: Vec<u8>, limits: Limits, clock: &Virtual) -> Self {
        let (hold, refusals, bad, log, held, done) = Default::default();
        let clock = clock.clone();
        Self(Rc::new(RefCell::new(DeviceState {
            data,
            limits,
            clock,
            hold,
            refusals,
            bad,
            log,
            held,
            done,
        })))
    }

    pub fn state(&self) -> std::cell::RefMut<'_, DeviceState> {
        self.0.borrow_mut()
    }

    /// Performs the oldest `count` held requests, or all there are.
    pub fn complete(&self, count: usize) {
        let state = &mut *self.state();
        for (offset, buffers, tag) in state.held.drain(..count.min(state.held.len())) {
            let mut at = (offset as usize).min(state.data.len());
            for buffer in buffers {
                let len = buffer.len.min(state.data.len() - at);
                // SAFETY: the buffer is lent to us until the completion is polled.
                unsafe { buffer.ptr.copy_from(state.data[at..].as_ptr(), len) };
                at += len;
            }
            let failed = state.bad.is_some_and(|bad| (offset..at as u64).contains(&bad));
            let result = if failed {
                Err(DeviceError::Transient(5))
            } else {
                Ok(at.saturating_sub(offset as usize))
            };
            state.done.push_back(Completion { tag, result });
        }
    }
}

// SAFETY: `complete` writes a request's buffers and then queues its one completion.
unsafe impl Storage for Device {
    fn limits(&self) -> Limits {
        self.state().limits
    }

    fn size(&self) -> u64 {
        self.state().data.len() as u64
    }

    unsafe fn submit(
        &mut self,
        offset: u64,
        buffers: &[Buffer],
        tag: u64,
    ) -> Result<(), SubmitError> {
        let mut state = self.state();
        let Limits { alignment, max_transfer, queue_depth, max_buffers, .. } = state.limits;
        assert!(state.held.len() + state.done.len() < queue_depth);
        state.refusals.pop_front().map_or(Ok(()), Err)?;
        let len: usize = buffers.iter().map(|buffer| buffer.len).sum();
        assert!((1..=max_buffers).contains(&buffers.len()) && (1..=max_transfer).contains(&len));
        assert_eq!(offset % alignment as u64, 0);
        for new in buffers {
            assert_eq!((new.ptr.addr() % alignment, new.len % alignment), (0, 0));
            for old in state.held.iter().flat_map(|(_, buffers, _)| buffers) {
                let apart = new.ptr.addr() + new.len <= old.ptr.addr()
                    || old.ptr.addr() + old.len <= new.ptr.addr();
                assert!(apart, "two requests share memory");
            }
        }
        state.log.push(offset..offset + len as u64);
        state.held.push_back((offset, buffers.to_vec(), tag));
        Ok(())
    }

    fn poll(&mut self) -> Option<Completion> {
        if !self.state().hold {
            self.complete(1);
        }
        self.state().done.pop_front()
    }

    fn idle(&mut self, at_most: Duration) {
        let state = self.state();
        if state.done.is_empty() && (state.hold || state.held.is_empty()) {
            state.clock.sleep(at_most);
        }
    }
}
