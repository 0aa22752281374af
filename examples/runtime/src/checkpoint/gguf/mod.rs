//! GGUF files, including PowerInfer's, presented in Hugging Face's spelling; and a writer.
//!
//! | In the file | In the checkpoint |
//! |---|---|
//! | Q and K permuted for RoPE, Falcon's regrouped QKV | put back in the original row order |
//! | `attn_qkv` in any other family | queries, keys and values apart |
//! | experts, stacked or one by one, with gate and up fused or not | a tensor for each, named as the family names them |
//! | no `output.weight` | no `lm_head.weight`, and `tie_word_embeddings` is true |
//! | `rope_freqs.weight` | the same name: each RoPE frequency is divided by its entry |
//! | `ffn_down_t`, and SmallThinker's transposed `ffn_down_exps` | the down projection's name with `_t` added, as `mlp.down_proj_t.weight`, a row for each neuron |
//! | `fc1`, `fc2` | `predictor.fc1.weight` and `fc2` beside the FFN's matrices, as `model.layers.0.mlp.predictor.fc1.weight` |
//! | `powerinfer.sparse_threshold` | `sparse_threshold` in the configuration of every PowerInfer file |

mod config;
mod header;
mod names;
mod text;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::file::WeightFile;
use super::tensor::{RowOrder, Tensor};
use super::{Contents, TextSource};
use crate::spec::Spec;
use crate::text::Tokenizer;
pub use header::{Header, Metadata, TensorInfo, Value, is_file};
pub use text::text_files;
pub use writer::Writer;

const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

pub(super) fn open(folder: &Path, parts: &[String]) -> Result<Contents> {
    let (mut files, mut stored, mut first) = (Vec::new(), BTreeMap::new(), None);
    for (file, part) in parts.iter().enumerate() {
        let path = folder.join(part);
        ensure!(path.exists(), "the part {} is missing; download it", path.display());
        let source = WeightFile::open(&path)?;
        let (mut header, extents) = Header::read(&source)?;
        let number =
            |key, default| header.metadata.get(key).and_then(Value::int).unwrap_or(default);
        let (index, count) = (number("split.no", 0), number("split.count", 1).max(1));
        ensure!(
            (index, count) == (file as i64, parts.len() as i64) || (count, parts.len()) == (1, 1),
            "{source} is part {} of {count}; keep the parts together, named NAME-00001-of-{count:05}.gguf \
             and so on",
            index.saturating_add(1)
        );
        for (TensorInfo { name, shape, kind }, extent) in header.tensors.drain(..).zip(extents) {
            let (offset, bytes) = (extent.start, extent.end - extent.start);
            let tensor = Tensor { file, offset, bytes, kind, shape, order: RowOrder::Same };
            if stored.insert(name.clone(), tensor).is_some() {
                bail!("{source} repeats the tensor {name:?}; download or convert it again");
            }
        }
        first.get_or_insert(header);
        files.push(source);
    }

    let Header { powerinfer, mut metadata, .. } = first.context("a model needs a file")?;
    if let Some(count) = metadata.get("split.tensors.count").and_then(Value::int) {
        ensure!(
            count == stored.len() as i64,
            "the parts of {} hold {} tensors, not {count}; download them all again",
            files[0],
            stored.len()
        );
    }
    let translate = || {
        let model = config::describe(&metadata, powerinfer, &stored)?;
        anyhow::Ok((names::translate(&model, stored)?, model.config))
    };
    let (tensors, config) = translate().with_context(|| format!("cannot use {}", files[0]))?;
    // PowerInfer's files are older than the key, and these are their models' own.
    if powerinfer && metadata.get(PRE_TOKENIZER).is_none() {
        let name = if config["model_type"] == "falcon" { "falcon" } else { "gpt-2" };
        metadata.set(PRE_TOKENIZER, Value::Text(name.into()));
    }
    metadata.0.retain(|key, _| key.starts_with("tokenizer.") || key == "general.name");
    Ok(Contents { config, files, tensors, text: TextSource::Gguf(metadata) })
}

/// Fails for a model that the headers of its parts already show to be unusable.
pub(crate) fn check(mut parts: Vec<Header>) -> Result<()> {
    let mut stored = BTreeMap::new();
    for tensor in parts.iter_mut().flat_map(|header| header.tensors.drain(..)) {
        let (bytes, TensorInfo { name, shape, kind }) = (tensor.bytes()?, tensor);
        stored
            .insert(name, Tensor { file: 0, offset: 0, bytes, kind, shape, order: RowOrder::Same });
    }
    let Header { powerinfer, metadata, .. } = parts.first().context("a model needs a file")?;
    let model = config::describe(metadata, *powerinfer, &stored)?;
    names::translate(&model, stored)?;
    Spec::from_config(&model.config)?;
    if !has_no_text(metadata) {
        Tokenizer::new(text_files(metadata)?)?;
    }
    Ok(())
}

/// Whether the file says that it has no tokenizer, as those for timing do.
pub(super) fn has_no_text(metadata: &Metadata) -> bool {
    let model = metadata.get("tokenizer.ggml.model");
    matches!(model, Some(Value::Text(name)) if name == "none" || name == "no_vocab")
}
