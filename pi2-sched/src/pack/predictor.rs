//! Guessing which neurons matter, from a small copy of the weights that stays in RAM.

use core::cmp::Ordering;
use core::ops::Range;

use pi2_kernels::{Activation, Encoding, Input, InputGroup, Kernels, Matrix, RowFormat};

use crate::error::Error;
use crate::workers::{Workers, matmul};

/// The form of a predictor. With `f` the input, or its projection to a lower rank, a neuron's score is:
///
/// | Form | Score |
/// |---|---|
/// | plain | `a·f + bias` |
/// | [product](Self::is_product) | `gain × abs(activation(a·f + bias) × (b·f + bias))` |
/// | [centred](Self::is_centered) | `gain × abs(estimated output − stand-in)` |
///
/// A *stand-in* is the value that a neuron counts as when it is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PredictorShape {
    pub(crate) neurons: usize,
    /// The rows that take the input to the width of `scores`.
    pub(crate) projection: Option<RowFormat>,
    /// Whether a ReLU follows the projection.
    pub(crate) rectified: bool,
    pub(crate) scores: RowFormat,
    pub(crate) product: bool,
    pub(crate) centered: bool,
}

impl PredictorShape {
    /// The rank that the input is projected to first, if it is.
    pub fn rank(self) -> Option<usize> {
        self.projection.map(|_| self.scores.width())
    }

    /// The encoding of each neuron's rows.
    pub fn encoding(self) -> Encoding {
        self.scores.encoding()
    }

    /// Whether a ReLU follows its projection, as in the trained predictors that checkpoints bring.
    pub fn is_rectified(self) -> bool {
        self.rectified
    }

    /// Whether it estimates the product of gate and up, and not just whether the gate fires.
    pub fn is_product(self) -> bool {
        self.product
    }

    /// Whether a neuron that it skips counts as a usual value of its own, and not as zero.
    pub fn is_centered(self) -> bool {
        self.centered
    }

    /// The sizes of its parts, in the order stored: the projection; the rows `a`; their biases;
    /// for a product the rows `b` and their biases; the gains; and if it is centred, the stand-ins and
    /// the bank's output for them. All but the rows are f32.
    fn sizes(self) -> [u64; 8] {
        let neurons = self.neurons as u64;
        let (rows, floats) = (neurons * self.scores.bytes() as u64, neurons * 4);
        let projection =
            self.projection.map_or(0, |row| row.bytes() as u64 * self.scores.width() as u64);
        let [product, centered] = [self.product, self.centered].map(u64::from);
        let (gains, output) = (
            floats * (product | centered),
            4 * self.projection.unwrap_or(self.scores).width() as u64,
        );
        [
            projection,
            rows,
            floats,
            rows * product,
            floats * product,
            gains,
            floats * centered,
            output * centered,
        ]
    }

    fn parts(self, mut weights: &[u8]) -> [&[u8]; 8] {
        self.sizes().map(|size| weights.split_off(..size as usize).unwrap_or_default())
    }

    /// Each neuron's stand-in, and the bank's output if all had theirs. Both are empty unless it is centred.
    pub(crate) fn stand_ins(self, weights: &[u8]) -> [&[[u8; 4]]; 2] {
        let [.., values, output] = self.parts(weights);
        [values.as_chunks().0, output.as_chunks().0]
    }

    pub(crate) fn bytes(self) -> u64 {
        self.sizes().iter().sum()
    }

    /// The floats of scratch that one token needs.
    pub(crate) fn scratch(self) -> usize {
        self.rank().unwrap_or(0) + self.neurons * (1 + usize::from(self.product))
    }

