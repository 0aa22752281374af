//! One model's experts, and the engine that serves them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use pi2_sched::host::{self, Size};
use pi2_sched::io::Reader;
use pi2_sched::kernels::{Encoding, RowFormat};
use pi2_sched::plan::KernelSpeed;
use pi2_sched::{Config, Error, Ffn, Footprint, LayerId, Tensor, Workers};

use crate::ffi::{self, Dot, Product, Shape};
use crate::files::{Files, Storage};
use crate::lookahead::Lookahead;
use crate::product::Scratch;
use crate::{budget, log};

pub type Engine = pi2_sched::Engine<Storage>;

pub struct Model {
    stacks: Vec<Stack>,
    /// The stacks of each layer that has any, in the order that llama.cpp uses them.
    layers: Vec<Vec<usize>>,
    pub bytes: u64,
    pub least_bytes: u64,
    /// The largest batch that a context has planned for, and the most experts to a token.
    tokens: AtomicUsize,
    slots: AtomicUsize,
    /// Contexts on several threads take turns, a product at a time.
    state: Mutex<State>,
}

pub struct Stack {
    pub shape: Shape,
    pub kernel: Kernel,
    pub layer: LayerId,
    /// Its place among the layer's stacks.
    pub index: usize,
    pub is_last: bool,
}

#[derive(Clone, Copy)]
pub enum Kernel {
    Ours(RowFormat),
    Ggml(Dot),
}

pub struct State {
    pub files: Files,
    open: Option<Open>,
    totals: Totals,
}

/// Counts over all the engines that a model has had.
#[derive(Default)]
struct Totals {
    products: u64,
    hits: u64,
    misses: u64,
    bytes: u64,
    guesses: u64,
    right_guesses: u64,
}

struct Open {
    engine: Engine,
    /// The batch that it was opened for. The engine's own is smaller if the budget has no room for that.
    tokens: usize,
    scratch: Scratch,
    lookahead: Lookahead,
}

impl Model {
    pub fn new(given: &[ffi::Stack]) -> Result<Self> {
        let mut order: Vec<_> = (0..given.len()).collect();
        let place = |name: String| (name.contains("down"), !name.contains("gate"));
        order.sort_by_key(|&at| (given[at].layer, place(given[at].name())));
        let layers: Vec<_> =
            order.chunk_by(|&a, &b| given[a].layer == given[b].layer).map(Vec::from).collect();
        let mut stacks = Vec::new();
        for (at, stack) in given.iter().enumerate() {
            let layer = layers.partition_point(|it| given[it[0]].layer < stack.layer);
            let (members, shape) = (&layers[layer], stack.shape);
            let is_alike = shape.experts == given[members[0]].shape.experts;
            ensure!(is_alike, "the tensors of layer {} have different experts", stack.layer);
            let index = members.iter().take_while(|&&it| it != at).count();
            let (layer, is_last) = (LayerId(layer as u32), index + 1 == members.len());
            stacks.push(Stack { shape, kernel: Kernel::of(stack)?, layer, index, is_last });
        }
        let state = State { files: Files::find(given)?, open: None, totals: Totals::default() };
        let (storage, offsets) = state.files.open()?;
        let mut model = Self {
            bytes: stacks.iter().map(|it| it.shape.bytes()).sum(),
            least_bytes: 0,
            stacks,
            layers,
            tokens: 1.into(),
            slots: 1.into(),
            state: state.into(),
        };
        let (reader, ffns) = model.describe(storage, &offsets)?;
        let config = Config::default().max_batch(1);
        model.least_bytes = Footprint::in_place(&reader, &ffns, &config)?.min_bytes();
        Ok(model)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        // A panic leaves the engine usable.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock().ok()
    }

    pub fn expect(&self, tokens: usize, slots: usize) {
        self.tokens.fetch_max(tokens, Relaxed);
        self.slots.fetch_max(slots, Relaxed);
    }

    pub fn multiply(&self, product: &Product, workers: &dyn Workers) -> Result<()> {
        let state = &mut *self.lock();
        state.files.check()?;
        self.expect(product.tokens, product.slots);
        if state.open.as_ref().is_some_and(|open| open.tokens < product.tokens) {
            state.close();
        }
        let Open { engine, scratch, lookahead, .. } = match &mut state.open {
            Some(open) => open,
            closed => closed.insert(self.open(&mut state.files)?),
        };
        let stack = &self.stacks[product.stack];
        let outcome = scratch.multiply(engine, stack, product, workers);
        outcome.and_then(|()| lookahead.after(engine, stack, product, workers)).map_err(
            |error| {
                let offset = if let Error::Io(error) = error { error.offset() } else { None };
                let place = offset.and_then(|it| engine.pack().reader().storage().locate(it));
                anyhow::Error::new(error).context(state.files.path(place.map_or(0, |it| it.0)))
            },
        )?;
        state.totals.products += 1;
        Ok(())
    }

