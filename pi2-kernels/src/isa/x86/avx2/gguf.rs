//! GGUF's rows as they lie, eight blocks at a time: blocks `i` and `i + 4` share a vector.

use core::arch::x86_64::*;
use core::array::from_fn;

use bytemuck::cast;

use super::{prefetch, raise_peak, scales_for};
use crate::format::{BLOCK, GROUP_WIDTH, LANES, block_bytes};
use crate::input::InputGroup;
use crate::isa::GgufOps;
use crate::rows::{RUN, Rows};

/// Groups by which the prefetch leads in each row of a weighted sum.
const LEAD: usize = 2;

pub(crate) const fn ops<const BITS: usize>() -> GgufOps {
    GgufOps { interleaved_input: true, gemv: gemv::<BITS>, accumulate: accumulate::<BITS> }
}

/// Transposes the blocks' words so that each block keeps to one lane, as in the input.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn gemv<const BITS: usize>(rows: Rows, x: &[InputGroup], out: &mut [f32]) {
    let (format, size) = (rows.format(), block_bytes(BITS));
    for ((&row, &ahead), out) in rows.starts().iter().zip(rows.ahead()).zip(out) {
        let mut sum = _mm256_setzero_ps();
        let (groups, rest) = x.split_at(format.groups());
        // SAFETY: the row has eight blocks for each whole group of the input, then those left over.
        unsafe {
            for (offset, x) in (0..).step_by(LANES * size).zip(groups) {
                prefetch(ahead.wrapping_add(offset), LANES * size);
                let values = dot_group::<BITS>(row.add(offset), x);
                sum = _mm256_fmadd_ps(values, scales::<BITS>(row.add(offset)), sum);
            }
            for lane in 0..format.blocks() % LANES {
                let offset = (groups.len() * LANES + lane) * size;
                prefetch(ahead.wrapping_add(offset), size);
                let (scale, levels) = block::<BITS>(row.add(offset));
                let x_levels = cast(rest[0].levels.as_chunks::<BLOCK>().0[lane]);
                let dots = _mm256_cvtepi32_ps(signed_dots(levels, x_levels));
                let scale = _mm256_mul_ps(scale, _mm256_set1_ps(rest[0].scales[lane]));
                sum = _mm256_fmadd_ps(dots, scale, sum);
            }
        }
        let [a, b, c, d] = cast::<_, [f32; 4]>(_mm_add_ps(
            _mm256_castps256_ps128(sum),
            _mm256_extractf128_ps::<1>(sum),
        ));
        *out = (a + c) + (b + d);
    }
}

/// The product of each of eight blocks with the input, but for the blocks' own scales.
///
/// # Safety
/// `blocks` starts eight blocks.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn dot_group<const BITS: usize>(blocks: *const u8, x: &InputGroup) -> __m256 {
    let levels: [__m256i; 8] = cast(x.levels);
    let mut dots = _mm256_setzero_si256();
    for half in 0..BITS / 4 {
        // SAFETY: the caller's promise.
        let [a, b, c, d] = from_fn(|pair| unsafe { load_pair::<BITS>(blocks, pair, half) });
        let (ab, cd) = (zip32(a, b), zip32(c, d));
        for word in 0..4 {
            let (ab, cd) = (ab[word / 2], cd[word / 2]);
            let packed = [_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)][word % 2];
            if BITS == 8 {
                dots = _mm256_add_epi32(dots, signed_dots(packed, levels[4 * half + word]));
                continue;
            }
            for (plane, nibbles) in [packed, _mm256_srli_epi16::<4>(packed)].into_iter().enumerate()
            {
                let weights = _mm256_and_si256(nibbles, _mm256_set1_epi8(15));
                let products = _mm256_maddubs_epi16(weights, levels[4 * plane + word]);
                dots = _mm256_add_epi16(dots, products);
            }
        }
    }
    if BITS == 8 {
        return _mm256_mul_ps(_mm256_cvtepi32_ps(dots), cast(x.scales));
    }
    let dots = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots, _mm256_set1_epi16(1)));
    _mm256_fmadd_ps(dots, cast(x.scales), cast(x.offsets))
}

