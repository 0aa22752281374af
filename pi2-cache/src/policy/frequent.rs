//! Decayed frequency with admission.
//!
//! Every key, cached or not, has a heat, which estimates the share of steps that use it. A lookup
//! adds to it, and a hand that goes round the keys once in `keys` lookups takes a fraction away.
//! So time is counted in lookups, not steps. Where each key is used rarely, as the neurons of an
//! expert are, the policy then remembers more steps, and judges the average key on as many uses.

use super::sample;
use crate::arena::assert_unpadded;
use crate::state::Pair;
use crate::sync::{AtomicU32, Relaxed};

/// A pair's policy word is two heats of this width, below a count of its lookups.
const HEAT_BITS: u32 = 14;
/// The heat of a key that every step uses.
const MAX_HEAT: u32 = (1 << HEAT_BITS) - 1;
const ONE_LOOKUP: u32 = 1 << (2 * HEAT_BITS);
/// The count wraps after this many lookups, and only then is the shared hand moved.
const LOOKUPS_PER_TICK: u32 = 1 << (u32::BITS - 2 * HEAT_BITS);

/// The hand takes one part in this many, so the average key's heat stands for this many lookups.
const WINDOW: u32 = 16;
/// A newcomer must be hotter than its victim by one part in this many. Keys that are about
/// equal therefore stay where they are, which saves copies and defeats a cyclic sweep.
const MARGIN: u32 = 8;
/// The slots that a miss examines.
const SAMPLES: u32 = 8;

pub(crate) struct Frequent<'m> {
    pairs: &'m [Pair],
    /// What one lookup adds.
    increment: AtomicU32,
    /// The sum of the seeds, each shifted right just enough for it to fit.
    seeded: AtomicU32,
    /// The next pair to cool.
    hand: &'m AtomicU32,
}

assert_unpadded!(Frequent: &[Pair], u32, u32, &u32);

impl<'m> Frequent<'m> {
    /// The policy word that a pair starts with. The counts are staggered to spread the ticks.
    pub(crate) fn initial_word(pair: u32) -> u32 {
        pair.wrapping_mul(ONE_LOOKUP)
    }

    pub(crate) fn new(pairs: &'m [Pair], hand: &'m AtomicU32) -> Self {
        Self { pairs, increment: AtomicU32::new(increment(0)), seeded: AtomicU32::new(0), hand }
    }

    pub(crate) fn heat(&self, key: u32) -> u32 {
        let (word, shift) = self.field(key);
        word.load(Relaxed) >> shift & MAX_HEAT
    }

    /// A key's heat as the share of steps that use it.
    pub(crate) fn share(&self, key: u32) -> f32 {
        self.heat(key) as f32 / MAX_HEAT as f32
    }

    /// The heat that `key` would have after `uses` more.
    pub(crate) fn expected(&self, key: u32, uses: f32) -> u32 {
        (self.heat(key) + self.gain(uses)).min(MAX_HEAT)
    }

    /// Counts `uses`, which take as much time as the next whole number of lookups.
    pub(crate) fn touch(&self, key: u32, uses: f32) {
        let (word, shift) = self.field(key);
        let old = word.load(Relaxed);
        let added = self.gain(uses).min(MAX_HEAT - (old >> shift & MAX_HEAT));
        let lookups = uses as u32 + u32::from(uses > uses as u32 as f32);
        word.store(
            (old + (added << shift)).wrapping_add(lookups.wrapping_mul(ONE_LOOKUP)),
            Relaxed,
        );
        for _ in 0..(old / ONE_LOOKUP + lookups) / LOOKUPS_PER_TICK {
            self.tick(key);
        }
    }

    fn gain(&self, uses: f32) -> u32 {
        (uses * self.increment.load(Relaxed) as f32 + 0.5) as u32
    }

