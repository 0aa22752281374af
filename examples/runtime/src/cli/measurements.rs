//! What is remembered of a device, such that no wrong measurement lasts.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use pi2_sched::plan::Device;
use serde::{Deserialize, Serialize};

use super::device::Profile;
use crate::{disk, text};

/// Enough to outvote one that is wrong.
const KEPT: usize = 3;
/// The seconds after which the device is measured again.
const LIFETIME: u64 = 7 * 24 * 60 * 60;
/// Two measurements agree if no speed of one is more than so many times the other's.
const AGREEMENT: f64 = 1.5;

/// The latest measurements, oldest first.
#[derive(Default)]
pub(super) struct Measurements(Vec<(u64, Device)>);

/// One of them in their file.
#[derive(Serialize, Deserialize)]
struct Entry {
    /// In seconds since 1970.
    time: u64,
    profile: Profile,
}

impl Measurements {
    /// A file that is missing or damaged holds none.
    pub fn read(path: &Path) -> Self {
        let read = || {
            let entries: Vec<Entry> =
                serde_json::from_str(&text::read_from(File::open(path)?, 1 << 16)?)?;
            entries.iter().map(|it| Ok((it.time, it.profile.device()?))).collect::<Result<_>>()
        };
        Self(read().unwrap_or_default())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let entries = self.0.iter().map(|(time, it)| Entry { time: *time, profile: it.into() });
        disk::replace(path, &serde_json::to_vec_pretty(&entries.collect::<Vec<_>>())?)
    }

    pub fn add(&mut self, now: u64, device: Device) {
        self.0.push((now, device));
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    /// Whether the latest is recent, and agrees with the one before. A device that never agrees
    /// with itself is left alone after three.
    pub fn is_settled(&self, now: u64) -> bool {
        let [.., (_, before), (time, latest)] = &self.0[..] else { return false };
        let is_recent = |time: u64| now.abs_diff(time) < LIFETIME;
        let mut pairs = speeds(before).into_iter().zip(speeds(latest));
        let agree = pairs.all(|(a, b)| a.max(b) <= AGREEMENT * a.min(b));
        let recent = self.0.iter().filter(|(time, _)| is_recent(*time)).count();
        is_recent(*time) && agree || recent >= KEPT
    }

    /// The middle one of three, or the faster of two, as other work only ever slows a probe.
    pub fn device(&self) -> Option<Device> {
        let mut devices: Vec<_> = self.0.iter().map(|&(_, device)| device).collect();
        let overall = |device: &Device| speeds(device).iter().product::<f64>();
        devices.sort_by(|a, b| overall(a).total_cmp(&overall(b)));
        devices.get(devices.len() / 2).copied()
    }
}

fn speeds(device: &Device) -> [f64; 5] {
    let Device { memory_rate, sparse_efficiency, core_macs, flash, .. } = *device;
    let reads = flash.per_request.as_secs_f64().max(1e-9).recip();
    [memory_rate, memory_rate * sparse_efficiency, core_macs, flash.bandwidth as f64, reads]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use pi2_io::DeviceModel;

    use super::*;

    /// Runs a model ten times at `now`. Returns how often it measured, and the speed then used.
    fn runs(kept: &mut Measurements, now: u64, readings: &[f64]) -> (usize, f64) {
        let flash = DeviceModel::new(Duration::ZERO, Duration::from_micros(4), 1 << 30, 32);
        let mut count = 0;
        for _ in 0..10 {
            if !kept.is_settled(now) {
                kept.add(now, Device::new(2, readings[count], flash));
                count += 1;
            }
        }
        (count, kept.device().unwrap().memory_rate)
    }

    #[test]
    fn one_wrong_measurement_is_outvoted() {
        let first = |readings: &[f64]| runs(&mut Measurements::default(), 0, readings);
        assert_eq!(first(&[40.0, 41.0]), (2, 41.0));
        assert_eq!(first(&[4.0, 40.0, 41.0]), (3, 40.0));
        assert_eq!(first(&[40.0, 400.0, 41.0]), (3, 41.0));
        assert_eq!(first(&[10.0, 40.0, 20.0]), (3, 20.0));
    }

    #[test]
    fn two_that_are_wrong_alike_last_a_week() {
        let mut kept = Measurements::default();
        assert_eq!(runs(&mut kept, 0, &[4.0, 4.0]), (2, 4.0));
        assert_eq!(runs(&mut kept, LIFETIME - 1, &[]), (0, 4.0));
        assert_eq!(runs(&mut kept, LIFETIME, &[40.0, 41.0]), (2, 40.0));
        assert_eq!(runs(&mut kept, 2 * LIFETIME, &[42.0]), (1, 41.0));
    }
}
