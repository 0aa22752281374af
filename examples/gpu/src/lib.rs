#![doc = include_str!("../README.md")]

mod device;
mod memory;
mod program;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

pub use device::Error;
use device::{Device, LOST};
pub use memory::Shape;
use memory::{BATCH, DECODE_BATCH, HEADER, QUEUE, SUM_ROWS, Shared, Split, Weights};
use pi2_sched::Workers;
use pi2_sched::accelerator::{Accelerator, Fault, Limits, Load, Slot, Support, Work};
use pi2_sched::kernels::BundleFormat;
use program::{Program, TILE, stride};

/// A slice of the list is not worth its partial sums with fewer neurons than this.
const SLICE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

/// A GPU, as an [`Accelerator`].
pub struct Gpu {
    device: Device,
    split: Split,
    shared: Shared,
    programs: Vec<Program>,
    banks: HashMap<u32, Weights>,
    streams: [Option<Weights>; 2],
    /// The oldest first.
    flights: VecDeque<Flight>,
    /// Readback buffers that no work is using.
    spare: Vec<wgpu::Buffer>,
    /// On the host: for each neuron, the tokens that selected it; a task; and a work's input or output.
    masks: Vec<u8>,
    task: Vec<u32>,
    floats: Vec<f32>,
}

struct Flight {
    submission: wgpu::SubmissionIndex,
    readback: wgpu::Buffer,
    bytes: u64,
    /// Whether the output could be mapped, once that is known.
    mapped: Arc<OnceLock<bool>>,
}

impl Gpu {
    /// Opens the system's fastest GPU, to keep at most `memory` bytes of buffers on it.
    ///
    /// # Errors
    /// If there is none, or `memory` is less than [`Shape::working_bytes`].
    pub fn open(memory: u64, shape: Shape) -> Result<Self, Error> {
        let split = shape.split(memory).ok_or(Error::Memory { needed: shape.working_bytes() })?;
        let device = Device::open()?;
        Ok(Self {
            shared: Shared::new(&device.handle, shape),
            device,
            split,
            programs: Vec::new(),
            banks: HashMap::new(),
            streams: [None, None],
            flights: VecDeque::new(),
            spare: Vec::new(),
            masks: Vec::new(),
            task: Vec::new(),
            floats: Vec::new(),
        })
    }

    /// Which GPU it is.
    pub fn info(&self) -> &wgpu::AdapterInfo {
        &self.device.info
    }

    /// The device, for an application that has other work for it.
    pub fn device(&self) -> &wgpu::Device {
        &self.device.handle
    }

    /// Compiles the shaders, unless that has been done, and returns their place.
    fn program(&mut self, format: BundleFormat, tile: usize) -> Result<usize, Fault> {
        if let Some(known) =
            self.programs.iter().position(|it| (it.format, it.tile) == (format, tile))
        {
            return Ok(known);
        }
        let program = Program::new(&self.device.handle, &self.shared.layout, format, tile);
        self.programs.push(program.ok_or(Fault::new("it has no shaders for this FFN"))?);
        Ok(self.programs.len() - 1)
    }

    fn weights(&self, slot: Slot) -> Result<&Weights, Fault> {
        let weights = match slot {
            Slot::Bank(bank) => self.banks.get(&bank.0),
            Slot::Stream(index) => self.streams[index].as_ref(),
        };
        weights.ok_or(Fault::new("a slot has not been loaded"))
    }

    /// Lists the neurons that any token selected, and returns the task's sizes.
    fn list(&mut self, work: &Work, tokens: usize) -> [usize; 3] {
        self.masks.clear();
        if let Slot::Stream(_) = work.slot {
            self.masks.resize(work.neurons, u8::MAX);
        } else {
            self.masks.resize(work.neurons, 0);
            for token in 0..tokens {
                work.selected(token).for_each(|neuron| self.masks[neuron] |= 1 << token);
            }
        }
        // Without a branch, since the selection is close to random.
        self.task.resize(HEADER + work.neurons, 0);
        let mut neurons = 0;
        for (neuron, &mask) in (0..).zip(&self.masks) {
            self.task[HEADER + neurons] = neuron | u32::from(mask) << 24;
            neurons += usize::from(mask != 0);
        }
        self.task.truncate(HEADER + neurons);
        let sizes = [tokens, neurons, (neurons / SLICE).clamp(1, SUM_ROWS / tokens)];
        self.task[..HEADER].copy_from_slice(&sizes.map(|size| size as u32));
        sizes
    }

    /// A buffer for `tokens` of output. There are two sizes, so that they are used again.
    fn readback(&mut self, tokens: usize) -> wgpu::Buffer {
        let rows = if tokens <= DECODE_BATCH { DECODE_BATCH } else { BATCH };
        let size = (4 * rows * self.split.shape.width) as u64;
        match self.spare.iter().position(|buffer| buffer.size() == size) {
            Some(index) => self.spare.swap_remove(index),
            None => memory::buffer(&self.device.handle, size, wgpu::BufferUsages::MAP_READ),
        }
    }

