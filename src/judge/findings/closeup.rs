//! Boils a wrong tensor down to what a page can draw.

use std::collections::BTreeMap;

use ndarray::s;

use super::extent::{excess, head_width};
use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, Comparison};
use crate::outcome::{Closeup, Patch, Sample};

/// The most runs that each axis is cut into.
const HEAD_RUNS: usize = 32;
const COLUMN_RUNS: usize = 16;
const POSITION_RUNS: usize = 64;
const SAMPLES: usize = 1200;
const WORST: usize = 6;

pub fn of(context: &ReplayContext, assessment: &Assessment) -> Closeup {
    let id = assessment.id;
    let (_, length) = context.recording.shape(id);
    let (unit, unit_width, most) = match head_width(context, id) {
        Some(width) => ("head", width, HEAD_RUNS),
        None => ("column", 1, COLUMN_RUNS),
    };
    let (units, features) = cut(context.graph.nodes[id].width / unit_width, most);
    let (stride, positions) = cut(length, POSITION_RUNS);
    let feature_of = |column: usize| column / (units * unit_width);

    let mut patches = BTreeMap::<_, Patch>::new();
    let (mut worst, mut samples) = (Vec::new(), Vec::new());
    for comparison in &assessment.comparisons {
        let view = &comparison.view;
        let (z, rank) = (
            comparison.z(&view.observed),
            context.recording.global_rank(id, view.ranks[0]),
        );
        let sample = |at: (usize, usize)| sample(comparison, rank, length, at, z[at]);
        for (i, &row) in view.rows.iter().enumerate() {
            let mut start = 0;
            for run in view
                .columns
                .chunk_by(|&a, &b| feature_of(a) == feature_of(b))
            {
                let part = z.slice(s![i, start..start + run.len()]);
                start += run.len();
                let patch = Patch {
                    feature: feature_of(run[0]),
                    position: row % length / stride,
                    rank,
                    batch_row: row / length,
                    error_over_noise: excess(part, comparison) as f32,
                };
                let key = (patch.feature, patch.position);
                let known = patches.get(&key).map(|known| known.error_over_noise);
                if known.is_none_or(|known| patch.error_over_noise > known) {
                    patches.insert(key, patch);
                }
            }
        }
        for (at, size) in z.mapv(f32::abs).indexed_iter() {
            let place = worst.partition_point(|(known, _)| known >= size);
            if place < WORST {
                worst.insert(place, (*size, sample(at)));
                worst.truncate(WORST);
            }
        }
        let share = SAMPLES.div_ceil(assessment.comparisons.len());
        let spread = scattered(z.len(), share);
        samples.extend(spread.map(|index| sample((index / z.ncols(), index % z.ncols()))));
    }
    Closeup {
        checkpoint: context.name(id).to_owned(),
        unit,
        features,
        positions,
        patches: patches.into_values().collect(),
        worst: worst.into_iter().map(|(_, sample)| sample).collect(),
        samples,
        keys: None,
    }
}

fn sample(
    comparison: &Comparison,
    rank: usize,
    length: usize,
    at: (usize, usize),
    z: f32,
) -> Sample {
    let view = &comparison.view;
    Sample {
        rank,
        batch_row: view.rows[at.0] / length,
        position: view.rows[at.0] % length,
        column: view.columns[at.1],
        expected: comparison.expected[at],
        observed: view.observed[at],
        is_wrong: comparison.is_past_peak(z),
    }
}

/// `0..count` in at most `most` runs `[first, last]`, and the length of all but the last.
fn cut(count: usize, most: usize) -> (usize, Vec<[usize; 2]>) {
    let step = count.div_ceil(most).max(1);
    let firsts = (0..count).step_by(step);
    let runs = firsts.map(|first| [first, (first + step).min(count) - 1]);
    (step, runs.collect())
}

/// At most `most` indices below `count`, one from each equal part. A fixed stride could meet the
/// same few columns in every row, so the place within the part moves by the golden ratio.
fn scattered(count: usize, most: usize) -> impl Iterator<Item = usize> {
    let parts = count.min(most);
    (0..parts).map(move |part| {
        let (first, end) = (part * count / parts, (part + 1) * count / parts);
        first + ((part as f64 * 0.618_034).fract() * (end - first) as f64) as usize
    })
}
