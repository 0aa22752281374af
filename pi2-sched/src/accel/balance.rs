//! Moving the decode split towards the faster side.
//!
//! Who waited for whom says which way to go, and the time that each split took says whether going
//! there paid. The two sides share memory bandwidth, so neither's speed alone would tell.

use core::time::Duration;

/// The device takes a whole number of eighths of what it holds, so that it needs few graphs.
pub(super) const STEPS: usize = 8;
/// A split that was slower is tried again after this many times as long as it took.
const PATIENCE: f32 = 200.0;
/// The share of time that the CPU may wait without the device counting as the slower.
const SLACK: f32 = 0.03;

pub(super) struct Balance {
    steps: usize,
    /// The share of all neurons that the device holds.
    reach: f32,
    /// Calls in one measurement: every layer equally often, since layers differ.
    window: u32,
    calls: u32,
    /// Seconds that the CPU computed, and then waited, in this window.
    busy: f32,
    waited: f32,
    /// Whether the split is new. Its first window pays for switching graphs, and does not count.
    fresh: bool,
    /// The last window of each split.
    known: [Timing; STEPS + 1],
}

/// In seconds.
#[derive(Clone, Copy, Default)]
struct Timing {
    took: f32,
    /// How much longer that is trusted.
    valid_for: f32,
}

impl Balance {
    pub fn new(speed: f32, reach: f32, layers: u32) -> Self {
        Self {
            steps: nearest(speed / (1.0 + speed), reach),
            reach,
            window: 4u32.next_multiple_of(layers.max(1)),
            calls: 0,
            busy: 0.0,
            waited: 0.0,
            fresh: true,
            known: Default::default(),
        }
    }

    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn record(&mut self, busy: Duration, waited: Duration) {
        self.busy += busy.as_secs_f32();
        self.waited += waited.as_secs_f32();
        self.calls += 1;
        if self.calls < self.window {
            return;
        }
        let (busy, time) = (self.busy, self.busy + self.waited);
        (self.calls, self.busy, self.waited) = (0, 0.0, 0.0);
        if core::mem::take(&mut self.fresh) {
            return;
        }
        self.known.iter_mut().for_each(|it| it.valid_for -= time);
        self.known[self.steps] = Timing { took: time, valid_for: PATIENCE * time };

        let next = if self.steps > 0 && busy < (1.0 - SLACK) * time {
            // Both sides' speeds are known, so go to where they would end together.
            let share = self.reach * self.steps as f32 / STEPS as f32;
            let (device, cpu) = (share * busy, (1.0 - share) * time);
            nearest(device / (device + cpu), self.reach).min(self.steps - 1)
        } else {
            STEPS.min(self.steps + 1)
        };
        // Skip the splits that were lately found to be slower, going back towards the present one.
        let is_promising =
            |&steps: &usize| self.known[steps].valid_for <= 0.0 || self.known[steps].took < time;
        let mut candidates = next..if next < self.steps { self.steps } else { next + 1 };
        if let Some(next) = candidates.find(is_promising) {
            (self.steps, self.fresh) = (next, true);
        }
    }
}

/// The steps that come nearest to `share` of all neurons.
fn nearest(share: f32, reach: f32) -> usize {
    STEPS.min((share / reach * STEPS as f32 + 0.5) as usize)
}
