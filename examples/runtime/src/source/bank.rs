//! Reading one FFN of a checkpoint.

use anyhow::{Context, Result};
use pi2_kernels::{BLOCK, BundleFormat, Encoding, RowFormat};
use pi2_sched::calibrate::Calibrator;
use pi2_sched::{Bank, Predictor, Weights, Workers, for_each};

use super::locate::BankPlaces;
use super::{Source, Tensor};
use crate::pack::Quantized;
use crate::spec::{Spec, Stack};

/// One FFN of a [`Source`].
pub struct SourceBank<'a> {
    pub(super) source: &'a Source,
    pub(super) layer: usize,
    pub(super) places: &'a BankPlaces,
}

impl SourceBank<'_> {
    /// The format of its bundles in `encoding`.
    pub fn format(&self, encoding: Encoding) -> Result<BundleFormat> {
        let Spec { width, ffn, .. } = self.source.spec;
        let biased = self.places.gate_bias.is_some() || self.places.up_bias.is_some();
        let format = BundleFormat::new(RowFormat::new(encoding, width)?, ffn.activation.into());
        Ok(format.gated(ffn.gated).biased(biased))
    }

    /// The share of generated tokens that use it, if experts are chosen evenly.
    pub fn usage(&self) -> f32 {
        let spec = &self.source.spec;
        match (spec.stack_of(self.layer), spec.router.zip(spec.layers[self.layer].experts)) {
            (Stack::Encoder, _) => 0.0,
            (Stack::Decoder, Some((router, experts))) => router.chosen as f32 / experts as f32,
            (Stack::Decoder, None) => 1.0,
        }
    }

    /// Whether its down matrix has been rounded to four bits or fewer in the other direction than
    /// a pack's, so that four bits would round it a second time.
    pub fn down_is_coarse(&self) -> bool {
        !self.places.down_by_neuron && self.source.tensor(&self.places.down).source_bits() <= 4
    }

    /// Whether `encoding` holds its gate and up without loss, and whether it holds its down.
    pub fn native_parts(&self, encoding: Encoding) -> Result<[bool; 2]> {
        let BankPlaces { gate, up, down, down_by_neuron, .. } = self.places;
        let native =
            |place| anyhow::Ok(self.source.tensor(place).native_encoding()? == Some(encoding));
        Ok([
            native(up)? && gate.as_ref().map_or(Ok(true), native)?,
            *down_by_neuron && native(down)?,
        ])
    }

    /// Reads its weights.
    pub fn read(&self, workers: &dyn Workers) -> Result<BankWeights> {
        let read = |place| self.source.tensor(place).read();
        let BankPlaces { gate, up, down, gate_bias, up_bias, down_by_neuron, .. } = self.places;
        // Down comes first, so that its second copy has gone before the others arrive.
        let transposed = down_by_neuron.then(|| read(down).map(|it| transpose(&it, down.width)));
        let places = [gate.as_ref(), Some(up), transposed.is_none().then_some(down)];
        let mut matrices = [None, None, None];
        for_each(workers, matrices.iter_mut().zip(places), |(out, place)| *out = place.map(read));
        let [gate, up, down] = matrices;
        Ok(BankWeights {
            gate: gate.transpose()?,
            up: up.transpose()?.unwrap_or_default(),
            down: down.or(transposed).transpose()?.unwrap_or_default(),
            gate_bias: gate_bias.as_ref().map(read).transpose()?,
            up_bias: up_bias.as_ref().map(read).transpose()?,
        })
    }

    /// Rounds each of its `weights` to the nearest level, except that rows already stored in
    /// `encoding` are copied. The result has its usage and the checkpoint's predictor.
    pub fn round(
        &self,
        workers: &dyn Workers,
        encoding: Encoding,
        weights: &BankWeights,
    ) -> Result<Bank> {
        let format = self.format(encoding)?;
        let rounded = Calibrator::new(workers).nearest(format, weights.borrow());
        let mut bank = rounded.with_context(|| format!("cannot quantise FFN {}", self.layer))?;

        let BankPlaces { gate, up, down, down_by_neuron, .. } = self.places;
        let mut bundles = None;
        for (part, place) in
            [gate.as_ref(), Some(up), down_by_neuron.then_some(down)].iter().enumerate()
        {
            let Some(tensor) = place.map(|place| self.source.tensor(place)) else { continue };
            if tensor.native_encoding()? != Some(encoding) {
                continue;
            }
            let bundles = bundles.get_or_insert_with(|| bank.bundles().to_vec());
            let rows = tensor.quantize(encoding)?.bytes;
            for (bundle, row) in
                bundles.chunks_mut(format.bytes()).zip(rows.chunks(format.row().bytes()))
            {
                let neuron = format.split_mut(bundle)?;
                [neuron.gate, neuron.up, neuron.down][part].copy_from_slice(row);
            }
        }
        if let Some(bundles) = bundles {
            bank = Bank::from_bundles(format, bundles)?;
        }
        bank.set_usage(self.usage());
        if let Some(predictor) = self.predictor(encoding)? {
            bank.set_predictor(predictor)?;
        }
        Ok(bank)
    }

    /// The predictor that comes with the checkpoint, in its own encoding if a pack has that and
    /// otherwise in `encoding`. The [`Spec`] records what it reads.
    pub fn predictor(&self, encoding: Encoding) -> Result<Option<Predictor>> {
        let Some(places) = &self.places.predictor else { return Ok(None) };
        let [first, second] = places.each_ref().map(|place| self.source.tensor(place));
        let rank = first.rows().next_multiple_of(BLOCK);
        let first = padded(first, [rank, first.width()], encoding)?;
        let second = padded(second, [second.rows(), rank], encoding)?;
        let threshold = self.source.checkpoint.config()["sparse_threshold"].as_f64().unwrap_or(0.0);
        let predictor = Predictor::new(second.matrix()?, threshold as f32);
        Ok(Some(predictor.rectified_projection(first.matrix()?)?))
    }
}

