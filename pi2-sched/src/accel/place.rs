//! Choosing the neurons that the device holds, and loading them.

use pi2_io::{Clock, Storage};

use super::feed::{self, Feed, RUN};
use super::link::Link;
use super::stream;
use crate::accel::device::{Fault, Load, Slot};
use crate::cache::Cache;
use crate::engine::Engine;
use crate::error::Error;
use crate::ffn::model::{Bank, CLUSTER};
use crate::id::BankId;
use crate::workers::Workers;

impl<S: Storage, C: Clock> Engine<S, C> {
    pub(super) fn place(
        &mut self,
        link: &mut Link,
        share: Option<f32>,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        choose(self.model.banks, &self.cache, link, share.unwrap_or(1.0));
        let banks = &*self.model.banks;
        if !banks.chunks(1).any(|bank| bank[0].held > 0 || stream::takes(link, bank)) {
            let supported = |bank: &Bank| link.device.support(bank.info.format).is_some();
            return Err(Error::Accelerator(Fault::new(match banks.iter().any(supported) {
                true => "it has no room for any of this model's neurons",
                false => "it cannot run this model's kind of FFN",
            })));
        }

        let (reader, ahead) = (self.pack.reader_mut(), &mut self.scratch.ahead);
        let mut feed = Feed::default();
        for (id, bank) in banks.iter().enumerate() {
            let (slot, format, neurons) =
                (Slot::Bank(BankId(id as u32)), bank.info.format, bank.held);
            let mut first = 0;
            while first < neurons {
                let end = neurons.min(first + RUN);
                let rest = banks[id + 1..].iter().flat_map(|it| feed::reads(it, 0..it.held, RUN));
                let later = feed::reads(bank, end..neurons, RUN).chain(rest);
                let load = |bundles: &[&[u8]]| {
                    link.device.load(&Load { slot, format, neurons, first, bundles }, workers)
                };
                match feed.run((&self.cache, reader, ahead), (bank, first..end), later, load)? {
                    true => first = end,
                    false => reader.idle(),
                }
            }
        }
        Ok(())
    }
}

/// Fills the device's memory with the hottest cluster that is next in any bank, up to `share` of
/// each. Ties go to the bank with the least so far, so that every layer has work for both sides.
fn choose(banks: &mut [Bank], cache: &Cache, link: &Link, share: f32) {
    banks.iter_mut().for_each(|bank| bank.held = 0);
    let mut room = link.limits.memory;
    let next = |bank: &Bank| (bank.info.neurons - bank.held).min(CLUSTER);
    loop {
        let wanting = banks.iter_mut().filter(|bank| {
            let middle = bank.held as f32 + next(bank) as f32 / 2.0;
            next(bank) > 0 && middle <= share * bank.info.neurons as f32
        });
        let fitting = wanting.filter_map(|bank| {
            let each = link.device.support(bank.info.format)?.neuron_bytes;
            Some((each.saturating_mul(next(bank) as u64), bank)).filter(|it| it.0 <= room)
        });
        let best = fitting.max_by_key(|(_, bank)| {
            let left = 1.0 - bank.held as f32 / bank.info.neurons as f32;
            // Floats that are not negative sort as their bits do.
            (cache.heat(bank, bank.held / CLUSTER).abs().to_bits(), left.to_bits())
        });
        let Some((bytes, bank)) = best else { return };
        bank.held += next(bank);
        room -= bytes;
    }
}
