//! A matrix of quantised rows.

use core::ops::Range;

use crate::error::{Error, whole};
use crate::format::RowFormat;

/// Quantised rows, borrowed. They need no alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    format: RowFormat,
    bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// The rows that fill `bytes`.
    ///
    /// # Errors
    /// [`Error::Length`] unless `bytes` holds whole rows.
    pub fn new(format: RowFormat, bytes: &'a [u8]) -> Result<Self, Error> {
        whole("bytes of whole rows", bytes.len(), format.bytes()).map(|_| Self { format, bytes })
    }

    /// The format of every row.
    pub fn format(self) -> RowFormat {
        self.format
    }

    /// How many rows there are.
    #[inline]
    pub fn rows(self) -> usize {
        self.bytes.len() / self.format.bytes()
    }

    /// All the rows' bytes.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes of one row, if it exists.
    #[inline]
    pub fn row(self, index: usize) -> Option<&'a [u8]> {
        self.slice(index..index.checked_add(1)?).map(Self::bytes)
    }

    /// A run of rows, if they all exist.
    #[inline]
    pub fn slice(self, rows: Range<usize>) -> Option<Self> {
        let size = self.format.bytes();
        let bytes = self.bytes.get(rows.start.checked_mul(size)?..rows.end.checked_mul(size)?)?;
        Some(Self { bytes, ..self })
    }
}

impl core::fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Matrix").field("format", &self.format).field("rows", &self.rows()).finish()
    }
}
