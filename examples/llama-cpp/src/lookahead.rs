//! Guesses the next layer's experts, by giving its router the state that this layer's saw.

use std::slice;

use pi2_sched::{Call, Error, LayerId, Route, Workers, for_each};

use crate::ffi::{Product, Router};
use crate::model::{Engine, Stack};

/// A larger batch needs most experts, and keeps the device busy without guesses.
const TOKENS: usize = 8;

#[derive(Default)]
pub struct Lookahead {
    /// For each layer, as its latest product showed it: the router, its width and its experts.
    routers: Vec<Option<(Router, usize, usize)>>,
    /// The layer that `guesses` are for.
    target: Option<LayerId>,
    guesses: Vec<Route>,
    states: Vec<f32>,
    scores: Vec<f32>,
    order: Vec<usize>,
    /// How many guesses have been put to the test, and how many were right.
    pub tested: u64,
    pub right: u64,
}

impl Lookahead {
    pub fn new(layers: usize) -> Self {
        Self { routers: vec![None; layers], ..Self::default() }
    }

    /// Guesses after a layer's first product, which has the state, and reads after its last.
    pub fn after(
        &mut self,
        engine: &mut Engine,
        stack: &Stack,
        product: &Product,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        let (layer, next) = (stack.layer.0 as usize, LayerId(stack.layer.0 + 1));
        if stack.index == 0 && layer < self.routers.len() {
            let (width, has_state) = (stack.shape.width, !product.router.weights.is_null());
            self.routers[layer] = has_state.then_some((product.router, width, stack.shape.experts));
            if self.target.take() == Some(stack.layer) {
                self.test(product);
            }
            if let Some(&Some((router, next_width, experts))) = self.routers.get(layer + 1)
                && has_state
                && next_width == width
                && product.tokens <= TOKENS.min(engine.max_batch())
            {
                self.guess(router, (width, experts), product, workers);
                self.target = Some(next);
            }
        }
        if stack.is_last && self.target == Some(next) {
            engine.prefetch(Call::new(next, &[]).routes(&self.guesses), workers)?;
        }
        Ok(())
    }

    fn test(&mut self, product: &Product) {
        for guess in self.guesses.iter().filter(|it| (it.token as usize) < product.tokens) {
            let mut experts = (0..product.slots).map(|it| product.expert(guess.token as usize, it));
            self.tested += 1;
            self.right += u64::from(experts.any(|it| it == Some(guess.expert)));
        }
    }

    fn guess(
        &mut self,
        router: Router,
        (width, experts): (usize, usize),
        product: &Product,
        workers: &dyn Workers,
    ) {
        let values = |start: *const f32, count| {
            // SAFETY: the shim checked the shapes of these weights, which live as long as the model.
            (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, count) })
        };
        let or = |values: Option<&[f32]>, at: usize, default| values.map_or(default, |it| it[at]);
        let (gain, own_gain) =
            (values(router.gain, width), values(product.router.input_gain, width));
        self.states.clear();
        for token in 0..product.tokens {
            // SAFETY: this is one row.
            let x = unsafe { product.input(token, 0, width) };
            let state = (0..width).map(|at| x[at] * or(gain, at, 1.0) / or(own_gain, at, 1.0));
            self.states.extend(state.map(|it| if it.is_finite() { it } else { 0.0 }));
        }

        let (tokens, states) = (product.tokens, &self.states);
        let (bias, late_bias) = (values(router.bias, experts), values(router.late_bias, experts));
        let weights = values(router.weights, width * experts).unwrap_or_default();
        self.scores.resize(experts * tokens, 0.0);
        let rows = weights.chunks(width).zip(self.scores.chunks_mut(tokens)).enumerate();
        for_each(workers, rows, |(expert, (row, scores))| {
            for (score, state) in scores.iter_mut().zip(states.chunks(width)) {
                let logit = dot(row, state) + or(bias, expert, 0.0);
                *score = late_bias.map_or(logit, |it| it[expert] + 1.0 / (1.0 + (-logit).exp()));
            }
        });

        self.guesses.clear();
        for token in 0..tokens {
            let score = |&expert: &usize| self.scores[expert * tokens + token];
            self.order.clear();
            self.order.extend(0..experts);
            self.order.sort_unstable_by(|a, b| score(b).total_cmp(&score(a)));
            let ranked = self.order.iter().take(product.slots).zip(1u16..);
            self.guesses.extend(ranked.map(|(&expert, rank)| Route {
                token: token as u32,
                expert: expert as u32,
                weight: 1.0 / f32::from(rank),
            }));
        }
    }
}

/// In sixteen sums, which the compiler makes vectors of. It leaves out what is past the last sixteen.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum()
}
