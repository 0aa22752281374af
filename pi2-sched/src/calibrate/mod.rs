//! Fits a model's weights to sample inputs, on a CPU and without training.
//!
//! [`Calibrator::bank`] takes an FFN's weights and a few thousand of its inputs, and gives a
//! [`Bank`] with better rounding, a predictor, a profile, an order on flash and measured
//! [`Quality`](crate::Quality). [`Calibrator::matrices`] rounds any other weights as well.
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
mod quantize;
mod samples;
mod search;
mod statistics;

pub use compensate::{Background, MAX_CORRELATED};
pub use order::Order;
use pi2_kernels::{BundleFormat, Kernels};
pub use samples::Samples;

use crate::error::Error;
use crate::pack::{Bank, Weights};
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

impl std::fmt::Debug for Calibrator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Calibrator")
            .field("sparsity", &self.sparsity)
            .field("recall", &self.recall)
            .field("order", &self.order)
            .finish_non_exhaustive()
    }
}
