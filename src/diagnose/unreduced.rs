//! An all-reduce that leaves a stretch of its buffer alone. The stretch is fitted to the data.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;

use super::bugs::reduce::Sum;
use super::bugs::{Bug, Bugs, Description, boxed};
use super::hypothesis::{Hypothesis, replay_exactly};
use crate::judge::{Assessment, Comparison, ReplayContext};
use crate::reference::{Matrix, NodeId, Op, Placement};
use crate::replay::{Call, Step, Value};

pub const CAUSE: &str = "incomplete-all-reduce";

/// Where an element of `[B·T, width]` lies in the flat buffer of the call that made it, and that
/// buffer's length. `calls` are the positions of each call.
pub fn flat_index(
    calls: &[Range<usize>],
    (batch, positions): (usize, usize),
    width: usize,
    row: usize,
    column: usize,
) -> (usize, usize) {
    let (b, t) = (row / positions, row % positions);
    let call = calls
        .get(calls.partition_point(|call| call.end <= t))
        .filter(|call| call.contains(&t));
    let call = call.cloned().unwrap_or(t..t + 1);
    (
        (b * call.len() + t - call.start) * width + column,
        batch * call.len() * width,
    )
}

#[derive(Clone, PartialEq)]
struct Unreduced {
    /// For each stack, the positions of each call.
    calls: Vec<Vec<Range<usize>>>,
    /// The stretch for each length of buffer. `None` is every buffer's second half.
    stretches: Option<BTreeMap<usize, Range<usize>>>,
}

impl Unreduced {
    fn stretch(&self, length: usize) -> Range<usize> {
        match &self.stretches {
            Some(stretches) => stretches.get(&length).cloned().unwrap_or(0..0),
            None => length / 2..length,
        }
    }

    fn row_start(&self, step: &Step, row: usize) -> (usize, usize) {
        flat_index(
            &self.calls[step.node().sequence],
            step.sequence().ids.dim(),
            step.node().width,
            row,
            0,
        )
    }
}

pub fn fit(context: &ReplayContext, assessment: &Assessment) -> Result<Bugs> {
    let (graph, id) = (context.graph, assessment.id);
    let node = &graph.nodes[id];
    let reduces: Vec<NodeId> = assessment
        .stretch
        .nodes
        .iter()
        .copied()
        .filter(|&id| graph.nodes[id].op == Op::AllReduce)
        .collect();
    let Some(&last) = reduces.last().filter(|_| context.ranks() > 1) else {
        return Ok(Vec::new());
    };
    let calls = |stack: usize| match stack == node.sequence {
        true => context.recording.passes(id),
        false => std::iter::once(0..context.recording.batch.sequences[stack].ids.ncols()).collect(),
    };
    let half = Unreduced {
        calls: (0..graph.stacks.len()).map(calls).collect(),
        stretches: None,
    };
    let mut found = vec![half.clone()];

    // Only a tensor with the buffer's shape shows where the stretch is.
    if node.placement == Placement::Whole && node.width == graph.nodes[last].width {
        let unreduced = Hypothesis::new(std::sync::Arc::new(Sum::Missing(None)), vec![last]);
        let unreduced = replay_exactly(context, assessment, &[&unreduced])?.remove(0);
        let closer = |comparison: &Comparison| {
            let (error, change) = (
                comparison.z(&comparison.view.observed),
                comparison.z(&comparison.view.of(&unreduced)),
            );
            (error.mapv(|z| z * z) - (&error - &change).mapv(|z| z * z))
                .mapv(|gain| gain.clamp(-100.0, 100.0))
        };
        let mut gains = vec![
            assessment
                .comparisons
                .iter()
                .map(|comparison| (comparison, closer(comparison)))
                .collect::<Vec<_>>(),
        ];
        // Later layers spread the error over the row, but they add the same to every rank: the
        // ranks go on differing just where the stretch is.
        if let [first, second, ..] = &assessment.comparisons[..]
            && first.view.rows == second.view.rows
        {
            let differs = (&*first.view.observed - &*second.view.observed)
                .mapv(|gap| if gap == 0.0 { -1.0 } else { 4.0 });
            gains.push(vec![(first, differs)]);
        }
        for gains in gains {
            let stretches = Some(best_stretches(
                context,
                id,
                &half.calls[node.sequence],
                &gains,
            ));
            let bug = Unreduced {
                stretches,
                ..half.clone()
            };
            if !found.contains(&bug) {
                found.push(bug);
            }
        }
    }
    Ok(boxed(found))
}

/// For each length of buffer, the run of elements with the largest total gain.
fn best_stretches(
    context: &ReplayContext,
    id: NodeId,
    calls: &[Range<usize>],
    gains: &[(&Comparison, Matrix)],
) -> BTreeMap<usize, Range<usize>> {
    let mut buffers: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
    for (comparison, gain) in gains {
        for (&row, gain) in comparison.view.rows.iter().zip(gain.rows()) {
            let (start, length) =
                flat_index(calls, context.recording.shape(id), gain.len(), row, 0);
            let buffer = buffers.entry(length).or_insert_with(|| vec![0.0; length]);
            buffer[start..]
                .iter_mut()
                .zip(gain)
                .for_each(|(total, gain)| *total += gain);
        }
    }
    let best_run = |buffer: Vec<f32>| {
        let (mut best, mut best_total, mut start, mut total) = (0..0, 0.0, 0, 0.0);
        for (i, gain) in buffer.into_iter().enumerate() {
            total += f64::from(gain);
            if total > best_total {
                (best, best_total) = (start..i + 1, total);
            } else if total <= 0.0 {
                (start, total) = (i + 1, 0.0);
            }
        }
        best
    };
    buffers
        .into_iter()
        .map(|(length, buffer)| (length, best_run(buffer)))
        .collect()
}

impl Bug for Unreduced {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        step.node().op == Op::AllReduce
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let reduce = |call: &Call| {
            let sum = step.all_reduce(call);
            let on_rank = |rank: usize| {
                let mut result = sum.clone();
                for (row, mut values) in result.rows_mut().into_iter().enumerate() {
                    let (start, length) = self.row_start(step, row);
                    let stretch = self.stretch(length);
                    for column in stretch.start.saturating_sub(start)
                        ..stretch.end.saturating_sub(start).min(values.len())
                    {
                        values[column] = call.input(0, rank)[[row, column]];
                    }
                }
                result
            };
            Value::by_rank((0..step.ranks()).map(on_rank))
        };
        step.add_bias(calls, calls.iter().map(reduce).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let lengths = (0..step.sequence().ids.len()).map(|row| self.row_start(step, row).1);
        let length = lengths
            .into_iter()
            .find(|&length| !self.stretch(length).is_empty())
            .unwrap_or(0);
        let Range { start, end } = self.stretch(length);
        Description::of_all_ranks(
            step,
            format!(
                "Elements {start} to {} of the {length} in the all-reduce's buffer keep each rank's own partial sum.",
                end.saturating_sub(1)
            ),
            "Check the count that the all-reduce is given (elements or bytes, and its integer type), and how a large buffer is cut into chunks.",
        )
    }
}
