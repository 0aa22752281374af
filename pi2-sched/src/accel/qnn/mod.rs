//! Qualcomm's Hexagon NPU as an [`Accelerator`]. It has run on Qualcomm's simulator only.
//!
//! ```no_run
//! use pi2_sched::accelerator::Sharing;
//! use pi2_sched::qnn::{Options, Qnn};
//! use pi2_sched::{Config, Engine, Pool};
//!
//! let (mut engine, pool) = (Engine::open("model.pi2", &Config::default())?, Pool::default());
//! match Qnn::open(Options::new("libQnnHtp.so").memory(1 << 30).cache("graphs")) {
//!     Ok(npu) => engine.attach(npu, Sharing::default(), &pool)?,
//!     Err(error) => eprintln!("warning: {error}; using the CPU"),
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Graphs are compiled when they are first needed, and are checked against the CPU before use.
//! The NPU's clocks are held high while it has work, and for half a second after.
//! Unlike the CPU's paths this one allocates, and Qualcomm's library prints to standard output.

mod banks;
mod builder;
mod cache;
mod check;
mod driver;
mod graph;
mod library;
mod loader;
mod memory;
mod program;
mod progress;
mod weights;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::task::Poll;
use std::time::{Duration, Instant};

use pi2_io::Stopwatch;
use pi2_kernels::{BundleFormat, Matrix};

use self::banks::Banks;
pub use self::cache::clear_cache;
use self::driver::{Driver, Reply, Task, Weights};
use self::program::{Batch, Kind, OVERFLOW, Shape};
use self::progress::Progress;
use self::weights::Unpacked;
use crate::accel::device::{Accelerator, Fault, Limits, Load, Mix, Slot, Support, Work, rounded};
use crate::workers::Workers;

const SIMULATED: bool = cfg!(target_arch = "x86_64");
/// For one step of a work, which may be compiling a graph.
const TIMEOUT: Duration = Duration::from_secs(if SIMULATED { 1200 } else { 120 });
/// The weights in each streaming slot, and in a piece of a plain matrix.
const SLOT_WEIGHTS: usize = 12 << 20;
const PREFILL_BATCH: usize = 128;

const BAD_WEIGHTS: Fault = Fault::new("its weights do not match their description");
const IN_USE: Fault = Fault::new("a slot was loaded while in use");
const LOST: Fault = Fault::new("its thread has ended");

/// Where the library is, and what it may use.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    library: PathBuf,
    soc: u32,
    memory: u64,
    cache: Option<PathBuf>,
    cache_limit: u64,
}

impl Options {
    /// `library` is the HTP back end, `libQnnHtp.so`. Loading it runs its code.
    pub fn new(library: impl Into<PathBuf>) -> Self {
        let soc = if SIMULATED { 57 } else { 0 };
        Self { library: library.into(), soc, memory: 1 << 30, cache: None, cache_limit: 4 << 30 }
    }

    /// QNN's number for the SoC to compile for. The default is the one that this runs on, or for
    /// the simulator 57, the Snapdragon 8 Gen 3.
    pub fn soc(self, soc: impl Into<Option<u32>>) -> Self {
        Self { soc: soc.into().unwrap_or(self.soc), ..self }
    }

    /// The bytes for neurons that are held for decode. The default is 1 GiB.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: bytes, ..self }
    }

    /// A folder to keep compiled graphs in, which only trusted programs can write. Without one,
    /// they are compiled again in each run and whenever the batch or the share changes.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// The most bytes to keep in the [`cache`](Self::cache). The default is 4 GiB. Beyond it, the
    /// graphs that were used longest ago are deleted, but never one that this `Qnn` has used.
    pub fn cache_limit(self, bytes: u64) -> Self {
        Self { cache_limit: bytes, ..self }
    }
}

/// Why the library could not be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpenError {
    /// The path that was tried.
    pub library: PathBuf,
    /// What the loader or the library said.
    pub reason: String,
}

impl OpenError {
    fn new(Options { library, .. }: &Options, fault: Fault, message: String) -> Self {
        // The loader's message starts with the path.
        let message = message.trim_start_matches(&format!("{}: ", library.display()));
        let reason = match fault.code {
            pi2_npu_sys::REFUSED => message.to_owned(),
            _ if message.is_empty() => fault.to_string(),
            _ => format!("{fault}: {message}"),
        };
        Self { library: library.clone(), reason }
    }
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot use {}: {}", self.library.display(), self.reason)
    }
}

impl std::error::Error for OpenError {}

/// How many graphs have passed their check so far.
#[derive(Debug, Default)]
pub struct Graphs {
    compiled: AtomicUsize,
    cached: AtomicUsize,
}

impl Graphs {
    /// Those that had to be compiled.
    pub fn compiled(&self) -> usize {
        self.compiled.load(Relaxed)
    }

    /// Those that came from the [cache](Options::cache).
    pub fn cached(&self) -> usize {
        self.cached.load(Relaxed)
    }
}

