//! `pi2 probe --report`: whether this device gives right results, and how fast, as one block of text.
//!
//! Each line is printed as it is found, so that a crash leaves those before it. None names the
//! user, the host or a path.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pi2_io::{Backend, Region};
use pi2_kernels::Kernels;
use pi2_kernels::conformance::{self, Depth};
use pi2_sched::Pool;
use pi2_sched::plan::{Device, KernelSpeed};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tempfile::TempPath;

use super::open::Machine;
use super::{cache, child, kernels, print};
use crate::disk;
use crate::model::{Model, Options};
use crate::pack::ModelFile;
use crate::size::{CacheSize, Size};
use crate::synth::{Shape, Synth};

/// Large enough to outgrow a flash chip's own cache.
const MODEL: Shape = Shape { layers: 16, ..Shape::SMALL };
const PROMPT: u32 = 64;
const STEPS: u32 = 16;

/// `storage` is a file or a folder on the flash to measure, and `memory` what to measure with.
pub(super) fn report(storage: Option<&Path>, machine: &Machine, memory: Size) -> Result<()> {
    child::clear_up_on_signals()?;
    let mut block = Block::default();
    print("```text\n")?;
    describe_system()?;
    for set in Kernels::available() {
        print(&format!("{:<9}{:<9}", "check", set.name()))?;
        block.end(
            conformance::check(set, Depth::Quick).map(|()| "right".into()).map_err(Into::into),
        )?;
    }
    match KernelSpeed::probe(memory.0) {
        Ok(speeds) => {
            for speed in &speeds {
                line("speed", &format!("{:<9}{}", speed.kernels.name(), kernels::rates(speed)))?;
            }
            line("fastest", KernelSpeed::fastest(&speeds).name())?;
        }
        Err(error) => block.line("speed", || Err(error.into()))?,
    }
    let kernels = machine.kernels(None)?;
    line("in use", kernels.name())?;

    match write_model(storage) {
        Ok(path) => {
            let open = |io| ModelFile::simulate(&path, io, machine.simulate);
            block.line("device", || measure(open(machine.io)?, kernels, memory))?;
            let mut first = None;
            let mut try_with = |io: Backend, share: f64| {
                let (text, logits) = run(open(io)?, kernels, share)?;
                ensure!(
                    *first.get_or_insert_with(|| logits.clone()) == logits,
                    "{text}: the logits differ"
                );
                Ok(text)
            };
            line("model", &format!("synthetic, {}, sparse", Size(fs::metadata(&path)?.len())))?;
            for share in [1.0, 0.25] {
                block.line("", || try_with(machine.io, share))?;
            }
        }
        Err(error) => {
            block.line("model", || bail!("{}; name another folder", error.root_cause()))?
        }
    }
    machine.simulate.map_or(Ok(()), |flash| line("flash", &format!("simulated {flash:?}")))?;
    print("```\n")?;
    ensure!(block.failures == 0, "{} of the checks failed", block.failures);
    Ok(())
}

/// A part that fails is reported, and the others still run.
#[derive(Default)]
struct Block {
    failures: usize,
}

impl Block {
    fn line(&mut self, label: &str, find: impl FnOnce() -> Result<String>) -> Result<()> {
        print(&format!("{label:<9}"))?;
        self.end(find())
    }

    fn end(&mut self, outcome: Result<String>) -> Result<()> {
        self.failures += usize::from(outcome.is_err());
        let text = outcome.unwrap_or_else(|error| format!("FAILED: {}", error.root_cause()));
        print(&(text.replace('\n', &format!("\n{:9}", "")) + "\n"))
    }
}

fn line(label: &str, text: &str) -> Result<()> {
    print(&format!("{label:<9}{text}\n"))
}

fn describe_system() -> Result<()> {
    let parts = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system =
        System::new_with_specifics(parts.with_memory(MemoryRefreshKind::nothing().with_ram()));
    let mut brands = Vec::from_iter(system.cpus().iter().map(|cpu| cpu.brand().trim()));
    brands.dedup();
    let (name, kernel) =
        (System::long_os_version().unwrap_or_default(), System::kernel_long_version());
    line("pi2", &format!("{} for {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH))?;
    line("system", &format!("{name}, {kernel}"))?;
    let (cores, big) = (system.cpus().len(), Pool::big_cores());
    line("cpu", &format!("{}: {cores} cores, {big} of them big", brands.join(", ")))?;
    let [total, available, page] =
        [system.total_memory(), system.available_memory(), Region::page_size() as u64].map(Size);
    line("memory", &format!("{total}, {available} available, in pages of {page}"))
}

/// It goes in pi2's own folder by default, since the temporary one may be in RAM.
fn write_model(storage: Option<&Path>) -> Result<TempPath> {
    let folder = match storage {
        Some(path) if path.is_dir() => path.to_owned(),
        Some(path) => fs::canonicalize(path)?.parent().context("it has no folder")?.to_owned(),
        None => cache::home()?,
    };
    fs::create_dir_all(&folder)?;
    let path = disk::scratch(&folder)?;
    // A full disk is refused with the path, and then with a remedy for another command.
    let anonymous = |error: anyhow::Error| {
        let text = error.root_cause().to_string().replace(&*path.to_string_lossy(), "it");
        anyhow!("{}", text.split(';').next().unwrap_or_default())
    };
    Synth::new(MODEL, 0)?.write_pack(&path).map_err(anonymous)?;
    Ok(path)
}

fn measure(mut file: ModelFile, kernels: Kernels, memory: Size) -> Result<String> {
    let device = Device::probe_within(file.reader_mut(), kernels, memory.0)?;
    let (storage, flash) = (file.storage(), device.flash);
    let cache = if storage.bypasses_cache() { "past" } else { "through" };
    Ok(format!(
        "RAM at {:.1} GB/s, or {:.1} on one core\n\
         flash at {:.2} GB/s or {:.0} reads a second, each {:.0} µs late\n\
         {} reads {cache} the page cache, {} at once, each taking {:.0} µs of a core",
        device.memory_rate / 1e9,
        device.core_rate / 1e9,
        flash.bandwidth as f64 / 1e9,
        flash.per_request.as_secs_f64().recip(),
        flash.latency.as_secs_f64() * 1e6,
        storage.backend(),
        flash.queue_depth,
        device.cpu_per_read.as_secs_f64() * 1e6,
    ))
}

/// Reads a prompt and decodes, with a `share` of the FFNs cached. Also returns the last logits' bits.
fn run(file: ModelFile, kernels: Kernels, share: f64) -> Result<(String, Vec<u32>)> {
    let (cache, context) = (Some(CacheSize::Share(share)), (PROMPT + STEPS) as usize);
    let mut model = Model::load(file, Options { kernels, cache, ..Options::new(context) })?;
    let started = Instant::now();
    let mut logits = model.feed(&Vec::from_iter(0..PROMPT), None)?.to_vec();
    let (prefill, started) = (started.elapsed(), Instant::now());
    for token in PROMPT..PROMPT + STEPS {
        logits.copy_from_slice(model.feed(&[token], None)?);
    }
    let prefill = f64::from(PROMPT) / prefill.as_secs_f64();
    let decode = f64::from(STEPS) / started.elapsed().as_secs_f64();
    ensure!(logits.iter().all(|logit| logit.is_finite()), "the logits are not finite");
    let text = format!(
        "{:3.0}% cached: prefill {prefill:.1} tok/s, decode {decode:.1} tok/s",
        100.0 * share
    );
    Ok((text, logits.into_iter().map(f32::to_bits).collect()))
}