    fn describe(&self, storage: Storage, offsets: &[u64]) -> Result<(Reader<Storage>, Vec<Ffn>)> {
        let tensor = |&at: &usize| {
            let Stack { shape, kernel, .. } = self.stacks[at];
            match kernel {
                Kernel::Ours(format) => Tensor::new(offsets[at], format, shape.rows),
                Kernel::Ggml(_) => Tensor::opaque(offsets[at], shape.row_bytes, shape.rows),
            }
        };
        let ffns = self.layers.iter().map(|members| {
            let Stack { layer, shape, .. } = self.stacks[members[0]];
            let usage = (self.slots.load(Relaxed) as f32 / shape.experts as f32).min(1.0);
            let tensors: Vec<_> = members.iter().map(tensor).collect();
            Ffn::products(layer, &tensors).experts(shape.experts).usage(usage)
        });
        Ok((Reader::with_capacity(storage, 64 << 10)?, ffns.collect()))
    }

    fn open(&self, files: &mut Files) -> Result<Open> {
        files.evict();
        let memory = budget::share(self, files.mapped_bytes().unwrap_or(0))?;
        let (storage, offsets) = files.open()?;
        let (reader, ffns) = self.describe(storage, &offsets)?;

        // A batch in several calls reads its experts several times, so only a lack of memory cuts it.
        let tokens = self.tokens.load(Relaxed);
        let kernels = KernelSpeed::choose(memory);
        let config = |tokens| Config::default().kernels(kernels).memory(memory).max_batch(tokens);
        let mut max_batch = tokens;
        while max_batch > 1
            && Footprint::in_place(&reader, &ffns, &config(max_batch))?.min_bytes() > memory
        {
            max_batch = max_batch.div_ceil(2);
        }
        let mut engine = Engine::in_place(reader, &ffns, &config(max_batch))?;
        if let Some(home) = host::home() {
            engine.restore_cache_state_from(&home)?;
        }
        let footprint = *engine.footprint();
        let all_fit = footprint.is_fully_cached();
        if all_fit {
            engine.warm()?;
        }

        let (count, bytes, path) = (self.stacks.len(), Size(self.bytes), files.path(0));
        let (held, share) =
            (Size(footprint.total_bytes()), footprint.cache_bytes() * 100 / self.bytes);
        let mut line = format!("serving {count} expert tensors of {bytes} from {path}");
        line += &format!(" in {held}, which caches {}% of them", share.min(100));
        let theirs = self.stacks.iter().filter(|it| matches!(it.kernel, Kernel::Ggml(_))).count();
        if theirs > 0 {
            line += &format!("; {theirs} use ggml's kernels");
        }
        if files.mapped_bytes().is_some() {
            line += "; add `-lm dio`, or llama.cpp reads the whole file at each start";
        }
        log(line);
        let lookahead = Lookahead::new(if all_fit { 0 } else { self.layers.len() });
        Ok(Open { engine, tokens, scratch: Scratch::default(), lookahead })
    }
}

impl Kernel {
    fn of(stack: &ffi::Stack) -> Result<Self> {
        use Encoding::{Q2_K, Q3_K};
        // Most of our kernels below four bits unpack a row first, which is slow for one token.
        let is_fast = |it: &Encoding| it.bits() >= 4 || matches!(it, Q2_K | Q3_K);
        let encoding = Encoding::from_gguf(stack.kind).filter(is_fast);
        if let Some(format) = encoding.and_then(|it| RowFormat::new(it, stack.shape.width).ok()) {
            return Ok(Self::Ours(format));
        }
        // SAFETY: the type and the width are those of a tensor.
        let dot = unsafe { ffi::pi2_dot_of(stack.kind, stack.shape.width) };
        let kernel = dot.convert.and(dot.dot).map(|_| Self::Ggml(dot));
        kernel.with_context(|| format!("there is no kernel for {}", stack.name()))
    }
}

impl State {
    /// Frees the engine, and keeps what its cache has learned.
    pub fn close(&mut self) {
        let Some(Open { engine, lookahead, .. }) = self.open.take() else { return };
        if let Some(home) = host::home()
            && let Err(error) = engine.save_cache_state_in(&home)
        {
            log(format!("warning: cannot keep the cache's state in {}: {error}", home.display()));
        }
        let (stats, totals) = (engine.stats(), &mut self.totals);
        totals.hits += stats.hits;
        totals.misses += stats.misses;
        totals.bytes += stats.flash_bytes;
        totals.guesses += lookahead.tested;
        totals.right_guesses += lookahead.right;
    }

    pub fn finish(&mut self) {
        self.close();
        let Totals { products, hits, misses, bytes, guesses, right_guesses } =
            std::mem::take(&mut self.totals);
        let percent = |part: u64, whole: u64| 100.0 * part as f64 / whole.max(1) as f64;
        let (rate, megabytes) = (percent(hits, hits + misses), bytes as f64 / 1e6);
        let mut line =
            format!("served {products} products: hit rate {rate:.1}%, {megabytes:.1} MB read");
        if guesses > 0 {
            line += &format!(", {:.1}% of routes foreseen", percent(right_guesses, guesses));
        }
        if products > 0 {
            log(line);
        }
    }
}
