//! Small seeded models, and the same arithmetic in f64.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pi2_sched::io::{
    Clock, Pack, PackWriter, Reader, Region, Simulated, SliceStorage, Storage, bookkeeping_bytes,
};
use pi2_sched::kernels::{Activation, BundleFormat, Encoding, Matrix, RowFormat};
use pi2_sched::*;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    pub fn values(&mut self, len: usize, size: f32) -> Vec<f32> {
        (0..len).map(|_| size * (self.below(2001) as f32 / 1000.0 - 1.0)).collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub width: usize,
    pub neurons: usize,
    pub experts: usize,
    pub encoding: Encoding,
    pub activation: Activation,
    pub gated: bool,
    /// Also brings biases, a profile and a shuffled order.
    pub predicted: bool,
    /// Biases without a predictor.
    pub biased: bool,
    /// Small blocks make these small bundles split into a head and a tail.
    pub block: usize,
}

pub const LAYERS: usize = 2;
pub const DENSE: Shape = Shape {
    width: 96,
    neurons: 600,
    experts: 1,
    encoding: Encoding::Q8,
    activation: Activation::Silu,
    gated: true,
    predicted: false,
    biased: false,
    block: 4096,
};
pub const SPARSE: Shape =
    Shape { width: 288, activation: Activation::Relu, predicted: true, block: 512, ..DENSE };
pub const UNGATED: Shape =
    Shape { gated: false, activation: Activation::Relu, neurons: 290, ..DENSE };
pub const EXPERTS: Shape =
    Shape { experts: 4, neurons: 270, width: 160, activation: Activation::DRelu, ..SPARSE };
pub const SHAPES: [Shape; 4] = [DENSE, SPARSE, UNGATED, EXPERTS];
/// Experts without predictors, which are stored whole.
pub const WHOLE: Shape = Shape { experts: 4, neurons: 290, ..DENSE };
/// From this width, 4-bit down rows take another kernel.
const WIDE: Shape = Shape { width: 2048, neurons: 72, encoding: Encoding::Q4, ..DENSE };
/// For the suites that compare an engine with itself: also the 4-bit paths that users get.
pub const EVERY_SHAPE: [Shape; 10] = [
    DENSE,
    SPARSE,
    UNGATED,
    EXPERTS,
    WHOLE,
    Shape { encoding: Encoding::Q4, ..SPARSE },
    Shape { encoding: Encoding::Q4, ..EXPERTS },
    Shape { encoding: Encoding::Q4, width: 288, ..WHOLE },
    WIDE,
    Shape { experts: 4, ..WIDE },
];

pub struct Ffn {
    gate: Vec<f32>,
    up: Vec<f32>,
    down: Vec<f32>,
    gate_bias: Vec<f32>,
    up_bias: Vec<f32>,
}

impl Ffn {
    fn profile(&self) -> Vec<f32> {
        self.gate_bias.iter().map(|bias| (0.6 + bias / 2.0).clamp(0.0, 1.0)).collect()
    }
}

pub struct Model {
    pub shape: Shape,
    ffns: Vec<Ffn>,
    pub image: Arc<[u8]>,
}

/// A clock that moves only when it is read or slept on, so that time-outs cost nothing.
#[derive(Clone, Default)]
pub struct Ticks(Arc<AtomicU64>);

impl Clock for Ticks {
    fn now(&self) -> Duration {
        Duration::from_micros(self.0.fetch_add(1, Relaxed))
    }

    fn sleep(&self, at_most: Duration) {
        self.0.fetch_add(at_most.as_micros() as u64, Relaxed);
    }
}

pub type Flash = Simulated<SliceStorage<Arc<[u8]>>, Ticks>;

impl Model {
    pub fn new(shape: Shape) -> Self {
        let Shape { width, neurons, predicted, .. } = shape;
        let biased = predicted || shape.biased;
        let row = RowFormat::new(shape.encoding, width).unwrap();
        let format = BundleFormat::new(row, shape.activation).gated(shape.gated).biased(biased);
        let mut writer = PackWriter::new(Cursor::new(vec![]), 7);
        writer.set_block_size(shape.block).unwrap();
        let (mut builder, mut random, mut ffns) = (Builder::new(writer), Random(1), vec![]);
        for index in 0..LAYERS * shape.experts {
            let [gate, up, down] =
                [(); 3].map(|()| random.values(width * neurons, 2.0 / (width as f32).sqrt()));
            let size = f32::from(biased);
            let gate_bias: Vec<f32> =
                random.values(neurons, 0.5 * size).iter().map(|b| b - 0.6 * size).collect();
            let ffn = Ffn { gate, up, down, gate_bias, up_bias: random.values(neurons, size) };
            let weights = Weights::new(&ffn.up, &ffn.down)
                .gate(shape.gated.then_some(&ffn.gate[..]))
                .gate_bias(biased.then_some(&ffn.gate_bias[..]))
                .up_bias(biased.then_some(&ffn.up_bias[..]));
            let mut bank = Bank::quantize(format, weights).unwrap();
            if predicted {
                let copy = RowFormat::new(Encoding::Q4, width).unwrap();
                let mut rows = vec![0; neurons * copy.bytes()];
                copy.quantize(&ffn.gate, &mut rows).unwrap();
                let predictor = Predictor::new(Matrix::new(copy, &rows).unwrap(), -0.15);
                bank.set_predictor(predictor.biases(&ffn.gate_bias).unwrap()).unwrap();
                bank.set_profile(ffn.profile()).unwrap();
                // Twice, since orders have to compose.
                bank.reorder(&(0..neurons as u32).rev().collect::<Vec<_>>()).unwrap();
                let mut order: Vec<u32> = (0..neurons as u32).collect();
                let bias = |position: &u32| ffn.gate_bias[neurons - 1 - *position as usize];
                order.sort_by(|a, b| bias(b).total_cmp(&bias(a)));
                bank.reorder(&order).unwrap();
            }
            builder.add_bank(LayerId((index / shape.experts) as u32), &bank).unwrap();
            ffns.push(ffn);
        }
        Self { shape, ffns, image: builder.finish().unwrap().into_inner().into() }
    }

