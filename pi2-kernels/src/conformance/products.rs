//! Products with a matrix, and sums of its rows.

use alloc::vec::Vec;

use super::failure::Failure;
use super::operands::{Tokens, Weights, terms};
use super::reference::{FINE, Sum, dot, values};
use super::{Case, Depth};
use crate::format::BLOCK;
use crate::{Block, Encoding, Kernels, Output, RowFormat};

pub(super) fn multiply(case: Case) -> Result<(), Failure> {
    let (kernels, format, width) = (case.kernels, case.format, case.format.width());
    let case = case.fitted(|rows, tokens| {
        rows * format.bytes() + Tokens::bytes(width, tokens) + 8 * rows * tokens
    });
    let (mut random, Case { rows, tokens, .. }) = (case.random(), case);
    let (weights, x) =
        (Weights::new(&mut random, format, rows), Tokens::new(&mut random, width, tokens));
    let (matrix, first) = (weights.matrix(), x.token(0));

    let (gemv, gemm) = (case.call("gemv", rows, 1), case.call("gemm", rows, tokens));
    let one = gemv.run(rows, f32::NAN, |out| kernels.gemv(matrix, first, out))?;
    let whole = gemm.run(tokens * rows, f32::NAN, |out| {
        kernels.gemm(matrix, x.all(), Output::new(out, rows)?)
    })?;
    for (row, &actual) in one.iter().enumerate() {
        gemv.near(row, actual, dot(format, &values(format, weights.row(row)), first.blocks()))?;
    }
    for row in 0..rows {
        let values = values(format, weights.row(row));
        for (token, index) in (row..whole.len()).step_by(rows).enumerate() {
            gemm.near(index, whole[index], dot(format, &values, x.token(token).blocks()))?;
        }
    }

    let part = [1, 3, 5][case.number % 3];
    let split = gemv.run(rows, f32::NAN, |out| {
        (0..).step_by(part).zip(out.chunks_mut(part)).try_for_each(|(row, out)| {
            kernels.gemv(matrix.slice(row..row + out.len()).expect("the rows exist"), first, out)
        })
    })?;
    gemv.same_bits(one.iter().copied(), split)?;

    for len in [0, rows + 2] {
        let list = Vec::from_iter((0..len).map(|_| random.below(rows) as u32));
        let call = case.call("gemv_rows", len, 1);
        let listed = call.run(len, f32::NAN, |out| kernels.gemv_rows(matrix, &list, first, out))?;
        call.same_bits(list.iter().map(|&row| one[row as usize]), listed)?;
    }

    for tile in [(1 + random.below(tokens), 1 + random.below(rows)), (1, rows)] {
        let tiled =
            gemm.run_tiled(rows, tile, f32::NAN, |tile| kernels.gemm(matrix, x.all(), tile))?;
        gemm.same_bits(whole.iter().copied(), tiled)?;
    }
    let none = x.all().slice(0..0).expect("no tokens");
    let call = case.call("gemm", rows, 0);
    call.run(0, 0.0, |out| kernels.gemm(matrix, none, Output::new(out, rows)?)).map(drop)
}

pub(super) fn accumulate(case: Case) -> Result<(), Failure> {
    let (kernels, format, width) = (case.kernels, case.format, case.format.width());
    if !format.encoding().is_writable() {
        return Ok(());
    }
    let case = case.fitted(|rows, _| rows * format.bytes() + 16 * width);
    let mut random = case.random();
    let matrix = Weights::new(&mut random, format, case.rows);
    for same in [false, true] {
        let (list, mut weights) = terms(&mut random, case.rows, same);
        let call = case.call("accumulate", list.len(), 1);
        let run = |weights: &[f32]| {
            call.run(width, Sum::START, |out| {
                kernels.accumulate(matrix.matrix(), &list, weights, out)
            })
        };
        let terms =
            list.iter().zip(&weights).map(|(&row, &it)| (matrix.row(row as usize), it.into()));
        Sum::of(format, width, terms).compare(call, &run(&weights)?, 0, FINE)?;
        weights[random.below(list.len())] = if same { f32::INFINITY } else { f32::NAN };
        call.none_finite(&run(&weights)?)?;
    }
    Ok(())
}

/// A product is not finite if its token or its row holds a value that is not.
pub(super) fn not_finite(
    kernels: Kernels,
    depth: Depth,
    encoding: Encoding,
) -> Result<(), Failure> {
    let format = RowFormat::new(encoding, 256 + encoding.block_weights()).expect("whole blocks");
    let (rows, tokens, width) = (if depth == Depth::Quick { 12 } else { 150 }, 3, format.width());
    let case = Case { kernels, format, rows, tokens, number: 0, memory: 0 };
    let mut random = case.random();
    let mut weights = Weights::new(&mut random, format, rows);
    let check = |weights: &Weights, x: &Tokens, is_poisoned: &dyn Fn(usize) -> bool| {
        [("gemv", 1), ("gemm", tokens)].into_iter().try_for_each(|(operation, tokens)| {
            let call = case.call(operation, rows, tokens);
            let out = call.run(tokens * rows, 0.0, |out| match tokens {
                1 => kernels.gemv(weights.matrix(), x.token(0), out),
                _ => kernels.gemm(weights.matrix(), x.all(), Output::new(out, rows)?),
            })?;
            let mut poisoned = (0..out.len()).filter(|index| is_poisoned(index % rows));
            poisoned.try_for_each(|index| call.not_finite(index, out[index]))
        })
    };
    for bad in [f32::NAN, f32::INFINITY] {
        check(&weights, &Tokens::poisoned(&mut random, width, tokens, bad), &|_| true)?;
    }

    // Every scale of MXFP4 is finite, though a weight may overflow.
    #[cfg(feature = "gguf")]
    if encoding == Encoding::MXFP4 {
        return Ok(());
    }
    // Each row has a block's worth of bytes poisoned: by any bytes, by NaNs or by infinities.
    for (index, row) in weights.bytes_mut().chunks_mut(format.bytes()).enumerate() {
        let size = encoding.block_bytes();
        for (at, byte) in row[index * size % format.bytes()..][..size].iter_mut().enumerate() {
            *byte = [0xFF, [0x00, 0x7C][at % 2], random.below(256) as u8][index / 2 % 3];
        }
    }
    let is_poisoned = |row| values(format, weights.row(row)).iter().any(|it| !it.is_finite());
    let ones = Tokens::of(width, tokens, |_| Block { scale: 1.0 / 127.0, levels: [127; BLOCK] });
    check(&weights, &ones, &is_poisoned)
}
