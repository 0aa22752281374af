//! Reads a model's files: safetensors or GGUF, in one file or several.
//!
//! Whatever the format, a [`Checkpoint`] looks like a Hugging Face folder: its configuration has
//! the keys of `config.json`, and its tensors have the names, shapes and row order that
//! `transformers` uses. Stacked experts become a tensor each, and [`gguf`] lists the few additions.
//!
//! Tensors are read on demand with positioned reads, so memory does not grow with the model and
//! several threads can share one checkpoint.

mod extent;
mod file;
pub mod gguf;
mod identity;
mod json;
pub(crate) mod layout;
mod safetensors;
mod tensor;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub(crate) use self::safetensors::read_config;
use crate::text::{TextFiles, Tokenizer};
pub use extent::Extent;
use file::WeightFile;
pub(crate) use file::{read_json, refuse_lfs_pointer};
pub use identity::Stamp;
use layout::Layout;
use tensor::Tensor;
pub use tensor::TensorType;

/// How much of a tensor is read at a time on its way to `f32`.
const STEP_BYTES: usize = 256 << 10;

/// An open model.
pub struct Checkpoint {
    contents: Contents,
}

/// What each format's reader produces.
struct Contents {
    config: Value,
    files: Vec<WeightFile>,
    tensors: BTreeMap<String, Tensor>,
    text: TextSource,
}

enum TextSource {
    Folder(PathBuf),
    Gguf(gguf::Metadata),
}

impl Checkpoint {
    /// Opens a model folder, a safetensors file beside its `config.json`, or a GGUF file. Any one
    /// part of a sharded or split model stands for the whole.
    ///
    /// # Errors
    /// A file is missing, truncated or malformed, or holds something unsupported.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let contents = match Layout::of_path(path.as_ref())? {
            (folder, Layout::Gguf(parts)) => gguf::open(&folder, &parts)?,
            (folder, Layout::Safetensors(shards)) => safetensors::open(&folder, &shards)?,
            (folder, Layout::Index) => safetensors::open(&folder, &layout::shards(&folder)?)?,
        };
        Ok(Self { contents })
    }

    /// The model's `config.json`, or its equivalent.
    pub fn config(&self) -> &Value {
        &self.contents.config
    }

    /// Every tensor's name, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.contents.tensors.keys().map(String::as_str)
    }

    /// A tensor's dimensions, outermost first: `[outputs, inputs]` for a linear layer.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.contents.tensors.get(name)?.shape)
    }

    /// How a tensor is stored.
    pub fn source_type(&self, name: &str) -> Option<TensorType> {
        Some(self.contents.tensors.get(name)?.kind)
    }

    /// Hashes the configuration, the tokenizer and every byte of every tensor, wherever they are
    /// kept.
    ///
    /// # Errors
    /// A file cannot be read.
    pub fn fingerprint(&self) -> Result<u64> {
        identity::fingerprint(&self.contents)
    }

    /// Looks at the files as they are now. While that gives the same, so does the fingerprint.
    ///
    /// # Errors
    /// A file cannot be read.
    pub fn stamp(&self) -> Result<Stamp> {
        identity::stamp(&self.contents)
    }

    /// Reads a whole tensor.
    ///
    /// # Errors
    /// It is absent or unreadable, or holds NaN or infinity.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        self.read_rows(name, 0..self.tensor(name)?.rows())
    }

    /// Reads a range of the outermost dimension.
    ///
    /// # Errors
    /// As for [`read`](Self::read), or the tensor has no such rows.
    pub fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let (tensor, row_bytes) = self.locate(name, &rows)?;
        let width = tensor.row_len();
        let mut values = vec![0.0; rows.len() * width];
        let step = (STEP_BYTES / row_bytes.max(1)).max(1);
        let mut bytes = Vec::new();
        for (first, part) in rows.step_by(step).zip(values.chunks_mut((step * width).max(1))) {
            bytes.resize(part.len() / width * row_bytes, 0);
            tensor.read_rows(&self.contents.files[tensor.file], first, row_bytes, &mut bytes)?;
            tensor.kind.dequantize(&bytes, part)?;
            self.check_finite(name, tensor, part)?;
        }
        Ok(values)
    }

    /// Reads rows as they are stored.
    ///
    /// # Errors
    /// As for [`read_rows`](Self::read_rows).
    pub fn read_blocks(&self, name: &str, rows: Range<usize>) -> Result<Vec<u8>> {
        let (tensor, row_bytes) = self.locate(name, &rows)?;
        let mut bytes = vec![0; rows.len() * row_bytes];
        tensor.read_rows(&self.contents.files[tensor.file], rows.start, row_bytes, &mut bytes)?;
        let mut values = vec![0.0; tensor.row_len()];
        for row in bytes.chunks_exact(row_bytes.max(1)) {
            tensor.kind.dequantize(row, &mut values)?;
            self.check_finite(name, tensor, &values)?;
        }
        Ok(bytes)
    }

    /// Whether it is a GGUF file that says that it has no tokenizer, as those for timing do.
    pub fn is_without_text(&self) -> bool {
        matches!(&self.contents.text, TextSource::Gguf(metadata) if gguf::has_no_text(metadata))
    }

    /// The tokenizer and chat template.
    ///
    /// # Errors
    /// The model has no tokenizer, or one that [`Tokenizer::new`] would refuse.
    pub fn text(&self) -> Result<TextFiles> {
        let files = match &self.contents.text {
            TextSource::Folder(folder) => TextFiles::from_folder(folder)?,
            TextSource::Gguf(metadata) => gguf::text_files(metadata)?,
        };
        // Better to fail now than after a long conversion.
        Tokenizer::new(files.clone())?;
        Ok(files)
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.contents.tensors.get(name).with_context(|| {
            format!("the model has no tensor {name:?}; check that its weights match its config")
        })
    }

    /// Finds a tensor that has these rows, and the bytes in each.
    fn locate(&self, name: &str, rows: &Range<usize>) -> Result<(&Tensor, usize)> {
        let tensor = self.tensor(name)?;
        ensure!(
            rows.start <= rows.end && rows.end <= tensor.rows(),
            "the tensor {name:?} has {} rows, not {rows:?}; check that the weights match the config",
            tensor.rows()
        );
        let Some(row_bytes) = tensor.kind.bytes(tensor.row_len()) else {
            bail!("the vector {name:?} is stored as {:?}; keep vectors in F32", tensor.kind);
        };
        Ok((tensor, row_bytes))
    }

    fn check_finite(&self, name: &str, tensor: &Tensor, values: &[f32]) -> Result<()> {
        ensure!(
            // Folding has no early exit, which lets it vectorise.
            values.iter().fold(true, |finite, value| finite & value.is_finite()),
            "the tensor {name:?} in {} holds NaN or infinity; download or export the model again",
            self.contents.files[tensor.file]
        );
        Ok(())
    }
}
