//! Finds what an engine quantises, and in which of the correct ways.
//!
//! A way is taken for the engine's if its exact replay is clearly the closest at a few checkpoints
//! from all over the model. So one wrong site does not decide, and wider noise gains a way nothing.

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, Comparator, View, relative_gap};
use crate::outcome::Status;
use crate::quantisation::{
    Activations, Cache, Manner, Quantiser, Requantisation, RotationRounding, Scheme,
};
use crate::reference::{Matrix, NodeId, Op};
use crate::replay::{Recorded, Replay, Step, Value};
use crate::support::dtype::Dtype;

const PROBES: usize = 4;
/// Values that cross a boundary can be rare, so these are more.
const PROBES_OF_DIGITS: usize = 12;
/// An engine with more digits shows about half of their mean effect, and one without shows none.
const LEAST_REALISED: f64 = 0.15;
/// Few values of a short run are near a boundary, so a share between the two shows neither.
const MOST_UNREALISED: f64 = 0.05;
/// A way must leave at most this share of the error to replace the usual one.
pub(super) const CLOSER: f64 = 0.9;
/// And this share, to be taken up at a wrong checkpoint or without having been declared.
pub(super) const MUCH_CLOSER: f64 = 0.5;

/// One respect in which engines differ. They are settled in this order.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aspect {
    Activations,
    Requantisation,
    NoActivations,
    Cache,
    Rotation,
    NoCache,
}

impl Aspect {
    const ALL: [Self; 6] = [
        Self::Activations,
        Self::Requantisation,
        Self::NoActivations,
        Self::Cache,
        Self::Rotation,
        Self::NoCache,
    ];

    pub(super) fn bears_on(self, step: &Step) -> bool {
        match self {
            // An optional quantiser is settled row by row.
            Self::Activations | Self::NoActivations => {
                step.quantises_activations() && !step.may_spare_input()
            }
            Self::Requantisation => {
                step.node().op.is_linear()
                    && step
                        .factors()
                        .iter()
                        .flatten()
                        .any(|x| x.fused_scale.is_some())
            }
            Self::Rotation => matches!(step.node().op, Op::Attend(_)),
            Self::Cache | Self::NoCache => step.attends(),
        }
    }

    /// The other schemes that differ from this one in it alone, the likeliest first.
    fn variants(self, scheme: Scheme, dtype: Dtype) -> Vec<Scheme> {
        let with_activations = |activations| Scheme {
            activations,
            ..scheme
        };
        let with_cache = |cache| Scheme { cache, ..scheme };
        let mut all = match (self, scheme.activations, scheme.cache) {
            (Self::Activations, Some(stated), _) => {
                use Manner::{AsStated, ByTensor, ByToken, Narrow, PowerOfTwo, SharedScale};
                let manners = [
                    AsStated,
                    SharedScale,
                    ByToken,
                    ByTensor,
                    PowerOfTwo,
                    Narrow(dtype),
                ];
                manners
                    .map(|manner| with_activations(Some(Activations { manner, ..stated })))
                    .into()
            }
            (Self::Requantisation, ..) => {
                let ways = [None].into_iter().chain(Requantisation::ALL.map(Some));
                ways.map(|requantisation| Scheme {
                    requantisation,
                    ..scheme
                })
                .collect()
            }
            (Self::NoActivations, ..) => vec![with_activations(None)],
            (Self::Cache, _, Some(cache)) => caches(cache).map(Some).map(with_cache).collect(),
            (Self::Rotation, _, Some(cache)) if dtype != Dtype::F32 => {
                let ways = [
                    (true, false, false),
                    (true, true, false),
                    (false, false, false),
                    (true, false, true),
                ];
                let rounded = |(tables, products, toward_zero)| Cache {
                    rotation: Some(RotationRounding {
                        tables,
                        products,
                        toward_zero,
                    }),
                    ..cache
                };
                ways.map(|way| with_cache(Some(rounded(way)))).into()
            }
            (Self::NoCache, ..) => vec![with_cache(None)],
            _ => Vec::new(),
        };
        all.retain(|other| *other != scheme);
        all
    }
}

