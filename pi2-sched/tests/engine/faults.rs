//! Failing flash gives the right bits or an error, and leaves the engine whole.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::Poll;
use std::time::Duration;

use pi2_sched::io::{self, Faults};
use pi2_sched::*;

use crate::model::*;

/// The layer and the tokens of each call in a schedule.
pub const CALLS: [(usize, usize); 4] = [(0, 1), (1, 3), (0, 20), (1, 1)];

/// How many calls succeeded in spite of a fault, and how many failed.
#[derive(Debug, Default)]
pub struct Tally {
    survived: u32,
    failed: u32,
}

impl Tally {
    pub fn both_exceed(&self, least: u32) -> bool {
        self.survived > least && self.failed > least
    }

    /// Runs `batches` with `faults` and some that last, and then again once the storage has recovered.
    pub fn run(
        &mut self,
        mut engine: Engine<Flash, Ticks>,
        (batches, expected): (&[Batch], &[Vec<f32>]),
        mut faults: Faults,
        (seed, random): (u64, &mut Random),
        pool: &Pool,
    ) {
        engine.pack_mut().reader_mut().set_timeout(Duration::from_millis(500));
        [faults.permanent_error, faults.lost, faults.delayed] =
            [(); 3].map(|()| [0.0, 0.0, 0.02][random.below(3)]);
        faults.delay = Duration::from_millis(random.below(1000) as u64);
        engine.pack().reader().storage().set_reorder(true);
        engine.pack().reader().storage().set_faults(faults);
        let workers: &dyn Workers = if seed.is_multiple_of(4) { pool } else { &Inline };
        let injected = |engine: &Engine<Flash, Ticks>| engine.pack().reader().storage().injected();

        for (batch, expected) in batches.iter().zip(expected) {
            let before = injected(&engine);
            if random.below(3) == 0 {
                let guess = [batch, &batches[random.below(batches.len())]][random.below(2)];
                engine.prefetch(guess.call(), workers).unwrap();
            }
            match batch.run(&mut engine, batch.call(), workers) {
                Ok(out) => {
                    assert!(out == *expected, "seed {seed}");
                    self.survived += u32::from(injected(&engine) > before);
                }
                Err(Error::Io(_)) => self.failed += 1,
                Err(error) => panic!("seed {seed}: {error}"),
            }
            assert_eq!(engine.slots_in_use(), 0, "seed {seed}");
        }
        engine.pack().reader().storage().recover();
        for (batch, expected) in batches.iter().zip(expected) {
            let out = batch.run(&mut engine, batch.call(), workers);
            assert!(out.as_ref() == Ok(expected), "seed {seed} {:?}", out.err());
        }
    }
}

/// Runs `count` seeded schedules on each shape.
fn schedules(count: u64) -> Tally {
    let (mut tally, pool) = (Tally::default(), Pool::new(2));
    for model in EVERY_SHAPE.map(Model::new) {
        let batches = CALLS.map(|(layer, tokens)| model.batch(layer, tokens, 8));
        let mut healthy = model.engine(Config::default());
        let expected =
            batches.each_ref().map(|batch| batch.run(&mut healthy, batch.call(), &Inline).unwrap());
        for seed in 0..count {
            let mut random = Random(seed);
            let config = Config::default()
                .max_batch(20)
                .cache_share([0.0, 0.1, 0.6][random.below(3)])
                .hot_share(0.3)
                .buffer_bytes(random.below(2) << 20)
                .two_phase(random.below(2) == 1);
            let engine = Engine::load(model.pack(seed), &config).unwrap();
            let faults = Faults::transient([0.002, 0.02, 0.12][random.below(3)]);
            tally.run(engine, (&batches, &expected), faults, (seed, &mut random), &pool);
        }
    }
    tally
}

#[test]
fn seeded_fault_schedules() {
    let tally = schedules(25);
    assert!(tally.both_exceed(20), "{tally:?}");
}

#[test]
#[ignore = "takes a minute"]
fn ten_thousand_seeded_fault_schedules() {
    let tally = schedules(1000);
    assert!(tally.both_exceed(2000), "{tally:?}");
}

#[test]
fn a_prefetch_that_failed_does_not_fail_a_call_on_healthy_storage() {
    let (model, mut broken) = (Model::new(SPARSE), Faults::NONE);
    broken.permanent_error = 1.0;
    let batch = model.batch(0, 1, 1);
    let expected = batch.run(&mut model.engine(Config::default()), batch.call(), &Inline);
    let mut engine = model.engine(Config::default().cache_bytes(0).buffer_bytes(1 << 20));
    engine.pack().reader().storage().set_faults(broken);
    engine.prefetch(batch.call(), &Inline).unwrap();
    assert!(engine.pack().reader().storage().injected() > 0);
    engine.pack().reader().storage().recover();
    assert_eq!(batch.run(&mut engine, batch.call(), &Inline), expected);
}

#[test]
fn nor_does_a_failure_in_what_prefill_read_of_the_next_layer() {
    let (model, mut flaky) = (Model::new(SPARSE), Faults::NONE);
    flaky.permanent_error = 0.2;
    let (first, second) = (model.batch(0, 40, 1), model.batch(1, 40, 2));
    let expected = second.run(&mut model.engine(Config::default()), second.call(), &Inline);
    let (config, mut survived) = (Config::default().cache_bytes(0).buffer_bytes(1 << 20), 0);
    for seed in 0..16 {
        let mut engine = Engine::load(model.pack(seed), &config).unwrap();
        engine.pack().reader().storage().set_faults(flaky);
        let ran = first.run(&mut engine, first.call(), &Inline).is_ok();
        survived += u32::from(ran && engine.pack().reader().storage().injected() > 0);
        engine.pack().reader().storage().recover();
        assert_eq!(second.run(&mut engine, second.call(), &Inline), expected, "seed {seed}");
    }
    assert!(survived > 0);
}

