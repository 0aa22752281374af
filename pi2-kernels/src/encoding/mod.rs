//! The ways in which weights are stored.
//!
//! Each has a file with its [`Definition`], which is all that the rest of the crate knows of it. To
//! add one, write that file, and name it in [`Encoding`], [`Encoding::ALL`] and `definition`.

mod q2;
mod q4;
mod q8;

use core::fmt;

use crate::error::Error;
use crate::format::{BLOCK, RowFormat, round};
use crate::isa::OpsTable;

/// How weights are stored: in blocks of [`block_weights`](Self::block_weights), each of
/// [`block_bytes`](Self::block_bytes). Every encoding has kernels in every set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// `scale × (level + 0.5)` with levels from -2 to 1. Too coarse for weights; made for predictors.
    Q2,
    /// `scale × level` with levels from -8 to 7: the values of GGUF's Q4_0.
    Q4,
    /// `scale × level` with levels from -128 to 127: the values of GGUF's Q8_0.
    Q8,
}

/// What an encoding declares. Each is a `const`, so that a kernel's own encoding costs no loads.
pub(crate) struct Definition {
    pub name: &'static str,
    /// Packs hold it, so it never changes.
    pub id: u32,
    pub bits: usize,
    /// A multiple of [`BLOCK`].
    pub block_weights: usize,
    pub block_bytes: usize,
    /// The exact values of one row.
    pub dequantize: fn(format: RowFormat, row: &[u8], weights: &mut [f32]),
    /// Present if its blocks are [`Block`](crate::Block)s, which this crate can also write.
    pub levels: Option<Levels>,
    pub kernels: &'static OpsTable,
}

/// What the levels of a [`Block`](crate::Block) mean.
pub(crate) struct Levels {
    /// The value of level zero at a scale of one.
    pub zero: f32,
    /// What is added to a level to store it: narrow levels are kept unsigned.
    pub bias: i8,
    /// The scale for plain rounding: that of GGUF's quantiser, where there is one.
    pub scale: fn(weights: &[f32; BLOCK]) -> f32,
    /// Other levels at which a block's [`peak`] is worth trying.
    pub peak_levels: &'static [f32],
    /// Whether GGUF has a type with the same blocks.
    pub in_gguf: bool,
}

impl Encoding {
    /// Every encoding.
    pub const ALL: &'static [Self] = &[Self::Q2, Self::Q4, Self::Q8];

    #[inline(always)]
    pub(crate) const fn definition(self) -> &'static Definition {
        match self {
            Self::Q2 => &q2::DEFINITION,
            Self::Q4 => &q4::DEFINITION,
            Self::Q8 => &q8::DEFINITION,
        }
    }

    /// The name that `Display` writes, such as `q4`.
    pub const fn name(self) -> &'static str {
        self.definition().name
    }

    /// The number that stands for it in files and in C. It is never zero, and never changes.
    pub const fn id(self) -> u32 {
        self.definition().id
    }

    /// The encoding with this [`id`](Self::id).
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|encoding| encoding.id() == id)
    }

    /// Weights in a block. A row is whole blocks.
    #[inline]
    pub const fn block_weights(self) -> usize {
        self.definition().block_weights
    }

    /// Bytes of a block, with its scale.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.definition().block_bytes
    }

    /// Bits of a weight, without its share of the scale.
    #[inline]
    pub const fn bits(self) -> usize {
        self.definition().bits
    }

    /// The first of [`ALL`](Self::ALL) whose weights have `bits` bits.
    pub const fn from_bits(bits: usize) -> Option<Self> {
        let mut rest = Self::ALL;
        while let [encoding, others @ ..] = rest {
            if encoding.bits() == bits {
                return Some(*encoding);
            }
            rest = others;
        }
        None
    }

    /// The value of `level` at a scale of one.
    #[inline]
    pub fn value(self, level: i8) -> f32 {
        f32::from(level) + self.levels().map_or(0.0, |levels| levels.zero)
    }

    /// The level whose [`value`](Self::value) is nearest to `value`.
    #[inline]
    pub fn nearest(self, value: f32) -> i8 {
        let half_range = f32::from(1u8 << (self.bits() - 1));
        round((value - self.value(0)).clamp(-half_range, half_range - 1.0)) as i8
    }

    #[inline(always)]
    pub(crate) fn levels(self) -> Result<&'static Levels, Error> {
        let refusal = Error::Unsupported("this encoding's blocks are not a scale and 32 levels");
        self.definition().levels.as_ref().ok_or(refusal)
    }

    /// Its levels, if GGUF has the same blocks.
    pub(crate) fn gguf_levels(self) -> Result<&'static Levels, Error> {
        let levels = self.levels().ok().filter(|levels| levels.in_gguf);
        levels.ok_or(Error::Unsupported("GGUF rows must be Q4_0 or Q8_0"))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The first weight of the largest magnitude, with its sign.
#[inline]
pub(crate) fn peak(weights: &[f32; BLOCK]) -> f32 {
    weights.iter().fold(0f32, |a, &b| if b.abs() > a.abs() { b } else { a })
}
