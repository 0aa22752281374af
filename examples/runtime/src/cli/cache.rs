//! The user's cache folder, and the pack in it that a model runs from.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use pi2_io::{Backend, Error};
use twox_hash::XxHash3_64;

use super::convert::is_pack;
use super::records::{Record, Records};
use super::{Stop, first_use, note, prune, stdout, verify};
use crate::checkpoint::Checkpoint;
use crate::convert::{Options, REVISION};
use crate::disk;
use crate::pack::{ModelFile, read_failure};
use crate::size::Size;

/// The cached pack that this process has opened.
static IN_USE: Mutex<Option<(Request, PathBuf)>> = Mutex::new(None);
/// Keeps other processes from removing the cached pack that this one uses.
static HELD: Mutex<Option<File>> = Mutex::new(None);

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

/// Removes the packs that `model` had before it could run in place.
pub(super) fn needs_no_pack(model: &Path, checkpoint: &Checkpoint) {
    let Ok(home) = home() else { return };
    remove_superseded(&home, (model, &Options::default()), checkpoint.paths(), None);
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
        let real = |path: &Path| fs::canonicalize(path).ok();
        let cache = home().ok().and_then(|home| real(&home.join("packs")));
        if real(&source).is_some_and(|pack| pack.parent() == cache.as_deref()) {
            hold(&source);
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
    /// Finds or makes the pack, holds it, and removes those that it supersedes.
    fn pack(&self) -> Result<PathBuf> {
        let Self { model, source, options, memory } = self;
        let (home, checkpoint) = (home()?, Checkpoint::open(source)?);
        let (stamp, weights) =
            (checkpoint.stamp()?, Vec::from_iter(checkpoint.paths().map(Path::to_owned)));
        // Its memory would count against the conversion.
        drop(checkpoint);
        let (request, state) = (request_hash(model, options), self.state(stamp.hash)?);
        let (records, packs) = (Records { home: &home }, home.join("packs"));

        let name = match records.find(request, state).filter(|name| hold(&packs.join(name))) {
            Some(name) => name,
            None => {
                let pack = first_use::request((model, source), options, &packs, *memory)?;
                ensure!(
                    hold(&packs.join(&pack)),
                    "cannot open {pack} in {}; try again",
                    packs.display()
                );
                let inputs = weights.iter().chain(&options.calibration).map(|path| {
                    Ok((fs::canonicalize(path)?.display().to_string(), path.metadata()?.len()))
                });
                let (inputs, state) =
                    (inputs.collect::<Result<_>>()?, stamp.is_settled.then_some(state));
                records.save(&Record {
                    request,
                    state,
                    revision: REVISION,
                    inputs,
                    pack: pack.clone(),
                });
                pack
            }
        };
        remove_superseded(
            &home,
            (model, options),
            weights.iter().map(PathBuf::as_path),
            Some(&name),
        );
        Ok(packs.join(name))
    }

    /// Differs when the pack might, given the source's `stamp`.
    fn state(&self, stamp: u64) -> Result<u64> {
        let mut hash = XxHash3_64::new();
        (REVISION, stamp, fs::canonicalize(&self.source)?).hash(&mut hash);
        if let Some(path) = &self.options.calibration {
            hash_file(path, &mut hash)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(hash.finish())
    }

    fn remake(&self, pack: &Path, damage: impl std::fmt::Display) -> Result<PathBuf> {
        note(format!("the cached pack {} is damaged: {damage}", pack.display()));
        HELD.lock().unwrap_or_else(|it| it.into_inner()).take();
        match fs::remove_file(pack) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", pack.display()))
            }
            _ => self.pack(),
        }
    }
}

/// A hub id stays the same request as it moves on to new commits.
fn request_hash(model: &Path, options: &Options) -> u64 {
    let model = fs::canonicalize(model).unwrap_or_else(|_| model.to_owned());
    let words = [vec![model.into_os_string()], options.arguments()].concat();
    // Not through `Hash`, which may change with the compiler: later versions must get the same.
    XxHash3_64::oneshot(words.join(OsStr::new("\0")).as_encoded_bytes())
}

/// Keeps `pack` from being removed while this process lives. False if it cannot be opened.
fn hold(pack: &Path) -> bool {
    let mut held = HELD.lock().unwrap_or_else(|it| it.into_inner());
    *held = disk::hold(pack).ok();
    held.is_some()
}

/// Removes the packs that came before `current`, for a model with these files of `weights`.
fn remove_superseded<'a>(
    home: &Path,
    (model, options): (&Path, &Options),
    weights: impl Iterator<Item = &'a Path>,
    current: Option<&str>,
) {
    Records { home }.remove_superseded(request_hash(model, options), current);
    if let Some(modified) = weights.filter_map(|path| path.metadata().ok()?.modified().ok()).max() {
        prune::unrecorded_packs(&home.join("packs"), &first_use::stem(model), modified, current);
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
