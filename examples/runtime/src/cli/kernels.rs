//! The kernel set that a command uses when none is named.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use pi2_kernels::Kernels;
use pi2_sched::host;
use pi2_sched::plan::KernelSpeed;
use serde_json::json;

use super::{Report, cache, device, note};
use crate::size::Size;

/// A command keeps to one set, though its free memory or the saved speeds may change meanwhile.
static CHOSEN: Mutex<Option<Kernels>> = Mutex::new(None);

/// Any timing stays within `memory`.
pub(super) fn chosen(memory: Option<Size>) -> Kernels {
    let mut chosen = CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
    *chosen.get_or_insert_with(|| KernelSpeed::choose(device::spare(memory)))
}

/// Times the sets, for this and later commands.
pub(super) fn choose_again(memory: Option<Size>) -> Result<()> {
    let spare = device::spare(memory);
    if spare < KernelSpeed::LEAST_PROBE_BYTES {
        let least = Size(KernelSpeed::LEAST_PROBE_BYTES);
        note(format!("the kernels were not timed again, which takes {least} of memory"));
        return Ok(());
    }
    let (before, home) = (chosen(memory), cache::home()?);
    let speeds = KernelSpeed::probe(spare)?;
    KernelSpeed::keep(&speeds, &home)
        .with_context(|| format!("cannot keep the kernels' speeds in {}", home.display()))?;
    let now = KernelSpeed::fastest(&speeds);
    *CHOSEN.lock().unwrap_or_else(PoisonError::into_inner) = Some(now);
    if now != before {
        note(format!("{now} kernels replace {before}, so logits may change in their last bits"));
    }
    Ok(())
}

/// Shows `kernels`, and any speeds by which the default was chosen.
pub(super) fn describe(report: &mut Report, kernels: Kernels) {
    report.set("kernels", kernels.name());
    report.line("kernels", kernels.to_string());
    // With no memory to time them in, these are only the saved ones.
    let speeds = host::home().map(|home| KernelSpeed::of_this_device(&home, 0));
    let mut all = Vec::new();
    for speed @ KernelSpeed { kernels, one_token, batch } in speeds.unwrap_or_default() {
        report.line("", format!("{:<9}{}", kernels.name(), rates(&speed)));
        all.push(json!({
            "kernels": kernels.name(), "one_token_gb_s": one_token / 1e9, "batch_gmac_s": batch / 1e9,
        }));
    }
    report.set("kernel_speeds", all);
}

pub(super) fn rates(speed: &KernelSpeed) -> String {
    let [one_token, batch] = [speed.one_token, speed.batch].map(|rate| rate / 1e9);
    format!("{one_token:6.2} GB/s for one token, {batch:6.1} GMAC/s for a batch")
}
