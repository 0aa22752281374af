//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn new() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Defines methods that only touch registers.
macro_rules! register_ops {
    ($($name:ident($($arg:ident: $ty:ty),*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> Self::V {
            // SAFETY: `self` proves that the instructions exist.
            unsafe { $body }
        }
    )*};
}
pub(super) use register_ops;

impl Simd for Avx2 {
    type V = __m256;

    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the instructions exist.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u16) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> __m256 {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn lanes(self, v: __m256) -> [f32; LANES] {
        bytemuck::cast(v)
    }

    #[inline(always)]
    fn halves(self, v: __m256) -> [u16; LANES] {
        // SAFETY: `self` proves that the instruction exists.
        bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v) })
    }

    register_ops! {
        splat(value: f32) => _mm256_set1_ps(value);
        load_half(from: &[u16; LANES]) => _mm256_cvtph_ps(bytemuck::cast(*from));
        add(a: __m256, b: __m256) => _mm256_add_ps(a, b);
        sub(a: __m256, b: __m256) => _mm256_sub_ps(a, b);
        mul(a: __m256, b: __m256) => _mm256_mul_ps(a, b);
        mul_add(a: __m256, b: __m256, c: __m256) => _mm256_fmadd_ps(a, b, c);
        max(a: __m256, b: __m256) => _mm256_max_ps(a, b);
        shift_to_exponent(v: __m256) =>
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v)));
    }
}
