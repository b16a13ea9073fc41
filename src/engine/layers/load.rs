//! Reading a rank's shard of a sublayer.

use std::ops::Range;

use anyhow::{Context, Result};
use ndarray::{Array2, Axis, Slice};

use crate::engine::batch::Batch;
use crate::engine::device::Device;
use crate::engine::fault::{At, Bug, KvMapping, Place, Split, source_of, wrong_shard_ranks};
use crate::engine::rank::Rank;
use crate::model::architecture::{self, PositionBias, Projection, Sublayer};
use crate::model::shard::{self, share};

/// One rank's weights of one sublayer.
pub struct Shard<D: Device> {
    pub at: At,
    /// The query heads or hidden columns that it holds.
    pub units: Range<usize>,
    pub norm: Norm<D>,
    /// Of the queries, and of the keys.
    pub head_norms: Option<[Norm<D>; 2]>,
    pub position_bias: Option<BiasTable<D>>,
    pub post_norm: Option<Norm<D>>,
    linears: Vec<Linear<D>>,
}

pub struct Linear<D: Device> {
    description: architecture::Linear,
    /// `[out, in]`.
    pub weight: D::Tensor,
    /// `[1, out]`.
    pub bias: Option<D::Tensor>,
}

pub struct Norm<D: Device> {
    pub description: architecture::Norm,
    pub width: usize,
    /// `[1, width]`.
    pub weight: D::Tensor,
}

/// Some heads of a position bias.
pub struct BiasTable<D: Device> {
    pub first_head: usize,
    /// `[bucket, head]`.
    pub values: D::Tensor,
}

impl<D: Device> Shard<D> {
    /// Leaves out the `unused` projections.
    pub fn load(rank: &mut Rank<D>, at: At, unused: &[Projection]) -> Result<Self> {
        let (config, faults) = (&rank.model.config, rank.plan.at(Place::Weights(at)));
        let (sublayer, sizes) = (at.of(config), &config.sizes);
        let used = (sublayer.linears()).filter(|linear| !unused.contains(&linear.projection));
        let linears = used
            .map(|linear| Linear::load(rank, at, linear))
            .collect::<Result<_>>()?;

        let attention = sublayer.attention();
        let head_norms = attention
            .and_then(|own| own.head_norms.as_ref())
            .map(|norms| {
                let load = |norm| Norm::load(rank, norm, sizes.d_kv);
                anyhow::Ok([load(&norms.query)?, load(&norms.key)?])
            });
        let bias = attention.and_then(|own| own.bias.as_ref());
        let norm = |norm| Norm::load(rank, norm, sizes.d_model);
        let uneven = faults.iter().any(|fault| fault.bug == Bug::UnevenSplit);
        Ok(Self {
            at,
            units: split(rank, sublayer, rank.index(), uneven),
            norm: norm(&sublayer.norm)?,
            head_norms: head_norms.transpose()?,
            position_bias: bias.map(|bias| BiasTable::load(rank, bias)).transpose()?,
            post_norm: sublayer.post_norm.as_ref().map(norm).transpose()?,
            linears,
        })
    }

    pub fn linear(&self, projection: Projection) -> Result<&Linear<D>> {
        let found = (self.linears.iter()).find(|own| own.description.projection == projection);
        found.with_context(|| format!("{:?} has no {projection:?}", self.at))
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
        rank.record(&linear.description.name, batch, &projected)?;
        Ok(projected)
    }
}

