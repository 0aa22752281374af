#![cfg_attr(feature = "std", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "std"), doc = "Runs the FFN layers of a language model from flash.")]
#![cfg_attr(not(feature = "std"), no_std)]

mod accel;
#[cfg(feature = "calibrate")]
pub mod calibrate;
mod config;
mod engine;
mod error;
mod ffn;
#[cfg(feature = "std")]
pub mod host;
mod id;
mod memory;
mod pack;
pub mod plan;
pub mod store;
mod workers;

pub use accel::device as accelerator;
#[cfg(feature = "qnn")]
pub use accel::qnn;
pub use config::Config;
pub use engine::{Engine, LayerShape, Run};
pub use error::Error;
pub use ffn::matrices::{Ffn, Tensor};
pub use ffn::{Call, CustomKernel, Event, Operand, Path, Route, Selection, Stage, Stats};
pub use id::{BankId, LayerId};
pub use pack::{BankInfo, PredictorShape, Quality};
pub use plan::footprint::Footprint;
pub use workers::{ForeignJob, Inline, Workers, for_each, matmul, multicore};
#[cfg(feature = "std")]
pub use {
    pack::{Bank, Builder, Predictor, Weights},
    store::CacheControl,
    workers::Pool,
};
pub use {pi2_io as io, pi2_kernels as kernels};
