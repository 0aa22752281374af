//! Measuring a device.

use std::collections::VecDeque;
use std::ops::RangeFrom;
use std::time::{Duration, Instant, UNIX_EPOCH};

use pi2_io::{Clock, DeviceModel, Priority, Reader, Region, Status, Storage};
use pi2_kernels::{
    Activation, BundleFormat, Encoding, Input, InputGroup, Kernels, Matrix, RowFormat,
};

use super::{Device, QUEUE_DEPTH};
use crate::error::Error;
use crate::pack::schema::CLUSTER;
use crate::workers::{Cores, Pool, Workers, matmul, try_for_each};

const WIDTH: usize = 4096;
/// Several times any processor's cache.
const BUNDLES: usize = 32 << 10;
/// Each figure is the median of a few turns, since one stall would spoil a mean.
const TURNS: usize = 5;
const TURN: Duration = Duration::from_millis(70);
const SMALL_READ: u64 = 4 << 10;
const LARGE_READ: u64 = 256 << 10;

impl Device {
    /// Measures this device and the storage behind `reader`, in about three seconds and 250 MB of
    /// memory. The reader must be idle, and ends with buffers of the same size in ordinary memory:
    /// give it its own again if the storage needs them.
    ///
    /// # Errors
    /// [`Error::Io`] if there is no such memory, or a read fails.
    pub fn probe<S: Storage, C: Clock>(
        reader: &mut Reader<S, C>,
        kernels: Kernels,
    ) -> Result<Self, Error> {
        let cores = Cores::detect();
        let (one, big) = (Pool::new(1), Pool::new(cores.big()));
        let bench = Bench::new(kernels)?;
        let memory_rate = bench.products(&big, 1)?;

        let (capacity, depth) = (reader.capacity(), reader.queue_depth());
        reader.set_capacity(32 * LARGE_READ as usize)?;
        reader.set_queue_depth(QUEUE_DEPTH);
        let flash = flash(reader).and_then(|it| Ok((it, cost_of_a_read(reader, &bench, &big)?)));
        reader.release_all();
        reader.set_queue_depth(depth);
        reader.set_capacity(capacity)?;
        let (flash, cpu_per_read) = flash?;

        let big_cores = cores.big() as f64;
        let core_rate = bench.products(&one, 1)?.max(memory_rate / big_cores);
        let weights_in_a_byte = WIDTH as f64 / bench.format.row().bytes() as f64;
        Ok(Self {
            big_cores: cores.big(),
            little_cores: cores.little(),
            little_speed: cores.little_speed(),
            core_rate,
            memory_rate,
            sparse_efficiency: bench.scattered(&big)? / memory_rate,
            core_macs: 4.0 * bench.products(&big, 4)? * weights_in_a_byte / big_cores,
            flash,
            cpu_per_read,
            accelerator_speed: 0.0,
        })
    }
}

/// The storage's timing.
fn flash<S: Storage, C: Clock>(reader: &mut Reader<S, C>) -> Result<DeviceModel, Error> {
    let queue_depth = reader.queue_depth();
    let alone = reads(reader, SMALL_READ, 1)?;
    let per_request = reads(reader, SMALL_READ, 2 * queue_depth)?;
    let large = reads(reader, LARGE_READ, 16)?;
    let bandwidth = LARGE_READ.min(reader.size()) as f64 / large.as_secs_f64();
    let latency = alone.saturating_sub(per_request);
    Ok(DeviceModel::new(latency, per_request, bandwidth as u64, queue_depth))
}

/// The processor time that a read takes from the arithmetic. It is timed beside products, since
/// they push the kernel's code out of the caches, and its interrupts and transfers slow them.
fn cost_of_a_read<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    bench: &Bench,
    workers: &dyn Workers,
) -> Result<Duration, Error> {
    let (mut numbers, mut product) = (fresh_numbers(), bench.product(workers, 1)?);
    let depth = reader.queue_depth();
    median(|| {
        let (mut products, mut busy) = (0, Duration::ZERO);
        let (time, count) = turn_of_reads(reader, (2 * SMALL_READ, depth), &mut numbers, |_| {
            let before = Instant::now();
            product()?;
            (products, busy) = (products + 1, busy + before.elapsed());
            Ok(())
        })?;
        let before = Instant::now();
        (0..products).try_for_each(|_| product().map(drop))?;
        let slowed = busy.saturating_sub(before.elapsed()) * workers.count() as u32;
        Ok((time.saturating_sub(busy) + slowed) / count)
    })
}

/// The time for each scattered read of `bytes`, with `depth` of them outstanding.
fn reads<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    bytes: u64,
    depth: usize,
) -> Result<Duration, Error> {
    let mut numbers = fresh_numbers();
    median(|| {
        let (time, count) = turn_of_reads(reader, (bytes, depth), &mut numbers, |reader| {
            reader.idle();
            Ok(())
        })?;
        Ok(time / count)
    })
}

