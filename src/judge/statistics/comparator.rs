//! Decides whether rounding explains one checkpoint.

use anyhow::Result;
use rayon::prelude::*;

use super::assessment::{Assessment, Comparison, FEW_TOKENS};
use super::noise::{Deviations, NoiseEstimator};
use super::routing::{self, Margins};
use super::scores::Scores;
use super::trial::{Trial, truncatable};
use super::view::View;
use super::{sampling, score_scale, sums};
use crate::judge::context::{ReplayContext, Stretch};
use crate::outcome::Status;
use crate::reference::{AxisKind, NodeId, Op, Placement};
use crate::replay::{
    Along, OpOverride, Recorded, Replay, ReplayVariant, Sample, Value, unit_roundoff,
};

/// Rounded replays that every checkpoint gets.
const SCREENING: usize = 4;
/// Of a checkpoint that those do not clear: the replays that measure σ, and those that set limits.
const MEASURING: usize = 16;
const CALIBRATING: usize = 24;
/// Above this relative noise errors no longer add up simply, and a screen cannot be trusted.
const SCREENING_CEILING: f64 = 0.02;
/// Columns that share an estimate of σ, where they do not form heads.
const GROUP: usize = 64;
/// Partial sums this many times the noise off are cut another way, if their total is right.
const RECUT: f64 = 10.0;

/// An exact replay and many rounded ones, of which most run only when a checkpoint is in doubt.
pub struct Comparator<'m> {
    change: Option<&'m dyn OpOverride>,
    /// For checkpoints whose noise is measured on a sample.
    exact: Replay<'m>,
    first: Replay<'m>,
    rest: Vec<Replay<'m>>,
    /// Elements in the whole trace: the more there are, the larger the largest error.
    elements: usize,
}

impl<'m> Comparator<'m> {
    pub fn new(context: &ReplayContext, change: Option<&'m dyn OpOverride>) -> Self {
        Self::with(context, change, None)
    }

    /// For one checkpoint.
    pub(super) fn on(
        context: &ReplayContext,
        change: Option<&'m dyn OpOverride>,
        sample: Sample,
    ) -> Self {
        Self::with(context, change, Some(sample))
    }

    fn with(
        context: &ReplayContext,
        change: Option<&'m dyn OpOverride>,
        sample: Option<Sample>,
    ) -> Self {
        let rounded = (0..MEASURING + CALIBRATING).map(|seed| ReplayVariant {
            seed: Some(seed as u64),
            change,
        });
        let variants: Vec<ReplayVariant> = [ReplayVariant { seed: None, change }]
            .into_iter()
            .chain(rounded)
            .collect();
        let (first, rest) = variants.split_at(1 + SCREENING);
        let capacity = Replay::capacity(context, 0..context.graph.nodes.len(), sample.as_ref());
        let replay = |variants: &[_]| Replay::new(variants.to_vec()).on(sample.clone());
        Self {
            change,
            exact: replay(&first[..1]),
            first: Replay::sharing_products(first.to_vec()).on(sample.clone()),
            rest: rest.chunks(capacity).map(replay).collect(),
            elements: context.recording.elements,
        }
    }

    /// Shows `visit` a checkpoint in each of the rounded replays that share no product.
    pub(super) fn each_rounded(
        context: &ReplayContext,
        assessment: &Assessment,
        mut visit: impl FnMut(&Value),
    ) -> Result<()> {
        for mut replay in Self::with(context, None, assessment.sample.clone()).rest {
            (replay.compute(context, assessment.id)?.iter()).for_each(&mut visit);
        }
        Ok(())
    }

    pub fn assess(&mut self, context: &ReplayContext, id: NodeId) -> Result<Assessment> {
        self.assess_along(context, id, None)
    }

    pub fn assess_along(
        &mut self,
        context: &ReplayContext,
        id: NodeId,
        mut along: Option<&mut Along>,
    ) -> Result<Assessment> {
        let stretch = context.stretch(id);
        let mut is_tainted = false;
        for &input in stretch
            .starts
            .iter()
            .chain(&stretch.nodes)
            .filter(|&&input| input != id)
        {
            is_tainted |= !context.recording.is_finite(input)?;
        }
        let pieces = context.record(id).and_then(|record| record.ranks.first());
        let tokens = pieces.map_or(0, |(_, pieces)| context.recording.rows(id, pieces).len());
        let is_long = tokens >= sampling::LEAST_TOKENS
            && !is_tainted
            && Sample::fits(context, &stretch.nodes).is_some();
        let sampled = match is_long {
            true => self.compare_long(context, &stretch, id, along.as_deref_mut())?,
            false => None,
        };
        let mut assessment = match sampled {
            Some(comparisons) => Assessment {
                id,
                stretch,
                comparisons,
                near_ties: 0,
                may_have_tied: false,
                sample: None,
                scope: None,
            },
            None => self.assess_whole(context, stretch, id, along, is_tainted)?,
        };
        if self.change.is_none() {
            score_scale::test(context, &mut assessment)?;
        }
        Ok(assessment)
    }

