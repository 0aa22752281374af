//! The inner loop of a weighted sum of 4-bit rows whose factors have eight bits. One multiply then
//! takes twice as many levels as at sixteen, and a run's sums fit 16 bits.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::accumulate::{Adder, Cursor, Group};
use super::prefetch;
use super::tile::nibbles;
use crate::format::{GROUP_WIDTH, LANES, block_bytes};

/// Turns each lane's two 16-bit values into two bytes, twice over.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn narrow(pairs: __m256i) -> __m256i {
    const ORDER: [u8; 16] = [0, 2, 0, 2, 4, 6, 4, 6, 8, 10, 8, 10, 12, 14, 12, 14];
    _mm256_shuffle_epi8(pairs, cast([ORDER; 2]))
}

pub(super) struct Coarse;

impl Adder for Coarse {
    const COARSE: bool = true;

    #[inline(always)]
    unsafe fn add<const BITS: usize, const STREAM: bool>(
        group: &Group,
        _: &mut Cursor<STREAM>,
        out: &mut [f32; GROUP_WIDTH],
    ) {
        const { assert!(BITS == 4 && !STREAM) };
        // SAFETY: the caller's promises.
        unsafe { add_group(group, out) }
    }
}

/// # Safety
/// Each row has a whole group at the offset.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn add_group(
    &Group { rows, factors, offset, lead, scales, biases }: &Group,
    out: &mut [f32; GROUP_WIDTH],
) {
    const SHARE: usize = LANES * block_bytes(4) / 2;
    // Sums wrap on the way, but without the bias they end within 32 × 8 × 127.
    let start = _mm256_sub_epi16(_mm256_setzero_si256(), cast(biases));
    let start = _mm256_blend_epi16::<0xAA>(start, _mm256_slli_epi32::<16>(start));
    let start = [_mm256_unpacklo_epi32(start, start), _mm256_unpackhi_epi32(start, start)];
    let out = out.as_chunks_mut::<8>().0;
    for pass in 0..2 {
        // By vector, half and plane.
        let mut sums = [[[start[0]; 2], [start[1]; 2]]; 2];
        let (at, ahead) = (offset + 2 * LANES + 64 * pass, offset + lead + SHARE * pass);
        for (&[a, b], &factors) in rows.iter().zip(factors) {
            prefetch(a.wrapping_add(ahead), SHARE);
            prefetch(b.wrapping_add(ahead), SHARE);
            for (vector, sums) in sums.iter_mut().enumerate() {
                // SAFETY: four vectors of levels follow a group's scales.
                let (a, b) = unsafe {
                    let at = at + 32 * vector;
                    (_mm256_loadu_si256(a.add(at).cast()), _mm256_loadu_si256(b.add(at).cast()))
                };
                let halves = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
                for ((bytes, factors), sums) in halves.into_iter().zip(factors).zip(sums) {
                    let (low, high) = nibbles(bytes);
                    sums[0] = add_in_order(sums[0], _mm256_maddubs_epi16(low, factors));
                    sums[1] = add_in_order(sums[1], _mm256_maddubs_epi16(high, factors));
                }
            }
        }
        let [left, right] = sums;
        for (half, (left, right)) in left.into_iter().zip(right).enumerate() {
            for (plane, (left, right)) in left.into_iter().zip(right).enumerate() {
                let blocks =
                    [_mm256_unpacklo_epi64(left, right), _mm256_unpackhi_epi64(left, right)];
                for (index, sums) in cast::<_, [__m128i; 4]>(blocks).into_iter().enumerate() {
                    let block = 2 * half + index / 2 + 4 * (index % 2);
                    let values = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(sums));
                    let out = &mut out[4 * block + 2 * plane + pass];
                    *out = cast(_mm256_fmadd_ps(values, _mm256_set1_ps(scales[block]), cast(*out)));
                }
            }
        }
    }
}

/// Adds 16-bit lanes. The compiler would regroup a chain of plain additions, which holds every
/// product in a register and spills; and the saturating addition runs on half as many ports.
#[inline]
#[target_feature(enable = "avx2")]
fn add_in_order(mut sum: __m256i, term: __m256i) -> __m256i {
    // SAFETY: one AVX2 instruction, on registers alone.
    unsafe {
        core::arch::asm!(
            "vpaddw {sum}, {sum}, {term}",
            sum = inout(ymm_reg) sum,
            term = in(ymm_reg) term,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
