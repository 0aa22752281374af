//! Predictors in closed form.
//!
//! Each estimates the gate's products about their mean, from a coarse copy of its rows or from the
//! few directions of the input that move those products most.

use pi2_kernels::{Activation, Encoding, Matrix, RowFormat};

use super::Calibrator;
use super::algebra::{Cholesky, columns, gram, principal_axes, product, tabulate, zeros};
use super::compensate::Compensator;
use super::evaluate::{GateUp, Rows, runs};
use super::quantize::has_precise_gate_up;
use super::statistics::median;
use crate::error::Error;
use crate::pack::Predictor;

/// Samples on which each neuron's error is measured.
const PROBES: usize = 512;

/// Vectors less their mean.
pub(super) struct Centered {
    values: Vec<f32>,
    mean: Vec<f32>,
}

impl Centered {
    pub fn new(mut values: Vec<f32>, width: usize) -> Self {
        let (mut mean, share) = (vec![0.0; width], width as f32 / values.len() as f32);
        for token in values.chunks(width) {
            mean.iter_mut().zip(token).for_each(|(mean, value)| *mean += share * value);
        }
        for token in values.chunks_mut(width) {
            token.iter_mut().zip(&mean).for_each(|(value, mean)| *value -= mean);
        }
        Self { values, mean }
    }

    fn width(&self) -> usize {
        self.mean.len()
    }

    /// Some of the vectors, evenly spread.
    fn probes(&self) -> Vec<f32> {
        let tokens = self.values.chunks(self.width());
        let step = tokens.len().div_ceil(PROBES);
        tokens.step_by(step).flatten().copied().collect()
    }
}

/// Directions of the input, the most telling first.
pub(super) struct Basis {
    /// A row for each direction, which measures it.
    projection: Vec<f32>,
    /// A row for each direction, which is what one unit of it adds to the input.
    directions: Vec<f32>,
}

/// Fits predictors to one bank.
pub(super) struct Fitter<'a> {
    pub calibrator: &'a Calibrator<'a>,
    pub gate_up: &'a GateUp,
    pub inputs: Centered,
}

