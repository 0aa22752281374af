//! The unigram model: of all ways to spell a word, take the one with the best total score.

use anyhow::Result;

use super::pieces::Pieces;
use super::{ModelJson, Text, for_each_entry};

/// How far below the worst token SentencePiece scores an unknown character.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(in crate::text) struct Unigram {
    pub(super) pieces: Pieces,
    scores: Vec<f64>,
    longest: usize,
    unknown: Option<u32>,
    unknown_score: f64,
    byte_fallback: bool,
}

/// The last token of the best spelling up to some byte. It has no id if the character is unknown.
#[derive(Clone, Copy)]
struct Step {
    total: f64,
    start: usize,
    id: Option<u32>,
}

impl Unigram {
    pub(super) fn new(parts: &ModelJson) -> Result<Self> {
        let (mut pieces, mut scores, mut longest) = (Pieces::default(), Vec::new(), 0);
        for_each_entry(parts.vocab, |_, (Text(text), score): (Text, f64)| {
            longest = text.len().max(longest);
            scores.push(score);
            pieces.insert(scores.len() - 1, &text)
        })?;
        pieces.index();
        Ok(Self {
            unknown: parts.unk_id.filter(|&id| (id as usize) < pieces.len()),
            unknown_score: scores.iter().copied().fold(0.0, f64::min) - UNKNOWN_PENALTY,
            byte_fallback: parts.byte_fallback == Some(true),
            pieces,
            scores,
            longest,
        })
    }

    pub(super) fn encode(&self, word: &str, ids: &mut Vec<u32>, lacks: &mut dyn FnMut(&str)) {
        let mut best: Vec<Option<Step>> = vec![None; word.len() + 1];
        for (start, first) in word.char_indices() {
            let before = best[start].map_or(0.0, |step| step.total);
            let lengths = first.len_utf8()..=self.longest.max(4).min(word.len() - start);
            for end in lengths.map(|length| start + length) {
                let Some(text) = word.get(start..end) else { continue };
                let id = self.pieces.id(text);
                let total = match id {
                    Some(id) => before + self.scores[id as usize],
                    None if text.len() == first.len_utf8() => before + self.unknown_score,
                    None => continue,
                };
                if best[end].is_none_or(|step| total > step.total) {
                    best[end] = Some(Step { total, start, id });
                }
            }
        }

        let first = ids.len();
        let mut end = word.len();
        while let Some(Step { start, id, .. }) = best[end] {
            if let Some(id) = id {
                ids.push(id);
            } else if self.byte_fallback
                && let Some(bytes) = self.pieces.bytes(&word[start..end])
            {
                ids.extend(bytes.iter().rev());
            } else {
                lacks(&word[start..end]);
                if ids[first..].last().copied() != self.unknown {
                    ids.extend(self.unknown);
                }
            }
            end = start;
        }
        ids[first..].reverse();
    }
}
