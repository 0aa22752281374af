//! What the scheduler keeps in a pack, and how it gets there.

#[cfg(feature = "std")]
mod build;
pub(crate) mod predictor;
pub(crate) mod schema;

#[cfg(feature = "std")]
pub use build::{Bank, Builder, Predictor, Weights};
pub use predictor::PredictorShape;
pub use schema::{BankInfo, Quality};
