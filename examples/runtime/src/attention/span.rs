//! Attention of a few queries over one span of one key-value head.

use std::ops::Range;

use super::cache::{BLOCK, Page, SPAN, apply_scales};
use super::product::{Strided, product};
use super::{Heads, KvLayer, MAX_HEAD_DIM, Pattern};
use crate::math::{Math, Simd, exp_in_place, largest, vectorize};

/// The most queries that share one reading of the keys and values.
pub(super) const ROWS: usize = 24;
/// A partial result is a weighted sum of values followed by this many floats: its largest score,
/// its sum of weights, and padding to a cache line.
pub(super) const TRAILER: usize = 16;
/// Padded, so that the rows do not compete for the same cache sets.
const SCORE_STRIDE: usize = SPAN + 16;

/// One thread's working memory.
#[repr(C, align(64))]
pub(super) struct Workspace {
    scores: [f32; ROWS * SCORE_STRIDE],
    queries: [f32; ROWS * MAX_HEAD_DIM],
}

impl Workspace {
    pub const EMPTY: Self = Self { scores: [0.0; _], queries: [0.0; _] };
}

/// Queries that read the same key-value head. Rows count that head's queries token by token.
pub(super) struct Tile<'a> {
    pub heads: Heads,
    pub pattern: &'a Pattern<'a>,
    /// The sequence and the position of row 0's token.
    pub sequence: usize,
    pub start: usize,
    pub kv_head: usize,
    pub rows: Range<usize>,
}

impl Tile<'_> {
    fn position(&self, row: usize) -> usize {
        self.start + row / self.heads.group()
    }

    fn head(&self, row: usize) -> usize {
        self.kv_head * self.heads.group() + row % self.heads.group()
    }

    /// Where a row lies among all queries, and so among all outputs.
    pub fn place(&self, row: usize) -> Range<usize> {
        let index = row / self.heads.group() * self.heads.query + self.head(row);
        index * self.heads.dim..(index + 1) * self.heads.dim
    }

    /// The positions that any of the rows sees.
    pub fn visible(&self) -> Range<usize> {
        let first = self.pattern.visible(self.position(self.rows.start));
        first.start..self.pattern.visible(self.position(self.rows.end - 1)).end
    }

    /// Copies the rows' queries, scaled, into the workspace.
    pub fn gather(&self, queries: &[f32], work: &mut Workspace) {
        for (row, to) in self.rows.clone().zip(work.queries.chunks_exact_mut(self.heads.dim)) {
            for (to, query) in to.iter_mut().zip(&queries[self.place(row)]) {
                *to = query * self.pattern.scale;
            }
        }
    }

    /// Writes each gathered row's partial result over `span`.
    pub fn attend(
        &self,
        math: Math,
        cache: &KvLayer,
        span: usize,
        work: &mut Workspace,
        partials: &mut [f32],
    ) {
        let (rows, dim) = (self.rows.len(), self.heads.dim);
        let page @ Page { keys, values, .. } = cache.page(self.sequence, span, self.kv_head);
        let seen = within(self.visible(), span);
        let blocks = seen.start / BLOCK * BLOCK..seen.end.next_multiple_of(BLOCK);
        let Workspace { scores, queries } = work;

        vectorize!(widest math, |s| for at in blocks.clone().step_by(BLOCK) {
            let queries = Strided { data: &queries[..], stride: dim };
            let scores = Strided { data: &mut scores[at..], stride: SCORE_STRIDE };
            product::<_, _, false>(s, [rows, dim, BLOCK], queries, &keys[at * dim..], scores);
        });
        vectorize!(widest math, |s| {
            let outputs = partials.chunks_exact_mut(dim + TRAILER);
            let scores = scores.chunks_exact_mut(SCORE_STRIDE);
            for ((row, scores), partial) in self.rows.clone().zip(scores).zip(outputs) {
                partial[..dim].fill(0.0);
                (partial[dim], partial[dim + 1]) = self.weigh(s, row, (span, &page), &blocks, scores);
            }
        });
        vectorize!(widest math, |s| for at in blocks.clone().step_by(BLOCK) {
            let weights = Strided { data: &scores[at..], stride: SCORE_STRIDE };
            let sums = Strided { data: &mut *partials, stride: dim + TRAILER };
            let depth = BLOCK.min(seen.end - at);
            product::<_, _, true>(s, [rows, depth, dim], weights, &values[at * dim..], sums);
        });
    }

    /// Turns a row's scores in `blocks` into the factors of the stored values, zero where it may
    /// not look. Returns the largest score and the sum of the softmax's weights.
    #[inline(always)]
    fn weigh<const N: usize>(
        &self,
        s: impl Simd<N>,
        row: usize,
        (span, page): (usize, &Page),
        blocks: &Range<usize>,
        scores: &mut [f32],
    ) -> (f32, f32) {
        let position = self.position(row);
        let seen = within(self.pattern.visible(position), span);
        if seen.is_empty() {
            scores[blocks.clone()].fill(0.0);
            return (f32::NEG_INFINITY, 0.0);
        }
        if let Some((scales, _)) = page.scales {
            apply_scales(&mut scores[seen.clone()], &scales[seen.clone()]);
        }
        if let Some(bias) = self.pattern.bias {
            let bias = bias.row(self.head(row), position, span * SPAN + seen.start);
            for (score, bias) in scores[seen.clone()].iter_mut().zip(bias) {
                *score += bias;
            }
        }
        if seen != *blocks {
            scores[blocks.start..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..blocks.end].fill(f32::NEG_INFINITY);
        }
        let top = largest(s, &scores[blocks.clone()]);
        let sum = exp_in_place(s, scores[blocks.clone()].as_chunks_mut().0, top);
        if let Some((_, scales)) = page.scales {
            apply_scales(&mut scores[seen.clone()], &scales[seen]);
        }
        (top, sum)
    }
}

/// The spans that hold `positions`.
pub(super) fn spans(positions: Range<usize>) -> Range<usize> {
    positions.start / SPAN..positions.end.div_ceil(SPAN)
}

/// The part of `positions` in `span`, counted from the span's start.
fn within(positions: Range<usize>, span: usize) -> Range<usize> {
    let local = |position: usize| position.saturating_sub(span * SPAN).min(SPAN);
    local(positions.start)..local(positions.end)
}

/// The softmax of one query, built up span by span.
#[derive(Clone, Copy)]
pub(super) struct Running {
    top: f32,
    sum: f32,
}

impl Running {
    pub const EMPTY: Self = Self { top: f32::NEG_INFINITY, sum: 0.0 };

    /// Folds one span's partial result into `out`.
    #[inline(always)]
    pub fn merge(&mut self, partial: &[f32], out: &mut [f32]) {
        let (values, trailer) = partial.split_at(out.len());
        let (top, sum) = (trailer[0], trailer[1]);
        if sum == 0.0 {
            return;
        }
        if self.sum == 0.0 {
            *self = Self { top, sum };
            out.copy_from_slice(values);
            return;
        }
        let smaller = (-(self.top - top).abs()).exp();
        let (old, new) = if top > self.top { (smaller, 1.0) } else { (1.0, smaller) };
        *self = Self { top: self.top.max(top), sum: self.sum * old + sum * new };
        for (out, value) in out.iter_mut().zip(values) {
            *out = *out * old + value * new;
        }
    }

    #[inline(always)]
    pub fn finish(self, out: &mut [f32]) {
        let scale = self.sum.recip();
        out.iter_mut().for_each(|out| *out *= scale);
    }
}
