//! The f32 run of the whole model, beside the replay. It gives the drift and the reference's text.

use anyhow::Result;

use super::context::ReplayContext;
use super::options::Options;
use crate::reference::{NodeId, Op};
use crate::replay::{F32Pass, Replay, Sample};

/// A run of more multiply-adds than this, about ten seconds' worth, leaves out most of its prompt.
const MOST_WORK: f64 = 4e11;
/// The positions before the first logits that it still computes.
const KEPT: usize = 32;

pub fn pass<'a>(context: &ReplayContext<'a>, options: &'a Options) -> F32Pass<'a> {
    let recording = context.recording;
    let (batch, first_logits) = (recording.batch.clone(), recording.first_logits());
    F32Pass::beside(
        &*options.backend,
        context.graph,
        &context.weights,
        batch,
        first_logits,
    )
}

fn attentions<'c>(context: &'c ReplayContext) -> impl Iterator<Item = NodeId> + 'c {
    (0..context.graph.nodes.len()).filter(|&id| matches!(context.graph.nodes[id].op, Op::Attend(_)))
}

/// The position from which a long run is computed, if the trace gives the keys and values before it.
pub fn start(context: &ReplayContext, options: &Options) -> Option<usize> {
    let (graph, recording) = (context.graph, context.recording);
    let products = graph.nodes[..graph.head()]
        .iter()
        .filter(|node| node.op.is_linear());
    let of_token: usize = products
        .map(|x| x.width * graph.nodes[x.inputs[0]].width)
        .sum();
    let work = of_token as f64 * recording.batch.sequences[0].ids.len() as f64;
    let has_keys = |id: NodeId| Sample::fits(context, &context.stretch(id).nodes).is_some();
    let is_cut = work > MOST_WORK * options.effort
        && graph.stacks.len() == 1
        && graph.transformers.is_none()
        && attentions(context).all(has_keys);
    let start = recording.first_logits().saturating_sub(KEPT);
    (is_cut && start > 4 * KEPT).then_some(start)
}

/// Gives a pass that has such a start the engine's keys and values, as far as `target` needs them.
pub fn supply(context: &ReplayContext, pass: &mut F32Pass, target: NodeId) -> Result<()> {
    let mut replay = Replay::exact();
    for id in attentions(context).take_while(|&id| id <= target) {
        for &input in &context.graph.nodes[id].inputs[1..3] {
            if pass.lacks_past(input) {
                pass.set_past(input, replay.resolve(context, input)?[0].rank(0))?;
            }
        }
    }
    Ok(())
}

pub fn note(start: usize) -> String {
    format!(
        "On so long a prompt, the drift and the reference's text are computed from position {start} on, with the engine's earlier keys and values. A higher --effort computes all."
    )
}
