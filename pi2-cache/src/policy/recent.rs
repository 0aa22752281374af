//! Keeps the keys that are likeliest to be used at their next turn, and soonest.
//!
//! A step (a token, or a whole prompt) passes over the keys from low to high, layer by layer. A key
//! is worth `p / (1 + distance)`, where `distance` is the part of a pass before its turn comes and
//! `p` is the probability that it is used then. The estimate of `p` blends the key's use in the
//! latest step, two averages that forget at different rates, and its use in the earlier steps that
//! looked most like this one.
//!
//! The constants were fitted to the routes of three models; docs/benchmarking.md has the results.

use super::sample;
use crate::arena::assert_unpadded;
use crate::sync::{AtomicU32, Relaxed};

/// What each average keeps at a step. They halve in about 3 and 30 steps.
const FAST_KEPT: f32 = 0.81;
const SLOW_KEPT: f32 = 0.977;

// The weights in the estimate of `p`, which sum to one.
const LATEST: f32 = 0.045;
const FAST: f32 = 0.1;
const SLOW: f32 = 0.455;
const SIMILAR: f32 = 0.4;

/// The earlier steps of which a key remembers whether they used it.
const LAGS: usize = u128::BITS as usize;
/// How many of those, the most like this one, make the forecast.
const NEIGHBOURS: usize = 16;
/// A similarity is an average over about this many touches.
const SIMILARITY_WINDOW: u32 = 40;
/// Similarities and their weights are in fixed point.
const ONE: u32 = 1 << 24;

/// The slots that a search for victims examines. The worst of so many is nearly the worst of all.
const SAMPLES: u32 = 512;
/// The victims that one search finds. It takes some 20 µs, and a batch often has several misses.
const VICTIMS: usize = 12;
/// In place of a victim, when a search found fewer.
const NO_KEY: u32 = u32::MAX;

/// The lags at which the latest touches were most alike, laid out so that counting votes vectorises.
struct Neighbours {
    /// For each word of [`Past::used`], each lag's bit if it lies in that word.
    masks: [[u32; NEIGHBOURS]; 4],
    /// They sum to [`ONE`].
    weights: [u32; NEIGHBOURS],
}

/// What is known about one key.
pub(crate) struct History {
    /// The uses in the current step. The rest describes the steps before it.
    uses: AtomicF32,
    fast: AtomicF32,
    slow: AtomicF32,
    /// As in [`Past::used`], low word first.
    used: [AtomicU32; 4],
    /// The batch that needs this key, which is safe from eviction until it is claimed or that batch is over.
    batch: AtomicU32,
}

/// Where the current step has got to.
pub(crate) struct Clock {
    /// The highest key that this step has touched.
    position: AtomicU32,
    /// How many tokens this step stands for: the most uses that it has given one key.
    length: AtomicU32,
    /// Twice the number of the batch, plus one once it has had a claim. A batch is a run of
    /// touches and the claims that follow them.
    batch: AtomicU32,
    /// For each lag, the share of the latest touches whose key was also used that long before.
    similarity: [AtomicU32; LAGS],
    /// The keys that the latest search found to be worth least, in that order. They are only
    /// advice, so a race can give a worse victim and nothing else.
    victims: [AtomicU32; VICTIMS],
    /// Twice the batch of that search, plus one if it was for the next batch's keys.
    searched: AtomicU32,
}

#[derive(Clone, Copy)]
pub(crate) struct Recent<'m> {
    pub(crate) keys: &'m [History],
    pub(crate) clock: &'m Clock,
}

assert_unpadded!(History: [f32; 3], [u32; 4], u32);
assert_unpadded!(Clock: [u32; 4], [u32; LAGS], [u32; VICTIMS]);

