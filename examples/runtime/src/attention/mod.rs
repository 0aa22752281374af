//! Attention over an `f16` cache.
//!
//! A query's result is merged from fixed spans of positions in order, so its bits depend neither
//! on the threads nor on the other queries of its batch.

#![cfg_attr(
    target_os = "android",
    allow(clippy::missing_const_for_thread_local, reason = "it misses the `const` there")
)]

mod cache;
mod position;
mod product;
mod span;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;

pub use cache::{Forks, KvCache, KvLayer};
use pi2_sched::{Workers, for_each};
pub use position::{RelativeBias, RopeTable};
use serde::{Deserialize, Serialize};
use span::{ROWS, Running, TRAILER, Tile, Workspace, spans};

use crate::math::{Math, vectorize};

/// The widest head supported.
pub const MAX_HEAD_DIM: usize = 256;

thread_local! {
    static WORKSPACE: RefCell<Workspace> = const { RefCell::new(Workspace::EMPTY) };
}

/// The heads of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key-value heads, each shared by the same number of query heads.
    pub kv: usize,
    /// The width of a head, a multiple of 16.
    pub dim: usize,
}

impl Heads {
    /// The width of a token's queries.
    pub fn width(self) -> usize {
        self.query * self.dim
    }

    /// The width of a token's keys, or of its values.
    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    fn group(self) -> usize {
        self.query / self.kv
    }
}

/// Which positions a query sees.
#[derive(Clone, Copy, Debug)]
pub enum Mask {
    /// Its own and those before.
    Causal,
    /// As many as this, ending with its own.
    Window(usize),
    /// As many as this from the start, wherever it is.
    Prefix(usize),
}

/// How scores are formed.
#[derive(Clone, Copy)]
pub struct Pattern<'a> {
    /// Which positions count.
    pub mask: Mask,
    /// Multiplies each product of query and key.
    pub scale: f32,
    /// Is added after that.
    pub bias: Option<&'a RelativeBias>,
}

impl Pattern<'_> {
    fn visible(&self, position: usize) -> Range<usize> {
        match self.mask {
            Mask::Causal => 0..position + 1,
            Mask::Window(window) => (position + 1).saturating_sub(window)..position + 1,
            Mask::Prefix(len) => 0..len,
        }
    }
}

/// Computes attention, and owns the memory in which threads leave their parts of one token's.
pub struct Attention {
    math: Math,
    partials: Vec<f32>,
}

impl Attention {
    /// The memory that [`Self::new`] takes.
    pub fn bytes(heads: Heads, positions: usize) -> usize {
        spans(0..positions).len() * heads.query * (heads.dim + TRAILER) * size_of::<f32>()
    }

    /// Prepares for contexts of up to `positions`.
    pub fn new(math: Math, heads: Heads, positions: usize) -> Self {
        Self { math, partials: vec![0.0; Self::bytes(heads, positions) / size_of::<f32>()] }
    }

    /// Attends with a row of `queries` for each token of a batch at `start`.
    pub fn run(
        &mut self,
        workers: &dyn Workers,
        cache: &KvLayer,
        pattern: &Pattern,
        start: usize,
        queries: &[f32],
        out: &mut [f32],
    ) {
        let (math, heads) = (self.math, cache.heads);
        let tokens = queries.len() / heads.width();
        if tokens == 1 || cache.step() == 0 {
            let rows = queries.chunks(heads.width()).zip(out.chunks_mut(heads.width()));
            for (row, (queries, out)) in rows.enumerate() {
                let sequence = cache.sequences.get(row).copied().unwrap_or(0);
                self.run_one(workers, cache, pattern, (sequence, start), queries, out);
            }
            return;
        }
        let step = (ROWS / heads.group()).min(tokens / workers.count()).max(1);
        let len = step * heads.width();
        // Later tokens see more, so they go first and the short tasks even out the finish.
        let tasks = queries.chunks(len).zip(out.chunks_mut(len)).enumerate().rev();
        for_each(workers, tasks, |(index, (queries, out))| {
            let mut partials = [0.0; ROWS * (MAX_HEAD_DIM + TRAILER)];
            let start = start + index * step;
            for kv_head in 0..heads.kv {
                for rows in tiles(queries.len() / heads.kv_width()) {
                    let tile = Tile { heads, pattern, sequence: 0, start, kv_head, rows };
                    WORKSPACE.with_borrow_mut(|work| {
                        tile.gather(queries, work);
                        sweep(math, &tile, cache, work, &mut partials, out);
                    });
                }
            }
        });
    }

    /// One token has too few heads to share out evenly, so each span of each head is a task.
    fn run_one(
        &mut self,
        workers: &dyn Workers,
        cache: &KvLayer,
        pattern: &Pattern,
        (sequence, start): (usize, usize),
        queries: &[f32],
        out: &mut [f32],
    ) {
        let (math, heads) = (self.math, cache.heads);
        let spans = spans(pattern.visible(start));
        let stride = heads.dim + TRAILER;
        let partials = &mut self.partials[..spans.len() * heads.query * stride];
        let tasks = partials.chunks_mut(heads.group() * stride).enumerate();
        for_each(workers, tasks, |(index, partials)| {
            let (span, kv_head) = (spans.start + index / heads.kv, index % heads.kv);
            for (rows, partials) in tiles(heads.group()).zip(partials.chunks_mut(ROWS * stride)) {
                let tile = Tile { heads, pattern, sequence, start, kv_head, rows };
                WORKSPACE.with_borrow_mut(|work| {
                    tile.gather(queries, work);
                    tile.attend(math, cache, span, work, partials);
                });
            }
        });
        vectorize!(math, |_s| for (head, out) in out.chunks_exact_mut(heads.dim).enumerate() {
            let mut running = Running::EMPTY;
            for span in partials.chunks_exact(heads.query * stride) {
                running.merge(&span[head * stride..], out);
            }
            running.finish(out);
        });
    }
}

fn tiles(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(ROWS).map(move |first| first..rows.min(first + ROWS))
}

/// Takes a gathered tile through every span that it sees.
fn sweep(
    math: Math,
    tile: &Tile,
    cache: &KvLayer,
    work: &mut Workspace,
    partials: &mut [f32],
    out: &mut [f32],
) {
    let mut running = [Running::EMPTY; ROWS];
    let spans = spans(tile.visible());
    for span in spans.clone() {
        tile.attend(math, cache, span, work, partials);
        let rows = tile.rows.clone().zip(partials.chunks_exact(tile.heads.dim + TRAILER));
        vectorize!(math, |_s| for ((row, partial), running) in rows.zip(&mut running) {
            let out = &mut out[tile.place(row)];
            running.merge(partial, out);
            if span + 1 == spans.end {
                running.finish(out);
            }
        });
    }
}