/// The NPU, to give to [`Engine::attach`](crate::Engine::attach).
pub struct Qnn {
    /// `None` once it has been released.
    tasks: Option<Sender<Task>>,
    replies: Receiver<Reply>,
    /// A reply that arrived while idling, and the output that was last lent out.
    early: Option<Reply>,
    output: Vec<f32>,
    /// The bundles that it holds, from which each new graph of a bank is made.
    banks: Banks,
    streams: [Arc<Unpacked>; 2],
    matrix: Arc<Unpacked>,
    memory: u64,
    build: String,
    graphs: Arc<Graphs>,
    progress: Arc<Progress>,
    /// How long it has been since a reply or a step, by the time since `opened`.
    waited: Stopwatch,
    opened: Instant,
}

impl Qnn {
    /// The most that several banks whose graphs are compiled together have, as a share of all held
    /// neurons. Compiling and loading them takes memory beyond [`Options::memory`].
    pub const LARGEST_CONTEXT: f64 = banks::LARGEST_SHARD;

    /// Loads the library on a thread of its own.
    ///
    /// # Errors
    /// If it is missing, is not QNN's HTP back end, or cannot start on this device.
    pub fn open(options: Options) -> Result<Self, OpenError> {
        let ((tasks, inbox), (outbox, replies)) = (mpsc::channel(), mpsc::channel());
        let ((opened, outcome), graphs) = (mpsc::channel(), Arc::<Graphs>::default());
        let progress = Arc::<Progress>::default();
        let (theirs, counts, steps) = (options.clone(), graphs.clone(), progress.clone());
        let serve = move || match Driver::open(&theirs, counts, steps) {
            Ok(driver) => {
                _ = opened.send(Ok(driver.build.clone()));
                driver.serve(&inbox, &outbox);
            }
            Err(error) => _ = opened.send(Err(error)),
        };
        // QNN's compiler is written for a main thread's stack. A thread that cannot start drops
        // its sender, which is noticed next.
        _ = std::thread::Builder::new().name("pi2-qnn".into()).stack_size(8 << 20).spawn(serve);
        let build = outcome.recv().map_err(|_| OpenError::new(&options, LOST, String::new()))??;
        Ok(Self {
            tasks: Some(tasks),
            replies,
            early: None,
            output: vec![],
            banks: Banks::default(),
            streams: Default::default(),
            matrix: Arc::default(),
            memory: options.memory,
            build,
            graphs,
            progress,
            waited: Stopwatch::default(),
            opened: Instant::now(),
        })
    }

    /// Changes [`Options::memory`], for a budget that can be known only with the library loaded.
    pub fn set_memory(&mut self, bytes: u64) {
        self.memory = bytes;
    }

    /// The library's build, such as `v2.51.0.…`.
    pub fn build(&self) -> &str {
        &self.build
    }

    /// Counts that go on changing after the engine has taken this.
    pub fn graphs(&self) -> Arc<Graphs> {
        self.graphs.clone()
    }

    /// The most bytes that prefill takes beyond [`Options::memory`] for banks of `weights` weights,
    /// without what the library allocates for itself.
    pub fn prefill_bytes(weights: usize) -> u64 {
        // Two slots, a matrix, and the noise that checks a graph.
        (4 * weights.min(SLOT_WEIGHTS) * size_of::<half::f16>()) as u64
    }

    fn send(&self, task: Task) -> Result<(), Fault> {
        self.tasks.as_ref().and_then(|tasks| tasks.send(task).ok()).ok_or(LOST)
    }

    fn receive(&mut self, patience: Duration) -> Option<Reply> {
        self.early.take().or_else(|| match self.replies.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => None,
            reply => Some(reply.unwrap_or(Err(LOST))),
        })
    }

    /// Sends no more, since a late reply would be taken for the next task's.
    fn time_out(&mut self) -> Fault {
        self.tasks = None;
        self.progress.stop();
        Fault::new("it did not answer in time")
    }
}

/// The matrix unit takes 32 rows at a time, so smaller graphs would only be more to compile.
fn prefill_batch(tokens: usize) -> usize {
    tokens.next_power_of_two().max(32)
}

/// A slot that no task is reading.
fn writable<T>(slot: &mut Arc<T>) -> Result<&mut T, Fault> {
    Arc::get_mut(slot).ok_or(IN_USE)
}

impl Accelerator for Qnn {
    fn limits(&self) -> Limits {
        let (memory, prefill_batch) = (self.memory, PREFILL_BATCH);
        let limits = Limits::new(memory).with_prefill_batch(prefill_batch).with_queue(16);
        // A work may wait for hundreds of graphs to be compiled, so `poll` times each step instead.
        limits.with_timeout(Duration::MAX)
    }

