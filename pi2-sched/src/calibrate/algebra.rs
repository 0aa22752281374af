//! Matrix arithmetic shared between workers. Tasks have fixed sizes, so that the bits of a result
//! do not depend on how many workers there are. Matrices are stored column by column.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, ShapeBuilder, s};

use super::statistics::median;
use crate::error::Error;
use crate::workers::{Inline, Workers, for_each};

pub(super) type Mat = Array2<f32>;
pub(super) type MatRef<'a> = ArrayView2<'a, f32>;
pub(super) type MatMut<'a> = ArrayViewMut2<'a, f32>;

pub(super) const ROWS: Axis = Axis(0);
pub(super) const COLUMNS: Axis = Axis(1);

/// The fewest columns in one task. Each task repacks the other factor, which fewer do not repay.
const STRIPE: usize = 128;
/// Up to this many columns, plain loops beat the setting up of a product.
const NARROW: usize = 8;

pub(super) fn zeros(rows: usize, columns: usize) -> Mat {
    Mat::zeros((rows, columns).f())
}

pub(super) fn tabulate(rows: usize, columns: usize, cell: impl Fn(usize, usize) -> f32) -> Mat {
    Mat::from_shape_fn((rows, columns).f(), |(row, column)| cell(row, column))
}

/// Unlike `to_owned`, this always stores columns.
pub(super) fn copy(matrix: MatRef) -> Mat {
    let mut copy = zeros(matrix.nrows(), matrix.ncols());
    // In bands, so that a transposing copy stays in the cache.
    let band = if matrix.strides()[0] == 1 { matrix.nrows().max(1) } else { 16 };
    let bands = copy.axis_chunks_iter_mut(ROWS, band).zip(matrix.axis_chunks_iter(ROWS, band));
    bands.for_each(|(mut to, from)| to.assign(&from));
    copy
}

/// Views rows of `width` values, such as tokens, as columns.
pub(super) fn columns(values: &[f32], width: usize) -> MatRef<'_> {
    MatRef::from_shape((width, values.len() / width).f(), values).expect("the shape is no larger")
}

pub(super) fn columns_mut(values: &mut [f32], width: usize) -> MatMut<'_> {
    MatMut::from_shape((width, values.len() / width).f(), values).expect("the shape is no larger")
}

/// Runs `task` on runs of `size` columns, each with its first column's index.
fn each_stripe(
    workers: &dyn Workers,
    mut matrix: MatMut,
    size: usize,
    task: impl Fn(usize, MatMut) + Sync,
) {
    let stripes = matrix.axis_chunks_iter_mut(COLUMNS, size).enumerate();
    for_each(workers, stripes, |(index, stripe)| task(index * size, stripe));
}

/// Adds `factor × a × b` to `out`, on this thread.
pub(super) fn add_product(mut out: MatMut, factor: f32, a: MatRef, b: MatRef) {
    general_mat_mul(factor, &a, &b, 1.0, &mut out);
}

/// Adds `factor × a × b` to `out`.
pub(super) fn multiply(workers: &dyn Workers, out: MatMut, factor: f32, a: MatRef, b: MatRef) {
    if out.nrows() > out.ncols() {
        return multiply(workers, out.reversed_axes(), factor, b.t(), a.t());
    }
    let size = out.ncols().div_ceil(4).next_multiple_of(16).clamp(STRIPE, 4 * STRIPE);
    each_stripe(workers, out, size, |first, out| {
        let b = b.slice(s![.., first..first + out.ncols()]);
        add_product(out, factor, a, b);
    });
}

/// `a × b`.
pub(super) fn product(workers: &dyn Workers, a: MatRef, b: MatRef) -> Mat {
    let mut out = zeros(a.nrows(), b.ncols());
    multiply(workers, out.view_mut(), 1.0, a, b);
    out
}

/// `x × xᵀ`.
pub(super) fn gram(workers: &dyn Workers, x: MatRef) -> Mat {
    let mut out = zeros(x.nrows(), x.nrows());
    each_stripe(workers, out.view_mut(), STRIPE, |first, out| {
        let right = x.slice(s![first..first + out.ncols(), ..]);
        add_product(out.slice_move(s![first.., ..]), 1.0, x.slice(s![first.., ..]), right.t());
    });
    for first in (STRIPE..out.ncols()).step_by(STRIPE) {
        let band = first..out.ncols().min(first + STRIPE);
        let (mut above, left) = out.multi_slice_mut((s![..first, band.clone()], s![band, ..first]));
        above.assign(&left.t());
    }
    out
}