/// Each way to use a cache of these formats.
pub(super) fn caches(cache: Cache) -> impl Iterator<Item = Cache> {
    let is_ggml = [cache.keys, cache.values]
        .iter()
        .flatten()
        .any(Quantiser::is_ggml);
    (0..8).map(move |bits| {
        let [queries, second, third] = [1, 2, 4].map(|bit| bits & bit != 0);
        let cut = |quantiser| Quantiser {
            toward_zero: second,
            ..quantiser
        };
        match is_ggml {
            true => Cache {
                queries,
                hadamard: second,
                interleaved: third,
                ..cache
            },
            false => Cache {
                keys: cache.keys.map(cut),
                values: cache.values.map(cut),
                queries,
                spares_prompt: third,
                ..cache
            },
        }
    })
}

pub(super) fn probes(context: &ReplayContext, bears_on: impl Fn(&Step) -> bool) -> Vec<NodeId> {
    spread_probes(context, PROBES, bears_on)
}

/// Some checkpoints with such an operation on their stretch: those with the shortest, all over
/// the model.
fn spread_probes(
    context: &ReplayContext,
    most: usize,
    bears_on: impl Fn(&Step) -> bool,
) -> Vec<NodeId> {
    let of_record = |(id, _)| {
        let nodes = context.record(id).map(|_| context.stretch(id).nodes)?;
        nodes
            .iter()
            .any(|&x| bears_on(&context.step(x)))
            .then_some((id, nodes.len()))
    };
    let mut all = Vec::from_iter(context.recording.records().filter_map(of_record));
    let shortest = all.iter().map(|&(_, length)| length).min().unwrap_or(0);
    all.retain(|&(_, length)| length <= 3 * shortest);
    let count = all.len().min(most);
    (0..count).map(|i| all[i * all.len() / count].0).collect()
}

/// The logarithm of the worst view's relative error.
pub(super) fn error<'v>(views: impl IntoIterator<Item = &'v View>, exact: &Value) -> f64 {
    let gaps =
        (views.into_iter()).map(|view| relative_gap(view.observed.view(), view.of(exact).view()));
    // Below f32's own error nothing is closer, and a NaN is as far as any large error.
    (gaps.fold(1e-6, |worst: f64, gap| {
        worst.max(gap.unwrap_or(1.0).min(1.0))
    }))
    .ln()
}

/// That of the exact replay at each checkpoint.
pub(super) fn errors(context: &ReplayContext, ids: &[NodeId]) -> Result<Vec<f64>> {
    let at = |&id: &NodeId| {
        let exact = Replay::exact().compute(context, id)?.remove(0);
        let views = View::all(context, id, &context.recording.shards(id)?, &exact);
        Ok(error(&views, &exact))
    };
    ids.iter().map(at).collect()
}

/// The closest of some schemes, with the share of the context's error that it leaves.
pub(super) fn closest(
    context: &ReplayContext,
    schemes: Vec<Scheme>,
    ids: &[NodeId],
) -> Result<Option<(Scheme, f64)>> {
    if schemes.is_empty() || ids.is_empty() {
        return Ok(None);
    }
    closest_by(context, schemes, |context| {
        Ok(errors(context, ids)?.iter().sum::<f64>() / ids.len() as f64)
    })
}

pub(super) fn closest_by(
    context: &ReplayContext,
    schemes: Vec<Scheme>,
    error: impl Fn(&ReplayContext) -> Result<f64>,
) -> Result<Option<(Scheme, f64)>> {
    let (before, mut best) = (error(context)?, None::<(Scheme, f64)>);
    for scheme in schemes {
        let share = (error(&context.quantising(scheme))? - before).exp();
        if best.is_none_or(|(_, least)| share < 0.99 * least) {
            best = Some((scheme, share));
        }
    }
    Ok(best)
}

pub(super) fn count_wrong(context: &ReplayContext, ids: &[NodeId]) -> Result<usize> {
    let mut count = 0;
    for &id in ids {
        let status = Comparator::new(context, None).assess(context, id)?.status();
        count += usize::from(status == Some(Status::Wrong));
    }
    Ok(count)
}

/// A closer way may have less noise too, and must not fail where the other passes.
fn is_no_worse(context: &ReplayContext, scheme: Scheme, ids: &[NodeId]) -> Result<bool> {
    let wrong = count_wrong(&context.quantising(scheme), ids)?;
    Ok(wrong == 0 || wrong <= count_wrong(context, ids)?)
}

