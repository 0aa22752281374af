//! Failures with an operating system: a message for each thread, and panics that are caught.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use pi2_sched::Error;

use crate::status::{Failure, PI2_ERROR_PANIC, Result, pi2_status};

pub(crate) type Message = String;

/// Where each file begins in an engine's storage, in order.
pub(crate) type Files = Vec<(u64, PathBuf)>;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub(crate) fn message(text: &dyn Display) -> Message {
    text.to_string()
}

pub(crate) fn last_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Makes the failure's message the last error.
pub(crate) fn report(Failure(status, message): Failure) -> pi2_status {
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // A thread that is exiting has nowhere to keep it.
    let _ = MESSAGE.try_with(|last| last.replace(message));
    status
}

/// Turns a panic into a failure.
pub(crate) fn catch(body: impl FnOnce() -> Result) -> Result {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure(PI2_ERROR_PANIC, format!("pi2 panicked: {text}")))
    })
}

impl Failure {
    /// An engine's `error`, with the name of the file if it is about one.
    pub fn within(error: Error, files: &Files) -> Self {
        let offset = match error {
            Error::Io(error) => error.offset().or(Some(0).filter(|_| files.len() == 1)),
            Error::NoBanks | Error::Bank(..) => Some(0),
            _ => None,
        };
        match offset.and_then(|offset| files.iter().rfind(|it| it.0 <= offset)) {
            Some((_, path)) => Self::from(error).at(path),
            None => error.into(),
        }
    }

    /// Names the file, which the library's errors do not hold.
    pub fn at(self, path: &std::path::Path) -> Self {
        Self(self.0, format!("{}: {}", path.display(), self.1))
    }
}
