//! Norms, rotations and softmax.

use std::f32::consts::{LN_2, LOG2_E};

use super::{Math, Simd, reduce, vectorize};

impl Math {
    /// `x += y`.
    pub fn add(self, x: &mut [f32], y: &[f32]) {
        vectorize!(self, |_s| for (x, y) in x.iter_mut().zip(y) {
            *x += y;
        });
    }

    /// Whether no element is infinite or NaN.
    pub fn all_finite(self, x: &[f32]) -> bool {
        vectorize!(self, |_s| x.iter().fold(true, |finite, x| finite & x.is_finite()))
    }

    /// The inner product.
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        vectorize!(self, |s| dot(s, a, b))
    }

    /// Divides `x` by its root mean square and multiplies it by `weight`.
    pub fn rms_norm(self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        vectorize!(self, |s| {
            let mut mean = dot(s, x, x) / x.len() as f32 + epsilon;
            if mean == f32::INFINITY {
                // The squares overflowed, which would make every element zero.
                x.iter_mut().for_each(|x| *x /= (1_u128 << 80) as f32);
                mean = dot(s, x, x) / x.len() as f32;
            }
            let scale = mean.sqrt().recip();
            for (x, weight) in x.iter_mut().zip(weight) {
                *x = *x * scale * weight;
            }
        });
    }

    /// Subtracts the mean, after which [`Self::rms_norm`] is a layer norm.
    pub fn center(self, x: &mut [f32]) {
        vectorize!(self, |s| {
            let (vectors, rest) = x.as_chunks();
            let mut sum = s.splat(0.0);
            for vector in vectors {
                sum = s.add(sum, s.load(vector));
            }
            let mean = (s.sum(sum) + rest.iter().sum::<f32>()) / x.len() as f32;
            for x in x.iter_mut() {
                *x -= mean;
            }
        });
    }

    /// Rotates element `i` of each head against element `i + half`. `turn` holds a cosine for
    /// each pair and then a sine for each, so it is as long as a head.
    pub fn rotate(self, heads: &mut [f32], turn: &[f32]) {
        let (cos, sin) = turn.split_at(turn.len() / 2);
        let (cos, sin) = (cos.as_chunks().0, sin.as_chunks().0);
        vectorize!(self, |s| for head in heads.chunks_exact_mut(turn.len()) {
            let (low, high) = head.as_chunks_mut().0.split_at_mut(cos.len());
            for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
                let (a, b, cos, sin) = (s.load(low), s.load(high), s.load(cos), s.load(sin));
                *low = s.lanes(s.sub(s.mul(a, cos), s.mul(b, sin)));
                *high = s.lanes(s.mul_add(a, sin, s.mul(b, cos)));
            }
        });
    }

    /// The index of the first largest element.
    pub fn argmax(self, x: &[f32]) -> usize {
        const RUN: usize = 512;
        let (mut best, mut start) = (f32::NEG_INFINITY, 0);
        vectorize!(self, |s| for (index, run) in x.chunks(RUN).enumerate() {
            let top = largest(s, run);
            if top > best {
                (best, start) = (top, index * RUN);
            }
        });
        start + x[start..].iter().position(|&value| value == best).unwrap_or(0)
    }

    /// Replaces `x` by its softmax, and returns the logarithm of the sum of its exponentials.
    pub fn softmax(self, x: &mut [f32]) -> f32 {
        vectorize!(self, |s| {
            let top = largest(s, x);
            let (vectors, rest) = x.as_chunks_mut();
            let mut sum = exp_in_place(s, vectors, top);
            for x in rest {
                *x = (*x - top).exp();
                sum += *x;
            }
            let scale = sum.recip();
            for x in x.iter_mut() {
                *x *= scale;
            }
            top + sum.ln()
        })
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut sums = [s.splat(0.0); 4];
    for (a, b) in a.iter().zip(b) {
        let (a, b) = (a.as_chunks().0, b.as_chunks().0);
        for i in 0..4 {
            sums[i] = s.mul_add(s.load(&a[i]), s.load(&b[i]), sums[i]);
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    s.sum(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))) + rest
}

