//! Rotary positions.

use std::f64::consts::TAU;
use std::ops::Range;

use crate::engine::batch::{Batch, Prompts};
use crate::engine::device::Rotation;
use crate::engine::fault::{self, Bug};
use crate::model::rope::{Rope, Scaling};
use crate::support::dtype::Dtype;

/// The rotary position of each token of `batch`: the unpadded tokens before it.
fn positions(prompts: &Prompts, batch: &Batch, bug: Option<fault::Rope>) -> Vec<f32> {
    let position = |prompt: &Range<usize>, column: usize| {
        let in_prompt = column.clamp(prompt.start, prompt.end) - prompt.start;
        let right = (in_prompt + column.saturating_sub(prompts.width)) as f32;
        match bug {
            Some(fault::Rope::Offset(by)) if column >= prompts.width => right + by as f32,
            Some(fault::Rope::Restart) if column >= prompts.width => 0.0,
            Some(fault::Rope::Bf16) => Dtype::Bf16.round(right),
            _ => right,
        }
    };
    let columns = batch.start.unwrap_or(0)..batch.end();
    let of_row = |prompt| columns.clone().map(move |column| position(prompt, column));
    prompts.spans.iter().flat_map(of_row).collect()
}

/// The rotation of `batch`'s tokens, as `bugs` leave it. An angle is an f32 product, as in other
/// engines.
pub fn rotation(
    rope: &Rope,
    head_width: usize,
    prompts: &Prompts,
    batch: &Batch,
    bugs: &[Bug],
) -> Rotation {
    let of_positions = bugs.iter().find_map(|bug| bug.rope());
    let wrong = bugs.iter().find_map(|bug| match bug {
        Bug::RopeFrequencies(variant) => Some(variant.apply(rope, head_width)),
        _ => None,
    });
    let (rope, divisor) = wrong.as_ref().map_or((rope, 1.0), |(rope, by)| (rope, *by));
    let positions = positions(prompts, batch, of_positions);
    let unpadded = positions.iter().zip(&batch.live).filter(|(_, live)| **live);
    let mut frequencies = frequencies(rope, unpadded.fold(0.0, |most, (&at, _)| at.max(most)));
    frequencies.iter_mut().for_each(|f| *f /= divisor as f32);
    let angles = positions
        .iter()
        .flat_map(|at| frequencies.iter().map(move |f| at * f));
    let turn = |angle: f32| {
        let (sin, cos) = f64::from(angle).sin_cos();
        [cos, sin].map(|x| (x * rope.magnitude) as f32)
    };
    Rotation {
        head_width,
        pairs: frequencies.len(),
        turns: angles.map(turn).collect(),
        interleaved: of_positions == Some(fault::Rope::Interleaved),
    }
}

/// The angle by which each pair of channels turns from one position to the next, in a pass whose
/// largest position is `largest`.
fn frequencies(rope: &Rope, largest: f32) -> Vec<f32> {
    let channels = rope.channels as f64;
    let of_pair = |pair: usize| {
        let plain = rope.theta.powf(-2.0 * pair as f64 / channels);
        // The part `kept` of the frequency stays, and the rest is slowed.
        let blend = |kept: f64, factor: f64| plain * (kept + (1.0 - kept) / factor);
        match rope.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 {
                factor,
                low,
                high,
                original,
            } => {
                let turns = original as f64 * plain / TAU;
                blend(((turns - low) / (high - low)).clamp(0.0, 1.0), factor)
            }
            Scaling::Yarn {
                factor,
                low,
                high,
                original,
                truncate,
            } => {
                // The pairs, not yet whole, that make so many turns in the original positions.
                let [mut first, mut last] = [high, low].map(|turns| {
                    channels / 2.0 * (original as f64 / (turns * TAU)).log(rope.theta)
                });
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                // transformers bounds the last by the channels, not by the pairs.
                (first, last) = (first.max(0.0), last.min(channels - 1.0));
                let span = if first == last { 1e-3 } else { last - first };
                blend(1.0 - ((pair as f64 - first) / span).clamp(0.0, 1.0), factor)
            }
            Scaling::LongRope {
                ref short,
                ref long,
                original,
            } => match f64::from(largest) >= original as f64 {
                true => plain / long[pair],
                false => plain / short[pair],
            },
        }
    };
    (0..rope.channels / 2)
        .map(|pair| of_pair(pair) as f32)
        .collect()
}

#[cfg(test)]
mod tests {
    use crate::model::fixtures::seeded;

    /// Of `inv_freq` in transformers, for the same configs.
    #[test]
    fn frequencies_are_those_of_transformers() {
        for (scaling, largest, expected) in [
            ("llama3", 0.0, [1.0, 0.042_751_18, 0.001_25, 0.000_125]),
            ("linear", 0.0, [0.125, 0.012_5, 0.001_25, 0.000_125]),
            ("yarn", 0.0, [1.0, 0.056_25, 0.001_25, 0.000_125]),
            (
                "longrope",
                127.0,
                [0.888_888_9, 0.08, 0.007_272_727, 0.000_666_666_7],
            ),
            (
                "longrope",
                128.0,
                [0.363_636_37, 0.022_222_223, 0.001_6, 0.000_125],
            ),
        ] {
            let config = seeded(&format!("tiny-llama,rope_scaling={scaling}")).config;
            let rope = config.attentions().next().unwrap().rope.as_ref().unwrap();
            let found = super::frequencies(rope, largest);
            assert_eq!(found.len(), 4);
            for (found, expected) in found.iter().zip(expected) {
                let error: f32 = found / expected - 1.0;
                assert!(error.abs() < 1e-6, "{scaling}: {found} for {expected}");
            }
        }
    }
}
