//! The planner, and what an engine reports of its time.

use std::sync::Mutex;
use std::time::Duration;

use pi2_sched::io::DeviceModel;
use pi2_sched::kernels::Kernels;
use pi2_sched::plan::{Device, KernelSpeed, Limits, Plan, Profile};
use pi2_sched::{Config, Error, Event, Inline, LayerId, Path, Selection, Stage, Stats};

use crate::model::{DENSE, LAYERS, Model, Random, SPARSE};

fn plan(model: &Model, device: &Device, limits: Limits) -> Result<Plan, Error> {
    let profile = Profile::of(&mut model.pack(0), &limits.config).unwrap();
    Plan::new(device, &profile.dense_bytes(300_000), &limits)
}

fn cache(share: f64) -> Limits {
    Limits::new(Config::default().cache_share(share))
}

fn phone(flash: DeviceModel) -> Device {
    Device::new(4, 40e9, flash)
}

const TOKENS: usize = 20;

/// Runs tokens whose neurons are drawn at the profile's rates.
fn drawn_tokens(model: &Model, plan: &Plan) -> Stats {
    let (mut engine, mut random) = (model.engine(plan.config), Random(3));
    for turn in 0..TOKENS * LAYERS {
        let batch = model.batch(turn % LAYERS, 1, 1);
        let shares = model.profile(batch.layer).into_iter().zip(0..);
        let drawn = shares.filter(|(share, _)| (random.below(1000) as f32) < 1000.0 * share);
        let neurons: Vec<u32> = drawn.map(|it| it.1).collect();
        let selection = [&neurons[..]];
        let call = batch.call().select(Selection::Given(&selection));
        if plan.lookahead {
            engine.prefetch(call, &Inline).unwrap();
        }
        batch.run(&mut engine, call, &Inline).unwrap();
    }
    engine.stats()
}

/// The clock is simulated, so this times the device's model and not the machine.
#[test]
fn the_forecast_matches_a_simulated_device() {
    let model = Model::new(DENSE);
    for flash in
        [DeviceModel::EMMC, DeviceModel::new(Duration::ZERO, Duration::ZERO, 50_000_000, 8)]
    {
        let plan = plan(&model, &phone(flash), cache(0.25)).unwrap();
        let mut engine = model.engine(plan.config);
        engine.pack().reader().storage().set_model(flash);
        for layer in 0..LAYERS {
            let batch = model.batch(layer, 1, 1);
            batch.run(&mut engine, batch.call(), &Inline).unwrap();
        }
        let (stats, forecast) = (engine.stats(), plan.forecast);
        let ratios = [
            forecast.hit_rate / stats.hit_rate(),
            forecast.flash_bytes / stats.flash_bytes as f64,
            (forecast.io_wait + forecast.ffn).div_duration_f64(stats.time),
        ];
        assert!(ratios.iter().all(|ratio| (0.75..1.25).contains(ratio)), "{ratios:?}");
    }
}

#[test]
fn the_hit_rate_follows_the_profile() {
    let model = Model::new(SPARSE);
    let limits = Limits::new(Config::default().cache_share(0.4).hot_share(1.0));
    let plan = plan(&model, &phone(DeviceModel::UFS_4_0), limits).unwrap();
    let (forecast, measured) = (plan.forecast.hit_rate, drawn_tokens(&model, &plan).hit_rate());
    assert!(measured > 0.5 && (forecast - measured).abs() < 0.03, "{forecast} {measured}");
}

#[test]
fn a_wider_gap_trades_reads_for_bytes_as_forecast() {
    let model = Model::new(SPARSE);
    let [narrow, wide] = [0, 32 << 10].map(|gap| {
        let config = Config::default().cache_bytes(0).two_phase(false).merge_gap(gap);
        let mut limits = Limits::new(config);
        limits.lookahead = Some(false);
        let plan = plan(&model, &phone(DeviceModel::EMMC), limits).unwrap();
        let (stats, forecast) = (drawn_tokens(&model, &plan), plan.forecast);
        let ratios =
            [forecast.reads / stats.reads as f64, forecast.flash_bytes / stats.flash_bytes as f64]
                .map(|ratio| ratio * TOKENS as f64);
        assert!(ratios.iter().all(|ratio| (0.7..1.4).contains(ratio)), "{gap}: {ratios:?}");
        stats
    });
    assert!(wide.reads < narrow.reads && wide.flash_bytes > narrow.flash_bytes);
}

