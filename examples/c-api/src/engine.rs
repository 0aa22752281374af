//! Running FFN layers from flash.

use core::ffi::c_char;

use pi2_sched::{Call, Config, Engine, Error, LayerId, Path, Route, Selection, Workers};

use crate::memory::Array;
use crate::platform::Files;
use crate::pointers::{free_anywhere, optional, put, required, slice, slice_mut, text};
use crate::status::{Failure, Result, guard, pi2_status};
use crate::storage::AnyStorage;
use crate::system::pi2_system;
use crate::workers::{Threads, pi2_workers};

pub(crate) type Inner = Engine<AnyStorage, pi2_system>;

/// Choose from the batch and the pack.
pub const PI2_PATH_AUTO: u32 = 0;
/// Every neuron by GEMM, streaming what is not resident in large reads.
pub const PI2_PATH_PREFILL: u32 = 1;
/// The selected neurons, reading only those that the cache lacks.
pub const PI2_PATH_DECODE: u32 = 2;

/// As `cache_bytes` of a configuration: keep no weights in RAM.
pub const PI2_CACHE_NONE: u64 = 1;

/// How an engine is set up. Only `kernels` and `exact` can change a result.
#[repr(C)]
pub struct pi2_config {
    /// The most bytes for predictors, scratch, read buffers and cache, or zero for nine tenths of the
    /// free memory, within any container's limit. `pi2_engine_init` ignores it, and uses what it is given.
    pub memory: u64,
    /// The bytes of weights to keep in RAM, zero for as many as fit, or `PI2_CACHE_NONE`. If `memory` is
    /// zero, a size that does not fit is reduced.
    pub cache_bytes: u64,
    /// The most tokens in one call, or zero for 128.
    pub max_batch: usize,
    /// Whether to leave the predictors unloaded, and so select every neuron.
    pub exact: bool,
    /// The name of a kernel set, or NULL for the fastest.
    pub kernels: *const c_char,
    /// For a file: "uring", "aio", "direct", "buffered", or NULL for the first that works.
    pub io: *const c_char,
    /// The size of the engine's own pool, with the calling thread, or zero to suit the processor.
    /// Without an operating system there is no pool, and the calling thread works alone.
    pub threads: usize,
    /// Threads to use in place of that pool, or NULL.
    pub workers: *const pi2_workers,
}

/// Sends one token of a call through one expert.
#[repr(C)]
pub struct pi2_route {
    /// The token's position in the call.
    pub token: u32,
    /// The bank's position in its layer.
    pub expert: u32,
    /// What the expert's output is multiplied by.
    pub weight: f32,
}

/// Neurons, numbered as the weights had them.
#[repr(C)]
pub struct pi2_neurons {
    /// `count` numbers.
    pub numbers: *const u32,
    /// How many there are.
    pub count: usize,
}

/// One layer's FFN for a batch of tokens.
#[repr(C)]
pub struct pi2_call {
    /// Counted from zero.
    pub layer: u32,
    /// `tokens * width` values, one token after another.
    pub input: *const f32,
    /// How many tokens there are.
    pub tokens: usize,
    /// Activations in a token, which must be the layer's width.
    pub width: usize,
    /// `route_count` routes in any order, or NULL for a layer of one bank.
    pub routes: *const pi2_route,
    /// How many routes there are.
    pub route_count: usize,
    /// A list for each route, or for each token if there are no routes. NULL asks the predictor.
    pub selection: *const pi2_neurons,
    /// What the predictor reads in place of `input`, or NULL.
    pub predictor_input: *const f32,
    /// PI2_PATH_AUTO or one of its siblings. The two paths round differently.
    pub path: u32,
}

/// What an engine holds.
#[repr(C)]
pub struct pi2_info {
    /// One more than the highest layer.
    pub layers: u32,
    /// All their weights, resident or not.
    pub ffn_bytes: u64,
    /// The weights that the cache holds.
    pub cache_bytes: u64,
    /// All the engine's memory.
    pub total_bytes: u64,
    /// The smallest `memory` that works with the rest of its configuration.
    pub min_bytes: u64,
}

/// The shape of a layer.
#[repr(C)]
pub struct pi2_layer_shape {
    /// Its experts, or 1 if it is dense.
    pub banks: usize,
    /// Activations in a token.
    pub width: usize,
    /// The neurons of its first bank.
    pub neurons: usize,
}

