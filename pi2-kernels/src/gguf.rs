//! Sparse products on GGUF's Q4_0 and Q8_0 tensors as they lie in memory, for engines that keep
//! their own weights.
//!
//! Use this module if your activations are already Q8_0 blocks, if your rows have gaps between them,
//! or to accumulate rows without converting them. Otherwise use the crate's own
//! [`Matrix`](crate::Matrix), which multiplies by every type of GGUF, and has every operation after
//! [`RowFormat::import_gguf`]. Here the two types are named [`Encoding::Q4`] and [`Encoding::Q8`].
//!
//! ```
//! use pi2_kernels::{Encoding, Kernels, RowFormat, gguf};
//!
//! // A block is an f16 scale, here one, and its levels. Q4_0 stores each plus eight.
//! let block = |levels: &[u8]| [&[0x00, 0x3C], levels].concat();
//! let tensor = [block(&[0x99; 16]), block(&[0xAA; 16]), block(&[0x55; 16])].concat();
//! let activations = block(&[2; 32]);
//!
//! let format = RowFormat::new(Encoding::Q4, 32)?;
//! let matrix = gguf::Matrix::new(format, &tensor, 3, format.bytes())?;
//! let mut y = [0.0; 2];
//! matrix.gemv_rows(Kernels::detect(), &[2, 0], &activations, &mut y)?;
//! assert_eq!(y, [-192.0, 64.0]);
//! # Ok::<(), pi2_kernels::Error>(())
//! ```

use core::array::from_fn;

use crate::encoding::{Encoding, Levels, peak};
use crate::error::{Error, check_indices, expect};
use crate::format::{BLOCK, Block, GROUP_WIDTH, LANES, Place, RowFormat};
use crate::input::InputGroup;
use crate::isa::GgufOps;
use crate::kernels::Kernels;
use crate::rows::{RUN, RowList};

/// Groups of activations that are held on the stack at once.
const SPAN: usize = if cfg!(target_pointer_width = "64") { 16 } else { 4 };
/// Bytes of a Q8_0 block.
const INPUT_BLOCK: usize = Encoding::Q8.block_bytes();

