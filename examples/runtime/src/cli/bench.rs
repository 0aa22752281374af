//! `pi2 bench`: the two tests of llama-bench, on uniformly random tokens.

use std::hash::Hasher;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pi2_sched::Stats;
use twox_hash::XxHash3_64;

use super::ffns::{Ffns, Tests};
use super::generate::unless_interrupted;
use super::open::{count, count_or_zero, samples};
use super::report::Phase;
use super::{LoadArgs, Loader, ModelArgs, Report, Stop, signal};
use crate::model::Model;
use crate::sample::Random;

/// What an encoder reads before its decoder is timed.
const ENCODER_TOKENS: usize = 32;
/// The percentiles of a longer test are those of a uniform sample of this many steps.
const KEPT_STEPS: usize = 1 << 14;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Tokens to read at once; 0 skips the test
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = count_or_zero)]
    prompt_tokens: usize,
    /// Tokens to decode one by one; 0 skips the test
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128, value_parser = count_or_zero)]
    decode_tokens: usize,
    /// Tokens already in the context when each test starts
    #[arg(short, long, value_name = "N", default_value_t = 0, value_parser = count_or_zero)]
    depth: usize,
    /// Sequences to decode together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = samples)]
    samples: usize,
    /// How often to run each test, on new tokens each time
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = count)]
    repetitions: usize,
    /// Skip what comes first untimed: filling the cache with experts, a prompt and a token
    #[arg(long)]
    no_warmup: bool,
    /// Seed of the tokens
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    loading: LoadArgs,
}

pub(super) fn bench(args: &Args, loader: &dyn Loader) -> Result<()> {
    let &Args { prompt_tokens, decode_tokens, depth, repetitions, .. } = args;
    if prompt_tokens == 0 && decode_tokens == 0 {
        return Err(Stop::Usage("-p and -n are both 0, which leaves nothing to measure").into());
    }
    if let Some(ffns) = Ffns::open(&args.model) {
        let LoadArgs { lock, trace, .. } = &args.loading;
        if depth > 0 || loader.is_accelerated() || *lock || trace.is_some() {
            return Err(Stop::Usage(
                "a pack of FFNs alone is timed without -d, --lock, --trace or an accelerator",
            )
            .into());
        }
        let (samples, warms_up, select, seed) =
            (args.samples, !args.no_warmup, args.loading.select, args.seed);
        return ffns.bench(&Tests {
            prompt_tokens,
            steps: decode_tokens,
            samples,
            repetitions,
            warms_up,
            select,
            seed,
        });
    }
    let file = args.model.open(loader.is_accelerated())?;
    let synthetic = file.manifest.notes.get(crate::synth::NOTE).cloned();
    let encoded = file.spec().encoder.map_or(0, |_| ENCODER_TOKENS);
    let needed = (depth + prompt_tokens.max(decode_tokens)).max(encoded);
    let most = file.spec().most_positions();
    ensure!(
        needed <= most,
        "the tests need {needed} positions and this model has only {most}; lower -p, -n or -d"
    );
    let context = args.model.ctx.unwrap_or(needed);
    ensure!(needed <= context, "the tests need {needed} tokens of context; raise --ctx");
    let options =
        args.model.options(file.spec(), context, prompt_tokens.max(depth).max(encoded))?;
    let model =
        args.loading.load(&args.model, loader, file, options.samples(args.samples, depth))?;
    let mut bench = Bench { model, depth, random: Random::new(args.seed), hash: XxHash3_64::new() };

    let mut report = Report::for_result();
    if let Some(warning) = synthetic {
        report.set("synthetic", true);
        report.line("model", format!("synthetic: {warning}"));
    }
    unless_interrupted(bench.measure(args, &mut report))?;
    if signal::stopped() {
        report.interrupted();
    }
    report.set("sample_count", args.samples);
    report.set("depth", depth);
    report.set("repetitions", repetitions);
    report.logits_hash(bench.hash.finish());
    report.finish(&mut bench.model, &args.model)
}

struct Bench {
    model: Model,
    depth: usize,
    random: Random,
    hash: XxHash3_64,
}

