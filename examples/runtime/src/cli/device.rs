//! Device profiles: measured and remembered, or written by hand.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use pi2_io::{Backend, DeviceModel};
use pi2_kernels::Kernels;
use pi2_sched::Pool;
use pi2_sched::plan::Device;
use serde::{Deserialize, Serialize};

use super::cache::home;
use super::measurements::Measurements;
use super::{child, diagnose, note};
use crate::checkpoint::gguf;
use crate::memory::held;
use crate::model::Budget;
use crate::pack::{self, ModelFile, Reader, Simulation};
use crate::size::Size;
use crate::text;

/// A [`Device`] as its file has it. A GB is 10⁹ bytes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Profile {
    big_cores: usize,
    little_cores: Option<usize>,
    little_speed: Option<f64>,
    memory_gb_s: f64,
    core_gb_s: Option<f64>,
    core_gmac_s: Option<f64>,
    sparse_efficiency: Option<f64>,
    flash_gb_s: f64,
    flash_reads_s: f64,
    flash_latency_us: f64,
    flash_queue_depth: usize,
    flash_overlap: Option<f64>,
    cpu_per_read_us: Option<f64>,
    accelerator_speed: Option<f64>,
}

impl From<&Device> for Profile {
    fn from(device: &Device) -> Self {
        let flash = device.flash;
        Self {
            big_cores: device.big_cores,
            little_cores: Some(device.little_cores),
            little_speed: Some(device.little_speed),
            memory_gb_s: device.memory_rate / 1e9,
            core_gb_s: Some(device.core_rate / 1e9),
            core_gmac_s: Some(device.core_macs / 1e9),
            sparse_efficiency: Some(device.sparse_efficiency),
            flash_gb_s: flash.bandwidth as f64 / 1e9,
            flash_reads_s: flash.per_request.as_secs_f64().max(1e-9).recip().round(),
            flash_latency_us: flash.latency.as_secs_f64() * 1e6,
            flash_queue_depth: flash.queue_depth,
            flash_overlap: Some(device.flash_overlap),
            cpu_per_read_us: Some(device.cpu_per_read.as_secs_f64() * 1e6),
            accelerator_speed: Some(device.accelerator_speed),
        }
    }
}

impl Profile {
    pub fn device(&self) -> Result<Device> {
        let seconds = |seconds: f64, name: &str| {
            let time = Duration::try_from_secs_f64(seconds).ok();
            time.with_context(|| format!("{name} is out of range"))
        };
        let flash = DeviceModel::new(
            seconds(self.flash_latency_us / 1e6, "flash_latency_us")?,
            seconds(self.flash_reads_s.recip(), "flash_reads_s")?,
            (self.flash_gb_s * 1e9) as u64,
            self.flash_queue_depth,
        );
        let mut it = Device::new(self.big_cores, self.memory_gb_s * 1e9, flash);
        it.little_cores = self.little_cores.unwrap_or(it.little_cores);
        it.little_speed = self.little_speed.unwrap_or(it.little_speed);
        it.core_rate = self.core_gb_s.map_or(it.core_rate, |rate| rate * 1e9);
        it.core_macs = self.core_gmac_s.map_or(it.core_macs, |rate| rate * 1e9);
        it.sparse_efficiency = self.sparse_efficiency.unwrap_or(it.sparse_efficiency);
        it.flash_overlap = self.flash_overlap.unwrap_or(it.flash_overlap);
        it.accelerator_speed = self.accelerator_speed.unwrap_or(it.accelerator_speed);
        if let Some(time) = self.cpu_per_read_us {
            it.cpu_per_read = seconds(time / 1e6, "cpu_per_read_us")?;
        }
        ensure!(it.big_cores.max(it.little_cores) <= 1024, "a device has at most 1,024 cores");
        Ok(it)
    }
}

/// Reads a profile.
pub(super) fn read(path: &Path) -> Result<Device> {
    let read = || {
        let text = text::read_from(File::open(path)?, 1 << 16)?;
        serde_json::from_str::<Profile>(&text)?.device()
    };
    read().with_context(|| format!("cannot read the device profile {}", path.display()))
}

/// A file to measure with, its size, and what reads it.
pub(super) type Place<'a> = (&'a Path, u64, Backend);

/// What a measurement depends on.
pub(super) struct Setting<'a> {
    pub path: &'a Path,
    pub size: u64,
    pub backend: Backend,
    pub kernels: Kernels,
    pub simulation: Option<Simulation>,
    /// `--memory`.
    pub memory: Option<Size>,
}