/// Rows of Q4_0 or Q8_0 blocks, borrowed. They need no alignment.
///
/// To share a product between threads, give each a part of the list, or a matrix over its rows.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    format: RowFormat,
    bytes: &'a [u8],
    rows: usize,
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// `rows` rows with the encoding and width of `format`, `stride` bytes from each to the next
    /// (`nb[1]` in ggml). Bytes between and after the rows are never read.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless the encoding is `Q4` or `Q8`. [`Error::Length`] if `stride` is
    /// less than a row, or `bytes` ends before the last row does.
    pub fn new(
        format: RowFormat,
        bytes: &'a [u8],
        rows: usize,
        stride: usize,
    ) -> Result<Self, Error> {
        format.encoding().gguf_levels()?;
        expect("least stride of the rows", format.bytes(), stride.min(format.bytes()))?;
        let end = |last: usize| last.saturating_mul(stride).saturating_add(format.bytes());
        let needed = rows.checked_sub(1).map_or(0, end);
        expect("bytes of the rows", needed, bytes.len().min(needed))?;
        Ok(Self { format, bytes, rows, stride })
    }

    /// Sets `out[r]` to the product of row `r` with `x`, one token as Q8_0 blocks.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree. [`Error::Unsupported`] if `x` holds a level of
    /// -128, which no Q8_0 quantiser writes.
    pub fn gemv(self, kernels: Kernels, x: &[u8], out: &mut [f32]) -> Result<(), Error> {
        expect("length of the output", self.rows, out.len())?;
        self.dots(kernels, |index| index, x, out)
    }

    /// Sets `out[i]` to the product of row `rows[i]` with `x`, reading no other row.
    ///
    /// # Errors
    /// As for [`gemv`](Self::gemv), and [`Error::Index`] for a row that does not exist.
    pub fn gemv_rows(
        self,
        kernels: Kernels,
        rows: &[u32],
        x: &[u8],
        out: &mut [f32],
    ) -> Result<(), Error> {
        expect("length of the output", rows.len(), out.len())?;
        check_indices(rows, self.rows)?;
        self.dots(kernels, |index| rows[index] as usize, x, out)
    }

    /// Adds `weights[i]` times row `rows[i]` to `out`, for each `i`, reading no other row: the down
    /// projection of the neurons that fired, once that matrix is [transposed](Self::transpose).
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree, [`Error::Index`] for a row that does not exist.
    pub fn accumulate(
        self,
        kernels: Kernels,
        rows: &[u32],
        weights: &[f32],
        out: &mut [f32],
    ) -> Result<(), Error> {
        expect("number of weights", rows.len(), weights.len())?;
        expect("length of the output", self.format.width(), out.len())?;
        check_indices(rows, self.rows)?;
        for (rows, weights) in rows.chunks(RUN).zip(weights.chunks(RUN)) {
            let list = RowList::new(self.format, rows.iter().map(|&row| self.row(row as usize)));
            // SAFETY: `kernels` proves the instructions, and the sizes have just been checked.
            unsafe { (self.ops(kernels).accumulate)(list.rows(), weights, out) };
        }
        Ok(())
    }

    /// Writes the transpose to `out`, as GGUF rows of `encoding` with no gap between them. For a
    /// down projection that is a row for each neuron.
    ///
    /// Scales run along a row, so every weight is rounded a second time. The result is that loss:
    /// the sum of the squared changes over the sum of the squared weights. From Q4_0 to Q4_0 it is
    /// about as large as the first rounding's, and to Q8_0 some 250 times smaller. Where the
    /// original weights are at hand, transpose those instead.
    ///
    /// # Errors
    /// [`Error::Width`] unless the number of rows is a multiple of [`BLOCK`], [`Error::Length`]
    /// unless `out` is exactly the transpose, [`Error::Unsupported`] unless `encoding` is `Q4` or
    /// `Q8`. [`Error::Weight`] for a weight that cannot be stored, leaving `out` partly written.
    pub fn transpose(self, encoding: Encoding, out: &mut [u8]) -> Result<f32, Error> {
        let levels = encoding.gguf_levels()?;
        let (row_bytes, source) = (RowFormat::new(encoding, self.rows)?.bytes(), self.format);
        expect("bytes of the transpose", row_bytes.saturating_mul(source.width()), out.len())?;
        // A row of one block is laid out as in GGUF.
        let one = RowFormat::new(encoding, BLOCK)?;
        let (mut lost, mut total) = (0f64, 0f64);
        for (column, out) in out.chunks_exact_mut(BLOCK * row_bytes).enumerate() {
            let place = Place::alone(column * source.encoding().block_bytes());
            for index in 0..self.rows / BLOCK {
                let tile: [Block; BLOCK] =
                    from_fn(|row| place.read(source.encoding(), self.row(BLOCK * index + row)));
                if !tile.iter().all(|block| block.scale.is_finite()) {
                    return Err(Error::Weight);
                }
                for (neuron, out) in out.chunks_exact_mut(row_bytes).enumerate() {
                    let weights =
                        from_fn(|row| tile[row].scale * f32::from(tile[row].levels[neuron]));
                    let (block, error) = best_block(encoding, levels, &weights);
                    one.write_block(&mut out[index * one.bytes()..][..one.bytes()], 0, block)?;
                    lost += f64::from(error);
                    total += f64::from(weights.iter().map(|weight| weight * weight).sum::<f32>());
                }
            }
        }
        Ok(if total > 0.0 { (lost / total) as f32 } else { 0.0 })
    }

    /// Sets `out[i]` to the product of row `row(i)`, which exists, with `x`.
    fn dots(
        self,
        kernels: Kernels,
        row: impl Fn(usize) -> usize,
        x: &[u8],
        out: &mut [f32],
    ) -> Result<(), Error> {
        expect("bytes of Q8_0 activations", self.format.blocks() * INPUT_BLOCK, x.len())?;
        let x = x.as_chunks::<INPUT_BLOCK>().0;
        // Not short-circuiting, so that it vectorises.
        if x.iter()
            .any(|block| block[2..].iter().fold(false, |seen, &level| seen | (level == 0x80)))
        {
            return Err(Error::Unsupported("Q8_0 activations hold -128; clamp levels to ±127"));
        }
        let (ops, encoding, count) = (self.ops(kernels), self.format.encoding(), out.len());
        let (mut groups, mut products) = ([InputGroup::ZERO; SPAN], [0.0; RUN]);
        out.fill(0.0);
        for (span, x) in x.chunks(SPAN * LANES).enumerate() {
            let format = RowFormat::new(encoding, x.len() * BLOCK)?;
            let groups = &mut groups[..format.width().div_ceil(GROUP_WIDTH)];
            import(x, ops.interleaved_input, groups);
            let offset = span * SPAN * LANES * encoding.block_bytes();
            for (first, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
                let list =
                    RowList::new(format, (first..count).map(|i| &self.row(row(i))[offset..]));
                // SAFETY: `kernels` proves the instructions, and the groups are as wide as `format`.
                unsafe { (ops.gemv)(list.rows(), groups, &mut products[..out.len()]) };
                out.iter_mut().zip(products).for_each(|(out, product)| *out += product);
            }
        }
        Ok(())
    }

    #[inline]
    fn row(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.stride..][..self.format.bytes()]
    }

    fn ops(self, kernels: Kernels) -> &'static GgufOps {
        kernels
            .ops(self.format)
            .gguf
            .as_ref()
            .expect("an encoding that GGUF has brings its kernels")
    }
}

impl core::fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let mut f = f.debug_struct("Matrix");
        f.field("format", &self.format).field("rows", &self.rows).field("stride", &self.stride);
        f.finish()
    }
}

/// Copies Q8_0 blocks to where the kernels read them, and sums each once for all the rows.
fn import(blocks: &[[u8; INPUT_BLOCK]], interleaved: bool, groups: &mut [InputGroup]) {
    for (blocks, group) in blocks.chunks(LANES).zip(groups) {
        for (lane, block) in blocks.iter().enumerate() {
            let scale = Place::alone(0).read(Encoding::Q8, block).scale;
            let levels: &[i8] = bytemuck::cast_slice(&block[2..]);
            let (start, step) = InputGroup::place(lane, interleaved && blocks.len() == LANES);
            if step == 4 {
                group.levels[start..][..BLOCK].copy_from_slice(levels);
            } else {
                for (index, four) in levels.chunks_exact(4).enumerate() {
                    group.levels[start + index * step..][..4].copy_from_slice(four);
                }
            }
            group.set_scale(lane, scale, levels.iter().map(|&level| i32::from(level)).sum());
        }
    }
}

/// The best of a few scales around GGUF's own, and its squared error.
fn best_block(encoding: Encoding, levels: &Levels, weights: &[f32; BLOCK]) -> (Block, f32) {
    let attempt = |scale: f32| {
        let block = Block::with_scale(encoding, weights, scale);
        let errors = weights.iter().zip(block.levels).map(|(w, l)| w - block.scale * f32::from(l));
        (block, errors.map(|error| error * error).sum::<f32>())
    };
    let (plain, peak) = (attempt((levels.scale)(weights)), peak(weights));
    let others = levels.peak_levels.iter().map(|level| attempt(peak / level));
    others.fold(plain, |best, next| if next.1 < best.1 { next } else { best })
}
