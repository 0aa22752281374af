//! One iteration of each operation, and its size.

use std::string::String;
use std::vec::Vec;
use std::{format, vec};

use super::memory::{CACHE_BYTES, Layout, Place, values};
use crate::random::Random;
use crate::{
    Activation, BLOCK, BundleFormat, Encoding, Error, Input, InputGroup, Kernels, Matrix, Output,
    RowFormat, gguf, hidden_stride,
};

/// Selections to rotate through from RAM: a prime, so that each meets every copy of the weights.
const SELECTIONS: usize = 61;
/// The most neurons in an iteration of a batch, as in a step of the engine's prefill.
const BATCH_NEURONS: usize = 1024;
/// Neurons that a batched FFN takes at once, so that they are still in cache for its second half.
const SPAN: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    OneToken,
    Batch,
}

pub struct Operation {
    pub name: &'static str,
    /// Whether an encoding has it.
    pub has: fn(Encoding) -> bool,
    pub layout: Layout,
    pub takes: Takes,
    /// Whether it has a density: the share of the neurons that one token selects, or that fire in a batch.
    pub is_sparse: bool,
    /// Rows that a neuron has. With none, it works on a row's width of floats for each token.
    pub rows: usize,
    /// How many of them it reads.
    reads: usize,
    run: Run,
}

/// Takes the weights and the number of the iteration.
type Run = fn(&mut Operands, &[u8], usize) -> Result<(), Error>;

const fn dense(name: &'static str, run: Run) -> Operation {
    let (layout, takes) = (Layout::Pack, Takes::OneToken);
    Operation { name, has: |_| true, layout, takes, is_sparse: false, rows: 1, reads: 1, run }
}

const fn sparse(name: &'static str, run: Run) -> Operation {
    Operation { is_sparse: true, ..dense(name, run) }
}

impl Operation {
    const fn batched(self) -> Self {
        Self { takes: Takes::Batch, ..self }
    }

    const fn on_bundles(self, reads: usize) -> Self {
        Self { has: Encoding::is_writable, rows: 3, reads, ..self }
    }

    const fn on_gguf(self) -> Self {
        Self { has: |it| it.gguf_levels().is_ok(), layout: Layout::Gguf, ..self }
    }
}

pub static OPERATIONS: [Operation; 16] = [
    Operation { rows: 0, ..dense("quantize", quantize).batched() },
    Operation {
        rows: 0,
        has: |it| it.is_writable() || it.definition().packer.is_some(),
        ..dense("quantize_weights", quantize_weights).batched()
    },
    Operation { rows: 0, ..dense("activate", activate).batched() },
    dense("gemv", gemv),
    Operation { rows: 3, reads: 3, ..dense("three_gemvs", three_gemvs) },
    sparse("gemv_rows", gemv_rows),
    Operation { has: Encoding::is_writable, ..sparse("accumulate", accumulate) },
    dense("fires", fires).on_bundles(1),
    sparse("ffn", ffn).on_bundles(3),
    dense("gemm", gemm).batched(),
    dense("ffn_hidden", ffn_hidden).on_bundles(2).batched(),
    dense("ffn_down", ffn_down).on_bundles(1).batched(),
    sparse("ffn_batch", ffn_batch).on_bundles(3).batched(),
    dense("gguf_gemv", gguf_gemv).on_gguf(),
    sparse("gguf_rows", gguf_rows).on_gguf(),
    sparse("gguf_accumulate", gguf_accumulate).on_gguf(),
];

/// What one id times, but for the set.
#[derive(Clone, Copy)]
pub struct Case {
    pub operation: &'static Operation,
    pub row: RowFormat,
    /// Those of the shape. An iteration may have fewer.
    pub all_neurons: usize,
    pub place: Place,
    pub percent: usize,
    pub tokens: usize,
}

impl Case {
    /// Without the operation's name, which is that of its group.
    pub fn id(self, kernels: Kernels) -> String {
        let Self { row, all_neurons, place, percent, tokens, .. } = self;
        let (width, encoding) = (row.width(), row.encoding());
        format!("{kernels}/{width}x{all_neurons}/{}/{percent}%/{encoding}/{tokens}", place.name())
    }

    /// Of the neurons, those whose weights are read.
    fn percent_read(self) -> usize {
        if self.operation.takes == Takes::OneToken { self.percent } else { 100 }
    }

