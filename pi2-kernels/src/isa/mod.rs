//! The table of kernel sets, and what a set provides.
//!
//! To add a set, define its `SET` in one file, filling what it lacks from another set with `..`,
//! and list it in [`Isa`] and [`SETS`]. Each [encoding](crate::encoding) then names the kernels that
//! it has for the set. Tests and benches run every listed set that the processor has. Other
//! crates bring their kernels as a [`KernelSet`](crate::KernelSet).
//!
//! Every function here is `unsafe` for two reasons: the processor must have the set's instructions,
//! and sizes are not checked again. A result may depend on the values that it is computed from,
//! but never on how many rows, columns or tokens share the call.

#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
pub(crate) mod arm;
#[cfg(any(
    all(target_arch = "riscv64", target_os = "linux"),
    all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64")),
    all(feature = "helium", target_abi = "eabihf", target_os = "none")
))]
#[macro_use]
pub(crate) mod blockwise;
#[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
pub(crate) mod helium;
pub(crate) mod pairs;
pub(crate) mod portable;
#[cfg(feature = "gguf")]
mod portable_blocks;
pub(crate) mod portable_gguf;
#[cfg(any(
    all(target_arch = "riscv64", target_os = "linux"),
    all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
))]
pub(crate) mod riscv;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use core::ops::Range;

use crate::activation::Activation;
use crate::input::{Input, InputGroup};
use crate::output::Cells;
use crate::rows::Rows;

/// In order of preference.
pub(crate) const SETS: &[&Set] = &[
    #[cfg(target_arch = "x86_64")]
    &x86::avx512::SET,
    #[cfg(target_arch = "x86_64")]
    &x86::avx2::SET,
    // An SME unit is shared between cores and these have not been timed on one, so `i8mm` leads.
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    &arm::I8MM,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    &arm::SME2,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    &arm::SME,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    &arm::DOTPROD,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    &arm::NEON,
    #[cfg(any(
        all(target_arch = "riscv64", target_os = "linux"),
        all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
    ))]
    &riscv::SET,
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    &helium::SET,
    &portable::SET,
];

/// An instruction set, with the kernels that do not depend on an encoding.
#[derive(Clone, Copy)]
pub(crate) struct Set {
    pub name: &'static str,
    /// Which of each encoding's kernels it uses.
    pub isa: Isa,
    /// Whether this processor runs them, and those that they fall back on.
    pub detect: fn() -> bool,
    /// Whether its processors get the most from RAM in one long stream, and not in a few side by side.
    pub one_stream: bool,
    /// Quantises one token into exactly as many groups as it needs.
    pub quantize: unsafe fn(x: &[f32], groups: &mut [InputGroup]),
    /// [`Activation::apply`], then [`Activation::combine`] if there are `ups`, one for each gate.
    pub activate: unsafe fn(activation: Activation, gates: &mut [f32], ups: Option<&[f32]>),
    /// In a [pair](pairs), the set that takes batches.
    pub batches: Option<&'static Set>,
}

/// The instruction sets that an encoding can have kernels for. A processor that has one has all
/// those before it.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    Neon,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    Dotprod,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    I8mm,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    Sme,
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    Sme2,
    #[cfg(any(
        all(target_arch = "riscv64", target_os = "linux"),
        all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
    ))]
    Rvv,
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    Helium,
}

/// One encoding's kernels, for each [`Isa`].
pub(crate) struct OpsTable([Ops; SETS.len()]);

impl OpsTable {
    /// The same portable kernels for all.
    pub const fn new(portable: Ops) -> Self {
        Self([portable; _])
    }

    /// Gives `ops` to `isa`, and to those after it until they are given their own.
    #[allow(dead_code, reason = "some architectures have the portable set alone")]
    pub const fn with(mut self, isa: Isa, ops: Ops) -> Self {
        let mut index = isa as usize;
        while index < self.0.len() {
            self.0[index] = ops;
            index += 1;
        }
        self
    }

    #[inline]
    pub fn get(&self, isa: Isa) -> &Ops {
        &self.0[isa as usize]
    }
}

type Accumulate = unsafe fn(rows: Rows, weights: &[f32], blocks: Range<usize>, out: &mut [f32]);

/// The kernels for one encoding. Rows have that encoding, and inputs are as wide as the rows.
#[derive(Clone, Copy)]
pub(crate) struct Ops {
    /// `out[r] = rows[r] · x`, for one token.
    pub gemv: unsafe fn(rows: Rows, x: &[InputGroup], out: &mut [f32]),
    /// Whether `gemv` goes row by row, so that it wants [one stream](Set::one_stream) in any set.
    pub one_stream: bool,
    /// `out[t, r] = rows[r] · x[t]`. Without it, `gemv` runs for each token.
    pub gemm: Option<unsafe fn(rows: Rows, x: Input, out: Cells)>,
    /// The same for batches of [`Ops::LONG_BATCH`] tokens or more, which repay rearranging the rows.
    pub long_gemm: Option<unsafe fn(rows: Rows, x: Input, out: Cells)>,
    /// `out += Σ weights[r] × rows[r]`, over the columns of `blocks`, with which `out` starts.
    /// `blocks` starts at a group, and ends at one or at the end of the row. Each product of a
    /// weight and a block's scale may be rounded to 15 bits of the largest in that block's column.
    /// Every writable encoding has it.
    pub accumulate: Option<Accumulate>,
    /// The same, if it is faster with the products rounded to 7 bits.
    pub accumulate_coarse: Option<Accumulate>,
    /// The same for many tokens, also at 7 bits, of the largest in their run of rows.
    /// Without it, `accumulate` runs for each token.
    pub accumulate_batch: Option<unsafe fn(batch: Batch, blocks: Range<usize>, out: Cells)>,
    /// For the same blocks in GGUF's layout, if it has them.
    pub gguf: Option<GgufOps>,
}

impl Ops {
    pub const LONG_BATCH: usize = 16;

    /// A product for one token, and nothing else.
    pub const fn dots(gemv: unsafe fn(Rows, &[InputGroup], &mut [f32])) -> Self {
        Self {
            gemv,
            one_stream: false,
            gemm: None,
            long_gemm: None,
            accumulate: None,
            accumulate_coarse: None,
            accumulate_batch: None,
            gguf: None,
        }
    }
}

/// The kernels for rows in GGUF's own layout, where every block stands alone.
#[derive(Clone, Copy)]
pub(crate) struct GgufOps {
    /// Whether `gemv` wants whole groups of its input interleaved as usual, or block after block.
    pub interleaved_input: bool,
    /// As in [`Ops`].
    pub gemv: unsafe fn(rows: Rows, x: &[InputGroup], out: &mut [f32]),
    /// As in [`Ops`], over whole rows, of which there is at least one.
    pub accumulate: unsafe fn(rows: Rows, weights: &[f32], out: &mut [f32]),
}

/// The operands of a batched accumulate. The result's columns are contiguous.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the portable set has no batched accumulate")]
pub(crate) struct Batch<'a> {
    /// At most [`Batch::RUNS`] runs, all full but the last.
    pub runs: &'a [Rows<'a>],
    /// Row `r` has weight `weights[r * stride + t]` for token `t`.
    pub weights: &'a [f32],
    pub stride: usize,
    /// Each row of `weights` can be read to the next multiple of eight tokens.
    pub tokens: usize,
}

impl Batch<'_> {
    pub const RUNS: usize = 8;
}
