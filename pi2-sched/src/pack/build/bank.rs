//! One FFN on its way into a pack: its weights in f32, and then as bundles.

use pi2_kernels::{BundleFormat, Error::Weight};

use super::{Predictor, permute};
use crate::error::{Error, expect};
use crate::id::LayerId;
use crate::pack::{BankInfo, Quality};
use crate::workers::{Inline, Workers, try_for_each};

/// One FFN's weights in f32, as checkpoints store them.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Weights<'a> {
    pub(crate) gate: Option<&'a [f32]>,
    pub(crate) up: &'a [f32],
    pub(crate) down: &'a [f32],
    pub(crate) down_by_neuron: bool,
    pub(crate) gate_bias: Option<&'a [f32]>,
    pub(crate) up_bias: Option<&'a [f32]>,
}

impl<'a> Weights<'a> {
    /// An FFN without a gate. `up` has a row for each neuron, and `down` a column for each.
    pub fn new(up: &'a [f32], down: &'a [f32]) -> Self {
        Self { gate: None, up, down, down_by_neuron: false, gate_bias: None, up_bias: None }
    }

    /// Says whether `down` has a row for each neuron, as `up` has: GPT-2 and PowerInfer store it so.
    pub fn down_by_neuron(self, down_by_neuron: bool) -> Self {
        Self { down_by_neuron, ..self }
    }

    /// Adds a gate, with a row for each neuron.
    pub fn gate(self, gate: impl Into<Option<&'a [f32]>>) -> Self {
        Self { gate: gate.into(), ..self }
    }

    /// Adds the gate's bias.
    pub fn gate_bias(self, bias: impl Into<Option<&'a [f32]>>) -> Self {
        Self { gate_bias: bias.into(), ..self }
    }

    /// Adds the up projection's bias.
    pub fn up_bias(self, bias: impl Into<Option<&'a [f32]>>) -> Self {
        Self { up_bias: bias.into(), ..self }
    }

    /// The number of neurons, if these are weights for `format`.
    pub(crate) fn neurons(&self, format: BundleFormat) -> Result<usize, Error> {
        let width = format.width();
        let neurons = self.up.len().div_ceil(width).max(1);
        let matrices = [
            ("gate weights", self.gate),
            ("up weights", Some(self.up)),
            ("down weights", Some(self.down)),
        ];
        for (what, matrix) in matrices {
            matrix.map_or(Ok(()), |matrix| expect(what, neurons * width, matrix.len()))?;
        }
        for bias in [self.gate_bias, self.up_bias].into_iter().flatten() {
            expect("biases", neurons, bias.len())?;
            if !bias.iter().all(|bias| bias.is_finite()) {
                return Err(Weight.into());
            }
        }
        if self.gate.is_some() != format.is_gated()
            || self.gate_bias.is_some() && self.gate.is_none()
        {
            return Err(Error::Invalid("give gate weights if and only if the format is gated"));
        }
        if self.gate_bias.or(self.up_bias).is_some() != format.is_biased() {
            return Err(Error::Invalid("give biases if and only if the format is biased"));
        }
        Ok(neurons)
    }

    /// Writes the biases of `neuron` to the part of its bundle that holds them.
    pub(crate) fn write_biases(&self, neuron: usize, out: &mut [u8]) {
        let biases = self.gate.map(|_| self.gate_bias).into_iter().chain([self.up_bias]);
        for (out, bias) in out.as_chunks_mut().0.iter_mut().zip(biases) {
            *out = bias.map_or(0.0, |bias| bias[neuron]).to_le_bytes();
        }
    }
}

/// One FFN, ready for a [`Builder`](super::Builder).
#[derive(Clone)]
pub struct Bank {
    format: BundleFormat,
    pub(crate) bundles: Vec<u8>,
    usage: f32,
    quality: Quality,
    pub(super) profile: Option<Vec<f32>>,
    /// Where each of the original neurons now is.
    pub(super) positions: Option<Vec<u32>>,
    pub(crate) predictor: Option<Predictor>,
}

impl Bank {
    /// Rounds each weight to its nearest level.
    ///
    /// # Errors
    /// [`Error::Kernels`] for sizes that disagree or a weight that is not finite, and
    /// [`Error::Invalid`] if the gate or the biases do not match `format`.
    pub fn quantize(format: BundleFormat, weights: Weights) -> Result<Self, Error> {
        Self::quantize_on(&Inline, format, weights)
    }

    pub(crate) fn quantize_on(
        workers: &dyn Workers,
        format: BundleFormat,
        weights: Weights,
    ) -> Result<Self, Error> {
        /// Columns of down are gathered a cache line at a time.
        const STRIPE: usize = 16;
        let (neurons, width) = (weights.neurons(format)?, format.width());
        let mut bundles = vec![0; neurons * format.bytes()];
        let stripes = bundles.chunks_mut(STRIPE * format.bytes()).zip((0..).step_by(STRIPE));
        try_for_each(workers, stripes, |(bundles, first)| {
            // The padding keeps the columns out of each other's cache sets.
            let pitch = width + STRIPE;
            let mut columns = vec![0.0; STRIPE * pitch];
            if weights.down_by_neuron {
                let rows =
                    columns.chunks_mut(pitch).zip(weights.down[first * width..].chunks(width));
                rows.for_each(|(column, row)| column[..width].copy_from_slice(row));
            } else {
                for (output, down) in weights.down.chunks(neurons).enumerate() {
                    let cells = columns[output..].iter_mut().step_by(pitch);
                    cells.zip(&down[first..]).for_each(|(cell, weight)| *cell = *weight);
                }
            }
            let bundles = bundles.chunks_mut(format.bytes()).zip(columns.chunks(pitch));
            for ((bundle, down), neuron) in bundles.zip(first..) {
                let parts = format.split_mut(bundle)?;
                weights.write_biases(neuron, parts.biases);
                if let Some((row, gate)) = format.gate().zip(weights.gate) {
                    row.quantize(&gate[neuron * width..][..width], parts.gate)?;
                }
                format.up().quantize(&weights.up[neuron * width..][..width], parts.up)?;
                format.down().quantize(&down[..width], parts.down)?;
            }
            Ok::<_, Error>(())
        })?;
        Self::from_bundles(format, bundles)
    }