    pub fn profile(&self, bank: usize) -> Vec<f32> {
        self.ffns[bank].profile()
    }

    pub fn pack(&self, seed: u64) -> Pack<Flash, Ticks> {
        self.pack_at(seed, Ticks::default())
    }

    pub fn pack_at(&self, seed: u64, clock: Ticks) -> Pack<Flash, Ticks> {
        let flash = Simulated::new(SliceStorage::new(self.image.clone()), clock.clone(), seed);
        let bookkeeping = Region::map(bookkeeping_bytes(8192, flash.limits().alignment)).unwrap();
        Pack::open(Reader::new(flash, clock, Region::map(8192).unwrap(), bookkeeping).unwrap())
            .unwrap()
    }

    pub fn engine(&self, config: Config) -> Engine<Flash, Ticks> {
        Engine::load(self.pack(0), &config).unwrap()
    }

    pub fn batch(&self, layer: usize, tokens: usize, seed: u64) -> Batch {
        let mut random = Random(seed);
        let routes = (self.shape.experts > 1).then(|| {
            let routes = (0..tokens as u32).rev().flat_map(|token| {
                let first = random.below(4) as u32;
                let second = (first + 1 + random.below(3) as u32) % 4;
                [
                    Route { token, expert: first, weight: 0.7 },
                    Route { token, expert: second, weight: 0.3 },
                ]
            });
            routes.collect()
        });
        Batch { layer, input: random.values(tokens * self.shape.width, 1.0), routes }
    }

    /// The exact output, of the neurons that `wanted` accepts for each route.
    pub fn reference(&self, batch: &Batch, wanted: impl Fn(usize, u32) -> bool) -> Vec<f64> {
        let Shape { width, neurons, activation, .. } = self.shape;
        let plain = (0..(batch.input.len() / width) as u32).map(|token| Route {
            token,
            expert: 0,
            weight: 1.0,
        });
        let mut out = vec![0.0; batch.input.len()];
        for (index, route) in
            batch.routes.clone().unwrap_or_else(|| plain.collect()).iter().enumerate()
        {
            let ffn = &self.ffns[batch.layer * self.shape.experts + route.expert as usize];
            let x = &batch.input[route.token as usize * width..][..width];
            for n in (0..neurons).filter(|&n| wanted(index, n as u32)) {
                let dot = |rows: &[f32]| {
                    rows[n * width..].iter().zip(x).map(|(&w, &x)| f64::from(w * x)).sum::<f64>()
                };
                let (gate, up) = (
                    dot(&ffn.gate) + f64::from(ffn.gate_bias[n]),
                    dot(&ffn.up) + f64::from(ffn.up_bias[n]),
                );
                let hidden = match activation {
                    Activation::Relu if !self.shape.gated => up.max(0.0),
                    Activation::Relu => gate.max(0.0) * up,
                    Activation::DRelu => gate.max(0.0) * up.max(0.0),
                    Activation::SquaredRelu if !self.shape.gated => up.max(0.0).powi(2),
                    Activation::SquaredRelu => gate.max(0.0).powi(2) * up,
                    Activation::ClampedSwiglu { alpha, limit } => {
                        let (alpha, limit) = (f64::from(alpha), f64::from(limit));
                        let gate = gate.min(limit);
                        gate / (1.0 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + 1.0)
                    }
                    _ => gate / (1.0 + (-gate).exp()) * up,
                };
                for (column, out) in
                    out[route.token as usize * width..][..width].iter_mut().enumerate()
                {
                    *out += f64::from(route.weight)
                        * hidden
                        * f64::from(ffn.down[column * neurons + n]);
                }
            }
        }
        out
    }
}

pub struct Batch {
    pub layer: usize,
    pub input: Vec<f32>,
    pub routes: Option<Vec<Route>>,
}

impl Batch {
    pub fn call(&self) -> Call<'_> {
        let call = Call::new(LayerId(self.layer as u32), &self.input);
        self.routes.as_ref().map_or(call, |routes| call.routes(routes))
    }

    pub fn run<S: Storage + Send, C: Clock + Send>(
        &self,
        engine: &mut Engine<S, C>,
        call: Call,
        workers: &dyn Workers,
    ) -> Result<Vec<f32>, Error> {
        let mut out = vec![f32::NAN; self.input.len()];
        engine.run(call, &mut out, workers).map(|()| out)
    }
}

/// The size of the difference, relative to the size of `expected`.
pub fn error(actual: &[f32], expected: &[f64]) -> f64 {
    let difference: f64 =
        actual.iter().zip(expected).map(|(&a, e)| (f64::from(a) - e).powi(2)).sum();
    (difference / expected.iter().map(|e| e * e).sum::<f64>()).sqrt()
}