/// Two rows to each 16-bit multiply, by factors rounded to 15 bits.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn accumulate<const BITS: usize>(rows: Rows, weights: &[f32], out: &mut [f32]) {
    let (rows, size) = (rows.starts(), block_bytes(BITS));
    rows.iter().for_each(|&row| prefetch(row, LEAD * LANES * size));
    // An odd row is paired with itself at a factor of zero.
    let pairs: [_; RUN / 2] = from_fn(|i| from_fn(|j| rows[(2 * i + j).min(rows.len() - 1)]));
    let pairs = &pairs[..rows.len().div_ceil(2)];
    let mut products = [_mm256_setzero_ps(); RUN];
    let mut factors = [_mm256_setzero_si256(); RUN / 2];
    let (groups, rest) = out.as_chunks_mut::<GROUP_WIDTH>();
    let mut offset = 0;
    for out in groups {
        let mut peak = _mm256_setzero_ps();
        for ((&row, &weight), product) in rows.iter().zip(weights).zip(&mut products) {
            // SAFETY: `out` is as wide as the rows, so they have these eight blocks.
            let scales = unsafe { scales::<BITS>(row.add(offset)) };
            *product = _mm256_mul_ps(scales, _mm256_set1_ps(weight));
            peak = raise_peak(peak, *product);
        }
        let (scales, inverse) = scales_for(peak, 32767.0);
        let mut total = _mm256_setzero_si256();
        for (both, products) in factors[..pairs.len()].iter_mut().zip(products.as_chunks::<2>().0) {
            let [a, b] =
                products.map(|product| _mm256_cvtps_epi32(_mm256_mul_ps(product, inverse)));
            total = _mm256_add_epi32(total, _mm256_add_epi32(a, b));
            *both = _mm256_blend_epi16::<0xAA>(a, _mm256_slli_epi32::<16>(b));
        }
        let biases = if BITS == 4 { _mm256_slli_epi32::<3>(total) } else { _mm256_setzero_si256() };
        for part in 0..BITS {
            let (block, half) = (part / (BITS / 4), part % (BITS / 4));
            // SAFETY: as above.
            let sums = unsafe { column::<BITS>(pairs, &factors, offset, part) };
            let (scale, bias) = (cast(pick(cast(scales), block)), pick(biases, block));
            for (index, sums) in sums.into_iter().take(16 / BITS).enumerate() {
                let [left, right] = sums.map(|sums| {
                    _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(sums, bias)), scale)
                });
                let low = _mm256_permute2f128_ps::<0x20>(left, right);
                let high = _mm256_permute2f128_ps::<0x31>(left, right);
                for (block, sums) in [(block, low), (block + 4, high)] {
                    let out = &mut out.as_chunks_mut::<8>().0[4 * block + 2 * half + index];
                    *out = cast(_mm256_add_ps(cast(*out), sums));
                }
            }
        }
        offset += LANES * size;
    }
    for out in rest.as_chunks_mut::<BLOCK>().0 {
        let mut sums: [__m256; 4] = cast(*out);
        for (&row, &weight) in rows.iter().zip(weights) {
            // SAFETY: `out` is as wide as the rows, so they have this block.
            let (scale, levels) = unsafe { block::<BITS>(row.add(offset)) };
            let factor = _mm256_mul_ps(scale, _mm256_set1_ps(weight));
            for (sum, eight) in sums.iter_mut().zip(cast::<_, [i64; 4]>(levels)) {
                let levels = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(eight)));
                *sum = _mm256_fmadd_ps(levels, factor, *sum);
            }
        }
        *out = cast(sums);
        offset += size;
    }
}

