//! The experts that a mixture chose, and their replay through the shipped cache and its rivals.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;

use pi2_cache::{Lookup, Policy, Segment, Shape};

/// In a prompt, a token counts half as much as the one this many tokens later.
const PROMPT_HALF_LIFE: f32 = 64.0;

#[derive(Default)]
pub struct Score {
    pub hits: usize,
    /// Misses that were given a slot.
    pub fills: usize,
}

pub struct Routes {
    pub keys: u32,
    pub tokens: Vec<Token>,
}

pub struct Token {
    pub in_prompt: bool,
    /// The keys that each layer chose. A key is `layer * experts + expert`.
    pub layers: Vec<Vec<u32>>,
}

/// The keys that one layer needs for a token of an answer, or for a whole prompt.
pub struct Batch {
    pub in_prompt: bool,
    /// The tokens up to the end of this one.
    pub time: usize,
    /// Each key and its uses.
    pub uses: Vec<(u32, f32)>,
}

impl Routes {
    /// Reads CSV with the columns `phase` (0 in a prompt), `step`, `layer` and `expert`, after a
    /// comment that gives `n_layer=` and `n_expert=`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let setting = |name: &str| {
            let value = text.split_whitespace().find_map(|word| word.strip_prefix(name));
            let count = value.and_then(|value| value.parse::<u16>().ok()).map(u32::from);
            count.ok_or_else(|| format!("no comment gives `{name}` and a number"))
        };
        let (layers, experts) = (setting("n_layer=")?, setting("n_expert=")?);
        let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.starts_with('#'));
        let names: Vec<_> = lines.next().unwrap_or_default().0.split(',').collect();
        let mut tokens = BTreeMap::new();
        for (line, number) in lines {
            let field = |name: &str, limit: u32| {
                let word = names.iter().zip(line.split(',')).find(|(column, _)| **column == name);
                let value =
                    word.and_then(|(_, word)| word.parse::<u32>().ok()).filter(|&n| n < limit);
                value.ok_or_else(|| format!("line {number} has no `{name}` below {limit}"))
            };
            let (in_prompt, layer) = (field("phase", 2)? == 0, field("layer", layers)?);
            let token = (tokens.entry(field("step", u32::MAX)?))
                .or_insert_with(|| Token { in_prompt, layers: vec![vec![]; layers as usize] });
            token.layers[layer as usize].push(layer * experts + field("expert", experts)?);
        }
        Ok(Self { keys: layers * experts, tokens: tokens.into_values().collect() })
    }

    /// The work in an engine's order. A prompt goes through each layer all at once.
    pub fn batches(&self) -> Vec<Batch> {
        let (mut batches, mut time) = (Vec::new(), 0);
        for tokens in self.tokens.chunk_by(|a, b| a.in_prompt && b.in_prompt) {
            time += tokens.len();
            for layer in 0..tokens[0].layers.len() {
                let mut uses = BTreeMap::new();
                for (age, token) in tokens.iter().rev().enumerate() {
                    for &key in &token.layers[layer] {
                        *uses.entry(key).or_default() += (-(age as f32) / PROMPT_HALF_LIFE).exp2();
                    }
                }
                let uses = uses.into_iter().collect();
                batches.push(Batch { in_prompt: tokens[0].in_prompt, time, uses });
            }
        }
        batches
    }
}

/// Touches a batch, then claims it, and holds it until the next. Only answers are scored.
pub fn replay(cache: Segment, batches: &[Batch]) -> Score {
    let mut score = Score::default();
    for batch in batches {
        batch.uses.iter().for_each(|&(key, uses)| cache.touch(key, uses));
        let (mut held, scored) = (Vec::new(), usize::from(!batch.in_prompt));
        for &(key, _) in &batch.uses {
            match cache.claim(key, 0.0) {
                Lookup::Hit(value) => {
                    held.push(value);
                    score.hits += scored;
                }
                Lookup::Fill(ticket) => {
                    held.push(ticket.publish());
                    score.fills += scored;
                }
                Lookup::Pending | Lookup::Full => {}
            }
        }
    }
    score
}

/// [`replay`] on an empty segment.
pub fn shipped(policy: Policy, batches: &[Batch], keys: u32, slots: u32) -> Score {
    let shape = Shape::new(keys, slots, 0).expect("too many slots").with_policy(policy);
    let mut metadata = vec![0; shape.metadata_bytes()];
    replay(Segment::new(shape, &mut metadata, &mut []).expect("sized by the shape"), batches)
}

/// Policies that give a key a rank at each use, and evict the lowest. They see a batch's hits
/// before its misses, and hold no pins.
#[derive(Clone, Copy)]
pub enum Rival {
    Lru,
    /// A count of uses that halves in so many tokens. A miss that ranks lowest is not cached.
    Decayed {
        half_life: f64,
    },
    /// Ranks by the next use, and likewise need not cache a miss.
    Belady,
}

impl Rival {
    pub fn replay(self, batches: &[Batch], keys: u32, slots: u32) -> Score {
        let mut ranks = self.ranks(batches, keys).into_iter();
        let (mut score, mut cached) = (Score::default(), BTreeSet::new());
        let mut rank_of = vec![0; keys as usize];
        for batch in batches {
            let (mut misses, scored) = (Vec::new(), usize::from(!batch.in_prompt));
            for (&(key, _), rank) in batch.uses.iter().zip(&mut ranks) {
                if cached.remove(&(replace(&mut rank_of[key as usize], rank), key)) {
                    cached.insert((rank, key));
                    score.hits += scored;
                } else {
                    misses.push((rank, key));
                }
            }
            for miss in misses {
                cached.insert(miss);
                let bypassed = cached.len() > slots as usize && cached.pop_first() == Some(miss);
                score.fills += scored * usize::from(!bypassed);
            }
        }
        score
    }

    /// The rank that each use gives its key.
    fn ranks(self, batches: &[Batch], keys: u32) -> Vec<i64> {
        let uses = batches.iter().flat_map(|batch| batch.uses.iter().map(move |it| (it, batch)));
        let uses: Vec<_> =
            uses.map(|(&(key, uses), batch)| (key as usize, uses, batch.time)).collect();
        match self {
            Self::Lru => (0..uses.len() as i64).collect(),
            Self::Decayed { half_life } => {
                // The logarithm of the count, with later uses scaled up in place of any decay.
                let mut counts = vec![f64::NEG_INFINITY; keys as usize];
                let count = |&(key, uses, time): &(usize, f32, usize)| {
                    let now = time as f64 / half_life;
                    counts[key] = now + ((counts[key] - now).exp2() + f64::from(uses)).log2();
                    (counts[key] * 1e9) as i64
                };
                uses.iter().map(count).collect()
            }
            Self::Belady => {
                let (mut next, mut ranks) = (vec![i64::MIN; keys as usize], vec![0; uses.len()]);
                for (index, &(key, ..)) in uses.iter().enumerate().rev() {
                    ranks[index] = replace(&mut next[key], -(index as i64));
                }
                ranks
            }
        }
    }
}
