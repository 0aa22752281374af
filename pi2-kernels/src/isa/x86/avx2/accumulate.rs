//! Weighted sums of rows, two rows to each 16-bit multiply.

use core::arch::x86_64::*;
use core::array::from_fn;
use core::mem::MaybeUninit;
use core::ops::Range;

use bytemuck::cast;

use super::coarse::{self, Coarse};
use super::{prefetch, raise_peak, scales_for, splat_scale, two_blocks};
use crate::format::{BLOCK, GROUP_WIDTH, LANES, block_bytes};
use crate::rows::{RUN, Rows};

/// Groups by which the prefetch leads in each row.
const LEAD: usize = 2;

/// The inner loop over a whole group, which wider vectors replace.
pub(in crate::isa::x86) trait Adder {
    /// Whether it takes factors of eight bits, and not sixteen.
    const COARSE: bool = false;

    /// Adds the group to `out`.
    ///
    /// # Safety
    /// The processor has the instructions, and each row has a whole group at the offset.
    unsafe fn add<const BITS: usize, const STREAM: bool>(
        group: &Group,
        cursor: &mut Cursor<STREAM>,
        out: &mut [f32; GROUP_WIDTH],
    );
}

/// One group of each row, with the weights and scales rounded to factors.
pub(in crate::isa::x86) struct Group<'a> {
    pub rows: &'a [[*const u8; 2]],
    pub factors: &'a [Factors],
    /// Where the group starts, and how far beyond it to prefetch.
    pub offset: usize,
    pub lead: usize,
    /// For each block, what a factor of one is worth, and what the bias of 4-bit levels adds to a sum.
    pub scales: [f32; LANES],
    pub biases: [i32; LANES],
}

struct Avx2;

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn accumulate<const BITS: usize>(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    out: &mut [f32],
) {
    // SAFETY: the caller's promises.
    unsafe { accumulate_by::<Avx2, BITS>(rows, weights, blocks, out) }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn accumulate_coarse(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    out: &mut [f32],
) {
    // SAFETY: the caller's promises.
    unsafe { sum::<Coarse, 4, false>(rows, weights, blocks, Cursor(core::ptr::null()), out) };
}

/// # Safety
/// As for [`accumulate`], with the instructions of `A`.
#[inline(always)]
pub(in crate::isa::x86) unsafe fn accumulate_by<A: Adder, const BITS: usize>(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    out: &mut [f32],
) {
    // SAFETY: the caller's promises.
    unsafe {
        match rows.stream() {
            Some(start) => sum::<A, BITS, true>(rows, weights, blocks, Cursor(start), out),
            None => sum::<A, BITS, false>(rows, weights, blocks, Cursor(core::ptr::null()), out),
        }
    }
}

/// How far a [stream](Rows::stream) has been prefetched. Unless `ON`, there is none and this does nothing.
pub(in crate::isa::x86) struct Cursor<const ON: bool>(*const u8);

impl<const ON: bool> Cursor<ON> {
    /// Moves on by at most a cache line.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn advance(&mut self, bytes: usize) {
        if ON {
            prefetch(self.0, 1);
            self.0 = self.0.wrapping_add(bytes);
        }
    }
}

/// # Safety
/// As for [`accumulate_by`].
#[inline(always)]
unsafe fn sum<A: Adder, const BITS: usize, const STREAM: bool>(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    mut cursor: Cursor<STREAM>,
    out: &mut [f32],
) {
    let size = block_bytes(BITS);
    // An odd row is paired with itself, at a factor of zero.
    let (mut even, starts) = ([core::ptr::null(); RUN], rows.starts());
    let pairs = match starts.as_chunks::<2>() {
        (_, &[last]) => {
            even[..starts.len()].copy_from_slice(starts);
            even[starts.len()] = last;
            even[..=starts.len()].as_chunks().0
        }
        (pairs, _) => pairs,
    };
    let (groups, alone) = out.as_chunks_mut::<GROUP_WIDTH>();
    let mut offset = blocks.start * size;
    for &row in rows.starts().iter().filter(|_| !STREAM) {
        // SAFETY: the caller has the instructions.
        unsafe { prefetch(row.wrapping_add(offset), LEAD * LANES * size) };
    }
    for out in groups {
        // Beyond a row's end lies a neuron that may not be wanted.
        let lead = Some(LEAD * LANES * size).filter(|lead| offset + lead < rows.format().bytes());
        let at = (offset, lead.unwrap_or(0));
        // SAFETY: `blocks` starts at a group and lies within the rows, so this is a whole group.
        unsafe { group::<A, BITS, STREAM>(pairs, weights, at, &mut cursor, out) };
        offset += LANES * size;
    }
    let paired = if BITS == 4 { alone.len() / (2 * BLOCK) * 2 * BLOCK } else { 0 };
    let (paired, alone) = alone.split_at_mut(paired);
    for out in paired.as_chunks_mut().0 {
        // SAFETY: `blocks` ends inside a group only at the end of the rows, where blocks stand alone.
        unsafe { two_alone(rows.starts(), weights, offset, &mut cursor, out) };
        offset += 2 * size;
    }
    for out in alone.as_chunks_mut().0 {
        // SAFETY: as above.
        unsafe { block::<BITS, STREAM>(rows.starts(), weights, offset, &mut cursor, out) };
        offset += size;
    }
}

