//! The fastest that this machine multiplies bytes and adds them up, with all in registers.

use std::time::Instant;
use std::vec::Vec;

/// Passes through a loop in one run.
const PASSES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Loop {
    pub instruction: &'static str,
    /// In one run.
    pub multiplies: usize,
    pub run: fn(),
}

impl Loop {
    pub fn fastest() -> Self {
        let femtoseconds_per_multiply = |it: &Self| {
            let times = (0..15).map(|_| {
                let started = Instant::now();
                (it.run)();
                started.elapsed().as_nanos()
            });
            times.min().map(|time| 1_000_000 * time / it.multiplies as u128)
        };
        loops().into_iter().min_by_key(femtoseconds_per_multiply).expect("there is a plain loop")
    }
}

/// Those that this processor runs. Each has enough sums that none waits for the one before.
fn loops() -> Vec<Loop> {
    #[allow(unused_mut, reason = "some architectures have the plain loop alone")]
    let mut loops =
        std::vec![Loop { instruction: "plain Rust", multiplies: 64 * PASSES, run: plain }];

    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        macro_rules! add {
            ($present:expr, $instruction:literal, $each:literal, $($line:literal),+) => {
                // SAFETY: it is listed only where the processor has it, and uses registers alone.
                let run = || unsafe {
                    core::arch::asm!(
                        "2:",
                        ".irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
                        $($line,)+
                        ".endr",
                        "dec rax",
                        "jnz 2b",
                        "vzeroupper",
                        inout("rax") PASSES => _,
                        clobber_abi("C"),
                        options(nomem, nostack),
                    );
                };
                loops.extend($present.then_some(Loop { instruction: $instruction, multiplies: 12 * $each * PASSES, run }));
            };
        }
        add!(
            has!("avx2"),
            "vpmaddubsw",
            32,
            "vpmaddubsw ymm13, ymm14, ymm15",
            "vpaddw ymm\\sum, ymm\\sum, ymm13"
        );
        add!(has!("avxvnni"), "256-bit vpdpbusd", 32, "{{vex}} vpdpbusd ymm\\sum, ymm14, ymm15");
        add!(has!("avx512vnni"), "vpdpbusd", 64, "vpdpbusd zmm\\sum, zmm14, zmm15");
    }

    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    {
        use std::arch::is_aarch64_feature_detected as has;
        macro_rules! add {
            ($present:expr, $instruction:literal, $each:literal, $($line:literal),+) => {
                // SAFETY: it is listed only where the processor has it, and uses registers alone.
                let run = || unsafe {
                    core::arch::asm!(
                        "2:",
                        ".irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23",
                        $($line,)+
                        ".endr",
                        "subs x0, x0, #1",
                        "b.ne 2b",
                        inout("x0") PASSES => _,
                        clobber_abi("C"),
                        options(nomem, nostack),
                    );
                };
                loops.extend($present.then_some(Loop { instruction: $instruction, multiplies: 24 * $each * PASSES, run }));
            };
        }
        add!(true, "smlal", 8, "smlal v\\sum\\().8h, v30.8b, v31.8b");
        add!(
            has!("dotprod"),
            "sdot",
            16,
            ".arch_extension dotprod",
            "sdot v\\sum\\().4s, v30.16b, v31.16b"
        );
        add!(
            has!("i8mm"),
            "smmla",
            32,
            ".arch_extension i8mm",
            "smmla v\\sum\\().4s, v30.16b, v31.16b"
        );
    }
    loops
}

fn plain() {
    let (mut sums, mut bytes) = ([0_i16; 64], [[1_i8; 64]; 2]);
    for _ in 0..PASSES {
        let [a, b] = std::hint::black_box(&mut bytes);
        sums = core::array::from_fn(|i| sums[i].wrapping_add(i16::from(a[i]) * i16::from(b[i])));
    }
    std::hint::black_box(sums);
}
