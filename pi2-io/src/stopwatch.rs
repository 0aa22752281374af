//! Timing a device without blaming it for our own absence.

use core::time::Duration;

/// Measures a wait for a device, leaving out the time in which nobody was waiting.
///
/// A clock runs on while the process is suspended, and so does not show how long a device has had
/// to answer. Here the interval between two readings counts for a sixteenth of the time-out at
/// most. So no one pause uses up a time-out, and yet a dead device runs out of time, however coarse
/// the clock and however rare the readings.
///
/// ```
/// use core::time::Duration;
///
/// let (mut stopwatch, timeout) = (pi2_io::Stopwatch::default(), Duration::from_secs(32));
/// let mut at = |seconds| stopwatch.read(Duration::from_secs(seconds), timeout).as_secs();
/// assert_eq!([at(100), at(101), at(9000), at(9001)], [0, 1, 3, 4]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    last: Option<Duration>,
    elapsed: Duration,
}

impl Stopwatch {
    /// The time waited since the first reading, given a [`Clock`](crate::Clock)'s time and the
    /// time-out that the result will be compared with.
    pub fn read(&mut self, now: Duration, timeout: Duration) -> Duration {
        let interval = now.saturating_sub(self.last.replace(now).unwrap_or(now));
        self.elapsed = self.elapsed.saturating_add(interval.min(Self::longest_interval(timeout)));
        self.elapsed
    }

    /// The longest interval between readings that counts in full. It is never zero.
    pub(crate) fn longest_interval(timeout: Duration) -> Duration {
        (timeout / 16).max(Duration::from_nanos(1))
    }
}
