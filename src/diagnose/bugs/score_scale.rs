//! Attention's scores, scaled by another factor than the model's.

use std::sync::Arc;

use anyhow::Result;
use ndarray::{Array1, Axis};

use super::attention::{attention, right_plan};
use super::bug::{Bug, Bugs, Description, boxed};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::{Target, free, left_by_head};
use crate::judge::UNEXPLAINED;
use crate::replay::{Call, Step, Value, unit_roundoff};
use crate::support::words::{numbered, some_of};

const CAUSE: &str = "attention-scale";
const ADVICE: &str = "Check the factor that the attention kernel is given: which width it is computed from, whether the config overrides it, and that it is applied once.";

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let mut seeds = boxed([1.0 / 16.0, 0.3, 0.8, 1.25, 3.0, 16.0].map(Scale));
    seeds.push(Arc::new(Uniform));
    if clues.is_at_attention() {
        seeds.push(Arc::new(ByHead::fit(clues)?));
    }
    Ok(seeds)
}

/// The right factor times this.
struct Scale(f64);

impl Bug for Scale {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok()
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let mut plan = right_plan(step)?;
        plan.scale = (f64::from(plan.scale) * self.0) as f32;
        Ok(step.attend(calls, &plan))
    }

    fn moved(&self, _: &Step, level: u32) -> Bugs {
        boxed(free::scaled(self.0, level).map(Self))
    }

    fn rounded(&self, step: &Step) -> Bugs {
        // No scale, the scale twice, the usual one, and base 2 for base e or the reverse.
        let (right, width) = (right(step), step.head_width() as f64);
        let ln_2 = std::f64::consts::LN_2;
        let usual = [
            1.0 / right,
            right,
            width.powf(-0.5) / right,
            ln_2,
            1.0 / ln_2,
        ];
        let round = free::rounded(self.0).zip(free::rounded(self.0 * right));
        let round = round.flat_map(|(ratio, factor)| [ratio, factor / right]);
        boxed(usual.into_iter().chain(round).map(Self))
    }

    fn describe(&self, step: &Step) -> Description {
        let [used, right] = [self.0 * right(step), right(step)].map(free::in_words);
        let does = format!("scales its scores by {used}; the model's factor is {right}");
        Description::of_engine(step, does, ADVICE)
    }
}

/// Every key has the same weight. It has no name: queries or keys of zeros do that too.
struct Uniform;

impl Bug for Uniform {
    fn cause(&self) -> &'static str {
        UNEXPLAINED
    }

    fn form(&self) -> &'static str {
        "uniform"
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok()
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        Scale(0.0).run(step, calls)
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_engine(step, "scores every key alike", ADVICE)
    }
}

fn right(step: &Step) -> f64 {
    attention(step).map_or(1.0, |attention| attention.scale.into())
}

/// The right factor times one of these for each head.
#[derive(Clone)]
struct ByHead(Vec<f64>);

impl ByHead {
    /// Heads do not meet before the checkpoint, so one replay tries a factor for each.
    fn fit(clues: &Clues) -> Result<Self> {
        let (step, target) = (clues.step(), Target::new(clues.probe()));
        let heads = attention(&step)?.heads;
        let mut best = vec![(f64::INFINITY, 1.0); heads];
        let mut try_factors = |factors: &dyn Fn(f64) -> Vec<f64>| {
            let tried = Vec::from_iter(best.iter().map(|&(_, factor)| factors(factor)));
            for i in 0..tried[0].len() {
                let bug = Self(tried.iter().map(|factors| factors[i]).collect());
                let left = left_by_head(clues, &target, Arc::new(bug), heads)?;
                for head in 0..heads {
                    if left[head] < best[head].0 {
                        best[head] = (left[head], tried[head][i]);
                    }
                }
            }
            anyhow::Ok(())
        };
        try_factors(&|_| {
            [0, -4, -2, -1, 1, 2, 4]
                .map(|power| 2_f64.powi(power))
                .into()
        })?;
        // Down to a stride that the run's rounding hides.
        let levels = (2.0 - unit_roundoff(step.precision).log2()) as u32;
        for level in 0..levels {
            try_factors(&|factor| free::scaled(factor, level).into())?;
        }
        Ok(Self(best.into_iter().map(|(_, factor)| factor).collect()))
    }
}

impl Bug for ByHead {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        "by head"
    }

    fn is_flexible(&self) -> bool {
        true
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok_and(|attention| attention.heads == self.0.len())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let width = step.head_width();
        let factors = Array1::from_shape_fn(step.node().width, |i| self.0[i / width] as f32);
        let scale = |call: &Call| {
            let mut call = call.clone();
            call.inputs[0] = call.inputs[0].map(|q| q * &factors.view().insert_axis(Axis(0)));
            call
        };
        step.run(&Vec::from_iter(calls.iter().map(scale)))
    }

    fn describe(&self, step: &Step) -> Description {
        let is_off = |&head: &usize| (self.0[head] - 1.0).abs() > 0.02;
        let heads = Vec::from_iter((0..self.0.len()).filter(is_off));
        let used = heads
            .iter()
            .map(|&head| format!("{:.3}", self.0[head] * right(step)));
        let does = format!(
            "scales the scores of {} by {}; the model's factor is {}",
            numbered("head", &heads),
            some_of(&Vec::from_iter(used), 8),
            free::in_words(right(step))
        );
        let mut description = Description::of_engine(step, does, ADVICE);
        (description.blamed_ranks).retain(|&rank| step.heads(rank).iter().any(is_off));
        description
    }
}
