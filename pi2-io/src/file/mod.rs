//! Reading files: the choice of a back end.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod aio;
mod backend;
#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), path = "portable.rs")]
pub(crate) mod os;
mod pool;
mod probe;
mod several;
// Android kills a process that so much as tries io_uring, so it is not compiled there.
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")
))]
mod uring;
mod watch;

use core::{fmt, time::Duration};
use std::{boxed::Box, format, path::Path, string::String, vec::Vec};

pub use backend::{Backend, Refusal};
use probe::{Caching, Probe};
pub use several::OpenError;
use watch::Watch;

use crate::{Buffer, Completion, Error, Limits, Storage, SubmitError};

const DEPTH: usize = 256;
const MAX_TRANSFER: usize = 1 << 20;
const MAX_BUFFERS: usize = 16;
/// The least alignment used: flash reads no less, and some file systems quietly buffer less.
const BLOCK: usize = 4096;

type Driver = Box<dyn Storage + Send + Sync>;

/// What a driver needs to know of its file.
#[derive(Clone, Copy)]
struct Geometry {
    size: u64,
    alignment: usize,
}

impl Geometry {
    fn limits(self) -> Limits {
        Limits::new(self.alignment, MAX_TRANSFER.max(self.alignment), DEPTH)
            .with_max_buffers(MAX_BUFFERS)
    }
}

/// The buffers of one request, copied so that they outlive `submit`.
#[derive(Clone, Copy)]
struct Scatter {
    buffers: [Buffer; MAX_BUFFERS],
    len: usize,
}

impl Scatter {
    fn new(from: &[Buffer]) -> Self {
        let mut buffers = [Buffer::EMPTY; MAX_BUFFERS];
        buffers[..from.len()].copy_from_slice(from);
        Self { buffers, len: from.len() }
    }

    fn as_slice(&self) -> &[Buffer] {
        &self.buffers[..self.len]
    }
}

/// A file or block device, read around the page cache where the system allows.
///
/// It may be driven from a different thread on each call. It never maps the file, so one that is
/// cut short while open gives errors, not signals.
pub struct FileStorage {
    driver: Driver,
    backend: Backend,
    named: bool,
    refusals: Vec<(Backend, Refusal)>,
    bypasses_cache: bool,
    watch: Watch,
}

impl FileStorage {
    /// Opens `path`, and checks with a test read that the back end delivers the file's bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the file cannot be read at all, and [`Error::Unavailable`] if a named back
    /// end does not work here: only [`Backend::Auto`] falls back.
    pub fn open(path: impl AsRef<Path>, backend: Backend) -> Result<Self, Error> {
        let path = path.as_ref();
        let probe = Probe::new(path).map_err(Error::io("read the file"))?;
        let size = probe.size;
        Self::choose(probe, backend, |candidate| start(path, candidate, size))
    }

    fn choose(
        probe: Probe,
        asked: Backend,
        start: impl Fn(Backend) -> Result<Driver, Refusal>,
    ) -> Result<Self, Error> {
        let named = asked != Backend::Auto;
        let mut refusals = Vec::new();
        for &backend in if named { core::slice::from_ref(&asked) } else { &Backend::ALL[1..] } {
            let tested = start(backend).and_then(|mut driver| {
                let caching = probe.test(&mut driver)?;
                if !named && backend != Backend::Buffered {
                    require_direct(&probe, (backend, &mut driver), caching, &refusals)?;
                }
                Ok((caching, driver))
            });
            match tested {
                Ok((caching, driver)) => {
                    let bypasses_cache = caching == Caching::Bypassed
                        || caching == Caching::Unknown && backend != Backend::Buffered;
                    let watch = probe.watch;
                    return Ok(Self { driver, backend, named, refusals, bypasses_cache, watch });
                }
                Err(refusal) => refusals.push((backend, refusal)),
            }
        }
        let (backend, refusal) = refusals.pop().unwrap_or((asked, Refusal::Platform));
        Err(Error::Unavailable(backend, refusal))
    }

    /// The back end in use; never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The back ends that [`Backend::Auto`] tried first, and why each was passed over.
    pub fn refusals(&self) -> &[(Backend, Refusal)] {
        &self.refusals
    }

