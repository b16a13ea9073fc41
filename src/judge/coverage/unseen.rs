//! Bugs that only some inputs expose. Each is put into the replay, to see whether it would have passed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::Assessment;
use crate::model::rope::Scaling;
use crate::outcome::Status;
use crate::reference::{Graph, NodeId, Op};
use crate::replay::{Call, OpOverride, Recorded, ReplayVariant, Step, Value};
use crate::support::words::figure;

/// A rotation is probed in the first block of each of this many parts of the model.
const PARTS: usize = 4;
/// Prompts are taken to be at most 2 to this power times as long.
const MOST_DOUBLINGS: u32 = 14;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Bug {
    ThetaDoubled,
    ScalingIgnored,
    FactorQuartered,
    LargeEpsilon,
    SmallEpsilon,
}

impl Bug {
    const ALL: [Self; 5] = [
        Self::ThetaDoubled,
        Self::ScalingIgnored,
        Self::FactorQuartered,
        Self::LargeEpsilon,
        Self::SmallEpsilon,
    ];

    fn words(self) -> &'static str {
        match self {
            Self::ThetaDoubled => "a rope_theta twice too large",
            Self::ScalingIgnored => "rotary frequencies that are not scaled",
            Self::FactorQuartered => "a rope_scaling factor 4 times too small",
            Self::LargeEpsilon => "a norm's epsilon 10 times too large",
            Self::SmallEpsilon => "a norm's epsilon 10 times too small",
        }
    }

    /// The operation with it, if it can have it.
    fn of(self, op: &Op) -> Option<Op> {
        let mut op = op.clone();
        match (self, &mut op) {
            (Self::LargeEpsilon, Op::RmsNorm { epsilon, .. }) => *epsilon *= 10.0,
            (Self::SmallEpsilon, Op::RmsNorm { epsilon, .. }) => *epsilon /= 10.0,
            (_, Op::Attend(attention)) => {
                let rope = attention.rope.as_mut()?;
                match (self, &mut rope.scaling) {
                    (Self::ThetaDoubled, _) => rope.theta *= 2.0,
                    (_, Scaling::None) => return None,
                    (Self::ScalingIgnored, scaling) => *scaling = Scaling::None,
                    (Self::FactorQuartered, scaling) => *scaling.factor_mut()? /= 4.0,
                    _ => return None,
                }
            }
            _ => return None,
        }
        Some(op)
    }
}

/// The operations that `bug` bears on: with it or without, and with positions this far apart.
struct Probe<'g> {
    graph: &'g Graph,
    bug: Bug,
    is_on: bool,
    spacing: f64,
}

impl OpOverride for Probe<'_> {
    fn replaces(&self, id: NodeId) -> bool {
        self.bug.of(&self.graph.nodes[id].op).is_some()
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let wrong = self.bug.of(&step.node().op).filter(|_| self.is_on);
        match wrong.as_ref().unwrap_or(&step.node().op) {
            Op::Attend(attention) => {
                let mut plan = step.plan(attention, step.visible_keys())?;
                if let Some(rotation) = &mut plan.rotation {
                    rotation.positions *= self.spacing;
                }
                Ok(step.attend(calls, &plan))
            }
            Op::RmsNorm {
                weight, epsilon, ..
            } => {
                let mut norm = step.norm(weight)?;
                norm.epsilon = *epsilon;
                Ok(step.normalise(calls, &norm))
            }
            _ => step.run(calls),
        }
    }
}

#[derive(Default)]
pub struct Unseen {
    /// What would expose each bug that was probed, or `None` once a checkpoint would have.
    remedies: BTreeMap<Bug, Option<String>>,
    probed: HashSet<(Bug, String, usize)>,
}

