//! Decides whether rounding explains one checkpoint.

use std::sync::Arc;

use anyhow::Result;
use ndarray::Zip;
use rayon::prelude::*;

use super::noise::{Deviations, Measurement, NoiseEstimator};
use super::routing::{self, Margins};
use super::scores::Scores;
use super::sums::{self, relative_gap};
use super::truncation::{self, Sawtooth};
use super::view::View;
use crate::judge::context::{ReplayContext, Stretch};
use crate::outcome::Status;
use crate::reference::{AxisKind, Matrix, NodeId, Op, Placement};
use crate::replay::{Along, OpOverride, Recorded, Replay, ReplayVariant, Value, unit_roundoff};
use crate::support::dtype::Dtype;
use crate::support::simd;

/// Rounded replays that every checkpoint gets.
const SCREENING: usize = 4;
/// Of a checkpoint that those do not clear: the replays that measure σ, and those that set limits.
const MEASURING: usize = 16;
const CALIBRATING: usize = 24;
/// Above this relative noise errors no longer add up simply, and a screen cannot be trusted.
const SCREENING_CEILING: f64 = 0.02;
/// A stretch on which a relative error this large could pass is unjudged.
pub const CEILING: f64 = 0.5;
/// Columns that share an estimate of σ, where they do not form heads.
const GROUP: usize = 64;
/// Partial sums this many times the noise off are cut another way, if their total is right.
const RECUT: f64 = 10.0;
/// A checkpoint is unjudged if near ties leave under this share of its tokens. No more than this
/// share is put down to ties that cannot be seen.
const FEW_TOKENS: f64 = 0.25;

/// The test that a view did worst in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Test {
    Finite,
    Norm,
    Element,
    Bias,
    Truncation,
    /// Of experts, by its margin.
    Choice,
}

/// One view against the replay.
pub struct Comparison {
    pub view: View,
    pub expected: Arc<Matrix>,
    /// Infinite at the elements that cannot be compared.
    pub sigma: Matrix,
    pub scores: Scores,
    pub limits: Scores,
    pub status: Status,
    pub test: Test,
    pub error_over_noise: Option<f64>,
    /// Relative L2 sizes.
    pub error: Option<f64>,
    pub noise: Option<f64>,
}

impl Comparison {
    /// About the smallest relative error, spread over the tensor, that would have failed.
    pub fn detectable(&self) -> Option<f64> {
        self.noise.map(|noise| noise * self.limits.rms)
    }

    /// Whether `x`, in the engine's place, would pass the tests of size.
    pub fn would_pass(&self, x: &Matrix) -> bool {
        let scores = sums::scores(x.view(), &self.expected, &self.sigma);
        scores.over(self.limits).largest() <= 1.0
    }

    fn is_off_at_few_rows(&self) -> bool {
        let z = self.z(&self.view.observed);
        let is_off = |row: ndarray::ArrayView1<f32>| {
            let rms = f64::from(row.dot(&row) / row.len() as f32).sqrt();
            rms > 2.0 * self.limits.rms || row.iter().any(|z| f64::from(z.abs()) > self.limits.peak)
        };
        let off = z.rows().into_iter().filter(|&row| is_off(row)).count();
        self.test != Test::Finite && off > 0 && off as f64 <= (FEW_TOKENS * z.nrows() as f64).ceil()
    }

    /// `(x − expected)/σ`, 0 where there is no σ and infinite where `x` is not finite.
    pub fn z(&self, x: &Matrix) -> Matrix {
        Zip::from(x)
            .and(&*self.expected)
            .and(&self.sigma)
            .map_collect(|&x, &r, &sigma| match (sigma.is_finite(), x.is_finite()) {
                (false, _) => 0.0,
                (true, false) => f32::INFINITY,
                (true, true) => (x - r) / sigma,
            })
    }
}

/// How a checkpoint compares with its replay, rank by rank.
pub struct Assessment {
    pub id: NodeId,
    pub stretch: Stretch,
    pub comparisons: Vec<Comparison>,
    /// The tokens that were left out, since rounding may have sent them to other experts.
    pub near_ties: usize,
    /// A few tokens are off, after a choice that replay cannot see into.
    pub may_have_tied: bool,
}

impl Assessment {
    pub fn wrong(&self) -> impl Iterator<Item = &Comparison> + Clone {
        self.comparisons
            .iter()
            .filter(|comparison| comparison.status == Status::Wrong)
    }

    /// The wrong comparison that is furthest off.
    pub fn worst(&self) -> Option<&Comparison> {
        let severity =
            |comparison: &Comparison| comparison.error_over_noise.unwrap_or(f64::INFINITY);
        self.wrong()
            .max_by(|a, b| severity(a).total_cmp(&severity(b)))
    }

    pub fn status(&self) -> Option<Status> {
        self.comparisons
            .iter()
            .map(|comparison| comparison.status)
            .max()
    }

    /// The worst rank's; `None` if one has no finite error.
    pub fn error_over_noise(&self) -> Option<f64> {
        let compared = self
            .comparisons
            .iter()
            .filter(|comparison| comparison.status != Status::Inherited);
        compared
            .map(|comparison| comparison.error_over_noise)
            .try_fold(0.0, |worst: f64, ratio| Some(worst.max(ratio?)))
    }
}