    /// Why this back end is in use, as a phrase for people.
    pub fn reason(&self) -> String {
        if self.refusals.is_empty() {
            return if self.named { "asked for by name" } else { "the first choice" }.into();
        }
        let each = self.refusals.iter().map(|(backend, why)| format!("not {backend}, as {why}"));
        each.collect::<Vec<_>>().join("; ")
    }

    /// Whether what is read stays out of the page cache. On Linux and Android this is observed
    /// after the test read, so it is false on tmpfs, for example. Where it cannot be observed (other
    /// systems, or a file that we may not write), it is false only of [`Backend::Buffered`].
    pub fn bypasses_cache(&self) -> bool {
        self.bypasses_cache
    }
}

/// Refuses a direct back end whose reads the file system serves from the page cache, as f2fs and ext4
/// do for many encrypted or compressed files. Only Linux 6.1 and later may say so beforehand.
fn require_direct(
    probe: &Probe,
    (backend, driver): (Backend, &mut Driver),
    caching: Caching,
    earlier: &[(Backend, Refusal)],
) -> Result<(), Refusal> {
    // Kernel AIO makes a buffered read within `io_submit`, which shows even where the cache does not.
    let has_blocked = earlier.contains(&(Backend::Aio, Refusal::Blocks));
    if caching == Caching::Filled || has_blocked && caching != Caching::Bypassed {
        Err(Refusal::NoDirectIo)
    } else if backend == Backend::Aio && probe.blocks(driver) {
        Err(Refusal::Blocks)
    } else {
        Ok(())
    }
}

fn start(path: &Path, backend: Backend, size: u64) -> Result<Driver, Refusal> {
    let direct =
        || os::open_direct(path).map(|(file, alignment)| (file, Geometry { size, alignment }));
    Ok(match backend {
        #[cfg(all(
            target_os = "linux",
            any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")
        ))]
        Backend::IoUring => {
            let (file, geometry) = direct()?;
            Box::new(uring::Uring::new(file, geometry).map_err(Refusal::system)?)
        }
        #[cfg(any(target_os = "linux", target_os = "android"))]
        Backend::Aio => {
            let (file, geometry) = direct()?;
            Box::new(aio::Aio::new(file, geometry).map_err(Refusal::system)?)
        }
        Backend::Direct => {
            let (file, geometry) = direct()?;
            Box::new(pool::Pool::new(file, geometry, pool::Mode::Direct).map_err(Refusal::system)?)
        }
        // Our fuzzers open a file for each input, and starting threads would take most of their time.
        Backend::Buffered if cfg!(pi2_fuzz) => {
            Box::new(crate::SliceStorage::new(std::fs::read(path).map_err(Refusal::system)?))
        }
        Backend::Buffered => {
            let file = os::open_buffered(path).map_err(Refusal::system)?;
            let geometry = Geometry { size, alignment: BLOCK };
            Box::new(
                pool::Pool::new(file, geometry, pool::Mode::Buffered).map_err(Refusal::system)?,
            )
        }
        _ => return Err(Refusal::Platform),
    })
}

// SAFETY: every call goes to the driver, which keeps the contract.
unsafe impl Storage for FileStorage {
    fn limits(&self) -> Limits {
        self.driver.limits()
    }

    fn size(&self) -> u64 {
        self.driver.size()
    }

    unsafe fn submit(
        &mut self,
        offset: u64,
        buffers: &[Buffer],
        tag: u64,
    ) -> Result<(), SubmitError> {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { self.driver.submit(offset, buffers, tag) }
    }

    fn poll(&mut self) -> Option<Completion> {
        self.driver.poll()
    }

    fn flush(&mut self) {
        self.driver.flush();
    }

    fn idle(&mut self, at_most: Duration) {
        self.driver.idle(at_most);
    }

    /// Whether the file's size or date has changed or, on Unix, its path names another file.
    fn has_changed(&mut self, _: u64) -> bool {
        self.watch.has_changed()
    }
}

impl fmt::Debug for FileStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStorage")
            .field("backend", &self.backend)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
