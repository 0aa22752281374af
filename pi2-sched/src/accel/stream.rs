//! Prefill on the device, a chunk of a bank at a time. While it computes from one slot, the CPU
//! reads the next chunk and loads it into the other, on into the next layer.

use core::ops::Range;
use core::task::Poll;

use pi2_io::{Clock, Storage};

use super::Layer;
use super::feed::{self, Feed, RUN};
use super::link::Link;
use crate::accel::device::{Load, Part, Slot, Work};
use crate::error::Error;
use crate::ffn::job::{Io, Job};
use crate::ffn::model::{Bank, CLUSTER};

/// Whether the device can prefill a layer of these banks.
pub(super) fn takes(link: &Link, banks: &[Bank]) -> bool {
    link.limits.prefill_batch > 0 && banks.iter().all(|bank| chunk_len(link, bank) > 0)
}

/// The neurons in a chunk: one run, or whole runs.
fn chunk_len(link: &Link, bank: &Bank) -> usize {
    let room = link.device.support(bank.info.format).map_or(0, |it| it.stream_neurons);
    let room = room.min(bank.info.neurons.next_multiple_of(RUN));
    room - room % if room < RUN { CLUSTER } else { RUN }
}

/// Neurons of a bank that go into a slot together.
#[derive(Clone, Default, PartialEq)]
struct Chunk {
    bank: usize,
    neurons: Range<usize>,
}

#[derive(Default)]
struct Staged {
    chunk: Chunk,
    /// How many of its neurons the slot has, and how many of those were read for it.
    loaded: usize,
    read: usize,
}

/// The next work to submit.
#[derive(Default)]
struct Position {
    expert: usize,
    neuron: usize,
    token: usize,
}

#[derive(Default)]
pub(super) struct Stream {
    pub feed: Feed,
    /// They outlive a call, since one of them holds the start of the next layer.
    slots: [Staged; 2],
    /// The slot of the next work, and that of the last.
    turn: usize,
    last: usize,
    at: Position,
    /// Whether reading the next layer has failed, which is for its own call to report.
    stay_in_layer: bool,
}

/// The banks that are left to stream, by id: this layer's, and the next's if it has no experts.
fn banks<'a>(job: &'a Job, layer: Layer, from: usize) -> impl Iterator<Item = (usize, &'a Bank)> {
    let (first, count) = (layer.first, job.banks.len());
    let here = job.banks.iter().enumerate().filter(|it| job.routing.is_used(it.0));
    let next = (count..).zip(job.following).filter(|_| job.following.len() == 1);
    here.chain(next)
        .map(move |(expert, bank)| (first + expert, bank))
        .filter(move |it| it.0 >= from)
}

impl Stream {
    pub fn reset(&mut self) {
        (self.at, self.stay_in_layer) = (Position::default(), false);
    }

