//! Every sample's hidden states, taken through a layer one product at a time.
//!
//! A matrix can be rounded only once all its inputs are known, but the forward pass runs one
//! sequence from start to end. So it is replayed: known products come from memory, and at
//! the first unknown one its input is noted and the pass given up.

use std::ops::Range;

use anyhow::{Result, bail};
use pi2_sched::{Route, Workers};

use super::corpus::Sequences;
use crate::attention::KvCache;
use crate::model::{FfnInput, Forward, Products, Step};
use crate::spec::{Dense, Vectors};

/// The input, for every token, of the product that a layer waits for.
#[derive(Default)]
pub(super) struct Operand {
    /// The matrices to multiply by; none for the FFN.
    pub roles: Vec<Dense>,
    pub x: Vec<f32>,
    /// What a checkpoint's own predictor reads, if there is one.
    pub residual: Option<Vec<f32>>,
    /// Tokens are counted through all the sequences.
    pub routes: Vec<Route>,
}

impl Operand {
    /// Whether the product is added to the hidden states.
    pub fn is_added(&self) -> bool {
        matches!(self.roles[..], [] | [Dense::Out | Dense::CrossOut])
    }
}

struct Product {
    outputs: Vec<Vec<f32>>,
    is_added: bool,
}

/// The working memory that the streams share.
pub(super) struct Scratch<'a> {
    pub workers: &'a dyn Workers,
    pub forward: Forward,
    pub cache: KvCache,
    pub memory: KvCache,
    pub width: usize,
    pub keeps_residual: bool,
}

/// One model's view of the samples.
pub(super) struct Stream {
    pub hidden: Vec<f32>,
    spans: Vec<Range<usize>>,
    /// The encoder's stream, once it has ended.
    encoded: Option<Box<Stream>>,
    known: Vec<Product>,
}

impl Stream {
    pub fn new(sequences: &Sequences, hidden: Vec<f32>, encoded: Option<Self>) -> Self {
        let (spans, encoded) = (sequences.spans.clone(), encoded.map(Box::new));
        Self { hidden, spans, encoded, known: Vec::new() }
    }

    /// Runs `layer` as far as its products are known, and returns the input of the next, if any.
    pub fn advance(
        &mut self,
        scratch: &mut Scratch,
        layer: usize,
        vectors: &Vectors,
    ) -> Result<Option<Operand>> {
        let width = scratch.width;
        let floats = |span: &Range<usize>| span.start * width..span.end * width;
        let mut replay = Replay {
            known: self
                .known
                .iter()
                .map(|it| it.outputs.iter().map(Vec::as_slice).collect())
                .collect(),
            next: 0,
            first_token: 0,
            operand: None,
            keeps_residual: scratch.keeps_residual,
        };
        for (index, span) in self.spans.iter().enumerate() {
            (replay.next, replay.first_token) = (0, span.start as u32);
            let mut hidden = self.hidden[floats(span)].to_vec();
            let mut run = || {
                let mut memory = None;
                if let Some(encoded) = &self.encoded {
                    let (span, mut cache) = (&encoded.spans[index], scratch.memory.layer(0));
                    scratch.forward.remember(
                        &mut replay,
                        &encoded.hidden[floats(span)],
                        &mut cache,
                    )?;
                    memory = Some((cache, span.len()));
                }
                let (products, cache) = (&mut replay, scratch.cache.layer(0));
                let step = Step { layer, vectors, products, cache, memory, start: 0, skip: 0 };
                scratch.forward.layer(scratch.workers, step, &mut hidden)
            };
            match run() {
                Ok(()) => self.hidden[floats(span)].copy_from_slice(&hidden),
                Err(error) if error.is::<Unknown>() => {}
                Err(error) => return Err(error),
            }
        }
        let operand = replay.operand;
        if operand.is_none() {
            self.known.clear();
        }
        Ok(operand)
    }

    /// Supplies the product of `operand`: an output for each role, or the FFN's.
    pub fn supply(&mut self, operand: &Operand, outputs: Vec<Vec<f32>>) {
        self.known.push(Product { outputs, is_added: operand.is_added() });
    }

    /// The hidden states with what the layer has added so far, apart from biases. They are in the
    /// units of what is added, which the model multiplies by `scale`.
    pub fn residual(&self, scale: f32) -> Vec<f32> {
        let mut sum: Vec<f32> = self.hidden.iter().map(|value| value / scale).collect();
        for product in self.known.iter().filter(|product| product.is_added) {
            sum.iter_mut().zip(&product.outputs[0]).for_each(|(sum, added)| *sum += added);
        }
        sum
    }
}

struct Replay<'a> {
    /// What is left of each product's outputs for the sequences to come.
    known: Vec<Vec<&'a [f32]>>,
    next: usize,
    first_token: u32,
    operand: Option<Operand>,
    keeps_residual: bool,
}

impl Replay<'_> {
    /// Fills `outputs` from the next product, if there is one.
    fn recall<'o>(&mut self, outputs: impl Iterator<Item = &'o mut [f32]>) -> bool {
        let Some(product) = self.known.get_mut(self.next) else { return false };
        for (out, rest) in outputs.zip(product) {
            out.copy_from_slice(&rest[..out.len()]);
            *rest = &rest[out.len()..];
        }
        self.next += 1;
        true
    }
}

impl Products for Replay<'_> {
    fn project(&mut self, x: &[f32], outputs: &mut [(Dense, &mut [f32])]) -> Result<()> {
        if self.recall(outputs.iter_mut().map(|(_, out)| &mut **out)) {
            return Ok(());
        }
        let operand = self.operand.get_or_insert_default();
        operand.roles = outputs.iter().map(|(role, _)| *role).collect();
        operand.x.extend_from_slice(x);
        bail!(Unknown)
    }

    fn feed_forward(&mut self, input: &FfnInput, out: &mut [f32]) -> Result<()> {
        if self.recall([out].into_iter()) {
            return Ok(());
        }
        let operand = self.operand.get_or_insert_default();
        operand.x.extend_from_slice(input.x);
        if self.keeps_residual {
            operand.residual.get_or_insert_default().extend_from_slice(input.residual);
        }
        let routes = input.routes.unwrap_or_default().iter();
        operand.routes.extend(routes.map(|it| Route { token: it.token + self.first_token, ..*it }));
        bail!(Unknown)
    }
}

/// Ends a pass at a product that is not known yet.
#[derive(Debug)]
struct Unknown;

impl std::fmt::Display for Unknown {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a product is not known yet")
    }
}
