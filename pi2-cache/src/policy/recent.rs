//! Frequency that decays within tens of steps.

use crate::arena::assert_unpadded;
use crate::sync::{AtomicU32, Relaxed};

/// The share of its heat that a key keeps at each step.
const KEPT: f32 = 0.94;

pub(crate) struct History {
    heat: AtomicU32,
    step: AtomicU32,
}

impl History {
    pub(crate) fn new() -> Self {
        Self { heat: AtomicU32::new(0), step: AtomicU32::new(u32::MAX) }
    }
}

pub(crate) struct Recent<'m> {
    keys: &'m [History],
    step: &'m AtomicU32,
}

assert_unpadded!(History: u32, u32);
assert_unpadded!(Recent: &[History], &u32);

impl<'m> Recent<'m> {
    pub(crate) fn new(keys: &'m [History], step: &'m AtomicU32) -> Self {
        Self { keys, step }
    }

    /// A step ends when a key is used again.
    pub(crate) fn touch(&self, key: u32, uses: f32) {
        let step = self.step.load(Relaxed);
        if self.keys[key as usize].step.load(Relaxed) == step {
            self.step.store(step.wrapping_add(1), Relaxed);
        }
        self.set(key, self.expected(key, uses), self.step.load(Relaxed));
    }

    pub(crate) fn seed(&self, key: u32, share: f32) {
        self.set(key, share, self.step.load(Relaxed).wrapping_sub(1));
    }

    pub(crate) fn heat(&self, key: u32) -> f32 {
        let history = &self.keys[key as usize];
        let age = self.step.load(Relaxed).wrapping_sub(history.step.load(Relaxed));
        let (mut heat, mut factor) = (f32::from_bits(history.heat.load(Relaxed)), KEPT);
        let mut missed = age.saturating_sub(1).min(255);
        while missed != 0 {
            heat *= if missed % 2 == 1 { factor } else { 1.0 };
            (missed, factor) = (missed / 2, factor * factor);
        }
        heat
    }

    /// The heat that `key` would have after `uses` more.
    pub(crate) fn expected(&self, key: u32, uses: f32) -> f32 {
        (self.heat(key) + uses * (1.0 - KEPT)).min(1.0)
    }

    fn set(&self, key: u32, heat: f32, step: u32) {
        self.keys[key as usize].heat.store(heat.to_bits(), Relaxed);
        self.keys[key as usize].step.store(step, Relaxed);
    }
}
