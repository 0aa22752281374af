//! Ctrl-C and other requests to end, which a command first answers with what it has finished.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::c_int;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::{emulate_default_handler, register};

#[cfg(unix)]
const SIGNALS: [c_int; 3] = [SIGINT, SIGTERM, signal_hook::consts::SIGHUP];
#[cfg(not(unix))]
const SIGNALS: [c_int; 2] = [SIGINT, SIGTERM];

/// A signal this many milliseconds after the first ends the process at once. One that comes sooner
/// is an echo: `timeout` sends each twice.
const PATIENCE: u64 = 1000;

/// Set by any of the signals.
pub(super) static STOP: AtomicBool = AtomicBool::new(false);
/// The signal, unless it was Ctrl-C, which a chat can outlive.
static FINAL: AtomicI32 = AtomicI32::new(0);
/// Whether there are results to save.
static CATCHING: AtomicBool = AtomicBool::new(false);

/// From now on the signals only set [`STOP`].
pub(super) fn catch() -> io::Result<()> {
    static STOPPED_AT: AtomicU64 = AtomicU64::new(0);
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    CATCHING.store(true, SeqCst);
    if REGISTERED.swap(true, SeqCst) {
        return Ok(());
    }
    let started = Instant::now();
    for signal in SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
        let action = move || {
            let now = started.elapsed().as_millis() as u64;
            if signal != SIGINT {
                FINAL.store(signal, SeqCst);
            }
            if !STOP.load(SeqCst) {
                STOPPED_AT.store(now, SeqCst);
                STOP.store(true, SeqCst);
            }
            if !CATCHING.load(SeqCst) || now > STOPPED_AT.load(SeqCst) + PATIENCE {
                let _ = emulate_default_handler(signal);
            }
        };
        // SAFETY: atomics, the clock and raising a signal are all allowed in a handler.
        unsafe { register(signal, action) }?;
    }
    Ok(())
}

/// From now on the signals end the process again.
pub(super) fn release() {
    CATCHING.store(false, SeqCst);
}

/// As under `nohup`, or in a script's background job.
#[cfg(unix)]
pub(super) fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
fn is_ignored(_: c_int) -> bool {
    false
}

/// Whether the command should end.
pub(super) fn stopped() -> bool {
    STOP.load(SeqCst)
}

/// Does what Ctrl-C does, for a terminal that gave it as a key.
pub(super) fn stop() {
    STOP.store(true, SeqCst);
}

/// Forgets a Ctrl-C, but no other signal.
pub(super) fn resume() {
    STOP.store(false, SeqCst);
    STOP.fetch_or(FINAL.load(SeqCst) != 0, SeqCst);
}

/// Waits for `work`, which may block for ever, unless a signal comes first. It is then abandoned.
pub(super) fn unless_stopped<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Option<T>> {
    if stopped() {
        return Ok(None);
    }
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    while !stopped() {
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Err(RecvTimeoutError::Timeout) => {}
            result => {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                return Ok(result.ok());
            }
        }
    }
    Ok(None)
}

/// Ends the process by the signal that was caught, if any, so that a calling script stops too.
pub(super) fn pass_on() {
    if stopped() {
        let signal = Some(FINAL.load(SeqCst)).filter(|&signal| signal != 0);
        let _ = emulate_default_handler(signal.unwrap_or(SIGINT));
    }
}
