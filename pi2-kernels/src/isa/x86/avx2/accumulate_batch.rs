//! Weighted sums of 4-bit rows for many tokens.
//!
//! The rows' scales run along the output, so for each block of outputs they are folded into the
//! tokens' weights, and those are rounded to eight bits. What is left is an integer product, four
//! rows to a lane, as fast as a GEMM.

use core::arch::x86_64::*;
use core::array::from_fn;
use core::mem::MaybeUninit;
use core::ops::Range;

use bytemuck::{Zeroable, cast};

use super::tile::{QUADS, Tile, nibbles};
use super::{prefetch, raise_peak, scales_for};
use crate::format::{BLOCK, block_bytes};
use crate::isa::Batch;
use crate::output::Cells;
use crate::rows::{RUN, Rows};

/// Tokens whose weights are rounded together, one to a lane.
const TOKENS: usize = 8;

/// The weights of eight tokens for one [`Tile`], with its scales folded in.
struct Factors {
    /// For each four rows, each token's four factors.
    levels: [[i32; TOKENS]; QUADS],
    scales: [f32; TOKENS],
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn accumulate_batch(batch: Batch, blocks: Range<usize>, out: Cells) {
    let mut tiles = [Tile::zeroed(); Batch::RUNS];
    for (column, block) in (0..).step_by(BLOCK).zip(blocks) {
        for (&run, tile) in batch.runs.iter().zip(&mut tiles) {
            // SAFETY: `blocks` lies within the rows, and no run is empty.
            unsafe { transpose(run, block, tile) };
        }
        for first in (0..batch.tokens).step_by(TOKENS) {
            let tokens = TOKENS.min(batch.tokens - first);
            let mut sums = [[_mm256_setzero_ps(); 4]; TOKENS];
            let mut biases = _mm256_setzero_ps();
            for (index, (run, tile)) in batch.runs.iter().zip(&tiles).enumerate() {
                let weights =
                    batch.weights.as_ptr().wrapping_add(index * RUN * batch.stride + first);
                // SAFETY: each of the run's rows has eight weights to read from this token on.
                let factors = unsafe {
                    if run.len() == RUN {
                        fold(tile, weights, batch.stride, RUN, &mut biases)
                    } else {
                        fold(tile, weights, batch.stride, run.len(), &mut biases)
                    }
                };
                for (pair, sums) in
                    sums.as_chunks_mut().0[..tokens.div_ceil(2)].iter_mut().enumerate()
                {
                    multiply(tile, &factors, 2 * pair, sums);
                }
            }
            let biases: [f32; TOKENS] = cast(biases);
            for token in 0..tokens {
                let bias = _mm256_set1_ps(biases[token]);
                for (index, sum) in sums[token].into_iter().enumerate() {
                    // SAFETY: `out` has these columns for each token.
                    unsafe {
                        let out = out.at(first + token, column + 8 * index);
                        let sum = _mm256_sub_ps(sum, bias);
                        _mm256_storeu_ps(out, _mm256_add_ps(_mm256_loadu_ps(out), sum));
                    }
                }
            }
        }
    }
}

/// One block of a run of rows, with an output to a lane and a scale for each row.
///
/// # Safety
/// There is at least one row, and the rows have such a block.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(in crate::isa::x86) unsafe fn transpose(rows: Rows, block: usize, tile: &mut Tile) {
    let place = rows.format().place(block);
    let mut scales = [0u16; RUN];
    for (quad, levels) in tile.levels.iter_mut().enumerate() {
        let [a, b, c, d] = from_fn(|index| {
            // A short run repeats its last row, whose factors will be zero.
            let row = rows.starts()[(4 * quad + index).min(rows.len() - 1)];
            prefetch(row.wrapping_add((block + 12) * block_bytes(4)), 1);
            // SAFETY: the caller's promise.
            unsafe {
                scales[4 * quad + index] = row.add(place.scale).cast::<u16>().read_unaligned();
                let word = |step: usize| row.add(place.levels + step * place.step).cast::<i32>();
                cast::<[i32; 4], __m128i>(from_fn(|step| word(step).read_unaligned()))
            }
        });
        let halves = [
            (_mm_unpacklo_epi8(a, b), _mm_unpacklo_epi8(c, d)),
            (_mm_unpackhi_epi8(a, b), _mm_unpackhi_epi8(c, d)),
        ];
        for (index, (ab, cd)) in halves.into_iter().enumerate() {
            let packed = _mm256_set_m128i(_mm_unpackhi_epi16(ab, cd), _mm_unpacklo_epi16(ab, cd));
            (levels[index], levels[index + 2]) = nibbles(packed);
        }
    }
    tile.scales = cast(cast::<_, [__m128i; 4]>(scales).map(|scales| _mm256_cvtph_ps(scales)));
}

