//! The error type, and the checks of arguments that return it.

use core::fmt;

/// Why a call was refused. A refused call leaves its output untouched, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A width is zero, above 2^24, or no multiple of its encoding's [block](crate::Encoding::block_weights).
    Width(usize),
    /// A size does not fit the other arguments.
    Length {
        /// What was measured.
        what: &'static str,
        /// The size that would fit.
        expected: usize,
        /// The size given.
        actual: usize,
    },
    /// A row or block that does not exist was asked for.
    Index {
        /// The index given.
        index: usize,
        /// How many there are.
        count: usize,
    },
    /// A weight is NaN, infinite, or too large for a 16-bit scale.
    Weight,
    /// The encoding cannot be used in this way.
    Unsupported(&'static str),
    /// No kernel set of this name is built for this architecture.
    UnknownKernels,
    /// This processor lacks the instructions of the named kernel set.
    MissingInstructions(&'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Width(width @ 1..=0x100_0000) if width.is_multiple_of(32) => {
                write!(f, "a width of {width} is not whole blocks of its encoding; choose another")
            }
            Self::Width(width) => write!(
                f,
                "a width of {width} is not a multiple of 32 from 32 to 2^24; pad rows with zeros"
            ),
            Self::Length { what, expected, actual } => {
                write!(f, "{what}: expected {expected}, got {actual}")
            }
            Self::Index { index, count } => write!(f, "index {index} is not below {count}"),
            Self::Weight => f.write_str("a weight is NaN, infinite or too large to quantise"),
            Self::Unsupported(why) => f.write_str(why),
            Self::UnknownKernels => {
                f.write_str("no such kernel set; this processor runs:")?;
                crate::Kernels::available().try_for_each(|set| write!(f, " {}", set.name()))
            }
            Self::MissingInstructions(name) => {
                write!(f, "this processor lacks the instructions of the {name} kernels")
            }
        }
    }
}

impl core::error::Error for Error {}

/// Refuses any size but `expected`.
pub(crate) fn expect(what: &'static str, expected: usize, actual: usize) -> Result<(), Error> {
    if expected == actual { Ok(()) } else { Err(Error::Length { what, expected, actual }) }
}

/// The number of `unit`s in `len`, refusing a remainder.
pub(crate) fn whole(what: &'static str, len: usize, unit: usize) -> Result<usize, Error> {
    expect(what, len.div_ceil(unit).saturating_mul(unit), len).map(|()| len / unit)
}

/// Refuses an index that is not below `count`.
#[inline]
pub(crate) fn check_indices(indices: &[u32], count: usize) -> Result<(), Error> {
    match indices.iter().max().map(|&index| index as usize) {
        Some(index) if index >= count => Err(Error::Index { index, count }),
        _ => Ok(()),
    }
}
