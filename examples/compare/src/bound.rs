//! The most that a run from flash could reach on this machine and disk.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// What the results call it, in a peer's place.
pub const NAME: &str = "the bound";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bound {
    /// pi2's own speed with the whole model in memory.
    pub resident_tok_s: f64,
    pub read_bytes_s: f64,
    /// What the row lets a token read.
    pub allowed_bytes: f64,
}

impl Bound {
    pub fn tok_s(&self) -> f64 {
        self.resident_tok_s.min(self.read_bytes_s / self.allowed_bytes)
    }
}

/// The bytes a second of direct reads from all over `path`: 1 MiB each, and eight at a time.
#[cfg(target_os = "linux")]
pub fn read_rate(path: &Path) -> Result<f64> {
    use std::fs::File;
    use std::os::unix::fs::{FileExt, OpenOptionsExt};
    use std::time::Instant;

    use anyhow::{Context, ensure};

    const REQUEST: u64 = 1 << 20;
    const DEPTH: u64 = 8;
    const MOST_REQUESTS: u64 = 2048;
    let failed = || format!("cannot read {} directly", path.display());
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
    let file = file.with_context(failed)?;
    let places = file.metadata()?.len() / REQUEST;
    ensure!(places >= DEPTH, "{} is too small to time its reads", path.display());

    let (count, started) = (places.min(MOST_REQUESTS), Instant::now());
    let read = |first: u64| {
        // Mapped memory is aligned as direct reads need.
        let mut buffer = memmap2::MmapMut::map_anon(REQUEST as usize)?;
        let mut offsets = (first..count).step_by(DEPTH as usize).map(|it| it * places / count);
        offsets.try_for_each(|place| file.read_exact_at(&mut buffer, place * REQUEST))
    };
    let outcome = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..DEPTH).map(|first| scope.spawn(move || read(first))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("reading does not panic"))
    });
    outcome.with_context(failed)?;
    Ok((count * REQUEST) as f64 / started.elapsed().as_secs_f64())
}

#[cfg(not(target_os = "linux"))]
pub fn read_rate(_: &Path) -> Result<f64> {
    anyhow::bail!("the bound is measured only on Linux")
}

#[cfg(test)]
mod tests {
    use super::Bound;

    #[test]
    fn the_slower_of_memory_and_flash_sets_it() {
        let bound = Bound { resident_tok_s: 12.0, read_bytes_s: 1.6e9, allowed_bytes: 110e6 };
        assert_eq!((bound.tok_s(), Bound { allowed_bytes: 320e6, ..bound }.tok_s()), (12.0, 5.0));
    }
}