/// What an engine has done.
#[repr(C)]
pub struct pi2_stats {
    /// Neurons that could have been computed, counted for each token.
    pub neurons: u64,
    /// Those that were selected.
    pub selected: u64,
    /// Neurons whose weights were in RAM. A batch counts each once.
    pub hits: u64,
    /// Neurons whose weights had to be read.
    pub misses: u64,
    /// Neurons that `pi2_engine_prefetch` asked for.
    pub prefetched: u64,
    /// Those that a call then needed.
    pub prefetch_hits: u64,
    /// Requests made of the device.
    pub reads: u64,
    /// The bytes that they asked for.
    pub flash_bytes: u64,
    /// Seconds spent selecting neurons.
    pub predict_seconds: f64,
    /// Seconds with nothing to do but wait for reads.
    pub io_wait_seconds: f64,
}

/// Runs the FFN layers of a pack, or of other files in place. Once it is open, calls that succeed do not allocate.
pub struct pi2_engine {
    pub(crate) engine: Inner,
    pub(crate) threads: Threads,
    pub(crate) files: Files,
    /// Room for a call's arguments in Rust's layout: one of each for every token and expert.
    pub(crate) routes: Array<Route>,
    pub(crate) lists: Array<&'static [u32]>,
}

impl pi2_config {
    pub(crate) fn max_batch(&self) -> usize {
        if self.max_batch == 0 { Config::DEFAULT_MAX_BATCH } else { self.max_batch }
    }

    /// All but the budget and the threads.
    ///
    /// # Safety
    /// `kernels` is as described.
    pub(crate) unsafe fn get(&self) -> Result<Config> {
        // SAFETY: the caller's promise.
        let kernels = crate::kernels::named(unsafe { text("kernels", self.kernels) }?)?;
        let config =
            Config::default().kernels(kernels).predictors(!self.exact).max_batch(self.max_batch());
        Ok(match self.cache_bytes {
            0 => config,
            PI2_CACHE_NONE => config.cache_bytes(0),
            bytes => config.cache_bytes(bytes),
        })
    }

    /// # Safety
    /// `workers` is as described.
    pub(crate) unsafe fn threads(&self, system: pi2_system) -> Result<Threads> {
        // SAFETY: the caller's promise.
        Threads::new(unsafe { self.workers.as_ref() }, self.threads, system)
    }
}

impl pi2_engine {
    /// Gives `action` the Rust form of `call`.
    ///
    /// # Safety
    /// The call's pointers are as described.
    unsafe fn with_call(
        &mut self,
        call: &pi2_call,
        action: impl FnOnce(&mut Inner, Call, &dyn Workers) -> core::result::Result<(), Error>,
    ) -> Result {
        let (layer, shape) = (LayerId(call.layer), [call.tokens, call.width]);
        let width = self.engine.layer(layer).ok_or(Error::NoSuchLayer(layer))?.width;
        if call.width != width {
            return Err(Failure::argument(format_args!("`width` must be the layer's, {width}")));
        }
        let path = match call.path {
            PI2_PATH_AUTO => None,
            PI2_PATH_PREFILL => Some(Path::Prefill),
            PI2_PATH_DECODE => Some(Path::Decode),
            _ => return Err(Failure::argument("`path` must be PI2_PATH_AUTO or a sibling")),
        };
        let lists = if call.routes.is_null() { call.tokens } else { call.route_count };
        // SAFETY: the caller's promise.
        let (input, predictor_input, routes, selection) = unsafe {
            (
                slice("input", call.input, shape)?,
                optional("predictor_input", call.predictor_input, shape)?,
                slice("routes", call.routes, [1, call.route_count])?,
                optional("selection", call.selection, [1, lists])?,
            )
        };

        let lists = selection.map_or(0, <[_]>::len);
        if routes.len().max(lists) > self.routes.len() {
            let limit = self.engine.max_batch();
            return Err(match call.tokens > limit {
                true => Error::Batch { tokens: call.tokens, limit }.into(),
                false => Failure::argument("there are more routes than pairs of token and expert"),
            });
        }
        for (to, &pi2_route { token, expert, weight }) in self.routes.iter_mut().zip(routes) {
            *to = Route { token, expert, weight };
        }
        let mut given = self.lists.iter_mut().zip(selection.unwrap_or_default());
        let outcome = given.try_for_each(|(to, list)| {
            // SAFETY: the caller's promise. The lists are cleared before it ends.
            unsafe { slice("numbers", list.numbers, [1, list.count]) }.map(|it| *to = it)
        });
        let selection = match (selection, predictor_input) {
            (Some(_), _) => Selection::Given(&self.lists[..lists]),
            (None, Some(input)) => Selection::PredictedFrom(input),
            (None, None) => Selection::Predicted,
        };
        let mut rust = Call::new(layer, input).select(selection).path(path);
        if !call.routes.is_null() {
            rust = rust.routes(&self.routes[..routes.len()]);
        }
        let outcome = outcome.and_then(|()| {
            action(&mut self.engine, rust, self.threads.get())
                .map_err(|error| Failure::within(error, &self.files))
        });
        self.lists[..lists].fill(&[]);
        outcome
    }
}

