//! `pi2 synth`: models of random weights, for measuring speed.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use pi2_io::Backend;

use super::{Stop, child, note};
use crate::pack::ModelFile;
use crate::size::Size;
use crate::synth::{NOTE, Routes, Shape, Synth};

#[derive(clap::Args)]
pub(super) struct Args {
    /// How large a model to make
    #[arg(default_value = "small")]
    shape: Preset,
    /// Where to write it [default: synth-SHAPE.pi2]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Gate by SiLU, so that every neuron is computed
    #[arg(long)]
    silu: bool,
    /// Write a Q4_0 GGUF file for llama-bench, as an output named *.gguf does
    #[arg(long)]
    gguf: bool,
    /// Change the number of layers
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    layers: Option<u16>,
    /// Change the number of experts, of which a token uses two
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    experts: Option<u16>,
    /// For 30b: a CSV file of a real model's routes, which the greedy text will replay
    #[arg(long, value_name = "FILE", conflicts_with_all = ["experts", "silu"])]
    routes: Option<PathBuf>,
    /// Seed of the weights
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// 45 MB, to try things on
    Small,
    /// Like Mistral 7B: 5 GB
    #[value(name = "7b", alias = "7B")]
    Seven,
    /// Like Qwen3-30B-A3B, with --routes: 17 GB
    #[value(name = "30b", alias = "30B")]
    Thirty,
    /// Like Mixtral 8x7B: 34 GB
    #[value(name = "47b", alias = "47B")]
    FortySeven,
}

pub(super) fn synth(args: &Args) -> Result<()> {
    let (name, preset) = match args.shape {
        Preset::Small => ("small", Shape::SMALL),
        Preset::Seven => ("7b", Shape::SEVEN_B),
        Preset::Thirty => ("30b", Shape::THIRTY_B),
        Preset::FortySeven => ("47b", Shape::FORTY_SEVEN_B),
    };
    ensure!(
        args.routes.is_some() == matches!(args.shape, Preset::Thirty),
        Stop::Usage("the shape 30b needs --routes FILE, and no other shape takes it")
    );
    let routes = args.routes.as_deref().map(Routes::read).transpose()?;
    let usual = routes.as_ref().map_or(preset.layers, |it| it.layers().min(preset.layers));
    let layers = args.layers.map_or(usual, usize::from);
    let experts = args.experts.map_or(preset.experts, usize::from);
    let synth = Synth::new(Shape { layers, experts, silu: args.silu, ..preset }, args.seed)?;
    let synth = routes.into_iter().try_fold(synth, Synth::replaying)?;

    let ending = if args.gguf {
        ".gguf"
    } else if args.silu {
        "-silu.pi2"
    } else {
        ".pi2"
    };
    let path = &args.output.clone().unwrap_or_else(|| format!("synth-{name}{ending}").into());
    ensure!(
        !args.gguf || path.extension() != Some("pi2".as_ref()),
        Stop::Usage("a file named *.pi2 is taken for a pack; name it *.gguf, or leave out --gguf")
    );
    // A slip of the hand must not replace a real model with noise.
    let occupied = path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
    ensure!(
        !occupied || is_synthetic(path),
        "{} exists and is not a synthetic model; remove it or choose another name",
        path.display()
    );
    child::clear_up_on_signals()?;
    let started = Instant::now();
    let is_gguf = args.gguf || path.extension().is_some_and(|it| it == "gguf");
    if is_gguf { synth.write_gguf(path) } else { synth.write_pack(path) }?;
    let (size, seconds) = (Size(path.metadata()?.len()), started.elapsed().as_secs_f64());
    let command = match (is_gguf, &args.routes, path.display()) {
        (true, _, path) => format!("llama-bench -m {path}"),
        (false, Some(_), path) => format!("pi2 run --raw --temp 0 -n 128 {path} a"),
        (false, None, path) => format!("pi2 bench {path}"),
    };
    note(format!("wrote a synthetic model ({size}) in {seconds:.1} s; try `{command}`"));
    Ok(())
}

/// A pack says so in its notes, and a GGUF file in its name, which is near its start.
fn is_synthetic(path: &Path) -> bool {
    let mut head = [0; 256];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut head));
    if read.is_ok() && head.starts_with(b"GGUF") {
        return String::from_utf8_lossy(&head).contains(crate::synth::GGUF_NAME);
    }
    ModelFile::open(path, Backend::Auto).is_ok_and(|file| file.manifest.notes.contains_key(NOTE))
}
