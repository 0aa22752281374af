//! Rounds a matrix so that its products with sample inputs change least.
//!
//! First a ridge regression moves the weights towards outputs that make up for earlier errors.
//! Then columns are rounded one after another, and those still free absorb each error, as in GPTQ.
//! With the inputs' Gram matrix as `L × Lᵀ`, a row's errors `e` cost `|e × L|²`; going from the last
//! column to the first makes each term of that sum depend on one rounding alone.

use std::array::from_fn;
use std::ops::Range;

use ndarray::{Zip, s};
use pi2_kernels::{BLOCK, Block, Encoding, RowFormat};

use super::algebra::{
    COLUMNS, Cholesky, Mat, MatMut, MatRef, add_product, copy, gram, product, tabulate, zeros,
};
use super::search::{Feedback, search};
use super::statistics::ascending;
use crate::error::{Error, expect};
use crate::workers::{Inline, Workers, try_for_each};

/// The most inputs whose correlations are modelled together, which bounds time and memory.
pub const MAX_CORRELATED: usize = 2048;

/// Damping for each input that there is for a sample. With less, a fit learns the samples' accidents,
/// and does worse on other text than plain rounding. They were chosen on SmolLM2-135M.
const REGRESSION_DAMPING: f32 = 5.0;
const ROUNDING_DAMPING: f32 = 1.0;
/// A neuron is quiet for most tokens, so the samples say less about it.
const NEURON_DAMPING: f32 = 2.5;

/// Which way the weights that share a scale run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocks {
    /// As usual.
    AlongRows,
    /// Each column is stored as a row, as a down projection's are.
    AlongColumns,
}

/// How earlier errors are made up for.
#[derive(Clone, Copy)]
pub(super) enum Correction<'a> {
    None,
    /// From what the inputs lack of the original model's.
    Inputs(MatRef<'a>),
    /// From the targets that come with each matrix.
    Targets,
}

/// Sample inputs, analysed once for any number of matrices.
pub(super) struct Compensator<'a> {
    blocks: Blocks,
    /// A column for each sample.
    inputs: MatRef<'a>,
    groups: Vec<Group>,
}

/// A run of inputs.
struct Group {
    columns: Range<usize>,
    /// The group's columns from the weakest up. The strongest are rounded first, since they have
    /// the most others left to make up for them.
    order: Vec<usize>,
    /// In that order: `L` with its columns divided by their diagonal entries, and those squared.
    shares: Mat,
    costs: Vec<f32>,
    /// The Gram matrix, damped for regression.
    ridge: Option<Cholesky>,
    /// Times the inputs, it estimates what they lack of the original model's.
    restorer: Option<Mat>,
}

/// What all the tokens of a layer say about its inputs, from [`Calibrator::background`](super::Calibrator::background).
pub struct Background {
    width: usize,
    tokens: usize,
    /// The Gram matrix of each group of inputs.
    grams: Vec<Mat>,
}

impl Background {
    pub(super) fn new(workers: &dyn Workers, inputs: MatRef) -> Self {
        let (width, tokens) = inputs.dim();
        let grams = groups(width).map(|columns| gram(workers, inputs.slice(s![columns, ..])));
        Self { width, tokens, grams: grams.collect() }
    }
}

impl std::fmt::Debug for Background {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Background")
            .field("width", &self.width)
            .field("tokens", &self.tokens)
            .finish()
    }
}

/// Cuts `width` inputs into equal groups.
fn groups(width: usize) -> impl Iterator<Item = Range<usize>> {
    let size = width.div_ceil(width.div_ceil(MAX_CORRELATED)).next_multiple_of(BLOCK);
    (0..width).step_by(size).map(move |first| first..width.min(first + size))
}

impl<'a> Compensator<'a> {
    /// Plain compensation.
    pub fn new(workers: &dyn Workers, inputs: MatRef<'a>) -> Result<Self, Error> {
        Self::correcting(workers, Blocks::AlongRows, inputs, Correction::None, None)
    }

