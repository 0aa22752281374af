//! A loaded model: tokens in, logits out.

mod budget;
mod forward;
mod lookahead;
mod multiplier;
mod options;
mod planner;
mod products;
mod route;
mod rows;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
pub use budget::Budget;
pub use forward::{FfnInput, Forward, Products, Step};
use lookahead::Lookahead;
use multiplier::Multiplier;
pub(crate) use multiplier::multiply;
pub use options::{Options, Reads};
use pi2_io::Region;
use pi2_sched::accelerator::{Accelerator, Sharing};
use pi2_sched::{BankId, BankInfo, Path, Pool};
pub use planner::Planner;
use products::PackLayer;

use crate::attention::{Forks, KvCache};
use crate::math::Math;
pub use crate::pack::Engine;
use crate::pack::{Files, ModelFile, Resident};
use crate::spec::{Spec, Stack};
use crate::trace::Trace;

/// The error of a call that [`Model::interrupt_by`] stopped. Its finished batches are kept.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// The error of a pass whose logits are, or would be, infinite or NaN.
#[derive(Debug)]
struct NotFinite;

impl std::fmt::Display for NotFinite {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(
            "the model's logits are not finite, so its weights are damaged or its values overflow",
        )
    }
}

impl std::error::Error for NotFinite {}

/// A model and what it has read so far. It does not allocate after loading.
pub struct Model {
    path: PathBuf,
    files: Files,
    spec: Spec,
    options: Options,
    budget: Budget,
    resident: Resident,
    engine: Engine,
    pool: Pool,
    multiplier: Multiplier,
    forward: Forward,
    cache: KvCache,
    /// The keys and values of the encoder's output, for each decoder layer.
    memory: Option<KvCache>,
    encoded: usize,
    position: usize,
    hidden: Region,
    logits: Vec<f32>,
    interrupt: Option<&'static AtomicBool>,
    trace: Option<Arc<Trace>>,
    /// With the batch that the engine now follows its plan for.
    planner: Option<(Planner, usize)>,
    lookahead: Lookahead,
}

impl Model {
    /// Loads the resident weights and fills the cache. Too little memory is refused before that.
    pub fn load(file: ModelFile, options: Options) -> Result<Self> {
        let files = file.files();
        Self::assemble(file, options).map_err(|error| files.blame(error))
    }

    fn assemble(mut file: ModelFile, options: Options) -> Result<Self> {
        let (spec, Options { batch, context, kernels, .. }) = (file.spec().clone(), options);
        let (path, files) = (file.path.clone(), file.files());
        file.drop_text();
        ensure!(
            context <= spec.most_positions(),
            "this model has embeddings for only {0} positions; give a --ctx of at most {0}",
            spec.context
        );
        let (budget, config) = Budget::plan(&mut file, &options)?;
        let planner = |device| Planner::new(device, &mut file, (config, &options));
        let planner = options.device.map(planner).transpose()?;
        let config =
            planner.as_ref().map_or(Ok(config), |it| it.plan(1).map(|plan| plan.config))?;
        let pool = Pool::new(options.threads);
        let (resident, stacks) = Resident::load(&mut file, budget.embeddings_on_flash, &pool)?;
        let math = Math::beside(kernels);
        let layers = spec.stack(Stack::Decoder).len();
        let mut engine = file.into_engine(&config)?;
        options.select.map_or(Ok(()), |share| select_share(&mut engine, share))?;
        let is_on_flash = !budget.engine.is_fully_cached();
        let lookahead = match options.reads.lookahead {
            Some(given) => Lookahead::fixed(given),
            // The engine itself stops reading whole experts ahead where that does not pay.
            None if engine.has_whole_experts() => Lookahead::fixed(is_on_flash),
            None if is_on_flash && planner.is_some() => Lookahead::tried(false, layers),
            None => Lookahead::fixed(false),
        };
        Ok(Self {
            engine,
            pool,
            multiplier: Multiplier::new(&spec, kernels, batch),
            forward: Forward::new(&spec, stacks, math, batch, context)?,
            cache: KvCache::forked(layers, spec.heads, context, options.forks)?,
            memory: spec.encoder.map(|_| KvCache::new(layers, spec.heads, batch)).transpose()?,
            encoded: 0,
            position: 0,
            hidden: Region::map(batch * spec.width * size_of::<f32>())?,
            logits: vec![0.0; options.logit_rows * spec.vocabulary],
            interrupt: None,
            trace: None,
            planner: planner.map(|planner| (planner, 0)),
            lookahead,
            path,
            files,
            spec,
            options,
            budget,
            resident,
        })
    }

    /// Shares the FFNs, and a prompt's projections, with `accelerator`.
    pub fn attach(
        &mut self,
        accelerator: impl Accelerator + 'static,
        sharing: Sharing,
    ) -> Result<(), pi2_sched::Error> {
        self.engine.attach(accelerator, sharing, &self.pool)
    }

    /// Where its pack is, or its first GGUF file.
    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Whether it runs from a GGUF file, and not from a pack.
    pub fn is_in_place(&self) -> bool {
        !self.files.is_empty()
    }

