//! Getting runs of bundles for the device, from the hot segment or by sequential reads.

use core::ops::Range;

use pi2_io::{Clock, Priority, ReadId, Reader, Status, Storage};

use crate::accel::device::Fault;
use crate::ahead::{Ahead, Landed, Retries};
use crate::cache::Cache;
use crate::error::Error;
use crate::ffn::model::{Bank, CLUSTER};
use crate::ffn::prefill::SPAN;

/// The most neurons in a run. The read buffers always have room for this many.
pub(super) const RUN: usize = SPAN;

/// The reads that the runs of `step` in `neurons` will need. They start at a multiple of `step`.
pub(super) fn reads(
    bank: &Bank,
    neurons: Range<usize>,
    step: usize,
) -> impl Iterator<Item = Range<u64>> {
    let end = neurons.end;
    let missing = neurons.step_by(step).map(move |at| at.max(bank.hot)..end.min(at + step));
    missing.filter(|run| !run.is_empty()).map(|run| bank.records.span(run))
}

#[derive(Default)]
pub(super) struct Feed {
    read: Option<(ReadId, Range<u64>)>,
    retries: Retries,
}

impl Feed {
    pub fn release<S: Storage, C: Clock>(&mut self, reader: &mut Reader<S, C>) {
        core::mem::take(self).read.into_iter().for_each(|(read, _)| reader.release(read));
    }

    /// Hands `load` the bundles of `run`, which starts a cluster, or returns `false` if they have
    /// not landed. Either way it keeps the buffers full of the reads that come `later`.
    pub fn run<S: Storage, C: Clock>(
        &mut self,
        (cache, reader, ahead): (&Cache, &mut Reader<S, C>, &mut Ahead),
        (bank, run): (&Bank, Range<usize>),
        later: impl Iterator<Item = Range<u64>>,
        load: impl FnOnce(&[&[u8]]) -> Result<(), Fault>,
    ) -> Result<bool, Error> {
        let mut hot = run.clone().step_by(CLUSTER).map(|at| cache.hot_cluster(bank, at / CLUSTER));
        let pins: [_; RUN / CLUSTER] = core::array::from_fn(|_| hot.next().flatten());
        let held = pins.iter().take_while(|pin| pin.is_some()).count() * CLUSTER;
        let missing = run.end.min(run.start + held)..run.end;
        let range = (!missing.is_empty()).then(|| bank.records.span(missing.clone()));

        if self.read.as_ref().map(|it| &it.1) != range.as_ref() {
            self.release(reader);
            if let Some(range) = range {
                let Some((read, retries)) = ahead.claim(reader, range.clone())? else {
                    return Ok(false);
                };
                *self = Self { read: Some((read, range)), retries };
            }
        }
        ahead.extend(reader, later);
        reader.pump();

        let size = bank.info.format.bytes();
        let mut bundles: [&[u8]; RUN] = [&[]; RUN];
        let (resident, read) = bundles[..run.len()].split_at_mut(missing.start - run.start);
        let pinned = pins.iter().flatten().flat_map(|pin| pin.chunks_exact(size).take(CLUSTER));
        resident.iter_mut().zip(pinned).for_each(|(bundle, pinned)| *bundle = pinned);
        if let Some((id, range)) = self.read.clone() {
            let repeat = |reader: &mut Reader<S, C>| {
                reader.fetch(id, range.clone(), Priority::Demand);
                reader.pump();
                Ok(false)
            };
            match reader.status(id) {
                Status::Pending => return Ok(false),
                Status::Failed(_) if self.retries.after_failure() => return repeat(reader),
                Status::Failed(error) => return Err(error.into()),
                Status::Ready => {}
            }
            let bytes = reader.bytes(id).ok_or(pi2_io::Error::NoSuchRead)?;
            let landed = Landed { records: &bank.records, start: range.start, bytes };
            let verified = (missing.zip(read))
                .try_for_each(|(neuron, bundle)| landed.verified(neuron).map(|it| *bundle = it));
            if verified.is_err() && self.retries.after_damage() {
                return repeat(reader);
            }
            verified?;
        }
        load(&bundles[..run.len()])?;
        self.release(reader);
        Ok(true)
    }
}
