//! Decides which files hold a model's weights, from their names alone.
//!
//! A folder and a hub repository follow the same rules, so what is downloaded is what is opened.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::file::{first_bytes, read_json, refuse_lfs_pointer};

pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// Well above any real model, and within the usual limit on open files.
const MAX_PARTS: usize = 999;

pub(crate) enum Layout {
    /// Safetensors shards named by [`INDEX`].
    Index,
    Safetensors(Vec<String>),
    Gguf(Vec<String>),
}

impl Layout {
    /// Chooses among the files of a folder or repository, which messages call `place`.
    pub(crate) fn of_names(place: &str, names: &[String]) -> Result<Self> {
        let has = |name: &str| names.iter().any(|candidate| candidate == name);
        if has("model.safetensors") {
            return Ok(Self::Safetensors(vec!["model.safetensors".to_owned()]));
        }
        // A GGUF repository may have kept the original's index without its shards.
        let any = |extension| names.iter().any(|name| name.ends_with(extension));
        if has(INDEX) && (any(".safetensors") || !any(".gguf")) {
            return Ok(Self::Index);
        }
        // These are a second copy under other tensor names, and a LoRA.
        let stray = |name: &str| name.starts_with("consolidated") || name.starts_with("adapter_");
        let mut safetensors = models(names, ".safetensors");
        safetensors.retain(|name| !stray(name) && !name.contains('/'));
        match (&safetensors[..], &models(names, ".gguf")[..]) {
            ([one], _) => Ok(Self::Safetensors(parts(one)?)),
            ([], [one]) => Ok(Self::Gguf(parts(one)?)),
            ([], []) if names.iter().any(|name| name.starts_with("pytorch_model")) => bail!(
                "{place} has only PyTorch weights; load it with transformers and call \
                 save_pretrained to get safetensors"
            ),
            ([], []) if has("adapter_config.json") => {
                bail!("{place} is a LoRA adapter; merge it into its base model first")
            }
            ([], []) => {
                bail!("{place} has no model.safetensors or GGUF file; check that it is the model's")
            }
            ([], several) | (several, _) => {
                bail!("{place} has several models; name one of {}", list(several))
            }
        }
    }

    /// Finds the folder and the files that a path stands for.
    pub(super) fn of_path(path: &Path) -> Result<(PathBuf, Self)> {
        let place = path.display().to_string();
        ensure!(path.exists(), "{place} does not exist; check the path");
        if path.is_dir() {
            let entries = path.read_dir().with_context(|| format!("cannot list {place}"))?;
            let names: Vec<_> =
                entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
            return Ok((path.to_owned(), Self::of_names(&place, &names)?));
        }

        refuse_lfs_pointer(path)?;
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
        let name = path.file_name().and_then(|name| name.to_str());
        let name =
            name.with_context(|| format!("the name of {place} is not Unicode; rename it"))?;
        let start = first_bytes(path)?;
        let layout = if start.starts_with(b"GGUF") || start.starts_with(b"PWRI") {
            Self::Gguf(parts(name)?)
        } else if name.ends_with(".gguf") {
            bail!("{place} does not start as a GGUF file does; download it again");
        } else if name.ends_with(".safetensors") {
            Self::Safetensors(parts(name)?)
        } else if name == "config.json" || name == INDEX {
            return Self::of_path(folder);
        } else {
            bail!(
                "{place} is not a model; give a pack, a model folder, or a safetensors or GGUF file"
            );
        };
        Ok((folder.to_owned(), layout))
    }
}

/// The names that end with `extension`, a split model counting as its first part.
pub(crate) fn models(names: &[String], extension: &str) -> Vec<String> {
    // macOS leaves `._` files on other file systems, and `mmproj` is a vision encoder.
    let wanted = |name: &&String| {
        name.ends_with(extension) && !name.starts_with("._") && !name.contains("mmproj")
    };
    let first_part = |name: &String| match split_name(name) {
        Some((stem, count, extension)) => format!("{stem}-00001-of-{count:05}.{extension}"),
        None => name.clone(),
    };
    let models: BTreeSet<_> = names.iter().filter(wanted).map(first_part).collect();
    models.into_iter().collect()
}

/// All the parts of `x-00002-of-00003.gguf`, or the one name if it is not of that form.
pub(crate) fn parts(name: &str) -> Result<Vec<String>> {
    let Some((stem, count, extension)) = split_name(name) else { return Ok(vec![name.to_owned()]) };
    ensure!(count <= MAX_PARTS, "{name:?} has over {MAX_PARTS} parts; merge them");
    Ok((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.{extension}")).collect())
}

fn split_name(name: &str) -> Option<(&str, usize, &str)> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number =
        |digits: &str| digits.parse::<usize>().ok().filter(|&n| n > 0 && digits.len() == 5);
    number(part)?;
    Some((stem, number(count)?, extension))
}

/// The shards that a folder's index names.
pub(crate) fn shards(folder: &Path) -> Result<Vec<String>> {
    let path = folder.join(INDEX);
    let index = read_json(&path)?;
    let entries = index["weight_map"].as_object().into_iter().flatten();
    let shards: BTreeSet<_> = entries.filter_map(|(_, shard)| shard.as_str()).collect();
    let path = path.display();
    ensure!(
        (1..=MAX_PARTS).contains(&shards.len()),
        "{path} names {} shards; download it again",
        shards.len()
    );
    if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
        bail!(
            "{path} names {shard:?}, which is outside the model's folder; do not trust this model"
        );
    }
    Ok(shards.into_iter().map(str::to_owned).collect())
}

/// Whether a name from a file or server is a printable path below its folder, on every system.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Quotes names for a message.
pub(crate) fn list(names: &[String]) -> String {
    names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
}
