//! Weighted sums of rows.

use core::ops::Range;

use super::dot::listed;
use crate::error::{Error, check_indices, expect};
use crate::format::{BLOCK, LANES, RowFormat};
use crate::kernels::Kernels;
use crate::matrix::Matrix;
use crate::rows::{RUN, RowList, Rows};

/// How far a kernel may round each product of a row's weight and a block's scale.
#[derive(Clone, Copy)]
pub(super) enum Precision {
    /// To a 16-bit integer.
    Fine,
    /// To an 8-bit integer.
    Coarse,
}

impl Kernels {
    /// Adds `weights[i]` times row `rows[i]` to `out`, for each `i`, reading no other row.
    ///
    /// This is the transposed product: the down projection of the neurons that fired, when that
    /// matrix is stored with a row for each neuron.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree, [`Error::Index`] for a row that does not exist,
    /// [`Error::Unsupported`] unless the encoding is [writable](crate::Encoding::is_writable).
    pub fn accumulate(
        self,
        matrix: Matrix,
        rows: &[u32],
        weights: &[f32],
        out: &mut [f32],
    ) -> Result<(), Error> {
        let format = matrix.format();
        format.encoding().check_accumulates()?;
        expect("number of weights", rows.len(), weights.len())?;
        expect("length of the output", format.width(), out.len())?;
        check_indices(rows, matrix.rows())?;
        for (first, weights) in (0..).step_by(RUN).zip(weights.chunks(RUN)) {
            let list = listed(matrix, &rows[first..]);
            self.sum_rows(Precision::Fine, list.rows(), weights, 0..format.blocks(), out);
        }
        Ok(())
    }

    /// Adds the rows whose weight is not zero, in full runs. Returns how many there were.
    pub(super) fn sum_live_rows<'a>(
        self,
        format: RowFormat,
        mut rows: impl Iterator<Item = (&'a [u8], f32)>,
        blocks: Range<usize>,
        out: &mut [f32],
    ) -> usize {
        let (mut run, mut weights): ([&[u8]; RUN], _) = ([&[]; RUN], [0.0; RUN]);
        let mut total = 0;
        loop {
            let mut len = 0;
            while len < RUN {
                let Some(row) = rows.next() else { break };
                // Written whether live or not: a branch here would be mispredicted.
                (run[len], weights[len]) = row;
                len += usize::from(row.1 != 0.0);
            }
            let list = RowList::new(format, run[..len].iter().copied());
            self.sum_rows(Precision::Fine, list.rows(), &weights[..len], blocks.clone(), out);
            total += len;
            if len < RUN {
                return total;
            }
        }
    }

    /// The `accumulate` kernel. Callers have checked the sizes, and cut `blocks` at whole groups.
    #[inline]
    pub(super) fn sum_rows(
        self,
        precision: Precision,
        rows: Rows,
        weights: &[f32],
        blocks: Range<usize>,
        out: &mut [f32],
    ) {
        assert!(weights.len() == rows.len(), "a weight for each row");
        let fits = blocks.end <= rows.format().blocks() && out.len() == blocks.len() * BLOCK;
        assert!(fits, "an output for each column, within the rows");
        debug_assert!(blocks.start.is_multiple_of(LANES));
        debug_assert!(blocks.end.is_multiple_of(LANES) || blocks.end == rows.format().blocks());
        if !weights.is_empty() {
            if let Some(kernel) = self.replaced(rows.format(), |ops| ops.accumulate) {
                return kernel(rows, weights, blocks, out);
            }
            let ops = self.ops(rows.format());
            let kernel = match precision {
                Precision::Fine => ops.accumulate,
                Precision::Coarse => ops.accumulate_coarse.or(ops.accumulate),
            };
            let kernel = kernel.expect("callers refuse an encoding that cannot be accumulated");
            // SAFETY: `self` proves the instructions, and the sizes have just been checked.
            unsafe { kernel(rows, weights, blocks, out) };
        }
    }
}