    pub fn correcting(
        workers: &dyn Workers,
        blocks: Blocks,
        inputs: MatRef<'a>,
        correction: Correction,
        background: Option<&Background>,
    ) -> Result<Self, Error> {
        let (width, tokens) = inputs.dim();
        background.map_or(Ok(()), |it| expect("width of the background", width, it.width))?;
        let group = |(index, columns): (usize, Range<usize>)| {
            let (x, size) = (inputs.slice(s![columns.clone(), ..]), columns.len());
            let (mut gram, mut tokens) = (gram(workers, x), tokens as f32);
            if let Some(background) = background {
                // It counts as so many further samples of the same size.
                let (layers, worth) =
                    (&background.grams[index], size.min(background.tokens) as f32);
                let scale = gram.diag().sum() / tokens * worth / layers.diag().sum();
                gram.scaled_add(if scale.is_normal() { scale } else { 1.0 }, layers);
                tokens += worth;
            }
            let order = rounding_order(gram.view(), blocks);
            let sorted = tabulate(size, size, |row, column| gram[(order[row], order[column])]);

            // The fewer samples there are for each input, the less their correlations are trusted.
            // All the groups count, since each is fitted to what those before it left.
            let scarcity = width as f32 / tokens;
            let damping = match blocks {
                Blocks::AlongRows => ROUNDING_DAMPING,
                Blocks::AlongColumns => NEURON_DAMPING,
            };
            let mut shares =
                Cholesky::damped(workers, sorted.view(), 0.003 + damping * scarcity)?.lower;
            let costs = shares.diag().iter().map(|root| root * root).collect();
            for (index, mut column) in shares.columns_mut().into_iter().enumerate() {
                let diagonal = column[index];
                column /= diagonal;
            }

            let ridge =
                || Cholesky::damped(workers, gram.view(), 0.01 + REGRESSION_DAMPING * scarcity);
            let (ridge, restorer) = match correction {
                Correction::None => (None, None),
                Correction::Targets => (Some(ridge()?), None),
                Correction::Inputs(lacking) => {
                    let mut restorer =
                        product(workers, lacking.slice(s![columns.clone(), ..]), x.t());
                    ridge()?.solve(workers, restorer.view_mut().reversed_axes());
                    (None, Some(restorer))
                }
            };
            Ok(Group { columns, order, shares, costs, ridge, restorer })
        };
        let groups = groups(width).enumerate().map(group).collect::<Result<_, Error>>()?;
        Ok(Self { blocks, inputs, groups })
    }

    /// Rounds `weights`, which has a column for each input, into rows of `format`. `missing` has a
    /// column for each sample: what its outputs lack of their targets.
    pub fn round(
        &self,
        workers: &dyn Workers,
        format: RowFormat,
        weights: MatRef,
        missing: Option<MatRef>,
    ) -> Result<Vec<u8>, Error> {
        let (rows, columns) = weights.dim();
        let count = if self.blocks == Blocks::AlongRows { rows } else { columns };
        let bytes = std::sync::Mutex::new(vec![0; count * format.bytes()]);
        // Whole blocks, whichever way those run, and enough to repay repacking the other factors.
        let task = rows.div_ceil(4).clamp(3 * BLOCK, 8 * BLOCK).next_multiple_of(BLOCK);
        try_for_each(workers, (0..rows).step_by(task), |first| {
            let rows = first..rows.min(first + task);
            let missing = missing.map(|missing| copy(missing.slice_move(s![rows.clone(), ..])));
            let rounded = self.round_rows(format.encoding(), weights.slice(s![rows, ..]), missing);
            let mut bytes = bytes.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            rounded.into_iter().try_for_each(|Placed { row, column, block }| {
                let (line, at) = match self.blocks {
                    Blocks::AlongRows => (first + row, column),
                    Blocks::AlongColumns => (column, first + row),
                };
                let line = &mut bytes[line * format.bytes()..][..format.bytes()];
                format.write_block(line, at / BLOCK, block)
            })
        })?;
        Ok(bytes.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }

    fn round_rows(
        &self,
        encoding: Encoding,
        weights: MatRef,
        mut missing: Option<Mat>,
    ) -> Vec<Placed> {
        let mut rounded = Vec::with_capacity(weights.nrows() * weights.ncols() / BLOCK);
        for (index, group) in self.groups.iter().enumerate() {
            let before = weights.slice(s![.., group.columns.clone()]);
            let x = self.inputs.slice(s![group.columns.clone(), ..]);
            let mut ideal = copy(before);
            if let Some((missing, ridge)) = missing.as_ref().zip(group.ridge.as_ref()) {
                let mut step = zeros(ideal.nrows(), ideal.ncols());
                add_product(step.view_mut(), 1.0, missing.view(), x.t());
                ridge.solve(&Inline, step.view_mut().reversed_axes());
                ideal += &step;
            } else if let Some(restorer) = &group.restorer {
                add_product(ideal.view_mut(), 1.0, before, restorer.view());
            }
            let after = group.round(encoding, self.blocks, ideal.view(), &mut rounded);
            // Later groups make up for what this one could not.
            if let Some(missing) = missing.as_mut().filter(|_| index + 1 < self.groups.len()) {
                add_product(missing.view_mut(), -1.0, (after - before).view(), x);
            }
        }
        rounded
    }
}

/// A block, and where in the matrix it starts.
struct Placed {
    row: usize,
    column: usize,
    block: Block,
}

impl Group {
    /// Adds the blocks that stand for `ideal` to `out`, and returns their values.
    fn round(
        &self,
        encoding: Encoding,
        blocks: Blocks,
        ideal: MatRef,
        out: &mut Vec<Placed>,
    ) -> Mat {
        let (rows, size) = ideal.dim();
        let mut sorted = zeros(rows, size);
        let columns = sorted.columns_mut().into_iter().zip(&self.order);
        columns.for_each(|(mut to, &from)| to.assign(&ideal.column(from)));
        let (mut targets, mut values) = (sorted.clone(), zeros(rows, size));
        for first in (0..size).step_by(BLOCK).rev() {
            let span = first..size.min(first + BLOCK);
            let (rest, now) = targets.slice_mut(s![.., ..span.end]).split_at(COLUMNS, first);
            let ideal = sorted.slice(s![.., span.clone()]);
            let mut panel = Panel { group: self, encoding, first, ideal, errors: copy(ideal) };
            match blocks {
                Blocks::AlongRows => panel.round_rows(now.view(), out),
                Blocks::AlongColumns => panel.round_columns(now, out),
            }
            let shares = self.shares.slice(s![span.clone(), ..first]);
            add_product(rest, 1.0, panel.errors.view(), shares);
            for (at, &column) in self.order[span].iter().enumerate() {
                let all = Zip::from(values.column_mut(column))
                    .and(ideal.column(at))
                    .and(panel.errors.column(at));
                all.for_each(|value, ideal, error| *value = ideal - error);
            }
        }
        values
    }
}

/// Up to a block of columns, in rounding order from `first`.
struct Panel<'a> {
    group: &'a Group,
    encoding: Encoding,
    first: usize,
    ideal: MatRef<'a>,
    /// `ideal`, less the values of what has been rounded.
    errors: Mat,
}

