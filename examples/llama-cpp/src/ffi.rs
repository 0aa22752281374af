//! The shim's structures and functions, as in `shim/shim.h`. Only the shim makes these values, and
//! their pointers are valid for the call that it passes them to.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;

/// A `ggml_backend_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Backend(*mut c_void);

/// One `ffn_*_exps` tensor, which holds a matrix for each of a layer's experts.
#[repr(C)]
pub struct Stack {
    name: *const c_char,
    pub kind: u32,
    pub layer: u32,
    pub shape: Shape,
}

/// The shape of a [`Stack`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub width: usize,
    pub rows: usize,
    pub experts: usize,
    pub row_bytes: usize,
}

/// A layer's router and the norms before it. They are the model's weights, so they last as long as the stacks.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Router {
    pub weights: *const f32,
    pub gain: *const f32,
    pub bias: *const f32,
    pub late_bias: *const f32,
    pub input_gain: *const f32,
}

// SAFETY: nothing writes to a loaded model's weights.
unsafe impl Send for Router {}

/// One `MUL_MAT_ID`. Each token has a slot for each expert that it was routed to.
#[repr(C)]
pub struct Product {
    pub stack: usize,
    pub tokens: usize,
    pub slots: usize,
    pub input_slots: usize,
    ids: *const u8,
    input: *const u8,
    id_strides: [usize; 2],
    input_strides: [usize; 2],
    pub out: *mut f32,
    pub router: Router,
}

/// ggml's dot product for one type, and what converts an input row for it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dot {
    pub convert: Option<unsafe extern "C" fn(*const f32, *mut c_void, i64)>,
    pub dot: Option<DotProduct>,
    pub input_bytes: usize,
}

type DotProduct =
    unsafe extern "C" fn(c_int, *mut f32, usize, *const c_void, usize, *const c_void, usize, c_int);
type Job = unsafe extern "C" fn(*mut c_void, c_int, c_int, *const c_void);

unsafe extern "C" {
    pub safe fn pi2_register() -> *mut c_void;
    pub fn pi2_broadcast(cpu: Backend, job: Job, data: *const c_void);
    pub fn pi2_dot_of(kind: u32, width: usize) -> Dot;
    fn pi2_find_stacks(path: *const c_char, stacks: *const Stack, count: usize, offsets: *mut u64);
}

/// Where each of `stacks` lies in the GGUF at `path`.
pub fn find_stacks(path: &CStr, stacks: &[Stack]) -> impl Iterator<Item = Option<u64>> + use<> {
    let mut offsets = vec![0; stacks.len()];
    // SAFETY: there is an offset for each stack.
    unsafe { pi2_find_stacks(path.as_ptr(), stacks.as_ptr(), stacks.len(), offsets.as_mut_ptr()) };
    offsets.into_iter().map(|offset| (offset > 0).then_some(offset))
}

impl Stack {
    pub fn name(&self) -> String {
        // SAFETY: a tensor's name ends with a zero.
        unsafe { CStr::from_ptr(self.name) }.to_string_lossy().into_owned()
    }
}

impl Shape {
    pub fn bytes(self) -> u64 {
        self.row_bytes as u64 * self.rows as u64 * self.experts as u64
    }
}

impl Product {
    /// The expert in a token's slot, if any.
    pub fn expert(&self, token: usize, slot: usize) -> Option<u32> {
        assert!(token < self.tokens && slot < self.slots);
        let at = slot * self.id_strides[0] + token * self.id_strides[1];
        // SAFETY: that lies within the tensor.
        unsafe { self.ids.add(at).cast::<i32>().read() }.try_into().ok()
    }

    /// Whether the rows of the input lie end to end.
    pub fn is_contiguous(&self, width: usize) -> bool {
        let [slot, token] = self.input_strides;
        (self.input_slots == 1 || slot == 4 * width)
            && (self.tokens == 1 || token == 4 * width * self.input_slots)
    }

    /// `count` values of the input, from the row for a token's slot.
    ///
    /// # Safety
    /// They must be of that row alone, or lie within a contiguous input.
    pub unsafe fn input(&self, token: usize, slot: usize, count: usize) -> &[f32] {
        let at = slot % self.input_slots * self.input_strides[0] + token * self.input_strides[1];
        // SAFETY: the caller keeps within the tensor.
        unsafe { slice::from_raw_parts(self.input.add(at).cast(), count) }
    }
}
