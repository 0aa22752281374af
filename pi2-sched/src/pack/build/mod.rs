//! Making a pack: weights in, banks out.

mod bank;
mod predictor;

use std::io::{Seek, Write};

pub use bank::{Bank, Weights};
use pi2_io::PackWriter;
pub use predictor::Predictor;

use crate::error::Error;
use crate::id::{BankId, LayerId};
use crate::pack::schema::{self, BankInfo, MAX_BANKS};

/// Writes banks to a pack one at a time, so that a model larger than RAM can be packed.
#[derive(Debug)]
pub struct Builder<W: Write + Seek> {
    writer: PackWriter<W>,
    banks: u32,
    /// The latest bank's layer and width.
    last: Option<(LayerId, usize)>,
}

impl<W: Write + Seek> Builder<W> {
    /// Starts a pack with no banks.
    pub fn new(writer: PackWriter<W>) -> Self {
        Self { writer, banks: 0, last: None }
    }

    /// The pack, for the engine's own sections. Tags of four capitals are reserved.
    pub fn writer(&mut self) -> &mut PackWriter<W> {
        &mut self.writer
    }

    /// Appends `bank` to `layer`. Layers come in order from zero, and a layer's second bank is
    /// its expert number one.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a layer out of order or experts of different widths, [`Error::Bank`]
    /// for a size beyond the format's limits, and [`Error::Io`] if writing fails.
    pub fn add_bank(&mut self, layer: LayerId, bank: &Bank) -> Result<BankId, Error> {
        let (id, info) = (BankId(self.banks), BankInfo { layer, ..bank.info() });
        let width = info.format.row().width();
        super::schema::follows(self.last, (layer, width)).map_err(Error::Invalid)?;
        if self.banks == MAX_BANKS {
            return Err(Error::Invalid("a pack holds at most 65,536 banks"));
        }
        let writer = &mut self.writer;
        writer.section(
            schema::BANK,
            id.0,
            &info.encode().map_err(|what| Error::Bank(id, what))?,
        )?;
        if let Some(profile) = &bank.profile {
            writer.section(schema::PROFILE, id.0, &bytes_of(profile, f32::to_le_bytes))?;
        }
        if let Some(positions) = &bank.positions {
            writer.section(schema::POSITIONS, id.0, &bytes_of(positions, u32::to_le_bytes))?;
        }
        if let Some(predictor) = &bank.predictor {
            writer.section(schema::PREDICTOR, id.0, &predictor.to_bytes())?;
        }
        let (size, head) = (info.format.bytes(), info.format.head_bytes());
        let mut records = writer.records(schema::BUNDLES, id.0, size, head)?;
        bank.bundles().chunks(size).try_for_each(|bundle| records.push(bundle))?;
        records.finish()?;
        (self.banks, self.last) = (self.banks + 1, Some((layer, width)));
        Ok(id)
    }

    /// Completes the pack. Only now does a file get its name.
    ///
    /// # Errors
    /// [`Error::NoBanks`] if none was added, [`Error::Io`] if writing fails.
    pub fn finish(mut self) -> Result<W, Error> {
        if self.banks == 0 {
            return Err(Error::NoBanks);
        }
        self.writer.section(schema::COUNT, 0, &self.banks.to_le_bytes())?;
        Ok(self.writer.finish()?)
    }
}

fn bytes_of<T: Copy>(values: &[T], to_bytes: fn(T) -> [u8; 4]) -> Vec<u8> {
    values.iter().copied().flat_map(to_bytes).collect()
}

/// Rearranges equal runs of `items` so that run `i` is the one that was at `order[i]`.
fn permute<T: Copy>(items: &mut Vec<T>, order: &[u32]) {
    let size = items.len() / order.len();
    let mut moved = Vec::with_capacity(items.len());
    order.iter().for_each(|&from| moved.extend_from_slice(&items[from as usize * size..][..size]));
    *items = moved;
}
