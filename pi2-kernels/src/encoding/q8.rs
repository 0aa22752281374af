//! Eight bits, with the values of GGUF's Q8_0.

use super::{Definition, Levels, peak};
use crate::format::{BLOCK, block_bytes, dequantize_levels};
use crate::isa::{Ops, OpsTable, portable, portable_gguf};

pub(super) const DEFINITION: Definition = Definition {
    name: "q8",
    id: 8,
    bits: 8,
    block_weights: BLOCK,
    block_bytes: block_bytes(8),
    dequantize: dequantize_levels,
    levels: Some(Levels {
        zero: 0.0,
        bias: 0,
        scale: |weights| peak(weights).abs() / 127.0,
        peak_levels: &[],
        in_gguf: true,
    }),
    packer: None,
    kernels: &KERNELS,
};

static KERNELS: OpsTable = {
    let base: Ops = Ops { gguf: Some(portable_gguf::ops::<8>()), ..portable::ops::<8>() };
    let table = OpsTable::new(base);
    #[cfg(target_arch = "x86_64")]
    let table = {
        use crate::isa::Isa;
        use crate::isa::x86::{avx2, avx512};
        let avx2 = Ops {
            gemv: avx2::dot::gemv::<8>,
            gemm: Some(avx2::dot::gemm::<8>),
            long_gemm: Some(avx2::panel::gemm::<8>),
            accumulate: Some(avx2::accumulate::accumulate::<8>),
            accumulate_batch: Some(avx2::accumulate_batch::accumulate_batch::<2>),
            gguf: Some(avx2::gguf::ops::<8>()),
            ..base
        };
        let avx512 = Ops {
            gemv: avx512::dot::gemv::<8>,
            gemm: Some(avx512::dot::gemm::<8>),
            long_gemm: Some(avx512::panel::gemm::<8>),
            accumulate_batch: Some(avx512::accumulate_batch::accumulate_batch::<2>),
            ..avx2
        };
        table.with(Isa::Avx2, avx2).with(Isa::Avx512, avx512)
    };
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    let table = {
        use crate::isa::Isa;
        use crate::isa::arm::*;
        let (neon, dotprod) = (ops::<Neon, 8>(), ops::<Dotprod, 8>());
        let i8mm = batches::<I8mm, 8>(dotprod);
        let sme = batches::<Sme, 8>(i8mm);
        let sme2 = Ops { gemv: sme2::gemv::<8>, accumulate: Some(sme2::accumulate::<8>), ..sme };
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
    let table = table.with(crate::isa::Isa::Rvv, crate::isa::riscv::ops::<8>());
    #[cfg(all(feature = "helium", target_abi = "eabihf", target_os = "none"))]
    let table = table.with(crate::isa::Isa::Helium, crate::isa::helium::ops::<8>());
    table
};
