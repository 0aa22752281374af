//! Getting a context's graphs ready: from the cache or the compiler, into a group, and checked.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pi2_kernels::{BLOCK, Encoding, RowFormat};

use super::builder::Builder;
use super::cache::{Cache, Entry};
use super::check::check;
use super::graph::{Compiled, Graph};
use super::library::{Group, Library};
use super::program::{Kind, Program, Scratch, Shape};
use super::progress::Progress;
use super::weights::Held;
use super::{BAD_WEIGHTS, Graphs};
use crate::accel::device::Fault;

/// The graphs of one context, each with the weights that are compiled into it.
type Wanted<'a> = [(Shape, Option<Held<'a>>)];

pub(super) struct Loader {
    /// The one that new contexts join.
    group: Option<Group>,
    /// Until the library refuses to start one.
    has_groups: bool,
    pub library: Rc<Library>,
    cache: Option<Cache>,
    graphs: Arc<Graphs>,
    progress: Arc<Progress>,
}

impl Loader {
    pub fn new(
        library: Rc<Library>,
        cache: Option<Cache>,
        graphs: Arc<Graphs>,
        progress: Arc<Progress>,
    ) -> Self {
        Self { group: None, has_groups: true, library, cache, graphs, progress }
    }

    /// A cached context that does not load, or fails its check, is compiled again.
    pub fn prepare(
        &mut self,
        wanted: &Wanted,
        scratch: &mut Scratch,
    ) -> Result<Vec<Program>, Fault> {
        let gains = wanted.iter().map(|it| it.1.map_or(Ok(vec![]), Held::gains));
        let gains = gains.collect::<Result<Vec<_>, _>>().map_err(|_| BAD_WEIGHTS)?;
        let entry = self.cache.as_mut().map(|it| it.entry(wanted));
        let cached = entry.as_ref().and_then(|entry| self.load(&entry.read()?).ok());
        if let Some(Ok(programs)) = cached.map(|it| self.check(it, wanted, &gains, scratch)) {
            self.graphs.cached.fetch_add(wanted.len(), Relaxed);
            return Ok(programs);
        }
        let compiled = self.compile(wanted, &gains)?;
        let graphs = self.load(&compiled)?;
        let programs = self.check(graphs, wanted, &gains, scratch)?;
        self.graphs.compiled.fetch_add(wanted.len(), Relaxed);
        self.save(entry, &compiled);
        Ok(programs)
    }

    fn save(&self, entry: Option<Entry>, compiled: &Compiled) {
        if let Some((cache, entry)) = self.cache.as_ref().zip(entry) {
            entry.write(compiled);
            cache.prune();
        }
    }

    fn compile(&self, wanted: &Wanted, gains: &[Vec<f32>]) -> Result<Compiled, Fault> {
        // This is the CPU's work, and may take minutes.
        self.library.vote(false);
        let mut builder = Builder::new(&self.library)?;
        for ((shape, held), gains) in wanted.iter().zip(gains) {
            self.progress.step()?;
            builder.graph(|graph| shape.describe(graph, held.zip(Some(&gains[..]))))?;
        }
        self.progress.step()?;
        builder.save()
    }

    /// Where sharing is refused, each graph gets a spill-fill buffer of its own.
    fn load(&mut self, compiled: &Compiled) -> Result<Vec<Graph>, Fault> {
        self.progress.step()?;
        let needed = compiled.spill_fill_bytes(&self.library);
        let fits = |group: &Group| needed <= group.spill_fill;
        if needed > 0 && self.has_groups && !self.group.as_ref().is_some_and(fits) {
            // A buffer cannot grow, and lives as long as its contexts. Doubling keeps them few.
            match self.start_group(needed.next_power_of_two()) {
                Ok(group) => self.group = Some(group),
                Err(_) => self.has_groups = false,
            }
        }
        let group = self.group.clone().filter(|it| needed > 0 && fits(it));
        let shared = group.and_then(|group| compiled.load(&self.library, Some(group)).ok());
        shared.map_or_else(|| compiled.load(&self.library, None), Ok)
    }

    /// The others come and go, so a group's first context is a tiny one that never runs.
    fn start_group(&mut self, spill_fill: u64) -> Result<Group, Fault> {
        let row = RowFormat::new(Encoding::Q8, BLOCK).map_err(|_| BAD_WEIGHTS)?;
        let wanted = [(Shape { kind: Kind::Product(row), neurons: 1, batch: 1 }, None)];
        let entry = self.cache.as_mut().map(|it| it.entry(&wanted));
        let load = |compiled: &Compiled| {
            let graphs = compiled.load(&self.library, Some(Group { first: None, spill_fill }))?;
            Ok(Group { first: Some(graphs[0].context.clone()), spill_fill })
        };
        if let Some(Ok(group)) = entry.as_ref().and_then(Entry::read).as_ref().map(load) {
            return Ok(group);
        }
        let compiled = self.compile(&wanted, &[vec![]])?;
        self.save(entry, &compiled);
        load(&compiled)
    }

    fn check(
        &self,
        graphs: Vec<Graph>,
        wanted: &Wanted,
        gains: &[Vec<f32>],
        scratch: &mut Scratch,
    ) -> Result<Vec<Program>, Fault> {
        debug_assert_eq!(graphs.len(), wanted.len());
        let all = graphs.into_iter().zip(wanted).zip(gains);
        let programs = all.map(|((graph, &(shape, held)), gains)| {
            self.progress.step()?;
            let program = Program { shape, graph, gains: gains.clone() };
            check(&program, held, scratch).map(|()| program)
        });
        programs.collect()
    }
}
