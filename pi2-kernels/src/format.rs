//! How weights lie in a row.

use half::f16;

use crate::encoding::Encoding;
use crate::error::{Error, expect, whole};

/// Weights that share one scale.
pub const BLOCK: usize = 32;
/// Blocks that are interleaved into a group, so that each 32-bit vector lane holds its own block.
pub(crate) const LANES: usize = 8;
/// Columns that a group covers: weights of a row, or activations of a token.
pub(crate) const GROUP_WIDTH: usize = LANES * BLOCK;

/// Bytes of a block of `bits`-bit weights, with its scale.
pub(crate) const fn block_bytes(bits: usize) -> usize {
    2 + BLOCK * bits / 8
}

/// Rounds to nearest, ties to even, as vector units do. Right for magnitudes below 2^22.
#[inline]
pub(crate) fn round(value: f32) -> i32 {
    const SHIFT: f32 = 1.5 * (1 << 23) as f32;
    (value + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32
}

/// One block, unpacked: weight `i` is `scale × encoding.value(levels[i])`. In an
/// [input](crate::Input::blocks), activation `i` is `scale × levels[i]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    /// A row stores it as a 16-bit float; see [`Block::round_scale`].
    pub scale: f32,
    /// Each within the encoding's range.
    pub levels: [i8; BLOCK],
}

impl Block {
    /// The scale that will be stored for `scale`. A quantiser should choose levels against this.
    #[inline]
    pub fn round_scale(scale: f32) -> f32 {
        f16::from_f32(scale).to_f32()
    }

    /// The nearest levels to `weights` at `scale`.
    #[inline]
    pub fn with_scale(encoding: Encoding, weights: &[f32; BLOCK], scale: f32) -> Self {
        let scale = Self::round_scale(scale);
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        Self { scale, levels: weights.map(|weight| encoding.nearest(weight * inverse)) }
    }

    /// Refuses a scale or a level that `encoding` cannot store.
    pub(crate) fn check(&self, encoding: Encoding) -> Result<(), Error> {
        let fits = |level: &i8| matches!(level >> (encoding.bits() - 1), 0 | -1);
        let is_valid = f16::from_f32(self.scale).is_finite() && self.levels.iter().all(fits);
        if is_valid { Ok(()) } else { Err(Error::Weight) }
    }
}

/// The exact values of one row of [`Block`]s.
pub(crate) fn dequantize_levels(format: RowFormat, row: &[u8], weights: &mut [f32]) {
    for (index, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        let block = format.place(index).read(format.encoding, row);
        *weights = block.levels.map(|level| block.scale * format.encoding.value(level));
    }
}

/// The encoding and width of a row, which fix its bytes on every instruction set.
///
/// A row of one of GGUF's types is its blocks as GGUF has them. In the crate's own encodings,
/// a block is a little-endian f16 scale and its levels, packed as in GGUF: byte `i` of `n` holds
/// weights `i`, `i + n` and so on, from its low bits up. Every eight blocks form a group: their
/// eight scales, then the first four bytes of each block, then the next four of each, and so on.
/// Blocks left over follow one by one. A row is therefore exactly as long as GGUF's.
///
/// | Encoding | `n` | A level is stored | Bytes of a group |
/// |---|---|---|---|
/// | `Q2` | 8 | plus 2, in two bits | 80 |
/// | `Q4` | 16 | plus 8, in four bits | 144 |
/// | `Q8` | 32 | as a signed byte | 272 |
///
/// So block `b` of a group has its scale at `2 * b`, and its byte `i` at
/// `16 + 32 * (i / 4) + 4 * b + i % 4`. An [input's levels](crate::InputGroup::levels) have the
/// same order, so that each 32-bit lane of a vector multiplies within one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowFormat {
    encoding: Encoding,
    /// The width in the low half and the bytes in the high. With only two fields, a format stays in
    /// registers; with three, short rows were several percent slower.
    sizes: u64,
}

/// Where a block lies in its row.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Offset of the scale.
    pub scale: usize,
    /// Offset of the first four bytes of levels.
    pub levels: usize,
    /// Distance from each four bytes of levels to the next.
    pub step: usize,
}

