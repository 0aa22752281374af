//! What the process occupies, and what the system could give it.

pub use pi2_sched::host::Resident;
use pi2_sched::host::available_memory;

/// The bytes that the process holds now, or zero if the system cannot tell.
pub fn held() -> u64 {
    Resident::measure().map_or(0, |resident| resident.now)
}

/// Returns freed heap memory to the system, so that it does not count against the budget.
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only releases memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps every page that the process has touched, or will touch in what it has mapped, out of swap.
pub fn lock() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: locking changes no contents.
    match unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_ONFAULT) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
    #[cfg(not(target_os = "linux"))]
    Err(std::io::ErrorKind::Unsupported.into())
}

/// The most that the process could hold: what it has, and what is available.
pub fn ceiling() -> Option<u64> {
    Some(available_memory()? + held())
}