#[test]
fn a_damaged_bundle_is_named_on_both_paths_and_at_set_up() {
    let mut model = Model::new(DENSE);
    let bundles = model.pack(0).records(io::Tag(*b"NEUR"), 1).unwrap().unwrap();
    let mut image = model.image.to_vec();
    image[bundles.range(500).start as usize + 100] ^= 1;
    model.image = image.into();
    let damage = Error::Io(io::Error::Checksum(io::Part::Record {
        tag: io::Tag(*b"NEUR"),
        index: 1,
        record: 500,
    }));

    assert_eq!(Engine::load(model.pack(0), &Config::default()).unwrap_err(), damage);
    let mut engine = model.engine(Config::default().cache_share(0.1));
    for tokens in [1, 16] {
        let (sound, damaged) = (model.batch(0, tokens, 1), model.batch(1, tokens, 1));
        assert_eq!(damaged.run(&mut engine, damaged.call(), &Inline), Err(damage));
        assert!(sound.run(&mut engine, sound.call(), &Inline).is_ok());
    }
}

#[test]
fn a_call_that_is_dropped_or_leaked_midway_harms_nothing() {
    let model = Model::new(SPARSE);
    let mut engine = model.engine(Config::default().cache_share(0.2).hot_share(0.3));
    engine.pack().reader().storage().set_jitter(Duration::from_secs(1));
    for (tokens, leak) in [(1, false), (1, true), (40, false), (40, true)] {
        let (batch, other) = (model.batch(0, tokens, 1), model.batch(1, tokens, 2));
        let expected = other.run(&mut model.engine(Config::default()), other.call(), &Inline);
        let mut out = batch.input.clone();
        let mut run = engine.start(batch.call(), &mut out).unwrap();
        assert_eq!(run.poll(&Inline), Poll::Pending);
        if leak {
            std::mem::forget(run)
        } else {
            drop(run)
        }
        assert_eq!(other.run(&mut engine, other.call(), &Inline), expected);
        assert_eq!(engine.slots_in_use(), 0);
    }
}

#[test]
fn an_engine_that_is_dropped_with_reads_in_flight_writes_nowhere() {
    for (shape, cache) in [(SPARSE, 0.0), (WHOLE, 0.5)] {
        writes_nowhere(
            &Model::new(shape),
            Config::default().cache_share(cache).buffer_bytes(1 << 20),
        );
    }
}

fn writes_nowhere(model: &Model, config: Config) {
    let path = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&path, &model.image).unwrap();
    let mut pending = 0;
    for round in 0..8 {
        let batch = model.batch(0, [1, 40][round % 2], 1);
        for pack in io::Backend::ALL.iter().flat_map(|&it| io::Pack::open_file(&path, it)) {
            let (mut engine, mut out) = (Engine::load(pack, &config).unwrap(), batch.input.clone());
            let mut run = engine.start(batch.call(), &mut out).unwrap();
            let _ = run.poll(&Inline);
            std::mem::forget(run);
            pending += u32::from(engine.pack().reader().is_busy());
            drop(engine);
            // The kernel's writes escape a sanitizer, but would land in the memory mapped next.
            let next = [(); 4].map(|()| io::Region::map(1 << 20).unwrap());
            std::thread::sleep(Duration::from_millis(5));
            assert!(next.iter().all(|region| region.iter().all(|&byte| byte == 0)));
        }
    }
    assert!(pending > 0, "no read was in flight");
}

/// Two workers. The engine asks for their count while it holds a cluster. When the first does, it
/// waits there until the second has claimed another, asked too, and panicked.
#[derive(Default)]
struct Panicking {
    /// Dropping the sender starts the second worker, and the receiver hangs up when that has ended.
    second: Mutex<Option<(Sender<()>, Receiver<()>)>>,
}

thread_local!(static IS_SECOND: Cell<bool> = const { Cell::new(false) });

impl Workers for Panicking {
    fn count(&self) -> usize {
        assert!(!IS_SECOND.get(), "a worker broke down");
        if let Some((start, ended)) = self.second.lock().unwrap().take() {
            drop(start);
            ended.recv().unwrap_err();
        }
        2
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        let ((start, started), (running, ended)) = (channel(), channel());
        *self.second.lock().unwrap() = Some((start, ended));
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let _running = running;
                started.recv().unwrap_err();
                IS_SECOND.set(true);
                job();
            });
            job();
            self.second.lock().unwrap().take();
        });
    }
}

#[test]
fn a_worker_that_panics_ends_the_call_and_the_engine_goes_on() {
    let (done, ended) = channel();
    std::thread::spawn(move || {
        let model = Model::new(Shape { neurons: 4000, ..DENSE });
        let (mut engine, batch) = (model.engine(Config::default()), model.batch(0, 1, 1));
        let expected = batch.run(&mut engine, batch.call(), &Inline);
        let call = AssertUnwindSafe(|| batch.run(&mut engine, batch.call(), &Panicking::default()));
        assert!(catch_unwind(call).is_err());
        assert_eq!(engine.slots_in_use(), 0);
        assert_eq!(batch.run(&mut engine, batch.call(), &Pool::new(2)), expected);
        done.send(()).unwrap();
    });
    ended.recv_timeout(Duration::from_secs(120)).expect("the call hangs");
}
