//! What a conversion cost, measured on the samples that it held out.

use anyhow::{Result, ensure};
use pi2_sched::BankInfo;
use pi2_sched::calibrate::Calibrator;

use crate::pack::Quantized;
use crate::size::Size;
use crate::source::Tensor;

/// The rows of the output matrix that are held in `f32` at a time.
pub(super) const ROWS: usize = 2048;

/// What calibration measured.
#[derive(Clone, Debug)]
pub struct Report {
    /// Tokens that were fitted to, and held out.
    pub tokens: [usize; 2],
    /// Every bank, with its own figures.
    pub banks: Vec<BankInfo>,
    /// How far the pack is from its source when it generates.
    pub loss: Loss,
}

impl Report {
    /// Its lines, each with a label.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let ([fitted, held_out], Loss { divergence, agreement }) = (self.tokens, self.loss);
        let samples = match fitted {
            0 => format!("nothing to fit, {held_out} tokens to measure"),
            _ => format!("{fitted} tokens to fit, {held_out} held out to measure"),
        };
        let mut lines = vec![("calibration", samples)];
        let predicted = || self.banks.iter().filter(|bank| bank.quality.selected_share.is_some());
        let mean = |value: fn(&BankInfo) -> Option<f32>| {
            let weighted = predicted().filter_map(|bank| Some((bank.usage, value(bank)?)));
            let (total, sum) = weighted.fold((0.0, 0.0), |(t, s), (w, v)| (t + w, s + w * v));
            100.0 * sum / f32::max(total, f32::MIN_POSITIVE)
        };
        if predicted().next().is_some() {
            let selected = mean(|bank| bank.quality.selected_share);
            let recall = mean(|bank| bank.quality.recall);
            let bytes = Size(predicted().map(BankInfo::predictor_bytes).sum());
            let text = format!(
                "{selected:.1}% of neurons selected, recall {recall:.1}%, {bytes} of predictors"
            );
            lines.push(("prediction", text));
            if predicted().all(|bank| !bank.format.activation().is_sparse()) {
                let all = predicted().map(BankInfo::bundle_bytes).sum();
                lines.push(("benefit", benefit(all, bytes.0, f64::from(selected) / 100.0)));
            }
        }
        let agreement = 100.0 * agreement;
        let text = format!("KL divergence {divergence:.4}, same likeliest token {agreement:.1}%");
        lines.push(("loss", text));
        lines
    }
}

/// Whether skipping neurons pays, given that the memory of the `predictors` could cache some of the FFNs'
/// `bytes` instead, and that a token needs the share `selected` of the rest.
fn benefit(bytes: u64, predictors: u64, selected: f64) -> String {
    let even = selected * predictors as f64 / (1.0 - selected);
    let best = bytes.saturating_sub(predictors) as f64 / (selected * bytes as f64);
    if best <= 1.0 {
        return "none: a dense pack reads less in the same memory; leave --sparsity out".into();
    }
    format!(
        "in the same memory it reads less than a dense pack only if that leaves over {} on flash, \
         and at best {best:.1} times less, in small pieces; compare with `pi2 bench`",
        Size(even as u64)
    )
}

/// How a pack's predictions of the next token differ from its source's.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// The mean Kullback-Leibler divergence in nats: roughly the share that perplexity rises by.
    pub divergence: f64,
    /// The share of positions at which both find the same token likeliest.
    pub agreement: f64,
}

impl Loss {
    /// Takes each model's last hidden states through its output matrix, a few rows at a time.
    pub(super) fn measure(
        calibrator: &Calibrator,
        exact: Tensor,
        rounded: &Quantized,
        [original, packed]: [&[f32]; 2],
    ) -> Result<Self> {
        let (format, width) = (rounded.format, exact.width());
        let mut positions = vec![Position::default(); original.len() / width];
        for (first, bytes) in (0..).step_by(ROWS).zip(rounded.bytes.chunks(ROWS * format.bytes())) {
            let mut weights = exact.read_rows(first..first + ROWS)?;
            let expected = calibrator.run_rows(width, &weights, original)?;
            format.dequantize(bytes, &mut weights)?;
            let actual = calibrator.run_rows(width, &weights, packed)?;
            let rows = weights.len() / width;
            for (position, logits) in
                positions.iter_mut().zip(expected.chunks(rows).zip(actual.chunks(rows)))
            {
                position.add(first, logits.into());
            }
        }
        let mean = |value: fn(&Position) -> f64| {
            positions.iter().map(value).sum::<f64>() / positions.len() as f64
        };
        let divergence = mean(Position::divergence);
        ensure!(
            divergence.is_finite(),
            "the model's logits are not finite; its weights may be damaged"
        );
        let agreement = mean(|it| f64::from(it.softmaxes[0].best == it.softmaxes[1].best));
        Ok(Self { divergence: divergence.max(0.0), agreement })
    }
}

/// Running sums over the vocabulary at one position.
#[derive(Clone, Default)]
struct Position {
    /// The source's, and the pack's.
    softmaxes: [Softmax; 2],
    /// The source's logits less the pack's, weighted by the terms of the source's softmax.
    gap: f64,
}

#[derive(Clone, Default)]
struct Softmax {
    best: Option<usize>,
    peak: f32,
    /// Of exponentials, counted from the peak.
    sum: f64,
}

impl Position {
    fn add(&mut self, first: usize, logits: [&[f32]; 2]) {
        for (model, softmax) in self.softmaxes.iter_mut().enumerate() {
            let (mut ignored, own) = (0.0, logits[model].iter().zip(first..));
            let gap = if model == 0 { &mut self.gap } else { &mut ignored };
            for ((&logit, token), other) in own.zip(logits[1]) {
                if softmax.best.is_none() || logit > softmax.peak {
                    let shrink = f64::from((softmax.peak - logit).min(0.0).exp());
                    *gap *= shrink;
                    *softmax =
                        Softmax { best: Some(token), peak: logit, sum: softmax.sum * shrink };
                }
                let term = f64::from((logit - softmax.peak).exp());
                softmax.sum += term;
                *gap += term * f64::from(logit - other);
            }
        }
    }

    fn divergence(&self) -> f64 {
        let [source, pack] = self.softmaxes.each_ref().map(|it| f64::from(it.peak) + it.sum.ln());
        self.gap / self.softmaxes[0].sum - source + pack
    }
}

#[cfg(test)]
mod tests {
    use super::{Position, benefit};

    #[test]
    fn skipping_pays_only_if_it_saves_more_than_its_predictors_take() {
        assert!(benefit(100 << 20, 40 << 20, 0.7).starts_with("none"));
        let text = benefit(100 << 20, 40 << 20, 0.5);
        assert!(text.contains("over 40.0 MiB") && text.contains("1.2 times"), "{text}");
    }

    #[test]
    fn running_sums_give_the_divergence() {
        let (p, q) = ([0.1f32, 0.2, 0.6, 0.1], [0.4f32, 0.2, 0.3, 0.1]);
        let (a, b) = (p.map(|it| it.ln() + 50.0), q.map(|it| it.ln() - 200.0));
        let mut position = Position::default();
        position.add(0, [&a[..2], &b[..2]]);
        position.add(2, [&a[2..], &b[2..]]);
        let expected: f32 = p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum();
        assert!((position.divergence() - f64::from(expected)).abs() < 1e-4);
        assert_eq!(position.softmaxes.map(|it| it.best), [Some(2), Some(0)]);
    }
}
