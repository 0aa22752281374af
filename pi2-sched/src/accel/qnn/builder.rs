//! Building graphs, one after another, and compiling them into one context.

use std::ffi::{CStr, CString};
use std::rc::Rc;

use half::f16;
use pi2_npu_sys as sys;

use super::graph::{Compiled, Port, Tensor, WRONG_SIZE, name};
use super::library::{Context, Library, REFUSED, succeeded};
use crate::accel::device::Fault;

/// Rows and columns.
pub(super) type Dims = [usize; 2];

/// What a tensor holds.
pub(super) enum Data {
    Input,
    Output,
    Internal,
    /// Internal, of booleans.
    Condition,
    Halves(Vec<f16>),
    /// A level for each weight, and a scale and offset for each 32 along a row.
    Blocks {
        bits: u32,
        levels: Vec<i8>,
        scales: Vec<[f32; 2]>,
    },
}

/// A tensor of one [`Builder`].
#[derive(Clone, Copy)]
pub(super) struct Value {
    index: usize,
    pub dims: Dims,
}

pub(super) struct Builder {
    /// Freed first, since it may point to the rest.
    context: Context,
    /// The graph in hand, and how many came before it.
    graph: sys::Graph,
    finished: u32,
    /// Of every graph, since a context's names must all differ.
    tensors: Vec<(Tensor, Data)>,
    names: Vec<CString>,
    ports: Vec<Port>,
}

impl Builder {
    pub fn new(library: &Rc<Library>) -> Result<Self, Fault> {
        let (graph, finished, tensors, names, ports) = Default::default();
        Ok(Self { context: Context::new(library)?, graph, finished, tensors, names, ports })
    }

    /// Adds the graph that `describe` gives its tensors and nodes, and compiles it.
    pub fn graph(
        &mut self,
        describe: impl FnOnce(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (backend, name) = (self.context.library.backend, name("g", self.finished as usize));
        // SAFETY: the context is open, the name is kept, and `graph` can be written.
        let status = unsafe {
            sys::pi2_qnn_context_add(backend, self.context.raw, name.as_ptr(), &mut self.graph)
        };
        self.names.push(name);
        succeeded(status, REFUSED)?;
        let first = self.tensors.len();
        describe(self)?;
        // SAFETY: the graph is open, and all that it points to is alive.
        let status = unsafe { sys::pi2_qnn_graph_finalize(backend, self.graph) };
        succeeded(status, "QNN cannot compile a graph for this SoC")?;

        for (index, (Tensor { record, dims, .. }, data)) in (0..).zip(&mut self.tensors).skip(first)
        {
            match data {
                Data::Input | Data::Output => {
                    let sys::Tensor { id, role, .. } = *record;
                    let dims = [dims[0], dims[1]];
                    self.ports.push(Port { graph: self.finished, index, id, role, dims });
                }
                // QNN has its own copy.
                Data::Blocks { levels, .. } => *levels = vec![],
                _ => {}
            }
        }
        self.finished += 1;
        Ok(())
    }

    pub fn tensor(&mut self, dims: Dims, mut data: Data) -> Result<Value, Fault> {
        static BLOCK: [u32; 2] = [1, 32];
        let [Ok(rows), Ok(columns)] = dims.map(u32::try_from) else { return Err(WRONG_SIZE) };
        let role = match data {
            Data::Input => sys::INPUT,
            Data::Output => sys::OUTPUT,
            Data::Internal | Data::Condition => sys::INTERNAL,
            Data::Halves(_) | Data::Blocks { .. } => sys::STATIC,
        };
        let index = self.tensors.len();
        let mut tensor = Tensor::new(Port {
            graph: self.finished,
            index: index as u32,
            id: 0,
            role,
            dims: [rows, columns],
        });
        tensor.record = match &mut data {
            Data::Condition => sys::Tensor { data_type: sys::BOOL, ..tensor.record },
            Data::Halves(values) => tensor.over(values.as_mut_ptr(), values.len())?,
            Data::Blocks { bits, levels, scales } => {
                if columns % 32 != 0 || scales.len() * 32 != levels.len() {
                    return Err(WRONG_SIZE);
                }
                let record = tensor.over(levels.as_mut_ptr(), levels.len())?;
                let (block, scales) = (BLOCK.as_ptr(), scales.as_ptr());
                sys::Tensor { data_type: sys::S8, bits: *bits, block, scales, ..record }
            }
            _ => tensor.record,
        };
        self.tensors.push((tensor, data));
        let (backend, record) = (self.context.library.backend, &mut self.tensors[index].0.record);
        // SAFETY: the record's lengths have been checked, and `tensors` keeps what it points to.
        succeeded(unsafe { sys::pi2_qnn_graph_tensor(backend, self.graph, record) }, REFUSED)?;
        Ok(Value { index, dims })
    }

    /// Adds an operation with its boolean parameter `flag` set, and returns its output.
    pub fn node(
        &mut self,
        (operation, flag): (&'static CStr, Option<&'static CStr>),
        inputs: &[Value],
        dims: Dims,
        output: Data,
    ) -> Result<Value, Fault> {
        let output = self.tensor(dims, output)?;
        let inputs: Vec<_> = inputs.iter().map(|it| self.tensors[it.index].0.record).collect();
        let flag = flag.map(|it| sys::Scalar { name: it.as_ptr(), data_type: sys::BOOL, value: 1 });
        let (backend, name) = (self.context.library.backend, name("n", output.index));
        // SAFETY: each count is its array's, the tensors are this graph's, and the name is kept.
        let status = unsafe {
            sys::pi2_qnn_graph_node(
                backend,
                self.graph,
                name.as_ptr(),
                operation.as_ptr(),
                flag.as_slice().as_ptr(),
                flag.as_slice().len() as u32,
                inputs.as_ptr(),
                inputs.len() as u32,
                &self.tensors[output.index].0.record,
            )
        };
        self.names.push(name);
        succeeded(status, REFUSED).map(|()| output)
    }

    pub fn save(self) -> Result<Compiled, Fault> {
        let Context { library, raw, .. } = &self.context;
        let save = |binary: *mut u8, size: &mut u64| {
            // SAFETY: `binary` is null, or has room for `size` bytes.
            let status = unsafe { sys::pi2_qnn_context_save(library.backend, *raw, binary, size) };
            succeeded(status, "QNN cannot save a graph")
        };
        let mut size = 0;
        save(std::ptr::null_mut(), &mut size)?;
        let mut binary = vec![0; size as usize];
        save(binary.as_mut_ptr(), &mut size)?;
        binary.truncate(size as usize);
        // SAFETY: QNN has just written it, for these ports.
        Ok(unsafe { Compiled::new(binary, &self.ports) })
    }
}
