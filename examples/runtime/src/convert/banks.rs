//! Calibrating a layer's FFN, or its experts.

use std::ops::Range;

use anyhow::{Result, bail};
use pi2_kernels::{BundleFormat, Encoding};
use pi2_sched::calibrate::{Background, Calibrator, Samples};
use pi2_sched::{Bank, Inline, Route, Workers, for_each};

use super::layer::{Layer, Objective, Pair, Streams, length, lengths, relative, shared_prefix};
use super::stream::Operand;
use super::widen::MASSIVE;
use super::{Recipe, Rounding};
use crate::source::{BankWeights, Source, SourceBank};
use crate::spec::Stack;

/// An expert that was chosen for fewer tokens than these is shown others too: to fit, and held out.
const FEWEST_FOR_EXPERT: [usize; 2] = [256, 64];
/// It is fitted to at most this many.
const MOST_FOR_EXPERT: usize = 640;
/// Up to this many weights, each worker takes an expert of its own. Sharing one would not repay the waits.
const SMALL_EXPERT: usize = 8 << 20;

/// How many experts of so many `weights` are in hand at once.
pub(super) fn experts_at_once(weights: usize, workers: usize) -> usize {
    if weights <= SMALL_EXPERT { workers } else { 1 }
}

/// What fitting a bank needs to know of its layer. It changes nothing, so workers can share it.
#[derive(Clone, Copy)]
struct Fitter<'a> {
    source: &'a Source,
    recipe: &'a Recipe,
    layer: usize,
    calibrator: Calibrator<'a>,
    workers: &'a dyn Workers,
    /// The inputs of the original model and of the pack, and how many of their tokens are fitted to.
    operands: &'a Pair<Operand>,
    fitted: usize,
    /// Whether earlier layers have left any of the banks that may be widened for massive activations.
    may_widen: bool,
}

/// What a layer's experts have in common.
struct Shared {
    /// Of each hidden state before the FFN, and the median.
    lengths: Vec<f32>,
    usual: f32,
    /// What the pack's hidden states lack of the original's.
    lacking: Vec<f32>,
    background: Option<Background>,
}

/// A calibrated expert, with its routes and its outputs for them in each model.
struct Expert {
    bank: Bank,
    outputs: Pair<(Vec<Route>, Vec<f32>)>,
}

impl Layer<'_> {
    /// Writes the layer's banks, and returns the FFN's output in each model.
    pub(super) fn feed_forward(
        &mut self,
        operands: &Pair<Operand>,
        streams: &Streams,
    ) -> Result<Pair<Vec<f32>>> {
        let Self { source, recipe, index, calibrator, workers, .. } = *self;
        let widened =
            self.banks.iter().filter(|bank| bank.format.down().encoding() == Encoding::Q8);
        let fitter = Fitter {
            source,
            recipe,
            layer: index,
            calibrator,
            workers,
            operands,
            fitted: self.fitted[0],
            may_widen: widened.count() < recipe.widths.massive_banks,
        };
        let spec = source.spec();
        let Some(experts) = spec.layers[index].experts else {
            let (bank, outputs) = fitter.dense(streams)?;
            return self.write(&bank).map(|()| outputs);
        };

        let shared = fitter.shared(streams)?;
        let mut outputs = [(); 2].map(|()| vec![0.0; operands[0].x.len()]);
        let at_once = experts_at_once(3 * spec.layers[index].neurons * spec.width, workers.count());
        let (fitter, batch) = match at_once {
            1 => (fitter, 1),
            _ => (
                Fitter { calibrator: calibrator.on(&Inline), workers: &Inline, ..fitter },
                4 * at_once,
            ),
        };
        for first in (0..experts).step_by(batch) {
            let mut done: Vec<_> =
                (first..experts.min(first + batch)).map(|it| (it, None)).collect();
            for_each(workers, done.iter_mut(), |(expert, out)| {
                *out = Some(fitter.expert(*expert, &shared))
            });
            for expert in done.into_iter().filter_map(|it| it.1) {
                let expert = expert?;
                self.write(&expert.bank)?;
                for (sums, (routes, rows)) in outputs.iter_mut().zip(&expert.outputs) {
                    scatter(sums, spec.width, routes, rows);
                }
            }
        }
        Ok(outputs)
    }

    fn write(&mut self, bank: &Bank) -> Result<()> {
        self.banks.push(bank.info());
        self.bar.inc(1);
        self.pack.bank(self.index, bank)
    }
}

