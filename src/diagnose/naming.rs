//! Puts what was proved into a finding.

use anyhow::Result;

use super::bugs::Description;
use super::search::{self, Fit};
use crate::judge::{Assessment, ReplayContext};
use crate::outcome::{Evidence, Explanation, Finding};
use crate::reference::NodeId;
use crate::replay::{Recorded, Step};

pub fn name(
    finding: &mut Finding,
    description: Description,
    step: &Step,
    site: String,
    after: Option<f64>,
) {
    finding.blamed_ranks = description
        .blamed_ranks
        .iter()
        .map(|&rank| step.global_rank(rank))
        .collect();
    finding.explanation = Some(Explanation {
        mistake: description.mistake,
        site,
        error_over_noise_after: after,
        advice: description.advice.to_owned(),
    });
}

/// Several causes fit: gives each, and what would tell the closest two apart.
pub fn leave_open(
    context: &ReplayContext,
    assessment: &Assessment,
    fits: &[Fit],
    finding: &mut Finding,
) -> Result<()> {
    finding.cause = "ambiguous".to_owned();
    for Fit {
        hypothesis,
        error_over_noise,
        ..
    } in fits
    {
        let (cause, description) = (hypothesis.bug.cause(), hypothesis.describe(context));
        finding.candidates.push(cause.to_owned());
        finding
            .evidence
            .extend(hypothesis.bug.evidence(&context.step(hypothesis.sites[0])));
        finding.evidence.push(Evidence::Candidate {
            cause: cause.to_owned(),
            site: hypothesis.site(context),
            error_over_noise: *error_over_noise,
            mistake: description.mistake,
        });
    }
    let differing = search::first_difference(
        context,
        assessment,
        [&fits[0].hypothesis, &fits[1].hypothesis],
    )?;
    let is_recorded = |id: NodeId| {
        context
            .record(id)
            .is_some_and(|record| record.ranks.len() == context.ranks())
    };
    finding.evidence.push(match differing.filter(|&id| !is_recorded(id)) {
        Some(id) => Evidence::TellsApart { checkpoint: context.name(id).to_owned() },
        None => "They compute nearly the same here. To tell them apart, run with another rank count and a longer, padded batch.".into(),
    });
    Ok(())
}
