//! Compiled contexts on disk. Losing one only costs time, so no failure here is an error.

use std::fs;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::graph::Compiled;
use super::program::{Shape, VERSION};
use super::weights::Held;
use crate::host;

/// Where one context is kept: its bytes, then their checksum.
pub(super) struct Entry {
    path: PathBuf,
    /// The checksum's seed, so that a file is good only under its own name.
    key: u64,
}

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
    pub fn entry(&self, graphs: &[(Shape, Option<Held>)]) -> Entry {
        let key = graphs.iter().fold(VERSION.into(), |key, (shape, held)| {
            let key = XxHash3_64::oneshot_with_seed(key, format!("{shape:?}").as_bytes());
            XxHash3_64::oneshot_with_seed(key, held.map_or(&[], |it| it.bytes))
        });
        let batch = graphs.first().map_or(0, |it| it.0.batch);
        let neurons: usize = graphs.iter().map(|it| it.0.neurons).sum();
        Entry { path: self.0.join(format!("{batch}x{neurons}-{key:016x}.bin")), key }
    }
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
        // SAFETY: they are what `write` was given, since they still match their checksum.
        Some(unsafe { Compiled::from_bytes(bytes) })
    }

    pub fn write(&self, compiled: &Compiled) {
        _ = host::replace(&self.path, &[compiled.bytes(), &self.checksum(compiled.bytes())]);
    }
}
