//! The fused FFN for one token.

use super::accumulate::Precision;
use crate::bundle::BundleFormat;
use crate::error::{Error, expect, whole};
use crate::input::Input;
use crate::kernels::Kernels;
use crate::rows::{RUN, RowList, Rows, STREAMS};

/// From this width, the arithmetic on its down rows limits a dense FFN, so they are summed coarsely.
pub(crate) const COARSE_WIDTH: usize = 2048;
/// Up to this many bytes, rows are too short to be streams of their own.
const SHORT_ROW: usize = 700;
/// Up to this many bytes in a row, two runs of bundles fit a second-level cache of a mebibyte.
const CACHED_ROW: usize = 4608;

impl Kernels {
    /// Adds `scale` times the output of the neurons in `bundles` to `out`, for the one token of
    /// `x`, and returns how many of them fired.
    ///
    /// Where a [sparse](crate::Activation::is_sparse) gate comes out zero the rest of that bundle is
    /// not read. Among the first 32 bundles, leaving such a neuron out gives the same bits.
    ///
    /// With other activations and 4-bit rows of 2,048 or more, a set may round the neurons' outputs
    /// to eight bits, as for a batch. That adds an error of about 1%, a tenth of the weights' own.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree, [`Error::Unsupported`] unless down's encoding is
    /// [writable](crate::Encoding::is_writable).
    pub fn ffn(
        self,
        format: BundleFormat,
        bundles: &[&[u8]],
        x: Input,
        scale: f32,
        out: &mut [f32],
    ) -> Result<usize, Error> {
        let (first, down) = (format.input_row(0), format.down());
        down.encoding().check_accumulates()?;
        x.check(first, 1)?;
        expect("length of the output", format.width(), out.len())?;
        format.check(bundles)?;
        let mut fired = 0;
        let long_pairs = format.gate() == Some(format.up())
            && !format.activation().is_sparse()
            && first.bytes() > SHORT_ROW;
        for run in bundles.chunks(RUN) {
            if long_pairs && let Some(run) = run.as_array() {
                let down = RowList::new(down, rows_at(run, format.down_offset()));
                fired +=
                    self.add_down(format, down.rows(), self.paired(format, run, x), scale, out);
                continue;
            }
            let mut list = RowList::new(first, rows_at(run, format.row_offset(0)));
            list.then(rows_at(run, format.row_offset(1)));
            if !format.activation().is_sparse() {
                // SAFETY: the list has the first row of each of these whole bundles.
                fired += unsafe {
                    self.dense_run(format, run.iter().copied(), &mut list, x, scale, out)
                };
                continue;
            }
            let mut hidden = [0.0; RUN];
            let hidden = &mut hidden[..run.len()];
            self.gates(format, run.iter().copied(), list.rows(), x, hidden);
            self.multiply_by_up(format, run, x, hidden);
            let rows = rows_at(run, format.down_offset()).zip(hidden.iter().map(|h| h * scale));
            fired += self.sum_live_rows(down, rows, 0..down.blocks(), out);
        }
        Ok(fired)
    }

    /// Whether [`ffn_streamed`](Self::ffn_streamed) is faster than [`ffn`](Self::ffn) for this format.
    /// It is if no neuron can be skipped, and the rows are so short that prefetching them one by one
    /// would not reach the rate of RAM.
    #[inline]
    pub fn streams(self, format: BundleFormat) -> bool {
        let longest = if self.set.one_stream { CACHED_ROW } else { SHORT_ROW };
        let rows = [format.input_row(0), format.up(), format.down()];
        !format.activation().is_sparse() && rows.iter().all(|row| row.bytes() <= longest)
    }

    /// [`ffn`](Self::ffn) for `bundles` that lie end to end, with the same bits. It reads every row,
    /// and meanwhile fetches the bundles that come `next`, if any, from RAM. That is faster where
    /// this set [`streams`](Self::streams) the format.
    ///
    /// # Errors
    /// As [`ffn`](Self::ffn).
    pub fn ffn_streamed(
        self,
        format: BundleFormat,
        [bundles, next]: [&[u8]; 2],
        x: Input,
        scale: f32,
        out: &mut [f32],
    ) -> Result<usize, Error> {
        let (row, size) = (format.input_row(0), format.bytes());
        format.down().encoding().check_accumulates()?;
        x.check(row, 1)?;
        expect("length of the output", row.width(), out.len())?;
        whole("bytes of whole bundles", bundles.len(), size)?;
        let runs = bundles.chunks(RUN * size);
        let mut fired = 0;
        for (run, next) in runs.clone().zip(runs.skip(1).chain([next])) {
            let stream = if next.is_empty() { run } else { next };
            let mut list =
                RowList::strided(row, &run[format.row_offset(0)..], size, stream.as_ptr());
            // SAFETY: the list has the first row of each of these whole bundles.
            fired += unsafe { self.dense_run(format, run.chunks(size), &mut list, x, scale, out) };
        }
        Ok(fired)
    }