impl Unseen {
    pub fn observe(&mut self, context: &ReplayContext, assessment: &Assessment) -> Result<()> {
        let graph = context.graph;
        let blocks = graph
            .sections
            .iter()
            .filter_map(|section| section.block)
            .max();
        for bug in Bug::ALL
            .into_iter()
            .filter(|_| assessment.status() == Some(Status::Ok))
        {
            let mut nodes = assessment.stretch.nodes.iter().copied();
            let Some(site) = nodes.find(|&id| bug.of(&graph.nodes[id].op).is_some()) else {
                continue;
            };
            // Activations grow with depth, so the first norm of each kind is the most telling.
            let part = match (&graph.nodes[site].op, graph.section(site).block.zip(blocks)) {
                (Op::Attend(_), Some((block, last))) => PARTS * block / (last + 1),
                _ => 0,
            };
            let is_seen = self.remedies.get(&bug) == Some(&None);
            if is_seen || !self.probed.insert((bug, graph.operation(site), part)) {
                continue;
            }
            if shows(context, assessment, bug, 1.0)? {
                self.remedies.insert(bug, None);
            } else if let Entry::Vacant(entry) = self.remedies.entry(bug) {
                entry.insert(Some(remedy(context, assessment, bug, site)?));
            }
        }
        Ok(())
    }

    pub fn conclude(self) -> Vec<String> {
        let unseen = self.remedies.into_iter();
        Vec::from_iter(
            unseen.filter_map(|(bug, remedy)| Some(format!("{}, {}", bug.words(), remedy?))),
        )
    }
}

fn shows(context: &ReplayContext, assessment: &Assessment, bug: Bug, spacing: f64) -> Result<bool> {
    let (graph, sampled) = (context.graph, assessment.on_spread(context));
    let assessment = sampled.as_ref().unwrap_or(assessment);
    let probes = [true, false].map(|is_on| Probe {
        graph,
        bug,
        is_on,
        spacing,
    });
    // At the true spacing, the replay with no bug is at hand.
    let probes = &probes[..if spacing == 1.0 { 1 } else { 2 }];
    let variants = probes.iter().map(|probe| ReplayVariant {
        seed: None,
        change: Some(probe),
    });
    let values = (assessment.replay(variants.collect())).compute(context, assessment.id)?;
    Ok(assessment.comparisons.iter().any(|comparison| {
        let (view, expected) = (&comparison.view, &*comparison.expected);
        let right = values.get(1).map(|right| view.of(right));
        // The engine's own rounding comes on top of the bug.
        let change = view.of(&values[0]) - right.as_ref().unwrap_or(expected);
        !comparison.would_pass(&(change + &*view.observed))
    }))
}

fn remedy(
    context: &ReplayContext,
    assessment: &Assessment,
    bug: Bug,
    site: NodeId,
) -> Result<String> {
    let op = &context.graph.nodes[site].op;
    if let (Op::RmsNorm { epsilon, .. }, Some(Op::RmsNorm { epsilon: used, .. })) = (op, bug.of(op))
    {
        // It changes a row by half of its difference, over the mean square.
        let least = assessment
            .comparisons
            .iter()
            .filter_map(|own| own.detectable());
        let square = f64::from((used - epsilon).abs()) / 2.0 / least.fold(1.0, f64::min);
        return Ok(format!(
            "which shows at no length, but only where a norm's input has an RMS below about {}",
            figure(square.sqrt())
        ));
    }
    // Tokens that stand further apart have the distances of a longer prompt.
    let sequence = context.step(site).sequence();
    let longest = (0..sequence.ids.nrows())
        .map(|b| sequence.places(b).count())
        .max();
    let (mut hidden, mut shown) = (0, MOST_DOUBLINGS + 1);
    while hidden + 1 < shown {
        let middle = u32::midpoint(hidden, shown);
        match shows(context, assessment, bug, 2_f64.powi(middle as i32))? {
            true => shown = middle,
            false => hidden = middle,
        }
    }
    Ok(match shown > MOST_DOUBLINGS {
        true => "which needs a longer prompt".to_owned(),
        false => {
            let length = (longest.unwrap_or(1) << shown).next_power_of_two();
            format!("which would show in a prompt of about {length} tokens")
        }
    })
}
