//! A call from start to end: starting it, polling it, and clearing up.

use core::task::Poll;
use core::time::Duration;

use pi2_io::{Clock, Pack, Storage};
use pi2_kernels::InputGroup;

use super::Engine;
use super::check::Checked;
use crate::accel::Attached;
use crate::error::{Error, expect};
use crate::ffn::job::{Io, Job};
use crate::ffn::{Call, Operand, Path, Paths, Stage, experts};
use crate::id::LayerId;
use crate::workers::{WithPrologue, Workers, try_for_each};

/// A call in progress, from [`Engine::start`]. Dropping it cancels the call.
#[must_use = "nothing is computed until it is polled"]
pub struct Run<'a, S: Storage, C: Clock> {
    engine: &'a mut Engine<S, C>,
    checked: Checked<'a>,
    out: &'a mut [f32],
    path: Path,
    started: Duration,
    begun: bool,
    outcome: Option<Result<(), Error>>,
}

impl<S: Storage + Send, C: Clock + Send> Engine<S, C> {
    /// Computes `call` into `out`, which is as long as its input unless it is a single
    /// [product](Call::product). While there is nothing to do but wait for reads, it sleeps in the
    /// storage's [`idle`](Storage::idle) hook.
    ///
    /// # Errors
    /// As [`start`](Self::start) and [`Run::poll`].
    pub fn run(&mut self, call: Call, out: &mut [f32], workers: &dyn Workers) -> Result<(), Error> {
        let mut run = self.start(call, out)?;
        loop {
            match run.poll(workers) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => run.idle(),
            }
        }
    }

    /// Checks `call` and returns it to be polled, for a loop that has other things to do.
    ///
    /// # Errors
    /// [`Error::NoSuchLayer`], [`Error::Batch`], [`Error::Route`], [`Error::Kernels`] for lengths
    /// that disagree, or [`Error::Invalid`]. It waits only to refill a cache that has grown
    /// again, and gives [`Error::Io`] if that fails.
    pub fn start<'a>(
        &'a mut self,
        call: Call<'a>,
        out: &'a mut [f32],
    ) -> Result<Run<'a, S, C>, Error> {
        let checked = self.check(call, true)?;
        expect("length of the output", checked.output_len, out.len())?;
        let path = self.choose_path(&checked)?;
        #[cfg(feature = "std")]
        self.store.settle()?;
        let started = self.store.now();
        Ok(Run { engine: self, checked, out, path, started, begun: false, outcome: None })
    }

    /// Starts reading what `call` would miss on the decode path, behind all other reads. Give it a
    /// guess at the next call's input, or its routes once they are known. It replaces any earlier
    /// prefetch, is dropped by a call to another layer, and never changes a result. To save part
    /// of a predictor's work, it skips the rarest neurons, which cause few of the misses.
    /// An engine that runs in place looks at the routes alone, so the input may be empty.
    ///
    /// # Errors
    /// As [`start`](Self::start). A read that fails is reported by the call that needs it.
    pub fn prefetch(&mut self, call: Call, workers: &dyn Workers) -> Result<(), Error> {
        self.prefetch_during(call, workers, |_| ())
    }

    /// [`prefetch`](Self::prefetch), with `work` of your own such as attention's products. One of
    /// the workers that it is given submits the reads while the others start on its first broadcast.
    ///
    /// # Errors
    /// As [`start`](Self::start), in which case `work` has not run.
    pub fn prefetch_during<R>(
        &mut self,
        call: Call,
        workers: &dyn Workers,
        work: impl FnOnce(&dyn Workers) -> R,
    ) -> Result<R, Error> {
        self.queue_prefetch(call, workers)?;
        let result = if workers.count() > 1 {
            work(&WithPrologue::new(workers, || _ = self.store.pump()))
        } else {
            self.store.pump();
            work(workers)
        };
        self.pump();
        Ok(result)
    }

    fn queue_prefetch(&mut self, call: Call, workers: &dyn Workers) -> Result<(), Error> {
        let checked = self.check(call, false)?;
        let matrices = self.model.matrix_layer(call.layer).len();
        if matrices == 1 {
            // The call before a dense layer has begun to read it.
            return Ok(());
        }
        self.store.drop_hints();
        self.hinted_call = Some((call.layer, Path::Decode));
        let (banks, started) = (&self.model.banks[checked.banks.clone()], self.store.now());
        let whole = matrices > 0 || banks.iter().any(|bank| bank.info.is_whole());
        let by_neuron = (banks.iter().filter(|bank| !bank.info.is_whole()))
            .any(|bank| self.store.resident(bank.table) < bank.info.neurons);
        if by_neuron {
            self.quantize(&checked, workers)?;
        }
        self.with_job(&checked, workers, |job, io, paths, _| {
            if whole {
                paths.lookahead.prefetch(job, io);
            }
            if by_neuron {
                paths.decode.prefetch(job, io)?;
            }
            if whole || by_neuron {
                io.record(Stage::Prefetch, started);
            }
            Ok(())
        })
    }

    /// Keeps reads that were started ahead of need flowing, without waiting. Calling it now and
    /// then during long work between layers helps when more are queued than the device takes.
    pub fn pump(&mut self) {
        self.store.tick();
    }
}

