//! Weights that are run where they lie.

use pi2_sched::io::{self, Backend, Chain, Faults, Reader, Region};
use pi2_sched::kernels::{Activation, Encoding, RowFormat};
use pi2_sched::plan::Profile;
use pi2_sched::*;

use crate::faults::{CALLS, Tally};
use crate::model::{Batch, Random, error};
use crate::stacks::*;

#[test]
fn every_layout_matches_f64_and_has_the_same_bits_at_any_budget() {
    let pools = [Pool::new(2), Pool::new(3)];
    for model in SMALL_SHAPES.into_iter().chain([DENSE]).map(Stacks::new) {
        let long = if model.shape.experts > 1 { 128 } else { 9 };
        let batches = [(0, 1), (1, 1), (0, 3), (1, long)].map(|(l, n)| model.batch(l, n, n as u64));
        let mut resident = model.engine(Config::default(), 0);
        let expected =
            batches.each_ref().map(|it| it.run(&mut resident, it.call(), &Inline).unwrap());
        for (batch, out) in batches.iter().zip(&expected) {
            let error = error(out, &model.reference(batch));
            assert!(error < 0.02, "{error} for {:?}", model.shape);
        }
        for (share, buffers, pool) in
            [(0.0, 0, 0), (0.0, 4 << 20, 1), (0.3, 0, 1), (0.7, 1 << 20, 0)]
        {
            let mut engine =
                model.engine(Config::default().cache_share(share).buffer_bytes(buffers), 1);
            engine.pack().reader().storage().set_reorder(true);
            for (batch, expected) in batches.iter().zip(&expected).cycle().take(8) {
                let out = batch.run(&mut engine, batch.call(), &pools[pool]).unwrap();
                assert!(out == *expected, "{:?} at {share}", model.shape);
                assert_eq!(engine.slots_in_use(), 0);
            }
            assert!(engine.stats().misses > 0);
        }
    }
}

#[test]
fn a_static_arena_gives_the_same_bits() {
    let (model, config) = (Stacks::new(FUSED), Config::default().cache_share(0.4));
    let mut reader = model.reader(0);
    let footprint = Footprint::in_place(&reader, &model.ffns, &config).unwrap();
    reader.set_capacity(footprint.min_buffer_bytes() as usize).unwrap();
    let arena = Region::from(Vec::leak(vec![0u8; footprint.arena_bytes() as usize]));
    let mut engine = Engine::new_in_place(reader, &model.ffns, &config, arena).unwrap();
    let batch = model.batch(1, 5, 1);
    let expected = batch.run(&mut model.engine(Config::default(), 0), batch.call(), &Inline);
    for _ in 0..2 {
        assert_eq!(batch.run(&mut engine, batch.call(), &Inline), expected);
    }
    assert!(engine.stats().hits > 0);
}

#[test]
fn the_budget_holds_and_one_too_small_names_the_least() {
    let model = Stacks::new(Q4_K_M);
    let open =
        |memory| Engine::in_place(model.reader(0), &model.ffns, &Config::default().memory(memory));
    let Err(Error::Memory { needed, .. }) = open(1000) else { panic!("1000 bytes sufficed") };
    assert!(open(needed - 1).is_err());
    for memory in [needed, needed + (1 << 20), needed + (3 << 20)] {
        let (mut engine, batch) = (open(memory).unwrap(), model.batch(0, 128, 1));
        assert!(engine.footprint().total_bytes() <= memory);
        assert_eq!(engine.footprint().cache_bytes() > 0, memory > needed);
        batch.run(&mut engine, batch.call(), &Inline).unwrap();
    }
}

/// The bytes of the experts that a batch uses.
fn routed_bytes(model: &Stacks, batch: &Batch) -> u64 {
    let is_used = |expert| batch.routes.iter().flatten().any(|it| it.expert as usize == expert);
    let stacks = model.matrices[batch.layer].iter().flat_map(|stack| stack.iter().enumerate());
    stacks.filter(|it| is_used(it.0)).map(|(_, it)| (it.rows() * it.format.bytes()) as u64).sum()
}

