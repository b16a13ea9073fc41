//! Rotary frequencies that are other than the config's.

use anyhow::{Context, Result};

use super::attention::attention;
use super::bug::{Bug, Bugs, Description, boxed};
use super::rotary::turned_at;
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::free;
use crate::model::rope::{Rope, Scaling, yarn_growth};
use crate::replay::backend::AttentionPlan;
use crate::replay::{Call, Step, Value};
use crate::support::dtype::Dtype;

pub fn seeds(clues: &Clues) -> Bugs {
    let Some(right) = clues.steps().find_map(|step| rope(&step).ok()) else {
        return Vec::new();
    };
    let near = [0.01, 0.1, 0.5, 2.0, 10.0, 100.0].map(|factor| factor * right.theta);
    let thetas = [1e4, 1e6].into_iter().chain(near);
    let scalings = if right.scaling == Scaling::None { 1 } else { 2 };
    let thetas = thetas.flat_map(|theta| {
        [false, true]
            .map(|unscaled| Wrong::Theta { theta, unscaled })
            .into_iter()
            .take(scalings)
    });
    let width = clues
        .steps()
        .map(|step| step.head_width())
        .max()
        .unwrap_or(0);
    let shares = (1..=4).flat_map(|quarters| {
        let channels = width * quarters / 8 * 2;
        [false, true].map(|are_kept| Wrong::Share { channels, are_kept })
    });
    let fixed = [
        Wrong::Unscaled,
        Wrong::OtherFactors,
        Wrong::Still,
        Wrong::Reversed,
        Wrong::Narrow(Dtype::Bf16),
        Wrong::Narrow(Dtype::F16),
        Wrong::NarrowAngles(Dtype::Bf16),
        Wrong::NarrowAngles(Dtype::F16),
    ];
    let all = (fixed.into_iter().chain(thetas).chain(shares))
        .chain([0.25, 0.8, 1.25, 4.0].map(Wrong::Slowed))
        .chain([2.0, 8.0, 32.0].map(Wrong::Factor))
        .chain([2.0, 8.0, 32.0].map(Wrong::FactorAndMagnitude));
    boxed(all)
}

#[derive(Clone, Copy)]
enum Wrong {
    Theta {
        theta: f64,
        unscaled: bool,
    },
    Unscaled,
    /// Of the model's own kind of scaling.
    Factor(f64),
    /// Of YaRN, whose magnitude follows from it.
    FactorAndMagnitude(f64),
    /// LongRoPE's long factors for its short ones, and the reverse.
    OtherFactors,
    /// Every frequency is divided by this.
    Slowed(f64),
    /// So many channels turn. Their frequencies are those of that width, unless the model's are kept.
    Share {
        channels: usize,
        are_kept: bool,
    },
    Still,
    Reversed,
    Narrow(Dtype),
    NarrowAngles(Dtype),
}

fn rope<'a>(step: &Step<'a>) -> Result<&'a Rope> {
    attention(step)?.rope.as_ref().context("it has no rotation")
}

impl Wrong {
    fn plan(self, step: &Step) -> Result<AttentionPlan> {
        let (mut attention, mut rope) = (attention(step)?.clone(), rope(step)?.clone());
        if let Self::Unscaled | Self::Theta { unscaled: true, .. } = self {
            (rope.scaling, rope.magnitude) = (Scaling::None, 1.0);
        }
        if let (Self::FactorAndMagnitude(used), Scaling::Yarn { factor, .. }) =
            (self, &rope.scaling)
        {
            rope.magnitude *= yarn_growth(used, 1.0) / yarn_growth(*factor, 1.0);
        }
        match (self, &mut rope.scaling) {
            (Self::Theta { theta, .. }, _) => rope.theta = theta,
            (Self::Factor(used) | Self::FactorAndMagnitude(used), scaling) => {
                scaling.factor_mut().into_iter().for_each(|own| *own = used)
            }
            (Self::OtherFactors, Scaling::LongRope { short, long, .. }) => {
                std::mem::swap(short, long)
            }
            (
                Self::Share {
                    channels,
                    are_kept: false,
                },
                _,
            ) => rope.channels = channels,
            _ => {}
        }
        attention.rope = Some(rope);
        let mut plan = step.plan(&attention, step.visible_keys())?;
        for frequencies in plan
            .rotation
            .iter_mut()
            .flat_map(|own| &mut own.frequencies)
        {
            if let Self::Share { channels, .. } = self {
                frequencies.truncate(channels / 2);
            }
            for frequency in frequencies {
                *frequency = match self {
                    Self::Slowed(factor) => *frequency / factor,
                    Self::Still => 0.0,
                    Self::Reversed => -*frequency,
                    Self::Narrow(dtype) => dtype.round(*frequency as f32).into(),
                    _ => *frequency,
                };
            }
        }
        if let (Self::NarrowAngles(dtype), Some(rotation)) = (self, &mut plan.rotation) {
            rotation.angles = Some(dtype);
        }
        Ok(plan)
    }

