//! The operations of [`gguf::Matrix`](crate::gguf::Matrix).

use alloc::vec;
use alloc::vec::Vec;

use super::Case;
use super::failure::Failure;
use super::operands::{input_block, terms};
use super::reference::{FINE, Sum, dot, values};
use crate::format::BLOCK;
use crate::gguf::Matrix;
use crate::random::RowMaker;
use crate::{Encoding, RowFormat};

pub(super) fn check(case: Case) -> Result<(), Failure> {
    let (kernels, format, width) = (case.kernels, case.format, case.format.width());
    if format.encoding().gguf_levels().is_err() {
        return Ok(());
    }
    let (mut random, stride) = (case.random(), format.bytes() + case.number % 9);
    let rows = case.fitted(|rows, _| rows * stride + 18 * width).rows;
    // A row of one block is laid out as in GGUF.
    let [block, x_block] =
        [format.encoding(), Encoding::Q8].map(|it| RowFormat::new(it, BLOCK).expect("one block"));

    // The bytes between the rows would be NaN as a scale.
    let (mut bytes, mut own) = (vec![0xFF; rows * stride], vec![0; format.bytes()]);
    let maker = RowMaker::new(&mut random, format);
    for row in bytes.chunks_mut(stride) {
        maker.fill(&mut random, &mut own);
        for (index, out) in row[..format.bytes()].chunks_mut(block.bytes()).enumerate() {
            let copied =
                format.read_block(&own, index).and_then(|it| block.write_block(out, 0, it));
            copied.expect("the block exists");
        }
    }
    let row = |index: usize| &bytes[index * stride..][..format.bytes()];
    let mut x = vec![0; width / BLOCK * x_block.bytes()];
    for out in x.chunks_mut(x_block.bytes()) {
        x_block.write_block(out, 0, input_block(&mut random)).expect("the block is in range");
    }
    let x_blocks =
        x.chunks(x_block.bytes()).map(|it| x_block.read_block(it, 0).expect("one block"));

    let call = case.call("gguf::Matrix::gemv", rows, 1);
    let matrix = call.accept(Matrix::new(format, &bytes, rows, stride))?;
    let all = call.run(rows, f32::NAN, |out| matrix.gemv(kernels, &x, out))?;
    for (index, &actual) in all.iter().enumerate() {
        call.near(index, actual, dot(format, &values(block, row(index)), x_blocks.clone()))?;
    }

    let list = Vec::from_iter((0..rows + 2).map(|_| random.below(rows) as u32));
    let call = case.call("gguf::Matrix::gemv_rows", list.len(), 1);
    let listed = call.run(list.len(), f32::NAN, |out| matrix.gemv_rows(kernels, &list, &x, out))?;
    call.same_bits(list.iter().map(|&row| all[row as usize]), listed)?;

    for same in [false, true] {
        let (list, weights) = terms(&mut random, rows, same);
        let call = case.call("gguf::Matrix::accumulate", list.len(), 1);
        let out =
            call.run(width, Sum::START, |out| matrix.accumulate(kernels, &list, &weights, out))?;
        let terms = list.iter().zip(&weights).map(|(&index, &it)| (row(index as usize), it.into()));
        Sum::of(block, width, terms).compare(call, &out, 0, FINE)?;
    }
    Ok(())
}
