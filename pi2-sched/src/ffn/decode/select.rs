//! Choosing each token's neurons, and cutting their union into clusters.
//!
//! Nothing here knows what is resident, so the clusters are the same at any memory budget.

use core::ops::Range;

use pi2_kernels::InputGroup;

use super::board::LANES;
use crate::error::Error;
use crate::ffn::call::Selection;
use crate::ffn::event::Stage;
use crate::ffn::experts::task_len;
use crate::ffn::extents::{Extents, SHARED_CLUSTER};
use crate::ffn::job::{Io, Job, PASS_TOKENS};
use crate::ffn::model::Bank;
use crate::ffn::routing::{Routed, gather};
use crate::memory::{Arena, Slab};
use crate::pack::predictor::{Scratch, cutoff};
use crate::pack::schema::CLUSTER;
use crate::store::{Source, Store};

/// The share of the selections outside the hot clusters that a prefetch looks for.
pub(crate) const COVERED: f32 = 0.875;

/// A selected neuron's position in its bank, above a bit for each token of the pass that wants it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pick(u32);

// SAFETY: a transparent wrapper of a u32.
unsafe impl bytemuck::Zeroable for Pick {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Pick {}

impl Pick {
    pub fn neuron(self) -> usize {
        (self.0 >> PASS_TOKENS) as usize
    }

    /// How many tokens selected it.
    pub fn tokens(self) -> u32 {
        (self.0 % (1 << PASS_TOKENS)).count_ones()
    }

    /// Whether the pass's token number `token` selected it.
    pub fn is_for(self, token: usize) -> bool {
        self.0 >> token & 1 != 0
    }
}

/// Is shown each expert's picks, and answers how many of the first it has sent to an accelerator.
pub(crate) type Offload<'a> = &'a mut dyn FnMut(usize, &[Pick]) -> Result<usize, Error>;

/// A run of one expert's picks.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Cluster {
    pub expert: usize,
    picks: Range<usize>,
}

pub(super) struct Selector {
    /// Ascending within each expert.
    picks: Slab<Pick>,
    /// Each expert's run of `picks`.
    experts: Slab<Range<usize>>,
    clusters: Slab<Cluster>,
    cluster_count: usize,
    floats: Slab<f32>,
    /// The predictor's input, and its projection.
    input: Slab<InputGroup>,
    projected: Slab<InputGroup>,
}

impl Selector {
    pub fn carve(arena: &mut Arena, extents: &Extents, tokens: usize) -> Self {
        let predicted = if extents.predictor_bytes > 0 { tokens } else { 0 };
        Self {
            picks: arena.plain(extents.layer_clusters * CLUSTER as u64),
            experts: arena.filled(extents.experts, || 0..0),
            clusters: arena.filled(extents.layer_clusters, Cluster::default),
            cluster_count: 0,
            floats: arena.plain((tokens * extents.predictor_scratch).max(extents.neurons) as u64),
            input: arena.plain(InputGroup::needed(predicted, extents.width) as u64),
            projected: arena.plain(InputGroup::needed(predicted, extents.rank) as u64),
        }
    }

    pub fn scratch(&mut self) -> &mut [f32] {
        &mut self.floats
    }

    pub fn clusters(&self) -> &[Cluster] {
        &self.clusters[..self.cluster_count]
    }