    /// The same bug with each of the `others` of its free quantity, if it has one.
    fn varied<I: IntoIterator<Item = f64>>(self, others: impl Fn(f64) -> I) -> Bugs {
        match self {
            Self::Theta { theta, unscaled } => boxed(
                others(theta)
                    .into_iter()
                    .map(|theta| Self::Theta { theta, unscaled }),
            ),
            Self::Factor(factor) => boxed(others(factor).into_iter().map(Self::Factor)),
            Self::FactorAndMagnitude(factor) => {
                boxed(others(factor).into_iter().map(Self::FactorAndMagnitude))
            }
            Self::Slowed(factor) => boxed(others(factor).into_iter().map(Self::Slowed)),
            _ => Vec::new(),
        }
    }
}

impl Bug for Wrong {
    fn cause(&self) -> &'static str {
        "rope-frequencies"
    }

    fn form(&self) -> &'static str {
        match self {
            Self::Theta {
                unscaled: false, ..
            } => "theta",
            Self::Theta { .. } => "theta alone",
            Self::Factor(_) => "factor",
            Self::FactorAndMagnitude(_) => "factor and magnitude",
            Self::Slowed(_) => "slowed",
            Self::Share { .. } => "share",
            _ => "",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        rope(step).is_ok_and(|rope| {
            let is_long = matches!(rope.scaling, Scaling::LongRope { .. });
            match *self {
                Self::Unscaled => rope.scaling != Scaling::None,
                Self::Factor(_) => rope.scaling.clone().factor_mut().is_some(),
                Self::FactorAndMagnitude(_) => matches!(rope.scaling, Scaling::Yarn { .. }),
                Self::OtherFactors => is_long,
                // LongRoPE has a factor for each of the model's own pairs, and no more.
                Self::Share { channels, are_kept } => {
                    let most = if are_kept || is_long {
                        rope.channels
                    } else {
                        step.head_width()
                    };
                    (2..=most).contains(&channels) && channels != rope.channels
                }
                _ => true,
            }
        })
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        Ok(step.attend(calls, &self.plan(step)?))
    }

    fn run_at(&self, step: &Step, calls: &[Call], rows: &[bool]) -> Option<Result<Vec<Value>>> {
        Some(
            self.plan(step)
                .and_then(|plan| turned_at(step, calls, &plan, [rows; 2])),
        )
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        if let Self::Share { channels, are_kept } = *self {
            let pairs = free::counted(channels / 2, level).into_iter();
            let others = pairs.map(|pairs| Self::Share {
                channels: 2 * pairs,
                are_kept,
            });
            return boxed(others.filter(|other| other.applies(step)));
        }
        self.varied(|x| free::scaled(x, level))
    }

    fn rounded(&self, _: &Step) -> Bugs {
        self.varied(free::rounded)
    }

    fn rarity(&self) -> usize {
        usize::from(matches!(
            self,
            Self::Theta { .. } | Self::Factor(_) | Self::Slowed(_)
        ))
    }

    fn describe(&self, step: &Step) -> Description {
        let (theta, channels, mut scaling) = rope(step).map_or((0.0, 0, Scaling::None), |own| {
            (own.theta, own.channels, own.scaling.clone())
        });
        let does = match *self {
            Self::Theta {
                theta: used,
                unscaled,
            } => format!(
                "rotates with a rope_theta of {}{}; the model's is {}",
                free::in_words(used),
                if unscaled { " and no rope_scaling" } else { "" },
                free::in_words(theta)
            ),
            Self::Unscaled => "ignores the model's rope_scaling".to_owned(),
            Self::Factor(used) | Self::FactorAndMagnitude(used) => format!(
                "scales its rotary frequencies by a factor of {}; the model's is {}",
                free::in_words(used),
                free::in_words(scaling.factor_mut().map_or(1.0, |right| *right))
            ),
            Self::OtherFactors => {
                "takes LongRoPE's long factors for its short ones, or the reverse".to_owned()
            }
            Self::Slowed(by) => format!("divides every rotary frequency by {}", free::in_words(by)),
            Self::Share { channels: used, .. } => {
                format!("rotates {used} of a head's channels; the model rotates {channels}")
            }
            Self::Still => "does not rotate its queries and keys".to_owned(),
            Self::Reversed => "rotates its queries and keys the wrong way round".to_owned(),
            Self::NarrowAngles(dtype) => {
                format!("multiplies positions and rotary frequencies in {dtype}")
            }
            Self::Narrow(dtype) => format!("rounds its rotary frequencies to {dtype}"),
        };
        Description::of_engine(
            step,
            does,
            "Check how the rotary table is built: rope_theta, rope_scaling and partial_rotary_factor, which transformers 5 writes in rope_parameters. Keep the frequencies in f32.",
        )
    }
}
