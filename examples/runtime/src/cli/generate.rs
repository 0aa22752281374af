//! The loop that `run` and `chat` share: read a prompt, then draw tokens until the answer ends.

use std::hash::Hasher;
use std::ops::RangeInclusive;

use anyhow::Result;
use serde::Serialize;
use twox_hash::XxHash3_64;

use super::note;
use super::report::Phase;
use crate::model::{Interrupted, Model};
use crate::sample::{Sampler, Sampling};
use crate::spec::Spec;
use crate::text::Tokenizer;

/// The most bytes in a prompt or a message: millions of tokens.
pub(super) const PROMPT_BYTES: u64 = 16 << 20;

/// A prompt is not tokenised much further than this beyond the context.
pub(super) const OVERFLOW: usize = 100_000;

/// How many times over a text may be in memory on its way through a chat template.
pub(super) const TEXT_COPIES: u64 = 12;

/// Says which characters of the text just encoded the model cannot see, and returns them.
pub(super) fn unknown_characters(tokenizer: &Tokenizer) -> Vec<String> {
    let unknown = tokenizer.take_unknown();
    if !unknown.is_empty() {
        let names: Vec<_> = unknown.iter().map(|text| format!("{text:?}")).collect();
        let names = names.join(", ");
        note(format!("warning: the model cannot read {names}, which its vocabulary lacks"));
    }
    unknown
}

/// Why a prompt of so many `tokens` does not fit.
pub(super) fn too_long(tokens: usize, context: usize, spec: &Spec) -> String {
    let (holds, remedy) = match spec.most_positions() {
        most if tokens > most => (most, "shorten it, as this model has no more positions"),
        _ => (context, "shorten it or raise --ctx"),
    };
    format!("{tokens} tokens and the context holds {holds}; {remedy}")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub(super) struct SamplingArgs {
    /// Temperature; 0 is greedy [default: 0.6, or 0 for T5]
    #[arg(long, value_name = "T", value_parser = within(0.0..=100.0))]
    temp: Option<f32>,
    /// Draw from the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 40)]
    top_k: usize,
    /// Draw from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", default_value_t = 0.9, value_parser = within(0.0..=1.0))]
    top_p: f32,
    /// Weaken the last 64 tokens by this factor; 1 leaves them
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = within(0.1..=10.0))]
    repeat_penalty: f32,
    /// Seed of the draws; the same seed gives the same text
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

impl SamplingArgs {
    /// Sample number `index` has the seed that is so much greater.
    fn sampler(&self, spec: &Spec, index: u64) -> Sampler {
        let &Self { temp, top_k, top_p, repeat_penalty, seed } = self;
        let seed = seed.wrapping_add(index);
        let temperature = temp.unwrap_or(if spec.encoder.is_some() { 0.0 } else { 0.6 });
        Sampler::new(Sampling { repeat_penalty, temperature, top_k, top_p, seed }, spec.vocabulary)
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ending {
    End,
    Limit,
    Context,
    Interrupted,
}

impl Ending {
    /// What the reader should know, if the answer is cut short.
    pub fn remark(self, model: &Model) -> Option<&'static str> {
        match self {
            Self::End => None,
            Self::Limit => Some("stopped at the token limit; -n raises it"),
            Self::Context if model.options().context == model.spec().most_positions() => {
                Some("stopped because the context is full, and this model has no more positions")
            }
            Self::Context => Some("stopped because the context is full; --ctx enlarges it"),
            Self::Interrupted => Some("interrupted"),
        }
    }
}

/// One continuation of a prompt.
pub(super) struct Sample {
    /// Without the token that ended it.
    pub tokens: Vec<u32>,
    /// `Interrupted` until it ends for another reason.
    pub ending: Ending,
}

pub(super) struct Answer {
    /// At least one.
    pub samples: Vec<Sample>,
    /// Covers the earlier answers too.
    pub logits_hash: u64,
    pub prefill: Phase,
    pub decode: Phase,
}

struct Sequence {
    sampler: Sampler,
    /// The decoder's tokens, of which the model may not have read the last.
    history: Vec<u32>,
}

pub(super) struct Generator {
    pub model: Model,
    sequences: Vec<Sequence>,
    hash: XxHash3_64,
}

impl Generator {
    /// Draws as many samples side by side as the model has room for.
    pub fn new(model: Model, sampling: &SamplingArgs) -> Self {
        let sequence = |index| Sequence {
            sampler: sampling.sampler(model.spec(), index as u64),
            history: Vec::with_capacity(model.options().context + 1),
        };
        let sequences = (0..model.options().forks.count).map(sequence).collect();
        Self { model, sequences, hash: XxHash3_64::new() }
    }

