//! What the process holds, what the system could give it, and the default budget that follows.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many more bytes the process can take without swapping or passing a container's limit.
///
/// Linux, Android and Windows say. On other Unix systems, Apple's included, it is an estimate: what the
/// process leaves of half the RAM.
pub fn available_memory() -> Option<u64> {
    linux_available(&|path| read(path)).or_else(available_without_proc)
}

/// The budget of an engine that is given none: nine tenths of the [available](available_memory) memory,
/// apart from what other engines of this process have yet to fill.
pub fn default_budget() -> Option<u64> {
    let available = available_memory()?;
    // No mapping can be larger, which matters on a 32-bit system.
    Some(reserved().budget(available, resident_now).min(isize::MAX as u64))
}

/// The memory that the process's engines have mapped. They fill it during their first calls, and
/// until then the system counts it as available.
struct Reserved {
    bytes: u64,
    /// What the process held before the first of them.
    resident_before: u64,
}

impl Reserved {
    fn budget(&self, available: u64, resident: impl FnOnce() -> u64) -> u64 {
        let filled =
            if self.bytes > 0 { resident().saturating_sub(self.resident_before) } else { 0 };
        let free = available.saturating_sub(self.bytes.saturating_sub(filled));
        free - free / 10
    }
}

fn reserved() -> MutexGuard<'static, Reserved> {
    static RESERVED: Mutex<Reserved> = Mutex::new(Reserved { bytes: 0, resident_before: 0 });
    RESERVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps an engine's bytes out of the [`default_budget`] of later ones, until it is dropped.
pub(crate) struct Reservation(u64);

impl Reservation {
    pub fn new(bytes: u64) -> Self {
        let mut reserved = reserved();
        if reserved.bytes == 0 {
            reserved.resident_before = resident_now();
        }
        reserved.bytes += bytes;
        Self(bytes)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        reserved().bytes -= self.0;
    }
}

/// The process's resident set, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    /// Now.
    pub now: u64,
    /// The most so far.
    pub peak: u64,
}

impl Resident {
    /// Asks the system, if it can tell.
    pub fn measure() -> Option<Self> {
        let Some(status) = read("/proc/self/status") else { return resident_without_proc() };
        Some(Self { now: field(&status, "VmRSS:")? << 10, peak: field(&status, "VmHWM:")? << 10 })
    }
}

fn resident_now() -> u64 {
    Resident::measure().map_or(0, |resident| resident.now)
}

/// One of Linux's files. On Windows the path would be an ordinary one, on the current drive.
fn read(path: impl AsRef<Path>) -> Option<String> {
    cfg!(unix).then(|| std::fs::read_to_string(path).ok())?
}

/// The number after `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| if words.next()? == name { words.next()?.parse().ok() } else { None })
}

/// The least of what the system has, and of what each control group above this process has left.
fn linux_available(read: &dyn Fn(&Path) -> Option<String>) -> Option<u64> {
    let system = field(&read("/proc/meminfo".as_ref())?, "MemAvailable:").map(|kib| kib << 10);
    let groups = read("/proc/self/cgroup".as_ref()).unwrap_or_default();
    groups.lines().filter_map(|line| group_available(read, line)).chain(system).min()
}

/// For a line of /proc/self/cgroup. The pages of files can be reclaimed, so only anonymous and shared
/// memory count as used.
fn group_available(read: &dyn Fn(&Path) -> Option<String>, line: &str) -> Option<u64> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    // Past `memory.high` a process is not killed, but it is slowed to a crawl.
    let (root, limits, used) = match controllers {
        "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"][..], ["anon", "shmem"]),
        "memory" => {
            ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..], ["total_rss", "total_shmem"])
        }
        _ => return None,
    };
    let available = |group: &Path| {
        let limit = |name| read(&group.join(name))?.trim().parse::<u64>().ok();
        let limit = limits.iter().filter_map(limit).min()?;
        let stat = read(&group.join("memory.stat")).unwrap_or_default();
        Some(limit.saturating_sub(used.iter().filter_map(|name| field(&stat, name)).sum()))
    };
    let own = [root, path].concat();
    Path::new(&own).ancestors().take_while(|it| it.starts_with(root)).filter_map(available).min()
}

#[cfg(unix)]
fn available_without_proc() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let pages = u64::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).ok()?;
    Some((pages * pi2_io::Region::page_size() as u64 / 2).saturating_sub(resident_now()))
}

