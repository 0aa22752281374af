//! Setting an engine up in the caller's memory, and finding out how much that takes.

use pi2_sched::io::{Pack, Reader, Region, Storage, bookkeeping_bytes};
use pi2_sched::{BankId, BankInfo, Config, Engine, Footprint, Route};

use crate::engine::{pi2_config, pi2_engine};
use crate::memory::{Memory, room};
use crate::platform::Files;
use crate::pointers::{create_with, put, required};
use crate::status::{Failure, Result, guard, pi2_status};
use crate::storage::pi2_storage;
use crate::system::pi2_system;

/// The reader starts its buffers on a cache line of this size, and hands them out in blocks of at least
/// this one.
const LINE: usize = 128;
const BLOCK: usize = 512;

/// The least memory that `pi2_engine_init` needs. Both sizes allow for any alignment.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pi2_sizes {
    /// For `buffers`.
    pub buffer_bytes: u64,
    /// For `arena`, beside buffers of that size, or of the size given if that is larger. It includes a
    /// cache only if the configuration gives that a size.
    pub arena_bytes: u64,
}

/// The arguments that both functions take.
struct Request<'a> {
    storage: pi2_storage,
    system: pi2_system,
    given: &'a pi2_config,
    config: Config,
    /// Of the storage, or none if it is mapped.
    alignment: Option<usize>,
}

impl<'a> Request<'a> {
    /// # Safety
    /// The arguments' pointers are as described, for as long as anything made from them is used.
    unsafe fn new(
        storage: Option<&pi2_storage>,
        system: Option<&pi2_system>,
        given: Option<&'a pi2_config>,
    ) -> Result<Self> {
        let (storage, system) = (*required("storage", storage)?, *required("system", system)?);
        let given = required("config", given)?;
        required("now", system.now)?;
        // SAFETY: the caller's promise.
        let (checked, config) = unsafe { (storage.checked()?, given.get()?) };
        let alignment = checked.lend().is_none().then_some(storage.alignment);
        // Reading across wider gaps would need larger buffers. The caller's memory is the only limit.
        let config = config.merge_gap(BLOCK as u32).memory(u64::MAX);
        Ok(Self { storage, system, given, config, alignment })
    }

    /// The bytes of buffers that give the reader a capacity of `bytes`.
    fn buffers_for(&self, bytes: u64) -> u64 {
        self.alignment
            .map_or(0, |it| bytes.next_multiple_of(it.max(BLOCK) as u64) + it.max(LINE) as u64 - 1)
    }

    fn bookkeeping_for(&self, buffers: u64) -> usize {
        let buffers = usize::try_from(buffers).unwrap_or(usize::MAX);
        self.alignment.map_or(0, |alignment| bookkeeping_bytes(buffers, alignment))
    }

    /// Opens the pack through the first `bytes` of the buffers.
    ///
    /// # Safety
    /// No other pack from this request is open.
    unsafe fn open(
        &self,
        bytes: usize,
        bookkeeping: Region,
    ) -> Result<Pack<crate::storage::AnyStorage, pi2_system>> {
        let pi2_system { buffers, buffer_bytes, .. } = self.system;
        // SAFETY: the promises made here and to `new`.
        let (storage, mut buffers) = unsafe {
            (
                self.storage.checked()?,
                Memory::new("`buffers`", buffers, buffer_bytes, bytes as u64)?,
            )
        };
        Ok(Pack::open(Reader::new(storage, self.system, buffers.region(bytes), bookkeeping)?)?)
    }

