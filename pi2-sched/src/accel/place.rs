//! Choosing the neurons that the device holds, and loading them.

use super::device::{Fault, Slot};
use super::link::Link;
use super::stream::{self, RUN};
use crate::error::Error;
use crate::ffn::feed::Feed;
use crate::ffn::model::Bank;
use crate::id::BankId;
use crate::pack::schema::CLUSTER;
use crate::store::{Source, Store};
use crate::workers::Workers;

/// Sets how many neurons of each bank the device holds, and loads them. It waits for the storage.
pub(super) fn place<R: Source>(
    link: &mut Link,
    (store, banks): (&mut Store<R>, &mut [Bank]),
    share: f32,
    workers: &dyn Workers,
) -> Result<(), Error> {
    choose(banks, store, link, share);
    if !banks.chunks(1).any(|bank| bank[0].held > 0 || stream::takes(link, bank)) {
        let supported = |bank: &Bank| link.support(bank.info.format).is_some();
        return Err(Error::Accelerator(Fault::new(match banks.iter().any(supported) {
            true => "it has no room for any of this model's neurons",
            false => "it cannot run this model's kind of FFN",
        })));
    }

    let mut feed = Feed::default();
    for (id, bank) in banks.iter().enumerate() {
        for (_, run) in bank.runs(0..bank.held, RUN) {
            loop {
                let rest = banks[id + 1..].iter().flat_map(|it| it.runs(0..it.held, RUN));
                let later = bank.runs(run.end..bank.held, RUN).chain(rest);
                if let Some(bundles) = feed.poll((store, workers), (bank, run.clone()), later)? {
                    let place = (Slot::Bank(BankId(id as u32)), bank.held, run.start);
                    break stream::load(link, place, &bundles, workers)?;
                }
                store.idle();
            }
        }
    }
    Ok(())
}

/// Fills the device's memory with the hottest cluster that is next in any bank, up to `share` of
/// each. Ties go to the bank with the least so far, so that every layer has work for both sides.
fn choose<R: Source>(banks: &mut [Bank], store: &Store<R>, link: &Link, share: f32) {
    banks.iter_mut().for_each(|bank| bank.held = 0);
    let mut room = link.limits.memory;
    let next = |bank: &Bank| (bank.info.neurons - bank.held).min(CLUSTER);
    loop {
        let wanting = banks.iter_mut().filter(|bank| {
            let middle = bank.held as f32 + next(bank) as f32 / 2.0;
            // A device would not make up for the neurons that a centred predictor skips.
            let is_plain = !bank.info.predictor.is_some_and(|it| it.is_centered());
            is_plain && next(bank) > 0 && middle <= share * bank.info.neurons as f32
        });
        let fitting = wanting.filter_map(|bank| {
            let each = link.support(bank.info.format)?.neuron_bytes;
            Some((each.saturating_mul(next(bank) as u64), bank)).filter(|it| it.0 <= room)
        });
        let best = fitting.max_by_key(|(_, bank)| {
            let left = 1.0 - bank.held as f32 / bank.info.neurons as f32;
            // Floats that are not negative sort as their bits do.
            (
                store.expected(bank.table, bank.held / bank.info.record_neurons).abs().to_bits(),
                left.to_bits(),
            )
        });
        let Some((bytes, bank)) = best else { return };
        bank.held += next(bank);
        room -= bytes;
    }
}
