//! Whole experts: banks that are stored, read and cached as one unit.
//!
//! An expert takes one lookup and one large read, which lands in its cache slot. Decode computes
//! those in RAM while the others arrive, and prefill takes them in order, each with all its tokens.
//! What is particular to them is here: how they are shared between workers, how their use is
//! counted, and which are read ahead.

use core::ops::Range;
use core::time::Duration;

use super::job::{Io, Job, PASS_TOKENS};
use super::model::Bank;
use super::stats::Stats;
use crate::id::LayerId;
use crate::pack::schema::CLUSTER;
use crate::store::{Source, Store, TableId};

/// A prompt's token counts for this share of the next one, so that its weight halves in 64 tokens.
const DECAY: f32 = 0.9892;

/// The neurons in each task of a bank, when a pass has `experts` in use. Where it can, it gives
/// every task a lane of its own, so that none waits behind an expert that is still being read.
pub(super) fn task_len(bank: &Bank, experts: usize, lanes: usize) -> usize {
    bank.info.neurons.div_ceil((lanes / experts).max(1)).next_multiple_of(CLUSTER)
}

/// Tells the cache which experts `tokens` need. A prompt's last tokens count most, as the answer will
/// be like them.
pub(crate) fn count_uses<R: Source>(job: &Job, store: &mut Store<R>, tokens: Range<usize>) {
    for expert in 0..job.experts() {
        let needs = tokens.clone().map(|token| f32::from(job.routing.get(expert, token).is_some()));
        let uses = needs
            .skip_while(|&need| need == 0.0)
            .reduce(|uses, need| (DECAY * uses).max(1e-3) + need);
        let Some((uses, (tables, _))) = uses.and_then(|it| Some(it).zip(job.whole(expert))) else {
            continue;
        };
        for table in tables {
            (0..store.units(table)).for_each(|unit| store.touch(table, unit, uses));
        }
    }
}

/// The tables of a whole expert that are not in RAM, judged by their first units.
fn missing<R: Source>(job: &Job, store: &Store<R>, expert: usize) -> impl Iterator<Item = TableId> {
    job.whole(expert).into_iter().flat_map(|it| it.0).filter(|&table| !store.contains(table, 0))
}

/// Readies the cache's memory for the experts that `job` will miss.
#[cfg(feature = "std")]
pub(crate) fn populate<R: Source>(job: &Job, store: &mut Store<R>) {
    let used = (0..job.experts()).filter(|&expert| job.routing.is_used(expert));
    store.populate(used.filter_map(|expert| job.whole(expert)).flat_map(|it| it.0), job.workers);
}

/// Decides which guessed experts to read ahead. A right guess gains the part of its read that ends
/// before the call, and a wrong one delays the call's own reads by the rest. So slow flash gets
/// only the surest guesses, and fast flash most of them.
#[derive(Default)]
pub(crate) struct Lookahead {
    /// For each place in a token's order of experts, how often a guess that missed has been wrong.
    errors: [Mean<128>; RANKS],
    /// Seconds from a prefetch to its call, and for reading one bundle.
    lead: Mean<16>,
    per_bundle: Mean<16>,
    /// The latest prefetch, and those of its guesses that were not in RAM, by rank and expert.
    prefetch: Option<(LayerId, Duration)>,
    guesses: heapless::Vec<(usize, usize), { 8 * PASS_TOKENS }>,
    /// For the call after it: when its reads could begin, and the counts by then.
    call: Option<(Duration, Stats)>,
}

/// The places in a token's order of experts that are told apart. Later ones count as the last.
const RANKS: usize = 16;

impl Lookahead {
    /// Has the store read the experts that the first tokens of `job` would miss, the surest first.
    pub fn prefetch<R: Source>(&mut self, job: &Job, io: &mut Io<R>) {
        #[cfg(feature = "std")]
        populate(job, io.store);
        self.prefetch = Some((io.layer, io.store.now()));
        self.guesses.clear();
        let routes = job.routing.routes().iter().filter(|it| (it.token as usize) < PASS_TOKENS);
        for route in routes.clone().take(self.guesses.capacity()) {
            if missing(job, io.store, route.expert as usize).next().is_some() {
                let heavier =
                    routes.clone().filter(|it| it.token == route.token && it.weight > route.weight);
                self.guesses.extend([(heavier.take(RANKS - 1).count(), route.expert as usize)]);
            }
        }
        self.guesses.sort_unstable();

        let mut lead = self.lead.value;
        for (index, &(rank, expert)) in self.guesses.iter().enumerate() {
            let Some((mut tables, neurons)) = job.whole(expert) else { continue };
            let neurons = neurons * missing(job, io.store, expert).count() / tables.clone().count();
            let read = self.per_bundle.value * neurons as f32;
            let hidden = if read > 0.0 { (lead / read).clamp(0.0, 1.0) } else { 1.0 };
            let is_new = self.guesses[..index].iter().all(|earlier| earlier.1 != expert);
            if is_new && is_worthwhile(1.0 - self.errors[rank].value, hidden) {
                if !tables.all(|table| io.store.hint(table, 0..io.store.units(table))) {
                    break;
                }
                io.stats.prefetched += neurons as u64;
                lead -= read;
            }
        }
        self.call = (lead < self.lead.value).then_some((io.store.now(), *io.stats));
    }

    /// Learns from the routes of the call that begins now.
    pub fn begin<R: Source>(&mut self, job: &Job, io: &Io<R>) {
        let Some((_, time)) = self.prefetch.take().filter(|it| it.0 == io.layer) else {
            return self.call = None;
        };
        let now = io.store.now();
        self.lead.add(now.saturating_sub(time).as_secs_f32());
        for &(rank, expert) in &self.guesses {
            self.errors[rank].add(f32::from(!job.routing.is_used(expert)));
        }
        self.call.get_or_insert((now, *io.stats));
    }

    /// Learns from how long that call's reads took.
    pub fn end<R: Source>(&mut self, io: &Io<R>) {
        let Some((since, before)) = self.call.take() else { return };
        let misses = io.stats.misses.saturating_sub(before.misses);
        let each = io.store.now().saturating_sub(since).as_secs_f32() / misses as f32;
        // A call that never waited shows only that reads take no longer than this.
        if misses > 0 && (io.stats.io_wait > before.io_wait || each < self.per_bundle.value) {
            self.per_bundle.add(each);
        }
    }
}

/// Whether to read a guess with this `accuracy`, if a share of the read is `hidden` before the call.
fn is_worthwhile(accuracy: f32, hidden: f32) -> bool {
    /// In reads: what a right guess gains by being queued already, and a wrong one costs in energy.
    const QUEUED: f32 = 0.02;
    const WASTED: f32 = 0.25;
    accuracy >= 0.7 && accuracy * (hidden + QUEUED) >= (1.0 - accuracy) * (1.0 - hidden + WASTED)
}

/// The mean of all the values so far, and then of about the last `WINDOW`.
#[derive(Clone, Copy, Default)]
struct Mean<const WINDOW: u16> {
    value: f32,
    count: u16,
}

impl<const WINDOW: u16> Mean<WINDOW> {
    fn add(&mut self, value: f32) {
        self.count = WINDOW.min(self.count + 1);
        self.value += (value - self.value) / f32::from(self.count);
    }
}
