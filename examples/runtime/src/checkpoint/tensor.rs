//! Where a tensor lies in its file, and how it is stored.

use anyhow::Result;

use super::source::Source;

/// Ten times the tensors of Qwen3's largest mixture, once its experts are unstacked.
pub(super) const MAX_TENSORS: usize = 400_000;

/// A storage format, numbered as in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, missing_docs, reason = "these are GGUF's own names")]
pub enum TensorType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
}

impl TensorType {
    /// Every format that can be read.
    pub const ALL: [Self; 15] = {
        use TensorType::*;
        [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
    };

    /// Bits for each weight, weights in a block, and bytes in a block.
    const fn sizes(self) -> (u32, usize, usize) {
        match self {
            Self::F32 => (32, 1, 4),
            Self::F16 | Self::BF16 => (16, 1, 2),
            Self::Q8_0 => (8, 32, 34),
            Self::Q4_0 | Self::IQ4_NL => (4, 32, 18),
            Self::Q4_1 => (4, 32, 20),
            Self::Q5_0 => (5, 32, 22),
            Self::Q5_1 => (5, 32, 24),
            Self::Q2_K => (2, 256, 84),
            Self::Q3_K => (3, 256, 110),
            Self::Q4_K => (4, 256, 144),
            Self::Q5_K => (5, 256, 176),
            Self::Q6_K => (6, 256, 210),
            Self::IQ4_XS => (4, 256, 136),
        }
    }

    /// The bits for each weight, not counting scales.
    pub const fn bits(self) -> u32 {
        self.sizes().0
    }

    pub(super) const fn block_len(self) -> usize {
        self.sizes().1
    }

    pub(super) const fn block_bytes(self) -> usize {
        self.sizes().2
    }

    /// The size of so many weights, unless they are not whole blocks or it overflows.
    pub fn bytes(self, weights: usize) -> Option<usize> {
        let whole = weights.is_multiple_of(self.block_len());
        (weights / self.block_len()).checked_mul(self.block_bytes()).filter(|_| whole)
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
    /// All queries, then all keys, then all values, instead of a group of queries followed by its
    /// key and value.
    QueriesFirst {
        head: usize,
        heads: usize,
        kv_heads: usize,
    },
}

impl RowOrder {
    fn stored(self, row: usize) -> usize {
        match self {
            Self::Same => row,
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
        source: &Source,
        first: usize,
        row_bytes: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let offset = |row| self.offset + self.order.stored(row) as u64 * row_bytes as u64;
        if self.order == RowOrder::Same {
            return source.read_at(offset(first), bytes);
        }
        let mut rows = bytes.chunks_exact_mut(row_bytes).zip(first..);
        rows.try_for_each(|(bytes, row)| source.read_at(offset(row), bytes))
    }
}
