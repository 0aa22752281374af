//! Measuring a device.

use std::collections::VecDeque;
use std::ops::{RangeFrom, RangeInclusive};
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
const FEWEST_BUNDLES: usize = 256;
/// A round times everything once, so that a stall spoils one turn of each figure and not all the
/// turns of one. More rounds than the fewest are taken until the figures agree.
const ROUNDS: RangeInclusive<usize> = 5..=10;
/// Turns agree if the slower takes at most so many times as long.
const AGREEMENT: f64 = 1.25;
const TURN: Duration = Duration::from_millis(70);
const SMALL_READ: u64 = 4 << 10;
const LARGE_READ: u64 = 256 << 10;

impl Device {
    /// The memory that [`probe`](Self::probe) takes, in bytes.
    pub const PROBE_BYTES: u64 = 256 << 20;

    /// Measures this device and the storage behind `reader`, in three seconds, or up to twice that
    /// if it is busy. The reader must be idle, and ends with buffers of the same size in ordinary
    /// memory: give it its own again if the storage needs them.
    ///
    /// # Errors
    /// [`Error::Io`] if there is no such memory, or a read fails.
    pub fn probe<S: Storage, C: Clock>(
        reader: &mut Reader<S, C>,
        kernels: Kernels,
    ) -> Result<Self, Error> {
        Self::probe_within(reader, kernels, Self::PROBE_BYTES)
    }

    /// The same in `memory` bytes, or 3 MiB if that is more. With less than a few times the
    /// processor's cache, it overrates the speed of RAM.
    ///
    /// # Errors
    /// As for [`probe`](Self::probe).
    pub fn probe_within<S: Storage, C: Clock>(
        reader: &mut Reader<S, C>,
        kernels: Kernels,
        memory: u64,
    ) -> Result<Self, Error> {
        let buffers = (memory / 4).clamp(4 * LARGE_READ, 32 * LARGE_READ);
        let bench = Bench::new(kernels, memory.saturating_sub(buffers))?;
        let (capacity, depth) = (reader.capacity(), reader.queue_depth());
        reader.set_capacity(buffers as usize)?;
        reader.set_queue_depth(QUEUE_DEPTH);
        let device = measure(reader, &bench);
        reader.release_all();
        reader.set_queue_depth(depth);
        reader.set_capacity(capacity)?;
        device
    }
}

fn measure<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    bench: &Bench,
) -> Result<Device, Error> {
    let (cores, queue_depth) = (Cores::detect(), reader.queue_depth());
    let (one, big) = (Pool::new(1), Pool::new(cores.big()));
    let (mut numbers, mut costs) = (fresh_numbers(), Vec::new());
    // In seconds for each byte, and then for each read.
    let [all_cores, one_core, scattered, batch, alone, queued, large] = agreed_times(|| {
        costs.push(cost_of_a_read(reader, bench, &big, &mut numbers)?);
        Ok([
            pace(bench.product(&big, 1)?)?,
            pace(bench.product(&one, 1)?)?,
            bench.scattered(&big)?,
            pace(bench.product(&big, 4)?)?,
            reads(reader, (SMALL_READ, 1), &mut numbers)?,
            reads(reader, (SMALL_READ, 2 * queue_depth), &mut numbers)?,
            reads(reader, (LARGE_READ, 16), &mut numbers)?,
        ])
    })?;
    // A stall can move a difference either way.
    costs.sort_unstable();

    let big_cores = cores.big() as f64;
    let weights_in_a_byte = WIDTH as f64 / bench.format.row().bytes() as f64;
    let [latency, per_request] = [(alone - queued).max(0.0), queued].map(Duration::from_secs_f64);
    let bandwidth = LARGE_READ.min(reader.size()) as f64 / large;
    Ok(Device {
        big_cores: cores.big(),
        little_cores: cores.little(),
        little_speed: cores.little_speed(),
        core_rate: one_core.min(all_cores * big_cores).recip(),
        memory_rate: all_cores.recip(),
        sparse_efficiency: all_cores / scattered,
        core_macs: 4.0 * weights_in_a_byte / batch / big_cores,
        flash: DeviceModel::new(latency, per_request, bandwidth as u64, queue_depth),
        cpu_per_read: costs[costs.len() / 2],
        accelerator_speed: 0.0,
    })
}

/// Repeats `round` until the three shortest of each of its times agree, and gives the second
/// shortest. Other work only ever slows a turn, and the very shortest may be luck.
fn agreed_times<const N: usize>(
    mut round: impl FnMut() -> Result<[f64; N], Error>,
) -> Result<[f64; N], Error> {
    let mut times = [const { Vec::new() }; N];
    for count in 1..=*ROUNDS.end() {
        for (times, time) in times.iter_mut().zip(round()?) {
            times.push(time);
            times.sort_unstable_by(f64::total_cmp);
        }
        if ROUNDS.contains(&count) && times.iter().all(|times| times[2] <= AGREEMENT * times[0]) {
            break;
        }
    }
    Ok(times.map(|times| times[1]))
}

