//! Which of a mixture's experts a wrong tensor points to.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::judge::{Assessment, ReplayContext, wrong_lines};
use crate::reference::Op;
use crate::replay::Replay;

/// The most innocent experts that may be named, on average.
const CHANCE: f64 = 0.05;

#[derive(Default)]
pub struct Suspects {
    /// Those that were wrongly chosen, left out or weighed; or else those that only wrong tokens
    /// chose, if chance does not explain that.
    pub named: Vec<usize>,
    /// Those that every wrong token chose, and no right one.
    pub common: Vec<usize>,
}

pub fn suspects(context: &ReplayContext, assessment: &Assessment) -> Result<Suspects> {
    let (graph, id) = (context.graph, assessment.id);
    let is_experts = |id: &&usize| matches!(graph.nodes[**id].op, Op::Experts { .. });
    let mut mixtures = assessment.stretch.nodes.iter().filter(is_experts);
    let choice = match (graph.routed_by(id), mixtures.next(), mixtures.next()) {
        _ if graph.nodes[id].op == Op::Choose => id,
        (Some(choice), ..) => choice,
        (None, Some(&experts), None) => graph.nodes[experts].inputs[1],
        _ => return Ok(Suspects::default()),
    };
    if context.recording.shape(choice) != context.recording.shape(id) {
        return Ok(Suspects::default());
    }
    let ids = Replay::exact().resolve(context, choice)?.remove(0);
    let experts = graph.nodes[graph.nodes[choice].inputs[0]].width as f64;
    let share = graph.nodes[choice].width as f64 / experts;
    let (mut found, mut common) = (BTreeSet::new(), BTreeSet::new());
    for comparison in assessment.wrong() {
        let view = &comparison.view;
        let chosen = |i: usize| ids.rank(view.ranks[0]).row(view.rows[i]).to_vec();
        if id == choice || graph.routed_by(id).is_some() {
            let z = comparison.z(&view.observed);
            let off = z.indexed_iter();
            for (at, _) in off.filter(|&(_, &z)| comparison.is_past_peak(z)) {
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
        let by_all = wrong.iter().fold(own.clone(), |left, &i| &left & &of(&[i]));
        common.extend(by_all.iter().copied());
        // How many innocent experts chance would have every right token pass over.
        let unseen = experts * (1.0 - share).powi(right.len() as i32);
        let has_suspect = |&i: &usize| !of(&[i]).is_disjoint(&own);
        if !by_all.is_empty() && unseen * share.powi(wrong.len() as i32) < CHANCE {
            found.extend(by_all);
        } else if (is_term || unseen < CHANCE) && wrong.iter().all(has_suspect) {
            found.extend(own);
        }
    }
    Ok(Suspects {
        named: found.into_iter().collect(),
        common: common.into_iter().collect(),
    })
}