    /// Generates up to `limit` tokens, reusing whatever start `prompt` shares with the last
    /// sequence. `emit` receives each token of the first sample.
    pub fn answer(
        &mut self,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        limit: usize,
        mut emit: impl FnMut(u32) -> Result<()>,
    ) -> Result<Answer> {
        let Self { model, sequences, hash } = self;
        let (context, vocabulary) = (model.options().context, model.spec().vocabulary);

        let started = Phase::start(model);
        let (mut read, mut ready) = (0, true);
        let opening = match model.spec().encoder {
            Some(encoder) => {
                ready = unless_interrupted(model.encode(prompt, None))?.is_some();
                read = if ready { prompt.len() - 1 } else { 0 };
                &[encoder.start_token]
            }
            None => prompt,
        };
        let shared = sequences[0].history.iter().zip(opening).take_while(|(old, new)| old == new);
        model.truncate(shared.count().min(opening.len().saturating_sub(1)));
        let reused = model.position();
        let mut samples = Vec::new();
        for Sequence { history, .. } in &mut *sequences {
            history.clear();
            history.extend(opening);
            samples.push(Sample { tokens: vec![], ending: Ending::Interrupted });
        }

        // Draws a token for a sample, and says whether that goes on.
        let mut draw = |index: usize, logits: &mut [f32]| {
            let (Sequence { sampler, history }, sample) =
                (&mut sequences[index], &mut samples[index]);
            let token = sampler.sample(logits, history);
            if tokenizer.is_end(token) {
                sample.ending = Ending::End;
                return anyhow::Ok(None);
            }
            history.push(token);
            sample.tokens.push(token);
            if index == 0 {
                emit(token)?;
            }
            if sample.tokens.len() >= limit {
                sample.ending = Ending::Limit;
            } else if history.len() > context {
                sample.ending = Ending::Context;
            }
            Ok(Some((index, token)).filter(|_| sample.ending == Ending::Interrupted))
        };

        let (count, mut going) = (model.options().forks.count, vec![]);
        if ready && let Some(logits) = unless_interrupted(model.feed(&opening[reused..], None))? {
            hash.write(bytemuck::cast_slice(logits));
            for index in 0..count {
                going.extend(draw(index, &mut logits.to_vec())?);
            }
            model.fork()?;
        }
        let prefill = Phase::end(model, started, read + model.position() - reused);

        let (started, mut decoded) = (Phase::start(model), 0);
        while !going.is_empty() {
            let (indices, tokens): (Vec<_>, Vec<_>) = going.drain(..).unzip();
            let Some(logits) = unless_interrupted(model.decode(&indices, &tokens))? else { break };
            hash.write(bytemuck::cast_slice(logits));
            decoded += tokens.len();
            for (index, logits) in indices.into_iter().zip(logits.chunks_mut(vocabulary)) {
                going.extend(draw(index, logits)?);
            }
        }
        let decode = Phase::end(model, started, decoded);
        Ok(Answer { samples, logits_hash: hash.finish(), prefill, decode })
    }
}

/// Gives none for a call that a signal stopped.
pub(super) fn unless_interrupted<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Interrupted>() => Ok(None),
        result => result.map(Some),
    }
}
