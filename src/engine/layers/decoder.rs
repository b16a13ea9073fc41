//! A stack that runs step by step, from its embedding to the logits.

use anyhow::Result;
use ndarray::{Array2, Axis};

use super::layout::{Kind, Projection, Stack, Sublayer};
use super::load::{self, Shard};
use super::{embed, norm, run_sublayer};
use crate::engine::batch::Batch;
use crate::engine::device::Device;
use crate::engine::fault::{Bug, Place, Scale};
use crate::engine::rank::Rank;
use crate::model::HEAD;

/// A sublayer's keys and values, once it has run.
pub type Cache<D> = Option<(<D as Device>::Tensor, <D as Device>::Tensor)>;

/// What a rank keeps between steps of decoding. If the device has no room for the weights, each is
/// loaded when it is needed and dropped after.
pub struct Decoder<D: Device> {
    stack: Stack,
    has_room: bool,
    /// This rank's tokens, `[token, d_model]`.
    embedding: Option<D::Tensor>,
    /// The same tokens of the head, unless it is tied.
    head: Option<D::Tensor>,
    sublayers: Vec<(Sublayer, Option<Shard<D>>, Cache<D>)>,
    final_norm: D::Tensor,
}

impl<D: Device> Decoder<D> {
    /// `embedding` saves loading that table again.
    pub fn new(rank: &Rank<D>, stack: Stack, embedding: Option<D::Tensor>) -> Result<Self> {
        let config = &rank.model.config;
        let size = |projection: &Projection| projection.size(config);
        let tables = config.vocab_size * if is_tied(rank) { 1 } else { 2 };
        let projections = stack
            .sublayers(config)
            .flat_map(|at| at.projections(config));
        let values = (tables + projections.map(size).sum::<usize>()).saturating_mul(config.d_model);
        Ok(Self {
            has_room: values <= rank.device.room() / rank.settings.dtype.bytes(),
            sublayers: stack.sublayers(config).map(|at| (at, None, None)).collect(),
            final_norm: load::norm(rank, Place::FinalNorm(stack))?,
            head: None,
            embedding,
            stack,
        })
    }

    /// Feeds `batch`. Returns the logits of this rank's tokens at each row's last position,
    /// `[batch, token]`.
    pub fn step(
        &mut self,
        rank: &mut Rank<D>,
        batch: &Batch,
        attend: impl Fn(&mut Rank<D>, &Shard<D>, &mut Cache<D>, &D::Tensor) -> Result<D::Tensor>,
    ) -> Result<Array2<f32>> {
        let config = &rank.model.config;
        let table = taken(&mut self.embedding, || {
            load::table(rank, config.embedding())
        })?;
        let mut x = embed(rank, self.stack, batch, &table)?;
        self.embedding = self.has_room.then_some(table);
        for (at, kept, cache) in &mut self.sublayers {
            // The encoder's keys and values are projected once.
            let unused: &[_] = match at.kind == Kind::CrossAttention && cache.is_some() {
                true => &[Projection::Key, Projection::Value],
                false => &[],
            };
            let shard = taken(kept, || Shard::load(rank, *at, unused))?;
            x = run_sublayer(rank, &shard, batch, &x, |rank, x| {
                attend(rank, &shard, cache, x)
            })?;
            *kept = self.has_room.then_some(shard);
        }
        let x = norm(
            rank,
            Place::FinalNorm(self.stack),
            batch,
            &x,
            &self.final_norm,
        )?;

        // No token is chosen before the shortest row's end, so the head skips those positions.
        let last = batch.last_columns();
        let skipped = last.iter().copied().min().unwrap_or(0);
        let (width, tail) = (batch.positions(), batch.skip(skipped));
        let rows = (0..batch.size() * width).filter(|row| row % width >= skipped);
        let x = rank.device.embed(&x, &Vec::from_iter(rows.map(Some)))?;
        let logits = self.logits(rank, &tail, &x)?;
        let rows = (last.iter().enumerate()).map(|(b, last)| b * tail.positions() + last - skipped);
        Ok(logits.select(Axis(0), &Vec::from_iter(rows)))
    }

    fn logits(&mut self, rank: &mut Rank<D>, batch: &Batch, x: &D::Tensor) -> Result<Array2<f32>> {
        let (config, device) = (&rank.model.config, rank.device);
        let kept = if is_tied(rank) {
            &mut self.embedding
        } else {
            &mut self.head
        };
        let head = taken(kept, || load::table(rank, HEAD))?;
        let root = (config.d_model as f32).sqrt();
        let logits = rank.compute(Place::Head, batch, |bugs| {
            let factor = match bugs {
                [Bug::OutputScale(Some(Scale::Inverted))] => root,
                // Every other fault here drops the scale where it belongs, or adds it where not.
                _ if config.scales_head() == bugs.is_empty() => root.recip(),
                _ => 1.0,
            };
            device.matmul(&device.scale(x, factor)?, &head)
        })?;
        *kept = self.has_room.then_some(head);
        rank.record("lm_head", batch, &logits)
    }
}

fn is_tied<D: Device>(rank: &Rank<D>) -> bool {
    (rank.model.weights).are_one([rank.model.config.embedding(), HEAD])
}

fn taken<T>(kept: &mut Option<T>, load: impl FnOnce() -> Result<T>) -> Result<T> {
    kept.take().map_or_else(load, Ok)
}
