//! Rows times a batch.
//!
//! ```text
//! for each span of up to eight groups
//!     for each four vectors of rows: decode that span of them into a panel
//!         for each two tokens: multiply, with the sums in registers, and add them to the result
//! ```

use core::mem::MaybeUninit;

use super::decode::{Decode, Group};
use super::gemv::{padded, prefetch_bytes};
use super::product::{Decoded, Form, multiply, tail};
use super::vector::{Vector, reduce};
use crate::encoding::quant::Quant;
use crate::format::LANES;
use crate::input::{Input, InputGroup};
use crate::isa::portable_blocks::quant_gemv;
use crate::output::Cells;
use crate::rows::{RUN, Rows};

/// Groups in a panel, which then takes half of a first-level cache.
const SPAN: usize = 8;
/// Tokens that share each decoding. Their span stays in the second-level cache.
const TOKENS: usize = 128;
/// The same where each needs room on the stack for its [`tail`].
const TAILS: usize = 64;

/// A group of each of four vectors of rows.
type Tile<V> = [Decoded<V>; 4];

/// A type's own parts of the kernel.
struct Parts<V> {
    group_bytes: usize,
    decode: unsafe fn(&Source, &mut [MaybeUninit<Tile<V>>]),
    multiply: unsafe fn(&[Tile<V>], &Tokens, &Target),
    /// For rows without a whole group.
    narrow: fn(Rows, &[InputGroup], &mut [f32]),
}

/// Where the groups of a panel are.
struct Source<'a> {
    /// Four vectors of them.
    rows: &'a [*const u8],
    /// For each row, one to prefetch.
    ahead: &'a [*const u8],
    /// Of the first group, and the most that any may have: a tail overlaps the group before it.
    offsets: [usize; 2],
}

/// What meets a panel.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    count: usize,
    /// From the first token's group that meets the first tile.
    groups: &'a [InputGroup],
    stride: usize,
    /// Each token's group for the last tile, if that is a tail.
    tails: &'a [InputGroup],
}

/// Where the products of a few rows go.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub cells: Cells,
    pub rows: usize,
    /// Whether the cells hold the sums of earlier columns.
    pub add: bool,
}

impl Target {
    /// # Safety
    /// There is a cell for `token` and each of the rows, which are at most `most`.
    #[inline(always)]
    pub unsafe fn store(&self, token: usize, totals: [f32; 8], most: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.rows == most && self.cells.column_stride == 1 {
                let cells = core::slice::from_raw_parts_mut(self.cells.at(token, 0), most);
                match self.add {
                    true => cells.iter_mut().zip(totals).for_each(|(cell, total)| *cell += total),
                    false => cells.copy_from_slice(&totals[..most]),
                }
                return;
            }
            self.scatter(token, totals);
        }
    }

    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(never)]
    unsafe fn scatter(&self, token: usize, totals: [f32; 8]) {
        for (row, &total) in totals[..self.rows].iter().enumerate() {
            let cell = self.cells.at(token, row);
            // SAFETY: the caller's promise.
            unsafe { *cell = if self.add { *cell + total } else { total } };
        }
    }
}

pub(super) unsafe fn gemm<V: Vector, D: Decode>(rows: Rows, x: Input, out: Cells) {
    let parts = Parts {
        group_bytes: D::Quant::GROUP_BYTES,
        decode: decode::<V, D>,
        multiply: multiply_panel::<V, D::Form>,
        narrow: quant_gemv::<D::Quant>,
    };
    // SAFETY: the caller's promises.
    unsafe { gemm_by(&parts, rows, x, out) }
}

/// [`gemm`] as a kernel for one token.
pub(super) unsafe fn one_token<V: Vector, D: Decode>(
    rows: Rows,
    x: &[InputGroup],
    out: &mut [f32],
) {
    // SAFETY: the caller's promises.
    unsafe { gemm::<V, D>(rows, Input::one(x, rows.format()), Cells::of_one_token(out)) }
}

