//! The arguments of every command that runs a model, and of `plan`.

use std::path::PathBuf;

use anyhow::Result;
use pi2_io::Backend;
use pi2_kernels::{Activation, Kernels};
use pi2_sched::plan::{Device, Plan};

use super::choice::Choice;
use super::{Report, cache, device, kernels, note};
use crate::convert;
use crate::model::{Budget, Options, Planner, Reads};
use crate::pack::{ModelFile, Simulation};
use crate::size::{CacheSize, Size};
use crate::spec::Spec;

/// Which model to run, and how.
#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct ModelArgs {
    /// A pack, a model folder, a GGUF file or a Hugging Face id
    #[arg(help_heading = None)]
    pub model: PathBuf,
    /// The most memory for the whole process, such as 2G [default: 90% of what is available]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// FFN weights to keep in memory, as a size or a share [default: as many as fit]
    #[arg(long, value_name = "SIZE|N%")]
    pub cache: Option<CacheSize>,
    /// Threads that compute [default: one for each big core]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Tokens of context [default: what the task needs; 2048 for chat, 512 for perplexity]
    #[arg(long, value_name = "N", value_parser = count)]
    pub ctx: Option<usize>,
    /// Tokens of a prompt to read together; fewer need less memory and read flash more often
    /// [default: 512; 4096 for whole experts]
    #[arg(long, value_name = "N", value_parser = count)]
    pub batch: Option<usize>,
    /// Compute every neuron, without the predictors
    #[arg(long)]
    pub exact: bool,
    #[command(flatten)]
    pub(super) machine: Machine,
    /// Plan for the device in this profile, as `pi2 probe` prints one
    #[arg(long, value_name = "FILE")]
    device: Option<PathBuf>,
    /// Print one JSON object and no text
    #[arg(long)]
    pub json: bool,
    /// Overrides of the plan.
    #[command(flatten)]
    pub reads: Reads,
    /// Applies if the model is not a pack yet. Any of it makes a GGUF file be converted.
    #[command(flatten)]
    pub conversion: convert::Options,
}

/// What computes and what reads.
#[derive(clap::Args)]
pub(super) struct Machine {
    /// How to read the model; only `auto` falls back
    #[arg(long, value_name = "BACKEND", default_value = "auto", value_parser = backends())]
    pub io: Backend,
    /// The instruction set, such as avx2, portable or i8mm+sme2 [default: the fastest here]
    #[arg(long, value_name = "NAME", value_parser = kernel_set)]
    kernels: Option<String>,
    /// Slow reads to the pace of this flash; the figures are then simulated
    #[arg(long, value_name = "FLASH")]
    pub simulate: Option<Simulation>,
}

impl Machine {
    /// The first choice on a device may take some of `memory`.
    pub fn kernels(&self, memory: Option<Size>) -> Result<Kernels> {
        Ok(self.kernels.as_deref().map_or_else(|| Ok(kernels::chosen(memory)), Kernels::named)?)
    }
}

/// A smaller pack is not worth three seconds of measuring the device.
const SMALLEST_PLANNED: u64 = 1 << 30;

impl ModelArgs {
    /// Opens the model where it lies, or else its pack, which is converted first if need be.
    pub fn open(&self, is_accelerated: bool) -> Result<ModelFile> {
        let Machine { io, simulate, .. } = self.machine;
        match Choice::of(&self.model, &self.conversion, is_accelerated)? {
            Choice::InPlace(source) => {
                cache::needs_no_pack(&self.model, source.checkpoint());
                ModelFile::in_place(*source, io, simulate)
            }
            Choice::Pack { source, options, .. } => {
                let pack = cache::pack_for((&self.model, source), &options, self.memory)?;
                ModelFile::simulate(&pack, io, simulate)
            }
        }
    }

    /// Plans `options` for this device, where that can matter.
    pub(super) fn suit_device(&self, file: &mut ModelFile, options: &mut Options) -> Result<()> {
        let Some(device) = self.device_to_plan_for(file, options)? else { return Ok(()) };
        options.device = Some(device);
        if device.little_cores > 0 {
            let planned = self.plan(device, file, options)?.1.threads;
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            options.threads = self.threads.map_or(planned.min(cores), usize::from);
        }
        Ok(())
    }