    /// Adds to an error of its [engine](Self::engine) the file that could not be read.
    pub fn blame(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        self.files.blame(error.into())
    }

    /// Waits until the cache has its memory, and the experts that it expects.
    pub fn warm(&mut self) -> Result<()> {
        self.engine.warm().map_err(|error| self.blame(error))
    }

    /// What the model is.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// How it was loaded.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Where its memory goes.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// What runs its FFNs.
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Whether decoding computes only the neurons that predictors select.
    pub fn skips_neurons(&self) -> bool {
        let skips = |bank: &BankInfo| {
            bank.predictor.is_some() && (bank.threshold > f32::NEG_INFINITY || bank.max_share < 1.0)
        };
        !self.options.exact && self.engine.banks().any(skips)
    }

    /// While `flag` is set, a call ends with [`Interrupted`] before its next layer.
    pub fn interrupt_by(&mut self, flag: &'static AtomicBool) {
        self.interrupt = Some(flag);
    }

    /// Records every later pass, layer and stage of the engine.
    pub fn trace_to(&mut self, trace: Trace) {
        let trace = Arc::clone(self.trace.insert(Arc::new(trace)));
        self.engine.observe(move |event| trace.event(event));
    }

    /// What is being recorded to.
    pub fn trace(&self) -> Option<&Trace> {
        self.trace.as_deref()
    }

