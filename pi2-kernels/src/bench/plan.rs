//! Which cases are timed.

use std::collections::HashSet;
use std::format;
use std::vec::Vec;

use super::memory::Place;
use super::operations::{Case, OPERATIONS, Takes};
use super::settings::{SettingError, Settings, Shape};
use crate::{Encoding, Kernels, RowFormat};

/// An expert of Qwen3-30B-A3B.
const EXPERT: Shape = (2048, 768);
const DENSITIES: &[usize] = &[5, 10, 25, 50, 100];
const BATCHES: &[usize] = &[1, 2, 4, 8, 16, 32, 64, 128, 256, 512];

/// Every combination of these that can run.
#[derive(Clone, Copy)]
struct Sweep<'a> {
    /// All, if it is empty.
    operations: &'a [&'a str],
    encodings: &'a [Encoding],
    shapes: &'a [Shape],
    places: &'a [Place],
    densities: &'a [usize],
    tokens: &'a [usize],
}

const PLAIN: Sweep = Sweep {
    operations: &[],
    encodings: &[Encoding::Q4],
    shapes: &[EXPERT],
    places: &Place::ALL,
    densities: &[100],
    tokens: &[32],
};

const DEFAULT: &[Sweep] = &[
    // The dense FFNs of SmolLM2-135M and of a 7B model.
    Sweep { shapes: &[(576, 1536), (4096, 14336)], densities: DENSITIES, tokens: &[64], ..PLAIN },
    Sweep { encodings: Encoding::WRITABLE, ..PLAIN },
    Sweep { operations: &["quantize", "gemm", "ffn_batch"], tokens: BATCHES, ..PLAIN },
    // The experts of Qwen3.5 35B-A3B, Gemma 4 26B-A4B and gpt-oss.
    Sweep {
        operations: &["gemv", "ffn", "gemm", "ffn_batch"],
        shapes: &[(2048, 512), (2816, 704), (2880, 2880)],
        ..PLAIN
    },
    Sweep { operations: &["quantize_weights", "gemv", "gemm"], encodings: Encoding::ALL, ..PLAIN },
    #[cfg(feature = "gguf")]
    Sweep {
        operations: &["gemm"],
        encodings: &[Encoding::Q4_K],
        places: &[Place::Ram],
        tokens: BATCHES,
        ..PLAIN
    },
    // A down projection in place, whose rows are short.
    #[cfg(feature = "gguf")]
    Sweep {
        operations: &["gemv", "gemm"],
        encodings: &[Encoding::Q6_K],
        shapes: &[(768, 2048)],
        ..PLAIN
    },
];

pub fn cases(settings: &Settings) -> Result<Vec<Case>, SettingError> {
    fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
        if given.is_empty() { default } else { given }
    }
    let Settings { shapes, encodings, tokens, .. } = settings;
    let chosen = [Sweep {
        encodings: or(encodings, PLAIN.encodings),
        shapes: or(shapes, PLAIN.shapes),
        densities: DENSITIES,
        tokens: or(tokens, PLAIN.tokens),
        ..PLAIN
    }];
    let is_default = shapes.is_empty() && encodings.is_empty() && tokens.is_empty();
    let mut cases = Vec::new();
    for sweep in if is_default { DEFAULT } else { &chosen } {
        for (&encoding, &(width, neurons)) in pairs(sweep.encodings, sweep.shapes) {
            let row = RowFormat::new(encoding, width).map_err(|_| {
                let block = encoding.block_weights();
                SettingError::new(
                    "BENCH_SHAPES",
                    format!("{encoding} needs a multiple of {block} as its width, not {width}"),
                )
            })?;
            sweep.add(row, neurons, &mut cases);
        }
    }
    let mut ids = HashSet::new();
    cases.retain(|case| ids.insert((case.operation.name, case.id(Kernels::PORTABLE))));

    // With one copy of the weights, each iteration would find the end of the last in cache.
    match cases.iter().map(|case| case.bytes().saturating_mul(2)).max() {
        Some(needed) if needed > settings.ram_bytes => {
            let problem = format!("these shapes need at least {}", needed.div_ceil(1 << 20));
            Err(SettingError::new("BENCH_RAM_MIB", problem))
        }
        _ => Ok(cases),
    }
}