/// Sums part `part` of `BITS`: sixteen bytes of two blocks, down all the rows. Each entry is eight
/// neighbouring columns, as two vectors with one block in each half.
///
/// # Safety
/// The rows have eight blocks at `offset`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn column<const BITS: usize>(
    pairs: &[[*const u8; 2]],
    factors: &[__m256i],
    offset: usize,
    part: usize,
) -> [[__m256i; 2]; 4] {
    let (block, half) = (part / (BITS / 4), part % (BITS / 4));
    // Each part prefetches its own share of a later group, which keeps the requests even.
    let share = LANES * block_bytes(BITS) / BITS;
    let ahead = offset + share * (LEAD * BITS + part);
    let mut sums = [[_mm256_setzero_si256(); 4]; 2];
    for (rows, &factors) in pairs.iter().zip(factors) {
        let [a, b] = rows.map(|row| {
            prefetch(row.wrapping_add(ahead), share);
            // SAFETY: the caller's promise.
            unsafe { load_pair::<BITS>(row.add(offset), block, half) }
        });
        let factors = pick(factors, block);
        let words = [_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)];
        for (sums, words) in sums.iter_mut().zip(words) {
            // Some nibbles stay shifted or mixed with a neighbour, which is undone once, below.
            let parts = if BITS == 8 {
                let odd = _mm256_srai_epi16::<8>(words);
                [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(words)), odd, odd, odd]
            } else {
                let mask = |mask| _mm256_and_si256(words, _mm256_set1_epi16(mask));
                let odd = _mm256_srli_epi16::<8>(words);
                [mask(0x0F), odd, mask(0xF0), _mm256_srli_epi16::<12>(words)]
            };
            for (sum, part) in sums.iter_mut().zip(parts).take(16 / BITS) {
                *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(part, factors));
            }
        }
    }
    from_fn(|index| {
        let [even, odd, even_high, odd_high] = sums[index % 2];
        match (BITS, index / 2) {
            (8, _) => zip32(even, odd),
            (_, 0) => zip32(even, _mm256_sub_epi32(odd, _mm256_slli_epi32::<4>(odd_high))),
            _ => zip32(_mm256_srai_epi32::<4>(even_high), odd_high),
        }
    })
}

/// Lane `lane` of each half, all over that half.
#[inline]
#[target_feature(enable = "avx2")]
fn pick(lanes: __m256i, lane: usize) -> __m256i {
    cast(_mm256_permutevar_ps(cast(lanes), _mm256_set1_epi32(lane as i32)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn zip32(a: __m256i, b: __m256i) -> [__m256i; 2] {
    [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)]
}

/// Sums of four products. The multiply's first operand is unsigned, so signs move to the input.
#[inline]
#[target_feature(enable = "avx2")]
fn signed_dots(weights: __m256i, x: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
    _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
}

/// The first or second sixteen bytes of levels, of blocks `block` and `block + 4`.
///
/// # Safety
/// `blocks` starts eight blocks, `block` is below four and `half` below `BITS / 4`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load_pair<const BITS: usize>(blocks: *const u8, block: usize, half: usize) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe {
        let low = blocks.add(block * block_bytes(BITS) + 2 + 16 * half);
        _mm256_loadu2_m128i(low.add(4 * block_bytes(BITS)).cast(), low.cast())
    }
}

/// The scales of eight blocks. A block is two bytes longer than its levels, so a load at `i` times
/// the levels' length finds scale `i` already in word `i`.
///
/// # Safety
/// `blocks` starts eight blocks.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn scales<const BITS: usize>(blocks: *const u8) -> __m256 {
    let [a, b, c, d] = from_fn(|pair| {
        // SAFETY: the last load ends with the last scale.
        unsafe {
            let even = blocks.add(8 * BITS * pair);
            _mm256_loadu2_m128i(even.add(4 * BITS).cast(), even.cast())
        }
    });
    let (ab, cd) = (_mm256_blend_epi32::<0x22>(a, b), _mm256_blend_epi32::<0x88>(c, d));
    let all = _mm256_blend_epi32::<0xCC>(ab, cd);
    let (even, odd) = (_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all));
    _mm256_cvtph_ps(_mm_blend_epi16::<0xAA>(even, odd))
}

/// One block's scale in every lane, and its signed levels.
///
/// # Safety
/// `block` starts a block.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn block<const BITS: usize>(block: *const u8) -> (__m256, __m256i) {
    // SAFETY: the caller's promise.
    unsafe {
        let scale = super::splat_scale(block);
        if BITS == 8 {
            return (scale, _mm256_loadu_si256(block.add(2).cast()));
        }
        let packed = _mm_loadu_si128(block.add(2).cast());
        let planes = _mm256_set_m128i(_mm_srli_epi16::<4>(packed), packed);
        let stored = _mm256_and_si256(planes, _mm256_set1_epi8(15));
        (scale, _mm256_sub_epi8(stored, _mm256_set1_epi8(8)))
    }
}
