//! Choosing each token's neurons, and cutting their union into clusters.
//!
//! Nothing here knows what is resident, so the clusters are the same at any memory budget.

use core::ops::Range;

use pi2_kernels::InputGroup;

use super::GROUP;
use crate::error::Error;
use crate::ffn::Selection;
use crate::ffn::job::Job;
use crate::ffn::model::{Bank, CLUSTER, SHARED_CLUSTER};
use crate::ffn::routing::{Taken, gather};
use crate::memory::Arena;
use crate::pack::predictor::{Scratch, cutoff};
use crate::plan::footprint::Extents;

/// A selected neuron's position in its bank, above a bit for each token of the group that wants it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pick(u32);

// SAFETY: a transparent wrapper of a u32.
unsafe impl bytemuck::Zeroable for Pick {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Pick {}

impl Pick {
    pub fn neuron(self) -> usize {
        (self.0 >> GROUP) as usize
    }

    /// How many tokens selected it.
    pub fn tokens(self) -> u32 {
        (self.0 % (1 << GROUP)).count_ones()
    }

    /// Whether the group's token number `token` selected it.
    pub fn is_for(self, token: usize) -> bool {
        self.0 >> token & 1 != 0
    }
}

/// Is shown each expert's picks, and answers how many of the first it has sent to an accelerator.
pub(crate) type Divert<'a> = &'a mut dyn FnMut(usize, &[Pick]) -> Result<usize, Error>;

/// A run of one expert's picks.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Cluster {
    pub expert: usize,
    picks: Range<usize>,
}

pub(super) struct Selector {
    /// Ascending within each expert.
    picks: &'static mut [Pick],
    /// Each expert's run of `picks`.
    experts: &'static mut [Range<usize>],
    clusters: &'static mut [Cluster],
    cluster_count: usize,
    floats: &'static mut [f32],
    /// The predictor's input, and its projection.
    input: &'static mut [InputGroup],
    projected: &'static mut [InputGroup],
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
        self.floats
    }

    pub fn clusters(&self) -> &[Cluster] {
        &self.clusters[..self.cluster_count]
    }

    pub fn picks(&self, cluster: &Cluster) -> &[Pick] {
        &self.picks[cluster.picks.clone()]
    }

    /// Every pick with its expert, in the order that they lie on flash.
    pub fn picked(&self, job: &Job) -> impl Iterator<Item = (usize, Pick)> {
        let experts = self.experts[..job.banks.len()].iter().enumerate();
        experts.flat_map(|(expert, run)| {
            self.picks[run.clone()].iter().map(move |&pick| (expert, pick))
        })
    }

    /// Forms clusters of the picks that `divert` leaves. They are of one token if it is `alone`.
    pub fn cluster(&mut self, job: &Job, alone: bool, divert: Divert) -> Result<(), Error> {
        for (expert, run) in self.experts[..job.banks.len()].iter_mut().enumerate() {
            run.start += divert(expert, &self.picks[run.clone()])?;
        }

        // Experts take turns, so that all their resident clusters come before the ones to be read.
        let experts = &mut self.experts[..job.banks.len()];
        self.cluster_count = 0;
        while experts.iter().any(|run| !run.is_empty()) {
            for (expert, run) in experts.iter_mut().enumerate().filter(|it| it.1.start < it.1.end) {
                let end = run.start + first_cluster(&self.picks[run.clone()], alone);
                let cluster = Cluster { expert, picks: run.start..end };
                // As in `pick_all`.
                if self.clusters[self.cluster_count] != cluster {
                    self.clusters[self.cluster_count] = cluster;
                }
                (run.start, self.cluster_count) = (end, self.cluster_count + 1);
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
            let taken = tokens.clone().filter_map(|token| job.routing.get(expert, token));
            let (start, count) = (end, taken.clone().count());
            if count > 0 {
                let room = start..start + bank.info.neurons;
                let wanted = count * room.len();
                neurons += wanted;
                match self.mark(
                    job,
                    (bank, scope(bank)),
                    taken.clone(),
                    tokens.start,
                    room.clone(),
                )? {
                    Some(marked) => {
                        selected += marked;
                        end += number(&mut self.picks[room]);
                    }
                    None => {
                        let bits = taken.map(|taken| 1 << (taken.token - tokens.start)).sum();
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
        taken: impl Iterator<Item = Taken> + Clone,
        first_token: usize,
        room: Range<usize>,
    ) -> Result<Option<usize>, Error> {
        let (kernels, marks) = (job.config.kernels, &mut self.picks[room]);
        let bit = |taken: Taken| 1u32 << (taken.token - first_token);
        let tokens = taken.clone().map(|taken| taken.token);
        let mut count = 0;
        let (predictor, x) = match (job.selection, bank.info.predictor) {
            (Selection::Given(lists), _) => {
                marks.fill(Pick(0));
                for taken in taken {
                    for &neuron in lists[taken.route] {
                        let position = bank.positions.get(neuron as usize).map_or(neuron, |&it| it);
                        let mark = (marks.get_mut(position as usize)).ok_or(Error::Invalid(
                            "a selection names a neuron that does not exist",
                        ))?;
                        count += usize::from(mark.0 & bit(taken) == 0);
                        mark.0 |= bit(taken);
                    }
                }
                return Ok(Some(count));
            }
            (Selection::All, _) | (_, None) => return Ok(None),
            (Selection::Predicted, Some(predictor)) => {
                (predictor, gather(job.groups, job.width, tokens, self.input)?)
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

        let scratch = Scratch { floats: self.floats, groups: self.projected };
        let activation = bank.info.format.activation();
        marks.fill(Pick(0));
        if scope.is_empty() {
            return Ok(Some(0));
        }
        let (rows, marks) = ((bank.predictor, scope.clone()), &mut marks[scope]);
        let scores = predictor.score(rows, activation, x, scratch, (kernels, job.workers))?;
        for (bit, scores) in taken.map(bit).zip(scores.chunks(marks.len())) {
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
    let all = (0u32..).map(|neuron| neuron << GROUP | bits);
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
        marks[end] = Pick((neuron as u32) << GROUP | wanted_by);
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
