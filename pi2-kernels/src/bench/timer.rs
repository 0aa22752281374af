//! Runs iterations on the threads and cores that were asked for, and times them.

use std::ops::Range;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::vec::Vec;
use std::{eprintln, format};

use core_affinity::CoreId;
use criterion::{Criterion, SamplingMode, Throughput};

use super::cycles::Cycles;
use super::settings::{SettingError, Settings};

const SAMPLES: usize = 10;

#[derive(Clone, Copy)]
pub struct Timing {
    /// On all the threads together.
    pub iterations_per_second: f64,
    /// Of one iteration.
    pub cycles: Option<f64>,
}

pub struct Timer {
    criterion: Criterion,
    threads: Threads,
}

struct Threads {
    count: usize,
    /// None, or one for each thread. The first is the caller's.
    cores: Vec<CoreId>,
    cycles: Option<Cycles>,
}

impl Timer {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let cores = Vec::from_iter(settings.cores.iter().map(|&id| CoreId { id }));
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        // The first comes last, so that this thread stays there.
        for core in cores.iter().rev() {
            if !allowed.contains(core) || !core_affinity::set_for_current(*core) {
                let allowed = Vec::from_iter(allowed.iter().map(|core| core.id));
                let problem =
                    format!("the system will not pin a thread to core {}, of {allowed:?}", core.id);
                return Err(SettingError::new("BENCH_CORES", problem));
            }
        }
        let criterion = Criterion::default()
            .sample_size(SAMPLES)
            .nresamples(10_000)
            .warm_up_time(Duration::from_millis(50))
            .measurement_time(Duration::from_millis(200))
            .configure_from_args();
        let cycles = Cycles::start().inspect_err(|error| {
            eprintln!(
                "note: no cycles are shown, as perf_event gives no counter of them here: {error}"
            );
        });
        Ok(Self {
            criterion,
            threads: Threads { count: settings.threads, cores, cycles: cycles.ok() },
        })
    }

    /// Has criterion time what `prepare` returns, which reads `bytes` on each iteration. Nothing is
    /// prepared unless the filter chooses this id. Returns the mean of the samples, if any were taken.
    pub fn bench<F: FnMut(usize) + Send>(
        &mut self,
        group: &str,
        id: &str,
        bytes: Option<usize>,
        prepare: impl Fn() -> F,
    ) -> Option<Timing> {
        let threads = &mut self.threads;
        let id =
            if threads.count == 1 { id.into() } else { format!("{id}/{}threads", threads.count) };
        let mut group = self.criterion.benchmark_group(group);
        group.sampling_mode(SamplingMode::Flat);
        if let Some(bytes) = bytes {
            group.throughput(Throughput::BytesDecimal((threads.count * bytes) as u64));
        }
        // Iterations carry on across samples, or each would start on weights that the last left in cache.
        let (mut workers, mut iterations, mut timings) = (Vec::new(), 0..0, Vec::new());
        group.bench_function(id, |bencher| {
            workers.resize_with(threads.count, &prepare);
            bencher.iter_custom(|count| {
                iterations = iterations.end..iterations.end + count as usize;
                let (time, timing) = threads.time(&mut workers, iterations.clone());
                timings.push(timing);
                time
            });
        });
        group.finish();
        // Those before the samples are of warming up, and `--test` takes one iteration.
        let samples = &timings[timings.len().saturating_sub(SAMPLES)..];
        let count = samples.len() as f64;
        (samples.len() > 1).then(|| Timing {
            iterations_per_second: count
                / samples.iter().map(|it| 1.0 / it.iterations_per_second).sum::<f64>(),
            cycles: samples.iter().map(|it| Some(it.cycles? / count)).sum(),
        })
    }

    /// The most iterations a second that what `prepare` returns keeps up for a fiftieth of a second.
    pub fn best<F: FnMut(usize) + Send>(&mut self, prepare: impl Fn() -> F) -> f64 {
        let mut workers = Vec::from_iter((0..self.threads.count).map(|_| prepare()));
        let (mut iterations, mut rates) = (0..1, Vec::new());
        while rates.len() < SAMPLES {
            let (time, timing) = self.threads.time(&mut workers, iterations.clone());
            let is_long = time > Duration::from_millis(20);
            rates.extend(is_long.then_some(timing.iterations_per_second));
            iterations =
                iterations.end..iterations.end + iterations.len() * if is_long { 1 } else { 2 };
        }
        rates.into_iter().fold(0.0, f64::max)
    }

    pub fn finish(self) {
        self.criterion.final_summary();
    }
}

impl Threads {
    /// Each worker takes as many iterations as `iterations` has, on a thread and with numbers of its own.
    fn time<F: FnMut(usize) + Send>(
        &mut self,
        workers: &mut [F],
        iterations: Range<usize>,
    ) -> (Duration, Timing) {
        let (count, cores, ready) = (self.count, &self.cores, &Barrier::new(self.count));
        let mut cycles = || self.cycles.as_mut().and_then(Cycles::read);
        let before = cycles();
        let started = std::thread::scope(|scope| {
            let iterations_of =
                |thread| iterations.clone().map(move |iteration| iteration * count + thread);
            let (first, others) = workers.split_first_mut().expect("there is a thread");
            for (thread, worker) in (1..).zip(others) {
                let iterations = iterations_of(thread);
                scope.spawn(move || {
                    let is_pinned =
                        cores.get(thread).is_none_or(|&core| core_affinity::set_for_current(core));
                    ready.wait();
                    assert!(is_pinned, "a core has gone since the start");
                    iterations.for_each(worker);
                });
            }
            // A thread starts on its parent's core, which must stay free until it has left.
            ready.wait();
            let started = Instant::now();
            iterations_of(0).for_each(first);
            started
        });
        let (time, iterations) = (started.elapsed(), (count * iterations.len()) as f64);
        let cycles =
            before.zip(cycles()).map(|(before, after)| (after - before) as f64 / iterations);
        (time, Timing { iterations_per_second: iterations / time.as_secs_f64(), cycles })
    }
}