impl Fitter<'_> {
    fn dense(&self, streams: &Streams) -> Result<(Bank, Pair<Vec<f32>>)> {
        let ([original, packed], source) = (self.operands, self.source.bank(self.layer, 0));
        let (format, width) = (self.recipe.format(&source)?, self.source.spec().width);
        let samples = (Samples::new(&packed.x).predictor_inputs(packed.residual.as_deref()))
            .hold_out(packed.x.len() / width - self.fitted);
        let (mut bank, exact) = match source.copy(format)? {
            Some(bank) => (bank, None),
            None => {
                let weights = source.read(self.workers)?;
                let exact = self.exact(format, &weights, &original.x, self.fitted)?;
                let objective = Objective::new(streams, &exact, self.source.spec());
                let most = lengths(&exact, width).0.into_iter().fold(0.0, f32::max);
                let format = self.widened(format, most / objective.usual)?;
                let samples = samples
                    .original(&original.x[..])
                    .targets(&objective.targets[..])
                    .importance(&objective.importance[..]);
                let held_out = &original.x[self.fitted * width..];
                (self.round((&source, format), &weights, (samples, held_out))?, Some(exact))
            }
        };
        self.predict(&source, &mut bank, samples, source.usage())?;
        let output = self.run(&bank, &packed.x, packed.residual.as_deref(), self.fitted)?;
        let exact = match exact {
            Some(exact) => exact,
            // The bank is the original, so only the tokens at which the two models have parted are left.
            None => {
                let same = shared_prefix(self.operands, width).min(self.fitted) * width;
                [&output[..same], &self.calibrator.run_bank(&bank, &original.x[same..])?].concat()
            }
        };
        Ok((bank, [exact, output]))
    }

    fn shared(&self, streams: &Streams) -> Result<Shared> {
        let ([_, packed], spec) = (self.operands, self.source.spec());
        let mut lacking = streams.original.residual(spec.residual_scale);
        let (lengths, usual) = lengths(&lacking, spec.width);
        let importance: Vec<f32> = lengths.iter().map(|&length| relative(usual, length)).collect();
        let held = streams.packed.residual(spec.residual_scale);
        lacking.iter_mut().zip(held).for_each(|(lacking, held)| *lacking -= held);
        let samples = Samples::new(&packed.x)
            .importance(&importance[..])
            .hold_out(importance.len() - self.fitted);
        let fits = self.recipe.rounding == Rounding::Fitted;
        let background =
            fits.then(|| self.calibrator.background(spec.width, samples)).transpose()?;
        Ok(Shared { lengths, usual, lacking, background })
    }

    fn expert(&self, expert: usize, shared: &Shared) -> Result<Expert> {
        let ([original, packed], source) = (self.operands, self.source.bank(self.layer, expert));
        let (format, weights) = (self.recipe.format(&source)?, source.read(self.workers)?);
        let (width, tokens) = (format.width(), shared.lengths.len());
        let [exact_routes, routes] = self.operands.each_ref().map(|operand| {
            Vec::from_iter(
                operand.routes.iter().filter(|route| route.expert as usize == expert).copied(),
            )
        });
        let chosen = tokens_of(&routes);
        let split = chosen.partition_point(|&token| token < self.fitted);
        let held_out = topped_up(&chosen[split..], self.fitted..tokens, FEWEST_FOR_EXPERT[1]);
        let mut shown = topped_up(&chosen[..split], 0..self.fitted, FEWEST_FOR_EXPERT[0]);

        // The two models choose nearly the same tokens, so the exact outputs are worked out once for both.
        let mut all = [&shown[..], &held_out, &tokens_of(&exact_routes)].concat();
        all.sort_unstable();
        all.dedup();
        let fitted = all.partition_point(|&it| it < self.fitted);
        let exact = self.exact(format, &weights, &gather(&original.x, width, &all), fitted)?;
        let place = |token: &usize| all.partition_point(|it| it < token);
        let exact_at =
            |tokens: &[usize]| gather(&exact, width, &Vec::from_iter(tokens.iter().map(place)));

        // An error reaches the hidden state times the route's weight, and matters beside that state's
        // length, which this expert's own output can make hundreds of times the usual.
        let least = routes.iter().map(|it| it.weight.abs()).reduce(f32::min).unwrap_or(1.0);
        let weight =
            |token: &usize| chosen.binary_search(token).map_or(least, |at| routes[at].weight.abs());
        let size = |token: &usize| length(&exact[place(token) * width..][..width]);
        let importance = |token: &usize| {
            let state = shared.lengths[*token].hypot(weight(token) * size(token));
            weight(token) * relative(shared.usual, state)
        };
        let most = chosen.iter().map(|token| weight(token) * size(token)).fold(0.0, f32::max);
        let format = self.widened(format, most / shared.usual)?;
        // The tokens to which it adds most are nearly as good as all, unless their profile is wanted.
        if !self.recipe.predicts(self.source.spec()) {
            shown.sort_by_cached_key(|token| {
                std::cmp::Reverse((importance(token) * size(token)).to_bits())
            });
            shown.truncate(MOST_FOR_EXPERT);
        }
        shown.extend(&held_out);
        let importance: Vec<f32> = shown.iter().map(importance).collect();

        // A token's experts have weights that add up to about one, so each makes up for all that is lacking,
        // if it has the tokens to learn that from.
        let trust = split as f32 / (split + FEWEST_FOR_EXPERT[0] / 4) as f32;
        let mut targets = exact_at(&shown);
        targets
            .iter_mut()
            .zip(gather(&shared.lacking, width, &shown))
            .for_each(|(it, lacking)| *it += trust * lacking);
        let residual =
            |tokens: &[usize]| packed.residual.as_ref().map(|it| gather(it, width, tokens));
        let ([exact_x, x], shown_residual) =
            (self.operands.each_ref().map(|it| gather(&it.x, width, &shown)), residual(&shown));
        let samples = (Samples::new(&x).original(&exact_x[..]).targets(&targets[..]))
            .importance(&importance[..])
            .background(shared.background.as_ref())
            .predictor_inputs(shown_residual.as_deref())
            .hold_out(held_out.len());
        let held_out = &exact_x[(shown.len() - held_out.len()) * width..];
        let mut bank = self.round((&source, format), &weights, (samples, held_out))?;
        // Other text will favour other experts, so none is written off.
        let usage = 0.75 * chosen.len() as f32 / tokens as f32 + 0.25 * source.usage();
        self.predict(&source, &mut bank, samples, usage)?;

        let output = self.run(
            &bank,
            &gather(&packed.x, width, &chosen),
            residual(&chosen).as_deref(),
            split,
        )?;
        let exact = exact_at(&tokens_of(&exact_routes));
        Ok(Expert { bank, outputs: [(exact_routes, exact), (routes, output)] })
    }

    /// The format for a bank that adds at most `size` times the usual hidden state to any.
    fn widened(&self, format: BundleFormat, size: f32) -> Result<BundleFormat> {
        Ok(if self.may_widen && size > MASSIVE { format.with_down(Encoding::Q8)? } else { format })
    }

    /// The original FFN's output, of which the tokens from `fitted` on are held out.
    fn exact(
        &self,
        format: BundleFormat,
        weights: &BankWeights,
        x: &[f32],
        fitted: usize,
    ) -> Result<Vec<f32>> {
        let (fitted, held_out) = x.split_at(fitted * format.width());
        let mut output = self.calibrator.estimate_weights(format, weights.borrow(), fitted)?;
        output.extend(self.calibrator.run_weights(format, weights.borrow(), held_out)?);
        Ok(output)
    }

    /// Rounds a bank and measures it. `held_out` is the original model's inputs at the tokens that the
    /// samples hold out.
    fn round(
        &self,
        (source, format): (&SourceBank, BundleFormat),
        weights: &BankWeights,
        (samples, held_out): (Samples, &[f32]),
    ) -> Result<Bank> {
        let native = source.native_parts(format);
        let fits = self.recipe.rounding == Rounding::Fitted && native != [true; 2];
        if fits && !native[0] {
            return Ok(self.calibrator.quantize(format, weights.borrow(), samples)?);
        }
        let mut bank = source.round(self.workers, format, weights)?;
        match fits {
            true => self.calibrator.requantize_down(&mut bank, weights.borrow(), samples)?,
            false => self.calibrator.measure(&mut bank, weights.borrow(), held_out)?,
        }
        Ok(bank)
    }

    /// Gives a bank its usage, and a predictor if it is to have one.
    fn predict(
        &self,
        source: &SourceBank,
        bank: &mut Bank,
        samples: Samples,
        usage: f32,
    ) -> Result<()> {
        let (spec, own) =
            (self.source.spec(), source.predictor(bank.info().format.down().encoding())?);
        bank.set_usage(usage);
        // An encoder reads whole prompts, which need every neuron. And a pack's predictors must all
        // read the same input.
        let predicts = self.recipe.predicts(spec)
            && spec.stack_of(self.layer) == Stack::Decoder
            && (own.is_some() || !spec.ffn.predict_from_residual);
        if let Some(predictor) = own {
            bank.set_predictor(predictor)?;
        }
        if predicts {
            self.calibrator.predict(bank, samples)?;
        }
        Ok(())
    }

    /// Tokens from `fitted` on go through the predictor, so that the final loss includes its share.
    /// The others do not, since the weights also serve prompts, which use no predictor.
    fn run(
        &self,
        bank: &Bank,
        x: &[f32],
        residual: Option<&[f32]>,
        fitted: usize,
    ) -> Result<Vec<f32>> {
        let split = fitted * self.source.spec().width;
        let mut output = self.calibrator.run_bank(bank, &x[..split])?;
        output.extend(self.calibrator.run_predicted(
            bank,
            &x[split..],
            &residual.unwrap_or(x)[split..],
        )?);
        if !output.iter().fold(true, |finite, value| finite & value.is_finite()) {
            bail!("the FFN's output is not finite; the weights may be damaged");
        }
        Ok(output)
    }
}

fn tokens_of(routes: &[Route]) -> Vec<usize> {
    routes.iter().map(|route| route.token as usize).collect()
}

/// `chosen`, which is sorted, and others from all over `tokens` if it has under `fewest`.
fn topped_up(chosen: &[usize], tokens: Range<usize>, fewest: usize) -> Vec<usize> {
    let step = (tokens.len() / fewest).max(1);
    let others = tokens.step_by(step).filter(|token| chosen.binary_search(token).is_err());
    chosen.iter().copied().chain(others).take(chosen.len().max(fewest)).collect()
}

fn gather(rows: &[f32], width: usize, tokens: &[usize]) -> Vec<f32> {
    Vec::from_iter(tokens.iter().map(|token| &rows[token * width..][..width])).concat()
}

fn scatter(sums: &mut [f32], width: usize, routes: &[Route], rows: &[f32]) {
    for (route, row) in routes.iter().zip(rows.chunks(width)) {
        let sum = &mut sums[route.token as usize * width..];
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += route.weight * value);
    }
}
