//! The prefill path: every neuron by GEMM, a chunk of the bank at a time, while the chunks after
//! it are being read. It leaves the cache as it found it.

use core::ops::Range;
use core::task::Poll;

use pi2_io::{Clock, Priority, ReadId, Status, Storage};
use pi2_kernels::{Input, InputGroup, Output, hidden_stride};

use crate::ahead::{Landed, Retries};
use crate::error::Error;
use crate::ffn::job::{Io, Job};
use crate::ffn::model::{Bank, CLUSTER};
use crate::ffn::routing::gather;
use crate::memory::Arena;
use crate::plan::Footprint;
use crate::workers::try_for_each;

/// The kernels sum this many neurons at a time, so chunks cut at its multiples give the same bits.
pub(crate) const SPAN: usize = 256;
/// Longer chunks save few barriers, and their hidden values outgrow the processor's cache.
const LONGEST_CHUNK: usize = if cfg!(target_pointer_width = "64") { 4 * SPAN } else { SPAN };

/// The neurons in a chunk of `bank`: few enough that the buffers hold several.
fn chunk_len(bank: &Bank, buffers: usize) -> usize {
    let span = bank.records.span(0..bank.info.neurons.min(SPAN));
    let spans = buffers as u64 / 6 / (span.end - span.start);
    (spans as usize).clamp(1, LONGEST_CHUNK / SPAN) * SPAN
}

/// Cuts `neurons` where the bank's chunks end.
pub(crate) fn pieces(
    bank: &Bank,
    neurons: Range<usize>,
    buffers: usize,
) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
    let len = chunk_len(bank, buffers);
    (neurons.start / len..neurons.end.div_ceil(len))
        .map(move |chunk| neurons.start.max(chunk * len)..neurons.end.min((chunk + 1) * len))
        .filter(|piece| !piece.is_empty())
}

pub(crate) struct Prefill {
    hidden: &'static mut [f32],
    /// One expert's tokens, and its output for them.
    gathered: &'static mut [InputGroup],
    partial: &'static mut [f32],
    at: Position,
}

#[derive(Default)]
struct Position {
    expert: usize,
    neuron: usize,
    read: Option<ReadId>,
    retries: Retries,
}

impl Prefill {
    pub fn carve(arena: &mut Arena, footprint: &Footprint) -> Self {
        let (extents, tokens) = (&footprint.extents, footprint.config.max_batch);
        let routed = if extents.experts > 1 { tokens } else { 0 };
        let hidden = (hidden_stride(tokens) as u64)
            .saturating_mul(extents.neurons.min(LONGEST_CHUNK) as u64);
        Self {
            hidden: arena.plain(hidden),
            gathered: arena.plain(InputGroup::needed(routed, extents.width) as u64),
            partial: arena.plain((routed as u64).saturating_mul(extents.width as u64)),
            at: Position::default(),
        }
    }

    /// Forgets the call. Its read is the caller's to release.
    pub fn reset(&mut self) {
        self.at = Position::default();
    }

    /// Adds to `out` until the layer is done or a read has to be waited for.
    pub fn poll<S: Storage, C: Clock>(
        &mut self,
        job: &Job,
        io: &mut Io<S, C>,
        out: &mut [f32],
    ) -> Result<Poll<()>, Error> {
        while let Some(bank) = job.banks.get(self.at.expert) {
            let (expert, neurons) = (self.at.expert, bank.info.neurons);
            let tokens = job.routing.taken(expert).count();
            let chunk = pieces(bank, self.at.neuron..neurons, io.reader.capacity()).next();
            let Some(chunk) = chunk.filter(|_| tokens > 0) else {
                self.finish_expert(job, out);
                continue;
            };

            let missing = bank.hot.clamp(chunk.start, chunk.end)..chunk.end;
            let range = bank.records.span(missing.clone());
            if !self.fetch(
                job,
                io,
                chunk.end,
                Some(range.clone()).filter(|_| !missing.is_empty()),
            )? {
                io.begin_wait();
                return Ok(Poll::Pending);
            }
            io.end_wait();
            let bytes = self.at.read.and_then(|read| io.reader.bytes(read)).unwrap_or_default();
            let landed = Landed { records: &bank.records, start: range.start, bytes };
            match (self.compute(job, chunk.clone(), landed, out), self.at.read) {
                (Err(Error::Io(_)), Some(read)) if self.at.retries.after_damage() => {
                    io.reader.fetch(read, range, Priority::Demand);
                    continue;
                }
                (outcome, _) => outcome?,
            }

            self.at.read.into_iter().for_each(|read| io.reader.release(read));
            self.at = Position { expert, neuron: chunk.end, ..Position::default() };
            io.stats.neurons += (tokens * chunk.len()) as u64;
            io.stats.selected += (tokens * chunk.len()) as u64;
            io.stats.hits += (chunk.len() - missing.len()) as u64;
            io.stats.misses += missing.len() as u64;
        }
        // The next layer's reads run on through the caller's attention.
        self.fetch(job, io, 0, None).map(|_| Poll::Ready(()))
    }

