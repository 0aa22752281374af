use pi2_sched::{Inline, Pool};

use super::*;
use crate::sample::Random;

const POSITIONS: usize = 300;

/// Values that `f16` holds exactly.
fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut random = Random::new(seed);
    (0..len).map(|_| random.below(512) as f32 / 128.0 - 2.0).collect()
}

fn reference(heads: Heads, pattern: &Pattern, position: usize, [q, k, v]: [&[f32]; 3]) -> Vec<f64> {
    let seen = |key: &usize| match pattern.mask {
        Mask::Causal => *key <= position,
        Mask::Window(window) => *key <= position && position - key < window,
        Mask::Prefix(len) => *key < len,
    };
    let mut out = vec![0.0; heads.width()];
    for (head, out) in out.chunks_mut(heads.dim).enumerate() {
        let query = &q[position * heads.width() + head * heads.dim..][..heads.dim];
        let mut total = 0.0;
        for key in (0..POSITIONS).filter(seen) {
            let at = key * heads.kv_width() + head / heads.group() * heads.dim;
            let dot: f64 = query.iter().zip(&k[at..]).map(|(&q, &k)| f64::from(q * k)).sum();
            let weight = (dot * f64::from(pattern.scale)).exp();
            total += weight;
            out.iter_mut().zip(&v[at..]).for_each(|(out, &v)| *out += weight * f64::from(v));
        }
        out.iter_mut().for_each(|out| *out /= total);
    }
    out
}

#[test]
fn batches_match_f64_and_single_tokens_match_batches_exactly() {
    const START: usize = 243;
    let pool = Pool::new(3);
    let shapes = [(2, 2, 16), (4, 2, 48), (9, 3, 64), (4, 1, 32), (5, 1, 32), (29, 1, 16)];
    for (query, kv, dim) in shapes {
        let heads = Heads { query, kv, dim };
        let q = noise(POSITIONS * heads.width(), 1);
        let [k, v] = [2, 3].map(|seed| noise(POSITIONS * heads.kv_width(), seed));
        for math in pi2_kernels::Kernels::available().map(Math::beside) {
            let mut cache = KvCache::new(2, heads, POSITIONS).unwrap();
            cache.layer(1).store(math, 0, &k, &v);
            cache.layer(0).store(math, 0, &v, &k);
            let cache = cache.layer(1);
            let mut attention = Attention::new(math, heads, POSITIONS);
            for mask in [Mask::Causal, Mask::Window(1), Mask::Window(37), Mask::Prefix(261)] {
                let pattern = Pattern { mask, scale: 0.2, bias: None };
                let queries = &q[START * heads.width()..];
                let mut batch = vec![f32::NAN; queries.len()];
                attention.run(&pool, &cache, &pattern, START, queries, &mut batch);
                for (position, row) in (START..).zip(batch.chunks(heads.width())).step_by(4) {
                    let want = reference(heads, &pattern, position, [&q, &k, &v]);
                    for (&got, want) in row.iter().zip(want) {
                        assert!((f64::from(got) - want).abs() < 1e-4, "{heads:?} {mask:?}");
                    }
                    let query = &q[position * heads.width()..][..heads.width()];
                    let mut single = vec![f32::NAN; heads.width()];
                    attention.run(&Inline, &cache, &pattern, position, query, &mut single);
                    assert_eq!(single, row, "{heads:?} {mask:?} at {position}");
                }
            }
        }
    }
}

const HEADS: Heads = Heads { query: 4, kv: 2, dim: 32 };
const CAUSAL: Pattern = Pattern { mask: Mask::Causal, scale: 0.2, bias: None };

fn attend(math: Math, [q, k, v]: [&[f32]; 3]) -> Vec<f32> {
    let mut cache = KvCache::new(1, HEADS, POSITIONS).unwrap();
    let (mut cache, mut out) = (cache.layer(0), vec![0.0; q.len()]);
    cache.store(math, 0, k, v);
    Attention::new(math, HEADS, POSITIONS).run(&Inline, &cache, &CAUSAL, 0, q, &mut out);
    out
}

#[test]
fn keys_and_values_outside_the_range_of_f16_match_f64() {
    for power in [-70, -30, -20, 15, 20, 70] {
        // Each position has a size of its own.
        let scaled = |width: usize, seed, power: i32| -> Vec<f32> {
            let factor = |at: usize| 2_f32.powi(power - (at / width % 3) as i32);
            noise(POSITIONS * width, seed)
                .iter()
                .enumerate()
                .map(|(at, x)| x * factor(at))
                .collect()
        };
        let q = scaled(HEADS.width(), 1, -power);
        let [k, v] = [2, 3].map(|seed| scaled(HEADS.kv_width(), seed, power));
        for math in pi2_kernels::Kernels::available().map(Math::beside) {
            let out = attend(math, [&q, &k, &v]);
            for (position, row) in out.chunks(HEADS.width()).enumerate().step_by(13) {
                for (&got, want) in
                    row.iter().zip(reference(HEADS, &CAUSAL, position, [&q, &k, &v]))
                {
                    let error = (f64::from(got) - want).abs() / 2_f64.powi(power);
                    assert!(error < 1e-4, "2^{power}: {got} against {want}");
                }
            }
        }
    }
}

#[test]
fn a_key_or_value_that_is_not_finite_spoils_the_tokens_that_see_it_and_no_others() {
    const AT: usize = 100;
    let q = noise(POSITIONS * HEADS.width(), 1);
    let sound = noise(POSITIONS * HEADS.kv_width(), 2);
    for wrong in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut spoilt = sound.clone();
        spoilt[AT * HEADS.kv_width() + 5] = wrong;
        for math in pi2_kernels::Kernels::available().map(Math::beside) {
            for out in [attend(math, [&q, &spoilt, &sound]), attend(math, [&q, &sound, &spoilt])] {
                let (before, after) = out.split_at(AT * HEADS.width());
                assert!(before.iter().all(|x| x.is_finite()), "{wrong}");
                assert!(after.chunks(HEADS.width()).all(|row| row[0].is_nan()), "{wrong}");
            }
        }
    }
}
