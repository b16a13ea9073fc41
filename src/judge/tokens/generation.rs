//! What the engine said, beside what greedy decoding in f32 says.

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::options::Options;
use crate::outcome::{Continuation, Fork, Generation};
use crate::reference::ops::{argmax, log_probability};
use crate::reference::{Batch, Matrix, Sequence};
use crate::replay::{F32Pass, Recorded, Replay, Value};

/// Each token after the reference leaves the engine's path costs a pass over the weights.
const MOST_PASSES: usize = 64;
/// How far the reference may go on after an engine that stopped by itself, if no limit is known.
const DEFAULT_LENGTH: usize = 16;

/// `batch` holds all of the trace's tokens, and `f32_pass` has been fed the context's part of them.
/// The flag is set if the reference was stopped early.
pub fn compare(
    context: &ReplayContext,
    batch: &Batch,
    f32_pass: &mut F32Pass,
    options: &Options,
) -> Result<(Vec<Generation>, bool)> {
    let (model, logits) = (context.model, context.graph.logits());
    let (rows, positions) = context.recording.shape(logits);
    let of_engine = |id, is_known: bool| {
        is_known
            .then(|| Replay::exact().resolve(context, id))
            .transpose()
    };
    // A soft cap may have to be replayed, on the engine's own product.
    let has_logits = context.is_known(logits) || context.is_known(context.graph.head());
    let engine_logits = of_engine(logits, has_logits)?.and_then(|mut values| values.pop());
    let engine_logprobs =
        of_engine(logits + 1, context.is_known(logits + 1))?.and_then(|mut values| values.pop());
    let paths: Vec<Path> = (0..rows).map(|b| Path::of(context, batch, b)).collect();
    let engine: Vec<Vec<u32>> = (paths.iter().enumerate())
        .map(|(b, path)| engine_tokens(context, batch, b, path, engine_logits.as_ref()))
        .collect();

    let eos = &model.config.eos_tokens[..];
    let ignore_eos = options.ignore_eos
        || engine
            .iter()
            .any(|tokens| tokens.iter().rev().skip(1).any(|id| eos.contains(id)));
    let longest = engine.iter().map(Vec::len).max().unwrap_or(0);
    let was_cut = engine
        .iter()
        .any(|tokens| tokens.last().is_some_and(|id| !eos.contains(id)));
    let length = options.max_new_tokens.unwrap_or(if was_cut {
        longest
    } else {
        longest.max(DEFAULT_LENGTH)
    });

    let on_engine_path = (positions > 0).then(|| f32_pass.logits()).transpose()?;
    let mut greedy = Greedy {
        texts: vec![(Vec::new(), 0.0); rows],
        length,
        stops: if ignore_eos { &[] } else { eos },
    };
    let last = context.graph.stacks.len() - 1;
    if let Some(logits) = &on_engine_path {
        let fed = &context.recording.batch.sequences[last];
        greedy.follow(
            fed,
            |b, i| paths[b].steps.get(i).copied(),
            logits.rank(0),
            0,
        );
    }
    // The prompts end together, so that a pass has only the last positions to compute.
    let opening = paths
        .iter()
        .map(|path| path.opening.len())
        .max()
        .unwrap_or(1);
    let mut passes = 0..MOST_PASSES;
    while let Some(shortest) = greedy.shortest().filter(|_| passes.next().is_some()) {
        let texts = paths.iter().zip(&greedy.texts);
        let texts: Vec<_> = texts
            .map(|(path, (tokens, _))| {
                (
                    opening - path.opening.len(),
                    [&path.opening[..], tokens].concat(),
                )
            })
            .collect();
        let fed = Sequence::padded(&texts, model.config.pad_token);
        let batch = Batch {
            sequences: [&batch.sequences[..last], std::slice::from_ref(&fed)].concat(),
            chosen: fed.ids.mapv(|_| None),
            prefill: opening,
        };
        let first = opening - 1 + shortest;
        let step = |b: usize, i: usize| {
            Some(opening - 1 + i).filter(|&t| fed.live.get([b, t]) == Some(&true))
        };
        greedy.follow(&fed, step, &f32_pass.logits_from(batch, first)?, first);
    }

    let was_stopped = greedy.shortest().is_some();
    let generation = |b: usize| {
        let ((tokens, score), engine) = (greedy.texts[b].clone(), engine[b].clone());
        // The engine's logits at a choice that it made at padding are not known.
        let is_scored = context.recording.prompt_ends[b] == context.recording.first_choices[b];
        // The row of the logits that token `i` was chosen from.
        let row = |i: usize| {
            let t = paths[b].steps.get(i).filter(|&&t| t < positions)?;
            Some(b * positions + t)
        };
        let at = |value: &Value, i: usize, id: u32| {
            value
                .rank(0)
                .get([row(i)?, id as usize])
                .copied()
                .map(f64::from)
        };
        let logprob = |(i, &id): (usize, &u32)| match (&engine_logits, &engine_logprobs) {
            (Some(logits), _) => {
                let logits = logits.rank(0).row(at(logits, i, id).and(row(i))?);
                Some(log_probability(logits, id as usize).into())
            }
            (None, logprobs) => at(logprobs.as_ref()?, i, 0),
        };
        let fork = tokens
            .iter()
            .zip(&engine)
            .position(|(a, b)| a != b)
            .and_then(|t| {
                let margin = |logits: &Value| {
                    Some(at(logits, t, tokens[t])? - at(logits, t, engine[t])?)
                        .filter(|x| x.is_finite())
                };
                let own = margin(on_engine_path.as_ref()?)?;
                Some(Fork {
                    position: t,
                    margin: own,
                    drift: engine_logits
                        .as_ref()
                        .filter(|_| is_scored || t > 0)
                        .and_then(margin)
                        .map(|theirs| (own - theirs).abs()),
                })
            });
        let prompts = &batch.sequences[0];
        let prompt_tokens: Vec<u32> = match last {
            0 => paths[b].opening.clone(),
            _ => prompts.places(b).map(|t| prompts.ids[[b, t]]).collect(),
        };
        let engine_score = engine.iter().enumerate().map(logprob).sum::<Option<f64>>();
        Generation {
            prompt: model
                .tokenizer
                .as_ref()
                .map(|tokenizer| tokenizer.decode(&prompt_tokens)),
            prompt_tokens,
            reference: Continuation {
                tokens,
                score: Some(score).filter(|x| x.is_finite()),
            },
            engine: Continuation {
                score: engine_score.filter(|x| x.is_finite() && !engine.is_empty() && is_scored),
                tokens: engine,
            },
            fork,
        }
    };
    Ok(((0..rows).map(generation).collect(), was_stopped))
}

