//! The ways in which weights are stored.
//!
//! Each has a file with its [`Definition`], which is all that the rest of the crate knows of it. To
//! add one, write that file, and list it under `encodings!`. One of GGUF's types says only how a
//! block unpacks, as a `Quant` or a `Float`. That is enough for the kernels that all types share.

#[cfg(feature = "gguf")]
mod codebooks;
#[cfg(feature = "gguf")]
pub(crate) mod float;
mod q2;
mod q4;
mod q8;
#[cfg(feature = "gguf")]
pub(crate) mod quant;

use core::fmt;

use crate::error::Error;
use crate::format::{BLOCK, Block, RowFormat, round};
use crate::isa::OpsTable;

/// Declares [`Encoding`], given the variant and the module of each of GGUF's types.
macro_rules! encodings {
    ($($(#[$doc:meta])* $variant:ident in $module:ident,)*) => {
        /// How weights are stored: in blocks of [`block_weights`](Self::block_weights), each of
        /// [`block_bytes`](Self::block_bytes). Every encoding has kernels in every set.
        ///
        /// `Q2`, `Q4` and `Q8` are this crate's own, and have every operation. The others are GGUF's
        /// types, whose rows are GGUF's own bytes. They come with the `gguf` feature, and can be
        /// multiplied and dequantised, but are not [writable](Self::is_writable). Weights can be
        /// [rounded](RowFormat::quantize) to `Q5_0` and `Q6_K` all the same.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(non_camel_case_types, reason = "GGUF's own names")]
        pub enum Encoding {
            /// `scale × (level + 0.5)` with levels from -2 to 1. Too coarse for weights; made for predictors.
            Q2,
            /// `scale × level` with levels from -8 to 7: the values of GGUF's Q4_0.
            Q4,
            /// `scale × level` with levels from -128 to 127: the values of GGUF's Q8_0.
            Q8,
            $($(#[$doc])* #[cfg(feature = "gguf")] $variant,)*
        }

        impl Encoding {
            /// Every encoding.
            pub const ALL: &'static [Self] =
                &[Self::Q2, Self::Q4, Self::Q8, $(#[cfg(feature = "gguf")] Self::$variant,)*];

            #[inline(always)]
            pub(crate) const fn definition(self) -> &'static Definition {
                match self {
                    Self::Q2 => &q2::DEFINITION,
                    Self::Q4 => &q4::DEFINITION,
                    Self::Q8 => &q8::DEFINITION,
                    $(#[cfg(feature = "gguf")] Self::$variant => &$module::DEFINITION,)*
                }
            }
        }

        $(#[cfg(feature = "gguf")] pub(crate) mod $module;)*
    };
}

encodings! {
    /// 32-bit floats.
    F32 in f32,
    /// 16-bit floats.
    F16 in f16,
    /// The upper halves of 32-bit floats.
    BF16 in bf16,
    /// Four bits, and a scale for 32 weights.
    Q4_0 in q4_0,
    /// Four bits, and a scale and a minimum for 32 weights.
    Q4_1 in q4_1,
    /// Five bits, and a scale for 32 weights.
    Q5_0 in q5_0,
    /// Five bits, and a scale and a minimum for 32 weights.
    Q5_1 in q5_1,
    /// Eight bits, and a scale for 32 weights.
    Q8_0 in q8_0,
    /// Two bits, and a scale and a minimum for 16 weights, in blocks of 256.
    Q2_K in q2_k,
    /// Three bits, and a scale for 16 weights, in blocks of 256.
    Q3_K in q3_k,
    /// Four bits, and a scale and a minimum for 32 weights, in blocks of 256.
    Q4_K in q4_k,
    /// Five bits, and a scale and a minimum for 32 weights, in blocks of 256.
    Q5_K in q5_k,
    /// Six bits, and a scale for 16 weights, in blocks of 256.
    Q6_K in q6_k,
    /// Four bits that choose among uneven levels, and a scale for 32 weights.
    IQ4_NL in iq4_nl,
    /// The levels of IQ4_NL, in blocks of 256.
    IQ4_XS in iq4_xs,
    /// 4-bit floats, and a power of two for 32 weights.
    MXFP4 in mxfp4,
    /// 1.56 bits a weight, from a codebook.
    IQ1_S in iq1_s,
    /// 1.75 bits a weight, from a codebook.
    IQ1_M in iq1_m,
    /// 2.06 bits a weight, from a codebook.
    IQ2_XXS in iq2_xxs,
    /// 2.31 bits a weight, from a codebook.
    IQ2_XS in iq2_xs,
    /// 2.56 bits a weight, from a codebook.
    IQ2_S in iq2_s,
    /// 3.06 bits a weight, from a codebook.
    IQ3_XXS in iq3_xxs,
    /// 3.44 bits a weight, from a codebook.
    IQ3_S in iq3_s,
    /// Levels of -1, 0 and 1, five to a byte.
    TQ1_0 in tq1_0,
    /// Levels of -1, 0 and 1, four to a byte.
    TQ2_0 in tq2_0,
    /// A sign for each weight, and a scale for 128.
    Q1_0 in q1_0,
    /// Two bits, and a scale for 64 weights.
    Q2_0 in q2_0,
}

/// The id of one of GGUF's types is this plus ggml's number for it.
const GGUF_IDS: u32 = 0x100;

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
    /// Present if its blocks are [`Block`]s, which this crate can also write.
    pub levels: Option<Levels>,
    /// Present for those of GGUF's types that weights can be rounded to.
    pub packer: Option<Packer>,
    pub kernels: &'static OpsTable,
}

/// Writes one block of one of GGUF's types.
#[derive(Clone, Copy)]
pub(crate) struct Packer {
    /// Plain rounding of finite weights.
    pub quantize: fn(weights: &[f32], bytes: &mut [u8]) -> Result<(), Error>,
    /// Present if a block is one [`Block`], which has been checked.
    pub store: Option<fn(block: Block, bytes: &mut [u8])>,
}

/// What the levels of a [`Block`] mean.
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
    /// The encodings that are [writable](Self::is_writable).
    pub const WRITABLE: &'static [Self] = &[Self::Q2, Self::Q4, Self::Q8];

    /// Whether this crate can quantise to it, accumulate its rows, and have it as a bundle's down.
    #[inline]
    pub const fn is_writable(self) -> bool {
        self.definition().levels.is_some()
    }

    /// The type that ggml, and so a GGUF file, gives this number.
    pub fn from_gguf(ggml_type: u32) -> Option<Self> {
        Self::from_id(ggml_type.checked_add(GGUF_IDS)?)
    }

    /// ggml's number for it, if its rows are GGUF's own bytes.
    pub const fn gguf_type(self) -> Option<u32> {
        self.id().checked_sub(GGUF_IDS)
    }

    /// The name that `Display` writes, such as `q4` or `Q4_K`.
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

    /// The [writable](Self::WRITABLE) encoding whose weights have `bits` bits.
    pub const fn from_bits(bits: usize) -> Option<Self> {
        let mut rest = Self::WRITABLE;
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

    /// The level whose [`value`](Self::value) is nearest to `value`. Only a
    /// [writable](Self::is_writable) encoding has such levels.
    #[inline]
    pub fn nearest(self, value: f32) -> i8 {
        let half_range = f32::from(1u8 << (self.bits().min(8) - 1));
        round((value - self.value(0)).clamp(-half_range, half_range - 1.0)) as i8
    }

    #[inline(always)]
    pub(crate) fn levels(self) -> Result<&'static Levels, Error> {
        let refusal =
            Error::Unsupported("only q2, q4 and q8 can be both written and read by the block");
        self.definition().levels.as_ref().ok_or(refusal)
    }

    /// Refuses an encoding whose rows cannot be summed.
    #[inline]
    pub(crate) const fn check_accumulates(self) -> Result<(), Error> {
        let refusal = Error::Unsupported(
            "rows that are accumulated, as a bundle's down is, must be q2, q4 or q8",
        );
        if self.is_writable() { Ok(()) } else { Err(refusal) }
    }

    /// Its levels, if GGUF has the same blocks.
    pub(crate) fn gguf_levels(self) -> Result<&'static Levels, Error> {
        let levels = self.levels().ok().filter(|levels| levels.in_gguf);
        levels.ok_or(Error::Unsupported(
            "this takes the encodings q4 and q8, for GGUF's Q4_0 and Q8_0",
        ))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The first weight of the largest magnitude, with its sign.
#[inline]
pub(crate) fn peak(weights: &[f32]) -> f32 {
    weights.iter().fold(0f32, |a, &b| if b.abs() > a.abs() { b } else { a })
}
