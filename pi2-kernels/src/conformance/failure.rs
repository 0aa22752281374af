//! What the suite reports.

use core::fmt;

use crate::{Activation, Encoding, Error};

/// The first call that broke the contract.
#[derive(Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// Which call it was.
    pub call: Call,
    /// What was wrong.
    pub fault: Fault,
}

/// A call of an operation, and the shape of its arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The set's name.
    pub kernels: &'static str,
    /// The method that was called, such as `gemv_rows`.
    pub operation: &'static str,
    /// The encoding of the rows, or of an FFN's up rows. `quantize` and `activate` have none.
    pub encoding: Option<Encoding>,
    /// The encoding of an FFN's gate rows, if it has them.
    pub gate: Option<Encoding>,
    /// The encoding of an FFN's down rows.
    pub down: Option<Encoding>,
    /// The activation of an FFN, or the one given to `activate`.
    pub activation: Option<Activation>,
    /// Values in a row, or in a token.
    pub width: usize,
    /// Rows or neurons in the call.
    pub rows: usize,
    /// Tokens in the call.
    pub tokens: usize,
}

/// What was wrong with a call. An index counts from the start of its output.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are their names")]
pub enum Fault {
    /// A result is further from that in f64 than rounding explains.
    Inexact { index: usize, actual: f32, expected: f64, tolerance: f64 },
    /// A result has other bits when the work is split between calls in another way.
    Split { index: usize, whole: f32, split: f32 },
    /// A cell before or after the output was written, or one in another tile.
    StrayWrite { index: isize },
    /// A result is finite, though it depends on NaN or infinity.
    Finite { index: usize, actual: f32 },
    /// A call with the right arguments was refused.
    Refused(Error),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} kernels fail in {}: {}", self.call.kernels, self.call, self.fault)
    }
}

/// The same as `Display`, since that is what a test prints.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl core::error::Error for Failure {}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (", self.operation)?;
        if let Some(activation) = self.activation {
            write!(f, "{activation:?}, ")?;
        }
        let up = if self.down.is_some() { "up " } else { "" };
        for (part, encoding) in [("gate ", self.gate), (up, self.encoding), ("down ", self.down)] {
            encoding.map_or(Ok(()), |encoding| write!(f, "{part}{encoding}, "))?;
        }
        if self.encoding.is_some() {
            write!(f, "rows {}, ", self.rows)?;
        }
        write!(f, "width {}, tokens {})", self.width, self.tokens)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inexact { index, actual, expected, tolerance } => {
                write!(
                    f,
                    "result {index} is {actual:e}, and should be {expected:.8e} within {tolerance:.1e}"
                )
            }
            Self::Split { index, whole, split } => write!(
                f,
                "result {index} is {whole:e}, but {split:e} when the work is split in another way"
            ),
            Self::StrayWrite { index } => write!(f, "cell {index} was written, outside the output"),
            Self::Finite { index, actual } => {
                write!(f, "result {index} is {actual:e}, though it depends on NaN or infinity")
            }
            Self::Refused(error) => write!(f, "the call was refused: {error}"),
        }
    }
}
