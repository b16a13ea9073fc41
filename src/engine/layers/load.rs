//! Reading a rank's shard of a sublayer.

use std::ops::Range;

use anyhow::{Context, Result};
use ndarray::{Array2, Axis};

use super::layout::{Projection, Sublayer};
use crate::engine::batch::Batch;
use crate::engine::device::Device;
use crate::engine::fault::{Bug, KvMapping, Place, Split, wrong_shard_ranks};
use crate::engine::rank::Rank;
use crate::model::shard::share;

/// One rank's weights of one sublayer.
pub struct Shard<D: Device> {
    pub sublayer: Sublayer,
    /// The query heads or hidden columns that it holds.
    pub units: Range<usize>,
    pub norm: D::Tensor,
    projections: Vec<(Projection, Linear<D>)>,
}

pub struct Linear<D: Device> {
    /// `[out, in]`.
    pub weight: D::Tensor,
    /// `[1, out]`.
    pub bias: Option<D::Tensor>,
}

impl<D: Device> Shard<D> {
    /// Leaves out the `unused` projections.
    pub fn load(rank: &mut Rank<D>, sublayer: Sublayer, unused: &[Projection]) -> Result<Self> {
        let (config, device) = (&rank.model.config, rank.device);
        let faults = rank.plan.at(Place::Weights(sublayer));
        let mut projections = Vec::new();
        let all = sublayer.projections(config).iter();
        for &projection in all.filter(|projection| !unused.contains(projection)) {
            let reaches = |bug: Bug| bug.weights(sublayer, config).contains(&projection);
            let fault = faults.iter().find(|fault| reaches(fault.bug));
            let bug = fault.map(|fault| fault.bug);
            let part = |part, bug| read(rank, sublayer, projection, part, bug);
            let weight = match bug {
                None => own_weight(rank, sublayer, projection)?,
                Some(_) => device.upload(&part(Part::Weight, bug)?)?,
            };
            let bias = (projection.has_bias(config))
                .then(|| device.upload(&part(Part::Bias, bug)?))
                .transpose()?;
            if let Some(fault) = fault.filter(|fault| !rank.effects.seen(fault)) {
                let right = part(Part::Weight, None)?.mapv_into(|x| rank.settings.dtype.round(x));
                rank.effects.note(fault, device.download(&weight)? != right);
            }
            projections.push((projection, Linear { weight, bias }));
        }
        let uneven = faults.iter().any(|fault| fault.bug == Bug::UnevenSplit);
        Ok(Self {
            sublayer,
            units: dealt(rank, sublayer, rank.index(), uneven),
            norm: norm(rank, Place::Norm(sublayer))?,
            projections,
        })
    }

    pub fn linear(&self, projection: Projection) -> Result<&Linear<D>> {
        let found = self.projections.iter().find(|(own, _)| *own == projection);
        let (_, linear) =
            found.with_context(|| format!("{} has no {projection:?}", self.sublayer))?;
        Ok(linear)
    }

    /// Applies a column-parallel projection, and records its result.
    pub fn project(
        &self,
        rank: &mut Rank<D>,
        projection: Projection,
        batch: &Batch,
        x: &D::Tensor,
    ) -> Result<D::Tensor> {
        let linear = self.linear(projection)?;
        let mut projected = rank.device.matmul(x, &linear.weight)?;
        if let Some(bias) = &linear.bias {
            projected = rank.device.add_row(&projected, bias)?;
        }
        rank.record(&self.sublayer.name(projection), batch, &projected)?;
        Ok(projected)
    }
}

/// The rank's tokens of the embedding or the head, `[token, d_model]`.
pub fn table<D: Device>(rank: &Rank<D>, name: &str) -> Result<D::Tensor> {
    let config = &rank.model.config;
    rank.load(name, rank.share(config.vocab_size), 0..config.d_model)
}

/// The weight of the norm at `place`, `[1, d_model]`.
pub fn norm<D: Device>(rank: &Rank<D>, place: Place) -> Result<D::Tensor> {
    rank.load(
        &format!("{place}.weight"),
        0..1,
        0..rank.model.config.d_model,
    )
}

/// The query heads or hidden columns of rank `owner`, with or without the remainder.
fn dealt<D: Device>(
    rank: &Rank<D>,
    at: Sublayer,
    owner: usize,
    lose_remainder: bool,
) -> Range<usize> {
    let (units, _) = at.output().units(&rank.model.config);
    let lost = if lose_remainder {
        units % rank.ranks()
    } else {
        0
    };
    share(units - lost, rank.ranks(), owner)
}

