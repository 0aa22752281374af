//! Where a tensor lies in its file, and how it is stored.

use std::ops::Range;

use anyhow::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use pi2_kernels::{Encoding, RowFormat};

use super::file::WeightFile;

/// Ten times the tensors of Qwen3's largest mixture, once its experts are unstacked.
pub(super) const MAX_TENSORS: usize = 400_000;

macro_rules! tensor_types {
    ($($name:ident = $number:literal,)*) => {
        /// A storage format, numbered as in GGUF.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types, missing_docs, reason = "these are GGUF's own names")]
        pub enum TensorType {
            $($name = $number,)*
        }

        impl TensorType {
            /// Every format that can be read.
            pub const ALL: [Self; [$($number),*].len()] = [$(Self::$name),*];
        }
    };
}

tensor_types! {
    F32 = 0, F16 = 1, BF16 = 30,
    Q8_0 = 8, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39,
    IQ1_S = 19, IQ1_M = 29, IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21,
    TQ1_0 = 34, TQ2_0 = 35, Q1_0 = 41, Q2_0 = 42,
}

impl TensorType {
    /// The kernels' encoding whose rows are these bytes.
    pub fn encoding(self) -> Encoding {
        Encoding::from_gguf(self as u32).expect("the kernels have every type that is listed")
    }

    /// Whether its weights come in blocks that share a scale.
    pub fn is_quantised(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The bits for each weight, not counting scales.
    pub fn bits(self) -> u32 {
        self.encoding().bits() as u32
    }

    /// The weights and the bytes of a block. Floats stand alone here, though not for the kernels.
    fn block(self) -> (usize, usize) {
        let encoding = self.encoding();
        match self.is_quantised() {
            true => (encoding.block_weights(), encoding.block_bytes()),
            false => (1, encoding.block_bytes() / encoding.block_weights()),
        }
    }

    /// The size of so many weights, unless they are not whole blocks or it overflows.
    pub fn bytes(self, weights: usize) -> Option<usize> {
        let (len, bytes) = self.block();
        (weights / len).checked_mul(bytes).filter(|_| weights.is_multiple_of(len))
    }

    /// The weights in so many bytes of whole blocks.
    pub fn weights(self, bytes: usize) -> usize {
        let (len, size) = self.block();
        bytes / size * len
    }

    /// Converts whole blocks; `values` has room for exactly their weights.
    pub fn dequantize(self, bytes: &[u8], values: &mut [f32]) -> Result<()> {
        match self {
            Self::F32 => {
                let words = bytes.as_chunks().0;
                values.iter_mut().zip(words).for_each(|(v, &word)| *v = f32::from_le_bytes(word));
            }
            Self::BF16 => {
                let widen = |&[low, high]: &[u8; 2]| f32::from_le_bytes([0, 0, low, high]);
                values.iter_mut().zip(bytes.as_chunks().0).for_each(|(v, pair)| *v = widen(pair));
            }
            Self::F16 => {
                let halves = bytes.as_chunks().0.iter().copied().map(f16::from_le_bytes);
                halves.collect::<Vec<_>>().convert_to_f32_slice(values);
            }
            _ => RowFormat::new(self.encoding(), self.block().0)?.dequantize(bytes, values)?,
        }
        Ok(())
    }
}

/// How a file's rows differ from those of `transformers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RowOrder {
    Same,
    /// The two halves of each head are interleaved, for RoPE that rotates adjacent pairs.
    RopePairs {
        head: usize,
    },
    /// Each row is a column of a matrix with this many, from its column `first` on.
    Columns {
        count: usize,
        first: usize,
    },
    /// All queries, then all keys, then all values, instead of a group of queries followed by its
    /// key and value.
    QueriesFirst {
        head: usize,
        heads: usize,
        kv_heads: usize,
    },
}

impl RowOrder {
    /// Where `rows` are stored, in their order.
    pub(super) fn runs(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let len = if self == Self::Same { rows.len().max(1) } else { 1 };
        rows.step_by(len).map(move |row| self.stored(row)..self.stored(row) + len)
    }

    fn stored(self, row: usize) -> usize {
        match self {
            Self::Same => row,
            Self::Columns { first, .. } => first + row,
            Self::RopePairs { head } => {
                let (half, within) = (head / 2, row % head);
                row - within + within % half * 2 + within / half
            }
            Self::QueriesFirst { head, heads, kv_heads } => {
                let queries = heads / kv_heads;
                let (group, member) = (row / head / (queries + 2), row / head % (queries + 2));
                let stored_head = match member.checked_sub(queries) {
                    None => group * queries + member,
                    Some(key_or_value) => heads + key_or_value * kv_heads + group,
                };
                stored_head * head + row % head
            }
        }
    }
}

/// A tensor that has been checked to lie inside its file.
#[derive(Clone)]
pub(super) struct Tensor {
    pub file: usize,
    pub offset: u64,
    pub bytes: u64,
    pub kind: TensorType,
    pub shape: Vec<usize>,
    pub order: RowOrder,
}

impl Tensor {
    pub(super) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub(super) fn row_len(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Fills `bytes` with whole rows, starting at `first`.
    pub(super) fn read_rows(
        &self,
        source: &WeightFile,
        first: usize,
        row_bytes: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let offset = |row| self.offset + self.order.stored(row) as u64 * row_bytes as u64;
        if self.order == RowOrder::Same {
            return source.read_at(offset(first), bytes);
        }
        if let RowOrder::Columns { count, .. } = self.order {
            let size = row_bytes / self.row_len();
            let mut run = vec![0; bytes.len() / self.row_len()];
            for input in 0..self.row_len() {
                let start = (input * count + self.order.stored(first)) as u64 * size as u64;
                source.read_at(self.offset + start, &mut run)?;
                for (row, value) in bytes.chunks_exact_mut(row_bytes).zip(run.chunks_exact(size)) {
                    row[input * size..][..size].copy_from_slice(value);
                }
            }
            return Ok(());
        }
        let mut rows = bytes.chunks_exact_mut(row_bytes).zip(first..);
        rows.try_for_each(|(bytes, row)| source.read_at(offset(row), bytes))
    }
}
