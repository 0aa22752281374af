//! The units in RAM. Each class of tables has two segments: one of resident blocks, which are a
//! table's first units end to end, and one of single units that come and go.

use core::ops::Range;

use pi2_cache::{Pinned, Policy, Segment, Shape};

use super::layout::{CLASSES, Layout};
use super::table::{Residency, Table, TableId};
use crate::error::{Error, TOO_LARGE};
use crate::memory::{Arena, List, Slab};

/// A table, and where its units have their slots.
pub(super) struct Entry {
    pub table: Table,
    pub class: usize,
    pub blocks: Segment<'static>,
    pub units: Segment<'static>,
    /// The keys of its first block and its first unit.
    first_block: u32,
    first_unit: u32,
    /// Where its blocks are in [`Cache::heat`].
    pub heat: Range<usize>,
    /// How many of its first units were resident when that was last counted: all, if they are mapped.
    pub resident: usize,
}

impl Entry {
    pub fn unit_key(&self, unit: usize) -> u32 {
        self.first_unit + unit as u32
    }

    pub fn block_key(&self, block: usize) -> u32 {
        self.first_block + block as u32
    }

    pub fn units_of(&self, block: usize) -> Range<usize> {
        block * self.table.block..self.table.units.min((block + 1) * self.table.block)
    }

    /// Pins the resident blocks from `first` on.
    pub fn pin_blocks(&self, first: usize) -> impl Iterator<Item = Pinned<'static>> {
        (first..self.table.blocks()).map_while(|block| self.blocks.get(self.block_key(block)))
    }

    pub fn contains(&self, unit: usize) -> bool {
        unit < self.resident || self.units.contains(self.unit_key(unit))
    }
}

pub(super) struct Cache {
    pub entries: List<Entry>,
    /// For each class, its blocks and then its units.
    pub segments: List<Segment<'static>>,
    /// For each block, the share of steps that need an average unit of it. It never rises within a
    /// table, since only a table's first blocks can be resident.
    pub heat: Slab<f32>,
    /// For each class, the address of its first slot for single units.
    #[cfg_attr(not(feature = "std"), allow(dead_code, reason = "static memory has its pages"))]
    pub first_slots: [usize; CLASSES],
    /// The tables that have been added so far.
    added: Layout,
}

impl Cache {
    pub fn carve(arena: &mut Arena, layout: &Layout) -> Result<Self, Error> {
        let mut cache = Self {
            entries: arena.list(layout.tables),
            segments: arena.list(2 * layout.slots().count() as u64),
            heat: arena.plain(layout.slots().map(|(class, _)| class.blocks).sum()),
            first_slots: [0; CLASSES],
            added: layout.emptied(),
        };
        for (index, (class, slots)) in layout.slots().enumerate() {
            let (policy, alignment) = match class.residency {
                Residency::Recent => (Policy::Recent, layout.granule),
                _ => (Policy::Frequent, 1),
            };
            let block_bytes = class.slot_bytes.saturating_mul(class.block);
            for (keys, slots, bytes) in [
                (class.blocks, slots.blocks, block_bytes),
                (class.units, slots.units, class.slot_bytes),
            ] {
                let keys = if slots == 0 { 0 } else { keys as u32 };
                let shape = Shape::new(keys, slots as u32, bytes).map_err(|_| TOO_LARGE)?;
                let shape = shape.with_policy(policy);
                let metadata = arena.plain(shape.metadata_bytes() as u64);
                let data = arena.plain::<u8>(shape.data_bytes() as u64 + alignment as u64 - 1);
                // SAFETY: segments and their guards are kept in the arena, or within a call.
                let (metadata, data) =
                    unsafe { (metadata.into_static(), data.aligned(alignment).into_static()) };
                cache.first_slots[index] = data.as_ptr().addr();
                // An arena that only measures has no room for it.
                Segment::new(shape, metadata, data).ok().and_then(|it| cache.segments.push(it));
            }
        }
        Ok(cache)
    }

    /// Adds the next of the tables that the layout was made from.
    pub fn add(&mut self, table: Table) -> Result<TableId, Error> {
        const CHANGED: Error = Error::Invalid("a table changed while the store was being set up");
        let (class, before) = self.added.place(&table)?;
        let Some(&[blocks, units]) = self.segments.get(2 * class..2 * class + 2) else {
            return Err(CHANGED);
        };
        let start = self.entries.last().map_or(0, |last| last.heat.end);
        let heat = start..start + table.blocks();
        self.heat.get_mut(heat.clone()).ok_or(CHANGED)?.fill(table.usage);
        if table.slot_offset(table.parts(), self.granule()) > units.shape().slot_bytes() {
            return Err(CHANGED);
        }
        let (first_block, first_unit) = (before.blocks as u32, before.units as u32);
        let resident = if self.added.mapped { table.units } else { 0 };
        let entry = Entry { table, class, blocks, units, first_block, first_unit, heat, resident };
        self.entries.push(entry).ok_or(CHANGED)?;
        Ok(TableId(self.entries.len() as u32 - 1))
    }

    pub fn granule(&self) -> usize {
        self.added.granule
    }

    /// The entry of `table`, if it has all of `units`.
    pub fn entry(&self, table: TableId, units: &Range<usize>) -> Result<&Entry, Error> {
        let entry = self.entries.get(table.0 as usize);
        let entry = entry.ok_or(Error::Invalid("the store has no such table"))?;
        if units.start > units.end || units.end > entry.table.units {
            return Err(Error::Invalid("the table has no such unit"));
        }
        Ok(entry)
    }

    pub fn seed(&mut self, table: TableId, shares: &[f32]) -> Result<(), Error> {
        let entry = self.entry(table, &(0..0))?;
        crate::error::expect("shares of a table's units", entry.table.units, shares.len())?;
        let entry = &self.entries[table.0 as usize];
        let (usage, mut lowest) = (entry.table.usage, 1f32);
        for (unit, share) in shares.iter().enumerate() {
            entry.units.seed(entry.unit_key(unit), usage * share);
        }
        for (heat, shares) in
            self.heat[entry.heat.clone()].iter_mut().zip(shares.chunks(entry.table.block))
        {
            lowest = lowest.min(shares.iter().sum::<f32>() / shares.len() as f32).max(0.0);
            *heat = usage * lowest;
        }
        Ok(())
    }

    pub fn recent_keys(&self) -> impl Iterator<Item = (Segment<'static>, u32)> {
        let entries = self.entries.iter().filter(|it| it.table.residency == Residency::Recent);
        entries.flat_map(|it| (0..it.table.units).map(|unit| (it.units, it.unit_key(unit))))
    }

    /// Counts each table's resident units, and tells the policy of those that joined or left them.
    pub fn recount(&mut self) {
        for entry in self.entries.iter_mut() {
            let resident = entry.table.units.min(entry.pin_blocks(0).count() * entry.table.block);
            let before = core::mem::replace(&mut entry.resident, resident);
            for unit in before.min(resident)..before.max(resident) {
                let heat = self.heat[entry.heat.start + unit / entry.table.block];
                entry.units.seed(entry.unit_key(unit), if unit < resident { 0.0 } else { heat });
            }
        }
    }
}
