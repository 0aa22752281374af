//! Opens files, recognising the usual ways in which they arrive broken.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

/// Limits on JSON files, well above those of real models.
const MAX_TOKENIZER_BYTES: u64 = 128 << 20;
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_JSON_BYTES: u64 = 32 << 20;

/// An open file of weights. It displays as its path.
pub(super) struct Source {
    pub file: File,
    pub len: u64,
    path: PathBuf,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        refuse_lfs_pointer(path)?;
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { len: file.metadata()?.len(), file, path: path.to_owned() })
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, offset, bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.truncated(offset + bytes.len() as u64),
            _ => anyhow!("cannot read {self}: {error}"),
        })
    }

    pub(super) fn truncated(&self, needed: u64) -> anyhow::Error {
        anyhow!(
            "{self} is cut short (it needs at least {needed} bytes); delete it and download it again"
        )
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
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
    let value: Value = serde_json::from_str(&crate::text::read_file(path)?).map_err(|error| {
        anyhow!("{name} is not valid JSON ({error}); fix it or download it again")
    })?;
    ensure!(value.is_object(), "{name} is not a JSON object; fix it or download it again");
    Ok(value)
}
