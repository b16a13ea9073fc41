//! Tells a trace of another model, with the same shapes, from a buggy engine.

use std::path::Path;

use anyhow::{Result, bail};

use crate::judge::context::ReplayContext;
use crate::judge::recording::OTHER_MODEL;
use crate::judge::statistics::Assessment;
use crate::outcome::Status;
use crate::reference::{Matrix, Op};
use crate::support::simd;

/// This many norms and as many projections, none of which speaks for the model, mean other weights.
const ENOUGH: usize = 3;

#[derive(Default)]
pub struct ModelMismatch {
    /// Some weight has been seen to work.
    is_confirmed: bool,
    wrong_norms: usize,
    wrong_projections: usize,
}

impl ModelMismatch {
    pub fn observe(
        &mut self,
        context: &ReplayContext,
        assessment: &Assessment,
        is_explained: bool,
    ) -> Result<()> {
        let has_weight = assessment.stretch.nodes.iter().any(|&id| {
            context.graph.nodes[id].op.weight().is_some()
                || context
                    .graph
                    .module(id)
                    .is_some_and(|module| !module.weights.is_empty())
        });
        // An error below 5% comes from a lower precision than was declared, not from another model.
        let is_far = assessment
            .comparisons
            .iter()
            .all(|comparison| comparison.status == Status::Wrong && comparison.error > Some(0.05));
        self.is_confirmed |=
            has_weight && (is_explained || !is_far) && !has_only_plain_norms(context, assessment)?;
        if self.is_confirmed || !has_weight {
            return Ok(());
        }

        let name = context.name(assessment.id);
        if let Some(declared) = other_name(context).filter(|_| is_far) {
            bail!(
                "the trace says that it is of {declared}, and {name} does not match {}, so {OTHER_MODEL}",
                context.model.name
            );
        }
        match context.graph.nodes[assessment.id].op {
            Op::RmsNorm { .. } | Op::Module { .. } => self.wrong_norms += 1,
            Op::ColumnLinear { .. } => self.wrong_projections += 1,
            _ => {}
        }
        if self.wrong_norms.min(self.wrong_projections) >= ENOUGH {
            bail!(
                "no weight of {} up to {name} reproduces the trace, so {OTHER_MODEL}",
                context.model.name
            );
        }
        Ok(())
    }
}

/// Whether the stretch's only weights are norms of all 1. Every untrained model has those, so they
/// cannot speak for this one.
fn has_only_plain_norms(context: &ReplayContext, assessment: &Assessment) -> Result<bool> {
    for &id in &assessment.stretch.nodes {
        let op = &context.graph.nodes[id].op;
        let is_plain = match (op, op.weight()) {
            (Op::RmsNorm { offset, .. }, Some(name)) => {
                context.weights.get(name)?.iter().all(|x| x + offset == 1.0)
            }
            (_, weight) => weight.is_none(),
        };
        if !is_plain {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The model that the trace names, unless that may be the one given: a mirror, or a folder.
fn other_name<'a>(context: &ReplayContext<'a>) -> Option<&'a str> {
    let (declared, given) = (
        context.recording.trace.metadata.model.as_deref()?,
        context.model.name.as_str(),
    );
    let is_folder = |name: &str| name.starts_with(['/', '.', '~']) || Path::new(name).exists();
    let last_segment = |name: &str| name.rsplit('/').next().map(str::to_lowercase);
    (!is_folder(declared) && !is_folder(given) && last_segment(declared) != last_segment(given))
        .then_some(declared)
}

/// A doubt, if replay gives NaN where nothing was wrong before. Those elements are not compared.
pub fn spoilt_reference(context: &ReplayContext, assessment: &Assessment) -> Option<String> {
    let has_nan =
        |x: &Matrix| !x.as_slice().is_some_and(simd::all_finite) && x.iter().any(|x| x.is_nan());
    (assessment.comparisons.iter().any(|own| has_nan(&own.expected))).then(|| {
        format!(
            "The reference itself gives NaN at {}, so that cannot be judged: check the model's weights and scales.",
            context.name(assessment.id)
        )
    })
}
