//! Products with resident matrices, shared between workers.

use pi2_kernels::{Error, Input, Kernels, Matrix, Output};

use crate::workers::{Workers, try_for_each};

/// The fewest bytes of weights worth a claim of their own.
const SMALLEST_TASK: usize = 24 << 10;

/// Multiplies `x` by each matrix in one broadcast, writing token after token to the slice beside it.
///
/// The bits do not depend on the workers.
///
/// # Errors
/// [`Error::Length`] if the sizes disagree, in which case some outputs may have been written.
pub fn matmul(
    workers: &dyn Workers,
    kernels: Kernels,
    x: Input,
    products: &mut [(Matrix, &mut [f32])],
) -> Result<(), Error> {
    for (matrix, out) in &*products {
        let (expected, actual) = (matrix.rows().saturating_mul(x.tokens()), out.len());
        if expected != actual {
            return Err(Error::Length { what: "length of the output", expected, actual });
        }
    }
    if x.tokens() == 1 {
        let mut shares = Shares::new(workers, products.iter().map(|it| it.0.bytes().len()).sum());
        let mut products = products.iter_mut().map(|(matrix, out)| (*matrix, &mut **out));
        let mut rest = None;
        let tasks = core::iter::from_fn(move || {
            let (matrix, out) = rest.take().or_else(|| products.next())?;
            let rows = shares.take(matrix.format().bytes(), out.len());
            let (now, later) = out.split_at_mut(rows);
            rest = matrix.slice(rows..matrix.rows()).zip(Some(later)).filter(|it| !it.1.is_empty());
            Some((matrix.slice(0..rows)?, now))
        });
        return try_for_each(workers, tasks, |(matrix, out)| kernels.gemv(matrix, x, out));
    }
    let tiles = products.iter_mut().flat_map(|(matrix, out)| {
        let (matrix, out) = (*matrix, Output::new(out, matrix.rows()));
        // Only an empty matrix has no output, and it has no tiles either.
        out.into_iter().flat_map(|out| out.tiles(128, 32)).map(move |tile| (matrix, tile))
    });
    try_for_each(workers, tiles, |(matrix, tile)| kernels.gemm(matrix, x, tile))
}

/// Cuts a stream of weights into claims: long ones first, which keep the prefetcher going, and
/// short ones last, so that unequal cores end together.
pub(crate) struct Shares {
    bytes_left: usize,
    parts: usize,
}

impl Shares {
    pub fn new(workers: &dyn Workers, bytes: usize) -> Self {
        Self { bytes_left: bytes, parts: (2 * workers.count()).saturating_sub(1).max(1) }
    }

    /// How many of `items` items of `size` bytes the next claim takes.
    pub fn take(&mut self, size: usize, items: usize) -> usize {
        let bytes = (self.bytes_left / self.parts).max(SMALLEST_TASK);
        let taken = bytes.div_ceil(size).min(items);
        self.bytes_left = self.bytes_left.saturating_sub(taken * size);
        taken
    }
}
