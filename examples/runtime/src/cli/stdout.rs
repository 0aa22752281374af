//! Standard output, kept apart from libraries that print to it by themselves.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The real standard output, once descriptor 1 leads nowhere.
static SET_ASIDE: OnceLock<File> = OnceLock::new();
static USED: AtomicBool = AtomicBool::new(false);

/// Whether anything has been written.
pub(super) fn is_used() -> bool {
    USED.load(Relaxed)
}

pub(super) fn is_terminal() -> bool {
    SET_ASIDE.get().map_or_else(|| io::stdout().is_terminal(), File::is_terminal)
}

pub(super) fn write(bytes: &[u8]) -> io::Result<()> {
    USED.fetch_or(!bytes.is_empty(), Relaxed);
    let mut out = io::stdout().lock();
    match SET_ASIDE.get() {
        Some(mut file) => file.write_all(bytes),
        None => out.write_all(bytes).and_then(|()| out.flush()),
    }
}

/// From now on only [`write`] reaches standard output. It is never undone, because C buffers what
/// it prints until the process ends.
#[cfg(unix)]
pub(super) fn set_aside() -> io::Result<()> {
    use std::os::fd::{AsFd, AsRawFd};

    let nowhere = File::options().write(true).open("/dev/null")?;
    let real = io::stdout().as_fd().try_clone_to_owned()?;
    SET_ASIDE.get_or_init(|| real.into());
    // SAFETY: both descriptors are open, and the one that is replaced stays valid.
    match unsafe { libc::dup2(nowhere.as_raw_fd(), libc::STDOUT_FILENO) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

#[cfg(windows)]
pub(super) fn set_aside() -> io::Result<()> {
    use std::os::windows::io::AsHandle;

    let real = io::stdout().as_handle().try_clone_to_owned()?;
    SET_ASIDE.get_or_init(|| real.into());
    // SAFETY: the name is terminated, and descriptor 1 of the C runtime stays valid.
    match unsafe { libc::dup2(libc::open(c"NUL".as_ptr(), libc::O_WRONLY), 1) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