/// Two rows' factors side by side in 16 bits: for blocks 0, 1, 4 and 5, then 2, 3, 6 and 7, each
/// twice. That is the order that unpacking leaves.
type Factors = [__m256i; 2];

/// # Safety
/// Each row has a whole group at `offset`, and there are 1 to [`RUN`] weights: one for each row,
/// but for a last row that repeats.
#[inline(always)]
unsafe fn group<A: Adder, const BITS: usize, const STREAM: bool>(
    rows: &[[*const u8; 2]],
    weights: &[f32],
    (offset, lead): (usize, usize),
    cursor: &mut Cursor<STREAM>,
    out: &mut [f32; GROUP_WIDTH],
) {
    // SAFETY: the caller's promises, and its instructions. A group starts with its eight scales.
    // A product is written for each row and one more, and then factors for each pair.
    unsafe {
        let mut products = [MaybeUninit::uninit(); RUN + 1];
        let mut peak = _mm256_setzero_ps();
        for ((&row, &weight), product) in rows.as_flattened().iter().zip(weights).zip(&mut products)
        {
            let scales = _mm256_cvtph_ps(_mm_loadu_si128(row.add(offset).cast()));
            peak = raise_peak(peak, *product.write(_mm256_mul_ps(scales, _mm256_set1_ps(weight))));
        }
        products[weights.len()].write(_mm256_setzero_ps());
        let (scales, inverse) = scales_for(peak, if A::COARSE { 127.0 } else { 32767.0 });

        let mut factors = [MaybeUninit::uninit(); RUN / 2];
        let mut total = _mm256_setzero_si256();
        let factors = &mut factors[..rows.len()];
        for ([a, b], factors) in products.as_chunks::<2>().0.iter().zip(&mut *factors) {
            let both = round_pair([a.assume_init(), b.assume_init()], inverse, &mut total);
            let both = if A::COARSE { coarse::narrow(both) } else { both };
            cursor.advance(4 * LANES);
            factors.write([_mm256_unpacklo_epi32(both, both), _mm256_unpackhi_epi32(both, both)]);
        }
        let (factors, biases) = (factors.assume_init_ref(), cast(_mm256_slli_epi32::<3>(total)));
        let group = Group { rows, factors, offset, lead, scales: cast(scales), biases };
        A::add::<BITS, STREAM>(&group, cursor, out);
    }
}

impl Adder for Avx2 {
    #[inline(always)]
    unsafe fn add<const BITS: usize, const STREAM: bool>(
        group: &Group,
        cursor: &mut Cursor<STREAM>,
        out: &mut [f32; GROUP_WIDTH],
    ) {
        // SAFETY: the caller's promises. A group has `BITS` vectors of levels.
        unsafe {
            for vector in (0..BITS).step_by(2) {
                let left = column::<BITS, STREAM>(group, vector, cursor);
                let right = column::<BITS, STREAM>(group, vector + 1, cursor);
                for plane in 0..8 / BITS {
                    for lane in 0..4 {
                        let (left, right) = (left[plane][lane], right[plane][lane]);
                        let low = _mm256_permute2x128_si256::<0x20>(left, right);
                        let high = _mm256_permute2x128_si256::<0x31>(left, right);
                        for (lane, mut sums) in [(lane, low), (lane + 4, high)] {
                            if BITS == 4 {
                                sums =
                                    _mm256_sub_epi32(sums, _mm256_set1_epi32(group.biases[lane]));
                            }
                            let out =
                                &mut out.as_chunks_mut::<8>().0[4 * lane + 2 * plane + vector / 2];
                            let scale = _mm256_set1_ps(group.scales[lane]);
                            *out =
                                cast(_mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), scale, cast(*out)));
                        }
                    }
                }
            }
        }
    }
}

