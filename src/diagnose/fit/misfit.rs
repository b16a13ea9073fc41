//! How far a replay is from the engine's tensor.
//!
//! Free parts are fitted on the elements of one colour of a checkerboard, and must then explain
//! the other. Whole rows could not be held out: which rows are wrong is itself a free part.

use ndarray::Zip;

use crate::judge::{Assessment, Comparison, Test, wrong_lines};
use crate::reference::Matrix;
use crate::replay::Value;

/// Two misfits tie if they differ by less than this share, or by fewer variances than the next.
const TIE: f64 = 0.03;
const TIE_IN_VARIANCES: f64 = 25.0;
const TIE_OF_ROUND: f64 = 0.2;
/// The held-out elements must gain this share of what the fitted ones do.
const CARRIED_OVER: f64 = 0.25;

/// Over some elements, in units of σ: the engine's `error`, and the `change` that a bug makes.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: f64,
    error: f64,
    change: f64,
    product: f64,
    /// Of the squared difference.
    left: f64,
}

impl Sums {
    fn add(&mut self, error: f64, change: f64) {
        self.count += 1.0;
        self.error += error * error;
        self.change += change * change;
        self.product += error * change;
        self.left += (error - change).powi(2);
    }

    fn cosine(&self) -> f64 {
        self.product / (self.error * self.change).sqrt().max(f64::MIN_POSITIVE)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Misfit {
    fitted: Sums,
    /// Those of the fitted elements that lie in wrong rows.
    wrong: Sums,
    held_out: Sums,
}

impl Misfit {
    /// How much the change points the way of the error, up to 1. A bug that is too large, or on too
    /// many ranks and steps, still does.
    pub fn likeness(&self) -> f64 {
        self.wrong.cosine()
    }

    /// A loss that minds the change's direction more than its size, for a fit that is still far off.
    pub fn of_shape(&self) -> f64 {
        let size = (self.fitted.product / self.fitted.change).max(1e-9).ln();
        1.0 - self.fitted.cosine() + 0.05 * size.abs()
    }

    pub fn of_values(&self) -> f64 {
        self.fitted.left
    }

    /// Whether this is no further off than `best` but for chance.
    pub fn ties(&self, best: &Self) -> bool {
        self.is_within(TIE, best)
    }

    /// The same for a round value: a free one also fits some of the engine's rounding.
    pub fn ties_as_round(&self, best: &Self) -> bool {
        self.is_within(TIE_OF_ROUND, best)
    }

    fn is_within(&self, share: f64, best: &Self) -> bool {
        let left = |misfit: &Self| misfit.fitted.left + misfit.held_out.left;
        let count = best.fitted.count + best.held_out.count;
        left(self) <= left(best) * (1.0 + share.max(TIE_IN_VARIANCES / count))
    }

    /// Whether it is a copy of the engine's own values, which no replay of a rival can tie with.
    pub fn is_copy(&self) -> bool {
        self.wrong.left < 1e-3 * self.wrong.count
    }

    pub fn carries_over(&self) -> bool {
        let gain = |sums: &Sums| sums.error - sums.left;
        gain(&self.fitted) > 0.0 && gain(&self.held_out) >= CARRIED_OVER * gain(&self.fitted)
    }
}

/// A wrong checkpoint, ready to be compared with many replays.
pub struct Target<'a>(Vec<Part<'a>>);

struct Part<'a> {
    comparison: &'a Comparison,
    error: Matrix,
    is_wrong_row: Vec<bool>,
}

pub fn is_fitted(row: usize, column: usize) -> bool {
    (row + column).is_multiple_of(2)
}

impl<'a> Target<'a> {
    pub fn new(assessment: &'a Assessment) -> Self {
        let part = |comparison: &'a Comparison| {
            let mut is_wrong_row = vec![false; comparison.view.rows.len()];
            if assessment
                .wrong()
                .any(|wrong| std::ptr::eq(wrong, comparison))
            {
                for row in wrong_lines(comparison, 1).0 {
                    is_wrong_row[row] = true;
                }
            }
            Part {
                comparison,
                error: comparison.z(&comparison.view.observed),
                is_wrong_row,
            }
        };
        // Ids of experts are no quantities.
        let comparisons = (assessment.comparisons.iter()).filter(|own| own.test != Test::Choice);
        Self(comparisons.map(part).collect())
    }

    /// `None` for a value that is not finite, or that has no change.
    pub fn misfit(&self, value: &Value) -> Option<Misfit> {
        let mut misfit = Misfit::default();
        self.each(value, |part, (i, j), error, change| {
            if !is_fitted(i, j) {
                return misfit.held_out.add(error, change);
            }
            misfit.fitted.add(error, change);
            if part.is_wrong_row[i] {
                misfit.wrong.add(error, change);
            }
        });
        let is_finite = (misfit.fitted.left + misfit.held_out.left).is_finite();
        (is_finite && misfit.fitted.change > 0.0).then_some(misfit)
    }

    /// The squared difference on the wrong rows' fitted elements, for each of `heads` heads of `width`
    /// columns.
    pub fn by_head(&self, value: &Value, heads: usize, width: usize) -> Vec<f64> {
        let mut left = vec![0.0; heads];
        self.each(value, |part, (i, j), error, change| {
            if is_fitted(i, j) && part.is_wrong_row[i] {
                left[part.comparison.view.columns[j] / width] += (error - change).powi(2);
            }
        });
        left
    }

    fn each(&self, value: &Value, mut visit: impl FnMut(&Part, (usize, usize), f64, f64)) {
        for part in &self.0 {
            let change = part.comparison.z(&part.comparison.view.of(value));
            Zip::indexed(&part.error)
                .and(&change)
                .for_each(|at, &error, &change| visit(part, at, error.into(), change.into()));
        }
    }
}
