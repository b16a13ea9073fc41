//! A router's choice of experts, which is judged by its margin as a greedy token is.

use std::sync::Arc;

use ndarray::{ArrayView1, Axis};

use super::assessment::{Comparison, Test};
use super::scores::{Scores, root_mean_square};
use super::view::View;
use crate::judge::context::{ReplayContext, Stretch};
use crate::outcome::Status;
use crate::reference::{Matrix, NodeId, Reach};
use crate::replay::{Value, ranking};

/// A choice is open if its margin is under this many standard deviations of what jitter does to it.
const DEVIATIONS: f32 = 4.0;
/// The experts on each side of the last place whose noise is pooled: the replays are few.
const NEIGHBOURS: usize = 2;

/// A router's scores on one rank.
pub struct Margins {
    /// `[B·T, experts]`
    scores: Arc<Matrix>,
    /// For each row, the lead that rounding can overturn.
    open: Vec<f32>,
    /// How many experts a token gets.
    count: usize,
}

impl Margins {
    /// `replays` has the exact scores, and then rounded ones.
    pub fn new(replays: &[Value], rank: usize, count: usize, unit: f32) -> Self {
        let scores = Arc::clone(replays[0].rank(rank));
        let open = scores.rows().into_iter().enumerate().map(|(row, exact)| {
            let order = ranking(exact).into_iter().take(count + NEIGHBOURS);
            let near = order.skip(count.saturating_sub(NEIGHBOURS));
            let moves = near.flat_map(|expert| {
                // One rounding, at least.
                let least = unit * exact[expert].abs() / 3.0_f32.sqrt();
                let moved = move |value: &Value| value.rank(rank)[[row, expert]] - exact[expert];
                (replays[1..].iter()).map(move |value| moved(value).abs().max(least))
            });
            let moves = Vec::from_iter(moves.filter(|x| x.is_finite()).map(f64::from));
            DEVIATIONS * 2.0_f32.sqrt() * root_mean_square(moves.into_iter()) as f32
        });
        Self {
            open: open.collect(),
            scores,
            count,
        }
    }

    /// Whether rounding could have given a token other experts.
    pub fn is_near_tie(&self, row: usize) -> bool {
        let scores = self.scores.row(row);
        match ranking(scores).get(self.count - 1..=self.count) {
            Some(&[last, next]) => scores[last] - scores[next] <= self.open[row],
            _ => false,
        }
    }

    /// By how much the best expert that `ids` leave out leads their worst, over what rounding
    /// explains. Infinite if they are no `count` experts.
    fn lead(&self, row: usize, ids: ArrayView1<f32>) -> f32 {
        let scores = self.scores.row(row).into_iter().enumerate();
        let (chosen, left): (Vec<_>, Vec<_>) =
            scores.partition(|&(expert, _)| ids.iter().any(|&id| id == expert as f32));
        let worst = chosen.iter().map(|x| *x.1).fold(f32::INFINITY, f32::min);
        let best = left.iter().map(|x| *x.1).fold(f32::NEG_INFINITY, f32::max);
        match chosen.len() == self.count {
            true if best > worst => (best - worst) / self.open[row],
            true => 0.0,
            false => f32::INFINITY,
        }
    }

    /// The engine's ids against `exact`, the replay's.
    pub fn compare(&self, view: View, exact: &Value) -> Comparison {
        let mut expected = in_order_of(&view.observed, &view.of(exact));
        let mut sigma = Matrix::from_elem(expected.dim(), 0.01);
        let mut worst = 0.0_f32;
        for (i, &row) in view.rows.iter().enumerate() {
            let lead = self.lead(row, view.observed.row(i));
            // Scores that are not numbers were wrong already, and any choice follows from them.
            if self.scores.row(row).iter().any(|score| score.is_nan()) {
                sigma.row_mut(i).fill(f32::INFINITY);
                continue;
            } else if lead <= 1.0 {
                expected.row_mut(i).assign(&view.observed.row(i));
            }
            worst = worst.max(lead);
        }
        Comparison {
            view,
            expected: expected.into(),
            status: match worst > 1.0 {
                true => Status::Wrong,
                false if sigma.iter().any(|sigma| sigma.is_finite()) => Status::Ok,
                false => Status::Inherited,
            },
            sigma,
            scores: Scores::default(),
            limits: Scores::least_limits(1.0, 1),
            test: Test::Choice,
            error_over_noise: Some(f64::from(worst)).filter(|ratio| ratio.is_finite()),
            error: None,
            noise: None,
        }
    }
}

