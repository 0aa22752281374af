#![doc = include_str!("../README.md")]
#![no_std]

mod activation;
mod bundle;
mod encoding;
mod error;
mod format;
pub mod gguf;
mod input;
mod isa;
mod kernels;
mod matrix;
mod ops;
mod output;
mod rows;

pub use activation::Activation;
pub use bundle::{BundleFormat, Neuron};
pub use encoding::Encoding;
pub use error::Error;
pub use format::{BLOCK, Block, RowFormat};
pub use input::{Input, InputGroup};
pub use kernels::Kernels;
pub use matrix::Matrix;
pub use ops::hidden_stride;
pub use output::Output;
