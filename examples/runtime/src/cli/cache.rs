//! The user's cache folder, and the packs that are converted into it on first use.
//!
//! A pack in `packs` is named by its id, which takes reading the whole source. So `sources` holds a
//! record of the pack that each source gave, which counts while the source's stamp is the same.

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use pi2_io::{Backend, Error};
use twox_hash::XxHash3_64;

use super::convert::is_pack;
use super::{Stop, first_use, note, stdout, verify};
use crate::checkpoint::Checkpoint;
use crate::convert::{Options, REVISION};
use crate::pack::{ModelFile, read_failure};
use crate::size::Size;

/// The cached pack that this process has opened.
static IN_USE: Mutex<Option<(Request, PathBuf)>> = Mutex::new(None);

/// The pack that `source` is or gives, which the user called `model`. It is converted first if need
/// be, within `memory`.
pub(super) fn pack_for(
    (model, source): (&Path, PathBuf),
    options: &Options,
    memory: Option<Size>,
) -> Result<PathBuf> {
    let (pack, request) = locate((model, source), options, memory)?;
    let Some(request) = request else { return Ok(pack) };
    let pack = match ModelFile::open(&pack, Backend::Auto) {
        // The system's refusals say nothing of the pack.
        Err(error)
            if !matches!(read_failure(&error), Some(Error::Io { .. } | Error::Unavailable(..))) =>
        {
            request.remake(&pack, error.root_cause())?
        }
        _ => pack,
    };
    *IN_USE.lock().unwrap_or_else(|it| it.into_inner()) = Some((request, pack.clone()));
    Ok(pack)
}

/// The same, but a damaged pack is left as it is. Also says whether it is in the cache.
pub(super) fn pack_as_it_is(model: (&Path, PathBuf), options: &Options) -> Result<(PathBuf, bool)> {
    locate(model, options, None).map(|(pack, request)| (pack, request.is_some()))
}

/// Runs `command`, and once more if it met damage in a cached pack before it printed anything.
pub(super) fn retrying(command: impl Fn() -> Result<()>) -> Result<()> {
    match command() {
        Err(error) if !stdout::is_used() && repair(&error)? => command(),
        outcome => outcome,
    }
}

/// Makes a cached pack again if `error` came of damage to it. Returns what is left to report.
pub(super) fn after_failure(error: anyhow::Error) -> anyhow::Error {
    match repair(&error) {
        Ok(true) => error.context("the damaged pack has been replaced, so run the command again"),
        Ok(false) => error,
        Err(next) => next,
    }
}

fn repair(error: &anyhow::Error) -> Result<bool> {
    use Error::{Checksum, Device, Malformed, ShortRead, Truncated};
    let Some(Checksum(_) | Malformed(_) | Truncated { .. } | ShortRead { .. } | Device { .. }) =
        read_failure(error)
    else {
        return Ok(false);
    };
    let in_use = IN_USE.lock().unwrap_or_else(|it| it.into_inner()).take();
    let Some((request, pack)) = in_use else { return Ok(false) };
    super::signal::release();
    // The fault may have been the transfer's, or another process may have replaced the pack.
    let damage = match verify::damage(&pack) {
        Ok(damaged) if damaged.is_empty() => return Ok(false),
        Ok(damaged) => verify::list(&damaged),
        Err(error) => error.root_cause().to_string(),
    };
    request.remake(&pack, damage).map(|_| true)
}

fn locate(
    (model, source): (&Path, PathBuf),
    options: &Options,
    memory: Option<Size>,
) -> Result<(PathBuf, Option<Request>)> {
    if is_pack(&source) {
        if !options.arguments().is_empty() {
            return Err(Stop::Usage("conversion options do not apply to a finished pack").into());
        }
        return Ok((source, None));
    }
    let calibration = options.calibration.as_deref().map(rereadable).transpose()?;
    let options = Options { calibration, ..options.clone() };
    let request = Request { model: model.to_owned(), source, options, memory };
    Ok((request.pack()?, Some(request)))
}

/// A source, and how it is to be converted.
struct Request {
    /// As the user named it.
    model: PathBuf,
    source: PathBuf,
    options: Options,
    memory: Option<Size>,
}

impl Request {
    fn pack(&self) -> Result<PathBuf> {
        let (home, stamp) = (home()?, Checkpoint::open(&self.source)?.stamp()?);
        let mut hash = XxHash3_64::new();
        (fs::canonicalize(&self.source)?, self.options.arguments()).hash(&mut hash);
        let record = home.join(format!("sources/{:016x}", hash.finish()));
        (REVISION, stamp.hash).hash(&mut hash);
        if let Some(path) = &self.options.calibration {
            hash_file(path, &mut hash)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        let (state, packs) = (format!("{:016x} ", hash.finish()), home.join("packs"));

        let recorded = fs::read_to_string(&record).unwrap_or_default();
        let known = recorded.strip_prefix(&state).map(|name| packs.join(name));
        if let Some(pack) = known.filter(|pack| pack.is_file()) {
            return Ok(pack);
        }
        let name =
            first_use::request((&self.model, &self.source), &self.options, &packs, self.memory)?;
        if stamp.is_settled {
            // Without the record, or with a part of it, the next run only reads the source again.
            let _ = fs::create_dir_all(home.join("sources"))
                .and_then(|()| fs::write(&record, state + &name));
        }
        Ok(packs.join(name))
    }

    fn remake(&self, pack: &Path, damage: impl std::fmt::Display) -> Result<PathBuf> {
        note(format!("the cached pack {} is damaged: {damage}", pack.display()));
        match fs::remove_file(pack) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", pack.display()))
            }
            _ => self.pack(),
        }
    }
}

/// The calibration file by a name that means the same to the child, which reads it again.
fn rereadable(path: &Path) -> Result<PathBuf> {
    let failed = || format!("cannot open {}", path.display());
    ensure!(
        fs::metadata(path).with_context(failed)?.is_file(),
        "--calibration {} is not a plain file; give one, or make the pack with `pi2 convert`",
        path.display()
    );
    fs::canonicalize(path).with_context(failed)
}

fn hash_file(path: &Path, hash: &mut impl Hasher) -> io::Result<()> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 64 << 10]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.write(&buffer[..count]);
    }
    Ok(())
}

pub(super) fn home() -> Result<PathBuf> {
    pi2_sched::host::home()
        .context("there is no home folder to keep the converted model in; set PI2_HOME")
}
