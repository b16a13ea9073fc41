//! The bugs to try.

use anyhow::Result;

use super::bugs::{
    Bugs, attention, cuts, key_heads, local, mixture, norm, reduce, rotary, row_bias, scales,
    weights,
};
use super::{experts, unreduced};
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