/// An exact replay and many rounded ones, of which most run only when a checkpoint is in doubt.
pub struct Comparator<'m> {
    first: Replay<'m>,
    rest: Vec<Replay<'m>>,
    /// Elements in the whole trace: the more there are, the larger the largest error.
    elements: usize,
}

/// A view with what is known of its noise so far.
struct Trial {
    view: View,
    expected: Arc<Matrix>,
    measured: Measurement,
    sawtooth: Option<Sawtooth>,
}

impl<'m> Comparator<'m> {
    pub fn new(context: &ReplayContext, change: Option<&'m dyn OpOverride>) -> Self {
        let rounded = (0..MEASURING + CALIBRATING).map(|seed| ReplayVariant {
            seed: Some(seed as u64),
            change,
        });
        let variants: Vec<ReplayVariant> = [ReplayVariant { seed: None, change }]
            .into_iter()
            .chain(rounded)
            .collect();
        let (first, rest) = variants.split_at(1 + SCREENING);
        let capacity = Replay::capacity(context, 0..context.graph.nodes.len());
        Self {
            first: Replay::sharing_products(first.to_vec()),
            rest: rest
                .chunks(capacity)
                .map(|variants| Replay::new(variants.to_vec()))
                .collect(),
            elements: context.recording.elements,
        }
    }

    pub fn assess(&mut self, context: &ReplayContext, id: NodeId) -> Result<Assessment> {
        self.assess_along(context, id, None)
    }

    pub fn assess_along(
        &mut self,
        context: &ReplayContext,
        id: NodeId,
        along: Option<&mut Along>,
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

        let is_far_off =
            |comparison: &Comparison| comparison.scores.rms > RECUT * comparison.limits.rms;
        if context.graph.nodes[id].placement == Placement::Partial
            && context.ranks() > 1
            && comparisons.iter().any(is_far_off)
        {
            let views: Vec<&View> = comparisons
                .iter()
                .map(|comparison| &comparison.view)
                .collect();
            let total = self.compare(
                context,
                id,
                &first,
                View::total(context, &views).into_iter().collect(),
                is_tainted,
            )?;
            if total
                .first()
                .is_some_and(|total| total.status == Status::Ok)
            {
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
        let heads = context.graph.axis(id).filter(|axis| {
            axis.kind == AxisKind::Heads && context.graph.nodes[id].placement == Placement::Split
        });
        let estimator = NoiseEstimator {
            group: heads.map_or(GROUP, |axis| axis.unit_width),
            unit,
            is_tainted,
        };
        let screen = |view: View| {
            let expected = view.share(&first[0]);
            let parts = Vec::from_iter(first[1..].iter().map(|value| view.part(value)));
            let rounded = Vec::from_iter(parts.iter().map(|part| part.view()));
            Trial {
                measured: estimator.measure(&view.observed, &expected, None, &rounded),
                view,
                expected,
                sawtooth: None,
            }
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

/// The format in which truncation would be a finding. In f32 it never is.
fn truncatable(context: &ReplayContext) -> Dtype {
    match context.cuts_toward_zero() {
        true => Dtype::F32,
        false => context.precision.storage(),
    }
}

impl Trial {
    fn suspect_sawtooth(&self, dtype: Dtype) -> Option<Sawtooth> {
        let (observed, sigma) = (&self.view.observed, &self.measured.sigma);
        Sawtooth::suspect(observed, &self.expected, sigma, dtype)
    }

    fn conclude(self, context: &ReplayContext, limits: Scores) -> Comparison {
        let (view, expected) = (self.view, self.expected);
        let Measurement {
            sigma,
            noise,
            scores,
            ..
        } = self.measured;
        let (observed, over) = (&*view.observed, scores.over(limits));
        let truncated = truncation::bit_for_bit(observed, &expected, truncatable(context))
            .or_else(|| self.sawtooth?.evidence());
        // The test that describes the error best comes first: any large error fails the others too.
        let failed = [
            (Test::Truncation, truncated.unwrap_or(0.0)),
            (Test::Norm, over.rms),
            (Test::Bias, over.bias),
        ];
        let test = failed
            .into_iter()
            .find(|(_, ratio)| *ratio > 1.0)
            .map_or(Test::Element, |(test, _)| test);
        let ratio = over.largest().max(truncated.unwrap_or(0.0));

        let is_finite = observed.as_slice().is_some_and(simd::all_finite)
            || Zip::from(observed)
                .and(&sigma)
                .all(|x, sigma| x.is_finite() || !sigma.is_finite());
        let (status, test, error_over_noise) = if !is_finite {
            (Status::Wrong, Test::Finite, None)
        } else if !sigma.iter().any(|sigma| sigma.is_finite()) {
            (Status::Inherited, Test::Finite, None)
        } else if ratio > 1.0 {
            (Status::Wrong, test, Some(ratio))
        } else if noise.is_some_and(|noise| noise * limits.rms > CEILING) {
            (Status::Unjudged, test, Some(ratio))
        } else {
            (Status::Ok, test, Some(ratio))
        };
        let error = relative_gap(observed.view(), expected.view());
        Comparison {
            view,
            expected,
            sigma,
            scores,
            limits,
            status,
            test,
            error_over_noise,
            error,
            noise,
        }
    }
}
