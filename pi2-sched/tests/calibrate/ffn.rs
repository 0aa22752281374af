//! A seeded FFN, inputs for it, and its outputs in f64.

use std::io::Cursor;

use pi2_sched::io::{Pack, PackWriter, Reader, Region, SliceStorage, StdClock, Storage};
use pi2_sched::kernels::{Activation, BundleFormat, Encoding, RowFormat};
use pi2_sched::{Bank, Builder, Call, Config, Engine, Inline, LayerId, Weights};

pub const WIDTH: usize = 128;
pub const NEURONS: usize = 512;

pub struct Random(pub u64);

impl Random {
    pub fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        let next = |_| {
            self.0 = self.0.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(0x9E37_79B9);
            size * (self.0 >> 32) as i32 as f32 / i32::MAX as f32
        };
        (0..count).map(next).collect()
    }
}

/// Inputs of unit size that lie near sixteen directions, which are the same for every seed.
pub fn tokens(count: usize, seed: u64) -> Vec<f32> {
    let (directions, mut random) = (Random(99).values(16 * WIDTH, 0.75), Random(seed));
    let token = |_| {
        let (strengths, noise) = (random.values(16, 1.0), random.values(WIDTH, 0.2));
        let along = |at: usize| -> f32 {
            strengths.iter().zip(directions.chunks(WIDTH)).map(|(s, row)| s * row[at]).sum()
        };
        (0..WIDTH).map(|at| along(at) + noise[at]).collect::<Vec<_>>()
    };
    (0..count).flat_map(token).collect()
}

pub struct Ffn {
    activation: Activation,
    gated: bool,
    /// The rows that the activation applies to, and their biases.
    pub first: Vec<f32>,
    pub bias: Vec<f32>,
    /// Up, if there is a gate.
    pub second: Vec<f32>,
    pub down: Vec<f32>,
}

impl Ffn {
    /// About a tenth of its neurons fire.
    pub fn new(activation: Activation, gated: bool) -> Self {
        let mut random = Random(5);
        let [first, second, down] = [(); 3].map(|()| random.values(NEURONS * WIDTH, 0.15));
        let bias = random.values(NEURONS, 0.8).iter().map(|bias| bias - 1.4).collect();
        Self { activation, gated, first, bias, second, down }
    }

    pub fn row(encoding: Encoding) -> RowFormat {
        RowFormat::new(encoding, WIDTH).unwrap()
    }

    pub fn format(&self, encoding: Encoding) -> BundleFormat {
        BundleFormat::new(Self::row(encoding), self.activation).gated(self.gated).biased(true)
    }

    pub fn weights(&self) -> Weights<'_> {
        let (first, bias) = (&self.first[..], &self.bias[..]);
        match self.gated {
            true => Weights::new(&self.second, &self.down).gate(first).gate_bias(bias),
            false => Weights::new(first, &self.down).up_bias(bias),
        }
    }

    /// Each neuron's output for one token.
    pub fn hidden(&self, x: &[f32]) -> Vec<f64> {
        let dot = |rows: &[f32], neuron: usize| -> f64 {
            rows[neuron * WIDTH..].iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum()
        };
        let output = |neuron: usize| {
            let gate = dot(&self.first, neuron) + f64::from(self.bias[neuron]);
            let up = if self.gated { dot(&self.second, neuron) } else { 1.0 };
            match self.activation {
                Activation::Relu => gate.max(0.0) * up,
                Activation::DRelu => gate.max(0.0) * up.max(0.0),
                Activation::FatRelu(least) => f64::from(gate >= least.into()) * gate * up,
                Activation::SquaredRelu => gate.max(0.0).powi(2) * up,
                Activation::ClampedSwiglu { alpha, limit } => {
                    let (alpha, limit) = (f64::from(alpha), f64::from(limit));
                    let gate = gate.min(limit);
                    (up.clamp(-limit, limit) + 1.0) * gate / (1.0 + (-alpha * gate).exp())
                }
                Activation::Silu => gate / (1.0 + (-gate).exp()) * up,
                _ => {
                    let inner = 0.797_884_56 * (gate + 0.044_715 * gate.powi(3));
                    0.5 * gate * (1.0 + inner.tanh()) * up
                }
            }
        };
        (0..NEURONS).map(output).collect()
    }

    pub fn reference(&self, x: &[f32]) -> Vec<f64> {
        let token = |x| {
            let hidden = self.hidden(x);
            let sum =
                move |row: &[f32]| row.iter().zip(&hidden).map(|(&w, h)| f64::from(w) * h).sum();
            self.down.chunks(NEURONS).map(sum).collect::<Vec<f64>>()
        };
        x.chunks(WIDTH).flat_map(token).collect()
    }
}

/// A pack that holds `bank` alone.
pub fn image(bank: &Bank) -> Vec<u8> {
    let mut builder = Builder::new(PackWriter::new(Cursor::new(Vec::new()), 1));
    builder.add_bank(LayerId(0), bank).unwrap();
    builder.finish().unwrap().into_inner()
}

pub fn engine(bank: &Bank, cache_share: f64) -> Engine<SliceStorage<Vec<u8>>> {
    let storage = SliceStorage::new(image(bank));
    let books = pi2_sched::io::bookkeeping_bytes(8192, storage.limits().alignment);
    let [buffers, books] = [8192, books].map(|bytes| Region::map(bytes).unwrap());
    let reader = Reader::new(storage, StdClock, buffers, books).unwrap();
    Engine::load(Pack::open(reader).unwrap(), &Config::default().cache_share(cache_share)).unwrap()
}

/// Runs one token at a time.
pub fn run(engine: &mut Engine<SliceStorage<Vec<u8>>>, x: &[f32]) -> Vec<f32> {
    let mut y = vec![0.0; x.len()];
    for (x, y) in x.chunks(WIDTH).zip(y.chunks_mut(WIDTH)) {
        engine.run(Call::new(LayerId(0), x), y, &Inline).unwrap();
    }
    y
}

pub fn error(actual: &[f32], exact: &[f64]) -> f64 {
    let squares =
        |(&actual, exact): (&f32, &f64)| [(f64::from(actual) - exact).powi(2), exact * exact];
    let [error, size] =
        actual.iter().zip(exact).map(squares).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    (error / size).sqrt()
}
