//! Looks for a wrong tensor's values in another row, or in another tensor.

use anyhow::Result;
use ndarray::Axis;

use super::patterns::Region;
use crate::judge::ReplayContext;
use crate::outcome::Evidence;
use crate::reference::{Matrix, NodeId};

/// The right values of another position or batch row.
pub fn other_row(context: &ReplayContext, id: NodeId, region: &Region) -> Option<String> {
    let (view, (_, positions)) = (&region.comparison.view, context.recording.shape(id));
    let right = region.comparison.expected.select(Axis(1), &region.columns);
    let nearest = |wrong: ndarray::ArrayView1<f32>| {
        let distances = right.rows().into_iter().map(|row| {
            row.iter()
                .zip(wrong)
                .map(|(a, b)| (a - b) * (a - b))
                .sum::<f32>()
        });
        distances
            .enumerate()
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map_or(0, |(index, _)| index)
    };
    // A sample of the wrong rows keeps this linear in the length.
    let sources: Vec<usize> = region
        .observed
        .rows()
        .into_iter()
        .take(64)
        .map(nearest)
        .collect();
    let mut guess = region.observed.clone();
    let matched = guess.rows_mut().into_iter().zip(&sources);
    matched.for_each(|(mut guess, &source)| guess.assign(&right.row(source)));
    let (wrong, source) = (view.rows[region.rows[0]], view.rows[*sources.first()?]);
    (wrong != source && region.is_explained_by(&guess)).then(|| {
        let place = |row: usize| {
            format!(
                "batch row {}, position {}",
                row / positions,
                row % positions
            )
        };
        format!(
            "The wrong rows hold other rows' right values: {} has those of {}.",
            place(wrong),
            place(source)
        )
    })
}

/// The values of another tensor of the trace.
pub fn other_tensor(
    context: &ReplayContext,
    id: NodeId,
    region: &Region,
) -> Result<Option<Evidence>> {
    let (recording, view) = (context.recording, &region.comparison.view);
    let alike = recording.records().filter(|&(other, record)| {
        recording.shape(other) == recording.shape(id)
            && record
                .widths()
                .any(|(_, width)| width == view.columns.len())
    });
    // Later tensors are made from this one, so only earlier ones count, the nearest first.
    let earlier: Vec<_> = alike.filter(|&(other, _)| other <= id).collect();
    for (other, record) in earlier.into_iter().rev() {
        for shard in recording
            .shards(other)?
            .iter()
            .filter(|shard| shard.values.ncols() == view.columns.len())
        {
            // Ranks that hold the same wrong tensor are no news.
            let is_itself =
                other == id && (!context.is_private(id) || view.ranks.contains(&shard.rank));
            let values: Matrix = shard.values.select(Axis(0), &view.rows);
            if !is_itself && region.is_explained_by(&region.cut(&values)) {
                return Ok(Some(Evidence::SameValues {
                    checkpoint: record.name.clone(),
                    rank: recording.global_rank(other, shard.rank),
                }));
            }
        }
    }
    Ok(None)
}