#[test]
fn a_call_reads_each_expert_that_it_needs_once_and_no_other() {
    let model = Stacks::new(Q4_K_M);
    for (share, buffers) in [(0.0, 0), (0.0, 200_000), (0.1, 0), (0.4, 1 << 20)] {
        for tokens in [1, 4, 128] {
            let config = Config::default().cache_share(share).buffer_bytes(buffers);
            let (mut engine, batch) = (model.engine(config, 0), model.batch(0, tokens, 3));
            batch.run(&mut engine, batch.call(), &Inline).unwrap();
            assert_eq!(
                engine.stats().flash_bytes,
                routed_bytes(&model, &batch),
                "{share} {buffers} {tokens}"
            );
        }
    }
}

#[test]
fn guessed_experts_are_read_ahead_and_a_saved_state_warms_the_cache() {
    let (model, config) = (Stacks::new(Q4_K_M), Config::default().cache_share(0.3));
    let (mut engine, batch) = (model.engine(config, 0), model.batch(1, 1, 1));
    assert!(engine.has_whole_experts());
    engine
        .prefetch(Call::new(LayerId(1), &[]).routes(batch.routes.as_ref().unwrap()), &Inline)
        .unwrap();
    batch.run(&mut engine, batch.call(), &Inline).unwrap();
    let stats = engine.stats();
    assert!(stats.misses > 0 && stats.prefetch_hits == stats.misses, "{stats:?}");
    assert_eq!(stats.flash_bytes, routed_bytes(&model, &batch));

    let mut state = vec![0; engine.cache_state_bytes()];
    engine.save_cache_state(&mut state).unwrap();
    let mut later = model.engine(config, 0);
    later.restore_cache_state(&state).unwrap();
    later.warm().unwrap();
    batch.run(&mut later, batch.call(), &Inline).unwrap();
    assert_eq!(later.stats().misses, 0);
    let other = Stacks::new(Shape { encodings: [[Encoding::Q4_0; 2]; 2], ..Q4_K_M });
    assert!(other.engine(config, 0).restore_cache_state(&state).is_err());
}

/// Multiplies by rows that it dequantises itself.
struct Plain<'a>(RowFormat, &'a [f32]);

impl CustomKernel for Plain<'_> {
    fn multiply(&self, rows: &[u8], route: usize, out: &mut [f32]) {
        let (mut weights, width) = (vec![0.0; out.len() * self.0.width()], self.0.width());
        self.0.dequantize(rows, &mut weights).unwrap();
        for (out, row) in out.iter_mut().zip(weights.chunks(width)) {
            *out = row.iter().zip(&self.1[route * width..]).map(|(w, x)| w * x).sum();
        }
    }
}

#[test]
fn single_products_give_each_routes_output_and_read_once() {
    let (model, pool) = (Stacks::new(Q4_K_M), Pool::new(2));
    let [gate, up, down] = model.matrices[0].each_ref().map(|stack| &stack[0]);
    let opaque = Tensor::opaque(up.offset as u64, up.format.bytes(), up.rows());
    let ffn = Ffn::products(LayerId(3), &[gate.tensor(), opaque, down.tensor()]).experts(20);
    for (tokens, share) in [(1, 0.0), (1, 0.5), (5, 0.2), (128, 0.2)] {
        let config = Config::default().cache_share(share);
        let mut engine = Engine::in_place(model.reader(0), &[ffn], &config).unwrap();
        let batch = model.batch(0, tokens, 2);
        let routes = batch.routes.as_deref().unwrap();
        let by_route = Random(1).values(routes.len() * 256, 1.0);
        let plain = Plain(up.format, &by_route);
        let operands = [
            (Operand::PerToken, &batch.input[..]),
            (Operand::Custom(&plain), &[]),
            (Operand::PerRoute, &by_route),
        ];
        for (matrix, (operand, input)) in operands.into_iter().enumerate() {
            let mut out = vec![f32::NAN; routes.len() * 256];
            let call = Call::new(LayerId(3), input).routes(routes).product(matrix, operand);
            engine.run(call, &mut out, &pool).unwrap();
            let expected = routes.iter().enumerate().flat_map(|(index, route)| {
                let x = if matrix == 0 {
                    &input[route.token as usize * 256..]
                } else {
                    &by_route[index * 256..]
                };
                let x: Vec<f64> = x[..256].iter().map(|&it| f64::from(it * route.weight)).collect();
                model.matrices[0][matrix][route.expert as usize].times(&x)
            });
            assert!(error(&out, &expected.collect::<Vec<_>>()) < 0.01, "{matrix} for {tokens}");
        }
        assert_eq!(engine.stats().flash_bytes, routed_bytes(&model, &batch), "{tokens} at {share}");
        assert!(tokens > 1 || engine.stats().prefetch_hits > 0);
    }
}

