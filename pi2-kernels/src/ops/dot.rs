//! Products of rows with inputs.

use crate::custom;
use crate::error::{Error, check_indices, expect};
use crate::input::Input;
use crate::isa::Ops;
use crate::kernels::Kernels;
use crate::matrix::Matrix;
use crate::output::{Cells, Output};
use crate::rows::{RUN, RowList, Rows, STREAMS};

impl Kernels {
    /// Sets `out[r]` to the product of row `r` with the one token of `x`.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree.
    pub fn gemv(self, matrix: Matrix, x: Input, out: &mut [f32]) -> Result<(), Error> {
        x.check(matrix.format(), 1)?;
        expect("length of the output", matrix.rows(), out.len())?;
        if self.ops(matrix.format()).one_stream {
            stream(matrix, |first, rows| self.dots(rows, x, &mut out[first..][..rows.len()]));
        } else if self.set.one_stream {
            self.gemv_one_stream(matrix, x, out);
        } else {
            self.gemv_multi_stream(matrix, x, out);
        }
        Ok(())
    }

    fn gemv_one_stream(self, matrix: Matrix, x: Input, out: &mut [f32]) {
        const LEAD: usize = 8192;
        let (format, size) = (matrix.format(), matrix.format().bytes());
        for (run, out) in matrix.bytes().chunks(RUN * size).zip(out.chunks_mut(RUN)) {
            let list = RowList::strided(format, run, size, run.as_ptr().wrapping_add(LEAD));
            self.dots(list.rows(), x, out);
        }
    }

    fn gemv_multi_stream(self, matrix: Matrix, x: Input, out: &mut [f32]) {
        // The matrix is cut into parts, and each step reads the next row of every part.
        const STEP: usize = RUN / STREAMS;
        let (format, bytes, part) = (matrix.format(), matrix.bytes(), matrix.rows() / STREAMS);
        let order = (0..STREAMS * part).map(|i| i % STREAMS * part + i / STREAMS);
        let mut list = RowList::new(format, order.map(|row| &bytes[row * format.bytes()..]));
        let mut products = [[0.0; STREAMS]; STEP];
        for first in (0..part).step_by(STEP) {
            let rows = STREAMS * STEP.min(part - first);
            self.dots(list.rows(), x, &mut products.as_flattened_mut()[..rows]);
            for (index, out) in out.chunks_exact_mut(part).take(STREAMS).enumerate() {
                out[first..].iter_mut().zip(&products).for_each(|(out, all)| *out = all[index]);
            }
            let left = (part - first).saturating_sub(STEP);
            // SAFETY: each part has that many more rows.
            unsafe { list.shift(STREAMS * left, STEP * format.bytes()) };
        }
        let rest = &bytes[STREAMS * part * format.bytes()..];
        if !rest.is_empty() {
            let list = RowList::new(format, rest.chunks(format.bytes()));
            self.dots(list.rows(), x, &mut out[STREAMS * part..]);
        }
    }

    /// Sets `out[i]` to the product of row `rows[i]` with the one token of `x`, reading no other row.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree, [`Error::Index`] for a row that does not exist.
    pub fn gemv_rows(
        self,
        matrix: Matrix,
        rows: &[u32],
        x: Input,
        out: &mut [f32],
    ) -> Result<(), Error> {
        x.check(matrix.format(), 1)?;
        expect("length of the output", rows.len(), out.len())?;
        check_indices(rows, matrix.rows())?;
        for (first, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            self.dots(listed(matrix, &rows[first..]).rows(), x, out);
        }
        Ok(())
    }

    /// Sets each cell of `out` to the product of its column's row of `matrix` with its token of `x`.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree.
    pub fn gemm(self, matrix: Matrix, x: Input, mut out: Output) -> Result<(), Error> {
        let (tokens, width) = out.whole();
        x.check(matrix.format(), tokens)?;
        expect("columns of the output", matrix.rows(), width)?;
        let tile = matrix.slice(out.columns()).zip(x.slice(out.tokens()));
        let (matrix, x) = tile.expect("a tile lies within its whole");
        let kernels = self.for_batch(tokens);
        let mut multiply = |first: usize, rows: Rows| {
            let cells = out.cells_from(out.columns().start + first);
            // SAFETY: the tile has a cell for each of these tokens and rows.
            unsafe { kernels.dots_batch(rows, x, tokens, cells) };
        };
        if kernels.ops(matrix.format()).one_stream {
            stream(matrix, multiply);
        } else {
            (0..)
                .step_by(RUN)
                .zip(runs(matrix))
                .for_each(|(first, run)| multiply(first, run.rows()));
        }
        Ok(())
    }