impl<S: Storage, C: Clock> Engine<S, C> {
    fn quantize(&mut self, checked: &Checked, workers: &dyn Workers) -> Result<(), Error> {
        const TOKENS: usize = 16;
        let (kernels, width) = (self.kernels(), checked.width);
        if checked.call.product.is_some_and(|it| !matches!(it.1, Operand::PerToken)) {
            return Ok(());
        }
        let groups = self.scratch.input.chunks_mut(InputGroup::needed(TOKENS, width));
        let parts = checked.call.input.chunks(TOKENS * width).zip(groups);
        Ok(try_for_each(workers, parts, |(x, groups)| {
            kernels.quantize(x, width, groups).map(drop)
        })?)
    }

    fn with_job<R>(
        &mut self,
        &Checked { call, ref banks, width, tokens, .. }: &Checked,
        workers: &dyn Workers,
        action: impl FnOnce(&Job, &mut Io<Pack<S, C>>, &mut Paths, Option<&mut Attached>) -> R,
    ) -> R {
        let scratch = &mut self.scratch;
        let job = Job {
            config: &self.footprint.config,
            workers,
            model: &self.model,
            first_bank: banks.start,
            x: call.input,
            banks: &self.model.banks[banks.clone()],
            following: &self.model.banks[self.model.layer(LayerId(call.layer.0.saturating_add(1)))],
            matrices: self.model.matrix_layer(call.layer),
            product: call.product,
            routing: scratch.routes.routing(call.routes, tokens),
            selection: call.selection,
            groups: &scratch.input[..InputGroup::needed(tokens, width)],
            width,
            tokens,
        };
        let mut io = Io {
            store: &mut self.store,
            stats: &mut self.stats,
            waiting_since: &mut self.waiting_since,
            observer: &self.observer,
            layer: call.layer,
        };
        action(&job, &mut io, &mut scratch.paths, self.accelerator.as_mut())
    }

    /// Releases the call's leases and pinned cache slots.
    fn finish(&mut self) {
        self.scratch.paths.prefill.reset();
        self.scratch.paths.decode.reset();
        self.scratch.paths.matrices.reset();
        self.accelerator.iter_mut().for_each(Attached::finish);
        self.model.unpin();
        self.store.collect();
        (self.running, self.waiting_since) = (false, None);
    }

    /// Does as [`finish`](Self::finish), and cancels every prefetch too.
    pub(super) fn abandon(&mut self) {
        self.finish();
        self.store.drop_hints();
    }

    /// Clears away a call whose [`Run`] has been dropped or leaked before its end.
    pub(super) fn abandon_unfinished_call(&mut self) {
        if self.running {
            self.abandon();
        }
    }
}