/// Quantises `tensor`, grown with zeros to the given rows and width.
fn padded(tensor: Tensor, [rows, width]: [usize; 2], encoding: Encoding) -> Result<Quantized> {
    if [rows, width] == [tensor.rows(), tensor.width()] {
        return tensor.quantize(tensor.native_encoding()?.unwrap_or(encoding));
    }
    let mut values = vec![0.0; rows * width];
    for (to, from) in values.chunks_mut(width).zip(tensor.read()?.chunks(tensor.width())) {
        to[..from.len()].copy_from_slice(from);
    }
    Quantized::round(RowFormat::new(encoding, width)?, &values)
}

fn transpose(matrix: &[f32], width: usize) -> Vec<f32> {
    /// Rows taken together, so that whole cache lines are written.
    const STRIPE: usize = 16;
    let rows = matrix.len() / width;
    let mut out = vec![0.0; matrix.len()];
    for (first, stripe) in (0..).step_by(STRIPE).zip(matrix.chunks(STRIPE * width)) {
        for (column, out) in out.chunks_mut(rows).enumerate() {
            let values = stripe[column..].iter().step_by(width);
            out[first..].iter_mut().zip(values).for_each(|(out, value)| *out = *value);
        }
    }
    out
}

/// One FFN's weights, as checkpoints store them.
pub struct BankWeights {
    /// A row for each neuron.
    pub gate: Option<Vec<f32>>,
    /// A row for each neuron.
    pub up: Vec<f32>,
    /// A column for each neuron.
    pub down: Vec<f32>,
    /// A value for each neuron.
    pub gate_bias: Option<Vec<f32>>,
    /// A value for each neuron.
    pub up_bias: Option<Vec<f32>>,
}

impl BankWeights {
    /// In the form that pi2-sched takes.
    pub fn borrow(&self) -> Weights<'_> {
        Weights::new(&self.up, &self.down)
            .gate(self.gate.as_deref())
            .gate_bias(self.gate_bias.as_deref())
            .up_bias(self.up_bias.as_deref())
    }
}
