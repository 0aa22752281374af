//! From a checkpoint to a pack, a layer at a time, so that memory does not grow with the model.

mod banks;
mod calibrated;
mod corpus;
mod layer;
mod memory;
mod options;
mod plain;
mod recipe;
mod report;
mod stream;
mod widen;

use std::path::Path;

use anyhow::{Result, bail};
use corpus::Sequences;
pub use options::{Options, Order, Quant, Rounding};
pub use recipe::{REVISION, Recipe};
pub use report::{Loss, Report};

use crate::disk;
use crate::memory::{ceiling, held, trim};
use crate::pack::ModelWriter;
use crate::progress::note;
use crate::size::Size;
use crate::source::Source;
use crate::text::{TextFiles, Tokenizer};

/// Converts `source` into a pack at `output`. There is a report unless calibration was declined.
pub fn convert(source: &Source, output: &Path, options: &Options) -> Result<Option<Report>> {
    let conversion = Conversion::new(source, Recipe::new(source, options)?)?;
    conversion.check_memory(ceiling().map(Size))?;
    conversion.write(output)
}

/// A conversion that is ready to start.
pub struct Conversion<'a> {
    source: &'a Source,
    recipe: Recipe,
    text: Option<TextFiles>,
    /// What the model's first stack will read, if anything.
    samples: Option<Sequences>,
    /// What the process holds already.
    held: u64,
}

impl<'a> Conversion<'a> {
    /// Checks the tokenizer, and chooses the samples.
    pub fn new(source: &'a Source, recipe: Recipe) -> Result<Self> {
        let (spec, checkpoint) = (source.spec(), source.checkpoint());
        let text = (!checkpoint.is_without_text()).then(|| checkpoint.text()).transpose()?;
        let samples = recipe.corpus.as_ref().map(|corpus| {
            let all = corpus.sequences(
                spec,
                tokenizer(text.as_ref())?.as_ref(),
                recipe.most_tokens(spec),
            )?;
            anyhow::Ok(if recipe.fits(spec) { all } else { all.only_held_out() })
        });
        let samples = samples.transpose()?;
        trim();
        Ok(Self { source, recipe, text, samples, held: held() })
    }

    /// The id that the pack will have.
    pub fn id(&self) -> u64 {
        self.recipe.id()
    }

    /// An estimate of the most that the process will hold, on the high side.
    pub fn memory(&self) -> Size {
        Size(self.held + memory::needed(self.source, &self.recipe, self.samples.as_ref()))
    }

    /// The same if no text were to pass through the model.
    pub fn memory_without_calibration(&self) -> Size {
        Size(self.held + memory::needed(self.source, &self.recipe, None))
    }

    /// Saves the memory of the samples, if they would only measure the loss.
    pub fn drop_report(&mut self) {
        self.recipe = self.recipe.without_report(self.source);
        self.samples.take_if(|_| self.recipe.corpus.is_none());
    }

    /// Refuses to start what a device with `available` memory could not finish.
    pub fn check_memory(&self, available: Option<Size>) -> Result<()> {
        let needed = self.memory();
        let Some(available) = available.filter(|&it| it < needed) else { return Ok(()) };
        let plain = self.memory_without_calibration();
        let remedy = match plain <= available {
            true => format!("give --no-calibration, which needs {plain}"),
            false => "free some".to_owned(),
        };
        bail!(
            "converting needs up to {needed} of memory and {available} is available; {remedy}, or \
             make the pack with `pi2 convert` on a larger machine"
        )
    }

    /// Writes the pack. There is a report if there are samples.
    pub fn write(self, output: &Path) -> Result<Option<Report>> {
        let Self { source, recipe, text, samples, .. } = self;
        let mut pack = ModelWriter::create(output, recipe.id(), source.spec().clone())?;
        pack.note("quant", recipe.main_encoding(source));
        pack.note("rounding", options::name(&recipe.rounding));
        match &text {
            Some(text) => pack.text(text)?,
            None => {
                note("warning: the source has no tokenizer, so only `pi2 bench` will run the pack");
            }
        }
        recipe.warning(source)?.into_iter().for_each(note);

        let mut inputs = Vec::from_iter(samples);
        if let (Some(_), [prompts]) = (source.spec().encoder, &inputs[..]) {
            let (tokenizer, folder) = (tokenizer(text.as_ref())?, disk::folder_of(output));
            inputs.push(calibrated::answers(source, &recipe, tokenizer.as_ref(), prompts, folder)?);
        }
        drop(text);
        let report = match inputs.is_empty() {
            true => plain::write(source, &recipe, &mut pack).map(|()| None)?,
            false => Some(calibrated::write(source, &recipe, &inputs, &mut pack)?),
        };
        report.iter().flat_map(Report::lines).for_each(|(label, line)| pack.note(label, line));
        recipe.check_source(source)?;
        pack.finish().map(|()| report)
    }
}

fn tokenizer(text: Option<&TextFiles>) -> Result<Option<Tokenizer>> {
    let mut tokenizer = text.cloned().map(Tokenizer::new).transpose()?;
    tokenizer.iter_mut().for_each(Tokenizer::fix_date);
    Ok(tokenizer)
}
