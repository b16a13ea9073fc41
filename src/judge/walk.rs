//! Goes through a trace's checkpoints in the order of the forward pass.

use anyhow::Result;

use super::context::ReplayContext;
use super::sharding::Sharding;
use super::statistics::{Assessment, Comparator};
use super::tokens::{self, WrongToken};
use super::variations::other_form::{OtherForms, Sequel};
use super::variations::{bias, reorder, spared_rows};
use crate::outcome::Status;
use crate::reference::{NodeId, Op, Placement};
use crate::replay::{Along, EarlyResidual, RowBias};

pub struct Walk<'a> {
    pub context: ReplayContext<'a>,
    comparator: Comparator<'static>,
    other_forms: OtherForms,
    /// Checkpoints whose sublayer is dealt to ranks in another order, and is right.
    pub reordered: Vec<NodeId>,
}

impl<'a> Walk<'a> {
    pub fn new(context: ReplayContext<'a>) -> Self {
        Self {
            comparator: Comparator::new(&context, None),
            context,
            other_forms: OtherForms::default(),
            reordered: Vec::new(),
        }
    }

    /// `None` for a checkpoint that is set aside, or whose columns cannot be placed.
    pub fn assess(&mut self, id: NodeId, along: Option<&mut Along>) -> Result<Option<Assessment>> {
        if self.context.record(id).is_none() {
            return Ok(None);
        }
        spared_rows::settle(&mut self.context, id)?;
        let mut assessment = self.comparator.assess_along(&self.context, id, along)?;
        if let Some(sharding) = bias::shown_by(&self.context, &assessment)? {
            self.context.sharding = sharding;
            // What the comparator holds was replayed with the bias elsewhere.
            self.comparator = Comparator::new(&self.context, None);
            assessment = self.comparator.assess(&self.context, id)?;
        }
        if assessment.status() == Some(Status::Wrong) && self.adopt_variation(&assessment)? {
            self.comparator = Comparator::new(&self.context, None);
            assessment = self.comparator.assess(&self.context, id)?;
        }
        if assessment
            .comparisons
            .iter()
            .any(|comparison| comparison.view.summed)
        {
            self.reordered.push(id);
        }
        Ok(Some(assessment))
    }

    /// Sets a wrong checkpoint aside if the engine only keeps it in another form. One that affects
    /// nothing is taken for such, unless it `is_known_bug`.
    pub fn set_aside(
        &mut self,
        wrong: &Assessment,
        is_known_bug: impl FnOnce(&ReplayContext) -> Result<bool>,
    ) -> Result<bool> {
        let ids = match self.other_forms.sequel(&self.context, wrong)? {
            Sequel::OtherForm(ids) => ids,
            Sequel::Unaffected if !is_known_bug(&self.context)? => [wrong.id].into(),
            Sequel::Unaffected | Sequel::Unknown => return Ok(false),
        };
        self.context.set_aside(ids);
        // What it holds of a checkpoint that is recorded in part has the engine's values in it.
        self.comparator = Comparator::new(&self.context, None);
        Ok(true)
    }

    /// Tries to explain a wrong checkpoint by another correct way to shard its sublayer.
    fn adopt_variation(&mut self, assessment: &Assessment) -> Result<bool> {
        let (id, mut varied) = (assessment.id, self.context.sharding.clone());
        let section = self.context.graph.nodes[id].section;
        if let Some(layout) = reorder::match_units(&self.context, id)? {
            varied.layouts[section] = layout;
            let is_right = self.try_sharding(varied, id, id)?;
            self.reordered.extend(is_right.then_some(id));
            Ok(is_right)
        } else if let Some(early) = early_residual(&self.context, assessment) {
            let (add, with_it) = (
                early.add,
                early.holder.map_or(RowBias::Shared, RowBias::OnRank),
            );
            if varied.early_residuals.insert(section, early).is_some() {
                return Ok(false);
            }
            // A kernel that adds the residual early may add the bias with it.
            let both = bias::can_hold(&self.context, id).then(|| Sharding {
                early_residuals: varied.early_residuals.clone(),
                ..bias::placed(&self.context, id, with_it)
            });
            for varied in [varied].into_iter().chain(both) {
                if self.try_sharding(varied, id, add)? {
                    return Ok(true);
                }
            }
            Ok(false)
        } else {
            Ok(false)
        }
    }

    /// Keeps a sharding if all is right with it from `first` up to the next checkpoint, from
    /// `undone` on, that is not split: a variation is no bug only if what follows undoes it.
    fn try_sharding(&mut self, varied: Sharding, first: NodeId, undone: NodeId) -> Result<bool> {
        let context = &mut self.context;
        let is_witness = |&id: &NodeId| {
            context.graph.nodes[id].placement != Placement::Split && context.record(id).is_some()
        };
        let Some(witness) = (undone..context.graph.nodes.len()).find(is_witness) else {
            return Ok(false);
        };
        let usual = std::mem::replace(&mut context.sharding, varied);
        let mut comparator = Comparator::new(context, None);
        for id in first..=witness {
            if context.record(id).is_some()
                && comparator.assess(context, id)?.status() != Some(Status::Ok)
            {
                context.sharding = usual;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The first checkpoint whose values are wrong.
    pub fn first_wrong(self) -> Result<Option<NodeId>> {
        self.first_wrong_up_to(NodeId::MAX)
    }

    pub fn passes_through(self, last: NodeId) -> Result<bool> {
        Ok(self.first_wrong_up_to(last)?.is_none())
    }

    fn first_wrong_up_to(mut self, last: NodeId) -> Result<Option<NodeId>> {
        for (id, _) in (self.context.recording.records()).take_while(|&(id, _)| id <= last) {
            if let Some(assessment) = self.assess(id, None)?
                && assessment.status() == Some(Status::Wrong)
                && !self.set_aside(&assessment, |_| Ok(false))?
            {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    pub fn wrong_tokens(&mut self) -> Result<Vec<WrongToken>> {
        tokens::check(&self.context, &mut self.comparator)
    }
}

/// The early residual that would explain a wrong checkpoint, if any could.
fn early_residual(context: &ReplayContext, assessment: &Assessment) -> Option<EarlyResidual> {
    let wrong = Vec::from_iter(assessment.wrong());
    let holder = match (&context.graph.nodes[assessment.id].op, &wrong[..]) {
        (Op::RowLinear { .. }, [only]) => Some(only.view.ranks[0]),
        _ => None,
    };
    EarlyResidual::at(context.graph, assessment.id, holder)
}
