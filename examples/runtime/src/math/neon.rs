//! NEON, two registers to a vector.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{LANES, Simd};

type Pair = [float32x4_t; 2];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn new() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

/// Defines methods that do the same to both registers.
macro_rules! register_ops {
    ($($name:ident($($arg:ident),*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Pair),*) -> Pair {
            // SAFETY: `self` proves that the instructions exist.
            unsafe { [{ $(let $arg = $arg[0];)* $body }, { $(let $arg = $arg[1];)* $body }] }
        }
    )*};
}

impl Simd for Neon {
    type V = Pair;

    #[inline(always)]
    fn prefetch(self, address: *const u16) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Pair {
        // SAFETY: `self` proves that the instruction exists.
        [unsafe { vdupq_n_f32(value) }; 2]
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Pair {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn lanes(self, v: Pair) -> [f32; LANES] {
        bytemuck::cast(v)
    }

    // The intrinsics for these conversions are newer than the minimum supported Rust.
    #[inline(always)]
    fn load_half(self, from: &[u16; LANES]) -> Pair {
        let halves: uint16x8_t = bytemuck::cast(*from);
        let (low, high);
        // SAFETY: base NEON instructions that only touch the named registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) halves, low = out(vreg) low, high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    fn halves(self, v: Pair) -> [u16; LANES] {
        let halves: uint16x8_t;
        // SAFETY: base NEON instructions that only touch the named registers.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                halves = out(vreg) halves, low = in(vreg) v[0], high = in(vreg) v[1],
                options(pure, nomem, nostack),
            );
        }
        bytemuck::cast(halves)
    }

    register_ops! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        max(a, b) => vmaxq_f32(a, b);
        shift_to_exponent(v) => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(v)));
    }
}
