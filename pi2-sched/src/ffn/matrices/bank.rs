//! Checking a description, and cutting its matrices into the units of tables.

use core::hash::{Hash, Hasher};
use core::ops::Range;

use pi2_kernels::{Activation, RowFormat};

use super::describe::{Ffn, Tensor};
use crate::error::Error;
use crate::id::LayerId;
use crate::pack::schema::MAX_SIZE;
use crate::store::{Residency, Strided, Table, TableId};

/// The largest unit. An expert's matrix is one read where it can be. A dense FFN is kept in part,
/// and small units spread what is missing over its layers.
const EXPERT_UNIT: usize = 8 << 20;
const DENSE_UNIT: usize = 1 << 20;
/// The most FFNs and experts in a model that runs in place.
const MAX_FFNS: usize = 1 << 20;

/// A dense FFN or one expert, as matrices that each have a table.
pub(crate) struct MatrixBank {
    pub layer: LayerId,
    pub activation: Option<Activation>,
    /// In an FFN, down is the last.
    pub matrices: heapless::Vec<Paged, 3>,
    /// The table of the first matrix. The others' follow it.
    pub first_table: u32,
}

/// A matrix whose units are equal runs of rows.
#[derive(Clone, Copy)]
pub(crate) struct Paged {
    pub format: Option<RowFormat>,
    pub row_bytes: usize,
    pub rows: usize,
    pub unit_rows: usize,
}

impl Paged {
    fn new(tensor: &Tensor, largest_unit: usize) -> Self {
        let Tensor { format, row_bytes, rows, .. } = *tensor;
        let most = (largest_unit / row_bytes).clamp(1, rows);
        let unit_rows = (1..=most).rfind(|unit| rows.is_multiple_of(*unit)).unwrap_or(1);
        Self { format, row_bytes, rows, unit_rows }
    }

    pub fn units(&self) -> usize {
        self.rows / self.unit_rows
    }

    pub fn unit_bytes(&self) -> usize {
        self.unit_rows * self.row_bytes
    }

    /// Zero for opaque rows.
    pub fn width(&self) -> usize {
        self.format.map_or(0, RowFormat::width)
    }
}

impl MatrixBank {
    pub fn table(&self, matrix: usize) -> TableId {
        TableId(self.first_table + matrix as u32)
    }

    pub fn tables(&self) -> Range<u32> {
        self.first_table..self.first_table + self.matrices.len() as u32
    }

    pub fn neurons(&self) -> usize {
        self.matrices[0].rows
    }

    pub fn units(&self) -> usize {
        self.matrices.iter().map(Paged::units).sum()
    }

    /// What a unit counts for in the statistics, which are in neurons.
    pub fn unit_neurons(&self) -> u64 {
        self.neurons().div_ceil(self.units()) as u64
    }

    pub fn bytes(&self) -> u64 {
        self.matrices.iter().map(|it| it.rows as u64 * it.row_bytes as u64).sum()
    }
}

/// A bank, with what the store and the plan have to know of it.
pub(crate) struct Described {
    pub bank: MatrixBank,
    pub tables: heapless::Vec<Table, 3>,
    /// Its place in its layer, and whether that has others.
    pub expert: usize,
    pub is_expert: bool,
    pub usage: f32,
}

/// Gives `each` the banks of `ffns` in turn, for a storage of `size` bytes.
pub(crate) fn describe(
    ffns: &[Ffn],
    size: u64,
    mut each: impl FnMut(Described) -> Result<(), Error>,
) -> Result<(), Error> {
    if ffns.is_empty() {
        return Err(Error::Invalid("an engine needs at least one FFN"));
    }
    let (mut expert, mut banks, mut first_table) = (0, 0usize, 0);
    for (index, ffn) in ffns.iter().enumerate() {
        let before = ffns[..index].last();
        banks = banks.saturating_add(ffn.experts);
        check(ffn, before, (size, banks)).map_err(|what| Error::Ffn(index, what))?;
        if before.is_some_and(|it| it.layer != ffn.layer) {
            expert = 0;
        }
        let goes_on = ffns.get(index + 1).is_some_and(|it| it.layer == ffn.layer);
        let is_expert = expert > 0 || ffn.experts > 1 || goes_on;
        let (residency, largest_unit, usage) = match is_expert {
            true => (Residency::Recent, EXPERT_UNIT, ffn.usage.unwrap_or(0.125)),
            false => (Residency::Resident, DENSE_UNIT, ffn.usage.unwrap_or(1.0)),
        };
        let matrices: heapless::Vec<_, 3> =
            ffn.tensors().map(|it| Paged::new(it, largest_unit)).collect();
        for position in 0..ffn.experts as u64 {
            let tables = ffn.tensors().zip(&matrices).map(|(tensor, matrix)| {
                let (offset, bytes) =
                    (tensor.offset + position * tensor.stride, matrix.unit_bytes());
                let range = Strided { offset, bytes, stride: bytes as u64 };
                Ok(Table::ranges(matrix.units(), &[range], residency)?.usage(usage).blocks_of(1))
            });
            let tables = tables.collect::<Result<_, Error>>()?;
            let (layer, activation, matrices) = (ffn.layer, ffn.activation, matrices.clone());
            let bank = MatrixBank { layer, activation, matrices, first_table };
            first_table = bank.tables().end;
            each(Described { bank, tables, expert, is_expert, usage })?;
            expert += 1;
        }
    }
    Ok(())
}

