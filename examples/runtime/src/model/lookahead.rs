//! Which layers of a decoding step look ahead.
//!
//! Guessing neurons runs their predictor twice, so it pays only while the flash is the limit. A plan
//! judges that from a probe, but heat, other programs and a disk's own cache all change the answer.
//! So now and then a trial takes two steps: the even layers look ahead in one, and the odd layers in
//! the other. That times every layer both ways, and a step that is slow as a whole favours neither.

use std::time::Duration;

/// The steps between trials. They double for as long as the trials agree.
const SHORTEST_REST: u32 = 6;
const LONGEST_REST: u32 = 96;
/// The share of the time that the other way must save.
const WORTHWHILE: f32 = 0.02;

pub(super) struct Lookahead {
    chosen: bool,
    trials: Option<Trials>,
}

struct Trials {
    layers: usize,
    /// For the even layers and the odd: their seconds in the latest trial, without lookahead and with it.
    seconds: [Vec<[f32; 2]>; 2],
    /// The share of the time that lookahead saves. Each trial counts as much as all before it.
    saving: Option<f32>,
    /// The steps since the latest trial began, and those that follow it before the next.
    step: u32,
    rest: u32,
}

impl Lookahead {
    pub fn fixed(chosen: bool) -> Self {
        Self { chosen, trials: None }
    }

    /// Starts from `chosen`, and keeps to whichever is faster over so many `layers`.
    pub fn tried(chosen: bool, layers: usize) -> Self {
        let seconds = [layers.div_ceil(2), layers / 2].map(|count| vec![[0.0; 2]; count]);
        Self {
            chosen,
            trials: Some(Trials { layers, seconds, saving: None, step: 0, rest: SHORTEST_REST }),
        }
    }

    /// Starts again from `chosen`, since the work has changed.
    pub fn restart(&mut self, chosen: bool) {
        self.chosen = chosen;
        if let Some(it) = &mut self.trials {
            (it.saving, it.step, it.rest) = (None, 0, SHORTEST_REST);
        }
    }

    /// The way to take in a pass that is not timed.
    pub fn chosen(&self) -> bool {
        self.chosen
    }

    /// The way to take in this layer of a decoding step.
    pub fn is_on(&self, layer: usize) -> bool {
        let trial = self.trials.as_ref().filter(|it| it.step < 2);
        trial.map_or(self.chosen, |it| layer % 2 == it.step as usize)
    }

    /// Is told the `time` of each layer of a decoding step, in order.
    pub fn record(&mut self, layer: usize, time: Duration) {
        let is_on = self.is_on(layer);
        let Some(it) = &mut self.trials else { return };
        if it.step < 2 {
            it.seconds[layer % 2][layer / 2][usize::from(is_on)] = time.as_secs_f32();
        }
        if layer + 1 < it.layers {
            return;
        }
        it.step = (it.step + 1) % (2 + it.rest);
        if it.step == 2 {
            self.chosen = it.judge(self.chosen);
        }
    }
}

impl Trials {
    /// Whether to look ahead from now on.
    fn judge(&mut self, chosen: bool) -> bool {
        let share = |&[off, on]: &[f32; 2]| 2.0 * (off - on) / (off + on).max(f32::MIN_POSITIVE);
        // Medians, since a layer may stall.
        let [even, odd] = self.seconds.each_mut().map(|layers| {
            layers.sort_unstable_by(|a, b| share(a).total_cmp(&share(b)));
            layers.get(layers.len() / 2).map_or(0.0, share)
        });
        let latest = even.midpoint(odd);
        let earlier = self.saving;
        let saving = *self.saving.insert(earlier.map_or(latest, |it| it.midpoint(latest)));
        let better = if saving.abs() > WORTHWHILE { saving > 0.0 } else { chosen };
        let is_doubted = latest.abs() > WORTHWHILE && (latest > 0.0) != chosen;
        let agrees = better == chosen && earlier.is_some() && !is_doubted;
        self.rest = if agrees { LONGEST_REST.min(2 * self.rest) } else { SHORTEST_REST };
        better
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: usize = 27;

    /// The share of layers that look ahead in so many `steps`, if that makes them take `ratio` times as long.
    /// Layers and steps differ by far more, and one layer stalls whenever it takes the faster way.
    fn share_on(lookahead: &mut Lookahead, steps: usize, ratio: f32) -> f32 {
        let mut count = 0;
        for (step, layer) in (0..steps).flat_map(|step| (0..LAYERS).map(move |it| (step, it))) {
            let (is_on, time) = (lookahead.is_on(layer), (1 + step % 2) * (1 + layer % 4));
            let time = Duration::from_millis(time as u64).mul_f32(if is_on { ratio } else { 1.0 });
            let stalls = layer == 5 && is_on == (ratio < 1.0);
            lookahead.record(layer, if stalls { 100 * time } else { time });
            count += usize::from(is_on);
        }
        count as f32 / (steps * LAYERS) as f32
    }

    #[test]
    fn trials_overrule_a_wrong_plan_and_follow_a_device_that_changes() {
        let mut lookahead = Lookahead::tried(true, LAYERS);
        assert_eq!(share_on(&mut lookahead, 2, 1.1), 0.5);
        assert!(!lookahead.chosen());
        assert!(share_on(&mut lookahead, 500, 1.1) < 0.02);
        share_on(&mut lookahead, 200, 0.9);
        assert!(share_on(&mut lookahead, 500, 0.9) > 0.98);
    }

    #[test]
    fn a_plan_stands_unless_the_other_way_is_clearly_faster() {
        for (chosen, ratio) in [(true, 1.01), (false, 0.99)] {
            let share = share_on(&mut Lookahead::tried(chosen, LAYERS), 500, ratio);
            assert!((share - f32::from(chosen)).abs() < 0.02, "{share}");
        }
    }

    #[test]
    fn a_fixed_choice_is_never_tried() {
        assert_eq!(share_on(&mut Lookahead::fixed(true), 20, 2.0), 1.0);
        assert_eq!(share_on(&mut Lookahead::fixed(false), 20, 0.5), 0.0);
    }
}
