//! Finds the tokens whose input to a product was not quantised. llama.cpp hands a large batch to
//! BLAS, for some types of weight, and quantises for the rest.

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::View;
use crate::reference::NodeId;
use crate::replay::{Recorded, Replay};

/// One way must leave at most this share of the other's squared error.
const CLEARLY: f32 = 0.1;

/// Settles that for the product that a checkpoint shows, if it shows just one. A row that fits
/// neither way is taken to go as it did in the product before.
pub fn settle(context: &mut ReplayContext, id: NodeId) -> Result<()> {
    if context.scheme.activations.is_none() {
        return Ok(());
    }
    let mut products = context.stretch(id).nodes;
    products.retain(|&x| context.step(x).may_spare_input());
    let [product] = products[..] else {
        return Ok(());
    };
    if !context.graph.nodes[product].op.is_linear() || !context.step(product).takes_as_recorded(0) {
        return Ok(());
    }
    let rows = context.step(product).sequence().ids.len();
    let before = context.sharding.spared_rows.range(..product).next_back();
    let mut spared = before.map_or(Vec::new(), |(_, spared)| spared.clone());
    spared.resize(rows, false);

    let mut squares = [vec![0.0; rows], vec![0.0; rows]];
    for (squares, is_spared) in squares.iter_mut().zip([false, true]) {
        (context.sharding.spared_rows).insert(product, vec![is_spared; rows]);
        let exact = Replay::exact().compute(context, id)?.remove(0);
        for view in View::all(context, id, &context.recording.shards(id)?, &exact) {
            let errors = view.of(&exact) - &*view.observed;
            for (&row, error) in view
                .rows
                .iter()
                .zip(errors.rows())
                .filter(|(row, _)| **row < rows)
            {
                squares[row] += error.dot(&error);
            }
        }
    }
    for ((spared, &with), &without) in spared.iter_mut().zip(&squares[0]).zip(&squares[1]) {
        if with.min(without) < CLEARLY * with.max(without) {
            *spared = without < with;
        }
    }
    context.sharding.spared_rows.insert(product, spared);
    Ok(())
}
