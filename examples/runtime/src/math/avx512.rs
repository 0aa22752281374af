//! AVX-512, for attention.

use std::arch::x86_64::*;

use super::Simd;
use super::avx2::{Avx2, register_ops};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512 {
    pub narrow: Avx2,
    _proof: (),
}

impl Avx512 {
    pub(super) fn new() -> Option<Self> {
        Avx2::new()
            .filter(|_| is_x86_feature_detected!("avx512f"))
            .map(|narrow| Self { narrow, _proof: () })
    }
}

impl Simd<16> for Avx512 {
    type V = __m512;

    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u16) {
        self.narrow.prefetch(address);
    }

    #[inline(always)]
    fn load(self, from: &[f32; 16]) -> __m512 {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn lanes(self, v: __m512) -> [f32; 16] {
        bytemuck::cast(v)
    }

    #[inline(always)]
    fn halves(self, v: __m512) -> [u16; 16] {
        // SAFETY: `self` proves that the instruction exists.
        bytemuck::cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v) })
    }

    register_ops! {
        splat(value: f32) => _mm512_set1_ps(value);
        load_half(from: &[u16; 16]) => _mm512_cvtph_ps(bytemuck::cast(*from));
        add(a: __m512, b: __m512) => _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) => _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) => _mm512_mul_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) => _mm512_fmadd_ps(a, b, c);
        max(a: __m512, b: __m512) => _mm512_max_ps(a, b);
        shift_to_exponent(v: __m512) =>
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v)));
    }
}
