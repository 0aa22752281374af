//! Compiled contexts on disk. Losing one only costs time, so no failure here is an error.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use super::graph::Compiled;
use super::program::{Shape, VERSION};
use super::weights::Held;
use crate::host;

/// Part of the name of every folder that a cache makes.
const SOC: &str = "-soc-";

/// Where one context is kept: its bytes, then their checksum.
pub(super) struct Entry {
    path: PathBuf,
    /// The checksum's seed, so that a file is good only under its own name.
    key: u64,
}

pub(super) struct Cache {
    /// The caller's folder, and the one in it for this build of the library and this SoC.
    root: PathBuf,
    folder: PathBuf,
    limit: u64,
    /// The files that this run has asked for. It may come back to any of them.
    used: HashSet<PathBuf>,
}

impl Cache {
    pub fn new(root: &Path, limit: u64, build: &str, soc: u32) -> Self {
        // With no SoC named, QNN compiles for the one that it finds.
        let found = || fs::read_to_string("/sys/devices/soc0/soc_id").unwrap_or_default();
        let soc = if soc == 0 { format!("id{}", found().trim()) } else { soc.to_string() };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        let folder = root.join(format!("{build}{SOC}{soc}").replace(|c| !is_plain(c), "_"));
        Self { root: root.into(), folder, limit, used: HashSet::new() }
    }

    /// Held weights are part of the name, so another model never finds these graphs.
    pub fn entry(&mut self, graphs: &[(Shape, Option<Held>)]) -> Entry {
        let key = graphs.iter().fold(VERSION.into(), |key, (shape, held)| {
            let key = XxHash3_64::oneshot_with_seed(key, format!("{shape:?}").as_bytes());
            XxHash3_64::oneshot_with_seed(key, held.map_or(&[], |it| it.bytes))
        });
        let batch = graphs.first().map_or(0, |it| it.0.batch);
        let neurons: usize = graphs.iter().map(|it| it.0.neurons).sum();
        let path = self.folder.join(format!("{batch}x{neurons}-{key:016x}.bin"));
        self.used.insert(path.clone());
        Entry { path, key }
    }

    /// Deletes the contexts that were used longest ago, of any build or SoC, until the rest fit the
    /// limit or are all this run's.
    pub fn prune(&self) {
        let files = contexts(&self.root).filter_map(|Found { path, metadata, .. }| {
            Some((metadata.modified().ok()?, metadata.len(), path))
        });
        let mut files: Vec<_> = files.collect();
        files.sort_unstable();
        let mut total: u64 = files.iter().map(|&(_, bytes, _)| bytes).sum();
        for (_, bytes, path) in files {
            if total > self.limit && !self.used.contains(&path) && fs::remove_file(path).is_ok() {
                total -= bytes;
            }
        }
    }
}

/// Deletes the graphs in a [cache](super::Options::cache) that have been `unused` for so long, and any
/// that was left half written a day ago. Other files stay, and so does one that cannot be deleted.
pub fn clear_cache(folder: impl AsRef<Path>, unused: Duration) {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    for Found { path, metadata, is_whole } in contexts(folder.as_ref()) {
        let last_use = metadata.modified().ok().max(metadata.accessed().ok());
        let age = last_use.and_then(|it| it.elapsed().ok());
        if age > Some(if is_whole { unused } else { DAY }) && fs::remove_file(&path).is_ok() {
            // It fails unless the folder is empty.
            _ = path.parent().map(fs::remove_dir);
        }
    }
}

struct Found {
    path: PathBuf,
    metadata: Metadata,
    is_whole: bool,
}

/// The contexts in `root`, of any build or SoC.
fn contexts(root: &Path) -> impl Iterator<Item = Found> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = list(root).filter(|it| it.file_name().to_string_lossy().contains(SOC));
    folders.flat_map(move |it| list(&it.path())).filter_map(|file| {
        let is_whole = is_whole(file.file_name().to_str()?)?;
        let metadata = file.metadata().ok().filter(Metadata::is_file)?;
        Some(Found { path: file.path(), metadata, is_whole })
    })
}

/// `None` unless [`Cache::entry`] gave the `name`: `BATCHxNEURONS-KEY.bin`. One that was left half written
/// ends in `.PROCESS-COUNT` or `.PROCESS.part`.
fn is_whole(name: &str) -> Option<bool> {
    let is_number = |text: &str| text.parse::<u64>().is_ok();
    let is_pair =
        |text: &str, mark| text.split_once(mark).is_some_and(|(a, b)| is_number(a) && is_number(b));
    let (stem, extension) = name.split_once('.')?;
    let (shape, key) = stem.split_once('-')?;
    let is_ours = is_pair(shape, 'x') && key.len() == 16 && u64::from_str_radix(key, 16).is_ok();
    let is_partial =
        is_pair(extension, '-') || extension.strip_suffix(".part").is_some_and(is_number);
    (is_ours && (is_partial || extension == "bin")).then_some(!is_partial)
}

impl Entry {
    fn checksum(&self, bytes: &[u8]) -> [u8; 8] {
        XxHash3_64::oneshot_with_seed(self.key, bytes).to_le_bytes()
    }

    pub fn read(&self) -> Option<Compiled> {
        let mut bytes = fs::read(&self.path).ok()?;
        let (body, sum) = bytes.split_last_chunk()?;
        let len = (self.checksum(body) == *sum).then_some(body.len())?;
        bytes.truncate(len);
        // Pruning goes by this date.
        let file = File::options().write(true).open(&self.path);
        _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        // SAFETY: they are what `write` was given, since they still match their checksum.
        Some(unsafe { Compiled::from_bytes(bytes) })
    }

    pub fn write(&self, compiled: &Compiled) {
        _ = host::replace(&self.path, &[compiled.bytes(), &self.checksum(compiled.bytes())]);
    }
}

#[cfg(test)]
mod tests {
    use pi2_kernels::{Encoding, RowFormat};

    use super::super::program::Kind;
    use super::*;

    /// Saves a context of 100 bytes, as if so many `seconds` after 1970.
    fn save(cache: &mut Cache, neurons: usize, seconds: u64) -> Entry {
        let kind = Kind::Product(RowFormat::new(Encoding::Q8, 32).unwrap());
        let entry = cache.entry(&[(Shape { kind, neurons, batch: 1 }, None)]);
        // SAFETY: it is never loaded.
        entry.write(&unsafe { Compiled::from_bytes(vec![0; 92]) });
        let file = File::options().write(true).open(&entry.path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        entry
    }

    #[test]
    fn pruning_deletes_the_least_recently_used_of_earlier_runs_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let mut earlier = Cache::new(root.path(), u64::MAX, "v1", 57);
        let old = [1, 2, 3].map(|it| save(&mut earlier, it, 1000 * it as u64));
        assert!(old[0].read().is_some());
        let foreign = [
            earlier.folder.join("notes.bin"),
            old[1].path.with_extension("bin.mine"),
            old[1].path.with_extension("1"),
            root.path().join("1x1-0123456789abcdef.bin"),
        ];
        foreign.iter().for_each(|path| fs::write(path, [0; 1000]).unwrap());

        let mut cache = Cache::new(root.path(), 300, "v2", 57);
        let own = save(&mut cache, 1, 10);
        cache.prune();
        assert_eq!(old.each_ref().map(|it| it.path.exists()), [true, false, true]);
        cache.limit = 0;
        cache.prune();
        assert_eq!(old.each_ref().map(|it| it.path.exists()), [false; 3]);
        assert!(own.path.exists() && foreign.iter().all(|path| path.exists()));
    }
}
