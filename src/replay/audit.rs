//! Checks a few rows of a replay against the naive reference, before an engine is blamed.

use anyhow::{Result, ensure};
use ndarray::{ArrayView2, Axis};

use super::jitter::Jitter;
use super::matrix::{put_columns, take_columns};
use super::step::{Call, Quantisation, Step};
use super::value::Value;
use super::variants::{Recorded, Replay};
use crate::reference::{Matrix, NodeId, Op, Placement, Reference};
use crate::support::dtype::Precision;

/// A relative gap this small is f32's rounding, with no need to measure that.
const SURELY_ROUNDING: f32 = 2e-6;
/// Otherwise the gap may be this many times what f32 jitter makes. Sums that cancel, and large
/// attention scores, lose many digits on both sides.
const JITTERS: f32 = 10.0;
/// The reference squares its inputs in f32, which larger ones would overflow.
const LARGEST_INPUT: f32 = 1e15;

/// Replays `target` exactly, and recomputes each operation on the way naively from the same inputs:
/// its `rows`, or as many others where it runs over another sequence. Fails if the two disagree.
pub fn audit(run: &dyn Recorded, target: NodeId, rows: &[usize]) -> Result<Value> {
    let check = |step: &Step, call: &Call, fast: &Value| {
        // These are the model's own code already, or trivial.
        if matches!(
            step.node().op,
            Op::Module { .. } | Op::Choose | Op::Experts { .. }
        ) {
            return Ok(());
        }
        // The quantisers are plain code already, so the kernels are checked without them.
        let weights = step.weights.requantised(None);
        let plain = Step {
            weights: &weights,
            quantisation: Quantisation::default(),
            ..*step
        };
        let again =
            (!step.quantisation.scheme.is_empty()).then(|| plain.run(std::slice::from_ref(call)));
        let again = again.transpose()?;
        let (step, fast) = again
            .as_ref()
            .map_or((step, fast), |values| (&plain, &values[0]));
        let mut own = rows.to_vec();
        if step.node().sequence != run.graph().nodes[target].sequence {
            let live = step
                .sequence()
                .live
                .iter()
                .enumerate()
                .filter(|(_, live)| **live);
            let live = Vec::from_iter(live.map(|(row, _)| row));
            own = Vec::from_iter(
                live.iter()
                    .copied()
                    .step_by(live.len().div_ceil(rows.len().max(1)).max(1)),
            );
        }
        let is_shared = fast.is_shared() && call.inputs.iter().all(Value::is_shared);
        let ranks = if is_shared { 1 } else { step.ranks() };
        (0..ranks)
            .try_for_each(|rank| check_rank(step, call, fast, (!is_shared).then_some(rank), &own))
    };
    Ok(Replay::observed(&check).compute(run, target)?.remove(0))
}

/// `rank` is `None` if all ranks agree.
fn check_rank(
    step: &Step,
    call: &Call,
    fast: &Value,
    rank: Option<usize>,
    rows: &[usize],
) -> Result<()> {
    let node = step.node();
    let columns = match rank {
        Some(rank) if node.placement == Placement::Split => step.columns(rank).into_owned(),
        _ => (0..node.width).collect(),
    };
    let rank = rank.unwrap_or(0);
    let naive = naive(step, call, rank, rows)?;
    let is_defined = |&i: &usize| {
        let of_row = (0..node.inputs.len())
            .filter(|&x| step.graph.nodes[node.inputs[x]].sequence == node.sequence);
        let mut inputs = of_row.flat_map(|x| call.input(x, rank).row(rows[i]));
        inputs.all(|x| x.abs() < LARGEST_INPUT) && naive.row(i).iter().all(|x| x.is_finite())
    };
    let kept = Vec::from_iter((0..rows.len()).filter(is_defined));
    let naive = naive.select(Axis(0), &kept).select(Axis(1), &columns);
    let rows = Vec::from_iter(kept.iter().map(|&i| rows[i]));
    let part = |value: &Value| {
        value
            .rank(rank)
            .select(Axis(0), &rows)
            .select(Axis(1), &columns)
    };

    let (fast, size) = (part(fast), length(&naive));
    let gap = length(&(&fast - &naive));
    if gap <= SURELY_ROUNDING * size {
        return Ok(());
    }
    let jittered = [0, 1, 2].map(|seed| Call {
        inputs: call.inputs.clone(),
        jitter: Jitter::rounding(Precision::F32, seed),
    });
    let moves = step
        .run(&jittered)?
        .into_iter()
        .map(|value| length(&(part(&value) - &fast)));
    ensure!(
        gap <= JITTERS * moves.fold(0.0, f32::max),
        "this is difftest's own error, and says nothing of your engine: at {}, its fast path is \
         {:.1e} off its naive reference. Please report that, with this machine's CPU",
        node.name(),
        gap / size
    );
    Ok(())
}

/// The `rows` of a node as one rank has them, by the reference, which knows no ranks.
fn naive(step: &Step, call: &Call, rank: usize, rows: &[usize]) -> Result<Matrix> {
    let reference = Reference {
        graph: step.graph,
        batch: step.batch,
        weights: step.weights.source(),
        dtype: step.weights.dtype(),
    };
    let of = |inputs: &[ArrayView2<f32>]| reference.node(step.id, inputs, rows);
    let (node, place) = (step.node(), step.layout.bias);
    // The reference adds a row-parallel layer's bias after the sum.
    let (y, more_bias) = match node.op {
        Op::RowLinear { .. } => {
            let (x, columns) = (call.input(0, rank), &step.layout.columns[rank]);
            let mut own = Matrix::zeros(x.dim());
            put_columns(
                own.view_mut(),
                columns,
                take_columns(x.view(), columns).view(),
            );
            (of(&[own.view()])?, place.share(rank, step.ranks()))
        }
        Op::AllReduce => {
            let total = (1..step.ranks()).fold(call.input(0, 0).clone(), |sum, rank| {
                sum + call.input(0, rank)
            });
            (of(&[total.view()])?, f32::from(place.is_after_sum()) - 1.0)
        }
        _ => {
            return of(&Vec::from_iter(
                (0..node.inputs.len()).map(|i| call.input(i, rank).view()),
            ));
        }
    };
    Ok(match &node.bias {
        Some(bias) => y + reference.whole(bias)? * more_bias,
        None => y,
    })
}

/// The L2 norm.
fn length(x: &Matrix) -> f32 {
    x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32
}
