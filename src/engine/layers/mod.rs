//! The layers that a model's description is made of, each as one rank computes it.

mod attention;
pub mod buckets;
mod cache;
pub mod load;
mod reduce;
mod rotary;
mod stack;

pub use attention::{Encoded, kv_mapping};
pub use stack::Stack;

use std::ops::Range;

use anyhow::{Result, bail};
use ndarray::{Array2, s};

use super::batch::Batch;
use super::device::{self, Device};
use super::fault::{Bug, Channels, Place};
use super::rank::Rank;
use crate::model::architecture::{Activation, Projection};
use crate::model::shard::share;
use load::{Norm, Shard};

/// Applies a norm and records its result. `place` is where its faults are, if it can have any.
fn norm<D: Device>(
    rank: &mut Rank<D>,
    place: Option<Place>,
    norm: &Norm<D>,
    batch: &Batch,
    x: &D::Tensor,
) -> Result<D::Tensor> {
    let (device, width, ranks) = (rank.device, norm.width, rank.ranks());
    let own = rank.share(width);
    let operation = |bugs: &[Bug]| {
        let (mut epsilon, mut covered, mut is_over_part) = (norm.description.epsilon, None, false);
        let mut offset = norm.description.offset;
        for bug in bugs {
            match *bug {
                Bug::NormEpsilon(value) => epsilon = value,
                Bug::NormOffset => offset = 1.0 - offset,
                Bug::PartialNorm {
                    channels,
                    over_part,
                } => (covered, is_over_part) = (Some(channels), over_part),
                _ => {}
            }
        }
        let by = |channels: Range<usize>| {
            let operands = device::Norm {
                divisor: if is_over_part { channels.len() } else { width },
                channels,
                epsilon,
                offset,
            };
            device.norm(x, &norm.weight, &operands)
        };
        match covered {
            None => by(0..width),
            Some(Channels::Rank) => by(own.clone()),
            Some(Channels::Last(size)) => by(width - size..width),
            Some(Channels::Shards) => {
                let mut joined = Array2::zeros((batch.ids.len(), width));
                for shard in (0..ranks).map(|owner| share(width, ranks, owner)) {
                    let (normed, columns) = (device.download(&by(shard.clone())?)?, s![.., shard]);
                    joined.slice_mut(columns).assign(&normed.slice(columns));
                }
                device.upload(&joined)
            }
        }
    };
    let normed = match place {
        Some(place) => rank.compute(place, batch, operation)?,
        None => operation(&[])?,
    };
    rank.record(&norm.description.name, batch, &normed)?;
    Ok(normed)
}

/// The input of the down projection, `[batch * position, own hidden columns]`.
fn feed_forward<D: Device>(
    rank: &mut Rank<D>,
    shard: &Shard<D>,
    activation: Activation,
    batch: &Batch,
    x: &D::Tensor,
) -> Result<D::Tensor> {
    let (device, sublayer) = (rank.device, shard.at.of(&rank.model.config));
    let mut project = |projection: Projection| shard.project(rank, projection, batch, x);
    let (gate, up) = match &sublayer.inputs[..] {
        [up] => return device.activate(activation, &project(up.projection)?, None),
        [gate, up] => (project(gate.projection)?, project(up.projection)?),
        _ => bail!("{} must have one input or two", sublayer.name),
    };
    rank.compute(Place::Gate(shard.at), batch, |bugs| match bugs {
        [] => device.activate(activation, &gate, Some(&up)),
        _ => device.activate(activation, &up, Some(&gate)),
    })
}