/// A symmetric matrix as `lower × lowerᵀ`.
pub(super) struct Cholesky {
    pub lower: Mat,
}

impl Cholesky {
    /// Factors `gram` after adding `damping` times each input's energy, taken halfway to the
    /// median so that silent inputs are damped too. Rounding can leave a Gram matrix indefinite, and
    /// then the damping is raised.
    pub fn damped(workers: &dyn Workers, gram: MatRef, damping: f32) -> Result<Self, Error> {
        let typical = median(gram.diag().iter().copied().filter(|&energy| energy > 0.0));
        // If most inputs are nearly silent, a regression would give them enormous weights.
        let typical = typical.max(1e-4 * gram.diag().sum() / gram.nrows() as f32);
        let attempt = |boost: f32| {
            let mut lower = copy(gram);
            let damp = |energy: f32| energy + boost * damping * energy.midpoint(typical);
            lower.diag_mut().mapv_inplace(damp);
            factor(workers, lower.view_mut())?;
            (0..lower.ncols()).for_each(|column| lower.slice_mut(s![..column, column]).fill(0.0));
            Some(Self { lower })
        };
        [1.0, 10.0, 1000.0].into_iter().find_map(attempt).ok_or(OVERFLOW)
    }

    /// Multiplies `rhs` by the matrix's inverse.
    pub fn solve(&self, workers: &dyn Workers, mut rhs: MatMut) {
        self.solve_lower(workers, rhs.view_mut());
        self.solve_transposed(workers, rhs);
    }

    /// Multiplies `rhs` by the inverse of `lower`.
    fn solve_lower(&self, workers: &dyn Workers, rhs: MatMut) {
        each_stripe(workers, rhs, STRIPE, |_, rhs| substitute(self.lower.view(), rhs));
    }

    /// Multiplies `rhs` by the inverse of `lowerᵀ`, which read backwards is lower too.
    pub fn solve_transposed(&self, workers: &dyn Workers, rhs: MatMut) {
        let backwards = self.lower.t().slice_move(s![..;-1, ..;-1]);
        each_stripe(workers, rhs.slice_move(s![..;-1, ..]), STRIPE, |_, rhs| {
            substitute(backwards, rhs);
        });
    }
}

/// Factors the leading columns of a symmetric matrix by halves, so that products do the work.
/// What lies above the diagonal is left as rubbish.
fn factor(workers: &dyn Workers, mut panel: MatMut) -> Option<()> {
    let (count, half) = (panel.ncols(), panel.ncols() / 2);
    if count <= NARROW {
        for index in 0..count {
            let (mut column, mut rest) = panel.slice_mut(s![index.., index..]).split_at(COLUMNS, 1);
            let pivot = Some(column[(0, 0)].sqrt()).filter(|it| it.is_normal())?;
            column /= pivot;
            for (at, mut later) in rest.columns_mut().into_iter().enumerate() {
                later.scaled_add(-column[(at + 1, 0)], &column.column(0));
            }
        }
        return Some(());
    }
    let (mut left, right) = panel.split_at(COLUMNS, half);
    factor(workers, left.view_mut())?;
    let (left, mut right) = (left.slice(s![half.., ..]), right.slice_move(s![half.., ..]));
    let workers = if count > STRIPE { workers } else { &Inline };
    multiply(workers, right.view_mut(), -1.0, left, left.slice(s![..count - half, ..]).t());
    factor(workers, right)
}

/// Forward substitution, by halves.
fn substitute(lower: MatRef, mut rhs: MatMut) {
    let half = lower.ncols() / 2;
    if lower.ncols() <= NARROW {
        for index in 0..lower.ncols() {
            let (mut row, mut rest) = rhs.slice_mut(s![index.., ..]).split_at(ROWS, 1);
            row /= lower[(index, index)];
            for (at, mut later) in rest.rows_mut().into_iter().enumerate() {
                later.scaled_add(-lower[(index + 1 + at, index)], &row.row(0));
            }
        }
        return;
    }
    let (mut top, mut bottom) = rhs.split_at(ROWS, half);
    substitute(lower.slice(s![..half, ..half]), top.view_mut());
    add_product(bottom.view_mut(), -1.0, lower.slice(s![half.., ..half]), top.view());
    substitute(lower.slice(s![half.., half..]), bottom);
}