impl Sweep<'_> {
    fn add(self, row: RowFormat, neurons: usize, cases: &mut Vec<Case>) {
        for operation in OPERATIONS.iter().filter(|it| (it.has)(row.encoding())) {
            if !self.operations.is_empty() && !self.operations.contains(&operation.name) {
                continue;
            }
            let places = if operation.rows == 0 { &[Place::Cache] } else { self.places };
            let densities = if operation.is_sparse { self.densities } else { &[100] };
            let tokens = if operation.takes == Takes::OneToken { &[1] } else { self.tokens };
            for (&place, &percent) in pairs(places, densities) {
                let case =
                    |&tokens| Case { operation, row, all_neurons: neurons, place, percent, tokens };
                cases.extend(tokens.iter().map(case));
            }
        }
    }
}

fn pairs<'a, A, B>(a: &'a [A], b: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    a.iter().flat_map(move |a| b.iter().map(move |b| (a, b)))
}

#[cfg(test)]
mod tests {
    use std::string::{String, ToString};

    use super::*;

    fn plan(env: &[(&str, &str)]) -> Result<Vec<String>, SettingError> {
        let get = |name: &str| env.iter().find(|it| it.0 == name).map(|it| it.1.into());
        let cases = cases(&Settings::read(&[Kernels::PORTABLE], get)?)?;
        Ok(cases
            .iter()
            .map(|it| format!("{}/{}", it.operation.name, it.id(Kernels::PORTABLE)))
            .collect())
    }

    #[test]
    fn the_default_has_every_operation_encoding_and_batch() -> Result<(), SettingError> {
        let ids = plan(&[])?;
        let has = |start: &str, end: &str| {
            ids.iter().any(|id| id.starts_with(start) && id.ends_with(end))
        };
        assert!(OPERATIONS.iter().all(|it| has(&format!("{}/", it.name), "")));
        assert!(
            Encoding::ALL
                .iter()
                .all(|it| has("gemv/", &format!("/{it}/1")) && has("gemm/", &format!("/{it}/32")))
        );
        assert!(has("ffn_batch/", "/q4/1") && has("ffn_batch/", "/q4/512"));
        assert!(has("ffn/portable/4096x14336/ram/10%", "") && ids.len() < 500);
        Ok(())
    }

    #[test]
    fn a_shape_of_ones_own_replaces_the_default() -> Result<(), SettingError> {
        let ids = plan(&[
            ("BENCH_SHAPES", "96x7"),
            ("BENCH_ENCODINGS", "Q8,q8"),
            ("BENCH_TOKENS", "3 100"),
        ])?;
        let id = "gemm/portable/96x7/ram/100%/q8/100";
        assert_eq!(ids.iter().filter(|it| *it == id).count(), 1);
        assert!(ids.iter().all(|id| id.contains("/96x7/")));
        Ok(())
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (env, message) in [
            (&[("BENCH_SHAPES", "2048")][..], "BENCH_SHAPES: `2048`: expected a width by neurons"),
            (&[("BENCH_SHAPES", "100x8")], "BENCH_SHAPES: q4 needs a multiple of 32"),
            (&[("BENCH_SHAPES", "16384x65536")], "BENCH_RAM_MIB: these shapes need at least 3456"),
            (&[("BENCH_TOKENS", "4,0")], "BENCH_TOKENS: `0`: expected a number from 1"),
            (&[("BENCH_ENCODINGS", "q5")], "BENCH_ENCODINGS: `q5`: expected one of q2, q4, q8"),
            (&[("BENCH_KERNELS", "mmx")], "BENCH_KERNELS: `mmx`: no such kernel set"),
            (&[("BENCH_CORES", "0"), ("BENCH_THREADS", "2")], "BENCH_CORES: name a core for each"),
        ] {
            let error = plan(env).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