impl Fitter<'_> {
    /// Estimates the gate from a 2-bit copy of it.
    pub fn copy(&self) -> Result<Predictor, Error> {
        let (format, rows) =
            self.round_copy(&self.compensator(&self.inputs)?, &self.gate_up.first, Encoding::Q2)?;
        self.gate_predictor(format, rows, &self.inputs)
    }

    /// Estimates each neuron's output from copies of its rows with half their bits. `gains` are the
    /// lengths of the down rows.
    pub fn output(&self, gains: &[f32]) -> Result<Predictor, Error> {
        let compensator = self.compensator(&self.inputs)?;
        // Two bits would lose more by misjudging neurons than eight bits save in rounding.
        let is_precise = has_precise_gate_up(self.gate_up.format);
        let encoding = if is_precise { Encoding::Q4 } else { Encoding::Q2 };
        let copy = |exact: &Rows| {
            let (format, rows) = self.round_copy(&compensator, exact, encoding)?;
            let biases =
                self.biases(exact, format, &rows, &self.inputs, &vec![1.0; gains.len()])?;
            Ok::<_, Error>((format, rows, biases))
        };
        let (format, rows, biases) = copy(&self.gate_up.first)?;
        let first = Predictor::new(Matrix::new(format, &rows)?, 0.0).biases(&biases)?;
        let Some((_, rows, biases)) = self.gate_up.second.as_ref().map(copy).transpose()? else {
            return Ok(first);
        };
        first.product(Matrix::new(format, &rows)?, &biases, gains)
    }

    /// The `rank` directions that explain most of the gate's products, each neuron counting alike.
    pub fn basis(&self, rank: usize) -> Result<Basis, Error> {
        let (workers, width) = (self.calibrator.workers, self.inputs.width());
        let x = columns(&self.inputs.values, width);
        // Damping keeps a place for directions that these samples hardly took.
        let damping = 0.2 * width as f32 / x.ncols() as f32;
        let spread = Cholesky::damped(workers, gram(workers, x).view(), damping)?;

        let mut interest = zeros(width, width);
        for run in runs(self.gate_up.first.biases.len()) {
            let rows = self.exact_rows(&self.gate_up.first, run)?;
            let mut whitened = product(workers, spread.lower.t(), columns(&rows, width));
            for mut neuron in whitened.columns_mut() {
                let length = neuron.dot(&neuron).sqrt();
                neuron /= length.max(f32::MIN_POSITIVE);
            }
            interest += &gram(workers, whitened.view());
        }
        let (axes, captured) = principal_axes(workers, interest.view(), rank)?;

        // Projection and scores share each direction's strength, so that neither rounds badly.
        let unit = (x.ncols() as f32).sqrt();
        let strengths: Vec<_> = captured.iter().map(|it| unit * it.max(1e-6).powf(0.25)).collect();
        let mut projection = tabulate(width, rank, |at, i| axes[(at, i)] * strengths[i]);
        spread.solve_transposed(workers, projection.view_mut());
        let scaled = tabulate(width, rank, |at, i| axes[(at, i)] / strengths[i]);
        let directions = product(workers, spread.lower.view(), scaled.view());
        let [projection, directions] =
            [projection, directions].map(|it| it.t().iter().copied().collect());
        Ok(Basis { projection, directions })
    }

    /// Estimates the gate from the first `rank` directions of `basis`.
    pub fn low_rank(&self, basis: &Basis, rank: usize) -> Result<Predictor, Error> {
        let (calibrator, width) = (self.calibrator, self.inputs.width());
        let wide = RowFormat::new(Encoding::Q8, width)?;
        let mut projection = vec![0; rank * wide.bytes()];
        wide.quantize(&basis.projection[..rank * width], &mut projection)?;
        let rounded = calibrator.dequantize(wide, &projection)?;
        let features = Centered {
            values: calibrator.run_rows(width, &rounded, &self.inputs.values)?,
            mean: calibrator.run_rows(width, &rounded, &self.inputs.mean)?,
        };

        let (narrow, compensator) =
            (RowFormat::new(Encoding::Q4, rank)?, self.compensator(&features)?);
        let mut rows = Vec::new();
        for run in runs(self.gate_up.first.biases.len()) {
            let exact = self.exact_rows(&self.gate_up.first, run)?;
            let ideal = calibrator.run_rows(width, &basis.directions[..rank * width], &exact)?;
            let ideal = columns(&ideal, rank).reversed_axes();
            rows.extend(compensator.round(calibrator.workers, narrow, ideal, None)?);
        }
        self.gate_predictor(narrow, rows, &features)?.projection(Matrix::new(wide, &projection)?)
    }

    fn compensator<'x>(&self, features: &'x Centered) -> Result<Compensator<'x>, Error> {
        let x = columns(&features.values, features.width());
        Compensator::new(self.calibrator.workers, x)
    }

    fn exact_rows(&self, rows: &Rows, run: std::ops::Range<usize>) -> Result<Vec<f32>, Error> {
        let format = rows.format;
        let rows = &rows.bytes[run.start * format.bytes()..run.end * format.bytes()];
        self.calibrator.dequantize(format, rows)
    }

    fn round_copy(
        &self,
        compensator: &Compensator,
        exact: &Rows,
        encoding: Encoding,
    ) -> Result<(RowFormat, Vec<u8>), Error> {
        let (format, mut rows) = (RowFormat::new(encoding, self.inputs.width())?, Vec::new());
        for run in runs(exact.biases.len()) {
            let ideal = self.exact_rows(exact, run)?;
            let ideal = columns(&ideal, format.width()).reversed_axes();
            rows.extend(compensator.round(self.calibrator.workers, format, ideal, None)?);
        }
        Ok((format, rows))
    }

    /// Scores by `rows` times `features`. Where the activation has a firing point, a score counts
    /// from there in units of the neuron's own error, so that one threshold gives every neuron the
    /// same chance of being missed.
    fn gate_predictor(
        &self,
        format: RowFormat,
        mut rows: Vec<u8>,
        features: &Centered,
    ) -> Result<Predictor, Error> {
        let (activation, exact) = (self.gate_up.format.activation(), &self.gate_up.first);
        let mut gains = vec![1.0; exact.biases.len()];
        if activation.is_sparse() {
            let errors = self.errors(format, &rows, features)?;
            let typical = median(errors.iter().copied().filter(|&error| error > 0.0));
            gains = errors.iter().map(|error| (typical / error).clamp(1.0 / 64.0, 64.0)).collect();
        }
        for (row, gain) in rows.chunks_mut(format.bytes()).zip(&gains) {
            for index in 0..format.width() / pi2_kernels::BLOCK {
                let mut block = format.read_block(row, index)?;
                block.scale *= gain;
                format.write_block(row, index, block)?;
            }
        }
        let mut biases = self.biases(exact, format, &rows, features, &gains)?;
        if let Activation::FatRelu(firing_point) = activation {
            biases.iter_mut().zip(&gains).for_each(|(bias, gain)| *bias -= gain * firing_point);
        }
        Predictor::new(Matrix::new(format, &rows)?, 0.0).biases(&biases)
    }

    /// The size of each neuron's error when `rows` times `features` stands for the gate.
    fn errors(
        &self,
        format: RowFormat,
        rows: &[u8],
        features: &Centered,
    ) -> Result<Vec<f32>, Error> {
        let row = self.gate_up.first.format;
        let exact = self.products(row, &self.gate_up.first.bytes, &self.inputs.probes())?;
        let estimates = self.products(format, rows, &features.probes())?;
        let length = |(exact, estimates): (&Vec<f32>, &Vec<f32>)| {
            exact.iter().zip(estimates).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
        };
        Ok(exact.iter().zip(&estimates).map(length).collect())
    }

    /// The biases with which `rows` give `gains` times the exact products, at the mean input.
    fn biases(
        &self,
        exact: &Rows,
        format: RowFormat,
        rows: &[u8],
        features: &Centered,
        gains: &[f32],
    ) -> Result<Vec<f32>, Error> {
        let wanted = self.products(exact.format, &exact.bytes, &self.inputs.mean)?;
        let given = self.products(format, rows, &features.mean)?;
        let bias = |neuron: usize| {
            gains[neuron] * (wanted[neuron][0] + exact.biases[neuron]) - given[neuron][0]
        };
        Ok((0..gains.len()).map(bias).collect())
    }

    /// Each row's products with the tokens of `x`, in f32.
    fn products(&self, format: RowFormat, rows: &[u8], x: &[f32]) -> Result<Vec<Vec<f32>>, Error> {
        let mut products = Vec::new();
        for run in runs(rows.len() / format.bytes()) {
            let rows = &rows[run.start * format.bytes()..run.end * format.bytes()];
            let rows = self.calibrator.dequantize(format, rows)?;
            let by_row = self.calibrator.run_rows(format.width(), x, &rows)?;
            products.extend(by_row.chunks(x.len() / format.width()).map(<[f32]>::to_vec));
        }
        Ok(products)
    }
}
