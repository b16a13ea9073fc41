//! The whole work of one rank: greedy decoding, and its trace.

use std::path::Path;

use anyhow::Result;
use ndarray::Array2;
use sha2::{Digest, Sha256};

use super::Settings;
use super::batch::{Batch, Padding};
use super::device::{Device, Task};
use super::fault::{Bug, Effects, Place, Plan, Selection};
use super::forward::Forward;
use super::rank::Rank;
use super::transport::Transport;
use crate::launch::Reporter;
use crate::model::{Model, shard};
use crate::trace::{Decoding, Metadata, RankWriter};

/// One rank from start to end, on settings that have passed [`super::check`].
pub struct Work<'a> {
    pub transport: &'a dyn Transport,
    pub member: Option<&'a Reporter<'a>>,
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub prompts: &'a [Vec<u32>],
    /// Where the trace goes.
    pub folder: &'a Path,
}

impl Task for Work<'_> {
    type Output = Effects;

    fn run<D: Device>(self, device: &D) -> Result<Effects> {
        let Self {
            transport,
            member,
            model,
            settings,
            prompts,
            folder,
        } = self;
        let version = env!("CARGO_PKG_VERSION");
        let engine = format!(
            "difftest {version} ({}, {})",
            device.name(),
            transport.name()
        );
        let metadata = Metadata {
            model: Some(model.name.clone()),
            revision: model.revision.clone(),
            engine: Some(engine),
            world_size: Some(transport.ranks()),
            compute_dtype: Some(settings.dtype.into()),
            weight_dtype: Some(settings.dtype),
            decoding: Decoding::Greedy,
            layers: settings.layers.clone(),
            run_id: Some(run_id(settings, prompts)),
            ..Metadata::default()
        };
        let mut rank = Rank {
            device,
            transport,
            member,
            model,
            settings,
            plan: &Plan::new(&model.config, settings, prompts)?,
            effects: Effects::default(),
            trace: RankWriter::create(folder, transport.rank(), &metadata)?,
        };
        generate(&mut rank, prompts)?;
        rank.trace.finish()?;
        Ok(rank.effects)
    }
}

/// The engine is deterministic, so runs that are set up alike may as well be one.
fn run_id(settings: &Settings, prompts: &[Vec<u32>]) -> String {
    let Settings {
        tp,
        dtype,
        max_new_tokens,
        ignore_eos,
        padding,
        faults,
        ..
    } = settings;
    let run = format!(
        "{:?}",
        (
            tp,
            dtype,
            max_new_tokens,
            ignore_eos,
            padding,
            faults,
            prompts
        )
    );
    format!("{:.16x}", Sha256::digest(run))
}

/// Feeds the prompts, and then each choice.
fn generate<D: Device>(rank: &mut Rank<D>, prompts: &[Vec<u32>]) -> Result<()> {
    let (config, settings) = (&rank.model.config, rank.settings);
    let pad = config.pad_token;
    // In the trace, the names of what the decoder is fed begin with `prefix`, and `output_ids` is
    // `filler` where nothing was chosen.
    let (source, mut batch, prefix, filler) = match config.start_token {
        Some(start) => {
            let source = Batch::of_prompts(prompts, pad, Padding::Right, None);
            record_inputs(rank, "", &source)?;
            let first = Batch::of_step(0, &vec![Some(start); prompts.len()], pad);
            (Some(source), first, "decoder_", pad.into())
        }
        None => {
            let side = settings.padding.unwrap_or(Padding::Left);
            (None, Batch::of_prompts(prompts, pad, side, Some(0)), "", -1)
        }
    };
    let mut forward = Forward::new(rank, source, &batch)?;
    let ends_row = |id: u32| {
        id as usize >= config.sizes.vocab_size || (config.is_end(id) && !settings.ignore_eos)
    };
    for step in 0..settings.max_new_tokens {
        record_inputs(rank, prefix, &batch)?;
        let logits = forward.step(rank, &batch)?;
        let agreed = choose(rank, &batch, &logits)?;
        let chosen = own_choice(rank, &agreed, step);
        if records_tokens(rank) {
            let mut ids = batch.ids.mapv(|_| filler);
            for (row, column) in batch.last_columns().into_iter().enumerate() {
                ids[[row, column]] = chosen[row].map_or(filler, i64::from);
            }
            rank.trace.record_ids("output_ids", batch.start, &ids)?;
        }
        rank.trace.flush()?;
        // Rows end alike on all ranks, or one would wait in a collective for the rest.
        let fed = |(own, agreed): (&Option<u32>, Option<u32>)| {
            own.filter(|_| agreed.is_some_and(|id| !ends_row(id)))
        };
        let tokens = Vec::from_iter(chosen.iter().zip(agreed).map(fed));
        if tokens.iter().all(Option::is_none) {
            break;
        }
        batch = Batch::of_step(batch.end(), &tokens, pad);
    }
    Ok(())
}