    #[inline]
    pub fn cluster_at<'a>(&'a self, job: &Job<'a>, cluster: usize) -> (&'a Bank, &'a [Pick]) {
        let cluster = &self.clusters()[cluster];
        (&job.banks[cluster.expert], &self.picks[cluster.picks.clone()])
    }

    /// The clusters from `first` on that lie in one unit of the store.
    pub fn sharing_a_unit(&self, job: &Job, first: usize) -> Range<usize> {
        let unit = |cluster: usize| {
            let (bank, picks) = self.cluster_at(job, cluster);
            (bank.table, picks[0].neuron() / bank.info.record_neurons)
        };
        first
            ..(first + 1..self.cluster_count)
                .find(|&it| unit(it) != unit(first))
                .unwrap_or(self.cluster_count)
    }

    /// Hints at the single neurons that the first tokens of `job` would miss.
    pub fn prefetch<R: Source>(&mut self, job: &Job, io: &mut Io<R>) -> Result<(), Error> {
        let started = io.store.now();
        self.pick(job, 0..job.tokens.min(PASS_TOKENS), |bank| worth_guessing(io.store, bank))?;
        io.record(Stage::Predict, started);
        for (bank, run) in job.banks.iter().zip(&*self.experts).filter(|it| !it.0.info.is_whole()) {
            let neurons = self.picks[run.clone()].iter().map(|pick| pick.neuron());
            io.stats.prefetched += io.store.hint_each(bank.table, neurons) as u64;
        }
        Ok(())
    }

    /// Forms clusters of the picks that `offload` leaves. They are of one token if it is `alone`.
    pub fn cluster(&mut self, job: &Job, alone: bool, offload: Offload) -> Result<(), Error> {
        for (expert, run) in self.experts[..job.banks.len()].iter_mut().enumerate() {
            run.start += offload(expert, &self.picks[run.clone()])?;
        }

        // Experts take turns, so that all their hot clusters come before the ones to be read.
        // A whole one has a single turn.
        let experts = &mut self.experts[..job.banks.len()];
        let used = experts.iter().filter(|run| run.start < run.end).count();
        self.cluster_count = 0;
        while experts.iter().any(|run| !run.is_empty()) {
            for (expert, run) in experts.iter_mut().enumerate().filter(|it| it.1.start < it.1.end) {
                let bank = &job.banks[expert];
                loop {
                    let picks = &self.picks[run.clone()];
                    let len = match bank.info.is_whole() {
                        true => first_task(picks, bank, task_len(bank, used, LANES)),
                        false => first_cluster(picks, alone),
                    };
                    let cluster = Cluster { expert, picks: run.start..run.start + len };
                    // As in `pick_all`.
                    if self.clusters[self.cluster_count] != cluster {
                        self.clusters[self.cluster_count] = cluster;
                    }
                    (run.start, self.cluster_count) = (run.start + len, self.cluster_count + 1);
                    if !bank.info.is_whole() || run.start == run.end {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Picks the neurons of `tokens`. Returns how many they could have had, and how many they have.
    /// A predictor is asked only about those in its bank's `scope`.
    pub fn pick(
        &mut self,
        job: &Job,
        tokens: Range<usize>,
        scope: impl Fn(&Bank) -> Range<usize>,
    ) -> Result<(u64, u64), Error> {
        let (mut end, mut neurons, mut selected) = (0, 0, 0);
        for (expert, bank) in job.banks.iter().enumerate() {
            let routed = tokens.clone().filter_map(|token| job.routing.get(expert, token));
            let (start, count) = (end, routed.clone().count());
            if count > 0 {
                let room = start..start + bank.info.neurons;
                let wanted = count * room.len();
                neurons += wanted;
                match self.mark(
                    job,
                    (bank, scope(bank)),
                    routed.clone(),
                    tokens.start,
                    room.clone(),
                )? {
                    Some(marked) => {
                        selected += marked;
                        end += number(&mut self.picks[room]);
                    }
                    None => {
                        let bits = routed.map(|routed| 1 << (routed.token - tokens.start)).sum();
                        (selected, end) = (selected + wanted, room.end);
                        pick_all(&mut self.picks[room], bits);
                    }
                }
            }
            self.experts[expert] = start..end;
        }
        Ok((neurons as u64, selected as u64))
    }

    /// Gives each neuron's place in `room` a bit for each token that wants it, and counts the bits.
    /// If they all want all, it does nothing.
    fn mark(
        &mut self,
        job: &Job,
        (bank, scope): (&Bank, Range<usize>),
        routed: impl Iterator<Item = Routed> + Clone,
        first_token: usize,
        room: Range<usize>,
    ) -> Result<Option<usize>, Error> {
        let (kernels, marks) = (job.config.kernels, &mut self.picks[room]);
        let bit = |routed: Routed| 1u32 << (routed.token - first_token);
        let tokens = routed.clone().map(|routed| routed.token);
        let mut count = 0;
        let (predictor, x) = match (job.selection, bank.info.predictor) {
            (Selection::Given(lists), _) => {
                marks.fill(Pick(0));
                let positions = bank.positions.as_chunks().0;
                for routed in routed {
                    for &neuron in lists[routed.route] {
                        let position = positions
                            .get(neuron as usize)
                            .map_or(neuron, |&it| u32::from_le_bytes(it));
                        let mark = (marks.get_mut(position as usize)).ok_or(Error::Invalid(
                            "a selection names a neuron that does not exist",
                        ))?;
                        count += usize::from(mark.0 & bit(routed) == 0);
                        mark.0 |= bit(routed);
                    }
                }
                return Ok(Some(count));
            }
            (Selection::All, _) | (_, None) => return Ok(None),
            (Selection::Predicted, Some(predictor)) => {
                (predictor, gather(job.groups, job.width, tokens, &mut self.input)?)
            }
            (Selection::PredictedFrom(x), Some(predictor)) => {
                let stride = InputGroup::needed(1, job.width);
                for (token, groups) in tokens.clone().zip(self.input.chunks_mut(stride)) {
                    kernels.quantize(&x[token * job.width..][..job.width], job.width, groups)?;
                }
                (
                    predictor,
                    pi2_kernels::Input::new(&self.input[..tokens.count() * stride], job.width)?,
                )
            }
        };

        let scratch = Scratch { floats: &mut self.floats, groups: &mut self.projected };
        let activation = bank.info.format.activation();
        marks.fill(Pick(0));
        if scope.is_empty() {
            return Ok(Some(0));
        }
        let (rows, marks) = ((&*bank.predictor, scope.clone()), &mut marks[scope]);
        let scores = predictor.score(rows, activation, x, scratch, (kernels, job.workers))?;
        for (bit, scores) in routed.map(bit).zip(scores.chunks(marks.len())) {
            let cutoff = cutoff(scores, bank.info.threshold, bank.info.max_share);
            for (mark, &score) in marks.iter_mut().zip(scores) {
                // NaN is not below the threshold, so a broken input is not hidden as zeros.
                let skipped = score < cutoff;
                mark.0 |= if skipped { 0 } else { bit };
                count += usize::from(!skipped);
            }
        }
        Ok(Some(count))
    }
}

/// Picks every neuron for the tokens in `bits`. The last layer has usually left just that, and
/// writing it again would take it out of the other cores' caches.
fn pick_all(picks: &mut [Pick], bits: u32) {
    let all = (0u32..).map(|neuron| neuron << PASS_TOKENS | bits);
    if picks.iter().zip(all.clone()).fold(0, |differs, (old, new)| differs | (old.0 ^ new)) != 0 {
        picks.iter_mut().zip(all).for_each(|(old, new)| old.0 = new);
    }
}

/// Turns the marks of the wanted neurons into picks at the front, and counts them.
fn number(marks: &mut [Pick]) -> usize {
    let mut end = 0;
    for neuron in 0..marks.len() {
        // Written whether wanted or not: a branch here would be mispredicted.
        let wanted_by = marks[neuron].0;
        marks[end] = Pick((neuron as u32) << PASS_TOKENS | wanted_by);
        end += usize::from(wanted_by != 0);
    }
    end
}

/// How many of `picks` make a cluster: as many as give some token a whole run of the kernels.
fn first_cluster(picks: &[Pick], alone: bool) -> usize {
    const ONES: u64 = u64::MAX / 0xFF;
    if alone {
        return picks.len().min(CLUSTER);
    }
    // A byte counts for each token.
    let mut counts = 0;
    let is_full = |pick: &Pick| {
        let bits = (u64::from(pick.0 as u8) * ONES) & 0x8040_2010_0804_0201;
        counts += (bits + 0x7F * ONES) >> 7 & ONES;
        counts & (CLUSTER as u64 * ONES) != 0
    };
    let most = picks.len().min(SHARED_CLUSTER);
    picks[..most].iter().position(is_full).map_or(most, |last| last + 1)
}

/// How many of a whole expert's `picks` make a cluster: at most `most`, all in one record.
fn first_task(picks: &[Pick], bank: &Bank, most: usize) -> usize {
    let record = |pick: &Pick| pick.neuron() / bank.info.record_neurons;
    picks[..most.min(picks.len())].partition_point(|pick| record(pick) == record(&picks[0]))
}

/// The neurons that a prefetch runs the predictor for. Past the hot ones, a short run has most of
/// the misses. The others are read on demand, which keeps the device busy during the FFN as well.
fn worth_guessing<R: Source>(store: &Store<R>, bank: &Bank) -> Range<usize> {
    // A share is of all the scores.
    if bank.info.max_share < 1.0 || bank.info.predictor.is_none() {
        return 0..bank.info.neurons;
    }
    let hot = store.resident(bank.table);
    let heats = (hot..bank.info.neurons).step_by(CLUSTER).map(|it| store.expected(bank.table, it));
    let mut left = COVERED * heats.clone().sum::<f32>();
    let needed = |heat: &f32| {
        let was = left;
        left -= heat;
        was >= 0.0
    };
    hot..bank.info.neurons.min(hot + CLUSTER * heats.take_while(needed).count())
}
