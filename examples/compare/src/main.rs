//! Runs `pi2 bench` and llama-bench alternately, and reports their ratio.

mod balloon;
mod bound;
mod chart;
mod engines;
mod results;
mod run;
mod table;
mod vectors;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Compares pi2's speed with llama.cpp's.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Time both engines alternately, and append to the results
    Run(Box<run::Args>),
    /// Print the results as a Markdown table
    Report {
        /// The results of earlier runs
        #[arg(default_value = results::FILE)]
        results: PathBuf,
        /// Also write ratios.svg here, and memory.svg if a model was run in several budgets
        #[arg(long, value_name = "FOLDER")]
        charts: Option<PathBuf>,
    },
    #[command(hide = true)]
    Balloon,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(&args).and_then(|records| print(&records)),
        Command::Report { results, charts } => results::load(&results).and_then(|records| {
            charts.map_or(Ok(()), |folder| chart::write(&records, &folder))?;
            print(&records)
        }),
        Command::Balloon => balloon::serve(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn print(records: &[results::Record]) -> Result<()> {
    let table = table::markdown(records);
    std::io::stdout().write_all(table.as_bytes()).context("cannot write to standard output")
}
