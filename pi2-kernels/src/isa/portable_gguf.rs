//! GGUF's rows as they lie, in plain Rust.

use super::GgufOps;
use crate::format::{BLOCK, Block, LANES, Place, block_bytes};
use crate::input::InputGroup;
use crate::rows::Rows;

pub(crate) const fn ops<const BITS: usize>() -> GgufOps {
    GgufOps { interleaved_input: false, gemv: gemv::<BITS>, accumulate: accumulate::<BITS> }
}

#[inline(always)]
fn blocks<const BITS: usize>(row: &[u8]) -> impl Iterator<Item = Block> {
    let encoding = const { super::portable::encoding(BITS) };
    row.chunks_exact(block_bytes(BITS)).map(move |block| Place::alone(0).read(encoding, block))
}

fn gemv<const BITS: usize>(rows: Rows, x: &[InputGroup], out: &mut [f32]) {
    for (row, out) in rows.iter().zip(out) {
        *out = 0.0;
        for (index, block) in blocks::<BITS>(row).enumerate() {
            let (group, lane) = (&x[index / LANES], index % LANES);
            let pairs = block.levels.into_iter().zip(group.block(lane, false));
            let sum: i32 = pairs.map(|(w, x)| i32::from(i16::from(w) * i16::from(x))).sum();
            *out += block.scale * (sum as f32 * group.scales[lane]);
        }
    }
}

fn accumulate<const BITS: usize>(rows: Rows, weights: &[f32], out: &mut [f32]) {
    for (row, weight) in rows.iter().zip(weights) {
        for (block, out) in blocks::<BITS>(row).zip(out.as_chunks_mut::<BLOCK>().0) {
            let factor = weight * block.scale;
            for (out, level) in out.iter_mut().zip(block.levels) {
                *out += factor * f32::from(level);
            }
        }
    }
}
