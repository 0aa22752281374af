//! Rows times inputs. A group's eight blocks each keep to one 32-bit lane, so their sums and
//! scales meet in one vector, and the only sum across lanes comes at the end of a row.

use core::arch::x86_64::*;
use core::array::from_fn;

use bytemuck::cast;

use super::tile::nibbles;
use super::{bias_ratio, prefetch, splat_scale, two_blocks};
use crate::format::{BLOCK, LANES, RowFormat, block_bytes};
use crate::input::{Input, InputGroup};
use crate::output::Cells;
use crate::rows::{Rows, STREAMS};

/// Tokens that share each unpacking of a row.
const TOKENS: usize = 4;
/// A row of up to this many groups is too short to prefetch itself.
const SHORT: usize = 4;

/// The inner step, which wider vectors replace.
pub(in crate::isa::x86) trait Multiplier {
    /// Groups by which the prefetch leads in each of the rows that are read side by side.
    const LEAD: usize;

    /// Each block's product with each token, before the weights' scales.
    ///
    /// # Safety
    /// The processor has the instructions, and a whole group's levels start at `levels`.
    unsafe fn multiply<const BITS: usize, const T: usize>(
        levels: *const u8,
        x: [&InputGroup; T],
    ) -> [__m256; T];
}

struct Avx2;

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn gemv<const BITS: usize>(rows: Rows, x: &[InputGroup], out: &mut [f32]) {
    // SAFETY: the caller's promises.
    unsafe { gemv_by::<Avx2, BITS>(rows, x, out) }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn gemm<const BITS: usize>(rows: Rows, x: Input, out: Cells) {
    // SAFETY: the caller's promises.
    unsafe { gemm_by::<Avx2, BITS>(rows, x, out) }
}

/// # Safety
/// As for [`gemv`], with the instructions of `M`.
#[inline(always)]
pub(in crate::isa::x86) unsafe fn gemv_by<M: Multiplier, const BITS: usize>(
    rows: Rows,
    x: &[InputGroup],
    out: &mut [f32],
) {
    let (format, x) = (rows.format(), [x.as_ptr()]);
    // A long row prefetches itself until it nears its end.
    let own = format.groups().saturating_sub(M::LEAD);
    let ahead = if format.groups() > SHORT { rows.successors() } else { rows.ahead() };
    let (fours, rest) = out.as_chunks_mut::<STREAMS>();
    let (starts, last) = rows.starts().as_chunks();
    for ((&starts, &ahead), out) in starts.iter().zip(ahead.as_chunks().0).zip(fours) {
        // SAFETY: rows of this format, and one token as wide.
        unsafe {
            let sums = dot::<M, BITS, STREAMS, 1, true>(format, starts, (own, ahead), x);
            *out = cast(reduce([sums[0][0], sums[1][0], sums[2][0], sums[3][0]]));
        }
    }
    for ((&row, &ahead), out) in last.iter().zip(ahead.as_chunks::<STREAMS>().1).zip(rest) {
        // SAFETY: as above.
        unsafe {
            let [[sums]] = dot::<M, BITS, 1, 1, true>(format, [row], (own, [ahead]), x);
            *out = cast::<_, [f32; 4]>(reduce([sums; 4]))[0];
        }
    }
}

/// [`gemv_by`] for rows that come with a [stream](Rows::stream), which it prefetches strictly in order.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(in crate::isa::x86) unsafe fn gemv_in_order<M: Multiplier, const BITS: usize>(
    rows: Rows,
    x: &[InputGroup],
    out: &mut [f32],
) {
    let (format, x) = (rows.format(), [x.as_ptr()]);
    let fours = rows.starts().chunks(4).zip(rows.ahead().chunks(4));
    for ((starts, ahead), out) in fours.zip(out.chunks_mut(4)) {
        // SAFETY: rows of this format, and one token as wide.
        unsafe {
            let mut sums = [_mm256_setzero_ps(); 4];
            for ((sums, &row), &ahead) in sums.iter_mut().zip(starts).zip(ahead) {
                [[*sums]] = dot::<M, BITS, 1, 1, true>(format, [row], (0, [ahead]), x);
            }
            let products: [f32; 4] = cast(reduce(sums));
            match out.as_mut_array() {
                Some(out) => *out = products,
                None => out.iter_mut().zip(products).for_each(|(out, product)| *out = product),
            }
        }
    }
}

