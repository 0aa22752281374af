//! Text to tokens and back: the tokenizer, the chat template and text files.
//!
//! Whatever file a vocabulary came from, it is kept as a `tokenizer.json` inside [`TextFiles`].
//! Nothing here starts a thread.

mod chat;
mod decode;
mod encode;
mod ends;
mod file;
mod files;
pub(crate) mod markers;
mod model;
mod sentencepiece;
mod steps;
mod tojson;
pub(crate) mod vocabulary;

use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokenizers::DecoderWrapper;

pub use chat::{Message, Role};
pub use decode::Decoder;
pub use encode::LongWord;
use encode::{Added, Encoder, Escape, Specials};
pub use file::{Blocks, read_file, read_from};
pub use files::TextFiles;
pub(crate) use files::{SETTINGS_FILES, VOCABULARY_FILES};
use model::Model;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    encoder: Encoder,
    decoder: Option<DecoderWrapper>,
    /// Without the vocabulary, which now lives in `encoder`.
    files: TextFiles,
    /// The time for templates, in UTC, if it is not now.
    time: Option<Timestamp>,
}

/// The parts of `tokenizer.json` that matter. Padding and truncation are left out on purpose.
#[derive(Deserialize)]
struct TokenizerJson<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<Value>,
    pre_tokenizer: Option<Value>,
    decoder: Option<Value>,
}

impl Tokenizer {
    /// Loads the tokenizer.
    ///
    /// # Errors
    /// It is malformed, or over the limits in docs/robustness.md.
    pub fn new(mut files: TextFiles) -> Result<Self> {
        let json = std::mem::take(&mut files.tokenizer);
        let load = || {
            let parts: TokenizerJson = serde_json::from_str(&json)?;
            let model = Model::new(parts.model.get())?;
            let (normalizer, words) =
                (steps::load(parts.normalizer)?, steps::load(parts.pre_tokenizer)?);
            let encoder = Encoder::new(model, parts.added_tokens, normalizer, words)?;
            anyhow::Ok(Self { encoder, decoder: steps::load(parts.decoder)?, files, time: None })
        };
        let mut tokenizer = load().map_err(|error| {
            // The library's messages quote the file.
            let reason = format!("{error:#}").replace(char::is_control, " ");
            anyhow!(
                "the model's tokenizer is damaged or unsupported ({reason:.200}); download it again"
            )
        })?;
        drop(json);
        tokenizer.find_ends();
        Ok(tokenizer)
    }

    /// Makes encoding give up soon after this many tokens, for a caller with no use for more.
    pub fn stop_after(&mut self, tokens: usize) {
        self.encoder.enough = tokens;
    }

    /// Makes encoding fail with [`LongWord`] where it would take much more than `bytes`, beyond
    /// the two megabytes that any long text takes.
    pub fn work_within(&mut self, bytes: u64) {
        self.encoder.work_within(bytes);
    }

    /// Some of the characters that had no token since the last call. A byte-level vocabulary can
    /// lack a part of a character, which is given as `<0xNN>`.
    pub fn take_unknown(&self) -> Vec<String> {
        let bytes = self.decoder.as_ref().is_some_and(decode::is_byte_level);
        let name = |character: char| match decode::byte_level_byte(character).filter(|_| bytes) {
            Some(byte @ 0x80..) => format!("<0x{byte:02X}>"),
            Some(byte) => char::from(byte).into(),
            None => character.into(),
        };
        self.encoder.take_lacking().into_iter().map(name).collect()
    }

    /// Tells chat templates that it is 1 January 2025, for tokens that must be the same every day.
    pub fn fix_date(&mut self) {
        self.time = Timestamp::from_second(1_735_689_600).ok();
    }