impl Recent<'_> {
    pub(crate) fn touch(&self, key: u32, uses: f32) {
        let (clock, history) = (self.clock, &self.keys[key as usize]);
        let fallen_back = clock.position.load(Relaxed).saturating_sub(key) as usize;
        if fallen_back > self.keys.len() / 2 || history.uses.get() > 0.0 {
            self.end_step();
        }
        history.uses.set(uses);
        clock.position.fetch_max(key, Relaxed);
        clock.length.fetch_max(Step::holding(uses), Relaxed);

        let batch = clock.batch.load(Relaxed).wrapping_add(1) / 2;
        clock.batch.store(2 * batch, Relaxed);
        history.batch.store(batch, Relaxed);

        let mut used = history.past().used;
        for similarity in &clock.similarity {
            let (old, new) = (similarity.load(Relaxed), (used & 1) as u32 * ONE);
            similarity.store((old * (SIMILARITY_WINDOW - 1) + new) / SIMILARITY_WINDOW, Relaxed);
            used >>= 1;
        }
    }

    /// Notes a claim. One that expects uses is for the next batch. Any other is about to pin the
    /// key, which then needs no more protection.
    pub(crate) fn claim(&self, key: u32, expected_uses: f32) {
        let batch = self.clock.batch.fetch_or(1, Relaxed) / 2;
        let needed_by = if expected_uses > 0.0 { batch + 1 } else { batch.wrapping_sub(1) };
        self.keys[key as usize].batch.store(needed_by, Relaxed);
    }

    fn end_step(&self) {
        let step = Step::new(self.clock.length.swap(1, Relaxed));
        self.clock.position.store(0, Relaxed);
        for history in self.keys {
            history.restart(history.past().after(step, history.uses.get()));
        }
    }

    pub(crate) fn seed(&self, key: u32, share: f32) {
        self.keys[key as usize].restart(Past { fast: share, slow: share, used: 0 });
    }

    pub(crate) fn heat(&self, key: u32) -> f32 {
        let history = &self.keys[key as usize];
        let (past, uses) = (history.past(), history.uses.get());
        if uses > 0.0 { past.after(self.step(0.0), uses).slow } else { past.slow }
    }

    /// The slots in which a miss on `key` seeks a victim.
    pub(crate) fn sample(&self, key: u32, capacity: u32) -> impl Iterator<Item = u32> {
        sample(key ^ self.clock.batch.load(Relaxed).rotate_left(16), SAMPLES, capacity)
    }

    /// The idle key that is worth least and its slot, if `key` is worth more after `expected_uses`.
    /// `sample` has some idle keys, and `idle_slot` gives the slot of a key that still is.
    pub(crate) fn victim(
        &self,
        (key, expected_uses): (u32, f32),
        sample: impl Iterator<Item = u32>,
        idle_slot: impl Fn(u32) -> Option<u32>,
    ) -> Option<(u32, u32)> {
        let (clock, outlook) = (self.clock, Outlook::new(*self));
        let next_listed = || {
            let mut keys = clock.victims.iter().map(|key| key.load(Relaxed));
            keys.find_map(|key| Some((key, idle_slot(key).filter(|_| !outlook.is_needed(key))?)))
        };
        // No key's worth changes before the next touch. By the time of a prefetch, though, the
        // batch's own keys have become idle. Any other that does waits for the next search.
        let occasion = 2 * outlook.batch + u32::from(expected_uses > 0.0);
        let is_current = clock.searched.swap(occasion, Relaxed) == occasion;
        let (victim, slot) = is_current.then(next_listed).flatten().or_else(|| {
            let found = outlook.least_worth(sample);
            clock.victims.iter().zip(found).for_each(|(to, (_, key))| to.store(key, Relaxed));
            next_listed()
        })?;
        let newcomer = outlook.worth(outlook.at_turn(key, self.step(expected_uses), expected_uses));
        let worth = outlook.worth(outlook.at_turn(victim, self.step(0.0), 0.0));
        (worth < newcomer).then_some((victim, slot))
    }

    /// The current step, were it to give some key `uses`.
    fn step(&self, uses: f32) -> Step {
        Step::new(self.clock.length.load(Relaxed).max(Step::holding(uses)))
    }

    fn neighbours(&self) -> Neighbours {
        // Each has its lag in the low bits, inverted so that the shorter wins a tie.
        let mut ranked: [u32; LAGS] = core::array::from_fn(|lag| {
            self.clock.similarity[lag].load(Relaxed) * LAGS as u32 + (LAGS - 1 - lag) as u32
        });
        ranked.select_nth_unstable(LAGS - NEIGHBOURS);
        let best: [(u32, f32); NEIGHBOURS] = core::array::from_fn(|i| {
            let rank = ranked[LAGS - 1 - i];
            let similarity = (rank / LAGS as u32) as f32 / ONE as f32;
            // The fourth power lets a close match outweigh many loose ones.
            (!rank % LAGS as u32, power(similarity + 1e-3, 4))
        });
        let total: f32 = best.iter().map(|(_, weight)| weight).sum();
        Neighbours {
            masks: [0, 32, 64, 96].map(|shift| best.map(|(lag, _)| (1u128 << lag >> shift) as u32)),
            weights: best.map(|(_, weight)| (weight / total * ONE as f32) as u32),
        }
    }
}

