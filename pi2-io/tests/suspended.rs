//! Reading across a real suspension. It stops the whole process, so it has a binary of its own.
#![cfg(unix)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::{collections::VecDeque, process::Command, sync::Barrier, thread, time::Duration};

use pi2_io::*;

const READ: u64 = 64 << 10;
const READS: u64 = 64;
const TIMEOUT: Duration = Duration::from_secs(4);

/// Keeps the queue full until `done`. Every byte of read `i` is `i`.
fn read_until(storage: FileStorage, started: &Barrier, done: &AtomicBool) -> Result<(), Error> {
    let mut reader = Reader::with_capacity(storage, (READS * READ) as usize).unwrap();
    reader.set_timeout(TIMEOUT);
    let mut reads = VecDeque::new();
    started.wait();
    // With gaps, so that no reads are merged.
    for i in (0..READS).step_by(2).cycle() {
        let range = i * READ..(i + 1) * READ;
        let id = reader.reserve(range.clone()).unwrap();
        reader.fetch(id, range, Priority::Demand);
        reads.push_back((id, i as u8));
        if reads.len() as u64 == READS {
            let (id, byte) = reads.pop_front().unwrap();
            assert_eq!(reader.wait(id)?.last(), Some(&byte));
            reader.release(id);
        }
        if done.load(Ordering::Relaxed) {
            break;
        }
    }
    reads.into_iter().try_for_each(|(id, _)| reader.wait(id).map(drop))
}

#[test]
fn every_backend_outlasts_a_stop_longer_than_the_time_out() {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let data: Vec<_> = (0..READS * READ).map(|at| (at / READ) as u8).collect();
    std::fs::write(file.path(), data).unwrap();
    // The conformance suite checks that a back end is refused only where the system lacks it.
    let open = |&backend| FileStorage::open(file.path(), backend).ok();
    let storages: Vec<_> = Backend::ALL[1..].iter().filter_map(open).collect();
    assert_eq!(storages.last().map(FileStorage::backend), Some(Backend::Buffered));

    let (started, done) = (&Barrier::new(storages.len() + 1), &AtomicBool::new(false));
    thread::scope(|scope| {
        let readers: Vec<_> = storages
            .into_iter()
            .map(|it| (it.backend(), scope.spawn(move || read_until(it, started, done))))
            .collect();
        started.wait();
        let (pid, seconds) = (std::process::id(), TIMEOUT.as_secs() + 1);
        let script = format!("sleep 1; kill -STOP {pid} && sleep {seconds} && kill -CONT {pid}");
        let stopped = Command::new("sh").args(["-c", &script]).status();
        done.store(true, Ordering::Relaxed);
        assert!(stopped.unwrap().success());
        for (backend, reader) in readers {
            assert_eq!(reader.join().unwrap(), Ok(()), "{backend}");
        }
    });
}