    /// The FFN of a run whose every row is read, so that one list serves for all three.
    ///
    /// # Safety
    /// `list` has the first row of each bundle of `run`, and those are whole.
    #[inline(always)]
    unsafe fn dense_run<'a>(
        self,
        format: BundleFormat,
        run: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
        list: &mut RowList,
        x: Input,
        scale: f32,
        out: &mut [f32],
    ) -> usize {
        let (len, mut hidden) = (list.rows().len(), [0.0; RUN]);
        self.gates(format, run.clone(), list.rows(), x, &mut hidden[..len]);
        if format.is_gated() {
            let mut ups = [0.0; RUN];
            // SAFETY: a bundle's rows follow each other.
            unsafe { list.advance(format.up()) };
            self.dots(list.rows(), x, &mut ups[..len]);
            add_biases(format, run, 1, &mut ups[..len]);
            format.activation().combine_all(&mut hidden, &ups);
        }
        // SAFETY: as above.
        unsafe { list.advance(format.down()) };
        self.add_down(format, list.rows(), hidden, scale, out)
    }

    /// The outputs of neurons whose gate and up have one format.
    ///
    /// It reads four gate rows, then the four up rows that follow them in memory, and so on. Each
    /// stream is then twice as long, which RAM serves a tenth faster.
    fn paired(self, format: BundleFormat, run: &[&[u8]; RUN], x: Input) -> [f32; RUN] {
        let row = |index: usize| {
            let (few, lane) = (index / STREAMS, index % STREAMS);
            &run[few / 2 * STREAMS + lane][format.row_offset(few % 2)..]
        };
        let mut products = [0.0; 2 * RUN];
        for first in [0, RUN] {
            let rows = (first..2 * RUN).map(row).chain(rows_at(run, format.down_offset()));
            self.dots(RowList::new(format.up(), rows).rows(), x, &mut products[first..][..RUN]);
        }
        let [mut hidden, ups] = [0, 1].map(|row| {
            let mut values: [f32; RUN] = core::array::from_fn(|neuron| {
                products[(neuron / STREAMS * 2 + row) * STREAMS + neuron % STREAMS]
            });
            add_biases(format, run.iter().copied(), row, &mut values);
            values
        });
        self.apply(format, &mut hidden);
        format.activation().combine_all(&mut hidden, &ups);
        hidden
    }

    /// Adds every one of the `down` rows, weighted, and counts the neurons that fired.
    #[inline(always)]
    fn add_down(
        self,
        format: BundleFormat,
        down: Rows,
        mut hidden: [f32; RUN],
        scale: f32,
        out: &mut [f32],
    ) -> usize {
        hidden.iter_mut().for_each(|hidden| *hidden *= scale);
        let (row, hidden) = (down.format(), &hidden[..down.len()]);
        let coarse = row.width() >= COARSE_WIDTH && !format.activation().is_sparse();
        let precision = if coarse { Precision::Coarse } else { Precision::Fine };
        self.sum_rows(precision, down, hidden, 0..row.blocks(), out);
        hidden.iter().map(|&hidden| u32::from(hidden != 0.0)).sum::<u32>() as usize
    }

    /// Whether [`ffn`](Self::ffn) would read on past the head of this bundle for the one token of
    /// `x`. `head` is at least [`BundleFormat::head_bytes`] long.
    ///
    /// # Errors
    /// [`Error::Length`] if the sizes disagree.
    pub fn fires(self, format: BundleFormat, head: &[u8], x: Input) -> Result<bool, Error> {
        x.check(format.up(), 1)?;
        expect("bytes of a head", format.head_bytes(), head.len().min(format.head_bytes()))?;
        let mut gate = [0.0];
        let list = RowList::new(format.input_row(0), rows_at(&[head], format.row_offset(0)));
        self.gates(format, [head].into_iter(), list.rows(), x, &mut gate);
        Ok(gate[0] != 0.0)
    }

    /// The activation of each bundle's first row.
    #[inline]
    fn gates<'a>(
        self,
        format: BundleFormat,
        run: impl ExactSizeIterator<Item = &'a [u8]>,
        rows: Rows,
        x: Input,
        hidden: &mut [f32],
    ) {
        self.dots(rows, x, hidden);
        add_biases(format, run, 0, hidden);
        self.apply(format, hidden);
    }

    pub(super) fn apply(self, format: BundleFormat, gates: &mut [f32]) {
        self.activate_all(format.activation(), gates, None);
    }

    /// Multiplies each activated gate that is not zero by its up projection.
    pub(super) fn multiply_by_up(
        self,
        format: BundleFormat,
        run: &[&[u8]],
        x: Input,
        hidden: &mut [f32],
    ) {
        if !format.is_gated() {
            return;
        }
        debug_assert!(run.len() == hidden.len() && run.len() <= RUN);
        let (mut live, mut count) = ([0; RUN], 0);
        for (neuron, &gate) in hidden.iter().enumerate() {
            live[count % RUN] = neuron;
            count += usize::from(gate != 0.0);
        }
        let live = &live[..count];
        let rows = |offset| live.iter().map(move |&neuron| &run[neuron][offset..]);
        let mut list = RowList::new(format.up(), rows(format.row_offset(1)));
        list.then(rows(format.down_offset()));
        let mut ups = [0.0; RUN];
        self.dots(list.rows(), x, &mut ups[..count]);
        for (&neuron, up) in live.iter().zip(ups) {
            let bias = if format.is_biased() { BundleFormat::bias(run[neuron], 1) } else { 0.0 };
            hidden[neuron] = format.activation().combine(hidden[neuron], up + bias);
        }
    }
}

#[inline]
fn add_biases<'a>(
    format: BundleFormat,
    run: impl ExactSizeIterator<Item = &'a [u8]>,
    row: usize,
    values: &mut [f32],
) {
    if format.is_biased() {
        debug_assert_eq!(run.len(), values.len());
        values.iter_mut().zip(run).for_each(|(it, bundle)| *it += BundleFormat::bias(bundle, row));
    }
}

/// Each bundle from `offset` on.
pub(super) fn rows_at<'a>(bundles: &[&'a [u8]], offset: usize) -> impl Iterator<Item = &'a [u8]> {
    bundles.iter().map(move |bundle| &bundle[offset..])
}
