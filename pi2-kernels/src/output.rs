//! Where the results of a batch go.

use core::marker::PhantomData;
use core::ops::Range;

use crate::error::{Error, whole};

/// The result of a product for many tokens, one token after another, or a tile of that result.
///
/// A tile remembers where it lies. A kernel given the whole operands and a tile computes that tile
/// alone, so threads share a product by taking [`tiles`](Self::tiles).
#[derive(Debug)]
pub struct Output<'a> {
    /// The start of the whole result. This value owns only the cells in both ranges.
    cells: *mut f32,
    all_tokens: usize,
    width: usize,
    tokens: Range<usize>,
    columns: Range<usize>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: an `Output` is an exclusive borrow of its cells, like a `&mut [f32]`.
unsafe impl Send for Output<'_> {}

impl<'a> Output<'a> {
    /// A result with `width` columns for each token.
    ///
    /// # Errors
    /// [`Error::Length`] unless `cells` holds whole tokens, [`Error::Width`] for a width of zero.
    pub fn new(cells: &'a mut [f32], width: usize) -> Result<Self, Error> {
        if width == 0 {
            return Err(Error::Width(width));
        }
        let all_tokens = whole("cells of whole tokens", cells.len(), width)?;
        let (tokens, columns) = (0..all_tokens, 0..width);
        Ok(Self {
            cells: cells.as_mut_ptr(),
            all_tokens,
            width,
            tokens,
            columns,
            borrow: PhantomData,
        })
    }

    /// Cuts this into tiles of at most `tokens` by `columns` cells, and at least one.
    pub fn tiles(self, tokens: usize, columns: usize) -> impl Iterator<Item = Self> + Send {
        let cuts = |range: Range<usize>, size: usize| {
            let (size, end) = (size.max(1), range.end);
            range.step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
        };
        let down = cuts(self.tokens.clone(), tokens);
        cuts(self.columns.clone(), columns)
            .flat_map(move |columns| down.clone().map(move |tokens| (tokens, columns.clone())))
            .map(move |(tokens, columns)| self.tile(tokens, columns))
    }

    /// The same tile, for a shorter time.
    pub(crate) fn reborrow(&mut self) -> Output<'_> {
        self.tile(self.tokens(), self.columns())
    }

    fn tile(&self, tokens: Range<usize>, columns: Range<usize>) -> Self {
        Self { tokens, columns, ..*self }
    }

    /// The tokens of the whole result that this covers.
    pub fn tokens(&self) -> Range<usize> {
        self.tokens.clone()
    }

    /// The columns of the whole result that this covers.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// This tile's cells for each of its tokens in turn.
    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let (cells, width, columns) = (self.cells, self.width, self.columns());
        self.tokens().map(move |token| {
            // SAFETY: these cells are the tile's own, and each token's are handed out once.
            unsafe {
                let start = cells.add(token * width + columns.start);
                core::slice::from_raw_parts_mut(start, columns.len())
            }
        })
    }

    /// Tokens and columns of the whole result.
    pub(crate) fn whole(&self) -> (usize, usize) {
        (self.all_tokens, self.width)
    }

    /// The tile's cells, from its first token and from `column` of the whole result.
    pub(crate) fn cells_from(&mut self, column: usize) -> Cells {
        let start = self.cells.wrapping_add(self.tokens.start * self.width + column);
        Cells { start, token_stride: self.width, column_stride: 1 }
    }
}

/// Where a kernel puts a table of results. How many there are follows from its other arguments.
#[derive(Clone, Copy)]
pub(crate) struct Cells {
    pub start: *mut f32,
    pub token_stride: usize,
    pub column_stride: usize,
}

impl Cells {
    #[allow(dead_code, reason = "only some sets use it")]
    pub fn of_one_token(cells: &mut [f32]) -> Self {
        Self { start: cells.as_mut_ptr(), token_stride: cells.len(), column_stride: 1 }
    }

    #[inline(always)]
    pub fn at(self, token: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(token * self.token_stride + column * self.column_stride)
    }

    /// Writes `values` to the first columns of `token`.
    ///
    /// # Safety
    /// Those cells can be written.
    #[inline(always)]
    pub unsafe fn write_token(self, token: usize, values: &[f32]) {
        for (column, &value) in values.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.at(token, column).write(value) };
        }
    }

    /// The same table without its first `tokens` tokens.
    #[allow(dead_code, reason = "the portable set has no GEMM")]
    #[inline(always)]
    pub fn skip_tokens(self, tokens: usize) -> Self {
        Self { start: self.at(tokens, 0), ..self }
    }
}
