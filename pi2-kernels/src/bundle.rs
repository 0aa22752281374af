//! A neuron's weights, side by side.

use crate::activation::Activation;
use crate::error::{Error, expect};
use crate::format::RowFormat;

/// The shape of an FFN's neurons, which fixes the bytes of each one's bundle.
///
/// A bundle holds, in order: a little-endian f32 bias for each input row, if it is biased; the
/// gate row, if it is gated; the up row; and the neuron's column of the down projection, as a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BundleFormat {
    row: RowFormat,
    activation: Activation,
    gated: bool,
    biased: bool,
}

/// The parts of one bundle. `Row` is `&[u8]` to read them and `&mut [u8]` to write them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Neuron<Row> {
    /// The biases of gate and up as little-endian f32: eight bytes, four if ungated, or none.
    pub biases: Row,
    /// Empty if the FFN has no gate.
    pub gate: Row,
    /// The up row.
    pub up: Row,
    /// The down column.
    pub down: Row,
}

impl BundleFormat {
    /// Gated neurons without biases, whose rows all have the format `row`.
    pub const fn new(row: RowFormat, activation: Activation) -> Self {
        Self { row, activation, gated: true, biased: false }
    }

    /// Sets whether there is a gate. Without one, the activation applies to the up projection.
    #[must_use]
    pub const fn gated(self, gated: bool) -> Self {
        Self { gated, ..self }
    }

    /// Sets whether gate and up have biases. The down projection's is the caller's to add.
    #[must_use]
    pub const fn biased(self, biased: bool) -> Self {
        Self { biased, ..self }
    }

    /// The format of each row.
    #[inline]
    pub const fn row(self) -> RowFormat {
        self.row
    }

    /// Weights in each row: the width of the FFN's input and output.
    #[inline]
    pub const fn width(self) -> usize {
        self.row.width()
    }

    /// The non-linearity.
    pub const fn activation(self) -> Activation {
        self.activation
    }

    /// Whether there is a gate.
    pub const fn is_gated(self) -> bool {
        self.gated
    }

    /// Whether gate and up have biases.
    pub const fn is_biased(self) -> bool {
        self.biased
    }

    /// Bytes of a bundle.
    #[inline]
    pub const fn bytes(self) -> usize {
        self.down_offset() + self.row.bytes()
    }

    /// The leading bytes of a bundle that decide whether it fires: the biases and the first row.
    #[inline]
    pub const fn head_bytes(self) -> usize {
        self.row_offset(1)
    }

    /// The parts of a bundle.
    ///
    /// # Errors
    /// [`Error::Length`] unless `bundle` is one bundle.
    pub fn split(self, bundle: &[u8]) -> Result<Neuron<&[u8]>, Error> {
        expect("bytes of a bundle", self.bytes(), bundle.len())?;
        let (biases, rows) = bundle.split_at(self.row_offset(0));
        let (gate, rows) = rows.split_at(usize::from(self.gated) * self.row.bytes());
        let (up, down) = rows.split_at(self.row.bytes());
        Ok(Neuron { biases, gate, up, down })
    }

    /// The parts of a bundle, to be written.
    ///
    /// # Errors
    /// [`Error::Length`] unless `bundle` is one bundle.
    pub fn split_mut(self, bundle: &mut [u8]) -> Result<Neuron<&mut [u8]>, Error> {
        expect("bytes of a bundle", self.bytes(), bundle.len())?;
        let (biases, rows) = bundle.split_at_mut(self.row_offset(0));
        let (gate, rows) = rows.split_at_mut(usize::from(self.gated) * self.row.bytes());
        let (up, down) = rows.split_at_mut(self.row.bytes());
        Ok(Neuron { biases, gate, up, down })
    }

    /// Rows that multiply the input.
    const fn input_rows(self) -> usize {
        1 + self.gated as usize
    }

    #[inline]
    pub(crate) const fn row_offset(self, row: usize) -> usize {
        4 * self.biased as usize * self.input_rows() + row * self.row.bytes()
    }

    #[inline]
    pub(crate) const fn down_offset(self) -> usize {
        self.row_offset(self.input_rows())
    }

    /// The bias of input row `row` in a biased bundle.
    #[inline]
    pub(crate) fn bias(bundle: &[u8], row: usize) -> f32 {
        bundle.as_chunks().0.get(row).map_or(0.0, |&bytes| f32::from_le_bytes(bytes))
    }

    #[inline]
    pub(crate) fn check(self, bundles: &[&[u8]]) -> Result<(), Error> {
        bundles.iter().try_for_each(|it| expect("bytes of a bundle", self.bytes(), it.len()))
    }
}
