//! Checking a call against the model, and choosing its path.

use core::ops::Range;

use pi2_io::{Clock, Storage};

use super::Engine;
use crate::error::{Error, expect};
use crate::ffn::job::PASS_TOKENS;
use crate::ffn::matrices::MatrixBank;
use crate::ffn::model::SMALLEST_PREFILL;
use crate::ffn::{Call, Operand, Path, Selection};

/// A call that has been checked against the model.
pub(super) struct Checked<'a> {
    pub call: Call<'a>,
    /// The layer's banks in the pack. It is empty in an engine that runs in place.
    pub banks: Range<usize>,
    /// The values in each token of the input, or zero if the input is not used.
    pub width: usize,
    pub tokens: usize,
    pub output_len: usize,
}

fn whole_tokens(input: &[f32], width: usize) -> Result<usize, Error> {
    let tokens = input.len().div_ceil(width);
    expect("length of an input of whole tokens", tokens * width, input.len()).map(|()| tokens)
}

impl<S: Storage, C: Clock> Engine<S, C> {
    /// Without `needs_input`, an engine that runs in place looks at the routes alone.
    pub(super) fn check<'a>(
        &mut self,
        call: Call<'a>,
        needs_input: bool,
    ) -> Result<Checked<'a>, Error> {
        self.abandon_unfinished_call();
        if super::in_place::ENABLED && self.model.banks.is_empty() {
            return self.check_in_place(call, needs_input);
        } else if call.product.is_some() {
            return Err(Error::Invalid("a pack has no single products; run the weights in place"));
        }
        let banks = self.model.layer(call.layer);
        let first =
            self.model.banks[banks.clone()].first().ok_or(Error::NoSuchLayer(call.layer))?;
        let width = first.info.format.width();
        let tokens = whole_tokens(call.input, width)?;
        self.check_routes(&call, banks.len(), tokens)?;
        match call.selection {
            Selection::PredictedFrom(x) => {
                expect("length of the predictor's input", call.input.len(), x.len())?
            }
            Selection::Given(lists) => {
                expect(
                    "lists in the selection",
                    call.routes.map_or(tokens, <[_]>::len),
                    lists.len(),
                )?;
            }
            Selection::Predicted | Selection::All => {}
        }
        Ok(Checked { call, banks, width, tokens, output_len: call.input.len() })
    }

    fn check_in_place<'a>(
        &mut self,
        call: Call<'a>,
        needs_input: bool,
    ) -> Result<Checked<'a>, Error> {
        let banks = self.model.matrix_layer(call.layer);
        let first = banks.first().ok_or(Error::NoSuchLayer(call.layer))?;
        let (matrix, operand) = call.product.unwrap_or((0, Operand::PerToken));
        let is_everywhere = matrix == 0 || banks.iter().all(|it| matrix < it.matrices.len());
        let weights = *first
            .matrices
            .get(matrix)
            .filter(|_| is_everywhere)
            .ok_or(Error::Invalid("the layer has no such matrix"))?;
        let shape = |it: &MatrixBank| (it.matrices[matrix].rows, it.matrices[matrix].width());
        let is_custom = matches!(operand, Operand::Custom(_));
        let refusal = match call.product {
            _ if !needs_input => None,
            _ if matches!(call.selection, Selection::Given(_)) => {
                Some("weights that are run in place are computed whole, so they take no selection")
            }
            None if first.activation.is_none() => Some("this layer serves single products only"),
            Some(_) if weights.format.is_none() && !is_custom => {
                Some("opaque rows need a custom kernel")
            }
            Some(_) if call.routes.is_none() && !matches!(operand, Operand::PerToken) => {
                Some("this operand needs routes")
            }
            Some(_) if banks.iter().any(|it| shape(it) != shape(first)) => {
                Some("a single product needs experts of one shape")
            }
            _ => None,
        };
        refusal.map_or(Ok(()), |why| Err(Error::Invalid(why)))?;

        let (routes, experts) = (call.routes.unwrap_or_default(), banks.len());
        let width = if needs_input && !is_custom { weights.width() } else { 0 };
        let tokens = if width > 0 && matches!(operand, Operand::PerToken) {
            whole_tokens(call.input, width)?
        } else {
            routes.iter().map(|it| (it.token as usize).saturating_add(1)).max().unwrap_or(0)
        };
        if needs_input && !matches!(operand, Operand::PerToken) {
            expect("length of the input", routes.len().saturating_mul(width), call.input.len())?;
        }
        self.check_routes(&call, experts, tokens)?;
        let rows = call.routes.map_or(tokens, <[_]>::len);
        let output_len =
            call.product.map_or(call.input.len(), |_| rows.saturating_mul(weights.rows));
        Ok(Checked { call, banks: 0..0, width, tokens, output_len })
    }

    fn check_routes(&mut self, call: &Call, experts: usize, tokens: usize) -> Result<(), Error> {
        let limit = self.max_batch();
        if tokens > limit {
            return Err(Error::Batch { tokens, limit });
        }
        self.scratch.routes.fill(call.routes, experts, tokens)
    }

    /// The choice depends on the pack and the call alone, never on the budget, since the two paths round
    /// differently.
    pub(super) fn choose_path(
        &self,
        Checked { call, banks, tokens, .. }: &Checked,
    ) -> Result<Path, Error> {
        let Some(bank) = self.model.banks.get(banks.start) else {
            // In place, one path serves both, and the name only says whether this is a prompt.
            let path = if *tokens > PASS_TOKENS { Path::Prefill } else { Path::Decode };
            return Ok(call.path.unwrap_or(path));
        };
        let is_dense = matches!(call.selection, Selection::All) || bank.info.predictor.is_none();
        let prefill_from = match (call.selection, call.path) {
            (Selection::Given(_), Some(Path::Prefill)) => {
                return Err(Error::Invalid(
                    "the prefill path computes every neuron, so it takes no selection",
                ));
            }
            (Selection::Given(_), _) => return Ok(Path::Decode),
            (_, Some(path)) => return Ok(path),
            // Each further pass of the decode path would go through the same weights again.
            _ if is_dense && *tokens > PASS_TOKENS => return Ok(Path::Prefill),
            _ if is_dense => SMALLEST_PREFILL,
            _ => bank.prefill_from,
        };
        let routing = self.scratch.routes.routing(call.routes, *tokens);
        let used = (0..banks.len()).filter(|&expert| routing.is_used(expert)).count();
        Ok(if routing.len() >= prefill_from * used.max(1) { Path::Prefill } else { Path::Decode })
    }
}