impl<D: Device> Linear<D> {
    fn load(rank: &mut Rank<D>, at: At, linear: &architecture::Linear) -> Result<Self> {
        let (sublayer, device) = (at.of(&rank.model.config), rank.device);
        let mut faults = rank.plan.at(Place::Weights(at)).iter();
        let fault = faults.find(|fault| {
            fault.scope.has_rank(rank.index()) && fault.bug.weights(sublayer).contains(&linear)
        });
        let bug = fault.map(|fault| fault.bug);
        let part = |part, bug| read(rank, at, linear, part, bug);
        let weight = match bug {
            None => own_weight(rank, sublayer, linear)?,
            Some(_) => device.upload(&part(Part::Weight, bug)?)?,
        };
        let bias = (linear.has_bias)
            .then(|| device.upload(&part(Part::Bias, bug)?))
            .transpose()?;
        if let Some(fault) = fault.filter(|fault| !rank.effects.seen(fault)) {
            let (changed, loaded) = match (fault.bug, &bias) {
                (Bug::MissingBias(_), Some(bias)) => (Part::Bias, bias),
                _ => (Part::Weight, &weight),
            };
            let right = part(changed, None)?.mapv_into(|x| rank.settings.dtype.round(x));
            rank.effects.note(fault, device.download(loaded)? != right);
        }
        Ok(Self {
            description: linear.clone(),
            weight,
            bias,
        })
    }
}

impl<D: Device> Norm<D> {
    pub fn load(rank: &Rank<D>, norm: &architecture::Norm, width: usize) -> Result<Self> {
        Ok(Self {
            description: norm.clone(),
            width,
            weight: rank.load(&norm.weight(), 0..1, 0..width)?,
        })
    }
}

impl<D: Device> BiasTable<D> {
    /// Loads the rank's own heads, or all of them if a fault will reach for another's.
    fn load(rank: &Rank<D>, bias: &PositionBias) -> Result<Self> {
        let all = rank.model.config.sizes.heads;
        let strays = |bug| matches!(bug, Bug::PositionBiasOffset(_) | Bug::UnevenSplit);
        let heads = if rank.plan.bugs().any(strays) {
            0..all
        } else {
            rank.share(all)
        };
        Ok(Self {
            first_head: heads.start,
            values: rank.load(&bias.table, 0..bias.buckets, heads)?,
        })
    }
}

/// The rank's tokens of the embedding or the head, `[token, d_model]`.
pub fn table<D: Device>(rank: &Rank<D>, name: &str) -> Result<D::Tensor> {
    let sizes = &rank.model.config.sizes;
    rank.load(name, rank.share(sizes.vocab_size), 0..sizes.d_model)
}

/// Takes what was kept from the last step, or else loads it.
pub fn kept_or<T>(kept: &mut Option<T>, load: impl FnOnce() -> Result<T>) -> Result<T> {
    kept.take().map_or_else(load, Ok)
}

