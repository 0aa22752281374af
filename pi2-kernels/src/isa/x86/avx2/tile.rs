//! The integer product that long batches share: 32 lanes of unpacked 4-bit or 8-bit levels, 32 deep,
//! by two tokens. A lane needs no sum across lanes, and unpacking is paid once for all the tokens.

use core::arch::x86_64::*;

/// Steps through a tile, each four deep.
pub(in crate::isa::x86) const QUADS: usize = 8;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(in crate::isa::x86) struct Tile {
    /// For each step, the 32 lanes, with four stored levels side by side in each.
    pub levels: [[__m256i; 4]; QUADS],
    pub scales: [f32; 32],
}

// SAFETY: integers and floats alone.
unsafe impl bytemuck::Zeroable for Tile {}

impl Tile {
    /// For whole bytes, whose products would overflow 16 bits: a tile for each half of the lanes, with
    /// their low nibbles and then their high ones. Both have all the scales.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub(super) fn split(&self) -> [Self; 2] {
        let mut halves = [Self { levels: [[_mm256_setzero_si256(); 4]; QUADS], ..*self }; 2];
        for (half, tile) in halves.iter_mut().enumerate() {
            for (to, from) in tile.levels.iter_mut().zip(&self.levels) {
                ((to[0], to[2]), (to[1], to[3])) =
                    (nibbles(from[2 * half]), nibbles(from[2 * half + 1]));
            }
        }
        halves
    }

    /// The 16-bit sums of each vector for two tokens.
    ///
    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn dots(&self, four: &impl Fn(usize, usize) -> i32) -> [[__m256i; 4]; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            let factors = |quad| [four(0, quad), four(1, quad)];
            let mut dots = [[_mm256_setzero_si256(); 4]; 2];
            for (dots, factors) in dots.iter_mut().zip(factors(0)) {
                for (dot, &levels) in dots.iter_mut().zip(&self.levels[0]) {
                    *dot = _mm256_maddubs_epi16(levels, _mm256_set1_epi32(factors));
                }
            }
            // Written out, because the compiler will not unroll around inline assembly.
            macro_rules! steps {
                ($($quad:literal)*) => {$(self.step::<$quad>(factors($quad), &mut dots);)*};
            }
            steps!(1 2 3 4 5 6 7);
            dots
        }
    }

    /// Adds a step's products. Left to itself, the compiler finishes one token before it starts the other,
    /// and spills all the levels.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn step<const QUAD: usize>(&self, [a, b]: [i32; 2], [first, second]: &mut [[__m256i; 4]; 2]) {
        const { assert!(QUAD < QUADS) };
        macro_rules! vectors {
            ($($index:literal $first:ident $second:ident)*) => {
                core::arch::asm!(
                    $(
                        concat!("vmovdqa {w}, [{levels} + {offset} + 32 * ", $index, "]"),
                        "vpmaddubsw {products}, {w}, {a}",
                        "vpmaddubsw {w}, {w}, {b}",
                        concat!("vpaddw {", stringify!($first), "}, {", stringify!($first), "}, {products}"),
                        concat!("vpaddw {", stringify!($second), "}, {", stringify!($second), "}, {w}"),
                    )*
                    $($first = inout(ymm_reg) first[$index], $second = inout(ymm_reg) second[$index],)*
                    levels = in(reg) self.levels.as_ptr(),
                    offset = const QUAD * size_of::<[__m256i; 4]>(),
                    a = in(ymm_reg) _mm256_set1_epi32(a),
                    b = in(ymm_reg) _mm256_set1_epi32(b),
                    w = out(ymm_reg) _,
                    products = out(ymm_reg) _,
                    options(pure, readonly, nostack, preserves_flags),
                )
            };
        }
        // SAFETY: AVX2 instructions, which read only this step's four vectors.
        unsafe { vectors!(0 a0 b0 1 a1 b1 2 a2 b2 3 a3 b3) }
    }
}

/// Each lane's sum for two tokens, whose four factors for a step `four` gives. The `tiles` are one of 4-bit
/// levels, or a [split](Tile::split) one.
///
/// It must be inlined, or each step calls `four`, which makes a batch a third slower.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub(super) unsafe fn multiply<const NIBBLES: usize>(
    tiles: &[Tile; NIBBLES],
    four: impl Fn(usize, usize) -> i32,
) -> [[__m256; 4]; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let (one, sixteen) = (_mm256_set1_epi16(1), _mm256_set1_epi16(16));
        let mut sums = [[_mm256_setzero_ps(); 4]; 2];
        let first = tiles[0].dots(&four);
        if NIBBLES == 1 {
            for (sum, &dot) in sums.as_flattened_mut().iter_mut().zip(first.as_flattened()) {
                *sum = _mm256_cvtepi32_ps(_mm256_madd_epi16(dot, one));
            }
            return sums;
        }
        for (half, dots) in [first, tiles[NIBBLES - 1].dots(&four)].iter().enumerate() {
            for (sums, dots) in sums.iter_mut().zip(dots) {
                for part in 0..2 {
                    let low = _mm256_madd_epi16(dots[part], one);
                    let whole = _mm256_add_epi32(low, _mm256_madd_epi16(dots[part + 2], sixteen));
                    sums[2 * half + part] = _mm256_cvtepi32_ps(whole);
                }
            }
        }
        sums
    }
}

/// The low and the high nibble of each byte.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn nibbles(packed: __m256i) -> (__m256i, __m256i) {
    let mask = _mm256_set1_epi8(15);
    (_mm256_and_si256(packed, mask), _mm256_and_si256(_mm256_srli_epi16::<4>(packed), mask))
}

/// Transposes eight vectors of eight words.
#[inline]
#[target_feature(enable = "avx2")]
pub(in crate::isa::x86) fn transpose(rows: [__m256i; 8]) -> [__m256i; 8] {
    let halves = |a, b, c, d| {
        let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
        let (ba, dc) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
        [
            _mm256_unpacklo_epi64(ab, cd),
            _mm256_unpackhi_epi64(ab, cd),
            _mm256_unpacklo_epi64(ba, dc),
            _mm256_unpackhi_epi64(ba, dc),
        ]
    };
    let [a, b, c, d, e, f, g, h] = rows;
    let (top, bottom) = (halves(a, b, c, d), halves(e, f, g, h));
    let mut columns = rows;
    for index in 0..4 {
        columns[index] = _mm256_permute2x128_si256::<0x20>(top[index], bottom[index]);
        columns[index + 4] = _mm256_permute2x128_si256::<0x31>(top[index], bottom[index]);
    }
    columns
}
