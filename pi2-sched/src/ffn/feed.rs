//! Runs of a bank's bundles, one after another, while the store reads those that come later.

use core::ops::Range;

use super::model::Bank;
use crate::error::Error;
use crate::store::{Lease, Options, Request, Source, Store, TableId};
use crate::workers::Workers;

/// The most runs that are asked for ahead of need.
const AHEAD: usize = 32;

/// For an invariant that the types do not show.
pub(crate) const NOT_LENT: Error = Error::Invalid("a bundle that was asked for has not been lent");

#[derive(Default)]
pub(crate) struct Feed {
    /// The units in hand, which are being read or have been lent.
    units: Option<(TableId, Range<usize>)>,
    request: Option<Request>,
    lease: Option<Lease>,
}

/// A run of bundles in RAM.
pub(crate) struct Bundles<'a> {
    lease: &'a Lease,
    pub bank: &'a Bank,
    pub run: Range<usize>,
}

impl Feed {
    /// Lends the bundles of `run`, or `None` if they have not landed. Either way it has the store
    /// read the runs that come `later`. The last run is given up.
    pub fn poll<'a, 'b, R: Source>(
        &'a mut self,
        (store, workers): (&mut Store<R>, &dyn Workers),
        (bank, run): (&'a Bank, Range<usize>),
        later: impl Iterator<Item = (&'b Bank, Range<usize>)>,
    ) -> Result<Option<Bundles<'a>>, Error> {
        let units = bank.units(run.clone());
        if self.units != Some((bank.table, units.clone())) {
            *self = Self::default();
            // An expert is worth keeping for the answer. Single neurons pass the cache by.
            self.request = match bank.info.is_whole() {
                true => store.request_with(bank.table, units.clone(), Options::COUNTED)?,
                false => store.stream(bank.table, units.clone())?,
            };
            self.units = self.request.as_ref().map(|_| (bank.table, units));
        }
        self.read_ahead(store, later);
        if let Some(request) = &mut self.request
            && let core::task::Poll::Ready(lease) = store.poll(request, workers)
        {
            *self = Self { units: self.units.take(), request: None, lease: Some(lease?) };
        }
        Ok(self.lease.as_ref().map(|lease| Bundles { lease, bank, run }))
    }

    /// Has the store read as many of the `later` runs as it has room for.
    pub fn read_ahead<'b, R: Source>(
        &self,
        store: &mut Store<R>,
        later: impl Iterator<Item = (&'b Bank, Range<usize>)>,
    ) {
        store.collect();
        let later = later.take(AHEAD).map(|(bank, run)| (bank.table, bank.units(run)));
        let mut later = later.filter(|it| Some(it) != self.units.as_ref());
        later.all(|(table, units)| store.hint_expecting(table, units, 0.0));
        store.pump();
    }
}

impl<'a> Bundles<'a> {
    /// Fills `bundles`, which is as long as the run.
    pub fn list(&self, bundles: &mut [&'a [u8]]) -> Result<(), Error> {
        let (each, size) = (self.bank.info.record_neurons, self.bank.info.format.bytes());
        let (mut rest, mut next): (&[u8], _) = (&[], 0);
        for bundle in bundles {
            if rest.is_empty() {
                let skip = if next == 0 { self.run.start % each * size } else { 0 };
                rest = self.lease.get(next).and_then(|unit| unit.get(skip..)).ok_or(NOT_LENT)?;
                next += 1;
            }
            *bundle = rest.split_off(..size).ok_or(NOT_LENT)?;
        }
        Ok(())
    }

    /// How many of them came from the storage.
    pub fn misses(&self) -> usize {
        self.run.len().min(self.lease.misses() * self.bank.info.record_neurons)
    }
}