impl RowFormat {
    /// Rows of `width` weights.
    ///
    /// # Errors
    /// [`Error::Width`] unless `width` is a positive multiple of the encoding's block.
    pub const fn new(encoding: Encoding, width: usize) -> Result<Self, Error> {
        if width == 0 || width > 1 << 24 || !width.is_multiple_of(encoding.block_weights()) {
            return Err(Error::Width(width));
        }
        let bytes = width / encoding.block_weights() * encoding.block_bytes();
        Ok(Self { encoding, sizes: (bytes as u64) << 32 | width as u64 })
    }

    /// How the weights are stored.
    pub const fn encoding(self) -> Encoding {
        self.encoding
    }

    /// Weights in a row.
    #[inline]
    pub const fn width(self) -> usize {
        self.sizes as u32 as usize
    }

    /// Bytes in a row.
    #[inline]
    pub const fn bytes(self) -> usize {
        (self.sizes >> 32) as usize
    }

    /// Runs of [`BLOCK`] columns in a row, each of which meets one block of an input.
    #[inline]
    pub(crate) const fn blocks(self) -> usize {
        self.width() / BLOCK
    }

    /// Whole groups in a row; the blocks after them stand alone.
    #[inline]
    pub(crate) const fn groups(self) -> usize {
        self.blocks() / LANES
    }

    #[inline]
    pub(crate) const fn place(self, block: usize) -> Place {
        self.place_of(block, self.encoding.block_bytes())
    }

    /// The same, for a caller who knows the encoding's block `size` as a constant.
    #[inline(always)]
    pub(crate) const fn place_of(self, block: usize, size: usize) -> Place {
        let lane = block % LANES;
        if block / LANES < self.groups() {
            let group = (block - lane) * size;
            Place { scale: group + 2 * lane, levels: group + 2 * LANES + 4 * lane, step: 4 * LANES }
        } else {
            Place::alone(block * size)
        }
    }

    /// Rounds any number of rows of `weights` to the nearest level.
    ///
    /// # Errors
    /// [`Error::Length`] unless both slices hold the same whole rows. [`Error::Weight`] for a
    /// weight that cannot be stored, leaving `rows` partly written. [`Error::Unsupported`] unless
    /// the encoding is [writable](Encoding::is_writable), `Q5_0` or `Q6_K`.
    pub fn quantize(self, weights: &[f32], rows: &mut [u8]) -> Result<(), Error> {
        let encoding = self.encoding;
        self.same_rows(weights.len(), rows.len())?;
        if !weights.iter().fold(true, |finite, weight| finite & weight.is_finite()) {
            return Err(Error::Weight);
        }
        if let Some(packer) = encoding.definition().packer {
            let blocks = rows.chunks_exact_mut(encoding.block_bytes());
            let mut pairs = weights.chunks_exact(encoding.block_weights()).zip(blocks);
            return pairs.try_for_each(|(weights, block)| (packer.quantize)(weights, block));
        }
        let scale = encoding.levels()?.scale;
        let pairs = weights.chunks_exact(self.width()).zip(rows.chunks_exact_mut(self.bytes()));
        for (weights, row) in pairs {
            for (index, weights) in weights.as_chunks().0.iter().enumerate() {
                self.write_block(row, index, Block::with_scale(encoding, weights, scale(weights)))?;
            }
        }
        Ok(())
    }

    /// The exact values of any number of rows.
    ///
    /// # Errors
    /// [`Error::Length`] unless both slices hold the same whole rows.
    pub fn dequantize(self, rows: &[u8], weights: &mut [f32]) -> Result<(), Error> {
        self.same_rows(weights.len(), rows.len())?;
        let pairs = weights.chunks_exact_mut(self.width()).zip(rows.chunks_exact(self.bytes()));
        for (weights, row) in pairs {
            (self.encoding.definition().dequantize)(self, row, weights);
        }
        Ok(())
    }

    /// Rearranges any number of GGUF rows, Q4_0 or Q8_0 by this encoding, without loss.
    ///
    /// # Errors
    /// [`Error::Length`] unless both slices hold the same whole rows, [`Error::Unsupported`] for
    /// another encoding. [`Error::Weight`] for a scale that is not finite, leaving `rows` partly
    /// written.
    pub fn import_gguf(self, gguf: &[u8], rows: &mut [u8]) -> Result<(), Error> {
        self.encoding.gguf_levels()?;
        whole("bytes of whole GGUF rows", gguf.len(), self.bytes())?;
        expect("bytes of the rows", gguf.len(), rows.len())?;
        let pairs = gguf.chunks_exact(self.bytes()).zip(rows.chunks_exact_mut(self.bytes()));
        for (source, row) in pairs {
            for (index, block) in source.chunks_exact(self.encoding.block_bytes()).enumerate() {
                if !Place::alone(0).read_scale(block).is_finite() {
                    return Err(Error::Weight);
                }
                self.place(index).write(&block[..2], &block[2..], row);
            }
        }
        Ok(())
    }

