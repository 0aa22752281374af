//! The `pi2` command, while another thread keeps resizing its cache. It fails if the process grows.
//!
//! `cargo run --release --example soak -- chat MODEL --cache 50% < messages.txt`

use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pi2_runtime::cli::{self, Loaded, Loader, Opened};
use pi2_runtime::memory::Resident;
use pi2_sched::CacheControl;

/// The cache's sizes in one cycle, and how long each lasts.
const SHARES: [f64; 5] = [1.0, 0.3, 0.7, 1.0, 0.0];
const PAUSE: Duration = Duration::from_millis(500);
/// The run is reported in this many periods. In the first, the context is still filling.
const PERIODS: usize = 8;
/// A leak of a kilobyte in each of 2,000 turns would be more.
const MOST_GROWTH: u64 = 1 << 20;

/// For each cycle, the resident set while the cache is empty.
static CYCLES: Mutex<Option<Receiver<u64>>> = Mutex::new(None);

#[derive(clap::Args)]
struct Resizing {}

impl Loader for Resizing {
    fn is_accelerated(&self) -> bool {
        false
    }

    fn load(&self, model: Opened) -> Result<Loaded> {
        let mut model = model.load()?;
        let (control, (sender, receiver)) = (model.cache_control(), channel());
        *CYCLES.lock().unwrap_or_else(PoisonError::into_inner) = Some(receiver);
        thread::spawn(move || while cycle(&control).is_some_and(|it| sender.send(it).is_ok()) {});
        Ok(model)
    }
}

fn cycle(control: &CacheControl) -> Option<u64> {
    for share in SHARES {
        control.resize(share);
        thread::sleep(PAUSE);
    }
    Resident::measure().map(|it| it.now)
}

fn check() -> Result<()> {
    let cycles = CYCLES.lock().unwrap_or_else(PoisonError::into_inner).take();
    let mut cycles = Vec::from_iter(cycles.context("no model was loaded")?.try_iter());
    // The last may have ended after the model was dropped.
    cycles.pop();
    ensure!(cycles.len() >= PERIODS, "the run was too short to judge");
    let periods = cycles.chunks_exact(cycles.len() / PERIODS).take(PERIODS);
    let least = Vec::from_iter(periods.filter_map(|it| it.iter().min().copied()));
    let kib = Vec::from_iter(least.iter().map(|bytes| bytes >> 10));
    eprintln!(
        "{} resizes; KiB resident with the cache empty: {kib:?}",
        cycles.len() * SHARES.len()
    );
    let growth = least[PERIODS - 1].saturating_sub(least[1]);
    ensure!(growth <= MOST_GROWTH, "the process grew by {} KiB", growth >> 10);
    Ok(())
}

fn main() -> Result<ExitCode> {
    let status = cli::main_with::<Resizing>();
    // `pi2` runs this program again to convert and to probe.
    let is_child = std::env::args_os().nth(1).is_some_and(|it| it == "convert" || it == "probe");
    if status == ExitCode::SUCCESS && !is_child {
        check()?;
    }
    Ok(status)
}
