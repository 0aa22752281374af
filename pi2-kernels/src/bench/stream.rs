//! The fastest that this machine reads memory, found by trying several loops.

use std::hint::black_box;
use std::time::Instant;

use super::memory::{Memory, Place};

type Read = fn(&[u8]);

/// How far a prefetch leads, for those loops that have one.
const LEAD: usize = 2048;
const LOOPS: [Read; 8] = [
    read::<1, 0>,
    read::<2, 0>,
    read::<4, 0>,
    read::<8, 0>,
    read::<1, LEAD>,
    read::<2, LEAD>,
    read::<4, LEAD>,
    read::<8, LEAD>,
];

/// Reads [`Place::stream_bytes`] on each iteration.
pub fn reader(memory: &Memory, place: Place) -> impl FnMut(usize) + Send {
    let take = move |iteration| memory.take(place, place.stream_bytes(), iteration);
    let read = fastest(take);
    move |iteration| read(take(iteration))
}

/// The loop that is quickest over what `take` gives for each iteration.
fn fastest<'a>(take: impl Fn(usize) -> &'a [u8]) -> Read {
    let mut iterations = (0..).map(take);
    let mut time = |read: &Read| {
        let bytes = iterations.next().expect("iterations never end");
        let started = Instant::now();
        read(bytes);
        started.elapsed()
    };
    let median = |read: &Read| {
        let mut times = [(); 15].map(|()| time(read));
        times.sort();
        times[times.len() / 2]
    };
    LOOPS.into_iter().min_by_key(median).expect("there are loops")
}

fn read<const STREAMS: usize, const AHEAD: usize>(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<const STREAMS: usize, const AHEAD: usize>(bytes: &[u8]) {
            sum::<STREAMS, AHEAD>(bytes);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide::<STREAMS, AHEAD>(bytes) };
    }
    sum::<STREAMS, AHEAD>(bytes);
}

/// Adds up every byte, from `STREAMS` places at once.
#[inline(always)]
fn sum<const STREAMS: usize, const AHEAD: usize>(bytes: &[u8]) {
    let lines: &[[u32; 32]] = bytemuck::cast_slice(black_box(bytes));
    // An odd distance between the streams keeps them out of each other's cache sets.
    let each = (lines.len() / STREAMS - 1) | 1;
    let mut sums = [0_u32; 32];
    let mut add = |line: &[u32; 32]| {
        if AHEAD > 0 {
            line.chunks(16).for_each(|half| prefetch(half.as_ptr().wrapping_byte_add(AHEAD)));
        }
        sums = std::array::from_fn(|lane| sums[lane].wrapping_add(line[lane]));
    };
    let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * each..][..each]);
    for index in 0..each {
        streams.iter().for_each(|stream| add(&stream[index]));
    }
    lines[STREAMS * each..].iter().for_each(add);
    black_box(sums);
}

#[inline(always)]
#[allow(unused_variables, reason = "other processors go without")]
fn prefetch(address: *const u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
}