    /// Unpacks block `index` of one row.
    ///
    /// # Errors
    /// [`Error::Length`] unless `row` is one row, [`Error::Index`] if it has no such block,
    /// [`Error::Unsupported`] unless the encoding is [writable](Encoding::is_writable).
    pub fn read_block(self, row: &[u8], index: usize) -> Result<Block, Error> {
        Ok(self.checked_place(row, index)?.read(self.encoding, row))
    }

    /// Stores block `index` of one row, for callers with a quantiser of their own. Besides the
    /// [writable](Encoding::is_writable) encodings it takes `Q5_0`.
    ///
    /// # Errors
    /// [`Error::Length`] unless `row` is one row, [`Error::Index`] if it has no such block,
    /// [`Error::Weight`] if the scale or a level is out of range, [`Error::Unsupported`] for another
    /// encoding.
    pub fn write_block(self, row: &mut [u8], index: usize, block: Block) -> Result<(), Error> {
        if let Some(store) = self.encoding.definition().packer.and_then(|packer| packer.store) {
            let size = self.encoding.block_bytes();
            self.check_index(row, index).and_then(|()| block.check(self.encoding))?;
            store(block, &mut row[index * size..][..size]);
            return Ok(());
        }
        let place = self.checked_place(row, index)?;
        block.check(self.encoding)?;
        let (bits, scale) = (self.encoding.bits(), f16::from_f32(block.scale));
        let (bias, mut packed) = (self.encoding.levels()?.bias, [0; BLOCK]);
        let packed = &mut packed[..BLOCK * bits / 8];
        for (plane, levels) in block.levels.chunks_exact(packed.len()).enumerate() {
            for (byte, level) in packed.iter_mut().zip(levels) {
                *byte |= ((level + bias) as u8) << (plane * bits);
            }
        }
        place.write(&scale.to_le_bytes(), packed, row);
        Ok(())
    }

    fn checked_place(self, row: &[u8], index: usize) -> Result<Place, Error> {
        self.encoding.levels()?;
        self.check_index(row, index).map(|()| self.place(index))
    }

    fn check_index(self, row: &[u8], index: usize) -> Result<(), Error> {
        expect("bytes of the row", self.bytes(), row.len())?;
        if index >= self.blocks() {
            return Err(Error::Index { index, count: self.blocks() });
        }
        Ok(())
    }

    fn same_rows(self, weights: usize, bytes: usize) -> Result<(), Error> {
        let rows = whole("weights of whole rows", weights, self.width())?;
        expect("bytes of the rows", rows * self.bytes(), bytes)
    }
}

impl Place {
    /// A block outside any group, starting at `offset`.
    pub const fn alone(offset: usize) -> Self {
        Self { scale: offset, levels: offset + 2, step: 4 }
    }

    #[inline]
    fn read_scale(self, row: &[u8]) -> f32 {
        f16::from_le_bytes([row[self.scale], row[self.scale + 1]]).to_f32_const()
    }

    #[inline(always)]
    pub fn read(self, encoding: Encoding, row: &[u8]) -> Block {
        let (bits, bias) = (encoding.bits(), encoding.levels().map_or(0, |levels| levels.bias));
        let mut packed = [0; BLOCK];
        let packed = &mut packed[..BLOCK * bits / 8];
        for (index, word) in packed.chunks_exact_mut(4).enumerate() {
            word.copy_from_slice(&row[self.levels + index * self.step..][..4]);
        }
        let mut levels = [0; BLOCK];
        for (plane, levels) in levels.chunks_exact_mut(packed.len()).enumerate() {
            for (level, byte) in levels.iter_mut().zip(&*packed) {
                let stored = (byte >> (plane * bits)) & (u8::MAX >> (8 - bits));
                *level = stored as i8 - bias;
            }
        }
        Block { scale: self.read_scale(row), levels }
    }

    fn write(self, scale: &[u8], packed: &[u8], row: &mut [u8]) {
        row[self.scale..][..2].copy_from_slice(scale);
        for (index, word) in packed.chunks_exact(4).enumerate() {
            row[self.levels + index * self.step..][..4].copy_from_slice(word);
        }
    }
}