/// The memory that is both free and can still be committed.
#[cfg(windows)]
fn available_without_proc() -> Option<u64> {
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

#[cfg(not(any(unix, windows)))]
fn available_without_proc() -> Option<u64> {
    None
}

/// Linux has a better figure: this one can be inherited from whatever started the process.
#[cfg(unix)]
fn resident_without_proc() -> Option<Resident> {
    // SAFETY: `rusage` is plain integers, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage)
    };
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    let peak = u64::try_from(usage?.ru_maxrss).ok()? * unit;
    #[cfg(target_os = "macos")]
    let now = held_by_task().map_or(peak, |now| now.min(peak));
    #[cfg(not(target_os = "macos"))]
    let now = peak;
    Some(Resident { now, peak })
}

#[cfg(target_os = "macos")]
fn held_by_task() -> Option<u64> {
    let size = size_of::<libc::proc_taskinfo>() as i32;
    // SAFETY: the record is plain integers, and the call writes no more than `size` bytes of it.
    unsafe {
        let mut info: libc::proc_taskinfo = std::mem::zeroed();
        let written = libc::proc_pidinfo(
            libc::getpid(),
            libc::PROC_PIDTASKINFO,
            0,
            (&raw mut info).cast(),
            size,
        );
        (written == size).then_some(info.pti_resident_size)
    }
}

/// The working set.
#[cfg(windows)]
fn resident_without_proc() -> Option<Resident> {
    /// `PROCESS_MEMORY_COUNTERS`.
    #[derive(Default)]
    #[repr(C)]
    struct Counters {
        length: u32,
        faults: u32,
        peak: usize,
        now: usize,
        quotas: [usize; 6],
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetCurrentProcess() -> isize;
        fn K32GetProcessMemoryInfo(process: isize, counters: *mut Counters, length: u32) -> i32;
    }

    let (mut it, length) = (Counters::default(), size_of::<Counters>() as u32);
    // SAFETY: the call writes no more than `length` bytes.
    let succeeded =
        unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &raw mut it, length) } != 0;
    succeeded.then_some(Resident { now: it.now as u64, peak: it.peak as u64 })
}

#[cfg(not(any(unix, windows)))]
fn resident_without_proc() -> Option<Resident> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without these there is no default budget, and the command is not counted in its own.
    #[test]
    fn the_system_says_what_is_held_and_what_is_free() {
        let held = std::hint::black_box(vec![1u8; 16 << 20]);
        let Resident { now, peak } = Resident::measure().unwrap();
        assert!(held.len() as u64 <= now && now <= peak && peak < 1 << 40, "{now} {peak}");
        assert!((1 << 20..1 << 50).contains(&available_memory().unwrap()));
    }

    #[test]
    fn the_tightest_limit_of_the_system_and_its_control_groups_counts() {
        let available = |files: &[(&str, &str)]| {
            let system = [("/proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 100 kB\n")];
            let files = [files, &system].concat();
            linux_available(&|path| Some(files.iter().find(|it| path == it.0)?.1.into()))
        };
        assert_eq!(available(&[]), Some(102_400));

        let group = ("/proc/self/cgroup", "0::/pod/job\n");
        let unlimited = ("/sys/fs/cgroup/pod/job/memory.max", "max\n");
        let parent = ("/sys/fs/cgroup/pod/memory.max", "9000\n");
        let used = ("/sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 7000\nshmem 500\n");
        let throttled = ("/sys/fs/cgroup/pod/job/memory.high", "4000\n");
        assert_eq!(available(&[group, unlimited]), Some(102_400));
        assert_eq!(available(&[group, unlimited, parent, used]), Some(7500));
        assert_eq!(available(&[group, unlimited, parent, used, throttled]), Some(4000));

        // With version 1, a container sees its own group at the root.
        let container = [
            ("/proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 3000\n"),
        ];
        assert_eq!(available(&container), Some(6000));
    }

    #[test]
    fn the_default_leaves_a_tenth_and_what_other_engines_have_yet_to_fill() {
        assert_eq!(Reserved { bytes: 0, resident_before: 0 }.budget(1000, || 50), 900);
        // Of 1,000 bytes, another engine has mapped 900. How many it has filled makes no difference.
        let other = Reserved { bytes: 900, resident_before: 50 };
        for filled in [0, 400, 900] {
            assert_eq!(other.budget(1000 - filled, || 50 + filled), 90);
        }
    }
}
