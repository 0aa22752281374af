//! A pack that the libraries made holds FFNs and no whole model. `bench` and `plan` then take those alone,
//! on random inputs and routes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pi2_sched::plan::{Limits, Plan, Profile};
use pi2_sched::{BankId, Call, Config, Footprint, LayerId, Pool, Route};

use super::report::Phase;
use super::{ModelArgs, Report, kernels, plan};
use crate::model::{Budget, Options};
use crate::pack::{self, Engine, Manifest, Pack};
use crate::sample::Random;

/// The FFNs of a pack, not loaded yet.
pub(super) struct Ffns<'a> {
    args: &'a ModelArgs,
    pack: Pack,
}

/// What `bench` is to time.
pub(super) struct Tests {
    pub prompt_tokens: usize,
    pub steps: usize,
    pub samples: usize,
    pub repetitions: usize,
    pub warms_up: bool,
    pub select: Option<f32>,
    pub seed: u64,
}

impl<'a> Ffns<'a> {
    /// `None` for anything but a sound pack without a whole model.
    pub fn open(args: &'a ModelArgs) -> Option<Self> {
        let mut pack = pack::open(&args.model, args.machine.io, args.machine.simulate).ok()?;
        matches!(Manifest::read(&mut pack), Ok(None)).then_some(Self { args, pack })
    }

    /// The engine gets what `batch` tokens of input and output leave of the process's memory.
    fn config(&mut self, batch: usize) -> Result<(Options, Config)> {
        let options = Options { batch, ..self.args.engine_options(batch)? };
        let banks = 0..pi2_sched::BankInfo::count(&mut self.pack)?;
        let widths = banks.map(|bank| {
            Ok(pi2_sched::BankInfo::read(&mut self.pack, BankId(bank))?.format.width())
        });
        let width = widths.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
        let own = 2 * batch * width * size_of::<f32>();
        let config = options.config(Budget::room(options.memory).saturating_sub(own as u64));
        let least = Footprint::of(&mut self.pack, &config)?.min_bytes() + own as u64;
        Budget::require_room(options.memory, least).map(|()| (options, config))
    }

    fn report(&self) -> Report {
        let mut report = Report::for_result();
        report.set("ffns_only", true);
        report.line(
            "model",
            "FFNs alone, without attention; their inputs and routes are synthetic".into(),
        );
        report
    }

    pub fn plan(mut self, samples: usize, probe: bool) -> Result<()> {
        let (options, config) =
            self.config(self.args.batch.unwrap_or(Options::BATCH).max(samples))?;
        let reader = self.pack.reader();
        let device = self.args.device_of(
            (&self.args.model, reader.size(), reader.storage().file().backend()),
            probe,
        )?;
        let mut plan_for = |config: Config| {
            let mut limits = Limits::new(config);
            (limits.batch, limits.threads) = (samples, self.args.threads.map(usize::from));
            limits.lookahead = options.reads.lookahead;
            anyhow::Ok(Plan::new(&device, &Profile::of(&mut self.pack, &config)?, &limits)?)
        };
        let chosen = plan_for(config)?;
        let others = plan::SHARES.map(|share| plan_for(config.memory(u64::MAX).cache_share(share)));
        let others =
            others.into_iter().map(|plan| plan.map(|plan| (plan.footprint.total_bytes(), plan)));

        let mut report = self.report();
        plan::describe_device(&mut report, &device);
        kernels::describe(&mut report, options.kernels);
        plan::describe_plan(&mut report, (chosen.footprint.total_bytes(), &[]), &chosen);
        self.args.label(&mut report);
        plan::describe_budgets(&mut report, &others.collect::<Result<Vec<_>>>()?);
        report.print(self.args.json)
    }

    pub fn bench(mut self, tests: &Tests) -> Result<()> {
        let batch =
            tests.prompt_tokens.min(self.args.batch.unwrap_or(Options::BATCH)).max(tests.samples);
        let ((options, config), mut report, args) = (self.config(batch)?, self.report(), self.args);
        let name = || args.model.display().to_string();
        let mut engine = Engine::load(self.pack, &config).with_context(name)?;
        tests.select.map_or(Ok(()), |share| crate::model::select_share(&mut engine, share))?;
        let usages = engine.banks().map(|bank| (bank.layer, bank.usage)).collect();
        let (pool, random) = (Pool::new(options.threads), Random::new(tests.seed));
        let mut bench = Bench { engine, pool, random, usages, batch };
        let mut measure = || {
            if tests.warms_up {
                bench.engine.warm()?;
                bench.time(1, 1)?;
            }
            if tests.prompt_tokens > 0 {
                report.prefill(&bench.time(tests.prompt_tokens, tests.repetitions)?, None);
            }
            if tests.steps > 0 {
                let phase = bench.time(tests.samples, tests.steps * tests.repetitions)?;
                let (stats, ffn) = (
                    phase.stats,
                    phase.time.saturating_sub(phase.stats.predict_time + phase.stats.io_wait),
                );
                report.decode(&phase);
                report
                    .times([Duration::ZERO, stats.predict_time, ffn, stats.io_wait], phase.tokens);
            }
            anyhow::Ok(())
        };
        measure().with_context(name)?;
        report.set("pack", name());
        report.engine(&bench.engine, options.threads);
        report.memory(bench.engine.footprint());
        args.label(&mut report);
        report.print(args.json)
    }
}

struct Bench {
    engine: Engine,
    pool: Pool,
    random: Random,
    /// Of each bank.
    usages: Vec<(LayerId, f32)>,
    batch: usize,
}

impl Bench {
    /// Takes `tokens` through every layer, `steps` times. Making the inputs is not timed.
    fn time(&mut self, tokens: usize, steps: usize) -> Result<Phase> {
        let Self { engine, pool, random, usages, batch } = self;
        let batches = (0..steps)
            .flat_map(|_| (0..tokens).step_by(*batch).map(|first| (tokens - first).min(*batch)));
        let mut time = Duration::ZERO;
        engine.take_stats();
        for tokens in batches {
            for banks in usages.chunk_by(|a, b| a.0 == b.0) {
                let width = engine.layer(banks[0].0).context("a layer has gone")?.width;
                // Uniform, of the unit size that a norm gives.
                let x: Vec<f32> =
                    (0..tokens * width).map(|_| 3.46 * (random.unit() - 0.5)).collect();
                let mut routes = Vec::new();
                for token in 0..tokens as u32 {
                    let chosen = (0..).zip(banks).filter(|(_, bank)| random.unit() < bank.1);
                    routes.extend(chosen.map(|(expert, _)| Route { token, expert, weight: 1.0 }));
                }
                let (call, mut y) = (Call::new(banks[0].0, &x), vec![0.0; x.len()]);
                let started = Instant::now();
                engine.run(
                    if banks.len() > 1 { call.routes(&routes) } else { call },
                    &mut y,
                    pool,
                )?;
                time += started.elapsed();
            }
        }
        Ok(Phase { tokens: tokens * steps, time, stats: engine.take_stats() })
    }
}
