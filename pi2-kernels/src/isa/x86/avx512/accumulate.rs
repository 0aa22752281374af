//! Weighted sums of 4-bit rows, two rows to each 16-bit multiply. A whole group's sums fit the
//! registers, so the rows are passed over once.

use core::arch::x86_64::*;
use core::ops::Range;

use bytemuck::cast;

use super::avx2::accumulate::{Adder, Cursor, Group, accumulate_by};
use super::avx2::prefetch;
use crate::format::{GROUP_WIDTH, LANES, block_bytes};
use crate::rows::Rows;

struct Vnni;

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(crate) unsafe fn accumulate(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    out: &mut [f32],
) {
    // SAFETY: the caller's promises.
    unsafe { accumulate_by::<Vnni, 4>(rows, weights, blocks, out) }
}

impl Adder for Vnni {
    #[inline(always)]
    unsafe fn add<const BITS: usize, const STREAM: bool>(
        group: &Group,
        cursor: &mut Cursor<STREAM>,
        out: &mut [f32; GROUP_WIDTH],
    ) {
        const { assert!(BITS == 4) };
        // SAFETY: the caller's promises.
        unsafe { store(group, sum(group, cursor), out) }
    }
}

/// By vector of the group, by half of each sixteen bytes, and by nibble of a 16-bit word.
type Sums = [[[__m512i; 4]; 2]; 2];

/// # Safety
/// Each row has a whole group at the offset.
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
unsafe fn sum<const STREAM: bool>(group: &Group, cursor: &mut Cursor<STREAM>) -> Sums {
    let (mut sums, levels) = ([[[_mm512_setzero_si512(); 4]; 2]; 2], group.offset + 2 * LANES);
    for (&[a, b], &[low, high]) in group.rows.iter().zip(group.factors) {
        let factors = [_mm512_broadcast_i64x4(low), _mm512_broadcast_i64x4(high)];
        if STREAM {
            (0..4).for_each(|_| cursor.advance(64));
        } else {
            prefetch(a.wrapping_add(levels + group.lead), LANES * block_bytes(4));
            prefetch(b.wrapping_add(levels + group.lead), LANES * block_bytes(4));
        }
        // SAFETY: two vectors of levels follow a group's scales.
        let load =
            |row: *const u8| unsafe { row.add(levels).cast::<[__m512i; 2]>().read_unaligned() };
        let (a, b) = (load(a), load(b));
        // Written out, because the compiler will not unroll around inline assembly.
        add_words(&mut sums[0][0], _mm512_unpacklo_epi16(a[0], b[0]), factors[0]);
        add_words(&mut sums[0][1], _mm512_unpackhi_epi16(a[0], b[0]), factors[1]);
        add_words(&mut sums[1][0], _mm512_unpacklo_epi16(a[1], b[1]), factors[0]);
        add_words(&mut sums[1][1], _mm512_unpackhi_epi16(a[1], b[1]), factors[1]);
    }
    sums
}

/// Adds each nibble of `words` to its sum. The second is left shifted, and the third mixed with the
/// fourth, which [`store`] undoes.
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
fn add_words([a, b, c, d]: &mut [__m512i; 4], words: __m512i, factors: __m512i) {
    multiply_add(a, _mm512_and_si512(words, _mm512_set1_epi16(0x0F)), factors);
    multiply_add(b, _mm512_and_si512(words, _mm512_set1_epi16(0xF0)), factors);
    multiply_add(c, _mm512_srli_epi16::<8>(words), factors);
    multiply_add(d, _mm512_srli_epi16::<12>(words), factors);
}

/// The compiler would split the intrinsic into a multiply and an add.
#[inline]
#[target_feature(enable = "avx512vnni")]
fn multiply_add(sum: &mut __m512i, levels: __m512i, factors: __m512i) {
    // SAFETY: one VNNI instruction, on registers alone.
    unsafe {
        core::arch::asm!(
            "vpdpwssd {sum}, {levels}, {factors}",
            sum = inout(zmm_reg) *sum,
            levels = in(zmm_reg) levels,
            factors = in(zmm_reg) factors,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
}

/// Puts the sums in the order of the outputs, scales them and adds them to `out`.
#[inline]
#[target_feature(enable = "avx512f")]
fn store(group: &Group, [left, right]: Sums, out: &mut [f32; GROUP_WIDTH]) {
    // For each plane and each of two blocks: four outputs of that block and of the fourth after it,
    // then the next four of both.
    let untangle = |[a, b, c, d]: [__m512i; 4]| {
        let (b, c) = (_mm512_srai_epi32::<4>(b), _mm512_sub_epi32(c, _mm512_slli_epi32::<4>(d)));
        [
            [_mm512_unpacklo_epi32(a, c), _mm512_unpackhi_epi32(a, c)],
            [_mm512_unpacklo_epi32(b, d), _mm512_unpackhi_epi32(b, d)],
        ]
    };
    let out = out.as_chunks_mut::<16>().0;
    for half in 0..2 {
        let (left, right) = (untangle(left[half]), untangle(right[half]));
        for plane in 0..2 {
            for index in 0..2 {
                let (left, right, block) =
                    (left[plane][index], right[plane][index], 2 * half + index);
                let low = _mm512_shuffle_i32x4::<0x88>(left, right);
                let high = _mm512_shuffle_i32x4::<0xDD>(left, right);
                for (block, sums) in [(block, low), (block + 4, high)] {
                    let sums = _mm512_sub_epi32(sums, _mm512_set1_epi32(group.biases[block]));
                    let (out, scale) =
                        (&mut out[2 * block + plane], _mm512_set1_ps(group.scales[block]));
                    *out = cast(_mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), scale, cast(*out)));
                }
            }
        }
    }
}
