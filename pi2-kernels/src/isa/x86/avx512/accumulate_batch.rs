//! Weighted sums of 4-bit and 8-bit rows for many tokens, [as on AVX2](super::avx2::accumulate_batch).

use core::arch::x86_64::*;
use core::array::from_fn;
use core::ops::Range;

use bytemuck::{Zeroable, cast};

use super::avx2::accumulate_batch::transpose;
use super::avx2::tile::{QUADS, Tile};
use super::avx2::{bias_ratio, prefetch};
use super::tile::{self, TOKENS};
use crate::format::BLOCK;
use crate::input::SMALLEST_PEAK;
use crate::isa::Batch;
use crate::output::Cells;
use crate::rows::RUN;

/// Tokens whose weights are rounded together, one to a lane.
const FOLDED: usize = 16;

/// Their weights for one [`Tile`], with its scales folded in.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Factors {
    /// For each four rows, each token's four factors.
    levels: [[i32; FOLDED]; QUADS],
    scales: [f32; FOLDED],
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(crate) unsafe fn accumulate_batch<const NIBBLES: usize>(
    batch: Batch,
    blocks: Range<usize>,
    out: Cells,
) {
    let mut tiles = [Tile::zeroed(); Batch::RUNS];
    let mut factors =
        [Factors { levels: [[0; FOLDED]; QUADS], scales: [0.0; FOLDED] }; Batch::RUNS];
    let (tiles, factors) = (&mut tiles[..batch.runs.len()], &mut factors[..batch.runs.len()]);
    for (column, block) in (0..).step_by(BLOCK).zip(blocks) {
        for (&run, tile) in batch.runs.iter().zip(&mut *tiles) {
            // SAFETY: `blocks` lies within the rows, and no run is empty.
            unsafe { transpose::<NIBBLES>(run, block, tile) };
        }
        for first in (0..batch.tokens).step_by(FOLDED) {
            let tokens = FOLDED.min(batch.tokens - first);
            let weights = batch.weights.as_ptr().wrapping_add(first);
            let weights = |run: usize| Weights {
                start: weights.wrapping_add(run * RUN * batch.stride),
                stride: batch.stride,
                rows: batch.runs[run].len(),
                tokens: u16::MAX >> (FOLDED - tokens),
            };
            // Two passes, so that nothing waits for a division.
            let mut inverses = [_mm512_setzero_ps(); Batch::RUNS];
            for (run, (tile, factors)) in tiles.iter().zip(&mut *factors).enumerate() {
                // SAFETY: the batch has weights for these tokens and rows.
                inverses[run] = unsafe { choose_scales(tile, weights(run), factors) };
            }
            let mut biases = _mm512_setzero_ps();
            for (run, (tile, factors)) in tiles.iter().zip(&mut *factors).enumerate() {
                // SAFETY: as above.
                let bias = unsafe { round(tile, weights(run), inverses[run], factors) };
                biases = _mm512_fmadd_ps(bias, cast(factors.scales), biases);
            }
            let biases: [f32; FOLDED] = cast(biases);
            for few in (0..tokens).step_by(TOKENS) {
                (few..few + TOKENS).for_each(|token| {
                    prefetch(out.at(first + token, column).cast(), 4 * BLOCK + 1)
                });
                for (token, sums) in (few..tokens).zip(multiply(tiles, factors, few / TOKENS)) {
                    for (half, sum) in sums.into_iter().enumerate() {
                        let sum = _mm512_sub_ps(
                            sum,
                            _mm512_set1_ps(biases[token] * bias_ratio(4 * NIBBLES)),
                        );
                        let out = out.at(first + token, column + 16 * half);
                        // SAFETY: `out` has these columns for each token.
                        unsafe { _mm512_storeu_ps(out, _mm512_add_ps(_mm512_loadu_ps(out), sum)) };
                    }
                }
            }
        }
    }
}

/// Where a run's weights lie, for up to sixteen tokens.
#[derive(Clone, Copy)]
struct Weights {
    start: *const f32,
    stride: usize,
    rows: usize,
    tokens: __mmask16,
}

