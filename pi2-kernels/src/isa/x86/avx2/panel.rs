//! Rows times a long batch. A group of the rows is transposed into tiles, a row to a lane,
//! and stays in the first-level cache while every token passes.

use core::arch::x86_64::*;
use core::array::from_fn;
use core::mem::MaybeUninit;

use bytemuck::{Zeroable, cast};

use super::tile::{self, Tile, nibbles, transpose};
use super::{bias_ratio, prefetch};
use crate::format::{LANES, block_bytes};
use crate::input::{Input, InputGroup};
use crate::output::Cells;
use crate::rows::{RUN, Rows};

/// Tokens that share each transposition.
const TOKENS: usize = 128;

/// One token's products with each row.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(in crate::isa::x86) struct Sums(pub [f32; RUN]);

/// Adds the product of the tiles with a group of each token to `sums`, whose length is that of
/// the tokens rounded up to a multiple of four.
pub(in crate::isa::x86) type Multiply =
    unsafe fn(tiles: &[Tile], x: Input, group: usize, sums: &mut [Sums]);

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) unsafe fn gemm<const BITS: usize>(rows: Rows, x: Input, out: Cells) {
    // SAFETY: the caller's promises.
    unsafe { gemm_by::<BITS>([multiply::<BITS, true>, multiply::<BITS, false>], rows, x, out) }
}

/// `whole` multiplies a whole group, and `rest` the blocks left over. 8-bit levels reach them with
/// 128 added.
///
/// # Safety
/// As for [`gemm`], for rows of `BITS` bits, with the instructions of the two functions.
#[target_feature(enable = "avx2,f16c")]
pub(in crate::isa::x86) unsafe fn gemm_by<const BITS: usize>(
    [whole, rest]: [Multiply; 2],
    rows: Rows,
    x: Input,
    out: Cells,
) {
    let (format, Some(&last)) = (rows.format(), rows.starts().last()) else { return };
    // A short run repeats its last row.
    let starts: [*const u8; RUN] = from_fn(|row| rows.starts().get(row).copied().unwrap_or(last));
    let mut tiles = [Tile::zeroed(); LANES];
    for (first, x) in (0..).step_by(TOKENS).zip(x.chunks(TOKENS)) {
        let mut sums = [Sums([0.0; RUN]); TOKENS];
        let sums = &mut sums[..x.tokens().next_multiple_of(4)];
        for group in 0..format.groups() {
            // SAFETY: the rows have this group, and the caller has the instructions.
            unsafe {
                load_group::<BITS>(&starts, group * LANES * block_bytes(BITS), &mut tiles);
                whole(&tiles, x, group, sums);
            }
        }
        let alone = &mut tiles[..format.blocks() % LANES];
        if !alone.is_empty() {
            for (block, tile) in (format.groups() * LANES..).zip(&mut *alone) {
                // SAFETY: the rows end with these blocks.
                unsafe { load_block::<BITS>(&starts, block * block_bytes(BITS), tile) };
            }
            // SAFETY: the caller has the instructions.
            unsafe { rest(alone, x, format.groups(), sums) };
        }
        // SAFETY: `out` has a cell for each token and row.
        unsafe { store(&sums[..x.tokens()], rows.len(), out.skip_tokens(first)) };
    }
}

/// # Safety
/// Each row has a whole group at `offset`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn load_group<const BITS: usize>(
    rows: &[*const u8; RUN],
    offset: usize,
    tiles: &mut [Tile; LANES],
) {
    let size = LANES * block_bytes(BITS);
    for (part, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
        let mut words = [_mm256_setzero_si256(); 8];
        for (word, row) in words.iter_mut().zip(rows) {
            prefetch(row.wrapping_add(offset + size + 48), size);
            // SAFETY: a group starts with its eight scales.
            *word = cast(_mm256_cvtph_ps(unsafe { _mm_loadu_si128(row.add(offset).cast()) }));
        }
        for (tile, scales) in tiles.iter_mut().zip(transpose(words)) {
            tile.scales.as_chunks_mut::<8>().0[part] = cast(scales);
        }
        for vector in 0..BITS {
            for (word, row) in words.iter_mut().zip(rows) {
                // SAFETY: `BITS` vectors of levels follow the scales.
                *word = unsafe { _mm256_loadu_si256(row.add(offset + 16 + 32 * vector).cast()) };
            }
            for (tile, packed) in tiles.iter_mut().zip(transpose(words)) {
                unpack::<BITS>(packed, (vector, part), tile);
            }
        }
    }
}

