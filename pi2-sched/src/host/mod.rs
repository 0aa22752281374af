//! What a program needs of the system to set an engine up: a budget as its user writes it, the memory
//! that is free, and a folder to keep things in.

mod memory;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, fs, io, process};

pub(crate) use memory::{Reservation, turn_to_spend};
pub use memory::{Resident, available_memory, default_budget};

/// A number of bytes. As for `free` and `docker`, K, M, G and T are powers of 1024 however they
/// are spelt.
///
/// ```
/// use pi2_sched::host::Size;
/// assert_eq!("1.5G".parse(), Ok(Size(3 << 29)));
/// assert_eq!(Size(3 << 29).to_string(), "1.50 GiB");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let power = match unit {
            "" | "b" => Some(0),
            "k" | "kb" | "ki" | "kib" => Some(1),
            "m" | "mb" | "mi" | "mib" => Some(2),
            "g" | "gb" | "gi" | "gib" => Some(3),
            "t" | "tb" | "ti" | "tib" => Some(4),
            _ => None,
        };
        match (number.trim().parse::<f64>(), power) {
            (Ok(number), Some(power)) if number >= 0.0 => {
                Ok(Self((number * 1024f64.powi(power)) as u64))
            }
            _ => Err("expected a size such as 512M, 2G or 1.5 GiB".to_owned()),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = [0, 1, 1, 2, 2][power];
        f.pad(&format!("{number:.decimals$} {}", UNITS[power]))
    }
}

/// pi2's folder: `PI2_HOME`, or else `pi2` among the user's caches. It may not exist yet.
pub fn home() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let below_home = if cfg!(target_vendor = "apple") { "Library/Caches" } else { ".cache" };
    let caches = variable("XDG_CACHE_HOME")
        .or_else(|| variable("LOCALAPPDATA"))
        .or_else(|| Some(variable("HOME")?.join(below_home)));
    variable("PI2_HOME").or_else(|| Some(caches?.join("pi2")))
}

/// Atomically replaces a file with `parts`, end to end, and makes its folder if need be.
pub(crate) fn replace(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    static SAVES: AtomicUsize = AtomicUsize::new(0);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let partial = path.with_extension(format!("{}-{}", process::id(), SAVES.fetch_add(1, Relaxed)));
    let outcome = fs::File::create(&partial)
        .and_then(|mut file| parts.iter().try_for_each(|part| file.write_all(part)))
        .and_then(|()| fs::rename(&partial, path));
    outcome.inspect_err(|_| _ = fs::remove_file(&partial))
}
