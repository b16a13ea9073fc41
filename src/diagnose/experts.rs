//! Which of a mixture's experts a wrong tensor points to.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::judge::{Assessment, ReplayContext, wrong_lines};
use crate::reference::Op;
use crate::replay::Replay;

/// Those that were wrongly chosen, left out or weighed; or else those that only wrong tokens chose.
pub fn suspects(context: &ReplayContext, assessment: &Assessment) -> Result<Vec<usize>> {
    let (graph, id) = (context.graph, assessment.id);
    let is_experts = |id: &&usize| matches!(graph.nodes[**id].op, Op::Experts { .. });
    let mut mixtures = assessment.stretch.nodes.iter().filter(is_experts);
    let choice = match (graph.routed_by(id), mixtures.next(), mixtures.next()) {
        _ if graph.nodes[id].op == Op::Choose => id,
        (Some(choice), ..) => choice,
        (None, Some(&experts), None) => graph.nodes[experts].inputs[1],
        _ => return Ok(Vec::new()),
    };
    if context.recording.shape(choice) != context.recording.shape(id) {
        return Ok(Vec::new());
    }
    let ids = Replay::exact().resolve(context, choice)?.remove(0);
    let mut found = BTreeSet::new();
    for comparison in assessment.wrong() {
        let view = &comparison.view;
        let chosen = |i: usize| ids.rank(view.ranks[0]).row(view.rows[i]).to_vec();
        if id == choice || graph.routed_by(id).is_some() {
            let z = comparison.z(&view.observed);
            let off = z.indexed_iter();
            for (at, _) in off.filter(|(_, z)| f64::from(z.abs()) > comparison.limits.peak) {
                found.insert(chosen(at.0)[at.1] as usize);
                found.extend((id == choice).then(|| comparison.expected[at] as usize));
            }
            continue;
        }
        let (wrong, _) = wrong_lines(comparison, 1);
        let right = Vec::from_iter((0..view.rows.len()).filter(|i| !wrong.contains(i)));
        let of = |rows: &[usize]| {
            BTreeSet::from_iter(rows.iter().flat_map(|&i| chosen(i)).map(|id| id as usize))
        };
        let mut own = &of(&wrong) - &of(&right);
        let is_term = matches!(graph.nodes[id].op, Op::Experts { .. });
        if is_term && !context.layout(id).replicated {
            own.retain(|expert| context.layout(id).columns[view.ranks[0]].contains(expert));
        }
        // Where every token is wrong, or one is so with no suspect, something else may be at fault.
        let has_suspect = |&i: &usize| !of(&[i]).is_disjoint(&own);
        if (is_term || !right.is_empty()) && wrong.iter().all(has_suspect) {
            found.extend(own);
        }
    }
    Ok(found.into_iter().collect())
}
