//! Byte-pair encoding: join the best-ranked neighbours until none can be joined.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::pieces::Pieces;
use super::{ModelJson, Text, for_each_entry};

pub(in crate::text) struct Bpe {
    pub(super) pieces: Pieces,
    merges: HashMap<(u32, u32), Merge>,
    unknown: Option<u32>,
    fuse_unknown: bool,
    byte_fallback: bool,
    whole_words: bool,
    keep_gaps: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merge {
    rank: u32,
    id: u32,
}

/// Files spell a merge in either way.
#[derive(Deserialize)]
#[serde(untagged)]
enum Pair<'a> {
    Split(#[serde(borrow)] [Text<'a>; 2]),
    Joined(#[serde(borrow)] Text<'a>),
}

/// A link in the list of a word's tokens. A gap, or one joined to its left, has no id.
struct Symbol {
    id: Option<u32>,
    previous: usize,
    next: usize,
}

impl Bpe {
    pub(super) fn new(parts: &ModelJson, pairs: &RawValue) -> Result<Self> {
        let mut pieces = Pieces::default();
        for_each_entry(parts.vocab, |text, id| pieces.insert(id, text))?;
        pieces.index();
        parts.repeated.iter().try_for_each(|(id, text)| pieces.insert(*id, text))?;

        let mut merges = HashMap::with_capacity(pieces.len());
        let mut rank = 0;
        for_each_entry(pairs, |_, pair| {
            let (left, right) = match &pair {
                Pair::Split([left, right]) => (&*left.0, &*right.0),
                Pair::Joined(both) => both.0.split_once(' ').unwrap_or((&both.0, "")),
            };
            let id = |text: &str| {
                pieces.id(text).with_context(|| format!("merge {rank} needs the token {text:?}"))
            };
            let merge = Merge { rank, id: id(&[left, right].concat())? };
            merges.insert((id(left)?, id(right)?), merge);
            rank += 1;
            Ok(())
        })?;

        Ok(Self {
            unknown: parts.unk_token.as_ref().and_then(|text| pieces.id(text)),
            fuse_unknown: parts.fuse_unk == Some(true),
            byte_fallback: parts.byte_fallback == Some(true),
            whole_words: parts.ignore_merges == Some(true),
            keep_gaps: parts.keep_gaps == Some(true),
            pieces,
            merges,
        })
    }

    pub(super) fn encode(&self, word: &str, ids: &mut Vec<u32>, lacks: &mut dyn FnMut(&str)) {
        if self.whole_words
            && let Some(id) = self.pieces.id(word)
        {
            return ids.push(id);
        }
        let link = |(at, id): (usize, _)| Symbol { id, previous: at.wrapping_sub(1), next: at + 1 };
        let mut symbols: Vec<_> =
            self.characters(word, lacks).into_iter().enumerate().map(link).collect();

        let candidate = |symbols: &[Symbol], at: usize| {
            let left = symbols.get(at)?;
            let merge = *self.merges.get(&(left.id?, symbols.get(left.next)?.id?))?;
            (!self.pieces.is_hidden(merge.id)).then_some(Reverse((merge, at)))
        };
        let mut queue: BinaryHeap<_> =
            (0..symbols.len()).filter_map(|at| candidate(&symbols, at)).collect();
        while let Some(best @ Reverse((merge, at))) = queue.pop() {
            // An earlier merge may have taken either side.
            if candidate(&symbols, at) != Some(best) {
                continue;
            }
            let right = symbols[at].next;
            let next = symbols[right].next;
            symbols[right].id = None;
            symbols[at].id = Some(merge.id);
            symbols[at].next = next;
            if let Some(after) = symbols.get_mut(next) {
                after.previous = at;
            }
            queue.extend(candidate(&symbols, symbols[at].previous));
            queue.extend(candidate(&symbols, at));
        }
        ids.extend(symbols.iter().filter_map(|symbol| symbol.id));
    }

    fn characters(&self, word: &str, lacks: &mut dyn FnMut(&str)) -> Vec<Option<u32>> {
        let mut ids = Vec::with_capacity(word.len());
        for character in word.split_inclusive(|_| true) {
            if let Some(id) = self.pieces.id(character) {
                ids.push(Some(id));
            } else if self.byte_fallback
                && let Some(bytes) = self.pieces.bytes(character)
            {
                ids.extend(bytes.into_iter().map(Some));
            } else {
                lacks(character);
                if (self.unknown.is_some() || self.keep_gaps)
                    && !(self.fuse_unknown && ids.last() == Some(&self.unknown))
                {
                    ids.push(self.unknown);
                }
            }
        }
        ids
    }
}
