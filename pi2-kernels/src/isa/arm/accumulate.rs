//! Weighted sums of rows. Four blocks at a time, each row's weight times its scales is rounded to
//! 16 bits. What is left is exact integer arithmetic, so every Arm set gives the same bits.

use core::arch::aarch64::*;
use core::array::from_fn;
use core::mem::MaybeUninit;
use core::ops::Range;

use bytemuck::cast;

use super::column::Column;
use super::vector::{
    Floats, Ints, gather_scales, prefetch, raise_peak, read, round_low, scales_for, splat_lane,
    widen,
};
use crate::format::{BLOCK, GROUP_WIDTH, LANES, block_bytes};
use crate::rows::{RUN, Rows};

/// Bytes by which the prefetch leads in each row.
pub(super) const LEAD: usize = 320;
/// The largest factor that is `256 × high + low` for two signed bytes.
const TOP: f32 = 32639.0;

/// Rows and their weights, with the last row repeated at a weight of zero to fill whole steps.
pub(super) struct Run {
    starts: [*const u8; RUN],
    weights: [f32; RUN],
    len: usize,
}

/// The factors of four blocks, a block to each lane.
pub(super) struct Rounded {
    /// Written for each row of the run, in the low 16 bits.
    factors: [MaybeUninit<[Ints; 4]>; RUN / 4],
    quads: usize,
    /// What a factor of one is worth.
    pub scales: Floats,
}

impl Run {
    /// `rows` from byte `offset` on will be read, in steps of `step` rows: four or eight.
    #[inline(always)]
    pub fn new(rows: Rows, weights: &[f32], step: usize, offset: usize) -> Self {
        let last = rows.starts().last().copied().unwrap_or_default();
        let len = rows.len().next_multiple_of(step).min(RUN);
        let mut run = Self { starts: [last; RUN], weights: [0.0; RUN], len };
        for (index, (&row, &weight)) in rows.starts().iter().zip(weights).take(RUN).enumerate() {
            prefetch(row.wrapping_add(offset), LEAD);
            (run.starts[index], run.weights[index]) = (row, weight);
        }
        run
    }

    #[inline(always)]
    pub fn starts(&self) -> &[*const u8] {
        &self.starts[..self.len.min(RUN)]
    }

    /// Rounds each row's weight times its `scales`.
    #[inline(always)]
    pub fn round(&self, scales: impl Fn(*const u8) -> Floats, into: &mut Rounded) {
        let quads = self.starts().as_chunks::<4>().0;
        // SAFETY: plain NEON. The second loop reads only the slots that the first has written.
        unsafe {
            let mut peak = vdupq_n_f32(0.0);
            let weights = self.weights.as_chunks::<4>().0;
            for ((rows, &weights), slot) in quads.iter().zip(weights).zip(&mut into.factors) {
                let weights: Floats = cast(weights);
                let products = from_fn(|i| vmulq_f32(scales(rows[i]), splat_lane(weights, i)));
                peak = raise_peak(peak, products);
                slot.write(cast(products));
            }
            let (scales, inverse) = scales_for(peak, TOP);
            for slot in &mut into.factors[..quads.len()] {
                slot.write(slot.assume_init().map(|products| round_low(cast(products), inverse)));
            }
            (into.quads, into.scales) = (quads.len(), scales);
        }
    }
}

impl Rounded {
    #[inline(always)]
    pub fn new() -> Self {
        Self { factors: [MaybeUninit::uninit(); RUN / 4], quads: 0, scales: cast([0f32; 4]) }
    }

    /// A vector for each row.
    #[inline(always)]
    pub fn factors(&self) -> &[Ints] {
        // SAFETY: `Run::round` wrote this many.
        unsafe { self.factors[..self.quads.min(RUN / 4)].assume_init_ref() }.as_flattened()
    }
}

pub(crate) unsafe fn accumulate<C: Column, const BITS: usize>(
    rows: Rows,
    weights: &[f32],
    blocks: Range<usize>,
    out: &mut [f32],
) {
    let mut offset = blocks.start * block_bytes(BITS);
    let run = Run::new(rows, weights, C::ROWS, offset);
    let (groups, rest) = out.as_chunks_mut::<GROUP_WIDTH>();
    for out in groups {
        for (half, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: `blocks` starts at a group and lies within the rows, so this is a whole group.
            unsafe { half_group::<C, BITS>(&run, offset, half, out) };
        }
        offset += LANES * block_bytes(BITS);
    }
    // SAFETY: `blocks` ends inside a group only at the end of the rows, where blocks stand alone.
    unsafe { alone::<C, BITS>(&run, offset, rest) };
}

pub(super) unsafe fn accumulate_gguf<C: Column, const BITS: usize>(
    rows: Rows,
    weights: &[f32],
    out: &mut [f32],
) {
    // SAFETY: every block of a GGUF row stands alone, and `out` is as wide as the rows.
    unsafe { alone::<C, BITS>(&Run::new(rows, weights, C::ROWS, 0), 0, out) };
}

