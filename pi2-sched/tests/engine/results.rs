//! What is computed, against f64, and what it costs.

use pi2_sched::*;

use crate::model::*;

#[test]
fn both_paths_match_the_reference() {
    for model in SHAPES.into_iter().chain([WHOLE]).map(Model::new) {
        let mut engine = model.engine(Config::default().cache_share(0.3));
        for (layer, tokens) in [(0, 1), (1, 2), (0, 19)] {
            let batch = model.batch(layer, tokens, 5);
            let expected = model.reference(&batch, |_, _| true);
            for path in [Path::Prefill, Path::Decode] {
                let out = batch.run(&mut engine, batch.call().path(path), &Pool::new(2)).unwrap();
                let error = error(&out, &expected);
                assert!(error < 0.02, "{:?} {path:?} {tokens}: {error}", model.shape);
            }
        }
    }
}

#[test]
fn each_route_keeps_its_own_selection_in_the_weights_numbering() {
    for model in SHAPES.into_iter().chain([WHOLE]).map(Model::new) {
        let (mut engine, batch) =
            (model.engine(Config::default().cache_share(0.2)), model.batch(1, 11, 3));
        let wanted =
            |route: usize, neuron: u32| route != 4 && (neuron as usize + route).is_multiple_of(3);
        let lists: Vec<Vec<u32>> = (0..batch.routes.as_ref().map_or(11, Vec::len))
            .map(|route| {
                (0..model.shape.neurons as u32).rev().filter(|&n| wanted(route, n)).collect()
            })
            .collect();
        let lists: Vec<&[u32]> = lists.iter().map(Vec::as_slice).collect();
        let out =
            batch.run(&mut engine, batch.call().select(Selection::Given(&lists)), &Inline).unwrap();
        assert!(error(&out, &model.reference(&batch, wanted)) < 0.02, "{:?}", model.shape);
        assert_eq!(engine.stats().selected as usize, lists.concat().len());
    }
}

#[test]
fn the_predictor_saves_reads_and_its_threshold_can_move() {
    let model = Model::new(SPARSE);
    let (mut engine, batch) =
        (model.engine(Config::default().cache_bytes(0)), model.batch(0, 1, 9));
    let mut measure = |threshold, selection| {
        engine.set_threshold(BankId(0), threshold).unwrap();
        let out = batch.run(&mut engine, batch.call().select(selection), &Inline).unwrap();
        (out, engine.take_stats())
    };
    let (exact, all) = measure(-0.15, Selection::All);
    let (predicted, some) = measure(-0.15, Selection::Predicted);
    assert_eq!((all.misses, all.selected_share(), some.misses), (600, 1.0, some.selected));
    assert!(some.selected_share() < 0.4 && some.flash_bytes < all.flash_bytes);
    assert!(error(&predicted, &exact.iter().map(|&it| it.into()).collect::<Vec<_>>()) < 1e-3);

    assert_eq!(measure(f32::NEG_INFINITY, Selection::Predicted).0, exact);
    assert_eq!(measure(f32::INFINITY, Selection::Predicted).0, vec![0.0; 288]);
    assert_eq!(measure(-0.15, Selection::PredictedFrom(&batch.input)).0, predicted);
    let opposite: Vec<f32> = batch.input.iter().map(|x| -x).collect();
    assert_ne!(measure(-0.15, Selection::PredictedFrom(&opposite)).0, predicted);
}

#[test]
fn the_path_follows_the_batch_and_the_profile() {
    let cases = [
        (DENSE, 1, Path::Decode),
        (DENSE, 3, Path::Prefill),
        (SPARSE, 2, Path::Decode),
        (SPARSE, 32, Path::Prefill),
        (EXPERTS, 3, Path::Decode),
        (EXPERTS, 64, Path::Prefill),
    ];
    for (shape, tokens, path) in cases {
        let model = Model::new(shape);
        let (mut engine, batch) = (model.engine(Config::default()), model.batch(0, tokens, 1));
        assert_eq!(
            engine.start(batch.call(), &mut batch.input.clone()).unwrap().path(),
            path,
            "{shape:?} {tokens}"
        );
    }
}