impl Weights {
    /// The weights of four rows times their scales, and zero beyond the run and the tokens.
    ///
    /// # Safety
    /// Those within can be read.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn folded(self, tile: &Tile, quad: usize) -> [__m512; 4] {
        let product = |row: usize, mask| {
            // SAFETY: the caller's promise.
            let weights =
                unsafe { _mm512_maskz_loadu_ps(mask, self.start.wrapping_add(row * self.stride)) };
            _mm512_mul_ps(weights, _mm512_set1_ps(tile.scales[row]))
        };
        let mut products = [_mm512_setzero_ps(); 4];
        if self.rows == RUN {
            (4 * quad..).zip(&mut products).for_each(|(row, it)| *it = product(row, self.tokens));
        } else {
            for (row, it) in (4 * quad..).zip(&mut products) {
                *it = product(row, if row < self.rows { self.tokens } else { 0 });
            }
        }
        products
    }
}

/// Sets each token's scale, and returns its inverse.
///
/// # Safety
/// As for [`Weights::folded`].
#[inline]
#[target_feature(enable = "avx512dq")]
unsafe fn choose_scales(tile: &Tile, weights: Weights, factors: &mut Factors) -> __m512 {
    // Comparing bits puts NaN above every number.
    let larger = |a, b| _mm512_max_epi32(cast(_mm512_abs_ps(a)), cast(_mm512_abs_ps(b)));
    let mut peak = _mm512_setzero_si512();
    for quad in 0..QUADS {
        // SAFETY: the caller's promise.
        let [a, b, c, d] = unsafe { weights.folded(tile, quad) };
        peak = _mm512_max_epi32(peak, _mm512_max_epi32(larger(a, b), larger(c, d)));
    }
    let (peak, top) = (cast(peak), _mm512_set1_ps(127.0));
    factors.scales = cast(_mm512_div_ps(peak, top));
    _mm512_maskz_div_ps(
        _mm512_cmp_ps_mask::<_CMP_GT_OQ>(peak, _mm512_set1_ps(SMALLEST_PEAK)),
        top,
        peak,
    )
}

/// Sets the levels, and returns what a bias of 8 in the tile's will add to each token's sums.
///
/// # Safety
/// As for [`Weights::folded`].
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
unsafe fn round(tile: &Tile, weights: Weights, inverse: __m512, factors: &mut Factors) -> __m512 {
    let by_token = cast::<[u8; 64], _>(from_fn(|byte| (byte % 4 * 4 + byte % 16 / 4) as u8));
    let round = |products| _mm512_cvtps_epi32(_mm512_mul_ps(products, inverse));
    let mut total = _mm512_setzero_si512();
    for (quad, levels) in factors.levels.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let [a, b, c, d] = unsafe { weights.folded(tile, quad) };
        let (ab, cd) =
            (_mm512_packs_epi32(round(a), round(b)), _mm512_packs_epi32(round(c), round(d)));
        let packed = _mm512_shuffle_epi8(_mm512_packs_epi16(ab, cd), by_token);
        total = _mm512_dpbusd_epi32(total, _mm512_set1_epi8(8), packed);
        *levels = cast(packed);
    }
    _mm512_cvtepi32_ps(total)
}

/// The product of all the tiles with four tokens: those of the factors' quarter `part`.
#[inline]
#[target_feature(enable = "avx512vnni")]
fn multiply(tiles: &[Tile], factors: &[Factors], part: usize) -> [[__m512; 2]; TOKENS] {
    let first = part % (FOLDED / TOKENS) * TOKENS;
    let mut sums = [[_mm512_setzero_ps(); 2]; TOKENS];
    for (tile, factors) in tiles.iter().zip(factors) {
        let dots = tile::multiply(tile, |token, quad| factors.levels[quad][first + token]);
        for (token, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
            for (sum, dot) in sums.iter_mut().zip(dots) {
                *sum = _mm512_fmadd_ps(dot, _mm512_set1_ps(factors.scales[first + token]), *sum);
            }
        }
    }
    sums
}
