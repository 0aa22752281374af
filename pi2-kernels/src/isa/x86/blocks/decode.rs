//! How each type's bytes become [`Decoded`] weights. Its file under `encoding` gives the layout.
//!
//! The low four lanes of a row take the first four runs of 32 weights, and the high four the rest.

use core::array::from_fn;
use core::marker::PhantomData;
use core::mem::{MaybeUninit, offset_of};

use bytemuck::cast;

use super::product::{Decoded, Form, Levels};
use super::vector::{Starts, Vector, transpose};
use crate::encoding::quant::{Quant, Unpacked};
use crate::encoding::*;
use crate::format::LANES;

pub(crate) trait Decode {
    type Quant: Quant;
    type Form: Form;

    fn decode<V: Vector>(group: Group<V>) -> Decoded<V>;
}

/// The bytes of 256 weights in each of a vector's rows. Offsets are constants, so checking them
/// costs nothing.
#[derive(Clone, Copy)]
pub(crate) struct Group<V> {
    zero: V,
    rows: Starts,
    bytes: usize,
}

impl<V: Vector> Group<V> {
    /// # Safety
    /// `bytes` can be read at `offset` of both `rows` while this is used.
    #[inline(always)]
    pub unsafe fn new(zero: V, rows: Starts, offset: usize, bytes: usize) -> Self {
        Self { zero, rows: [rows[0].wrapping_add(offset), rows[1].wrapping_add(offset)], bytes }
    }

    #[inline(always)]
    fn halves(self, low: usize, high: usize) -> V {
        assert!(low.max(high) + 16 <= self.bytes);
        // SAFETY: within the group.
        unsafe { self.zero.load_halves(self.rows, [low, high]) }
    }

    #[inline(always)]
    fn split(self, low: usize, high: usize) -> [V; 2] {
        assert!(low.max(high) + 32 <= self.bytes);
        // SAFETY: within the group.
        unsafe { self.zero.load_split(self.rows, [low, high]) }
    }

    #[inline(always)]
    fn f16_pair(self, offset: usize) -> V {
        assert!(offset + 4 <= self.bytes);
        // SAFETY: within the group.
        unsafe { self.zero.load_f16_pair(self.rows, offset) }
    }

    /// The second f16 of the four bytes at `offset`, in every lane.
    #[inline(always)]
    fn second_f16(self, offset: usize) -> V {
        let pair = self.f16_pair(offset);
        pair.spread(pair, 1)
    }

    /// Where each run is a block of `STRIDE` bytes: its field of `BYTES` at `FIRST`.
    #[inline(always)]
    fn heads<const FIRST: usize, const STRIDE: usize, const BYTES: usize>(self) -> V {
        assert!((16..=34).contains(&STRIDE) && FIRST + 4 <= STRIDE && LANES * STRIDE <= self.bytes);
        // SAFETY: within the group.
        unsafe { self.zero.load_lanes::<FIRST, STRIDE, BYTES>(self.rows) }
    }

    /// The levels of runs that each have 16 bytes of nibbles, `STRIDE` apart.
    #[inline(always)]
    fn nibbles<const FIRST: usize, const STRIDE: usize>(self) -> [V; 8] {
        assert!(
            (16..=32).contains(&STRIDE)
                && (FIRST + 7 * STRIDE + 16).max(LANES * STRIDE) <= self.bytes
        );
        // SAFETY: within the group.
        let packed = unsafe { self.zero.load_steps::<FIRST, STRIDE>(self.rows) };
        let mut levels = [self.zero; 8];
        for (step, levels) in levels.iter_mut().enumerate() {
            *levels = packed[step % 4].field(step as u32 / 4 * 4, 4, 0);
        }
        levels
    }

    /// The same for 32 signed bytes, to which `bias` is added.
    #[inline(always)]
    fn bytes(self, first: usize, stride: usize, bias: u8) -> [V; 8] {
        let mut runs = [[self.zero; 4]; 2];
        for run in 0..4 {
            let halves = self.split(first + run * stride, first + (run + 4) * stride);
            for (runs, half) in runs.iter_mut().zip(halves) {
                runs[run] = half.add_bytes(self.zero.splat_byte(bias));
            }
        }
        steps(runs)
    }

