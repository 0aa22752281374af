//! A damaged pack gives an error or the right bits. With its checksums recomputed it may give
//! anything but a crash, a hang or more memory than was allowed.

#![no_main]

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use pi2_fuzz::model::{Batch, EXPERTS, Model, Shape, Ticks};
use pi2_fuzz::{CONFIG, Edit};
use pi2_sched::io::{Pack, Reader, Region, SliceStorage, Storage, bookkeeping_bytes};
use pi2_sched::{Engine, Error, Inline};

static MODEL: LazyLock<Model> =
    LazyLock::new(|| Model::new(Shape { width: 64, neurons: 40, block: 128, ..EXPERTS }));
static PLACES: LazyLock<Vec<Range<usize>>> = LazyLock::new(|| pi2_fuzz::places(&MODEL.image));
static BATCHES: LazyLock<[Batch; 2]> =
    LazyLock::new(|| [0, 1].map(|layer| MODEL.batch(layer, 3, 1)));
static RIGHT: LazyLock<Vec<Vec<f32>>> = LazyLock::new(|| run(MODEL.image.clone(), 1.0).unwrap());

/// Takes both paths.
fn run(image: Arc<[u8]>, cache: f64) -> Result<Vec<Vec<f32>>, Error> {
    let storage = SliceStorage::new(image);
    let bookkeeping = Region::map(bookkeeping_bytes(4096, storage.limits().alignment))?;
    let mut pack =
        Pack::open(Reader::new(storage, Ticks::default(), Region::map(4096)?, bookkeeping)?)?;
    let _ = pack.verify();
    let config = CONFIG.max_batch(16).memory(32 << 20).cache_share(cache);
    let mut engine = Engine::load(pack, &config)?;
    let calls =
        [(0, pi2_sched::Path::Decode), (1, pi2_sched::Path::Prefill)].map(|(layer, path)| {
            let batch = &BATCHES[layer];
            let out = batch.run(&mut engine, batch.call().path(path), &Inline);
            assert_eq!(engine.slots_in_use(), 0);
            out
        });
    calls.into_iter().collect()
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, u8, Vec<Edit>)| {
    let (reseal, cached, cut, edits) = input;
    let mut image = MODEL.image.to_vec();
    edits.iter().for_each(|edit| edit.apply(&mut image, &PLACES));
    if cut > 250 {
        image.truncate(edits.len() * 997 % image.len());
    }
    if reseal {
        pi2_fuzz::reseal(&mut image);
    }
    let outcome = run(image.into(), if cached { 1.0 } else { 0.2 });
    assert!(reseal || outcome.ok().is_none_or(|out| out == *RIGHT));
});