#[test]
fn prefetched_neurons_are_merged_across_the_gap_too() {
    let model = Model::new(SPARSE);
    let reads = |gap| {
        let config = Config::default().cache_bytes(0).two_phase(false).merge_gap(gap);
        let mut limits = Limits::new(config.buffer_bytes(8 << 20));
        limits.lookahead = Some(true);
        drawn_tokens(&model, &plan(&model, &phone(DeviceModel::EMMC), limits).unwrap())
    };
    let [narrow, wide] = [0, 16 << 10].map(reads);
    assert!(wide.prefetch_hits > wide.misses / 3, "{wide:?}");
    assert!(wide.reads < wide.prefetched / 2 && narrow.reads > narrow.prefetched, "{wide:?}");
}

#[test]
fn a_device_that_overlaps_nothing_takes_the_time_of_its_reads_and_of_their_bytes() {
    let model = Model::new(SPARSE);
    let flash = DeviceModel::new(Duration::ZERO, Duration::from_millis(1), 5_000_000, 32);
    let mut limits = Limits::new(Config::default().cache_bytes(0).two_phase(false).merge_gap(0));
    limits.lookahead = Some(false);
    for overlap in [0.0, 1.0] {
        let mut device = phone(flash);
        device.flash_overlap = overlap;
        let forecast = plan(&model, &device, limits).unwrap().forecast;
        let (reads, bytes) = (forecast.reads * 1e-3, forecast.flash_bytes / 5e6);
        let expected = if overlap == 0.0 { reads + bytes } else { reads.max(bytes) };
        let ratio = forecast.time().as_secs_f64() / expected;
        assert!((0.97..1.03).contains(&ratio), "{overlap}: {ratio}");
    }
}

#[test]
fn choices_follow_the_device() {
    let model = Model::new(SPARSE);
    let narrow = DeviceModel::new(Duration::ZERO, Duration::from_nanos(10), 20_000_000, 32);
    let on_narrow = plan(&model, &phone(narrow), cache(0.1)).unwrap();
    let on_emmc = plan(&model, &phone(DeviceModel::EMMC), cache(0.1)).unwrap();
    assert_eq!((on_narrow.two_phase(), on_narrow.merge_gap()), (true, 0));
    assert_eq!((on_emmc.two_phase(), on_emmc.merge_gap()), (false, 16 << 10));

    let resident = plan(&model, &phone(narrow), cache(1.0)).unwrap();
    assert_eq!((resident.lookahead, resident.forecast.reads), (false, 0.0));

    // Little cores help only while the big ones leave bandwidth unused.
    for (memory_rate, threads) in [(20e9, 2), (60e9, 6)] {
        let mut device = Device::new(2, memory_rate, narrow);
        device.little_cores = 4;
        assert_eq!(plan(&model, &device, cache(1.0)).unwrap().threads, threads);
    }
}

