//! What a device can do.

use core::time::Duration;

use pi2_io::DeviceModel;

use crate::error::Error;

/// The speeds that a plan depends on: [measured](Self::probe), or written for a device that is not
/// at hand by changing the fields of [`Device::new`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Device {
    /// The cores that are at least half as fast as the fastest.
    pub big_cores: usize,
    /// The others.
    pub little_cores: usize,
    /// A little core's speed, as a share of a big one's.
    pub little_speed: f64,
    /// Bytes of weights that one big core alone multiplies in a second, from RAM.
    pub core_rate: f64,
    /// The same for all the cores together.
    pub memory_rate: f64,
    /// The fused FFN's rate over scattered bundles, as a share of those.
    pub sparse_efficiency: f64,
    /// Multiply-adds in a second, on each big core, for a batch of a few tokens.
    pub core_macs: f64,
    /// The storage.
    pub flash: DeviceModel,
    /// How far the storage overlaps the fixed cost of a read with its bytes: 1 if a read takes the
    /// longer of the two, as in [`DeviceModel`], and 0 if it takes their sum.
    pub flash_overlap: f64,
    /// What each read takes from a core.
    pub cpu_per_read: Duration,
    /// An accelerator's speed in decoding, as a multiple of the CPU's. Zero means none.
    pub accelerator_speed: f64,
}

impl Device {
    /// `cores` equal cores that stream `memory_rate` bytes a second between them. The other fields
    /// are round figures for a recent phone.
    pub fn new(cores: usize, memory_rate: f64, flash: DeviceModel) -> Self {
        Self {
            big_cores: cores,
            little_cores: 0,
            little_speed: 0.25,
            core_rate: 15e9,
            memory_rate,
            sparse_efficiency: 0.7,
            core_macs: 60e9,
            flash,
            flash_overlap: 1.0,
            cpu_per_read: Duration::from_micros(10),
            accelerator_speed: 0.0,
        }
    }

    pub(super) fn cores(&self) -> usize {
        self.big_cores.saturating_add(self.little_cores)
    }

    /// How many big cores `threads` workers are worth.
    pub(super) fn strength(&self, threads: usize) -> f64 {
        let little = threads.min(self.cores()).saturating_sub(self.big_cores);
        threads.clamp(1, self.big_cores) as f64 + little as f64 * self.little_speed
    }

    /// The seconds for which `reads` of `bytes` in all occupy the storage.
    pub(super) fn busy(&self, reads: f64, bytes: f64) -> f64 {
        let fixed = reads * self.flash.per_request.as_secs_f64();
        let moving = bytes / self.flash.bandwidth as f64;
        fixed + moving - self.flash_overlap * fixed.min(moving)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let rates = [self.core_rate, self.memory_rate, self.core_macs, self.sparse_efficiency];
        if self.big_cores == 0 {
            Err(Error::Invalid("a device needs at least one big core"))
        } else if !rates.iter().all(|rate| rate.is_normal() && *rate > 0.0) {
            Err(Error::Invalid("a device's rates must be above zero"))
        } else if self.flash.bandwidth == 0 || self.flash.queue_depth == 0 {
            Err(Error::Invalid("a device's flash needs a bandwidth and a queue"))
        } else if !(0.0..=1.0).contains(&self.flash_overlap) {
            Err(Error::Invalid("a flash's overlap must lie from 0 to 1"))
        } else if !(0.0..=1.0).contains(&self.little_speed) {
            Err(Error::Invalid("a little core's speed must lie from 0 to 1"))
        } else if !(0.0..=1e3).contains(&self.accelerator_speed) {
            Err(Error::Invalid("an accelerator's speed must lie from 0 to 1,000"))
        } else {
            Ok(())
        }
    }
}
