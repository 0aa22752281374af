//! What a conversion does: its options, with the defaults that suit the source.

use anyhow::{Result, ensure};
use pi2_kernels::{Activation, BundleFormat, Encoding, Kernels};
use twox_hash::XxHash3_64;

use super::corpus::Corpus;
use super::widen::Widths;
use super::{Options, Order, Quant, Rounding};
use crate::source::{Source, SourceBank, Tensor};
use crate::spec::{Dense, Spec};

/// Raise this whenever the same source and options come to give another pack, so that packs in
/// users' caches are made again.
pub const REVISION: u32 = 10;

/// Everything besides its source that decides a pack.
#[derive(Clone)]
pub struct Recipe {
    /// The precision of most weights that are rounded.
    pub(super) quant: Quant,
    /// Whether the source's rows are copied in their own encodings, wherever a pack can have them.
    keeps: bool,
    pub(super) rounding: Rounding,
    pub(super) widths: Widths,
    pub(super) sparsity: Option<f32>,
    pub(super) order: Order,
    /// None if no text is to pass through the model.
    pub(super) corpus: Option<Corpus>,
    has_own_predictors: bool,
    /// The source's stamp, and then its fingerprint.
    stamp: u64,
    fingerprint: u64,
}

impl Recipe {
    /// Settles the defaults, and reads the calibration text and all of the source.
    pub fn new(source: &Source, options: &Options) -> Result<Self> {
        let &Options { sparsity, no_calibration, .. } = options;
        let keeps = source.is_quantised() && options.quant.is_none() && options.rounding.is_none();
        let quant = options.quant.unwrap_or(if keeps { Quant::Q8 } else { Quant::nearest(source) });
        ensure!(
            quant == Quant::Q4 || options.rounding != Some(Rounding::Fitted),
            "--rounding fitted is for 4 bits and this pack would have 8; give --quant q4"
        );
        // Eight bits have next to nothing to gain.
        let fits = !no_calibration && quant == Quant::Q4;
        let rounding =
            if fits { options.rounding.unwrap_or(Rounding::Fitted) } else { Rounding::Nearest };
        // Whoever names the bits gets them throughout, as accelerators need.
        let widens = rounding == Rounding::Fitted && options.quant.is_none();
        let order = options.order.unwrap_or(Order::Coactivation);
        let corpus = (!no_calibration).then(|| Corpus::open(options.calibration.as_deref()));
        let corpus = corpus.transpose()?;

        let (checkpoint, has_own_predictors) = (source.checkpoint(), source.has_predictors());
        let (stamp, fingerprint) = (checkpoint.stamp()?.hash, checkpoint.fingerprint()?);
        let recipe = Self {
            quant,
            keeps,
            rounding,
            widths: Widths::default(),
            sparsity,
            order,
            corpus,
            has_own_predictors,
            stamp,
            fingerprint,
        };
        let widths = widens.then(|| Widths::choose(source.spec(), recipe.predicts(source.spec())));
        Ok(Self { widths: widths.unwrap_or_default(), ..recipe })
    }

    /// Differs between packs that differ. It hashes `Debug` output, so renaming a type or a field that
    /// is printed here has cached packs made again.
    pub fn id(&self) -> u64 {
        // What calibration finds depends on how the processor rounds.
        let calibration = self.corpus.as_ref().map(|corpus| {
            let text = XxHash3_64::oneshot(corpus.text().as_bytes());
            (text, self.sparsity, self.order, Kernels::detect().name())
        });
        let all = (
            REVISION,
            self.fingerprint,
            self.quant,
            self.keeps,
            self.rounding,
            &self.widths,
            calibration,
        );
        XxHash3_64::oneshot(format!("{all:?}").as_bytes())
    }

    /// The encoding that the pack is known by.
    pub fn main_encoding(&self, source: &Source) -> Encoding {
        let first = source.bank(0, 0).tensors().next().filter(|_| self.keeps);
        first.map_or(self.quant.encoding(), Tensor::native_encoding)
    }

