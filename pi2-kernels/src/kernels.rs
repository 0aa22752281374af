//! Choosing a kernel set. Its operations are in [`ops`](crate::ops).

use core::fmt;

use crate::custom::{CustomOps, KernelSet};
use crate::error::Error;
use crate::format::RowFormat;
use crate::isa::pairs::PAIRS;
use crate::isa::{Ops, SETS, Set, portable};

/// The kernels for one instruction set. Holding a value proves that this processor runs them.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub(crate) set: &'static Set,
    /// Goes before `set`, wherever it has a kernel.
    pub(crate) custom: Option<&'static KernelSet>,
}

impl Kernels {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self::built_in(&portable::SET);

    /// The fastest set that this processor runs. Asking can take microseconds, so keep the answer.
    ///
    /// Without an operating system, RISC-V and 64-bit Arm cannot be asked, nor can a Cortex-M by
    /// unprivileged code. State what the target does not promise with [`assume`](Self::assume).
    pub fn detect() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// Every built-in set that this processor runs, the preferred one first.
    pub fn available() -> impl Iterator<Item = Self> {
        SETS.iter().filter(|set| (set.detect)()).map(|set| Self::built_in(set))
    }

    /// The built-in set or [pair](Self::pair) called `name`, never another.
    ///
    /// # Errors
    /// [`Error::UnknownKernels`] or [`Error::MissingInstructions`].
    pub fn named(name: &str) -> Result<Self, Error> {
        let parts = find(name)?;
        match parts.map(|index| SETS[index]).into_iter().find(|set| !(set.detect)()) {
            Some(set) => Err(Error::MissingInstructions(set.name)),
            None => Ok(Self::of(parts)),
        }
    }

    /// The set called `name`, without asking the processor.
    ///
    /// # Safety
    /// Every core that uses the result must have the set's instructions, enabled.
    ///
    /// # Errors
    /// [`Error::UnknownKernels`].
    pub unsafe fn assume(name: &str) -> Result<Self, Error> {
        find(name).map(Self::of)
    }

    /// One set for single tokens and another for batches, called by both names, as `i8mm+sme2` is.
    /// A set's pair with itself is that set.
    ///
    /// [`gemm`](Self::gemm), [`ffn_hidden`](Self::ffn_hidden) and [`ffn_down`](Self::ffn_down) go to
    /// `batches` if the whole result has more than one token. Splitting it therefore changes no
    /// bit, however the two sets round.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if either has [kernels of your own](Self::with). Add those to the pair.
    pub fn pair(one_token: Self, batches: Self) -> Result<Self, Error> {
        if one_token.custom.is_some() || batches.custom.is_some() {
            return Err(Error::Unsupported("pair built-in kernel sets first, then add your own"));
        }
        Ok(Self::of([find(one_token.name())?[0], find(batches.name())?[1]]))
    }

    /// This built-in set or pair, with the kernels and the name of `set` in the place of its own.
    /// Any [`KernelSet`] that it had before is dropped.
    #[must_use]
    pub const fn with(self, set: &'static KernelSet) -> Self {
        Self { custom: Some(set), ..self }
    }

    /// The built-in set or pair, without any [kernels of your own](Self::with).
    #[must_use]
    pub const fn base(self) -> Self {
        Self::built_in(self.set)
    }

    /// The name that [`named`](Self::named) takes, such as `avx2`, or that of its [`KernelSet`].
    pub fn name(self) -> &'static str {
        self.custom.map_or(self.set.name, |set| set.name)
    }

    const fn built_in(set: &'static Set) -> Self {
        Self { set, custom: None }
    }

    fn of([one_token, batches]: [usize; 2]) -> Self {
        Self::built_in(&PAIRS[one_token][batches])
    }

    /// The part of a pair that takes a batch of `tokens`.
    #[inline]
    pub(crate) fn for_batch(self, tokens: usize) -> Self {
        Self { set: self.set.batches.filter(|_| tokens > 1).unwrap_or(self.set), ..self }
    }

    /// The kernel that `pick` chooses, if it is replaced for this format.
    #[inline]
    pub(crate) fn replaced<K>(
        self,
        format: RowFormat,
        pick: impl FnOnce(&CustomOps) -> Option<K>,
    ) -> Option<K> {
        pick(self.custom?.ops(format.encoding()))
    }

    #[inline]
    pub(crate) fn ops(self, format: RowFormat) -> &'static Ops {
        format.encoding().definition().kernels.get(self.set.isa)
    }
}

/// Where the sets that `name` has for one token and for batches are in [`SETS`].
fn find(name: &str) -> Result<[usize; 2], Error> {
    let index = |name| SETS.iter().position(|set| set.name == name).ok_or(Error::UnknownKernels);
    let (one_token, batches) = name.split_once('+').unwrap_or((name, name));
    Ok([index(one_token)?, index(batches)?])
}

impl Default for Kernels {
    fn default() -> Self {
        Self::detect()
    }
}

impl PartialEq for Kernels {
    fn eq(&self, other: &Self) -> bool {
        (self.name(), self.set.name) == (other.name(), other.set.name)
    }
}

impl Eq for Kernels {}

impl core::str::FromStr for Kernels {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::named(name)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.custom.is_some() { write!(f, " on {}", self.set.name) } else { Ok(()) }
    }
}
