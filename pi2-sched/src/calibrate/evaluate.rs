//! Running weights and banks on many tokens at once, without an engine.

use std::ops::Range;

use ndarray::s;
use pi2_kernels::{
    BundleFormat, Input, InputGroup, Kernels, Matrix, Neuron, Output, RowFormat, hidden_stride,
};

use super::Calibrator;
use super::algebra::{MatRef, columns, columns_mut, multiply};
use crate::error::{Error, expect};
use crate::pack::predictor::{Scratch, cutoff};
use crate::pack::{Bank, Predictor, Weights};
use crate::workers::{Inline, matmul, try_for_each};

/// Tokens or rows in one task of the quantised kernels.
pub(super) const RUN: usize = 128;
/// Tokens whose neurons' outputs are held at once, in f32.
const TOKENS: usize = 1024;
/// Neurons whose outputs are held at once, for every token.
const NEURONS: usize = 2048;

/// One of a bundle's rows.
pub(super) type Part = for<'a> fn(Neuron<&'a [u8]>) -> &'a [u8];

/// The rows that multiply an FFN's input, as matrices.
pub(super) struct GateUp {
    pub format: BundleFormat,
    /// The rows that the activation applies to: the gate's, or up's if there is no gate.
    pub first: Rows,
    /// Up, if there is a gate.
    pub second: Option<Rows>,
}

pub(super) struct Rows {
    pub format: RowFormat,
    pub bytes: Vec<u8>,
    /// One for each row, or none.
    pub biases: Vec<f32>,
}

impl Rows {
    /// Writes each token's products with the rows, plus the biases.
    pub fn project(&self, kernels: Kernels, x: Input, out: &mut [f32]) -> Result<(), Error> {
        let matrix = Matrix::new(self.format, &self.bytes)?;
        matmul(&Inline, kernels, x, &mut [(matrix, out)])?;
        out.chunks_mut(matrix.rows()).for_each(|token| add(token, &self.biases));
        Ok(())
    }
}

impl GateUp {
    pub fn of(bank: &Bank, neurons: Range<usize>) -> Result<Self, Error> {
        let format = bank.info().format;
        let biases = gather(bank, neurons.clone(), |neuron| neuron.biases)?;
        let rows = |row: RowFormat, part: Part, index: usize| {
            let stored = biases.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            let stored = stored.skip(index).step_by(1 + usize::from(format.is_gated()));
            let biases = stored.chain(std::iter::repeat(0.0)).take(neurons.len()).collect();
            gather(bank, neurons.clone(), part).map(|bytes| Rows { format: row, bytes, biases })
        };
        let up = |index| rows(format.up(), |it| it.up, index);
        Ok(match format.gate() {
            Some(gate) => {
                Self { format, first: rows(gate, |it| it.gate, 0)?, second: Some(up(1)?) }
            }
            None => Self { format, first: up(0)?, second: None },
        })
    }

    /// Writes each neuron's output for each token.
    pub fn hidden(&self, kernels: Kernels, x: Input, out: &mut [f32]) -> Result<(), Error> {
        self.first.project(kernels, x, out)?;
        let mut up = None;
        if let Some(rows) = &self.second {
            rows.project(kernels, x, up.insert(vec![0.0; out.len()]))?;
        }
        Ok(kernels.activate(self.format.activation(), out, up.as_deref())?)
    }
}

/// One part of each of `neurons`, end to end.
pub(super) fn gather(bank: &Bank, neurons: Range<usize>, part: Part) -> Result<Vec<u8>, Error> {
    let (format, mut bytes) = (bank.info().format, Vec::new());
    for bundle in bank.bundles().chunks(format.bytes()).take(neurons.end).skip(neurons.start) {
        bytes.extend_from_slice(part(format.split(bundle)?));
    }
    Ok(bytes)
}

/// The down matrix, with a column for each neuron.
pub(super) fn down_of<'a>(weights: Weights<'a>, width: usize) -> MatRef<'a> {
    match weights.down_by_neuron {
        true => columns(weights.down, width),
        false => columns(weights.down, weights.down.len() / width).reversed_axes(),
    }
}

/// Runs of a bank's neurons that are small enough to unpack.
pub(super) fn runs(neurons: usize) -> impl Iterator<Item = Range<usize>> {
    (0..neurons).step_by(NEURONS).map(move |first| first..neurons.min(first + NEURONS))
}

fn add(values: &mut [f32], biases: &[f32]) {
    values.iter_mut().zip(biases).for_each(|(value, bias)| *value += bias);
}

