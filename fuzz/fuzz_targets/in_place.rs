//! Any description of weights in place is refused or runs, and gives the same bits from failing flash
//! and a small cache as from mapped memory.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use pi2_fuzz::CONFIG;
use pi2_fuzz::device::{self, noticeable_faults};
use pi2_fuzz::model::{Random, Ticks};
use pi2_sched::io::Reader;
use pi2_sched::kernels::{Activation, Encoding, RowFormat};
use pi2_sched::{Call, Engine, Error, Ffn, Inline, LayerId, Operand, Route, Tensor};

const BATCH: usize = 12;
/// A case runs no more calls once it has multiplied by this many weights of one matrix.
const WORK: usize = 1 << 17;

#[derive(Arbitrary, Debug)]
struct Case {
    ffns: Vec<Description>,
    seed: u8,
    cache: u8,
    small_buffers: bool,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
struct Description {
    layer: u8,
    /// In blocks of 32.
    width: u8,
    neurons: u8,
    experts: u8,
    gated: bool,
    tensors: [Place; 3],
    /// If the first is 0 to 2, that matrix has any offset and stride at all.
    wild: (u8, u64, u64),
}

/// A matrix's encoding and offset.
type Place = (u8, u16);

#[derive(Arbitrary, Debug)]
enum Step {
    /// A layer, routes, and perhaps one matrix alone.
    Run(u8, Vec<(u8, u8)>, Option<u8>),
    Prefetch(u8, Vec<(u8, u8)>),
    Fail([u8; 6]),
    Resize(u8),
}

static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random(1);
    (0..1 << 19).map(|_| random.below(256) as u8 & 0xB7).collect()
});

static INPUT: LazyLock<Vec<f32>> = LazyLock::new(|| Random(2).values(40 * 288, 1.0));

impl Description {
    fn shape(&self) -> [usize; 2] {
        [self.width, self.neurons].map(|blocks| 32 * (1 + usize::from(blocks % 9)))
    }

    fn ffn(&self) -> Ffn {
        let [width, neurons] = self.shape();
        let tensor = |matrix: usize, width, rows| {
            let (encoding, offset) = self.tensors[matrix];
            let mut encodings = Encoding::ALL.iter().cycle().skip(encoding.into());
            let format = encodings.find_map(|&it| RowFormat::new(it, width).ok()).unwrap();
            match self.wild {
                (which, offset, stride) if usize::from(which) == matrix => {
                    Tensor::new(offset, format, rows).stride(stride)
                }
                _ => Tensor::new(offset.into(), format, rows),
            }
        };
        let (up, down) = (tensor(1, width, neurons), tensor(2, neurons, width));
        let ffn = Ffn::new(LayerId((self.layer % 3).into()), Activation::Silu, up, down);
        let ffn = if self.gated { ffn.gate(tensor(0, width, neurons)) } else { ffn };
        ffn.experts((self.experts % 20).into())
    }
}

/// Most are right, since one wrong route ends a call. A byte of 255 is out of range.
fn routes(pairs: &[(u8, u8)], experts: usize) -> Vec<Route> {
    let below =
        |byte: u8, end: usize| if byte == 255 { end } else { usize::from(byte) % end } as u32;
    let route = |&(token, expert): &(u8, u8)| Route {
        token: below(token, BATCH),
        expert: below(expert, experts),
        weight: 0.5,
    };
    pairs.iter().take(40).map(route).collect()
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let ffns: Vec<_> = case.ffns.iter().take(4).map(Description::ffn).collect();
    let (config, mapped) = (CONFIG.max_batch(BATCH), Reader::mapped(&IMAGE, Ticks::default()));
    let Ok(mut resident) = Engine::in_place(mapped, &ffns, &config) else { return };
    let buffers = if case.small_buffers { 0 } else { 1 << 18 };
    let config = config.cache_share(f64::from(case.cache) / 255.0).buffer_bytes(buffers);
    let mut reader = device::reader(&IMAGE, case.seed, 4096);
    reader.set_timeout(Duration::from_millis(500));
    let mut engine = Engine::in_place(reader, &ffns, &config).unwrap();

    let mut work = 0;
    for step in case.steps.iter().take(12) {
        match step {
            Step::Run(layer, pairs, matrix) => {
                let layer = LayerId((layer % 3).into());
                let Some(shape) = engine.layer(layer).filter(|_| work < WORK) else { continue };
                let routes = routes(pairs, shape.banks);
                let tokens = routes.iter().map(|it| it.token as usize + 1).max().unwrap_or(1);
                let rows = if shape.banks > 1 { routes.len() } else { tokens };
                work += rows * shape.width * shape.neurons;
                let (operand, input, output) = match matrix.map(|it| it % 3) {
                    None => (Operand::PerToken, tokens * shape.width, tokens * shape.width),
                    Some(0) => (Operand::PerToken, tokens * shape.width, rows * shape.neurons),
                    Some(_) => (Operand::PerRoute, rows * shape.neurons, rows * shape.width),
                };
                let call = Call::new(layer, &INPUT[..input]);
                let call = if shape.banks > 1 { call.routes(&routes) } else { call };
                let call = matrix.map_or(call, |it| call.product((it % 3).into(), operand));
                let [mut out, mut right] = [(); 2].map(|()| vec![0f32; output]);
                let outcome = engine.run(call, &mut out, &Inline);
                if !matches!(outcome, Err(Error::Io(_))) {
                    assert_eq!(outcome, resident.run(call, &mut right, &Inline));
                    let bits = |it: &f32| if it.is_nan() { 1 } else { it.to_bits() };
                    assert!(outcome.is_err() || out.iter().map(bits).eq(right.iter().map(bits)));
                }
                assert_eq!(engine.slots_in_use(), 0);
            }
            Step::Prefetch(layer, pairs) => {
                let layer = LayerId((layer % 3).into());
                let routes = routes(pairs, engine.layer(layer).map_or(1, |it| it.banks));
                let call = Call::new(layer, &[]).routes(&routes);
                assert_eq!(engine.prefetch(call, &Inline), resident.prefetch(call, &Inline));
            }
            Step::Fail(chances) => {
                let chances = chances.map(|chance| f32::from(chance) / 2048.0);
                let faults = noticeable_faults(chances, Duration::from_millis(300));
                engine.pack().reader().storage().set_faults(faults);
            }
            Step::Resize(share) => _ = engine.cache_control().resize(f64::from(*share) / 255.0),
        }
    }
    engine.pack().reader().storage().recover();
    // Dropping does not wait for reads that timed out, so they must come at the first poll.
    engine.pack().reader().storage().set_reorder(false);
    drop((engine, resident));
    pi2_fuzz::memory::assert_all_unmapped();
});