/// The query heads or hidden columns of rank `owner`, with or without the remainder.
fn split<D: Device>(
    rank: &Rank<D>,
    sublayer: &Sublayer,
    owner: usize,
    lose_remainder: bool,
) -> Range<usize> {
    let units = shard::cut(sublayer.output.projection, &rank.model.config.sizes).units;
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
    sublayer: &Sublayer,
    linear: &architecture::Linear,
) -> Result<D::Tensor> {
    let sizes = &rank.model.config.sizes;
    let cut = shard::cut(linear.projection, sizes);
    let held = cut.held(split(rank, sublayer, rank.index(), false));
    let along = held.start * cut.unit_width..held.end * cut.unit_width;
    match cut.is_row_parallel {
        true => rank.load(&linear.weight(), 0..sizes.d_model, along),
        false => rank.load(&linear.weight(), along, 0..sizes.d_model),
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
    at: At,
    linear: &architecture::Linear,
    part: Part,
    bug: Option<Bug>,
) -> Result<Array2<f32>> {
    type Linear = architecture::Linear;
    let (config, weights) = (&rank.model.config, &rank.model.weights);
    let (sizes, sublayer) = (&config.sizes, at.of(config));
    let (index, ranks, d_model) = (rank.index(), rank.ranks(), sizes.d_model);
    let plan = |linear: &Linear| shard::cut(linear.projection, sizes);
    let name = |linear: &Linear| match part {
        Part::Weight => Ok(linear.weight()),
        Part::Bias => (linear.bias()).with_context(|| format!("{} has no bias", linear.name)),
    };
    if part == Part::Bias && matches!(bug, Some(Bug::MissingBias(_))) {
        return Ok(Array2::zeros(read(rank, at, linear, part, None)?.dim()));
    }
    if part == Part::Bias && plan(linear).is_row_parallel {
        return weights.read(&name(linear)?, 0..1, 0..d_model);
    }

    // `cut` runs along the axis that is split among ranks, and `across` along d_model.
    let axis = Axis(usize::from(
        part == Part::Bias || plan(linear).is_row_parallel,
    ));
    let block = |linear: &Linear, cut: Range<usize>, across: Range<usize>| match part {
        Part::Bias => weights.read(&name(linear)?, 0..1, cut),
        Part::Weight if axis == Axis(0) => weights.read(&name(linear)?, cut, across),
        Part::Weight => weights.read(&name(linear)?, across, cut),
    };
    let size = |linear: &Linear| plan(linear).width();
    let (units, unit) = (plan(linear).units, plan(linear).unit_width);
    let cut_of = |linear: &Linear, owner| {
        let held = plan(linear).held(split(rank, sublayer, owner, bug == Some(Bug::UnevenSplit)));
        held.start * unit..held.end * unit
    };
    let own = cut_of(linear, index);
    let from = |start: usize| block(linear, start..start + own.len(), 0..d_model);
    let pick = |source: &dyn Fn(usize) -> usize| {
        let sources = Vec::from_iter((0..own.len()).map(source));
        Ok(block(linear, 0..size(linear), 0..d_model)?.select(axis, &sources))
    };

    match bug {
        Some(Bug::WrongSplitAxis { variant, .. }) => match variant {
            // A bias has no other axis.
            Split::Reshape if part == Part::Bias => from(own.start),
            Split::Reshape => {
                let mut shape = [d_model; 2];
                shape[axis.index()] = own.len();
                let wrong = block(linear, 0..size(linear), rank.share(d_model))?;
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
            from(cut_of(linear, if index == holder { other } else { index }).start)
        }
        Some(Bug::KvHeadMapping(KvMapping::Shard)) => from(index % units * unit),
        Some(bug @ Bug::FusedSplit) => {
            // The rank's block begins where its right cuts add up to, and holds its parts in turn.
            let fused = bug.weights(sublayer);
            let cuts = fused.iter().map(|&other| (other, cut_of(other, index)));
            let block_start: usize = cuts.clone().map(|(_, cut)| cut.start).sum();
            let before = cuts.take_while(|(other, _)| *other != linear);
            let mut first = block_start + before.map(|(_, cut)| cut.len()).sum::<usize>();
            let mut end = first + own.len();
            // The stacked rows may run on from one matrix into the next.
            let mut rows = block(linear, 0..0, 0..d_model)?;
            for &other in &fused {
                let size = size(other);
                rows.append(
                    axis,
                    block(other, first.min(size)..end.min(size), 0..d_model)?.view(),
                )?;
                (first, end) = (first.saturating_sub(size), end.saturating_sub(size));
            }
            Ok(rows)
        }
        Some(Bug::QkPermutation(_)) => pick(&|i| {
            let channel = i % unit;
            own.start + i - channel + channel / 2 + channel % 2 * unit.div_ceil(2)
        }),
        Some(Bug::WrongWeight { from: other, .. }) if part == Part::Weight => {
            let source = source_of(at, other, config).into_iter();
            let mut alike = source.flat_map(Sublayer::linears);
            let other = alike.find(|other| other.projection == linear.projection);
            block(
                other.context("the other block has no such weight")?,
                own.clone(),
                0..d_model,
            )
        }
        Some(Bug::UnloadedWeights {
            axis: along, span, ..
        }) if part == Part::Weight => {
            let (held, length) = match Axis(along) == axis {
                true => (own.clone(), size(linear)),
                false => (0..d_model, d_model),
            };
            let local = |index: usize| index.clamp(held.start, held.end) - held.start;
            let (unloaded, mut values) = (span.indices(length), from(own.start)?);
            let unloaded = Slice::from(local(unloaded.start)..local(unloaded.end));
            values.slice_axis_mut(Axis(along), unloaded).fill(0.0);
            Ok(values)
        }
        _ => from(own.start),
    }
}