    /// Counts a lookup, and returns the heat before it. Admission compares that heat, as the
    /// victim's turn in this step may be yet to come.
    #[inline]
    pub(crate) fn count(&self, pair: &Pair, key: u32) -> u32 {
        let (word, shift) = (&pair.policy, shift(key));
        let old = word.load(Relaxed);
        let heat = old >> shift & MAX_HEAT;
        let added = self.increment.load(Relaxed).min(MAX_HEAT - heat);
        let (new, wrapped) = (old + (added << shift)).overflowing_add(ONE_LOOKUP);
        word.store(new, Relaxed);
        if wrapped { self.tick(key).saturating_sub(added) } else { heat }
    }

    /// Sets a key's heat, and rescales the increment so that lookups sustain the mean of the seeds.
    pub(crate) fn seed(&self, key: u32, share: f32) {
        let (word, shift) = self.field(key);
        // The cast saturates, and takes NaN to zero.
        let heat = ((share * MAX_HEAT as f32 + 0.5) as u32).min(MAX_HEAT);
        let old = update(word, |word| word & !(MAX_HEAT << shift) | heat << shift);
        let keys = 2 * self.pairs.len() as u64;
        let scale = u64::BITS - ((keys * u64::from(MAX_HEAT)) >> 31).leading_zeros();
        let scaled = |heat: u32| (heat + (1 << scale >> 1)) >> scale;
        let (gained, lost) = (scaled(heat), scaled(old >> shift & MAX_HEAT));
        let adjust = |sum: u32| sum.saturating_add(gained).saturating_sub(lost);
        let sum = u64::from(adjust(update(&self.seeded, adjust))) << scale;
        self.increment.store(increment(sum / keys), Relaxed);
    }

    /// Whether a key of heat `newcomer` should replace one of heat `victim`.
    pub(crate) fn admits(newcomer: u32, victim: u32) -> bool {
        newcomer > victim + victim.div_ceil(MARGIN)
    }

    /// The slots in which a miss on `key` seeks a victim.
    pub(crate) fn sample(&self, key: u32, capacity: u32) -> impl Iterator<Item = u32> + Clone {
        let (word, _) = self.field(key);
        sample(
            key ^ word.load(Relaxed) ^ self.hand.load(Relaxed).rotate_left(16),
            SAMPLES,
            capacity,
        )
    }

    /// Cools one key for each lookup since the last tick. Returns the heat of `key` afterwards, as
    /// in a tiny segment one tick cools every key several times.
    #[cold]
    fn tick(&self, key: u32) -> u32 {
        let mut hand = self.hand.load(Relaxed) as usize;
        for _ in 0..LOOKUPS_PER_TICK / 2 {
            let word = &self.pairs[hand].policy;
            let old = word.load(Relaxed);
            let loss = |shift: u32| (old >> shift & MAX_HEAT).div_ceil(WINDOW) << shift;
            word.store(old - loss(0) - loss(HEAT_BITS), Relaxed);
            hand = if hand + 1 == self.pairs.len() { 0 } else { hand + 1 };
        }
        self.hand.store(hand as u32, Relaxed);
        self.heat(key)
    }

    fn field(&self, key: u32) -> (&AtomicU32, u32) {
        (&self.pairs[key as usize / 2].policy, shift(key))
    }
}

/// Where a key's heat lies in its pair's word.
#[inline]
fn shift(key: u32) -> u32 {
    key % 2 * HEAT_BITS
}

/// The increment at which the mean heat settles at `mean`. The lower bound keeps some precision
/// when there are no seeds, and the upper one leaves room for keys busier than their seeds said.
fn increment(mean: u64) -> u32 {
    mean.clamp(u64::from(MAX_HEAT / 64), u64::from(MAX_HEAT / 4)) as u32 / WINDOW
}

/// Applies `change` without losing a racing update, and returns the value before it.
fn update(word: &AtomicU32, change: impl Fn(u32) -> u32) -> u32 {
    let (Ok(old) | Err(old)) = word.fetch_update(Relaxed, Relaxed, |old| Some(change(old)));
    old
}
