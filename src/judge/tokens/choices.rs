//! Checks that each greedy token is the largest logit, and is what the decoder is fed next.

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::Comparator;
use crate::reference::Matrix;
use crate::reference::ops::argmax;
use crate::replay::Recorded;
use crate::trace::Decoding;

/// Where logits must be replayed, a token is wrong if it loses by this many standard deviations
/// of what rounding does to its margin.
const DEVIATIONS: f64 = 10.0;

/// A token that should not have been chosen.
#[derive(Debug, Clone)]
pub struct WrongToken {
    /// Of the `B·T` rows of the logits.
    pub row: usize,
    pub chosen: usize,
    pub best: usize,
    /// How far its logit is behind; infinite for an id past the vocabulary.
    pub margin: f64,
    /// Set if the choice was right, and the decoder was then fed this token in its place.
    pub fed: Option<u32>,
}

/// The greedy tokens that are not the largest logit, or else the tokens that were not fed back.
pub fn check(context: &ReplayContext, comparator: &mut Comparator) -> Result<Vec<WrongToken>> {
    let wrong = not_largest(context, comparator)?;
    Ok(if wrong.is_empty() {
        not_fed(context)
    } else {
        wrong
    })
}

fn not_fed(context: &ReplayContext) -> Vec<WrongToken> {
    let batch = &context.recording.batch;
    let is_free = context.recording.trace.metadata.decoding != Decoding::Forced;
    let Some(fed) = batch.sequences.last().filter(|_| is_free) else {
        return Vec::new();
    };
    let not_fed = |((b, t), &chosen): ((usize, usize), &Option<u32>)| {
        // What a row is fed after its end does not matter.
        let (chosen, after) = (chosen?, fed.places(b).find(|&after| after > t)?);
        let next = batch.chosen[[b, after]].and(Some(fed.ids[[b, after]]))?;
        let (row, id) = (b * fed.ids.ncols() + t, chosen as usize);
        (next != chosen && !context.model.config.is_end(chosen)).then_some(WrongToken {
            row,
            chosen: id,
            best: id,
            margin: 0.0,
            fed: Some(next),
        })
    };
    batch.chosen.indexed_iter().filter_map(not_fed).collect()
}

fn not_largest(context: &ReplayContext, comparator: &mut Comparator) -> Result<Vec<WrongToken>> {
    let chosen = &context.recording.batch.chosen;
    if context.recording.trace.metadata.decoding != Decoding::Greedy
        || chosen.iter().all(Option::is_none)
    {
        return Ok(Vec::new());
    }
    let logits = context.graph.logits();
    let format = context.precision_of(logits).storage();
    let margin = |logits: &Matrix, token: &WrongToken| match logits.get([token.row, token.chosen]) {
        // An engine may compare its logits in a narrower format than it saves them in.
        Some(&own) => f64::from(format.round(logits[[token.row, token.best]]) - format.round(own)),
        None => f64::INFINITY,
    };

    // Each with the sum of squares of its margin's changes in the rounded replays.
    let mut suspects: Vec<(WrongToken, f64)> = Vec::new();
    let mut replays = 0;
    comparator.resolve(context, logits, |value| {
        if replays == 0 {
            for (row, chosen) in chosen
                .iter()
                .enumerate()
                .filter_map(|(row, id)| Some((row, (*id)? as usize)))
            {
                let on_rank = |rank: usize| {
                    let logits = value.rank(rank);
                    let token = WrongToken {
                        row,
                        chosen,
                        best: argmax(logits.row(row)),
                        margin: 0.0,
                        fed: None,
                    };
                    let is_finite = logits.row(row).iter().all(|x| x.is_finite());
                    Some(WrongToken {
                        margin: margin(logits, &token),
                        ..token
                    })
                    .filter(|token| is_finite && token.margin > 0.0)
                };
                // Ranks that hold their own copy of the logits may differ: any of them may have chosen.
                let copies = if value.is_shared() {
                    1
                } else {
                    context.ranks()
                };
                suspects.extend(
                    on_rank(0)
                        .filter(|_| (1..copies).all(|rank| on_rank(rank).is_some()))
                        .map(|token| (token, 0.0)),
                );
            }
        } else {
            for (token, squares) in suspects
                .iter_mut()
                .filter(|(token, _)| token.margin.is_finite())
            {
                *squares += (margin(value.rank(0), token) - token.margin).powi(2);
            }
        }
        replays += 1;
        !suspects.is_empty()
    })?;
    let is_beyond_noise = |(token, squares): &(WrongToken, f64)| {
        token.margin > DEVIATIONS * (squares / f64::from(replays)).sqrt()
    };
    suspects.retain(is_beyond_noise);
    if !suspects.is_empty() && !context.is_known(logits) {
        let ties = comparator.near_ties(context, &context.stretch(logits))?;
        suspects.retain(|(token, _)| ties.get(token.row) != Some(&true));
    }
    Ok(suspects.into_iter().map(|(token, _)| token).collect())
}
