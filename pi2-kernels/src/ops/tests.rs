//! The operations check their arguments, so sizes can disagree below them only through a bug.
//! That must stop the program, and never skip work.

use super::accumulate::Precision;
use crate::rows::RowList;
use crate::{Encoding, Input, InputGroup, Kernels, Matrix, RowFormat};

const ROW: [u8; 36] = [0; 36];

fn format() -> RowFormat {
    RowFormat::new(Encoding::Q4, 64).unwrap()
}

fn two_rows() -> RowList<'static> {
    RowList::new(format(), [&ROW[..]; 2].into_iter())
}

fn dots(width: usize, tokens: usize, outputs: usize) {
    let groups = [InputGroup::ZERO; 2];
    let x = Input::new(&groups[..tokens], width).unwrap();
    Kernels::PORTABLE.dots(two_rows().rows(), x, &mut [0.0; 3][..outputs]);
}

fn sum(weights: usize, blocks: usize, outputs: usize) {
    let (weights, out) = (&[1.0; 3][..weights], &mut [0.0; 96][..outputs]);
    Kernels::PORTABLE.sum_rows(Precision::Fine, two_rows().rows(), weights, 0..blocks, out);
}

#[test]
fn sizes_that_agree_pass() {
    dots(64, 1, 2);
    sum(2, 2, 64);
}

macro_rules! stops {
    ($($name:ident: $call:expr => $message:literal,)*) => {$(
        #[test]
        #[should_panic = $message]
        fn $name() {
            _ = $call;
        }
    )*};
}

stops! {
    an_input_of_another_width: dots(32, 1, 2) => "one token as wide as the rows",
    two_tokens: dots(64, 2, 2) => "one token as wide as the rows",
    too_few_outputs: dots(64, 1, 1) => "an output for each row",
    too_many_outputs: dots(64, 1, 3) => "an output for each row",
    too_few_weights: sum(1, 2, 64) => "a weight for each row",
    no_weights: sum(0, 2, 64) => "a weight for each row",
    blocks_past_the_row: sum(2, 3, 96) => "an output for each column",
    a_short_sum: sum(2, 2, 32) => "an output for each column",
    a_short_row: RowList::new(format(), [&ROW[..], &ROW[1..]].into_iter()) => "whole rows",
    a_short_run: RowList::strided(format(), &ROW[1..], 36, ROW.as_ptr()) => "whole rows",
    a_missing_row: super::dot::listed(Matrix::new(format(), &ROW).unwrap(), &[0, 1]) => "listed rows",
}
