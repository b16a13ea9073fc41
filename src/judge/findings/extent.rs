//! Says which part of a wrong tensor is wrong, and how.

use std::collections::BTreeSet;

use ndarray::{ArrayView, ArrayView1, Axis, Dimension};

use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, Comparison, Test};
use crate::outcome::Extent;
use crate::reference::{AxisKind, NodeId, Placement};
use crate::support::words::{count, list, percent};

/// More runs than this tell a reader nothing, so the narrowest gaps are closed.
const MOST_RUNS: usize = 8;

/// The indices, within a view, of its wrong rows and of the wrong columns in those.
pub fn wrong_lines(comparison: &Comparison, column_group: usize) -> (Vec<usize>, Vec<usize>) {
    let z = comparison.z(&comparison.view.observed);
    let rows = z.rows().into_iter().enumerate();
    let mut rows: Vec<usize> = rows
        .filter(|(_, row)| is_wrong(row.view(), comparison))
        .map(|(i, _)| i)
        .collect();
    // A bias, or a slight excess everywhere, shows in no row or column alone.
    if rows.is_empty() {
        rows.extend(0..z.nrows());
    }
    let z = z.select(Axis(0), &rows);
    let groups = z.axis_chunks_iter(Axis(1), column_group).enumerate();
    let wrong = groups.filter(|(_, group)| is_wrong(group.view(), comparison));
    let mut columns: Vec<usize> = wrong
        .flat_map(|(i, group)| i * column_group..i * column_group + group.ncols())
        .collect();
    if columns.is_empty() {
        columns.extend(0..z.ncols());
    }
    (rows, columns)
}

fn is_wrong<D: Dimension>(z: ArrayView<f32, D>, comparison: &Comparison) -> bool {
    excess(z, comparison) > 1.0
}

/// The error of a part of a view, as a multiple of what rounding explains in a part of its size.
pub fn excess<D: Dimension>(z: ArrayView<f32, D>, comparison: &Comparison) -> f64 {
    let count = z.len() as f64;
    let rms = (z.fold(0.0, |sum, &z| sum + f64::from(z).powi(2)) / count).sqrt();
    let peak = z.fold(0.0, |peak: f32, z| peak.max(z.abs()));
    // The RMS of fewer elements strays further.
    let norm = rms / (comparison.limits.rms + 4.0 / count.sqrt());
    norm.max(f64::from(peak) / comparison.limits.peak)
}

/// The columns of one head, if the node's columns form heads.
pub fn head_width(context: &ReplayContext, id: NodeId) -> Option<usize> {
    let axis = context.graph.axis(id)?;
    let is_split = context.graph.nodes[id].placement == Placement::Split;
    (is_split && axis.kind == AxisKind::Heads).then_some(axis.unit_width)
}

pub fn extent(context: &ReplayContext, assessment: &Assessment) -> Extent {
    let id = assessment.id;
    let (_, length) = context.recording.shape(id);
    let head_width = head_width(context, id);

    let [mut heads, mut columns, mut positions, mut batch_rows] = [const { BTreeSet::new() }; 4];
    for comparison in assessment.wrong() {
        let view = &comparison.view;
        let (wrong_rows, wrong_columns) = wrong_lines(comparison, 1);
        positions.extend(wrong_rows.iter().map(|&i| view.rows[i] % length));
        batch_rows.extend(wrong_rows.iter().map(|&i| view.rows[i] / length));
        columns.extend(wrong_columns.iter().map(|&i| view.columns[i]));
        if let Some(width) = head_width {
            heads.extend(
                wrong_lines(comparison, width)
                    .1
                    .iter()
                    .map(|&i| view.columns[i] / width),
            );
        }
    }
    Extent {
        heads: heads.into_iter().collect(),
        columns: runs(columns),
        positions: runs(positions),
        batch_rows: batch_rows.into_iter().collect(),
        experts: Vec::new(),
    }
}

