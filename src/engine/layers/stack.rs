//! A stack, from its embedding to its final norm.

use anyhow::Result;

use super::attention::{Context, Encoded, attend};
use super::cache::Cache;
use super::load::{self, Norm, Shard};
use super::{feed_forward, norm, reduce};
use crate::engine::batch::{Batch, Prompts};
use crate::engine::device::Device;
use crate::engine::fault::{At, Bug, Place, StrayRow};
use crate::engine::rank::Rank;
use crate::model::architecture::{Core, Projection};

/// What a rank holds of one stack.
pub struct Stack<D: Device> {
    /// Among the config's stacks.
    index: usize,
    prompts: Prompts,
    /// Otherwise it holds one sublayer's weights at a time.
    keeps_weights: bool,
    sublayers: Vec<(Option<Shard<D>>, Cache<D>)>,
    final_norm: Norm<D>,
}

impl<D: Device> Stack<D> {
    /// `first` is the batch that it will be fed first.
    pub fn new(rank: &Rank<D>, index: usize, first: &Batch, keeps_weights: bool) -> Result<Self> {
        let config = &rank.model.config;
        let stack = &config.stacks[index];
        Ok(Self {
            index,
            prompts: Prompts::of(first),
            keeps_weights,
            sublayers: stack.sublayers.iter().map(|_| (None, None)).collect(),
            final_norm: Norm::load(rank, &stack.final_norm, config.sizes.d_model)?,
        })
    }

    /// Each rank looks up the tokens that it owns in `table`, and the ranks sum.
    pub fn embed(&self, rank: &mut Rank<D>, batch: &Batch, table: &D::Tensor) -> Result<D::Tensor> {
        let (config, device) = (&rank.model.config, rank.device);
        let (stack, own) = (
            &config.stacks[self.index],
            rank.share(config.sizes.vocab_size),
        );
        let partial = rank.compute(Place::Embedding(self.index), batch, |bugs| {
            let row = |&id: &u32| match (id as usize, bugs) {
                (id, _) if own.contains(&id) => Some(id - own.start),
                (_, [Bug::VocabMask(StrayRow::First)]) => Some(0),
                (id, [Bug::VocabMask(StrayRow::Nearest)]) => {
                    Some(id.clamp(own.start, own.end - 1) - own.start)
                }
                _ => None,
            };
            device.embed(table, &Vec::from_iter(batch.ids.iter().map(row)))
        })?;
        let mut x = device.upload(&rank.all_reduce(device.download(&partial)?)?)?;
        if stack.embedding_scale != 1.0 {
            x = device.scale(&x, stack.embedding_scale)?;
        }
        rank.record(&stack.embedding(), batch, &x)?;
        Ok(x)
    }

    /// All that follows [`Self::embed`], whose result is `x`.
    pub fn run(
        &mut self,
        rank: &mut Rank<D>,
        batch: &Batch,
        mut x: D::Tensor,
        encoded: Option<&Encoded<D>>,
    ) -> Result<D::Tensor> {
        let (config, stack) = (&rank.model.config, self.index);
        let context = Context {
            batch,
            prompts: &self.prompts,
            encoded,
        };
        let mut previous = None;
        for (index, (kept, cache)) in self.sublayers.iter_mut().enumerate() {
            let at = At { stack, index };
            let sublayer = at.of(config);
            if !rank.settings.runs(sublayer.block) {
                // The next block's input goes by the name of this one's output.
                let next = config.stacks[stack].sublayers.get(index + 1);
                let is_input = next.is_some_and(|next| rank.settings.runs(next.block));
                for name in sublayer.results.iter().filter(|_| is_input) {
                    rank.record(name, batch, &x)?;
                }
                continue;
            }
            // The encoder's keys and values are projected once.
            let unused: &[_] = match sublayer.attention() {
                Some(attention) if attention.is_cross && cache.is_some() => {
                    &[Projection::Key, Projection::Value]
                }
                _ => &[],
            };
            let shard = load::kept_or(kept, || Shard::load(rank, at, unused))?;

            let normed = norm(rank, Some(Place::Norm(at)), &shard.norm, batch, &x)?;
            let hidden = match &sublayer.core {
                Core::Attention(own) => attend(rank, &shard, own, cache, &context, &normed)?,
                Core::Activation(own) => feed_forward(rank, &shard, *own, batch, &normed)?,
            };
            x = reduce::into_residual(rank, &shard, batch, &hidden, &x, &mut previous)?;

            *kept = self.keeps_weights.then_some(shard);
            // A whole sequence has no next step.
            if batch.start.is_none() {
                *cache = None;
            }
            // After the first step a block's checkpoints are small, and a file for each step is enough.
            if sublayer.attention().is_none() && batch.start.unwrap_or(0) == 0 {
                rank.trace.flush()?;
            }
        }
        norm(
            rank,
            Some(Place::FinalNorm(stack)),
            &self.final_norm,
            batch,
            &x,
        )
    }
}