    /// In an iteration. In cache they are cut to as many as fit: whole runs, if there is room for one.
    fn neurons(self) -> usize {
        let fitting = CACHE_BYTES / (self.operation.reads * self.row.bytes());
        let fitting = if fitting < 32 { fitting.max(1) } else { fitting / 32 * 32 };
        let most = match (self.place, self.operation.takes) {
            (Place::Cache, _) => fitting * 100 / self.percent_read(),
            (Place::Ram, Takes::Batch) => BATCH_NEURONS,
            (Place::Ram, Takes::OneToken) => usize::MAX,
        };
        self.all_neurons.min(most)
    }

    fn selected(self) -> usize {
        (self.neurons() * self.percent_read()).div_ceil(100)
    }

    /// Of the weights that an iteration is given.
    pub fn bytes(self) -> usize {
        (self.neurons() * self.operation.rows).saturating_mul(self.row.bytes())
    }

    pub fn bytes_read(self) -> usize {
        match self.operation.rows {
            0 => self.tokens * self.row.width() * size_of::<f32>(),
            _ => self.selected() * self.operation.reads * self.row.bytes(),
        }
    }

    /// Those that an iteration needs. A sparse batch needs every gate, and the rest of what fires.
    pub fn multiplies(self) -> f64 {
        let Operation { rows, reads, .. } = *self.operation;
        let firing = self.percent as f64 / self.percent_read() as f64;
        let each = if rows == 0 { 0.0 } else { 1.0 + (reads - 1) as f64 * firing };
        each * self.selected() as f64 * (self.row.width() * self.tokens) as f64
    }
}

/// Everything but the weights.
pub struct Operands {
    kernels: Kernels,
    case: Case,
    values: Vec<f32>,
    x: Vec<InputGroup>,
    gguf_x: Vec<u8>,
    selections: Vec<Vec<u32>>,
    hidden: Vec<f32>,
    out: Vec<f32>,
    quantized: Vec<u8>,
}

impl Operands {
    pub fn new(kernels: Kernels, case: Case) -> Self {
        let (width, tokens, neurons) = (case.row.width(), case.tokens, case.neurons());
        let mut random = Random(2);
        let hidden = values(&mut random, neurons * hidden_stride(tokens), 1.0);
        let values = values(&mut random, tokens * width, 1.0);
        let mut x = vec![InputGroup::ZERO; InputGroup::needed(tokens, width)];
        kernels.quantize(&values, width, &mut x).expect("the sizes agree");
        let block = RowFormat::new(Encoding::Q8, BLOCK).expect("one block");
        let mut gguf_x = vec![0; width / BLOCK * block.bytes()];
        block.quantize(&values[..width], &mut gguf_x).expect("the sizes agree");

        let select = |_| {
            let mut wanted = case.selected();
            let chosen = |&neuron: &u32| {
                let chosen = random.below(neurons - neuron as usize) < wanted;
                wanted -= usize::from(chosen);
                chosen
            };
            (0..neurons as u32).filter(chosen).collect()
        };
        let count = if case.place == Place::Ram { SELECTIONS } else { 1 };
        let selections = (0..count).map(select).collect();
        let (out, quantized) = (vec![0.0; tokens * width], vec![0; tokens * case.row.bytes()]);
        Self { kernels, case, values, x, gguf_x, selections, hidden, out, quantized }
    }

    pub fn run(&mut self, weights: &[u8], iteration: usize) {
        (self.case.operation.run)(self, weights, iteration).expect("the sizes agree");
        std::hint::black_box(self);
    }

    fn width(&self) -> usize {
        self.case.row.width()
    }

    fn gguf<'a>(&self, weights: &'a [u8]) -> Result<gguf::Matrix<'a>, Error> {
        let row = self.case.row;
        gguf::Matrix::new(row, weights, weights.len() / row.bytes(), row.bytes())
    }

    /// Gates are standard normal, so a threshold at their quantile makes that share fire.
    fn batch_format(&self) -> BundleFormat {
        let activation = match self.case.percent {
            5 => Activation::FatRelu(1.645),
            10 => Activation::FatRelu(1.282),
            25 => Activation::FatRelu(0.674),
            50 => Activation::Relu,
            _ => Activation::Silu,
        };
        BundleFormat::new(self.case.row, activation)
    }
}

fn quantize(it: &mut Operands, _: &[u8], _: usize) -> Result<(), Error> {
    it.kernels.quantize(&it.values, it.width(), &mut it.x).map(drop)
}

/// A row for each token. It is the same in every set.
fn quantize_weights(it: &mut Operands, _: &[u8], _: usize) -> Result<(), Error> {
    it.case.row.quantize(&it.values, &mut it.quantized)
}

