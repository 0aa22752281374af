//! One run of each engine.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::results::is_speed;
use crate::vectors;
use crate::workload::{Flash, Phase, Row, Workload};

/// A program, its model, and what it is told on every run.
pub struct Engine<'a> {
    pub program: PathBuf,
    pub model: &'a Path,
    pub threads: usize,
    pub args: &'a [String],
}

impl Engine<'_> {
    /// Adds the options that both programs spell alike.
    fn test(&self, command: &mut Command, workload: &Workload, tokens: u32) {
        let [prompt, decode] = match workload.phase {
            Phase::Prefill => [tokens, 0],
            Phase::Decode => [0, tokens],
        };
        command.args(["-p", &prompt.to_string(), "-n", &decode.to_string()]);
        command.args(["--threads", &self.threads.to_string()]).args(self.args);
        if workload.depth > 0 {
            command.args(["-d", &workload.depth.to_string()]);
        }
    }
}

pub struct Pi2<'a>(pub Engine<'a>);

/// A speed, and the whole report that it comes from.
type Timing = (f64, Map<String, Value>);

impl Pi2<'_> {
    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.0.program);
        command.arg(name).arg(self.0.model).arg("--json");
        command
    }

    /// Times random tokens.
    pub fn run(&self, workload: &Workload, options: &[&str]) -> Result<Timing> {
        let mut command = self.command("bench");
        self.0.test(command.args(options), workload, workload.tokens);
        time(command, workload)
    }

    /// Times the model's own greedy text.
    pub fn write(&self, workload: &Workload, flash: &Flash) -> Result<Timing> {
        let mut command = self.command("run");
        command.args(flash.arguments).args(["--temp", "0", "-n", &workload.tokens.to_string()]);
        command.args(["--threads", &self.0.threads.to_string()]).args(self.0.args);
        let (speed, report) = time(command, workload)?;

        let tokens = report.get("tokens").and_then(Value::as_array).map_or(&[][..], |it| it);
        let (count, wanted) = (tokens.len(), workload.tokens as usize);
        ensure!(count == wanted, "the answer ended after {count} of {wanted} tokens");
        ensure!(
            flash.first_token.is_none_or(|first| (first..).zip(tokens).all(|(id, it)| *it == id)),
            "the model does not replay routes for so long; make it with `pi2 synth 30b --routes`"
        );
        Ok((speed, report))
    }

    /// Decodes with the whole model in memory, after prompts that bring the experts in.
    pub fn resident_tok_s(&self, workload: &Workload) -> Result<f64> {
        let mut command = self.command("bench");
        command.args(["--cache", "100%", "-p", "128", "-n", &workload.tokens.to_string()]);
        command.args(["--threads", &self.0.threads.to_string()]);
        let timing = time(command, &Workload { budget: None, ..*workload });
        let remedy = "cannot time the model in memory; give its speed with --resident-tok-s";
        let (speed, report) = timing.context(remedy)?;
        let hit_rate = report.get("hit_rate").and_then(Value::as_f64);
        ensure!(hit_rate >= Some(0.999), "{remedy}: it read from flash");
        Ok(speed)
    }

    /// The bytes of the experts that one token uses.
    pub fn routed_bytes(&self) -> Result<f64> {
        let report: Value = serde_json::from_str(&output(&mut self.command("inspect"))?)?;
        let sum = || {
            let chosen = report["model"]["router"]["chosen"].as_f64()?;
            let expert = |it: &Value| Some(it["ffn_bytes"].as_f64()? / it["banks"].as_f64()?);
            Some(chosen * report["layers"].as_array()?.iter().map(expert).sum::<Option<f64>>()?)
        };
        sum().context("this row needs a mixture of experts")
    }
}

fn time(mut command: Command, workload: &Workload) -> Result<Timing> {
    if let Some(budget) = workload.budget {
        command.args(["--memory", &budget.to_string()]);
    }
    // A cache of experts must start with nothing that an earlier run taught it.
    let home = (workload.row >= Some(Row::K)).then(tempfile::tempdir).transpose()?;
    command.envs(home.iter().map(|home| ("PI2_HOME", home.path())));
    let report: Map<_, _> =
        serde_json::from_str(&output(&mut command)?).context("pi2 printed no JSON object")?;
    let key = format!("{}_tok_s", workload.phase.name());
    let speed = report.get(&key).and_then(Value::as_f64).filter(|&it| is_speed(it));
    Ok((speed.with_context(|| format!("pi2 reported no {key}"))?, report))
}

pub struct Peer<'a> {
    engine: Engine<'a>,
    /// Forks of llama.cpp lack the options for loading, and map the file unless asked to repack.
    has_load_options: bool,
}

/// What llama-bench says of one test.
#[derive(Deserialize)]
pub struct PeerReport {
    pub avg_ts: f64,
    #[serde(default)]
    pub build_commit: String,
    #[serde(default)]
    pub cpu_info: String,
}

impl<'a> Peer<'a> {
    /// Refuses a peer that cannot be compared with fairly.
    pub fn new(engine: Engine<'a>) -> Result<Self> {
        let program = &engine.program;
        let help = Command::new(program).arg("--help").stdin(Stdio::null()).output();
        let help = help.with_context(|| format!("cannot run {}", program.display()))?;
        let help = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).into_owned();
        vectors::check(program, &help)?;
        let has_load_options = help.contains("--load-mode") || !help.contains("--mmap");
        Ok(Self { engine, has_load_options })
    }

    pub fn run(&self, workload: &Workload) -> Result<PeerReport> {
        let mut command = Command::new(&self.engine.program);
        command.arg("-m").arg(self.engine.model).args(["-r", "1", "-o", "json"]);
        self.engine.test(&mut command, workload, workload.peer_tokens);
        if workload.peer_budget().is_some() && self.has_load_options {
            // Repacking copies the weights, which do not fit.
            command.args(["--repack", "0", "-lm", "mmap"]);
        }
        // Some forks log to standard output, so the array may start anywhere.
        let text = output(&mut command)?;
        let tests = text.match_indices('[').find_map(|(start, _)| {
            serde_json::Deserializer::from_str(&text[start..]).into_iter().next()?.ok()
        });
        let tests: Vec<PeerReport> = tests.context("the peer printed no JSON array of tests")?;
        let Ok([test]) = <[_; 1]>::try_from(tests) else {
            anyhow::bail!("the peer must run exactly one test; check --peer-arg");
        };
        ensure!(is_speed(test.avg_ts), "the peer reported a speed of {}", test.avg_ts);
        Ok(test)
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let last = errors.trim_end().lines().next_back().unwrap_or("no message");
    ensure!(output.status.success(), "{command:?} failed ({}): {last}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The file that `program` names, searching `PATH` as a shell would.
pub fn locate(program: &Path) -> PathBuf {
    let path = std::env::var_os("PATH").filter(|_| program.components().count() == 1);
    let mut found = path.iter().flat_map(std::env::split_paths).map(|it| it.join(program));
    found.find(|file| file.is_file()).unwrap_or_else(|| Path::new(".").join(program))
}
