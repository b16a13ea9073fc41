//! What a wrong tensor shows by itself, when no known bug explains it.

use anyhow::Result;
use ndarray::{Axis, Zip};

use super::unreduced::flat_index;
use crate::judge::{Assessment, Comparison, ReplayContext, wrong_lines};
use crate::reference::{Matrix, NodeId, Op};
use crate::replay::{Recorded, Replay, unit_roundoff};
use crate::support::words::{figure, list};

/// A pattern is reported if it leaves at most this share of the squared error, noise aside.
const LEFT_OVER: f64 = 0.03;

/// The wrong rows and columns of one comparison.
pub struct Region<'c> {
    pub comparison: &'c Comparison,
    /// Indices within the comparison's view.
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    pub observed: Matrix,
    pub expected: Matrix,
    sigma: Matrix,
}

impl<'c> Region<'c> {
    pub fn new(comparison: &'c Comparison) -> Self {
        let (rows, columns) = wrong_lines(comparison, 1);
        let cut = |matrix: &Matrix| matrix.select(Axis(0), &rows).select(Axis(1), &columns);
        let [observed, expected, sigma] = [
            &comparison.view.observed,
            &comparison.expected,
            &comparison.sigma,
        ]
        .map(cut);
        Self {
            comparison,
            rows,
            columns,
            observed,
            expected,
            sigma,
        }
    }

    /// The same part of a matrix with the view's shape.
    pub fn cut(&self, matrix: &Matrix) -> Matrix {
        matrix
            .select(Axis(0), &self.rows)
            .select(Axis(1), &self.columns)
    }

    /// `Σ a·b/σ²`
    fn dot(&self, a: &Matrix, b: &Matrix) -> f64 {
        Zip::from(a)
            .and(b)
            .and(&self.sigma)
            .fold(0.0, |sum, &a, &b, &sigma| match sigma.is_finite() {
                true => sum + f64::from(a / sigma) * f64::from(b / sigma),
                false => sum,
            })
    }

    /// Whether `guess` accounts for the error.
    pub fn is_explained_by(&self, guess: &Matrix) -> bool {
        let [before, after] = [&self.expected, guess]
            .map(|guess| &self.observed - guess)
            .map(|error| self.dot(&error, &error));
        let noise = self.observed.len() as f64;
        self.observed.len() >= 8
            && (after <= LEFT_OVER * before || (after <= noise && after <= 0.5 * before))
    }

    /// The coefficients of the terms that fit the engine's values best, if they explain them.
    fn fit(&self, target: &Matrix, terms: &[Matrix]) -> Option<Vec<f64>> {
        // The normal equations, solved by elimination.
        let row = |a: &Matrix| {
            terms
                .iter()
                .chain([target])
                .map(|b| self.dot(a, b))
                .collect::<Vec<f64>>()
        };
        let mut system: Vec<Vec<f64>> = terms.iter().map(row).collect();
        for i in 0..terms.len() {
            let pivot: Vec<f64> = system[i].iter().map(|x| x / system[i][i]).collect();
            for equation in &mut system {
                let factor = equation[i];
                equation
                    .iter_mut()
                    .zip(&pivot)
                    .for_each(|(x, pivot)| *x -= factor * pivot);
            }
            system[i] = pivot;
        }
        let coefficients: Vec<f64> = system
            .iter()
            .map(|equation| equation[terms.len()])
            .collect();
        let guess = terms
            .iter()
            .zip(&coefficients)
            .fold(&self.observed - target, |sum, (term, &c)| {
                sum + term * c as f32
            });
        (self.observed.len() >= 8 * terms.len() && self.is_explained_by(&guess))
            .then_some(coefficients)
    }

    /// Zeros, one factor, one offset, or a factor for each row.
    pub fn simple_relation(&self) -> Option<String> {
        if self.observed.iter().all(|&x| x == 0.0) {
            return Some("The wrong values are all zero.".to_owned());
        }
        if let Some(factor) = self.fit(&self.observed, std::slice::from_ref(&self.expected)) {
            return Some(format!(
                "The wrong values are {:.4} times the right ones.",
                factor[0]
            ));
        }
        if let Some(offset) = self.fit(
            &(&self.observed - &self.expected),
            &[Matrix::ones(self.observed.dim())],
        ) {
            return Some(format!(
                "The wrong values are the right ones plus {}.",
                figure(offset[0])
            ));
        }
        let factors = Zip::from(self.observed.rows())
            .and(self.expected.rows())
            .map_collect(|x, r| x.dot(&r) / r.dot(&r));
        let (least, most) = factors.fold((f32::MAX, f32::MIN), |(least, most), &factor| {
            (least.min(factor), most.max(factor))
        });
        (self.columns.len() >= 8 && self.is_explained_by(&(&self.expected * &factors.insert_axis(Axis(1)))))
            .then(|| format!("Each wrong row is the right one times a factor of its own, from {least:.4} to {most:.4}."))
    }

