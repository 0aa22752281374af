//! Which time counts against a device.

use std::time::Duration;

use pi2_io::*;

use crate::support::*;

/// The time-out is one second.
const PAUSE: Duration = Duration::from_secs(3600);

/// A reader with room for one read, over a device that holds every request.
fn held() -> (Reader<Device, Virtual>, Device, Virtual) {
    let clock = Virtual::default();
    let device = Device::new(noise(1, 8192), Limits::new(4096, 4096, 1), &clock);
    device.state().hold = true;
    (reader_on(device.clone(), &clock, 4096), device, clock)
}

#[test]
fn a_read_that_was_suspended_with_the_process_completes() {
    let (mut reader, device, clock) = held();
    let id = demand(&mut reader, 0..4096);
    for _ in 0..5 {
        reader.pump();
        clock.sleep(PAUSE);
    }
    reader.pump();
    device.state().hold = false;
    assert!(reader.wait(id).is_ok());
    assert_eq!(reader.counters().timeouts, 0);
}

#[test]
fn a_pause_does_not_count_against_a_full_device() {
    // The second case waits to be retried.
    for first in [SubmitError::Full, DeviceError::Transient(1).into()] {
        let (mut reader, device, clock) = held();
        device.state().hold = false;
        device.state().refusals.extend([first, SubmitError::Full, SubmitError::Full]);
        let id = demand(&mut reader, 0..4096);
        reader.pump();
        clock.sleep(PAUSE);
        assert!(reader.wait(id).is_ok(), "{first}");
    }
}

#[test]
fn a_pause_does_not_end_the_wait_for_a_quarantined_buffer() {
    let (mut reader, _device, clock) = held();
    let id = demand(&mut reader, 0..4096);
    assert_eq!(reader.wait(id), Err(Error::TimedOut { offset: 0 }));
    reader.release(id);
    assert_eq!(reader.expect_room(), Ok(()));
    clock.sleep(PAUSE);
    let resumed = clock.now();
    while reader.expect_room().is_ok() {
        reader.idle();
    }
    assert!((900..1020).contains(&(clock.now() - resumed).as_millis()));
}

#[test]
fn a_dead_device_times_out_however_rarely_the_clock_moves_or_is_read() {
    // Several pumps at one reading are what a coarse clock gives.
    for (pumps, accepts) in [(1, true), (1, false), (50, true), (50, false)] {
        let (mut reader, device, clock) = held();
        if !accepts {
            device.state().refusals.extend([SubmitError::Full; 2000]);
        }
        let id = demand(&mut reader, 0..4096);
        for _ in 0..18 {
            assert_eq!(reader.status(id), Status::Pending);
            (0..pumps).for_each(|_| _ = reader.pump());
            clock.sleep(PAUSE);
        }
        assert_eq!(reader.status(id), Status::Failed(Error::TimedOut { offset: 0 }));
    }
}

#[test]
fn short_time_outs_are_kept() {
    for timeout in [0, 5, 1_000_000].map(Duration::from_nanos) {
        let (mut reader, _device, clock) = held();
        reader.set_timeout(timeout);
        let id = demand(&mut reader, 0..4096);
        assert_eq!(reader.wait(id), Err(Error::TimedOut { offset: 0 }));
        assert!(clock.now() <= 2 * timeout + Duration::from_nanos(1), "{timeout:?}");
    }
}
