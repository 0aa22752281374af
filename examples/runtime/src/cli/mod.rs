//! The `pi2` command line.

mod accelerator;
mod bench;
mod cache;
mod chat;
mod child;
mod choice;
mod convert;
mod device;
mod diagnose;
mod ffns;
mod first_use;
mod generate;
mod inspect;
mod kernels;
mod learned;
mod load;
mod measurements;
mod messages;
mod npu;
mod open;
mod perplexity;
mod piped;
mod plan;
mod prune;
mod records;
mod report;
mod run;
mod signal;
mod spool;
mod stdout;
mod synth;
mod terminal;
mod verify;

use std::io;
use std::process::ExitCode;

pub use accelerator::{Loaded, Loader, Opened, accelerator_share, warn_of_fallback};
use clap::{Args, Parser, Subcommand};
use learned::LearnedArgs;
use load::LoadArgs;
use open::ModelArgs;
use report::Report;

#[doc(inline)]
pub use crate::progress::note;
use crate::progress::printable;
#[doc(inline)]
pub use crate::size::Size;

/// Runs language models that are larger than memory.
#[derive(Parser)]
#[command(name = "pi2", version, after_help = EXAMPLE)]
struct Cli<L: Args> {
    #[command(subcommand)]
    command: Command<L>,
}

const EXAMPLE: &str = "Try:
  pi2 run HuggingFaceTB/SmolLM2-135M-Instruct --cache 50% \"What is the capital of France?\"";

/// In characters. An error may quote a file.
const LONGEST_ERROR: usize = 2000;

#[derive(Subcommand)]
enum Command<L: Args> {
    /// Answer or continue one prompt
    Run(Running<run::Args, L>),
    /// Hold a conversation
    Chat(Running<chat::Args, L>),
    /// Make a pack from a model folder, a GGUF file or a Hugging Face id
    Convert(convert::Args),
    /// Measure how well a model predicts a text
    Perplexity(Running<perplexity::Args, L>),
    /// Measure speed on random tokens
    Bench(Running<bench::Args, L>),
    /// Show how a model would use this device, and predict its speed
    Plan(plan::Args),
    /// Measure this device, and print its profile or a report
    Probe(device::Args),
    /// Describe a model, and how it is run
    Inspect(inspect::Args),
    /// Check every checksum of a pack, or every weight of a GGUF file
    Verify(verify::Args),
    /// Write a model of random weights, for measuring speed
    Synth(synth::Args),
}

#[derive(Args)]
struct Running<A: Args, L: Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    loader: L,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    main_with::<npu::NpuArgs>()
}

/// The same for a program with another accelerator, whose options `L` take the place of the NPU's.
pub fn main_with<L: Args + Loader>() -> ExitCode {
    #[cfg(unix)]
    // SAFETY: this installs no handler. A write past `ulimit -f` now fails, and is cleaned up.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    child::follow_parent();
    let outcome = match Cli::<L>::parse().command {
        Command::Run(it) => run::run(&it.args, &it.loader),
        Command::Chat(it) => chat::chat(&it.args, &it.loader),
        Command::Convert(args) => convert::convert(&args),
        Command::Perplexity(it) => perplexity::perplexity(&it.args, &it.loader),
        Command::Bench(it) => cache::retrying(|| bench::bench(&it.args, &it.loader)),
        Command::Plan(args) => cache::retrying(|| plan::plan(&args)),
        Command::Probe(args) => device::probe(&args),
        Command::Inspect(args) => cache::retrying(|| inspect::inspect(&args)),
        Command::Verify(args) => verify::verify(&args),
        Command::Synth(args) => synth::synth(&args),
    };
    let status = status(outcome.map_err(cache::after_failure));
    signal::pass_on();
    // Last, so that whatever this command has read counts as used.
    cache::home().iter().for_each(|home| prune::leftovers(home));
    status
}

/// Prints the error, if there is one to print.
fn status(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    match error.downcast_ref() {
        Some(Stop::PipeClosed) => ExitCode::SUCCESS,
        Some(Stop::Reported) => ExitCode::FAILURE,
        Some(Stop::Usage(_)) | None => {
            let line = format!("{error:#}").replace(['\n', '\r'], " ");
            note(format!("error: {line:.LONGEST_ERROR$}"));
            ExitCode::from(if error.is::<Stop>() { 2 } else { 1 })
        }
    }
}

/// Reasons to end that are not ordinary failures.
#[derive(Debug)]
enum Stop {
    /// Whoever read the output has had enough.
    PipeClosed,
    /// A child process has printed the error.
    Reported,
    /// The arguments contradict each other.
    Usage(&'static str),
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Usage(message) => f.write_str(message),
            other => write!(f, "{other:?}"),
        }
    }
}

impl std::error::Error for Stop {}

/// Writes to standard output at once.
fn print(text: &str) -> anyhow::Result<()> {
    let text = if stdout::is_terminal() { printable(text) } else { text.into() };
    match stdout::write(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Stop::PipeClosed.into()),
        result => anyhow::Context::context(result, "cannot write to standard output"),
    }
}