/// Returns how long it took and how many it read. It calls `meanwhile` whenever it would wait.
fn turn_of_reads<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    (bytes, depth): (u64, usize),
    numbers: &mut RangeFrom<u64>,
    mut meanwhile: impl FnMut(&mut Reader<S, C>) -> Result<(), Error>,
) -> Result<(Duration, u32), Error> {
    let (places, size) = ((reader.size() / bytes).max(1), reader.size());
    let (started, mut count) = (Instant::now(), 0);
    let mut queue = VecDeque::new();
    while started.elapsed() < TURN || !queue.is_empty() {
        while queue.len() < depth && started.elapsed() < TURN {
            let start = scatter(numbers.start, places) * bytes;
            let range = start..size.min(start + bytes);
            let Some(read) = reader.reserve(range.clone()) else { break };
            reader.fetch(read, range, Priority::Demand);
            queue.push_back(read);
            (count, numbers.start) = (count + 1, numbers.start + 1);
        }
        match reader.pump() {
            true => {}
            false if started.elapsed() < 2 * TURN => meanwhile(reader)?,
            // A simulated clock may move only here.
            false => reader.idle(),
        }
        while let Some(read) = queue.pop_front_if(|read| reader.status(*read) != Status::Pending) {
            reader.wait(read)?;
            reader.release(read);
        }
    }
    Ok((started.elapsed(), count.max(1)))
}

/// Turns for [`scatter`] that no earlier probe has left in the device's own cache.
fn fresh_numbers() -> RangeFrom<u64> {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)..
}

/// Visits `0..places` in an order without neighbours.
fn scatter(turn: u64, places: u64) -> u64 {
    (turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % places
}

/// Weights that fill no cache, and a few tokens.
struct Bench {
    kernels: Kernels,
    format: BundleFormat,
    weights: Region,
    tokens: Vec<InputGroup>,
}

impl Bench {
    fn new(kernels: Kernels) -> Result<Self, Error> {
        let format = BundleFormat::new(RowFormat::new(Encoding::Q4, WIDTH)?, Activation::Silu);
        let mut weights = Region::map(BUNDLES * format.bytes())?;
        // Any bytes are weights, and two of these are an ordinary scale.
        weights.fill(0x19);
        let mut tokens = vec![InputGroup::ZERO; InputGroup::needed(4, WIDTH)];
        kernels.quantize(&vec![0.01; 4 * WIDTH], WIDTH, &mut tokens)?;
        Ok(Self { kernels, format, weights, tokens })
    }

    fn input(&self, tokens: usize) -> Result<Input<'_>, Error> {
        Ok(Input::new(&self.tokens[..InputGroup::needed(tokens, WIDTH)], WIDTH)?)
    }

    /// Bytes a second of dense products with `tokens` tokens.
    fn products(&self, workers: &dyn Workers, tokens: usize) -> Result<f64, Error> {
        rate(self.product(workers, tokens)?)
    }

    /// Multiplies by the next matrix each time that it is called, and returns its bytes.
    fn product(
        &self,
        workers: &dyn Workers,
        tokens: usize,
    ) -> Result<impl FnMut() -> Result<usize, Error>, Error> {
        let (row, x) = (self.format.row(), self.input(tokens)?);
        let mut out = vec![0.0; tokens * WIDTH];
        let mut matrices = self.weights.chunks_exact(WIDTH * row.bytes()).cycle();
        Ok(move || {
            let matrix = Matrix::new(row, matrices.next().unwrap_or_default())?;
            matmul(workers, self.kernels, x, &mut [(matrix, &mut out)])?;
            Ok(matrix.bytes().len())
        })
    }

    /// Bytes a second of the fused FFN over scattered bundles.
    fn scattered(&self, workers: &dyn Workers) -> Result<f64, Error> {
        const CLUSTERS: usize = 64;
        let (size, x, mut turns) = (self.format.bytes(), self.input(1)?, 0u64..);
        rate(|| {
            try_for_each(workers, turns.by_ref().take(CLUSTERS), |turn| {
                let bundles: [&[u8]; CLUSTER] = core::array::from_fn(|index| {
                    let neuron = scatter(turn * CLUSTER as u64 + index as u64, BUNDLES as u64);
                    &self.weights[neuron as usize * size..][..size]
                });
                self.kernels.ffn(self.format, &bundles, x, 1.0, &mut [0.0; WIDTH]).map(drop)
            })?;
            Ok(CLUSTERS * CLUSTER * size)
        })
    }
}

/// Repeats `work`, which returns how many bytes it read, and gives the bytes in a second.
fn rate(mut work: impl FnMut() -> Result<usize, Error>) -> Result<f64, Error> {
    let turn = || {
        let (started, mut bytes) = (Instant::now(), 0.0);
        while bytes == 0.0 || started.elapsed() < TURN {
            bytes += work()? as f64;
        }
        Ok((bytes / started.elapsed().as_secs_f64()) as u64)
    };
    Ok(median(turn)? as f64)
}

fn median<T: Ord>(turn: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let mut results = std::iter::repeat_with(turn).take(TURNS).collect::<Result<Vec<_>, _>>()?;
    results.sort_unstable();
    Ok(results.swap_remove(TURNS / 2))
}
