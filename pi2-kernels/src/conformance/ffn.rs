//! The FFNs, for one token and for many.

use alloc::vec;
use alloc::vec::Vec;

use super::Case;
use super::failure::{Call, Failure};
use super::harness::Expected;
use super::operands::Tokens;
use super::reference::{ACTIVATIONS, COARSE, FINE, Sum, activate, dot, factor, values};
use crate::ops::COARSE_WIDTH;
use crate::random::{Random, RowMaker};
use crate::{BundleFormat, Encoding, Error, Output, hidden_stride};

/// How near zero, or a threshold, rounding could put a value on either side of it.
const UNSURE: f64 = 1e-4;

pub(super) fn check(case: Case) -> Result<(), Failure> {
    let (format, width) =
        (bundle_format(case).expect("the width suits each encoding"), case.format.width());
    let case = case.fitted(|neurons, tokens| {
        let hidden = neurons * (4 * hidden_stride(tokens) + 8 * tokens + 32);
        neurons * format.bytes() + hidden + Tokens::bytes(width, tokens) + (8 * tokens + 12) * width
    });
    let mut random = case.random();
    let x = Tokens::new(&mut random, width, case.tokens);
    let ffn = Ffn::new(&mut random, case, format, &x);
    ffn.one_token(&mut random, &x)?;
    ffn.hidden(&mut random, &x)?;
    ffn.down(&mut random)
}

/// Up has the case's encoding. The first few cases are plain, and then every third is mixed.
fn bundle_format(case: Case) -> Result<BundleFormat, Error> {
    let (mut random, up) = (case.random(), case.format.encoding());
    // GGUF's types have few cases each, so each starts elsewhere.
    let turn = case.number + up.gguf_type().unwrap_or(0) as usize;
    let mut any = || Encoding::WRITABLE[random.below(Encoding::WRITABLE.len())];
    let is_mixed = case.number > 5 && turn % 3 == 1;
    let gate = if is_mixed { any() } else { up };
    let down = if is_mixed || !up.is_writable() { any() } else { up };
    let format = BundleFormat::new(case.format, ACTIVATIONS[turn % ACTIVATIONS.len()]);
    Ok(format.with_gate(gate)?.with_down(down)?.gated(turn % 7 != 6).biased(turn % 5 % 2 == 1))
}

struct Ffn {
    case: Case,
    format: BundleFormat,
    bytes: Vec<u8>,
    /// Each neuron's gate for the first token, before the activation.
    gates: Vec<f64>,
    /// Each neuron's output for each token.
    hidden: Vec<f64>,
}

impl Ffn {
    fn new(random: &mut Random, case: Case, format: BundleFormat, x: &Tokens) -> Self {
        let (activation, rows) =
            (format.activation(), [format.input_row(0), format.up(), format.down()]);
        let makers = rows.map(|row| RowMaker::new(random, row));
        let mut bytes = vec![0; case.rows * format.bytes()];
        let (mut gates, mut hidden) = (vec![], Vec::with_capacity(case.rows * case.tokens));
        for bundle in bytes.chunks_mut(format.bytes()) {
            let project = |bundle: &[u8], row: usize| {
                let bias = if format.is_biased() { BundleFormat::bias(bundle, row) } else { 0.0 };
                let values =
                    values(rows[row], &bundle[format.row_offset(row)..][..rows[row].bytes()]);
                let each = |token| {
                    dot(rows[row], &values, x.token(token).blocks()).value + f64::from(bias)
                };
                Vec::from_iter((0..case.tokens).map(each))
            };
            let firsts = loop {
                let neuron = format.split_mut(bundle).expect("one bundle");
                neuron.biases.as_chunks_mut().0.fill_with(|| random.unit().to_le_bytes());
                for (maker, row) in makers.iter().zip([neuron.gate, neuron.up, neuron.down]) {
                    maker.fill(random, row);
                }
                // FATReLU jumps at its threshold.
                let firsts = project(bundle, 0);
                if firsts.iter().all(|gate| (gate - 0.1).abs() > UNSURE) {
                    break firsts;
                }
            };
            let ups = format.is_gated().then(|| project(bundle, 1));
            hidden.extend(firsts.iter().enumerate().map(|(token, &gate)| {
                activate(activation, gate)
                    * ups.as_ref().map_or(1.0, |ups| factor(activation, ups[token]))
            }));
            gates.push(firsts[0]);
        }
        Self { case, format, bytes, gates, hidden }
    }

    fn call(&self, operation: &'static str, rows: usize, tokens: usize) -> Call {
        Call {
            gate: self.format.gate().map(|row| row.encoding()),
            down: Some(self.format.down().encoding()),
            activation: Some(self.format.activation()),
            ..self.case.call(operation, rows, tokens)
        }
    }

    fn bundles(&self) -> Vec<&[u8]> {
        self.bytes.chunks(self.format.bytes()).collect()
    }

    fn outputs(&self, token: usize) -> impl Iterator<Item = f64> {
        self.hidden[token..].iter().copied().step_by(self.case.tokens)
    }

    fn sum(&self, token: usize, scale: f64) -> Sum {
        let rows =
            self.bytes.chunks(self.format.bytes()).map(|it| &it[self.format.down_offset()..]);
        let weights = self.outputs(token).map(|output| scale * output);
        Sum::of(self.format.down(), self.format.width(), rows.zip(weights))
    }

