//! Panel times panel by outer products, at any streaming vector length.
//!
//! Streaming mode lasts for one block of assembly. Entering and leaving it zeroes every vector
//! register, which `clobber_abi` declares, d8 to d15 included. Each cell takes the same steps as in
//! NEON, so neither the vector length nor the set changes a bit.

use core::arch::asm;
use core::mem::offset_of;

use super::panel::{Extent, Panel, Product, Sums};

pub(crate) struct Sme;

/// Makes ZA ours to overwrite. A caller further up may have left it dormant; the procedure call
/// standard then has us save it where `TPIDR2_EL0` says, and clear that register to tell them.
///
/// # Safety
/// The processor has SME.
#[inline]
pub(super) unsafe fn claim_za() {
    // SAFETY: the register is zero, or points to a buffer's address and the rows to save there.
    unsafe {
        asm!(
            ".arch_extension sme",
            "   mrs     {buffer}, tpidr2_el0",
            "   cbz     {buffer}, 4f",
            "   ldrh    {rows:w}, [{buffer}, #8]",
            "   ldr     {buffer}, [{buffer}]",
            "   cbz     {rows:w}, 3f",
            "   cbz     {buffer}, 3f",
            "   mov     w12, #0",
            "2: str     za[w12, 0], [{buffer}]",
            "   addsvl  {buffer}, {buffer}, #1",
            "   add     w12, w12, #1",
            "   cmp     w12, {rows:w}",
            "   b.lo    2b",
            "3: msr     tpidr2_el0, xzr",
            "   smstop  za",
            "4:",
            buffer = out(reg) _,
            rows = out(reg) _,
            out("x12") _,
            options(nostack),
        );
    }
}

/// Each of the four 32-bit tiles takes one block, with a row for each token.
impl Product for Sme {
    unsafe fn multiply<const BITS: usize>(x: &Panel, w: &Panel, extent: Extent, sums: &mut Sums) {
        // SAFETY: the caller has SME. Predicates keep every access within `extent`, rounded up to
        // four blocks, and so within the panels. There a step is 128 bytes and a block 1024; the
        // scales of a block and the sums of a token are 128.
        unsafe {
            claim_za();
            asm!(
                ".arch_extension sme",
                "   smstart",
                "   ptrue   p2.b",
                "   mov     x6, #0",                    // First block.
                "2: mov     x7, #0",                    // First token.
                "3: whilelo p0.s, x7, x3",
                "   mov     x8, #0",                    // First column.
                "4: whilelo p1.s, x8, x4",
                "   add     x9, x0, x6, lsl #10",
                "   add     x10, x1, x6, lsl #10",
                "   zero    {{za}}",
                "   mov     x11, #8",                   // Steps left.
                "5:",
                ".irp tile, 0, 1, 2, 3",
                "   add     x13, x9, #1024 * \\tile",
                "   add     x14, x10, #1024 * \\tile",
                "   ld1w    z\\tile\\().s, p0/z, [x13, x7, lsl #2]",
                "   ld1w    z1\\tile\\().s, p1/z, [x14, x8, lsl #2]",
                "   smopa   za\\tile\\().s, p2/m, p2/m, z\\tile\\().b, z1\\tile\\().b",
                ".endr",
                "   add     x9, x9, #128",
                "   add     x10, x10, #128",
                "   subs    x11, x11, #1",
                "   b.ne    5b",

                "   add     x9, x0, #{scales}",
                "   add     x9, x9, x6, lsl #7",
                "   add     x9, x9, x7, lsl #2",        // The token's scales.
                "   add     x10, x1, #{scales}",
                "   add     x10, x10, x6, lsl #7",
                ".irp tile, 0, 1, 2, 3",
                "   ld1w    z2\\tile\\().s, p1/z, [x10, x8, lsl #2]",
                "   add     x10, x10, #128",
                ".endr",
                "   add     x10, x2, x7, lsl #7",       // The token's sums.
                "   cntp    x11, p2, p0.s",
                "   mov     w12, #0",                   // The token's row in each tile.
                "6: ld1w    z4.s, p1/z, [x10, x8, lsl #2]",
                ".irp tile, 0, 1, 2, 3",
                "   mov     z\\tile\\().s, p2/m, za\\tile\\()h.s[w12, 0]",
                "   scvtf   z\\tile\\().s, p2/m, z\\tile\\().s",
                "   fmul    z\\tile\\().s, z\\tile\\().s, z2\\tile\\().s",
                "   add     x13, x9, #128 * \\tile",
                "   ld1rw   z1\\tile\\().s, p2/z, [x13]",
                "   fmla    z4.s, p2/m, z\\tile\\().s, z1\\tile\\().s",
                ".endr",
                "   st1w    z4.s, p1, [x10, x8, lsl #2]",
                "   add     x9, x9, #4",
                "   add     x10, x10, #128",
                "   add     w12, w12, #1",
                "   cmp     w12, w11",
                "   b.lo    6b",

                "   incw    x8",
                "   cmp     x8, x4",
                "   b.lo    4b",
                "   incw    x7",
                "   cmp     x7, x3",
                "   b.lo    3b",
                "   add     x6, x6, #4",
                "   cmp     x6, x5",
                "   b.lo    2b",
                "   smstop",
                scales = const offset_of!(Panel, scales),
                in("x0") x,
                in("x1") w,
                in("x2") sums,
                in("x3") extent.tokens,
                in("x4") extent.columns,
                in("x5") extent.blocks,
                clobber_abi("C"),
                options(nostack),
            );
        }
    }
}
