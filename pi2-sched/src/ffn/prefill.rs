//! The prefill path: every neuron by GEMM, a chunk of a bank at a time, while the chunks after it
//! are being read. Experts are taken in order, each with its own tokens, and only those in use.

use core::ops::Range;
use core::task::Poll;

use pi2_kernels::{Input, InputGroup, Output, hidden_stride};

use super::extents::{Extents, SPAN};
use super::feed::{Bundles, Feed};
use super::job::{Io, Job};
use super::model::Bank;
use super::routing::gather;
use crate::error::Error;
use crate::memory::{Arena, Slab};
use crate::pack::schema::CLUSTER;
use crate::store::Source;
use crate::workers::try_for_each;

/// Longer chunks save few barriers, and their hidden values outgrow the processor's cache.
const LONGEST_CHUNK: usize = if cfg!(target_pointer_width = "64") { 4 * SPAN } else { SPAN };

/// The chunks of `bank` from neuron `from` on, each short enough that the `buffers` hold several.
fn chunks(bank: &Bank, from: usize, buffers: usize) -> impl Iterator<Item = (&Bank, Range<usize>)> {
    let spans = if bank.info.is_whole() { usize::MAX } else { buffers / 6 / SPAN / bank.stride };
    bank.runs(from..bank.info.neurons, spans.clamp(1, LONGEST_CHUNK / SPAN) * SPAN)
}

pub(crate) struct Prefill {
    buffers: Buffers,
    feed: Feed,
    /// Where the next chunk begins.
    expert: usize,
    neuron: usize,
}

struct Buffers {
    hidden: Slab<f32>,
    /// One expert's tokens, and its output for them.
    gathered: Slab<InputGroup>,
    partial: Slab<f32>,
}

impl Prefill {
    pub fn carve(arena: &mut Arena, extents: &Extents, tokens: usize) -> Self {
        let routed = if extents.experts > 1 && extents.banks > 0 { tokens } else { 0 };
        let hidden = (hidden_stride(tokens) as u64)
            .saturating_mul(extents.neurons.min(LONGEST_CHUNK) as u64);
        let buffers = Buffers {
            hidden: arena.plain(hidden),
            gathered: arena.plain(InputGroup::needed(routed, extents.width) as u64),
            partial: arena.plain((routed as u64).saturating_mul(extents.width as u64)),
        };
        Self { buffers, feed: Feed::default(), expert: 0, neuron: 0 }
    }

    /// Forgets the call.
    pub fn reset(&mut self) {
        (self.feed, self.expert, self.neuron) = Default::default();
    }

    /// Adds to `out` until the layer is done or a read has to be waited for.
    pub fn poll<R: Source>(
        &mut self,
        job: &Job,
        io: &mut Io<R>,
        out: &mut [f32],
    ) -> Result<Poll<()>, Error> {
        let capacity = io.store.buffer_bytes();
        loop {
            let (expert, neuron) = (self.expert, self.neuron);
            let mut rest = job
                .banks_from(expert)
                .flat_map(|(at, bank)| {
                    chunks(bank, if at == expert { neuron } else { 0 }, capacity)
                        .map(move |it| (at, it))
                })
                .peekable();
            let next = rest.next_if(|it| it.0 < job.banks.len());
            let later = rest.map(|it| it.1);
            let Some((expert, (bank, chunk))) = next else {
                // The next layer's reads run on through the caller's attention.
                self.feed = Feed::default();
                self.feed.read_ahead(io.store, later);
                return Ok(Poll::Ready(()));
            };
            let Some(bundles) =
                self.feed.poll((io.store, job.workers), (bank, chunk.clone()), later)?
            else {
                io.begin_wait();
                return Ok(Poll::Pending);
            };
            io.end_wait();
            self.buffers.compute(job, (expert, chunk.clone()), &bundles, out)?;
            let neurons = (job.routing.routed(expert).count() * chunk.len()) as u64;
            io.stats.neurons += neurons;
            io.stats.selected += neurons;
            io.stats.hits += (chunk.len() - bundles.misses()) as u64;
            io.stats.misses += bundles.misses() as u64;
            (self.expert, self.neuron) = (expert, chunk.end);
        }
    }
}

impl Buffers {
    /// Adds one chunk's output: to `out`, or to a routed expert's own until its last chunk.
    fn compute(
        &mut self,
        job: &Job,
        (expert, chunk): (usize, Range<usize>),
        lent: &Bundles,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let (bank, kernels) = (&job.banks[expert], job.config.kernels);
        let format = bank.info.format;
        let (x, sums) = if job.routing.has_routes() {
            let tokens = job.routing.routed(expert).map(|routed| routed.token);
            let x = gather(job.groups, job.width, tokens, &mut self.gathered)?;
            let partial = &mut self.partial[..x.tokens() * job.width];
            if chunk.start == 0 {
                partial.fill(0.0);
            }
            (x, partial)
        } else {
            (job.input()?, &mut *out)
        };
        let mut bundles: [&[u8]; LONGEST_CHUNK] = [&[]; LONGEST_CHUNK];
        let (bundles, stride) = (&mut bundles[..chunk.len()], hidden_stride(x.tokens()));
        lent.list(bundles)?;

        let hidden = &mut self.hidden[..chunk.len() * stride];
        let clusters = bundles.chunks(CLUSTER).zip(hidden.chunks_mut(CLUSTER * stride));
        try_for_each(job.workers, clusters, |(bundles, hidden)| {
            kernels.ffn_hidden(format, bundles, x, hidden)
        })?;
        let (tokens, columns) = tile_shape(job, x, format.activation().is_sparse());
        let tiles = Output::new(sums, job.width)?.tiles(tokens, columns);
        try_for_each(job.workers, tiles, |tile| kernels.ffn_down(format, bundles, hidden, tile))?;

        if job.routing.has_routes() && chunk.end == bank.info.neurons {
            for (routed, partial) in job.routing.routed(expert).zip(self.partial.chunks(job.width))
            {
                routed.add(partial, out);
            }
        }
        Ok(())
    }
}

/// The tokens and columns of a tile of the down projection, giving each worker several.
fn tile_shape(job: &Job, x: Input, sparse: bool) -> (usize, usize) {
    let wanted = 4 * job.workers.count().max(1);
    if sparse && x.tokens() >= wanted {
        // Each token searches for its own live neurons, which is best done once.
        return (x.tokens().div_ceil(4 * wanted), job.width);
    }
    // Each tile rearranges its weights for all its tokens, so columns are cut first.
    let parts = wanted.div_ceil(job.width.div_ceil(256));
    (x.tokens().div_ceil(parts).next_multiple_of(32), 256)
}
