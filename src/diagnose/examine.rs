//! Judges a trace, with diagnosis beside the judge.

use std::collections::HashSet;

use anyhow::Result;

use super::explain::explainer;
use super::overview;
use crate::judge::{self, Options, ReplayContext, Suspect};
use crate::model::Model;
use crate::outcome::{Finding, Report};
use crate::trace::Trace;

/// Judges a trace and explains what is wrong with it. `progress` is told how many operations are
/// done, of how many.
pub fn examine(
    model: &Model,
    trace: &Trace,
    options: &Options,
    watch: &mut Watch,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Report> {
    let mut explain = explainer(options.effort);
    let mut products: Option<HashSet<String>> = None;
    let mut explain = |context: &ReplayContext, suspect: Suspect, finding: &mut Finding| {
        products.get_or_insert_with(|| overview::products(context));
        let is_finding = !matches!(suspect, Suspect::Harmless(_));
        explain(context, suspect, finding)?;
        if is_finding {
            watch(context, finding)
        } else {
            Ok(())
        }
    };
    let mut report = judge::judge(model, trace, options, &mut explain, progress)?;
    let overview = products.and_then(|products| overview::coarse_products(&report, &products));
    if let Some((overview, first)) = overview.zip(report.findings.first_mut()) {
        first.evidence.insert(0, overview.into());
    }
    if let Some((closeup, first)) = report.closeup.as_mut().zip(report.findings.first_mut()) {
        closeup.keys = first.keys.take();
    }
    Ok(report)
}

/// Is shown each explained finding, while the tensors that it rests on are at hand.
pub type Watch<'w> = dyn FnMut(&ReplayContext, &Finding) -> Result<()> + 'w;
