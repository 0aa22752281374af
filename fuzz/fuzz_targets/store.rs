//! Under any order of requests, hints, resizes and faults, a lease holds the storage's bytes for as long
//! as it lives, no slot leaks, and the store works again once the flash does.

#![no_main]

use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use pi2_fuzz::device::{self, Flash, noticeable_faults};
use pi2_fuzz::model::{Random, Ticks};
use pi2_sched::io::{Priority, Reader};
use pi2_sched::store::{Lease, Request, Residency, Store, Strided, Table, TableId};
use pi2_sched::{Error, Inline};

const UNITS: usize = 16;
const BUFFERS: usize = 1 << 15;

#[derive(Arbitrary, Debug)]
struct Case {
    tables: [Description; 2],
    budget: u16,
    seed: u8,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
struct Description {
    residency: u8,
    count: u8,
    /// The offset and size of each part, and the gap between units.
    parts: [(u16, u16, u8); 3],
}

/// Units are a table and a bit for each, or the ends of a run.
#[derive(Arbitrary, Debug)]
enum Step {
    Request(bool, u16),
    Stream(bool, u8, u8),
    Hint(bool, u8, u8),
    Poll(u8),
    Cancel(u8),
    Release(u8),
    Fail([u8; 6]),
    Resize(u8),
    StartWarming,
    Tick,
}

static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random(1);
    (0..1 << 17).map(|_| random.below(256) as u8).collect()
});

impl Description {
    fn parts(&self) -> Vec<Strided> {
        let part = |&(offset, bytes, gap): &(u16, u16, u8)| {
            let bytes = 1 + usize::from(bytes % 3000);
            Strided { offset: offset.into(), bytes, stride: bytes as u64 + u64::from(gap) }
        };
        self.parts[..1 + usize::from(self.count % 3)].iter().map(part).collect()
    }

    fn table(&self) -> Table {
        let residency = match self.residency % 4 {
            0 => Residency::Resident,
            1 => Residency::Recent,
            2 => Residency::Streamed,
            _ => Residency::Frequent { resident_share: f32::from(self.residency / 4) / 63.0 },
        };
        Table::ranges(UNITS, &self.parts(), residency).unwrap()
    }
}

/// A table's parts, and units of it.
type Wanted = (Vec<Strided>, Vec<usize>);

fn check(lease: &Lease, (parts, units): &Wanted) {
    for (index, unit) in units.iter().enumerate() {
        for (part, it) in parts.iter().enumerate() {
            let right = &IMAGE[it.offset as usize + unit * it.stride as usize..][..it.bytes];
            assert!(lease.part(index, part) == Some(right));
        }
    }
}

fn open(case: &Case) -> Store<Reader<Flash, Ticks>> {
    let mut reader = device::reader(&IMAGE, case.seed, BUFFERS);
    reader.set_timeout(Duration::from_millis(20));
    let tables = case.tables.each_ref().map(Description::table);
    Store::with_budget(reader, &tables, 2 * u64::from(case.budget)).unwrap()
}

fn take<T>(all: &mut Vec<T>, index: u8) -> Option<T> {
    (!all.is_empty()).then(|| all.swap_remove(usize::from(index) % all.len()))
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut store = open(&case);
    let mut requests: Vec<(Request, Wanted)> = Vec::new();
    let mut leases: Vec<(Lease, Wanted)> = Vec::new();
    let parts = |table: bool| case.tables[usize::from(table)].parts();
    let run = |ends: [u8; 2]| {
        let [a, b] = ends.map(|end| usize::from(end) % UNITS);
        a.min(b)..a.max(b) + 1
    };
    let expect_failure = |error| assert!(matches!(error, Error::Io(_) | Error::Memory { .. }));

    for step in case.steps.iter().take(32) {
        match *step {
            Step::Request(table, bits) => {
                let units = Vec::from_iter((0..UNITS).filter(|unit| bits >> unit & 1 == 1));
                let request = store.request(TableId(table.into()), units.clone(), Priority::Demand);
                requests.extend(request.unwrap().map(|it| (it, (parts(table), units))));
            }
            Step::Stream(table, a, b) => {
                let request = store.stream(TableId(table.into()), run([a, b])).unwrap();
                requests.extend(request.map(|it| (it, (parts(table), run([a, b]).collect()))));
            }
            Step::Hint(table, a, b) => _ = store.hint(TableId(table.into()), run([a, b])),
            Step::Poll(index) => {
                let Some((mut request, wanted)) = take(&mut requests, index) else { continue };
                match store.poll(&mut request, &Inline) {
                    Poll::Pending => requests.push((request, wanted)),
                    Poll::Ready(Ok(lease)) => {
                        check(&lease, &wanted);
                        leases.push((lease, wanted));
                    }
                    Poll::Ready(Err(error)) => expect_failure(error),
                }
            }
            Step::Cancel(index) => drop(take(&mut requests, index)),
            Step::Release(index) => {
                take(&mut leases, index).iter().for_each(|it| check(&it.0, &it.1))
            }
            Step::Fail(chances) => {
                let chances = chances.map(|chance| f32::from(chance) / 1024.0);
                let faults = noticeable_faults(chances, Duration::from_millis(10));
                store.source().storage().set_faults(faults);
            }
            Step::Resize(share) => _ = store.cache_control().resize(f64::from(share) / 255.0),
            Step::StartWarming => store.start_warming().unwrap_or_else(expect_failure),
            Step::Tick => store.tick(),
        }
    }

    store.source().storage().recover();
    leases.drain(..).for_each(|(lease, wanted)| check(&lease, &wanted));
    requests.clear();
    // Reads that were under way may still fail.
    while store.source().is_busy() {
        store.idle();
        store.pump();
    }
    for table in [false, true] {
        let unit = usize::from(case.seed) % UNITS;
        let mut get = || {
            let request = store.request(TableId(table.into()), [unit], Priority::Demand)?;
            store.wait(request.expect("nothing else is leased"), &Inline)
        };
        // The first may meet a hint that has failed.
        check(&get().or_else(|_| get()).unwrap(), &(parts(table), vec![unit]));
    }
    store.pump();
    assert_eq!(store.slots_in_use(), 0);
    // Dropping does not wait for reads that timed out, so they must come at the first poll.
    store.source().storage().set_reorder(false);
    drop(store);
    pi2_fuzz::memory::assert_all_unmapped();
});