    fn device_to_plan_for(
        &self,
        file: &mut ModelFile,
        options: &Options,
    ) -> Result<Option<Device>> {
        if self.device.is_some() {
            return self.device(file, false).map(Some);
        }
        if file.size() < SMALLEST_PLANNED {
            return Ok(None);
        }
        if Budget::plan(file, options)?.0.engine.is_fully_cached() {
            return Ok(None);
        }
        // Whole experts are read in much the same way on any device, so none is worth a wait.
        if file.is_in_place() {
            return Ok(self.setting(place_of(file))?.remembered());
        }
        Ok(self.device(file, false).map_err(|error| note(format!("warning: {error:#}"))).ok())
    }

    /// The device that was named, or else this one, measured `again` or as it is remembered.
    pub(super) fn device(&self, file: &ModelFile, again: bool) -> Result<Device> {
        self.device_of(place_of(file), again)
    }

    /// The same for the storage under any file.
    pub(super) fn device_of(&self, file: device::Place, again: bool) -> Result<Device> {
        match &self.device {
            Some(path) => device::read(path),
            None => self.setting(file)?.device(again),
        }
    }

    fn setting<'a>(&self, (path, size, backend): device::Place<'a>) -> Result<device::Setting<'a>> {
        let (kernels, simulation) = (self.machine.kernels(self.memory)?, self.machine.simulate);
        Ok(device::Setting { path, size, backend, kernels, simulation, memory: self.memory })
    }

    /// How the model would use `device`.
    pub(super) fn plan(
        &self,
        device: Device,
        file: &mut ModelFile,
        options: &Options,
    ) -> Result<(Budget, Plan)> {
        let (budget, config) = Budget::plan(file, options)?;
        let planner = Planner::new(device, file, (config, options))?;
        Ok((budget, planner.threads(self.threads.map(usize::from)).plan(options.forks.count)?))
    }

    /// Says so if the figures are simulated.
    pub(super) fn label(&self, report: &mut Report) {
        if let Some(flash) = self.machine.simulate {
            report.set("simulated", flash);
            report.line("flash", format!("simulated {flash:?}, over this machine's own"));
        }
    }

    /// The most tokens of a prompt that are read together.
    fn batch(&self, spec: &Spec) -> usize {
        let has_whole_experts =
            spec.router.is_some() && !Activation::from(spec.ffn.activation).is_sparse();
        self.batch.unwrap_or(if has_whole_experts { Options::EXPERT_BATCH } else { Options::BATCH })
    }

    /// The options for `context` tokens, of which at most `prompt` arrive together.
    pub fn options(&self, spec: &Spec, context: usize, prompt: usize) -> Result<Options> {
        if context > spec.context && context <= spec.most_positions() {
            note(format!("warning: the model was trained on at most {} tokens", spec.context));
        }
        let batch =
            prompt.clamp(1, if spec.encoder.is_some() { context } else { self.batch(spec) });
        Ok(Options { batch, ..self.engine_options(context)? })
    }

    /// Those that do not depend on the model.
    pub(super) fn engine_options(&self, context: usize) -> Result<Options> {
        let defaults = Options::new(context);
        Ok(Options {
            kernels: self.machine.kernels(self.memory)?,
            exact: self.exact,
            threads: self.threads.map_or(defaults.threads, usize::from),
            memory: self.memory,
            cache: self.cache,
            reads: self.reads,
            ..defaults
        })
    }
}

fn place_of(file: &ModelFile) -> device::Place<'_> {
    (&file.path, file.size(), file.storage().backend())
}

fn backends() -> impl clap::builder::TypedValueParser<Value = Backend> {
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    let names = Backend::ALL.iter().map(|backend| backend.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Backend>())
}

/// A name that no processor has is wrong usage. One that this processor lacks fails later.
fn kernel_set(name: &str) -> Result<String, String> {
    if let Err(pi2_kernels::Error::UnknownKernels) = Kernels::named(name) {
        let names: Vec<_> = Kernels::available().map(Kernels::name).collect();
        return Err(format!("this processor runs {}", names.join(", ")));
    }
    Ok(name.to_owned())
}

/// Far more tokens than any context holds, and few enough that sizes cannot overflow.
const MOST: usize = 1 << 24;

pub(super) fn samples(text: &str) -> Result<usize, &'static str> {
    count(text).ok().filter(|&count| count <= 64).ok_or("expected a whole number from 1 to 64")
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    let count = count_or_zero(text).ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("expected a whole number from 1 to {MOST}"))
}

pub(super) fn count_or_zero(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|&count| count <= MOST);
    count.ok_or_else(|| format!("expected a whole number from 0 to {MOST}"))
}
