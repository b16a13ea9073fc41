//! Has the naive reference check a first divergence, before the engine is blamed for it.

use anyhow::{Result, ensure};
use ndarray::{ArrayView2, Axis, s};

use super::context::ReplayContext;
use super::findings;
use super::statistics::{Assessment, Test, relative_gap};
use super::tokens::WrongToken;
use crate::replay::{self, F32Pass, Recorded};

const ROWS: usize = 4;
/// The relative gap that two orders of summing in f32 can leave at the logits, with room to spare.
const SAME_PASS: f64 = 1e-3;

/// The first wrong rows, and that the verdict rests on the replay that was checked.
pub fn values(context: &ReplayContext, wrong: &Assessment) -> Result<()> {
    let Some(worst) = wrong.worst().filter(|worst| worst.test != Test::Choice) else {
        return Ok(());
    };
    let rows = findings::wrong_lines(worst, 1).0.into_iter().take(ROWS);
    let rows = Vec::from_iter(rows.map(|i| worst.view.rows[i]));
    let audited = replay::audit(context, wrong.id, &rows)?;
    ensure!(
        worst.would_pass(&worst.view.of(&audited)),
        "this is difftest's own error, and says nothing of your engine: two of its replays of {} \
         disagree. Please report that, with this machine's CPU",
        context.name(wrong.id)
    );
    Ok(())
}

/// The logits that the tokens were held to, unless those are the engine's own.
pub fn tokens(context: &ReplayContext, wrong: &[WrongToken]) -> Result<()> {
    let (logits, unfed) = (
        context.graph.logits(),
        wrong.iter().filter(|token| token.fed.is_none()),
    );
    let rows = Vec::from_iter(unfed.map(|token| token.row).take(ROWS));
    if !rows.is_empty() && !context.is_known(logits) {
        replay::audit(context, logits, &rows)?;
    }
    Ok(())
}

/// Where transformers is the reference: that its model, cut into nodes, still computes what its own
/// forward pass does. `f32_pass` has not gone past the logits.
pub fn outline(context: &ReplayContext, f32_pass: &mut F32Pass) -> Result<()> {
    let (logits, recording) = (context.graph.logits(), context.recording);
    let ((_, positions), first) = (recording.shape(logits), recording.first_logits());
    if context.graph.transformers.is_none() || first >= positions {
        return Ok(());
    }
    let in_parts = f32_pass.walk_to(logits)?;
    let whole = f32_pass.logits_from(recording.batch.clone(), first)?;
    let live = recording.live_rows(logits);
    let rows = (0..live.len()).filter(|row| row % positions >= first);
    let pairs = rows
        .zip(whole.axis_chunks_iter(Axis(0), 1))
        .filter(|&(row, _)| live[row]);
    let is_off = |(row, whole): (usize, ArrayView2<f32>)| {
        relative_gap(in_parts.rank(0).slice(s![row..=row, ..]), whole) > Some(SAME_PASS)
    };
    // Even in f32, a tie in a router can part a few.
    let off = Vec::from_iter(pairs.map(is_off));
    ensure!(
        2 * off.iter().filter(|&&is_off| is_off).count() <= off.len(),
        "this is difftest's own error, and says nothing of your engine: replayed in parts, this \
         model does not give the logits of its own forward pass. Please report that, with its \
         config.json"
    );
    Ok(())
}
