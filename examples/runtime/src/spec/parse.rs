//! From `config.json` to a [`Spec`]: what all families share, under their several spellings.

use anyhow::{Result, bail};
use serde_json::Value;

use super::config::Config;
use super::families::Family;
use super::names::Names;
use super::{Activation, Ffn, Heads, Layer, Positions, Router, Spec, Stack, limits, rope};

impl Spec {
    /// Reads a configuration in Hugging Face's spelling.
    pub fn from_config(json: &Value) -> Result<Self> {
        let config = Config::new(json)?;
        let model_type: String = config.need("model_type")?;
        let family = Family::find(&model_type)?;
        // The tensors say where there are biases.
        config.skip("attention_bias|mlp_bias|enable_bias|bias|qkv_bias");
        config.only("is_causal", true)?;

        let width = config.size("hidden_size|d_model|n_embed", None)?;
        let query = config.size("num_attention_heads|num_heads|n_head", None)?;
        let heads = Heads {
            query,
            kv: config.size("num_key_value_heads", query)?,
            dim: limits::HEAD_WIDTH.check(config.size("head_dim|d_kv", width / query)?)?,
        };
        let context = config.size("max_position_embeddings|n_positions", 2048)?;
        let positions = match family.theta {
            Some(theta) => rope::rotary(&config, heads.dim, context, theta)?,
            None => Positions::Learned,
        };
        let activation = "hidden_act|activation_function|activation";
        let activation = config.or(activation, family.activation.to_owned())?;
        let activation = match Activation::named(&activation, &config)? {
            Activation::Relu => family.relu,
            other => other,
        };

        let experts = config.get("num_local_experts|num_experts|moe_num_primary_experts")?;
        let chosen = config.or("num_experts_per_tok|moe_num_active_primary_experts", 2)?;
        let router = Router { chosen, weighting: family.weighting, before_attention: false };
        let neurons = "moe_intermediate_size|moe_ffn_hidden_size|intermediate_size|ffn_dim|\
            ffn_hidden_size|d_ff";
        let neurons = config.size(neurons, 4 * width)?;
        let layer = Layer { neurons, experts, window: None, rotary: family.theta.is_some() };

        let layers = config.size("num_hidden_layers|num_layers|n_layer", None)?;

        let mut spec = Self {
            family: model_type,
            vocabulary: config.size("vocab_size", None)?,
            width,
            context,
            heads,
            attention_scale: (heads.dim as f32).sqrt().recip(),
            positions,
            norm: family.norm,
            epsilon: config.or("rms_norm_eps|layer_norm_epsilon|layer_norm_eps", family.epsilon)?,
            parallel: false,
            ffn: Ffn { activation, gated: family.gated, predict_from_residual: false },
            router: experts.map(|_| router),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            output_scale: 1.0,
            encoder: None,
            layers: vec![layer; limits::LAYERS.check(layers)?],
        };
        (family.adjust)(&config, &mut spec)?;
        config.finish()?;
        spec.validate()?;
        Ok(spec)
    }

    /// Where a checkpoint keeps the tensors of `stack`.
    pub(crate) fn names(&self, stack: Stack) -> Result<&'static Names> {
        let family = Family::find(&self.family)?;
        Ok(family.encoder_names.filter(|_| stack == Stack::Encoder).unwrap_or(family.names))
    }

    /// Whether predictors that come with a model of this family read the residual stream.
    pub(crate) fn own_predictors_read_residual(&self) -> bool {
        Family::find(&self.family).map_or(true, |family| family.predicts_from_residual)
    }

    /// Whether a checkpoint with this configuration may lack an output matrix.
    pub(crate) fn may_tie(&self, json: &Value) -> Result<bool> {
        Config::new(json)?.or("tie_word_embeddings", Family::find(&self.family)?.tied)
    }
}

impl Activation {
    pub(super) fn named(name: &str, config: &Config) -> Result<Self> {
        let threshold = config.or("hidden_act_param", 0.0)?;
        Ok(match name {
            "relu" => Self::Relu,
            "drelu" => Self::DRelu,
            "fatrelu" => Self::FatRelu(threshold),
            "silu" | "swish" => Self::Silu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Self::Gelu,
            "gelu" => Self::GeluErf,
            _ => bail!("the activation `{name}` is not supported"),
        })
    }
}