pub(super) fn tokens(x: &[f32], width: usize) -> Result<usize, Error> {
    let tokens = x.len().checked_div(width).ok_or(pi2_kernels::Error::Width(width))?;
    expect("values of whole inputs", tokens * width, x.len()).map(|()| tokens)
}

/// Ways to carry samples from one layer to the next. `x` and the results hold one token after
/// another.
impl Calibrator<'_> {
    /// The products of `x` with each row of `weights`, in f32.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless both are whole rows of `width` values.
    pub fn run_rows(&self, width: usize, weights: &[f32], x: &[f32]) -> Result<Vec<f32>, Error> {
        let rows = tokens(weights, width)?;
        let mut out = vec![0.0; rows * tokens(x, width)?];
        if rows > 0 {
            let (weights, x) = (columns(weights, width).reversed_axes(), columns(x, width));
            multiply(self.workers, columns_mut(&mut out, rows), 1.0, weights, x);
        }
        Ok(out)
    }

    /// The output of an FFN, in f32.
    ///
    /// # Errors
    /// As [`Bank::quantize`], or [`Error::Kernels`] unless `x` is whole tokens.
    pub fn run_weights(
        &self,
        format: BundleFormat,
        weights: Weights,
        x: &[f32],
    ) -> Result<Vec<f32>, Error> {
        let (neurons, width) = (weights.neurons(format)?, format.width());
        let mut out = vec![0.0; tokens(x, width)? * width];
        let down = down_of(weights, width);
        for (x, out) in x.chunks(TOKENS * width).zip(out.chunks_mut(TOKENS * width)) {
            for run in runs(neurons) {
                let project = |rows: &[f32], biases: Option<&[f32]>| {
                    let rows = &rows[run.start * width..run.end * width];
                    let mut products = self.run_rows(width, rows, x)?;
                    let biases = biases.map(|it| &it[run.clone()]).unwrap_or_default();
                    products.chunks_mut(run.len()).for_each(|token| add(token, biases));
                    Ok::<_, Error>(products)
                };
                let up = project(weights.up, weights.up_bias)?;
                let (mut hidden, up) = match weights.gate {
                    Some(gate) => (project(gate, weights.gate_bias)?, Some(up)),
                    None => (up, None),
                };
                let tokens = hidden.chunks_mut(run.len()).enumerate();
                try_for_each(self.workers, tokens, |(token, first)| {
                    let second = up.as_ref().map(|up| &up[token * run.len()..][..run.len()]);
                    self.kernels.activate(format.activation(), first, second)
                })?;
                let (down, hidden) = (down.slice(s![.., run.clone()]), columns(&hidden, run.len()));
                multiply(self.workers, columns_mut(out, width), 1.0, down, hidden);
            }
        }
        Ok(out)
    }

    /// The output of `bank` with every neuron computed.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless `x` is whole tokens.
    pub fn run_bank(&self, bank: &Bank, x: &[f32]) -> Result<Vec<f32>, Error> {
        self.run_masked(bank, x, None)
    }

    /// The output of the neurons that the predictor of `bank` selects on reading `predictor_inputs`,
    /// which is `x` unless the predictor came with a checkpoint.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless both are the same whole tokens.
    pub fn run_predicted(
        &self,
        bank: &Bank,
        x: &[f32],
        predictor_inputs: &[f32],
    ) -> Result<Vec<f32>, Error> {
        expect("values of the predictor's inputs", x.len(), predictor_inputs.len())?;
        let format = bank.info().format;
        let select = |predictor| self.select(predictor, format, predictor_inputs);
        let selected = bank.predictor.as_ref().map(select).transpose()?;
        self.run_masked(bank, x, bank.predictor.as_ref().zip(selected.as_deref()))
    }

    /// The output of the neurons that a predictor has `selected` for each token, or of all, by the
    /// kernels that an engine uses.
    pub(super) fn run_masked(
        &self,
        bank: &Bank,
        x: &[f32],
        selected: Option<(&Predictor, &[bool])>,
    ) -> Result<Vec<f32>, Error> {
        const CHUNK: usize = 256;
        let (format, neurons) = (bank.info().format, bank.info().neurons);
        let (width, bundles) =
            (format.width(), Vec::from_iter(bank.bundles().chunks(format.bytes())));
        let stand_ins = selected.map(|it| it.0.stand_ins()).unwrap_or_default();
        let mut out = vec![0.0; tokens(x, width)? * width];
        self.each_run(x, width, &mut out, width, |first_token, x, out| {
            let stride = hidden_stride(x.tokens());
            let mut hidden = vec![0.0; CHUNK * stride];
            for (bundles, first) in bundles.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
                let hidden = &mut hidden[..bundles.len() * stride];
                self.kernels.ffn_hidden(format, bundles, x, hidden)?;
                for (values, neuron) in hidden.chunks_mut(stride).zip(first..) {
                    let Some((_, selected)) = selected else { break };
                    let flags = selected[first_token * neurons + neuron..].iter().step_by(neurons);
                    let skipped = values[..x.tokens()].iter_mut().zip(flags).filter(|it| !it.1);
                    skipped.for_each(|(value, _)| {
                        *value = stand_ins.get(neuron).copied().unwrap_or(0.0)
                    });
                }
                self.kernels.ffn_down(format, bundles, hidden, Output::new(out, width)?)?;
            }
            Ok(())
        })?;
        Ok(out)
    }

    pub(super) fn dequantize(&self, format: RowFormat, bytes: &[u8]) -> Result<Vec<f32>, Error> {
        let mut weights = vec![0.0; bytes.len() / format.bytes() * format.width()];
        let tasks =
            bytes.chunks(RUN * format.bytes()).zip(weights.chunks_mut(RUN * format.width()));
        try_for_each(self.workers, tasks, |(bytes, weights)| format.dequantize(bytes, weights))?;
        Ok(weights)
    }

    /// Each neuron's output for each token, by the kernels that an engine uses.
    pub(super) fn hidden(&self, gate_up: &GateUp, x: &[f32]) -> Result<Vec<f32>, Error> {
        let (width, neurons) = (gate_up.format.width(), gate_up.first.biases.len());
        let mut hidden = vec![0.0; x.len() / width * neurons];
        self.each_run(x, width, &mut hidden, neurons, |_, x, out| {
            gate_up.hidden(self.kernels, x, out)
        })?;
        Ok(hidden)
    }

    /// Each neuron's score for each token, after `finish` has seen the token's scores.
    pub(super) fn score<T: Send + Clone + Default>(
        &self,
        predictor: &Predictor,
        format: BundleFormat,
        x: &[f32],
        finish: impl Fn(&[f32], &mut [T]) + Sync,
    ) -> Result<Vec<T>, Error> {
        let (shape, weights, width) = (predictor.shape(), predictor.to_bytes(), format.width());
        let mut out = vec![T::default(); tokens(x, width)? * shape.neurons];
        self.each_run(x, width, &mut out, shape.neurons, |_, x, out| {
            let groups = InputGroup::needed(x.tokens(), shape.rank().unwrap_or(0));
            let scratch = Scratch {
                floats: &mut vec![0.0; x.tokens() * shape.scratch()],
                groups: &mut vec![InputGroup::ZERO; groups],
            };
            let scores = shape.score(
                (&weights, 0..shape.neurons),
                format.activation(),
                x,
                scratch,
                (self.kernels, &Inline),
            )?;
            let tokens = scores.chunks(shape.neurons).zip(out.chunks_mut(shape.neurons));
            tokens.for_each(|(scores, out)| finish(scores, out));
            Ok(())
        })?;
        Ok(out)
    }

    /// Whether each token selects each neuron.
    pub(super) fn select(
        &self,
        predictor: &Predictor,
        format: BundleFormat,
        x: &[f32],
    ) -> Result<Vec<bool>, Error> {
        self.score(predictor, format, x, |scores, out| {
            let cutoff = cutoff(scores, predictor.threshold, predictor.max_share);
            out.iter_mut().zip(scores).for_each(|(out, &score)| *out = score >= cutoff);
        })
    }

    /// Hands `task` runs of quantised tokens, each with the number of its first, and with `outputs`
    /// values of `out` for each token.
    pub(super) fn each_run<T: Send>(
        &self,
        x: &[f32],
        width: usize,
        out: &mut [T],
        outputs: usize,
        task: impl Fn(usize, Input, &mut [T]) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        let tasks = x.chunks(RUN * width).zip(out.chunks_mut(RUN * outputs));
        try_for_each(self.workers, tasks.enumerate(), |(index, (x, out))| {
            let mut groups = vec![InputGroup::ZERO; InputGroup::needed(x.len() / width, width)];
            task(index * RUN, self.kernels.quantize(x, width, &mut groups)?, out)
        })
    }
}
