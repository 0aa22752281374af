//! What the process holds, what the system could give it, and the default budget that follows.

use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// How many more bytes the process can take without swapping or passing a container's limit.
///
/// Linux, Android and Windows say. Elsewhere it is an estimate: half the RAM, less what the process holds
/// on Apple's systems.
pub fn available_memory() -> Option<u64> {
    linux_available(&|path| read(path)).or_else(available_without_proc)
}

/// The budget of an engine that is given none: nine tenths of the [available](available_memory) memory,
/// apart from what this process's caches have yet to fill.
pub fn default_budget() -> Option<u64> {
    // No mapping can be larger, which matters on a 32-bit system.
    Some(budget(available_memory()?, &lock(&RESERVATIONS)).min(isize::MAX as u64))
}

fn budget(available: u64, reservations: &[Weak<Unfilled>]) -> u64 {
    let unfilled = reservations.iter().filter_map(Weak::upgrade).map(|unfilled| unfilled());
    let free = available.saturating_sub(unfilled.sum());
    free - free / 10
}

type Unfilled = dyn Fn() -> u64 + Send + Sync + RefUnwindSafe;

static RESERVATIONS: Mutex<Vec<Weak<Unfilled>>> = Mutex::new(Vec::new());

/// Keeps bytes out of the [`default_budget`] until it is dropped. It is for memory that gets its pages as
/// it is used, since the system counts those as available until then.
pub(crate) struct Reservation {
    _unfilled: Arc<Unfilled>,
}

impl Reservation {
    /// `unfilled` gives the bytes that have no pages yet.
    pub fn new(unfilled: impl Fn() -> u64 + Send + Sync + RefUnwindSafe + 'static) -> Self {
        let (unfilled, mut all) = (Arc::new(unfilled) as Arc<Unfilled>, lock(&RESERVATIONS));
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&unfilled));
        Self { _unfilled: unfilled }
    }

    /// Tells what it keeps out of the budget, also once it is dropped.
    #[cfg(test)]
    pub fn gauge(&self) -> impl Fn() -> u64 + use<> {
        let unfilled = Arc::downgrade(&self._unfilled);
        move || unfilled.upgrade().map_or(0, |unfilled| unfilled())
    }
}

/// Held from reading the [`default_budget`] until it is spent, or two threads would both spend it.
pub(crate) fn turn_to_spend() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    let half = pages * pi2_io::Region::page_size() as u64 / 2;
    Some(half.saturating_sub(held_by_task().unwrap_or(0)))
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
    Some(Resident { now: held_by_task().map_or(peak, |now| now.min(peak)), peak })
}

#[cfg(target_vendor = "apple")]
fn held_by_task() -> Option<u64> {
    unsafe extern "C" {
        safe static mach_task_self_: libc::mach_port_t;
    }
    let (flavor, mut count) = (libc::MACH_TASK_BASIC_INFO, libc::MACH_TASK_BASIC_INFO_COUNT);
    // SAFETY: the record is plain integers, and the call writes no more than `count` of them.
    unsafe {
        let mut info: libc::mach_task_basic_info = std::mem::zeroed();
        let code = libc::task_info(mach_task_self_, flavor, (&raw mut info).cast(), &raw mut count);
        (code == libc::KERN_SUCCESS).then_some(info.resident_size)
    }
}

#[cfg(all(unix, not(target_vendor = "apple")))]
fn held_by_task() -> Option<u64> {
    None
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
    fn what_another_cache_has_yet_to_fill_is_not_offered_until_it_is_dropped() {
        let other = Reservation::new(|| 900);
        let reservations = [Arc::downgrade(&other._unfilled)];
        assert!(lock(&RESERVATIONS).iter().any(|it| it.ptr_eq(&reservations[0])));
        assert_eq!([1000, 800].map(|available| budget(available, &reservations)), [90, 0]);
        drop(other);
        assert_eq!(budget(1000, &reservations), 900);
    }
}
