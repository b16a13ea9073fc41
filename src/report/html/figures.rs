//! The figures of a layer-by-layer report: their scripts, and the data that those read.

use serde_json::{Value, json};

use super::Drawing;
use crate::outcome::{Checkpoint, RankResult, Report};
use crate::support::text::escape;

/// The ids that the scripts draw into.
pub const MAP: &str = "map";
pub const DEPTH: &str = "depth";
pub const CLOSEUP: &str = "closeup";

const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("draw.js"),
    include_str!("map.js"),
    include_str!("depth.js"),
    include_str!("closeup.js"),
    include_str!("keys.js"),
    include_str!("start.js"),
);

pub fn drawing(report: &Report) -> Drawing {
    let findings = report.findings.iter().map(|finding| {
        json!({
            "checkpoint": finding.checkpoint.as_deref().map(escape),
            "ranks": finding.ranks,
            "cause": escape(&finding.cause),
            "symptom": escape(&finding.symptom),
        })
    });
    Drawing {
        style: include_str!("figures.css"),
        script: SCRIPT,
        data: json!({
            "ranks": report.run.world_size,
            "checkpoints": Value::from_iter(report.checkpoints.iter().map(checkpoint)),
            "findings": Value::from_iter(findings),
            "closeup": report.closeup,
        }),
    }
}

fn checkpoint(checkpoint: &Checkpoint) -> Value {
    // A list in place of an object, since there are thousands.
    let result = |result: &RankResult| {
        let figures = [result.error_over_noise, result.error, result.noise].map(short);
        json!([
            result.rank,
            result.status,
            figures[0],
            figures[1],
            figures[2]
        ])
    };
    json!({
        "name": escape(&checkpoint.name),
        "stack": escape(&checkpoint.stack),
        "block": checkpoint.block,
        "operation": escape(&checkpoint.operation),
        "stretch": checkpoint.stretch,
        "drift": short(checkpoint.drift),
        "results": Value::from_iter(checkpoint.ranks.iter().map(result)),
    })
}

/// With four significant digits.
fn short(figure: Option<f64>) -> Option<f64> {
    format!("{:.3e}", figure?).parse().ok()
}
