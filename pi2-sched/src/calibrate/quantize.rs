//! Rounding an FFN, or any other matrix, with the help of samples.

use std::borrow::Cow;

use pi2_kernels::{BundleFormat, RowFormat};

use super::algebra::columns;
use super::compensate::{Blocks, Compensator, Correction};
use super::estimate::down_rows;
use super::evaluate::{GateUp, down_of};
use super::statistics::{all_finite, relative_error};
use super::{Background, Calibrator, Samples};
use crate::error::{Error, expect};
use crate::pack::{Bank, BankInfo, Quality, Weights};

impl Calibrator<'_> {
    /// Rounds an FFN so that its outputs on `samples` change least, and measures the error. Eight
    /// bits have little to gain, and are rounded plainly.
    ///
    /// # Errors
    /// As [`Bank::quantize`], or for samples that are too few, of the wrong size or not finite.
    pub fn quantize(
        &self,
        format: BundleFormat,
        weights: Weights,
        samples: Samples,
    ) -> Result<Bank, Error> {
        let width = format.width();
        let fitted = samples.check(width, width)?;
        let mut bank = match has_precise_gate_up(format) {
            true => self.nearest(format, weights)?,
            false => self.round_gate_up(format, weights, samples)?,
        };
        // Down makes up for the errors before it, even at eight bits.
        if !has_precise_gate_up(format) || !is_precise(format.down()) {
            self.round_down(&mut bank, weights, samples, fitted)?;
        }
        self.measure(&mut bank, weights, &samples.exact_inputs()[fitted * width..])?;
        Ok(bank)
    }

    /// Does as [`Bank::quantize`], on the workers.
    ///
    /// # Errors
    /// As that.
    pub fn nearest(&self, format: BundleFormat, weights: Weights) -> Result<Bank, Error> {
        Bank::quantize_on(self.workers, format, weights)
    }

    /// Does as [`quantize`](Self::quantize) for the down rows alone, in a bank whose gate and up
    /// are right already, such as one imported from GGUF.
    ///
    /// # Errors
    /// As `quantize`, or [`Error::Invalid`] if the bank has been reordered.
    pub fn requantize_down(
        &self,
        bank: &mut Bank,
        weights: Weights,
        samples: Samples,
    ) -> Result<(), Error> {
        let info = bank.info();
        let width = info.format.width();
        expect("neurons of the weights", info.neurons, weights.neurons(info.format)?)?;
        if info.reordered {
            return Err(Error::Invalid("requantise a bank before it is reordered"));
        }
        let fitted = samples.check(width, width)?;
        self.round_down(bank, weights, samples, fitted)?;
        self.measure(bank, weights, &samples.exact_inputs()[fitted * width..])
    }

    /// Records how far the outputs of `bank` are from those of `weights` on the tokens `x`.
    /// [`quantize`](Self::quantize) does this itself, on the samples that it held out.
    ///
    /// # Errors
    /// As [`run_weights`](Self::run_weights).
    pub fn measure(&self, bank: &mut Bank, weights: Weights, x: &[f32]) -> Result<(), Error> {
        let BankInfo { format, quality, .. } = bank.info();
        let error = relative_error(
            &self.run_bank(bank, x)?,
            &self.run_weights(format, weights, x)?,
            format.width(),
        );
        bank.set_quality(Quality { quantization_error: error, ..quality });
        Ok(())
    }

    /// Rounds matrices that read the same inputs, such as attention's, so that their products with
    /// `samples` change least. Each has a row for each output, and becomes rows of its format.
    /// [`Samples::targets`] is for a single matrix.
    ///
    /// # Errors
    /// [`Error::Kernels`] or [`Error::Invalid`] for sizes that disagree, values that are not
    /// finite, or too few samples.
    pub fn matrices(
        &self,
        matrices: &[(RowFormat, &[f32])],
        samples: Samples,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let Some(&(first, weights)) = matrices.first() else { return Ok(Vec::new()) };
        let (width, aims) = (first.width(), samples.targets.is_some());
        for (format, weights) in matrices {
            expect("width of the matrices", width, format.width())?;
            expect(
                "weights of whole rows",
                weights.len().div_ceil(width).max(1) * width,
                weights.len(),
            )?;
            finite(weights)?;
        }
        if aims && matrices.len() > 1 {
            return Err(Error::Invalid("give targets with one matrix at a time"));
        }
        let rows = weights.len() / width;
        let fitted = samples.check(width, rows)?;
        // An expert has too few tokens to learn what its inputs lack. Its down makes up for that.
        let original = samples.original.filter(|_| !aims && samples.background.is_none());
        let (x, lacking) = samples.original(original).weighted_inputs(fitted, width);
        let correction = match &lacking {
            _ if aims => Correction::Targets,
            Some(lacking) => Correction::Inputs(columns(lacking, width)),
            None => Correction::None,
        };
        let (x, background) = (columns(&x, width), samples.background);
        let compensator =
            Compensator::correcting(self.workers, Blocks::AlongRows, x, correction, background)?;
        let missing = samples.targets.map(|targets| {
            let given = self.estimate_rows(width, weights, &samples.inputs[..fitted * width])?;
            Ok::<_, Error>(samples.weigh(residuals(targets, given), rows))
        });
        let missing = missing.transpose()?;
        let missing = missing.as_deref().map(|it| columns(it, rows));
        let round = |&(format, weights): &(RowFormat, &[f32])| {
            compensator.round(self.workers, format, columns(weights, width).t(), missing)
        };
        matrices.iter().map(round).collect()
    }

    /// Analyses the `samples` of a whole layer, each `width` wide, for [`Samples::background`].
    ///
    /// # Errors
    /// [`Error::Kernels`] or [`Error::Invalid`] for samples that are too few, of the wrong size or not finite.
    pub fn background(&self, width: usize, samples: Samples) -> Result<Background, Error> {
        RowFormat::new(pi2_kernels::Encoding::Q8, width)?;
        let (x, _) = samples.original(None).weighted_inputs(samples.check(width, width)?, width);
        Ok(Background::new(self.workers, columns(&x, width)))
    }

    /// A bank with its biases, gate and up.
    fn round_gate_up(
        &self,
        format: BundleFormat,
        weights: Weights,
        samples: Samples,
    ) -> Result<Bank, Error> {
        let neurons = weights.neurons(format)?;
        let matrices: Vec<_> = [(format.up(), weights.up)]
            .into_iter()
            .chain(format.gate().zip(weights.gate))
            .collect();
        let rounded = self.matrices(&matrices, samples.targets(None))?;
        let mut bundles = vec![0; neurons * format.bytes()];
        for (neuron, bundle) in bundles.chunks_mut(format.bytes()).enumerate() {
            let parts = format.split_mut(bundle)?;
            weights.write_biases(neuron, parts.biases);
            for (part, rows) in [parts.up, parts.gate].into_iter().zip(&rounded) {
                part.copy_from_slice(&rows[neuron * part.len()..][..part.len()]);
            }
        }
        Bank::from_bundles(format, bundles)
    }

    /// Down sees the outputs of the rounded gate and up, and aims at the exact FFN's.
    fn round_down(
        &self,
        bank: &mut Bank,
        weights: Weights,
        samples: Samples,
        fitted: usize,
    ) -> Result<(), Error> {
        let BankInfo { format, neurons, .. } = bank.info();
        let (row, width) = (format.down(), format.width());
        finite(weights.down)?;
        let (fitted, exact) = (..fitted * width, samples.exact_inputs());
        let targets = match samples.targets {
            Some(targets) => Cow::from(targets),
            None => self.estimate_weights(format, weights, &exact[fitted])?.into(),
        };
        let hidden = self.hidden(&GateUp::of(bank, 0..neurons)?, &samples.inputs[fitted])?;
        let given = self.estimate_rows(neurons, &down_rows(weights, width), &hidden)?;
        let (hidden, missing) =
            (samples.weigh(hidden, neurons), samples.weigh(residuals(&targets, given), width));
        let (hidden, missing) = (columns(&hidden, neurons), columns(&missing, width));
        let compensator = Compensator::correcting(
            self.workers,
            Blocks::AlongColumns,
            hidden,
            Correction::Targets,
            None,
        )?;
        let rows = compensator.round(self.workers, row, down_of(weights, width), Some(missing))?;
        for (bundle, row) in bank.bundles.chunks_mut(format.bytes()).zip(rows.chunks(row.bytes())) {
            format.split_mut(bundle)?.down.copy_from_slice(row);
        }
        Ok(())
    }
}

/// Whether fitting has little to gain over plain rounding.
fn is_precise(row: RowFormat) -> bool {
    row.encoding().bits() >= 8
}

/// The same for both gate and up.
pub(super) fn has_precise_gate_up(format: BundleFormat) -> bool {
    format.gate().is_none_or(is_precise) && is_precise(format.up())
}

/// What `given` lacks of the first `targets`.
fn residuals(targets: &[f32], mut given: Vec<f32>) -> Vec<f32> {
    given.iter_mut().zip(targets).for_each(|(given, target)| *given = target - *given);
    given
}

fn finite(weights: &[f32]) -> Result<(), Error> {
    if all_finite(weights) { Ok(()) } else { Err(pi2_kernels::Error::Weight.into()) }
}
