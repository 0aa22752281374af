//! `--npu`: loading a model onto Qualcomm's NPU, or warning once and going on without it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use pi2_sched::accelerator::Sharing;
use pi2_sched::qnn::{self, Graphs, Qnn};

use super::{Loaded, Loader, Opened, Report, accelerator_share, cache, stdout, warn_of_fallback};
use crate::model::{Budget, Options};

/// The library cannot be given a limit, so these three come from watching the simulator: what it
/// takes in any case, how many times its size a graph takes while it is compiled, and how many
/// times while it then waits for the rest of its context.
const LIBRARY: u64 = 192 << 20;
const COMPILING: f64 = 12.0;
const WAITING: f64 = 3.0;
/// The NPU has 32-bit addresses.
const MOST_HELD: u64 = 3 << 30;
/// How much the process may grow between planning and loading.
const SLACK: u64 = 2 << 20;

static GRAPHS: OnceLock<Arc<Graphs>> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "NPU")]
pub(super) struct NpuArgs {
    /// Share the work with a Hexagon NPU, through this libQnnHtp.so
    #[arg(long, value_name = "PATH")]
    npu: Option<PathBuf>,
    /// The share of each FFN's neurons that it decodes, from 0 to 1 [default: follow the timings]
    #[arg(long, value_name = "F", value_parser = accelerator_share, requires = "npu")]
    accelerator_share: Option<f32>,
    /// Fail, where the CPU would otherwise take over from it
    #[arg(long, requires = "npu")]
    require_npu: bool,
    /// QNN's number for the SoC [default: this one; 57, the 8 Gen 3, on the simulator]
    #[arg(long, value_name = "N", requires = "npu")]
    npu_soc: Option<u32>,
}

impl Loader for NpuArgs {
    fn is_accelerated(&self) -> bool {
        self.npu.is_some()
    }

    fn load(&self, mut model: Opened) -> Result<Loaded> {
        let Some(library) = &self.npu else { return model.load() };
        stdout::set_aside().context("cannot keep the NPU's library off standard output")?;
        // The loader would look for a bare name everywhere but here.
        let here = std::path::absolute(library).ok().filter(|path| path.exists());
        let mut settings = qnn::Options::new(here.as_ref().unwrap_or(library)).soc(self.npu_soc);
        if let Ok(home) = cache::home() {
            settings = settings.cache(home.join("graphs"));
        }
        let opened = Qnn::open(settings).map_err(anyhow::Error::from).and_then(|mut npu| {
            let (reserved, held) = self.share_memory(&mut model).context("with the NPU")?;
            npu.set_memory(held);
            Ok((npu, reserved))
        });
        let (npu, reserved) = match opened {
            Ok(opened) => opened,
            Err(error) => return self.do_without(error).and_then(|()| model.load()),
        };

        GRAPHS.get_or_init(|| npu.graphs());
        let mut model = model.reserve(reserved).load()?;
        let sharing = Sharing::default().share(self.accelerator_share).required(self.require_npu);
        match model.attach(npu, sharing) {
            Err(error @ pi2_sched::Error::Accelerator(_)) => self.do_without(error.into())?,
            attached => attached?,
        }
        Ok(model)
    }
}

impl NpuArgs {
    fn do_without(&self, error: anyhow::Error) -> Result<()> {
        if self.require_npu {
            return Err(error);
        }
        warn_of_fallback(format!("{error:#}"));
        Ok(())
    }

    /// The NPU's part of the budget, and how much of that is for neurons. Beyond its working memory
    /// it gets what the cache leaves, or half of the two's room.
    fn share_memory(&self, model: &mut Opened) -> Result<(u64, u64)> {
        let (neurons, file) = (model.neurons(), &mut model.file);
        let spec = file.spec();
        let banks = spec.layers.iter().map(|layer| layer.banks() as u64).sum::<u64>();
        let working = LIBRARY + 2 * Qnn::prefill_bytes(3 * neurons * spec.width);
        let options = Options { reserved: working + SLACK, ..model.options };
        let (budget, _) = Budget::plan(file, &options)?;

        let (engine, share) = (budget.engine, self.accelerator_share.unwrap_or(1.0));
        let own = budget.baseline + budget.resident + budget.context + budget.scratch;
        let left = budget.limit.map_or(u64::MAX, |limit| limit.saturating_sub(own));
        let [unused, spare] =
            [engine.total_bytes(), engine.min_bytes()].map(|it| left.saturating_sub(it));
        // A held neuron takes up to three times its bundle, and a share is rounded to clusters.
        let wanted = 3.0 * (f64::from(share) + 16.0 / neurons as f64) * engine.ffn_bytes() as f64;
        let room = unused.max(spare / 2) as f64 / (1.0 + compiling(banks));
        let held = (room.min(wanted) as u64).min(MOST_HELD);
        Ok((working + held + (held as f64 * compiling(banks)) as u64, held))
    }
}

/// What compiling one context takes, as a share of what all the `banks` hold.
fn compiling(banks: u64) -> f64 {
    let bank = 1.0 / banks as f64;
    COMPILING * bank + WAITING * (Qnn::LARGEST_CONTEXT - bank).max(0.0)
}

/// Adds how many graphs were compiled, if the NPU was opened.
pub(super) fn report_graphs(report: &mut Report) {
    let Some(graphs) = GRAPHS.get() else { return };
    let (compiled, cached) = (graphs.compiled(), graphs.cached());
    report.set("npu_graphs_compiled", compiled);
    report.set("npu_graphs_cached", cached);
    report.line("npu", format!("{compiled} graphs compiled, {cached} from the cache"));
}