    /// Takes bundles that are already quantised; see [`BundleFormat::split_mut`].
    ///
    /// # Errors
    /// [`Error::Kernels`] unless `bundles` is one or more whole bundles.
    pub fn from_bundles(format: BundleFormat, bundles: Vec<u8>) -> Result<Self, Error> {
        let whole = bundles.len().div_ceil(format.bytes()).max(1) * format.bytes();
        expect("bytes of whole bundles", whole, bundles.len())?;
        let quality = Quality::default();
        Ok(Self {
            format,
            bundles,
            usage: 1.0,
            quality,
            profile: None,
            positions: None,
            predictor: None,
        })
    }

    /// Its bundles, in their present order.
    pub fn bundles(&self) -> &[u8] {
        &self.bundles
    }

    /// What a pack would say of it, as the one bank of layer zero.
    pub fn info(&self) -> BankInfo {
        BankInfo {
            layer: LayerId(0),
            format: self.format,
            neurons: self.neurons(),
            record_neurons: 1,
            usage: self.usage,
            predictor: self.predictor.as_ref().map(Predictor::shape),
            threshold: self.predictor.as_ref().map_or(0.0, |predictor| predictor.threshold),
            max_share: self.predictor.as_ref().map_or(1.0, |predictor| predictor.max_share),
            profiled: self.profile.is_some(),
            reordered: self.positions.is_some(),
            quality: self.quality,
        }
    }

    /// Says what share of decoded tokens use this bank, from 0 to 1: a quarter for two experts of
    /// eight, and zero for an encoder's. The cache is shared out by it. The default is 1.
    pub fn set_usage(&mut self, usage: f32) {
        self.usage = usage.clamp(0.0, 1.0);
    }

    /// Records what calibration measured.
    pub fn set_quality(&mut self, quality: Quality) {
        self.quality = quality;
    }

    /// Says what share of its tokens select each neuron, in their present order.
    ///
    /// # Errors
    /// [`Error::Kernels`] or [`Error::Invalid`] unless each neuron has a share from 0 to 1.
    pub fn set_profile(&mut self, shares: Vec<f32>) -> Result<(), Error> {
        expect("shares in the profile", self.neurons(), shares.len())?;
        if !shares.iter().all(|share| (0.0..=1.0).contains(share)) {
            return Err(Error::Invalid("a profile's shares must lie from 0 to 1"));
        }
        self.profile = Some(shares);
        Ok(())
    }

    /// Gives it a predictor, whose rows are in the neurons' present order.
    ///
    /// # Errors
    /// [`Error::Kernels`] if the predictor is for another width or number of neurons.
    pub fn set_predictor(&mut self, predictor: Predictor) -> Result<(), Error> {
        let shape = predictor.shape();
        expect("neurons of the predictor", self.neurons(), shape.neurons)?;
        let width = shape.projection.unwrap_or(shape.scores).width();
        expect("width of the predictor", self.format.width(), width)?;
        self.predictor = Some(predictor);
        Ok(())
    }

    /// Moves the neuron now at `order[i]` to position `i`, with its profile and its predictor's
    /// rows. The cache keeps a bank's first neurons longest, so put the frequent ones there.
    ///
    /// # Errors
    /// [`Error::Kernels`] or [`Error::Invalid`] unless `order` names each neuron once.
    pub fn reorder(&mut self, order: &[u32]) -> Result<(), Error> {
        expect("neurons in the order", self.neurons(), order.len())?;
        let mut moved_to = vec![u32::MAX; order.len()];
        for (position, &from) in (0..).zip(order) {
            *(moved_to.get_mut(from as usize).filter(|it| **it == u32::MAX))
                .ok_or(Error::Invalid("an order must name each neuron once"))? = position;
        }
        permute(&mut self.bundles, order);
        self.profile.iter_mut().for_each(|profile| permute(profile, order));
        self.predictor.iter_mut().for_each(|predictor| predictor.reorder(order));
        self.positions = Some(match self.positions.take() {
            Some(positions) => positions.iter().map(|&was| moved_to[was as usize]).collect(),
            None => moved_to,
        });
        Ok(())
    }

    /// Whether every token that uses it needs all of it.
    pub(super) fn is_dense(&self) -> bool {
        self.predictor.is_none() && self.profile.iter().flatten().all(|&share| share == 1.0)
    }

    fn neurons(&self) -> usize {
        self.bundles.len() / self.format.bytes()
    }
}

impl std::fmt::Debug for Bank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Bank").field(&self.info()).finish()
    }
}
