//! Measuring a device.

use std::array::from_fn;
use std::collections::VecDeque;
use std::ops::RangeFrom;
use std::time::{Duration, Instant, UNIX_EPOCH};

use pi2_io::{Clock, DeviceModel, Priority, Reader, Status, Storage};
use pi2_kernels::Kernels;

use super::bench::{Bench, agreed_times, pace, scatter};
use super::{Device, QUEUE_DEPTH};
use crate::error::Error;
use crate::workers::{Cores, Pool, Workers};

const TURN: Duration = Duration::from_millis(70);
const SMALL_READ: u64 = 4 << 10;
/// About where a read's bytes take as long as its fixed cost.
const MIDDLE_READ: u64 = 32 << 10;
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
    let times = agreed_times(|| {
        costs.push(cost_of_a_read(reader, bench, &big, &mut numbers)?);
        Ok(vec![
            pace(TURN, bench.product(bench.kernels, &big, 1)?)?,
            pace(TURN, bench.product(bench.kernels, &one, 1)?)?,
            pace(TURN, bench.scattered(&big)?)?,
            pace(TURN, bench.product(bench.kernels, &big, 4)?)?,
            reads(reader, (SMALL_READ, 1), &mut numbers)?,
            reads(reader, (SMALL_READ, 2 * queue_depth), &mut numbers)?,
            reads(reader, (MIDDLE_READ, queue_depth), &mut numbers)?,
            reads(reader, (LARGE_READ, 16), &mut numbers)?,
        ])
    })?;
    let [all_cores, one_core, scattered, batch, alone, queued, middle, large] =
        from_fn(|it| times[it]);
    // A stall can move a difference either way.
    costs.sort_unstable();

    let big_cores = cores.big() as f64;
    let [latency, per_request] = [(alone - queued).max(0.0), queued].map(Duration::from_secs_f64);
    let bandwidth = LARGE_READ.min(reader.size()) as f64 / large;
    let moving = MIDDLE_READ.min(reader.size()) as f64 / bandwidth;
    Ok(Device {
        big_cores: cores.big(),
        little_cores: cores.little(),
        little_speed: cores.little_speed(),
        core_rate: one_core.min(all_cores * big_cores).recip(),
        memory_rate: all_cores.recip(),
        sparse_efficiency: all_cores / scattered,
        core_macs: 4.0 * bench.weights_in_a_byte() / batch / big_cores,
        flash: DeviceModel::new(latency, per_request, bandwidth as u64, queue_depth),
        flash_overlap: ((queued + moving - middle) / queued.min(moving)).clamp(0.0, 1.0),
        cpu_per_read: costs[costs.len() / 2],
        accelerator_speed: 0.0,
    })
}

/// The processor time that a read takes from the arithmetic. It is timed beside products, since
/// they push the kernel's code out of the caches, and its interrupts and transfers slow them.
fn cost_of_a_read<S: Storage, C: Clock>(
    reader: &mut Reader<S, C>,
    bench: &Bench,
    workers: &dyn Workers,
    numbers: &mut RangeFrom<u64>,
) -> Result<Duration, Error> {
    let (mut product, depth) = (bench.product(bench.kernels, workers, 1)?, reader.queue_depth());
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
