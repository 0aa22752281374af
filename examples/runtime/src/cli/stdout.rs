//! Standard output, kept apart from libraries that print to it by themselves.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The real standard output, once descriptor 1 leads elsewhere.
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
    lead_to(File::options().write(true).open("/dev/null")?)
}

/// Like [`set_aside`], but what libraries print goes to the terminal that standard input is.
#[cfg(unix)]
pub(super) fn show_on_terminal() -> io::Result<()> {
    // Standard input may be open for reading alone.
    match SET_ASIDE.get() {
        _ if io::stderr().is_terminal() => lead_to(io::stderr()),
        Some(real) if real.is_terminal() => lead_to(real),
        None if io::stdout().is_terminal() => lead_to(io::stdout()),
        _ => lead_to(io::stdin()),
    }
}

#[cfg(unix)]
fn lead_to(file: impl std::os::fd::AsFd) -> io::Result<()> {
    use std::os::fd::{AsFd, AsRawFd};

    let real = io::stdout().as_fd().try_clone_to_owned()?;
    SET_ASIDE.get_or_init(|| real.into());
    // SAFETY: both descriptors are open, and the one that is replaced stays valid.
    match unsafe { libc::dup2(file.as_fd().as_raw_fd(), libc::STDOUT_FILENO) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The line editor opens the console by itself.
#[cfg(windows)]
pub(super) fn show_on_terminal() -> io::Result<()> {
    Ok(())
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
