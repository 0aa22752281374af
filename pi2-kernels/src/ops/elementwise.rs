//! The operations that have no rows: quantising an input, and the activation.

use crate::activation::Activation;
use crate::encoding::Encoding;
use crate::error::{Error, expect, whole};
use crate::format::RowFormat;
use crate::input::{Input, InputGroup};
use crate::kernels::Kernels;

impl Kernels {
    /// Quantises any number of tokens of `width` activations into the start of `scratch`.
    ///
    /// Each block of 32 is rounded to 127 steps of its largest magnitude. NaN and infinity are not
    /// hidden: they make the results that depend on them NaN or infinite.
    ///
    /// # Errors
    /// [`Error::Width`] for a bad width. [`Error::Length`] unless `x` holds whole tokens and
    /// `scratch` has at least [`InputGroup::needed`] groups.
    pub fn quantize<'a>(
        self,
        x: &[f32],
        width: usize,
        scratch: &'a mut [InputGroup],
    ) -> Result<Input<'a>, Error> {
        RowFormat::new(Encoding::Q8, width)?;
        let needed = InputGroup::needed(whole("values of whole tokens", x.len(), width)?, width);
        expect("groups of scratch", needed, scratch.len().min(needed))?;
        let groups = &mut scratch[..needed];
        let tokens = groups.chunks_exact_mut(InputGroup::needed(1, width));
        for (x, groups) in x.chunks_exact(width).zip(tokens) {
            match self.custom.and_then(|set| set.quantize) {
                Some(kernel) => kernel(x, groups),
                // SAFETY: `self` proves the instructions, and this is one token with its groups.
                None => unsafe { (self.set.quantize)(x, groups) },
            }
        }
        Input::new(groups, width)
    }

    /// Replaces each of `gates` by its [activation](Activation::apply), [combined](Activation::combine)
    /// with its up projection if there are `ups`. Every built-in set gives the same bits.
    ///
    /// # Errors
    /// [`Error::Length`] unless there are as many `ups` as `gates`.
    pub fn activate(
        self,
        activation: Activation,
        gates: &mut [f32],
        ups: Option<&[f32]>,
    ) -> Result<(), Error> {
        expect("number of up projections", gates.len(), ups.map_or(gates.len(), <[f32]>::len))?;
        self.activate_all(activation, gates, ups);
        Ok(())
    }

    /// The `activate` kernel. Any `ups` are as many as `gates`.
    #[inline]
    pub(super) fn activate_all(
        self,
        activation: Activation,
        gates: &mut [f32],
        ups: Option<&[f32]>,
    ) {
        let Some(kernel) = self.custom.and_then(|set| set.activate) else {
            // SAFETY: `self` proves the instructions.
            return unsafe { (self.set.activate)(activation, gates, ups) };
        };
        kernel(activation, gates);
        if let Some(ups) = ups {
            activation.combine_all(gates, ups);
        }
    }
}
