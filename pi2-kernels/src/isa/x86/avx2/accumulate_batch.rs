//! Weighted sums of 4-bit and 8-bit rows for many tokens.
//!
//! The rows' scales run along the output, so for each block of outputs they are folded into the
//! tokens' weights, and those are rounded to eight bits. What is left is an integer product, four
//! rows to a lane, as fast as a GEMM. Products of whole bytes would overflow 16 bits, so an 8-bit
//! level is multiplied as two nibbles.

use core::arch::x86_64::*;
use core::array::from_fn;
use core::mem::MaybeUninit;
use core::ops::Range;

use bytemuck::{Zeroable, cast};

use super::tile::{self, QUADS, Tile, nibbles};
use super::{bias_ratio, prefetch, raise_peak, scales_for};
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

/// A level has `NIBBLES`: one or two.
#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn accumulate_batch<const NIBBLES: usize>(
    batch: Batch,
    blocks: Range<usize>,
    out: Cells,
) {
    let mut tiles = [[Tile::zeroed(); NIBBLES]; Batch::RUNS];
    for (column, block) in (0..).step_by(BLOCK).zip(blocks) {
        for (&run, tiles) in batch.runs.iter().zip(&mut tiles) {
            // SAFETY: `blocks` lies within the rows, and no run is empty.
            unsafe { transpose::<NIBBLES>(run, block, &mut tiles[0]) };
            if NIBBLES == 2 {
                let halves = tiles[0].split();
                tiles.copy_from_slice(&halves);
            }
        }
        for first in (0..batch.tokens).step_by(TOKENS) {
            let tokens = TOKENS.min(batch.tokens - first);
            let mut sums = [[_mm256_setzero_ps(); 4]; TOKENS];
            let mut biases = _mm256_setzero_ps();
            for (index, (run, tiles)) in batch.runs.iter().zip(&tiles).enumerate() {
                let weights =
                    batch.weights.as_ptr().wrapping_add(index * RUN * batch.stride + first);
                // SAFETY: each of the run's rows has eight weights to read from this token on.
                let factors = unsafe {
                    if run.len() == RUN {
                        fold(&tiles[0], weights, batch.stride, RUN, &mut biases)
                    } else {
                        fold(&tiles[0], weights, batch.stride, run.len(), &mut biases)
                    }
                };
                for (pair, sums) in
                    sums.as_chunks_mut().0[..tokens.div_ceil(2)].iter_mut().enumerate()
                {
                    multiply(tiles, &factors, 2 * pair, sums);
                }
            }
            let biases: [f32; TOKENS] = cast(biases);
            for token in 0..tokens {
                let bias = _mm256_set1_ps(biases[token] * bias_ratio(4 * NIBBLES));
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

/// One block of a run of rows, with an output to a lane and a scale for each row. Its levels are
/// unsigned: plus 8, or plus 128.
///
/// # Safety
/// There is at least one row, and the rows have such a block.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(in crate::isa::x86) unsafe fn transpose<const NIBBLES: usize>(
    rows: Rows,
    block: usize,
    tile: &mut Tile,
) {
    let place = rows.format().place(block);
    let mut scales = [0u16; RUN];
    for (quad, levels) in tile.levels.iter_mut().enumerate() {
        let rows: [_; 4] = from_fn(|index| {
            // A short run repeats its last row, whose factors will be zero.
            let row = rows.starts()[(4 * quad + index).min(rows.len() - 1)];
            prefetch(row.wrapping_add((block + 12) * block_bytes(4 * NIBBLES)), 1);
            // SAFETY: the caller's promise.
            unsafe {
                scales[4 * quad + index] = row.add(place.scale).cast::<u16>().read_unaligned();
                let word = |step: usize| row.add(place.levels + step * place.step).cast::<i32>();
                let sixteen = |part: usize| from_fn(|step| word(4 * part + step).read_unaligned());
                from_fn::<_, NIBBLES, _>(|part| cast::<[i32; 4], __m128i>(sixteen(part)))
            }
        });
        for part in 0..NIBBLES {
            let [a, b, c, d] = [rows[0][part], rows[1][part], rows[2][part], rows[3][part]];
            let halves = [
                (_mm_unpacklo_epi8(a, b), _mm_unpacklo_epi8(c, d)),
                (_mm_unpackhi_epi8(a, b), _mm_unpackhi_epi8(c, d)),
            ];
            for (index, (ab, cd)) in halves.into_iter().enumerate() {
                let packed =
                    _mm256_set_m128i(_mm_unpackhi_epi16(ab, cd), _mm_unpacklo_epi16(ab, cd));
                if NIBBLES == 1 {
                    (levels[index], levels[index + 2]) = nibbles(packed);
                } else {
                    levels[2 * part + index] = _mm256_xor_si256(packed, _mm256_set1_epi8(i8::MIN));
                }
            }
        }
    }
    tile.scales = cast(cast::<_, [__m128i; 4]>(scales).map(|scales| _mm256_cvtph_ps(scales)));
}

/// Rounds `weights × scales` for eight tokens, and adds what a bias of 8 in the levels will
/// contribute to `biases`.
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

/// Adds the tiles' product for tokens `first` and `first + 1` to `sums`.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply<const NIBBLES: usize>(
    tiles: &[Tile; NIBBLES],
    factors: &Factors,
    first: usize,
    sums: &mut [[__m256; 4]; 2],
) {
    // SAFETY: this function has the instructions.
    let dots = unsafe {
        tile::multiply(tiles, |token, quad| factors.levels[quad][(first + token) % TOKENS])
    };
    for (token, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
        let scale = _mm256_set1_ps(factors.scales[(first + token) % TOKENS]);
        for (sum, dot) in sums.iter_mut().zip(dots) {
            *sum = _mm256_fmadd_ps(dot, scale, *sum);
        }
    }
}