/// # Safety
/// As for [`gemm`], with the instructions of `M`.
#[inline(always)]
pub(in crate::isa::x86) unsafe fn gemm_by<M: Multiplier, const BITS: usize>(
    rows: Rows,
    x: Input,
    out: Cells,
) {
    for (index, x) in x.chunks(TOKENS).enumerate() {
        let out = out.skip_tokens(index * TOKENS);
        // SAFETY: each call takes exactly the tokens of `x`, whose cells start at `out`.
        unsafe {
            match (x.tokens(), index) {
                (1, _) => tile::<M, BITS, 1, true>(rows, x, out),
                (2, _) => tile::<M, BITS, 2, true>(rows, x, out),
                (3, _) => tile::<M, BITS, 3, true>(rows, x, out),
                // Only the first pass finds the rows in RAM.
                (_, 0) => tile::<M, BITS, TOKENS, true>(rows, x, out),
                _ => tile::<M, BITS, TOKENS, false>(rows, x, out),
            }
        }
    }
}

/// # Safety
/// `x` has `T` tokens as wide as the rows, and `out` a cell for each token and row.
#[inline(always)]
unsafe fn tile<M: Multiplier, const BITS: usize, const T: usize, const PREFETCH: bool>(
    rows: Rows,
    x: Input,
    out: Cells,
) {
    let tokens = from_fn(|token| x.groups()[token * x.stride()..].as_ptr());
    for (index, (&row, &ahead)) in rows.starts().iter().zip(rows.ahead()).enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let [sums] = dot::<M, BITS, 1, T, PREFETCH>(rows.format(), [row], (0, [ahead]), tokens);
            let products: [f32; 4] = cast(reduce(from_fn(|token| sums[token % T])));
            if out.token_stride == 1 {
                out.at(0, index).copy_from_nonoverlapping(products.as_ptr(), T);
            } else {
                (0..T).for_each(|token| out.at(token, index).write(products[token]));
            }
        }
    }
}

/// For each row and token, eight sums that add up to their product. The first `own` groups prefetch
/// later ones of the same row, and the rest prefetch from `ahead`.
///
/// # Safety
/// The rows have `format`, of `BITS` bits, and each of `x` starts a token as wide.
#[inline(always)]
unsafe fn dot<
    M: Multiplier,
    const BITS: usize,
    const R: usize,
    const T: usize,
    const PREFETCH: bool,
>(
    format: RowFormat,
    rows: [*const u8; R],
    (own, ahead): (usize, [*const u8; R]),
    x: [*const InputGroup; T],
) -> [[__m256; T]; R] {
    // SAFETY: the callers have the instructions. The loops step through the rows' groups and then
    // their blocks, and through as many groups of each token.
    unsafe {
        let (size, groups) = (LANES * block_bytes(BITS), format.groups());
        let mut sums = [[_mm256_setzero_ps(); T]; R];
        for group in 0..own {
            for (row, sums) in rows.iter().zip(&mut sums) {
                prefetch(row.wrapping_add((group + M::LEAD) * size), size);
                add_group::<M, BITS, T>(row.add(group * size), x, group, sums);
            }
        }
        for group in own..groups {
            for ((row, ahead), sums) in rows.iter().zip(ahead).zip(&mut sums) {
                if PREFETCH {
                    prefetch(ahead.wrapping_add((group - own) * size), size);
                }
                add_group::<M, BITS, T>(row.add(group * size), x, group, sums);
            }
        }
        let alone = format.blocks() % LANES;
        let paired = if BITS == 4 { alone / 2 * 2 } else { 0 };
        for lane in (0..paired / 2).map(|pair| 2 * pair) {
            let offset = groups * size + lane * block_bytes(BITS);
            let x = x.map(|x| &*x.add(groups));
            for ((row, ahead), sums) in rows.iter().zip(ahead).zip(&mut sums) {
                if PREFETCH {
                    prefetch(ahead.wrapping_add(offset - own * size), 1);
                }
                add_two_blocks(row.add(offset), x, lane, sums);
            }
        }
        for lane in paired..alone {
            let offset = groups * size + lane * block_bytes(BITS);
            for ((row, ahead), sums) in rows.iter().zip(ahead).zip(&mut sums) {
                if PREFETCH {
                    prefetch(ahead.wrapping_add(offset - own * size), 1);
                }
                add_block::<BITS, T>(row.add(offset), x, (groups, lane), sums);
            }
        }
        sums
    }
}