    /// Scores a run of neurons, not empty, for each token of `x`, token after token. `weights` has
    /// [`bytes`](Self::bytes) bytes, and `scratch` has room for that many tokens.
    pub(crate) fn score<'s>(
        self,
        (weights, neurons): (&[u8], Range<usize>),
        activation: Activation,
        x: Input,
        scratch: Scratch<'s>,
        (kernels, workers): (Kernels, &dyn Workers),
    ) -> Result<&'s [f32], Error> {
        let [projection, parts @ .., _] = self.parts(weights);
        let [a, a_biases, b, b_biases, gains, stand_ins] = parts.map(|part| {
            let each = part.len() / self.neurons;
            &part[neurons.start * each..neurons.end * each]
        });
        let neurons = neurons.len();
        let (scores, floats) = scratch.floats.split_at_mut(x.tokens() * neurons);
        let (ups, floats) = floats.split_at_mut(scores.len() * usize::from(self.product));

        let features = match self.projection {
            None => x,
            Some(format) => {
                let low = &mut floats[..x.tokens() * self.scores.width()];
                matmul(workers, kernels, x, &mut [(Matrix::new(format, projection)?, low)])?;
                if self.rectified {
                    Activation::Relu.apply(low);
                }
                kernels.quantize(low, self.scores.width(), scratch.groups)?
            }
        };
        let (a, b) = (Matrix::new(self.scores, a)?, Matrix::new(self.scores, b)?);
        matmul(workers, kernels, features, &mut [(a, scores), (b, ups)])?;

        for scores in scores.chunks_mut(neurons) {
            scores.iter_mut().zip(floats_of(a_biases)).for_each(|(score, bias)| *score += bias);
        }
        for ups in ups.chunks_mut(neurons) {
            ups.iter_mut().zip(floats_of(b_biases)).for_each(|(up, bias)| *up += bias);
        }
        if self.product || self.centered {
            kernels.activate(activation, scores, self.product.then_some(ups))?;
            for scores in scores.chunks_mut(neurons) {
                scores.iter_mut().zip(floats_of(stand_ins)).for_each(|(score, it)| *score -= it);
                scores
                    .iter_mut()
                    .zip(floats_of(gains))
                    .for_each(|(score, it)| *score = it * score.abs());
            }
        }
        Ok(scores)
    }
}

/// The lowest score that one token selects: `threshold`, raised until at most `max_share` of
/// `scores` reach it. At least one neuron is allowed, and equal scores are selected together.
pub(crate) fn cutoff(scores: &[f32], threshold: f32, max_share: f32) -> f32 {
    // Flips a negative float's bits so that floats sort as integers do, and flips them back.
    let sortable = |bits: i32| bits ^ ((bits >> 31) as u32 >> 1) as i32;
    let float = |key: i64| f32::from_bits(sortable(key as i32) as u32);
    let reaching = |cutoff: f32| scores.iter().map(|&score| u32::from(score >= cutoff)).sum();
    let most = ((max_share * scores.len() as f32) as u32).max(1);
    if max_share >= 1.0 || most >= reaching(threshold) {
        return threshold;
    }
    // Bisection needs no scratch, and each pass vectorises.
    let [mut low, mut high] =
        [threshold, f32::INFINITY].map(|bound| i64::from(sortable(bound.to_bits() as i32)));
    while high - low > 1 {
        let middle = low.midpoint(high);
        match most.cmp(&reaching(float(middle))) {
            Ordering::Equal => return float(middle),
            Ordering::Less => low = middle,
            Ordering::Greater => high = middle,
        }
    }
    float(low)
}

/// Working memory for [`PredictorShape::score`].
pub(crate) struct Scratch<'a> {
    pub floats: &'a mut [f32],
    pub groups: &'a mut [InputGroup],
}

pub(crate) fn floats_of(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::cutoff;

    #[test]
    fn the_cutoff_keeps_the_best_scores() {
        let scores = [3.0, -1.0, 0.0, -7.5, 1e30, -1e-20, 2.0, 2.0];
        let count = |threshold, share| {
            let cutoff = cutoff(&scores, threshold, share);
            scores.iter().filter(|&&score| score >= cutoff).count()
        };
        let counts: [_; 9] = core::array::from_fn(|n| count(f32::NEG_INFINITY, n as f32 / 8.0));
        assert_eq!(counts, [1, 1, 2, 4, 4, 5, 6, 7, 8]);
        assert_eq!(count(2.5, 0.5), 2);
    }
}
