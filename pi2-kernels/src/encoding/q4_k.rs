//! GGUF's Q4_K.

use super::Definition;
use super::quant::{Quant, Unpacked, bytes_at, f16_at};
use crate::isa::OpsTable;

pub(super) const DEFINITION: Definition = Definition::quant::<Q4K>("Q4_K", 12, 4, &KERNELS);

static KERNELS: OpsTable = {
    let table = OpsTable::quant::<Q4K>();
    #[cfg(target_arch = "x86_64")]
    let table = crate::isa::x86::blocks::tuned::<Q4K>(table);
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    let table = crate::isa::arm::blocks::quants::<Q4K>(table);
    #[cfg(any(
        all(target_arch = "riscv64", target_os = "linux"),
        all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
    ))]
    let table =
        table.with(crate::isa::Isa::Rvv, crate::isa::blockwise::q4_k::<crate::isa::riscv::Rvv>());
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    let table = table
        .with(crate::isa::Isa::Helium, crate::isa::blockwise::q4_k::<crate::isa::helium::Helium>());
    table
};

/// The 16 bytes of [`scale_and_minimum`], then four times 32 bytes, whose low nibbles are 32
/// weights and whose high nibbles are the next 32.
pub(crate) struct Q4K;

/// The scale and the minimum of run `index` of 32 weights. A block starts with the f16 units of its
/// scales and of its minimums, which are subtracted. Eight of each follow, of six bits, in 12 bytes.
#[inline(always)]
pub(super) fn scale_and_minimum(block: &[u8], index: usize) -> (f32, f32) {
    let six_bits = |first: usize, shift: usize| match index {
        0..4 => block[first + index] & 63,
        _ => block[8 + index] >> shift & 15 | block[first + index - 4] >> 6 << 4,
    };
    (f16_at(block, 0) * f32::from(six_bits(4, 0)), -(f16_at(block, 2) * f32::from(six_bits(8, 4))))
}

impl Quant for Q4K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 144;
    const LEVELS: (i8, i8) = (0, 15);
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn unpack(block: &[u8], out: &mut [Unpacked]) {
        for (index, out) in out[..8].iter_mut().enumerate() {
            let (scale, minimum) = scale_and_minimum(block, index);
            let packed = bytes_at(block, 16 + index / 2 * 32);
            let levels = packed.map(|it| (it >> (index % 2 * 4) & 15) as i8);
            *out = Unpacked::new(scale, levels).with_minimum(minimum);
        }
    }
}