/// Each row of `ids`, with those that `model` has too in the places where it has them.
pub fn in_order_of(model: &Matrix, ids: &Matrix) -> Matrix {
    let mut ordered = ids.clone();
    for (mut row, model) in ordered.axis_iter_mut(Axis(0)).zip(model.rows()) {
        for (place, id) in model.iter().enumerate() {
            if let Some(found) = row.iter().position(|own| own == id) {
                row.swap(place, found);
            }
        }
    }
    ordered
}

/// The rows of a stretch's last node that depend on the given rows of the node `first`.
pub fn downstream(
    context: &ReplayContext,
    stretch: &Stretch,
    first: NodeId,
    rows: Vec<bool>,
) -> Vec<bool> {
    let mut reached = std::collections::BTreeMap::from([(first, rows)]);
    let mut own = Vec::new();
    for &id in stretch.nodes.iter().filter(|&&id| id > first) {
        let (batch, positions) = context.recording.shape(id);
        own = vec![false; batch * positions];
        for (index, input) in context.graph.nodes[id].inputs.iter().enumerate() {
            let Some(rows) = reached.get(input).filter(|rows| !rows.is_empty()) else {
                continue;
            };
            let texts = own.chunks_mut(positions.max(1));
            for (own, rows) in texts.zip(rows.chunks(rows.len() / batch)) {
                let Some(earliest) = rows.iter().position(|&is| is) else {
                    continue;
                };
                match context.graph.reach(id, index) {
                    Reach::Own => own.iter_mut().zip(rows).for_each(|(own, is)| *own |= is),
                    Reach::Earlier => own[earliest..].fill(true),
                    Reach::All => own.fill(true),
                }
            }
        }
        reached.insert(id, own.clone());
    }
    own
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    /// Two of four experts, with each score moved by 0.01 in turn.
    fn margins(scores: Matrix) -> Margins {
        let replays = [0.0, 0.01, -0.01].map(|shift| Value::shared(&scores + shift));
        Margins::new(&replays, 0, 2, 0.0)
    }

    #[test]
    fn a_choice_is_open_only_within_the_noise() {
        let margins = margins(array![[3.0, 1.0, 0.98, 0.0], [3.0, 1.0, 0.5, 0.0]]);
        assert_eq!([0, 1].map(|row| margins.is_near_tie(row)), [true, false]);
        let other = array![2.0, 0.0];
        assert!(margins.lead(0, other.view()) < 1.0);
        assert!(margins.lead(1, other.view()) > 8.0);
        assert_eq!(margins.lead(1, array![1.0, 0.0].view()), 0.0);
    }

    #[test]
    fn ids_that_repeat_or_are_no_experts_are_wrong_at_any_margin() {
        let margins = margins(array![[1.0, 1.0, 1.0, 1.0]]);
        for ids in [array![0.0, 0.0], array![0.0, 4.0], array![-1.0, 1.0]] {
            assert_eq!(margins.lead(0, ids.view()), f32::INFINITY, "{ids}");
        }
    }

    #[test]
    fn ids_are_matched_in_any_order() {
        let ordered = in_order_of(&array![[5.0, 2.0, 9.0]], &array![[2.0, 7.0, 5.0]]);
        assert_eq!(ordered, array![[5.0, 2.0, 7.0]]);
    }
}
