//! One repository's folder in the Hugging Face cache.
//!
//! `blobs/` holds contents under their hashes, `snapshots/COMMIT/` links names to blobs, and
//! `refs/` maps branches to commits. Each entry appears by a rename or a link, so never half made.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::id::is_commit;
use crate::disk;

pub(super) struct Repo {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub(super) fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    /// The commit that a revision last stood for.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        let saved = || fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = if is_commit(revision) { revision.to_owned() } else { saved()? };
        is_commit(commit.trim()).then(|| commit.trim().to_owned())
    }

    pub(super) fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let _lock = self.lock("refs", || ())?;
        replace(&path, |temporary| fs::write(temporary, commit)).map_err(cannot_write(&path))
    }

    /// Gives a blob its name in a snapshot.
    pub(super) fn link(&self, commit: &str, name: &str, blob: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        // Windows follows a relative link only if it is written with backslashes.
        let up = std::iter::repeat_n("..", name.split('/').count() + 1);
        let relative = PathBuf::from_iter(up.chain(["blobs", blob]));
        let _lock = self.lock("refs", || ())?;
        // Another download may have linked it meanwhile, and Windows cannot replace a file that is open.
        if path.is_file() {
            return Ok(());
        }
        let link = |temporary: &Path| {
            // Windows and the file systems of memory cards may have no symbolic links. Wine says
            // that it has made one, and has not.
            symlink(&relative, temporary)
                .and_then(|()| temporary.symlink_metadata().map(drop))
                .or_else(|_| fs::hard_link(self.blob(blob), temporary))
                .or_else(|_| fs::copy(self.blob(blob), temporary).map(drop))
        };
        replace(&path, link).map_err(cannot_write(&path))
    }

    /// Takes the lock that `huggingface_hub` takes, until the file is dropped or the process ends.
    pub(super) fn lock(&self, name: &str, before_waiting: impl FnOnce()) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let lock = || {
            fs::create_dir_all(&self.locks)?;
            // Windows cannot lock a file that is open only for appending.
            let file =
                File::options().create(true).truncate(false).read(true).write(true).open(&path)?;
            // Without locks, a clash still fails the check of size and hash.
            disk::lock(&file, before_waiting).map(|()| file)
        };
        lock().map_err(cannot_write(&path))
    }
}

/// Makes a file under a temporary name and renames it. The caller holds a lock.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let temporary = path.with_added_extension("incomplete");
    if temporary.symlink_metadata().is_ok() {
        fs::remove_file(&temporary)?;
    }
    make(&temporary)?;
    fs::rename(temporary, path)
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

/// The files of a snapshot, as the hub would name them.
pub(super) fn list(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(list(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else if entry.path().is_file() {
            names.push(name);
        }
    }
    names
}

pub(super) fn cannot_write(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => anyhow!(
            "the disk is full at {}; free some space and run again to resume, or set HF_HOME to a \
             larger disk",
            path.display()
        ),
        _ => anyhow!("cannot write {} ({error}); set HF_HOME to a writable folder", path.display()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    #[test]
    fn a_lock_file_has_the_access_that_windows_needs_to_lock_it() {
        let cache = tempfile::tempdir().unwrap();
        let mut lock = super::Repo::new(cache.path(), "a/b").lock("blob", || ()).unwrap();
        assert_eq!(lock.read(&mut [0]).unwrap(), 0);
        lock.set_len(0).unwrap();
    }

    #[test]
    fn a_name_that_another_download_has_linked_is_left_alone() {
        let cache = tempfile::tempdir().unwrap();
        let repo = super::Repo::new(cache.path(), "a/b");
        for blob in ["first", "second"] {
            crate::disk::replace(&repo.blob(blob), blob.as_bytes()).unwrap();
            repo.link("commit", "name", blob).unwrap();
        }
        assert_eq!(std::fs::read(repo.snapshot("commit").join("name")).unwrap(), b"first");
    }
}
