//! Plain arrays, which the compiler vectorises as far as the target allows.

use std::array::from_fn;

use super::{LANES, Simd};

type Lanes = [f32; LANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

macro_rules! lanewise {
    ($($name:ident($($arg:ident),*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Lanes),*) -> Lanes {
            from_fn(|lane| {
                $(let $arg = $arg[lane];)*
                $body
            })
        }
    )*};
}

impl Simd for Portable {
    type V = Lanes;

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, from: &Lanes) -> Lanes {
        *from
    }

    #[inline(always)]
    fn lanes(self, v: Lanes) -> Lanes {
        v
    }

    #[inline(always)]
    fn load_half(self, from: &[u16; LANES]) -> Lanes {
        // Moving the fields into place leaves the exponent short by the difference of the biases.
        const REBIAS: f32 = (1u128 << (127 - 15)) as f32;
        from.map(|half| {
            let half = u32::from(half);
            f32::from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13) * REBIAS
        })
    }

    #[inline(always)]
    fn halves(self, v: Lanes) -> [u16; LANES] {
        v.map(|value| half::f16::from_f32(value).to_bits())
    }

    lanewise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        mul_add(a, b, c) => a * b + c;
        max(a, b) => if a > b { a } else { b };
        shift_to_exponent(v) => f32::from_bits(v.to_bits() << 23);
    }
}