/// Computes a call into `out`, which is as long as its input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_run(
    engine: Option<&mut pi2_engine>,
    call: Option<&pi2_call>,
    out: *mut f32,
) -> pi2_status {
    guard(|| {
        let (engine, call) = (required("engine", engine)?, required("call", call)?);
        // SAFETY: the header's rules.
        unsafe {
            let out = slice_mut("out", out, [call.tokens, call.width])?;
            engine.with_call(call, |engine, call, workers| engine.run(call, out, workers))
        }
    })
}

/// Starts reading what a call would miss on the decode path, given a guess at its input or its
/// routes. It replaces any earlier prefetch, and never changes a result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_prefetch(
    engine: Option<&mut pi2_engine>,
    call: Option<&pi2_call>,
) -> pi2_status {
    guard(|| {
        let (engine, call) = (required("engine", engine)?, required("call", call)?);
        // SAFETY: the header's rules.
        unsafe { engine.with_call(call, |engine, call, workers| engine.prefetch(call, workers)) }
    })
}

/// Keeps prefetches flowing during long work between layers, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn pi2_engine_pump(engine: Option<&mut pi2_engine>) -> pi2_status {
    guard(|| required("engine", engine).map(|it| it.engine.pump()))
}

/// Describes the engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_info(
    engine: Option<&mut pi2_engine>,
    out: *mut pi2_info,
) -> pi2_status {
    guard(|| {
        let engine = &required("engine", engine)?.engine;
        let footprint = engine.footprint();
        let info = pi2_info {
            layers: engine.layers(),
            ffn_bytes: footprint.ffn_bytes(),
            cache_bytes: footprint.cache_bytes(),
            total_bytes: footprint.total_bytes(),
            min_bytes: footprint.min_bytes(),
        };
        // SAFETY: the header's rules.
        unsafe { put(out, info) }
    })
}

/// Gives the shape of a layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_layer(
    engine: Option<&mut pi2_engine>,
    layer: u32,
    out: *mut pi2_layer_shape,
) -> pi2_status {
    guard(|| {
        let (engine, layer) = (&required("engine", engine)?.engine, LayerId(layer));
        let it = engine.layer(layer).ok_or(Error::NoSuchLayer(layer))?;
        // SAFETY: the header's rules.
        unsafe {
            put(out, pi2_layer_shape { banks: it.banks, width: it.width, neurons: it.neurons })
        }
    })
}

/// Reports what the engine has done since it was opened, or since the last report with `reset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_stats(
    engine: Option<&mut pi2_engine>,
    reset: bool,
    out: *mut pi2_stats,
) -> pi2_status {
    guard(|| {
        let engine = &mut required("engine", engine)?.engine;
        let stats = if reset { engine.take_stats() } else { engine.stats() };
        let stats = pi2_stats {
            neurons: stats.neurons,
            selected: stats.selected,
            hits: stats.hits,
            misses: stats.misses,
            prefetched: stats.prefetched,
            prefetch_hits: stats.prefetch_hits,
            reads: stats.reads,
            flash_bytes: stats.flash_bytes,
            predict_seconds: stats.predict_time.as_secs_f64(),
            io_wait_seconds: stats.io_wait.as_secs_f64(),
        };
        // SAFETY: the header's rules.
        unsafe { put(out, stats) }
    })
}

/// Frees the handle, which may be NULL. It waits up to two seconds for reads in flight, and leaks
/// the buffers of any that remain. Memory given to `pi2_engine_init` is then the caller's again, but for
/// the buffers of reads that the device has still not finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_free(engine: *mut pi2_engine) {
    // SAFETY: the header's rules.
    unsafe { free_anywhere(engine, |it| it.routes.is_on_heap()) };
}
