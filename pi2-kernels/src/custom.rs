//! Kernel sets from other crates.

use core::ops::Range;

use crate::activation::Activation;
use crate::encoding::Encoding;
use crate::input::{Input, InputGroup};
use crate::isa::SETS;
use crate::output::{Cells, Output};
use crate::rows::{RUN, Rows};

type Quantize = fn(x: &[f32], groups: &mut [InputGroup]);
type Activate = fn(activation: Activation, gates: &mut [f32]);
type Product = fn(rows: Rows, x: Input, out: &mut [f32]);
type Accumulate = fn(rows: Rows, weights: &[f32], blocks: Range<usize>, out: &mut [f32]);
type AccumulateBatch = fn(rows: Rows, weights: &[f32], blocks: Range<usize>, out: Output);

/// Kernels of your own, which [`Kernels::with`](crate::Kernels::with) puts in the place of a
/// built-in set's.
///
/// ```
/// use pi2_kernels::{Encoding, Input, KernelSet, Kernels, Rows};
///
/// static MINE: KernelSet = KernelSet::new("mine").gemv(&[Encoding::Q4, Encoding::Q8], gemv);
///
/// fn gemv(rows: Rows, x: Input, out: &mut [f32]) {
///     for (row, out) in out.iter_mut().enumerate() {
///         *out = 0.0;
///         for (index, x) in x.blocks().enumerate() {
///             let w = rows.block(row, index);
///             let sum: i32 = (0..32).map(|i| w.levels[i] as i32 * x.levels[i] as i32).sum();
///             *out += w.scale * x.scale * sum as f32;
///         }
///     }
/// }
///
/// let kernels = Kernels::detect().with(&MINE);
/// assert_eq!(kernels.name(), "mine");
/// ```
///
/// Every operation is made of these six kernels, but for those of [`gguf::Matrix`](crate::gguf::Matrix),
/// which stay with the built-in set. The operation checks its arguments, so a kernel is given
/// sizes that agree, and rows in one of the encodings that it was named for.
///
/// | Kernel | Serves |
/// |---|---|
/// | [`gemv`](Self::gemv) | `gemv`, `gemv_rows`, `fires`, and gate and up in `ffn` |
/// | [`accumulate`](Self::accumulate) | `accumulate`, and down in `ffn` |
/// | [`gemm`](Self::gemm) | `gemm`, and gate and up in `ffn_hidden` |
/// | [`accumulate_batch`](Self::accumulate_batch) | `ffn_down` |
/// | [`quantize`](Self::quantize), [`activate`](Self::activate) | the operations of those names, and the FFNs' activation |
///
/// A batch goes token by token through `gemv` or `accumulate` if neither set has a kernel for it.
/// So do the up and down rows of a [sparse](Activation::is_sparse) FFN, where few neurons fire.
///
/// # The contract
///
/// - A product depends on its own row and token alone, and a sum on its own column and token: never
///   on how many others share the call, on its place among them, or on an address. Threads and
///   caches change those. A row whose weight is zero changes no bit of a sum.
/// - Two kernels may round differently, such as your `gemv` and a built-in `gemm`. Which one runs
///   depends on the size of the whole batch, which no thread or cache changes.
/// - NaN and infinity reach the results that depend on them.
/// - Several threads may be in a kernel at once.
///
/// The `conformance` feature has a suite that checks all but the last.
#[derive(Clone, Copy)]
pub struct KernelSet {
    pub(crate) name: &'static str,
    pub(crate) quantize: Option<Quantize>,
    pub(crate) activate: Option<Activate>,
    ops: [CustomOps; Encoding::ALL.len()],
}

/// What a [`KernelSet`] replaces for one encoding.
#[derive(Clone, Copy)]
pub(crate) struct CustomOps {
    pub gemv: Option<Product>,
    pub gemm: Option<Product>,
    pub accumulate: Option<Accumulate>,
    pub accumulate_batch: Option<AccumulateBatch>,
}

/// Evaluates `body` for each item of a slice, where `for` cannot be used.
macro_rules! const_for {
    ($item:ident in $slice:expr => $body:expr) => {
        let mut rest = $slice;
        while let [$item, others @ ..] = rest {
            $body;
            rest = others;
        }
    };
}

impl KernelSet {
    /// The most rows that a kernel is given at once.
    pub const MAX_ROWS: usize = RUN;
    /// The most tokens that a kernel is given at once: 64, or 16 where pointers have 32 bits.
    pub const MAX_TOKENS: usize = if cfg!(target_pointer_width = "64") { 64 } else { 16 };

    /// A set that replaces nothing yet.
    ///
    /// # Panics
    /// If `name` is empty, has a `+` or is that of a built-in set. In a `static` that is an error
    /// at compile time:
    ///
    /// ```compile_fail,E0080
    /// static SET: pi2_kernels::KernelSet = pi2_kernels::KernelSet::new("portable");
    /// ```
    pub const fn new(name: &'static str) -> Self {
        assert!(!name.is_empty(), "a kernel set needs a name");
        const_for!(byte in name.as_bytes() => assert!(*byte != b'+', "`+` is for the names of pairs"));
        const_for!(set in SETS => assert!(
            !name.eq_ignore_ascii_case(set.name),
            "a built-in kernel set has this name"
        ));
        let none = CustomOps { gemv: None, gemm: None, accumulate: None, accumulate_batch: None };
        Self { name, quantize: None, activate: None, ops: [none; _] }
    }