    /// How many tokens the decoder has read.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Forgets all but the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.position = self.position.min(tokens);
    }

    /// Runs the encoder over `tokens`, and starts the decoder's sequence afresh.
    pub fn encode(&mut self, tokens: &[u32], path: Option<Path>) -> Result<()> {
        ensure!(self.spec.encoder.is_some(), "the model has no encoder");
        let most = self.options.batch.min(self.options.context);
        ensure!((1..=most).contains(&tokens.len()), "the encoder takes 1 to {most} tokens");
        (self.position, self.encoded) = (0, 0);
        self.pass(Stack::Encoder, (tokens, &[]), 0, path)?;

        let encoded = &bytemuck::cast_slice(&self.hidden)[..tokens.len() * self.spec.width];
        let Self { spec, resident, engine, pool, multiplier, forward, memory, .. } = self;
        for (index, layer) in spec.stack(Stack::Decoder).enumerate() {
            let mut products = PackLayer {
                spec,
                resident,
                engine,
                pool,
                multiplier,
                layer,
                path,
                lookahead: false,
            };
            let memory = memory.as_mut().context("the model has no encoder")?;
            forward.remember(&mut products, encoded, &mut memory.layer(index))?;
        }
        self.encoded = tokens.len();
        Ok(())
    }

    /// Reads `tokens`, and returns the logits of what follows. Without a `path` the scheduler
    /// chooses one for each batch.
    pub fn feed(&mut self, tokens: &[u32], path: Option<Path>) -> Result<&mut [f32]> {
        let last = tokens.len().checked_sub(1).context("there are no tokens to read")?;
        self.score(tokens, last, path, |_, _| ())?;
        Ok(&mut self.logits[..self.spec.vocabulary])
    }

    /// Reads `tokens`, and hands `each` the index and logits of every one from `first` on.
    pub fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        path: Option<Path>,
        mut each: impl FnMut(usize, &mut [f32]),
    ) -> Result<()> {
        let Options { batch, logit_rows, .. } = self.options;
        let (width, vocabulary) = (self.spec.width, self.spec.vocabulary);
        self.check_room(tokens.len())?;
        for (start, tokens) in (0..).step_by(batch).zip(tokens.chunks(batch)) {
            let skip = first.saturating_sub(start).min(tokens.len());
            self.pass(Stack::Decoder, (tokens, &[]), skip, path)?;
            self.position += tokens.len();

            let hidden = &bytemuck::cast_slice(&self.hidden)[skip * width..tokens.len() * width];
            let mut indices = start + skip..;
            for rows in hidden.chunks(logit_rows * width) {
                let logits = &mut self.logits[..rows.len() / width * vocabulary];
                self.multiplier.run(&self.pool, rows, &mut [(self.resident.output()?, logits)])?;
                check_finite(&self.path, &self.options, logits)?;
                for (logits, index) in logits.chunks_exact_mut(vocabulary).zip(&mut indices) {
                    each(index, logits);
                }
            }
        }
        Ok(())
    }

    /// Makes every sequence of [`Options::forks`] a copy of what has been read, which is sequence 0.
    pub fn fork(&mut self) -> Result<()> {
        let Forks { count, shared } = self.options.forks;
        ensure!(self.position >= shared, "the sequences were to share {shared} tokens");
        self.cache.fork(count, self.position);
        Ok(())
    }

    /// Adds one of `tokens` to each of `sequences`, and returns a row of logits for each. They read
    /// flash together. A sequence that is left out has ended.
    pub fn decode(&mut self, sequences: &[usize], tokens: &[u32]) -> Result<&mut [f32]> {
        let (count, width, vocabulary) = (tokens.len(), self.spec.width, self.spec.vocabulary);
        let exists = sequences.last().is_some_and(|&last| last < self.options.forks.count);
        ensure!(
            exists && sequences.is_sorted_by(|a, b| a < b) && sequences.len() == count,
            "decoding takes one token for each of some sequences, in order"
        );
        self.check_room(1)?;
        if let Some((planner, batch)) = self.planner.as_mut().filter(|it| it.1 != count) {
            let plan = planner.plan(count)?;
            self.engine.follow(&plan);
            self.lookahead.restart(plan.lookahead);
            *batch = count;
        }
        self.pass(Stack::Decoder, (tokens, sequences), 0, Some(Path::Decode))?;
        self.position += 1;

        let (hidden, logits) =
            (bytemuck::cast_slice(&self.hidden), &mut self.logits[..count * vocabulary]);
        let products = &mut [(self.resident.output()?, &mut *logits)];
        Trace::span(self.trace.as_deref(), "logits", ("tokens", count), || {
            self.multiplier.run(&self.pool, &hidden[..count * width], products)
        })?;
        check_finite(&self.path, &self.options, logits)?;
        Ok(logits)
    }

    fn check_room(&self, tokens: usize) -> Result<()> {
        let context = self.options.context;
        ensure!(self.position + tokens <= context, "the context of {context} tokens is full");
        Ok(())
    }

    /// Takes one batch through a stack: consecutive tokens, or one for each of `sequences`. The
    /// first `skip` rows of `hidden` are left unfinished.
    fn pass(
        &mut self,
        stack: Stack,
        tokens: (&[u32], &[usize]),
        skip: usize,
        path: Option<Path>,
    ) -> Result<()> {
        self.layers(stack, tokens, skip, path).map_err(|error| match error.is::<NotFinite>() {
            true => not_finite(&self.path),
            false => self.blame(error),
        })
    }

    fn layers(
        &mut self,
        stack: Stack,
        (tokens, sequences): (&[u32], &[usize]),
        skip: usize,
        path: Option<Path>,
    ) -> Result<()> {
        let Self { spec, resident, engine, pool, multiplier, forward, cache, memory, .. } = self;
        let hidden = &mut bytemuck::cast_slice_mut(&mut self.hidden)[..tokens.len() * spec.width];
        for (&token, row) in tokens.iter().zip(hidden.chunks_mut(spec.width)) {
            resident.embed(|| engine.pack_mut(), token, row)?;
        }
        let run = if sequences.is_empty() { hidden.len() } else { spec.width };
        hidden.chunks_mut(run).try_for_each(|run| forward.begin(stack, self.position, run))?;
        let layers = spec.stack(stack);
        for (index, layer) in layers.clone().enumerate() {
            ensure!(!self.interrupt.is_some_and(|flag| flag.load(Relaxed)), Interrupted);
            let started = (!sequences.is_empty()).then(Instant::now);
            let lookahead =
                started.map_or(self.lookahead.chosen(), |_| self.lookahead.is_on(index));
            let step = Step {
                layer,
                vectors: resident.vectors(layer),
                products: &mut PackLayer {
                    spec,
                    resident,
                    engine,
                    pool,
                    multiplier,
                    layer,
                    path,
                    lookahead,
                },
                // An encoder layer's keys are not needed again, so all borrow the same room.
                cache: cache
                    .layer(if stack == Stack::Encoder { 0 } else { index })
                    .for_sequences(sequences),
                memory: (memory.as_mut().filter(|_| self.encoded > 0))
                    .map(|memory| (memory.layer(index), self.encoded)),
                start: self.position,
                skip: if layer + 1 == layers.end { skip } else { 0 },
            };
            Trace::span(self.trace.as_deref(), "layer", ("layer", layer), || {
                forward.layer(pool, step, hidden)
            })?;
            if let Some(started) = started {
                self.lookahead.record(index, started.elapsed());
            }
        }
        forward.finish(stack, &mut hidden[skip * spec.width..])
    }
}

/// Whatever overflows on the way to the logits leaves one of them infinite or NaN.
fn check_finite(path: &std::path::Path, options: &Options, logits: &[f32]) -> Result<()> {
    if Math::beside(options.kernels).all_finite(logits) { Ok(()) } else { Err(not_finite(path)) }
}

fn not_finite(path: &std::path::Path) -> anyhow::Error {
    anyhow::anyhow!("{}: {NotFinite}", path.display())
}

/// Has every predictor of `engine` select this `share` of its neurons.
pub(crate) fn select_share(engine: &mut Engine, share: f32) -> Result<()> {
    let banks = (0..).map(BankId).zip(engine.banks());
    let predicted = Vec::from_iter(banks.filter_map(|(id, it)| it.predictor.map(|_| id)));
    ensure!(
        !predicted.is_empty(),
        "--select needs predictors, and the model has none; convert with --sparsity"
    );
    for bank in predicted {
        engine.set_threshold(bank, f32::NEG_INFINITY)?;
        engine.set_max_share(bank, share)?;
    }
    Ok(())
}
