//! The operations that have no rows.

use alloc::vec::Vec;

use super::Depth;
use super::failure::{Call, Failure, Fault};
use super::harness::Expected;
use super::operands::used_scratch;
use super::reference::{self, ACTIVATIONS, peak};
use crate::format::{BLOCK, LANES};
use crate::random::Random;
use crate::{InputGroup, Kernels};

pub(super) fn quantize(kernels: Kernels, depth: Depth) -> Result<(), Failure> {
    const TOKENS: usize = 3;
    let mut random = Random(1);
    for blocks in 1..if depth == Depth::Quick { 18 } else { 70 } {
        let (width, needed) = (BLOCK * blocks, InputGroup::needed(TOKENS, BLOCK * blocks));
        let call = Call::new(kernels, "quantize", width, TOKENS);
        let mut x = Vec::with_capacity(TOKENS * width);
        for _ in 0..TOKENS * blocks {
            let size = [0.0, 1e-35, 1e-12, 1e20].get(random.below(12)).copied().unwrap_or(3.0);
            x.extend((0..BLOCK).map(|_| size * random.unit()));
        }
        let poisoned = random.below(x.len());
        x[poisoned] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][blocks % 3];

        let mut scratch = used_scratch(needed + 2);
        let input = call.accept(kernels.quantize(&x, width, &mut scratch[1..]))?;
        for (index, (block, x)) in input.blocks().zip(x.chunks(BLOCK)).enumerate() {
            let first = index * BLOCK;
            if index == poisoned / BLOCK {
                call.not_finite(poisoned, block.scale)?;
                continue;
            }
            // A block so small that its inverse scale could overflow may count as zero.
            let (step, tiny) = (f64::from(peak(x)) / 127.0, 1e-30);
            for (i, (level, &value)) in block.levels.into_iter().zip(x).enumerate() {
                let expected = Expected { value: value.into(), tolerance: 0.502 * step + tiny };
                call.near(first + i, block.scale * f32::from(level), expected)?;
                call.near(first + i, level.into(), Expected { value: 0.0, tolerance: 127.0 })?;
            }
            let (token, lane) = (index / blocks, index % blocks);
            let offset =
                input.groups()[token * input.stride() + lane / LANES].offsets[lane % LANES];
            let sum: f64 = block.levels.into_iter().map(f64::from).sum();
            let value = -8.0 * f64::from(block.scale) * sum;
            let expected = Expected { value, tolerance: 3e-7 * value.abs() + tiny };
            Call { operation: "quantize, in a block's offset", ..call }
                .near(first, offset, expected)?;
        }
        for index in [-1, needed as isize] {
            let canary = bytemuck::bytes_of(&scratch[(index + 1) as usize]);
            if canary.iter().any(|&byte| byte != u8::MAX) {
                return Err(call.fails(Fault::StrayWrite { index }));
            }
        }
    }
    Ok(())
}

pub(super) fn activate(kernels: Kernels, depth: Depth) -> Result<(), Failure> {
    let (mut random, half) = (Random(2), if depth == Depth::Quick { 150 } else { 4000 });
    // Close together near zero, and out to ±11,000.
    let gates = (-half..=half).map(|i| libm::sinhf(10.0 * i as f32 / half as f32));
    let gates = Vec::from_iter(gates.chain([0.1]));
    let ups = Vec::from_iter(gates.iter().map(|_| 9.0 * random.unit()));
    for activation in ACTIVATIONS {
        let call =
            Call { activation: Some(activation), ..Call::new(kernels, "activate", gates.len(), 1) };
        let run = |gates: &[f32], ups| {
            call.run(gates.len(), 0.0, |out| {
                out.copy_from_slice(gates);
                kernels.activate(activation, out, ups)
            })
        };
        let (alone, combined) = (run(&gates, None)?, run(&gates, Some(&ups))?);
        for (index, (&gate, &up)) in gates.iter().zip(&ups).enumerate() {
            let value = reference::activate(activation, gate.into());
            let is_exact = activation.is_sparse() && value == 0.0;
            let tolerance =
                if is_exact { 0.0 } else { 1e-6 * value.max(gate.abs().into()) + 1e-12 };
            call.near(index, alone[index], Expected { value, tolerance })?;
            let factor = reference::factor(activation, up.into());
            let tolerance = tolerance * (1.0 + 2.0 * factor.abs());
            call.near(index, combined[index], Expected { value: value * factor, tolerance })?;
        }
        let split = call.run(gates.len(), 0.0, |mut rest| {
            rest.copy_from_slice(&gates);
            while !rest.is_empty() {
                let (part, others) = rest.split_at_mut(random.below(40).min(rest.len()));
                kernels.activate(activation, part, None)?;
                rest = others;
            }
            Ok(())
        })?;
        call.same_bits(alone, split)?;
        call.none_finite(&run(&[f32::NAN; 35], None)?)?;
    }
    Ok(())
}
