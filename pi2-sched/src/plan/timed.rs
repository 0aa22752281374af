//! Timing a device's kernel sets, and remembering the result.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pi2_kernels::Kernels;

use super::KernelSpeed;
use super::bench::{Bench, TOKENS, agreed_times, pace};
use crate::error::Error;
use crate::host;
use crate::workers::Pool;

const TURN: Duration = Duration::from_millis(20);

impl KernelSpeed {
    /// The memory that timing takes at most, in bytes.
    pub const PROBE_BYTES: u64 = 128 << 20;
    /// The least for speeds that are worth keeping. With less, the processor's cache is timed, and not RAM.
    pub const LEAST_PROBE_BYTES: u64 = 32 << 20;

    /// Times every set that this processor runs, the [preferred](Kernels::detect) one first, in
    /// `memory` bytes or 2 MiB. It takes a fifth of a second for each, or twice that on a busy device.
    ///
    /// # Errors
    /// [`Error::Io`] if there is no such memory.
    pub fn probe(memory: u64) -> Result<Vec<Self>, Error> {
        // All the cores work at once, since they may share one matrix unit.
        let (sets, pool) = (Vec::from_iter(Kernels::available()), Pool::new(Pool::big_cores()));
        let bench = Bench::new(Kernels::detect(), memory.min(Self::PROBE_BYTES))?;
        let cases =
            sets.iter().flat_map(|&set| [1, TOKENS].map(|it| bench.product(set, &pool, it)));
        let mut cases = cases.collect::<Result<Vec<_>, _>>()?;
        let times = agreed_times(|| cases.iter_mut().map(|case| pace(TURN, case)).collect())?;
        let speed = |(&kernels, &[one_token, batch]): (_, &[f64; 2])| Self {
            kernels,
            one_token: one_token.recip(),
            batch: TOKENS as f64 * bench.weights_in_a_byte() / batch,
        };
        Ok(sets.iter().zip(times.as_chunks().0).map(speed).collect())
    }

    /// The [fastest](Self::fastest) kernels by the speeds [of this device](Self::of_this_device) that
    /// are kept in [`host::home`]. If they have to be timed first, that stays within `memory` bytes.
    pub fn choose(memory: u64) -> Kernels {
        let speeds = host::home().map(|home| Self::of_this_device(&home, memory));
        Self::fastest(&speeds.unwrap_or_default())
    }

    /// The speeds to [choose](Self::fastest) by: those that are kept below `home`, such as
    /// [`host::home`]. Sets round differently, so a choice is made once, and a device gives the same
    /// bits from run to run.
    ///
    /// If none are kept and the processor has SME, which may be faster or slower than the cores'
    /// own units, they are [measured](Self::probe) now. There are none if it has not, if `memory` is
    /// [too little](Self::LEAST_PROBE_BYTES), or if they cannot be kept.
    pub fn of_this_device(home: &Path, memory: u64) -> Vec<Self> {
        let is_in_doubt = memory >= Self::LEAST_PROBE_BYTES && Kernels::named("sme").is_ok();
        let measured = || {
            fs::create_dir_all(path(home).parent()?).ok()?;
            let speeds = Self::probe(memory).ok()?;
            // Another process may have begun to use its own meanwhile.
            read(home).or_else(|| Self::keep(&speeds, home).ok().and_then(|()| read(home)))
        };
        read(home).or_else(|| is_in_doubt.then(measured)?).unwrap_or_default()
    }

    /// Keeps `speeds` below `home`, in place of any others.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn keep(speeds: &[Self], home: &Path) -> std::io::Result<()> {
        let mut text = String::new();
        for Self { kernels, one_token, batch } in speeds {
            let _ = writeln!(text, "{} {one_token} {batch}", kernels.name());
        }
        host::replace(&path(home), &[text.as_bytes()])
    }
}

/// Machines that share a folder may have different processors.
fn path(home: &Path) -> PathBuf {
    let sets = Vec::from_iter(Kernels::available().map(Kernels::name));
    home.join("kernels").join(sets.join("-"))
}

/// A file that is damaged holds nothing.
fn read(home: &Path) -> Option<Vec<KernelSpeed>> {
    let speed = |line: &str| {
        let [name, one_token, batch] = Vec::from_iter(line.split_whitespace()).try_into().ok()?;
        let rate = |text: &str| text.parse().ok().filter(|&it: &f64| it.is_normal() && it > 0.0);
        Some(KernelSpeed {
            kernels: name.parse().ok()?,
            one_token: rate(one_token)?,
            batch: rate(batch)?,
        })
    };
    let speeds: Vec<_> =
        fs::read_to_string(path(home)).ok()?.lines().map(speed).collect::<Option<_>>()?;
    speeds.iter().map(|it| it.kernels).eq(Kernels::available()).then_some(speeds)
}