/// What keys are worth at this point of a step.
struct Outlook<'m> {
    recent: Recent<'m>,
    position: u32,
    batch: u32,
    neighbours: Neighbours,
    /// The part of a pass from one key to the next.
    per_key: f32,
}

impl<'m> Outlook<'m> {
    fn new(recent: Recent<'m>) -> Self {
        Self {
            recent,
            position: recent.clock.position.load(Relaxed),
            batch: recent.clock.batch.load(Relaxed) / 2,
            neighbours: recent.neighbours(),
            per_key: 1.0 / recent.keys.len() as f32,
        }
    }

    /// Whether this batch or the next is to claim `key`.
    fn is_needed(&self, key: u32) -> bool {
        self.recent.keys[key as usize].batch.load(Relaxed).wrapping_sub(self.batch) <= 1
    }

    /// What will be known of a key before its next turn, and what its chance then is divided by.
    #[inline]
    fn at_turn(&self, key: u32, step: Step, more_uses: f32) -> (Past, f32) {
        let history = &self.recent.keys[key as usize];
        let mut past = history.past();
        let mut distance = (key as f32 - self.position as f32) * self.per_key;
        if key <= self.position {
            (past, distance) = (past.after(step, history.uses.get()), distance + 1.0);
        }
        if more_uses > 0.0 {
            (past, distance) = (past.after(step, more_uses), distance + 1.0);
        }
        // A pass that stands for many tokens should leave no layer favoured.
        (past, 1.0 + distance * step.per_use)
    }

    fn worth(&self, (past, delay): (Past, f32)) -> f32 {
        (past.own_chance() + past.similar_chance(&self.neighbours)) / delay
    }

    /// Those of `keys` that are worth least and not needed, in that order, each after its worth.
    fn least_worth(&self, keys: impl Iterator<Item = u32>) -> [(f32, u32); VICTIMS] {
        let (step, mut least) = (self.recent.step(0.0), [(f32::INFINITY, NO_KEY); VICTIMS]);
        for key in keys {
            let ((past, delay), bar) = (self.at_turn(key, step, 0.0), least[VICTIMS - 1].0);
            // This term is much the cheaper, and rules out most keys.
            if past.own_chance() >= bar * delay || self.is_needed(key) {
                continue;
            }
            let worth = self.worth((past, delay));
            if worth < bar {
                let place = least.partition_point(|it| it.0 <= worth);
                least.copy_within(place..VICTIMS - 1, place + 1);
                least[place] = (worth, key);
            }
        }
        least
    }
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self {
            position: AtomicU32::new(0),
            length: AtomicU32::new(1),
            // Batch 0 is where every key starts.
            batch: AtomicU32::new(2),
            similarity: core::array::from_fn(|_| AtomicU32::new(0)),
            victims: core::array::from_fn(|_| AtomicU32::new(NO_KEY)),
            searched: AtomicU32::new(0),
        }
    }
}

