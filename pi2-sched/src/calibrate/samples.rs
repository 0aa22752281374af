//! What a matrix or an FFN was given, and what it should give.

use super::compensate::Background;
use super::statistics::all_finite;
use crate::error::{Error, expect};

/// Inputs that a matrix or an FFN saw on typical text, one token after another.
///
/// A few thousand tokens are enough. [`new`](Self::new) is all that calibration needs; the other
/// methods let each layer of a model make up for the errors of the layers before it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Samples<'a> {
    pub(super) inputs: &'a [f32],
    pub(super) original: Option<&'a [f32]>,
    pub(super) targets: Option<&'a [f32]>,
    pub(super) predictor_inputs: Option<&'a [f32]>,
    importance: Option<&'a [f32]>,
    pub(super) background: Option<&'a Background>,
    held_out: Option<usize>,
}

impl<'a> Samples<'a> {
    /// The fewest tokens that calibration accepts.
    pub const MIN_TOKENS: usize = 32;

    /// The inputs that the weights will see when the model runs.
    pub fn new(inputs: &'a [f32]) -> Self {
        let (original, targets, predictor_inputs, importance, background, held_out) =
            Default::default();
        Self { inputs, original, targets, predictor_inputs, importance, background, held_out }
    }

    /// Says that the inputs come from layers that are already quantised, and that the original
    /// model had these in their place. The weights are moved towards the original outputs.
    pub fn original(self, inputs: impl Into<Option<&'a [f32]>>) -> Self {
        Self { original: inputs.into(), ..self }
    }

    /// Aims at these outputs, in place of the original weights' own. Where outputs are added to a
    /// residual stream, add what that stream lacks of the original model's.
    pub fn targets(self, outputs: impl Into<Option<&'a [f32]>>) -> Self {
        Self { targets: outputs.into(), ..self }
    }

    /// Multiplies each token's errors by a factor. Where outputs are added to a residual stream,
    /// one over its length keeps the few tokens with huge activations from drowning the rest.
    pub fn importance(self, factors: impl Into<Option<&'a [f32]>>) -> Self {
        Self { importance: factors.into(), ..self }
    }

    /// Says that these are an expert's share of a layer's tokens. What they leave open is then taken from
    /// all of those, which is faster, and keeps an expert that was rarely chosen from being fitted to chance.
    pub fn background(self, background: impl Into<Option<&'a Background>>) -> Self {
        Self { background: background.into(), ..self }
    }

    /// What a bank's own predictor reads, as with [`PredictedFrom`](crate::Selection::PredictedFrom).
    pub fn predictor_inputs(self, inputs: impl Into<Option<&'a [f32]>>) -> Self {
        Self { predictor_inputs: inputs.into(), ..self }
    }

    /// Fits nothing to the last `tokens` tokens, and keeps them for setting thresholds and for
    /// measuring. The default is an eighth.
    pub fn hold_out(self, tokens: usize) -> Self {
        Self { held_out: Some(tokens), ..self }
    }

    /// Checks them against `width` inputs and `outputs` outputs, and says how many to fit to.
    pub(super) fn check(&self, width: usize, outputs: usize) -> Result<usize, Error> {
        let tokens = self.inputs.len() / width;
        let parts = [
            ("values of whole sample inputs", Some(self.inputs), width),
            ("values of the original inputs", self.original, width),
            ("values of the predictor's inputs", self.predictor_inputs, width),
            ("values of the targets", self.targets, outputs),
            ("factors of importance", self.importance, 1),
        ];
        for (what, values, width) in parts {
            let Some(values) = values else { continue };
            expect(what, tokens * width, values.len())?;
            if !all_finite(values) {
                return Err(Error::Invalid("a sample holds NaN or infinity; check the model"));
            }
        }
        if tokens < Self::MIN_TOKENS {
            return Err(Error::Invalid("calibration needs 32 tokens, and thousands are better"));
        }
        match self.held_out.unwrap_or(tokens / 8) {
            held_out if (2..tokens).contains(&held_out) => Ok(tokens - held_out),
            _ => Err(Error::Invalid("hold out at least two samples, and not all of them")),
        }
    }

    /// The inputs that the unquantised weights are judged on.
    pub(super) fn exact_inputs(&self) -> &'a [f32] {
        self.original.unwrap_or(self.inputs)
    }

    /// Multiplies each token of `values` by its importance.
    pub(super) fn weigh(&self, mut values: Vec<f32>, width: usize) -> Vec<f32> {
        for (token, factor) in values.chunks_mut(width).zip(self.importance.unwrap_or_default()) {
            token.iter_mut().for_each(|value| *value *= factor);
        }
        values
    }

    /// The first `tokens` inputs, and what they lack of the original ones, both weighted.
    pub(super) fn weighted_inputs(
        &self,
        tokens: usize,
        width: usize,
    ) -> (Vec<f32>, Option<Vec<f32>>) {
        let inputs = &self.inputs[..tokens * width];
        let lacking = |original: &[f32]| original.iter().zip(inputs).map(|(a, b)| a - b).collect();
        (self.weigh(inputs.to_vec(), width), self.original.map(|it| self.weigh(lacking(it), width)))
    }
}
