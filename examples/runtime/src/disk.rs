//! Large files that several processes share: room for them, locks, and clearing up after writers
//! that are killed.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
// The standard library's locks are unsupported on Android.
use fs4::{FileExt, TryLockError};
use pi2_io::PackWriter;
use tempfile::{NamedTempFile, TempPath};

use crate::size::Size;

/// No temporary file of a live process goes unused for so long.
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SCRATCH: &str = ".pi2-scratch-";

/// The temporary names that this process has used. Hold it while making a file, so that a signal
/// cannot come between the two.
pub fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    static NAMES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    NAMES.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Removes this process's unfinished files, and lets it start no other until `end` has run.
pub fn remove_unfinished(end: impl FnOnce()) {
    let names = unfinished();
    // In reverse, since a later one may be about to take an earlier one's name.
    names.iter().rev().for_each(|name| drop(fs::remove_file(name)));
    end();
}

/// Starts a pack, which is among the [`unfinished`] files until it gets its name.
pub fn create_pack(path: &Path, id: u64) -> Result<PackWriter, pi2_io::Error> {
    let mut names = unfinished();
    let writer = PackWriter::create(path, id)?;
    names.extend(writer.temporary_path().map(Path::to_owned));
    Ok(writer)
}

/// Removes what killed writers left beside `path`.
pub fn clear_beside(path: &Path) {
    // Starting a pack clears its folder, and abandoning it leaves `path` alone.
    drop(create_pack(path, 0));
}

/// Removes what killed writers left beside `path`, then refuses a disk that cannot hold `bytes`.
pub fn make_room(path: &Path, bytes: u64, remedy: &str) -> Result<()> {
    clear_beside(path);
    // Some file systems cannot tell, and say 0.
    if let Ok(free @ 1..) = fs4::available_space(folder_of(path)) {
        let (path, least, free) = (path.display(), Size(bytes), Size(free));
        ensure!(least <= free, "{path} needs over {least} and its disk has {free} free; {remedy}");
    }
    Ok(())
}

/// A file that is to become `path`. It is named and locked as an unfinished pack is, so that the
/// next writer removes it if this one is killed.
pub fn partial(path: &Path) -> io::Result<NamedTempFile> {
    let name = format!("pi2-{:016x}.partial", RandomState::new().hash_one(std::process::id()));
    // Opened plainly, so that the file gets the usual permissions.
    let create = |path: &Path| File::create_new(path);
    let mut names = unfinished();
    let file =
        tempfile::Builder::new().prefix(&name).rand_bytes(0).make_in(folder_of(path), create)?;
    names.push(file.path().to_owned());
    // Not every file system has locks.
    let _ = FileExt::try_lock(file.as_file());
    Ok(file)
}

/// A name in `folder` for a pack that only this process needs.
pub fn scratch(folder: &Path) -> io::Result<TempPath> {
    clear_scratch(folder);
    let path = tempfile::Builder::new().prefix(SCRATCH).make_in(folder, |_| Ok(()))?;
    unfinished().push(path.path().to_owned());
    Ok(path.into_temp_path())
}

/// Removes the [`scratch`] files that killed processes left in `folder`.
pub fn clear_scratch(folder: &Path) {
    for (path, _) in entries(folder).filter(|(_, name)| name.starts_with(SCRATCH)) {
        remove_if_unused(&path, DAY);
    }
}

/// The path and the name of everything in `folder`, as far as it can be listed.
pub fn entries(folder: &Path) -> impl Iterator<Item = (PathBuf, String)> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.file_name().into_string().ok()?)))
}

/// Keeps [`remove_unless_held`] from the file at `path`, until the result is dropped.
pub fn hold(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    // Where there are no locks, nothing is removed.
    let _ = FileExt::lock_shared(&file);
    // It may have gone before the lock was taken.
    path.metadata().map(|_| file)
}

/// Removes a regular file that no process has locked, and says whether it did.
pub fn remove_unless_held(path: &Path) -> bool {
    // NFS gives an exclusive lock only to a writer.
    let open = || File::options().write(true).open(path);
    path.symlink_metadata().is_ok_and(|it| it.is_file())
        && open().is_ok_and(|it| FileExt::try_lock(&it).is_ok() && fs::remove_file(path).is_ok())
}

/// The same for a file that has been neither read nor written for so long a `time`.
pub fn remove_if_unused(path: &Path, time: Duration) -> bool {
    let last_use = path.metadata().ok().and_then(|it| it.modified().ok().max(it.accessed().ok()));
    last_use.is_some_and(|it| it.elapsed().is_ok_and(|age| age > time)) && remove_unless_held(path)
}

/// Locks `file` until it is closed. On a file system without locks, it does nothing.
pub fn lock(file: &File, before_waiting: impl FnOnce()) -> io::Result<()> {
    if let Err(TryLockError::WouldBlock) = FileExt::try_lock(file) {
        before_waiting();
        FileExt::lock(file)?;
    }
    Ok(())
}

/// Gives a small file new `bytes` all at once, making its folder if need be.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::create_dir_all(folder_of(path))?;
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    io::Write::write_all(&mut file, bytes)?;
    Ok(file.persist(path).map(drop)?)
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_file_is_removed_once_its_writer_is_gone() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.gguf");
        let (file, left) = partial(&path)?.keep()?;
        make_room(&path, 0, "")?;
        assert!(left.exists());
        drop(file);
        make_room(&path, 0, "")?;
        assert_eq!(folder.path().read_dir()?.count(), 0);
        Ok(())
    }
}
