//! The binding made safe: lengths are checked, and what is created is freed.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::rc::Rc;

use half::f16;
use pi2_npu_sys as sys;

use crate::accel::device::Fault;

/// The library's first complaint since this was last called.
pub(super) fn take_message() -> String {
    let mut text = [0; 256];
    // SAFETY: `text` has that much room.
    let len = unsafe { sys::pi2_qnn_take_message(text.as_mut_ptr(), text.len()) };
    String::from_utf8_lossy(&text[..len]).trim().replace('\n', " ")
}

fn check(code: sys::Status, what: &'static str) -> Result<(), Fault> {
    if code == 0 { Ok(()) } else { Err(Fault { what, code }) }
}

const WRONG_SIZE: Fault = Fault::new("a tensor has the wrong size");
const REFUSED: &str = "QNN refused a graph";

pub(super) struct Library(*mut sys::Backend);

impl Library {
    pub fn open(path: &Path, soc: u32) -> Result<Rc<Self>, Fault> {
        let path = CString::new(path.as_os_str().as_encoded_bytes());
        let path = path.map_err(|_| Fault::new("the path holds a zero byte"))?;
        let mut backend = std::ptr::null_mut();
        // SAFETY: the path is terminated, and `backend` can be written.
        let status = unsafe { sys::pi2_qnn_open(path.as_ptr(), soc, &mut backend) };
        check(status, "QNN cannot start").map(|()| Rc::new(Self(backend)))
    }

    pub fn build_id(&self) -> Option<String> {
        // SAFETY: the back end is open, and returns null or a string that it keeps.
        unsafe {
            let id = sys::pi2_qnn_build_id(self.0);
            (!id.is_null()).then(|| CStr::from_ptr(id).to_string_lossy().into_owned())
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: every context holds a reference to this, so none is left.
        unsafe { sys::pi2_qnn_close(self.0) };
    }
}

struct Context(Rc<Library>, sys::Graph);

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the graph was made by this back end, and is freed once.
        unsafe { sys::pi2_qnn_graph_free(self.0.0, self.1) };
    }
}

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

/// A tensor's record, with the memory that it points to.
struct Tensor {
    record: sys::Tensor,
    dims: Vec<u32>,
    _name: CString,
}

impl Tensor {
    fn new([index, id, role, rows, columns]: Port) -> Self {
        let (name, dims) = (name("t", index as usize), vec![rows, columns]);
        let record = sys::Tensor { name: name.as_ptr(), id, role, ..sys::Tensor::EMPTY };
        Self { record: sys::Tensor { rank: 2, dims: dims.as_ptr(), ..record }, dims, _name: name }
    }

    fn len(&self) -> usize {
        self.dims.iter().map(|&size| size as usize).product()
    }

    /// The record, pointing to `len` values of `T` at `data`.
    fn over<T>(&self, data: *mut T, len: usize) -> Result<sys::Tensor, Fault> {
        let bytes = u32::try_from(len * size_of::<T>()).ok().filter(|_| len == self.len());
        Ok(sys::Tensor { data: data.cast(), bytes: bytes.ok_or(WRONG_SIZE)?, ..self.record })
    }
}

fn name(prefix: &str, index: usize) -> CString {
    CString::new(format!("{prefix}{index}")).unwrap_or_default()
}

/// An input or output of a compiled graph: its index, id, role, rows and columns.
type Port = [u32; 5];

pub(super) struct Builder {
    /// Freed first, since it may point to the rest.
    context: Context,
    tensors: Vec<(Tensor, Data)>,
    node_names: Vec<CString>,
}

impl Builder {
    pub fn new(library: &Rc<Library>) -> Result<Self, Fault> {
        let mut graph = sys::Graph::default();
        // SAFETY: the back end is open, and `graph` can be written.
        check(unsafe { sys::pi2_qnn_graph_new(library.0, &mut graph) }, REFUSED)?;
        Ok(Self { context: Context(library.clone(), graph), tensors: vec![], node_names: vec![] })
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
        let mut tensor = Tensor::new([index as u32, 0, role, rows, columns]);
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
        let (Context(library, graph), record) = (&self.context, &mut self.tensors[index].0.record);
        // SAFETY: the record's lengths have been checked, and `tensors` keeps what it points to.
        check(unsafe { sys::pi2_qnn_graph_tensor(library.0, *graph, record) }, REFUSED)?;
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
        let (Context(library, graph), name) = (&self.context, name("n", output.index));
        // SAFETY: each count is its array's, the tensors are this graph's, and the name is kept.
        let status = unsafe {
            sys::pi2_qnn_graph_node(
                library.0,
                *graph,
                name.as_ptr(),
                operation.as_ptr(),
                flag.as_slice().as_ptr(),
                flag.as_slice().len() as u32,
                inputs.as_ptr(),
                inputs.len() as u32,
                &self.tensors[output.index].0.record,
            )
        };
        self.node_names.push(name);
        check(status, REFUSED).map(|()| output)
    }

