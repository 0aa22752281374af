//! Keys and values of earlier positions, in `f16`.
//!
//! The cache is a run of *spans* of positions. A span holds every layer and head, so memory is
//! touched from the front as the context fills. Within a span, one head's *page* holds its keys
//! and then its values. Keys are transposed in blocks of positions, so that a vector holds one
//! dimension of several positions and scores need no horizontal sums.
//!
//! Each key and each value has a scale, a power of two that brings it within the range of `f16`.
//! The scales follow the layer's pages, and are not read while all of them are one.

use anyhow::{Context, Result};
use pi2_io::Region;

use super::Heads;
use crate::math::{LANES, Math, Simd, vectorize};

/// Positions in a span: the unit of the softmax, and of work when decoding.
pub(super) const SPAN: usize = 256;
/// Positions in a block of keys.
pub(super) const BLOCK: usize = 32;

/// Sequences that continue one prompt side by side. They share its whole spans, and the rest of
/// each follows the first's.
#[derive(Clone, Copy, Debug)]
pub struct Forks {
    /// How many there are.
    pub count: usize,
    /// The fewest positions that they have in common.
    pub shared: usize,
}

impl Forks {
    /// A single sequence.
    pub const NONE: Self = Self { count: 1, shared: 0 };

    /// The spans that are shared, and those that each sequence has to itself.
    fn spans(self, context: usize) -> (usize, usize) {
        let shared = self.shared.min(context) / SPAN;
        (shared, context.div_ceil(SPAN) - shared)
    }

    /// The positions that a cache needs for `context` of them in each sequence.
    pub fn positions(self, context: usize) -> usize {
        let (shared, own) = self.spans(context);
        (shared + self.count * own) * SPAN
    }
}

/// The keys and values of every layer.
pub struct KvCache {
    memory: Region,
    layers: usize,
    heads: Heads,
    /// As [`Forks::spans`].
    spans: (usize, usize),
    /// For each layer, whether it has ever stored a scale other than one.
    scaled: Vec<bool>,
}

impl KvCache {
    /// The memory that a full cache takes.
    pub fn bytes(layers: usize, heads: Heads, positions: usize) -> usize {
        positions.next_multiple_of(SPAN).saturating_mul(Self::position_bytes(layers, heads))
    }

    /// The memory of one position.
    pub fn position_bytes(layers: usize, heads: Heads) -> usize {
        layers * 2 * (heads.kv_width() + heads.kv) * size_of::<u16>()
    }

    /// Reserves room for `positions`, without touching it.
    pub fn new(layers: usize, heads: Heads, positions: usize) -> Result<Self> {
        Self::forked(layers, heads, positions, Forks::NONE)
    }

    /// The same for several sequences.
    pub fn forked(layers: usize, heads: Heads, positions: usize, forks: Forks) -> Result<Self> {
        let memory = Region::map(Self::bytes(layers, heads, forks.positions(positions)).max(1))
            .context("no memory for the context; lower --ctx")?;
        Ok(Self {
            memory,
            layers,
            heads,
            spans: forks.spans(positions),
            scaled: vec![false; layers],
        })
    }

    /// Gives each of `count` sequences the first `positions` of sequence 0.
    pub fn fork(&mut self, count: usize, positions: usize) {
        let (span, (shared, own)) = (Self::bytes(self.layers, self.heads, SPAN), self.spans);
        let unshared = shared * span..positions.div_ceil(SPAN) * span;
        for sequence in 1..count {
            self.memory.copy_within(unshared.clone(), (shared + sequence * own) * span);
        }
    }

    /// One layer's part.
    pub fn layer(&mut self, layer: usize) -> KvLayer<'_> {
        let per_layer = SPAN * 2 * (self.heads.kv_width() + self.heads.kv);
        KvLayer {
            halves: &mut bytemuck::cast_slice_mut(&mut self.memory)[layer * per_layer..],
            span_stride: self.layers * per_layer,
            heads: self.heads,
            spans: self.spans,
            scaled: &mut self.scaled[layer],
            sequences: &[],
        }
    }
}

/// The keys and values of one layer.
pub struct KvLayer<'a> {
    halves: &'a mut [u16],
    span_stride: usize,
    pub(super) heads: Heads,
    spans: (usize, usize),
    scaled: &'a mut bool,
    pub(super) sequences: &'a [usize],
}

impl<'a> KvLayer<'a> {
    /// Makes each row of a batch the next token of one of `sequences`. With none, the rows are
    /// consecutive tokens of sequence 0.
    #[must_use]
    pub fn for_sequences(self, sequences: &'a [usize]) -> Self {
        Self { sequences, ..self }
    }

    /// By how much the position grows from one row of a batch to the next.
    pub fn step(&self) -> usize {
        usize::from(self.sequences.is_empty())
    }

