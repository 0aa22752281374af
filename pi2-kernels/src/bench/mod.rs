//! Times kernel sets with criterion, beside the limits of the machine.
//!
//! This is the whole of a bench target that has `harness = false`:
//!
//! ```no_run
//! use pi2_kernels::{KernelSet, Kernels, bench};
//! # static MINE: KernelSet = KernelSet::new("mine");
//!
//! fn main() -> Result<(), bench::SettingError> {
//!     bench::run(&[Kernels::detect().with(&MINE), Kernels::detect()])
//! }
//! ```
//!
//! It takes criterion's arguments, such as a filter and `--save-baseline`. An id is
//! `OPERATION/SET/SHAPE/PLACE/DENSITY/ENCODING/TOKENS`, as in `gemm/avx2/2048x768/ram/100%/q4/32`,
//! and `--list` prints them all. The environment says the rest:
//!
//! | Variable | Example | Effect |
//! |---|---|---|
//! | `BENCH_SHAPES` | `3072x8192,768x2048` | widths by neurons; else `2048x768` |
//! | `BENCH_ENCODINGS` | `q8,Q4_K` | encodings; else `q4` |
//! | `BENCH_TOKENS` | `4,100` | the sizes of batches; else 32 |
//! | `BENCH_KERNELS` | `portable,avx2+avx512` | the sets, from those given and the built-in ones |
//! | `BENCH_CORES` | `7` | pins a thread to each of these cores |
//! | `BENCH_THREADS` | `2` | runs that many copies at once, and adds their rates |
//! | `BENCH_RAM_MIB` | `4096` | the memory that iterations from RAM rotate through; else 1024 |
//!
//! Any of the first three replaces the default list of ids by every operation on every combination.

mod cycles;
mod memory;
mod operations;
mod peak;
mod plan;
mod settings;
mod stream;
mod timer;

use std::cell::{LazyCell, OnceCell, RefCell};
use std::{format, println};

use memory::{Memory, Place};
use operations::{Case, Operands};
pub use settings::SettingError;
use settings::Settings;
use timer::{Timer, Timing};

use crate::Kernels;

/// Times `sets`, as the program's arguments and environment ask.
///
/// # Errors
/// If a variable of the environment is wrong. Nothing has been timed then.
pub fn run(sets: &[Kernels]) -> Result<(), SettingError> {
    let settings = Settings::read(sets, |name| std::env::var_os(name))?;
    let cases = plan::cases(&settings)?;
    let mut timer = Timer::new(&settings)?;
    let memory = LazyCell::new(|| RefCell::new(Memory::new(settings.ram_bytes)));

    for place in Place::ALL {
        let held = OnceCell::new();
        let reader = || stream::reader(held.get_or_init(|| memory.borrow()), place);
        timer.bench("stream", place.name(), Some(place.stream_bytes()), reader);
    }
    let peak = LazyCell::new(peak::Loop::fastest);
    timer.bench("peak", "multiply-add", None, || {
        let run = peak.run;
        move |_| run()
    });

    let limits = Limits { memory: &memory, stream: Default::default(), peak: OnceCell::new() };
    for case in cases {
        for &kernels in &settings.sets {
            let (id, held) = (case.id(kernels), OnceCell::new());
            let timing = timer.bench(case.operation.name, &id, Some(case.bytes_read()), || {
                let memory = held.get_or_init(|| {
                    memory.borrow_mut().fill(case.row, case.operation.layout);
                    memory.borrow()
                });
                let (memory, bytes): (&Memory, _) = (memory, case.bytes());
                let mut operands = Operands::new(kernels, case);
                move |iteration| operands.run(memory.take(case.place, bytes, iteration), iteration)
            });
            if let Some(timing) = timing {
                limits.report(&mut timer, case, timing);
            }
        }
    }
    timer.finish();
    Ok(())
}

/// The most that the machine does in a second, each measured when it is first needed.
struct Limits<'a, F> {
    memory: &'a LazyCell<RefCell<Memory>, F>,
    /// Bytes, from each [`Place`].
    stream: [OnceCell<f64>; 2],
    /// Multiply-adds, and their instruction.
    peak: OnceCell<(f64, &'static str)>,
}

impl<F: FnOnce() -> RefCell<Memory>> Limits<'_, F> {
    /// Prints a result as a share of the limit that it comes nearest to.
    fn report(
        &self,
        timer: &mut Timer,
        case: Case,
        Timing { iterations_per_second, cycles }: Timing,
    ) {
        let stream = *self.stream[case.place as usize].get_or_init(|| {
            let memory = self.memory.borrow();
            case.place.stream_bytes() as f64 * timer.best(|| stream::reader(&memory, case.place))
        });
        let (peak, instruction) = *self.peak.get_or_init(|| {
            let peak::Loop { instruction, multiplies, run } = peak::Loop::fastest();
            (multiplies as f64 * timer.best(|| move |_| run()), instruction)
        });
        let (bytes, multiplies) = (case.bytes_read() as f64, case.multiplies());
        let (work, unit, limit, name) = if multiplies / peak > bytes / stream {
            (multiplies, "MAC", peak, format!("the peak of {instruction}"))
        } else {
            (bytes, "B", stream, format!("stream/{}", case.place.name()))
        };
        let rate = work * iterations_per_second;
        println!(
            "{:24}limit:  {:.1} G{unit}/s is {:.0}% of {name}, {:.1} G{unit}/s",
            "",
            rate / 1e9,
            100.0 * rate / limit,
            limit / 1e9
        );
        if let Some(cycles) = cycles {
            println!(
                "{:24}cycles: {cycles:.0} per iteration, {:.2} {unit} per cycle",
                "",
                work / cycles
            );
        }
        println!();
    }
}
