//! The lists of rows that kernels work through.

use core::marker::PhantomData;

use crate::format::{Block, RowFormat};

/// The length of a *run*: the most rows in one call of a kernel, other than a batched accumulate.
pub(crate) const RUN: usize = 32;
/// Rows that a kernel may read side by side. RAM serves a few streams a quarter faster than one.
pub(crate) const STREAMS: usize = 4;
/// The most rows by which a prefetch leads.
const MAX_LEAD: usize = 8;
/// Bytes by which a prefetch should lead, to hide the latency of RAM.
const LEAD_BYTES: usize = 2048;

/// The rows that a [kernel](crate::KernelSet) is given: from one to 32, of one format. They may lie
/// anywhere, in any order and at any alignment, and one may come twice.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    format: RowFormat,
    /// Each points to `format.bytes()` bytes that live for `'a`.
    starts: &'a [*const u8],
    /// As many as `starts` each, and never dereferenced.
    ahead: &'a [*const u8],
    successors: &'a [*const u8],
    /// Whether `ahead` holds consecutive pieces of one stretch of memory: see [`Self::stream`].
    streams: bool,
}

impl<'a> Rows<'a> {
    /// The format of every row, which says how its bytes lie.
    #[inline(always)]
    pub fn format(self) -> RowFormat {
        self.format
    }

    /// How many rows there are.
    #[inline(always)]
    #[allow(clippy::len_without_is_empty, reason = "a kernel is given at least one")]
    pub fn len(self) -> usize {
        self.starts.len()
    }

    /// The start of each row, valid for reading `format().bytes()` bytes.
    #[inline(always)]
    pub(crate) fn starts(self) -> &'a [*const u8] {
        self.starts
    }

    /// For each row, the start of one that will be needed soon. It may dangle.
    #[inline(always)]
    #[allow(dead_code, reason = "the portable kernels do not prefetch")]
    pub(crate) fn ahead(self) -> &'a [*const u8] {
        self.ahead
    }

    /// For each row, the next in its stream when rows are read [`STREAMS`] at a time. It may dangle.
    #[inline(always)]
    #[allow(dead_code, reason = "the portable kernels do not prefetch")]
    pub(crate) fn successors(self) -> &'a [*const u8] {
        self.successors
    }

    /// If these rows have been prefetched already, the start of the memory that comes next. The
    /// kernel should prefetch as many bytes of it as the rows have, in order. It may dangle.
    #[inline(always)]
    #[allow(dead_code, reason = "the portable kernels do not prefetch")]
    pub(crate) fn stream(self) -> Option<*const u8> {
        self.ahead.first().copied().filter(|_| self.streams)
    }

    /// The bytes of each row.
    #[inline(always)]
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        // SAFETY: the invariant of `starts`.
        self.starts()
            .iter()
            .map(move |&row| unsafe { core::slice::from_raw_parts(row, self.format.bytes()) })
    }

    /// The bytes of one row.
    ///
    /// # Panics
    /// If there is no such row.
    #[inline]
    pub fn row(self, row: usize) -> &'a [u8] {
        // SAFETY: the invariant of `starts`.
        unsafe { core::slice::from_raw_parts(self.starts[row], self.format.bytes()) }
    }

    /// Block `index` of one row, unpacked.
    ///
    /// # Panics
    /// If there is no such block, or the encoding is one of GGUF's types. For those there are the
    /// [bytes](Self::row), and [`RowFormat::dequantize`].
    #[inline]
    pub fn block(self, row: usize, index: usize) -> Block {
        self.format.read_block(self.row(row), index).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl core::fmt::Debug for Rows<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Rows").field("format", &self.format).field("len", &self.len()).finish()
    }
}

/// Collects [`Rows`] on the stack.
pub(crate) struct RowList<'a> {
    format: RowFormat,
    /// The rows, then where reading goes on after them.
    starts: [*const u8; 2 * RUN],
    len: usize,
    /// Row `r` prefetches entry `r + lead` of `starts`. With [`RUN`], those entries are a stream.
    lead: usize,
    rows: PhantomData<&'a [u8]>,
}