    /// The `gemv` kernel. Callers have checked the sizes.
    #[inline]
    pub(super) fn dots(self, rows: Rows, x: Input, out: &mut [f32]) {
        let fits = x.width() == rows.format().width() && x.groups().len() == x.stride();
        assert!(fits, "one token as wide as the rows");
        assert!(out.len() == rows.len(), "an output for each row");
        match self.replaced(rows.format(), |ops| ops.gemv) {
            Some(_) if out.is_empty() => {}
            Some(kernel) => kernel(rows, x, out),
            // SAFETY: `self` proves the instructions, and the sizes have just been checked.
            None => unsafe { (self.ops(rows.format()).gemv)(rows, x.groups(), out) },
        }
    }

    /// A `gemm` kernel or the fallback, for some of a batch of `batch` tokens. Which of them
    /// runs depends on the batch alone, so that tiling it changes no bit.
    ///
    /// # Safety
    /// `x` is as wide as the rows, and `out` can be written for each of its tokens and each row.
    pub(super) unsafe fn dots_batch(self, rows: Rows, x: Input, batch: usize, out: Cells) {
        debug_assert!(x.width() == rows.format().width() && x.tokens() <= batch);
        if let Some(kernel) = self.replaced(rows.format(), |ops| ops.gemm).filter(|_| batch > 1) {
            // SAFETY: the caller vouches for the cells.
            return unsafe { custom::gemm(kernel, rows, x, out) };
        }
        let ops = self.ops(rows.format());
        let long = ops.long_gemm.filter(|_| batch >= Ops::LONG_BATCH);
        if let Some(gemm) = long.or(ops.gemm).filter(|_| batch > 1) {
            // SAFETY: `self` proves the instructions, and the caller vouches for the sizes.
            return unsafe { gemm(rows, x, out) };
        }
        let products = &mut [0.0; RUN][..rows.len()];
        for (token, x) in x.chunks(1).enumerate() {
            self.dots(rows, x, products);
            // SAFETY: the caller vouches for these cells.
            unsafe { out.write_token(token, products) };
        }
    }
}

/// All the rows of `matrix`, a run at a time.
fn runs(matrix: Matrix<'_>) -> impl Iterator<Item = RowList<'_>> {
    let (format, bytes) = (matrix.format(), matrix.bytes());
    (0..bytes.len())
        .step_by(RUN * format.bytes())
        .map(move |start| RowList::new(format, bytes[start..].chunks(format.bytes())))
}

/// Gives `each` every run of `matrix` and the number of its first row, as a [stream](Rows::stream).
///
/// An expert's matrix is so small that the ends matter: its start is asked for at once, and nothing
/// beyond its end.
#[inline]
fn stream(matrix: Matrix, mut each: impl FnMut(usize, Rows)) {
    const LEAD: usize = 12 << 10;
    let (format, bytes, size) = (matrix.format(), matrix.bytes(), matrix.format().bytes());
    // Whole rows, so that a kernel which takes the columns in several passes meets what it asked for.
    let lead = LEAD.next_multiple_of(size);
    #[cfg(target_arch = "x86_64")]
    crate::isa::x86::prefetch(&bytes[..bytes.len().min(LEAD)]);
    for (first, run) in (0..).step_by(RUN).zip(bytes.chunks(RUN * size)) {
        let mut list = RowList::strided(format, run, size, run.as_ptr().wrapping_add(lead));
        let ahead = bytes.len().saturating_sub(first * size + lead);
        if ahead < RUN * size {
            list.end_stream(ahead / size);
        }
        each(first, list.rows());
    }
}

/// The first run of `rows`.
pub(super) fn listed<'a>(matrix: Matrix<'a>, rows: &[u32]) -> RowList<'a> {
    let row = |&index: &u32| matrix.row(index as usize).expect("listed rows have been checked");
    RowList::new(matrix.format(), rows.iter().map(row))
}