impl<S: Storage + Send, C: Clock + Send> Run<'_, S, C> {
    /// The path that the call takes.
    pub fn path(&self) -> Path {
        self.path
    }

    /// Does all that can be done without waiting for the storage. Once it has returned `Ready`, it
    /// returns the same again.
    ///
    /// # Errors
    /// [`Error::Io`] if a read keeps failing, times out or does not match its checksum, and
    /// [`Error::Invalid`] if a given selection names a neuron that does not exist.
    pub fn poll(&mut self, workers: &dyn Workers) -> Poll<Result<(), Error>> {
        if self.outcome.is_none() {
            match self.advance(workers) {
                Ok(Poll::Pending) => {}
                Ok(Poll::Ready(())) => self.succeed(),
                Err(Error::Accelerator(fault)) if self.engine.fall_back(fault) => {
                    self.begun = false;
                    return self.poll(workers);
                }
                Err(error) => {
                    self.engine.abandon();
                    self.outcome = Some(Err(error));
                }
            }
        }
        self.outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Waits in the storage's [`idle`](Storage::idle) hook, or the accelerator's, until polling
    /// may get further.
    pub fn idle(&mut self) {
        if !self.engine.accelerator.as_mut().is_some_and(Attached::idle) {
            self.engine.store.idle();
        }
    }

    fn advance(&mut self, workers: &dyn Workers) -> Result<Poll<()>, Error> {
        let (engine, checked) = (&mut *self.engine, &self.checked);
        let (path, begins) = (self.path, !core::mem::replace(&mut self.begun, true));
        if begins && !checked.banks.is_empty() {
            // Both paths ask for a whole expert in the same way.
            let whole = engine.model.banks[checked.banks.start].info.is_whole();
            if !engine
                .hinted_call
                .is_some_and(|it| it.0 == checked.call.layer && (whole || it.1 == path))
            {
                engine.store.drop_hints();
            }
            let routing = engine.scratch.routes.routing(checked.call.routes, checked.tokens);
            let used =
                checked.banks.clone().filter(|bank| routing.is_used(bank - checked.banks.start));
            engine.model.pin(&engine.store, used.filter(|_| whole || path == Path::Decode));
        }
        if begins {
            engine.running = true;
            engine.quantize(checked, workers)?;
            self.out.fill(0.0);
        }
        engine.with_job(checked, workers, |job, io, paths, accelerator| {
            let in_place = super::in_place::ENABLED && !job.matrices.is_empty();
            if begins && (!in_place || paths.matrices.begin(job, io)) {
                #[cfg(feature = "std")]
                experts::populate(job, io.store);
                match path {
                    Path::Decode => paths.lookahead.begin(job, io),
                    Path::Prefill if in_place => {}
                    Path::Prefill => experts::count_uses(job, io.store, 0..job.tokens),
                }
            }
            let shared =
                accelerator.and_then(|it| it.poll(path, job, io, &mut paths.decode, self.out));
            let progress = shared.unwrap_or_else(|| match path {
                _ if in_place => paths.matrices.poll(job, io, self.out),
                Path::Prefill => paths.prefill.poll(job, io, self.out),
                Path::Decode => paths.decode.poll(job, io, self.out),
            })?;
            if progress.is_ready() {
                if !in_place || paths.matrices.has_ended_step(job) {
                    paths.lookahead.end(io);
                }
                io.record(Stage::Call(path), self.started);
            }
            Ok(progress)
        })
    }

    fn succeed(&mut self) {
        let engine = &mut *self.engine;
        engine.finish();
        // Prefill has begun to read the next layer. What decode's prefetch has left was not needed.
        engine.hinted_call =
            Some((LayerId(self.checked.call.layer.0.saturating_add(1)), Path::Prefill));
        if self.path == Path::Decode && !self.checked.banks.is_empty() {
            engine.store.drop_hints();
        }
        engine.store.tick();
        self.outcome = Some(Ok(()));
    }
}

impl<S: Storage, C: Clock> Drop for Run<'_, S, C> {
    fn drop(&mut self) {
        self.engine.abandon_unfinished_call();
    }
}

impl<S: Storage, C: Clock> core::fmt::Debug for Run<'_, S, C> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Run")
            .field("path", &self.path)
            .field("outcome", &self.outcome)
            .finish_non_exhaustive()
    }
}
