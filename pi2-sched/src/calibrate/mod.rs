//! Fits a model's weights to sample inputs, on a CPU and without training.
//!
//! [`Calibrator::bank`] takes an FFN's weights and a few thousand of its inputs, and gives a
//! [`Bank`] with better rounding, a predictor, a profile, an order on flash and measured
//! [`Quality`]. [`Calibrator::matrices`] rounds any other weights as well.
//!
//! ```
//! use pi2_sched::calibrate::{Calibrator, Samples};
//! use pi2_sched::kernels::{Activation, BundleFormat, Encoding, RowFormat};
//! use pi2_sched::{Pool, Weights};
//! # let noise = |count: u32| (0..count).map(|i| (i as f32 * i as f32).sin()).collect::<Vec<_>>();
//! # let (up, down, inputs) = (noise(128 * 64), noise(64 * 128), noise(256 * 64));
//!
//! let format = BundleFormat::new(RowFormat::new(Encoding::Q4, 64)?, Activation::Relu).gated(false);
//! let pool = Pool::default();
//! let bank = Calibrator::new(&pool).bank(format, Weights::new(&up, &down), Samples::new(&inputs))?;
//! assert!(bank.info().quality.recall > Some(0.98));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! On one machine the same arguments give the same bytes, whatever the workers. Besides its
//! arguments, a call holds about one float for each neuron and sample.

mod algebra;
mod compensate;
mod estimate;
mod evaluate;
mod fit;
mod order;
mod predict;
mod samples;
mod search;

use std::borrow::Cow;

pub use compensate::{Background, MAX_CORRELATED};
pub use order::Order;
use pi2_kernels::{BundleFormat, Kernels, RowFormat};
pub use samples::Samples;

use self::algebra::{all_finite, columns, relative_error};
use self::compensate::{Blocks, Compensator, Correction};
use self::estimate::down_rows;
use self::evaluate::{Front, down_of};
use crate::error::{Error, expect};
use crate::pack::{Bank, BankInfo, Quality, Weights};
use crate::workers::Workers;

/// Calibration's settings, and the workers that it runs on.
#[derive(Clone, Copy)]
#[must_use]
pub struct Calibrator<'w> {
    workers: &'w dyn Workers,
    kernels: Kernels,
    sparsity: Option<f32>,
    recall: f32,
    order: Order,
}

impl<'w> Calibrator<'w> {
    /// The default settings.
    pub fn new(workers: &'w dyn Workers) -> Self {
        let (kernels, order) = (Kernels::detect(), Order::default());
        Self { workers, kernels, sparsity: None, recall: 0.99, order }
    }

    /// The same settings on other `workers`: [`Inline`](crate::Inline), where each worker takes a small
    /// bank of its own.
    pub fn on<'v>(self, workers: &'v dyn Workers) -> Calibrator<'v> {
        let Self { kernels, sparsity, recall, order, .. } = self;
        Calibrator { workers, kernels, sparsity, recall, order }
    }

    /// Makes each token skip this share of the neurons, from 0 up to but not including 1: those
    /// predicted to matter least. SiLU and GELU banks skip none unless this is set.
    pub fn sparsity(self, share: impl Into<Option<f32>>) -> Self {
        Self { sparsity: share.into(), ..self }
    }

    /// The share of firing neurons that a ReLU bank's predictor must select, above 0 and up to 1.
    /// More takes a larger predictor or more neurons. The default is 0.99.
    pub fn recall(self, recall: f32) -> Self {
        Self { recall, ..self }
    }

    /// How to arrange the neurons of a bank that has a predictor.
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Does all there is to do for one FFN: [`quantize`](Self::quantize), then
    /// [`predict`](Self::predict).
    ///
    /// # Errors
    /// As those two.
    pub fn bank(
        &self,
        format: BundleFormat,
        weights: Weights,
        samples: Samples,
    ) -> Result<Bank, Error> {
        self.check()?;
        let mut bank = self.quantize(format, weights, samples)?;
        self.predict(&mut bank, samples)?;
        Ok(bank)
    }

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
        let mut bank = match has_precise_front(format) {
            true => self.nearest(format, weights)?,
            false => self.round_front(format, weights, samples)?,
        };
        // Down makes up for the errors before it, even at eight bits.
        if !has_precise_front(format) || !is_precise(format.down()) {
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
        let (x, lacking) = samples.original(original).weighed_inputs(fitted, width);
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
            Ok::<_, Error>(samples.weigh(lacking_of(targets, given), rows))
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
        let (x, _) = samples.original(None).weighed_inputs(samples.check(width, width)?, width);
        Ok(Background::new(self.workers, columns(&x, width)))
    }

    /// A bank with its biases, gate and up.
    fn round_front(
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
        let hidden = self.hidden(&Front::of(bank, 0..neurons)?, &samples.inputs[fitted])?;
        let given = self.estimate_rows(neurons, &down_rows(weights, width), &hidden)?;
        let (hidden, missing) =
            (samples.weigh(hidden, neurons), samples.weigh(lacking_of(&targets, given), width));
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

    fn check(&self) -> Result<(), Error> {
        if self.sparsity.is_some_and(|share| !(0.0..1.0).contains(&share)) {
            return Err(Error::Invalid("a sparsity must be at least 0 and below 1"));
        }
        if !(self.recall > 0.0 && self.recall <= 1.0) {
            return Err(Error::Invalid("a recall must be above 0 and at most 1"));
        }
        Ok(())
    }
}

/// Whether fitting has little to gain over plain rounding.
fn is_precise(row: RowFormat) -> bool {
    row.encoding().bits() >= 8
}

/// The same for both gate and up.
fn has_precise_front(format: BundleFormat) -> bool {
    format.gate().is_none_or(is_precise) && is_precise(format.up())
}

/// What `given` lacks of the first `targets`.
fn lacking_of(targets: &[f32], mut given: Vec<f32>) -> Vec<f32> {
    given.iter_mut().zip(targets).for_each(|(given, target)| *given = target - *given);
    given
}

fn finite(weights: &[f32]) -> Result<(), Error> {
    if all_finite(weights) { Ok(()) } else { Err(pi2_kernels::Error::Weight.into()) }
}

impl std::fmt::Debug for Calibrator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Calibrator")
            .field("sparsity", &self.sparsity)
            .field("recall", &self.recall)
            .field("order", &self.order)
            .finish_non_exhaustive()
    }
}
