//! Products at eight bits, which are several times as fast as in f32. They err by a few parts in a
//! thousand, a twentieth of what four bits do, so they serve for what a fit aims at.

use std::borrow::Cow;

use pi2_kernels::{BLOCK, BundleFormat, Encoding, InputGroup, RowFormat};

use super::Calibrator;
use super::algebra::copy;
use super::evaluate::{GateUp, RUN, Rows, down_of, tokens};
use crate::error::Error;
use crate::pack::Weights;
use crate::workers::try_for_each;

/// The down matrix with a row for each output.
pub(super) fn down_rows<'a>(weights: Weights<'a>, width: usize) -> Cow<'a, [f32]> {
    match weights.down_by_neuron {
        true => copy(down_of(weights, width).t()).into_raw_vec_and_offset().0.into(),
        false => weights.down.into(),
    }
}

impl Calibrator<'_> {
    /// As [`run_rows`](Self::run_rows) to within a few parts in a thousand, and several times as fast.
    ///
    /// # Errors
    /// As that, or for a weight that is not finite.
    pub fn estimate_rows(
        &self,
        width: usize,
        weights: &[f32],
        x: &[f32],
    ) -> Result<Vec<f32>, Error> {
        let rows = tokens(weights, width)?;
        if rows == 0 || !width.is_multiple_of(BLOCK) {
            return self.run_rows(width, weights, x);
        }
        let matrix = self.at_eight_bits(width, weights, None)?;
        let mut out = vec![0.0; rows * tokens(x, width)?];
        self.each_run(x, width, &mut out, rows, |_, x, out| matrix.project(self.kernels, x, out))?;
        Ok(out)
    }

    /// The same for [`run_weights`](Self::run_weights).
    ///
    /// # Errors
    /// As that, or for a weight that is not finite.
    pub fn estimate_weights(
        &self,
        format: BundleFormat,
        weights: Weights,
        x: &[f32],
    ) -> Result<Vec<f32>, Error> {
        let (neurons, width) = (weights.neurons(format)?, format.width());
        if !neurons.is_multiple_of(BLOCK) {
            return self.run_weights(format, weights, x);
        }
        let up = self.at_eight_bits(width, weights.up, weights.up_bias)?;
        let (first, second) = match weights.gate {
            Some(gate) => (self.at_eight_bits(width, gate, weights.gate_bias)?, Some(up)),
            None => (up, None),
        };
        let gate_up = GateUp { format, first, second };
        let down = self.at_eight_bits(neurons, &down_rows(weights, width), None)?;
        let mut out = vec![0.0; tokens(x, width)? * width];
        self.each_run(x, width, &mut out, width, |_, x, out| {
            let mut hidden = vec![0.0; x.tokens() * neurons];
            gate_up.hidden(self.kernels, x, &mut hidden)?;
            let mut groups = vec![InputGroup::ZERO; InputGroup::needed(x.tokens(), neurons)];
            down.project(self.kernels, self.kernels.quantize(&hidden, neurons, &mut groups)?, out)
        })?;
        Ok(out)
    }

    fn at_eight_bits(
        &self,
        width: usize,
        weights: &[f32],
        biases: Option<&[f32]>,
    ) -> Result<Rows, Error> {
        let format = RowFormat::new(Encoding::Q8, width)?;
        let mut bytes = vec![0; weights.len() / width * format.bytes()];
        let tasks = weights.chunks(RUN * width).zip(bytes.chunks_mut(RUN * format.bytes()));
        try_for_each(self.workers, tasks, |(weights, bytes)| format.quantize(weights, bytes))?;
        Ok(Rows { format, bytes, biases: biases.unwrap_or_default().to_vec() })
    }
}
