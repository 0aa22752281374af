//! The reader's rules, one at a time, on a device driven by hand.

use std::time::Duration;

use pi2_io::{Priority::*, *};

use crate::support::*;

const K: u64 = 4096;

fn rig(limits: Limits, capacity: usize) -> (Reader<Device, Virtual>, Device, Vec<u8>) {
    let (data, clock) = (noise(1, 64 * K as usize + 100), Virtual::default());
    let device = Device::new(data.clone(), limits, &clock);
    (reader_on(device.clone(), &clock, capacity), device, data)
}

fn usual() -> (Reader<Device, Virtual>, Device, Vec<u8>) {
    rig(Limits::new(4096, 1 << 16, 8), 1 << 16)
}

fn block(i: u64) -> std::ops::Range<u64> {
    i * K..(i + 1) * K
}

#[test]
fn demands_go_first_and_each_priority_keeps_its_order() {
    let (mut reader, device, _) = usual();
    reader.set_queue_depth(1);
    let ids = [(0, Hint), (2, Hint), (4, Demand), (6, Hint), (8, Demand), (10, Hint)].map(
        |(i, priority)| {
            let id = reader.reserve(block(i)).unwrap();
            reader.fetch(id, block(i), priority);
            id
        },
    );
    reader.promote(ids[3]);
    reader.release(ids[1]);
    reader.wait(ids[5]).unwrap();
    assert_eq!(device.state().log, [4, 8, 6, 0, 10].map(block));
    assert_eq!((reader.counters().requests, reader.counters().bytes), (5, 5 * K));
}

#[test]
fn long_reads_are_split_and_the_end_may_be_unaligned() {
    let (mut reader, device, data) = rig(Limits::new(4096, 3 * 4096 + 5, 2), 1 << 16);
    let range = 58 * K + 1..64 * K + 100;
    let id = demand(&mut reader, range.clone());
    assert_eq!(reader.wait(id).unwrap(), part(&data, &range));
    assert_eq!(device.state().log, [58 * K..61 * K, 61 * K..64 * K, 64 * K..65 * K]);
    assert_eq!(reader.counters().retries, 0);
}

#[test]
fn a_head_is_read_before_its_tail_and_stays_in_place() {
    let (mut reader, device, data) = usual();
    let range = 2 * K..2 * K + 6928;
    let id = reader.reserve(range.clone()).unwrap();
    assert_eq!((reader.status(id), reader.bytes(id)), (Status::Pending, None));
    assert_eq!(reader.wait(id), Err(Error::NoSuchRead));
    reader.fetch(id, block(2), Demand);
    assert!(reader.wait(id).unwrap().starts_with(part(&data, &block(2))));
    let ptr = reader.as_ptr(id).unwrap();
    reader.fetch(id, 3 * K..range.end, Demand);
    assert_eq!((reader.status(id), reader.bytes(id)), (Status::Pending, None));
    assert_eq!(reader.wait(id).unwrap(), part(&data, &range));
    assert_eq!(reader.bytes(id).unwrap().as_ptr(), ptr);
    assert_eq!(device.state().log, [2, 3].map(block));
}

#[test]
fn a_fetch_during_another_waits_for_both() {
    let (mut reader, device, data) = usual();
    device.state().hold = true;
    let id = reader.reserve(0..2 * K).unwrap();
    reader.fetch(id, block(0), Hint);
    reader.pump();
    reader.fetch(id, block(1), Demand);
    device.complete(1);
    assert!(!reader.pump());
    device.complete(1);
    assert!(reader.pump());
    assert_eq!(reader.bytes(id).unwrap(), part(&data, &(0..2 * K)));
}

#[test]
fn neighbours_are_merged_and_a_bad_block_fails_only_its_own_read() {
    let (mut reader, device, data) =
        rig(Limits::new(4096, 1 << 16, 8).with_max_buffers(2), 1 << 16);
    // In memory 10 and 11 are adjacent, and 12 and 13 each lie apart.
    let ids = [13, 12, 10, 11].map(|i| (i, reader.reserve(block(i)).unwrap()));
    let fetch_all = |reader: &mut Reader<_, _>| {
        [2, 3, 1, 0].map(|at| reader.fetch(ids[at].1, block(ids[at].0), Demand))
    };
    fetch_all(&mut reader);
    ids.iter().for_each(|&(i, id)| assert_eq!(reader.wait(id).unwrap(), part(&data, &block(i))));
    assert_eq!(device.state().log, [10 * K..13 * K, block(13)]);

    device.state().bad = Some(11 * K + 7);
    fetch_all(&mut reader);
    let bad = Error::Device { offset: 11 * K, error: DeviceError::Transient(5) };
    assert_eq!(ids.map(|(_, id)| reader.wait(id).err()), [None, None, None, Some(bad)]);
    assert_eq!(device.state().log.iter().filter(|&range| *range == block(11)).count(), 4);
}

#[test]
fn refusals_are_retried_unless_permanent() {
    let (mut reader, device, _) = usual();
    let [transient, permanent] = [DeviceError::Transient(1), DeviceError::Permanent(2)];
    device.state().refusals.extend([
        SubmitError::Full,
        transient.into(),
        SubmitError::Full,
        transient.into(),
    ]);
    let id = demand(&mut reader, block(1));
    assert!(reader.wait(id).is_ok());
    device.state().refusals.push_back(permanent.into());
    reader.fetch(id, block(1), Demand);
    assert_eq!(reader.wait(id), Err(Error::Device { offset: K, error: permanent }));
}