    /// Adds to `out` until the layer is done, or both the device and the storage have to be awaited.
    pub fn poll<S: Storage, C: Clock>(
        &mut self,
        link: &mut Link,
        layer: Layer,
        job: &Job,
        io: &mut Io<S, C>,
        out: &mut [f32],
    ) -> Result<Poll<()>, Error> {
        let is_here = |chunk: &Chunk| chunk.bank < layer.first + job.banks.len();
        loop {
            let busy = link.collect(job, io.reader.now(), out)?.is_pending();
            let [next, after] = self.upcoming(link, layer, job);
            if !busy {
                let Some((chunk, bank)) = next.as_ref().filter(|it| is_here(&it.0)) else {
                    return Ok(Poll::Ready(()));
                };
                if self.holds(self.turn, chunk) {
                    self.submit(link, layer, job, io, bank)?;
                    continue;
                }
            }

            let mut wanted = [(self.turn, next), (1 - self.turn, after)].into_iter();
            let Some((slot, Some((chunk, bank)))) = wanted
                .find(|(slot, it)| it.as_ref().is_some_and(|(chunk, _)| !self.holds(*slot, chunk)))
                .filter(|(slot, _)| !(busy && *slot == self.last))
            else {
                return Ok(Poll::Pending);
            };
            let needed = is_here(&chunk);
            if self.slots[slot].chunk != chunk {
                self.slots[slot] = Staged { chunk, ..Staged::default() };
            }
            match self.stage(link, layer, job, io, (slot, bank)) {
                Ok(true) => io.end_wait(),
                Ok(false) if busy => return Ok(Poll::Pending),
                Ok(false) => {
                    io.begin_wait();
                    return Ok(Poll::Pending);
                }
                Err(Error::Io(_)) if !needed => {
                    self.feed.release(io.reader);
                    self.stay_in_layer = true;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn holds(&self, slot: usize, chunk: &Chunk) -> bool {
        self.slots[slot].chunk == *chunk && self.slots[slot].loaded == chunk.neurons.len()
    }

    /// The chunk of the next work, and the one after it.
    fn upcoming<'a>(
        &self,
        link: &Link,
        layer: Layer,
        job: &'a Job,
    ) -> [Option<(Chunk, &'a Bank)>; 2] {
        let from = layer.first + self.at.expert;
        let mut chunks = banks(job, layer, from)
            .filter(|it| it.0 < layer.first + job.banks.len() || !self.stay_in_layer)
            .flat_map(|(id, bank)| {
                let len = chunk_len(link, bank);
                let start = if id == from { self.at.neuron } else { 0 };
                let end = if len == 0 { 0 } else { bank.info.neurons };
                let chunk = move |at| (Chunk { bank: id, neurons: at..end.min(at + len) }, bank);
                (start..end).step_by(len.max(1)).map(chunk)
            });
        [chunks.next(), chunks.next()]
    }

    /// Loads one more run into `slot`, or returns `false` if it has not landed.
    fn stage<S: Storage, C: Clock>(
        &mut self,
        link: &mut Link,
        layer: Layer,
        job: &Job,
        io: &mut Io<S, C>,
        (slot, bank): (usize, &Bank),
    ) -> Result<bool, Error> {
        let Staged { chunk, loaded, read } = &mut self.slots[slot];
        let (first, neurons, format) = (*loaded, chunk.neurons.len(), bank.info.format);
        let run = chunk.neurons.start + first..chunk.neurons.start + neurons.min(first + RUN);
        let step = chunk_len(link, bank).min(RUN);
        let rest = banks(job, layer, chunk.bank + 1).map(|(_, bank)| (bank, 0));
        let later = core::iter::once((bank, run.end))
            .chain(rest)
            .flat_map(|(bank, from)| feed::reads(bank, from..bank.info.neurons, step));
        let load = |bundles: &[&[u8]]| {
            let load = Load { slot: Slot::Stream(slot), format, neurons, first, bundles };
            link.device.load(&load, job.workers)
        };
        let source = (job.cache, &mut *io.reader, &mut *io.ahead);
        let landed = self.feed.run(source, (bank, run.clone()), later, load)?;
        if landed {
            *loaded += run.len();
            *read += run.end - bank.hot.clamp(run.start, run.end);
        }
        Ok(landed)
    }

    /// Submits as many tokens as the device takes, for the chunk whose turn it is.
    fn submit<S: Storage, C: Clock>(
        &mut self,
        link: &mut Link,
        layer: Layer,
        job: &Job,
        io: &mut Io<S, C>,
        bank: &Bank,
    ) -> Result<(), Error> {
        let Staged { chunk, read, .. } = &mut self.slots[self.turn];
        let mut part = Part { expert: chunk.bank - layer.first, tokens: self.at.token..job.tokens };
        let rest = part.taken(job.routing).nth(link.limits.prefill_batch).map(|taken| taken.token);
        part.tokens.end = rest.unwrap_or(job.tokens);
        let work = Work {
            slot: Slot::Stream(self.turn),
            format: bank.info.format,
            neurons: chunk.neurons.len(),
            input: layer.input,
            routing: job.routing,
            part,
            picks: None,
        };
        link.submit(&work)?;
        let (expert, count) = (work.part.expert, (work.tokens() * work.neurons) as u64);
        io.stats.neurons += count;
        io.stats.selected += count;
        io.stats.accelerated += count;

        self.last = self.turn;
        self.at = match rest {
            Some(token) => Position { expert, neuron: chunk.neurons.start, token },
            None => {
                io.stats.hits += (work.neurons - *read) as u64;
                io.stats.misses += core::mem::take(read) as u64;
                self.turn = 1 - self.turn;
                Position { expert, neuron: chunk.neurons.end, token: 0 }
            }
        };
        Ok(())
    }
}
