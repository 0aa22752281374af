//! A MUL_MAT_ID as calls of the engine.

use std::ops::Range;
use std::slice;

use pi2_sched::{Call, CustomKernel, Error, Operand, Route, Workers, for_each};

use crate::ffi::{Dot, Product};
use crate::model::{Engine, Kernel, Stack};

/// The most bytes of input that are converted for ggml's kernels at once.
const CONVERTED: usize = 16 << 20;

#[derive(Default)]
pub struct Scratch {
    routes: Vec<Route>,
    converted: Vec<Line>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "ggml reads it")] [u8; 64]);

impl Scratch {
    pub fn multiply(
        &mut self,
        engine: &mut Engine,
        stack: &Stack,
        product: &Product,
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        let (width, rows, slots) = (stack.shape.width, stack.shape.rows, product.slots);
        let mut max_batch = engine.max_batch();
        if let Kernel::Ggml(dot) = stack.kernel {
            max_batch = max_batch.min(1 + CONVERTED / (dot.input_bytes * product.input_slots));
        }
        // SAFETY: the node has a row for each slot of each token, and nothing else refers to it.
        let out = unsafe { slice::from_raw_parts_mut(product.out, product.tokens * slots * rows) };
        let batches = (0..).step_by(max_batch).zip(out.chunks_mut(max_batch * slots * rows));
        for (first, out) in batches {
            let tokens = first..first + out.len() / (slots * rows);
            let is_plain =
                product.is_contiguous(width) && [1, slots].contains(&product.input_slots);
            if is_plain && self.route(product, tokens.clone()) {
                // SAFETY: the input is contiguous, and has these tokens.
                let x =
                    unsafe { product.input(first, 0, tokens.len() * product.input_slots * width) };
                self.run(engine, stack, (x, product.input_slots), out, workers)?;
                continue;
            }
            // ggml also allows empty slots, an expert in two of them, and strides. No model that we
            // know of uses those with these tensors, so they go one at a time.
            for (at, out) in out.chunks_mut(rows).enumerate() {
                let (token, slot) = (first + at / slots, at % slots);
                out.fill(0.0);
                if let Some(expert) = product.expert(token, slot) {
                    self.routes.clear();
                    self.routes.push(Route { token: 0, expert, weight: 1.0 });
                    // SAFETY: this is one row.
                    let x = unsafe { product.input(token, slot, width) };
                    self.run(engine, stack, (x, 1), out, workers)?;
                }
            }
        }
        Ok(())
    }

    /// Lists the routes of `tokens`, if each has a different expert in every slot.
    fn route(&mut self, product: &Product, tokens: Range<usize>) -> bool {
        self.routes.clear();
        for (token, place) in tokens.zip(0..) {
            for slot in 0..product.slots {
                let earlier = &self.routes[self.routes.len() - slot..];
                let is_new = |&expert: &u32| earlier.iter().all(|it| it.expert != expert);
                let Some(expert) = product.expert(token, slot).filter(is_new) else { return false };
                self.routes.push(Route { token: place, expert, weight: 1.0 });
            }
        }
        true
    }

    /// Multiplies by `x`, which has `input_slots` rows for each token.
    fn run(
        &mut self,
        engine: &mut Engine,
        stack: &Stack,
        (x, input_slots): (&[f32], usize),
        out: &mut [f32],
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        let (routes, width) = (&self.routes[..], stack.shape.width);
        let call = |x| Call::new(stack.layer, x).routes(routes);
        let Kernel::Ggml(dot @ Dot { convert: Some(convert), .. }) = stack.kernel else {
            let operand = if input_slots == 1 { Operand::PerToken } else { Operand::PerRoute };
            return engine.run(call(x).product(stack.index, operand), out, workers);
        };
        let lines = dot.input_bytes.div_ceil(size_of::<Line>());
        self.converted.resize(x.len() / width * lines, Line([0; _]));
        for_each(workers, x.chunks(width).zip(self.converted.chunks_mut(lines)), |(x, to)| {
            // SAFETY: there is room for a converted row.
            unsafe { convert(x.as_ptr(), to.as_mut_ptr().cast(), width as i64) };
        });
        let routes_per_row = routes.len() / (x.len() / width);
        let kernel = Borrowed { dot, stack, input: &self.converted, lines, routes_per_row };
        engine.run(call(&[]).product(stack.index, Operand::Custom(&kernel)), out, workers)
    }
}

/// ggml's dot product, for a type that has no kernel of ours.
struct Borrowed<'a> {
    dot: Dot,
    stack: &'a Stack,
    input: &'a [Line],
    lines: usize,
    routes_per_row: usize,
}

impl CustomKernel for Borrowed<'_> {
    fn multiply(&self, rows: &[u8], route: usize, out: &mut [f32]) {
        let (shape, dot) = (self.stack.shape, self.dot.dot.expect("checked at load"));
        let x = self.input[route / self.routes_per_row * self.lines..][..self.lines].as_ptr();
        for (row, out) in rows.chunks_exact(shape.row_bytes).zip(out) {
            // SAFETY: both are whole rows of the types that it takes.
            unsafe { dot(shape.width as _, out, 0, row.as_ptr().cast(), 0, x.cast(), 0, 1) };
        }
    }
}