    /// The tensor as a combination of the ranks' partial sums, with the ranks whose coefficient is
    /// not 1, if there are also some whose is and all ranks hold this tensor.
    pub fn combination(
        &self,
        context: &ReplayContext,
        id: NodeId,
    ) -> Result<Option<(String, Vec<usize>)>> {
        let nodes = &context.graph.nodes;
        let (reduce, residual) = match (&nodes[id].op, &nodes[id].inputs[..]) {
            (Op::AllReduce, _) => (id, None),
            (Op::Add, &[residual, update])
                if nodes[update].op == Op::AllReduce && !context.is_known(update) =>
            {
                (update, Some(residual))
            }
            _ => return Ok(None),
        };
        let view = &self.comparison.view;
        let mut replay = Replay::exact();
        let partials = replay.resolve(context, nodes[reduce].inputs[0])?.remove(0);
        let mut terms: Vec<Matrix> = (0..context.ranks())
            .map(|rank| self.cut(&view.cut(partials.rank(rank))))
            .collect();
        let mut names: Vec<String> = (0..context.ranks())
            .map(|rank| {
                format!(
                    "rank {}'s partial sum",
                    context.recording.global_rank(id, rank)
                )
            })
            .collect();
        if let Some(residual) = residual {
            terms.push(self.cut(&view.of(&replay.resolve(context, residual)?[0])));
            names.push("the residual".to_owned());
        }
        let mut target = self.observed.clone();
        let is_added_after = context.layout(reduce).bias.is_after_sum();
        if let Some(bias) = nodes[reduce].bias.as_ref().filter(|_| is_added_after) {
            target -= &context.weights.get(bias)?.select(Axis(1), &self.columns);
        }
        Ok(self
            .fit(&target, &terms)
            .filter(|_| terms.len() > 1)
            .map(|coefficients| {
                let largest = coefficients
                    .iter()
                    .map(|c| (c - 1.0).abs())
                    .fold(0.0, f64::max);
                let (odd, usual): (Vec<usize>, Vec<usize>) =
                    (0..terms.len()).partition(|&i| (coefficients[i] - 1.0).abs() > largest / 4.0);
                let parts = list(
                    odd.iter()
                        .map(|&i| format!("{} times {:.3}", names[i], coefficients[i])),
                );
                let blamed: Vec<usize> = odd
                    .into_iter()
                    .filter(|&i| {
                        i < context.ranks()
                            && !usual.is_empty()
                            && view.ranks.len() == context.ranks()
                    })
                    .collect();
                (
                    format!("It fits the sum with {parts}."),
                    context.global_ranks(id, blamed),
                )
            }))
    }
}

/// The wrong values as one stretch of the flat buffer of the first call that has any. A stretch of
/// whole rows or heads says only which tokens or heads are wrong, as many a bug makes them.
pub fn stretch_of_buffer(
    context: &ReplayContext,
    assessment: &Assessment,
    comparison: &Comparison,
) -> Option<String> {
    let (calls, shape) = (
        context.recording.calls(assessment.id),
        context.recording.shape(assessment.id),
    );
    let (view, z) = (&comparison.view, comparison.z(&comparison.view.observed));
    let wrong = || {
        z.indexed_iter()
            .filter(|&(_, &z)| comparison.is_past_peak(z))
            .map(|((i, j), _)| (view.rows[i], j))
    };
    let first_position = wrong().map(|(row, _)| row % shape.1).min()?;
    let call = calls.iter().find(|call| call.contains(&first_position))?;
    let flat =
        |(row, column): (usize, usize)| flat_index(&calls, shape, view.columns.len(), row, column);
    let in_call = |row: &usize| call.contains(&(row % shape.1));

    let indices: Vec<(usize, usize)> = wrong().filter(|(row, _)| in_call(row)).map(flat).collect();
    let (&(first, length), &(last, _)) = (indices.first()?, indices.last()?);
    let live = || {
        view.rows
            .iter()
            .copied()
            .filter(in_call)
            .flat_map(|row| (0..view.columns.len()).map(move |column| flat((row, column)).0))
    };
    let inside = live()
        .filter(|index| (first..=last).contains(index))
        .count();
    let unit = match context.step(assessment.id).head_width() {
        1 => view.columns.len(),
        width => width,
    };
    let is_inside_a_unit =
        |index: usize| ((unit / 4).max(1)..unit - unit / 4).contains(&(index % unit));
    let is_cut = is_inside_a_unit(first) || is_inside_a_unit(last + 1);
    (is_cut && indices.len() >= 8 && 10 * indices.len() >= 9 * inside && 10 * inside <= 9 * live().count())
        .then(|| format!("The wrong values form one stretch of the buffer: elements {first} to {last} of {length}."))
}

/// The wrong values as the right ones, rounded to the few significant bits that they have.
pub fn lost_precision(context: &ReplayContext, region: &Region) -> Option<String> {
    let unused = |x: &f32| x.to_bits().trailing_zeros().min(23);
    let bits = 24 - region.observed.iter().map(unused).min()?;
    let step = 0.5_f32.powi(bits as i32 - 1);
    let peak = region.comparison.limits.peak as f32;
    let is_rounded = Zip::from(&region.observed)
        .and(&region.expected)
        .and(&region.sigma)
        .all(|x, right, sigma| (x - right).abs() <= step * right.abs() + peak * sigma);
    let is_coarser = step > 2.0 * unit_roundoff(context.precision);
    (is_rounded && is_coarser && region.observed.len() >= 8).then(|| {
        format!(
            "The wrong values are the right ones with no more than {bits} significant bits, where the run is in {}.",
            context.precision
        )
    })
}
