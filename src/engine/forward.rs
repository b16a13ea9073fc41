//! One rank's share of the forward pass: an encoder if the model has one, the stack that decodes,
//! and the head.

use anyhow::Result;
use ndarray::{Array2, Axis};

use super::batch::Batch;
use super::device::Device;
use super::fault::{Bug, Place, Scale};
use super::layers::{Encoded, Stack, load};
use super::rank::Rank;
use crate::model::shard::cut;

/// What a rank keeps between steps of decoding. If the device has no room for the weights, each is
/// loaded when it is needed and dropped after.
pub struct Forward<D: Device> {
    encoded: Option<Encoded<D>>,
    decoder: Stack<D>,
    has_room: bool,
    /// This rank's tokens, `[token, d_model]`.
    embedding: Option<D::Tensor>,
    /// The same tokens of the head, unless it is tied.
    head: Option<D::Tensor>,
}

impl<D: Device> Forward<D> {
    /// Runs the encoder on `source`, if there is one. `first` is the batch that decoding begins with.
    pub fn new(rank: &mut Rank<D>, source: Option<Batch>, first: &Batch) -> Result<Self> {
        let config = &rank.model.config;
        let (mut embedding, mut encoded) = (None, None);
        if let Some(batch) = source {
            let table = embedding.insert(load::table(rank, config.embedding())?);
            let mut encoder = Stack::new(rank, 0, &batch, false)?;
            let embedded = encoder.embed(rank, &batch, table)?;
            let output = encoder.run(rank, &batch, embedded, None)?;
            encoded = Some(Encoded { batch, output });
        }

        let (last, sizes) = (config.stacks.len() - 1, &config.sizes);
        let linears = config.stacks[last]
            .sublayers
            .iter()
            .filter(|at| rank.settings.runs(at.block))
            .flat_map(|at| at.linears());
        let projections: usize = linears
            .map(|linear| cut(linear.projection, sizes).width())
            .sum();
        let tables = sizes.vocab_size * if is_tied(rank) { 1 } else { 2 };
        let values = (tables + projections).saturating_mul(sizes.d_model);
        let has_room = values <= rank.device.room() / rank.settings.dtype.bytes();
        Ok(Self {
            decoder: Stack::new(rank, last, first, has_room)?,
            head: None,
            encoded,
            has_room,
            embedding,
        })
    }

    /// Feeds `batch`. Returns the logits of this rank's tokens at each row's last position,
    /// `[batch, token]`.
    pub fn step(&mut self, rank: &mut Rank<D>, batch: &Batch) -> Result<Array2<f32>> {
        let name = rank.model.config.embedding();
        let table = load::kept_or(&mut self.embedding, || load::table(rank, name))?;
        let embedded = self.decoder.embed(rank, batch, &table)?;
        self.embedding = self.has_room.then_some(table);
        let x = self
            .decoder
            .run(rank, batch, embedded, self.encoded.as_ref())?;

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
        let head = &config.head;
        let kept = if is_tied(rank) {
            &mut self.embedding
        } else {
            &mut self.head
        };
        let weight = load::kept_or(kept, || load::table(rank, head.weight))?;
        let root = (config.sizes.d_model as f32).sqrt();
        let logits = rank.compute(Place::Head, batch, |bugs| {
            let factor = match bugs {
                [] => head.scale,
                [Bug::OutputScale(Some(Scale::Inverted))] => root,
                // Every other fault here adds a scale where there is none, or drops the one there is.
                _ if head.scale == 1.0 => root.recip(),
                _ => 1.0,
            };
            device.matmul(&device.scale(x, factor)?, &weight)
        })?;
        *kept = self.has_room.then_some(weight);
        let uncapped = rank.record("lm_head", batch, &logits)?;
        match head.soft_cap {
            Some(cap) => rank.record("logits", batch, &device.soft_cap(&logits, cap)?),
            None => Ok(uncapped),
        }
    }
}

fn is_tied<D: Device>(rank: &Rank<D>) -> bool {
    let config = &rank.model.config;
    (rank.model.weights).are_one([config.embedding(), config.head.weight])
}
