//! Where a program's accelerator joins the commands that run a model.

use std::fmt::Display;
use std::sync::Once;

use anyhow::Result;
use pi2_sched::accelerator::{Accelerator, Sharing};
use pi2_sched::{CacheControl, Stats};

use super::{Report, note, npu};
use crate::model::{Model, Options};
use crate::pack::ModelFile;

/// A program's own options for loading a model. See [`main_with`](super::main_with).
pub trait Loader {
    /// Loads the model, and [attaches](Loaded::attach) an accelerator if the options ask for one.
    fn load(&self, model: Opened) -> Result<Loaded>;

    /// Whether [`load`](Self::load) may attach one. If so, a quantised GGUF file is converted to a
    /// pack that accelerators can run, and otherwise it runs in place.
    fn is_accelerated(&self) -> bool {
        true
    }
}

/// A model whose weights are still to be read, and the command's options for it.
pub struct Opened {
    pub(super) file: ModelFile,
    pub(super) options: Options,
}

impl Opened {
    /// The width of its hidden state.
    pub fn width(&self) -> usize {
        self.file.spec().width
    }

    /// The neurons of its largest FFN or expert.
    pub fn neurons(&self) -> usize {
        self.file.spec().layers.iter().map(|layer| layer.neurons).max().unwrap_or(0)
    }

    /// Its size on flash.
    pub fn bytes(&self) -> u64 {
        self.file.size()
    }

    /// Leaves this much of the memory budget for an accelerator.
    #[must_use]
    pub fn reserve(self, bytes: u64) -> Self {
        Self { options: Options { reserved: bytes, ..self.options }, ..self }
    }

    /// Reads the resident weights and fills the cache.
    pub fn load(self) -> Result<Loaded> {
        Model::load(self.file, self.options).map(Loaded)
    }
}

/// A model that is ready to run.
pub struct Loaded(pub(super) Model);

impl Loaded {
    /// Shares the FFNs, and a prompt's projections, with `accelerator`.
    pub fn attach(
        &mut self,
        accelerator: impl Accelerator + 'static,
        sharing: Sharing,
    ) -> Result<(), pi2_sched::Error> {
        if self.0.engine().banks().any(|bank| bank.format.is_mixed()) {
            note("accelerators leave FFNs of mixed encodings to the CPU; convert with --quant");
        }
        self.0.attach(accelerator, sharing)
    }

    /// A handle that resizes its cache from any thread, while the command runs.
    pub fn cache_control(&mut self) -> CacheControl {
        self.0.engine().cache_control()
    }
}

/// Warns that the CPU does an accelerator's work, once in a process.
pub fn warn_of_fallback(reason: impl Display) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| note(format!("warning: {reason}; the CPU does the work")));
}

/// Parses `--accelerator-share`.
pub fn accelerator_share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("expected a number from 0 to 1")
}

/// Says so if the CPU has had to take over.
pub(super) fn warn_of_fault(model: &mut Model) {
    if let Some(fault) = model.engine().accelerator_fault() {
        warn_of_fallback(pi2_sched::Error::Accelerator(fault));
    }
}

/// What ran where.
#[derive(Default)]
pub(super) struct Shares(Vec<(&'static str, Stats)>);

impl Shares {
    pub fn add(&mut self, phase: &'static str, stats: Stats) {
        self.0.push((phase, stats));
    }

    pub fn report(&self, model: &mut Model, report: &mut Report) {
        let total = |of: fn(&Stats) -> u64| self.0.iter().map(|it| of(&it.1)).sum::<u64>();
        let share = total(|it| it.accelerated) as f64 / total(|it| it.selected).max(1) as f64;
        report.set("accelerator_share", share);
        let fault = model.engine().accelerator_fault();
        if fault.is_none() && !model.engine().is_accelerated() {
            return;
        }
        let mut phases = vec![];
        for (phase, stats) in &self.0 {
            report.set(&format!("{phase}_accelerator_share"), stats.accelerator_share());
            phases.push(format!("{phase} {:.1}%", 100.0 * stats.accelerator_share()));
        }
        let products = total(|it| it.accelerated_products);
        report.set("accelerated_projections", products);
        report.set("accelerator_fault", fault.map(|fault| fault.to_string()));
        let (share, phases) = (100.0 * share, phases.join(", "));
        report
            .line("device", format!("{share:.1}% of FFN work ({phases}), {products} projections"));
        npu::report_graphs(report);
    }
}
