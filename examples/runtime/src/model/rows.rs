//! The steps of a layer that treat each token alone.

use anyhow::{Context, Result};
use pi2_sched::{Route, Workers, for_each};

use crate::attention::RopeTable;
use crate::math::Math;
use crate::spec::{Norm, Spec, Vector, Vectors};

/// Tokens in one task.
pub(super) const RUN: usize = 32;

pub(super) fn required(vectors: &Vectors, vector: Vector) -> Result<&[f32]> {
    vectors.get(vector).with_context(|| format!("the model lacks a {vector:?} tensor"))
}

/// One norm of the residual stream.
pub(super) struct Normalizer<'a> {
    spec: &'a Spec,
    math: Math,
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
}

impl<'a> Normalizer<'a> {
    pub fn new(spec: &'a Spec, math: Math, vectors: &'a Vectors, weight: Vector) -> Result<Self> {
        let bias = match weight {
            Vector::AttentionNorm => vectors.get(Vector::AttentionNormBias),
            Vector::FfnNorm => vectors.get(Vector::FfnNormBias),
            Vector::FinalNorm => vectors.get(Vector::FinalNormBias),
            _ => None,
        };
        Ok(Self { spec, math, weight: required(vectors, weight)?, bias })
    }

    pub fn apply(&self, row: &mut [f32]) {
        if self.spec.norm == Norm::Layer {
            self.math.center(row);
        }
        self.math.rms_norm(row, self.weight, self.spec.epsilon);
        add_bias(self.math, row, self.bias);
    }

    /// Adds `update` to `hidden`, and writes the norm of the result to `out`.
    pub fn rows(
        &self,
        workers: &dyn Workers,
        hidden: &mut [f32],
        update: Option<&[f32]>,
        out: &mut [f32],
    ) {
        let width = self.spec.width;
        let tasks = hidden.chunks_mut(RUN * width).zip(out.chunks_mut(RUN * width)).enumerate();
        for_each(workers, tasks, |(run, (hidden, out))| {
            let rows = hidden.chunks_exact_mut(width).zip(out.chunks_exact_mut(width));
            for (token, (hidden, out)) in (run * RUN..).zip(rows) {
                if let Some(update) = update {
                    self.math.add(hidden, &update[token * width..]);
                }
                out.copy_from_slice(hidden);
                self.apply(out);
            }
        });
    }
}

/// What lies between the projections and attention: biases, norms of heads, and RoPE.
pub(super) struct Positioner<'a> {
    pub spec: &'a Spec,
    pub math: Math,
    pub vectors: &'a Vectors,
    pub rope: Option<&'a RopeTable>,
}

impl Positioner<'_> {
    pub fn rows(
        &self,
        workers: &dyn Workers,
        (start, step): (usize, usize),
        queries: &mut [f32],
        keys: &mut [f32],
        values: &mut [f32],
    ) {
        let (width, kv_width) = (self.spec.heads.width(), self.spec.heads.kv_width());
        let tasks = queries.chunks_mut(RUN * width).zip(keys.chunks_mut(RUN * kv_width));
        for_each(workers, tasks.enumerate(), |(run, (queries, keys))| {
            let rows = queries.chunks_exact_mut(width).zip(keys.chunks_exact_mut(kv_width));
            for (token, (queries, keys)) in (run * RUN..).zip(rows) {
                let position = start + token * step;
                self.row(queries, position, Vector::QueryBias, Vector::QueryNorm);
                self.row(keys, position, Vector::KeyBias, Vector::KeyNorm);
            }
        });
        add_bias(self.math, values, self.vectors.get(Vector::ValueBias));
    }

    fn row(&self, heads: &mut [f32], position: usize, bias: Vector, norm: Vector) {
        add_bias(self.math, heads, self.vectors.get(bias));
        if let Some(weight) = self.vectors.get(norm) {
            for head in heads.chunks_exact_mut(weight.len()) {
                self.math.rms_norm(head, weight, self.spec.epsilon);
            }
        }
        if let Some(rope) = self.rope {
            self.math.rotate(heads, rope.turn(position));
        }
    }
}

pub(super) fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

pub(super) fn add_bias(math: Math, rows: &mut [f32], bias: Option<&[f32]>) {
    if let Some(bias) = bias {
        rows.chunks_exact_mut(bias.len()).for_each(|row| math.add(row, bias));
    }
}

/// Like [`add_bias`], but each route adds its share of its expert's row.
pub(super) fn add_down_bias(
    math: Math,
    rows: &mut [f32],
    bias: Option<&[f32]>,
    routes: Option<&[Route]>,
    width: usize,
) {
    let (Some(bias), Some(routes)) = (bias, routes) else { return add_bias(math, rows, bias) };
    for route in routes {
        let row = &mut rows[route.token as usize * width..][..width];
        for (x, bias) in row.iter_mut().zip(&bias[route.expert as usize * width..]) {
            *x += route.weight * bias;
        }
    }
}
