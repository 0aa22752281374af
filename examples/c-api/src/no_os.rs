//! Failures without an operating system: one message of a fixed size, and panics that end in the
//! firmware's own hook.

use core::ffi::c_char;
use core::fmt::{self, Display, Write};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8};

use pi2_sched::Error;

use crate::status::{Failure, Result, pi2_status};

/// With the zero at the end.
const MESSAGE_BYTES: usize = 192;

unsafe extern "C" {
    /// The firmware defines this. It is called on the core that has met a bug in the library, and must
    /// not return: log the message, then reset or halt. If it does return, that core spins.
    pub fn pi2_on_panic(message: *const c_char);
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    // SAFETY: the message ends in a zero, and lasts for as long as the call.
    unsafe { pi2_on_panic(message(&format_args!("pi2 {info}")).bytes.as_ptr().cast()) };
    loop {
        core::hint::spin_loop();
    }
}

/// As much of a text as fits, and then zeros.
pub(crate) struct Message {
    bytes: [u8; MESSAGE_BYTES],
    len: u8,
}

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let rest = &mut self.bytes[self.len.into()..MESSAGE_BYTES - 1];
        for (to, byte) in rest.iter_mut().zip(text.bytes()) {
            *to = byte;
            self.len += 1;
        }
        Ok(())
    }
}

#[inline(never)]
pub(crate) fn message(text: &dyn Display) -> Message {
    let mut message = Message { bytes: [0; _], len: 0 };
    _ = write!(message, "{text}");
    message
}

/// Its last byte is always zero, so a reader that races with a failure still finds an end.
static LAST: [AtomicU8; MESSAGE_BYTES] = [const { AtomicU8::new(0) }; _];
static WRITING: AtomicBool = AtomicBool::new(false);

pub(crate) fn last_error() -> *const c_char {
    LAST.as_ptr().cast()
}

/// Makes the failure's message the last error, unless another is being written. That one's writer may be
/// a task that this one has preempted, so it cannot be waited for.
#[inline(never)]
pub(crate) fn report(Failure(status, message): Failure) -> pi2_status {
    if !WRITING.swap(true, Acquire) {
        LAST.iter().zip(&message.bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        WRITING.store(false, Release);
    }
    status
}

// Nothing unwinds here, and there are no files to name. The rest stands in for what `hosted` has.

pub(crate) fn catch(body: impl FnOnce() -> Result) -> Result {
    body()
}

#[derive(Default)]
pub(crate) struct Files {}

impl Failure {
    pub fn within(error: Error, _: &Files) -> Self {
        error.into()
    }
}
