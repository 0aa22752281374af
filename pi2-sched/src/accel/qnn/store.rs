//! Compiled graphs on disk. Losing one only costs time, so no failure here is an error.

use std::fs;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::program::{Shape, VERSION};

/// Where one graph is kept: its bytes, then their checksum.
pub(super) struct Entry(PathBuf);

pub(super) struct Store(PathBuf);

impl Store {
    /// The part of `folder` that belongs to one build of the library and one SoC.
    pub fn new(folder: &Path, build: &str, soc: u32) -> Self {
        // With no SoC named, QNN compiles for the one that it finds.
        let found = || fs::read_to_string("/sys/devices/soc0/soc_id").unwrap_or_default();
        let soc = if soc == 0 { format!("id{}", found().trim()) } else { soc.to_string() };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        Self(folder.join(format!("{build}-soc-{soc}").replace(|c| !is_plain(c), "_")))
    }

    /// Held weights are part of the name, so another model never finds these graphs.
    pub fn entry(&self, shape: Shape, weights: &[u8]) -> Entry {
        let seed = XxHash3_64::oneshot(format!("{VERSION} {shape:?}").as_bytes());
        let hash = XxHash3_64::oneshot_with_seed(seed, weights);
        Entry(self.0.join(format!("{}x{}-{hash:016x}.bin", shape.batch, shape.neurons)))
    }
}

impl Entry {
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = fs::read(&self.0).ok()?;
        let (body, sum) = bytes.split_last_chunk()?;
        let len = (XxHash3_64::oneshot(body).to_le_bytes() == *sum).then_some(body.len())?;
        bytes.truncate(len);
        Some(bytes)
    }

    pub fn write(&self, mut bytes: Vec<u8>) {
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        // Other processes see a whole file or none.
        let partial = self.0.with_extension(format!("{}.part", std::process::id()));
        let written = (self.0.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&partial, bytes))
            .and_then(|()| fs::rename(&partial, &self.0));
        if written.is_err() {
            _ = fs::remove_file(partial);
        }
    }

    pub fn remove(&self) {
        _ = fs::remove_file(&self.0);
    }
}
