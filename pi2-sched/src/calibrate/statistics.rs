//! Medians, ranks and errors of plain slices.

/// The median, or 1 if there are no values.
pub(super) fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let middle = values.len() / 2;
    if values.is_empty() { 1.0 } else { *values.select_nth_unstable_by(middle, f32::total_cmp).1 }
}

/// The indices of `keys`, from the smallest key up. Equal keys keep their order.
pub(super) fn ascending(keys: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    order
}

/// The size of `actual - expected` beside that of `expected`, for tokens of `width` values, unless that
/// is zero.
///
/// What all tokens have in common tells later layers nothing, and a few tokens have outputs hundreds of
/// times the usual. Either would hide the error in the rest. So sizes count from the median token, and
/// no token counts for more than a usual one.
pub(super) fn relative_error(actual: &[f32], expected: &[f32], width: usize) -> Option<f32> {
    let center: Vec<f32> =
        (0..width).map(|at| median(expected.iter().skip(at).step_by(width).copied())).collect();
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
    let sizes: Vec<f64> = expected.chunks(width).map(|token| distance(token, &center)).collect();
    let usual = f64::from(median(sizes.iter().map(|&size| size as f32).filter(|&size| size > 0.0)));
    let errors = actual.chunks(width).zip(expected.chunks(width)).map(|(a, e)| distance(a, e));
    let (error, size) = errors.zip(sizes).fold((0.0, 0.0), |sums, (error, size)| {
        (sums.0 + error / size.max(usual), sums.1 + size / size.max(usual))
    });
    (size > 0.0).then(|| (error / size).sqrt() as f32)
}

pub(super) fn all_finite(values: &[f32]) -> bool {
    // Without an early exit the loop vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}
