//! Where each neuron lies on flash.

use super::algebra::vectorized;
use super::statistics::ascending;
use crate::pack::schema::CLUSTER;
use crate::workers::{Workers, for_each};

/// The most neurons among which neighbours are sought, since that takes quadratic time.
const LARGEST_BAND: usize = 4096;
/// What is left of a neuron's pull on its successors at each further step.
const MEMORY: f32 = 0.8;

/// How a bank's neurons are arranged on flash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// As the weights had them.
    Original,
    /// The most often selected first, which is what the cache keeps longest.
    Frequency,
    /// In bands of falling frequency, and within each beside those that are selected with them,
    /// so that neighbouring misses become one read.
    #[default]
    CoActivation,
}

/// Which tokens selected each neuron.
pub(super) struct Trace {
    tokens: usize,
    /// For each neuron, a bit for each token.
    sets: Vec<Vec<u64>>,
    counts: Vec<u32>,
}

impl Trace {
    pub fn new(selected: &[bool], neurons: usize) -> Self {
        let tokens = selected.len() / neurons;
        let mut sets = vec![vec![0; tokens.div_ceil(64)]; neurons];
        for (token, selected) in selected.chunks(neurons).enumerate() {
            for (set, &selected) in sets.iter_mut().zip(selected) {
                set[token / 64] |= u64::from(selected) << (token % 64);
            }
        }
        let counts = sets.iter().map(|set| set.iter().map(|it| it.count_ones()).sum()).collect();
        Self { tokens, sets, counts }
    }

    /// The share of tokens that select each neuron. None is zero: the samples are not everything.
    pub fn shares(&self) -> Vec<f32> {
        self.counts.iter().map(|&count| (count as f32 + 0.5) / (self.tokens + 1) as f32).collect()
    }

    /// The neurons as they should lie, unless they stay where they are.
    pub fn order(&self, workers: &dyn Workers, kind: Order) -> Option<Vec<u32>> {
        if kind == Order::Original {
            return None;
        }
        let rarity: Vec<f32> = self.counts.iter().map(|&count| -(count as f32)).collect();
        let mut order = ascending(&rarity);
        if kind == Order::CoActivation {
            // Each band is as large as all before it, so any prefix is nearly the most frequent.
            let mut start =
                (order.len() / 16).next_multiple_of(CLUSTER).max(CLUSTER).min(order.len());
            let (mut rest, mut bands) = (&mut order[start..], Vec::new());
            while let Some(band) = rest.split_off_mut(..start.min(LARGEST_BAND).min(rest.len()))
                && !band.is_empty()
            {
                start += band.len();
                bands.push(band);
            }
            for_each(workers, bands.into_iter().rev(), |band| self.chain(band));
        }
        Some(order.into_iter().map(|neuron| neuron as u32).collect())
    }

    /// Follows each neuron with the one most like the last few, since a read can bridge a gap.
    fn chain(&self, band: &mut [usize]) {
        let mut affinities = vec![0.0; band.len()];
        for next in 1..band.len() {
            let (last, mut best) = (band[next - 1], next);
            for at in next..band.len() {
                affinities[at] = MEMORY * affinities[at] + self.jaccard(last, band[at]);
                best = if affinities[at] > affinities[best] { at } else { best };
            }
            band.swap(next, best);
            affinities.swap(next, best);
        }
    }

    /// The share of the tokens selecting either neuron that select both.
    fn jaccard(&self, a: usize, b: usize) -> f32 {
        let pairs = self.sets[a].iter().zip(&self.sets[b]);
        let both: u32 = vectorized(
            #[inline(always)]
            || pairs.map(|(a, b)| (a & b).count_ones()).sum(),
        );
        both as f32 / (self.counts[a] + self.counts[b] - both).max(1) as f32
    }
}
