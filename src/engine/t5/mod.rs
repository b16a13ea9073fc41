//! One rank's share of T5's forward pass.

mod attention;
pub mod buckets;

use anyhow::Result;
use ndarray::Array2;

use super::batch::Batch;
use super::device::Device;
use super::fault::Place;
use super::layers::layout::Stack;
use super::layers::load::{self, Shard};
use super::layers::{Decoder, embed, norm, run_sublayer};
use super::rank::Rank;
use crate::model;
use attention::{BiasTable, Context, attend};

pub struct T5<D: Device> {
    decoder: Decoder<D>,
    bias: BiasTable<D>,
    source: Batch,
    /// The encoder's output.
    encoded: D::Tensor,
}

impl<D: Device> T5<D> {
    /// Runs the encoder, holding one sublayer's weights at a time.
    pub fn encode(rank: &mut Rank<D>, shape: &model::T5, source: Batch) -> Result<Self> {
        let (config, stack) = (&rank.model.config, Stack::Encoder);
        let embedding = load::table(rank, config.embedding())?;
        let context = Context {
            batch: &source,
            bias: &BiasTable::load(rank, shape, stack)?,
            encoder: None,
        };
        let mut x = embed(rank, stack, &source, &embedding)?;
        for sublayer in stack.sublayers(config) {
            let shard = Shard::load(rank, sublayer, &[])?;
            x = run_sublayer(rank, &shard, &source, &x, |rank, x| {
                attend(rank, &shard, &mut None, &context, x)
            })?;
        }
        let weight = load::norm(rank, Place::FinalNorm(stack))?;
        Ok(Self {
            encoded: norm(rank, Place::FinalNorm(stack), &source, &x, &weight)?,
            decoder: Decoder::new(rank, Stack::Decoder, Some(embedding))?,
            bias: BiasTable::load(rank, shape, Stack::Decoder)?,
            source,
        })
    }

    /// As [`Decoder::step`].
    pub fn decode(&mut self, rank: &mut Rank<D>, batch: &Batch) -> Result<Array2<f32>> {
        let context = Context {
            batch,
            bias: &self.bias,
            encoder: Some((&self.source, &self.encoded)),
        };
        self.decoder.step(rank, batch, |rank, shard, cache, x| {
            attend(rank, shard, cache, &context, x)
        })
    }
}