/// Sums one vector of every pair. Entry `[plane][lane]` has four neighbouring outputs of block
/// `lane` in its low half, and of block `lane + 4` in its high half.
///
/// # Safety
/// The rows' groups at `offset` have such a vector.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn column<const BITS: usize, const STREAM: bool>(
    &Group { rows, factors, offset, lead, .. }: &Group,
    vector: usize,
    cursor: &mut Cursor<STREAM>,
) -> [[__m256i; 4]; 2] {
    let mut sums = [[_mm256_setzero_si256(); 4]; 2];
    // Each column prefetches its own share of a later group, which keeps the requests even.
    let share = LANES * block_bytes(BITS) / BITS;
    let levels = offset + 2 * LANES;
    let (ahead, at) = (levels + lead + share * vector, levels + 32 * vector);
    for (rows, &factors) in rows.iter().zip(factors) {
        cursor.advance(64);
        let [a, b] = rows.map(|row| {
            if !STREAM {
                prefetch(row.wrapping_add(ahead), share);
            }
            // SAFETY: the caller's promise.
            unsafe { _mm256_loadu_si256(row.add(at).cast()) }
        });
        add_pair::<BITS>(&mut sums, [a, b], factors);
    }
    outputs::<BITS>(sums)
}

/// Two rows' factors rounded to 16 bits, side by side in each lane. They are also added to `total`.
#[inline]
#[target_feature(enable = "avx2")]
fn round_pair([a, b]: [__m256; 2], inverse: __m256, total: &mut __m256i) -> __m256i {
    let a = _mm256_cvtps_epi32(_mm256_mul_ps(a, inverse));
    let b = _mm256_cvtps_epi32(_mm256_mul_ps(b, inverse));
    *total = _mm256_add_epi32(*total, _mm256_add_epi32(a, b));
    _mm256_blend_epi16::<0xAA>(a, _mm256_slli_epi32::<16>(b))
}

/// Adds a vector of each of two rows, times the factors for its low and its high eight bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn add_pair<const BITS: usize>(
    sums: &mut [[__m256i; 4]; 2],
    [a, b]: [__m256i; 2],
    factors: [__m256i; 2],
) {
    let halves = [_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)];
    for ((words, factors), sums) in halves.into_iter().zip(factors).zip(sums) {
        for (sum, part) in sums.iter_mut().zip(parts::<BITS>(words)).take(16 / BITS) {
            *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(part, factors));
        }
    }
}

/// For each plane, the sums of [`add_pair`] in the order of the bytes, four to each half of a vector.
#[inline]
#[target_feature(enable = "avx2")]
fn outputs<const BITS: usize>([a, b]: [[__m256i; 4]; 2]) -> [[__m256i; 4]; 2] {
    let (a, b) = (separate::<BITS>(a), separate::<BITS>(b));
    from_fn(|plane| {
        let ([a0, a1], [b0, b1]) = (a[plane], b[plane]);
        [
            _mm256_unpacklo_epi32(a0, a1),
            _mm256_unpackhi_epi32(a0, a1),
            _mm256_unpacklo_epi32(b0, b1),
            _mm256_unpackhi_epi32(b0, b1),
        ]
    })
}

/// The levels in each 16-bit word. To save instructions, some nibbles come out shifted or mixed with
/// a neighbour, which [`separate`] undoes once for the whole sum.
#[inline]
#[target_feature(enable = "avx2")]
fn parts<const BITS: usize>(words: __m256i) -> [__m256i; 4] {
    if BITS == 8 {
        let high = _mm256_srai_epi16::<8>(words);
        return [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(words)), high, words, words];
    }
    [
        _mm256_and_si256(words, _mm256_set1_epi16(0x0F)),
        _mm256_and_si256(words, _mm256_set1_epi16(0xF0)),
        _mm256_srli_epi16::<8>(words),
        _mm256_srli_epi16::<12>(words),
    ]
}