fn schedules(count: u64) -> Tally {
    let (mut tally, pool) = (Tally::default(), Pool::new(2));
    for model in SMALL_SHAPES.map(Stacks::new) {
        let batches = CALLS.map(|(layer, tokens)| model.batch(layer, tokens, 8));
        let mut healthy = model.engine(Config::default(), 0);
        let expected =
            batches.each_ref().map(|it| it.run(&mut healthy, it.call(), &Inline).unwrap());
        for seed in 0..count {
            let mut random = Random(seed);
            let config = Config::default().cache_share([0.0, 0.1, 0.6][random.below(3)]);
            let engine = model.engine(config.buffer_bytes(random.below(2) << 20), seed);
            let mut faults = Faults::transient([0.002, 0.02, 0.2][random.below(3)]);
            // Only a checksum could show these.
            (faults.flipped_bit, faults.misdirected) = (0.0, 0.0);
            tally.run(engine, (&batches, &expected), faults, (seed, &mut random), &pool);
        }
    }
    tally
}

#[test]
fn seeded_fault_schedules() {
    let tally = schedules(40);
    assert!(tally.both_exceed(20), "{tally:?}");
}

#[test]
#[ignore = "takes a minute"]
fn ten_thousand_seeded_fault_schedules() {
    let tally = schedules(2500);
    assert!(tally.both_exceed(2000), "{tally:?}");
}

#[test]
fn reads_that_bring_nothing_are_an_error_even_into_a_slot_that_held_another_expert() {
    let (model, mut silent) = (Stacks::new(Q4_K_M), Faults::NONE);
    silent.untouched = 1.0;
    for share in [0.0, 0.1] {
        let mut engine = model.engine(Config::default().cache_share(share), 0);
        let (first, second) = (model.batch(0, 64, 1), model.batch(1, 1, 2));
        first.run(&mut engine, first.call(), &Inline).unwrap();
        engine.pack().reader().storage().set_faults(silent);
        let outcome = second.run(&mut engine, second.call(), &Inline);
        assert!(matches!(outcome, Err(Error::Io(io::Error::Unwritten { .. }))), "{outcome:?}");
    }
}