/// The processor time that a read takes from the arithmetic. It is timed beside products, since
/// they push the kernel's code out of the caches, and its interrupts and transfers slow them.
fn cost_of_a_read<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    bench: &Bench,
    workers: &dyn Workers,
    numbers: &mut RangeFrom<u64>,
) -> Result<Duration, Error> {
    let (mut product, depth) = (bench.product(workers, 1)?, reader.queue_depth());
    let (mut products, mut busy) = (0, Duration::ZERO);
    let (time, count) = turn_of_reads(reader, (2 * SMALL_READ, depth), numbers, |_| {
        let before = Instant::now();
        product()?;
        (products, busy) = (products + 1, busy + before.elapsed());
        Ok(())
    })?;
    let before = Instant::now();
    (0..products).try_for_each(|_| product().map(drop))?;
    let slowed = busy.saturating_sub(before.elapsed()) * workers.count() as u32;
    Ok((time.saturating_sub(busy) + slowed) / count)
}

/// The seconds for each scattered read of so many bytes, with so many outstanding.
fn reads<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    shape: (u64, usize),
    numbers: &mut RangeFrom<u64>,
) -> Result<f64, Error> {
    let (time, count) = turn_of_reads(reader, shape, numbers, |reader| {
        reader.idle();
        Ok(())
    })?;
    Ok(time.as_secs_f64() / f64::from(count))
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
    fn new(kernels: Kernels, memory: u64) -> Result<Self, Error> {
        let format = BundleFormat::new(RowFormat::new(Encoding::Q4, WIDTH)?, Activation::Silu);
        let bundles = (memory / format.bytes() as u64).clamp(FEWEST_BUNDLES as u64, BUNDLES as u64);
        let mut weights = Region::map(bundles as usize * format.bytes())?;
        // Any bytes are weights, and two of these are an ordinary scale.
        weights.fill(0x19);
        let mut tokens = vec![InputGroup::ZERO; InputGroup::needed(4, WIDTH)];
        kernels.quantize(&vec![0.01; 4 * WIDTH], WIDTH, &mut tokens)?;
        Ok(Self { kernels, format, weights, tokens })
    }

    fn input(&self, tokens: usize) -> Result<Input<'_>, Error> {
        Ok(Input::new(&self.tokens[..InputGroup::needed(tokens, WIDTH)], WIDTH)?)
    }

    /// Multiplies by the next matrix each time that it is called, and returns its bytes.
    fn product(
        &self,
        workers: &dyn Workers,
        tokens: usize,
    ) -> Result<impl FnMut() -> Result<usize, Error>, Error> {
        let (row, x) = (self.format.row(), self.input(tokens)?);
        let rows = WIDTH.min(1 << (self.weights.len() / row.bytes()).ilog2());
        let mut out = vec![0.0; tokens * rows];
        let mut matrices = self.weights.chunks_exact(rows * row.bytes()).cycle();
        Ok(move || {
            let matrix = Matrix::new(row, matrices.next().unwrap_or_default())?;
            matmul(workers, self.kernels, x, &mut [(matrix, &mut out)])?;
            Ok(matrix.bytes().len())
        })
    }

    /// The seconds for each byte of the fused FFN over scattered bundles.
    fn scattered(&self, workers: &dyn Workers) -> Result<f64, Error> {
        const CLUSTERS: usize = 64;
        let (size, x, mut turns) = (self.format.bytes(), self.input(1)?, 0u64..);
        let count = (self.weights.len() / size) as u64;
        pace(|| {
            try_for_each(workers, turns.by_ref().take(CLUSTERS), |turn| {
                let bundles: [&[u8]; CLUSTER] = core::array::from_fn(|index| {
                    let neuron = scatter(turn * CLUSTER as u64 + index as u64, count);
                    &self.weights[neuron as usize * size..][..size]
                });
                self.kernels.ffn(self.format, &bundles, x, 1.0, &mut [0.0; WIDTH]).map(drop)
            })?;
            Ok(CLUSTERS * CLUSTER * size)
        })
    }
}

/// Repeats `work`, which returns how many bytes it read, and gives the seconds for each byte.
fn pace(mut work: impl FnMut() -> Result<usize, Error>) -> Result<f64, Error> {
    let (started, mut bytes) = (Instant::now(), 0.0);
    while bytes == 0.0 || started.elapsed() < TURN {
        bytes += work()? as f64;
    }
    Ok(started.elapsed().as_secs_f64() / bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first of two figures and the rounds taken, if its turns take `times`.
    fn outcome(times: [f64; 10]) -> (f64, usize) {
        let mut turns = times.into_iter();
        let [time, steady] = agreed_times(|| Ok([turns.next().unwrap(), 7.0])).unwrap();
        assert_eq!(steady, 7.0);
        (time, times.len() - turns.len())
    }

    #[test]
    fn neither_a_stall_over_most_turns_nor_one_lucky_turn_sets_a_figure() {
        assert_eq!(outcome([1.0; 10]), (1.0, 5));
        assert_eq!(outcome([9.0, 9.0, 9.0, 9.0, 1.0, 9.0, 1.1, 1.2, 9.0, 9.0]), (1.1, 8));
        assert_eq!(outcome([1.0, 0.1, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]), (1.0, 10));
    }
}
