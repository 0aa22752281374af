//! Rows times a long batch. Four tokens' sums stay in registers through a group's tiles.

use core::arch::x86_64::*;
use core::array::from_fn;

use bytemuck::cast;

use super::avx2::panel::{Sums, gemm_by};
use super::avx2::tile::Tile;
use super::avx2::{bias_ratio, prefetch};
use super::tile::{self, TOKENS};
use crate::format::LANES;
use crate::input::{Input, InputGroup};
use crate::output::Cells;
use crate::rows::Rows;

pub(crate) unsafe fn gemm<const BITS: usize>(rows: Rows, x: Input, out: Cells) {
    // SAFETY: the caller's promises.
    unsafe { gemm_by::<BITS>([multiply::<BITS, true>, multiply::<BITS, false>], rows, x, out) }
}

/// Adds the product of the tiles with each token's `group`, which is `WHOLE` or the blocks left over.
#[target_feature(enable = "avx512vnni")]
fn multiply<const BITS: usize, const WHOLE: bool>(
    tiles: &[Tile],
    x: Input,
    group: usize,
    sums: &mut [Sums],
) {
    let (groups, stride, last) = (&x.groups()[group..], x.stride(), x.tokens() - 1);
    for (index, out) in sums.as_chunks_mut::<TOKENS>().0.iter_mut().enumerate() {
        let x: [_; TOKENS] = from_fn(|token| &groups[last.min(TOKENS * index + token) * stride]);
        for x in x {
            let next = core::ptr::from_ref(x).wrapping_add(TOKENS * stride);
            prefetch(next.cast(), size_of::<InputGroup>());
        }
        let levels: [&[i32; 64]; TOKENS] = x.map(|x| bytemuck::cast_ref(&x.levels));
        let mut sums: [[__m512; 2]; TOKENS] = out.map(|sums| cast(sums.0));
        for (lane, tile) in tiles.iter().take(LANES).enumerate() {
            let (start, step) = InputGroup::place(lane, WHOLE);
            let dots = tile::multiply(tile, |token, quad| levels[token][(start + quad * step) / 4]);
            let scales: [__m512; 2] = cast(tile.scales);
            for ((sums, dots), x) in sums.iter_mut().zip(dots).zip(x) {
                let scale = _mm512_set1_ps(x.scales[lane]);
                let offset = _mm512_mul_ps(
                    _mm512_set1_ps(x.offsets[lane]),
                    _mm512_set1_ps(bias_ratio(BITS)),
                );
                for ((sum, dot), scales) in sums.iter_mut().zip(dots).zip(scales) {
                    *sum = _mm512_fmadd_ps(_mm512_fmadd_ps(dot, scale, offset), scales, *sum);
                }
            }
        }
        *out = sums.map(|sums| Sums(cast(sums)));
    }
}