    /// The same for 64 bytes of 2-bit levels.
    #[inline(always)]
    fn two_bits(self, first: usize) -> [V; 8] {
        let (packed, mut levels) = (self.split(first, first + 32), [self.zero; 8]);
        for (step, levels) in levels.iter_mut().enumerate() {
            let four = packed[step / 4].spread(packed[step / 4], step % 4);
            *levels = four.shift_right(self.each(|run| run % 4 * 2)).field(0, 2, 0);
        }
        levels
    }

    /// A constant, given that of each run.
    #[inline(always)]
    fn each(self, lane: impl Fn(u32) -> u32) -> V {
        self.zero.lanes(from_fn(|run| lane(run as u32)))
    }

    /// For each run, the one of the 16 `bytes` that `index` names.
    #[inline(always)]
    fn pick(self, bytes: V, index: impl Fn(u32) -> u32) -> V {
        bytes.shuffle_bytes(self.each(|run| 0x8080_8000 | index(run)))
    }
}

/// Transposes levels that are given for each half of each of four runs, into steps.
#[inline(always)]
fn steps<V: Vector>(runs: [[V; 4]; 2]) -> [V; 8] {
    let ([a, b, c, d], [e, f, g, h]) = (transpose(runs[0]), transpose(runs[1]));
    [a, b, c, d, e, f, g, h]
}

#[inline(always)]
fn scaled<V: Vector>(levels: [V; 8], scales: [V; 2]) -> Decoded<V> {
    Decoded { levels, scales, minimums: [levels[0].splat(0); 2] }
}

/// From `heads` that are an f16 scale and an f16 minimum.
#[inline(always)]
fn with_minimum<V: Vector>(levels: [V; 8], heads: V) -> Decoded<V> {
    let minimum = heads.shift_right(heads.splat(16)).f16_to_float();
    let minimums = [minimum.mul(heads.floats([-0.125; LANES])); 2];
    Decoded { levels, scales: [heads.f16_to_float(); 2], minimums }
}

#[inline(always)]
fn look_up<V: Vector, F: Form>(mut levels: [V; 8], values: [i8; 16]) -> [V; 8] {
    let values = values.map(|value| (value as u8).wrapping_add(F::bias::<V>()));
    for levels in &mut levels {
        *levels = levels.lanes(cast([values; 2])).shuffle_bytes(*levels);
    }
    levels
}

#[inline(always)]
fn add_fifth_bits<V: Vector>(mut levels: [V; 8], bits: V) -> [V; 8] {
    for (step, levels) in (0..).zip(&mut levels) {
        let byte = bits.lanes(from_fn(|run| (run as u32 % 4 * 4 + step / 2) * 0x0101_0101));
        let selector = bits.splat(0x0804_0201 << (step % 2 * 4));
        *levels = levels.add_where(bits.shuffle_bytes(byte), selector, 16);
    }
    levels
}

/// With the scales and minimums of Q4_K and Q5_K. The levels of odd runs are `odd` times too large.
#[inline(always)]
fn with_six_bit_scales<V: Vector>(group: Group<V>, levels: [V; 8], odd: f32) -> Decoded<V> {
    // The second lane of each four becomes four scales, and the third four minimums.
    let head = group.halves(0, 0);
    let low = head.shuffle_bytes(
        group.each(|lane| 0x0302_0100 + 0x0404_0404 * if lane < 4 { lane } else { 3 }),
    );
    let low = low.shift_right(group.each(|lane| if lane == 6 { 4 } else { 0 }));
    let high = head.shift_right(head.splat(2)) & group.each(|lane| lane / 4 * 0x3030_3030);
    let six = low & group.each(|lane| if lane < 4 { 0x3F3F_3F3F } else { 0x0F0F_0F0F }) | high;
    let units = group.f16_pair(0).mul(head.floats(cast([[1.0, 0.125, 1.0 / odd, 0.125]; 2])));
    let scales = group.pick(six, |run| 4 + run % 4).to_float().mul(units.shuffle::<0x88>(units));
    let minimums = group.pick(six, |run| 8 + run % 4).to_float().mul(units.spread(units, 1));
    Decoded { levels, scales: [scales; 2], minimums: [minimums; 2] }
}

macro_rules! decoders {
    ($($quant:ty => |$group:ident| $body:block)*) => {$(
        impl Decode for $quant {
            type Quant = Self;
            type Form = Levels<
                { <$quant>::LEVELS.0 as i32 },
                { <$quant>::LEVELS.1 as i32 },
                { <$quant>::HALVES },
                { <$quant>::MINIMUMS },
            >;

            #[inline(always)]
            fn decode<V: Vector>($group: Group<V>) -> Decoded<V> $body
        }
    )*};
}

