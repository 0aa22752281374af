//! Compiled graphs: how they are saved, and running one with its lengths checked.

use std::ffi::CString;
use std::rc::Rc;

use pi2_npu_sys as sys;

use super::library::{Context, Group, Library, UNLOADABLE, succeeded};
use super::memory::Buffer;
use crate::accel::device::Fault;

pub(super) const WRONG_SIZE: Fault = Fault::new("a tensor has the wrong size");

/// A tensor's record, with the memory that it points to.
pub(super) struct Tensor {
    pub record: sys::Tensor,
    /// Rows and columns. They are on the heap, since the record points to them.
    pub dims: Vec<u32>,
    _name: CString,
}

impl Tensor {
    pub fn new(Port { index, id, role, dims, .. }: Port) -> Self {
        let (name, dims) = (name("t", index as usize), dims.to_vec());
        let record = sys::Tensor { name: name.as_ptr(), id, role, ..sys::Tensor::EMPTY };
        Self { record: sys::Tensor { rank: 2, dims: dims.as_ptr(), ..record }, dims, _name: name }
    }

    fn len(&self) -> usize {
        self.dims.iter().map(|&size| size as usize).product()
    }

    /// The record, pointing to `len` values of `T` at `data`.
    pub fn over<T>(&self, data: *mut T, len: usize) -> Result<sys::Tensor, Fault> {
        let bytes = u32::try_from(len * size_of::<T>()).ok().filter(|_| len == self.len());
        Ok(sys::Tensor { data: data.cast(), bytes: bytes.ok_or(WRONG_SIZE)?, ..self.record })
    }
}

pub(super) fn name(prefix: &str, index: usize) -> CString {
    CString::new(format!("{prefix}{index}")).unwrap_or_default()
}

/// What is saved of a graph's input or output.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Port {
    /// The positions in the context of its graph and of itself, from which both have their names.
    pub graph: u32,
    pub index: u32,
    /// As in [`sys::Tensor`].
    pub id: u32,
    pub role: u32,
    /// Rows and columns.
    pub dims: [u32; 2],
}

// SAFETY: it is six `u32`s without padding.
unsafe impl bytemuck::Zeroable for Port {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Port {}

/// A compiled context: QNN's binary, the ports, and how many of them there are. The binary comes
/// first so that it is aligned with no copy.
pub(super) struct Compiled(Vec<u8>);

impl Compiled {
    /// # Safety
    /// QNN wrote `binary`, for graphs with these `ports`. Their sizes are trusted.
    pub unsafe fn new(mut binary: Vec<u8>, ports: &[Port]) -> Self {
        binary.reserve_exact(size_of_val(ports) + size_of::<u32>());
        binary.extend(bytemuck::cast_slice::<_, u8>(ports));
        binary.extend((ports.len() as u32).to_le_bytes());
        Self(binary)
    }

    /// # Safety
    /// `bytes` came from [`Self::bytes`].
    pub unsafe fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn parts(&self) -> (&[u8], impl Iterator<Item = Port>) {
        let (rest, count) = self.0.split_last_chunk().unwrap_or((&[], &[0; 4]));
        let ports = u32::from_le_bytes(*count) as usize * size_of::<Port>();
        let (binary, ports) = rest.split_at(rest.len() - ports);
        (binary, ports.chunks(size_of::<Port>()).map(bytemuck::pod_read_unaligned))
    }

    /// Zero if it needs none, or that cannot be known.
    pub fn spill_fill_bytes(&self, library: &Library) -> u64 {
        // SAFETY: both constructors require that QNN wrote it.
        unsafe { library.spill_fill_bytes(self.parts().0) }
    }

    /// Its graphs, in the order that they were built.
    pub fn load(&self, library: &Rc<Library>, group: Option<Group>) -> Result<Vec<Graph>, Fault> {
        let (binary, ports) = self.parts();
        // SAFETY: both constructors require that QNN wrote it.
        let context = unsafe { Context::load(library, binary, group) }?;
        let ports: Vec<_> = ports.collect();
        let graphs = ports.chunk_by(|a, b| a.graph == b.graph).map(|ports| {
            let (name, mut raw) = (name("g", ports[0].graph as usize), sys::Graph::default());
            // SAFETY: the context is open, the name is terminated, and `raw` can be written.
            let status = unsafe {
                sys::pi2_qnn_context_find(library.backend, context.raw, name.as_ptr(), &mut raw)
            };
            succeeded(status, UNLOADABLE)?;
            let tensors = ports.iter().copied().map(Tensor::new);
            let (inputs, outputs) = tensors.partition(|it| it.record.role == sys::INPUT);
            Ok(Graph { context: context.clone(), raw, inputs, outputs })
        });
        graphs.collect()
    }
}

/// A loaded graph whose inputs and outputs are all half precision.
pub(super) struct Graph {
    pub context: Rc<Context>,
    raw: sys::Graph,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Graph {
    /// Takes the inputs, and returns as many of `outputs` as it fills, in the order that they
    /// were added.
    pub fn execute<'a>(
        &self,
        inputs: &[&Buffer],
        outputs: &'a mut [Buffer],
    ) -> Result<&'a [Buffer], Fault> {
        let outputs = outputs.get_mut(..self.outputs.len()).ok_or(WRONG_SIZE)?;
        if inputs.len() != self.inputs.len() {
            return Err(WRONG_SIZE);
        }
        outputs.iter_mut().zip(&self.outputs).for_each(|(buffer, it)| buffer.set_len(it.len()));
        let library = &self.context.library;
        library.deregister_retired();

        let (mut records, mut handles) = (vec![], vec![]);
        let handle = |tensor: &Tensor, buffer: &Buffer| {
            let dims = [tensor.dims[0], tensor.dims[1]];
            buffer.shared().map(|memory| self.context.register(memory, dims)).unwrap_or_default()
        };
        for (tensor, buffer) in self.inputs.iter().zip(inputs) {
            records.push(tensor.over(buffer.as_ptr().cast_mut(), buffer.len())?);
            handles.push(handle(tensor, buffer));
        }
        for (tensor, buffer) in self.outputs.iter().zip(&mut *outputs) {
            handles.push(handle(tensor, buffer));
            records.push(tensor.over(buffer.as_mut_ptr(), tensor.len())?);
        }
        let (read, written) = records.split_at(inputs.len());
        library.vote(true);
        // SAFETY: every buffer is as large as its tensor and has its own handle in this context,
        // and inputs are only read.
        let status = unsafe {
            sys::pi2_qnn_graph_execute_shared(
                library.backend,
                self.raw,
                read.as_ptr(),
                read.len() as u32,
                written.as_ptr(),
                written.len() as u32,
                handles.as_ptr(),
            )
        };
        succeeded(status, "QNN failed to run a graph").map(|()| &*outputs)
    }
}
