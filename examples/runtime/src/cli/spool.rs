//! What grows with the length of a run is kept in a temporary file, outside the memory budget.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use tempfile::SpooledTempFile;

/// Less than this stays in memory.
const IN_MEMORY: usize = 256 << 10;
const FAILED: &str = "cannot write a temporary file; free some space or set TMPDIR";

/// Bytes that are written, and then read once.
pub(super) struct Spool(BufWriter<SpooledTempFile>);

impl Default for Spool {
    fn default() -> Self {
        Self(BufWriter::new(tempfile::spooled_tempfile(IN_MEMORY)))
    }
}

impl Spool {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).context(FAILED)
    }

    pub fn into_reader(self) -> Result<impl BufRead> {
        let mut file = self.0.into_inner().map_err(io::Error::from).context(FAILED)?;
        file.rewind()?;
        Ok(BufReader::new(file))
    }
}

/// The elements of a JSON array, one on each line.
#[derive(Default)]
pub(super) struct List {
    lines: Spool,
    len: usize,
}

impl List {
    pub fn push(&mut self, element: &impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut self.lines.0, element).context(FAILED)?;
        self.len += 1;
        self.lines.write(b"\n")
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The JSON of each element.
    pub fn elements(self) -> Result<impl Iterator<Item = io::Result<String>>> {
        Ok(self.lines.into_reader()?.lines())
    }
}