/// Ascending indices as at most [`MOST_RUNS`] runs `[first, last]`.
pub fn runs(indices: impl IntoIterator<Item = usize>) -> Vec<[usize; 2]> {
    let indices: Vec<usize> = indices.into_iter().collect();
    let join = |gap: usize| -> Vec<[usize; 2]> {
        let runs = indices.chunk_by(|a, b| b - a <= gap);
        runs.map(|run| [run[0], run[run.len() - 1]]).collect()
    };
    // Many narrow gaps are elements whose error happens to be small: close them generously.
    let gaps = std::iter::successors(Some(1_usize), |gap| gap.checked_mul(8));
    gaps.map(join)
        .find(|runs| runs.len() <= MOST_RUNS)
        .unwrap_or_else(|| join(usize::MAX))
}

pub fn symptom(context: &ReplayContext, assessment: &Assessment) -> String {
    let Some(worst) = assessment.worst() else {
        return String::new();
    };
    let z = worst.z(&worst.view.observed);
    let beyond = |limit: f64| z.iter().filter(|z| f64::from(z.abs()) > limit).count();
    let (_, length) = context.recording.shape(assessment.id);
    let largest = |count: usize, what: &str| {
        let ((i, j), _) = z.indexed_iter().fold(((0, 0), 0.0), |best, (at, z)| {
            if z.abs() > best.1 {
                (at, z.abs())
            } else {
                best
            }
        });
        let (row, column) = (worst.view.rows[i], worst.view.columns[j]);
        format!(
            "{count} of {} values {} {what}, such as {:.5} for {:.5} at batch row {}, position {}, column {column}.",
            z.len(),
            if count == 1 { "is" } else { "are" },
            worst.view.observed[[i, j]],
            worst.expected[[i, j]],
            row / length,
            row % length,
        )
    };
    match (worst.test, worst.error.zip(worst.detectable())) {
        (Test::Finite, _) => largest(beyond(f32::MAX.into()), "not finite"),
        (Test::Element, _) | (Test::Norm, None) => largest(beyond(worst.limits.peak), "far off"),
        (Test::Choice, _) => {
            let rows = wrong_lines(worst, 1).0;
            let [chosen, best] =
                [&worst.view.observed, &worst.expected].map(|ids| ids.row(rows[0]));
            let only = |a: ArrayView1<f32>, b: ArrayView1<f32>| {
                list(
                    a.iter()
                        .filter(|id| !b.iter().any(|other| other == *id))
                        .map(f32::to_string),
                )
            };
            let row = worst.view.rows[rows[0]];
            format!(
                "{} of {} go to other experts than their scores pick, by more than rounding explains: at batch row {}, position {}, to {} in place of {}.",
                rows.len(),
                count(z.nrows(), "token"),
                row / length,
                row % length,
                Some(only(chosen, best))
                    .filter(|ids| !ids.is_empty())
                    .unwrap_or("one twice".to_owned()),
                only(best, chosen),
            )
        }
        (Test::Truncation, _) => {
            "The values are cut off toward zero, not rounded to the nearest.".to_owned()
        }
        (Test::ScoreScale, _) => {
            "The error is that of another factor on attention's scores, which rounding does not make."
                .to_owned()
        }
        (Test::Bias, _) => format!(
            "The values are {} too {}, where rounding explains a bias of {}.",
            percent(worst.scores.bias.abs()),
            if worst.scores.bias > 0.0 {
                "large"
            } else {
                "small"
            },
            percent(worst.limits.bias)
        ),
        (Test::Norm, Some((error, allowed))) if error > allowed => {
            format!(
                "The tensor is {} off, where rounding explains {}.",
                percent(error),
                percent(allowed)
            )
        }
        // A few huge channels can hide the error of all others from a plain norm.
        (Test::Norm, Some(_)) => format!(
            "The values are {:.1} times as far off as rounding moves them.",
            worst.scores.rms
        ),
    }
}
