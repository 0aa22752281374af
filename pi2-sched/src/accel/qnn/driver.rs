//! The thread that owns the library. QNN's calls block, so this is what lets the CPU go on.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::banks::Shard;
use super::cache::Cache;
use super::library::{Library, take_message};
use super::loader::Loader;
use super::program::{Batch, Program, Scratch, Shape};
use super::progress::Progress;
use super::weights::Unpacked;
use super::{Graphs, OpenError, Options};
use crate::accel::device::Fault;

/// How long the power vote outlasts a work: more than the gap between layers or tokens.
const LINGER: Duration = Duration::from_millis(500);

pub(super) enum Weights {
    /// One of a shard's banks, while each bank's share is this many eighths.
    Held {
        shard: Arc<Shard>,
        member: usize,
        steps: usize,
    },
    Inputs(Arc<Unpacked>),
}

pub(super) struct Task {
    pub shape: Shape,
    pub weights: Weights,
    pub batch: Batch,
}

pub(super) type Reply = Result<Vec<f32>, Fault>;

/// The library's state and its error message belong to the process, so drivers take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Driver {
    pub build: String,
    /// Each has its own copy of its weights, so a shard keeps only the context that it last used.
    held: HashMap<usize, Vec<Program>>,
    /// These have no weights, and serve every layer.
    shared: Vec<Program>,
    scratch: Scratch,
    loader: Loader,
}

impl Driver {
    pub fn open(
        options: &Options,
        graphs: Arc<Graphs>,
        progress: Arc<Progress>,
    ) -> Result<Self, OpenError> {
        let _turn = turn();
        take_message();
        let library = Library::open(&options.library, options.soc)
            .map_err(|fault| OpenError::new(options, fault, take_message()))?;
        let build = library.build_id();
        let cache = options.cache.as_ref().zip(build.as_ref());
        let cache = cache
            .map(|(folder, build)| Cache::new(folder, options.cache_limit, build, options.soc));
        let (held, shared, scratch) = Default::default();
        let loader = Loader::new(library, cache, graphs, progress);
        Ok(Self { build: build.unwrap_or_default(), held, shared, scratch, loader })
    }

    /// Answers tasks until there can be no more, then frees everything.
    pub fn serve(mut self, tasks: &Receiver<Task>, replies: &Sender<Reply>) {
        while let Some(task) = self.next(tasks) {
            // The task is dropped before its reply, which makes its slot writable again.
            _ = replies.send(self.run(task));
        }
        let _turn = turn();
        drop(self);
    }

    /// Waits for a task, and gives up the power vote if none comes soon.
    fn next(&self, tasks: &Receiver<Task>) -> Option<Task> {
        let library = &self.loader.library;
        if library.is_voting() {
            if let Ok(task) = tasks.recv_timeout(LINGER) {
                return Some(task);
            }
            let _turn = turn();
            library.vote(false);
        }
        tasks.recv().ok()
    }

    fn run(&mut self, Task { shape, weights, batch }: Task) -> Reply {
        let _turn = turn();
        let Self { held, shared, scratch, loader, .. } = self;
        match weights {
            Weights::Held { shard, member, steps } => {
                // A context that will not do is freed before the next is loaded.
                let loaded = held.remove(&shard.id).filter(|it| it[member].shape == shape);
                let programs = match loaded {
                    Some(programs) => programs,
                    None => loader.prepare(&shard.graphs(steps, shape.batch), scratch)?,
                };
                let program = &held.entry(shard.id).or_insert(programs)[member];
                debug_assert_eq!(program.shape, shape);
                program.run(&batch, &Unpacked::default(), scratch)
            }
            Weights::Inputs(unpacked) => {
                let found = shared.iter().position(|it| it.shape == shape);
                let index = found.unwrap_or(shared.len());
                if found.is_none() {
                    shared.extend(loader.prepare(&[(shape, None)], scratch)?);
                }
                shared[index].run(&batch, &unpacked, scratch)
            }
        }
    }
}