/// Says what is wrong with `ffn`, which brings the model to so many `banks`.
fn check(ffn: &Ffn, before: Option<&Ffn>, (size, banks): (u64, usize)) -> Result<(), &'static str> {
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
    require((1..=3).contains(&ffn.count), "no tensor, or more than three")?;
    require(ffn.experts > 0 && banks <= MAX_FFNS, "no expert, or more than a million in all")?;
    require((ffn.layer.0 as usize) < MAX_FFNS, "a layer above a million")?;
    require(ffn.usage.is_none_or(|it| (0.0..=1.0).contains(&it)), "a usage outside 0 to 1")?;
    for tensor in ffn.tensors() {
        let is_sized = (1..=MAX_SIZE).contains(&tensor.rows)
            && (1..=EXPERT_UNIT).contains(&tensor.row_bytes)
            && tensor.width() <= MAX_SIZE;
        require(is_sized, "a tensor with no rows, or of an impossible size")?;
        require(ffn.experts == 1 || tensor.stride >= tensor.bytes(), "experts that overlap")?;
        let last = tensor.stride.saturating_mul(ffn.experts as u64 - 1);
        let end = tensor.offset.saturating_add(last).saturating_add(tensor.bytes());
        require(
            end <= size,
            "a tensor that reaches past the end of the storage; is a file cut short?",
        )?;
    }
    let first = ffn.tensors().next().ok_or("no tensor")?;
    if let Some((activation, down)) = ffn.activation.zip(ffn.tensors().last()) {
        require(ffn.tensors().all(|it| it.format.is_some()), "an opaque tensor")?;
        let mut gate_and_up = ffn.tensors().take(ffn.count - 1);
        let fits = gate_and_up.all(|it| (it.rows, it.width()) == (down.width(), down.rows));
        require(fits, "a gate or an up that is not the shape of down, transposed")?;
        let needs_gate = matches!(activation, Activation::DRelu | Activation::ClampedSwiglu { .. });
        require(ffn.count == 3 || !needs_gate, "no gate, which its activation needs")?;
    }
    let Some(before) = before else { return Ok(()) };
    require(before.layer <= ffn.layer, "a lower layer than the one before it")?;
    let shape = |it: &Tensor| (it.rows, it.width());
    let is_alike = match (before.activation, ffn.activation) {
        (Some(_), Some(_)) => before.tensors().next().map(Tensor::width) == Some(first.width()),
        (None, None) => before.tensors().map(shape).eq(ffn.tensors().map(shape)),
        _ => false,
    };
    require(before.layer < ffn.layer || is_alike, "another shape than the experts before it")
}

/// A number that tells one description from another, the same on every run.
pub(crate) fn identify(ffns: &[Ffn], size: u64) -> u64 {
    struct Fnv(u64);
    impl Hasher for Fnv {
        fn finish(&self) -> u64 {
            self.0
        }

        fn write(&mut self, bytes: &[u8]) {
            let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            self.0 = bytes.iter().fold(self.0, step);
        }
    }
    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325 ^ size);
    for ffn in ffns {
        (ffn.layer.0, ffn.experts).hash(&mut hasher);
        ffn.tensors().for_each(|it| (it.offset, it.row_bytes, it.rows).hash(&mut hasher));
    }
    hasher.finish()
}