#[test]
fn what_the_caller_fixed_stays_and_the_impossible_is_named() {
    let (model, mut device) = (Model::new(SPARSE), phone(DeviceModel::EMMC));
    let mut limits = Limits::new(Config::default().cache_share(0.1).two_phase(true).queue_depth(3));
    (limits.threads, limits.lookahead) = (Some(1), Some(true));
    let fixed = plan(&model, &device, limits).unwrap();
    assert_eq!(
        (fixed.threads, fixed.queue_depth(), fixed.two_phase(), fixed.lookahead),
        (1, 3, true, true)
    );

    let tiny = |bytes| Limits::new(Config::default().memory(bytes));
    let Err(Error::Memory { needed, .. }) = plan(&model, &device, tiny(1000)) else { panic!() };
    for memory in (needed..needed + 2_000_000).step_by(9_973) {
        assert!(plan(&model, &device, tiny(memory)).unwrap().footprint.total_bytes() <= memory);
    }
    let profile = Profile::of(&mut model.pack(0), &Config::default()).unwrap();
    let other = Limits::new(Config::default().predictors(false));
    assert!(matches!(Plan::new(&device, &profile, &other), Err(Error::Invalid(_))));
    device.memory_rate = f64::NAN;
    assert!(matches!(plan(&model, &device, cache(1.0)), Err(Error::Invalid(_))));
}

#[test]
fn events_add_up_to_the_counters() {
    static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());
    let model = Model::new(SPARSE);
    let mut engine = model.engine(Config::default().cache_share(0.1));
    engine.pack().reader().storage().set_model(DeviceModel::EMMC);
    engine.observe_static(&|event| EVENTS.lock().unwrap().push(event));
    let batch = model.batch(1, 1, 1);
    batch.run(&mut engine, batch.call(), &Inline).unwrap();

    let (events, stats) = (EVENTS.lock().unwrap(), engine.stats());
    let total = |stage| -> Duration {
        events.iter().filter(|it| it.stage == stage).map(|it| it.time.end - it.time.start).sum()
    };
    assert!(events.iter().all(|event| event.layer == LayerId(1)));
    assert_eq!(total(Stage::Call(Path::Decode)), stats.time);
    assert_eq!((total(Stage::Predict), total(Stage::Wait)), (stats.predict_time, stats.io_wait));
    assert!(stats.io_wait > stats.time / 2 && stats.io_wait + stats.predict_time < stats.time);
}

#[test]
fn another_kernel_set_is_chosen_only_where_it_is_clearly_faster() {
    let (usual, other) = (Kernels::detect(), Kernels::PORTABLE);
    let against = |one_token, batch| {
        let first = KernelSpeed { kernels: usual, one_token: 1.0, batch: 1.0 };
        KernelSpeed::fastest(&[first, KernelSpeed { kernels: other, one_token, batch }])
    };
    assert_eq!((KernelSpeed::fastest(&[]), against(1.05, 1.05)), (usual, usual));
    assert_eq!(against(1.2, 1.2), other);
    assert_eq!(Ok(against(0.5, 3.0)), Kernels::pair(usual, other));
    assert_eq!(Ok(against(1.2, 1.0)), Kernels::pair(other, usual));
}

#[test]
fn a_device_keeps_the_speeds_of_its_kernels() {
    let home = tempfile::tempdir().unwrap();
    let (home, sets) = (home.path(), Vec::from_iter(Kernels::available()));
    assert!(KernelSpeed::of_this_device(home, KernelSpeed::LEAST_PROBE_BYTES - 1).is_empty());
    let kept = || KernelSpeed::of_this_device(home, KernelSpeed::LEAST_PROBE_BYTES);
    // Only SME is worth timing unasked.
    let unasked = if Kernels::named("sme").is_ok() { sets.len() } else { 0 };
    let first = kept();
    assert_eq!((first.len(), &first), (unasked, &kept()));

    let speeds = KernelSpeed::probe(0).unwrap();
    assert_eq!(Vec::from_iter(speeds.iter().map(|it| it.kernels)), sets);
    KernelSpeed::keep(&speeds, home).unwrap();
    assert_eq!(kept(), speeds);

    let file = std::fs::read_dir(home.join("kernels")).unwrap().next().unwrap().unwrap().path();
    let whole = std::fs::read_to_string(&file).unwrap();
    for damaged in ["", &whole.replacen(' ', " -", 1), whole.split_once('\n').unwrap().1] {
        std::fs::write(&file, damaged).unwrap();
        assert_eq!(kept().len(), unasked);
        assert!(kept().iter().all(|it| it.one_token > 0.0));
    }
}
