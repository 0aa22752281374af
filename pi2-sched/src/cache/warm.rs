//! Filling the cache with the clusters that the profile expects most, by sequential reads.

use core::ops::Range;

use pi2_cache::Ticket;
use pi2_io::{Clock, Pack, Priority, Reader, Storage};

use super::Cache;
use crate::ahead::{Ahead, Landed, Retries};
use crate::error::Error;
use crate::ffn::model::{Bank, CLUSTER};
use crate::ffn::prefill::pieces;

/// The hot segment is filled in this many passes over the pack, the hottest clusters first, so
/// that shrinking it gives up the coldest.
const WAVES: usize = 4;

/// A bank's clusters that have been loaded, and that will have been after this pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    loaded: usize,
    wanted: usize,
    /// No part of this bank: a node of the heap of banks that [`Cache::want`] keeps in the list.
    node: usize,
}

impl Progress {
    fn neurons(self, bank: &Bank) -> Range<usize> {
        let neurons = |clusters: usize| bank.info.neurons.min(clusters * CLUSTER);
        neurons(self.loaded)..neurons(self.wanted)
    }
}

impl Cache {
    /// Fills both segments. `scratch` holds a float for each neuron of a bank.
    pub fn warm<S: Storage, C: Clock>(
        &mut self,
        banks: &mut [Bank],
        pack: &mut Pack<S, C>,
        ahead: &mut Ahead,
        scratch: &mut [f32],
    ) -> Result<(), Error> {
        for (id, bank) in banks.iter().enumerate() {
            let shares = bank.profile(id, pack, scratch)?;
            for (heat, shares) in
                self.heat[bank.first_cluster..].iter_mut().zip(shares.chunks(CLUSTER))
            {
                *heat = bank.info.usage * shares.iter().sum::<f32>() / shares.len() as f32;
            }
        }

        self.fill_hot(banks, pack, ahead)?;

        let cold = self.cold;
        if cold.capacity() == 0 {
            return Ok(());
        }
        for (id, bank) in banks.iter().enumerate() {
            let shares = bank.profile(id, pack, scratch)?.iter().enumerate().skip(bank.hot);
            shares.for_each(|(neuron, share)| {
                cold.seed(bank.cold_key(neuron), share * bank.info.usage)
            });
        }
        self.want(banks, cold.capacity() as usize / CLUSTER);
        self.load(banks, pack.reader_mut(), ahead, |bank, neuron, bundle| {
            if let Some(mut slot) = cold.reserve(bank.cold_key(neuron)) {
                slot[..bundle.len()].copy_from_slice(bundle);
                drop(slot.publish());
            }
        })
    }

    /// Fills the hot segment's free slots.
    pub(super) fn fill_hot<S: Storage, C: Clock>(
        &mut self,
        banks: &mut [Bank],
        pack: &mut Pack<S, C>,
        ahead: &mut Ahead,
    ) -> Result<(), Error> {
        let hot = self.hot;
        let slots = (hot.capacity() as usize).saturating_sub(self.count_hot(banks));
        for wave in 0..WAVES {
            let mut ticket: Option<Ticket> = None;
            self.want(banks, slots * (wave + 1) / WAVES - slots * wave / WAVES);
            self.load(banks, pack.reader_mut(), ahead, |bank, neuron, bundle| {
                if neuron % CLUSTER == 0 {
                    ticket = hot.reserve((bank.first_cluster + neuron / CLUSTER) as u32);
                }
                if let Some(slot) = &mut ticket {
                    slot[neuron % CLUSTER * bundle.len()..][..bundle.len()].copy_from_slice(bundle);
                }
                if (neuron + 1) % CLUSTER == 0 || neuron + 1 == bank.info.neurons {
                    ticket.take().map(Ticket::publish);
                }
            })?;
        }
        self.count_hot(banks);
        Ok(())
    }

    /// Notes how many of each bank's first clusters are hot, and returns their total.
    fn count_hot(&mut self, banks: &mut [Bank]) -> usize {
        for (bank, progress) in banks.iter_mut().zip(&mut *self.progress) {
            let keys = (bank.first_cluster as u32..).take(bank.clusters());
            let loaded = keys.take_while(|&key| self.hot.contains(key)).count();
            *progress = Progress { loaded, wanted: loaded, node: 0 };
            bank.hot = progress.neurons(bank).start;
        }
        self.progress.iter().map(|progress| progress.loaded).sum()
    }

    /// Chooses `clusters` more, each the hottest of those that are next in their bank. Ties go to
    /// the bank with the smallest share so far, so that a dense model's reads spread over its layers.
    fn want(&mut self, banks: &[Bank], clusters: usize) {
        let (heat, all) = (&*self.heat, &mut *self.progress);
        let rank = |all: &[Progress], node: usize| {
            let (id, bank) = (all[node].node, &banks[all[node].node]);
            let left = 1.0 - all[id].wanted as f32 / bank.clusters() as f32;
            let next = heat[bank.first_cluster..][..bank.clusters()].get(all[id].wanted);
            // Floats that are not negative sort as their bits do.
            next.map(|heat| (heat.abs().to_bits(), left.to_bits(), id))
        };
        let sink = |all: &mut [Progress], mut node: usize| {
            let children = |node: usize| 2 * node + 1..banks.len().min(2 * node + 3);
            while let Some(child) = children(node).max_by_key(|&child| rank(all, child))
                && rank(all, child) > rank(all, node)
            {
                (all[node].node, all[child].node) = (all[child].node, all[node].node);
                node = child;
            }
        };
        for node in (0..banks.len()).rev() {
            all[node].node = node;
            sink(all, node);
        }
        for _ in 0..clusters {
            let Some((.., id)) = rank(all, 0) else { return };
            all[id].wanted += 1;
            sink(all, 0);
        }
    }

    /// Reads what is wanted and not loaded, and gives each bundle to `store`, in order.
    fn load<S: Storage, C: Clock>(
        &mut self,
        banks: &[Bank],
        reader: &mut Reader<S, C>,
        ahead: &mut Ahead,
        mut store: impl FnMut(&Bank, usize, &[u8]),
    ) -> Result<(), Error> {
        let capacity = reader.capacity();
        let mut rest = banks.iter().zip(&*self.progress).flat_map(move |(bank, progress)| {
            pieces(bank, progress.neurons(bank), capacity).map(move |neurons| (bank, neurons))
        });
        while let Some((bank, neurons)) = rest.next() {
            let range = bank.records.span(neurons.clone());
            let read = loop {
                match ahead.claim(reader, range.clone())? {
                    Some((read, _)) => break read,
                    None => reader.idle(),
                }
            };
            ahead.extend(reader, rest.clone().map(|(bank, neurons)| bank.records.span(neurons)));
            reader.pump();
            let (mut neuron, mut retries) = (neurons.start, Retries::default());
            while neuron < neurons.end {
                let landed = Landed {
                    records: &bank.records,
                    start: range.start,
                    bytes: reader.wait(read)?,
                };
                match landed.verified(neuron) {
                    Ok(bundle) => {
                        store(bank, neuron, bundle);
                        (neuron, retries) = (neuron + 1, Retries::default());
                    }
                    Err(_) if retries.after_damage() => {
                        reader.fetch(read, bank.records.range(neuron), Priority::Demand);
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            reader.release(read);
        }
        self.progress.iter_mut().for_each(|progress| progress.loaded = progress.wanted);
        Ok(())
    }
}
