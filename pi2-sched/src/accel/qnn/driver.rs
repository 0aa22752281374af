//! The thread that owns the library. QNN's calls block, so this is what lets the CPU go on.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::check::check;
use super::library::{Graph, Library, take_message};
use super::program::{Batch, Kind, Program, Shape};
use super::store::Store;
use super::weights::{Held, Unpacked};
use super::{BAD_WEIGHTS, Graphs, OpenError, Options};
use crate::accel::device::Fault;
use crate::id::BankId;

pub(super) enum Weights {
    Held(BankId, Arc<Vec<u8>>),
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
    library: Rc<Library>,
    pub build: String,
    store: Option<Store>,
    graphs: Arc<Graphs>,
    /// Each has its own copy of its weights, so a bank keeps only the one that it last used.
    held: HashMap<BankId, Program>,
    /// These have no weights, and serve every layer.
    shared: Vec<Program>,
}

impl Driver {
    pub fn open(options: &Options, graphs: Arc<Graphs>) -> Result<Self, OpenError> {
        let _turn = turn();
        take_message();
        let library = Library::open(&options.library, options.soc)
            .map_err(|fault| OpenError::new(options, fault, take_message()))?;
        let build = library.build_id();
        let store = options.cache.as_ref().zip(build.as_ref());
        let store = store.map(|(folder, build)| Store::new(folder, build, options.soc));
        let build = build.unwrap_or_default();
        Ok(Self { library, build, store, graphs, held: HashMap::new(), shared: vec![] })
    }

    /// Answers tasks until there can be no more, then frees everything.
    pub fn serve(mut self, tasks: &Receiver<Task>, replies: &Sender<Reply>) {
        for task in tasks {
            // The task is dropped before its reply, which makes its slot writable again.
            _ = replies.send(self.run(task));
        }
        let _turn = turn();
        drop(self);
    }

    fn run(&mut self, Task { shape, weights, batch }: Task) -> Reply {
        let _turn = turn();
        match (&weights, shape.kind) {
            (Weights::Held(bank, bytes), Kind::Held(format)) => {
                let bytes = bytes.get(..shape.neurons * format.bytes()).ok_or(BAD_WEIGHTS)?;
                let program = match self.held.remove(bank).filter(|it| it.shape == shape) {
                    Some(program) => program,
                    None => self.prepare(shape, Some(Held { format, bytes }))?,
                };
                self.held.entry(*bank).or_insert(program).run(&batch, &Unpacked::default())
            }
            (Weights::Held(..), _) => Err(BAD_WEIGHTS),
            (Weights::Inputs(unpacked), _) => {
                let found = self.shared.iter().position(|it| it.shape == shape);
                let index = found.unwrap_or(self.shared.len());
                if found.is_none() {
                    self.shared.push(self.prepare(shape, None)?);
                }
                self.shared[index].run(&batch, unpacked)
            }
        }
    }

    /// Loads or compiles a graph, and checks it.
    fn prepare(&self, shape: Shape, held: Option<Held>) -> Result<Program, Fault> {
        let gains = held.map_or(Ok(vec![]), Held::gains).map_err(|_| BAD_WEIGHTS)?;
        let entry = self.store.as_ref().map(|it| it.entry(shape, held.map_or(&[], |it| it.bytes)));
        // SAFETY: the bytes were compiled just now, or earlier and still match their checksum.
        let load = |bytes: &[u8]| unsafe { Graph::load(&self.library, bytes) };
        let cached = entry.as_ref().and_then(|entry| load(&entry.read()?).ok());
        let (graph, fresh) = match cached {
            Some(graph) => (graph, None),
            None => {
                let bytes = shape.compile(&self.library, held.zip(Some(&gains[..])))?;
                (load(&bytes)?, Some(bytes))
            }
        };
        let program = Program { shape, graph, gains };
        check(&program, held).inspect_err(|_| entry.iter().for_each(|entry| entry.remove()))?;
        let count = if fresh.is_some() { &self.graphs.compiled } else { &self.graphs.cached };
        count.fetch_add(1, Relaxed);
        entry.zip(fresh).into_iter().for_each(|(entry, bytes)| entry.write(bytes));
        Ok(program)
    }
}
