//! Wrong calls and wrong budgets.

use std::io::Cursor;

use pi2_sched::io::{Pack, PackWriter, Reader, Region, SliceStorage};
use pi2_sched::kernels::{self, Activation, BundleFormat, Encoding, RowFormat};
use pi2_sched::*;

use crate::model::*;

#[test]
fn wrong_calls_are_refused_and_leave_the_engine_usable() {
    let model = Model::new(EXPERTS);
    let (mut engine, batch) =
        (model.engine(Config::default().max_batch(4).cache_share(0.1)), model.batch(0, 1, 1));
    let (x, long) = (&batch.input[..], model.batch(0, 5, 1));
    let route = Route { token: 0, expert: 1, weight: 1.0 };
    let (twice, beyond) = ([route, route], [Route { expert: 4, ..route }]);
    let wrong = [
        (Call::new(LayerId(2), x), "no layer 2"),
        (Call::new(LayerId(0), x), "needs routes"),
        (Call::new(LayerId(0), &x[1..]), "whole tokens"),
        (long.call(), "the limit is 4"),
        (batch.call().routes(&twice), "route 1 repeats"),
        (batch.call().routes(&beyond), "route 0 names"),
        (batch.call().select(Selection::PredictedFrom(&x[32..])), "predictor's input"),
        (batch.call().select(Selection::Given(&[&[1]])), "lists in the selection"),
        (batch.call().select(Selection::Given(&[&[1], &[270]])), "does not exist"),
        (
            batch.call().select(Selection::Given(&[&[1], &[2]])).path(Path::Prefill),
            "takes no selection",
        ),
    ];
    let expected = batch.run(&mut engine, batch.call(), &Inline);
    for (call, message) in wrong {
        let error = batch.run(&mut engine, call, &Inline).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!(batch.run(&mut engine, batch.call(), &Inline), expected);
    }
    assert!(engine.run(batch.call(), &mut [0.0; 3], &Inline).is_err());
    assert_eq!(engine.run(Call::new(LayerId(0), &[]).routes(&[]), &mut [], &Inline), Ok(()));
}

#[test]
fn the_smallest_budget_named_works_and_every_budget_is_kept() {
    for model in SHAPES.map(Model::new) {
        let config = Config::default().max_batch(16);
        let Err(Error::Memory { needed, .. }) = Engine::load(model.pack(0), &config.memory(1000))
        else {
            panic!("a kilobyte was accepted")
        };
        assert!(Engine::load(model.pack(0), &config.memory(needed - 1)).is_err());
        let mut cache = 0;
        for budget in [needed, needed + 100_000, needed + 10_000_000] {
            let mut engine = model.engine(config.memory(budget));
            for batch in [model.batch(0, 1, 1), model.batch(1, 16, 1)] {
                batch.run(&mut engine, batch.call(), &Inline).unwrap();
            }
            let footprint = engine.footprint();
            assert!(footprint.total_bytes() <= budget);
            assert!(
                footprint.arena_bytes() + engine.pack().reader().memory_bytes() as u64 <= budget
            );
            assert!(budget == needed || footprint.cache_bytes() > cache);
            cache = footprint.cache_bytes();
        }
        assert_eq!(cache, Footprint::of(&mut model.pack(0), &config).unwrap().ffn_bytes());
    }
}

#[test]
fn an_arena_of_the_callers_may_be_dirty_and_unaligned_but_not_short() {
    let (model, config) = (Model::new(SPARSE), Config::default().cache_share(0.25));
    let footprint = Footprint::of(&mut model.pack(0), &config).unwrap();
    let engine = |buffers: u64, arena: u64| {
        let mut pack = model.pack(0);
        pack.reader_mut().set_capacity(buffers as usize).unwrap();
        Engine::new(pack, &config, Region::from(&mut vec![0xFF; arena as usize + 1].leak()[1..]))
    };
    let (buffers, arena) = (footprint.min_buffer_bytes(), footprint.arena_bytes());
    assert!(
        matches!(engine(buffers, arena - 1), Err(Error::Memory { needed, .. }) if needed == arena)
    );
    assert!(
        matches!(engine(buffers / 2, arena), Err(Error::Memory { needed, .. }) if needed == buffers)
    );
    let mut engine = engine(buffers, arena).unwrap();
    for batch in [model.batch(0, 1, 1), model.batch(1, 21, 1)] {
        let expected = batch.run(&mut model.engine(config), batch.call(), &Inline).unwrap();
        assert_eq!(batch.run(&mut engine, batch.call(), &Inline), Ok(expected));
    }
}

#[test]
fn wrong_banks_are_refused() {
    let format = |width| {
        BundleFormat::new(RowFormat::new(Encoding::Q4, width).unwrap(), Activation::Relu)
            .gated(false)
    };
    let (ones, nan) = ([1.0; 128], [f32::NAN; 128]);
    let weights = Weights::new(&ones, &ones);
    assert_eq!(
        Bank::quantize(format(32), Weights::new(&ones, &nan)).unwrap_err(),
        kernels::Error::Weight.into()
    );
    for weights in [
        Weights::new(&ones, &ones[1..]),
        Weights::new(&[], &[]),
        weights.gate(&ones[..]),
        weights.up_bias(&ones[..4]),
    ] {
        assert!(Bank::quantize(format(32), weights).is_err());
    }
    let [mut narrow, wide] = [32, 64].map(|width| Bank::quantize(format(width), weights).unwrap());
    assert!(narrow.reorder(&[0, 1, 1, 2]).is_err() && narrow.set_profile(vec![2.0; 4]).is_err());

    let writer = || PackWriter::new(Cursor::new(vec![]), 0);
    let mut builder = Builder::new(writer());
    assert!(builder.add_bank(LayerId(1), &narrow).is_err());
    assert_eq!(builder.add_bank(LayerId(0), &narrow), Ok(BankId(0)));
    assert!(builder.add_bank(LayerId(0), &wide).is_err());
    assert_eq!(builder.add_bank(LayerId(1), &wide), Ok(BankId(1)));

    let empty = SliceStorage::new(writer().finish().unwrap().into_inner());
    let pack = Pack::open(Reader::with_capacity(empty, 4096).unwrap()).unwrap();
    assert_eq!(Engine::load(pack, &Config::default()).unwrap_err(), Error::NoBanks);
}

#[test]
fn a_limit_that_no_predictor_would_apply_is_refused() {
    for (shape, predictors) in [(DENSE, true), (SPARSE, false)] {
        let mut engine = Model::new(shape).engine(Config::default().predictors(predictors));
        for outcome in [engine.set_max_share(BankId(0), 0.5), engine.set_threshold(BankId(0), 0.0)]
        {
            assert!(outcome.unwrap_err().to_string().contains("no predictor"));
        }
        // These ask for every neuron, which is what happens.
        assert_eq!(engine.set_max_share(BankId(0), 1.0), Ok(()));
        assert_eq!(engine.set_threshold(BankId(0), f32::NEG_INFINITY), Ok(()));
    }
}

#[test]
fn a_smaller_cache_saves_memory_on_a_small_model() {
    let model = Model::new(Shape { neurons: 9000, ..DENSE });
    let [quarter, whole] = [0.25, 1.0].map(|share| {
        Footprint::of(&mut model.pack(0), &Config::default().cache_share(share)).unwrap()
    });
    let saved = whole.total_bytes().saturating_sub(quarter.total_bytes());
    assert!(saved > whole.ffn_bytes() * 6 / 10, "{saved} of {}", whole.ffn_bytes());
}
