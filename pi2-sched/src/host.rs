//! What a program needs of the system to set an engine up: a budget as its user writes it, the memory
//! that is free, and a folder to keep things in.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, fs, io, process};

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

/// How many more bytes the process can take without swapping or passing a container's limit. Only
/// Linux, Android and Windows say.
pub fn available_memory() -> Option<u64> {
    free_memory()
}

#[cfg(not(windows))]
fn free_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let system = field(&info, "MemAvailable:").map(|kibibytes| kibibytes << 10);
    system.into_iter().chain(container_room()).min()
}

/// The memory that is both free and can still be committed.
#[cfg(windows)]
fn free_memory() -> Option<u64> {
    /// `MEMORYSTATUSEX`. Its pairs are a total, and what is available of that.
    #[derive(Default)]
    #[repr(C)]
    struct Status {
        length: u32,
        load: u32,
        physical: [u64; 2],
        commit: [u64; 2],
        addresses: [u64; 3],
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GlobalMemoryStatusEx(status: *mut Status) -> i32;
    }

    let mut status = Status { length: size_of::<Status>() as u32, ..Status::default() };
    // SAFETY: the call writes no more than the length that `status` states.
    let succeeded = unsafe { GlobalMemoryStatusEx(&raw mut status) } != 0;
    succeeded.then(|| status.physical[1].min(status.commit[1]))
}

/// The least room under any control group above this process. File pages can be reclaimed, so
/// only anonymous memory counts as used.
#[cfg(not(windows))]
fn container_room() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let room = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", "anon"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
            _ => return None,
        };
        let group = PathBuf::from([root, path].concat());
        let rooms = group.ancestors().take_while(|it| it.starts_with(root)).filter_map(|group| {
            let read = |name| fs::read_to_string(group.join(name)).ok();
            let limit: u64 = read(limit)?.trim().parse().ok()?;
            Some(limit.saturating_sub(field(&read("memory.stat")?, used)?))
        });
        rooms.min()
    };
    groups.lines().filter_map(room).min()
}

/// The number after `name` at the start of a line.
#[cfg(not(windows))]
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| if words.next()? == name { words.next()?.parse().ok() } else { None })
}
