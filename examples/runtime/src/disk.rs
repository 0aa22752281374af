//! Room on a disk for large files, and clearing up after writers that are killed.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, ensure};
// The standard library's locks are unsupported on Android.
use fs4::{FileExt, TryLockError};
use pi2_io::PackWriter;
use tempfile::NamedTempFile;

use crate::size::Size;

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
    names.iter().rev().for_each(|name| drop(std::fs::remove_file(name)));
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
    std::fs::create_dir_all(folder_of(path))?;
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