    /// What to warn of, if a quantised source is rounded coarsely a second time.
    pub(super) fn warning(&self, source: &Source) -> Result<Option<&'static str>> {
        let bank = source.bank(0, 0);
        let loses = self.quant == Quant::Q4
            && bank.tensors().any(|tensor| tensor.kind().bits() <= 4)
            && bank.native_parts(self.format(&bank)?) != [true; 2];
        Ok(loses.then_some(
            "warning: the source has 4 bits or fewer, and rounding it to q4 again loses accuracy; \
             --quant q8 or a more precise source loses less",
        ))
    }

    /// Leaves out the samples if they would only measure the loss. The weights stay the same.
    pub fn without_report(&self, source: &Source) -> Self {
        let corpus = self.corpus.clone().filter(|_| self.fits(source.spec()));
        Self { corpus, ..self.clone() }
    }

    /// Every weight at 8 bits, without samples.
    pub(super) fn draft(&self) -> Self {
        Self {
            quant: Quant::Q8,
            keeps: false,
            rounding: Rounding::Nearest,
            sparsity: None,
            corpus: None,
            widths: Widths::default(),
            ..*self
        }
    }

    /// Fails if the source is no longer what the id was made from.
    pub(super) fn check_source(&self, source: &Source) -> Result<()> {
        let files = source.checkpoint();
        ensure!(
            files.stamp()?.hash == self.stamp || files.fingerprint()? == self.fingerprint,
            "the model's files changed while they were converted; try again when they are complete"
        );
        Ok(())
    }

    /// Whether anything is fitted to the samples. If not, they only measure the loss.
    pub(super) fn fits(&self, spec: &Spec) -> bool {
        self.rounding == Rounding::Fitted || self.predicts(spec)
    }

    /// Few tokens do where they only put a dense model's neurons in order.
    pub(super) fn most_tokens(&self, spec: &Spec) -> usize {
        let only_orders = self.has_own_predictors && self.rounding == Rounding::Nearest;
        if only_orders && spec.router.is_none() { 1280 } else { 8192 }
    }

    /// Whether generated tokens will skip neurons.
    pub(super) fn predicts(&self, spec: &Spec) -> bool {
        let sparse = Activation::from(spec.ffn.activation).is_sparse();
        sparse || self.sparsity.is_some() || self.has_own_predictors
    }

    /// The format of the bundles of `bank`.
    pub(super) fn format(&self, bank: &SourceBank) -> Result<BundleFormat> {
        if self.keeps {
            return bank.native_format();
        }
        let format = bank.format(self.quant.encoding())?;
        let Some(wide) = self.widths.of_gate_and_up(bank.layer()) else { return Ok(format) };
        let format = if format.is_gated() { format.with_gate(wide)? } else { format };
        Ok(format.with_up(wide)?)
    }

    /// The precision of the matrix `tensor`, which has `role`.
    pub(super) fn encoding(
        &self,
        source: &Source,
        layer: Option<usize>,
        role: Dense,
        tensor: Tensor,
    ) -> Encoding {
        let is_tied = role == Dense::Embedding && source.output().is_none();
        let wide =
            self.widths.of_matrix(source.spec(), layer, if is_tied { Dense::Output } else { role });
        match (tensor.native_encoding(), wide) {
            (native, _) if self.keeps => native,
            (Encoding::Q4, Some(_)) => Encoding::Q4,
            (_, wide) => wide.unwrap_or(self.quant.encoding()),
        }
    }
}

/// The weights of attention, and those of the FFNs.
pub(super) fn layer_weights(spec: &Spec) -> (u64, u64) {
    let rows_of_neuron = 2 + u64::from(spec.ffn.gated);
    let of_layer = |(index, layer): (usize, &crate::spec::Layer)| {
        let shapes = Dense::of_layer(spec, index).iter().map(|role| role.shape(spec));
        let attention: u64 = shapes.map(|[rows, width]| rows as u64 * width as u64).sum();
        (attention, (layer.banks() * layer.neurons) as u64 * rows_of_neuron * spec.width as u64)
    };
    spec.layers
        .iter()
        .enumerate()
        .map(of_layer)
        .fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
}
