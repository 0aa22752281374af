//! AVX2 with FMA and F16C.

pub(crate) mod accumulate;
pub(crate) mod accumulate_batch;
mod coarse;
pub(crate) mod dot;
pub(crate) mod gguf;
pub(crate) mod panel;
mod quantize;
pub(super) mod tile;

use core::arch::x86_64::*;

use crate::activation::Activation;
use crate::isa::{Isa, Set};

pub(in crate::isa) const SET: Set = Set {
    name: "avx2",
    isa: Isa::Avx2,
    detect: super::has_avx2,
    one_stream: false,
    quantize: quantize::quantize,
    activate,
    batches: None,
};

#[target_feature(enable = "avx2")]
fn activate(activation: Activation, gates: &mut [f32], ups: Option<&[f32]>) {
    activation.activate(gates, ups);
}

/// By how much an unsigned level of so many `bits` exceeds its weight, as a multiple of the 8 that an
/// input's offsets undo.
pub(super) const fn bias_ratio(bits: usize) -> f32 {
    match bits {
        2 => 1.5 / 8.0,
        4 => 1.0,
        _ => 128.0 / 8.0,
    }
}

/// Asks for the `bytes` bytes from `start`, which may dangle.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn prefetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(64 * line).cast());
    }
}

/// The larger magnitude in each lane. Comparing bits puts NaN above every number.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn raise_peak(peak: __m256, values: __m256) -> __m256 {
    let magnitudes = _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(i32::MAX));
    _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(peak), magnitudes))
}

/// [`scale_for`](crate::input::scale_for) in each lane.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn scales_for(peak: __m256, top: f32) -> (__m256, __m256) {
    let usable = _mm256_cmp_ps::<_CMP_GT_OQ>(peak, _mm256_set1_ps(crate::input::SMALLEST_PEAK));
    let top = _mm256_set1_ps(top);
    (_mm256_div_ps(peak, top), _mm256_and_ps(_mm256_div_ps(top, peak), usable))
}

/// The f16 at `scale`, in every lane.
///
/// # Safety
/// Two bytes can be read there.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn splat_scale(scale: *const u8) -> __m256 {
    // SAFETY: the caller's promise.
    _mm256_cvtph_ps(_mm_set1_epi16(unsafe { scale.cast::<i16>().read_unaligned() }))
}

/// The levels and the scale of two 4-bit blocks that stand alone, each in one half of a vector.
///
/// # Safety
/// They can be read at `blocks`.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn two_blocks(blocks: *const u8) -> (__m256i, __m256) {
    // SAFETY: each block is two bytes of scale and sixteen of levels.
    unsafe {
        let scale = |at: usize| _mm_set1_epi16(blocks.add(at).cast::<i16>().read_unaligned());
        let levels = _mm256_loadu2_m128i(blocks.add(20).cast(), blocks.add(2).cast());
        (levels, _mm256_cvtph_ps(_mm_unpacklo_epi64(scale(0), scale(18))))
    }
}