#[test]
fn a_resident_model_reads_nothing() {
    for model in SHAPES.map(Model::new) {
        let mut engine = model.engine(Config::default());
        for batch in [model.batch(0, 1, 1), model.batch(1, 40, 2)] {
            batch.run(&mut engine, batch.call(), &Inline).unwrap();
        }
        assert_eq!((engine.stats().reads, engine.stats().hit_rate()), (0, 1.0));
    }
}

#[test]
fn the_cache_learns_and_prefill_leaves_it_alone() {
    let model = Model::new(SPARSE);
    let mut engine = model.engine(Config::default().cache_share(0.3).hot_share(0.2));
    let (token, prompt) = (model.batch(0, 1, 1), model.batch(0, 64, 2));
    let mut misses = |batch: &Batch| {
        batch.run(&mut engine, batch.call(), &Inline).unwrap();
        engine.take_stats().misses
    };
    assert!(misses(&token) > 20);
    assert!((0..300).any(|_| misses(&token) == 0));
    assert!(misses(&prompt) > 300);
    assert_eq!(misses(&token), 0);
}

#[test]
fn two_phases_trade_requests_for_bytes() {
    let model = Model::new(SPARSE);
    let batch = model.batch(0, 1, 4);
    let lists: [&[u32]; 1] = [&(0..600).step_by(7).collect::<Vec<_>>()];
    let [one, two] = [false, true].map(|two_phase| {
        let mut engine =
            model.engine(Config::default().cache_bytes(0).merge_gap(0).two_phase(two_phase));
        batch.run(&mut engine, batch.call().select(Selection::Given(&lists)), &Inline).unwrap();
        engine.stats()
    });
    assert!(two.flash_bytes < one.flash_bytes * 3 / 4 && two.reads > one.reads, "{one:?} {two:?}");
}

#[test]
fn a_right_prefetch_wastes_nothing_and_does_the_reading() {
    let model = Model::new(SPARSE);
    let some = Vec::from_iter((0..SPARSE.neurons as u32).step_by(7));
    for (selection, least) in [(Selection::Given(&[&some]), 1.0), (Selection::Predicted, 0.5)] {
        let mut engine = model.engine(Config::default().cache_share(0.2).buffer_bytes(8 << 20));
        let batch = model.batch(1, 1, 4);
        engine.prefetch(batch.call().select(selection), &Inline).unwrap();
        batch.run(&mut engine, batch.call().select(selection), &Inline).unwrap();
        let stats = engine.stats();
        assert_eq!(stats.prefetched, stats.prefetch_hits);
        assert!(stats.prefetched as f64 / stats.misses as f64 >= least, "{stats:?}");
    }
}

#[test]
fn a_prefetch_is_submitted_once_whether_or_not_its_work_broadcasts() {
    let (model, pool) = (Model::new(SPARSE), pi2_sched::Pool::new(2));
    let batch = model.batch(1, 1, 4);
    let reads = [0, 1, 3].map(|broadcasts| {
        let mut engine = model.engine(Config::default().cache_share(0.2).buffer_bytes(1 << 20));
        let mut values = [0; 50];
        let work = |workers: &dyn pi2_sched::Workers| {
            for _ in 0..broadcasts {
                pi2_sched::for_each(workers, values.iter_mut(), |value| *value += 1);
            }
        };
        engine.prefetch_during(batch.call(), &pool, work).unwrap();
        assert_eq!(values, [broadcasts; 50]);
        engine.stats().reads
    });
    assert!(reads[0] > 0 && reads == [reads[0]; 3], "{reads:?}");
}

#[test]
fn the_callers_own_reads_leave_a_prefetch_alone() {
    let model = Model::new(SPARSE);
    let mut engine = model.engine(Config::default().cache_share(0.2).buffer_bytes(1 << 20));
    let batch = model.batch(1, 1, 4);
    engine.prefetch(batch.call(), &Inline).unwrap();
    assert_eq!(BankInfo::count(engine.pack_mut()), Ok(2));
    batch.run(&mut engine, batch.call(), &Inline).unwrap();
    let stats = engine.stats();
    assert!(stats.prefetched > 0 && stats.prefetch_hits == stats.prefetched, "{stats:?}");

    // Nor do the reads that prefill starts for the next layer take all the room.
    let prompt = model.batch(0, 40, 1);
    prompt.run(&mut engine, prompt.call(), &Inline).unwrap();
    assert_eq!(BankInfo::count(engine.pack_mut()), Ok(2));
}