/// The rank's shard of a projection's weight, with no copy of all of it in f32.
fn own_weight<D: Device>(
    rank: &Rank<D>,
    at: Sublayer,
    projection: Projection,
) -> Result<D::Tensor> {
    let config = &rank.model.config;
    let held = projection.held(config, dealt(rank, at, rank.index(), false));
    let (_, unit) = projection.units(config);
    let (cut, across) = (held.start * unit..held.end * unit, 0..config.d_model);
    let name = format!("{}.weight", at.name(projection));
    match projection.is_row_parallel() {
        true => rank.load(&name, across, cut),
        false => rank.load(&name, cut, across),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Weight,
    Bias,
}

/// The rank's shard of a projection's weight or bias, as a loader with `bug` in it would cut it.
fn read<D: Device>(
    rank: &Rank<D>,
    at: Sublayer,
    projection: Projection,
    part: Part,
    bug: Option<Bug>,
) -> Result<Array2<f32>> {
    let (config, weights) = (&rank.model.config, &rank.model.weights);
    let (index, ranks, d_model) = (rank.index(), rank.ranks(), config.d_model);
    if part == Part::Bias && projection.is_row_parallel() {
        return weights.read(&format!("{}.bias", at.name(projection)), 0..1, 0..d_model);
    }

    // `cut` runs along the axis that is dealt to ranks, and `across` along d_model.
    let axis = Axis(usize::from(
        part == Part::Bias || projection.is_row_parallel(),
    ));
    let block = |projection, cut: Range<usize>, across: Range<usize>| {
        let name = at.name(projection);
        match part {
            Part::Bias => weights.read(&format!("{name}.bias"), 0..1, cut),
            Part::Weight if axis == Axis(0) => weights.read(&format!("{name}.weight"), cut, across),
            Part::Weight => weights.read(&format!("{name}.weight"), across, cut),
        }
    };
    let size = |projection: Projection| projection.size(config);
    let (units, unit) = projection.units(config);
    let cut_of = |projection: Projection, owner| {
        let held = projection.held(
            config,
            dealt(rank, at, owner, bug == Some(Bug::UnevenSplit)),
        );
        held.start * unit..held.end * unit
    };
    let own = cut_of(projection, index);
    let from = |start: usize| block(projection, start..start + own.len(), 0..d_model);
    let pick = |source: &dyn Fn(usize) -> usize| {
        let sources = Vec::from_iter((0..own.len()).map(source));
        Ok(block(projection, 0..size(projection), 0..d_model)?.select(axis, &sources))
    };

    match bug {
        Some(Bug::WrongSplitAxis { variant, .. }) => match variant {
            // A bias has no other axis.
            Split::Reshape if part == Part::Bias => from(own.start),
            Split::Reshape => {
                let mut shape = [d_model; 2];
                shape[axis.index()] = own.len();
                let wrong = block(projection, 0..size(projection), rank.share(d_model))?;
                Ok(wrong.to_shape(shape)?.into_owned())
            }
            Split::RoundRobin => pick(&|i| index + i * ranks),
            Split::HeadDim => {
                let each = unit / ranks;
                pick(&|i| i / each * unit + index * each + i % each)
            }
        },
        Some(Bug::WrongShard {
            rank, from: other, ..
        }) => {
            let (holder, other) = wrong_shard_ranks(rank, other, ranks);
            from(cut_of(projection, if index == holder { other } else { index }).start)
        }
        Some(Bug::KvHeadMapping(KvMapping::Shard)) => from(index % units * unit),
        Some(bug @ Bug::FusedSplit) => {
            // The rank's block begins where its right cuts add up to, and holds its parts in turn.
            let fused = bug.weights(at, config);
            let cuts = fused.iter().map(|&other| (other, cut_of(other, index)));
            let block_start: usize = cuts.clone().map(|(_, cut)| cut.start).sum();
            let before = cuts.take_while(|(other, _)| *other != projection);
            let mut first = block_start + before.map(|(_, cut)| cut.len()).sum::<usize>();
            let mut end = first + own.len();
            // The stacked rows may run on from one matrix into the next.
            let mut rows = block(projection, 0..0, 0..d_model)?;
            for &other in fused {
                let size = size(other);
                rows.append(
                    axis,
                    block(other, first.min(size)..end.min(size), 0..d_model)?.view(),
                )?;
                (first, end) = (first.saturating_sub(size), end.saturating_sub(size));
            }
            Ok(rows)
        }
        _ => from(own.start),
    }
}
