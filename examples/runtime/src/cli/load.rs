//! Loading a model, and the arguments that mean nothing to a plan.

use std::path::PathBuf;

use anyhow::Result;

use super::{Loaded, Loader, ModelArgs, Opened, note, signal};
use crate::memory;
use crate::model::{Model, Options};
use crate::pack::ModelFile;
use crate::trace::Trace;

#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub(super) struct LoadArgs {
    /// Select this share of neurons, such as 0.2, in place of the pack's own thresholds
    #[arg(long, value_name = "F", value_parser = share, conflicts_with = "exact")]
    pub select: Option<f32>,
    /// Keep the process out of swap, if the system allows it
    #[arg(long)]
    pub lock: bool,
    /// Write a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

impl LoadArgs {
    pub fn load(
        &self,
        args: &ModelArgs,
        loader: &dyn Loader,
        mut file: ModelFile,
        mut options: Options,
    ) -> Result<Model> {
        let trace = self.trace.as_deref().map(Trace::create).transpose()?;
        options.select = self.select;
        file.drop_text();
        args.suit_device(&mut file, &mut options)?;
        let Loaded(mut model) = loader.load(Opened { file, options })?;
        trace.into_iter().for_each(|trace| model.trace_to(trace));
        if let Some(Err(error)) = self.lock.then(memory::lock) {
            note(format!("warning: cannot lock memory ({error}); going on without"));
        }
        // Until here there was nothing to lose.
        signal::catch()?;
        model.interrupt_by(&signal::STOP);
        Ok(model)
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    let share = text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0);
    share.ok_or("expected a share above 0 and at most 1, such as 0.2")
}
