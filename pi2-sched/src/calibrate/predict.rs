//! Choosing a bank's predictor and its threshold, and measuring them.

use pi2_kernels::{BLOCK, BundleFormat, Encoding, RowFormat};

use super::evaluate::{GateUp, gather, runs};
use super::fit::{Centered, Fitter};
use super::order::Trace;
use super::statistics::{median, relative_error};
use super::{Calibrator, Samples};
use crate::error::Error;
use crate::pack::predictor::cutoff;
use crate::pack::{Bank, Predictor};

/// A threshold is never lower than this recall needs.
const AMPLE_RECALL: f32 = 0.999;
/// Up to the recall that was asked for, a predictor may select this share of the neurons besides
/// those that fire. If it needs more, a larger one is tried.
const SURPLUS: f32 = 0.11;

impl Calibrator<'_> {
    /// Gives a bank that is already quantised a predictor, a profile and an order, and measures
    /// them. A predictor that it already has is kept. A bank whose activation has no exact zeros
    /// gets none of these without a [`sparsity`](Self::sparsity).
    ///
    /// # Errors
    /// [`Error::Kernels`] or [`Error::Invalid`] for samples that are too few, of the wrong size or
    /// not finite, or a setting that is out of range.
    pub fn predict(&self, bank: &mut Bank, samples: Samples) -> Result<(), Error> {
        let (format, neurons) = (bank.info().format, bank.info().neurons);
        let (width, sparse) = (format.width(), format.activation().is_sparse());
        self.check()?;
        let fitted = samples.check(width, width)? * width;
        if !sparse && self.sparsity.is_none() && bank.predictor.is_none() {
            return Ok(());
        }
        let (x, held_out) = samples.inputs.split_at(fitted);
        let (gate_up, gains) = (GateUp::of(bank, 0..neurons)?, down_lengths(self, bank)?);
        let stands_in = !sparse && bank.predictor.is_none() && !format.is_gated();
        let stand_ins = stands_in.then(|| self.stand_ins(&gate_up, &gains, x)).transpose()?;
        let usual = stand_ins.clone().unwrap_or_else(|| vec![0.0; neurons]);
        let matters =
            self.neurons_that_matter(self.hidden(&gate_up, held_out)?, (&gains, &usual), sparse);
        // Tokens that set a threshold would flatter it, so it is judged on the others.
        let tunes = sparse && bank.predictor.is_none();
        let tuning = if tunes { held_out.len() / width / 2 } else { 0 };

        let (mut predictor, read) = match bank.predictor.clone() {
            Some(own) => (own, samples.predictor_inputs.unwrap_or(samples.inputs)),
            None => {
                let inputs = Centered::new(x.to_vec(), width);
                let fitter = Fitter { calibrator: self, gate_up: &gate_up, inputs };
                let fitted = match &stand_ins {
                    _ if sparse => {
                        let (x, fires) =
                            (&held_out[..tuning * width], &matters[..tuning * neurons]);
                        self.smallest_sufficient(&fitter, x, fires)?
                    }
                    Some(it) => {
                        fitter.output(&gains)?.centered(it, &gains, &self.down_sum(bank, it)?)?
                    }
                    None => fitter.output(&gains)?,
                };
                (fitted, samples.inputs)
            }
        };
        if let Some(sparsity) = self.sparsity {
            (predictor.threshold, predictor.max_share) = (f32::NEG_INFINITY, 1.0 - sparsity);
        }

        let selected = self.select(&predictor, format, read)?;
        let (held_out, matters) = (&held_out[tuning * width..], &matters[tuning * neurons..]);
        let judged = &selected[selected.len() - matters.len()..];
        let mut quality = bank.info().quality;
        let found = judged.iter().zip(matters).filter(|(_, matters)| **matters).map(|it| *it.0);
        (quality.recall, quality.selected_share) = (share(found), share(judged.iter().copied()));
        let predicted = self.run_masked(bank, held_out, Some((&predictor, judged)))?;
        quality.prediction_error =
            relative_error(&predicted, &self.run_bank(bank, held_out)?, width);
        bank.set_quality(quality);
        bank.set_predictor(predictor)?;

        let trace = Trace::new(&selected, neurons);
        bank.set_profile(trace.shares())?;
        trace.order(self.workers, self.order).map_or(Ok(()), |order| bank.reorder(&order))
    }

    /// For each of the `hidden` values, token after token: whether its neuron fires, or where all do, whether
    /// a perfect predictor would select it. A neuron that is skipped counts as its `usual` value.
    fn neurons_that_matter(
        &self,
        mut hidden: Vec<f32>,
        (gains, usual): (&[f32], &[f32]),
        sparse: bool,
    ) -> Vec<bool> {
        let kept = self.sparsity.filter(|_| !sparse).map_or(1.0, |skipped| 1.0 - skipped);
        let mut matters = Vec::with_capacity(hidden.len());
        for sizes in hidden.chunks_mut(gains.len()) {
            let each = sizes.iter_mut().zip(gains.iter().zip(usual));
            each.for_each(|(size, (gain, usual))| *size = gain * (*size - usual).abs());
            let cutoff = cutoff(sizes, f32::MIN_POSITIVE, kept);
            matters.extend(sizes.iter().map(|&size| size >= cutoff));
        }
        matters
    }

    /// What each neuron should count as when it is skipped. An ungated GELU rests a little below zero,
    /// and thousands of such neurons add up. The values and the selection depend on each other, so each
    /// is in turn the mean of what the last selection left out.
    fn stand_ins(&self, gate_up: &GateUp, gains: &[f32], x: &[f32]) -> Result<Vec<f32>, Error> {
        let (neurons, tokens) = (gains.len(), x.chunks(gate_up.format.width()));
        let step = tokens.len().div_ceil(1024);
        let hidden =
            self.hidden(gate_up, &Vec::from_iter(tokens.step_by(step).flatten().copied()))?;
        let column = |neuron: usize| hidden[neuron..].iter().step_by(neurons).copied();
        let mut values: Vec<f32> = (0..neurons).map(|neuron| median(column(neuron))).collect();
        for _ in 0..2 {
            let matters = self.neurons_that_matter(hidden.clone(), (gains, &values), false);
            let mut sums: Vec<_> = values.iter().map(|&value| (value, 1.0)).collect();
            for (index, value) in hidden.iter().enumerate().filter(|it| !matters[it.0]) {
                let (sum, count) = &mut sums[index % neurons];
                (*sum, *count) = (*sum + value, *count + 1.0);
            }
            values = sums.iter().map(|(sum, count)| sum / count).collect();
        }
        Ok(values)
    }

    /// The output of `bank` if its neurons had these `values`.
    fn down_sum(&self, bank: &Bank, values: &[f32]) -> Result<Vec<f32>, Error> {
        let row = bank.info().format.down();
        let mut sum = vec![0.0; row.width()];
        for run in runs(values.len()) {
            let rows = self.dequantize(row, &gather(bank, run.clone(), |it| it.down)?)?;
            for (row, value) in rows.chunks(row.width()).zip(&values[run]) {
                sum.iter_mut().zip(row).for_each(|(sum, weight)| *sum += value * weight);
            }
        }
        Ok(sum)
    }

    /// Tries predictors from the smallest up, until one reaches the recall without much surplus.
    fn smallest_sufficient(
        &self,
        fitter: &Fitter,
        held_out: &[f32],
        fires: &[bool],
    ) -> Result<Predictor, Error> {
        let format = fitter.gate_up.format;
        let ranks = ranks(format, fitter.gate_up.first.biases.len())?;
        if let Some(&largest) = ranks.last() {
            let basis = fitter.basis(largest)?;
            for rank in ranks {
                let mut predictor = fitter.low_rank(&basis, rank)?;
                if self.set_threshold(&mut predictor, format, held_out, fires)? {
                    return Ok(predictor);
                }
            }
        }
        let mut predictor = fitter.copy()?;
        self.set_threshold(&mut predictor, format, held_out, fires).map(|_| predictor)
    }

    /// Spends the surplus on recall, and more if it must. Returns whether the surplus sufficed.
    fn set_threshold(
        &self,
        predictor: &mut Predictor,
        format: BundleFormat,
        held_out: &[f32],
        fires: &[bool],
    ) -> Result<bool, Error> {
        let mut scores =
            self.score(predictor, format, held_out, |it, out| out.copy_from_slice(it))?;
        let mut firing: Vec<f32> =
            scores.iter().zip(fires).filter(|it| *it.1).map(|it| *it.0).collect();
        let allowed = SURPLUS + firing.len() as f32 / scores.len() as f32;
        let affordable = top(&mut scores, allowed);
        let (needed, ample) = (top(&mut firing, self.recall), top(&mut firing, AMPLE_RECALL));
        // Zero is the estimated firing point: what reaches it is selected whatever the samples say.
        predictor.threshold = affordable.max(ample).min(needed).min(0.0);
        Ok(needed >= affordable)
    }
}