impl Panel<'_> {
    /// Each row is a block. The search sees the compensation within it, so it judges a scale by the
    /// error that will really be left.
    fn round_rows(&mut self, targets: MatRef, out: &mut Vec<Placed>) {
        let Self { group, encoding, first, .. } = *self;
        let order = &group.order[first..][..BLOCK];
        let feedback = Feedback {
            costs: from_fn(|at| group.costs[first + at] / group.costs[first]),
            shares: from_fn(|to| from_fn(|from| group.shares[(first + from, first + to)])),
        };
        for row in 0..targets.nrows() {
            let ideal = from_fn(|at| self.ideal[(row, at)]);
            let targets = from_fn(|at| targets[(row, at)]);
            let found = search(encoding, &targets, Some((&ideal, &feedback)));
            let mut block = found;
            for (at, level) in found.levels.into_iter().enumerate() {
                block.levels[order[at] % BLOCK] = level;
                self.errors[(row, at)] -= block.scale * encoding.value(level);
            }
            out.push(Placed { row, column: group.columns.start + order[0] / BLOCK * BLOCK, block });
        }
    }

    /// Each column chooses its scales once it has absorbed the errors of those before it.
    fn round_columns(&mut self, mut targets: MatMut, out: &mut Vec<Placed>) {
        let Self { group, encoding, first, .. } = *self;
        for at in (0..targets.ncols()).rev() {
            let column = group.columns.start + group.order[first + at];
            for row in (0..targets.nrows()).step_by(BLOCK) {
                let block = search(encoding, &from_fn(|i| targets[(row + i, at)]), None);
                for (i, level) in block.levels.into_iter().enumerate() {
                    self.errors[(row + i, at)] -= block.scale * encoding.value(level);
                }
                out.push(Placed { row, column, block });
            }
            for earlier in 0..at {
                let share = group.shares[(first + at, first + earlier)];
                targets.column_mut(earlier).scaled_add(share, &self.errors.column(at));
            }
        }
    }
}

/// Columns from the weakest up, keeping together those that share a scale.
fn rounding_order(gram: MatRef, blocks: Blocks) -> Vec<usize> {
    let energies = gram.diag().to_vec();
    if blocks == Blocks::AlongColumns {
        return ascending(&energies);
    }
    let totals: Vec<f32> = energies.chunks(BLOCK).map(|block| block.iter().sum()).collect();
    let within = |block: usize| {
        ascending(&energies[block * BLOCK..][..BLOCK]).into_iter().map(move |at| block * BLOCK + at)
    };
    ascending(&totals).into_iter().flat_map(within).collect()
}
