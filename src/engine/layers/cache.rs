//! The keys and values that attention keeps between steps, and faulty ways to read them.

use anyhow::Result;
use ndarray::s;

use crate::engine::batch::{Batch, Prompts};
use crate::engine::device::{Attention, Device};
use crate::engine::fault::{Held, KvCache, Span};

/// A sublayer's keys and values, once it has run. Those of a sequence that grows are
/// `[position, batch]`, so that a step adds to their end. Others are `[batch, position]`.
pub type Cache<D> = Option<(<D as Device>::Tensor, <D as Device>::Tensor)>;

/// Adds the keys and values of `source`'s tokens to the cache.
pub fn store<D: Device>(
    device: &D,
    cache: &mut Cache<D>,
    source: &Batch,
    (k, v): (D::Tensor, D::Tensor),
) -> Result<()> {
    let (rows, positions) = (source.size(), source.positions());
    match cache {
        Some(held) => {
            device.append(&mut held.0, &k)?;
            device.append(&mut held.1, &v)?;
        }
        None if source.start.is_some() && positions > 1 => {
            let order = (0..rows * positions).map(|i| Some(i % rows * positions + i / rows));
            let order = Vec::from_iter(order);
            *cache = Some((device.embed(&k, &order)?, device.embed(&v, &order)?));
        }
        None => *cache = Some((k, v)),
    }
    Ok(())
}

/// What the cached `step` reads in place of `right`, which is the keys or the values.
pub fn corrupted<D: Device>(
    device: &D,
    right: &D::Tensor,
    bug: KvCache,
    prompts: &Prompts,
    step: &Batch,
) -> Result<D::Tensor> {
    let (rows, width) = (step.size(), prompts.width);
    if let KvCache::Holds(Held::Nan, span) = bug {
        let wrong = span.positions(width, step.end());
        let mut values = device.download(right)?;
        let mut wrong = values.slice_mut(s![wrong.start * rows..wrong.end * rows, ..]);
        wrong.fill(f32::NAN);
        return device.upload(&values);
    }
    let source = |slot: usize| {
        let (position, row) = (slot / rows, slot % rows);
        match bug {
            KvCache::Holds(held, span) if span.positions(width, step.end()).contains(&position) => {
                (held == Held::NextRow).then_some(position * rows + (row + 1) % rows)
            }
            KvCache::Shifted if position >= width => (position > width).then(|| slot - rows),
            _ => Some(slot),
        }
    };
    device.embed(right, &Vec::from_iter((0..step.end() * rows).map(source)))
}

/// The attention of a cached `step` that does not see the key positions `missing`.
///
/// The keys that are left are packed together. A mask holds only two runs, and a window counts the
/// keys that the mask leaves, so it would reach back past the hole.
pub fn attend_without<D: Device>(
    device: &D,
    mut operands: Attention<D::Tensor>,
    missing: Span,
    prompts: &Prompts,
    step: &Batch,
) -> Result<D::Tensor> {
    let (rows, missing) = (step.size(), missing.positions(prompts.width, step.end()));
    let seen = Vec::from_iter(operands.visible.iter().map(|runs| {
        let mut keys = Vec::from_iter(runs.iter().cloned().flatten());
        keys.drain(
            ..keys
                .len()
                .saturating_sub(operands.window.unwrap_or(usize::MAX)),
        );
        keys.retain(|key| !missing.contains(key));
        keys
    }));
    // No tensor may be empty.
    let slots = seen.iter().map(Vec::len).fold(1, usize::max);
    let source = |i: usize| Some(seen[i % rows].get(i / rows)? * rows + i % rows);
    let sources = Vec::from_iter((0..slots * rows).map(source));
    if let Some(bias) = &mut operands.bias {
        // A decoder with a bias has no padding, so all rows see the same keys.
        bias.buckets = Vec::from_iter(seen[0].iter().map(|&key| bias.buckets[key]));
        bias.buckets.resize(slots, 0);
    }
    device.attention(&Attention {
        k: &device.embed(operands.k, &sources)?,
        v: &device.embed(operands.v, &sources)?,
        visible: Vec::from_iter((seen.iter().map(Vec::len)).map(|n| [0..n, n..n])),
        ..operands
    })
}
