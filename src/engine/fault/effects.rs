//! Whether each fault changed a value.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::bug::{Bug, KvCache, Mask, Reduce, Rope, Selection};
use super::plan::Injected;
use super::scope::Steps;
use crate::engine::{Padding, Settings};

/// The faults that one rank saw change a weight, or a value at an unpadded position, as indices
/// into [`Settings::faults`]. It stays out of the trace, so that the judge cannot see it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Effects(BTreeSet<usize>);

impl Effects {
    pub fn seen(&self, fault: &Injected) -> bool {
        self.0.contains(&fault.number)
    }

    pub fn note(&mut self, fault: &Injected, changed: bool) {
        if changed {
            self.0.insert(fault.number);
        }
    }
}

/// The error of a run in which a fault changed nothing.
#[derive(Debug)]
pub struct NoEffect(String);

impl std::fmt::Display for NoEffect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoEffect {}

/// Fails if some fault took effect on no rank, since a pass would then prove nothing.
pub fn require_effects(settings: &Settings, ranks: &[Effects]) -> Result<()> {
    const TOO_EARLY: &str = "decoding may have ended too early; add --ignore-eos";
    for (number, fault) in settings.faults.iter().enumerate() {
        if fault.is_of_process() || ranks.iter().any(|effects| effects.0.contains(&number)) {
            continue;
        }
        let why = match fault.bug {
            _ if settings.layers.is_some() => "it may lie outside --layers, or rounding hid it",
            Bug::RopePosition(Rope::Bf16)
            | Bug::PositionBiasOffset(_)
            | Bug::AttentionMask(Mask::Window(_))
            | Bug::RanksDisagree { .. }
                if !settings.ignore_eos =>
            {
                TOO_EARLY
            }
            _ if fault.scope.steps == Steps::Cached && !settings.ignore_eos => TOO_EARLY,
            Bug::AttentionMask(Mask::Missing(_)) | Bug::KvCache(KvCache::Holds(..)) => {
                "its positions were outside the sliding window, or held the same in every row; \
                 raise start or count"
            }
            Bug::NormEpsilon(_) => "rounding hid it; give a larger value, or use --dtype f32",
            Bug::MissingBias(_) | Bug::UnloadedWeights { .. } => {
                "those values are zeros in the model too; give another weight or @PREFIX"
            }
            Bug::MaskIgnored
                if !settings.ignore_eos && settings.padding == Some(Padding::Right) =>
            {
                "decoding may have ended before it met the padding; add --ignore-eos"
            }
            Bug::TokenSelection(Selection::Offset) => {
                "every winning token was on rank 0, whose offset is 0; use more ranks, other \
                 prompts, or more tokens with --max-new-tokens and --ignore-eos"
            }
            Bug::TokenSelection(Selection::Padding) => {
                "the padding's zeros win only where every logit is negative; use other prompts or \
                 another model"
            }
            Bug::Reduce(Reduce::Incomplete(_) | Reduce::StaleStretch(_)) => {
                "its stretch held only padding, or sums that rounding left the same; lower start, \
                 raise count, or put the longest prompt last"
            }
            _ => {
                "rounding or values that are not finite hid it; use other prompts, a shorter \
                 @PREFIX or --dtype f32"
            }
        };
        bail!(NoEffect(format!(
            "the fault {fault} never changed a value: {why}"
        )));
    }
    Ok(())
}
