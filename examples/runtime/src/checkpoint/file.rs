//! Opens files, recognising the usual ways in which they arrive broken.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::identity::state;

/// Limits on JSON files, well above those of real models.
const MAX_TOKENIZER_BYTES: u64 = 128 << 20;
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_JSON_BYTES: u64 = 32 << 20;

/// How much of a header is read at a time.
const HEADER_STEP: usize = 256 << 10;

/// An open file of weights. It displays as its path.
pub(super) struct WeightFile {
    pub file: File,
    pub len: u64,
    path: PathBuf,
    /// Its state before anything was read.
    state: u64,
    /// The end of the furthest read.
    reached: AtomicU64,
}

impl WeightFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        refuse_lfs_pointer(path)?;
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let (metadata, path) = (file.metadata()?, path.to_owned());
        Ok(Self { len: metadata.len(), file, path, state: state(&metadata), reached: 0.into() })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Lets `parse` read from the start, while the system reads nothing further ahead.
    pub(super) fn read_start<T>(&self, parse: impl FnOnce(BufReader<&File>) -> T) -> T {
        advise(&self.file, Advice::NoReadAhead);
        let parsed = parse(BufReader::with_capacity(HEADER_STEP, &self.file));
        advise(&self.file, Advice::ReadAhead);
        self.reached.fetch_max((&self.file).stream_position().unwrap_or(self.len), Relaxed);
        parsed
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let end = offset + bytes.len() as u64;
        self.reached.fetch_max(end, Relaxed);
        read_exact_at(&self.file, offset, bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.truncated(end),
            _ => anyhow!("cannot read {self}: {error}"),
        })
    }

    /// Takes what has been read out of the page cache.
    pub(super) fn leave_page_cache(&self) {
        /// The page cache drops only whole folios, and none is larger than this.
        const FOLIO: u64 = 4 << 20;
        advise(&self.file, Advice::DropBefore(self.reached.load(Relaxed) + 2 * FOLIO));
    }

    /// Fails unless the path still names this file, as it was when it was opened.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        ensure!(
            self.path.metadata().is_ok_and(|now| state(&now) == self.state),
            "{self} was cut, rewritten or replaced while it was being opened; try again when it is \
             complete"
        );
        Ok(())
    }

    pub(super) fn truncated(&self, needed: u64) -> anyhow::Error {
        anyhow!(
            "{self} is cut short (it needs at least {needed} bytes); delete it and download it again"
        )
    }
}

impl fmt::Display for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

/// What the page cache is told of a file.
enum Advice {
    NoReadAhead,
    ReadAhead,
    DropBefore(u64),
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn advise(file: &File, advice: Advice) {
    let (len, advice) = match advice {
        Advice::NoReadAhead => (0, libc::POSIX_FADV_RANDOM),
        Advice::ReadAhead => (0, libc::POSIX_FADV_NORMAL),
        Advice::DropBefore(end) => (end, libc::POSIX_FADV_DONTNEED),
    };
    // SAFETY: advice touches no memory.
    unsafe { libc::posix_fadvise64(std::os::fd::AsRawFd::as_raw_fd(file), 0, len as _, advice) };
}

/// Other systems take no advice on a range.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn advise(_: &File, advice: Advice) {
    if let Advice::DropBefore(_end) = advice {}
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_read(file, bytes, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes = &mut bytes[count..];
        offset += count as u64;
    }
    Ok(())
}

/// Reads up to 64 bytes from the start of a regular file.
pub(super) fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let cannot_open = || format!("cannot open {}", path.display());
    // Opening a named pipe would wait for ever.
    let is_file = path.metadata().with_context(cannot_open)?.is_file();
    ensure!(is_file, "{} is not a regular file", path.display());
    let mut start = Vec::new();
    File::open(path).and_then(|f| f.take(64).read_to_end(&mut start)).with_context(cannot_open)?;
    Ok(start)
}

/// Fails for the stand-ins that a clone without Git LFS, or a saved link, leaves in a file's place.
pub(crate) fn refuse_lfs_pointer(path: &Path) -> Result<()> {
    let start = first_bytes(path)?.to_ascii_lowercase();
    let path = path.display();
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
    );
    ensure!(
        !start.starts_with(b"<!doctype html") && !start.starts_with(b"<html"),
        "{path} is a web page, not the file itself; fetch it by the page's download link"
    );
    Ok(())
}

/// Reads a JSON object, however an editor encoded it.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    refuse_lfs_pointer(path)?;
    let limit = match path.file_name().and_then(|name| name.to_str()) {
        Some("tokenizer.json") => MAX_TOKENIZER_BYTES,
        Some("config.json" | "generation_config.json") => MAX_CONFIG_BYTES,
        _ => MAX_JSON_BYTES,
    };
    let name = path.display();
    let fits = path.metadata()?.len() <= limit;
    ensure!(
        fits,
        "{name} is over the limit of {} MiB; check that it is the right file",
        limit >> 20
    );
    let text = crate::text::read_file(path)?;
    // Python writes every file but that of the `tokenizers` library.
    let value = match path.ends_with("tokenizer.json") {
        true => serde_json::from_str(&text).map_err(Into::into),
        false => super::json::parse(&text),
    };
    let value = value.map_err(|error| {
        anyhow!("{name} is not valid JSON ({error}); fix it or download it again")
    })?;
    ensure!(value.is_object(), "{name} is not a JSON object; fix it or download it again");
    Ok(value)
}
