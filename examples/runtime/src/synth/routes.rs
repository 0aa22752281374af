//! A recording of the experts that a real model chose. `docs/benchmarking.md` gives the format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::text;

const COLUMNS: [&str; 6] = ["turn", "phase", "step", "layer", "expert", "weight"];
/// The phase of generated tokens. The other is the prompt's.
const GENERATING: u32 = 1;

/// The experts of one token in one layer, with their weights.
pub type Choice = Vec<(usize, f32)>;

/// For each generated token, its choice in each layer. All have as many layers and experts.
#[derive(Debug)]
pub struct Routes(pub(super) Vec<Vec<Choice>>);

impl Routes {
    /// Reads a CSV file.
    pub fn read(path: &Path) -> Result<Self> {
        let routes = Self::parse(&text::read_file(path)?);
        routes.with_context(|| format!("cannot use the routes in {}", path.display()))
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let is_data = |(_, line): &(usize, &str)| !line.starts_with('#') && !line.trim().is_empty();
        let mut lines = (1..).zip(text.lines()).filter(is_data);
        let (_, heading) = lines.next().context("it is empty")?;
        let mut places = [0; COLUMNS.len()];
        for (place, name) in places.iter_mut().zip(COLUMNS) {
            let found = heading.split(',').position(|it| it.trim() == name);
            *place = found.with_context(|| format!("its first line has no column `{name}`"))?;
        }

        let mut tokens = BTreeMap::<_, BTreeMap<_, Choice>>::new();
        for (number, line) in lines {
            let cells = Vec::from_iter(line.split(',').map(str::trim));
            let [wholes @ .., weight] = places.map(|at| cells.get(at).copied().unwrap_or_default());
            let wholes = wholes.map(|cell| cell.parse::<u32>().ok());
            let [Some(turn), Some(phase), Some(step), Some(layer), Some(expert)] = wholes else {
                anyhow::bail!("line {number} lacks a whole number among {:?}", &COLUMNS[..5]);
            };
            if phase != GENERATING {
                continue;
            }
            let weight = weight.parse().ok().filter(|weight| (0.0..=1.0).contains(weight));
            let weight =
                weight.with_context(|| format!("line {number} has no weight from 0 to 1"))?;
            let choice = tokens.entry((turn, step)).or_default().entry(layer).or_default();
            let is_new = choice.iter().all(|it| it.0 != expert as usize);
            ensure!(is_new, "line {number} repeats expert {expert}");
            choice.push((expert as usize, weight));
        }

        let first = tokens.values().next().context("it has no generated token, of phase 1")?;
        let (layers, chosen) = (first.len() as u32, first.values().next().map_or(0, Vec::len));
        for ((_, step), token) in &tokens {
            ensure!(
                token.keys().copied().eq(0..layers) && token.values().all(|it| it.len() == chosen),
                "step {step} does not have {chosen} experts in each of the first {layers} layers"
            );
        }
        Ok(Self(tokens.into_values().map(|token| token.into_values().collect()).collect()))
    }

    /// How many layers were recorded.
    pub fn layers(&self) -> usize {
        self.0[0].len()
    }

    /// How many experts a token uses in a layer.
    pub fn chosen(&self) -> usize {
        self.0[0][0].len()
    }
}
