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
        if self.row == Some(Row::O) {
            text += " with a quarter of the experts cached";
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
    /// 30B in 6 GB against the bound, decode
    K,
    /// 30B in 3 GB against the bound, decode
    L,
    /// 30B in 6 GB, prefill
    M,
    /// Granite, decode and prefill
    N,
    /// Granite with a quarter of its experts cached against the bound, decode
    O,
}

/// A row that times a model's own text, since real routes repeat, and sets it against the bound.
pub struct Flash {
    /// What `pi2 run` is given.
    pub arguments: &'static [&'static str],
    pub allowed: Allowed,
    /// The first of the consecutive tokens that the model must write, if it replays routes.
    pub first_token: Option<u64>,
}

/// What a token may read.
pub enum Allowed {
    Bytes(f64),
    /// Of the bytes of the experts that it uses.
    Share(f64),
}

impl Row {
    pub fn workloads(self) -> Vec<Workload> {
        let (phase, tokens, gigabytes) = match self {
            Self::A | Self::N => (Phase::Decode, 128, None),
            Self::B => (Phase::Prefill, 512, None),
            Self::C | Self::E => (Phase::Decode, 32, None),
            Self::D => (Phase::Prefill, 128, None),
            Self::F => (Phase::Decode, 32, Some(2.7)),
            Self::G => (Phase::Prefill, 128, Some(2.7)),
            Self::H => (Phase::Decode, 32, Some(19.0)),
            Self::I => (Phase::Decode, 32, Some(7.0)),
            Self::J => (Phase::Decode, 32, Some(2.4)),
            Self::K => (Phase::Decode, 128, Some(6.0)),
            Self::L => (Phase::Decode, 128, Some(3.0)),
            Self::M => (Phase::Prefill, 512, Some(6.0)),
            Self::O => (Phase::Decode, 96, None),
        };
        let second = (self == Self::N).then(|| Workload::new(Phase::Prefill, 512, None));
        let all = [Workload::new(phase, tokens, gigabytes)].into_iter().chain(second);
        all.map(|workload| Workload { row: Some(self), ..workload }).collect()
    }

    pub fn flash(self) -> Option<Flash> {
        let replay = |bytes| Flash {
            arguments: &["a", "--raw"],
            allowed: Allowed::Bytes(bytes),
            first_token: Some(1000),
        };
        match self {
            Self::K => Some(replay(110e6)),
            Self::L => Some(replay(320e6)),
            Self::O => Some(Flash {
                arguments: &["Explain in detail how a refrigerator works.", "--cache", "25%"],
                allowed: Allowed::Share(0.58),
                first_token: None,
            }),
            _ => None,
        }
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
