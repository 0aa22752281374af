//! The crate's error type, and the checks that raise its commonest kinds.

use core::fmt;

use crate::id::{BankId, LayerId};

/// Why a call failed. The engine stays usable, and the call's output holds nothing meaningful.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The storage failed, or the pack is damaged.
    Io(pi2_io::Error),
    /// Sizes or weights do not suit the kernels.
    Kernels(pi2_kernels::Error),
    /// The accelerator failed.
    Accelerator(Fault),
    /// The pack was not written by a `Builder`, so it describes no FFN.
    NoBanks,
    /// A bank's description is one that this version cannot run, or contradicts the pack.
    Bank(BankId, &'static str),
    /// The [`Ffn`](crate::Ffn) at this position cannot be run in place. The text says what is wrong.
    Ffn(usize, &'static str),
    /// There is too little memory.
    Memory {
        /// Which memory.
        what: &'static str,
        /// The fewest bytes that work.
        needed: u64,
        /// The bytes given.
        given: u64,
    },
    /// The model has no such layer.
    NoSuchLayer(LayerId),
    /// The pack has no such bank.
    NoSuchBank(BankId),
    /// The bank has no predictor that a setting could apply to, or its predictor was not loaded.
    NoPredictor(BankId),
    /// A call has more tokens than [`Config::max_batch`](crate::Config::max_batch).
    Batch {
        /// The tokens in the call.
        tokens: usize,
        /// The most that the engine was set up for.
        limit: usize,
    },
    /// The route at this position breaks the rule given.
    Route(usize, &'static str),
    /// An argument breaks the rule given.
    Invalid(&'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Kernels(error) => error.fmt(f),
            Self::Accelerator(fault) => write!(f, "the accelerator failed: {fault}"),
            Self::NoBanks => f.write_str("the pack holds no FFN; convert the model again"),
            Self::Bank(BankId(bank), what) => {
                write!(f, "FFN {bank} of the pack has {what}; convert again, or update the program")
            }
            Self::Ffn(index, what) => write!(f, "FFN {index} has {what}"),
            Self::Memory { what, needed, given } => {
                write!(f, "{what} has {given} bytes; give it at least {needed}")
            }
            Self::NoSuchLayer(LayerId(layer)) => write!(f, "the model has no layer {layer}"),
            Self::NoSuchBank(BankId(bank)) => write!(f, "the pack has no bank {bank}"),
            Self::NoPredictor(BankId(bank)) => {
                write!(f, "bank {bank} has no predictor, so it computes every neuron")
            }
            Self::Batch { tokens, limit } => write!(
                f,
                "a call has {tokens} tokens and the limit is {limit}; split it, or raise max_batch"
            ),
            Self::Route(index, rule) => write!(f, "route {index} {rule}"),
            Self::Invalid(rule) => f.write_str(rule),
        }
    }
}

impl core::error::Error for Error {}

impl From<pi2_io::Error> for Error {
    fn from(error: pi2_io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<pi2_kernels::Error> for Error {
    fn from(error: pi2_kernels::Error) -> Self {
        Self::Kernels(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Accelerator(fault)
    }
}

/// Why an accelerator gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// What happened, as a clause: "the device was lost".
    pub what: &'static str,
    /// The vendor's error code, or zero.
    pub code: u64,
}

impl Fault {
    /// A fault without a code.
    pub const fn new(what: &'static str) -> Self {
        Self { what, code: 0 }
    }

    /// Adds the vendor's error code.
    #[must_use]
    pub const fn with_code(self, code: u64) -> Self {
        Self { code, ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            0 => f.write_str(self.what),
            code => write!(f, "{} (code {code})", self.what),
        }
    }
}

impl core::error::Error for Fault {}

/// For sizes that overflow, and whatever else a cache segment refuses.
pub(crate) const TOO_LARGE: Error = Error::Invalid("the model is too large for this address space");

/// Refuses any length but `expected`.
pub(crate) fn expect(what: &'static str, expected: usize, actual: usize) -> Result<(), Error> {
    let error = pi2_kernels::Error::Length { what, expected, actual };
    if expected == actual { Ok(()) } else { Err(error.into()) }
}

/// Refuses fewer bytes than are `needed`.
pub(crate) fn require(what: &'static str, needed: u64, given: u64) -> Result<(), Error> {
    if given < needed { Err(Error::Memory { what, needed, given }) } else { Ok(()) }
}
