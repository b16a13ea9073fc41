//! Attention's result a query and a head at a time, for fits that would take too many replays.

use std::collections::BTreeMap;

use anyhow::Result;
use ndarray::{Array1, Array2, s};

use super::attention::right_plan;
use super::lookup::{Keys, Query, is_self_attention};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::is_fitted;

/// Queries times keys times columns.
const MOST_VALUES: usize = 1 << 24;

/// One head of one query, against some keys.
pub struct Head {
    pub head: usize,
    /// The key/value head that it reads.
    pub shared: usize,
    /// `[keys]`, before they are divided by their sum.
    pub weights: Array1<f64>,
    /// `[keys, D]`: each key's value less the engine's result, times `scale`.
    pub gaps: Array2<f64>,
    /// `[D]`: the engine's result, and 1/σ, which is 0 at held-out channels.
    pub observed: Array1<f64>,
    pub scale: Array1<f64>,
}

impl Head {
    /// The weighted sum of these keys' gaps, and the sum of their weights.
    pub fn sums(&self, keys: impl IntoIterator<Item = usize>) -> (Array1<f64>, f64) {
        let (mut sum, mut total) = (Array1::zeros(self.gaps.ncols()), 0.0);
        for key in keys {
            sum.scaled_add(self.weights[key], &self.gaps.row(key));
            total += self.weights[key];
        }
        (sum, total)
    }
}

/// By batch row and column.
pub type Heads = BTreeMap<(usize, usize), Vec<Head>>;

/// `None` unless the checkpoint is self-attention's own result. One head alone would fit too much.
pub fn keys(clues: &Clues) -> Result<Option<Keys>> {
    let step = clues.step();
    let is_apt = is_self_attention(&step) && columns(clues) >= 2 * step.head_width();
    is_apt.then(|| Keys::new(&step, &clues.passes)).transpose()
}

fn columns(clues: &Clues) -> usize {
    let wrong = clues.assessment.wrong();
    wrong.map(|own| own.view.columns.len()).sum()
}

/// The wrong ranks' heads of the queries `at`, each against its `tokens`, as rows of `B·T` or
/// `None` for an empty slot. There are none if they would be too large.
pub fn heads(
    clues: &Clues,
    keys: &Keys,
    at: &[(usize, usize)],
    tokens: impl Fn(&Query) -> Vec<Option<usize>>,
) -> Result<Heads> {
    let (step, length, mut heads) = (clues.step(), keys.length, Heads::new());
    let queries = at.iter().filter_map(|&(b, t)| keys.query(b, t));
    if queries.map(|query| tokens(&query).len()).sum::<usize>() * columns(clues) > MOST_VALUES {
        return Ok(heads);
    }
    let plan = right_plan(&step)?;
    let inputs = clues.values(&step.node().inputs)?;
    let d = step.head_width();
    let group = inputs[0].rank(0).ncols() / inputs[1].rank(0).ncols();
    for comparison in clues.assessment.wrong() {
        let view = &comparison.view;
        let [q, k, v] = [0, 1, 2].map(|i| &**inputs[i].rank(view.ranks[0]));
        let turned = step.backend.rotate(&plan, [q, k]);
        let [q, k] = turned.as_ref().map_or([q, k], |[q, k]| [q, k]);
        for (i, &row) in view.rows.iter().enumerate() {
            let (b, column) = (row / length, row % length);
            let Some(query) = keys.query(b, column).filter(|_| at.contains(&(b, column))) else {
                continue;
            };
            let tokens = tokens(&query);
            for first in (0..view.columns.len() / d).map(|slot| slot * d) {
                let head = view.columns[first] / d;
                let (own, shared) = (head * d..(head + 1) * d, head / group);
                let bias = (plan.biases.as_ref()).map(|biases| biases.of(b, head, column));
                let scores = Array1::from_iter(tokens.iter().map(|&token| {
                    let Some(token) = token else { return 0.0 };
                    let key = k.slice(s![token, shared * d..(shared + 1) * d]);
                    let score = plan.scale * q.slice(s![row, own.clone()]).dot(&key);
                    let score = (plan.soft_cap).map_or(score, |cap| cap * (score / cap).tanh());
                    f64::from(score + bias.map_or(0.0, |bias| bias[token % length]))
                }));
                let largest = scores.fold(f64::MIN, |a, &b| a.max(b));
                let observed = view.observed.slice(s![i, first..first + d]).mapv(f64::from);
                let scale = Array1::from_shape_fn(d, |c| {
                    f64::from(is_fitted(i, first + c)) / f64::from(comparison.sigma[[i, first + c]])
                });
                let gaps = Array2::from_shape_fn((tokens.len(), d), |(key, c)| {
                    let value = tokens[key].map_or(0.0, |token| v[[token, shared * d + c]]);
                    (f64::from(value) - observed[c]) * scale[c]
                });
                heads.entry((b, column)).or_default().push(Head {
                    head,
                    shared,
                    weights: (scores - largest).exp(),
                    gaps,
                    observed,
                    scale,
                });
            }
        }
    }
    Ok(heads)
}
