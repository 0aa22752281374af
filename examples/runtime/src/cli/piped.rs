//! Whether standard input holds text that is meant to go with a prompt.
//!
//! A pipeline's first command may be slow, and must be waited for. A program that starts `pi2`
//! often leaves it a pipe that it never writes to or closes, which must not be.

use std::io::{self, IsTerminal};
use std::path::Path;

/// Whether to read standard input beside a prompt that was given, as an argument or in `file`.
pub(super) fn has_text(file: Option<&Path>) -> bool {
    !io::stdin().is_terminal() && is_for_us(file).unwrap_or(false)
}

#[cfg(not(unix))]
fn is_for_us(_: Option<&Path>) -> io::Result<bool> {
    Ok(true)
}

#[cfg(unix)]
fn is_for_us(file: Option<&Path>) -> io::Result<bool> {
    use std::fs::{self, File};
    use std::io::Seek;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{FileTypeExt, MetadataExt};

    use super::note;

    const GRACE_MS: libc::c_int = 1000;

    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let about = input.metadata()?;
    let named = file.and_then(|file| fs::metadata(file).ok());
    if named.is_some_and(|named| (named.dev(), named.ino()) == (about.dev(), about.ino())) {
        return Ok(false);
    }
    let left_alone = |reason: &str| {
        note(format!("[standard input is not read, as {reason}; --file /dev/stdin reads it]"));
        Ok(false)
    };
    // As in `while read line; do pi2 run MODEL "$line"; done < list`.
    if about.is_file() && input.stream_position()? > 0 {
        return left_alone("another program has begun it");
    }
    let mut wanted = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    // SAFETY: the call writes only to the one entry that it is given.
    if unsafe { libc::poll(&mut wanted, 1, GRACE_MS) } != 0 {
        return Ok(true);
    }
    if !about.file_type().is_fifo() || comes_from_caller() {
        return left_alone("it is silent and no pipeline's");
    }
    note("[waiting for standard input; `< /dev/null` gives none]");
    Ok(true)
}

/// Whether the pipe on standard input was made by a process above this one that still holds it, or
/// that cannot be seen. A shell gives both ends of a pipeline's pipe away. Without `/proc` there is
/// no telling, and waiting loses nothing.
#[cfg(unix)]
fn comes_from_caller() -> bool {
    use std::fs;

    let Ok(pipe) = fs::read_link("/proc/self/fd/0") else { return false };
    let is_pipe = |path: &Path| fs::read_link(path).is_ok_and(|target| target == pipe);
    let mut process = std::os::unix::process::parent_id().to_string();
    loop {
        let folder = Path::new("/proc").join(process);
        let Ok(files) = fs::read_dir(folder.join("fd")) else { return true };
        if files.flatten().any(|file| file.file_name() != "0" && is_pipe(&file.path())) {
            return true;
        }
        // A wrapper such as `timeout` only passes its own standard input on.
        if !is_pipe(&folder.join("fd/0")) {
            return false;
        }
        let status = fs::read_to_string(folder.join("status")).unwrap_or_default();
        let Some(parent) = status.lines().find_map(|line| line.strip_prefix("PPid:")) else {
            return true;
        };
        process = parent.trim().to_owned();
    }
}