impl History {
    pub(crate) fn new() -> Self {
        let zero = || AtomicU32::new(0);
        let [uses, fast, slow] = [(); 3].map(|()| AtomicF32(zero()));
        Self { uses, fast, slow, used: [(); 4].map(|()| zero()), batch: zero() }
    }

    fn past(&self) -> Past {
        let used =
            self.used.iter().rfold(0, |bits, word| bits << 32 | u128::from(word.load(Relaxed)));
        Past { fast: self.fast.get(), slow: self.slow.get(), used }
    }

    /// Begins a step that has `past` behind it.
    fn restart(&self, past: Past) {
        self.uses.set(0.0);
        self.fast.set(past.fast);
        self.slow.set(past.slow);
        for (index, word) in self.used.iter().enumerate() {
            word.store((past.used >> (32 * index)) as u32, Relaxed);
        }
    }
}

/// A key's use up to the end of some step.
#[derive(Clone, Copy)]
struct Past {
    fast: f32,
    slow: f32,
    /// Bit `n` says whether it was used `n` steps before that one.
    used: u128,
}

impl Past {
    fn after(self, step: Step, uses: f32) -> Self {
        let share = (uses * step.per_use).min(1.0);
        let average = |old: f32, kept: f32| {
            let new = share + (old - share) * kept;
            // Or it would end as a subnormal number, which is slow to compute with.
            if new > 1e-12 { new } else { 0.0 }
        };
        Self {
            fast: average(self.fast, step.fast_kept),
            slow: average(self.slow, step.slow_kept),
            used: self.used << 1 | u128::from(share >= 0.5),
        }
    }

    /// With [`Self::similar_chance`], the probability that the next step uses the key.
    fn own_chance(&self) -> f32 {
        LATEST * (self.used & 1) as u32 as f32 + FAST * self.fast + SLOW * self.slow
    }

    fn similar_chance(&self, neighbours: &Neighbours) -> f32 {
        let mut used = [0; NEIGHBOURS];
        for (masks, shift) in neighbours.masks.iter().zip([0, 32, 64, 96]) {
            let word = (self.used >> shift) as u32;
            used.iter_mut().zip(masks).for_each(|(used, mask)| *used |= word & mask);
        }
        let vote = |(&used, &weight): (&u32, &u32)| if used == 0 { 0 } else { weight };
        let votes: u32 = used.iter().zip(&neighbours.weights).map(vote).sum();
        votes as f32 * (SIMILAR / ONE as f32)
    }
}

/// How a step of some length changes a [`Past`].
#[derive(Clone, Copy)]
struct Step {
    per_use: f32,
    fast_kept: f32,
    slow_kept: f32,
}

impl Step {
    fn new(length: u32) -> Self {
        let (fast_kept, slow_kept) = (power(FAST_KEPT, length), power(SLOW_KEPT, length));
        Self { per_use: 1.0 / length as f32, fast_kept, slow_kept }
    }

    /// The length of a step in which a key has `uses`.
    fn holding(uses: f32) -> u32 {
        (uses + 0.5) as u32
    }
}

/// `f32::powi`, which `core` lacks.
fn power(base: f32, exponent: u32) -> f32 {
    let bits = (0..u32::BITS - exponent.leading_zeros()).rev();
    bits.fold(1.0, |power, bit| power * power * if exponent >> bit & 1 == 1 { base } else { 1.0 })
}

#[repr(transparent)]
struct AtomicF32(AtomicU32);

impl AtomicF32 {
    fn get(&self) -> f32 {
        f32::from_bits(self.0.load(Relaxed))
    }

    fn set(&self, value: f32) {
        self.0.store(value.to_bits(), Relaxed);
    }
}
