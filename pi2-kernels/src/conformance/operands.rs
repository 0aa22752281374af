//! Operands that no kernel had a part in, so that a failure is that of the operation which it names.

use alloc::vec;
use alloc::vec::Vec;

use crate::format::{BLOCK, LANES};
use crate::random::{Random, RowMaker};
use crate::{Block, Input, InputGroup, Matrix, RowFormat};

/// Rows at any alignment.
pub(super) struct Weights {
    format: RowFormat,
    bytes: Vec<u8>,
    start: usize,
}

impl Weights {
    pub fn new(random: &mut Random, format: RowFormat, rows: usize) -> Self {
        let start = random.below(64);
        let mut bytes = vec![0xFF; start + rows * format.bytes()];
        RowMaker::new(random, format).fill(random, &mut bytes[start..]);
        Self { format, bytes, start }
    }

    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.format, &self.bytes[self.start..]).expect("whole rows")
    }

    pub fn row(&self, index: usize) -> &[u8] {
        self.matrix().row(index).expect("the row exists")
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// Quantised tokens.
pub(super) struct Tokens {
    groups: Vec<InputGroup>,
    width: usize,
}

impl Tokens {
    pub fn new(random: &mut Random, width: usize, tokens: usize) -> Self {
        Self::of(width, tokens, |_| input_block(random))
    }

    /// `block` is given each block's number within its token.
    pub fn of(width: usize, tokens: usize, mut block: impl FnMut(usize) -> Block) -> Self {
        let (mut groups, blocks) = (used_scratch(InputGroup::needed(tokens, width)), width / BLOCK);
        for groups in groups.chunks_mut(InputGroup::needed(1, width)) {
            for index in 0..blocks {
                let whole_group = index / LANES < blocks / LANES;
                groups[index / LANES].set_block(index % LANES, whole_group, &block(index));
            }
        }
        Self { groups, width }
    }

    /// Tokens with one block whose scale is `bad`, as a quantiser leaves it.
    pub fn poisoned(random: &mut Random, width: usize, tokens: usize, bad: f32) -> Self {
        let at = random.below(width / BLOCK);
        let poisoned = Block { scale: bad, levels: [0; BLOCK] };
        Self::of(width, tokens, |index| if index == at { poisoned } else { input_block(random) })
    }

    pub fn bytes(width: usize, tokens: usize) -> usize {
        InputGroup::needed(tokens, width) * size_of::<InputGroup>()
    }

    pub fn all(&self) -> Input<'_> {
        Input::new(&self.groups, self.width).expect("whole tokens")
    }

    pub fn token(&self, index: usize) -> Input<'_> {
        self.all().token(index).expect("the token exists")
    }
}

/// Activations of up to four, and now and then all zero.
pub(super) fn input_block(random: &mut Random) -> Block {
    let scale = random.below(5) as f32 * (1.0 + random.unit() / 16.0) / 136.0;
    Block { scale, levels: random.levels(-127, 127) }
}

/// Groups as an earlier use may have left them: every float is NaN.
pub(super) fn used_scratch(groups: usize) -> Vec<InputGroup> {
    let mut groups = vec![InputGroup::ZERO; groups];
    bytemuck::cast_slice_mut(&mut groups).fill(u8::MAX);
    groups
}

/// Rows to sum, and their weights. One row many times over gives the largest integer sums.
pub(super) fn terms(random: &mut Random, rows: usize, same: bool) -> (Vec<u32>, Vec<f32>) {
    let term = |_| if same { (0, -3.0) } else { (random.below(rows) as u32, 10.0 * random.unit()) };
    (0..if same { 33 } else { rows.min(80) }).map(term).unzip()
}