/// # Safety
/// As for [`gemm`], with the parts of the rows' type.
#[inline(never)]
unsafe fn gemm_by<V: Vector>(parts: &Parts<V>, rows: Rows, x: Input, out: Cells) {
    let (format, stride, each) = (rows.format(), x.stride(), 4 * V::ROWS);
    if format.groups() == 0 {
        let products = &mut [0.0; RUN][..rows.len()];
        for (token, x) in x.groups().chunks(stride).enumerate() {
            (parts.narrow)(rows, x, products);
            // SAFETY: the caller vouches for these cells.
            unsafe { out.write_token(token, products) };
        }
        return;
    }
    let mut room = [MaybeUninit::uninit(); 2];
    let [starts, ahead] = padded(rows, &mut room);
    let (alone, span) = (format.blocks() % LANES, stride.div_ceil(stride.div_ceil(SPAN)));
    let mut panel = [const { MaybeUninit::uninit() }; SPAN];
    let mut tails = [const { MaybeUninit::uninit() }; TAILS];
    let chunk = if alone > 0 { TAILS } else { TOKENS };
    for (first_token, x) in (0..).step_by(chunk).zip(x.chunks(chunk)) {
        let count = x.tokens();
        let tails = &mut tails[..if alone > 0 { count } else { 0 }];
        for (to, x) in tails.iter_mut().zip(x.groups().chunks(stride)) {
            // SAFETY: both vectors come with AVX2.
            to.write(unsafe { tail(&x[stride - 1], alone) });
        }
        // SAFETY: each has just been written.
        let tails = unsafe { tails.assume_init_ref() };
        for first in (0..stride).step_by(span) {
            let panel = &mut panel[..span.min(stride - first)];
            let tails = if first + span >= stride { tails } else { &[] };
            let tokens = Tokens { count, groups: &x.groups()[first..], stride, tails };
            let offsets = [first * parts.group_bytes, format.bytes() - parts.group_bytes];
            for row in (0..rows.len()).step_by(each) {
                let source =
                    Source { rows: &starts[row..][..each], ahead: &ahead[row..][..each], offsets };
                let cells = Cells { start: out.at(first_token, row), ..out };
                let target = Target { cells, rows: each.min(rows.len() - row), add: first > 0 };
                // SAFETY: the offsets are of whole groups of the rows. Each tile is written before it
                // is read, and `out` has these tokens and rows.
                unsafe {
                    (parts.decode)(&source, panel);
                    (parts.multiply)(panel.assume_init_ref(), &tokens, &target);
                }
            }
        }
    }
}

/// Fills the panel.
///
/// # Safety
/// The processor has the instructions, and the rows have a group at the second of the offsets.
unsafe fn decode<V: Vector, D: Decode>(from: &Source, panel: &mut [MaybeUninit<Tile<V>>]) {
    // SAFETY: the caller's promises.
    unsafe {
        V::enable(
            #[inline(always)]
            |zero| {
                let (size, [first, last]) = (D::Quant::GROUP_BYTES, from.offsets);
                for vector in 0..4 {
                    let (row, other) = (vector * V::ROWS, (vector + 1) * V::ROWS - 1);
                    let (rows, ahead) =
                        ([from.rows[row], from.rows[other]], [from.ahead[row], from.ahead[other]]);
                    for (index, tile) in panel.iter_mut().enumerate() {
                        let offset = last.min(first + index * size);
                        for ahead in &ahead[..V::ROWS] {
                            prefetch_bytes(ahead.wrapping_add(offset), size);
                        }
                        let mut decoded = D::decode(Group::new(zero, rows, offset, size));
                        if D::Form::flips::<V>() {
                            decoded.flip::<D::Form>();
                        }
                        tile.as_mut_ptr().cast::<Decoded<V>>().add(vector).write(decoded);
                    }
                }
            },
        );
    }
}

/// # Safety
/// The processor has the instructions, and `out` a cell for each token and each of its rows.
unsafe fn multiply_panel<V: Vector, F: Form>(panel: &[Tile<V>], x: &Tokens, out: &Target) {
    // SAFETY: the caller's promises.
    unsafe {
        V::enable(
            #[inline(always)]
            move |zero| {
                for pair in 0..x.count / 2 {
                    multiply_tokens::<V, F, 2>(zero, panel, x, 2 * pair, out);
                }
                if x.count % 2 == 1 {
                    multiply_tokens::<V, F, 1>(zero, panel, x, x.count - 1, out);
                }
            },
        );
    }
}

/// # Safety
/// `x` has `T` tokens from `first`, and `out` their cells.
#[inline(always)]
unsafe fn multiply_tokens<V: Vector, F: Form, const T: usize>(
    zero: V,
    panel: &[Tile<V>],
    x: &Tokens,
    first: usize,
    out: &Target,
) {
    let mut sums = [[zero; 4]; T];
    let whole = panel.len() - usize::from(!x.tails.is_empty());
    for (index, tile) in panel.iter().enumerate() {
        let (start, stride) = match index < whole {
            true => (x.groups.as_ptr().wrapping_add(index), x.stride),
            false => (x.tails.as_ptr(), 1),
        };
        // SAFETY: each token has a group or a tail for each tile.
        let groups = core::array::from_fn(|token| unsafe { &*start.add((first + token) * stride) });
        multiply::<V, F, 4, T>(tile, F::flips::<V>(), groups, &mut sums);
    }
    for (token, &sums) in sums.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.store(first + token, reduce(sums), 4 * V::ROWS) };
    }
}