#[test]
fn space_is_freed_by_a_release_once_the_device_is_done() {
    let (mut reader, device, _) = rig(Limits::new(4096, 4096, 1), 8192);
    device.state().hold = true;
    let id = demand(&mut reader, 0..2 * K);
    reader.pump();
    assert_eq!(reader.status(id), Status::Pending);
    reader.release(id);
    assert_eq!((reader.reserve(0..1), reader.is_busy()), (None, true));
    device.complete(1);
    assert!(reader.pump() && reader.is_empty());
    assert_eq!(device.state().log.len(), 1, "the second half was cancelled");
}

#[test]
fn a_stale_id_does_not_touch_its_successor() {
    let (mut reader, _, _) = usual();
    let stale = demand(&mut reader, block(0));
    reader.release(stale);
    reader.set_capacity(8192).unwrap();
    let live = demand(&mut reader, block(1));
    reader.wait(live).unwrap();
    reader.fetch(stale, block(1), Demand);
    reader.promote(stale);
    reader.release(stale);
    assert_eq!(
        (reader.status(stale), reader.as_ptr(stale)),
        (Status::Failed(Error::NoSuchRead), None)
    );
    assert_eq!(reader.status(live), Status::Ready);
    assert_eq!((reader.set_capacity(1 << 20), reader.capacity()), (Err(Error::Busy), 8192));
    reader.release(live);
    assert!(reader.is_empty());
}

#[test]
fn a_lost_read_times_out_and_its_buffer_is_quarantined() {
    let (mut reader, device, data) = rig(Limits::new(4096, 4096, 1), 8192);
    device.state().hold = true;
    let lost = demand(&mut reader, block(1));
    assert_eq!(reader.wait(lost), Err(Error::TimedOut { offset: K }));
    assert!((1000..1020).contains(&reader.now().as_millis()));
    reader.fetch(lost, block(1), Demand);
    assert_eq!(reader.status(lost), Status::Failed(Error::TimedOut { offset: K }));
    reader.release(lost);
    assert_eq!((reader.available(), reader.is_busy()), (4096, false));
    assert_eq!(reader.set_capacity(4096), Err(Error::Busy));

    // The lost request fills the device's queue, so this one cannot even start.
    let starved = demand(&mut reader, block(2));
    assert_eq!(reader.wait(starved), Err(Error::TimedOut { offset: 2 * K }));

    device.state().hold = false;
    reader.fetch(starved, block(2), Demand);
    assert_eq!(reader.wait(starved).unwrap(), part(&data, &block(2)));
    assert_eq!((reader.available(), reader.counters().timeouts), (4096, 1));
}

#[test]
fn a_pause_of_the_caller_is_not_a_time_out() {
    let clock = Virtual::default();
    let device = Device::new(noise(1, 8192), Limits::new(4096, 4096, 1), &clock);
    let mut reader = reader_on(device.clone(), &clock, 8192);
    device.state().hold = true;
    let id = demand(&mut reader, 0..2 * K);
    reader.pump();
    device.state().hold = false;
    clock.sleep(Duration::from_secs(100));
    assert!(reader.wait(id).is_ok());
}

#[test]
fn dropping_leaks_buffers_that_the_device_still_has() {
    let (mut reader, device, data) = usual();
    device.state().hold = true;
    let id = demand(&mut reader, block(3));
    reader.pump();
    let ptr = reader.as_ptr(id).unwrap();
    drop(reader);
    // This would fault if the buffers had been unmapped.
    device.complete(1);
    // SAFETY: the buffers were leaked, and the device has finished.
    assert_eq!(unsafe { std::slice::from_raw_parts(ptr, 4096) }, part(&data, &block(3)));
}

#[test]
fn bad_ranges_fail_without_reaching_the_device() {
    let (mut reader, device, _) = usual();
    for (reserved, fetched) in [
        (block(1), 0..K + 1),
        (block(1), K..2 * K + 1),
        (block(64), block(64)),
        (u64::MAX - 9..u64::MAX, u64::MAX - 9..u64::MAX),
    ] {
        let id = reader.reserve(reserved.clone()).unwrap();
        reader.fetch(id, fetched, Demand);
        assert_eq!(reader.wait(id), Err(Error::OutOfRange { offset: reserved.start }));
    }
    assert_eq!((reader.reserve(1..u64::MAX), reader.cost(1..u64::MAX)), (None, usize::MAX));
    assert!(device.state().log.is_empty());
}

#[test]
fn static_memory_of_any_alignment_works_and_too_little_is_named() {
    let new = |skew: usize, buffers: usize, bookkeeping: usize| {
        let region = |len: usize| Region::from(&mut vec![0xAA; skew + len].leak()[skew..]);
        Reader::new(
            SliceStorage::new([5; 999]),
            || Duration::ZERO,
            region(buffers),
            region(bookkeeping),
        )
    };
    for skew in 0..16 {
        let mut reader = new(skew, 1024 + 127, bookkeeping_bytes(1024, 1)).unwrap();
        let id = demand(&mut reader, 3..999);
        assert_eq!(reader.wait(id).unwrap(), [5; 996]);
        assert_eq!(reader.as_ptr(id).unwrap().addr() % 128, 3);
    }
    assert!(matches!(new(0, 511, 4096), Err(Error::TooSmall { given: 511, .. })));
    assert!(matches!(new(0, 4096, 100), Err(Error::TooSmall { given: 100, .. })));
    for limits in [Limits::new(3, 4096, 1), Limits::new(4096, 512, 1), Limits::new(1, 1, 0)] {
        let device = Device::new(Vec::new(), limits, &Virtual::default());
        assert!(matches!(Reader::with_capacity(device, 4096), Err(Error::Invalid(_))));
    }
}
