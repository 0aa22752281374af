//! The weight store, as an engine with its own kernels calls it.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pi2_sched::io::*;
use pi2_sched::store::*;
use pi2_sched::{Error, Inline};

type Time = Box<dyn Fn() -> Duration + Send>;
type Flash = Reader<Simulated<SliceStorage<Arc<[u8]>>, Time>, Time>;

const EVERY_RESIDENCY: [Residency; 5] = [
    Residency::Resident,
    Residency::Frequent { resident_share: 0.0 },
    Residency::Frequent { resident_share: 0.5 },
    Residency::Recent,
    Residency::Streamed,
];

fn noise(len: usize) -> Arc<[u8]> {
    (0..len as u64)
        .map(|at| (at.wrapping_mul(at).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
        .collect()
}

/// A device that completes reads in any order, on a clock that moves whenever it is read.
fn flash(image: Arc<[u8]>, buffers: usize, seed: u64) -> Flash {
    let ticks = Arc::new(AtomicU64::new(0));
    let clock = || -> Time {
        let ticks = ticks.clone();
        Box::new(move || Duration::from_micros(ticks.fetch_add(50, Relaxed)))
    };
    let device = Simulated::new(SliceStorage::new(image), clock(), seed);
    device.set_reorder(true);
    device.set_jitter(Duration::from_micros(500));
    let bookkeeping = Region::map(bookkeeping_bytes(buffers, 1)).unwrap();
    Reader::new(device, clock(), Region::map(buffers).unwrap(), bookkeeping).unwrap()
}

fn get<R: Source>(store: &mut Store<R>, table: u32, units: &[usize]) -> Result<Lease, Error> {
    let request = store.request(TableId(table), units.iter().copied(), Priority::Demand)?;
    store.wait(request.expect("nothing else is leased"), &Inline)
}

fn strided(offset: u64, bytes: usize) -> Strided {
    Strided { offset, bytes, stride: bytes as u64 + 3 }
}

#[test]
fn every_residency_and_budget_lends_the_bytes_of_the_storage() {
    let (image, units) = (noise(400_000), 100);
    let shapes = [
        &[strided(7, 333)][..],
        &[strided(40_001, 900), strided(300_000, 17), strided(140_000, 1500)],
    ];
    for (seed, residency) in (0..).zip(EVERY_RESIDENCY) {
        for (budget, mapped) in [(0, true), (90_000, true), (90_000, false), (1 << 20, true)] {
            let tables = shapes.map(|parts| Table::ranges(units, parts, residency).unwrap());
            let reader = flash(image.clone(), 1 << 19, seed);
            let mut store = match mapped {
                true => Store::with_budget(reader, &tables, budget).unwrap(),
                false => Store::new(reader, &tables, vec![0xFF; 700_000].leak().into()).unwrap(),
            };
            store.warm().unwrap();
            for turn in 0..60 {
                let (table, first) = (turn % 2, turn * turn % 23);
                let (run, id) = (first..first + 70, TableId(table as u32));
                let mut wanted = Vec::from_iter(run.clone().step_by(4 + turn % 9));
                if turn % 3 == 0 {
                    store.hint(id, if turn % 5 == 0 { run.clone() } else { first..first + 1 });
                }
                let lease = if turn % 5 == 0 {
                    wanted = run.clone().collect();
                    let request = store.stream(id, run).unwrap().unwrap();
                    store.wait(request, &Inline).unwrap()
                } else {
                    get(&mut store, id.0, &wanted).unwrap()
                };
                for (index, unit) in wanted.iter().enumerate() {
                    for (part, it) in shapes[table].iter().enumerate() {
                        let expected =
                            &image[it.offset as usize + unit * it.stride as usize..][..it.bytes];
                        assert!(
                            lease.part(index, part) == Some(expected),
                            "{residency:?} {budget} {turn}"
                        );
                    }
                }
                assert_eq!(
                    (lease.get(wanted.len()), lease.part(0, shapes[table].len())),
                    (None, None)
                );
                let all_kept =
                    budget == 1 << 20 && residency != Residency::Streamed && turn % 5 > 0;
                assert!(!all_kept || lease.misses() == 0);
            }
            store.pump();
            assert_eq!(store.slots_in_use(), 0);
        }
    }
}

#[test]
fn tables_of_different_sizes_share_a_budget_without_rounding_up() {
    let sizes = [100, 10_000];
    let tables = sizes.map(|bytes| {
        Table::ranges(64, &[strided(0, bytes)], Residency::Frequent { resident_share: 0.0 })
            .unwrap()
    });
    let kept = |tables: &[Table; 2]| {
        let mut store =
            Store::with_budget(flash(noise(700_000), 1 << 19, 0), tables, 32 * 10_100).unwrap();
        store.warm().unwrap();
        [0, 1].map(|table| (0..64).filter(|&unit| store.contains(TableId(table), unit)).count())
    };
    assert_eq!(kept(&tables), [32, 32]);
    assert_eq!(kept(&[tables[0], tables[1].usage(0.1)]), [64, 31]);
}

#[test]
fn a_unit_may_lie_in_several_files() {
    let (folder, image) =
        (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), noise(50_000));
    let files = [("up", &image[..20_005]), ("down", &image[20_005..])];
    let paths = files.map(|(name, _)| folder.path().join(name));
    paths.iter().zip(files).for_each(|(path, file)| std::fs::write(path, file.1).unwrap());
    let chain = Chain::open(&paths, Backend::Auto).unwrap();
    let parts = [
        strided(chain.range(0).unwrap().start + 8, 4997),
        strided(chain.range(1).unwrap().start, 7000),
    ];
    let table = Table::ranges(4, &parts, Residency::Recent).unwrap();
    let reader = Reader::with_capacity(chain, 1 << 16).unwrap();
    let mut store = Store::with_budget(reader, &[table], 20_000).unwrap();
    let lease = get(&mut store, 0, &[0, 3]).unwrap();
    assert!(lease.part(1, 0) == Some(&files[0].1[15_008..]));
    assert!(lease.part(1, 1) == Some(&files[1].1[21_009..][..7000]));
}

#[test]
fn more_sizes_than_classes_still_work() {
    let image = noise(10_000);
    let tables = Vec::from_iter(
        (1..20).map(|n| Table::ranges(4, &[strided(0, 100 * n)], Residency::Recent).unwrap()),
    );
    let mut store = Store::with_budget(flash(image.clone(), 8192, 0), &tables, u64::MAX).unwrap();
    for misses in [1, 0] {
        for n in 1..20 {
            let lease = get(&mut store, n as u32 - 1, &[1]).unwrap();
            assert!(lease[0] == image[100 * n + 3..][..100 * n] && lease.misses() == misses);
        }
    }
}

#[test]
fn records_are_verified_and_a_failed_request_leaves_the_store_usable() {
    let mut writer = PackWriter::new(Cursor::new(vec![]), 1);
    let mut rows = writer.records(Tag(*b"rows"), 0, 3000, 3000).unwrap();
    (0..20).for_each(|row| rows.push(&[row; 3000]).unwrap());
    rows.finish().unwrap();
    let image: Arc<[u8]> = writer.finish().unwrap().into_inner().into();
    let (mut failed, mut survived) = (0, 0);
    for (seed, residency) in (0..100).zip(EVERY_RESIDENCY.into_iter().cycle()) {
        let mut pack = Pack::open(flash(image.clone(), 1 << 16, seed)).unwrap();
        pack.reader_mut().set_timeout(Duration::from_millis(20));
        let table = Table::records(pack.records(Tag(*b"rows"), 0).unwrap().unwrap(), residency);
        let mut store = Store::with_budget(pack, &[table], 20_000).unwrap();
        let mut faults = Faults::transient(0.1);
        (faults.lost, faults.permanent_error) = (0.03, 0.03);
        store.source().reader().storage().set_faults(faults);
        for turn in 0..20 {
            if turn == 15 {
                store.source().reader().storage().recover();
            }
            let wanted = [turn % 7, 10 + turn % 3];
            store.hint(TableId(0), wanted[1]..wanted[1] + 1);
            match get(&mut store, 0, &wanted) {
                Ok(lease) => {
                    assert!((0..2).all(|index| lease[index] == [wanted[index] as u8; 3000]));
                    survived += 1;
                }
                Err(Error::Io(_)) if turn < 15 => failed += 1,
                Err(error) => panic!("seed {seed}: {error}"),
            }
        }
    }
    assert!(failed > 50 && survived > 1000, "{failed} {survived}");
}

#[test]
fn wrong_tables_and_requests_are_refused() {
    let image = noise(100_000);
    for parts in [&[][..], &[strided(0, 0)], &[strided(0, 1); 4], &[strided(u64::MAX - 9, 8)]] {
        assert!(Table::ranges(2, parts, Residency::Recent).is_err());
    }
    let table = |units| Table::ranges(units, &[strided(0, 997)], Residency::Streamed).unwrap();
    assert!(Store::with_budget(flash(image.clone(), 8192, 0), &[table(101)], 0).is_err());
    let small = Store::new(flash(image.clone(), 8192, 0), &[table(100)], Region::map(100).unwrap());
    assert!(matches!(small, Err(Error::Memory { .. })));

    let [mut store, mut other] = [0, 1].map(|seed| {
        Store::with_budget(flash(image.clone(), 8192, seed), &[table(100)], 0).unwrap()
    });
    for (table, units) in [
        (1, vec![0]),
        (0, vec![100]),
        (0, vec![usize::MAX]),
        (0, vec![5, 5]),
        (0, Vec::from_iter(0..65)),
    ] {
        assert!(matches!(get(&mut store, table, &units), Err(Error::Invalid(_))), "{units:?}");
    }
    assert!(matches!(get(&mut store, 0, &Vec::from_iter(0..20)), Err(Error::Memory { .. })));
    let request = store.request(TableId(0), [1], Priority::Demand).unwrap().unwrap();
    assert!(matches!(other.wait(request, &Inline), Err(Error::Invalid(_))));

    let first = get(&mut store, 0, &[0, 1, 2, 3, 4]).unwrap();
    assert_eq!(
        get(&mut store, 0, &[5, 6, 7, 8, 9]).unwrap_err(),
        pi2_sched::io::Error::Busy.into()
    );
    assert!(store.source_mut().is_none());
    drop(first);
    assert!(get(&mut store, 0, &[5, 6, 7, 8, 9]).is_ok());
}

#[test]
fn a_lease_outlives_its_store_and_crosses_threads() {
    let image = noise(100_000);
    for budget in [0, 100_000] {
        let table = Table::ranges(9, &[strided(0, 9000)], Residency::Recent).unwrap();
        let mut store =
            Store::with_budget(flash(image.clone(), 1 << 16, 0), &[table], budget).unwrap();
        let lease = get(&mut store, 0, &[0]).unwrap();
        store.cache_control().resize(0.0);
        drop(store);
        assert!(std::thread::spawn(move || lease[0].to_vec()).join().unwrap() == image[..9000]);
    }
}

#[test]
fn hints_survive_whatever_the_caller_does_to_the_reader() {
    let image = noise(100_000);
    for (budget, replace) in [(0, false), (0, true), (100_000, false), (100_000, true)] {
        let table = Table::ranges(9, &[strided(0, 9000)], Residency::Recent).unwrap();
        let mut store =
            Store::with_budget(flash(image.clone(), 1 << 16, 0), &[table], budget).unwrap();
        assert!(store.hint(TableId(0), 0..1));
        let reader = store.source_mut().unwrap();
        let old = replace.then(|| std::mem::replace(reader, flash(image.clone(), 1 << 16, 1)));
        reader.release_all();
        assert!(get(&mut store, 0, &[0]).unwrap()[0] == image[..9000]);
        drop(store);
        // Its read lands in memory that the store has therefore kept.
        old.into_iter().for_each(|mut old| {
            while old.is_busy() {
                old.pump();
            }
        });
    }
}

#[test]
fn hints_make_way_for_a_request_while_a_lease_is_held() {
    let image = noise(100_000);
    let table = Table::ranges(90, &[strided(0, 1021)], Residency::Streamed).unwrap();
    let mut store = Store::with_budget(flash(image.clone(), 16 << 10, 0), &[table], 0).unwrap();
    let request = store.request(TableId(0), [0], Priority::Hint).unwrap().unwrap();
    let held = store.wait(request, &Inline).unwrap();
    assert!(!(50..90).all(|unit| store.hint(TableId(0), unit..unit + 1)));
    assert!(get(&mut store, 0, &[1, 2, 3, 4, 5]).unwrap()[4] == image[5 * 1024..][..1021]);
    assert!(held[0] == image[..1021]);
}

#[test]
fn another_reader_or_other_buffers_leave_the_cache_right() {
    let (image, file) =
        (noise(100_000), tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    std::fs::write(&file, &image).unwrap();
    let reader = |storage: Box<dyn Storage>| Reader::with_capacity(storage, 1 << 16).unwrap();
    let table = Table::ranges(9, &[strided(0, 9000)], Residency::Recent).unwrap();
    let mut store =
        Store::with_budget(reader(Box::new(SliceStorage::new(image.clone()))), &[table], 100_000)
            .unwrap();
    for unit in [1, 2] {
        if unit == 1 {
            assert!(store.hint(TableId(0), 1..2));
            store.source_mut().unwrap().release_all();
            store.source_mut().unwrap().set_capacity(1 << 17).unwrap();
        } else {
            // Its alignment is larger.
            *store.source_mut().unwrap() =
                reader(Box::new(FileStorage::open(&file, Backend::Auto).unwrap()));
        }
        for misses in [1, 0] {
            let lease = get(&mut store, 0, &[unit]).unwrap();
            assert!(lease[0] == image[9003 * unit..][..9000] && lease.misses() == misses, "{unit}");
        }
    }
}

#[test]
fn leases_point_straight_at_a_storage_that_lends() {
    let (image, parts): (&[u8], _) =
        (noise(100_000).to_vec().leak(), [strided(7, 333), strided(40_001, 500)]);
    for residency in EVERY_RESIDENCY {
        let table = Table::ranges(100, &parts, residency).unwrap();
        let mut store = Store::with_budget(Reader::mapped(image, StdClock), &[table], 0).unwrap();
        assert!(store.hint(TableId(0), 3..90) && store.contains(TableId(0), 99));
        let mut stream = |units| {
            let request = store.stream(TableId(0), units).unwrap().unwrap();
            store.wait(request, &Inline).unwrap()
        };
        let (run, empty) = (stream(20..100), stream(5..5));
        let some = get(&mut store, 0, &[0, 99]).unwrap();
        assert_eq!((empty.get(0), run.get(80), run.misses(), some.misses()), (None, None, 0, 0));
        assert_eq!(store.source().counters(), Counters::default());
        for (lease, index, unit) in [(&run, 0, 20), (&run, 79, 99), (&some, 0, 0), (&some, 1, 99)] {
            for (part, it) in parts.iter().enumerate() {
                let expected = &image[(it.offset + unit * it.stride) as usize..][..it.bytes];
                assert!(std::ptr::eq(lease.part(index, part).unwrap(), expected));
            }
        }
    }
}

#[test]
fn a_request_takes_the_room_of_background_warming() {
    let image = noise(100_000);
    let tables = [
        Table::ranges(4, &[strided(0, 10), strided(50_000, 10)], Residency::Recent).unwrap(),
        Table::ranges(4, &[strided(20_000, 10)], Residency::Streamed).unwrap(),
    ];
    // The reader holds four reads, as many as warming starts.
    let buffers = 4 * flash(image.clone(), 1 << 16, 0).cost(0..1);
    let mut store = Store::with_budget(flash(image.clone(), buffers, 0), &tables, 1 << 20).unwrap();
    store.start_warming().unwrap();
    store.tick();
    assert_eq!(get(&mut store, 1, &[0]).unwrap().get(0), Some(&image[20_000..][..10]));
}