/// What a measurement may take of `memory`. A child is taken to need as much for itself as this process.
pub(super) fn spare(memory: Option<Size>) -> u64 {
    Budget::room(memory).saturating_sub(held())
}

/// A smaller pack may sit in the storage's own cache, so it says little about larger ones.
const SMALLEST_MEASURED: u64 = 128 << 20;

impl Setting<'_> {
    /// This machine's profile. It is measured now if `again`, or if what is remembered is in doubt.
    pub fn device(&self, again: bool) -> Result<Device> {
        let memory = self.buffers();
        let (path, now) = (self.path(memory)?, UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let mut kept = if again { Measurements::default() } else { Measurements::read(&path) };
        let is_small = self.size < SMALLEST_MEASURED;
        if let Some(device) = kept.device().filter(|_| is_small || kept.is_settled(now)) {
            return Ok(device);
        }
        if is_small {
            note(
                "measuring this device for this run alone, as the model is too small to measure it well",
            );
            return self.measure(memory);
        }
        note("measuring this device for this and later runs");
        kept.add(now, self.measure(memory)?);
        if let Err(error) = kept.save(&path) {
            note(format!("warning: cannot keep {}: {error}", path.display()));
        }
        kept.device().context("the device was not measured")
    }

    /// What earlier commands measured, if they did.
    pub fn remembered(&self) -> Option<Device> {
        Measurements::read(&self.path(self.buffers()).ok()?).device()
    }

    /// The memory to measure with.
    fn buffers(&self) -> u64 {
        1 << spare(self.memory).clamp(1 << 20, Device::PROBE_BYTES).ilog2()
    }

    fn measure(&self, memory: u64) -> Result<Device> {
        let backend = self.backend;
        // In another process, so that all of its memory is given back.
        let output = child::run(|child| {
            child.args(["probe", "--io", backend.name(), "--kernels", self.kernels.name()]);
            child.args(self.simulated().iter().flat_map(|name| ["--simulate", name]));
            child.args(["--buffers", &memory.to_string(), "--"]).arg(self.path)
        })?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.trim().trim_start_matches("error: ");
        ensure!(output.status.success(), "cannot measure this device: {complaint}");
        serde_json::from_slice::<Profile>(&output.stdout)?.device()
    }

    fn simulated(&self) -> Option<String> {
        Some(self.simulation?.to_possible_value()?.get_name().to_owned())
    }

    fn path(&self, memory: u64) -> Result<PathBuf> {
        #[cfg(unix)]
        let disk = std::os::unix::fs::MetadataExt::dev(&std::fs::metadata(self.path)?);
        #[cfg(not(unix))]
        let disk = 0;
        let (kernels, backend) = (self.kernels.name(), self.backend);
        let (cores, flash) = (Pool::big_cores(), self.simulated().unwrap_or_else(|| "disk".into()));
        let name = format!("{kernels}-{cores}-{backend}-{flash}-{disk:x}-{}m.json", memory >> 20);
        Ok(home()?.join("devices").join(name))
    }
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// A pack or a quantised GGUF file, the larger the better, on the storage to measure
    #[arg(required_unless_present = "report")]
    pack: Option<PathBuf>,
    /// Check and time the kernels, the flash and a synthetic model, for a bug report. It needs no
    /// pack: any file or folder says which storage to use [default: pi2's own folder]
    #[arg(long)]
    report: bool,
    /// Memory to measure with; less than a few times the processor's cache overrates RAM
    #[arg(long, value_name = "SIZE", default_value = "256M")]
    buffers: Size,
    #[command(flatten)]
    machine: super::open::Machine,
}

/// `pi2 probe`.
pub(super) fn probe(args: &Args) -> Result<()> {
    let machine = &args.machine;
    let Some(path) = args.pack.as_ref().filter(|_| !args.report) else {
        return diagnose::report(args.pack.as_deref(), machine, args.buffers);
    };
    let probe = |reader: &mut Reader| {
        anyhow::Ok(Device::probe_within(reader, machine.kernels(None)?, args.buffers.0)?)
    };
    // A pack need not hold a whole model.
    let device = if gguf::is_file(path) {
        probe(ModelFile::simulate(path, machine.io, machine.simulate)?.reader_mut())?
    } else {
        let pack = pack::open(path, machine.io, machine.simulate);
        probe(pack.with_context(|| path.display().to_string())?.reader_mut())?
    };
    super::print(&(serde_json::to_string_pretty(&Profile::from(&device))? + "\n"))
}