decoders! {
    q4_0::Q4_0 => |group| {
        scaled(group.nibbles::<2, 18>(), [group.heads::<0, 18, 2>().f16_to_float(); 2])
    }
    q4_1::Q4_1 => |group| {
        with_minimum(group.nibbles::<4, 20>(), group.heads::<0, 20, 4>())
    }
    q5_0::Q5_0 => |group| {
        let levels = add_fifth_bits(group.nibbles::<6, 22>(), group.heads::<2, 22, 4>());
        scaled(levels, [group.heads::<0, 22, 2>().f16_to_float(); 2])
    }
    q5_1::Q5_1 => |group| {
        with_minimum(add_fifth_bits(group.nibbles::<8, 24>(), group.heads::<4, 24, 4>()), group.heads::<0, 24, 4>())
    }
    q8_0::Q8_0 => |group| {
        scaled(group.bytes(2, 34, Self::Form::bias::<V>()), [group.heads::<0, 34, 2>().f16_to_float(); 2])
    }
    iq4_nl::Iq4Nl => |group| {
        let levels = look_up::<V, Self::Form>(group.nibbles::<2, 18>(), iq4_nl::VALUES);
        scaled(levels, [group.heads::<0, 18, 2>().f16_to_float(); 2])
    }
    iq4_xs::Iq4Xs => |group| {
        let (head, unit) = (group.halves(0, 0), group.f16_pair(0));
        let low = group.pick(head, |run| 4 + run / 2).shift_right(group.each(|run| run % 2 * 4));
        let high = group.pick(head, |run| 2 + run / 4).shift_right(group.each(|run| run % 4 * 2));
        let scale = (low.field(0, 4, 0) | high.field(0, 2, 4)).sub_ints(head.splat(32));
        let levels = look_up::<V, Self::Form>(group.nibbles::<8, 16>(), iq4_nl::VALUES);
        scaled(levels, [scale.to_float().mul(unit.spread(unit, 0)); 2])
    }
    mxfp4::Mxfp4 => |group| {
        let one = group.zero.splat(1);
        let exponent = group.heads::<0, 17, 1>() & one.splat(255);
        let normal = exponent.sub_ints(one).shift_left(one.splat(23));
        let scale = normal.max_ints(exponent.add_ints(one).shift_left(one.splat(21)));
        scaled(look_up::<V, Self::Form>(group.nibbles::<1, 17>(), mxfp4::VALUES), [scale; 2])
    }
    tq2_0::Tq2_0 => |group| {
        scaled(group.two_bits(0), [group.second_f16(62); 2])
    }
    q2_k::Q2K => |group| {
        let (pairs, units) = (group.halves(0, 0), group.f16_pair(80));
        let units = units.mul(units.floats(cast([[1f32, -1.0]; 4])));
        let mut decoded = scaled(group.two_bits(16), [units; 2]);
        for half in 0..2 {
            let pair = group.pick(pairs, |run| 2 * run + half as u32);
            decoded.scales[half] = pair.field(0, 4, 0).to_float().mul(units.spread(units, 0));
            decoded.minimums[half] = pair.field(4, 4, 0).to_float().mul(units.spread(units, 1));
        }
        decoded
    }
    q3_k::Q3K => |group| {
        let (mut levels, mut scales) = (group.two_bits(32), [group.second_f16(106); 2]);
        for (step, levels) in levels.iter_mut().enumerate() {
            let bits = group.halves(step / 4 * 16, step / 4 * 16);
            let selector = group.each(|run| 0x0101_0101 << run);
            *levels = levels.add_where(bits.spread(bits, step % 4), selector, 4);
        }
        // The twelve bytes of scales start at the third of these.
        let bytes = group.halves(94, 94);
        for (half, scale) in (0..).zip(&mut scales) {
            let low = group.pick(bytes, |run| 2 + run % 4 * 2 + half);
            let high = group.pick(bytes, |run| 10 + run % 2 * 2 + half);
            let low = low.shift_right(group.each(|run| run / 4 * 4)).field(0, 4, 0);
            let high = high.shift_right(group.each(|run| run / 2 * 2)).field(0, 2, 4);
            *scale = scale.mul((low | high).sub_ints(low.splat(32)).to_float());
        }
        scaled(levels, scales)
    }
    q4_k::Q4K => |group| {
        let (first, second) = (group.split(16, 80), group.split(48, 112));
        let mut levels = [group.zero; 8];
        for (step, levels) in levels.iter_mut().enumerate() {
            let packed = first[step / 4].spread(second[step / 4], step % 4);
            *levels = match V::VNNI {
                // Sums of 32 bits have room for the high nibbles where they lie.
                true => packed & group.each(|run| 0x0F0F_0F0F << (run % 2 * 4)),
                false => packed.shift_right(group.each(|run| run % 2 * 4)).field(0, 4, 0),
            };
        }
        with_six_bit_scales(group, levels, if V::VNNI { 16.0 } else { 1.0 })
    }
    q5_k::Q5K => |group| {
        let low = [group.split(48, 112), group.split(80, 144)];
        let mut runs = [[group.zero; 4]; 2];
        for (half, runs) in runs.iter_mut().enumerate() {
            let high = group.halves(16 + 16 * half, 16 + 16 * half);
            let high = high.shift_right(group.each(|run| run / 4 * 4));
            for (run, levels) in (0..).zip(runs) {
                *levels = low[run as usize / 2][half].field(run % 2 * 4, 4, 0) | high.field(run, 1, 4);
            }
        }
        with_six_bit_scales(group, steps(runs), 1.0)
    }
    q6_k::Q6K => |group| {
        let (low, high) = ([group.split(0, 64), group.split(32, 96)], group.split(128, 160));
        // A scale goes to the top of its lane, for its sign.
        let unit = group.second_f16(206).mul(group.zero.floats([1.0 / (1 << 24) as f32; LANES]));
        let (mut runs, mut scales) = ([[group.zero; 4]; 2], [unit; 2]);
        for (half, (runs, scale)) in runs.iter_mut().zip(&mut scales).enumerate() {
            for (run, levels) in (0..).zip(runs) {
                let low = low[run as usize % 2][half].field(run / 2 * 4, 4, 0);
                *levels = low | high[half].field(2 * run, 2, 4);
            }
            let top = group.each(|run| (2 * run + half as u32) << 24 | 0x80_8080);
            *scale = unit.mul(group.halves(192, 192).shuffle_bytes(top).to_float());
        }
        scaled(steps(runs), scales)
    }
}