/// # Safety
/// Each row has a block that stands alone at `offset`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn load_block<const BITS: usize>(rows: &[*const u8; RUN], offset: usize, tile: &mut Tile) {
    for (part, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
        let (mut scales, mut words) = ([0u16; 8], [_mm256_setzero_si256(); 8]);
        for ((scale, word), row) in scales.iter_mut().zip(&mut words).zip(rows) {
            // SAFETY: the block is its scale and `4 * BITS` bytes of levels.
            unsafe {
                *scale = row.add(offset).cast::<u16>().read_unaligned();
                *word = match BITS {
                    4 => _mm256_zextsi128_si256(_mm_loadu_si128(row.add(offset + 2).cast())),
                    _ => _mm256_loadu_si256(row.add(offset + 2).cast()),
                };
            }
        }
        tile.scales.as_chunks_mut::<8>().0[part] = cast(_mm256_cvtph_ps(cast(scales)));
        for (vector, &packed) in transpose(words)[..BITS].iter().enumerate() {
            unpack::<BITS>(packed, (vector, part), tile);
        }
    }
}

/// Stores word `vector` of the blocks of eight rows, as unsigned bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn unpack<const BITS: usize>(packed: __m256i, (vector, part): (usize, usize), tile: &mut Tile) {
    if BITS == 4 {
        (tile.levels[vector][part], tile.levels[vector + 4][part]) = nibbles(packed);
    } else {
        tile.levels[vector][part] = _mm256_xor_si256(packed, _mm256_set1_epi8(i8::MIN));
    }
}

/// A [`Multiply`] of a `WHOLE` group or the blocks left over.
#[target_feature(enable = "avx2,fma")]
fn multiply<const BITS: usize, const WHOLE: bool>(
    tiles: &[Tile],
    x: Input,
    group: usize,
    sums: &mut [Sums],
) {
    if BITS == 4 {
        return multiply_nibbles::<1, WHOLE>(tiles.as_chunks().0, x, group, sums);
    }
    let mut split = [const { MaybeUninit::uninit() }; LANES];
    let split = &mut split[..tiles.len()];
    split.iter_mut().zip(tiles).for_each(|(to, tile)| _ = to.write(tile.split()));
    // SAFETY: each has just been written.
    multiply_nibbles::<2, WHOLE>(unsafe { split.assume_init_ref() }, x, group, sums);
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply_nibbles<const NIBBLES: usize, const WHOLE: bool>(
    tiles: &[[Tile; NIBBLES]],
    x: Input,
    group: usize,
    sums: &mut [Sums],
) {
    let bias = bias_ratio(4 * NIBBLES);
    let (groups, stride, last) = (&x.groups()[group..], x.stride(), x.tokens() - 1);
    for (pair, sums) in sums.as_chunks_mut::<2>().0[..=last / 2].iter_mut().enumerate() {
        let x = [&groups[2 * pair * stride], &groups[last.min(2 * pair + 1) * stride]];
        for x in x {
            let next = core::ptr::from_ref(x).wrapping_add(2 * stride);
            prefetch(next.cast(), size_of::<InputGroup>());
        }
        for (lane, tiles) in tiles.iter().take(LANES).enumerate() {
            let (start, step) = InputGroup::place(lane, WHOLE);
            let levels: [&[i32; 64]; 2] = x.map(|x| bytemuck::cast_ref(&x.levels));
            // SAFETY: this function has the instructions.
            let dots = unsafe {
                tile::multiply(tiles, |token, quad| levels[token][(start + quad * step) / 4])
            };
            let scales: [__m256; 4] = cast(tiles[0].scales);
            for ((sums, dots), x) in sums.iter_mut().zip(dots).zip(x) {
                let (scale, offset) =
                    (_mm256_set1_ps(x.scales[lane]), _mm256_set1_ps(bias * x.offsets[lane]));
                for ((sum, dot), scales) in
                    sums.0.as_chunks_mut::<8>().0.iter_mut().zip(dots).zip(scales)
                {
                    *sum = cast(_mm256_fmadd_ps(
                        _mm256_fmadd_ps(dot, scale, offset),
                        scales,
                        cast(*sum),
                    ));
                }
            }
        }
    }
}

/// # Safety
/// `out` has a cell for each token of `sums` and each of `rows` rows.
#[target_feature(enable = "avx2")]
unsafe fn store(mut sums: &[Sums], rows: usize, mut out: Cells) {
    if out.token_stride == 1 {
        let (eights, rest) = sums.as_chunks::<8>();
        for eight in eights {
            for part in 0..RUN / 8 {
                let vectors = from_fn(|token| cast(eight[token].0.as_chunks::<8>().0[part]));
                for (row, tokens) in (8 * part..rows).zip(transpose(vectors)) {
                    // SAFETY: eight tokens of one row, which lie side by side.
                    unsafe { _mm256_storeu_si256(out.at(0, row).cast(), tokens) };
                }
            }
            out = out.skip_tokens(8);
        }
        sums = rest;
    }
    for (token, Sums(sums)) in sums.iter().enumerate() {
        if (rows, out.column_stride) == (RUN, 1) {
            // SAFETY: all the rows of one token, which lie side by side.
            unsafe { out.at(token, 0).cast::<[f32; RUN]>().write(*sums) };
            continue;
        }
        for (row, &sum) in sums[..rows].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { out.at(token, row).write(sum) };
        }
    }
}
