//! Runs a call between canaries, and compares its results.

use alloc::vec;
use alloc::vec::Vec;

use super::{Call, Failure, Fault};
use crate::{Error, Kernels, Output};

/// A value in f64, and how far from it a result may be.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub value: f64,
    pub tolerance: f64,
}

/// Cells on each side of an output: more than a vector, and odd so that it is not aligned.
const MARGIN: usize = 67;
/// Adding the smallest weight to it shows, and so does its use as a result.
const CANARY: f32 = -1.234e-20;

impl Call {
    /// A call that has no rows.
    pub(super) fn new(
        kernels: Kernels,
        operation: &'static str,
        width: usize,
        tokens: usize,
    ) -> Self {
        let (encoding, gate, down, activation) = (None, None, None, None);
        Self {
            kernels: kernels.name(),
            operation,
            encoding,
            gate,
            down,
            activation,
            width,
            rows: 0,
            tokens,
        }
    }

    pub(super) fn fails(self, fault: Fault) -> Failure {
        Failure { call: self, fault }
    }

    pub(super) fn accept<T>(self, result: Result<T, Error>) -> Result<T, Failure> {
        result.map_err(|error| self.fails(Fault::Refused(error)))
    }

    /// What `op` makes of `len` cells that hold `start`, with canaries around them.
    pub(super) fn run(
        self,
        len: usize,
        start: f32,
        op: impl FnOnce(&mut [f32]) -> Result<(), Error>,
    ) -> Result<Vec<f32>, Failure> {
        let mut cells = vec![CANARY; len + 2 * MARGIN];
        cells[MARGIN..][..len].fill(start);
        self.accept(op(&mut cells[MARGIN..][..len]))?;
        let mut margins = (0..MARGIN).chain(MARGIN + len..cells.len());
        if let Some(index) = margins.find(|&index| cells[index].to_bits() != CANARY.to_bits()) {
            return Err(self.fails(Fault::StrayWrite { index: index as isize - MARGIN as isize }));
        }
        cells.truncate(MARGIN + len);
        cells.drain(..MARGIN);
        Ok(cells)
    }

    /// The same for a result of `columns` for each token, which `op` is given tile by tile.
    pub(super) fn run_tiled(
        self,
        columns: usize,
        (down, across): (usize, usize),
        start: f32,
        mut op: impl FnMut(Output) -> Result<(), Error>,
    ) -> Result<Vec<f32>, Failure> {
        let mut stray = None;
        let cells = self.run(self.tokens * columns, start, |cells| {
            Output::new(cells, columns)?.tiles(down, across).try_for_each(|mut tile| {
                let first = tile.columns().start;
                for (token, row) in tile.tokens().zip(tile.rows()) {
                    let written = row.iter().position(|cell| cell.to_bits() != start.to_bits());
                    stray = stray.or(written.map(|column| token * columns + first + column));
                }
                op(tile)
            })
        })?;
        stray
            .map_or(Ok(cells), |index| Err(self.fails(Fault::StrayWrite { index: index as isize })))
    }

    pub(super) fn near(self, index: usize, actual: f32, expected: Expected) -> Result<(), Failure> {
        let Expected { value: expected, tolerance } = expected;
        if (f64::from(actual) - expected).abs() <= tolerance {
            return Ok(());
        }
        Err(self.fails(Fault::Inexact { index, actual, expected, tolerance }))
    }

    pub(super) fn same_bits(
        self,
        whole: impl IntoIterator<Item = f32>,
        split: impl IntoIterator<Item = f32>,
    ) -> Result<(), Failure> {
        let mut pairs = whole.into_iter().zip(split).enumerate();
        match pairs.find(|(_, (whole, split))| whole.to_bits() != split.to_bits()) {
            Some((index, (whole, split))) => Err(self.fails(Fault::Split { index, whole, split })),
            None => Ok(()),
        }
    }

    pub(super) fn not_finite(self, index: usize, actual: f32) -> Result<(), Failure> {
        if actual.is_finite() { Err(self.fails(Fault::Finite { index, actual })) } else { Ok(()) }
    }

    pub(super) fn none_finite(self, results: &[f32]) -> Result<(), Failure> {
        results.iter().enumerate().try_for_each(|(index, &actual)| self.not_finite(index, actual))
    }
}
