//! Calls, prefetches and cancellations on failing flash give the right bits or an I/O error, leak
//! nothing, and leave an engine that works once the flash does.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use pi2_fuzz::CONFIG;
use pi2_fuzz::model::{Batch, DENSE, EXPERTS, Model, SPARSE, Shape, UNGATED, WHOLE};
use pi2_sched::io::Faults;
use pi2_sched::{Engine, Error, Inline};

#[derive(Arbitrary, Debug)]
struct Case {
    model: u8,
    seed: u16,
    cache: u8,
    hot: u8,
    merge_gap: u16,
    small_buffers: bool,
    two_phase: bool,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Run(u8),
    Prefetch(u8),
    /// Polls a call this many times, then drops or leaks it.
    Cancel(u8, u8, bool),
    Fail([u8; 8], u8),
    Recover,
    Resize(u8),
}

/// A model, and some batches with their right outputs.
type Workload = (Model, Vec<(Batch, Vec<f32>)>);

static WORKLOADS: LazyLock<[Workload; 5]> = LazyLock::new(|| {
    [DENSE, SPARSE, UNGATED, EXPERTS, WHOLE].map(|shape| {
        let model = Model::new(Shape { neurons: 70, ..shape });
        let mut engine = model.engine(*CONFIG);
        let batches = [(0, 1), (1, 1), (1, 3), (0, 17)].map(|(layer, tokens)| {
            let batch = model.batch(layer, tokens, 8);
            let out = batch.run(&mut engine, batch.call(), &Inline).unwrap();
            (batch, out)
        });
        (model, batches.into())
    })
});

libfuzzer_sys::fuzz_target!(|case: Case| {
    let (model, batches) = &WORKLOADS[usize::from(case.model % 5)];
    let batch = |index: u8| &batches[usize::from(index % 4)];
    let config = CONFIG
        .max_batch(17)
        .cache_share(f64::from(case.cache) / 255.0)
        .hot_share(f32::from(case.hot) / 255.0)
        .merge_gap(case.merge_gap.into())
        .buffer_bytes(if case.small_buffers { 0 } else { 1 << 18 })
        .two_phase(case.two_phase);
    let mut engine = Engine::load(model.pack(case.seed.into()), &config).unwrap();
    engine.pack_mut().reader_mut().set_timeout(Duration::from_millis(500));
    engine.pack().reader().storage().set_reorder(true);

    for step in case.steps.iter().take(16) {
        match *step {
            Step::Run(index) => {
                let (batch, right) = batch(index);
                match batch.run(&mut engine, batch.call(), &Inline) {
                    Ok(out) => assert!(out == *right),
                    Err(error) => assert!(matches!(error, Error::Io(_)), "{error}"),
                }
                assert_eq!(engine.slots_in_use(), 0);
            }
            Step::Prefetch(index) => engine.prefetch(batch(index).0.call(), &Inline).unwrap(),
            Step::Cancel(index, polls, leak) => {
                let (batch, mut out) = (&batch(index).0, batch(index).1.clone());
                let mut run = match engine.start(batch.call(), &mut out) {
                    // After a resize, starting reads weights back.
                    Err(Error::Io(_)) => continue,
                    started => started.unwrap(),
                };
                (0..polls % 4).for_each(|_| _ = run.poll(&Inline));
                if leak {
                    std::mem::forget(run);
                }
            }
            Step::Fail(chances, delay) => {
                let mut faults = Faults::NONE;
                [
                    faults.error,
                    faults.permanent_error,
                    faults.short_read,
                    faults.flipped_bit,
                    faults.untouched,
                    faults.misdirected,
                    faults.delayed,
                    faults.lost,
                ] = chances.map(|chance| f32::from(chance) / 2048.0);
                faults.delay = Duration::from_millis(4 * u64::from(delay));
                engine.pack().reader().storage().set_faults(faults);
            }
            Step::Resize(share) => _ = engine.cache_control().resize(f64::from(share) / 255.0),
            Step::Recover => engine.pack().reader().storage().recover(),
        }
    }
    engine.pack().reader().storage().recover();
    let (batch, right) = batch(case.seed as u8);
    assert_eq!(batch.run(&mut engine, batch.call(), &Inline).as_ref(), Ok(right));
    assert_eq!(engine.slots_in_use(), 0);
    // Dropping does not wait for reads that timed out, so they must come at the first poll.
    engine.pack().reader().storage().set_reorder(false);
    drop(engine);
    pi2_fuzz::memory::assert_all_unmapped();
});
