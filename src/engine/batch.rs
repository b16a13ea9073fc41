//! The tokens that go through a stack together.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use ndarray::{Array2, s};
use serde::{Deserialize, Serialize};

use crate::model::Config;
use crate::support::limits;

/// The side on which short prompts are filled up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Padding {
    Left,
    Right,
}

/// Tokens, `[batch, position]`. A tensor over them has one row for each, in row-major order.
pub struct Batch {
    pub ids: Array2<u32>,
    /// False at padding.
    pub live: Array2<bool>,
    /// Its first position, in a sequence that grows step by step; none for a whole sequence.
    pub start: Option<usize>,
    /// Whether an earlier pass has filled the cache.
    pub is_cached: bool,
}

impl Batch {
    pub fn of_prompts(prompts: &[Vec<u32>], pad: u32, side: Padding, start: Option<usize>) -> Self {
        let width = longest(prompts);
        let tokens = Array2::from_shape_fn((prompts.len(), width), |(b, p)| {
            let before = match side {
                Padding::Left => width - prompts[b].len(),
                Padding::Right => 0,
            };
            prompts[b].get(p.checked_sub(before)?).copied()
        });
        Self::new(&tokens, pad, start)
    }

    /// One step of decoding. A row that has ended has no token.
    pub fn of_step(position: usize, tokens: &[Option<u32>], pad: u32) -> Self {
        let tokens = Array2::from_shape_fn((tokens.len(), 1), |(b, _)| tokens[b]);
        Self::new(&tokens, pad, Some(position))
    }

    fn new(tokens: &Array2<Option<u32>>, pad: u32, start: Option<usize>) -> Self {
        Self {
            ids: tokens.mapv(|token| token.unwrap_or(pad)),
            live: tokens.mapv(|token| token.is_some()),
            start,
            is_cached: start.is_some_and(|start| start > 0),
        }
    }

    /// The same rows without their first `count` positions.
    pub fn skip(&self, count: usize) -> Self {
        Self {
            ids: self.ids.slice(s![.., count..]).to_owned(),
            live: self.live.slice(s![.., count..]).to_owned(),
            start: Some(self.start.unwrap_or(0) + count),
            is_cached: self.is_cached,
        }
    }

    pub fn size(&self) -> usize {
        self.ids.nrows()
    }

    pub fn positions(&self) -> usize {
        self.ids.ncols()
    }

    /// The position that follows it.
    pub fn end(&self) -> usize {
        self.start.unwrap_or(0) + self.positions()
    }

    /// The unpadded columns of each row.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.live.rows().into_iter().map(|row| {
            let first = row.iter().position(|&live| live).unwrap_or(0);
            first..first + row.iter().filter(|&&live| live).count()
        })
    }

    /// The column at which each row's next token is chosen; 0 in a row that has ended.
    pub fn last_columns(&self) -> Vec<usize> {
        Vec::from_iter(self.spans().map(|span| span.end.saturating_sub(1)))
    }

    /// Whether two tensors over these tokens differ at an unpadded position.
    pub fn differ(&self, a: &Array2<f32>, b: &Array2<f32>) -> bool {
        let same = |(x, y): (&f32, &f32)| x == y || (x.is_nan() && y.is_nan());
        let rows = a.rows().into_iter().zip(b.rows());
        rows.zip(&self.live)
            .any(|((a, b), &live)| live && !a.iter().zip(b).all(same))
    }
}

/// Where the tokens lie in the first batch that a stack is fed. Generated tokens come after it.
pub struct Prompts {
    /// Each row's unpadded columns.
    pub spans: Vec<Range<usize>>,
    /// With the padding.
    pub width: usize,
}

impl Prompts {
    pub fn of(first: &Batch) -> Self {
        Self {
            spans: first.spans().collect(),
            width: first.positions(),
        }
    }

    /// Of `keys` columns, those that each row attends to: its prompt, and what it has generated.
    pub fn visible(&self, keys: usize, hides_padding: bool) -> Vec<[Range<usize>; 2]> {
        let runs = |span: &Range<usize>| match hides_padding {
            true => [span.clone(), self.width..keys],
            false => [0..self.width, self.width..keys],
        };
        self.spans.iter().map(runs).collect()
    }
}

pub fn longest(prompts: &[Vec<u32>]) -> usize {
    prompts.iter().map(Vec::len).max().unwrap_or(0)
}

/// Refuses prompts that the model cannot take, and sizes past the limits.
pub fn check(config: &Config, prompts: &[Vec<u32>], new_tokens: usize) -> Result<()> {
    let (rows, vocabulary) = (prompts.len(), config.sizes.vocab_size);
    ensure!(
        (1..=limits::BATCH).contains(&rows),
        "there are {rows} prompts: give 1 to {}",
        limits::BATCH
    );
    ensure!(
        (1..=limits::POSITIONS).contains(&new_tokens),
        "--max-new-tokens is {new_tokens}: use 1 to {}",
        limits::POSITIONS
    );
    for (number, prompt) in (1..).zip(prompts) {
        ensure!(
            (1..=limits::POSITIONS).contains(&prompt.len()),
            "prompt {number} has {} tokens: give it 1 to {}",
            prompt.len(),
            limits::POSITIONS
        );
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
            bail!("prompt {number} has token id {id}: this model's ids are below {vocabulary}");
        }
    }
    // With no encoder, prompt and output are one sequence, whose last token is never fed.
    let joined = longest(prompts) + new_tokens - 1;
    let sequences: &[_] = match config.start_token {
        Some(_) => &[(longest(prompts), "tokens"), (new_tokens, "new tokens")],
        None => &[(joined, "given and new tokens")],
    };
    for &(positions, what) in sequences {
        ensure!(
            positions <= limits::POSITIONS,
            "{positions} {what} pass the limit of {} in a row: use fewer",
            limits::POSITIONS
        );
        ensure!(
            rows * positions <= limits::TOKENS,
            "{rows} prompts of up to {positions} {what} pass the limit of {} tokens in a batch: \
             use fewer prompts or fewer {what}",
            limits::TOKENS
        );
    }
    Ok(())
}