    /// Where a page starts, and where its scales do.
    fn starts(&self, sequence: usize, span: usize, head: usize) -> (usize, usize) {
        let (shared, own) = self.spans;
        let span = if span < shared { span } else { span + sequence * own };
        let start = |halves: usize| span * self.span_stride + 2 * SPAN * halves;
        (start(head * self.heads.dim), start(self.heads.kv_width() + head))
    }

    /// One head's keys and values in one span.
    pub(super) fn page(&self, sequence: usize, span: usize, head: usize) -> Page<'_> {
        let ((page, scales), len) = (self.starts(sequence, span, head), SPAN * self.heads.dim);
        let (keys, values) = self.halves[page..][..2 * len].split_at(len);
        let scales = self.scaled.then(|| self.halves[scales..][..2 * SPAN].split_at(SPAN));
        Page { keys, values, scales }
    }

    /// Stores a row of `keys` and of `values` for each token of a batch at `start`.
    pub fn store(&mut self, math: Math, start: usize, keys: &[f32], values: &[f32]) {
        let (dim, width) = (self.heads.dim, self.heads.kv_width());
        let rows = keys.chunks_exact(width).zip(values.chunks_exact(width));
        vectorize!(math, |s| for (row, (keys, values)) in rows.enumerate() {
            let (position, sequence) = (start + row * self.step(), self.sequences.get(row));
            let at = position % SPAN;
            for head in 0..self.heads.kv {
                let (page, scales) =
                    self.starts(sequence.copied().unwrap_or(0), position / SPAN, head);
                let (key, value) = (&keys[head * dim..][..dim], &values[head * dim..][..dim]);
                let (key_scale, value_scale) = (Scale::of(key), Scale::of(value));
                self.halves[scales + at] = key_scale.stored;
                self.halves[scales + SPAN + at] = value_scale.stored;
                *self.scaled |= key_scale.inverse != Some(1.0) || value_scale.inverse != Some(1.0);

                let (key_page, value_page) = self.halves[page..].split_at_mut(SPAN * dim);
                let block = key_page[at / BLOCK * BLOCK * dim..].as_chunks_mut::<BLOCK>().0;
                for (rows, key) in block.chunks_exact_mut(LANES).zip(key.as_chunks().0) {
                    for (row, half) in rows.iter_mut().zip(key_scale.narrow(s, key)) {
                        row[at % BLOCK] = half;
                    }
                }
                let row = value_page[at * dim..].as_chunks_mut().0;
                for (to, value) in row.iter_mut().zip(value.as_chunks().0) {
                    *to = value_scale.narrow(s, value);
                }
            }
        });
    }
}

/// One head's keys and values in one span.
pub(super) struct Page<'a> {
    pub keys: &'a [u16],
    pub values: &'a [u16],
    /// Those of the keys and of the values, for each position, unless all are one.
    pub scales: Option<(&'a [u16], &'a [u16])>,
}

/// Multiplies each of `x` by the stored scale of its position.
#[inline(always)]
pub(super) fn apply_scales(x: &mut [f32], scales: &[u16]) {
    for (x, &scale) in x.iter_mut().zip(scales) {
        *x *= f32::from_bits(u32::from(scale) << 16);
    }
}

/// The scale of one key or value.
#[derive(Clone, Copy)]
struct Scale {
    /// The upper half of an `f32`. It is NaN for a row that is not finite.
    stored: u16,
    inverse: Option<f32>,
}

impl Scale {
    /// The exponents of a row's peak at which its scale is one. Above them `f16` overflows, and
    /// below them the smaller elements lose their precision.
    const UNSCALED: (i32, i32) = (-8, 14);

    #[inline(always)]
    fn of(row: &[f32]) -> Self {
        // Comparing bits puts NaN above every number, so it is not lost.
        let peak = row.iter().fold(0, |peak, x| peak.max(x.abs().to_bits()));
        let exponent = (peak >> 23) as i32 - 127;
        let excess = exponent - exponent.clamp(Self::UNSCALED.0, Self::UNSCALED.1);
        let power = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
        let (scale, inverse) = match f32::from_bits(peak) {
            0.0 => (1.0, Some(1.0)),
            peak if peak.is_finite() => (power(excess), Some(power(-excess))),
            _ => (f32::NAN, None),
        };
        Self { stored: (scale.to_bits() >> 16) as u16, inverse }
    }

    /// Always finite: a masked position is weighted by zero, and zero times infinity is not zero.
    #[inline(always)]
    fn narrow<S: Simd>(self, s: S, x: &[f32; LANES]) -> [u16; LANES] {
        match self.inverse {
            Some(inverse) => s.halves(s.mul(s.load(x), s.splat(inverse))),
            None => [0; LANES],
        }
    }
}