    fn collect(&mut self, flight: Flight) -> Result<&[f32], Fault> {
        self.device.check()?;
        let mapped = flight.mapped.get() == Some(&true);
        let view = mapped.then(|| flight.readback.get_mapped_range(..flight.bytes).ok()).flatten();
        self.floats.clear();
        self.floats.extend_from_slice(bytemuck::cast_slice(&view.ok_or(LOST)?));
        flight.readback.unmap();
        self.spare.push(flight.readback);
        Ok(&self.floats)
    }

    fn wait(&self, submission: wgpu::SubmissionIndex, timeout: Duration) -> bool {
        let wait =
            wgpu::PollType::Wait { submission_index: Some(submission), timeout: Some(timeout) };
        self.device.handle.poll(wait).is_ok()
    }
}

impl Accelerator for Gpu {
    fn limits(&self) -> Limits {
        Limits::new(self.split.held)
            .with_decode_batch(DECODE_BATCH)
            .with_prefill_batch(BATCH)
            .with_queue(QUEUE)
            .with_timeout(TIMEOUT)
    }

    fn support(&self, format: BundleFormat) -> Option<Support> {
        let (Split { shape, stream, .. }, neuron_bytes) = (self.split, stride(format) as u64);
        let stream_neurons = shape.stream_neurons().min((stream / neuron_bytes) as usize);
        let runs = format.row().width() <= shape.width && program::source(format, 1).is_some();
        runs.then_some(Support::new(neuron_bytes, stream_neurons))
    }

    fn load(&mut self, load: &Load, _: &dyn Workers) -> Result<(), Fault> {
        let (stride, device) = (stride(load.format), &self.device.handle);
        match load.slot {
            Slot::Bank(bank) if load.first == 0 => {
                self.banks
                    .insert(bank.0, self.shared.weights(device, (load.neurons * stride) as u64));
            }
            Slot::Stream(index) if self.streams[index].is_none() => {
                self.streams[index] = Some(self.shared.weights(device, self.split.stream));
            }
            _ => {}
        }
        let Some(size) = wgpu::BufferSize::new((load.bundles.len() * stride) as u64) else {
            return Ok(());
        };
        let (buffer, offset) = (&self.weights(load.slot)?.buffer, (load.first * stride) as u64);
        if let Some(mut view) = self.device.queue.write_buffer_with(buffer, offset, size) {
            for (at, bundle) in (0..).step_by(stride).zip(load.bundles) {
                view.slice(at..at + bundle.len()).copy_from_slice(bundle);
            }
        }
        // The copy is staged until a submission ends, and all banks must not be staged at once.
        let flush = || self.device.queue.submit([]).is_some_and(|it| self.wait(it, TIMEOUT));
        let loaded = matches!(load.slot, Slot::Stream(_)) || flush();
        self.device.check().and(loaded.then_some(()).ok_or(LOST))
    }

    fn release(&mut self) {
        self.flights.clear();
        self.banks.clear();
        self.streams = [None, None];
    }

    fn submit(&mut self, work: &Work) -> Result<(), Fault> {
        let tokens = work.tokens();
        let program = self.program(work.format, if tokens == 1 { 1 } else { TILE })?;
        let (sizes, readback) = (self.list(work, tokens), self.readback(tokens));
        self.floats.clear();
        // `extend` would step through the nested iterators one value at a time.
        work.input().for_each(|value| self.floats.push(value));
        let (Device { handle, queue, .. }, bytes) =
            (&self.device, size_of_val(&self.floats[..]) as u64);
        queue.write_buffer(&self.shared.task, 0, bytemuck::cast_slice(&self.task));
        queue.write_buffer(&self.shared.input, 0, bytemuck::cast_slice(&self.floats));

        let mut encoder = handle.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_bind_group(0, &self.shared.group, &[]);
        pass.set_bind_group(1, &self.weights(work.slot)?.group, &[]);
        self.programs[program].dispatch(&mut pass, sizes);
        drop(pass);
        encoder.copy_buffer_to_buffer(&self.shared.sums, 0, &readback, 0, bytes);
        let submission = queue.submit([encoder.finish()]);
        let submission = self.device.check().and(submission.ok_or(LOST))?;

        let mapped = Arc::new(OnceLock::new());
        let answer = mapped.clone();
        readback
            .map_async(wgpu::MapMode::Read, ..bytes, move |result| _ = answer.set(result.is_ok()));
        self.flights.push_back(Flight { submission, readback, bytes, mapped });
        self.device.check()
    }

    fn poll(&mut self) -> Poll<Result<&[f32], Fault>> {
        let failed =
            self.device.handle.poll(wgpu::PollType::Poll).is_err() || self.device.check().is_err();
        match self.flights.pop_front_if(|flight| failed || flight.mapped.get().is_some()) {
            Some(flight) => Poll::Ready(self.collect(flight)),
            None => Poll::Pending,
        }
    }

    fn idle(&mut self) {
        if let Some(flight) = self.flights.front() {
            self.wait(flight.submission.clone(), Duration::from_millis(1));
        }
    }
}
