//! Norms with another epsilon or offset, taken shard by shard, or whose squares overflow.

use anyhow::Result;
use ndarray::{Axis, s};

use super::bug::{Bug, Bugs, Description, boxed};
use super::norm::{PARTIAL, WHOLE_ROW};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::free;
use crate::diagnose::overflow::{self, F16_MAX};
use crate::judge::UNEXPLAINED;
use crate::model::shard::share;
use crate::reference::{Matrix, Op, Placement};
use crate::replay::backend::Norm;
use crate::replay::{Call, Step, Value, each_rank};

pub fn epsilons() -> Bugs {
    boxed((-6..=2).map(|power| Wrong::Epsilon(10_f64.powi(power))))
}

pub fn seeds(clues: &Clues) -> Bugs {
    let parts = std::collections::BTreeSet::from([clues.context.ranks(), 2, 4, 8]);
    let fixed = [
        Wrong::Epsilon(1e-12),
        Wrong::Offset(1.0),
        Wrong::Offset(-1.0),
        Wrong::Factor(0.9),
        Wrong::Factor(1.1),
        Wrong::Overflow { of_sum: false },
        Wrong::Overflow { of_sum: true },
    ];
    let shards = parts.into_iter().filter(|&n| n > 1).map(Wrong::Shards);
    [epsilons(), boxed(fixed), boxed(shards)].concat()
}

#[derive(Clone, Copy)]
enum Wrong {
    Epsilon(f64),
    /// One factor on the result. It has no name, and where it fits as well, rows are too alike to
    /// prove an epsilon.
    Factor(f64),
    /// Added to the weight.
    Offset(f32),
    Shards(usize),
    /// A square, or their sum, is infinite in f16, which leaves a row of zeros.
    Overflow {
        of_sum: bool,
    },
}

impl Bug for Wrong {
    fn cause(&self) -> &'static str {
        match self {
            Self::Epsilon(_) => "norm-epsilon",
            Self::Offset(_) => "norm-offset",
            Self::Factor(_) => UNEXPLAINED,
            Self::Shards(_) => PARTIAL,
            Self::Overflow { .. } => overflow::CAUSE,
        }
    }

    fn form(&self) -> &'static str {
        "variant"
    }

    fn applies(&self, step: &Step) -> bool {
        let node = step.node();
        matches!(node.op, Op::RmsNorm { .. })
            && match *self {
                Self::Shards(parts) => node.placement == Placement::Whole && parts <= node.width,
                _ => true,
            }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let mut norm = step.norm(step.weight()?)?;
        match *self {
            Self::Epsilon(epsilon) => norm.epsilon = epsilon as f32,
            Self::Offset(by) => norm.gain += by,
            Self::Factor(factor) => norm.gain *= factor as f32,
            _ => {}
        }
        Ok(each_rank(calls, |call, rank| {
            let x = call.input(0, rank);
            let mut y = step.backend.rms_norm(x, &norm, call.jitter);
            match *self {
                Self::Shards(parts) => {
                    for own in (0..parts).map(|part| share(x.ncols(), parts, part)) {
                        let part =
                            Norm::new(norm.gain.slice(s![own.clone()]).to_owned(), norm.epsilon);
                        let x: Matrix = crate::replay::copy(x.slice(s![.., own.clone()]));
                        y.slice_mut(s![.., own]).assign(&step.backend.rms_norm(
                            &x,
                            &part,
                            call.jitter,
                        ));
                    }
                }
                Self::Overflow { of_sum } => {
                    let runs = y.axis_chunks_iter_mut(Axis(1), norm.gain.len());
                    for (mut y, x) in runs.zip(x.axis_chunks_iter(Axis(1), norm.gain.len())) {
                        for (mut y, x) in y.rows_mut().into_iter().zip(x.rows()) {
                            let largest = x.fold(0.0, |largest: f32, x| largest.max(x * x));
                            if F16_MAX < if of_sum { x.dot(&x) } else { largest } {
                                y.fill(0.0);
                            }
                        }
                    }
                }
                _ => {}
            }
            y
        }))
    }

    fn moved(&self, _: &Step, level: u32) -> Bugs {
        match *self {
            Self::Epsilon(epsilon) => boxed(free::scaled(epsilon, level).map(Self::Epsilon)),
            Self::Factor(factor) => boxed(free::scaled(factor, level).map(Self::Factor)),
            _ => Vec::new(),
        }
    }

    fn rounded(&self, _: &Step) -> Bugs {
        let Self::Epsilon(epsilon) = *self else {
            return Vec::new();
        };
        let usual = [10_f64.powf(epsilon.log10().round()), 0.0].into_iter();
        boxed(usual.chain(free::rounded(epsilon)).map(Self::Epsilon))
    }

    fn describe(&self, step: &Step) -> Description {
        let right = match step.node().op {
            Op::RmsNorm { epsilon, .. } => free::in_words(epsilon.into()),
            _ => String::new(),
        };
        let (does, advice) = match *self {
            Self::Epsilon(used) => (
                format!(
                    "normalises with an epsilon of {}; the model's is {right}",
                    free::in_words(used)
                ),
                "See that each norm takes its epsilon from the model's config, and not a default.",
            ),
            Self::Factor(factor) => (format!("scales the norm by {}", free::in_words(factor)), ""),
            Self::Offset(by) => (
                format!(
                    "multiplies by a weight that is {} by 1 in every channel",
                    if by > 0.0 { "too large" } else { "too small" }
                ),
                "Gemma's norms multiply by 1 + weight, and others by the weight. See that the converter, the loader and the kernel add that 1 just as often as the model does.",
            ),
            Self::Shards(parts) => (
                format!("normalises each of {parts} shards of a row by its own mean square"),
                WHOLE_ROW,
            ),
            Self::Overflow { .. } => (
                format!(
                    "squares the norm's input in f16, which ends at {F16_MAX}, and large rows become zeros"
                ),
                "Take the norm's mean square in f32.",
            ),
        };
        Description::of_engine(step, does, advice)
    }
}