/// The variant of the context's scheme that the engine uses.
pub fn settle(context: &ReplayContext) -> Result<Scheme> {
    let mut scheme = context.scheme;
    if scheme.is_empty() && !context.model.weights.is_quantised() {
        return Ok(scheme);
    }
    for aspect in Aspect::ALL {
        let current = context.quantising(scheme);
        let variants = aspect.variants(scheme, context.precision.storage());
        let ids = probes(&current, |step| {
            !variants.is_empty() && aspect.bears_on(step)
        });
        if let Some((other, share)) = closest(&current, variants, &ids)?
            && share < CLOSER
            && is_no_worse(&current, other, &ids)?
        {
            scheme = other;
        }
    }
    Ok(scheme)
}

/// A variant under which a wrong checkpoint is right. Two may agree at all of the probes.
pub fn refine(context: &ReplayContext, wrong: &Assessment) -> Result<Option<Scheme>> {
    for aspect in Aspect::ALL {
        let variants = aspect.variants(context.scheme, context.precision.storage());
        if wrong
            .stretch
            .nodes
            .iter()
            .any(|&id| aspect.bears_on(&context.step(id)))
            && let Some((other, share)) = closest(context, variants, &[wrong.id])?
            && share < MUCH_CLOSER
            && count_wrong(&context.quantising(other), &[wrong.id])? == 0
            && is_no_worse(
                context,
                other,
                &probes(context, |step| aspect.bears_on(step)),
            )?
        {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

/// That adds noise, so the values must speak for it. An engine with more digits than it records
/// sometimes crosses the boundary that is nearest, and one without them never does. Another
/// quantiser looks alike, so those are tried first. It comes with a doubt if the values say little.
pub fn with_more_digits(
    context: &ReplayContext,
    wrong: &Assessment,
) -> Result<Option<(Scheme, Option<String>)>> {
    let is_sharp = |step: &Step| (0..step.node().inputs.len()).any(|i| step.takes_as_recorded(i));
    if !(wrong.stretch.nodes.iter()).any(|&id| is_sharp(&context.step(id))) {
        return Ok(None);
    }
    let other = Scheme {
        has_more_digits: true,
        ..context.scheme
    };
    let mut ids = spread_probes(context, PROBES_OF_DIGITS, is_sharp);
    ids.extend((!ids.contains(&wrong.id)).then_some(wrong.id));
    let with = context.quantising(other);
    let share = realised(context, &with, &ids)?;
    let doubt = (share <= LEAST_REALISED).then(|| format!(
        "{} is right only if the engine quantises more digits than it records, and too few values tell: use a longer prompt.",
        context.name(wrong.id)
    ));
    let fits = share > MOST_UNREALISED && count_wrong(&with, &[wrong.id])? == 0;
    Ok(fits.then_some((other, doubt)))
}

/// The share that the engine shows of the change from one exact replay to another: the slope of
/// its error against that change.
fn realised(from: &ReplayContext, to: &ReplayContext, ids: &[NodeId]) -> Result<f64> {
    let (mut along, mut total) = (0.0, 0.0);
    for &id in ids {
        let before = Replay::exact().compute(from, id)?.remove(0);
        let after = Replay::exact().compute(to, id)?.remove(0);
        for view in View::all(from, id, &from.recording.shards(id)?, &before) {
            let expected = view.of(&before);
            let (error, change) = (&*view.observed - &expected, view.of(&after) - &expected);
            let dot = |a: &Matrix, b: &Matrix| {
                f64::from((a * b).sum()) / f64::from((&expected * &expected).sum())
            };
            // A bug elsewhere must not outweigh the other probes.
            let weight = (dot(&error, &error) + dot(&change, &change)).recip();
            if weight.is_finite() {
                along += weight * dot(&error, &change);
                total += weight * dot(&change, &change);
            }
        }
    }
    Ok(along / total)
}

/// The relative distance that the scheme puts between exact replays of a checkpoint.
pub fn effect(context: &ReplayContext, id: NodeId, view: &View) -> Result<f64> {
    let exact =
        |context: &ReplayContext| anyhow::Ok(view.of(&Replay::exact().compute(context, id)?[0]));
    let (with, without) = (
        exact(context)?,
        exact(&context.quantising(Scheme::default()))?,
    );
    Ok(relative_gap(with.view(), without.view()).unwrap_or(0.0))
}