#[inline(always)]
pub(crate) fn largest<const N: usize>(s: impl Simd<N>, x: &[f32]) -> f32 {
    let (vectors, rest) = x.as_chunks();
    let mut top = s.splat(f32::NEG_INFINITY);
    for vector in vectors {
        top = s.max(s.load(vector), top);
    }
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    rest.iter().copied().fold(reduce(s.lanes(top), larger), larger)
}

/// Replaces each `x`, at most `top`, by `exp(x - top)` and returns their sum. Minus infinity
/// gives exactly zero.
#[inline(always)]
pub(crate) fn exp_in_place<const N: usize>(
    s: impl Simd<N>,
    vectors: &mut [[f32; N]],
    top: f32,
) -> f32 {
    /// Adding this rounds to an integer and leaves it, biased, in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    /// The Taylor series of `2^f`, highest power first.
    const SERIES: [f32; 7] = {
        let mut terms = [1.0; 7];
        let mut power = 1;
        while power < 7 {
            terms[6 - power] = terms[7 - power] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    let mut sum = s.splat(0.0);
    for vector in vectors {
        let power = s.mul(s.sub(s.load(vector), s.splat(top)), s.splat(LOG2_E));
        let power = s.max(s.splat(-127.0), power);
        let rounded = s.add(power, s.splat(ROUND));
        let fraction = s.sub(power, s.sub(rounded, s.splat(ROUND)));
        let mut value = s.splat(SERIES[0]);
        for &term in &SERIES[1..] {
            value = s.mul_add(value, fraction, s.splat(term));
        }
        value = s.mul(value, s.shift_to_exponent(rounded));
        *vector = s.lanes(value);
        sum = s.add(sum, value);
    }
    s.sum(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave(len: usize) -> Vec<f32> {
        (0..len).map(|i| (i as f32 * 1.7).sin() * 9.0 + 2.0).collect()
    }

    fn cases() -> impl Iterator<Item = (Math, Vec<f32>)> {
        [1, 7, 8, 33, 576, 1500]
            .into_iter()
            .flat_map(|len| [(Math::PORTABLE, wave(len)), (Math::detect(), wave(len))])
    }

    #[test]
    fn softmax_matches_f64() {
        for (math, mut x) in cases() {
            x.insert(0, f32::NEG_INFINITY);
            let sum: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
            let mut got = x.clone();
            assert!((f64::from(math.softmax(&mut got)) - sum.ln()).abs() < 1e-5);
            for (got, x) in got.into_iter().zip(x) {
                let want = f64::from(x).exp() / sum;
                assert!((f64::from(got) - want).abs() <= want * 1e-5, "{got} against {want}");
            }
        }
    }

    #[test]
    fn layer_norm_matches_f64() {
        for (math, x) in cases() {
            let n = x.len() as f64;
            let mean = x.iter().map(|&x| f64::from(x)).sum::<f64>() / n;
            let variance = x.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / n;
            let mut got = x.clone();
            math.center(&mut got);
            math.rms_norm(&mut got, &x, 1e-5);
            for (got, x) in got.into_iter().zip(x.into_iter().map(f64::from)) {
                assert!((f64::from(got) - (x - mean) / (variance + 1e-5).sqrt() * x).abs() < 1e-4);
            }
        }
    }

    #[test]
    fn a_norm_survives_squares_that_overflow() {
        for (math, x) in cases() {
            let [usual, huge] = [1.0, 1e30].map(|factor| {
                let mut scaled: Vec<_> = x.iter().map(|x| x * factor).collect();
                math.rms_norm(&mut scaled, &x, 1e-9);
                scaled
            });
            assert!(usual.iter().zip(huge).all(|(usual, huge)| (usual - huge).abs() < 1e-4));
        }
    }

    #[test]
    fn argmax_finds_the_first_largest() {
        for (math, x) in cases() {
            for at in [0, x.len() / 2, x.len() - 1] {
                let mut x = x.clone();
                x[at] = 50.0;
                x.push(50.0);
                assert_eq!(math.argmax(&x), at);
            }
        }
    }
}