impl<'a> RowList<'a> {
    /// Lists the first [`RUN`] of `rows`, each cut to its first row's bytes. Prefetching runs on
    /// into the rest of `rows`, which may have another format.
    #[inline(always)]
    pub fn new(format: RowFormat, mut rows: impl Iterator<Item = &'a [u8]>) -> Self {
        let lead = LEAD_BYTES.div_ceil(format.bytes()).min(MAX_LEAD);
        let mut starts = [core::ptr::null(); 2 * RUN];
        let mut found = 0;
        while found < RUN + MAX_LEAD {
            let Some(row) = rows.next() else { break };
            assert!(row.len() >= format.bytes() || found >= RUN, "a list is of whole rows");
            starts[found] = row.as_ptr();
            found += 1;
        }
        // With nothing to follow, prefetch what is already on its way: that costs least.
        let last = starts[found.saturating_sub(1)];
        starts[found..].iter_mut().take(MAX_LEAD).for_each(|start| *start = last);
        Self { format, starts, len: found.min(RUN), lead, rows: PhantomData }
    }

    /// Says that `next` will be read after this list, whatever followed it before.
    #[inline(always)]
    pub fn then<'b>(&mut self, next: impl Iterator<Item = &'b [u8]>) {
        for (start, row) in self.starts[self.len..].iter_mut().take(MAX_LEAD).zip(next) {
            *start = row.as_ptr();
        }
    }

    /// Lists the first [`RUN`] rows that lie `stride` bytes apart in `bytes`, and prefetches as many
    /// bytes from `stream` as a full list has.
    ///
    /// RAM reaches its full rate only when addresses come in order, and the rows of bundles are
    /// not read in order. So each run asks for the next, from start to end.
    #[inline(always)]
    pub fn strided(format: RowFormat, bytes: &'a [u8], stride: usize, stream: *const u8) -> Self {
        let mut starts = [bytes.as_ptr(); 2 * RUN];
        for index in 0..RUN {
            starts[index] = bytes.as_ptr().wrapping_add(index * stride);
            starts[RUN + index] = stream.wrapping_add(index * format.bytes());
        }
        let len =
            bytes.len().checked_sub(format.bytes()).expect("a list is of whole rows") / stride + 1;
        Self { format, starts, len: len.min(RUN), lead: RUN, rows: PhantomData }
    }

    /// Ends the stream after `rows` rows. The others prefetch themselves, which costs least.
    #[inline]
    pub fn end_stream(&mut self, rows: usize) {
        self.starts.copy_within(rows..RUN, RUN + rows);
    }

    /// Keeps the first `len` rows, and moves each on by `bytes`. A stream moves on to its next part.
    ///
    /// # Safety
    /// A row lies there too, within what the list was made from.
    #[inline(always)]
    pub unsafe fn shift(&mut self, len: usize, bytes: usize) {
        let stream = if self.lead == RUN { RUN * self.format.bytes() } else { bytes };
        let (rows, rest) = self.starts.split_at_mut(RUN);
        rows.iter_mut().for_each(|start| *start = start.wrapping_add(bytes));
        rest.iter_mut().for_each(|start| *start = start.wrapping_add(stream));
        self.len = self.len.min(len);
    }

    /// Moves each row on to the one right behind it, which has `format`.
    ///
    /// # Safety
    /// Such a row lies there, within what the list was made from.
    #[inline(always)]
    pub unsafe fn advance(&mut self, format: RowFormat) {
        // SAFETY: the caller's promise, and the format is set before the rows are read.
        unsafe { self.shift(RUN, self.format.bytes()) };
        if format != self.format {
            self.change_format(format);
        }
    }

    /// Out of line, so that bundles of one encoding pay nothing for it.
    #[inline(never)]
    fn change_format(&mut self, format: RowFormat) {
        self.format = format;
        if self.lead == RUN {
            let stream = self.starts[RUN];
            for (index, start) in self.starts[RUN..].iter_mut().enumerate() {
                *start = stream.wrapping_add(index * format.bytes());
            }
        }
    }

    #[inline(always)]
    pub fn rows(&self) -> Rows<'_> {
        let from = |first: usize| &self.starts[first..][..self.len];
        let (starts, ahead, successors) = (from(0), from(self.lead), from(STREAMS));
        Rows { format: self.format, starts, ahead, successors, streams: self.lead == RUN }
    }
}
