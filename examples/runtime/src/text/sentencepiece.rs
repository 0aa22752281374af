//! Reads SentencePiece's `tokenizer.model`, a protocol buffer of which we need a few fields.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::vocabulary::{self, Kind, Piece, Spaces};

/// Well above any real file.
const MAX_BYTES: u64 = 32 << 20;

/// Converts the file to a `tokenizer.json`. `prefix` overrides its choice of a leading space.
pub(super) fn read(path: &Path, prefix: Option<bool>) -> Result<Value> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is over the limit of {} MiB; check that it is the right file",
        path.display(),
        MAX_BYTES >> 20
    );
    let Some(mut model) = Model::parse(&bytes).filter(|model| !model.pieces.is_empty()) else {
        bail!(
            "{} is not a SentencePiece model; put the model's tokenizer.json beside it",
            path.display()
        );
    };
    model.spaces.prefix = prefix.unwrap_or(model.spaces.prefix);
    match model.algorithm {
        1 => Ok(vocabulary::unigram(&model.pieces, &model.spaces)),
        2 => Ok(vocabulary::scored_bpe(&model.pieces, &model.spaces)),
        other => bail!(
            "{} has SentencePiece model type {other}, not unigram or BPE; put the model's \
             tokenizer.json beside it",
            path.display()
        ),
    }
}

struct Model<'a> {
    pieces: Vec<Piece<'a>>,
    algorithm: u64,
    spaces: Spaces<'a>,
}

impl<'a> Model<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        const PIECE: u64 = 1;
        const TRAINER: u64 = 2;
        const NORMALIZER: u64 = 3;

        let spaces = Spaces { prefix: true, collapse: true, charsmap: &[] };
        let mut model = Self { pieces: Vec::new(), algorithm: 1, spaces };
        for_each_field(bytes, |message, field| {
            let (PIECE | TRAINER | NORMALIZER, Field::Bytes(body)) = (message, field) else {
                return Some(());
            };
            let mut piece = Piece { text: "", score: 0.0, kind: Kind::Normal };
            for_each_field(body, |number, field| {
                match (message, number, field) {
                    (PIECE, 1, Field::Bytes(text)) => piece.text = str::from_utf8(text).ok()?,
                    (PIECE, 2, Field::Bytes(score)) => {
                        piece.score = f32::from_le_bytes(score.try_into().ok()?);
                    }
                    (PIECE, 3, Field::Number(kind)) => piece.kind = Kind::from_number(kind as i64),
                    (TRAINER, 3, Field::Number(algorithm)) => model.algorithm = algorithm,
                    (NORMALIZER, 2, Field::Bytes(map)) => model.spaces.charsmap = map,
                    (NORMALIZER, 3, Field::Number(on)) => model.spaces.prefix = on != 0,
                    (NORMALIZER, 4, Field::Number(on)) => model.spaces.collapse = on != 0,
                    _ => {}
                }
                Some(())
            })?;
            model.pieces.extend((!piece.text.is_empty()).then_some(piece));
            Some(())
        })?;
        Some(model)
    }
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

fn for_each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let length = match tag & 7 {
            0 => {
                visit(tag >> 3, Field::Number(varint(&mut message)?))?;
                continue;
            }
            1 => 8,
            2 => varint(&mut message)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        visit(tag >> 3, Field::Bytes(message.split_off(..length)?))?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_over_the_limit_is_refused_and_not_cut() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(super::MAX_BYTES + 1).unwrap();
        let error = super::read(file.path(), None).unwrap_err().to_string();
        assert!(error.contains("over the limit of 32 MiB"), "{error}");
    }
}
