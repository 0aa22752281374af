//! Conversion with calibration: the samples pass through the model as it is written.

use std::path::Path;

use anyhow::{Context, Result};
use pi2_io::Backend;
use pi2_sched::Pool;
use pi2_sched::calibrate::Calibrator;

use super::corpus::Sequences;
use super::layer::{Layer, Streams};
use super::report::{Loss, Report};
use super::stream::{Scratch, Stream};
use super::{Recipe, plain};
use crate::attention::KvCache;
use crate::disk;
use crate::math::Math;
use crate::model::{self, Forward, Model};
use crate::pack::{ModelFile, ModelWriter, Owner, Quantized};
use crate::progress;
use crate::size::{CacheSize, Size};
use crate::source::{Source, Tensor};
use crate::spec::{Dense, Stack};
use crate::text::Tokenizer;

/// The most tokens in a decoder's sample.
pub(super) const LONGEST_ANSWER: usize = 64;
/// The cache of the model that generates them.
pub(super) const DRAFT_CACHE: Size = Size(512 << 20);

/// Writes every tensor. `inputs` has the sequences of each of the model's stacks.
pub(super) fn write(
    source: &Source,
    recipe: &Recipe,
    inputs: &[Sequences],
    pack: &mut ModelWriter,
) -> Result<Report> {
    let (spec, pool) = (source.spec(), Pool::default());
    let calibrator = Calibrator::new(&pool).sparsity(recipe.sparsity).order(recipe.order.into());
    let longest = inputs.iter().map(Sequences::longest).max().unwrap_or(1);
    let stacks = [source.stack_vectors(Stack::Encoder)?, source.stack_vectors(Stack::Decoder)?];
    let mut scratch = Scratch {
        workers: &pool,
        forward: Forward::new(spec, stacks.clone(), Math::detect(), longest, longest)?,
        cache: KvCache::new(1, spec.heads, longest)?,
        memory: KvCache::new(1, spec.heads, longest)?,
        width: spec.width,
        keeps_residual: spec.ffn.predict_from_residual,
    };
    let round = |role, tensor: Tensor| tensor.quantize(recipe.encoding(source, None, role, tensor));
    let embedding = round(Dense::Embedding, source.embedding())?;
    pack.matrix(None, Dense::Embedding, embedding.matrix()?)?;
    let embedded = inputs.iter().map(|sequences| embed(source.embedding(), &embedding, sequences));
    let embedded = embedded.collect::<Result<Vec<_>>>()?;
    drop(embedding);

    let bar = progress::bar("calibrating", source.banks().count() as u64 + 1);
    let (mut banks, mut ended) = (Vec::new(), None::<Streams>);
    for ((&stack, sequences), mut hidden) in spec.stacks().iter().zip(inputs).zip(embedded) {
        pack.vectors(Owner::Stack(stack), &stacks[stack as usize])?;
        for hidden in hidden.iter_mut().flat_map(|it| by_sequence(it, sequences, spec.width)) {
            scratch.forward.begin(stack, 0, hidden)?;
        }
        let [original, packed] = hidden;
        let encoded = ended.take().map(|it| (it.original, it.packed)).unzip();
        let mut streams = Streams {
            original: Stream::new(sequences, original, encoded.0),
            packed: Stream::new(sequences, packed, encoded.1),
        };
        let fitted = [sequences.fitted(), inputs[0].fitted()];
        for index in spec.stack(stack) {
            let (workers, banks) = (&pool, &mut banks);
            let mut layer = Layer {
                source,
                index,
                recipe,
                calibrator,
                workers,
                fitted,
                pack,
                banks,
                bar: &bar,
            };
            let converted = layer.convert(&mut scratch, &mut streams);
            converted.with_context(|| format!("cannot convert layer {index}"))?;
        }
        scratch.forward.finish(stack, &mut streams.original.hidden)?;
        scratch.forward.finish(stack, &mut streams.packed.hidden)?;
        ended = Some(streams);
    }

    let (streams, sequences) = ended.zip(inputs.last()).context("the model has no layers")?;
    let (original, packed) = (&streams.original.hidden[..], &streams.packed.hidden[..]);
    let (tokens, fitted) = (sequences.tokens.len(), sequences.fitted());
    let tensor = source.output().unwrap_or(source.embedding());
    let output = round(Dense::Output, tensor)?;
    if source.output().is_some() {
        pack.matrix(None, Dense::Output, output.matrix()?)?;
    }
    let held_out = [original, packed].map(|hidden| &hidden[fitted * spec.width..]);
    let loss = Loss::measure(&calibrator, tensor, &output, held_out)?;
    Ok(Report { tokens: [fitted, tokens - fitted], banks, loss })
}

fn by_sequence<'a>(
    mut hidden: &'a mut [f32],
    sequences: &Sequences,
    width: usize,
) -> impl Iterator<Item = &'a mut [f32]> {
    sequences.spans.iter().filter_map(move |span| hidden.split_off_mut(..span.len() * width))
}

/// The tokens' embeddings in the checkpoint, and in the pack.
fn embed(exact: Tensor, rounded: &Quantized, sequences: &Sequences) -> Result<[Vec<f32>; 2]> {
    let (format, mut original) = (rounded.format, Vec::new());
    let mut packed = vec![0.0; sequences.tokens.len() * format.width()];
    for (&token, out) in sequences.tokens.iter().zip(packed.chunks_mut(format.width())) {
        let row = rounded.matrix()?.row(token as usize);
        format.dequantize(row.with_context(|| format!("token {token} has no embedding"))?, out)?;
        original.extend(exact.read_rows(token as usize..token as usize + 1)?);
    }
    Ok([original, packed])
}

/// A decoder's samples: its greedy answers to `prompts`, from a plain 8-bit pack in `folder`.
pub(super) fn answers(
    source: &Source,
    recipe: &Recipe,
    tokenizer: Option<&Tokenizer>,
    prompts: &Sequences,
    folder: &Path,
) -> Result<Sequences> {
    /// An answer that ends sooner goes on, so that there are samples enough.
    const SHORTEST: usize = 8;
    let spec = source.spec();
    let start = spec.encoder.context("the model has no encoder")?.start_token;
    let draft = disk::scratch(folder)?;
    let recipe = recipe.draft();
    let mut pack = ModelWriter::create(&draft, recipe.id(), spec.clone())?;
    plain::write(source, &recipe, &mut pack)?;
    pack.finish()?;
    let file = ModelFile::open(&draft, Backend::Auto)?;
    drop(draft);

    let cache = Some(CacheSize::Bytes(DRAFT_CACHE));
    let options =
        model::Options { cache, ..model::Options::new(prompts.longest().max(LONGEST_ANSWER)) };
    let mut model = Model::load(file, options)?;
    let math = Math::detect();
    let bar = progress::bar("generating samples", prompts.spans.len() as u64);
    let answer = |prompt: &[u32]| {
        model.encode(prompt, None)?;
        let mut answer = vec![start];
        while answer.len() < LONGEST_ANSWER.min(2 * prompt.len()).max(SHORTEST) {
            let next = math.argmax(model.feed(&answer[answer.len() - 1..], None)?) as u32;
            if tokenizer.is_some_and(|it| it.is_end(next)) && answer.len() >= SHORTEST {
                break;
            }
            answer.push(next);
        }
        bar.inc(1);
        Ok(answer)
    };
    prompts.iter().map(answer).collect::<Result<_>>().map(|answers| prompts.split_alike(answers))
}