/// # Safety
/// A whole group starts at `weights`, and each of `x` has a whole group number `group`.
#[inline(always)]
unsafe fn add_group<M: Multiplier, const BITS: usize, const T: usize>(
    weights: *const u8,
    x: [*const InputGroup; T],
    group: usize,
    sums: &mut [__m256; T],
) {
    // SAFETY: the caller's promise, and its instructions.
    unsafe {
        let values = M::multiply::<BITS, T>(weights.add(2 * LANES), x.map(|x| &*x.add(group)));
        let scales = _mm256_cvtph_ps(_mm_loadu_si128(weights.cast()));
        for (sum, values) in sums.iter_mut().zip(values) {
            *sum = _mm256_fmadd_ps(values, scales, *sum);
        }
    }
}

impl Multiplier for Avx2 {
    const LEAD: usize = 4;

    #[inline(always)]
    unsafe fn multiply<const BITS: usize, const T: usize>(
        levels: *const u8,
        x: [&InputGroup; T],
    ) -> [__m256; T] {
        // SAFETY: the caller's promises. A token's group has eight vectors of levels.
        unsafe {
            let mut dots = [_mm256_setzero_si256(); T];
            for step in 0..8 {
                // Steps go plane by plane within each loaded vector, to free its register early.
                let (vector, plane) = (step / (8 / BITS), step % (8 / BITS));
                let weights =
                    unpack::<BITS>(_mm256_loadu_si256(levels.add(32 * vector).cast()), plane);
                for (dot, x) in dots.iter_mut().zip(x) {
                    let x = *x.levels.as_ptr().cast::<__m256i>().add(plane * BITS + vector);
                    let products = multiply::<BITS>(weights, x);
                    *dot = if step == 0 { products } else { add::<BITS>(*dot, products) };
                }
            }
            let mut values = [_mm256_setzero_ps(); T];
            for ((value, dot), x) in values.iter_mut().zip(dots).zip(x) {
                *value = finish::<BITS>(dot, cast(x.scales), cast(x.offsets));
            }
            values
        }
    }
}

/// Each block takes half of the vector.
///
/// # Safety
/// Two 4-bit blocks that stand alone start at `blocks`, and `lane` is even and below [`LANES`].
#[inline(always)]
unsafe fn add_two_blocks<const T: usize>(
    blocks: *const u8,
    x: [&InputGroup; T],
    lane: usize,
    sums: &mut [__m256; T],
) {
    // SAFETY: the caller's promise, and its instructions.
    unsafe {
        let (packed, scales) = two_blocks(blocks);
        for (x, sum) in x.into_iter().zip(sums) {
            let levels = x.levels.as_ptr().add(BLOCK * lane).cast::<__m128i>();
            let (low, high) = nibbles(packed);
            let dots = _mm256_add_epi16(
                _mm256_maddubs_epi16(low, _mm256_loadu2_m128i(levels.add(2), levels)),
                _mm256_maddubs_epi16(high, _mm256_loadu2_m128i(levels.add(3), levels.add(1))),
            );
            let halves = |values: &[f32; LANES]| {
                let two = values.as_ptr().add(lane);
                _mm256_blend_ps::<0xF0>(_mm256_set1_ps(*two), _mm256_set1_ps(*two.add(1)))
            };
            // A block is spread over four lanes, which share its offset.
            let offsets = _mm256_mul_ps(halves(&x.offsets), _mm256_set1_ps(0.25));
            *sum = _mm256_fmadd_ps(finish::<4>(dots, halves(&x.scales), offsets), scales, *sum);
        }
    }
}

