//! The safe operations: each checks its arguments, then feeds runs of rows to a kernel.

mod accumulate;
mod dot;
mod elementwise;
mod ffn;
mod ffn_batch;

#[cfg(feature = "conformance")]
pub(crate) use ffn::COARSE_WIDTH;
pub use ffn_batch::hidden_stride;

#[cfg(test)]
mod tests;