    /// Reads the pack's description through one block of the buffers. Returns the sizes, and the most
    /// routes in a call. Its frame is gone before the engine's larger ones are made.
    #[inline(never)]
    fn measure(&self) -> Result<(pi2_sizes, usize)> {
        const BOOKKEEPING: usize = bookkeeping_bytes(2 * BLOCK, BLOCK);
        let mut bookkeeping = [0u8; BOOKKEEPING];
        // SAFETY: only the reader uses the bookkeeping, and it is dropped first. It is the only one, since
        // `pi2_engine_init` measures before it opens.
        let mut pack = unsafe {
            let bookkeeping = Memory::new("", bookkeeping.as_mut_ptr().cast(), BOOKKEEPING, 0)?;
            self.open(self.buffers_for(1) as usize, bookkeeping.rest())?
        };
        let least =
            if self.given.cache_bytes == 0 { self.config.cache_bytes(0) } else { self.config };
        let footprint = Footprint::of(&mut pack, &least)?;

        let (mut layer, mut experts, mut most) = (None, 0, 1);
        for bank in (0..BankInfo::count(&mut pack)?).map(BankId) {
            let this = Some(BankInfo::read(&mut pack, bank)?.layer);
            experts = if core::mem::replace(&mut layer, this) == this { experts + 1 } else { 1 };
            most = experts.max(most);
        }
        let routes = self.given.max_batch().saturating_mul(most);

        let buffer_bytes = self.buffers_for(footprint.min_buffer_bytes());
        let bookkeeping = self.bookkeeping_for(buffer_bytes.max(self.system.buffer_bytes as u64));
        let own =
            [room::<pi2_engine>(1), room::<Route>(routes), room::<&[u32]>(routes), bookkeeping];
        let arena_bytes =
            own.iter().fold(footprint.arena_bytes(), |sum, &it| sum.saturating_add(it as u64));
        Ok((pi2_sizes { buffer_bytes, arena_bytes }, routes))
    }
}

/// Says how much memory `pi2_engine_init` needs for the pack at the start of `storage`. Ask on the target,
/// as the size of a pointer counts. It reads the pack's description through `buffers`, which need only
/// 1 KiB for that, or twice the storage's alignment if that is more. The arena may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_measure(
    storage: Option<&pi2_storage>,
    system: Option<&pi2_system>,
    config: Option<&pi2_config>,
    out: *mut pi2_sizes,
) -> pi2_status {
    // SAFETY: the header's rules.
    guard(|| unsafe { put(out, Request::new(storage, system, config)?.measure()?.0) })
}

/// Opens the pack at the start of `storage` with the memory and clock of `system`, loads its predictors
/// and fills the cache. The memory is the engine's until `pi2_engine_free`. If there is too little, the
/// message names a size that works.
///
/// After PI2_ERROR_IO from this function or from `pi2_engine_measure`, the device may still hold reads.
/// Reset it before using it or the buffers again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pi2_engine_init(
    storage: Option<&pi2_storage>,
    system: Option<&pi2_system>,
    config: Option<&pi2_config>,
    out: *mut *mut pi2_engine,
) -> pi2_status {
    // SAFETY: the header's rules, and the two regions are seen to be apart before either is used.
    unsafe {
        create_with(out, || {
            let request = Request::new(storage, system, config)?;
            let pi2_system { buffers, buffer_bytes, arena, arena_bytes, .. } = request.system;
            let end = buffers.addr().saturating_add(buffer_bytes);
            let end = end.min(arena.addr().saturating_add(arena_bytes));
            if buffers.addr().max(arena.addr()) < end {
                return Err(Failure::argument("`buffers` and `arena` must not overlap"));
            }
            let threads = request.given.threads(request.system)?;
            let (needed, most) = request.measure()?;
            Memory::new("`buffers`", buffers, buffer_bytes, needed.buffer_bytes)?;
            let mut arena = Memory::new("`arena`", arena, arena_bytes, needed.arena_bytes)?;

            let handle = arena.slot();
            let (routes, lists) = (arena.array(most, Route::default()), arena.array(most, &[][..]));
            let buffer_bytes = request.alignment.map_or(0, |_| buffer_bytes);
            let bookkeeping = arena.region(request.bookkeeping_for(buffer_bytes as u64));
            let pack = request.open(buffer_bytes, bookkeeping)?;
            let engine = Engine::new(pack, &request.config, arena.rest())?;
            let files = Files::default();
            Ok(handle.write(pi2_engine { engine, threads, files, routes, lists }))
        })
    }
}