/// On a copy, since gates that are activated again and again become subnormal.
fn activate(it: &mut Operands, _: &[u8], _: usize) -> Result<(), Error> {
    it.out.copy_from_slice(&it.values);
    it.kernels.activate(Activation::Silu, &mut it.out, Some(&it.values))
}

fn gemv(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let (matrix, x) = (Matrix::new(it.case.row, weights)?, Input::new(&it.x, it.width())?);
    it.kernels.gemv(matrix, x, &mut it.hidden[..matrix.rows()])
}

/// What an FFN costs an engine that skips nothing.
fn three_gemvs(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    weights.chunks(weights.len() / 3).try_for_each(|matrix| gemv(it, matrix, iteration))
}

fn gemv_rows(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let (matrix, x) = (Matrix::new(it.case.row, weights)?, Input::new(&it.x, it.width())?);
    let rows = &it.selections[iteration % it.selections.len()];
    it.kernels.gemv_rows(matrix, rows, x, &mut it.hidden[..rows.len()])
}

fn accumulate(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let (matrix, rows) =
        (Matrix::new(it.case.row, weights)?, &it.selections[iteration % it.selections.len()]);
    it.kernels.accumulate(matrix, rows, &it.hidden[..rows.len()], &mut it.out)
}

fn fires(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let (format, x) =
        (BundleFormat::new(it.case.row, Activation::Relu), Input::new(&it.x, it.width())?);
    weights.chunks(format.bytes()).zip(&mut it.hidden).try_for_each(|(bundle, out)| {
        it.kernels.fires(format, bundle, x).map(|fires| *out = fires.into())
    })
}

/// Every selected neuron fires, so that all three of its rows are read.
fn ffn(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let activation =
        if it.case.percent == 100 { Activation::Silu } else { Activation::FatRelu(f32::MIN) };
    let (format, x) = (BundleFormat::new(it.case.row, activation), Input::new(&it.x, it.width())?);
    if it.kernels.streams(format) {
        return it.kernels.ffn_streamed(format, [weights, &[]], x, 1.0, &mut it.out).map(drop);
    }
    let bundle = |&neuron: &u32| &weights[neuron as usize * format.bytes()..][..format.bytes()];
    let bundles = Vec::from_iter(it.selections[iteration % it.selections.len()].iter().map(bundle));
    it.kernels.ffn(format, &bundles, x, 1.0, &mut it.out).map(drop)
}

fn gemm(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let (matrix, x) = (Matrix::new(it.case.row, weights)?, Input::new(&it.x, it.width())?);
    let out = &mut it.hidden[..it.case.tokens * matrix.rows()];
    it.kernels.gemm(matrix, x, Output::new(out, matrix.rows())?)
}

fn ffn_hidden(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let (format, x) = (it.batch_format(), Input::new(&it.x, it.width())?);
    let bundles = Vec::from_iter(weights.chunks(format.bytes()));
    let hidden = &mut it.hidden[..bundles.len() * hidden_stride(it.case.tokens)];
    it.kernels.ffn_hidden(format, &bundles, x, hidden)
}

fn ffn_down(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let format = it.batch_format();
    let bundles = Vec::from_iter(weights.chunks(format.bytes()));
    let hidden = &it.hidden[..bundles.len() * hidden_stride(it.case.tokens)];
    it.kernels.ffn_down(format, &bundles, hidden, Output::new(&mut it.out, format.width())?)
}

fn ffn_batch(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let span = it.batch_format().bytes().saturating_mul(SPAN);
    weights.chunks(span).try_for_each(|span| {
        ffn_hidden(it, span, iteration).and_then(|()| ffn_down(it, span, iteration))
    })
}

fn gguf_gemv(it: &mut Operands, weights: &[u8], _: usize) -> Result<(), Error> {
    let rows = weights.len() / it.case.row.bytes();
    it.gguf(weights)?.gemv(it.kernels, &it.gguf_x, &mut it.hidden[..rows])
}

fn gguf_rows(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let rows = &it.selections[iteration % it.selections.len()];
    it.gguf(weights)?.gemv_rows(it.kernels, rows, &it.gguf_x, &mut it.hidden[..rows.len()])
}

fn gguf_accumulate(it: &mut Operands, weights: &[u8], iteration: usize) -> Result<(), Error> {
    let rows = &it.selections[iteration % it.selections.len()];
    it.gguf(weights)?.accumulate(it.kernels, rows, &it.hidden[..rows.len()], &mut it.out)
}
