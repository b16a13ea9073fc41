//! Quantisers in rounded replays.
//!
//! A value near a boundary may fall either way, and a whole step is far above any rounding. Such
//! events can be too rare for a few replays to meet, so every value that is near enough is moved in
//! every rounded replay.

use super::jitter::Jitter;
use crate::quantisation::{Quantiser, Rounding, Scaled, VLLM_FLOOR};

/// The relative distance within which f32's own arithmetic decides the side.
const IN_F32: f32 = 1.0 / (1 << 21) as f32;
/// The least for a value that replay has computed. Sums that cancel, and rotary angles, are off by
/// far more than f32's roundoff.
const LEAST_IF_COMPUTED: f32 = 1.0 / (1 << 12) as f32;

pub struct Boundaries {
    pub jitter: Jitter,
    /// The input is the very one that the engine quantised.
    pub is_as_recorded: bool,
    /// The unit roundoff of an input that the engine had more digits of, or else 0.
    pub unknown_digits: f32,
}

impl Rounding for Boundaries {
    fn floor(&self) -> f32 {
        // vLLM's, DeepSeek's, and none.
        [VLLM_FLOOR, 1e-4, 0.0][self.jitter.at(20).choose(3)]
    }

    fn round(&self, quantiser: &Quantiser, x: Scaled) -> f32 {
        if self.jitter.is_exact() && self.unknown_digits > 0.0 {
            // The mean over the values that round to the recorded one.
            let near = [-0.55, -0.18, 0.18, 0.55].map(|by| 1.0 + by * self.unknown_digits);
            return near
                .map(|by| quantiser.round(x.value * by))
                .iter()
                .sum::<f32>()
                / 4.0;
        }
        if self.jitter.is_exact() || (self.is_as_recorded && x.is_exact) {
            return quantiser.round(x.value);
        }
        let share = match self.is_as_recorded {
            true => IN_F32,
            false => (2.0 * self.jitter.unit()).max(LEAST_IF_COMPUTED),
        };
        let band = share
            * match quantiser.grid.is_float() {
                true => x.value.abs(),
                false => x.value.abs().max(x.typical),
            };
        let [below, above] = [-band, band].map(|by| quantiser.round(x.value + by));
        if below == above {
            return below;
        }
        let phase = self.jitter.phase(x.value);
        let moved = quantiser.round(x.value + phase * band / 2.0);
        moved + ((above - below) / 2.0).copysign(phase.abs() - 0.5)
    }
}
