//! A pack's matrix products: resident matrices by the kernels, FFNs by the scheduler.

use anyhow::Result;
use pi2_kernels::Matrix;
use pi2_sched::{Call, LayerId, Path, Pool, Selection};

use super::multiplier::Multiplier;
use super::{Engine, FfnInput, Products};
use crate::pack::Resident;
use crate::spec::{Dense, Spec};

/// One layer of a loaded pack.
pub(super) struct PackLayer<'a> {
    pub spec: &'a Spec,
    pub resident: &'a Resident,
    pub engine: &'a mut Engine,
    pub pool: &'a Pool,
    pub multiplier: &'a mut Multiplier,
    pub layer: usize,
    pub path: Option<Path>,
    pub lookahead: bool,
}

impl<'r> PackLayer<'r> {
    /// The matrix of each of up to three `outputs`, which is as many as a layer asks for at once.
    fn products<'a>(
        &self,
        outputs: &'a mut [(Dense, &mut [f32])],
    ) -> Result<[(Matrix<'r>, &'a mut [f32]); 3]> {
        let filler = self.resident.matrix(self.layer, outputs[0].0)?;
        let mut products = std::array::from_fn(|_| (filler, &mut [][..]));
        for (product, (dense, out)) in products.iter_mut().zip(outputs) {
            *product = (self.resident.matrix(self.layer, *dense)?, &mut **out);
        }
        Ok(products)
    }

    /// Offers a prompt's products to the accelerator, and returns how many of the first it took.
    fn accelerate(&mut self, x: &[f32], products: &mut [(Matrix, &mut [f32])]) -> Result<usize> {
        /// For fewer tokens, sending the weights costs more than multiplying here.
        const SMALLEST_BATCH: usize = 16;
        for (index, (matrix, out)) in products.iter_mut().enumerate() {
            let is_prompt = self.path != Some(Path::Decode)
                && x.len() >= SMALLEST_BATCH * matrix.format().width();
            if !(is_prompt && self.engine.multiply(*matrix, x, out, self.pool)?) {
                return Ok(index);
            }
        }
        Ok(products.len())
    }

    fn call<'a>(&self, input: &FfnInput<'a>) -> Call<'a> {
        let mut call = Call::new(LayerId(self.layer as u32), input.x).path(self.path);
        if let Some(routes) = input.routes {
            call = call.routes(routes);
        }
        if self.spec.ffn.predict_from_residual {
            call = call.select(Selection::PredictedFrom(input.residual));
        }
        call
    }
}

impl Products for PackLayer<'_> {
    fn project(&mut self, x: &[f32], outputs: &mut [(Dense, &mut [f32])]) -> Result<()> {
        for outputs in outputs.chunks_mut(3) {
            let count = outputs.len();
            let products = &mut self.products(outputs)?[..count];
            let accelerated = self.accelerate(x, products)?;
            self.multiplier.run(self.pool, x, &mut products[accelerated..])?;
            self.engine.pump();
        }
        Ok(())
    }

    fn feed_forward(&mut self, input: &FfnInput, out: &mut [f32]) -> Result<()> {
        Ok(self.engine.run(self.call(input), out, self.pool)?)
    }

    fn looks_ahead(&self) -> bool {
        self.lookahead && self.path == Some(Path::Decode)
    }

    fn project_expecting(
        &mut self,
        guess: &FfnInput,
        x: &[f32],
        outputs: &mut [(Dense, &mut [f32]); 3],
    ) -> Result<()> {
        // A prompt's layers are streamed whole, which a prefetch would only interrupt.
        if self.path != Some(Path::Decode) {
            return self.project(x, outputs);
        }
        let (call, products) = (self.call(guess), &mut self.products(outputs)?);
        self.engine.prefetch_during(call, self.pool, |it| self.multiplier.run(it, x, products))?
    }
}
