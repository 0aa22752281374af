//! What is timed.

use serde::{Deserialize, Serialize};

/// Budgets are in decimal gigabytes.
pub const GB: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Prefill,
    Decode,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub row: Option<Row>,
    pub phase: Phase,
    pub tokens: u32,
    pub peer_tokens: u32,
    /// Tokens already in the context.
    pub depth: u32,
    /// The free memory that the engines get, in bytes.
    pub budget: Option<u64>,
}

impl Workload {
    pub fn new(phase: Phase, tokens: u32, gigabytes: Option<f64>) -> Self {
        let budget = gigabytes.map(|gigabytes| (gigabytes * GB).round() as u64);
        Self { row: None, phase, tokens, peer_tokens: tokens, depth: 0, budget }
    }

    /// The budget, if it binds the peer too.
    pub fn peer_budget(&self) -> Option<u64> {
        self.budget.filter(|_| self.row != Some(Row::J))
    }

    pub fn describe(&self) -> String {
        let mut text = format!("{} {}", self.phase.name(), self.tokens);
        if self.peer_tokens != self.tokens {
            text += &format!(" (peer {})", self.peer_tokens);
        }
        if self.depth > 0 {
            text += &format!(" at depth {}", self.depth);
        }
        if let Some(budget) = self.budget {
            text += &format!(" in {} GB", budget as f64 / GB);
        }
        if self.budget != self.peer_budget() {
            text += ", peer resident";
        }
        text
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[value(rename_all = "UPPER")]
pub enum Row {
    /// SmolLM2, decode
    A,
    /// SmolLM2, prefill
    B,
    /// 7B SiLU, decode
    C,
    /// 7B SiLU, prefill
    D,
    /// 7B sparse, decode
    E,
    /// 7B sparse in 2.7 GB, decode
    F,
    /// 7B sparse in 2.7 GB, prefill
    G,
    /// 47B sparse in 19 GB, decode
    H,
    /// 47B sparse in 7 GB, decode
    I,
    /// 7B sparse in 2.4 GB against a resident peer, decode
    J,
}

impl Row {
    pub fn workload(self) -> Workload {
        let (phase, tokens, gigabytes) = match self {
            Self::A => (Phase::Decode, 128, None),
            Self::B => (Phase::Prefill, 512, None),
            Self::C | Self::E => (Phase::Decode, 32, None),
            Self::D => (Phase::Prefill, 128, None),
            Self::F => (Phase::Decode, 32, Some(2.7)),
            Self::G => (Phase::Prefill, 128, Some(2.7)),
            Self::H => (Phase::Decode, 32, Some(19.0)),
            Self::I => (Phase::Decode, 32, Some(7.0)),
            Self::J => (Phase::Decode, 32, Some(2.4)),
        };
        Workload { row: Some(self), ..Workload::new(phase, tokens, gigabytes) }
    }

    /// Whether pi2 must compute every neuron.
    pub fn is_dense(self) -> bool {
        self <= Self::D
    }

    /// Whether the time to the first token is reported beside it.
    pub fn times_first_token(self) -> bool {
        matches!(self, Self::F | Self::H | Self::I)
    }
}
