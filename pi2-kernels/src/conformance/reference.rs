//! The arithmetic in f64, and how far rounding may take a result from it.

use alloc::vec;
use alloc::vec::Vec;

use super::failure::{Call, Failure};
use super::harness::Expected;
use crate::format::BLOCK;
use crate::{Activation, Block, RowFormat};

/// The error of a sum whose factors are rounded to 15 bits, as a share of its largest term, over
/// the root of their number.
pub(super) const FINE: f64 = 1e-4;
/// The same at 7 bits.
pub(super) const COARSE: f64 = 0.012;

pub(super) fn values(format: RowFormat, rows: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; rows.len() / format.bytes() * format.width()];
    format.dequantize(rows, &mut values).expect("whole rows");
    values
}

/// The product of a token with the `values` of a row in `format`.
pub(super) fn dot(format: RowFormat, values: &[f32], x: impl Iterator<Item = Block>) -> Expected {
    let (mut value, mut size) = (0.0, 0.0);
    for (weights, x) in values.chunks(BLOCK).zip(x) {
        let sum: f64 =
            weights.iter().zip(x.levels).map(|(&w, x)| f64::from(w) * f64::from(x)).sum();
        let levels: i32 = x.levels.iter().map(|&level| i32::from(level).abs()).sum();
        value += sum * f64::from(x.scale);
        size += f64::from(peak(weights)) * f64::from(levels) * f64::from(x.scale);
    }
    // Some of GGUF's types have minimums, which cancel much of a product.
    let share = if format.encoding().is_writable() { 2e-6 } else { 1e-5 };
    Expected { value, tolerance: share * size + 1e-12 }
}

pub(super) fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| value.abs().max(peak))
}

/// One plus a weighted sum of rows.
pub(super) struct Sum {
    columns: Vec<f64>,
    /// The largest term of each block.
    peaks: Vec<f64>,
    terms: usize,
}

impl Sum {
    /// What an output holds before the sum is added.
    pub const START: f32 = 1.0;

    /// Each term is the bytes of `width` weights in `format`, and their weight.
    pub fn of<'a>(
        format: RowFormat,
        width: usize,
        terms: impl Iterator<Item = (&'a [u8], f64)>,
    ) -> Self {
        let (columns, peaks) = (vec![Self::START.into(); width], vec![0.0; width / BLOCK]);
        let mut sum = Self { columns, peaks, terms: 0 };
        for (row, weight) in terms {
            let values = values(format, row);
            sum.columns
                .iter_mut()
                .zip(&values)
                .for_each(|(sum, &it)| *sum += weight * f64::from(it));
            for (most, block) in sum.peaks.iter_mut().zip(values.chunks(BLOCK)) {
                *most = most.max(weight.abs() * f64::from(peak(block)));
            }
            sum.terms += 1;
        }
        sum
    }

    /// Compares it with one token of `out`. `step` is [`FINE`] or [`COARSE`].
    pub fn compare(&self, call: Call, out: &[f32], token: usize, step: f64) -> Result<(), Failure> {
        let step = step * libm::sqrt(self.terms as f64);
        self.columns.iter().enumerate().try_for_each(|(column, &value)| {
            let index = token * self.columns.len() + column;
            let tolerance = 3e-5 + step * self.peaks[column / BLOCK];
            call.near(index, out[index], Expected { value, tolerance })
        })
    }
}

pub(super) const ACTIVATIONS: [Activation; 9] = [
    Activation::Silu,
    Activation::Relu,
    Activation::Gelu,
    Activation::FatRelu(0.1),
    Activation::GeluErf,
    Activation::GPT_OSS,
    // Low enough for random neurons to pass it often.
    Activation::ClampedSwiglu { alpha: 1.3, limit: 0.4 },
    Activation::DRelu,
    Activation::SquaredRelu,
];

pub(super) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu | Activation::DRelu => x.max(0.0),
        Activation::FatRelu(threshold) if x <= f64::from(threshold) => 0.0,
        Activation::FatRelu(_) => x,
        Activation::Silu => x / (1.0 + libm::exp(-x)),
        Activation::Gelu => {
            let slope = libm::sqrt(core::f64::consts::FRAC_2_PI);
            0.5 * x * (1.0 + libm::tanh(slope * (x + 0.044715 * x * x * x)))
        }
        Activation::GeluErf => 0.5 * x * (1.0 + libm::erf(x / core::f64::consts::SQRT_2)),
        Activation::SquaredRelu => x.max(0.0) * x.max(0.0),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = x.min(limit.into());
            x / (1.0 + libm::exp(-f64::from(alpha) * x))
        }
    }
}

/// What the activated gate is multiplied by.
pub(super) fn factor(activation: Activation, up: f64) -> f64 {
    match activation {
        Activation::DRelu => up.max(0.0),
        Activation::ClampedSwiglu { limit, .. } => up.clamp(-f64::from(limit), limit.into()) + 1.0,
        _ => up,
    }
}