    fn compare_long(
        &mut self,
        context: &ReplayContext,
        stretch: &Stretch,
        id: NodeId,
        along: Option<&mut Along>,
    ) -> Result<Option<Vec<Comparison>>> {
        let (exact, shards) = rayon::join(
            || self.exact.compute_along(context, id, along),
            || context.recording.shards(id),
        );
        let (exact, at) = (exact?.remove(0), (id, &stretch.nodes[..]));
        let compare = |views: &[View]| sampling::compare(context, self.change, at, &exact, views);
        let Some(comparisons) = compare(&View::all(context, id, &shards?, &exact))? else {
            return Ok(None);
        };
        let total = match total_to_try(context, id, &comparisons) {
            Some(total) => compare(&[total])?,
            None => None,
        };
        let is_right = |total: &Vec<Comparison>| total[0].status == Status::Ok;
        Ok(Some(total.filter(is_right).unwrap_or(comparisons)))
    }

    /// Of views of the comparator's sample.
    pub(super) fn compare_sample(
        mut self,
        context: &ReplayContext,
        id: NodeId,
        views: Vec<View>,
    ) -> Result<Vec<Comparison>> {
        let first = self.first.compute(context, id)?;
        self.compare(context, id, &first, views, false)
    }

    fn assess_whole(
        &mut self,
        context: &ReplayContext,
        stretch: Stretch,
        id: NodeId,
        along: Option<&mut Along>,
        is_tainted: bool,
    ) -> Result<Assessment> {
        let ties = self.near_ties(context, &stretch)?;
        let is_choice = context.graph.nodes[id].op == Op::Choose;
        let margins = is_choice.then(|| self.margins(context, id)).transpose()?;
        let (first, shards) = rayon::join(
            || self.first.compute_along(context, id, along),
            || context.recording.shards(id),
        );
        let first = first?;
        let mut views = View::all(context, id, &shards?, &first[0]);
        let tokens = |views: &[View]| views.iter().map(|view| view.rows.len()).max().unwrap_or(0);
        let all = tokens(&views);
        let kept = Vec::from_iter(views.iter().filter_map(|view| view.without(&ties)));
        let near_ties = all - tokens(&kept);
        let is_all_tied = kept.is_empty();
        if !is_all_tied {
            views = kept;
        }
        let mut comparisons = match margins {
            Some(margins) => {
                let compare = |view: View| margins[view.ranks[0]].compare(view, &first[0]);
                views.into_iter().map(compare).collect()
            }
            None => self.compare(context, id, &first, views, is_tainted)?,
        };

        if let Some(total) = total_to_try(context, id, &comparisons) {
            let total = self.compare(context, id, &first, vec![total], is_tainted)?;
            if total[0].status == Status::Ok {
                comparisons = total;
            }
        }
        let hides_choice =
            |&id: &NodeId| matches!(context.graph.nodes[id].op, Op::Module { chooses: true, .. });
        let (is_hidden, mut may_have_tied) = (stretch.nodes.iter().any(hides_choice), false);
        let is_thin = near_ties as f64 > (1.0 - FEW_TOKENS) * all as f64;
        for comparison in &mut comparisons {
            let is_unsure = match comparison.status {
                Status::Wrong if is_hidden && comparison.is_off_at_few_rows() => {
                    may_have_tied = true;
                    true
                }
                Status::Wrong => is_all_tied,
                status => status == Status::Ok && is_thin && !is_choice,
            };
            if is_unsure {
                comparison.status = Status::Unjudged;
            }
        }
        Ok(Assessment {
            id,
            stretch,
            comparisons,
            near_ties,
            may_have_tied,
            sample: None,
            scope: None,
        })
    }

    /// The rows of a stretch's checkpoint that depend on a choice of experts which the trace lacks,
    /// and which rounding could have made otherwise. Empty if it has no such choice.
    pub fn near_ties(&mut self, context: &ReplayContext, stretch: &Stretch) -> Result<Vec<bool>> {
        let (mut found, before) = (Vec::new(), stretch.nodes.len() - 1);
        for &id in &stretch.nodes[..before] {
            if context.graph.nodes[id].op != Op::Choose {
                continue;
            }
            let (margins, mut tied) = (self.margins(context, id)?, context.recording.live_rows(id));
            for (row, tied) in tied.iter_mut().enumerate() {
                *tied &= margins.iter().any(|margins| margins.is_near_tie(row));
            }
            for piece in context.record(id).iter().flat_map(|record| record.pieces()) {
                for row in context.recording.rows(id, std::slice::from_ref(piece)) {
                    tied[row] = false;
                }
            }
            let rows = routing::downstream(context, stretch, id, tied);
            found.resize(rows.len(), false);
            found
                .iter_mut()
                .zip(rows)
                .for_each(|(found, is)| *found |= is);
        }
        Ok(found)
    }

