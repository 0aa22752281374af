//! GGUF's Q6_K.

use core::array::from_fn;

use half::f16;

use super::quant::{Quant, Unpacked, bytes_at, f16_at, two_bits};
use super::{Definition, Packer, peak};
use crate::error::Error;
use crate::format::round;
use crate::isa::OpsTable;

pub(super) const DEFINITION: Definition = Definition {
    packer: Some(Packer { quantize, store: None }),
    ..Definition::quant::<Q6K>("Q6_K", 14, 6, &KERNELS)
};

static KERNELS: OpsTable = {
    let table = OpsTable::quant::<Q6K>();
    #[cfg(target_arch = "x86_64")]
    let table = crate::isa::x86::blocks::tuned::<Q6K>(table);
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    let table = crate::isa::arm::blocks::quants::<Q6K>(table);
    #[cfg(any(
        all(target_arch = "riscv64", target_os = "linux"),
        all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
    ))]
    let table =
        table.with(crate::isa::Isa::Rvv, crate::isa::blockwise::q6_k::<crate::isa::riscv::Rvv>());
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    let table = table
        .with(crate::isa::Isa::Helium, crate::isa::blockwise::q6_k::<crate::isa::helium::Helium>());
    table
};

/// 128 bytes of nibbles, 64 bytes of the upper two bits, sixteen signed scales, then their f16
/// unit. Levels are stored plus 32. The low nibbles of 64 bytes are 64 weights, and their high
/// nibbles the next 64.
pub(crate) struct Q6K;

impl Quant for Q6K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 210;
    const LEVELS: (i8, i8) = (-32, 31);
    const HALVES: bool = true;

    #[inline(always)]
    fn unpack(block: &[u8], out: &mut [Unpacked]) {
        let unit = f16_at(block, 208);
        for (index, out) in out[..8].iter_mut().enumerate() {
            let low: [u8; 32] = bytes_at(block, index / 4 * 64 + index % 2 * 32);
            let high = two_bits(&block[128..], index);
            let levels =
                from_fn(|i| (low[i] >> (index % 4 / 2 * 4) & 15 | high[i] << 4) as i8 - 32);
            let scales = bytes_at(block, 192 + 2 * index).map(|it| unit * f32::from(it as i8));
            *out = Unpacked::halves(scales, levels);
        }
    }
}

fn quantize(weights: &[f32], bytes: &mut [u8]) -> Result<(), Error> {
    let inverse = |scale: f32| if scale == 0.0 { 0.0 } else { scale.recip() };
    let runs = weights.as_chunks::<16>().0;
    let ideal: [f32; 16] = from_fn(|run| peak(&runs[run]) / -32.0);
    // A unit that is rounded down would leave the largest scale out of reach, by a lot if it is subnormal.
    let least = peak(&ideal).abs() / 127.0;
    let unit = f16::from_f32(least);
    let unit = f16::from_bits(unit.to_bits() + u16::from(unit.to_f32() < least));
    if !unit.is_finite() {
        return Err(Error::Weight);
    }
    bytes.fill(0);
    bytes[208..].copy_from_slice(&unit.to_le_bytes());
    for (run, weights) in runs.iter().enumerate() {
        // Away from zero, so that the peak is not cut off.
        let steps = ideal[run] * inverse(unit.to_f32());
        let steps = round(steps + 0.49f32.copysign(steps)).clamp(-127, 127);
        bytes[192 + run] = steps as u8;
        let inverse = inverse(steps as f32 * unit.to_f32());
        for (at, weight) in (16 * run..).zip(weights) {
            let stored = (round((weight * inverse).clamp(-32.0, 31.0)) + 32) as u8;
            let (half, quarter) = (at / 128, at % 128 / 32);
            bytes[64 * half + at % 64] |= (stored & 15) << (quarter / 2 * 4);
            bytes[128 + 32 * half + at % 32] |= stored >> 4 << (2 * quarter);
        }
    }
    Ok(())
}