    /// Keeps the buffers full of the chunks from neuron `next` on, into the next layer, and says
    /// whether `range` has landed.
    fn fetch<S: Storage, C: Clock>(
        &mut self,
        job: &Job,
        io: &mut Io<S, C>,
        next: usize,
        range: Option<Range<u64>>,
    ) -> Result<bool, Error> {
        if let (None, Some(range)) = (self.at.read, range.clone()) {
            let Some((read, retries)) = io.ahead.claim(io.reader, range)? else { return Ok(false) };
            (self.at.read, self.at.retries) = (Some(read), retries);
        }
        let buffers = io.reader.capacity();
        let used = job
            .banks
            .iter()
            .enumerate()
            .skip(self.at.expert)
            .filter(|it| job.routing.is_used(it.0));
        let here =
            used.map(|(expert, bank)| (bank, if expert == self.at.expert { next } else { 0 }));
        let upcoming =
            here.chain(job.following.iter().map(|bank| (bank, 0))).flat_map(|(bank, from)| {
                let missing = from.max(bank.hot)..bank.info.neurons;
                pieces(bank, missing, buffers).map(|neurons| bank.records.span(neurons))
            });
        io.ahead.extend(io.reader, upcoming);
        io.reader.pump();
        let Some((read, range)) = self.at.read.zip(range) else { return Ok(true) };
        match io.reader.status(read) {
            Status::Failed(_) if self.at.retries.after_failure() => {
                io.reader.fetch(read, range, Priority::Demand);
                io.reader.pump();
                Ok(false)
            }
            Status::Failed(error) => Err(error.into()),
            status => Ok(status == Status::Ready),
        }
    }

    /// Adds one chunk's output. A bad checksum is found before anything is added.
    fn compute(
        &mut self,
        job: &Job,
        chunk: Range<usize>,
        landed: Landed,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let (bank, kernels) = (&job.banks[self.at.expert], job.config.kernels);
        let format = bank.info.format;
        let (x, out) = if job.routing.has_routes() {
            let tokens = job.routing.taken(self.at.expert).map(|taken| taken.token);
            let x = gather(job.groups, job.width, tokens, self.gathered)?;
            let partial = &mut self.partial[..x.tokens() * job.width];
            if chunk.start == 0 {
                partial.fill(0.0);
            }
            (x, partial)
        } else {
            (job.input()?, out)
        };
        let stride = hidden_stride(x.tokens());
        let hidden = &mut self.hidden[..chunk.len() * stride];

        let clusters = chunk.clone().step_by(CLUSTER).zip(hidden.chunks_mut(CLUSTER * stride));
        try_for_each(job.workers, clusters, |(first, hidden)| {
            let mut bundles: [&[u8]; CLUSTER] = [&[]; CLUSTER];
            let bundles = &mut bundles[..hidden.len() / stride];
            for (neuron, bundle) in (first..).zip(&mut *bundles) {
                *bundle = job
                    .cache
                    .hot_bundle(bank, neuron)
                    .map_or_else(|| landed.verified(neuron), Ok)?;
            }
            Ok::<_, Error>(kernels.ffn_hidden(format, bundles, x, hidden)?)
        })?;

        let (tokens, columns) = tile_shape(job, x, format.activation().is_sparse());
        let tiles = Output::new(out, job.width)?.tiles(tokens, columns);
        let mut bundles: [&[u8]; LONGEST_CHUNK] = [&[]; LONGEST_CHUNK];
        let bundles = &mut bundles[..chunk.len()];
        for (neuron, bundle) in chunk.zip(&mut *bundles) {
            *bundle = job.cache.hot_bundle(bank, neuron).unwrap_or_else(|| landed.bundle(neuron));
        }
        Ok(try_for_each(job.workers, tiles, |tile| {
            kernels.ffn_down(format, bundles, hidden, tile)
        })?)
    }

    /// Adds a routed expert's output to its tokens', and moves on to the next.
    fn finish_expert(&mut self, job: &Job, out: &mut [f32]) {
        if job.routing.has_routes() {
            for (taken, partial) in
                job.routing.taken(self.at.expert).zip(self.partial.chunks(job.width))
            {
                let out = &mut out[taken.token * job.width..][..job.width];
                out.iter_mut().zip(partial).for_each(|(out, value)| *out += taken.weight * value);
            }
        }
        self.at = Position { expert: self.at.expert + 1, ..Position::default() };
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
