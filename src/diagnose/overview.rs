//! What the findings say together that none says alone: that every matrix product is off.

use std::collections::HashSet;

use crate::judge::{ReplayContext, UNEXPLAINED};
use crate::outcome::{Checkpoint, Report, Status};
use crate::reference::NodeId;
use crate::support::dtype::Precision;
use crate::support::words::percent;

/// Fewer checkpoints than this make no pattern.
const ENOUGH: usize = 4;
/// The relative error of a product in TF32, at most.
const TF32_ERROR: f64 = 0.003;
/// The relative error of a product with 4-bit weights, at most.
const QUANTISED_ERROR: f64 = 0.3;

/// The most operations between two modules' outputs.
const SHORT_STRETCH: usize = 3;

/// Whether any of the operations is a product with a weight matrix.
pub fn has_product(context: &ReplayContext, nodes: &[NodeId]) -> bool {
    nodes
        .iter()
        .any(|&id| context.graph.nodes[id].op.is_linear())
}

/// The checkpoints that have such a product on their stretch.
pub fn products(context: &ReplayContext) -> HashSet<String> {
    let records = context
        .recording
        .records()
        .filter(|&(id, _)| has_product(context, &context.stretch(id).nodes));
    records.map(|(_, record)| record.name.clone()).collect()
}

/// Says so if the run looks coarser than it was declared to be, or another model's.
pub fn coarse_products(report: &Report, products: &HashSet<String>) -> Option<String> {
    let all: Vec<&Checkpoint> = report
        .checkpoints
        .iter()
        .filter(|checkpoint| products.contains(&checkpoint.name))
        .collect();
    let error = |checkpoint: &&Checkpoint| {
        checkpoint
            .ranks
            .iter()
            .filter(|rank| rank.status == Status::Wrong)
            .filter_map(|rank| rank.error)
            .reduce(f64::max)
    };
    let mut errors: Vec<f64> = all.iter().filter_map(error).collect();
    errors.sort_by(f64::total_cmp);
    let typical = *errors.get(errors.len() / 2)?;
    let is_pattern = errors.len() >= ENOUGH
        && 2 * errors.len() > all.len()
        && report.findings.first()?.cause == UNEXPLAINED;
    let advice = match report.run.dtype == Precision::F32 && typical <= TF32_ERROR {
        true => " If the run used TF32 or a 16-bit format, say so with --dtype tf32, f16 or bf16.",
        false => "",
    };
    // Over a long stretch, many other bugs leave an error of this size too.
    let is_telling = typical <= TF32_ERROR
        || all
            .iter()
            .all(|checkpoint| checkpoint.stretch <= SHORT_STRETCH);
    if is_pattern && errors.len() == report.checkpoints.len() && errors[0] > QUANTISED_ERROR {
        return Some("Every checkpoint is far off, from the first on: check that --model is the one that the trace was made with.".to_owned());
    }
    (is_pattern && is_telling && typical <= QUANTISED_ERROR).then(|| {
        format!(
            "{} of the {} checkpoints after a matrix product are off, by about {}.{advice}",
            errors.len(),
            all.len(),
            percent(typical)
        )
    })
}
