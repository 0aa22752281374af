//! Reading again what fails its checksum.

use crate::Error;

/// How often bytes that fail their checksum are read, since the fault may be the transfer's.
const ATTEMPTS: usize = 3;

/// Repeats `read` while it finds the wrong bytes, a few times.
pub(super) fn retry<T>(mut read: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..ATTEMPTS {
        match read() {
            Err(Error::Checksum(_) | Error::NotAPack) => {}
            result => return result,
        }
    }
    read()
}

/// Runs `scan` from `*next` until it succeeds. It advances `*next` past whatever it has verified,
/// so each item gets its own attempts, and a glitch does not restart a long scan.
pub(super) fn resume(mut scan: impl FnMut(&mut usize) -> Result<(), Error>) -> Result<(), Error> {
    let (mut next, mut failures) = (0, 0);
    loop {
        let before = next;
        let result = scan(&mut next);
        failures = if next == before { failures + 1 } else { 1 };
        if !matches!(result, Err(Error::Checksum(_))) || failures == ATTEMPTS {
            return result;
        }
    }
}
