//! How much memory a conversion takes, worked out before it starts.

use pi2_sched::Pool;
use pi2_sched::calibrate::MAX_CORRELATED;

use super::banks::experts_at_once;
use super::calibrated::{DRAFT_CACHE, LONGEST_ANSWER};
use super::corpus::Sequences;
use super::{Recipe, recipe, report};
use crate::source::Source;

/// Code that has not run yet, buffers for reading and writing, and the allocator's slack.
const MARGIN: u64 = 12 << 20;
/// An allowance for the neurons that the calibrator unpacks at once.
const UNPACKED: u64 = 2048;

/// The most bytes that converting adds to the process, as it passes `samples` through the model.
pub(super) fn needed(source: &Source, recipe: &Recipe, samples: Option<&Sequences>) -> u64 {
    let spec = source.spec();
    let [width, queries, keys, vocabulary] =
        [spec.width, spec.heads.width(), spec.heads.kv_width(), spec.vocabulary].map(|n| n as u64);
    let neurons = spec.layers.iter().map(|layer| layer.neurons as u64).max().unwrap_or(0);
    let at_eight_bits = |weights: u64| weights / 32 * 34;
    let sizes = source.all_matrices().map(|(layer, role, tensor)| {
        let encoding = recipe.encoding(source, layer, role, tensor);
        (tensor.rows() * tensor.width() / encoding.block_weights() * encoding.block_bytes()) as u64
    });
    let table = sizes.fold(at_eight_bits(vocabulary * width), u64::max);
    // One FFN in f32, and two copies of it rounded.
    let weights = (2 + u64::from(spec.ffn.gated)) * neurons * width;
    let bank = 4 * weights + weights / 16 * (4 * recipe.quant.encoding().bits() as u64 + 2);
    // Rows that are kept wait beside those.
    let kept = source.banks().map(|bank| {
        let sizes = bank.tensors().filter_map(|it| it.kind().bytes(it.rows() * it.width()));
        sizes.sum::<usize>() as u64
    });
    let bank = bank + kept.max().filter(|_| source.is_quantised()).unwrap_or(0);
    let Some(samples) = samples else { return MARGIN + table.max(bank) };

    let (mut tokens, mut draft) = (samples.tokens.len() as u64, 0);
    if spec.encoder.is_some() {
        tokens += samples.iter().map(|it| LONGEST_ANSWER.min(2 * it.len()) as u64).sum::<u64>();
        let (attention, ffns) = recipe::layer_weights(spec);
        draft = 2 * table + at_eight_bits(attention) + at_eight_bits(ffns).min(DRAFT_CACHE.0);
    }
    // `streams` and `work` count floats. Each of the two models holds its hidden states,
    // attention's products and an input.
    let streams = 2 * tokens * (3 * width + queries + 2 * keys);
    let (workers, has_experts) = (Pool::big_cores(), spec.router.is_some());
    // The original FFN at eight bits, and each worker's products for a run of tokens.
    let mut work = tokens * 4 * width + weights / 3 + workers as u64 * 128 * 3 * neurons;
    work += 2 * tokens.min(1024) * neurons.min(UNPACKED);
    if recipe.fits(spec) {
        let group = |inputs: u64| inputs.min(MAX_CORRELATED as u64);
        let correlations = |inputs: u64| (2 * inputs + 3 * group(inputs)) * group(inputs);
        work += tokens * (width + neurons) + correlations(neurons.max(width).max(queries));
        work += workers as u64 * 256 * (tokens + 6 * group(neurons.max(width)));
    }
    if recipe.predicts(spec) {
        work += 4 * width * width;
    }
    // Each worker may have an expert of its own, and the outputs of a few wait to be added up.
    let at_once = if has_experts { experts_at_once(weights as usize, workers) as u64 } else { 1 };
    let (work, bank) =
        (at_once * work + u64::from(has_experts) * 2 * tokens * width, at_once * bank);
    let layer = 4 * (streams + work) + bank.max(4 * (queries + 2 * keys) * width);
    let held_out = tokens - samples.fitted() as u64;
    let rows = vocabulary.min(report::ROWS as u64);
    let loss = table + 4 * (2 * tokens * width + rows * (width + 2 * held_out));
    let most = layer.max(loss).max(draft);
    MARGIN + most + most / 10
}
