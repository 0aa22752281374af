//! Checks that a kernel set is right, on a host or on the chip.
//!
//! ```
//! use pi2_kernels::conformance::{self, Depth};
//! use pi2_kernels::{Encoding, Kernels};
//!
//! conformance::check_encodings(Kernels::detect(), Depth::Quick, &[Encoding::Q4])?;
//! # Ok::<(), conformance::Failure>(())
//! ```
//!
//! Each operation runs on a sweep of widths, rows and tokens, and must keep
//! [the contract](crate::KernelSet#the-contract):
//!
//! - its results are those of arithmetic in f64, but for rounding;
//! - splitting the work between calls changes no bit;
//! - it writes nothing next to its output, or outside its tile;
//! - it does not hide NaN or infinity, and ignores what the unused part of an input holds.
//!
//! The seeds are fixed, so a failure repeats. The suite needs no `std`, but an allocator that takes
//! memory back. It runs on one thread, and cannot see a stray read.

mod elementwise;
mod failure;
mod ffn;
mod gguf;
mod harness;
mod operands;
mod products;
mod reference;

pub use failure::{Call, Failure, Fault};

use crate::random::Random;
use crate::{Encoding, Kernels, RowFormat};

/// How much to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// A few shapes, chosen to reach every kernel. It holds at most 256 KiB.
    Quick,
    /// Every remainder of a width, and counts around each usual step of rows and tokens. It takes
    /// several times as long, and holds at most 512 KiB.
    Thorough,
}

/// Checks every operation on every encoding.
///
/// # Errors
/// The first [`Failure`].
pub fn check(kernels: Kernels, depth: Depth) -> Result<(), Failure> {
    check_encodings(kernels, depth, Encoding::ALL)
}

/// Checks `quantize` and `activate`, and every other operation on `encodings`.
///
/// # Errors
/// The first [`Failure`].
pub fn check_encodings(
    kernels: Kernels,
    depth: Depth,
    encodings: &[Encoding],
) -> Result<(), Failure> {
    elementwise::quantize(kernels, depth)?;
    elementwise::activate(kernels, depth)?;
    let cases = || encodings.iter().flat_map(|&encoding| cases(kernels, depth, encoding));
    // FFNs are made of these, so a failure names the simplest operation that has it.
    for case in cases() {
        products::multiply(case)?;
        products::accumulate(case)?;
        gguf::check(case)?;
    }
    for &encoding in encodings {
        products::not_finite(kernels, depth, encoding)?;
    }
    // GGUF's types bring only their products to an FFN, so a few cases of each will do.
    let matters =
        |case: &Case| case.format.encoding().is_writable() || case.number < QUICK_GGUF.len();
    cases().filter(matters).try_for_each(ffn::check)
}

/// One shape on one set.
#[derive(Clone, Copy)]
struct Case {
    kernels: Kernels,
    format: RowFormat,
    rows: usize,
    tokens: usize,
    /// Differs between the cases of an encoding, and chooses all else about them.
    number: usize,
    /// Bytes that its operands and results may take.
    memory: usize,
}

/// Blocks of 32 weights, rows and tokens.
type Shape = (usize, usize, usize);

/// Tails alone and after groups; full runs and short; short and long batches; rows that are read in
/// pairs, and so wide that they are summed coarsely; more than a span of neurons; many tokens.
const QUICK: &[Shape] = &[
    (19, 37, 7),
    (9, 32, 17),
    (8, 6, 67),
    (7, 5, 2),
    (41, 33, 3),
    (65, 34, 1),
    (2, 259, 6),
    (12, 67, 4),
    (1, 1, 1),
];
/// GGUF's types are many, and have fewer kernels.
const QUICK_GGUF: &[Shape] = &[(19, 35, 3), (1, 1, 1), (8, 5, 18), (41, 9, 5)];
/// Beyond what kernels hold at once, in width or in tokens.
const LARGE: &[Shape] = &[(64, 32, 2), (90, 5, 9), (137, 17, 2), (264, 5, 3), (9, 3, 131)];
/// Wide with each kind of activation and mixed encodings, and many neurons or tokens.
const LARGE_FFNS: &[Shape] = &[
    (67, 71, 6),
    (9, 37, 64),
    (3, 33, 131),
    (11, 290, 9),
    (9, 290, 9),
    (65, 35, 6),
    (66, 1, 1),
    (65, 33, 1),
    (65, 35, 6),
];

fn shapes(depth: Depth, encoding: Encoding) -> impl Iterator<Item = Shape> {
    const ROWS: [usize; 17] = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 64, 70];
    const TOKENS: [usize; 13] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 33];
    let (quick, ffns, step) =
        if encoding.is_writable() { (QUICK, LARGE_FFNS, 1) } else { (QUICK_GGUF, &[][..], 7) };
    // The periods share no factor, so each width meets other counts at each turn.
    let sweep = (0..108).step_by(step).map(|i| (1 + i % 27, ROWS[5 * i % 17], TOKENS[3 * i % 13]));
    let all = quick.iter().chain(LARGE).chain(ffns).copied().chain(sweep);
    all.take(if depth == Depth::Quick { quick.len() } else { usize::MAX })
}

fn cases(kernels: Kernels, depth: Depth, encoding: Encoding) -> impl Iterator<Item = Case> {
    // The rest of what `Depth` promises is for a row's values, lists and the like.
    let memory = if depth == Depth::Quick { 200 << 10 } else { 400 << 10 };
    shapes(depth, encoding).enumerate().map(move |(number, (blocks, rows, tokens))| {
        let width = (32 * blocks).next_multiple_of(encoding.block_weights());
        let format = RowFormat::new(encoding, width).expect("whole blocks");
        Case { kernels, format, rows, tokens, number, memory }
    })
}

impl Case {
    /// The same with so few rows and tokens that `bytes(rows, tokens)` fits its memory.
    fn fitted(mut self, bytes: impl Fn(usize, usize) -> usize) -> Self {
        while bytes(self.rows, self.tokens) > self.memory {
            // Give up whichever takes more.
            if bytes(self.rows, 1) > bytes(1, self.tokens) {
                self.rows -= 1;
            } else {
                self.tokens -= 1;
            }
        }
        self
    }

    fn random(self) -> Random {
        Random(u64::from(self.format.encoding().id()) << 32 | self.number as u64)
    }

    fn call(self, operation: &'static str, rows: usize, tokens: usize) -> Call {
        let call = Call::new(self.kernels, operation, self.format.width(), tokens);
        Call { encoding: Some(self.format.encoding()), rows, ..call }
    }
}