    /// Encodes text in which special tokens are meant as such, adding BOS or EOS if the model does.
    ///
    /// # Errors
    /// The vocabulary has no way to spell the text, or one word of it is over 1 MiB.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_framed(text, Specials::Meant)
    }

    /// Like [`encode_raw`](Self::encode_raw), but a BOS or EOS that the text has already is not
    /// added again.
    ///
    /// # Errors
    /// Those of `encode_raw`.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encoder.encode(text, Specials::Meant, &mut ids)?;
        if !ids.ends_with(&self.files.suffix) {
            ids.extend(&self.files.suffix);
        }
        self.begin_once(&mut ids);
        Ok(ids)
    }

    /// Like [`encode_raw`](Self::encode_raw), but a special token in the text stays text.
    ///
    /// # Errors
    /// The vocabulary has no way to spell the text, or one word of it is over 1 MiB.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_framed(text, Specials::Text)
    }

    /// Hands `each` the ids of [`encode_plain`](Self::encode_plain), a part at a time until it has
    /// had enough. The memory that it takes does not grow with the text.
    ///
    /// # Errors
    /// Those of `encode_plain`, of `blocks` and of `each`.
    pub fn encode_blocks(
        &self,
        blocks: impl Iterator<Item = Result<String>>,
        mut each: impl FnMut(&[u32]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if each(&self.files.prefix)?.is_continue()
            && self.encoder.encode_blocks(blocks, Specials::Text, &mut each)?.is_continue()
        {
            let _ = each(&self.files.suffix)?;
        }
        Ok(())
    }

    fn encode_framed(&self, text: &str, specials: Specials) -> Result<Vec<u32>> {
        let mut ids = self.files.prefix.clone();
        self.encoder.encode(text, specials, &mut ids)?;
        ids.extend(&self.files.suffix);
        Ok(ids)
    }

    /// Encodes a conversation with the chat template, up to the start of the assistant's answer.
    /// A special token in a message stays text, except for the tags in the model's own answers.
    /// There is one BOS if the model adds one, whether or not the template writes it.
    ///
    /// # Errors
    /// There is no template, or it refuses the messages, is malformed or does too much work.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.files.chat_template.as_deref();
        let template = template.context(chat::NO_TEMPLATE)?;
        let escape = Escape::absent_from(messages.iter().map(|m| &*m.content).chain([template]))?;
        let escaped = |&Message { role, ref content }: &Message| {
            let content = self.encoder.escape(content, escape, role == Role::Assistant);
            Message { role, content: content.into_owned() }
        };
        let messages = &messages.iter().map(escaped).collect::<Vec<_>>();
        let conversation = chat::Conversation {
            messages,
            opens_answer: true,
            escape: Some(escape.0),
            time: self.time,
        };
        let text = chat::render(&self.files, conversation)?;

        let mut ids = Vec::new();
        self.encoder.encode(&text, Specials::Escaped(escape), &mut ids)?;
        self.begin_once(&mut ids);
        Ok(ids)
    }

    /// Whether [`encode_chat`](Self::encode_chat) can be used.
    pub fn has_chat_template(&self) -> bool {
        self.files.chat_template.is_some()
    }

    /// The token put before a text, if the model adds one.
    pub fn bos(&self) -> Option<u32> {
        self.files.prefix.first().copied()
    }

    /// Whether the token ends generation.
    pub fn is_end(&self, id: u32) -> bool {
        self.files.end_tokens.contains(&id)
    }

    /// One more than the largest id that encoding can give. A model may have more embeddings.
    pub fn vocab_size(&self) -> usize {
        let TextFiles { prefix, suffix, .. } = &self.files;
        let added = self.encoder.listed.keys();
        let ids = added.chain(prefix).chain(suffix);
        ids.map(|&id| id as usize + 1).fold(self.encoder.model.len(), usize::max)
    }

    /// A decoder for text that stands alone, such as an answer: SentencePiece's leading space goes.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder { tokenizer: self, started: false, pending: Vec::new() }
    }

    /// A decoder for text that continues a prompt: a leading space stays.
    pub fn continuation_decoder(&self) -> Decoder<'_> {
        Decoder { started: true, ..self.decoder() }
    }

    /// Decodes a whole text.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = self.decoder();
        ids.iter().map(|&id| decoder.push(id)).collect()
    }
}
