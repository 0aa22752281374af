//! Each kernel of each set that this processor runs, against the portable one.

#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
// For its allocator.
use pi2_fuzz as _;
use pi2_sched::kernels::*;
use twox_hash::XxHash3_64;

/// The most weights in a case, counted once for each token. One case in 32 may be large.
const MOST_WEIGHTS: [usize; 2] = [1 << 12, 1 << 17];

/// The preferred one first.
static SETS: LazyLock<Vec<Kernels>> = LazyLock::new(|| Kernels::available().collect());

#[derive(Arbitrary, Debug)]
struct Case<'a> {
    /// Of up and of plain matrices, of the gate, and of down.
    encodings: [u8; 3],
    activation: u8,
    gated: bool,
    blocks: u8,
    rows: u8,
    tokens: u8,
    /// Repeated to make every operand.
    bytes: &'a [u8],
}

/// Every weight lies within `peak`, and every input within 1.
struct Operands {
    bundle: BundleFormat,
    peak: f32,
    /// The matrix, then the bundles.
    weights: Vec<u8>,
    gguf: Vec<u8>,
    gguf_input: Vec<u8>,
    list: Vec<u32>,
    factors: Vec<f32>,
    x: Vec<f32>,
}

/// An operation's name, result and tolerance.
type Outcome = (&'static str, Vec<f32>, f32);

/// Any bytes, with zeros in place of each block or float that has a weight beyond `peak`.
fn gguf_row(format: RowFormat, peak: f32, next: impl FnMut() -> u8) -> Result<Vec<u8>, Error> {
    let (encoding, mut values) = (format.encoding(), vec![0.0; format.width()]);
    let mut row = Vec::from_iter(std::iter::repeat_with(next).take(format.bytes()));
    format.dequantize(&row, &mut values)?;
    let weights = if encoding.bits() > 8 { 1 } else { encoding.block_weights() };
    let size = format.bytes() / (format.width() / weights);
    for (bytes, values) in row.chunks_mut(size).zip(values.chunks(weights)) {
        // A large scale can hide behind levels of zero, and magnify a set's rounding.
        let hidden = values.iter().all(|&value| value == 0.0);
        if hidden || !values.iter().all(|value| value.abs() <= peak) {
            bytes.fill(0);
        }
    }
    Ok(row)
}

impl Operands {
    fn new(case: &Case) -> Result<Self, Error> {
        use Activation::*;
        // Half are the crate's own, which have more operations.
        let pick = |from: &[Encoding], index: u8| from[usize::from(index / 2) % from.len()];
        let [encoding, gate, _] = case
            .encodings
            .map(|it| pick([Encoding::WRITABLE, Encoding::ALL][usize::from(it % 2)], it));
        let down = pick(Encoding::WRITABLE, case.encodings[2]);
        // FATReLU's jump would turn any rounding into a large difference.
        let activation = [
            Relu,
            DRelu,
            FatRelu(0.0),
            Silu,
            Gelu,
            GeluErf,
            SquaredRelu,
            ClampedSwiglu { alpha: 1.702, limit: 0.05 },
        ];
        let block = encoding.block_weights().max(gate.block_weights());
        let format = RowFormat::new(
            encoding,
            (32 * usize::from(1 + case.blocks % 20)).next_multiple_of(block),
        )?;
        let bundle = BundleFormat::new(format, activation[usize::from(case.activation % 8)]);
        let bundle = bundle.with_gate(gate)?.with_down(down)?;
        let (rows, tokens) = (usize::from(1 + case.rows % 70), usize::from(1 + case.tokens % 40));
        // A hash decides, or the mutations of a large case would all be large.
        let most = MOST_WEIGHTS[usize::from(XxHash3_64::oneshot(case.bytes).is_multiple_of(32))];
        let rows = rows.min(most / format.width());
        let tokens = tokens.min(most / (rows * format.width()));
        let (width, bundle) = (format.width(), bundle.gated(case.gated));
        let mut bytes = case.bytes.iter().chain(&[0x80]).cycle();
        let mut next = || *bytes.next().unwrap();

        let (peak, mut weights, mut gguf) = (1.0 / width as f32, Vec::new(), Vec::new());
        let parts = Vec::from_iter(bundle.gate().into_iter().chain([bundle.up(), bundle.down()]));
        for format in [vec![format; rows], parts.repeat(rows)].concat() {
            if !format.encoding().is_writable() {
                weights.extend(gguf_row(format, peak, &mut next)?);
                continue;
            }
            let (bits, mut row) = (format.encoding().bits(), vec![0; format.bytes()]);
            let top = f32::from(1_u8 << (bits - 1));
            for index in 0..width / 32 {
                let scale = Block::round_scale(f32::from(next() as i8) / 128.0 * peak / top);
                let levels = [(); 32].map(|()| next() as i8 >> (8 - bits));
                format.write_block(&mut row, index, Block { scale, levels })?;
            }
            weights.extend(row);
        }
        // Scales of 1/512, as f16.
        for _ in 0..rows * width / 32 {
            gguf.extend(
                [0, 0x18].into_iter().chain((0..4 * encoding.bits().min(8)).map(|_| next())),
            );
        }
        let mut gguf_input = Vec::new();
        for _ in 0..width / 32 {
            gguf_input.extend(
                [0, 0x18].into_iter().chain([(); 32].map(|()| (next() as i8).max(-127) as u8)),
            );
        }
        let list = (0..rows).map(|_| u32::from(next()) % rows as u32).collect();
        let mut floats = |count| (0..count).map(|_| f32::from(next() as i8) / 128.0).collect();
        let (factors, x) = (floats(rows * hidden_stride(tokens)), floats(tokens * width));
        Ok(Self { bundle, peak, weights, gguf, gguf_input, list, factors, x })
    }

    fn run(&self, kernels: Kernels) -> Result<Vec<Outcome>, Error> {
        let Self { bundle, list, factors, .. } = self;
        let (bundle, format, width) = (*bundle, bundle.up(), bundle.width());
        let (rows, tokens) = (list.len(), self.x.len() / width);
        let (matrix, bundles) = self.weights.split_at(rows * format.bytes());
        let matrix = Matrix::new(format, matrix)?;
        // Apart, so that the sanitizer sees a read past any of them.
        let bundles: Vec<_> = bundles.chunks(bundle.bytes()).map(<[u8]>::to_vec).collect();
        let bundles: Vec<_> = bundles.iter().map(Vec::as_slice).collect();
        let [mut own, mut shared] =
            [(); 2].map(|()| vec![InputGroup::ZERO; InputGroup::needed(tokens, width)]);
        let own = kernels.quantize(&self.x, width, &mut own)?.token(0).unwrap();
        let x = Kernels::PORTABLE.quantize(&self.x, width, &mut shared)?;
        let (last, sum) = (x.token(tokens - 1).unwrap(), rows as f32 * self.peak);

        let mut results = Vec::new();
        let mut add = |name, len, tolerance, op: &dyn Fn(&mut [f32]) -> Result<(), Error>| {
            let mut out = vec![0.0; len];
            op(&mut out).map(|()| results.push((name, out, tolerance)))
        };
        add("quantize", rows, 1.0 / 127.0, &|out| kernels.gemv(matrix, own, out))?;
        add("gemv", rows, 1e-5, &|out| kernels.gemv(matrix, last, out))?;
        add("gemv_rows", rows, 1e-5, &|out| kernels.gemv_rows(matrix, list, last, out))?;
        add("gemm", tokens * rows, 1e-5, &|out| kernels.gemm(matrix, x, Output::new(out, rows)?))?;
        if format.encoding().is_writable() {
            add("accumulate", width, 1e-3 * sum, &|out| {
                kernels.accumulate(matrix, list, &factors[..rows], out)
            })?;
        }
        add("ffn", width, 1e-3 * sum, &|out| {
            kernels.ffn(bundle, &bundles, last, 1.0, out).map(drop)
        })?;
        add("ffn_hidden", factors.len(), 1e-4, &|out| {
            kernels.ffn_hidden(bundle, &bundles, x, out)?;
            out.chunks_mut(hidden_stride(tokens)).for_each(|padded| padded[tokens..].fill(0.0));
            Ok(())
        })?;
        add("ffn_down", tokens * width, 1e-2 * sum, &|out| {
            kernels.ffn_down(bundle, &bundles, factors, Output::new(out, width)?)
        })?;
        if matches!(format.encoding(), Encoding::Q4 | Encoding::Q8) {
            let (matrix, x) =
                (gguf::Matrix::new(format, &self.gguf, rows, format.bytes())?, &self.gguf_input);
            let dots = 1e-6 * width as f32;
            add("gguf gemv", rows, dots, &|out| matrix.gemv(kernels, x, out))?;
            add("gguf gemv_rows", rows, dots, &|out| matrix.gemv_rows(kernels, list, x, out))?;
            add("gguf accumulate", width, 1e-4 * rows as f32, &|out| {
                matrix.accumulate(kernels, list, &factors[..rows], out)
            })?;
        }
        Ok(results)
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut operands = Operands::new(&case).unwrap();
    let expected = operands.run(Kernels::PORTABLE).unwrap();
    for &kernels in SETS.iter().filter(|&&kernels| kernels != Kernels::PORTABLE) {
        let results = operands.run(kernels).unwrap();
        for ((name, got, tolerance), (_, want, _)) in results.iter().zip(&expected) {
            for (got, want) in got.iter().zip(want) {
                assert!((got - want).abs() <= *tolerance, "{kernels:?} {name}: {got} for {want}");
            }
        }
    }
    // Any bytes at all, NaN and infinity among them, may give any numbers but no crash.
    operands.weights.iter_mut().zip(case.bytes.iter().cycle()).for_each(|(to, from)| *to = *from);
    let floats = case.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    operands.x.iter_mut().zip(floats.clone()).for_each(|(to, from)| *to = from);
    operands.factors.iter_mut().zip(floats).for_each(|(to, from)| *to = from);
    operands.run(SETS[0]).unwrap();
});