    fn support(&self, format: BundleFormat) -> Option<Support> {
        let row = format.row();
        // The bundle, and in the graph its two input rows and eight bits of down.
        let neuron_bytes = (format.bytes() + 2 * row.bytes() + row.width() * 9 / 8) as u64;
        let support = Support { neuron_bytes, stream_neurons: SLOT_WEIGHTS / 3 / row.width() };
        program::is_supported(format).then_some(support)
    }

    fn load(&mut self, load: &Load, workers: &dyn Workers) -> Result<(), Fault> {
        let &Load { slot, format, neurons, first, bundles } = load;
        match slot {
            Slot::Bank(bank) => {
                let bytes = self.banks.bytes_mut(bank, format)?;
                bytes.truncate(first * format.bytes());
                bytes.reserve_exact((neurons - first) * format.bytes());
                bundles.iter().for_each(|bundle| bytes.extend_from_slice(bundle));
                Ok(())
            }
            Slot::Stream(slot) => writable(&mut self.streams[slot])?
                .set_bundles(format, (first, neurons), bundles, workers)
                .map_err(|_| BAD_WEIGHTS),
        }
    }

    fn release(&mut self) {
        // The thread frees the library's objects and then hangs up. One that is stuck is left.
        self.progress.stop();
        if self.tasks.take().is_some() {
            while self.replies.recv_timeout(TIMEOUT / 20).is_ok() {}
        }
    }

    fn submit(&mut self, work: &Work) -> Result<(), Fault> {
        let (tokens, neurons) = (work.tokens(), work.neurons);
        let mut batch = Batch { x: work.input().collect(), mask: vec![] };
        let (kind, size, weights) = match work.slot {
            Slot::Bank(bank) => {
                batch.mask.resize(tokens * neurons, false);
                for (token, mask) in batch.mask.chunks_mut(neurons).enumerate() {
                    work.selected(token).for_each(|neuron| mask[neuron] = true);
                }
                let (shard, member) = self.banks.find(bank).ok_or(BAD_WEIGHTS)?;
                // A shard's graphs switch together, so all of a call's experts use one size.
                let Mix { steps, batch } = work.mix;
                (Kind::Held(work.format), batch, Weights::Held { shard, member, steps })
            }
            Slot::Stream(slot) => {
                let weights = Weights::Inputs(self.streams[slot].clone());
                (Kind::Streamed(work.format), prefill_batch(tokens), weights)
            }
        };
        self.send(Task { shape: Shape { kind, neurons, batch: size }, weights, batch })
    }

    fn poll(&mut self) -> Poll<Result<&[f32], Fault>> {
        let Some(reply) = self.receive(Duration::ZERO) else {
            let is_stuck = self.progress.is_stuck(&mut self.waited, self.opened.elapsed());
            return if is_stuck { Poll::Ready(Err(self.time_out())) } else { Poll::Pending };
        };
        self.waited = Stopwatch::default();
        self.output = reply?;
        Poll::Ready(Ok(&self.output))
    }

    fn idle(&mut self) {
        self.early = self.receive(Duration::from_millis(1));
    }

    /// The shares that PowerInfer-2 reports for a Snapdragon 8 Gen 3: half, and 70% in a batch.
    fn speed(&self, tokens: usize) -> f32 {
        if tokens == 1 { 1.0 } else { 7.0 / 3.0 }
    }

    fn multiply(
        &mut self,
        matrix: Matrix,
        x: &[f32],
        out: &mut [f32],
        workers: &dyn Workers,
    ) -> Result<bool, Fault> {
        let (row, rows) = (matrix.format(), matrix.rows());
        if !check::can_check(row) {
            return Ok(false);
        }
        let piece = rows.div_ceil((rows * row.width()).div_ceil(SLOT_WEIGHTS).max(1)).max(1);
        for (first, bytes) in (0..).step_by(piece).zip(matrix.bytes().chunks(piece * row.bytes())) {
            writable(&mut self.matrix)?.set_matrix(row, bytes, workers).map_err(|_| BAD_WEIGHTS)?;
            let (kind, neurons) = (Kind::Product(row), bytes.len() / row.bytes());
            let parts = x.chunks(PREFILL_BATCH * row.width());
            for (x, out) in parts.zip(out.chunks_mut(PREFILL_BATCH * rows)) {
                let shape = Shape { kind, neurons, batch: prefill_batch(x.len() / row.width()) };
                let batch = Batch { x: rounded(x).collect(), mask: vec![] };
                self.send(Task { shape, weights: Weights::Inputs(self.matrix.clone()), batch })?;
                let y = match self.receive(TIMEOUT) {
                    Some(Err(OVERFLOW)) => return Ok(false),
                    Some(reply) => reply?,
                    None => return Err(self.time_out()),
                };
                for (out, y) in out.chunks_mut(rows).zip(y.chunks(neurons)) {
                    out[first..][..neurons].copy_from_slice(y);
                }
            }
        }
        Ok(true)
    }
}

impl Drop for Qnn {
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Qnn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Qnn").field("build", &self.build).finish_non_exhaustive()
    }
}