/// Rounds `weights × scales` for eight tokens, and adds what the levels' bias will contribute to
/// `biases`.
///
/// # Safety
/// Eight values can be read at `weights + row * stride` for each `row` below `rows`.
#[inline(always)]
unsafe fn fold(
    tile: &Tile,
    weights: *const f32,
    stride: usize,
    rows: usize,
    biases: &mut __m256,
) -> Factors {
    // SAFETY: the caller has the instructions, and promises the loads. Every product is written.
    unsafe {
        let mut products = [MaybeUninit::uninit(); RUN];
        let mut peaks = [_mm256_setzero_ps(); 4];
        for (quad, products) in products.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            for (index, (product, peak)) in products.iter_mut().zip(&mut peaks).enumerate() {
                let row = 4 * quad + index;
                let weights = if row < rows {
                    _mm256_loadu_ps(weights.add(row * stride))
                } else {
                    cast([0u32; 8])
                };
                let scale = _mm256_set1_ps(tile.scales[row]);
                *peak = raise_peak(*peak, *product.write(_mm256_mul_ps(weights, scale)));
            }
        }
        let products = products.assume_init_ref();
        let [a, b, c, d] = peaks;
        let (scales, inverse) = scales_for(raise_peak(raise_peak(a, b), raise_peak(c, d)), 127.0);
        let by_token = _mm256_broadcastsi128_si256(cast::<[u8; 16], _>(from_fn(|byte| {
            (byte % 4 * 4 + byte / 4) as u8
        })));
        let mut levels = [[0; TOKENS]; QUADS];
        let mut total = _mm256_setzero_si256();
        for quad in 0..QUADS {
            let mut four = [_mm256_setzero_si256(); 4];
            for row in 0..4 {
                four[row] = _mm256_cvtps_epi32(_mm256_mul_ps(products[4 * quad + row], inverse));
            }
            let [a, b, c, d] = four;
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let packed = _mm256_shuffle_epi8(packed, by_token);
            total = _mm256_add_epi16(total, _mm256_maddubs_epi16(_mm256_set1_epi8(1), packed));
            levels[quad] = cast(packed);
        }
        let total = _mm256_cvtepi32_ps(_mm256_madd_epi16(total, _mm256_set1_epi16(8)));
        *biases = _mm256_fmadd_ps(total, scales, *biases);
        Factors { levels, scales: cast(scales) }
    }
}

/// Adds the tile's product for tokens `first` and `first + 1` to `sums`.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply(tile: &Tile, factors: &Factors, first: usize, sums: &mut [[__m256; 4]; 2]) {
    let dots = tile.multiply(|token, quad| factors.levels[quad][(first + token) % TOKENS]);
    for (token, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
        let scale = _mm256_set1_ps(factors.scales[(first + token) % TOKENS]);
        for (sum, dot) in sums.iter_mut().zip(dots) {
            *sum = _mm256_fmadd_ps(dot, scale, *sum);
        }
    }
}
