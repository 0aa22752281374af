//! Every set passes the exported suite, in the memory that it promises, and wrong sets do not.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;

use pi2_kernels::conformance::{Depth, Failure, Fault, check_encodings};
use pi2_kernels::*;

use crate::common::sets;
use crate::custom::{self, OWN};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + bytes, most.max(now + bytes)));
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn conform(sets: &[Kernels], depth: Depth, encodings: &[Encoding]) -> Result<(), Failure> {
    HELD.set((0, 0));
    sets.iter().try_for_each(|&kernels| check_encodings(kernels, depth, encodings))?;
    let (most, promised) = (HELD.get().1, if depth == Depth::Quick { 256 } else { 512 });
    assert!(most > 0 && most <= promised << 10, "{most} bytes");
    Ok(())
}

#[test]
fn the_crates_own_encodings_conform() -> Result<(), Failure> {
    conform(&sets(), Depth::Thorough, Encoding::WRITABLE)
}

#[test]
#[cfg(feature = "gguf")]
fn gguf_types_conform() -> Result<(), Failure> {
    conform(&sets(), Depth::Thorough, &Vec::from_iter(crate::gguf_types::types()))
}

#[test]
fn any_set_pairs_with_one_that_rounds_differently() -> Result<(), Failure> {
    let pair = Kernels::pair(sets()[0], Kernels::PORTABLE).unwrap();
    conform(&[pair], Depth::Quick, Encoding::WRITABLE)
}

#[test]
fn an_outside_set_conforms() -> Result<(), Failure> {
    conform(&[Kernels::detect().with(&custom::ALL)], Depth::Quick, Encoding::ALL)
}

/// Each is an outside set with one wrong kernel, where it must fail, and how.
macro_rules! wrong_sets {
    ($($name:ident: $kernel:ident($($argument:expr),+) => $operation:literal, $fault:ident;)*) => {
        mod an_outside_set_fails {
            use super::*;
            $(#[test]
            fn $name() {
                static SET: KernelSet = KernelSet::new("wrong").$kernel($($argument),+);
                let failure = check_encodings(Kernels::PORTABLE.with(&SET), Depth::Quick, &[Encoding::Q4]);
                let failure = failure.unwrap_err();
                let is_expected = matches!(failure.fault, Fault::$fault { .. });
                assert!(failure.call.operation == $operation && is_expected, "{failure}");
            })*
        }
    };
}

/// Changes the last bit.
fn nudge(value: &mut f32) {
    *value = f32::from_bits(value.to_bits() ^ 1);
}

fn hide_nan(values: &mut [f32]) {
    values.iter_mut().filter(|it| it.is_nan()).for_each(|it| *it = 0.0);
}

fn one_past_the_end(rows: Rows, weights: &[f32], blocks: Range<usize>, out: &mut [f32]) {
    custom::accumulate(rows, weights, blocks, out);
    // SAFETY: the suite's first sum has its canaries there, in the same allocation, and is its last.
    unsafe { out.as_mut_ptr_range().end.write(0.0) };
}

wrong_sets! {
    by_a_thousandth: gemv(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        out.iter_mut().for_each(|it| *it *= 1.001);
    }) => "gemv", Inexact;
    by_leaving_a_row_unwritten: gemv(OWN, |rows, x, out| {
        let mut all = vec![0.0; out.len()];
        custom::product(rows, x, &mut all);
        out.iter_mut().zip(all).take(rows.len() / 2 * 2).for_each(|(out, it)| *out = it);
    }) => "gemv", Inexact;
    by_rounding_a_tail_of_rows_differently: gemv(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        out[rows.len() / 4 * 4..].iter_mut().for_each(nudge);
    }) => "gemv", Split;
    by_using_the_lanes_past_the_input: gemv(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        out[0] += 0.0 * x.groups().last().unwrap().scales()[7];
    }) => "gemv", Inexact;
    by_hiding_nan_in_a_product: gemv(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        hide_nan(out);
    }) => "gemv", Finite;
    by_swapping_rows_and_tokens: gemm(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        let right = out.to_vec();
        (0..out.len()).for_each(|i| out[i % rows.len() * x.tokens() + i / rows.len()] = right[i]);
    }) => "gemm", Inexact;
    by_rounding_a_lone_token_differently: gemm(OWN, |rows, x, out| {
        custom::product(rows, x, out);
        out.iter_mut().filter(|_| x.tokens() == 1).for_each(nudge);
    }) => "gemm", Split;
    by_overwriting_a_sum: accumulate(OWN, |rows, weights, blocks, out| {
        out.fill(0.0);
        custom::accumulate(rows, weights, blocks, out);
    }) => "accumulate", Inexact;
    by_writing_past_a_sum: accumulate(OWN, one_past_the_end) => "accumulate", StrayWrite;
    by_ignoring_where_a_tile_starts: accumulate(OWN, |rows, weights, blocks, out| {
        custom::accumulate(rows, weights, 0..blocks.len(), out);
    }) => "ffn_down", Split;
    by_dropping_a_token_of_a_sum: accumulate_batch(OWN, |rows, weights, blocks, out| {
        custom::accumulate_batch(rows, &weights[..weights.len() - rows.len()], blocks, out);
    }) => "ffn_down", Inexact;
    by_truncating_levels: quantize(|x, groups| {
        custom::quantize_by(f32::trunc, x, groups);
    }) => "quantize", Inexact;
    by_hiding_nan_in_the_input: quantize(|x, groups| {
        let mut x = x.to_vec();
        hide_nan(&mut x);
        custom::quantize_by(f32::round, &x, groups);
    }) => "quantize", Finite;
    by_leaving_out_the_offsets: quantize(|x, groups| {
        custom::quantize_by(f32::round, x, groups);
        bytemuck::cast_slice_mut(&mut groups[..1])[288..].fill(0_u8);
    }) => "quantize, in a block's offset", Inexact;
    by_mistaking_one_gelu_for_the_other: activate(|activation, gates| match activation {
        Activation::GeluErf => Activation::Gelu.apply(gates),
        _ => activation.apply(gates),
    }) => "activate", Inexact;
    by_activating_a_tail_differently: activate(|activation, gates| {
        activation.apply(gates);
        gates.as_chunks_mut::<8>().1.iter_mut().filter(|it| **it > 0.0).for_each(nudge);
    }) => "activate", Split;
}

#[test]
fn a_failure_says_what_went_wrong_and_where() {
    const Q8: &[Encoding] = &[Encoding::Q8];
    static ZEROS: KernelSet = KernelSet::new("zeros").gemv(Q8, |_, _, out| out.fill(0.0));
    static IDLE: KernelSet = KernelSet::new("idle").accumulate_batch(Q8, |_, _, _, _| {});
    for (set, start) in [
        (
            &ZEROS,
            "the zeros kernels fail in gemv (q8, rows 37, width 608, tokens 1): result 0 is 0e0, and",
        ),
        (
            &IDLE,
            "the idle kernels fail in ffn_down (Silu, gate q8, up q8, down q8, rows 37, width 608, ",
        ),
    ] {
        let failure = check_encodings(Kernels::PORTABLE.with(set), Depth::Quick, Q8).unwrap_err();
        assert!(failure.to_string().starts_with(start), "{failure}");
    }
}
