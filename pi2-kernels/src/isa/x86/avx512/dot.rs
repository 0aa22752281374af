//! Rows times inputs. A vector holds two steps of a group's eight blocks, and its halves are added
//! at the group's end.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::bias_ratio;
use super::avx2::dot::{Multiplier, gemm_by, gemv_by, gemv_in_order};
use crate::input::{Input, InputGroup};
use crate::output::Cells;
use crate::rows::Rows;

struct Vnni;

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(crate) unsafe fn gemv<const BITS: usize>(rows: Rows, x: &[InputGroup], out: &mut [f32]) {
    // SAFETY: the caller's promises.
    unsafe {
        match rows.stream() {
            Some(_) => gemv_in_order::<Vnni, BITS>(rows, x, out),
            None => gemv_by::<Vnni, BITS>(rows, x, out),
        }
    }
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(crate) unsafe fn gemm<const BITS: usize>(rows: Rows, x: Input, out: Cells) {
    // SAFETY: the caller's promises.
    unsafe { gemm_by::<Vnni, BITS>(rows, x, out) }
}

impl Multiplier for Vnni {
    const LEAD: usize = 8;

    #[inline(always)]
    unsafe fn multiply<const BITS: usize, const T: usize>(
        levels: *const u8,
        x: [&InputGroup; T],
    ) -> [__m256; T] {
        // SAFETY: the caller's promises. A token's group has four vectors of levels.
        unsafe {
            let mut dots = [_mm512_setzero_si512(); T];
            for step in 0..4 {
                let (vector, plane) = (step / (8 / BITS), step % (8 / BITS));
                let weights =
                    unpack::<BITS>(_mm512_loadu_si512(levels.add(64 * vector).cast()), plane);
                for (dot, x) in dots.iter_mut().zip(x) {
                    let x = *x.levels.as_ptr().cast::<__m512i>().add(plane * BITS / 2 + vector);
                    *dot = _mm512_dpbusd_epi32(*dot, weights, x);
                }
            }
            let mut values = [_mm256_setzero_ps(); T];
            for ((value, dot), x) in values.iter_mut().zip(dots).zip(x) {
                let [low, high]: [__m256i; 2] = cast(dot);
                let dot = _mm256_cvtepi32_ps(_mm256_add_epi32(low, high));
                let offsets = _mm256_mul_ps(cast(x.offsets), _mm256_set1_ps(bias_ratio(BITS)));
                *value = _mm256_fmadd_ps(dot, cast(x.scales), offsets);
            }
            values
        }
    }
}

/// The levels of one bit plane, an unsigned byte each.
#[inline]
#[target_feature(enable = "avx512bw")]
fn unpack<const BITS: usize>(packed: __m512i, plane: usize) -> __m512i {
    if BITS == 8 {
        return _mm512_xor_si512(packed, _mm512_set1_epi8(i8::MIN));
    }
    let shifted = _mm512_srl_epi16(packed, _mm_cvtsi32_si128((plane * BITS) as i32));
    _mm512_and_si512(shifted, _mm512_set1_epi8((u8::MAX >> (8 - BITS)) as i8))
}
