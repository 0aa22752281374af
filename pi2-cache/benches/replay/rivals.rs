//! LRU, LRU-K and Belady. Each gives a key a new rank at every lookup and evicts the lowest rank,
//! so one simulator runs them all.

use crate::routes::Score;
use crate::trace::Trace;

pub struct Ranked {
    /// The rank of each key before its first lookup.
    initial: Vec<u32>,
    /// The rank that each lookup gives its key. No two keys ever share one.
    ranks: Vec<u32>,
    /// Whether a miss may go uncached, when it has the lowest rank itself.
    may_bypass: bool,
}

impl Ranked {
    /// Ranks by the time of the `k`th latest use: LRU when `k` is 1. The history of evicted keys
    /// is kept, and begins with `k` passes over the keys from coldest to hottest.
    pub fn lru(trace: &Trace, k: usize) -> Self {
        let keys = trace.shares.len();
        let mut history = vec![0; keys * k];
        let coldest_first = trace.hottest_first().into_iter().rev();
        let mut clock = 0..;
        let mut touch = |key: u32| {
            let times = &mut history[key as usize * k..][..k];
            times.rotate_left(1);
            times[k - 1] = clock.next().expect("the clock has no end");
            times[0]
        };
        let mut initial = vec![0; keys];
        for key in coldest_first.cycle().take(keys * k) {
            initial[key as usize] = touch(key);
        }
        let ranks = trace.lookups.iter().map(|&key| touch(key)).collect();
        Self { initial, ranks, may_bypass: false }
    }

    /// Ranks by how soon the next use comes: the limit for any policy.
    pub fn belady(trace: &Trace) -> Self {
        let keys = trace.shares.len() as u32;
        let mut next: Vec<u32> = (0..keys).collect();
        let mut ranks: Vec<u32> = (trace.lookups.iter().rev().zip(keys..))
            .map(|(&key, rank)| std::mem::replace(&mut next[key as usize], rank))
            .collect();
        ranks.reverse();
        Self { initial: next, ranks, may_bypass: true }
    }

    pub fn replay(&self, trace: &Trace, warm: &[u32]) -> Score {
        let highest = self.ranks.iter().chain(&self.initial).max().copied().unwrap_or(0);
        let mut cache = Cache::new(trace.shares.len(), highest as usize + 1);
        warm.iter().for_each(|&key| cache.insert(key, self.initial[key as usize]));
        let mut score = Score::default();
        for (&key, &rank) in trace.lookups.iter().zip(&self.ranks) {
            if cache.remove(key) {
                score.hits += 1;
            } else if let Some(lowest) = cache.lowest()
                && (lowest < rank as usize || !self.may_bypass)
            {
                cache.remove(cache.key_at[lowest]);
                score.fills += 1;
            } else {
                continue;
            }
            cache.insert(key, rank);
        }
        score
    }
}

/// The cached keys in order of rank, as a tree of bitmaps: a `BTreeSet` is too slow for tens of
/// millions of lookups.
struct Cache {
    rank_of: Vec<Option<u32>>,
    key_at: Vec<u32>,
    levels: [Vec<u64>; 6],
}

impl Cache {
    fn new(keys: usize, ranks: usize) -> Self {
        let levels = std::array::from_fn(|level| vec![0; (ranks >> (6 * level) >> 6) + 1]);
        Self { rank_of: vec![None; keys], key_at: vec![0; ranks], levels }
    }

    fn insert(&mut self, key: u32, rank: u32) {
        let mut index = rank as usize;
        (self.rank_of[key as usize], self.key_at[index]) = (Some(rank), key);
        for level in &mut self.levels {
            level[index / 64] |= 1 << (index % 64);
            index /= 64;
        }
    }

    fn remove(&mut self, key: u32) -> bool {
        let Some(rank) = self.rank_of[key as usize].take() else { return false };
        let mut index = rank as usize;
        for level in &mut self.levels {
            level[index / 64] &= !(1 << (index % 64));
            index /= 64;
            if level[index] != 0 {
                break;
            }
        }
        true
    }

    fn lowest(&self) -> Option<usize> {
        self.levels.iter().rev().try_fold(0, |index, level| {
            (level[index] != 0).then(|| index * 64 + level[index].trailing_zeros() as usize)
        })
    }
}
