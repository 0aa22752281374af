//! `pi2 plan`: how a model would use this device, and how fast it would be.

use anyhow::Result;
use pi2_sched::plan::{Device, Plan};
use serde_json::{Value, json};

use super::device::Profile;
use super::ffns::Ffns;
use super::open::samples;
use super::{ModelArgs, Report, kernels, run};
use crate::model::{Budget, Options};
use crate::size::{CacheSize, Size};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Sequences to decode together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = samples)]
    samples: usize,
    /// Measure this device again, and choose its kernels again
    #[arg(long, conflicts_with = "device")]
    probe: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// The other budgets, by the share of the FFN weights that they hold.
pub(super) const SHARES: [f64; 6] = [0.0, 0.1, 0.25, 0.5, 0.75, 1.0];

pub(super) fn plan(args: &Args) -> Result<()> {
    let choose = || if args.probe { kernels::choose_again(args.model.memory) } else { Ok(()) };
    if let Some(ffns) = Ffns::open(&args.model) {
        return choose().and_then(|()| ffns.plan(args.samples, args.probe));
    }
    let mut file = args.model.open(false)?;
    choose()?;
    // `run` holds it too, with what its first use builds, and the budget counts all of that.
    let tokenizer = file.has_tokenizer()?.then(|| file.tokenizer()).transpose()?;
    if let Some(tokenizer) = &tokenizer {
        tokenizer.encode_plain("A prompt.")?;
    }
    let usual = run::context_for(file.spec(), Options::BATCH, run::MAX_TOKENS);
    let context = args.model.ctx.unwrap_or(usual);
    let options = args.model.options(file.spec(), context, context)?.samples(args.samples, 0);
    // Too little memory is refused before any measuring.
    let _ = Budget::plan(&mut file, &options)?;
    let device = args.model.device(&file, args.probe)?;
    let mut plan_for = |options: &Options| args.model.plan(device, &mut file, options);

    let (budget, plan) = plan_for(&options)?;
    let mut report = Report::for_result();
    describe_device(&mut report, &device);
    kernels::describe(&mut report, options.kernels);
    report.set("context", context);
    report.line("context", format!("{context} tokens; --ctx sets it"));
    let own = [
        ("resident", "attention and embeddings", budget.resident),
        ("context", "keys and values", budget.context),
    ];
    describe_plan(&mut report, (budget.total(), &own), &plan);
    args.model.label(&mut report);

    let others = SHARES.into_iter().map(|share| {
        let (cache, memory) = (Some(CacheSize::Share(share)), Some(Size(u64::MAX)));
        plan_for(&Options { cache, memory, ..options }).map(|(budget, plan)| (budget.total(), plan))
    });
    describe_budgets(&mut report, &others.collect::<Result<Vec<_>>>()?);
    report.print(args.model.json)
}

/// What other amounts of memory would give.
pub(super) fn describe_budgets(report: &mut Report, plans: &[(u64, Plan)]) {
    let mut all = Vec::new();
    for &(memory, Plan { forecast, .. }) in plans {
        let (rate, hits) = (forecast.tokens_per_second(), forecast.hit_rate);
        report.line(
            if all.is_empty() { "budgets" } else { "" },
            format!("{:>10}: {rate:6.1} tok/s, hit rate {:5.1}%", Size(memory), 100.0 * hits),
        );
        all.push(json!({ "memory_bytes": memory, "decode_tok_s": rate, "hit_rate": hits }));
    }
    report.set("budgets", Value::Array(all));
}

pub(super) fn describe_device(report: &mut Report, device: &Device) {
    let (big, little, flash) = (device.big_cores, device.little_cores, device.flash);
    report.set("device", Profile::from(device));
    let memory = device.memory_rate / 1e9;
    report
        .line("device", format!("{big} big and {little} little cores, {memory:.1} GB/s from RAM"));
    let (rate, reads) = (flash.bandwidth as f64 / 1e9, flash.per_request.as_secs_f64().recip());
    report.line("", format!("flash at {rate:.2} GB/s or {reads:.0} reads a second"));
}

/// Of the `total` memory, the model has its `own` parts, each with a key and a name.
pub(super) fn describe_plan(
    report: &mut Report,
    (total, own): (u64, &[(&str, &str, u64)]),
    plan: &Plan,
) {
    let (engine, forecast) = (plan.footprint, plan.forecast);
    let parts = [
        ("predictor", "predictors", engine.predictor_bytes()),
        ("hot", "hot clusters", engine.hot_bytes()),
        ("cold", "cold neurons, or experts", engine.cache_bytes() - engine.hot_bytes()),
        ("buffer", "read buffers", engine.buffer_bytes()),
    ];
    let parts = [own, &parts].concat();
    let rest = total - parts.iter().map(|part| part.2).sum::<u64>();
    report.set("memory_bytes", total);
    report.set("cache_bytes", engine.cache_bytes());
    report.set("ffn_bytes", engine.ffn_bytes());
    report.line("memory", format!("{:>10} in all", Size(total)));
    for (key, name, bytes) in parts.into_iter().chain([("other", "program and scratch", rest)]) {
        report.set(&format!("{key}_bytes"), bytes);
        report.line("", format!("{:>10} {name}", Size(bytes)));
    }

    let (threads, lookahead, two_phase) = (plan.threads, plan.lookahead, plan.two_phase());
    let (queue_depth, merge_gap) = (plan.queue_depth(), plan.merge_gap());
    report.set("threads", threads);
    report.set("lookahead", lookahead);
    report.set("two_phase", two_phase);
    report.set("queue_depth", queue_depth);
    report.set("merge_gap_bytes", merge_gap);
    report.set("decode_accelerator_share", plan.accelerator_share);
    let phases = if two_phase { "gate first" } else { "whole bundles" };
    let ahead = if lookahead { "with" } else { "no" };
    report.line("plan", format!("{threads} threads, {ahead} lookahead"));
    report
        .line("", format!("reads of {phases}, {queue_depth} at once, merged across {merge_gap} B"));

    let (rate, hits) = (forecast.tokens_per_second(), forecast.hit_rate);
    report.set("decode_tok_s", rate);
    report.set("hit_rate", hits);
    report.line("forecast", format!("{rate:.1} tok/s, hit rate {:.1}%", 100.0 * hits));
    let times = [forecast.dense, forecast.predict, forecast.ffn, forecast.io_wait];
    report.times(times, forecast.tokens);
}
