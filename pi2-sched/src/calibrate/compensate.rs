//! Rounds a matrix so that its products with sample inputs change least.
//!
//! First a ridge regression moves the weights towards outputs that make up for earlier errors.
//! Then columns are rounded one after another, and those still free absorb each error, as in GPTQ.
//! With the inputs' Gram matrix as `L × Lᵀ`, a row's errors `e` cost `|e × L|²`; going from the last
//! column to the first makes each term of that sum depend on one rounding alone.

use std::array::from_fn;
use std::ops::Range;

use ndarray::s;
use pi2_kernels::{BLOCK, Block, Encoding, RowFormat};

use super::algebra::{
    COLUMNS, Cholesky, Mat, MatMut, MatRef, add_product, ascending, copy, gram, product, tabulate,
    zeros,
};
use super::search::{Feedback, search};
use crate::error::Error;
use crate::workers::{Inline, Workers, try_for_each};

/// The most inputs whose correlations are modelled together, which bounds time and memory.
const MAX_CORRELATED: usize = 1536;
/// Rows in one task: whole blocks, whichever way those run.
const TASK: usize = 3 * BLOCK;

/// Which way the weights that share a scale run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocks {
    /// As usual.
    AlongRows,
    /// Each column is stored as a row, as a down projection's are.
    AlongColumns,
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
    /// Estimates from the inputs what they lack of the original model's.
    restorer: Option<Mat>,
}

impl<'a> Compensator<'a> {
    /// `lacking` is the original model's inputs less these. `aims` says whether targets will come.
    pub fn new(
        workers: &dyn Workers,
        blocks: Blocks,
        inputs: MatRef<'a>,
        lacking: Option<MatRef>,
        aims: bool,
    ) -> Result<Self, Error> {
        let width = inputs.nrows();
        let size = width.div_ceil(width.div_ceil(MAX_CORRELATED)).next_multiple_of(BLOCK);
        let group = |first: usize| {
            let columns = first..width.min(first + size);
            let (x, size) = (inputs.slice(s![columns.clone(), ..]), columns.len());
            let gram = gram(workers, x);
            let order = rounding_order(gram.view(), blocks);
            let sorted = tabulate(size, size, |row, column| gram[(order[row], order[column])]);

            // The fewer samples there are for each input, the less their correlations are trusted.
            let scarcity = size as f32 / x.ncols() as f32;
            let mut shares =
                Cholesky::damped(workers, sorted.view(), 0.003 + 0.2 * scarcity)?.lower;
            let costs = shares.diag().iter().map(|root| root * root).collect();
            for (index, mut column) in shares.columns_mut().into_iter().enumerate() {
                let diagonal = column[index];
                column /= diagonal;
            }

            let ridge = (aims || lacking.is_some())
                .then(|| Cholesky::damped(workers, gram.view(), 0.01 + 2.0 * scarcity))
                .transpose()?;
            let restorer = lacking.zip(ridge.as_ref()).map(|(lacking, ridge)| {
                let mut restorer = product(workers, x, lacking.slice(s![columns.clone(), ..]).t());
                ridge.solve(workers, restorer.view_mut());
                restorer
            });
            Ok(Group { columns, order, shares, costs, ridge: ridge.filter(|_| aims), restorer })
        };
        let groups = (0..width).step_by(size).map(group).collect::<Result<_, Error>>()?;
        Ok(Self { blocks, inputs, groups })
    }

    /// Rounds `weights`, which has a column for each input, into rows of `format`. `targets` has a
    /// column of wanted outputs for each sample.
    pub fn round(
        &self,
        workers: &dyn Workers,
        format: RowFormat,
        weights: MatRef,
        targets: Option<MatRef>,
    ) -> Result<Vec<u8>, Error> {
        let (rows, columns) = weights.dim();
        let count = if self.blocks == Blocks::AlongRows { rows } else { columns };
        let bytes = std::sync::Mutex::new(vec![0; count * format.bytes()]);
        try_for_each(workers, (0..rows).step_by(TASK), |first| {
            let rows = first..rows.min(first + TASK);
            let targets = targets.map(|targets| targets.slice_move(s![rows.clone(), ..]));
            let rounded = self.round_rows(format.encoding(), weights.slice(s![rows, ..]), targets);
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
        targets: Option<MatRef>,
    ) -> Vec<Placed> {
        let mut rounded = Vec::with_capacity(weights.nrows() * weights.ncols() / BLOCK);
        let mut missing = targets.map(|targets| {
            let mut missing = copy(targets);
            add_product(missing.view_mut(), -1.0, weights, self.inputs);
            missing
        });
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
                add_product(ideal.view_mut(), 1.0, before, restorer.t());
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
        let sorted = tabulate(rows, size, |row, at| ideal[(row, self.order[at])]);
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
                values.column_mut(column).assign(&(&ideal.column(at) - &panel.errors.column(at)));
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