/// # Safety
/// Each row has a whole group at `offset`, and `run` is filled to `C::ROWS`.
#[inline]
#[target_feature(enable = "neon")]
unsafe fn half_group<C: Column, const BITS: usize>(
    run: &Run,
    offset: usize,
    half: usize,
    out: &mut [f32; GROUP_WIDTH / 2],
) {
    let (mut rounded, mut factors) = (Rounded::new(), [MaybeUninit::uninit(); RUN / 4]);
    // SAFETY: a group is eight scales and `BITS` pairs of vectors.
    unsafe {
        let scales = |row: *const u8| {
            let size = LANES / 2 * block_bytes(BITS);
            prefetch(row.wrapping_add(offset + half * size + LEAD), size);
            widen(read(row, offset + 8 * half))
        };
        run.round(scales, &mut rounded);
        let (factors, biases) = arrange::<C>(&rounded, &mut factors);
        for vector in 0..BITS {
            let at = offset + 2 * LANES + 32 * vector + 16 * half;
            let sums = C::column::<BITS>(run.starts(), at, factors.iter().copied());
            for (plane, sums) in sums.into_iter().take(8 / BITS).enumerate() {
                for (lane, sums) in sums.into_iter().enumerate() {
                    let out = &mut out.as_chunks_mut().0[8 * lane + plane * BITS + vector];
                    add(unbias::<BITS>(sums, biases, lane), rounded.scales, lane, out);
                }
            }
        }
    }
}

/// Blocks outside any group, as many as `out` has room for.
///
/// # Safety
/// Each row has that many such blocks from `offset`, and `run` is filled to `C::ROWS`.
#[target_feature(enable = "neon")]
pub(super) unsafe fn alone<C: Column, const BITS: usize>(
    run: &Run,
    mut offset: usize,
    out: &mut [f32],
) {
    let size = block_bytes(BITS);
    let (mut rounded, mut factors) = (Rounded::new(), [MaybeUninit::uninit(); RUN / 4]);
    for blocks in out.as_chunks_mut::<BLOCK>().0.chunks_mut(4) {
        let starts: [usize; 4] = from_fn(|lane| offset + lane.min(blocks.len() - 1) * size);
        // SAFETY: each of `starts` is a block: its scale and `BITS / 4` vectors.
        unsafe {
            let scales = |row: *const u8| {
                prefetch(row.wrapping_add(offset + LEAD), 4 * size);
                gather_scales(starts.map(|start| row.add(start)))
            };
            run.round(scales, &mut rounded);
            let (factors, biases) = arrange::<C>(&rounded, &mut factors);
            for (lane, (out, start)) in blocks.iter_mut().zip(starts).enumerate() {
                for vector in 0..BITS / 4 {
                    let factors = factors.iter().map(|factors| C::spread(factors, lane));
                    let sums = C::column::<BITS>(run.starts(), start + 2 + 16 * vector, factors);
                    let out = &mut out.as_chunks_mut().0[4 * vector..];
                    for (&sums, out) in sums[..8 / BITS].as_flattened().iter().zip(out) {
                        add(unbias::<BITS>(sums, biases, lane), rounded.scales, lane, out);
                    }
                }
            }
        }
        offset += 4 * size;
    }
}

/// The factors as `C` wants them, and what the bias of 4-bit levels will add to each block's sums.
#[inline]
#[target_feature(enable = "neon")]
fn arrange<'a, C: Column>(
    rounded: &Rounded,
    slots: &'a mut [MaybeUninit<C::Factors>; RUN / 4],
) -> (&'a [C::Factors], Ints) {
    let (mut total, mut written) = (vdupq_n_s32(0), 0);
    for (rows, slot) in rounded.factors().chunks_exact(C::ROWS).zip(&mut *slots) {
        total = rows.iter().fold(total, |total, &row| vaddq_s32(total, row));
        slot.write(C::factors(rows));
        written += 1;
    }
    // Rounding left its constant above bit 21, which the left shift drops.
    let biases = vshrq_n_s32::<7>(vshlq_n_s32::<10>(total));
    // SAFETY: that many were written.
    (unsafe { slots[..written].assume_init_ref() }, biases)
}

#[inline]
#[target_feature(enable = "neon")]
fn unbias<const BITS: usize>(sums: Ints, biases: Ints, lane: usize) -> Ints {
    if BITS == 4 { vsubq_s32(sums, splat_lane(biases, lane)) } else { sums }
}

/// Adds `sums` times one lane of `scales` to `out`.
#[inline]
#[target_feature(enable = "neon")]
pub(super) fn add(sums: Ints, scales: Floats, lane: usize, out: &mut [f32; 4]) {
    *out = cast(vfmaq_f32(cast(*out), vcvtq_f32_s32(sums), splat_lane(scales, lane)));
}
