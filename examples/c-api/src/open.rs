//! Opening an engine that takes its memory and its clock from the operating system.

use std::ffi::c_char;

use pi2_sched::io::{Backend, FileStorage, Pack, Reader, Region, bookkeeping_bytes};
use pi2_sched::{Config, Engine, Error, LayerId, Route};

use crate::engine::{Inner, pi2_config, pi2_engine};
use crate::hosted::Files;
use crate::memory::Array;
use crate::pointers::{self, create, required, text};
use crate::status::{Failure, Result, pi2_status};
use crate::storage::{AnyStorage, pi2_storage};
use crate::system::pi2_system;

type AnyReader = Reader<AnyStorage, pi2_system>;

impl pi2_config {
    /// # Safety
    /// `io` is as described.
    pub(crate) unsafe fn backend(&self) -> Result<Backend> {
        // SAFETY: the caller's promise.
        Ok(unsafe { text("io", self.io) }?.map_or(Ok(Backend::Auto), str::parse)?)
    }
}

/// A reader with buffers enough to find out how large they should be.
fn first_reader(storage: AnyStorage) -> Result<AnyReader> {
    let alignment = storage.limits().alignment;
    let bytes = (1 << 20).max(2 * alignment);
    let bookkeeping = Region::map(bookkeeping_bytes(bytes, alignment))?;
    Ok(Reader::new(storage, pi2_system::HOSTED, Region::map(bytes)?, bookkeeping)?)
}

fn load_pack(reader: AnyReader, config: &Config) -> std::result::Result<Inner, Error> {
    Engine::load(Pack::open(reader)?, config)
}

impl pi2_engine {
    /// # Safety
    /// The configuration's pointers are as described.
    pub(crate) unsafe fn load(
        storage: AnyStorage,
        files: Files,
        given: &pi2_config,
        open: impl FnOnce(AnyReader, &Config) -> std::result::Result<Inner, Error>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (config, threads) = unsafe { (given.get()?, given.threads(pi2_system::HOSTED)?) };
        let config = if given.memory > 0 { config.memory(given.memory) } else { config };
        let engine = open(first_reader(storage)?, &config);
        let engine = engine.map_err(|error| Failure::within(error, &files))?;
        let layers = (0..engine.layers()).filter_map(|layer| engine.layer(LayerId(layer)));
        let most = engine.max_batch().saturating_mul(layers.map(|it| it.banks).max().unwrap_or(1));
        let routes = Array::on_heap(most, Route::default())?;
        Ok(Self { engine, threads, files, routes, lists: Array::on_heap(most, &[][..])? })
    }
}

/// Opens the pack at the UTF-8 `path`, loads its predictors and fills the cache. Whole experts
/// are not waited for; see `pi2_engine_warm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_open(
    path: *const c_char,
    config: Option<&pi2_config>,
    out: *mut *mut pi2_engine,
) -> pi2_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let (path, config) = (pointers::path(path)?, required("config", config)?);
            let file = FileStorage::open(path, config.backend()?)
                .map_err(|it| Failure::from(it).at(path))?;
            pi2_engine::load(Box::new(file), vec![(0, path.into())], config, load_pack)
        })
    }
}

/// The same for a pack at the start of the caller's own storage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_open_storage(
    storage: Option<&pi2_storage>,
    config: Option<&pi2_config>,
    out: *mut *mut pi2_engine,
) -> pi2_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let storage = required("storage", storage)?.checked()?;
            pi2_engine::load(storage, Files::new(), required("config", config)?, load_pack)
        })
    }
}
