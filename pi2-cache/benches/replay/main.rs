//! Replays a trace through the shipped cache and its rivals, and prints their hit rates.

mod rivals;
mod routes;
mod trace;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use pi2_cache::{Lookup, Policy, Segment, Shape};
use rivals::Ranked;
use routes::{Rival, Routes, Score};
use trace::Trace;

const USAGE: &str = "\
usage: cargo bench -p pi2-cache --bench replay -- [TRACE] [--sizes 2,10,25,50]
                                                  [--layers 4] [--experts 1] [--steps 2048]
       cargo bench -p pi2-cache --bench replay -- ROUTES.csv [--sizes 2,10,25,50] [--prompts]

Sizes are percentages of the keys. Without TRACE, the last three options shape a synthetic one.
TRACE is text: a line with each key's share of steps, then a line of keys for each step.
ROUTES.csv has the experts that a mixture chose. Its prompts are left out unless you ask.";

fn shipped(trace: &Trace, warm: &[u32]) -> Score {
    let shape =
        Shape::new(trace.shares.len() as u32, warm.len() as u32, 0).expect("too many slots");
    let mut metadata = vec![0; shape.metadata_bytes()];
    let cache = Segment::new(shape, &mut metadata, &mut []).expect("sized by the shape");
    trace.shares.iter().zip(0..).for_each(|(&share, key)| cache.seed(key, share));
    warm.iter().for_each(|&key| drop(cache.reserve(key).expect("a slot is free").publish()));
    let mut score = Score::default();
    for &key in &trace.lookups {
        match cache.lookup(key) {
            Lookup::Hit(_) => score.hits += 1,
            Lookup::Fill(ticket) => {
                drop(ticket.publish());
                score.fills += 1;
            }
            Lookup::Pending | Lookup::Full => {}
        }
    }
    score
}

fn fixed(trace: &Trace, warm: &[u32]) -> Score {
    let mut cached = vec![false; trace.shares.len()];
    warm.iter().for_each(|&key| cached[key as usize] = true);
    Score { hits: trace.lookups.iter().filter(|&&key| cached[key as usize]).count(), fills: 0 }
}

/// Prints the head of a table, and returns what prints a row from a replay at each number of slots.
fn table(
    label: &str,
    keys: usize,
    lookups: usize,
    sizes: &[usize],
) -> Result<impl Fn(&str, Scorer), String> {
    if lookups == 0 {
        return Err(format!("{label} has no lookups"));
    }
    println!("{label}: {keys} keys, {lookups} lookups");
    println!("Hits, and in brackets fills, for each 100 lookups, by cache size:\n");
    println!("| Policy |{}", sizes.iter().map(|size| format!(" {size}% |")).collect::<String>());
    println!("|---|{}", "---|".repeat(sizes.len()));
    Ok(move |name: &str, replay: &dyn Fn(usize) -> Score| {
        let percent = |count: usize| 100.0 * count as f64 / lookups as f64;
        print!("| {name} |");
        for size in sizes {
            let score = replay(keys * size / 100);
            print!(" {:.2} ({:.2}) |", percent(score.hits), percent(score.fills));
        }
        println!();
    })
}

/// Every policy starts out holding the profile's hottest keys.
fn report(trace: &Trace, sizes: &[usize]) -> Result<(), Box<dyn Error>> {
    let hottest = trace.hottest_first();
    let row = table(&trace.label, hottest.len(), trace.lookups.len(), sizes)?;
    let rival = |name, policy: Ranked| row(name, &|slots| policy.replay(trace, &hottest[..slots]));
    row("pi2-cache", &|slots| shipped(trace, &hottest[..slots]));
    row("fixed by profile", &|slots| fixed(trace, &hottest[..slots]));
    rival("LRU", Ranked::lru(trace, 1));
    rival("LRU-2", Ranked::lru(trace, 2));
    rival("Belady", Ranked::belady(trace));
    Ok(())
}

/// Every policy starts out empty.
fn report_routes(path: &Path, prompts: bool, sizes: &[usize]) -> Result<(), Box<dyn Error>> {
    let label = path.display().to_string();
    let text = std::fs::read_to_string(path).map_err(|error| format!("{label}: {error}"))?;
    let mut routes = Routes::parse(&text).map_err(|error| format!("{label}: {error}"))?;
    routes.tokens.retain(|token| prompts || !token.in_prompt);
    let (keys, batches) = (routes.keys, routes.batches());
    let lookups = batches.iter().filter(|batch| !batch.in_prompt).map(|batch| batch.uses.len());
    let row = table(&label, keys as usize, lookups.sum(), sizes)?;
    for policy in [Policy::Recent, Policy::Frequent] {
        row(&format!("{policy:?}"), &|slots| routes::shipped(policy, &batches, keys, slots as u32));
    }
    let rival =
        |name: &str, rival: Rival| row(name, &|slots| rival.replay(&batches, keys, slots as u32));
    rival("LRU", Rival::Lru);
    for half_life in [4.0, 8.0, 16.0, 32.0, 64.0] {
        rival(&format!("decayed frequency, halving in {half_life}"), Rival::Decayed { half_life });
    }
    rival("Belady", Rival::Belady);
    Ok(())
}

fn parse_sizes(text: &str) -> Result<Vec<usize>, &'static str> {
    let size = |word: &str| word.parse().ok().filter(|&size| size <= 100);
    text.split(',').map(size).collect::<Option<_>>().ok_or("sizes are whole numbers up to 100")
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut args = pico_args::Arguments::from_env();
    // `cargo test --benches` runs this too, without the flag, and should not take long.
    let default_steps = if args.contains("--bench") { 2048 } else { 4 };
    let sizes = args.opt_value_from_fn("--sizes", parse_sizes)?.unwrap_or(vec![2, 10, 25, 50]);
    let layers = args.opt_value_from_str("--layers")?.unwrap_or(4);
    let experts = args.opt_value_from_str("--experts")?.unwrap_or(1);
    let steps = args.opt_value_from_str("--steps")?.unwrap_or(default_steps);
    let prompts = args.contains("--prompts");
    match &args.finish()[..] {
        [] => report(&Trace::synthetic(layers, experts, steps), &sizes),
        [path] if !path.to_string_lossy().starts_with('-') => match Path::new(path) {
            path if path.extension() == Some("csv".as_ref()) => {
                report_routes(path, prompts, &sizes)
            }
            path => report(&Trace::read(path)?, &sizes),
        },
        extra => Err(format!("unexpected arguments {extra:?}").into()),
    }
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}\n\n{USAGE}");
    ExitCode::FAILURE
}

/// A policy's score with a cache of so many slots.
type Scorer<'a> = &'a dyn Fn(usize) -> Score;