/// Any type without minimums, through [`Quant::unpack`].
pub(crate) struct Unpacking<Q>(PhantomData<Q>);

impl<Q: Quant> Decode for Unpacking<Q> {
    type Quant = Q;
    type Form = Levels<-128, 127, true, false>;

    #[inline(always)]
    fn decode<V: Vector>(group: Group<V>) -> Decoded<V> {
        let mut unpacked = [const { MaybeUninit::uninit() }; 2];
        let mut rows = group.rows;
        for (row, unpacked) in rows.iter_mut().zip(&mut unpacked).take(V::ROWS) {
            // SAFETY: the group's own bytes, and both vectors come with these instructions.
            *row = unsafe { unpack::<Q>(core::slice::from_raw_parts(*row, group.bytes), unpacked) };
        }
        // SAFETY: the arrays have no padding, and outlive the group.
        let group = unsafe { Group::new(group.zero, rows, 0, size_of::<[Unpacked; LANES]>()) };
        let levels = group.bytes(
            offset_of!(Unpacked, levels),
            size_of::<Unpacked>(),
            Self::Form::bias::<V>(),
        );
        // The scales and minimums of each run are 16 bytes.
        let mut runs = [group.zero; 4];
        for (run, scales) in runs.iter_mut().enumerate() {
            let offset = offset_of!(Unpacked, scales) + run * size_of::<Unpacked>();
            *scales = group.halves(offset, offset + 4 * size_of::<Unpacked>());
        }
        let [first, second, ..] = transpose(runs);
        scaled(levels, [first, second])
    }
}

/// Out of line, so that both sets share it.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn unpack<Q: Quant>(blocks: &[u8], out: &mut MaybeUninit<[Unpacked; LANES]>) -> *const u8 {
    *out = MaybeUninit::zeroed();
    // SAFETY: integers and floats alone.
    let out = unsafe { out.assume_init_mut() };
    Q::unpack_group(&blocks[..Q::GROUP_BYTES], out).as_ptr().cast()
}
