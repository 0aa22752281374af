//! The results file: a line of JSON for each comparison.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::bound::Bound;
use crate::workload::{Phase, Workload};

pub const FILE: &str = "results.jsonl";

/// One workload, run several times by each engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub workload: Workload,
    pub model: String,
    pub synthetic: bool,
    pub peer: String,
    pub peer_commit: String,
    pub cpu: String,
    pub threads: usize,
    /// What each engine was given beyond the workload.
    pub pi2_args: Vec<String>,
    pub peer_args: Vec<String>,
    pub first_token: Option<FirstToken>,
    pub pairs: Vec<Pair>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FirstToken {
    pub prompt_tokens: u32,
    pub ms: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pair {
    pub pi2_tok_s: f64,
    pub peer_tok_s: f64,
    /// What `peer_tok_s` comes from, where the bound takes a peer's place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound: Option<Bound>,
    /// All that pi2 said.
    pub report: Map<String, Value>,
}

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (&least, &most, count) = (values.first()?, values.last()?, values.len());
        Some(Self { least, median: values[count / 2].midpoint(values[(count - 1) / 2]), most })
    }
}

impl Record {
    fn spread(&self, value: impl Fn(&Pair) -> f64) -> Spread {
        Spread::of(self.pairs.iter().map(value)).expect("a record has pairs")
    }

    pub fn pi2_tok_s(&self) -> Spread {
        self.spread(|pair| pair.pi2_tok_s)
    }

    pub fn peer_tok_s(&self) -> Spread {
        self.spread(|pair| pair.peer_tok_s)
    }

    /// Taken within each pair, so that the machine's drift cancels.
    pub fn ratio(&self) -> Spread {
        self.spread(|pair| pair.pi2_tok_s / pair.peer_tok_s)
    }

    /// One of pi2's own figures, if it gave it.
    pub fn reported(&self, key: &str) -> Option<Spread> {
        Spread::of(self.pairs.iter().filter_map(|pair| pair.report.get(key)?.as_f64()))
    }

    /// A figure of each pair that has a bound.
    pub fn bounded(&self, value: impl Fn(&Pair, Bound) -> Option<f64>) -> Option<f64> {
        Some(Spread::of(self.pairs.iter().filter_map(|pair| value(pair, pair.bound?)))?.median)
    }

    /// The model, and whatever sets this run of it apart.
    pub fn subject(&self) -> String {
        let label = if self.synthetic { " (synthetic)" } else { "" };
        [&[format!("{}{label}", self.model)], &self.pi2_args[..]].concat().join(" ")
    }

    /// The peer, likewise.
    pub fn rival(&self) -> String {
        [std::slice::from_ref(&self.peer), &self.peer_args].concat().join(" ")
    }

    /// Whether this repeats `other`, if perhaps decoding for longer. A prompt's length is part of
    /// the comparison, as it sets the speed.
    fn repeats(&self, other: &Self) -> bool {
        let key = |it: &Self| {
            let Workload { row, phase, depth, budget, tokens, peer_tokens } = it.workload;
            let prompts = (phase == Phase::Prefill).then_some((tokens, peer_tokens));
            (
                row,
                phase,
                prompts,
                depth,
                budget,
                it.subject(),
                it.rival(),
                it.threads,
                it.cpu.clone(),
            )
        };
        key(self) == key(other)
    }

    pub fn append_to(&self, mut file: &File) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        file.write_all(line.as_bytes()).context("cannot append to the results")
    }
}

/// The latest record of each comparison, named rows first.
pub fn load(path: &Path) -> Result<Vec<Record>> {
    let text = fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read the results in {}", path.display()))?;
    let mut records: Vec<Record> = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let record = parse(line);
        let record = record.with_context(|| format!("{}, line {number}", path.display()))?;
        records.retain(|earlier| !record.repeats(earlier));
        records.push(record);
    }
    ensure!(!records.is_empty(), "{} holds no results; use `run` first", path.display());
    records.sort_by_key(|Record { workload: it, .. }| (it.row.is_none(), it.row, it.depth));
    Ok(records)
}

fn parse(line: &str) -> Result<Record> {
    let record: Record = serde_json::from_str(line)?;
    let timed = |pair: &Pair| is_speed(pair.pi2_tok_s) && is_speed(pair.peer_tok_s);
    ensure!(!record.pairs.is_empty() && record.pairs.iter().all(timed), "a speed is missing");
    Ok(record)
}

pub fn is_speed(tok_s: f64) -> bool {
    (1e-9..1e9).contains(&tok_s)
}