/// One row of what the engine fed its last stack.
struct Path {
    /// The tokens before the first choice: the prompt, or a start token. Never empty.
    opening: Vec<u32>,
    /// The position at which each token is chosen.
    steps: Vec<usize>,
}

impl Path {
    fn of(context: &ReplayContext, batch: &Batch, b: usize) -> Self {
        let fed = &batch.sequences[context.graph.stacks.len() - 1];
        let first = context.recording.prompt_ends[b];
        let given = fed.places(b).take_while(|&t| t <= first);
        let mut opening: Vec<u32> = given.map(|t| fed.ids[[b, t]]).collect();
        if opening.is_empty() {
            opening.push(
                context
                    .graph
                    .start_token
                    .unwrap_or(context.model.config.pad_token),
            );
        }
        Self {
            opening,
            steps: fed.places(b).filter(|&t| t >= first).collect(),
        }
    }
}

/// The tokens that the engine chose for row `b`. A trace that does not list them shows all but the
/// last in what the decoder was fed, and the last in its logits.
fn engine_tokens(
    context: &ReplayContext,
    batch: &Batch,
    b: usize,
    path: &Path,
    logits: Option<&Value>,
) -> Vec<u32> {
    let fed = &batch.sequences[context.graph.stacks.len() - 1];
    if batch.chosen.iter().any(Option::is_some) {
        let first = context.recording.first_choices[b];
        let token = |&t: &usize| match t < first {
            true => fed.ids.get([b, first]).copied(),
            false => batch.chosen[[b, t]],
        };
        return path.steps.iter().map_while(token).collect();
    }
    let mut tokens: Vec<u32> = path
        .steps
        .iter()
        .skip(1)
        .map(|&t| fed.ids[[b, t]])
        .collect();
    let (_, positions) = context.recording.shape(context.graph.logits());
    if let Some((logits, t)) = logits.zip(path.steps.last().filter(|&&t| t < positions)) {
        tokens.push(argmax(logits.rank(0).row(b * positions + t)) as u32);
    }
    let eos = &context.model.config.eos_tokens;
    let end = tokens.iter().position(|id| eos.contains(id));
    tokens.truncate(end.map_or(tokens.len(), |end| end + 1));
    tokens
}

/// Greedy decoding that takes from each pass as many tokens as it can.
struct Greedy<'a> {
    /// Each row's tokens so far, and the sum of their log-probabilities.
    texts: Vec<(Vec<u32>, f64)>,
    length: usize,
    stops: &'a [u32],
}

impl Greedy<'_> {
    fn has_ended(&self, b: usize) -> bool {
        let tokens = &self.texts[b].0;
        tokens.len() >= self.length || tokens.last().is_some_and(|id| self.stops.contains(id))
    }

    /// The length of the shortest text that has not ended.
    fn shortest(&self) -> Option<usize> {
        let going = (0..self.texts.len()).filter(|&b| !self.has_ended(b));
        going.map(|b| self.texts[b].0.len()).min()
    }

    /// Reads `logits`, of the positions from `first` on, for as long as `fed` is what greedy
    /// decoding would have fed. Row `b` chooses its token `i` at position `step(b, i)`.
    fn follow(
        &mut self,
        fed: &Sequence,
        step: impl Fn(usize, usize) -> Option<usize>,
        logits: &Matrix,
        first: usize,
    ) {
        for (b, fed) in fed.ids.rows().into_iter().enumerate() {
            while !self.has_ended(b) {
                let (tokens, score) = &mut self.texts[b];
                let is_on_path =
                    |&t: &usize| t < fed.len() && tokens.last().is_none_or(|&last| last == fed[t]);
                let Some(t) = step(b, tokens.len()).filter(is_on_path) else {
                    break;
                };
                let logits = logits.row(b * (fed.len() - first) + t - first);
                let best = argmax(logits);
                tokens.push(best as u32);
                *score += f64::from(log_probability(logits, best));
            }
        }
    }
}
