//! `pi2 convert`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pi2_io::Error::{Io, NotAPack};
use pi2_io::{Backend, Pack};

use super::{Stop, child, first_use, note, print};
use crate::convert::{Conversion, Options, Quant, Recipe, Report, Rounding};
use crate::size::Size;
use crate::source::Source;
use crate::{hub, memory};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A model folder, a GGUF file or a Hugging Face id
    source: PathBuf,
    /// Where to write the pack
    #[arg(short, long, value_name = "PACK")]
    output: PathBuf,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    first_use: first_use::Args,
}

pub(super) fn convert(args: &Args) -> Result<()> {
    let Args { source, output, options, first_use } = args;
    check(options)?;
    let path = find(source)?;
    child::clear_up_on_signals()?;
    if let Some(model) = &first_use.model {
        return print(&first_use.provide((model, &Source::open(&path)?), options, output)?);
    }
    ensure!(!is_pack(&path), "{} is a pack already; convert the original model", path.display());
    // A slip of the hand must not replace the model itself, or anything else of value.
    let occupied = fs::metadata(output).is_ok_and(|found| found.is_file() && found.len() > 0);
    ensure!(
        !occupied || is_pack(output),
        "{} exists and is not a pack; remove it or choose another name",
        output.display()
    );
    let source = Source::open(&path)?;
    let conversion = Conversion::new(&source, Recipe::new(&source, options)?)?;
    conversion.check_memory(memory::ceiling().map(Size))?;
    write(conversion, output)
}

/// Carries out `conversion`, and reports on it.
pub(super) fn write(conversion: Conversion, output: &Path) -> Result<()> {
    let started = Instant::now();
    let report = conversion.write(output)?;
    for (label, line) in report.iter().flat_map(Report::lines) {
        note(format!("{label:<12} {line}"));
    }
    let (size, seconds) = (Size(fs::metadata(output)?.len()), started.elapsed().as_secs_f64());
    note(format!("wrote {} ({size}) in {seconds:.1} s", output.display()));
    Ok(())
}

/// Refuses options that contradict each other, before anything is downloaded.
pub(super) fn check(options: &Options) -> Result<()> {
    let contradict = options.quant == Some(Quant::Q8) && options.rounding == Some(Rounding::Fitted);
    ensure!(
        !contradict,
        Stop::Usage("--rounding fitted is for 4 bits; leave it out, or give --quant q4")
    );
    Ok(())
}

/// A local path, or else a hub id, which is downloaded.
pub(super) fn find(model: &Path) -> Result<PathBuf> {
    match (fs::metadata(model), model.to_str()) {
        (Ok(_), _) => Ok(model.to_owned()),
        (Err(_), Some(id)) if hub::is_id(id) && !id.ends_with(".pi2") => hub::fetch(id, true),
        (Err(error), _) => Err(error).with_context(|| format!("cannot open {}", model.display())),
    }
}

/// Goes by the name too, so that a damaged pack is reported as one.
pub(super) fn is_pack(path: &Path) -> bool {
    let foreign = || matches!(Pack::open_file(path, Backend::Auto), Err(NotAPack | Io { .. }));
    path.is_file() && (path.extension() == Some("pi2".as_ref()) || !foreign())
}
