//! Work that `pi2` gives to another `pi2`, which never outlives it.
//!
//! The child's standard input is a pipe that only the parent holds, so it closes however the
//! parent ends.

use std::io;
use std::process::{Command, Output, Stdio};

use crate::disk;

/// Set in a child's environment.
const MARK: &str = "PI2_CHILD";

/// Runs this program with the arguments that `prepare` adds, and collects its output.
pub(super) fn run(prepare: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<Output> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(MARK, "1").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = prepare(&mut command).stdin(Stdio::piped()).spawn()?;
    // Waiting would close it.
    let _pipe = child.stdin.take();
    child.wait_with_output()
}

/// In a child, arranges to clear up and end when the parent does.
pub(super) fn follow_parent() {
    if std::env::var_os(MARK).is_some() {
        std::thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            disk::remove_unfinished(|| std::process::exit(1));
        });
    }
}

/// Has the signals that end a process remove its unfinished files first.
#[cfg(unix)]
pub(super) fn clear_up_on_signals() -> io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    let heeded =
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&it| !super::signal::is_ignored(it));
    let mut signals = signal_hook::iterator::Signals::new(heeded)?;
    std::thread::spawn(move || {
        for signal in &mut signals {
            disk::remove_unfinished(|| {
                drop(signal_hook::low_level::emulate_default_handler(signal))
            });
        }
    });
    Ok(())
}

#[cfg(not(unix))]
pub(super) fn clear_up_on_signals() -> io::Result<()> {
    Ok(())
}