/// The ranks worth trying: those at which a predictor is smaller than a 2-bit copy of the gate.
fn ranks(format: BundleFormat, neurons: usize) -> Result<Vec<usize>, Error> {
    let width = format.width();
    let bytes = |encoding, width| RowFormat::new(encoding, width).map(RowFormat::bytes);
    let mut ranks = Vec::new();
    for rank in [1, 2, 3, 4].map(|sixteenths| (sixteenths * width / 16).next_multiple_of(BLOCK)) {
        let size = rank * bytes(Encoding::Q8, width)? + neurons * bytes(Encoding::Q4, rank)?;
        if size < neurons * bytes(Encoding::Q2, width)? {
            ranks.push(rank);
        }
    }
    ranks.dedup();
    Ok(ranks)
}

/// The lowest of the highest `share` of `values`.
fn top(values: &mut [f32], share: f32) -> f32 {
    let count = ((f64::from(share) * values.len() as f64).ceil() as usize).min(values.len());
    match count.checked_sub(1) {
        Some(last) => *values.select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1,
        None => f32::NEG_INFINITY,
    }
}

fn share(flags: impl Iterator<Item = bool>) -> Option<f32> {
    let (set, all) = flags.fold((0u64, 0u64), |(set, all), flag| (set + u64::from(flag), all + 1));
    (all > 0).then(|| set as f32 / all as f32)
}

/// How much one unit of each neuron's output moves the FFN's.
fn down_lengths(calibrator: &Calibrator, bank: &Bank) -> Result<Vec<f32>, Error> {
    let (row, mut lengths) = (bank.info().format.down(), Vec::new());
    for run in runs(bank.info().neurons) {
        let rows = calibrator.dequantize(row, &gather(bank, run, |it| it.down)?)?;
        let length = |row: &[f32]| row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
        lengths.extend(rows.chunks(row.width()).map(length));
    }
    Ok(lengths)
}
