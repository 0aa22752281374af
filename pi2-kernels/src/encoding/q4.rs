//! Four bits, with the values of GGUF's Q4_0.

use super::{Definition, Levels, peak};
use crate::format::{BLOCK, block_bytes, dequantize_levels};
use crate::isa::{Ops, OpsTable, portable, portable_gguf};

pub(super) const DEFINITION: Definition = Definition {
    name: "q4",
    id: 4,
    bits: 4,
    block_weights: BLOCK,
    block_bytes: block_bytes(4),
    dequantize: dequantize_levels,
    levels: Some(Levels {
        zero: 0.0,
        bias: 8,
        scale: |weights| peak(weights) / -8.0,
        peak_levels: &[-7.0, -7.33, -7.67, -8.33, -8.67],
        in_gguf: true,
    }),
    packer: None,
    kernels: &KERNELS,
};

static KERNELS: OpsTable = {
    let base: Ops = Ops { gguf: Some(portable_gguf::ops::<4>()), ..portable::ops::<4>() };
    let table = OpsTable::new(base);
    #[cfg(target_arch = "x86_64")]
    let table = {
        use crate::isa::Isa;
        use crate::isa::x86::{avx2, avx512};
        let avx2 = Ops {
            gemv: avx2::dot::gemv::<4>,
            gemm: Some(avx2::dot::gemm::<4>),
            long_gemm: Some(avx2::panel::gemm::<4>),
            accumulate: Some(avx2::accumulate::accumulate::<4>),
            accumulate_coarse: Some(avx2::accumulate::accumulate_coarse),
            accumulate_batch: Some(avx2::accumulate_batch::accumulate_batch::<1>),
            gguf: Some(avx2::gguf::ops::<4>()),
            ..base
        };
        let avx512 = Ops {
            gemv: avx512::dot::gemv::<4>,
            gemm: Some(avx512::dot::gemm::<4>),
            long_gemm: Some(avx512::panel::gemm::<4>),
            accumulate: Some(avx512::accumulate::accumulate),
            accumulate_coarse: None,
            accumulate_batch: Some(avx512::accumulate_batch::accumulate_batch::<1>),
            ..avx2
        };
        table.with(Isa::Avx2, avx2).with(Isa::Avx512, avx512)
    };
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    let table = {
        use crate::isa::Isa;
        use crate::isa::arm::*;
        let (neon, dotprod) = (ops::<Neon, 4>(), ops::<Dotprod, 4>());
        let i8mm = Ops {
            accumulate: Some(accumulate::accumulate::<I8mm, 4>),
            gguf: Some(gguf::<Dotprod, I8mm, 4>()),
            ..batches::<I8mm, 4>(dotprod)
        };
        let sme = batches::<Sme, 4>(i8mm);
        let sme2 = Ops { gemv: sme2::gemv::<4>, accumulate: Some(sme2::accumulate::<4>), ..sme };
        table
            .with(Isa::Neon, neon)
            .with(Isa::Dotprod, dotprod)
            .with(Isa::I8mm, i8mm)
            .with(Isa::Sme, sme)
            .with(Isa::Sme2, sme2)
    };
    #[cfg(any(
        all(target_arch = "riscv64", target_os = "linux"),
        all(feature = "rvv", any(target_arch = "riscv32", target_arch = "riscv64"))
    ))]
    let table = table.with(crate::isa::Isa::Rvv, crate::isa::riscv::ops::<4>());
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    let table = table.with(crate::isa::Isa::Helium, crate::isa::helium::ops::<4>());
    table
};
