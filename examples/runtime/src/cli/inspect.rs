//! `pi2 inspect`.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pi2_io::Backend;
use pi2_sched::{BankId, BankInfo};
use serde::Serialize;
use serde_json::json;

use super::{cache, print};
use crate::convert;
use crate::pack::{self, Manifest};
use crate::size::Size;
use crate::spec::Spec;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A pack, or a model folder, GGUF file or Hugging Face id whose cached pack to describe
    model: PathBuf,
    /// Print one JSON object and no text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    conversion: convert::Options,
}

/// One layer's FFN. Shares and errors are means over its experts, and the predictor named is
/// the largest.
#[derive(Serialize)]
struct Layer {
    layer: u32,
    banks: usize,
    neurons: usize,
    bits: usize,
    ffn_bytes: u64,
    predictor_bytes: u64,
    predictor: Option<Predictor>,
    selected_share: Option<f32>,
    recall: Option<f32>,
    quantization_error: Option<f32>,
    prediction_error: Option<f32>,
}

#[derive(Serialize)]
struct Predictor {
    rank: Option<usize>,
    bits: usize,
    rectified: bool,
    product: bool,
}

impl Predictor {
    fn name(&self) -> String {
        match (self.rank, self.bits) {
            (Some(rank), _) if self.rectified => format!("own, rank {rank}"),
            (Some(rank), _) => format!("rank {rank}"),
            (None, bits) if self.product => format!("{bits}-bit gate, up"),
            (None, bits) => format!("{bits}-bit gate"),
        }
    }
}

impl Layer {
    fn of(banks: &[BankInfo]) -> Self {
        let mean = |value: fn(&BankInfo) -> Option<f32>| {
            let values: Vec<f32> = banks.iter().filter_map(value).collect();
            (!values.is_empty()).then(|| values.iter().sum::<f32>() / values.len() as f32)
        };
        let shapes = banks.iter().filter_map(|bank| bank.predictor);
        let predictor = shapes.max_by_key(|shape| shape.rank().unwrap_or(usize::MAX));
        let predictor = predictor.map(|shape| Predictor {
            rank: shape.rank(),
            bits: shape.encoding().bits(),
            rectified: shape.is_rectified(),
            product: shape.is_product(),
        });
        Self {
            layer: banks[0].layer.0,
            banks: banks.len(),
            neurons: banks[0].neurons,
            bits: banks[0].format.row().encoding().bits(),
            ffn_bytes: banks.iter().map(BankInfo::bundle_bytes).sum(),
            predictor_bytes: banks.iter().map(BankInfo::predictor_bytes).sum(),
            predictor,
            selected_share: mean(|bank| bank.quality.selected_share),
            recall: mean(|bank| bank.quality.recall),
            quantization_error: mean(|bank| bank.quality.quantization_error),
            prediction_error: mean(|bank| bank.quality.prediction_error),
        }
    }

    const HEADINGS: [&str; 9] = [
        "layer",
        "neurons",
        "bits",
        "predictor",
        "size",
        "selected",
        "recall",
        "rounding error",
        "skipping error",
    ];

    fn cells(&self) -> [String; 9] {
        let percent = |it: Option<f32>| it.map_or("-".into(), |it| format!("{:.1}%", 100.0 * it));
        let experts = if self.banks > 1 { format!("{} x ", self.banks) } else { String::new() };
        [
            self.layer.to_string(),
            format!("{experts}{}", self.neurons),
            self.bits.to_string(),
            self.predictor.as_ref().map_or("-".into(), Predictor::name),
            self.predictor.as_ref().map_or("-".into(), |_| Size(self.predictor_bytes).to_string()),
            percent(self.selected_share),
            percent(self.recall),
            percent(self.quantization_error),
            percent(self.prediction_error),
        ]
    }
}

pub(super) fn inspect(args: &Args) -> Result<()> {
    let pack = cache::pack_for(&args.model, &args.conversion, None)?;
    let text = describe(&pack, args).with_context(|| pack.display().to_string())?;
    print(&(text + "\n"))
}

fn describe(path: &Path, args: &Args) -> Result<String> {
    let mut pack = pack::open(path, Backend::Auto, None)?;
    // A pack made by another program has only the FFNs.
    let manifest = Manifest::read(&mut pack)?;
    let banks =
        (0..BankInfo::count(&mut pack)?).map(|bank| BankInfo::read(&mut pack, BankId(bank)));
    let banks = banks.collect::<Result<Vec<_>, _>>()?;
    let layers: Vec<_> = banks.chunk_by(|a, b| a.layer == b.layer).map(Layer::of).collect();

    let (tokenizer, size) = (pack::has_tokenizer(&mut pack)?, pack.size());
    let resident = manifest.as_ref().map_or(Ok(0), Manifest::resident_bytes)?;
    let (spec, notes) = manifest.map(|it| (it.spec, it.notes)).unzip();
    let notes = notes.unwrap_or_default();
    let ffn: u64 = layers.iter().map(|layer| layer.ffn_bytes).sum();
    let predictors: u64 = layers.iter().map(|layer| layer.predictor_bytes).sum();
    if args.json {
        let object = json!({
            "file_bytes": size,
            "weight_bytes": resident + ffn,
            "resident_bytes": resident,
            "ffn_bytes": ffn,
            "predictor_bytes": predictors,
            "tokenizer": tokenizer,
            "notes": notes,
            "model": spec,
            "layers": layers,
        });
        return Ok(object.to_string());
    }

    let mut facts = match &spec {
        Some(spec) => model_facts(spec, tokenizer),
        None => vec![("model", "none: the pack was made by another program".into())],
    };
    facts.extend([
        ("weights", format!("{} ({} bytes)", Size(resident + ffn), resident + ffn)),
        ("  resident", Size(resident).to_string()),
        ("  FFN", Size(ffn).to_string()),
        ("predictors", Size(predictors).to_string()),
        ("file", Size(size).to_string()),
    ]);
    let mut out = String::new();
    for (label, text) in facts.into_iter().chain(notes.iter().map(|(k, v)| (&**k, v.clone()))) {
        writeln!(out, "{label:<12} {}", text.escape_debug())?;
    }
    let rows = layers.iter().map(Layer::cells);
    let rows: Vec<_> = [Layer::HEADINGS.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:>0$}", width(at)));
        write!(out, "\n{}", cells.collect::<Vec<_>>().join("  "))?;
    }
    Ok(out)
}

fn model_facts(spec: &Spec, tokenizer: bool) -> Vec<(&'static str, String)> {
    let (heads, gated) = (spec.heads, if spec.ffn.gated { "gated" } else { "ungated" });
    let chosen = spec.router.map(|router| format!(", {} experts for each token", router.chosen));
    let lack = if tokenizer { "" } else { ", no tokenizer" };
    vec![
        ("family", spec.family.clone()),
        ("shape", format!("{} layers of width {}", spec.layers.len(), spec.width)),
        ("attention", format!("{} heads of {}, {} for keys", heads.query, heads.dim, heads.kv)),
        ("FFN", format!("{gated} {:?}{}", spec.ffn.activation, chosen.unwrap_or_default())),
        ("context", format!("{} tokens", spec.context)),
        ("vocabulary", format!("{}{lack}", spec.vocabulary)),
    ]
}
