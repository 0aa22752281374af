use crate::error::Error;
use crate::format::RowFormat;
use crate::isa::{Ops, SETS, Set, portable};

/// The kernels for one instruction set. Holding a value proves that this processor runs them.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub(crate) set: &'static Set,
}

impl Kernels {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self { set: &portable::SET };

    /// The fastest set that this processor runs. Asking can take microseconds, so keep the answer.
    ///
    /// On Arm without an operating system nothing can be asked, and only the target's compile-time
    /// features count: state the others with [`assume`](Self::assume).
    pub fn detect() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// Every set that this processor runs, the preferred one first.
    pub fn available() -> impl Iterator<Item = Self> {
        SETS.iter().filter(|set| (set.detect)()).map(|set| Self { set })
    }

    /// The set called `name`, never another.
    ///
    /// # Errors
    /// [`Error::UnknownKernels`] or [`Error::MissingInstructions`].
    pub fn named(name: &str) -> Result<Self, Error> {
        let set = find(name)?;
        if (set.detect)() { Ok(Self { set }) } else { Err(Error::MissingInstructions(set.name)) }
    }

    /// The set called `name`, without asking the processor.
    ///
    /// # Safety
    /// Every core that uses the result must have the set's instructions, enabled.
    ///
    /// # Errors
    /// [`Error::UnknownKernels`].
    pub unsafe fn assume(name: &str) -> Result<Self, Error> {
        find(name).map(|set| Self { set })
    }

    /// The name that [`named`](Self::named) takes, such as `avx2`.
    pub fn name(self) -> &'static str {
        self.set.name
    }

    #[inline]
    pub(crate) fn ops(self, format: RowFormat) -> &'static Ops {
        format.encoding().definition().kernels.get(self.set.isa)
    }
}

fn find(name: &str) -> Result<&'static Set, Error> {
    SETS.iter().copied().find(|set| set.name == name).ok_or(Error::UnknownKernels)
}

impl Default for Kernels {
    fn default() -> Self {
        Self::detect()
    }
}

impl PartialEq for Kernels {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Kernels {}

impl core::str::FromStr for Kernels {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::named(name)
    }
}

impl core::fmt::Debug for Kernels {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.name())
    }
}