/// # Safety
/// A block that stands alone starts at `block`, and each of `x` has it at `lane` of `group`.
#[inline(always)]
unsafe fn add_block<const BITS: usize, const T: usize>(
    block: *const u8,
    x: [*const InputGroup; T],
    (group, lane): (usize, usize),
    sums: &mut [__m256; T],
) {
    // SAFETY: the caller's promise, and its instructions.
    unsafe {
        let (weights, scale) = (unpack_alone::<BITS>(block.add(2)), splat_scale(block));
        for token in 0..T {
            let x = &*x[token].add(group);
            let dots = multiply::<BITS>(weights, *x.levels.as_ptr().cast::<__m256i>().add(lane));
            // The block is spread over all the lanes, so only one takes its offset.
            let offset = _mm256_zextps128_ps256(_mm_set_ss(x.offsets[lane]));
            let values = finish::<BITS>(dots, _mm256_set1_ps(x.scales[lane]), offset);
            sums[token] = _mm256_fmadd_ps(values, scale, sums[token]);
        }
    }
}

/// The stored levels of one bit plane, a byte each.
#[inline]
#[target_feature(enable = "avx2")]
fn unpack<const BITS: usize>(packed: __m256i, plane: usize) -> __m256i {
    let shifted = _mm256_srl_epi16(packed, _mm_cvtsi32_si128((plane * BITS) as i32));
    _mm256_and_si256(shifted, _mm256_set1_epi8((u8::MAX >> (8 - BITS)) as i8))
}

/// The 32 stored levels of a block outside any group.
///
/// # Safety
/// `packed` points to them.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn unpack_alone<const BITS: usize>(packed: *const u8) -> __m256i {
    // SAFETY: each arm reads the `4 * BITS` bytes of the block.
    let (copies, shifts) = unsafe {
        match BITS {
            2 => (_mm256_set1_epi64x(packed.cast::<i64>().read_unaligned()), [0, 2, 4, 6]),
            4 => (_mm256_broadcastsi128_si256(_mm_loadu_si128(packed.cast())), [0, 0, 4, 4]),
            _ => return _mm256_loadu_si256(packed.cast()),
        }
    };
    unpack::<BITS>(_mm256_srlv_epi64(copies, cast::<[u64; 4], _>(shifts)), 0)
}

/// Sums of neighbouring products: in 16 bits for narrow weights, where the eight steps of a block
/// reach at most 16 × 15 × 127, and in 32 bits for 8-bit ones.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply<const BITS: usize>(weights: __m256i, x: __m256i) -> __m256i {
    if BITS < 8 {
        return _mm256_maddubs_epi16(weights, x);
    }
    // The first operand is unsigned, so the weights' signs move to the input.
    widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn add<const BITS: usize>(a: __m256i, b: __m256i) -> __m256i {
    if BITS < 8 { _mm256_add_epi16(a, b) } else { _mm256_add_epi32(a, b) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen(pairs: __m256i) -> __m256i {
    _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
}

/// Applies the input's scales and takes off the bias of the stored levels.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn finish<const BITS: usize>(dots: __m256i, scales: __m256, offsets: __m256) -> __m256 {
    let (dots, offsets) = match BITS {
        2 => (widen(dots), _mm256_mul_ps(offsets, _mm256_set1_ps(bias_ratio(2)))),
        4 => (widen(dots), offsets),
        _ => return _mm256_mul_ps(_mm256_cvtepi32_ps(dots), scales),
    };
    _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, offsets)
}

/// The sum of each vector's lanes, all in the same order.
#[inline]
#[target_feature(enable = "avx2")]
fn reduce([a, b, c, d]: [__m256; 4]) -> __m128 {
    let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xEE>(ab, cd));
    _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all))
}
