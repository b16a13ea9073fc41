//! Attention over a rank's own query heads.

use std::ops::Range;

use anyhow::{Context as _, Result};

use super::buckets::bucket;
use super::cache::{self, Cache};
use super::load::{BiasTable, Shard};
use super::{norm, rotary};
use crate::engine::batch::{Batch, Prompts};
use crate::engine::device::{self, Bias, Device};
use crate::engine::fault::{Bug, KvMapping, Mask, Place};
use crate::engine::rank::Rank;
use crate::model::Sizes;
use crate::model::architecture::Projection::{Key, Query, Value};
use crate::model::architecture::{Attention, PositionBias};
use crate::model::shard::cut;

/// The encoder's tokens and its output.
pub struct Encoded<D: Device> {
    pub batch: Batch,
    pub output: D::Tensor,
}

/// What the sublayers of one pass through a stack share.
pub struct Context<'a, D: Device> {
    pub batch: &'a Batch,
    pub prompts: &'a Prompts,
    pub encoded: Option<&'a Encoded<D>>,
}

/// The input of the output projection, `[batch * position, own heads * d_kv]`.
pub fn attend<D: Device>(
    rank: &mut Rank<D>,
    shard: &Shard<D>,
    attention: &Attention,
    cache: &mut Cache<D>,
    context: &Context<D>,
    x: &D::Tensor,
) -> Result<D::Tensor> {
    let (sizes, device, batch) = (&rank.model.config.sizes, rank.device, context.batch);
    let (source, input, prompts) = match attention.is_cross {
        true => {
            let encoded = context
                .encoded
                .context("cross-attention needs an encoder")?;
            (
                &encoded.batch,
                &encoded.output,
                &Prompts::of(&encoded.batch),
            )
        }
        false => (batch, x, context.prompts),
    };
    let is_first = cache.is_none();

    let mut q = shard.project(rank, Query, batch, x)?;
    let mut added = None;
    if is_first || !attention.is_cross {
        let k = shard.project(rank, Key, source, input)?;
        added = Some((k, shard.project(rank, Value, source, input)?));
    }
    if let Some([of_query, of_key]) = &shard.head_norms {
        q = norm(rank, None, of_query, batch, &q)?;
        if let Some((k, _)) = &mut added {
            *k = norm(rank, None, of_key, source, k)?;
        }
    }
    if let Some(rope) = &attention.rope {
        for x in [&mut q].into_iter().chain(added.as_mut().map(|(k, _)| k)) {
            *x = rank.compute(Place::Rotary(shard.at), batch, |bugs| {
                device.rotate(x, &rotary::rotation(rope, sizes.d_kv, prompts, batch, bugs))
            })?;
        }
    }
    if let Some(added) = added {
        cache::store(device, cache, source, added)?;
    }

    let (k, v) = cache.as_ref().context("attention has no keys")?;
    let (batch_stride, key_stride) = match source.start {
        Some(_) => (1, source.size()),
        None => (source.positions(), 1),
    };
    let heads = Heads {
        rank: rank.index(),
        own: &shard.units,
        all: attention.heads,
    };
    rank.compute(Place::Attention(shard.at), batch, |bugs| {
        let mut kv_heads = kv_mapping(sizes, &shard.units);
        if bugs.contains(&Bug::KvHeadMapping(KvMapping::Modulo)) {
            kv_heads = KvMapping::modulo(&kv_heads);
        }
        let bias = attention.bias.as_ref().zip(shard.position_bias.as_ref());
        let mut corrupted = None;
        for bug in bugs {
            if let Bug::KvCache(bug) = *bug {
                let read = |right| cache::corrupted(device, right, bug, prompts, batch);
                corrupted = Some((read(k)?, read(v)?));
            }
        }
        let (k, v) = corrupted.as_ref().map_or((k, v), |(k, v)| (k, v));
        let mut operands = device::Attention {
            q: &q,
            k,
            v,
            batch_stride,
            key_stride,
            queries: batch.positions(),
            kv_heads,
            head_width: sizes.d_kv,
            scale: attention.scale,
            soft_cap: attention.soft_cap,
            visible: prompts.visible(source.end(), !bugs.contains(&Bug::MaskIgnored)),
            // A later step's cache holds nothing that the causal mask would hide.
            causal: attention.causal && is_first,
            window: attention.window.map(|window| window.size),
            bias: bias.map(|(bias, table)| position_bias(bias, table, &heads, batch, bugs)),
        };
        let mut missing = None;
        for bug in bugs {
            match *bug {
                Bug::AttentionScale(factor) => operands.scale *= factor,
                Bug::AttentionMask(Mask::Window(size)) => operands.window = Some(size),
                Bug::AttentionMask(Mask::TopLeft) => {
                    for runs in &mut operands.visible {
                        let second = runs[0].start + 1;
                        *runs = [second - 1..second, second..second];
                    }
                }
                // A sliding window is part of the causal mask.
                Bug::AttentionMask(Mask::Acausal) => {
                    (operands.causal, operands.window) = (false, None)
                }
                Bug::AttentionMask(Mask::Missing(span)) => missing = Some(span),
                _ => {}
            }
        }
        let mut result = match missing {
            Some(span) => cache::attend_without(device, operands, span, prompts, batch)?,
            None => device.attention(&operands)?,
        };
        for bug in bugs {
            if let Bug::HeadOrder(variant) = bug {
                let sources = variant.sources(shard.units.len(), sizes.d_kv);
                result = device.select_columns(&result, &sources)?;
            }
        }
        Ok(result)
    })
}

/// For each of a rank's query heads `own`, which of its key/value heads that one uses.
pub fn kv_mapping(sizes: &Sizes, own: &Range<usize>) -> Vec<usize> {
    let group = cut(Key, sizes).group;
    Vec::from_iter(own.clone().map(|head| head / group - own.start / group))
}

/// The query heads `own` of one rank, out of `all`.
struct Heads<'a> {
    rank: usize,
    own: &'a Range<usize>,
    all: usize,
}

/// The bias from `batch` to itself and to all tokens before it, as `bugs` leave it.
fn position_bias<'a, D: Device>(
    bias: &PositionBias,
    table: &'a BiasTable<D>,
    &Heads { rank, own, all }: &Heads,
    batch: &Batch,
    bugs: &[Bug],
) -> Bias<'a, D::Tensor> {
    let mut two_sided = bias.two_sided;
    let mut first_query = batch.start.unwrap_or(0) as i64;
    let mut offset = None;
    for bug in bugs {
        match *bug {
            Bug::BucketDirection => two_sided = true,
            Bug::CachePosition => first_query = 0,
            Bug::PositionBiasOffset(variant) => offset = Some(variant),
            _ => {}
        }
    }
    let last_query = first_query + batch.positions() as i64 - 1;
    let distances = -last_query..batch.end() as i64 - first_query;
    let column = |slot: usize| {
        let (row, head) = (slot / own.len(), slot % own.len());
        let wrong = offset.map(|bug| bug.head(rank, own, all, row, head));
        wrong.unwrap_or(own.start + head) - table.first_head
    };
    Bias {
        table: &table.values,
        buckets: Vec::from_iter(distances.map(|distance| bucket(bias, two_sided, distance))),
        columns: (0..batch.size() * own.len()).map(column).collect(),
    }
}
