//! The shaders, specialised for one format of neuron and one tile of tokens.

use pi2_sched::kernels::{Activation, BLOCK, BundleFormat, Encoding};

/// Tokens that a batch takes together. One token alone is a tile of its own.
pub const TILE: usize = 4;
/// Threads in a workgroup.
const WORKGROUP_SIZE: usize = 64;

pub struct Program {
    pub format: BundleFormat,
    pub tile: usize,
    stages: [wgpu::ComputePipeline; 3],
}

/// The distance between bundles on the device, which reads whole words.
pub fn stride(format: BundleFormat) -> usize {
    format.bytes().next_multiple_of(4)
}

/// The source for this format, or `None` if there are no shaders for it.
pub fn source(format: BundleFormat, tile: usize) -> Option<String> {
    let row = format.row();
    if format.is_mixed() || !matches!(row.encoding(), Encoding::Q4 | Encoding::Q8) {
        return None;
    }
    let input_rows = 1 + usize::from(format.is_gated());
    let constants = [
        ("BITS", row.encoding().bits()),
        ("BLOCKS", row.width() / BLOCK),
        ("INPUT_ROWS", input_rows),
        ("BIAS_BYTES", format.head_bytes() - row.bytes()),
        ("STRIDE", stride(format)),
        ("TILE", tile),
        ("WORKGROUP_SIZE", WORKGROUP_SIZE),
    ];
    let constants = constants.map(|(name, value)| format!("const {name} = {value}u;\n")).concat();
    let (body, shaders) = (activation(format.activation())?, include_str!("ffn.wgsl"));
    Some(format!("{constants}fn activate(x: f32, up: f32) -> f32 {{ {body} }}\n{shaders}"))
}

fn activation(activation: Activation) -> Option<String> {
    let sigmoid = |of: &str| format!("return x * up / (1.0 + exp(min(-({of}), 60.0)));");
    Some(match activation {
        Activation::Relu => "return max(x, 0.0) * up;".into(),
        Activation::DRelu => "return max(x, 0.0) * max(up, 0.0);".into(),
        Activation::FatRelu(threshold) => format!("return select(x * up, 0.0, x <= {threshold:?});"),
        Activation::Silu => sigmoid("x"),
        Activation::Gelu => sigmoid("x * (1.5957692 + 0.071354814 * x * x)"),
        // Abramowitz and Stegun's formula 26.2.17.
        Activation::GeluErf => "
            let t = 1.0 / (1.0 + 0.2316419 * abs(x));
            let inner = 1.7814779 + t * (-1.821256 + t * 1.3302745);
            let tail = 0.3989423 * exp(-0.5 * x * x) * t * (0.31938153 + t * (-0.35656378 + t * inner));
            return x * up * select(1.0 - tail, tail, x < 0.0);"
            .into(),
        _ => return None,
    })
}

impl Program {
    pub fn new(
        device: &wgpu::Device,
        layout: &wgpu::PipelineLayout,
        format: BundleFormat,
        tile: usize,
    ) -> Option<Self> {
        let source = wgpu::ShaderSource::Wgsl(source(format, tile)?.into());
        let module =
            device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let stages = ["gate_and_up", "down", "total"].map(|name| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: Some(layout),
                module: &module,
                entry_point: Some(name),
                // The shaders write all of it first.
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        });
        Some(Self { format, tile, stages })
    }

    /// Records the three stages, for the sizes that the task buffer starts with.
    pub fn dispatch(&self, pass: &mut wgpu::ComputePass, [tokens, neurons, slices]: [usize; 3]) {
        let (row, tiles) = (self.format.row(), tokens.div_ceil(self.tile));
        let words = (row.width() / BLOCK).next_multiple_of(8) * row.encoding().bits();
        let grids = [
            [neurons, tiles, 1],
            [words.div_ceil(WORKGROUP_SIZE), tiles, slices],
            [tokens * row.width() / BLOCK, 1, 1],
        ];
        for (stage, [x, y, z]) in self.stages.iter().zip(grids) {
            pass.set_pipeline(stage);
            pass.dispatch_workgroups(x as u32, y as u32, z as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_without_shaders_are_declined() {
        let row = pi2_sched::kernels::RowFormat::new(Encoding::Q4, 64).unwrap();
        let runs = |format| source(format, 1).is_some();
        let with = |activation| BundleFormat::new(row, activation);
        assert!(runs(with(Activation::Silu)));
        assert!(!runs(with(Activation::Silu).with_down(Encoding::Q8).unwrap()));
        assert!(!runs(with(Activation::SquaredRelu)) && !runs(with(Activation::GPT_OSS)));
    }
}
