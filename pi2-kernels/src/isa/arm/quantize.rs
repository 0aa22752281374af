use core::arch::aarch64::*;

use bytemuck::cast;

use super::vector::{Floats, raise_peak};
use crate::format::{BLOCK, GROUP_WIDTH};
use crate::input::{InputGroup, scale_for};

#[target_feature(enable = "neon")]
pub(super) fn quantize(x: &[f32], groups: &mut [InputGroup]) {
    for (x, group) in x.chunks(GROUP_WIDTH).zip(groups) {
        for (lane, block) in x.as_chunks::<BLOCK>().0.iter().enumerate() {
            let halves: [[Floats; 4]; 2] = cast(*block);
            let peaks = raise_peak(raise_peak(vdupq_n_f32(0.0), halves[0]), halves[1]);
            let (scale, inverse) = scale_for(vmaxvq_f32(peaks), 127.0);
            let levels = halves.map(|half| {
                let [a, b, c, d] = half.map(|x| cast(vcvtnq_s32_f32(vmulq_n_f32(x, inverse))));
                vuzp1q_s8(cast(vuzp1q_s16(a, b)), cast(vuzp1q_s16(c, d)))
            });
            let sum = vaddlvq_s16(vpadalq_s8(vpaddlq_s8(levels[0]), levels[1]));
            group.set_scale(lane, scale, sum);

            let (start, step) = InputGroup::place(lane, x.len() == GROUP_WIDTH);
            for (index, four) in cast::<_, [[i8; 4]; 8]>(levels).iter().enumerate() {
                group.levels[start + index * step..][..4].copy_from_slice(four);
            }
        }
    }
}
