//! The bugs to try.

use anyhow::Result;

use super::bugs::{
    Bugs, attention, block_table, borrowed, boxed, cache, columns, cuts, foreign_slot, free_mask,
    frequencies, head_map, key_heads, local, mask, mixture, norm, norm_variants, positions, reduce,
    rotary, row_bias, scales, score_scale, stale, unloaded, weights,
};
use super::clues::Clues;
use super::{experts, overflow, unreduced};
use crate::judge::{Assessment, ReplayContext};

/// Every variant worth trying on a wrong checkpoint. Of two that compute the same, the simpler
/// comes first.
pub fn catalogue(context: &ReplayContext, assessment: &Assessment) -> Result<Bugs> {
    let fixed = [
        attention::all(context),
        super::bugs::gate_up::all(context, assessment)?,
        key_heads::all(),
        rotary::all(context, assessment),
        row_bias::all(context.ranks()),
        reduce::all(context.ranks()),
        local::all(context.ranks()),
        norm::all(context, assessment)?,
        weights::all(context.ranks()),
        cuts::all(context.ranks()),
        scales::all(context),
        mixture::all(
            context.ranks(),
            &experts::suspects(context, assessment)?.common,
        ),
    ];
    Ok(fixed
        .into_iter()
        .flatten()
        .chain(unreduced::fit(context, assessment)?)
        .collect())
}

/// The bugs that have free parts, each with values to begin a fit from.
pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let pairs =
        (1..clues.context.ranks()).map(|rank| reduce::DroppedRanks([rank - 1, rank].into()));
    let all = [
        score_scale::seeds(clues)?,
        frequencies::seeds(clues),
        norm_variants::seeds(clues),
        mask::seeds(clues),
        free_mask::seeds(clues)?,
        cache::seeds(clues),
        block_table::seeds(clues)?,
        foreign_slot::seeds(clues)?,
        positions::seeds(clues),
        columns::seeds(clues)?,
        unloaded::seeds(clues)?,
        stale::seeds(clues)?,
        head_map::seeds(clues)?,
        borrowed::seeds(clues),
        boxed(pairs),
    ];
    let mut seeds = all.concat();
    // Much can end in zeros: a mask that hides every key, or a kernel that never ran.
    if clues.is_all_zero() {
        seeds.retain(|bug| [unloaded::CAUSE, overflow::CAUSE].contains(&bug.cause()));
    }
    Ok(seeds)
}
