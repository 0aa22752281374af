//! Filling the cache with whole experts, and keeping what it has learned of them.

use core::ffi::c_void;

use crate::engine::pi2_engine;
use crate::pointers::{required, slice, slice_mut};
use crate::status::{Failure, guard, pi2_status};

/// Waits for the whole experts that would otherwise be read during the first calls: all of them if
/// they fit, or else those that a restored state names.
#[unsafe(no_mangle)]
pub extern "C" fn pi2_engine_warm(engine: Option<&mut pi2_engine>) -> pi2_status {
    guard(|| {
        let it = required("engine", engine)?;
        it.engine.warm().map_err(|error| Failure::within(error, &it.files))
    })
}

/// The size of the cache's state. NULL gives zero.
#[unsafe(no_mangle)]
pub extern "C" fn pi2_engine_cache_state_bytes(engine: Option<&mut pi2_engine>) -> usize {
    engine.map_or(0, |it| it.engine.cache_state_bytes())
}

/// Writes what the cache has learned of the use of whole experts, for a later run of this model at
/// any budget. `bytes` must be `pi2_engine_cache_state_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_save_cache_state(
    engine: Option<&mut pi2_engine>,
    state: *mut c_void,
    bytes: usize,
) -> pi2_status {
    guard(|| {
        // SAFETY: the header's rules.
        let state = unsafe { slice_mut("state", state.cast::<u8>(), [1, bytes]) }?;
        Ok(required("engine", engine)?.engine.save_cache_state(state)?)
    })
}

/// Carries on from a saved state, and starts to read the experts that it expects most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_restore_cache_state(
    engine: Option<&mut pi2_engine>,
    state: *const c_void,
    bytes: usize,
) -> pi2_status {
    guard(|| {
        // SAFETY: the header's rules.
        let state = unsafe { slice("state", state.cast::<u8>(), [1, bytes]) }?;
        let it = required("engine", engine)?;
        it.engine.restore_cache_state(state).map_err(|error| Failure::within(error, &it.files))
    })
}
