//! The inner loop of a weighted sum: down the rows, through sixteen bytes of each.
//!
//! Dot products sum neighbouring bytes, so rows are interleaved first, and a 16-bit factor is
//! split into two 8-bit limbs whose sums meet once, at the end.

use core::arch::aarch64::*;
use core::array::from_fn;

use bytemuck::{Zeroable, cast};

use super::vector::{
    Bytes, Dot, Dotprod, I8mm, Ints, Neon, interleave, limbs, read, splat_lane, transpose, unpack,
    zip_words,
};

pub(crate) trait Column {
    /// Rows in each step.
    const ROWS: usize;
    /// A factor for each row of a step and each 32-bit word of its vector.
    type Factors: Copy;

    /// From [`ROWS`](Self::ROWS) vectors with the factors in the low 16 bits of their lanes.
    fn factors(rows: &[Ints]) -> Self::Factors;

    /// The factors of one word, for all four.
    fn spread(factors: &Self::Factors, word: usize) -> Self::Factors;

    /// Sums stored levels times factors. Entry `[plane][word]` has a lane for each byte of the word.
    ///
    /// # Safety
    /// The processor has the instructions, and sixteen bytes can be read at `offset` in each row.
    unsafe fn column<const BITS: usize>(
        rows: &[*const u8],
        offset: usize,
        factors: impl Iterator<Item = Self::Factors>,
    ) -> [[Ints; 4]; 2];
}

/// Widening 16-bit multiplies, which need neither limbs nor interleaving.
impl Column for Neon {
    const ROWS: usize = 4;
    type Factors = [[i16; 4]; 4];

    #[inline(always)]
    fn factors(rows: &[Ints]) -> Self::Factors {
        // SAFETY: plain NEON.
        from_fn(|row| cast(unsafe { vmovn_s32(rows[row]) }))
    }

    #[inline(always)]
    fn spread(factors: &Self::Factors, word: usize) -> Self::Factors {
        from_fn(|row| [factors[row][word % 4]; 4])
    }

    #[inline(always)]
    unsafe fn column<const BITS: usize>(
        rows: &[*const u8],
        offset: usize,
        factors: impl Iterator<Item = Self::Factors>,
    ) -> [[Ints; 4]; 2] {
        let mut sums = [[Ints::zeroed(); 4]; 2];
        for (rows, factors) in rows.as_chunks::<4>().0.iter().zip(factors) {
            for (&row, factors) in rows.iter().zip(factors) {
                // SAFETY: the caller's promise.
                unsafe {
                    let (packed, factors) = (read(row, offset), cast(factors));
                    for (plane, [a, b, c, d]) in sums.iter_mut().take(8 / BITS).enumerate() {
                        let levels = unpack::<BITS>(packed, plane);
                        let (low, high) = (vmovl_s8(vget_low_s8(levels)), vmovl_high_s8(levels));
                        *a = vmlal_lane_s16::<0>(*a, vget_low_s16(low), factors);
                        *b = vmlal_high_lane_s16::<1>(*b, low, factors);
                        *c = vmlal_lane_s16::<2>(*c, vget_low_s16(high), factors);
                        *d = vmlal_high_lane_s16::<3>(*d, high, factors);
                    }
                }
            }
        }
        sums
    }
}

impl Column for Dotprod {
    const ROWS: usize = 4;
    /// Low limbs, then high limbs: a lane for each word, with the four rows side by side.
    type Factors = [Bytes; 2];

    #[inline(always)]
    fn factors(rows: &[Ints]) -> Self::Factors {
        // SAFETY: plain NEON.
        unsafe {
            let [low, high] = limbs(from_fn(|row| rows[row]));
            // A low limb that reads as negative borrows from the high one.
            [low, vsubq_s8(high, cast(vcltzq_s8(low)))]
        }
    }

    #[inline(always)]
    fn spread(factors: &Self::Factors, word: usize) -> Self::Factors {
        // SAFETY: plain NEON.
        factors.map(|limbs| unsafe { splat_lane(limbs, word) })
    }

    #[inline(always)]
    unsafe fn column<const BITS: usize>(
        rows: &[*const u8],
        offset: usize,
        factors: impl Iterator<Item = Self::Factors>,
    ) -> [[Ints; 4]; 2] {
        let mut sums = [[[Ints::zeroed(); 2]; 4]; 2];
        // SAFETY: the caller's promise.
        unsafe {
            for (rows, factors) in rows.as_chunks::<4>().0.iter().zip(factors) {
                let words = interleave(rows.map(|row| read(row, offset)));
                for (word, packed) in words.into_iter().enumerate() {
                    for (plane, sums) in sums.iter_mut().take(8 / BITS).enumerate() {
                        let levels = unpack::<BITS>(packed, plane);
                        for (sum, limbs) in sums[word].iter_mut().zip(factors) {
                            *sum = Self::add_lane::<BITS>(*sum, levels, limbs, word);
                        }
                    }
                }
            }
            from_fn(|plane| sums[plane].map(|[low, high]| join_limbs(low, high)))
        }
    }
}

/// For 4-bit rows. One instruction takes eight rows and both limbs, and its unsigned operand lets
/// whole bytes stand in for the low nibbles.
impl Column for I8mm {
    const ROWS: usize = 8;
    /// For each word, the eight rows' low limbs and then their high limbs.
    type Factors = [Bytes; 4];

    #[inline(always)]
    fn factors(rows: &[Ints]) -> Self::Factors {
        let (first, second) = (Dotprod::factors(&rows[..4]), Dotprod::factors(&rows[4..]));
        // SAFETY: plain NEON.
        unsafe { transpose([first[0], second[0], first[1], second[1]]) }
    }

    #[inline(always)]
    fn spread(factors: &Self::Factors, word: usize) -> Self::Factors {
        [factors[word % 4]; 4]
    }

    #[inline(always)]
    unsafe fn column<const BITS: usize>(
        rows: &[*const u8],
        offset: usize,
        factors: impl Iterator<Item = Self::Factors>,
    ) -> [[Ints; 4]; 2] {
        const { assert!(BITS == 4) };
        let (mut bytes, mut nibbles) = ([[Ints::zeroed(); 2]; 4], [[Ints::zeroed(); 2]; 4]);
        // SAFETY: the caller's promise.
        unsafe {
            for (rows, factors) in rows.as_chunks::<8>().0.iter().zip(factors) {
                let first = interleave(from_fn(|row| read(rows[row], offset)));
                let second = interleave(from_fn(|row| read(rows[4 + row], offset)));
                for (word, limbs) in factors.into_iter().enumerate() {
                    for (pair, packed) in
                        zip_words(first[word], second[word]).into_iter().enumerate()
                    {
                        let high = unpack::<4>(packed, 1);
                        bytes[word][pair] = Self::mixed(bytes[word][pair], packed, limbs);
                        nibbles[word][pair] = Self::mixed(nibbles[word][pair], high, limbs);
                    }
                }
            }
            let join = |[a, b]: [Ints; 2]| join_limbs(vuzp1q_s32(a, b), vuzp2q_s32(a, b));
            let high = nibbles.map(join);
            [from_fn(|word| vsubq_s32(join(bytes[word]), vshlq_n_s32::<4>(high[word]))), high]
        }
    }
}

/// The sum by whole factors, from the sums by their limbs.
#[inline]
#[target_feature(enable = "neon")]
fn join_limbs(low: Ints, high: Ints) -> Ints {
    vaddq_s32(low, vshlq_n_s32::<8>(high))
}
