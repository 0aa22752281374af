//! Conversion on first use. A child process does it, so that all of its memory is given back.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};

use super::{Stop, child, convert, note};
use crate::convert::{Conversion, Options, Recipe};
use crate::model::Budget;
use crate::size::Size;
use crate::source::Source;
use crate::{disk, memory};

/// How much the two processes may differ in size from one run to the next.
const JITTER: u64 = 2 << 20;

/// The parent's part: returns the name of the pack of `source` in `folder`. The user called the
/// source `model`, and gave `limit` as `--memory`.
pub(super) fn request(
    (model, source): (&Path, &Path),
    options: &Options,
    folder: &Path,
    limit: Option<Size>,
) -> Result<String> {
    memory::trim();
    let held = memory::held();
    let left = limit.map_or_else(|| Budget::room(None), |Size(all)| all.saturating_sub(held));
    let output = child::run(|command| {
        let mut name = OsString::from("--first-use=");
        name.push(model);
        command.arg("convert").args(options.arguments()).arg(name);
        command.args([format!("--within={left}"), format!("--held={held}")]);
        command.arg("-o").arg(folder).arg("--").arg(source).stderr(Stdio::inherit())
    });
    let output = output.context("cannot start the conversion; run `pi2 convert` yourself")?;
    match output.status {
        status if status.success() => Ok(String::from_utf8(output.stdout)?),
        status if status.code() == Some(1) => Err(Stop::Reported.into()),
        status => {
            disk::clear_beside(&folder.join("any"));
            bail!("the conversion ended early ({status}); was memory short?")
        }
    }
}

/// What the parent adds to the arguments of `pi2 convert`, whose output is then a folder.
#[derive(clap::Args)]
#[group(id = "parent")]
pub(super) struct Args {
    /// What the user called the source
    #[arg(long = "first-use", hide = true)]
    pub model: Option<PathBuf>,
    /// The bytes of the budget that the child may take
    #[arg(long, hide = true, default_value_t = 0)]
    within: u64,
    /// The bytes of the budget that the parent holds
    #[arg(long, hide = true, default_value_t = 0)]
    held: u64,
}

impl Args {
    /// The child's part: returns the name of the pack of `source` in `folder`, and makes it if it is
    /// not there.
    pub fn provide(
        &self,
        (model, source): (&Path, &Source),
        options: &Options,
        folder: &Path,
    ) -> Result<String> {
        let recipe = Recipe::new(source, options)?;
        let (stem, encoding) = (stem(model), recipe.main_encoding(source));
        let name_of = |id: u64| format!("{stem}-{encoding}-{id:016x}.pi2");
        // The second has the same weights, and is what a small budget leaves.
        let names = [recipe.id(), recipe.without_report(source).id()].map(name_of);
        let existing = || names.iter().find(|name| folder.join(name).is_file()).cloned();
        if let Some(name) = existing() {
            return Ok(name);
        }
        let lock = folder.join(&names[0]).with_extension("lock");
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(lock));
        let lock = lock.with_context(|| {
            format!("cannot write to {}; set PI2_HOME elsewhere", folder.display())
        })?;
        // Without locks two processes only do the same work twice, as a pack appears by a rename.
        disk::lock(&lock, || note("waiting for another process that is converting this model"))?;
        if let Some(name) = existing() {
            return Ok(name);
        }

        let mut conversion = Conversion::new(source, recipe.clone())?;
        self.economize(&mut conversion)?;
        note(format!("converting {} for this and later runs", model.display()));
        let name = name_of(conversion.id());
        convert::write(conversion, &folder.join(&name)).map(|()| name)
    }

    /// Gives up the report if it must, but nothing that would change a weight: later runs use the
    /// same pack, whatever their budgets. So only the device's own memory is a hard limit.
    fn economize(&self, conversion: &mut Conversion) -> Result<()> {
        let (left, available) = (Size(self.within), memory::ceiling().map(Size));
        if conversion.memory() > available.map_or(left, |available| available.min(left)) {
            conversion.drop_report();
        }
        conversion.check_memory(available)?;
        if conversion.memory() > left {
            let all = (conversion.memory().0 + self.held + JITTER).div_ceil(1 << 20);
            note(format!(
                "[converting takes up to {all} MiB, which is over the budget but available]"
            ));
        }
        Ok(())
    }
}

/// How the names of the packs of `model` begin.
pub(super) fn stem(model: &Path) -> String {
    let model = fs::canonicalize(model).unwrap_or_else(|_| model.to_owned());
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    name.chars().map(plain).take(80).collect()
}
