//! A graph against the CPU's kernels. QNN reports success for some graphs whose numbers are wrong.

use pi2_kernels::{InputGroup, Kernels, Matrix, RowFormat};

use super::BAD_WEIGHTS;
use super::program::{Batch, Kind, Program, Scratch, Shape};
use super::weights::{Held, Unpacked};
use crate::accel::device::{Fault, rounded};
use crate::workers::Inline;

/// Rounding costs under 1%, and a wrong graph is wrong by tens.
const TOLERANCE: f32 = 0.03;
/// A few sparse neurons may all stay silent, or sit at their threshold, for one input.
const ATTEMPTS: usize = 3;

struct Noise(u64);

impl Noise {
    /// Values from `-size` to `size`.
    fn values(&mut self, len: usize, size: f32) -> Vec<f32> {
        let mut next = || {
            self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            size * ((self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0)
        };
        (0..len).map(|_| next()).collect()
    }

    /// Weights for a graph that takes them as inputs, as the CPU reads them and unpacked.
    fn weights(&mut self, shape: Shape) -> Result<(Vec<u8>, Unpacked), pi2_kernels::Error> {
        let (row, mut unpacked) = (shape.row(), Unpacked::default());
        let size = 2.0 / (row.width() as f32).sqrt();
        let Kind::Streamed(format) = shape.kind else {
            let mut bytes = vec![0; shape.neurons * row.bytes()];
            row.quantize(&self.values(shape.neurons * row.width(), size), &mut bytes)?;
            unpacked.set_matrix(row, &bytes, &Inline)?;
            return Ok((bytes, unpacked));
        };
        let mut bytes = vec![0; shape.neurons * format.bytes()];
        for bundle in bytes.chunks_mut(format.bytes()) {
            let neuron = format.split_mut(bundle)?;
            let biases = neuron.biases.as_chunks_mut().0.iter_mut().zip(self.values(2, 1.0));
            biases.for_each(|(bytes, bias)| *bytes = bias.to_le_bytes());
            for part in
                [neuron.gate, neuron.up, neuron.down].into_iter().filter(|it| !it.is_empty())
            {
                row.quantize(&self.values(row.width(), size), part)?;
            }
        }
        let bundles: Vec<_> = bytes.chunks(format.bytes()).collect();
        unpacked.set_bundles(format, (0, shape.neurons), &bundles, &Inline)?;
        Ok((bytes, unpacked))
    }
}

/// Whether [`check`] can make weights of this format. Most of GGUF's types can only be read.
pub(super) fn can_check(row: RowFormat) -> bool {
    row.quantize(&[], &mut []).is_ok()
}

/// Runs a whole batch of noise through `program`: with its `held` weights, or with noise for them.
pub(super) fn check(
    program: &Program,
    held: Option<Held>,
    scratch: &mut Scratch,
) -> Result<(), Fault> {
    let (shape, mut noise) = (program.shape, Noise(1));
    let made = if held.is_some() { Ok(Default::default()) } else { noise.weights(shape) };
    let (bytes, unpacked) = made.map_err(|_| BAD_WEIGHTS)?;
    let bytes = held.map_or(&bytes[..], |held| held.bytes);
    let mut agrees = true;
    for _ in 0..ATTEMPTS {
        let x = rounded(&noise.values(shape.batch * shape.row().width(), 2.0)).collect();
        let mask = noise.values(held.map_or(0, |_| shape.batch * shape.neurons), 1.0);
        let batch = Batch { x, mask: mask.iter().map(|&it| it > -0.5).collect() };
        let expected = on_cpu(shape, bytes, &batch).map_err(|_| BAD_WEIGHTS)?;
        let actual = program.run(&batch, &unpacked, scratch)?;
        let size: f32 = expected.iter().map(|it| it * it).sum();
        let error: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e) * (a - e)).sum();
        match error <= TOLERANCE * TOLERANCE * size {
            true if size > 0.0 => return Ok(()),
            close => agrees &= close,
        }
    }
    if agrees { Ok(()) } else { Err(Fault::new("a graph's results differ from the CPU's")) }
}

fn on_cpu(shape: Shape, bytes: &[u8], batch: &Batch) -> Result<Vec<f32>, pi2_kernels::Error> {
    let (kernels, width) = (Kernels::detect(), shape.row().width());
    let mut groups = vec![InputGroup::ZERO; InputGroup::needed(1, width)];
    let mut all = vec![0.0; shape.batch * shape.columns()];
    for (token, (x, out)) in batch.x.chunks(width).zip(all.chunks_mut(shape.columns())).enumerate()
    {
        let x = kernels.quantize(x, width, &mut groups)?;
        match shape.kind {
            Kind::Product(row) => kernels.gemv(Matrix::new(row, bytes)?, x, out)?,
            Kind::Held(format) | Kind::Streamed(format) => {
                let bundles = (token * shape.neurons..).zip(bytes.chunks(format.bytes()));
                let selected = bundles.filter(|it| batch.mask.get(it.0) != Some(&false));
                kernels.ffn(format, &selected.map(|it| it.1).collect::<Vec<_>>(), x, 1.0, out)?;
            }
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use pi2_kernels::Encoding::*;

    use super::*;

    #[test]
    fn only_matrices_whose_noise_can_be_made_are_taken() {
        for (encoding, is_taken) in [(Q4, true), (Q8, true), (Q6_K, true), (Q4_K, false)] {
            let row = RowFormat::new(encoding, 256).unwrap();
            let shape = Shape { kind: Kind::Product(row), neurons: 2, batch: 1 };
            assert_eq!(can_check(row), is_taken, "{encoding:?}");
            assert_eq!(Noise(1).weights(shape).is_ok(), is_taken, "{encoding:?}");
        }
    }
}