impl Bench {
    /// After a signal it reports the prompts and steps that it finished.
    fn measure(&mut self, args: &Args, report: &mut Report) -> Result<()> {
        let &Args { prompt_tokens, decode_tokens, repetitions, .. } = args;
        if !args.no_warmup {
            self.model.warm()?;
        }
        if prompt_tokens > 0 {
            if !args.no_warmup {
                self.prefill(prompt_tokens, 1)?;
            }
            let phase = self.prefill(prompt_tokens, repetitions)?;
            if phase.tokens > 0 {
                report.prefill(&phase, phase.time / (phase.tokens / prompt_tokens) as u32);
            }
        }
        if decode_tokens > 0 {
            if !args.no_warmup {
                self.decode(1, 1)?;
            }
            let (phase, steps) = self.decode(decode_tokens, repetitions)?;
            if phase.tokens > 0 {
                report.decode(&phase);
                let Stats { time, predict_time, io_wait, .. } = phase.stats;
                let ffn = time.saturating_sub(predict_time + io_wait);
                let times = [phase.time.saturating_sub(time), predict_time, ffn, io_wait];
                report.times(times, phase.tokens);
                report.latencies(steps.iter().map(|step| step.0).collect());
                report.miss_rates(steps.iter().map(|step| step.1).collect());
            }
        }
        Ok(())
    }

    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.below(self.model.spec().vocabulary) as u32).collect()
    }

    /// Leaves exactly `depth` tokens in the context.
    fn fill(&mut self) -> Result<()> {
        if self.model.spec().encoder.is_some() {
            let tokens = self.tokens(ENCODER_TOKENS);
            self.model.encode(&tokens, None)?;
        }
        self.model.truncate(self.depth);
        let tokens = self.tokens(self.depth - self.model.position());
        self.model.score(&tokens, tokens.len(), None, |_, _| ())
    }

    fn prefill(&mut self, count: usize, repetitions: usize) -> Result<Phase> {
        self.fill()?;
        let started = Phase::start(&mut self.model);
        let (mut finished, mut time) = (0, Duration::ZERO);
        while finished < repetitions && unless_interrupted(self.read_prompt(count))?.is_some() {
            (finished, time) = (finished + 1, started.elapsed());
        }
        Ok(Phase { time, ..Phase::end(&mut self.model, started, finished * count) })
    }

    fn read_prompt(&mut self, count: usize) -> Result<()> {
        let mut prompt = self.tokens(count);
        self.model.truncate(self.depth);
        if self.model.spec().encoder.is_some() {
            self.model.encode(&prompt, None)?;
            prompt.truncate(1);
        }
        self.hash.write(bytemuck::cast_slice(self.model.feed(&prompt, None)?));
        Ok(())
    }

    /// Also returns the time and the miss rate of its steps.
    fn decode(
        &mut self,
        count: usize,
        repetitions: usize,
    ) -> Result<(Phase, Vec<(Duration, f64)>)> {
        self.fill()?;
        self.model.fork()?;
        let sequences = Vec::from_iter(0..self.model.options().forks.count);
        let (mut steps, mut lots, mut finished) = (Vec::new(), Random::new(0), 0);
        let started = Phase::start(&mut self.model);
        for index in (0..repetitions).flat_map(|_| 0..count) {
            if index == 0 {
                self.model.truncate(self.depth);
            }
            let tokens = self.tokens(sequences.len());
            let (before, start) = (self.model.engine().stats(), Instant::now());
            let Some(logits) = unless_interrupted(self.model.decode(&sequences, &tokens))? else {
                break;
            };
            self.hash.write(bytemuck::cast_slice(logits));
            let (time, after) = (start.elapsed(), self.model.engine().stats());
            let (hits, misses) = (after.hits - before.hits, after.misses - before.misses);
            let step = (time, misses as f64 / (hits + misses).max(1) as f64);
            finished += 1;
            if steps.len() < KEPT_STEPS {
                steps.push(step);
            } else if let Some(kept) = steps.get_mut(lots.below(finished)) {
                *kept = step;
            }
        }
        Ok((Phase::end(&mut self.model, started, finished * sequences.len()), steps))
    }
}