/// Orthonormal columns, of which any leading run captures nearly as much of `gram` as that many
/// can, and how much each captures. Orthogonal iteration finds them at a fraction of the cost of
/// every eigenvector.
pub(super) fn principal_axes(
    workers: &dyn Workers,
    gram: MatRef,
    count: usize,
) -> Result<(Mat, Vec<f32>), Error> {
    const ROUNDS: usize = 12;
    let orthonormal = |mut axes: Mat| {
        for mut axis in axes.columns_mut() {
            let length = axis.dot(&axis).sqrt();
            axis /= length.max(f32::MIN_POSITIVE);
        }
        let overlaps = Cholesky::damped(workers, self::gram(workers, axes.t()).view(), 1e-5)?;
        overlaps.solve_lower(workers, axes.view_mut().reversed_axes());
        Ok::<_, Error>(axes)
    };
    let mut axes = tabulate(gram.nrows(), count, |row, column| {
        let seed = ((row * count + column + 1) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((seed ^ seed >> 29).wrapping_mul(seed) >> 32) as i32 as f32 / i32::MAX as f32
    });
    for _ in 0..ROUNDS {
        axes = orthonormal(product(workers, gram, axes.view()))?;
    }
    // A second pass removes what damping left of the overlaps.
    let axes = orthonormal(axes)?;
    let captured = (product(workers, gram, axes.view()) * &axes).sum_axis(ROWS).to_vec();
    Ok((axes, captured))
}

pub(super) const OVERFLOW: Error =
    Error::Invalid("calibration overflowed; check that the samples and weights are the model's");

/// Runs `work`, which must be `#[inline(always)]`, compiled for the widest vectors that the
/// processor has.
#[inline(always)]
pub(super) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx512f,popcnt")]
        fn widest<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: both features have just been detected.
        return unsafe { widest(work) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx2,popcnt")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: both features have just been detected.
        return unsafe { wide(work) };
    }
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(rows: usize, columns: usize) -> Mat {
        tabulate(rows, columns, |row, column| {
            ((row * columns + column) as f64).powi(2).sin() as f32
        })
    }

    fn distance(a: &Mat, b: &Mat) -> f32 {
        (a - b).fold(0.0, |most, gap| gap.abs().max(most))
    }

    #[test]
    fn solving_undoes_multiplying() {
        let (x, wanted) = (noise(131, 400), noise(131, 101));
        let gram = gram(&Inline, x.view());
        assert!(distance(&gram, &x.dot(&x.t())) < 1e-3);
        let (cholesky, mut rhs) = (Cholesky::damped(&Inline, gram.view(), 0.0), gram.dot(&wanted));
        cholesky.unwrap().solve(&Inline, rhs.view_mut());
        assert!(distance(&rhs, &wanted) < 1e-3);
    }

    #[test]
    fn principal_axes_capture_the_largest_eigenvalues() {
        // A reflection turns the known eigenvectors away from the coordinate axes.
        let (normal, eigenvalue) = (noise(100, 1), |index: usize| 1e4 / (1 + index).pow(2) as f32);
        let mirror = Mat::eye(100) - 2.0 * normal.dot(&normal.t()) / normal.pow2().sum();
        let scaled = tabulate(100, 100, |row, column| mirror[(row, column)] * eigenvalue(column));
        let (axes, captured) = principal_axes(&Inline, scaled.dot(&mirror).view(), 32).unwrap();
        assert!(distance(&axes.t().dot(&axes), &Mat::eye(32)) < 1e-3);
        let total: f32 = (0..100).map(eigenvalue).sum();
        for count in [8, 16, 32] {
            let missed = total - captured[..count].iter().sum::<f32>();
            assert!(missed < 1.05 * (count..100).map(eigenvalue).sum::<f32>(), "{count}: {missed}");
        }
    }
}
