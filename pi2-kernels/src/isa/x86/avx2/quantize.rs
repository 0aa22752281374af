use core::arch::x86_64::*;
use core::array::from_fn;

use bytemuck::cast;

use super::raise_peak;
use crate::format::{BLOCK, GROUP_WIDTH};
use crate::input::{InputGroup, scale_for};

#[target_feature(enable = "avx2")]
pub(super) fn quantize(x: &[f32], groups: &mut [InputGroup]) {
    for (x, group) in x.chunks(GROUP_WIDTH).zip(groups) {
        for (lane, block) in x.as_chunks::<BLOCK>().0.iter().enumerate() {
            let values: [__m256; 4] = cast(*block);
            let peaks = values.iter().fold(_mm256_setzero_ps(), |peak, &v| raise_peak(peak, v));
            let peak = cast::<_, [u32; 8]>(peaks).into_iter().fold(0, u32::max);
            let (scale, inverse) = scale_for(f32::from_bits(peak), 127.0);
            let [a, b, c, d] =
                from_fn(|i| _mm256_cvtps_epi32(_mm256_mul_ps(values[i], _mm256_set1_ps(inverse))));
            let sums = _mm256_add_epi32(_mm256_add_epi32(a, b), _mm256_add_epi32(c, d));
            let sum = cast::<_, [i32; 8]>(sums).into_iter().fold(0, i32::wrapping_add);
            group.set_scale(lane, scale, sum as i16 as i32);

            // Packing works on halves, which leaves the even fours in the low half.
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let fours: [[i8; 4]; 8] = cast(packed);
            let (start, step) = InputGroup::place(lane, x.len() == GROUP_WIDTH);
            for index in 0..8 {
                group.levels[start + index * step..][..4]
                    .copy_from_slice(&fours[index / 2 + index % 2 * 4]);
            }
        }
    }
}
