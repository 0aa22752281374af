//! Resizing the cache.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pi2_sched::{Config, Engine, Inline, Path, Pool};

use crate::model::*;

#[test]
fn shrinking_gives_pages_back_and_growing_fills_them_again() {
    let model = Model::new(SPARSE);
    let mut engine = model.engine(Config::default());
    let (control, cache) = (engine.cache_control(), engine.footprint().cache_bytes());
    let batch = model.batch(0, 1, 1);
    let mut run = || (batch.run(&mut engine, batch.call(), &Inline).unwrap(), engine.take_stats());
    let (expected, full) = run();

    let released = control.resize(0.25);
    assert!(released as f64 > 0.65 * cache as f64, "{released} of {cache}");
    let (out, shrunk) = run();
    assert_eq!(out, expected);
    assert!(shrunk.misses > 0);

    assert_eq!(control.resize(1.0), 0);
    let (out, grown) = run();
    assert_eq!((out, grown.hits, grown.misses), (expected, full.hits, 0));

    drop(engine);
    assert_eq!(control.resize(0.0), 0);
}

#[test]
fn resizing_from_another_thread_changes_no_bit() {
    let pool = Pool::new(2);
    for shape in EVERY_SHAPE {
        let model = Model::new(shape);
        let mut resident = model.engine(Config::default());
        let mut engine = model.engine(Config::default().cache_share(0.7));
        let (control, done) = (engine.cache_control(), AtomicBool::new(false));
        let mut differences = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let shares = [0.0, 1.0, 0.3, f64::NAN, 0.8, 7.0].into_iter().cycle();
                for share in shares.take_while(|_| !done.load(Relaxed)) {
                    control.resize(share);
                    std::thread::sleep(std::time::Duration::from_micros(150));
                }
            });
            for seed in 0..60 {
                let batch = model.batch(seed % 2, 1 + seed % 4, seed as u64);
                let call = batch.call().path([Path::Decode, Path::Decode, Path::Prefill][seed % 3]);
                let out = batch.run(&mut engine, call, &pool);
                differences += usize::from(out != batch.run(&mut resident, call, &Inline));
            }
            done.store(true, Relaxed);
        });
        assert_eq!((differences, engine.slots_in_use()), (0, 0), "{shape:?}");
    }
}

/// The share of each layer's bundles that eight tokens find in RAM.
fn hit_rates(model: &Model, engine: &mut Engine<Flash, Ticks>) -> [f64; LAYERS] {
    std::array::from_fn(|layer| {
        let batch = model.batch(layer, 8, 1);
        engine.take_stats();
        batch.run(engine, batch.call().path(Path::Decode), &Inline).unwrap();
        engine.stats().hit_rate()
    })
}

#[test]
fn shrinking_keeps_the_most_used_weights_of_every_layer() {
    for (shape, hot_share) in [(DENSE, 1.0), (SPARSE, 1.0), (SPARSE, 0.0)] {
        let model = Model::new(Shape { neurons: 3200, width: 32, ..shape });
        let config = Config::default().hot_share(hot_share);
        let mut shrunk = model.engine(config.cache_share(0.8));
        shrunk.cache_control().resize(0.125);
        let actual = hit_rates(&model, &mut shrunk);
        let expected = hit_rates(&model, &mut model.engine(config.cache_share(0.1)));
        for layer in 0..LAYERS {
            assert!((actual[layer] - expected[layer]).abs() < 0.03, "{actual:?} {expected:?}");
        }
    }
}

#[test]
fn growing_refills_the_part_that_follows_use_too() {
    let (model, config) = (Model::new(SPARSE), Config::default().cache_share(0.6).hot_share(0.2));
    let mut engine = model.engine(config);
    engine.cache_control().resize(0.0);
    assert_eq!(hit_rates(&model, &mut engine), [0.0; LAYERS]);
    engine.cache_control().resize(1.0);
    assert_eq!(hit_rates(&model, &mut engine), hit_rates(&model, &mut model.engine(config)));
}
