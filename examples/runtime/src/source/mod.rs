//! A checkpoint seen through its [`Spec`]: every tensor by its role, whatever the family calls it.

mod bank;
mod locate;
mod tensor;

use std::path::Path;

use anyhow::{Context, Result};
pub use bank::{BankWeights, SourceBank};
use locate::{Place, Places};
pub use tensor::Tensor;

use crate::checkpoint::Checkpoint;
use crate::spec::{Dense, Positions, Spec, Stack, Vector, Vectors};

/// A checkpoint whose tensors have all been found, and their shapes checked. None has been read.
pub struct Source {
    checkpoint: Checkpoint,
    spec: Spec,
    places: Places,
}

impl Source {
    /// Opens a model folder or a GGUF file. A missing tensor is refused by name, and so is one
    /// that has no role.
    pub fn open(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let describe = || {
            let mut spec = Spec::from_config(checkpoint.config())?;
            let places = Places::find(&checkpoint, &spec)?;
            if let (Some(place), Positions::Rotary { frequencies, .. }) =
                (&places.rope_divisors, &mut spec.positions)
            {
                let divisors = Tensor::new(&checkpoint, place).read()?;
                frequencies.iter_mut().zip(divisors).for_each(|(it, divisor)| *it /= divisor);
            }
            spec.ffn.predict_from_residual =
                places.has_predictors() && spec.own_predictors_read_residual();
            spec.validate()?;
            anyhow::Ok((places, spec))
        };
        let (places, spec) =
            describe().with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { checkpoint, spec, places })
    }

    /// The files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The model.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    fn tensor<'a>(&'a self, place: &'a Place) -> Tensor<'a> {
        Tensor::new(&self.checkpoint, place)
    }

    /// Whether any FFN comes with a predictor.
    pub fn has_predictors(&self) -> bool {
        self.places.has_predictors()
    }

    /// The token embeddings.
    pub fn embedding(&self) -> Tensor<'_> {
        self.tensor(&self.places.embedding)
    }

    /// The output matrix, unless it is tied to the embeddings.
    pub fn output(&self) -> Option<Tensor<'_>> {
        self.places.output.as_ref().map(|place| self.tensor(place))
    }

    /// The matrices of [`Dense::of_layer`].
    pub fn matrices(&self, layer: usize) -> impl Iterator<Item = (Dense, Tensor<'_>)> {
        let matrices = &self.places.layers[layer].matrices;
        matrices.iter().map(|(dense, place)| (*dense, self.tensor(place)))
    }

    /// Reads the position table and final norm of `stack`; none if the model lacks that stack.
    pub fn stack_vectors(&self, stack: Stack) -> Result<Vectors> {
        self.vectors(&self.places.stacks[stack as usize])
    }

    /// Reads the norms, biases and router of `layer`.
    pub fn layer_vectors(&self, layer: usize) -> Result<Vectors> {
        self.vectors(&self.places.layers[layer].vectors)
    }

    /// Places of the same kind, such as each expert's bias, are joined in order.
    fn vectors(&self, places: &[(Vector, Place)]) -> Result<Vectors> {
        let mut vectors = Vectors::default();
        for (vector, place) in places {
            let earlier = vectors.get(*vector).unwrap_or_default();
            vectors.set(*vector, [earlier, &self.tensor(place).read()?].concat());
        }
        Ok(vectors)
    }

    /// The FFN of `layer`, or one of its experts.
    pub fn bank(&self, layer: usize, expert: usize) -> SourceBank<'_> {
        SourceBank { source: self, layer, places: &self.places.layers[layer].banks[expert] }
    }
}
