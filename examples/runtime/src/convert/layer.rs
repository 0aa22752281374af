//! Calibrating one layer.
//!
//! Two streams pass through it: the original model's, and that of the pack as written so far. Each
//! matrix is fitted to turn the second's inputs into the first's outputs, so that errors are made
//! up for instead of piling up. The original is computed at eight bits, except for the tokens that are
//! held out to measure the loss.

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pi2_kernels::RowFormat;
use pi2_sched::calibrate::{Calibrator, Samples};
use pi2_sched::{BankInfo, Workers};

use super::stream::{Operand, Scratch, Stream};
use super::{Recipe, Rounding};
use crate::model::multiply;
use crate::pack::{ModelWriter, Owner, Quantized};
use crate::source::Source;
use crate::spec::{Dense, Spec};

/// The samples as two models see them.
pub(super) struct Streams {
    pub original: Stream,
    pub packed: Stream,
}

pub(super) struct Layer<'a> {
    pub source: &'a Source,
    pub index: usize,
    pub recipe: &'a Recipe,
    pub calibrator: Calibrator<'a>,
    pub workers: &'a dyn Workers,
    /// Tokens that are fitted to, of this stack and of the encoder's.
    pub fitted: [usize; 2],
    pub pack: &'a mut ModelWriter,
    pub banks: &'a mut Vec<BankInfo>,
    /// It counts banks.
    pub bar: &'a ProgressBar,
}

/// The original model's, and the pack's.
pub(super) type Pair<T> = [T; 2];

impl Layer<'_> {
    pub fn convert(&mut self, scratch: &mut Scratch, streams: &mut Streams) -> Result<()> {
        let vectors = self.source.layer_vectors(self.index)?;
        self.pack.vectors(Owner::Layer(self.index), &vectors)?;
        loop {
            let original = streams.original.advance(scratch, self.index, &vectors)?;
            let packed = streams.packed.advance(scratch, self.index, &vectors)?;
            let Some(operands) = original.zip(packed).map(Pair::from) else { return Ok(()) };
            let [original, packed] = match operands[0].roles.is_empty() {
                true => self.feed_forward(&operands, streams)?.map(|output| vec![output]),
                false => self.project(&operands, streams)?,
            };
            streams.original.supply(&operands[0], original);
            streams.packed.supply(&operands[1], packed);
        }
    }

    fn project(
        &mut self,
        operands: &Pair<Operand>,
        streams: &Streams,
    ) -> Result<Pair<Vec<Vec<f32>>>> {
        let [original, packed] = operands;
        let fitted = self.fitted[usize::from(original.roles[0] == Dense::CrossKey)];
        let (mut exact, mut rounded, mut inexact) = (Vec::new(), Vec::new(), Vec::new());
        for &role in &original.roles {
            let found = self.source.matrices(self.index).find(|(it, _)| *it == role);
            let (_, tensor) = found.with_context(|| format!("there is no {role:?} matrix"))?;
            let encoding = self.recipe.encoding(self.source, Some(self.index), role, tensor);
            if tensor.native_encoding() == encoding {
                exact.push(None);
                rounded.push(tensor.quantize(encoding)?);
                continue;
            }
            let (weights, width) = (tensor.read()?, tensor.width());
            let (fitted, held_out) = original.x.split_at(fitted * width);
            let mut products = self.calibrator.estimate_rows(width, &weights, fitted)?;
            products.extend(self.calibrator.run_rows(width, &weights, held_out)?);
            exact.push(Some(products));
            let fits = self.recipe.rounding == Rounding::Fitted && encoding.bits() < 8;
            if !fits {
                rounded.push(tensor.quantize(encoding)?);
            } else {
                let format = RowFormat::new(encoding, width)?;
                inexact.push((rounded.len(), format, weights));
                rounded.push(Quantized { format, bytes: Vec::new() });
            }
        }

        if let Some((_, format, _)) = inexact.first() {
            let objective = exact[0]
                .as_ref()
                .filter(|_| original.is_added())
                .map(|exact| Objective::new(streams, exact, self.source.spec()));
            let samples = (Samples::new(&packed.x).original(&original.x[..]))
                .targets(objective.as_ref().map(|objective| &objective.targets[..]))
                .importance(objective.as_ref().map(|objective| &objective.importance[..]))
                .hold_out(packed.x.len() / format.width() - fitted);
            let matrices: Vec<_> =
                inexact.iter().map(|(_, format, it)| (*format, &it[..])).collect();
            for ((at, ..), bytes) in
                inexact.iter().zip(self.calibrator.matrices(&matrices, samples)?)
            {
                rounded[*at].bytes = bytes;
            }
        }
        for (&role, rounded) in original.roles.iter().zip(&rounded) {
            self.pack.matrix(Some(self.index), role, rounded.matrix()?)?;
        }
        let products = rounded.iter().map(|matrix| multiply(self.workers, matrix, &packed.x));
        let products = products.collect::<Result<Vec<_>>>()?;
        // A matrix that was copied is the original, so only the tokens at which the models have parted are left.
        let copied = |matrix: &Quantized, products: &[f32]| {
            let (width, rows) = (matrix.format.width(), matrix.matrix()?.rows());
            let same = shared_prefix(operands, width);
            anyhow::Ok(
                [
                    &products[..same * rows],
                    &multiply(self.workers, matrix, &original.x[same * width..])?,
                ]
                .concat(),
            )
        };
        let exact = exact.into_iter().zip(rounded.iter().zip(&products));
        let exact = exact
            .map(|(exact, (matrix, products))| exact.map_or_else(|| copied(matrix, products), Ok));
        Ok([exact.collect::<Result<_>>()?, products])
    }
}

/// How many of their first tokens, each `width` wide, the two models still have alike.
pub(super) fn shared_prefix([original, packed]: &Pair<Operand>, width: usize) -> usize {
    original.x.chunks(width).zip(packed.x.chunks(width)).take_while(|(a, b)| a == b).count()
}

/// The targets for a product that is added to the hidden states, and how much each token counts.
pub(super) struct Objective {
    /// What would make the pack's hidden states the original's.
    pub targets: Vec<f32>,
    pub importance: Vec<f32>,
    /// The median length of the original's hidden states after it.
    pub usual: f32,
}

impl Objective {
    pub fn new(streams: &Streams, exact: &[f32], spec: &Spec) -> Self {
        let mut targets = streams.original.residual(spec.residual_scale);
        targets.iter_mut().zip(exact).for_each(|(sum, added)| *sum += added);
        let (lengths, usual) = lengths(&targets, spec.width);
        let importance = lengths.into_iter().map(|length| relative(usual, length)).collect();
        targets
            .iter_mut()
            .zip(streams.packed.residual(spec.residual_scale))
            .for_each(|(wanted, held)| *wanted -= held);
        Self { targets, importance, usual }
    }
}

pub(super) fn length(state: &[f32]) -> f32 {
    state.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// The length of each hidden state, and their median.
pub(super) fn lengths(hidden: &[f32], width: usize) -> (Vec<f32>, f32) {
    let lengths: Vec<f32> = hidden.chunks(width).map(length).collect();
    let usual = *lengths.clone().select_nth_unstable_by(lengths.len() / 2, f32::total_cmp).1;
    (lengths, usual)
}

/// The importance of an error in a hidden state of this `length`. Whatever reads one normalises it.
pub(super) fn relative(usual: f32, length: f32) -> f32 {
    (usual / length).min(4.0)
}
