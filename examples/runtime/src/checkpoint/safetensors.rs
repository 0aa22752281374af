//! Reads the headers of a Hugging Face folder's safetensors files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;

use super::file::{WeightFile, read_json};
use super::tensor::{MAX_TENSORS, RowOrder, Tensor, TensorType};
use super::{Contents, TextSource};
use crate::spec::Spec;

/// Room for 60,000 tensors in one file. Parsing takes up to ten times this much memory.
const MAX_HEADER_BYTES: u64 = 8 << 20;

/// Masks and counters that old versions of `transformers` saved among the weights.
const BUFFERS: [&str; 3] = [".position_ids", ".attn.bias", ".attention.bias"];

/// Granite and transformers 5 stack a layer's experts in two tensors. These are the matrices of an
/// expert in each.
const STACKED: [(&str, &[&str]); 4] = [
    ("input_linear.weight", &["gate_proj", "up_proj"]),
    ("output_linear.weight", &["down_proj"]),
    ("experts.gate_up_proj", &["gate_proj", "up_proj"]),
    ("experts.down_proj", &["down_proj"]),
];

pub(super) fn open(folder: &Path, shards: &[String]) -> Result<Contents> {
    let config = read_config(folder)?;
    let mut files: Vec<WeightFile> = Vec::new();
    let mut tensors = BTreeMap::new();
    for shard in shards {
        let path = folder.join(shard);
        ensure!(path.exists(), "the shard {} is missing; download it", path.display());
        let source = WeightFile::open(&path)?;
        let (header, start) = read_header(&source)?;
        for (name, info) in BTreeMap::from_iter(header.tensors()) {
            let kind = match info.dtype {
                Dtype::F32 => TensorType::F32,
                Dtype::F16 => TensorType::F16,
                Dtype::BF16 => TensorType::BF16,
                _ if BUFFERS.iter().any(|buffer| name.ends_with(buffer)) => continue,
                other => bail!(
                    "the tensor {name:?} in {source} has the unsupported type {other}; use weights \
                     in F32, F16 or BF16"
                ),
            };
            // The size check cannot see the other dimensions of an empty tensor.
            ensure!(
                !info.shape.contains(&0),
                "the tensor {name:?} in {source} is empty; export the model again"
            );
            let (begin, end) = info.data_offsets;
            let tensor = Tensor {
                file: files.len(),
                offset: start + begin as u64,
                bytes: (end - begin) as u64,
                kind,
                shape: info.shape.clone(),
                order: RowOrder::Same,
            };
            let is_gpt2 = config["model_type"] == "gpt2";
            for (name, tensor) in
                if is_gpt2 { transpose_gpt2(name, tensor) } else { unstack(name, tensor) }
            {
                if let Some(earlier) = tensors.insert(name.clone(), tensor) {
                    bail!(
                        "the tensor {name:?} is in both {} and {source}; download the model again",
                        files.get(earlier.file).unwrap_or(&source)
                    );
                }
                ensure!(
                    tensors.len() <= MAX_TENSORS,
                    "{source} has over {MAX_TENSORS} tensors; download it again"
                );
            }
        }
        files.push(source);
    }
    Ok(Contents { config, files, tensors, text: TextSource::Folder(folder.to_owned()) })
}

/// Gives stacked experts the names that they have when stored one by one.
fn unstack(name: String, tensor: Tensor) -> Box<dyn Iterator<Item = (String, Tensor)>> {
    let stacked = STACKED.iter().find_map(|(end, parts)| Some((name.strip_suffix(end)?, *parts)));
    match (stacked, &tensor.shape[..]) {
        (Some((module, parts)), &[experts, rows, width]) if rows.is_multiple_of(parts.len()) => {
            let (module, count) = (module.to_owned(), experts * parts.len());
            let bytes = tensor.bytes / count as u64;
            Box::new((0..count).map(move |index| {
                let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
                let offset = tensor.offset + index as u64 * bytes;
                let matrix =
                    Tensor { offset, bytes, shape: vec![rows / parts.len(), width], ..tensor };
                (format!("{module}experts.{expert}.{part}.weight"), matrix)
            }))
        }
        _ => Box::new(std::iter::once((name, tensor))),
    }
}

/// Gives GPT-2's tensors the usual shapes. It stores a matrix with a row for each input, has query, key and
/// value side by side, and saves its causal mask.
fn transpose_gpt2(name: String, tensor: Tensor) -> Box<dyn Iterator<Item = (String, Tensor)>> {
    if [".attn.bias", ".attn.masked_bias"].iter().any(|mask| name.ends_with(mask)) {
        return Box::new(std::iter::empty());
    }
    let names = match name.contains(".c_attn.") {
        true => ["q_proj", "k_proj", "v_proj"].map(|part| name.replace("c_attn", part)).to_vec(),
        false => vec![name],
    };
    let (parts, is_linear) =
        (names.len(), |name: &str| name.contains(".attn.") || name.contains(".mlp."));
    Box::new(names.into_iter().enumerate().map(move |(part, name)| {
        let tensor = match tensor.shape[..] {
            [inputs, count] if is_linear(&name) && count.is_multiple_of(parts) => {
                let order = RowOrder::Columns { count, first: part * count / parts };
                Tensor { shape: vec![count / parts, inputs], order, ..tensor }
            }
            [count] if count.is_multiple_of(parts) => {
                let bytes = tensor.bytes / parts as u64;
                let offset = tensor.offset + part as u64 * bytes;
                Tensor { offset, bytes, shape: vec![count / parts], ..tensor }
            }
            _ => tensor.clone(),
        };
        (name, tensor)
    }))
}

pub(crate) fn read_config(folder: &Path) -> Result<Value> {
    let path = folder.join("config.json");
    ensure!(path.exists(), "{} is missing; copy it from the model's repository", path.display());
    let config = read_json(&path)?;
    let quantization = &config["quantization_config"];
    if !quantization.is_null() {
        let method = quantization["quant_method"].as_str().unwrap_or("unknown");
        let fault = format!("{} has a quantization_config (method {method:?})", path.display());
        // Unquantised weights would not help with a family that the runtime lacks.
        Spec::check_family(&config).map_err(|error| anyhow!("{fault}, and {error}"))?;
        bail!("{fault}, which is not supported; use the unquantised model or a GGUF file");
    }
    Ok(config)
}

/// Returns the header and where the data start.
fn read_header(source: &WeightFile) -> Result<(Metadata, u64)> {
    let mut length = [0; 8];
    source.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER_BYTES,
        "{source} claims a header of {length} bytes, over the limit of {} MiB; download it again",
        MAX_HEADER_BYTES >> 20
    );
    let mut json = vec![0; length as usize];
    source.read_at(8, &mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|error| {
        let reason: String = error.to_string().escape_debug().take(200).collect();
        anyhow!("{source} has a damaged header ({reason}); download it again")
    })?;

    let start = 8 + length;
    let end = start.saturating_add(header.data_len() as u64);
    if source.len < end {
        return Err(source.truncated(end));
    }
    ensure!(source.len == end, "{source} has extra bytes after its tensors; download it again");
    Ok((header, start))
}
