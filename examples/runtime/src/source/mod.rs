//! A checkpoint seen through its [`Spec`]: every tensor by its role, whatever the family calls it.

mod bank;
mod in_place;
mod locate;
mod tensor;

use std::path::Path;

use anyhow::{Context, Result};
pub use bank::{BankWeights, SourceBank};
pub use in_place::Obstacle;
use locate::{Place, Places};
pub use tensor::Tensor;

use crate::checkpoint::Checkpoint;
use crate::pack::{Manifest, MatrixEntry, Owner, VectorsEntry};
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
        Self::new(Checkpoint::open(path)?, path)
    }

    /// The same for a checkpoint that has been opened from `path`.
    pub fn new(checkpoint: Checkpoint, path: &Path) -> Result<Self> {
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

    /// The files, without the rest.
    pub fn into_checkpoint(self) -> Checkpoint {
        self.checkpoint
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

    /// Every matrix outside the FFNs, with its layer if it has one.
    pub fn all_matrices(&self) -> impl Iterator<Item = (Option<usize>, Dense, Tensor<'_>)> {
        let output = self.output().map(|tensor| (None, Dense::Output, tensor));
        let of_layer = |layer| self.matrices(layer).map(move |(role, it)| (Some(layer), role, it));
        let layers = (0..self.spec.layers.len()).flat_map(of_layer);
        [(None, Dense::Embedding, self.embedding())].into_iter().chain(output).chain(layers)
    }

    /// The stacks and the layers.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let stacks = self.spec.stacks().iter().map(|&stack| Owner::Stack(stack));
        stacks.chain((0..self.spec.layers.len()).map(Owner::Layer))
    }

    /// The model with every matrix in its stored encoding, in the order of
    /// [`all_matrices`](Self::all_matrices).
    pub fn manifest(&self) -> Result<Manifest> {
        let matrices = self.all_matrices().map(|(layer, role, tensor)| {
            tensor.stored_format().map(|format| MatrixEntry::new(layer, role, format.encoding()))
        });
        let vectors = self.owners().map(|owner| {
            let mut roles = Vec::from_iter(self.vector_places(owner).iter().map(|it| it.0));
            roles.dedup();
            VectorsEntry { owner, roles }
        });
        Manifest::new(self.spec.clone(), matrices.collect::<Result<_>>()?, vectors.collect())
    }

    /// Places of the same kind, such as each expert's bias, are side by side and in order.
    fn vector_places(&self, owner: Owner) -> Vec<&(Vector, Place)> {
        let mut places = Vec::from_iter(match owner {
            Owner::Stack(stack) => &self.places.stacks[stack as usize],
            Owner::Layer(layer) => &self.places.layers[layer].vectors,
        });
        places.sort_by_key(|(vector, _)| *vector as usize);
        places
    }

    /// What makes up the small tensors of `owner`, end to end in the manifest's order.
    pub fn vector_parts(&self, owner: Owner) -> impl Iterator<Item = Tensor<'_>> {
        self.vector_places(owner).into_iter().map(|(_, place)| self.tensor(place))
    }

    /// Reads the small tensors of `owner`.
    pub fn vectors(&self, owner: Owner) -> Result<Vectors> {
        let mut vectors = Vectors::default();
        for (vector, place) in self.vector_places(owner) {
            let earlier = vectors.get(*vector).unwrap_or_default();
            vectors.set(*vector, [earlier, &self.tensor(place).read()?].concat());
        }
        Ok(vectors)
    }

    /// Reads the position table and final norm of `stack`; none if the model lacks that stack.
    pub fn stack_vectors(&self, stack: Stack) -> Result<Vectors> {
        self.vectors(Owner::Stack(stack))
    }

    /// Reads the norms, biases and router of `layer`.
    pub fn layer_vectors(&self, layer: usize) -> Result<Vectors> {
        self.vectors(Owner::Layer(layer))
    }

    /// The FFN of `layer`, or one of its experts.
    pub fn bank(&self, layer: usize, expert: usize) -> SourceBank<'_> {
        SourceBank { source: self, layer, places: &self.places.layers[layer].banks[expert] }
    }

    /// Every FFN and expert, layer by layer.
    pub fn banks(&self) -> impl Iterator<Item = SourceBank<'_>> {
        self.places.layers.iter().enumerate().flat_map(move |(layer, places)| {
            places.banks.iter().map(move |places| SourceBank { source: self, layer, places })
        })
    }
}