/// The sums of each word's low and high byte, for each plane.
#[inline]
#[target_feature(enable = "avx2")]
fn separate<const BITS: usize>([a, b, c, d]: [__m256i; 4]) -> [[__m256i; 2]; 2] {
    if BITS == 8 {
        return [[a, b]; 2];
    }
    [[a, _mm256_sub_epi32(c, _mm256_slli_epi32::<4>(d))], [_mm256_srai_epi32::<4>(b), d]]
}

/// Two 4-bit blocks outside any group, each in one half of the vectors.
///
/// # Safety
/// Each row has two such blocks at `offset`, and there are as many weights as rows: 1 to [`RUN`].
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn two_alone<const STREAM: bool>(
    rows: &[*const u8],
    weights: &[f32],
    offset: usize,
    cursor: &mut Cursor<STREAM>,
    out: &mut [f32; 2 * BLOCK],
) {
    let mut loaded = [MaybeUninit::uninit(); RUN + 1];
    let mut peak = _mm256_setzero_ps();
    for ((&row, &weight), loaded) in rows.iter().zip(weights).zip(&mut loaded) {
        cursor.advance(2 * block_bytes(4));
        // SAFETY: the caller's promise.
        let (levels, scales) = unsafe { two_blocks(row.add(offset)) };
        let factors = _mm256_mul_ps(scales, _mm256_set1_ps(weight));
        peak = raise_peak(peak, loaded.write((levels, factors)).1);
    }
    loaded[rows.len()].write((_mm256_setzero_si256(), _mm256_setzero_ps()));
    // SAFETY: one was written for each row, and one more.
    let pairs = unsafe { loaded[..=rows.len()].assume_init_ref() }.as_chunks().0;
    let (scales, inverse) = scales_for(peak, 32767.0);

    let (mut sums, mut total) = ([[_mm256_setzero_si256(); 4]; 2], _mm256_setzero_si256());
    for &[(a, a_factors), (b, b_factors)] in pairs {
        let both = round_pair([a_factors, b_factors], inverse, &mut total);
        add_pair::<4>(&mut sums, [a, b], [both; 2]);
    }
    let biases = _mm256_slli_epi32::<3>(total);
    let out = out.as_chunks_mut::<4>().0;
    for (plane, quarters) in outputs::<4>(sums).into_iter().enumerate() {
        for (quarter, sums) in quarters.into_iter().enumerate() {
            let values = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(sums, biases)), scales);
            for (block, values) in cast::<_, [__m128; 2]>(values).into_iter().enumerate() {
                let out = &mut out[8 * block + 4 * plane + quarter];
                *out = cast(_mm_add_ps(cast(*out), values));
            }
        }
    }
}

/// One block outside any group, in floating point.
///
/// # Safety
/// Each row has such a block at `offset`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn block<const BITS: usize, const STREAM: bool>(
    rows: &[*const u8],
    weights: &[f32],
    offset: usize,
    cursor: &mut Cursor<STREAM>,
    out: &mut [f32; BLOCK],
) {
    let mut sums: [__m256; 4] = cast(*out);
    for (&row, &weight) in rows.iter().zip(weights) {
        // SAFETY: the block is its scale and `4 * BITS` bytes of levels.
        let (scale, levels) = unsafe {
            let eight = |index: usize| _mm_loadl_epi64(row.add(offset + 2 + 8 * index).cast());
            let levels: [__m256i; 4] = from_fn(|index| match (BITS, index) {
                (8, _) => _mm256_cvtepi8_epi32(eight(index)),
                (_, 0 | 1) => {
                    _mm256_and_si256(_mm256_cvtepu8_epi32(eight(index)), _mm256_set1_epi32(15))
                }
                _ => _mm256_srli_epi32::<4>(_mm256_cvtepu8_epi32(eight(index - 2))),
            });
            (splat_scale(row.add(offset)), levels)
        };
        cursor.advance(block_bytes(BITS));
        let factor = _mm256_mul_ps(scale, _mm256_set1_ps(weight));
        let bias = _mm256_set1_epi32(if BITS == 4 { 8 } else { 0 });
        for (sum, levels) in sums.iter_mut().zip(levels) {
            *sum =
                _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(levels, bias)), factor, *sum);
        }
    }
    *out = cast(sums);
}
