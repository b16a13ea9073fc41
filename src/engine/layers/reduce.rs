//! The end of a sublayer: the all-reduce of its partial sums, the bias, any norm of the result,
//! and the residual.

use std::ops::Range;

use anyhow::{Context, Result};
use ndarray::Array2;

use super::load::Shard;
use super::norm;
use crate::engine::batch::Batch;
use crate::engine::device::Device;
use crate::engine::fault::{Bug, Place, Reduce};
use crate::engine::rank::Rank;

/// A rank's buffers of one all-reduce.
pub struct Buffers<D: Device> {
    partial: D::Tensor,
    result: Array2<f32>,
}

/// `residual` plus the row-parallel projection of every rank's `hidden`. `previous` is what the
/// sublayer before left in this pass, and is replaced.
pub fn into_residual<D: Device>(
    rank: &mut Rank<D>,
    shard: &Shard<D>,
    batch: &Batch,
    hidden: &D::Tensor,
    residual: &D::Tensor,
    previous: &mut Option<Buffers<D>>,
) -> Result<D::Tensor> {
    let (device, at) = (rank.device, shard.at);
    let sublayer = at.of(&rank.model.config);
    let (name, linear) = (
        &sublayer.output.name,
        shard.linear(sublayer.output.projection)?,
    );
    rank.record(&format!("{name}.input"), batch, hidden)?;
    let partial = device.matmul(hidden, &linear.weight)?;
    let own = rank.record(&format!("{name}.partial"), batch, &partial)?;
    let result = rank.all_reduce(own)?;
    let mut buffers = Buffers { partial, result };
    let mut x = biased(device, &buffers.result, linear.bias.as_ref())?;

    // The right sum is taken even under a fault, to tell whether the fault changes anything.
    let mut has_residual = false;
    for fault in rank.faults(Place::Reduce(at), batch) {
        if let Bug::Reduce(bug) = fault.bug {
            let bias = linear.bias.as_ref();
            buffers.result = wrong_sum(rank, bug, &buffers, previous.as_ref(), residual, bias)?;
            let has_bias = matches!(bug, Reduce::WithBias { .. });
            let wrong = biased(device, &buffers.result, bias.filter(|_| !has_bias))?;
            let changed = batch.differ(&device.download(&x)?, &device.download(&wrong)?);
            rank.effects.note(fault, changed);
            x = wrong;
            has_residual = bug == Reduce::WithResidual;
        }
    }
    *previous = Some(buffers);

    rank.record(name, batch, &x)?;
    if let Some(post_norm) = &shard.post_norm {
        x = norm(rank, Some(Place::PostNorm(at)), post_norm, batch, &x)?;
    }
    if !has_residual {
        x = device.add(residual, &x)?;
    }
    if let Some(result) = sublayer.results.first() {
        rank.record(result, batch, &x)?;
    }
    Ok(x)
}

fn biased<D: Device>(device: &D, sum: &Array2<f32>, bias: Option<&D::Tensor>) -> Result<D::Tensor> {
    let sum = device.upload(sum)?;
    match bias {
        Some(bias) => device.add_row(&sum, bias),
        None => Ok(sum),
    }
}

/// What a faulty all-reduce leaves on this rank, where a right one leaves `right`.
fn wrong_sum<D: Device>(
    rank: &Rank<D>,
    bug: Reduce,
    right: &Buffers<D>,
    previous: Option<&Buffers<D>>,
    residual: &D::Tensor,
    bias: Option<&D::Tensor>,
) -> Result<Array2<f32>> {
    let (device, index) = (rank.device, rank.index());
    let (partial, sum) = (&right.partial, &right.result);
    let previous = previous.context("a stack's first all-reduce has no stale buffer");
    let mut own = device.download(partial)?;
    match bug {
        Reduce::Missing { rank } if rank.is_none_or(|rank| rank == index) => Ok(own),
        Reduce::Missing { .. } => Ok(sum.clone()),
        Reduce::Double => rank.all_reduce(sum.clone()),
        Reduce::Averaged => Ok(sum.mapv(|x| rank.settings.dtype.round(x / rank.ranks() as f32))),
        Reduce::Dropped { rank: dropped } => {
            if index == dropped.unwrap_or(rank.ranks() - 1) {
                own.fill(0.0);
            }
            rank.all_reduce(own)
        }
        Reduce::Incomplete(gap) => Ok(patched(sum, gap.elements(sum.len()), &own)),
        Reduce::StaleStretch(gap) => Ok(patched(sum, gap.elements(sum.len()), &previous?.result)),
        Reduce::StaleTerm { rank: late } => {
            if index == late.unwrap_or(rank.ranks() - 1) {
                own = device.download(&previous?.partial)?;
            }
            rank.all_reduce(own)
        }
        Reduce::WithBias { but_first } => {
            let bias = bias.filter(|_| index > 0 || !but_first);
            rank.all_reduce(device.download(&biased(device, &own, bias)?)?)
        }
        Reduce::WithResidual => rank.all_reduce(device.download(&device.add(partial, residual)?)?),
    }
}

/// `sum`, with the flat `elements` of `other` in place of its own.
fn patched(sum: &Array2<f32>, elements: Range<usize>, other: &Array2<f32>) -> Array2<f32> {
    let mut patched = sum.clone();
    let pairs = patched.iter_mut().zip(other);
    for (x, other) in pairs.take(elements.end).skip(elements.start) {
        *x = *other;
    }
    patched
}
