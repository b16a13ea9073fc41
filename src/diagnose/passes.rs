//! Which pass of the engine computed each token.

use std::ops::Range;

use ndarray::Array2;

use crate::judge::ReplayContext;
use crate::reference::NodeId;

#[derive(Clone, PartialEq)]
pub struct Pass {
    pub columns: Range<usize>,
    /// It is a step of decoding, and no part of the prompt.
    pub is_cached: bool,
}

/// `[B, T]` for each stack.
pub struct Passes(pub Vec<Array2<Pass>>);

impl Passes {
    /// As the pieces of the checkpoint `id` and the chosen tokens show them.
    pub fn new(context: &ReplayContext, id: NodeId) -> Self {
        let (recording, batch) = (context.recording, &context.recording.batch);
        let pieces = match context.record(id) {
            Some(record) if !record.is_cut_by_rows => recording.passes(id),
            _ => Vec::new(),
        };
        let of_stack = |stack: usize| {
            let (rows, length) = batch.sequences[stack].ids.dim();
            let decodes = stack + 1 == batch.sequences.len();
            let is_own = stack == context.graph.nodes[id].sequence;
            Array2::from_shape_fn((rows, length), |(b, t)| {
                let prompt = match recording.first_choices.get(b) {
                    Some(last) if decodes && batch.prefill < length => last + 1,
                    _ => length,
                };
                let piece = pieces.get(pieces.partition_point(|piece| piece.end <= t));
                let piece = piece.filter(|piece| is_own && piece.contains(&t));
                let columns = match piece {
                    Some(piece) if piece.start >= prompt => piece.clone(),
                    _ if t >= prompt => t..t + 1,
                    Some(piece) => piece.start..piece.end.min(prompt),
                    None => 0..prompt,
                };
                Pass {
                    is_cached: decodes && t > 0 && columns.len() == 1,
                    columns,
                }
            })
        };
        Self((0..batch.sequences.len()).map(of_stack).collect())
    }
}
