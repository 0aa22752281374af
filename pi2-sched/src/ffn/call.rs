//! What the caller asks for.

use crate::id::LayerId;

/// Sends one token of a call through one expert.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Route {
    /// The token's position in the call.
    pub token: u32,
    /// The bank's position in its layer.
    pub expert: u32,
    /// What the expert's output is multiplied by.
    pub weight: f32,
}

/// Which neurons the decode path computes. The prefill path computes them all.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Selection<'a> {
    /// Those that each bank's predictor chooses, or all where there is none.
    #[default]
    Predicted,
    /// The same, with the predictor reading this in place of the call's input. PowerInfer's
    /// predictors take the residual before the FFN's norm.
    PredictedFrom(&'a [f32]),
    /// Every neuron.
    All,
    /// A list for each route, or for each token if there are no routes. Neurons are numbered as
    /// the weights had them, whatever their order on flash.
    Given(&'a [&'a [u32]]),
}

/// How a call is computed. The two paths round differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Every neuron by GEMM, streaming what is not resident in large reads past the cache.
    Prefill,
    /// The selected neurons in clusters, reading only those that the cache lacks.
    Decode,
}

/// One layer's FFN for a batch of tokens.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    pub(crate) layer: LayerId,
    pub(crate) input: &'a [f32],
    pub(crate) routes: Option<&'a [Route]>,
    pub(crate) selection: Selection<'a>,
    pub(crate) path: Option<Path>,
}

impl<'a> Call<'a> {
    /// Runs `layer` on `input`, which holds one token after another.
    pub fn new(layer: LayerId, input: &'a [f32]) -> Self {
        Self { layer, input, routes: None, selection: Selection::Predicted, path: None }
    }

    /// Says which experts each token uses, in any order. A layer of several banks needs this.
    /// A token without a route comes out as zeros.
    pub fn routes(self, routes: &'a [Route]) -> Self {
        Self { routes: Some(routes), ..self }
    }

    /// Says which neurons to compute, in place of [`Selection::Predicted`].
    pub fn select(self, selection: Selection<'a>) -> Self {
        Self { selection, ..self }
    }

    /// Fixes the path, which is otherwise chosen from the batch and the pack's profile.
    pub fn path(self, path: impl Into<Option<Path>>) -> Self {
        Self { path: path.into(), ..self }
    }
}
