//! Another tensor of the checkpoint in a weight's place.

use std::collections::BTreeMap;

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, boxed};
use super::weights::multiply;
use crate::diagnose::clues::Clues;
use crate::outcome::Evidence;
use crate::reference::{Graph, NodeId, Op};
use crate::replay::{Call, Step, Value};

/// Longer stretches have too many weights to try in each other's place.
const LONGEST_STRETCH: usize = 32;

/// One weight, two that are exchanged, all of a sublayer's or all on the stretch. The nearest come first.
pub fn seeds(clues: &Clues) -> Bugs {
    let (context, stretch) = (clues.context, &clues.assessment.stretch.nodes);
    let (graph, nodes) = (context.graph, &context.graph.nodes);
    let shape = |id: NodeId| context.weights.shape(nodes.get(id)?.op.weight()?).ok();
    let borrows = |&id: &NodeId| shape(id).is_some() && !matches!(nodes[id].op, Op::Embed { .. });
    let is_norm = |id: NodeId| matches!(nodes[id].op, Op::RmsNorm { .. });
    let all = Vec::from_iter(stretch.iter().copied().filter(borrows));
    let mut loans = Vec::new();
    for &id in all.iter().filter(|_| stretch.len() <= LONGEST_STRETCH) {
        let sublayer = Vec::from_iter(graph.siblings(id).filter(|own| all.contains(own)));
        let is_other = |&lender: &NodeId| {
            shape(lender) == shape(id) && nodes[lender].op.weight() != nodes[id].op.weight()
        };
        for lender in (0..nodes.len()).filter(is_other) {
            let is_counterpart = nodes[lender].role == nodes[id].role;
            let is_near = match matches!(nodes[lender].op, Op::Embed { .. }) {
                true => id >= graph.head(),
                false => is_norm(id) || nodes[lender].section == nodes[id].section,
            };
            if is_counterpart || is_near {
                loans.push(BTreeMap::from([(id, lender)]));
            }
            if is_near && id < lender && all.contains(&lender) {
                loans.push(BTreeMap::from([(id, lender), (lender, id)]));
            }
            for group in [&sublayer, &all]
                .into_iter()
                .filter(|group| group.len() > 1 && group[0] == id)
            {
                let loan = BTreeMap::from_iter(group.iter().map(|&own| (own, own - id + lender)));
                let is_alike = |(&own, &lender): (&NodeId, &NodeId)| {
                    shape(own) == shape(lender) && nodes[own].role == nodes[lender].role
                };
                if loan.iter().all(is_alike) && loans.last() != Some(&loan) {
                    loans.push(loan);
                }
            }
        }
    }
    boxed(loans.into_iter().map(|lenders| {
        let apart = lenders
            .iter()
            .map(|(&id, &lender)| nodes[id].section.abs_diff(nodes[lender].section));
        Borrowed {
            remoteness: apart.max().unwrap_or(0) / 4,
            lenders,
        }
    }))
}

struct Borrowed {
    lenders: BTreeMap<NodeId, NodeId>,
    remoteness: usize,
}

impl Borrowed {
    fn lender(&self, step: &Step) -> NodeId {
        self.lenders.get(&step.id).copied().unwrap_or(step.id)
    }

    fn name(&self, graph: &Graph, id: NodeId) -> String {
        match graph.nodes[id].op.weight() {
            Some(weight) if self.lenders.len() <= 2 => weight.to_owned(),
            _ => format!("the weights of {}", graph.section(id).name),
        }
    }
}

impl Bug for Borrowed {
    fn cause(&self) -> &'static str {
        "wrong-weight"
    }

    fn applies(&self, step: &Step) -> bool {
        self.lenders.contains_key(&step.id)
    }

    fn suits(&self, _: &Graph, sites: &[NodeId]) -> bool {
        self.lenders.keys().eq(sites)
    }

    fn is_in_loading(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let id = self.lender(step);
        let lender = Step { id, ..*step };
        if let Op::RmsNorm { .. } = step.node().op {
            return Ok(step.normalise(calls, &step.norm(lender.weight()?)?));
        }
        let products = multiply(step, calls, &*step.weights.get(lender.weight()?)?);
        // A whole layer comes with its bias.
        let is_whole = self.lenders.len() > 1 && lender.node().role == step.node().role;
        if is_whole { &lender } else { step }.add_bias(calls, products)
    }

    fn rarity(&self) -> usize {
        self.remoteness
    }

    fn describe(&self, step: &Step) -> Description {
        let [used, right] = [self.lender(step), step.id].map(|id| self.name(step.graph, id));
        let is_exchange = self.lenders.get(&self.lender(step)) == Some(&step.id);
        Description::of_engine(
            step,
            format!(
                "has {used} in place of {right}{}",
                if is_exchange { ", and the reverse" } else { "" }
            ),
            "Check how the loader maps the checkpoint's names and layer numbers to parameters, and which of them it ties.",
        )
    }

    fn evidence(&self, step: &Step) -> Option<Evidence> {
        let lender = self.lender(step);
        Some(Evidence::OtherWeights {
            lender: step.graph.nodes[lender].name().to_owned(),
            used: self.name(step.graph, lender),
            right: self.name(step.graph, step.id),
        })
    }
}
