//! Tells quantisation that replay does not have from a bug: it is at every operation of a kind.

use std::collections::HashSet;

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::findings::UNEXPLAINED;
use crate::judge::statistics::Assessment;
use crate::judge::variations::quantisation;
use crate::outcome::{Report, Status};
use crate::reference::{NodeId, Op};
use crate::replay::Recorded;
use crate::support::words::percent;

/// Fewer products than this make no pattern.
const ENOUGH: usize = 4;
/// The most operations between two modules' outputs. On a longer stretch, many bugs look alike.
const SHORT_STRETCH: usize = 3;
/// The relative errors of products with 8-bit and with 2-bit weights. TF32's is less.
const QUANTISED: [f64; 2] = [0.003, 0.5];
/// The RMS of z that the roughest correct engine stays below.
const ROUGHEST: f64 = 0.85;
/// An error that a scale makes up more of than this is none of quantisation's.
const MOST_BIAS: f64 = 0.7;
/// Another variant of a quantiser is at most this many times as far off as having none.
const VARIANTS: f64 = 3.0;
/// An error this many times the typical one is a finding all the same.
const OUTLIER: f64 = 10.0;

#[derive(Default)]
pub struct Unreplayed {
    /// Products with a weight, on their own.
    products: Vec<Site>,
    /// Stretches with the cache on them, and the others on which replay quantises.
    replayed: [Vec<Site>; 2],
    /// Longer stretches with a product on them.
    longer: Vec<Site>,
    /// Whether each other checkpoint is wrong.
    others: Vec<bool>,
}

struct Site {
    name: String,
    /// Its relative error.
    error: f64,
    /// It is off as quantisation would make it, on every rank.
    is_off: bool,
}

impl Unreplayed {
    pub fn observe(&mut self, context: &ReplayContext, assessment: &Assessment) -> Result<()> {
        let (nodes, comparisons) = (&assessment.stretch.nodes, &assessment.comparisons);
        let has = |is: &dyn Fn(NodeId) -> bool| nodes.iter().any(|&id| is(id));
        let error = (comparisons.iter()).fold(0.0, |worst: f64, x| {
            worst.max(x.error.unwrap_or(f64::INFINITY))
        });
        let is_rough = comparisons.iter().all(|x| {
            x.scores.rms > ROUGHEST
                && x.error
                    .is_some_and(|error| x.scores.bias.abs() < MOST_BIAS * error)
        });
        let site = |is_off: bool| Site {
            name: context.name(assessment.id).to_owned(),
            error,
            is_off: is_rough && is_off && error < QUANTISED[1],
        };
        let is_product = |id: NodeId| {
            let op = &context.graph.nodes[id].op;
            op.is_linear() || matches!(op, Op::Embed { .. } | Op::Experts { .. })
        };
        let has_cache = has(&|id| context.step(id).cache().is_some());
        let is_alone = nodes.len() <= SHORT_STRETCH && !has(&|id| context.step(id).attends());
        let has_experts = has(&|id| matches!(context.graph.nodes[id].op, Op::Experts { .. }));
        let quantises = has(&|id| context.step(id).quantises_activations());
        if !is_alone && has(&is_product) {
            self.longer.push(site(false));
        }
        if is_alone && has(&is_product) && !(has_experts && quantises) {
            let is_spread = is_rough
                && comparisons
                    .iter()
                    .all(|x| x.share_of_rows_above(ROUGHEST) > 0.5);
            self.products.push(site(error > QUANTISED[0] && is_spread));
        } else if has_cache || quantises {
            let is_off = match comparisons.first().filter(|_| is_rough) {
                Some(first) => {
                    error < VARIANTS * quantisation::effect(context, assessment.id, &first.view)?
                }
                None => false,
            };
            self.replayed[usize::from(!has_cache)].push(site(is_off));
        } else {
            self.others.push(assessment.status() == Some(Status::Wrong));
        }
        Ok(())
    }

    /// Makes such findings into a doubt.
    pub fn conclude(self, report: &mut Report) {
        // Then the whole run is coarser than it was taken for, or of another model.
        if 4 * self.others.iter().filter(|&&is_wrong| is_wrong).count() > self.others.len() {
            return;
        }
        let [attention, rest] = &self.replayed;
        let kinds = [
            (
                &self.products,
                ENOUGH,
                "matrix products",
                "as quantised weights would make them. Give the checkpoint or the GGUF that the engine ran as --model, and its --activations. A narrow accumulator, or a quantiser that difftest lacks, looks alike",
            ),
            (
                attention,
                1,
                "checkpoints after attention",
                "as the cache's format would make them in a variant that difftest lacks. Check --kv-cache, or run with a cache that is not quantised",
            ),
            (
                rest,
                1,
                "stretches with quantised activations",
                "as a variant that difftest lacks would make them. Check --activations, or record more checkpoints",
            ),
        ];
        for (sites, enough, what, remedy) in kinds {
            let mut errors = Vec::from_iter(
                sites
                    .iter()
                    .filter(|site| site.is_off)
                    .map(|site| site.error),
            );
            errors.sort_by(f64::total_cmp);
            if errors.len() < enough || 2 * errors.len() <= sites.len() {
                continue;
            }
            let typical = errors[errors.len() / 2];
            let longer = self
                .longer
                .iter()
                .filter(|_| std::ptr::eq(sites, &self.products));
            let alike = (sites.iter().chain(longer))
                .filter(|site| site.error < QUANTISED[1].min(OUTLIER * typical));
            if withdraw(report, &alike.map(|site| &*site.name).collect()) {
                report.doubts.push(format!(
                    "{} of the {} {what} are off by about {}, {remedy}.",
                    errors.len(),
                    sites.len(),
                    percent(typical)
                ));
            }
        }
    }
}

/// Takes back the unexplained findings at these checkpoints, and tells whether there were any.
fn withdraw(report: &mut Report, names: &HashSet<&str>) -> bool {
    let withdrawn = report.findings.extract_if(.., |finding| {
        finding.cause == UNEXPLAINED
            && finding
                .checkpoint
                .as_deref()
                .is_some_and(|name| names.contains(name))
    });
    let withdrawn =
        HashSet::<String>::from_iter(withdrawn.filter_map(|finding| finding.checkpoint));
    report
        .closeup
        .take_if(|closeup| withdrawn.contains(&closeup.checkpoint));
    let checkpoints = report
        .checkpoints
        .iter_mut()
        .filter(|x| withdrawn.contains(&x.name));
    for rank in checkpoints.flat_map(|checkpoint| &mut checkpoint.ranks) {
        rank.status = rank.status.min(Status::Unjudged);
    }
    !withdrawn.is_empty()
}