    /// Replaces the product for one token: `out[r] = rows[r] · x`.
    #[must_use]
    pub const fn gemv(
        mut self,
        encodings: &[Encoding],
        kernel: fn(rows: Rows, x: Input, out: &mut [f32]),
    ) -> Self {
        const_for!(encoding in encodings => self.ops[*encoding as usize].gemv = Some(kernel));
        self
    }

    /// Replaces the product for a batch: `out[t * rows.len() + r] = rows[r] · x[t]`.
    ///
    /// `x` is a part of the batch, which may be a single token.
    #[must_use]
    pub const fn gemm(
        mut self,
        encodings: &[Encoding],
        kernel: fn(rows: Rows, x: Input, out: &mut [f32]),
    ) -> Self {
        const_for!(encoding in encodings => self.ops[*encoding as usize].gemm = Some(kernel));
        self
    }

    /// Replaces the weighted sum of rows for one token: `out += Σ weights[r] × rows[r]`.
    ///
    /// `out` holds the 32 columns of each of `blocks`. Those start at a multiple of eight, and end
    /// at one or with the row. Each product of a weight and a block's scale may be rounded to 15
    /// bits of the largest among these rows.
    ///
    /// # Panics
    /// Unless the encodings are [writable](Encoding::WRITABLE), as no others are accumulated. In a
    /// `static` that is an error at compile time.
    #[must_use]
    pub const fn accumulate(
        mut self,
        encodings: &[Encoding],
        kernel: fn(rows: Rows, weights: &[f32], blocks: Range<usize>, out: &mut [f32]),
    ) -> Self {
        const_for!(encoding in encodings => self.summed(*encoding).accumulate = Some(kernel));
        self
    }

    /// Replaces the same for a batch of six tokens or more. Token `t` of [`Output::rows`] has the
    /// weight `weights[t * rows.len() + r]` for row `r`.
    ///
    /// `out` is a part of the batch, which may be a single token. Products may be rounded to 7 bits.
    ///
    /// # Panics
    /// As [`accumulate`](Self::accumulate).
    #[must_use]
    pub const fn accumulate_batch(
        mut self,
        encodings: &[Encoding],
        kernel: fn(rows: Rows, weights: &[f32], blocks: Range<usize>, out: Output),
    ) -> Self {
        const_for!(encoding in encodings => self.summed(*encoding).accumulate_batch = Some(kernel));
        self
    }

    /// Replaces the quantiser of one token, which fills a [group](InputGroup::new) for each 256 of `x`.
    ///
    /// A block's scale is its largest magnitude over 127, so it is not finite if a value is not.
    /// Each level is a nearest one.
    #[must_use]
    pub const fn quantize(mut self, kernel: fn(x: &[f32], groups: &mut [InputGroup])) -> Self {
        self.quantize = Some(kernel);
        self
    }

    /// Replaces [`Activation::apply`], to within a millionth of the gate or of the result. Call that
    /// for the activations which you leave alone. A sparse one must give its exact zeros.
    #[must_use]
    pub const fn activate(mut self, kernel: fn(activation: Activation, gates: &mut [f32])) -> Self {
        self.activate = Some(kernel);
        self
    }

    const fn summed(&mut self, encoding: Encoding) -> &mut CustomOps {
        assert!(encoding.is_writable(), "only q2, q4 and q8 are accumulated");
        &mut self.ops[encoding as usize]
    }

    #[inline]
    pub(crate) fn ops(&self, encoding: Encoding) -> &CustomOps {
        &self.ops[encoding as usize]
    }
}

impl core::fmt::Debug for KernelSet {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("KernelSet").field(&self.name).finish()
    }
}

// These two are out of line, so that built-in sets do not pay for their stack.

/// Runs a `gemm` kernel, and puts its products in their cells.
///
/// # Safety
/// `out` can be written for each token of `x` and each row.
#[inline(never)]
pub(crate) unsafe fn gemm(kernel: Product, rows: Rows, x: Input, out: Cells) {
    let mut products = [0.0; KernelSet::MAX_TOKENS * RUN];
    for (first, x) in (0..).step_by(KernelSet::MAX_TOKENS).zip(x.chunks(KernelSet::MAX_TOKENS)) {
        let products = &mut products[..x.tokens() * rows.len()];
        kernel(rows, x, products);
        for (token, products) in (first..).zip(products.chunks(rows.len())) {
            // SAFETY: the caller vouches for these cells.
            unsafe { out.write_token(token, products) };
        }
    }
}

/// Runs an `accumulate_batch` kernel. Row `r` has the weight `hidden[r * stride + t]` for token `t`
/// of the whole result.
#[inline(never)]
pub(crate) fn accumulate_batch(
    kernel: AccumulateBatch,
    rows: Rows,
    (hidden, stride): (&[f32], usize),
    blocks: Range<usize>,
    out: Output,
) {
    let mut weights = [0.0; KernelSet::MAX_TOKENS * RUN];
    for out in out.tiles(KernelSet::MAX_TOKENS, usize::MAX) {
        let weights = &mut weights[..out.tokens().len() * rows.len()];
        for (token, weights) in out.tokens().zip(weights.chunks_mut(rows.len())) {
            weights.iter_mut().enumerate().for_each(|(r, it)| *it = hidden[r * stride + token]);
        }
        kernel(rows, weights, blocks.clone(), out);
    }
}