#[test]
fn a_split_read_only_file_runs_and_the_part_that_changes_is_named() {
    let (model, folder) =
        (Stacks::new(Q4_K_M), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let (paths, cut) =
        (["a", "b"].map(|it| folder.path().join(it)), model.matrices[1][0][0].offset);
    let write = |part: usize| {
        std::fs::write(&paths[part], [&model.image[..cut], &model.image[cut..]][part])
    };
    (0..2).try_for_each(write).unwrap();
    let mut permissions = paths[0].metadata().unwrap().permissions();
    permissions.set_readonly(true);
    std::fs::set_permissions(&paths[0], permissions).unwrap();

    let chain = Chain::open(&paths, Backend::Auto).unwrap();
    let base = chain.range(1).unwrap().start;
    let [gate, up, down] = model.matrices[1].each_ref().map(|stack| {
        Tensor::new(base + (stack[0].offset - cut) as u64, stack[0].format, stack[0].rows())
    });
    let ffns =
        [model.ffns[0], Ffn::new(LayerId(1), Activation::Silu, up, down).gate(gate).experts(20)];
    let reader = Reader::with_capacity(chain, 1 << 20).unwrap();
    let mut engine = Engine::in_place(reader, &ffns, &Config::default().cache_bytes(0)).unwrap();
    let batches = [0, 1].map(|layer| model.batch(layer, 30, 1));
    for batch in &batches {
        let expected = batch.run(&mut model.engine(Config::default(), 0), batch.call(), &Inline);
        assert_eq!(batch.run(&mut engine, batch.call(), &Inline), expected);
    }

    std::fs::File::options().write(true).open(&paths[1]).unwrap().set_len(5000).unwrap();
    let Err(Error::Io(error)) = batches[1].run(&mut engine, batches[1].call(), &Inline) else {
        panic!()
    };
    assert_eq!(engine.pack().reader().storage().locate(error.offset().unwrap()).unwrap().0, 1);
    assert!(batches[0].run(&mut engine, batches[0].call(), &Inline).is_ok());
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let (model, config) = (Stacks::new(FUSED), Config::default());
    let [gate, up, down] = model.matrices[0].each_ref().map(|stack| stack[0].tensor());
    let (first, second) = (LayerId(0), LayerId(1));
    let ffn = |layer, up| Ffn::new(layer, Activation::Silu, up, down);
    let beyond = Tensor::new(u64::MAX - 9, model.matrices[0][1][0].format, 352);
    let one = Ffn::products(first, &[up]);
    for (ffns, words) in [
        (vec![ffn(first, beyond)], "past the end"),
        (vec![ffn(first, up).experts(5000)], "past the end"),
        (vec![ffn(first, up).experts(usize::MAX)], "a million"),
        (vec![ffn(first, up).experts(0)], "no expert"),
        (vec![ffn(first, up.stride(8)).experts(2)], "overlap"),
        (vec![ffn(first, up.rows(300..400))], "no rows"),
        (vec![ffn(first, up.rows(0..32))], "shape of down"),
        (vec![ffn(first, Tensor::opaque(0, 8, 352))], "opaque"),
        (vec![ffn(first, up).usage(f32::NAN)], "usage"),
        (vec![Ffn::new(first, Activation::DRelu, up, down)], "no gate"),
        (vec![Ffn::products(first, &[gate; 4])], "more than three"),
        (vec![ffn(second, up), ffn(first, up)], "FFN 1 has a lower layer"),
        (vec![ffn(first, up), one], "another shape"),
        (vec![], "at least one"),
    ] {
        let refusal = Engine::in_place(model.reader(0), &ffns, &config).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
        assert_eq!(Profile::in_place(&model.reader(0), &ffns, &config).unwrap_err(), refusal);
    }

    let opaque = Ffn::products(second, &[Tensor::opaque(0, 8, 96)]);
    let mut engine = Engine::in_place(model.reader(0), &[ffn(first, up), opaque], &config).unwrap();
    let shape = engine.layer(first).unwrap();
    assert_eq!(
        (shape.banks, shape.width, shape.neurons, engine.layer(LayerId(2))),
        (1, 96, 352, None)
    );
    let x = [0.0; 96];
    for (call, words) in [
        (Call::new(LayerId(2), &x), "no layer 2"),
        (Call::new(first, &x[..95]), "whole tokens"),
        (Call::new(first, &x).select(Selection::Given(&[&[1]])), "no selection"),
        (Call::new(first, &x).product(2, Operand::PerToken), "no such matrix"),
        (Call::new(first, &x).product(0, Operand::PerToken), "length of the output"),
        (Call::new(first, &x).product(0, Operand::PerRoute), "needs routes"),
        (Call::new(second, &x), "single products only"),
        (Call::new(second, &x).product(0, Operand::PerToken), "custom kernel"),
    ] {
        let refusal = engine.run(call, &mut [0.0; 96], &Inline).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}
