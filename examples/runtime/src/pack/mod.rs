//! What the runtime keeps in a pack beside the scheduler's banks: a manifest, the tokenizer and
//! the resident tensors.

mod embeddings;
mod flash;
mod manifest;
mod resident;
mod writer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use flash::{Flash, Pack, Simulation, open};
pub use manifest::{Manifest, MatrixEntry, Owner, VectorsEntry};
use pi2_io::{Backend, FileStorage, Section, Tag};
use pi2_sched::BankInfo;
pub(crate) use resident::Resident;
pub use writer::{ModelWriter, Quantized};

use crate::size::Size;
use crate::spec::{Dense, Spec};
use crate::text::{TextFiles, Tokenizer};

/// The [`Manifest`], in JSON.
const MANIFEST: Tag = Tag(*b"modl");
/// The [`TextFiles`], if there are any.
const TEXT: Tag = Tag(*b"text");
/// Quantised rows, one section for each of [`Manifest::matrices`].
const MATRIX: Tag = Tag(*b"matx");
/// Little-endian `f32`s, one section for each of [`Manifest::vectors`].
const VECTORS: Tag = Tag(*b"vecs");

const MAX_MANIFEST: Size = Size(4 << 20);
const MAX_TEXT: Size = Size(160 << 20);

/// An open pack, of which only the manifest has been read.
pub struct ModelFile {
    /// Where it is.
    pub path: PathBuf,
    /// Its contents.
    pub pack: Pack,
    /// What it holds.
    pub manifest: Manifest,
}

impl ModelFile {
    /// Opens the pack at `path`.
    pub fn open(path: &Path, backend: Backend) -> Result<Self> {
        Self::simulate(path, backend, None)
    }

    /// The same, with reads slowed to the pace of other flash.
    pub fn simulate(path: &Path, backend: Backend, flash: Option<Simulation>) -> Result<Self> {
        let open = || {
            let mut pack = open(path, backend, flash)?;
            let manifest = Manifest::read(&mut pack)?;
            let manifest = manifest.context("the pack holds no whole model; use `pi2 convert`")?;
            anyhow::Ok(Self { path: path.to_owned(), pack, manifest })
        };
        open().with_context(|| path.display().to_string())
    }

    /// What reads the file.
    pub fn storage(&self) -> &FileStorage {
        self.pack.reader().storage().file()
    }

    /// What the model is.
    pub fn spec(&self) -> &Spec {
        &self.manifest.spec
    }

    /// Loads the tokenizer.
    pub fn tokenizer(&mut self) -> Result<Tokenizer> {
        let mut load = || {
            let bytes = read_section(&mut self.pack, TEXT, MAX_TEXT)?;
            let bytes = bytes.context("the pack has no tokenizer, so only `pi2 bench` runs it")?;
            let files = TextFiles::from_bytes(&bytes)?;
            drop(bytes);
            Tokenizer::new(files)
        };
        load().with_context(|| self.path.display().to_string())
    }
}

impl Manifest {
    /// Reads the manifest, which a pack made by another program lacks.
    pub fn read(pack: &mut Pack) -> Result<Option<Self>> {
        read_section(pack, MANIFEST, MAX_MANIFEST)?.map(|json| Self::parse(&json)).transpose()
    }
}

/// Whether there is a tokenizer. Without one a model can only be timed.
pub fn has_tokenizer(pack: &mut Pack) -> Result<bool> {
    Ok(pack.section(TEXT, 0)?.is_some())
}

/// What an entry holds, in words, as far as that is known.
pub fn describe(manifest: Option<&Manifest>, tag: Tag, index: u32) -> Option<String> {
    let index = index as usize;
    Some(match tag {
        MANIFEST => "the model's description".to_owned(),
        TEXT => "the tokenizer".to_owned(),
        MATRIX => match *manifest?.matrices.get(index)? {
            MatrixEntry { layer: Some(layer), role, .. } => {
                format!("the attention matrix {role:?} of layer {layer}")
            }
            MatrixEntry { role: Dense::Embedding, .. } => "the embeddings".to_owned(),
            _ => "the output matrix".to_owned(),
        },
        VECTORS => match manifest?.vectors.get(index)?.owner {
            Owner::Layer(layer) => format!("the norms, biases or router of layer {layer}"),
            Owner::Stack(_) => "the final norm or the position table".to_owned(),
        },
        _ => {
            let part = BankInfo::part(tag)?;
            let layers = manifest?.spec.layers.iter().enumerate();
            let mut banks = layers.flat_map(|(layer, shape)| {
                (0..shape.banks()).map(move |expert| (layer, shape.experts.map(|_| expert)))
            });
            match banks.nth(index)? {
                (layer, Some(expert)) => format!("the {part} of expert {expert} in layer {layer}"),
                (layer, None) => format!("the FFN {part} of layer {layer}"),
            }
        }
    })
}

fn read_section(pack: &mut Pack, tag: Tag, limit: Size) -> Result<Option<Vec<u8>>> {
    let Some(section) = pack.section(tag, 0)? else { return Ok(None) };
    let size = Size(section.len());
    ensure!(size <= limit, "section {tag} has {size}, over the limit of {limit}; convert again");
    Ok(Some(pack.read_to_vec(&section)?))
}

/// Finds a section that the manifest promises, of the size that it implies.
fn expect_section(pack: &mut Pack, tag: Tag, index: usize, bytes: usize) -> Result<Section> {
    let section = pack.section(tag, index as u32)?.filter(|it| it.len() == bytes as u64);
    section.with_context(|| format!("{tag}[{index}] does not match the manifest; convert again"))
}
