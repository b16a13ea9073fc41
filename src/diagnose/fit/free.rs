//! The kinds of free part, and how each is moved and rounded.

use std::ops::Range;

/// A positive quantity, larger and smaller by a factor that is 2 at level 0.
pub fn scaled(x: f64, level: u32) -> [f64; 2] {
    let factor = 0.5_f64.powi(level as i32).exp2();
    [x * factor, x / factor]
}

/// With one significant digit, and then with more.
pub fn rounded(x: f64) -> impl Iterator<Item = f64> {
    (0..5).filter_map(move |decimals| format!("{x:.decimals$e}").parse().ok())
}

/// As people write a setting, with up to five significant digits.
pub fn in_words(x: f64) -> String {
    let x = rounded(x).last().unwrap_or(x);
    match x.abs() {
        0.0 | 1.0 => format!("{x:.1}"),
        1e-3..1e8 => format!("{x}"),
        _ => format!("{x:e}"),
    }
}

/// Half of `span` at level 0, down to 1, and `None` after that.
fn stride(span: usize, level: u32) -> Option<usize> {
    let span = span.max(1).checked_shr(level).filter(|&span| span > 0)?;
    Some((span / 2).max(1))
}

/// A whole number, larger and smaller by up to half of itself, but not below 1.
pub fn counted(n: usize, level: u32) -> Vec<usize> {
    let strides = stride(n, level).into_iter();
    let others = strides.flat_map(|by| [n.saturating_add(by), n.saturating_sub(by)]);
    others.filter(|&n| n > 0).collect()
}

/// The same for an offset, which is never 0.
pub fn offset(by: isize, level: u32) -> Vec<isize> {
    let sizes = counted(by.unsigned_abs(), level).into_iter();
    sizes.map(|size| size as isize * by.signum()).collect()
}

/// A run within `0..limit` with either end moved, or both.
pub fn stretched(run: &Range<usize>, limit: usize, level: u32) -> Vec<Range<usize>> {
    let (start, end) = (run.start, run.end.min(limit));
    let Some(by) = stride(end.saturating_sub(start), level) else {
        return Vec::new();
    };
    let [starts, ends] = [start, end].map(|at| [at.saturating_sub(by), (at + by).min(limit)]);
    let moved = (0..2).flat_map(|i| [starts[i]..end, start..ends[i], starts[i]..ends[i]]);
    moved
        .filter(|other| !other.is_empty() && other != run)
        .collect()
}

/// Runs to begin a fit from: all of `0..limit`, and each of `parts` parts.
pub fn pieces(limit: usize, parts: usize) -> Vec<Range<usize>> {
    let piece = |i: usize| i * limit / parts..(i + 1) * limit / parts;
    let all = std::iter::once(0..limit).chain((0..parts).map(piece));
    all.filter(|run| !run.is_empty()).collect()
}

/// Such as "positions 8-15".
pub fn span(noun: &str, run: &Range<usize>) -> String {
    crate::support::words::spans(noun, &[[run.start, run.end.saturating_sub(1)]], 1)
}
