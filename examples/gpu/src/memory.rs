//! The device's memory: how a budget is split, and the buffers that every work shares.

use wgpu::BufferUsages;

/// The most tokens in a work of prefill, and in one of decode.
pub const BATCH: usize = 64;
pub const DECODE_BATCH: usize = 8;
/// Works in flight: the experts of one token.
pub const QUEUE: usize = 8;
/// Rows of partial sums. A batch needs one for each token, and decode uses the rest for slices.
pub const SUM_ROWS: usize = BATCH;
/// The words of a task before its list.
pub const HEADER: usize = 3;
/// The most neurons, and the most bytes, in each slot of prefill.
const STREAM_NEURONS: usize = 2048;
const STREAM_BYTES: u64 = 16 << 20;

/// The largest FFN that the device will be given.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The length of a token.
    pub width: usize,
    /// The neurons of a bank.
    pub neurons: usize,
}

/// How a budget is split.
#[derive(Clone, Copy)]
pub struct Split {
    pub shape: Shape,
    /// Bytes for each slot of prefill, and for the neurons that the device holds.
    pub stream: u64,
    pub held: u64,
}

impl Shape {
    /// The bytes of the task, the input, the hidden values and the sums, in the order of binding.
    fn shared(self) -> [u64; 4] {
        let hidden = (DECODE_BATCH * self.neurons).max(BATCH * self.stream_neurons());
        let floats = [HEADER + self.neurons, BATCH * self.width, hidden, SUM_ROWS * self.width];
        floats.map(|count| 4 * count as u64)
    }

    /// The bytes that results come back through. Prefill has one work in flight, and decode a queue.
    fn readback(self) -> u64 {
        (4 * self.width * (BATCH + QUEUE * DECODE_BATCH)) as u64
    }

    pub(crate) fn stream_neurons(self) -> usize {
        self.neurons.next_multiple_of(32).min(STREAM_NEURONS)
    }

    /// The memory that the device needs before it holds any weights.
    pub fn working_bytes(self) -> u64 {
        self.shared().iter().sum::<u64>() + self.readback()
    }

    pub(crate) fn split(self, memory: u64) -> Option<Split> {
        let weights = memory.checked_sub(self.working_bytes())?;
        let stream = (weights / 16).min(STREAM_BYTES) / 4 * 4;
        Some(Split { shape: self, stream, held: weights - 2 * stream })
    }
}

/// A buffer of bundles.
pub struct Weights {
    pub buffer: wgpu::Buffer,
    pub group: wgpu::BindGroup,
}

/// What every work uses. The queue runs works in order, so one of each is enough.
pub struct Shared {
    pub task: wgpu::Buffer,
    pub input: wgpu::Buffer,
    pub sums: wgpu::Buffer,
    pub group: wgpu::BindGroup,
    pub layout: wgpu::PipelineLayout,
    weights_layout: wgpu::BindGroupLayout,
}

impl Shared {
    pub fn new(device: &wgpu::Device, shape: Shape) -> Self {
        let buffers = shape.shared().map(|size| storage(device, size));
        let (own, weights_layout) =
            (layout(device, &[true, true, false, false]), layout(device, &[true]));
        let group = bind(device, &own, &buffers);
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&own), Some(&weights_layout)],
            ..Default::default()
        });
        let [task, input, _, sums] = buffers;
        Self { task, input, sums, group, layout, weights_layout }
    }

    pub fn weights(&self, device: &wgpu::Device, size: u64) -> Weights {
        let buffer = storage(device, size);
        Weights { group: bind(device, &self.weights_layout, std::slice::from_ref(&buffer)), buffer }
    }
}

pub fn buffer(device: &wgpu::Device, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    let usage = usage | BufferUsages::COPY_DST;
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

fn storage(device: &wgpu::Device, size: u64) -> wgpu::Buffer {
    buffer(device, size, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
}

fn layout(device: &wgpu::Device, read_only: &[bool]) -> wgpu::BindGroupLayout {
    let entry = |(binding, &read_only)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries = &Vec::from_iter((0..).zip(read_only).map(entry));
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries })
}

fn bind(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    buffers: &[wgpu::Buffer],
) -> wgpu::BindGroup {
    let resources = (0..).zip(buffers.iter().map(wgpu::Buffer::as_entire_binding));
    let entries = resources.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
    let entries = &Vec::from_iter(entries);
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
}
