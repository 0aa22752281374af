//! Which matrices of a 4-bit pack get more bits. `docs/calibration.md` has the reasons.

use pi2_kernels::{Activation, Encoding};

use super::recipe::layer_weights;
use crate::spec::{Dense, Spec};

/// The share by which the layers may grow. That keeps a pack within the size of a Q4_K_M file.
const ALLOWANCE: f64 = 0.07;
/// An FFN writes a massive activation if it adds so many times the usual hidden state to some token's.
pub(super) const MASSIVE: f32 = 7.0;

/// A matrix of a layer, or without a role, the gate and up of all its FFNs.
type Part = (usize, Option<Dense>);

/// The matrices that get more than four bits.
#[derive(Clone, Debug, Default)]
pub(super) struct Widths {
    /// A later entry replaces an earlier one.
    parts: Vec<(Part, Encoding)>,
    /// For the output matrix.
    output: Option<Encoding>,
    /// How many banks may have eight bits for down, if they prove to write massive activations.
    pub massive_banks: usize,
}

impl Widths {
    /// FFNs whose bundles are `read_singly` stay small, since a larger one takes another block of flash.
    pub fn choose(spec: &Spec, read_singly: bool) -> Self {
        let output =
            spec.width.is_multiple_of(Encoding::Q6_K.block_weights()).then_some(Encoding::Q6_K);
        let mut widths = Self { output, ..Self::default() };
        // With nine neurons in ten skipped, attention is most of a token's time.
        if spec.router.is_none() && Activation::from(spec.ffn.activation).is_sparse() {
            return widths;
        }
        let count = spec.layers.len();
        let (attention, ffns) = layer_weights(spec);
        let mut left = ALLOWANCE * bytes((attention + ffns) as usize, Encoding::Q4);
        if !read_singly {
            let neurons = spec.layers.iter().map(|layer| layer.neurons).max().unwrap_or(0);
            widths.massive_banks = count.div_ceil(if spec.router.is_some() { 2 } else { 8 });
            let weights = widths.massive_banks * neurons * spec.width;
            left -= bytes(weights, Encoding::Q8) - bytes(weights, Encoding::Q4);
        }

        // Nothing after the last layers makes up for their errors.
        let all = |role| (0..count).rev().map(move |layer| (layer, role));
        let to = |encoding| move |part| (part, encoding);
        let [five, eight] = [Encoding::Q5_0, Encoding::Q8].map(to);
        let values =
            all(Some(Dense::Value)).filter_map(|part| Some((part, always(spec, Dense::Value)?)));
        let shared_keys = all(Some(Dense::Key)).filter(|_| spec.heads.kv < spec.heads.query);
        let gates_and_ups = || all(None).filter(|_| !read_singly).map(five);
        // What every pack has is paid for first.
        let steps = values
            .chain(all(Some(Dense::Value)).chain(all(Some(Dense::Key))).map(five))
            .chain(gates_and_ups().take(1))
            .chain(all(Some(Dense::Query)).chain(all(Some(Dense::Out))).map(five))
            .chain(shared_keys.map(eight))
            .chain(gates_and_ups());
        for (part @ (layer, role), encoding) in steps {
            let now = widths.of(part).unwrap_or(Encoding::Q4);
            let ffns = &spec.layers[layer];
            let gate_and_up =
                [(1 + usize::from(spec.ffn.gated)) * ffns.banks() * ffns.neurons, spec.width];
            let [rows, width] = role.map_or(gate_and_up, |role| role.shape(spec));
            let cost = bytes(rows * width, encoding) - bytes(rows * width, now);
            if 0.0 < cost && cost <= left {
                left -= cost;
                widths.parts.push((part, encoding));
            }
        }
        widths
    }

    /// The encoding of a matrix outside the FFNs, if it gets more than four bits.
    pub fn of_matrix(&self, spec: &Spec, layer: Option<usize>, role: Dense) -> Option<Encoding> {
        let output = self.output.filter(|_| role == Dense::Output);
        output.or(always(spec, role)).or_else(|| self.of((layer?, Some(role))))
    }

    /// The same for the gate and up of the FFNs in `layer`.
    pub fn of_gate_and_up(&self, layer: usize) -> Option<Encoding> {
        self.of((layer, None))
    }

    fn of(&self, part: Part) -> Option<Encoding> {
        self.parts.iter().rfind(|it| it.0 == part).map(|it| it.1)
    }
}

/// The encoding that a matrix has in any pack of four bits, even without an allowance.
fn always(spec: &Spec, role: Dense) -> Option<Encoding> {
    match role {
        // Nothing comes after the logits to make up for an error.
        Dense::Output => Some(Encoding::Q8),
        // Shared values are few, and each error in them reaches several heads.
        Dense::Value if spec.heads.kv < spec.heads.query => Some(Encoding::Q8),
        _ => None,
    }
}

fn bytes(weights: usize, encoding: Encoding) -> f64 {
    (weights / encoding.block_weights() * encoding.block_bytes()) as f64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_most_sensitive_matrices_come_first_and_the_allowance_holds() {
        let smollm = json!({
            "model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 24,
            "intermediate_size": 8192, "num_attention_heads": 32, "max_position_embeddings": 8192,
        });
        let spec = Spec::from_config(&smollm).unwrap();
        let widths = Widths::choose(&spec, false);
        let count =
            |role| (0..24).filter(|&it| widths.of((it, role)) == Some(Encoding::Q5_0)).count();
        let roles =
            [Some(Dense::Value), Some(Dense::Key), None, Some(Dense::Query), Some(Dense::Out)];
        // Of 63.4 MB, three downs take 25.2, a matrix of attention 0.52, and a gate with its up 4.2.
        assert_eq!(roles.map(count), [24, 24, 1, 16, 0]);
        assert_eq!((widths.massive_banks, widths.output), (3, Some(Encoding::Q6_K)));

        let sparse = Widths::choose(&spec, true);
        assert!(sparse.massive_banks == 0 && sparse.parts.iter().all(|it| it.0.1.is_some()));
    }
}