/// The first rank speaks for all, unless they may differ.
fn records_tokens<D: Device>(rank: &Rank<D>) -> bool {
    let mut faults = rank.plan.at(Place::Selection).iter();
    rank.index() == 0 || faults.any(|fault| matches!(fault.bug, Bug::RanksDisagree { .. }))
}

fn record_inputs<D: Device>(rank: &mut Rank<D>, prefix: &str, batch: &Batch) -> Result<()> {
    if records_tokens(rank) {
        for (name, values) in [
            ("input_ids", batch.ids.mapv(i64::from)),
            ("attention_mask", batch.live.mapv(i64::from)),
        ] {
            rank.trace
                .record_ids(&format!("{prefix}{name}"), batch.start, &values)?;
        }
    }
    // The prompts are on disk before anything can go wrong.
    if prefix.is_empty() && batch.start.unwrap_or(0) == 0 {
        rank.trace.flush()?;
    }
    Ok(())
}

/// The greedy token of each row that has not ended, from this rank's `[batch, its tokens]` logits.
fn choose<D: Device>(
    rank: &mut Rank<D>,
    batch: &Batch,
    logits: &Array2<f32>,
) -> Result<Vec<Option<u32>>> {
    let mut local = Vec::new();
    for row in logits.rows() {
        let (index, logit) = argmax(row.iter().copied());
        local.extend([u32::try_from(index)?, logit.to_bits()]);
    }
    let gathered = rank.all_gather(&local)?;

    let vocabulary = rank.model.config.sizes.vocab_size;
    let mut chosen = Vec::new();
    for (row, span) in batch.spans().enumerate() {
        let live = !span.is_empty();
        let offer = |owner: usize| &gathered[owner * local.len() + 2 * row..][..2];
        let (owner, logit) = argmax((0..rank.ranks()).map(|r| f32::from_bits(offer(r)[1])));
        let index = offer(owner)[0] as usize;
        let right = shard::share(vocabulary, rank.ranks(), owner).start + index;
        let mut id = right;
        for fault in rank.faults(Place::Selection, batch) {
            id = match fault.bug {
                Bug::TokenSelection(Selection::Offset) => index,
                // The padding's logits are all zero, so only its first id can win.
                Bug::TokenSelection(Selection::Padding) if logit < 0.0 => vocabulary,
                _ => continue,
            };
            rank.effects.note(fault, live && id != right);
        }
        chosen.push(live.then_some(u32::try_from(id)?));
    }
    Ok(chosen)
}

/// The tokens that this rank takes at `step`, where all have `agreed` on those.
fn own_choice<D: Device>(
    rank: &mut Rank<D>,
    agreed: &[Option<u32>],
    step: usize,
) -> Vec<Option<u32>> {
    let config = &rank.model.config;
    let mut own = agreed.to_vec();
    for fault in rank.plan.at(Place::Selection) {
        if let Bug::RanksDisagree {
            rank: only,
            step: at,
        } = fault.bug
            && (only.unwrap_or(rank.ranks() - 1), at) == (rank.index(), step)
        {
            let vocabulary = config.sizes.vocab_size as u32;
            for id in own.iter_mut().flatten() {
                let mut others = (*id + 1..vocabulary).chain(0..*id);
                *id = others.find(|&other| !config.is_end(other)).unwrap_or(*id);
            }
            rank.effects.note(fault, own != agreed);
        }
    }
    own
}

/// The first of the largest values, and its index. NaN counts as minus infinity.
fn argmax(values: impl Iterator<Item = f32>) -> (usize, f32) {
    let larger = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
    values.enumerate().fold((0, f32::NEG_INFINITY), larger)
}

#[cfg(test)]
mod tests {
    use super::argmax;

    #[test]
    fn ties_go_to_the_lowest_index_and_nan_never_wins() {
        assert_eq!(argmax([f32::NAN, -2.0, -1.0, -1.0].into_iter()), (2, -1.0));
        assert_eq!(argmax([f32::NAN; 3].into_iter()).0, 0);
    }
}
