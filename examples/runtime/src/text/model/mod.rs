//! Cuts a word into tokens.
//!
//! The `tokenizers` library keeps several heap strings for each token, and buffers the whole
//! vocabulary again while loading. That would come out of the memory budget, so the two models that
//! large vocabularies use are kept here in flat tables. The tests hold them to the library's ids.

mod bpe;
mod pieces;
mod unigram;

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokenizers::{Model as _, ModelWrapper};

use bpe::Bpe;
pub(super) use pieces::byte_of;
use unigram::Unigram;

pub(super) enum Model {
    Bpe(Bpe),
    Unigram(Unigram),
    /// With the token that stands for what it cannot spell.
    Library(ModelWrapper, Option<String>),
}

/// The `model` of a `tokenizer.json`, with its two large parts left unparsed.
#[derive(Deserialize)]
struct ModelJson<'a> {
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    /// Our own key: the ids and texts of tokens that `vocab` has under another id.
    #[serde(default)]
    repeated: Vec<(usize, String)>,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    /// Our own key, for llama.cpp's rule: nothing merges across a byte that has no token.
    keep_gaps: Option<bool>,
}

/// A JSON string, copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Model {
    pub(super) fn new(json: &str) -> Result<Self> {
        let parts: ModelJson = serde_json::from_str(json)?;
        let affixes = [&parts.continuing_subword_prefix, &parts.end_of_word_suffix];
        let plain = affixes.into_iter().flatten().all(String::is_empty);
        // Old files have no `type`.
        Ok(match parts.merges {
            Some(merges) => {
                ensure!(plain, "BPE with word prefixes or suffixes is not supported");
                Self::Bpe(Bpe::new(&parts, merges)?)
            }
            None if parts.vocab.get().starts_with('[') => Self::Unigram(Unigram::new(&parts)?),
            None => Self::Library(
                serde_json::from_str(json).context("unknown kind of model")?,
                parts.unk_token,
            ),
        })
    }

    /// Appends the word's tokens, and hands `lacks` each part of it that has none.
    pub(super) fn encode(
        &self,
        word: &str,
        ids: &mut Vec<u32>,
        lacks: &mut dyn FnMut(&str),
    ) -> Result<()> {
        match self {
            Self::Bpe(bpe) => bpe.encode(word, ids, lacks),
            Self::Unigram(unigram) => unigram.encode(word, ids, lacks),
            Self::Library(model, unknown) => {
                for token in model.tokenize(word).map_err(|error| anyhow!(error))? {
                    if Some(&token.value) == unknown.as_ref() && token.value != word {
                        lacks(word.get(token.offsets.0..token.offsets.1).unwrap_or(word));
                    }
                    ids.push(token.id);
                }
            }
        }
        Ok(())
    }

    /// Stops [`encode`](Self::encode) from producing a special token out of its spelling.
    pub(super) fn hide(&mut self, id: u32) {
        match self {
            Self::Bpe(Bpe { pieces, .. }) | Self::Unigram(Unigram { pieces, .. }) => {
                pieces.hide(id)
            }
            Self::Library(..) => {}
        }
    }

    /// The token with this text, unless it is [hidden](Self::hide).
    pub(super) fn id(&self, text: &str) -> Option<u32> {
        match self {
            Self::Bpe(Bpe { pieces, .. }) | Self::Unigram(Unigram { pieces, .. }) => {
                pieces.id(text)
            }
            Self::Library(model, _) => model.token_to_id(text),
        }
    }

    pub(super) fn token(&self, id: u32) -> Option<String> {
        match self {
            Self::Bpe(Bpe { pieces, .. }) | Self::Unigram(Unigram { pieces, .. }) => {
                pieces.text(id).map(str::to_owned)
            }
            Self::Library(model, _) => model.id_to_token(id),
        }
    }

    /// One more than the largest id.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bpe(Bpe { pieces, .. }) | Self::Unigram(Unigram { pieces, .. }) => pieces.len(),
            Self::Library(model, _) => {
                model.get_vocab().into_values().max().map_or(0, |id| id as usize + 1)
            }
        }
    }
}

/// Calls `visit` for each entry of a JSON array or object without collecting them.
/// An array's keys are empty.
pub(super) fn for_each_entry<'a, T: Deserialize<'a>>(
    json: &'a RawValue,
    visit: impl FnMut(&str, T) -> Result<()>,
) -> Result<()> {
    use serde::Deserializer;
    use serde::de::{Error, MapAccess, SeqAccess, Visitor};

    struct Entries<T, F>(F, std::marker::PhantomData<T>);

    impl<'a, T: Deserialize<'a>, F: FnMut(&str, T) -> Result<()>> Visitor<'a> for Entries<T, F> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a list of tokens")
        }

        fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
            while let Some(item) = items.next_element()? {
                self.0("", item).map_err(Error::custom)?;
            }
            Ok(())
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<(), A::Error> {
            while let Some((Text(key), value)) = entries.next_entry()? {
                self.0(&key, value).map_err(Error::custom)?;
            }
            Ok(())
        }
    }

    Ok(json.deserialize_any(Entries(visit, std::marker::PhantomData))?)
}