    fn one_token(&self, random: &mut Random, x: &Tokens) -> Result<(), Failure> {
        let (kernels, format, x, bundles) =
            (self.case.kernels, self.format, x.token(0), self.bundles());
        let (width, activation) = (format.width(), format.activation());
        let call = self.call("ffn", bundles.len(), 1);
        let run = |bundles: &[&[u8]], x| {
            let mut fired = 0;
            let op =
                |out: &mut _| kernels.ffn(format, bundles, x, 0.5, out).map(|count| fired = count);
            call.run(width, Sum::START, op).map(|out| (out, fired))
        };
        let (out, fired) = run(&bundles, x)?;
        let may_round = !activation.is_sparse()
            && width >= COARSE_WIDTH
            && format.down().encoding() == Encoding::Q4;
        self.sum(0, 0.5).compare(call, &out, 0, if may_round { COARSE } else { FINE })?;

        let least = self.outputs(0).filter(|output| output.abs() > UNSURE).count() as f64;
        let may_fire = |&&gate: &&f64| activate(activation, gate + UNSURE) != 0.0;
        let most = if activation.is_sparse() {
            self.gates.iter().filter(may_fire).count()
        } else {
            bundles.len()
        } as f64;
        let expected = Expected { value: (least + most) / 2.0, tolerance: (most - least) / 2.0 };
        let counting = self.call("ffn, in its count of neurons", bundles.len(), 1);
        counting.near(0, fired as f32, expected)?;

        let streaming = self.call("ffn_streamed", bundles.len(), 1);
        let (next, mut count) = (&self.bytes[..self.case.number % 2 * self.bytes.len()], 0);
        let streamed = streaming.run(width, Sum::START, |out| {
            kernels.ffn_streamed(format, [&self.bytes, next], x, 0.5, out).map(|it| count = it)
        })?;
        streaming.same_bits(
            out.into_iter().chain([fired as f32]),
            streamed.into_iter().chain([count as f32]),
        )?;

        let (firing, cluster) = (self.call("fires", 1, 1), &bundles[..bundles.len().min(32)]);
        let mut live = vec![];
        for (index, (&bundle, &gate)) in cluster.iter().zip(&self.gates).enumerate() {
            let fires = firing.accept(kernels.fires(format, &bundle[..format.head_bytes()], x))?;
            if activation.is_sparse() && gate.abs() > UNSURE {
                let value = f64::from(activate(activation, gate) != 0.0);
                firing.near(index, fires.into(), Expected { value, tolerance: 0.0 })?;
            }
            live.extend(fires.then_some(bundle));
        }
        call.same_bits(run(cluster, x)?.0, run(&live, x)?.0)?;
        call.same_bits(run(&[], x)?.0, core::iter::repeat(Sum::START))?;

        let poisoned = Tokens::poisoned(random, width, 1, f32::NAN);
        call.none_finite(&run(cluster, poisoned.all())?.0)
    }

    fn hidden(&self, random: &mut Random, x: &Tokens) -> Result<(), Failure> {
        let Case { kernels, rows, tokens, .. } = self.case;
        let (call, stride, bundles) =
            (self.call("ffn_hidden", rows, tokens), hidden_stride(tokens), self.bundles());
        let run = |bundles: &[&[u8]]| {
            call.run(bundles.len() * stride, f32::NAN, |out| {
                kernels.ffn_hidden(self.format, bundles, x.all(), out)
            })
        };
        let whole = run(&bundles)?;
        for (index, &value) in self.hidden.iter().enumerate() {
            let index = index / tokens * stride + index % tokens;
            call.near(
                index,
                whole[index],
                Expected { value, tolerance: 2e-5 * (5.0 + value.abs()) },
            )?;
        }
        let part = 1 + random.below(rows.min(40));
        for (bundles, whole) in bundles.chunks(part).zip(whole.chunks(part * stride)) {
            for (whole, split) in whole.chunks(stride).zip(run(bundles)?.chunks(stride)) {
                call.same_bits(whole[..tokens].iter().copied(), split.iter().copied())?;
            }
        }
        Ok(())
    }

    fn down(&self, random: &mut Random) -> Result<(), Failure> {
        let (Case { kernels, rows, tokens, .. }, format) = (self.case, self.format);
        let (call, stride, bundles) =
            (self.call("ffn_down", rows, tokens), hidden_stride(tokens), self.bundles());
        let (mut hidden, width) = (vec![f32::NAN; rows * stride], format.width());
        for (index, &value) in self.hidden.iter().enumerate() {
            hidden[index / tokens * stride + index % tokens] = value as f32;
        }
        let run = |hidden: &[f32]| {
            call.run(tokens * width, Sum::START, |out| {
                kernels.ffn_down(format, &bundles, hidden, Output::new(out, width)?)
            })
        };
        let (whole, step) =
            (run(&hidden)?, if format.activation().is_sparse() { FINE } else { COARSE });
        (0..tokens)
            .try_for_each(|token| self.sum(token, 1.0).compare(call, &whole, token, step))?;

        let tile = (1 + random.below(tokens.min(11)), 256 * (1 + random.below(2)));
        let tiled = call.run_tiled(width, tile, Sum::START, |mut tile| {
            bundles.chunks(256).zip(hidden.chunks(256 * stride)).try_for_each(
                |(bundles, hidden)| kernels.ffn_down(format, bundles, hidden, tile.reborrow()),
            )
        })?;
        call.same_bits(whole, tiled)?;

        hidden[random.below(rows) * stride] = f32::NAN;
        call.none_finite(&run(&hidden)?[..width])
    }
}
