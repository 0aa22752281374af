//! Writes a synthetic model as a Q4_0 GGUF file, for llama-bench.

use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::neurons::Subspace;
use super::noise::{Rows, bytes_of};
use super::{Family, GGUF_NAME, Synth, make_room, replay};
use crate::checkpoint::TensorType;
use crate::checkpoint::gguf::{Header, Metadata, TensorInfo, Value, Writer};
use crate::spec::Dense;
use crate::{disk, progress};

/// What a tensor holds.
#[derive(Clone, Copy)]
enum Part {
    /// Of this width.
    Norm(usize),
    Dense(Option<usize>, Dense),
    Router(usize),
    Gate(usize),
    Up(usize),
    Down(usize),
}

impl Synth {
    /// Writes the model for llama.cpp, which runs it as SiLU. The weights are the pack's, but for
    /// the down matrices, whose blocks run the other way.
    pub fn write_gguf(&self, path: &Path) -> Result<()> {
        let shape = &self.shape;
        let weights = shape.banks() * 3 * shape.width as u64 * shape.neurons as u64;
        make_room(path, bytes_of(shape.dense_weights() + weights))?;
        let replaceable = path.metadata().map_or(true, |found| found.is_file());
        ensure!(replaceable, "{} is not a plain file; give the name of one", path.display());
        self.stream_gguf(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn stream_gguf(&self, path: &Path) -> Result<()> {
        let (tensors, parts): (_, Vec<_>) = self.tensors().into_iter().unzip();
        let header = Header { metadata: self.metadata(), tensors, ..Header::default() };
        let file = disk::partial(path)?;
        let mut writer = Writer::new(BufWriter::new(file.as_file()), &header)?;
        let bar = progress::bar("writing", parts.len() as u64);
        let subspace = self.subspace();
        for part in parts {
            self.write_part(&mut writer, &subspace, part)?;
            bar.inc(1);
        }
        drop(writer.finish()?);
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }

    fn write_part(
        &self,
        writer: &mut Writer<impl std::io::Write>,
        subspace: &Subspace,
        part: Part,
    ) -> Result<()> {
        let floats = |values: Vec<f32>| Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes()));
        let mut experts = |rows: &dyn Fn(usize) -> Rows| {
            (0..self.shape.experts).try_for_each(|expert| writer.write(rows(expert).bytes()))
        };
        match part {
            Part::Gate(layer) => experts(&|expert| self.gate(subspace, layer, expert)),
            Part::Up(layer) => experts(&|expert| self.up(layer, expert)),
            Part::Down(layer) => experts(&|expert| self.down(layer, expert, self.shape.neurons)),
            Part::Dense(layer, role) => writer.write(self.dense(layer, role).bytes()),
            Part::Router(layer) => writer.write(&floats(self.router(layer))),
            Part::Norm(width) => writer.write(&floats(vec![1.0; width])),
        }
    }

    fn tensors(&self) -> Vec<(TensorInfo, Part)> {
        let (shape, spec) = (&self.shape, self.shape.spec());
        let routed = shape.experts > 1;
        let tensor = |name: &str, part| {
            let experts = routed.then_some(shape.experts);
            let bank = |sides: [usize; 2]| experts.into_iter().chain(sides).collect();
            let (shape, kind) = match part {
                Part::Norm(width) => (vec![width], TensorType::F32),
                Part::Router(_) => (vec![shape.experts, shape.width], TensorType::F32),
                Part::Dense(_, role) => (role.shape(&spec).to_vec(), TensorType::Q4_0),
                Part::Down(_) => (bank([shape.width, shape.neurons]), TensorType::Q4_0),
                _ => (bank([shape.neurons, shape.width]), TensorType::Q4_0),
            };
            (TensorInfo { name: format!("{name}.weight"), shape, kind }, part)
        };

        let mut tensors = vec![tensor("token_embd", Part::Dense(None, Dense::Embedding))];
        for layer in 0..shape.layers {
            let mut add =
                |name: &str, part| tensors.push(tensor(&format!("blk.{layer}.{name}"), part));
            add("attn_norm", Part::Norm(shape.width));
            let names = ["attn_q", "attn_k", "attn_v", "attn_output"];
            for (name, &role) in names.into_iter().zip(Dense::of_layer(&spec, layer)) {
                add(name, Part::Dense(Some(layer), role));
            }
            if shape.family == Family::Qwen3 {
                add("attn_q_norm", Part::Norm(spec.heads.dim));
                add("attn_k_norm", Part::Norm(spec.heads.dim));
            }
            add("ffn_norm", Part::Norm(shape.width));
            if routed {
                add("ffn_gate_inp", Part::Router(layer));
            }
            let suffix = if routed { "_exps" } else { "" };
            add(&format!("ffn_gate{suffix}"), Part::Gate(layer));
            add(&format!("ffn_up{suffix}"), Part::Up(layer));
            add(&format!("ffn_down{suffix}"), Part::Down(layer));
        }
        tensors.push(tensor("output_norm", Part::Norm(shape.width)));
        tensors.push(tensor("output", Part::Dense(None, Dense::Output)));
        tensors
    }

    fn metadata(&self) -> Metadata {
        const MOSTLY_Q4_0: usize = 2;
        let (shape, spec) = (&self.shape, self.shape.spec());
        let text = |text: &str| Value::Text(text.to_owned());
        let int = |value: usize| Value::Int(value as i64);
        let mut entries = vec![
            ("vocab_size", int(shape.vocabulary)),
            ("context_length", int(spec.context)),
            ("embedding_length", int(shape.width)),
            ("feed_forward_length", int(shape.neurons)),
            ("block_count", int(shape.layers)),
            ("attention.head_count", int(spec.heads.query)),
            ("attention.head_count_kv", int(spec.heads.kv)),
            ("attention.layer_norm_rms_epsilon", Value::Float(spec.epsilon)),
            ("rope.dimension_count", int(spec.heads.dim)),
            ("rope.freq_base", Value::Float(shape.rope_base())),
        ];
        if shape.experts > 1 {
            entries.push(("expert_count", int(shape.experts)));
            entries.push(("expert_used_count", int(shape.chosen())));
        }
        let architecture = match shape.family {
            Family::Mistral => "llama",
            Family::Qwen3 => {
                entries.push(("expert_feed_forward_length", int(shape.neurons)));
                entries.push(("attention.key_length", int(spec.heads.dim)));
                entries.push(("attention.value_length", int(spec.heads.dim)));
                "qwen3moe"
            }
        };

        let mut metadata = Metadata::default();
        match self.replay {
            Some(_) => metadata = replay::tokenizer(shape.vocabulary),
            None => metadata.set("tokenizer.ggml.model", text("no_vocab")),
        }
        metadata.set("general.architecture", text(architecture));
        metadata.set("general.name", text(GGUF_NAME));
        metadata.set("general.file_type", int(MOSTLY_Q4_0));
        for (key, value) in entries {
            metadata.set(format!("{architecture}.{key}"), value);
        }
        metadata
    }
}
