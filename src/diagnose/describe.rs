//! Describes a finding that no cause explains, by the patterns that its values are tested to have.

use anyhow::Result;

use super::lookalikes;
use super::patterns::{self, Region};
use crate::judge::{Assessment, ReplayContext, Test};
use crate::outcome::{Evidence, Finding};

/// `is_thorough` searches the rest of the trace too.
pub fn describe(
    context: &ReplayContext,
    assessment: &Assessment,
    finding: &mut Finding,
    is_thorough: bool,
) -> Result<()> {
    let Some(comparison) = assessment.worst() else {
        return Ok(());
    };
    // Ids are no quantities, and have no patterns.
    if comparison.test == Test::Choice {
        return Ok(());
    }
    let (id, region) = (assessment.id, Region::new(comparison));
    let mut relation = region.simple_relation();
    if let Some((text, blamed)) = region
        .combination(context, id)?
        .filter(|(_, blamed)| relation.is_none() || !blamed.is_empty())
    {
        (relation, finding.blamed_ranks) = (Some(text), blamed);
    }
    let mut relation = relation.map(Evidence::Remark);
    if is_thorough && relation.is_none() {
        relation = lookalikes::other_tensor(context, id, &region)?
            .or_else(|| lookalikes::other_row(context, id, &region).map(Evidence::Remark));
    }
    let relation =
        relation.or_else(|| patterns::lost_precision(context, &region).map(Evidence::Remark));
    let stretch = patterns::stretch_of_buffer(context, assessment, comparison);
    finding
        .evidence
        .extend(relation.into_iter().chain(stretch.map(Evidence::Remark)));
    Ok(())
}