    /// The bytes for [`Graph::load`]: how many ports there are, the ports, and QNN's binary.
    pub fn compile(self) -> Result<Vec<u8>, Fault> {
        let Context(library, graph) = &self.context;
        // SAFETY: the graph is open, and all that it points to is alive.
        let status = unsafe { sys::pi2_qnn_graph_finalize(library.0, *graph) };
        check(status, "QNN cannot compile a graph for this SoC")?;

        let ports: Vec<Port> = (0..)
            .zip(&self.tensors)
            .filter(|(_, (_, data))| matches!(data, Data::Input | Data::Output))
            .map(|(index, (it, _))| [index, it.record.id, it.record.role, it.dims[0], it.dims[1]])
            .collect();
        let mut bytes = vec![ports.len() as u8];
        bytes.extend(bytemuck::cast_slice::<_, u8>(&ports));
        let (start, mut size) = (bytes.len(), 0);
        let save = |binary: *mut u8, size: &mut u64| {
            // SAFETY: `binary` is null, or has room for `size` bytes.
            let status = unsafe { sys::pi2_qnn_graph_save(library.0, *graph, binary, size) };
            check(status, "QNN cannot save a graph")
        };
        save(std::ptr::null_mut(), &mut size)?;
        bytes.resize(start + size as usize, 0);
        save(bytes[start..].as_mut_ptr(), &mut size)?;
        bytes.truncate(start + size as usize);
        Ok(bytes)
    }
}

/// A compiled graph whose inputs and outputs are all half precision.
pub(super) struct Graph {
    context: Context,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Graph {
    /// # Safety
    /// `bytes` are what [`Builder::compile`] returned, since the ports' sizes are trusted.
    pub unsafe fn load(library: &Rc<Library>, bytes: &[u8]) -> Result<Self, Fault> {
        let (ports, binary) = bytes[1..].split_at(usize::from(bytes[0]) * size_of::<Port>());
        let ports = ports.chunks(size_of::<Port>()).map(bytemuck::pod_read_unaligned);
        let (inputs, outputs) = ports.map(Tensor::new).partition(|it| it.record.role == sys::INPUT);
        // A copy is aligned as QNN's own allocations are.
        let (binary, mut graph) = (binary.to_vec(), sys::Graph::default());
        // SAFETY: the back end is open, and the length is the binary's.
        let status = unsafe {
            sys::pi2_qnn_graph_load(library.0, binary.as_ptr(), binary.len() as u64, &mut graph)
        };
        check(status, "QNN cannot load a graph")?;
        Ok(Self { context: Context(library.clone(), graph), inputs, outputs })
    }

    /// Takes the inputs, and returns the outputs, in the order that they were added.
    pub fn execute(&self, inputs: &[&[f16]]) -> Result<Vec<Vec<f16>>, Fault> {
        if inputs.len() != self.inputs.len() {
            return Err(WRONG_SIZE);
        }
        let mut results: Vec<_> = self.outputs.iter().map(|it| vec![f16::ZERO; it.len()]).collect();
        let inputs = (self.inputs.iter().zip(inputs))
            .map(|(tensor, values)| tensor.over(values.as_ptr().cast_mut(), values.len()))
            .collect::<Result<Vec<_>, _>>()?;
        let outputs = (self.outputs.iter().zip(&mut results))
            .map(|(tensor, values)| tensor.over(values.as_mut_ptr(), values.len()))
            .collect::<Result<Vec<_>, _>>()?;
        let Context(library, graph) = &self.context;
        // SAFETY: every buffer is as large as its tensor, and inputs are only read.
        let status = unsafe {
            sys::pi2_qnn_graph_execute(
                library.0,
                *graph,
                inputs.as_ptr(),
                inputs.len() as u32,
                outputs.as_ptr(),
                outputs.len() as u32,
            )
        };
        check(status, "QNN failed to run a graph").map(|()| results)
    }
}
