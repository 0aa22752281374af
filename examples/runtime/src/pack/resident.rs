//! The weights that stay in memory.

use std::ops::Range;

use anyhow::{Context, Result};
use pi2_io::Region;
use pi2_kernels::{Matrix, RowFormat};

use super::embeddings::{Embeddings, missing};
use super::{MATRIX, Manifest, Owner, Pack, VECTORS, VectorsEntry, expect_section};
use crate::spec::{Dense, Spec, Vectors};

/// Matrices start on cache lines.
const ALIGNMENT: usize = 64;

type Matrices = [Option<(RowFormat, Range<usize>)>; Dense::COUNT];

/// Every matrix in one region, so that they stream from huge pages, and each layer's vectors.
pub(crate) struct Resident {
    region: Region,
    model: Matrices,
    layers: Vec<(Matrices, Vectors)>,
    /// In place of the embedding matrix.
    on_flash: Option<Embeddings>,
}

impl Resident {
    /// Also returns the vectors of each stack. Embeddings can be left on flash unless they are tied.
    pub fn load(
        pack: &mut Pack,
        manifest: &Manifest,
        embeddings_on_flash: bool,
    ) -> Result<(Self, [Vectors; 2])> {
        let spec = &manifest.spec;
        let mut model = Matrices::default();
        let mut layers = vec![(Matrices::default(), Vectors::default()); spec.layers.len()];

        let (mut sections, mut end, mut on_flash) = (Vec::new(), 0, None);
        for (index, entry) in manifest.matrices.iter().enumerate() {
            let bytes = entry.bytes(spec)?;
            let section = expect_section(pack, MATRIX, index, bytes)?;
            if embeddings_on_flash && (entry.layer, entry.role) == (None, Dense::Embedding) {
                on_flash =
                    Some(Embeddings::scan(pack, index as u32, &section, entry.format(spec)?)?);
                continue;
            }
            sections.push((section, end..end + bytes));
            let matrices = entry.layer.map_or(&mut model, |layer| &mut layers[layer].0);
            matrices[entry.role as usize] = Some((entry.format(spec)?, end..end + bytes));
            end += bytes.next_multiple_of(ALIGNMENT);
        }
        let mut region = Region::map(end)?;
        for (section, range) in sections {
            pack.read(&section, &mut region[range])?;
        }

        let mut stacks = <[Vectors; 2]>::default();
        for (index, entry) in manifest.vectors.iter().enumerate() {
            *match entry.owner {
                Owner::Stack(stack) => &mut stacks[stack as usize],
                Owner::Layer(layer) => &mut layers[layer].1,
            } = read_vectors(pack, spec, index, entry)?;
        }
        Ok((Self { region, model, layers, on_flash }, stacks))
    }

    fn get(&self, matrices: &Matrices, role: Dense) -> Result<Matrix<'_>> {
        let (format, range) =
            matrices[role as usize].clone().with_context(|| format!("no {role:?} matrix"))?;
        Ok(Matrix::new(format, &self.region[range])?)
    }

    pub fn matrix(&self, layer: usize, role: Dense) -> Result<Matrix<'_>> {
        self.get(&self.layers[layer].0, role)
    }

    pub fn output(&self) -> Result<Matrix<'_>> {
        let tied = self.model[Dense::Output as usize].is_none();
        self.get(&self.model, if tied { Dense::Embedding } else { Dense::Output })
    }

    pub fn vectors(&self, layer: usize) -> &Vectors {
        &self.layers[layer].1
    }

    /// Writes the embedding of `token`. It asks for the `pack` only to read from it, as lending
    /// that makes an engine clear its reads.
    pub fn embed<'a>(
        &self,
        pack: impl FnOnce() -> &'a mut Pack,
        token: u32,
        out: &mut [f32],
    ) -> Result<()> {
        if let Some(table) = &self.on_flash {
            return table.read(pack(), token, out);
        }
        let table = self.get(&self.model, Dense::Embedding)?;
        let row = table.row(token as usize).with_context(|| missing(token))?;
        Ok(table.format().dequantize(row, out)?)
    }
}

fn read_vectors(
    pack: &mut Pack,
    spec: &Spec,
    index: usize,
    entry: &VectorsEntry,
) -> Result<Vectors> {
    let section = expect_section(pack, VECTORS, index, entry.bytes(spec))?;
    let bytes = pack.read_to_vec(&section)?;
    let mut values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    let mut vectors = Vectors::default();
    for (role, len) in entry.lengths(spec) {
        vectors.set(role, values.by_ref().take(len).collect());
    }
    Ok(vectors)
}
