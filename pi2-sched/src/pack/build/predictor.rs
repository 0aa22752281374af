//! Putting a predictor together.

use pi2_kernels::Matrix;

use super::{bytes_of, permute};
use crate::error::{Error, expect};
use crate::pack::PredictorShape;

/// A predictor's weights, for [`Bank::set_predictor`](super::Bank::set_predictor). See
/// [`PredictorShape`] for what it computes.
///
/// PowerInfer's `fc2·relu(fc1·x)` is `Predictor::new(fc2, 0.0).rectified_projection(fc1)`.
#[derive(Clone)]
pub struct Predictor {
    shape: PredictorShape,
    pub(crate) threshold: f32,
    pub(crate) max_share: f32,
    projection: Vec<u8>,
    neurons: PerNeuron,
    /// The bank's output for the stand-ins.
    stand_in_output: Vec<u8>,
}

/// The parts that are either empty or have an equal run of bytes for each neuron, in the order stored.
#[derive(Clone, Default)]
struct PerNeuron {
    rows: Vec<u8>,
    biases: Vec<u8>,
    up_rows: Vec<u8>,
    up_biases: Vec<u8>,
    gains: Vec<u8>,
    stand_ins: Vec<u8>,
}

impl Predictor {
    /// Selects the neurons whose row of `scores`, times the input, is at least `threshold`.
    pub fn new(scores: Matrix, threshold: f32) -> Self {
        let neurons = scores.rows();
        Self {
            shape: PredictorShape {
                neurons,
                projection: None,
                rectified: false,
                scores: scores.format(),
                product: false,
                centered: false,
            },
            threshold,
            max_share: 1.0,
            projection: Vec::new(),
            neurons: PerNeuron {
                rows: scores.bytes().to_vec(),
                biases: vec![0; 4 * neurons],
                ..PerNeuron::default()
            },
            stand_in_output: Vec::new(),
        }
    }

    /// Multiplies the input by `projection` first.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless it has as many rows as the scores are wide, and [`Error::Invalid`] if the
    /// predictor is [centred](Self::centered) already.
    pub fn projection(mut self, projection: Matrix) -> Result<Self, Error> {
        expect("rows of the projection", self.shape.scores.width(), projection.rows())?;
        if self.shape.centered {
            return Err(Error::Invalid("give a predictor its projection before it is centred"));
        }
        self.shape.projection = Some(projection.format());
        self.projection = projection.bytes().to_vec();
        Ok(self)
    }

    /// Multiplies the input by `projection` first, and sets negative results to zero.
    ///
    /// # Errors
    /// As [`projection`](Self::projection).
    pub fn rectified_projection(mut self, projection: Matrix) -> Result<Self, Error> {
        self.shape.rectified = true;
        self.projection(projection)
    }

    /// Adds a bias to each neuron's product.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless there is a finite one for each neuron.
    pub fn biases(mut self, biases: &[f32]) -> Result<Self, Error> {
        self.neurons.biases = self.floats(biases)?;
        Ok(self)
    }

    /// Takes the rows so far to estimate the gate and `up` to estimate the up projection, and
    /// scores a neuron by its gain times the size of its estimated output.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `up` is shaped like the gate's rows, [`Error::Kernels`] unless
    /// each neuron has a finite bias and gain.
    pub fn product(mut self, up: Matrix, biases: &[f32], gains: &[f32]) -> Result<Self, Error> {
        if (up.format(), up.rows()) != (self.shape.scores, self.shape.neurons) {
            return Err(Error::Invalid(
                "a predictor's two matrices must have one shape and encoding",
            ));
        }
        self.shape.product = true;
        self.neurons.up_rows = up.bytes().to_vec();
        self.neurons.up_biases = self.floats(biases)?;
        self.neurons.gains = self.floats(gains)?;
        Ok(self)
    }

    /// Makes a skipped neuron count as its value in `stand_ins`, such as its mean, and not as zero. A
    /// neuron's score is then its gain times the distance of its estimated output from that value.
    /// `output` is what the bank gives if every neuron is skipped.
    ///
    /// # Errors
    /// [`Error::Kernels`] unless each neuron has a finite stand-in and gain, and `output` is finite and as
    /// wide as the input. Give any projection first.
    pub fn centered(
        mut self,
        stand_ins: &[f32],
        gains: &[f32],
        output: &[f32],
    ) -> Result<Self, Error> {
        let width = self.shape.projection.unwrap_or(self.shape.scores).width();
        self.stand_in_output = finite_bytes(("values of the output", width), output)?;
        self.neurons.gains = self.floats(gains)?;
        self.neurons.stand_ins = self.floats(stand_ins)?;
        self.shape.centered = true;
        Ok(self)
    }

    /// Selects at most this share of the neurons for one token, from 0 to 1, best scores first.
    /// That bounds a token's cost, though equal scores are selected together and the best always
    /// may be. The default is 1.
    #[must_use]
    pub fn max_share(self, share: f32) -> Self {
        Self { max_share: share.clamp(0.0, 1.0), ..self }
    }

    /// Its form.
    pub fn shape(&self) -> PredictorShape {
        self.shape
    }

    /// Empty unless it is centred.
    #[cfg(feature = "calibrate")]
    pub(crate) fn stand_ins(&self) -> Vec<f32> {
        crate::pack::predictor::floats_of(&self.neurons.stand_ins).collect()
    }

    pub(super) fn reorder(&mut self, order: &[u32]) {
        let PerNeuron { rows, biases, up_rows, up_biases, gains, stand_ins } = &mut self.neurons;
        for part in [rows, biases, up_rows, up_biases, gains, stand_ins] {
            permute(part, order);
        }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let PerNeuron { rows, biases, up_rows, up_biases, gains, stand_ins } = &self.neurons;
        let (projection, output) = (&self.projection, &self.stand_in_output);
        [projection, rows, biases, up_rows, up_biases, gains, stand_ins, output]
            .map(Vec::as_slice)
            .concat()
    }

    fn floats(&self, values: &[f32]) -> Result<Vec<u8>, Error> {
        finite_bytes(("values for the predictor's neurons", self.shape.neurons), values)
    }
}

fn finite_bytes((what, len): (&'static str, usize), values: &[f32]) -> Result<Vec<u8>, Error> {
    expect(what, len, values.len())?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err(pi2_kernels::Error::Weight.into());
    }
    Ok(bytes_of(values, f32::to_le_bytes))
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Predictor").field(&self.shape).field(&self.threshold).finish()
    }
}
