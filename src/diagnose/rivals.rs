//! Which of the hypotheses that fit a checkpoint may be named.

use std::sync::Arc;

use anyhow::Result;

use super::bugs::{attention, mask, reduce, setting};
use super::clues::Clues;
use super::hypothesis::{distance, replay_exactly};
use super::search::Fit;
use super::{fit, unreduced};
use crate::judge::ReplayContext;
use crate::reference::Op;

/// Drops those that chance explains. The stretch of an incomplete all-reduce is a free part too, and
/// so is the choice of a weight and its slice.
pub fn drop_weak(clues: &Clues, fits: &mut Vec<Fit>) {
    if fit::is_too_weak(clues) {
        fits.retain(|fit| !fit.is(unreduced::CAUSE) && !fit.hypothesis.bug.picks_weights());
    }
}

/// Drops each that keeps a small part of a sum over ranks, if keeping none is closer.
pub fn drop_if_lost(context: &ReplayContext, clues: &Clues, fits: &mut Vec<Fit>) -> Result<()> {
    for fit in std::mem::take(fits) {
        if fit.is(reduce::AVERAGED) || fit.is(reduce::DROPPED) {
            let pair = [
                &fit.hypothesis,
                &fit.hypothesis.with(Arc::new(reduce::Lost)),
            ];
            let values = replay_exactly(context, clues.probe(), &pair)?;
            let [own, lost] = [0, 1].map(|i| distance(clues.probe(), &values[i]));
            if own.zip(lost).is_some_and(|(own, lost)| lost < own) {
                continue;
            }
        }
        fits.push(fit);
    }
    Ok(())
}

/// Drops each that says no more than a rival which fits as well.
pub fn drop_wider(fits: &mut Vec<Fit>) {
    let has = |fits: &[Fit], cause| fits.iter().any(|fit| fit.is(cause));
    // A rank that alone lacks all the others' terms has kept its own.
    if has(fits, reduce::MISSING) {
        fits.retain(|fit| !fit.is(reduce::DROPPED) || fit.hypothesis.confinement.ranks.is_none());
    }
    let wider = has(fits, attention::MASK_IGNORED).then_some(mask::CAUSE);
    // A stretch that is fitted to the data can cover the whole buffer.
    for cause in [setting::CAUSE, unreduced::CAUSE].into_iter().chain(wider) {
        if fits.len() > 1 {
            fits.retain(|fit| !fit.is(cause));
        }
    }
}

/// Whether the partial sums that fit may be reduced later. The next checkpoint does not rule that out
/// if it has a bug of its own, or if the ranks agree on it.
pub fn may_be_deferred(clues: &Clues, fits: &[Fit]) -> Result<bool> {
    let ranks = clues.context.ranks();
    if clues.step().node().op != Op::AllReduce
        || clues.assessment.wrong().count() < ranks
        || !fits.iter().any(|fit| fit.is(reduce::MISSING))
    {
        return Ok(false);
    }
    let Some(next) = clues.next() else {
        return Ok(false);
    };
    let shards = clues.context.recording.shards(next)?;
    let agree = shards.len() == ranks && shards.iter().all(|own| own.values == shards[0].values);
    Ok(agree || clues.is_next_wrong()?)
}
