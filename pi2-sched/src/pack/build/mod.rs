//! Making a pack: weights in, banks out.

mod bank;
mod predictor;

use std::io::{Seek, Write};

pub use bank::{Bank, Weights};
use pi2_io::PackWriter;
pub use predictor::Predictor;

use crate::error::Error;
use crate::id::{BankId, LayerId};
use crate::pack::schema::{self, BankInfo, MAX_BANKS, RECORD_NEURONS};

/// The most bytes that are copied while it is not known whether a bank is an expert.
const LARGEST_UNDECIDED: usize = 32 << 20;
/// A larger expert is cut into several records, so that a small budget can hold one.
const LARGEST_RECORD: usize = 16 << 20;

const OUT_OF_ORDER: Error =
    Error::Invalid("add layers in order from zero, and give the experts of a layer one width");

/// Writes banks to a pack one at a time, so that a model larger than RAM can be packed.
#[derive(Debug)]
pub struct Builder<W: Write + Seek> {
    writer: PackWriter<W>,
    banks: u32,
    /// The latest bank's layer and width.
    last: Option<(LayerId, usize)>,
    /// A copy of a layer's first bank, until the next shows whether it is an expert.
    undecided: Option<(BankId, LayerId, Bank)>,
}

impl<W: Write + Seek> Builder<W> {
    /// Starts a pack with no banks.
    pub fn new(writer: PackWriter<W>) -> Self {
        Self { writer, banks: 0, last: None, undecided: None }
    }

    /// The pack, for the engine's own sections. Tags of four capitals are reserved.
    pub fn writer(&mut self) -> &mut PackWriter<W> {
        &mut self.writer
    }

    /// Appends `bank` to `layer`. Layers come in order from zero, and a layer's second bank is
    /// its expert number one.
    ///
    /// An expert with neither a predictor nor a profile is stored [whole](BankInfo::is_whole). Above
    /// 32 MiB, a layer's first is known for an expert only by its [usage](Bank::set_usage).
    ///
    /// # Errors
    /// [`Error::Invalid`] for a layer out of order or experts of different widths, [`Error::Bank`]
    /// for a size beyond the format's limits, and [`Error::Io`] if writing fails.
    pub fn add_bank(&mut self, layer: LayerId, bank: &Bank) -> Result<BankId, Error> {
        let (id, info) = (BankId(self.banks), BankInfo { layer, ..bank.info() });
        let width = info.format.row().width();
        schema::follows(self.last, (layer, width)).map_err(|_| OUT_OF_ORDER)?;
        if self.banks == MAX_BANKS {
            return Err(Error::Invalid("a pack holds at most 65,536 banks"));
        }
        info.encode().map_err(|what| Error::Bank(id, what))?;
        let joins_layer = self.last.is_some_and(|last| last.0 == layer);
        self.decide(joins_layer)?;
        let is_expert = joins_layer || info.usage > 0.0 && info.usage < 1.0;
        if !is_expert && bank.is_dense() && bank.bundles().len() <= LARGEST_UNDECIDED {
            self.undecided = Some((id, layer, bank.clone()));
        } else {
            self.write((id, layer, bank), is_expert)?;
        }
        (self.banks, self.last) = (self.banks + 1, Some((layer, width)));
        Ok(id)
    }

    /// Writes the bank that was held back, if there is one.
    fn decide(&mut self, is_expert: bool) -> Result<(), Error> {
        let undecided = self.undecided.take();
        undecided.map_or(Ok(()), |(id, layer, bank)| self.write((id, layer, &bank), is_expert))
    }

    fn write(
        &mut self,
        (id, layer, bank): (BankId, LayerId, &Bank),
        is_expert: bool,
    ) -> Result<(), Error> {
        let (mut info, writer) = (BankInfo { layer, ..bank.info() }, &mut self.writer);
        if is_expert && bank.is_dense() {
            let is_large = bank.bundles().len() > LARGEST_RECORD;
            info.record_neurons =
                info.neurons.min(if is_large { RECORD_NEURONS } else { usize::MAX });
        }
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
        let size = info.record_neurons * info.format.bytes();
        let head = if info.is_whole() { size } else { info.format.head_bytes() };
        let (mut records, mut all) =
            (writer.records(schema::BUNDLES, id.0, size, head)?, bank.bundles().chunks_exact(size));
        all.try_for_each(|record| records.push(record))?;
        if let last @ [_, ..] = all.remainder() {
            records.push(&[last, &vec![0; size - last.len()]].concat())?;
        }
        Ok(records.finish()?)
    }

    /// Completes the pack. Only now does a file get its name.
    ///
    /// # Errors
    /// [`Error::NoBanks`] if none was added, [`Error::Io`] if writing fails.
    pub fn finish(mut self) -> Result<W, Error> {
        if self.banks == 0 {
            return Err(Error::NoBanks);
        }
        self.decide(false)?;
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
