//! A norm whose sum of squares covers only some channels.

use anyhow::Result;
use ndarray::Zip;

use super::bug::{Bug, Bugs, Description, boxed};
use crate::judge::{Assessment, ReplayContext};
use crate::model::shard::share;
use crate::reference::{Op, Placement};
use crate::replay::backend::Norm;
use crate::replay::{Call, Replay, Step, Value};

pub const PARTIAL: &str = "partial-norm";
pub const WHOLE_ROW: &str =
    "The norm needs the whole row: do not shard it, or all-reduce its sum of squares.";

pub fn all(context: &ReplayContext, assessment: &Assessment) -> Result<Bugs> {
    let width = context.graph.nodes[0].width;
    // The usual sizes of a kernel's block of threads, and plain fractions of the row.
    let mut sizes = vec![512, 1024, 256, 128, 64, 32, width / 2, width / 4];
    sizes.extend(fitted_sizes(context, assessment)?);
    sizes.sort_unstable();
    sizes.dedup();
    let last = sizes
        .into_iter()
        .filter(|size| (1..width).contains(size))
        .map(Channels::Last);
    let channels = (context.ranks() > 1)
        .then_some(Channels::OwnShare)
        .into_iter()
        .chain(last);
    Ok(boxed(channels.flat_map(|channels| {
        [false, true].map(|over_part| PartialNorm {
            channels,
            over_part,
        })
    })))
}

/// Where the checkpoint is a norm: for each divisor, the number of last channels that best
/// explains the factor by which each row is off.
fn fitted_sizes(context: &ReplayContext, assessment: &Assessment) -> Result<Vec<usize>> {
    let node = &context.graph.nodes[assessment.id];
    let (Op::RmsNorm { .. }, Placement::Whole, Some(comparison)) =
        (&node.op, node.placement, assessment.worst())
    else {
        return Ok(Vec::new());
    };
    // The logarithm of the mean square that the engine used, over the right one.
    let rows = Zip::from(comparison.view.observed.rows()).and(comparison.expected.rows());
    let used = rows.map_collect(|x, r| -2.0 * (x.dot(&r) / r.dot(&r)).ln());
    // Some size fits any one factor, so only factors that differ from row to row are evidence.
    if used.len() < 4 || used.std(0.0) < 0.02 {
        return Ok(Vec::new());
    }
    let input = Replay::exact().resolve(context, node.inputs[0])?;
    let mut sums = comparison.view.of(&input[0]).pow2();
    sums.invert_axis(ndarray::Axis(1));
    sums.accumulate_axis_inplace(ndarray::Axis(1), |before, sum| *sum += before);
    let best = |over_part: bool| {
        let misfit = |size: usize| {
            let divisor = if over_part {
                size as f32 / node.width as f32
            } else {
                1.0
            };
            ((&sums.column(size - 1) / &sums.column(node.width - 1) / divisor).ln() - &used)
                .pow2()
                .sum()
        };
        (1..node.width)
            .map(|size| (misfit(size), size))
            .filter(|fit| fit.0.is_finite())
            .min_by(|a, b| a.0.total_cmp(&b.0))
    };
    Ok([false, true]
        .into_iter()
        .filter_map(best)
        .map(|(_, size)| size)
        .collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Channels {
    OwnShare,
    Last(usize),
}

struct PartialNorm {
    channels: Channels,
    /// The sum is divided by the channels that it covers, and not by all.
    over_part: bool,
}

impl Bug for PartialNorm {
    fn cause(&self) -> &'static str {
        PARTIAL
    }

    fn applies(&self, step: &Step) -> bool {
        // A norm of each head is too narrow for a kernel or a rank to cut.
        matches!(step.node().op, Op::RmsNorm { .. }) && step.node().placement == Placement::Whole
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let (right, width) = (step.norm(step.weight()?)?, step.node().width);
        let norm = |call: &Call, rank: usize| {
            let covered = match self.channels {
                Channels::OwnShare => share(width, step.ranks(), rank),
                Channels::Last(size) => width.saturating_sub(size)..width,
            };
            let factor = if self.over_part {
                1.0
            } else {
                covered.len() as f32 / width as f32
            };
            let norm = Norm {
                covered,
                factor,
                ..right.clone()
            };
            step.backend
                .rms_norm(call.input(0, rank), &norm, call.jitter)
        };
        let on_ranks = |call: &Call| match self.channels {
            Channels::OwnShare => Value::by_rank((0..step.ranks()).map(|rank| norm(call, rank))),
            Channels::Last(_) => Value::for_ranks(&call.inputs, |rank| norm(call, rank)),
        };
        Ok(calls.iter().map(on_ranks).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let (covered, advice) = match self.channels {
            Channels::OwnShare => ("the rank's own share".to_owned(), WHOLE_ROW),
            Channels::Last(size) => (
                format!("the last {size}"),
                "Check that the norm's kernel adds up its blocks of channels, and does not overwrite one with the next.",
            ),
        };
        Description::of_all_ranks(
            step,
            format!(
                "The norm's sum of squares covers only {covered} of the {} channels.",
                step.node().width
            ),
            advice,
        )
    }

    fn rarity(&self) -> usize {
        if matches!(self.channels, Channels::OwnShare | Channels::Last(512)) {
            0
        } else {
            2
        }
    }
}