    /// Of a choice of experts, on each rank.
    fn margins(&mut self, context: &ReplayContext, id: NodeId) -> Result<Vec<Margins>> {
        let node = &context.graph.nodes[id];
        let scores = self.first.resolve(context, node.inputs[0])?;
        let unit = unit_roundoff(context.precision_of(node.inputs[0]));
        let of_rank = |rank| Margins::new(&scores, rank, node.width, unit);
        Ok((0..context.ranks()).map(of_rank).collect())
    }

    /// A node as the engine has it, or else as replayed: exactly, and then in each rounded replay,
    /// for as long as `visit` asks for more.
    pub fn resolve(
        &mut self,
        context: &ReplayContext,
        id: NodeId,
        mut visit: impl FnMut(&Value) -> bool,
    ) -> Result<()> {
        if context.is_known(id) {
            visit(&context.engine_value(id, None, &Clone::clone)?);
            return Ok(());
        }
        for replay in std::iter::once(&mut self.first).chain(&mut self.rest) {
            if !replay.resolve(context, id)?.iter().all(&mut visit) {
                break;
            }
        }
        Ok(())
    }

    fn compare(
        &mut self,
        context: &ReplayContext,
        id: NodeId,
        first: &[Value],
        views: Vec<View>,
        is_tainted: bool,
    ) -> Result<Vec<Comparison>> {
        let unit = unit_roundoff(context.precision_of(id));
        let least = Scores::least_limits(unit, self.elements);
        let estimator = NoiseEstimator {
            group: group_width(context, id),
            unit,
            is_tainted,
        };
        let screen = |view: View| {
            let expected = view.share(&first[0]);
            let parts = Vec::from_iter(first[1..].iter().map(|value| view.part(value)));
            let rounded = Vec::from_iter(parts.iter().map(|part| part.view()));
            let measured = estimator.measure(&view.observed, &expected, None, &rounded);
            Trial::new(view, expected, measured)
        };
        let mut trials: Vec<Trial> = views.into_par_iter().map(screen).collect();
        let dtype = truncatable(context);
        let is_clear = trials.iter().all(|Trial { measured, .. }| {
            let limits = least.screen(&measured.replays);
            measured.scores.over(limits).largest() <= 1.0
                && (measured.noise).is_none_or(|noise| noise <= SCREENING_CEILING)
        }) && (trials.par_iter())
            .all(|trial| trial.suspect_sawtooth(dtype).is_none());
        if !is_clear {
            self.measure_again(context, id, &first[1..], estimator, &mut trials)?;
        }
        let conclude = |trial: Trial| {
            let limits = if is_clear {
                least.provisional(&trial.measured.replays)
            } else {
                least.widened(&trial.measured.replays)
            };
            trial.conclude(context, limits)
        };
        Ok(trials.into_par_iter().map(conclude).collect())
    }

    /// With all the rounded replays: the first ones measure σ, and the others are scored.
    fn measure_again(
        &mut self,
        context: &ReplayContext,
        id: NodeId,
        screening: &[Value],
        estimator: NoiseEstimator,
        trials: &mut [Trial],
    ) -> Result<()> {
        let start = |trial: &Trial| Deviations::new(&trial.expected);
        let (mut deviations, mut seen) = (Vec::from_iter(trials.iter().map(start)), 0);
        let mut take = |value: &Value| {
            seen += 1;
            for (trial, deviations) in trials.iter_mut().zip(&mut deviations) {
                let (rounded, expected) = (trial.view.part(value), &trial.expected);
                if seen > MEASURING {
                    let scores = sums::scores(rounded.view(), expected, &trial.measured.sigma);
                    trial.measured.replays.push(scores);
                    if let Some(sawtooth) = &mut trial.sawtooth {
                        sawtooth.add_replay(rounded.view(), expected, &trial.measured.sigma);
                    }
                } else {
                    deviations.add(rounded.view(), expected);
                }
                if seen == MEASURING {
                    let observed = &trial.view.observed;
                    trial.measured = estimator.measure(observed, expected, Some(deviations), &[]);
                    trial.sawtooth = trial.suspect_sawtooth(truncatable(context));
                }
            }
        };
        screening.iter().for_each(&mut take);
        for replay in &mut self.rest {
            replay.compute(context, id)?.iter().for_each(&mut take);
        }
        Ok(())
    }
}

/// The columns that share an estimate of σ.
pub fn group_width(context: &ReplayContext, id: NodeId) -> usize {
    let heads = context.graph.axis(id).filter(|axis| {
        axis.kind == AxisKind::Heads && context.graph.nodes[id].placement == Placement::Split
    });
    heads.map_or(GROUP, |axis| axis.unit_width)
}

/// The total of partial sums that are far off.
fn total_to_try(context: &ReplayContext, id: NodeId, comparisons: &[Comparison]) -> Option<View> {
    let is_far_off = |own: &Comparison| own.scores.rms > RECUT * own.limits.rms;
    let may_be_recut = context.graph.nodes[id].placement == Placement::Partial
        && context.ranks() > 1
        && comparisons.iter().any(is_far_off);
    let views = Vec::from_iter(comparisons.iter().map(|own| &own.view));
    may_be_recut.then(|| View::total(context, &views))?
}
