//! Shares `PI2_MEMORY` between the models of the process.

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use anyhow::{Result, anyhow, ensure};
use pi2_sched::host::{self, Size};

use crate::guarded;
use crate::model::Model;

/// For what llama.cpp has yet to touch, such as the buffers of a long prompt.
const HEADROOM: u64 = 512 << 20;

/// A model's lock is never taken while this is held.
static SHARED: Mutex<Shared> = Mutex::new(Shared { models: Vec::new(), total: None });

struct Shared {
    models: Vec<Arc<Model>>,
    /// Decided when the first of these models computes, so that llama.cpp has taken its part.
    total: Option<u64>,
}

fn shared() -> MutexGuard<'static, Shared> {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn limit() -> Result<Option<u64>> {
    let text = std::env::var_os("PI2_MEMORY").filter(|it| !it.is_empty());
    let size = text.map(|it| it.to_string_lossy().parse::<Size>()).transpose();
    Ok(size.map_err(|error| anyhow!("PI2_MEMORY: {error}"))?.map(|size| size.0))
}

/// Adds a model, unless the budget is too small for it and the others.
pub fn admit(model: Model) -> Result<Arc<Model>> {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the C library also runs the function if this library is unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });

    let (model, mut shared) = (Arc::new(model), shared());
    let least = shared.models.iter().chain([&model]).map(|it| it.least_bytes).sum::<u64>();
    let rounded = least.div_ceil(1 << 20);
    let is_enough = limit()?.is_none_or(|limit| limit >= least);
    ensure!(is_enough, "PI2_MEMORY is too small: it must be at least {rounded}M");
    let others = shared.models.clone();
    shared.models.push(model.clone());
    drop(shared);
    share_again(&others);
    Ok(model)
}

pub fn release(model: &Arc<Model>) {
    model.lock().finish();
    let mut shared = shared();
    shared.models.retain(|it| !Arc::ptr_eq(it, model));
    let others = shared.models.clone();
    drop(shared);
    share_again(&others);
}

/// Each model opens its engine again when it next computes, with its new share.
fn share_again(models: &[Arc<Model>]) {
    models.iter().for_each(|model| model.lock().close());
    shared().total = None;
}

/// What `model` may hold: its least, and a part of the rest by the size of its experts. llama.cpp
/// needs `mapped` bytes of what looks available.
pub fn share(model: &Model, mapped: u64) -> Result<u64> {
    let mut shared = shared();
    let total = shared
        .total
        .or(limit()?)
        .unwrap_or_else(|| host::default_budget().unwrap_or(0).saturating_sub(mapped + HEADROOM));
    shared.total = Some(total);
    let sum = |of: fn(&Model) -> u64| shared.models.iter().map(|it| of(it)).sum::<u64>();
    let spare = u128::from(total.saturating_sub(sum(|it| it.least_bytes)));
    let part = spare * u128::from(model.bytes) / u128::from(sum(|it| it.bytes).max(1));
    Ok(model.least_bytes + part as u64)
}

/// For a program that ends without freeing its models. One that is computing is passed over.
extern "C" fn at_exit() {
    guarded(|| {
        let models = SHARED.try_lock().map(|it| it.models.clone()).unwrap_or_default();
        models.iter().filter_map(|model| model.try_lock()).for_each(|mut it| it.finish());
        Ok(())
    });
}
