//! The part of a checkpoint that one comparison looks at.

use std::sync::Arc;

use ndarray::{Axis, CowArray, Ix2, s};

use crate::judge::context::ReplayContext;
use crate::judge::recording::Shard;
use crate::reference::{Matrix, NodeId};
use crate::replay::{Sample, Value, copy, take_columns};

/// What some ranks recorded of a checkpoint, without padding.
#[derive(Debug, Clone)]
pub struct View {
    /// Several if they hold the same values and replay expects the same of them.
    pub ranks: Vec<usize>,
    /// The ranks' partial sums are added up, and not looked at alone.
    pub summed: bool,
    /// Which of the node's `B·T` rows, in order.
    pub rows: Vec<usize>,
    /// Which of the node's columns.
    pub columns: Vec<usize>,
    /// `[rows, columns]`
    pub observed: Arc<Matrix>,
    /// For the values of a sampled replay: where each of its rows is in them.
    places: Option<Vec<usize>>,
}

impl View {
    /// One view for each rank that recorded the node, merged where `expected` agrees too.
    pub fn all(
        context: &ReplayContext,
        id: NodeId,
        shards: &[Shard],
        expected: &Value,
    ) -> Vec<Self> {
        let live = context.recording.live_rows(id);
        let mut views: Vec<(usize, Self)> = Vec::new();
        for (index, shard) in shards.iter().enumerate() {
            let twin = views.iter_mut().find(|(first, _)| {
                let first = &shards[*first];
                !context.is_sharded(id)
                    && Arc::ptr_eq(&first.values, &shard.values)
                    && Arc::ptr_eq(expected.rank(first.rank), expected.rank(shard.rank))
                    && first.rows == shard.rows
            });
            if let Some((_, twin)) = twin {
                twin.ranks.push(shard.rank);
                continue;
            }
            let columns = match context.is_sharded(id) {
                true => context.columns(id, shard.rank).into_owned(),
                false => (0..context.graph.nodes[id].width).collect(),
            };
            let rows: Vec<usize> = shard
                .rows
                .iter()
                .copied()
                .filter(|&row| live[row])
                .collect();
            let observed = if shard.values.ncols() == columns.len() && is_all(&rows, live.len()) {
                Arc::clone(&shard.values)
            } else {
                // Columns past these pad the vocabulary.
                take_rows(shard.values.slice(s![.., ..columns.len()]), &rows).into()
            };
            if !observed.is_empty() {
                views.push((
                    index,
                    Self {
                        ranks: vec![shard.rank],
                        summed: false,
                        rows,
                        columns,
                        observed,
                        places: None,
                    },
                ));
            }
        }
        views.into_iter().map(|(_, view)| view).collect()
    }

    /// The sum of all ranks' partial sums, if each recorded the same rows.
    pub fn total(context: &ReplayContext, views: &[&Self]) -> Option<Self> {
        let first = *views.first()?;
        let is_complete =
            views.len() == context.ranks() && views.iter().all(|view| view.rows == first.rows);
        is_complete.then(|| Self {
            ranks: (0..context.ranks()).collect(),
            summed: true,
            observed: views[1..]
                .iter()
                .fold(Matrix::clone(&first.observed), |sum, view| {
                    sum + &*view.observed
                })
                .into(),
            ..first.clone()
        })
    }

    /// Without the node's rows that are `left_out`, if any remain. A row that is not finite stays.
    pub fn without(&self, left_out: &[bool]) -> Option<Self> {
        let stays = |&i: &usize| {
            left_out.get(self.rows[i]) != Some(&true)
                || self.observed.row(i).iter().any(|x| !x.is_finite())
        };
        let kept = Vec::from_iter((0..self.rows.len()).filter(stays));
        match kept.len() {
            0 => None,
            all if all == self.rows.len() => Some(self.clone()),
            _ => Some(Self {
                rows: kept.iter().map(|&i| self.rows[i]).collect(),
                observed: take_rows(self.observed.view(), &kept).into(),
                ..self.clone()
            }),
        }
    }

    /// At the tokens of a sample, if it has any, for the values of that sample's replays.
    pub fn on(&self, sample: &Sample) -> Option<Self> {
        let found = (sample.0.iter().enumerate())
            .filter_map(|(place, row)| Some((place, self.rows.binary_search(row).ok()?)));
        let (places, own): (Vec<usize>, Vec<usize>) = found.unzip();
        (!own.is_empty()).then(|| Self {
            ranks: self.ranks.clone(),
            summed: self.summed,
            rows: own.iter().map(|&i| self.rows[i]).collect(),
            columns: self.columns.clone(),
            observed: take_rows(self.observed.view(), &own).into(),
            places: Some(places),
        })
    }

    fn places(&self) -> &[usize] {
        self.places.as_ref().unwrap_or(&self.rows)
    }

    /// The same part of a replayed value.
    pub fn of(&self, value: &Value) -> Matrix {
        let of_rank = |rank: usize| self.cut(value.rank(rank));
        let others = if self.summed { &self.ranks[1..] } else { &[] };
        others
            .iter()
            .fold(of_rank(self.ranks[0]), |sum, &rank| sum + of_rank(rank))
    }

    /// As [`Self::of`], without a copy where it is all of one rank's matrix.
    pub fn share(&self, value: &Value) -> Arc<Matrix> {
        let own = value.rank(self.ranks[0]);
        let is_whole = is_all(self.places(), own.nrows()) && is_all(&self.columns, own.ncols());
        match is_whole && !self.summed && own.is_standard_layout() {
            true => Arc::clone(own),
            false => self.of(value).into(),
        }
    }

    /// As [`Self::of`], without a copy where it is one block.
    pub fn part<'v>(&self, value: &'v Value) -> CowArray<'v, f32, Ix2> {
        match self.summed {
            true => self.of(value).into(),
            false => self.block(value.rank(self.ranks[0])),
        }
    }

    /// The same part of a matrix `[B·T, the node's width]`.
    pub fn cut(&self, matrix: &Matrix) -> Matrix {
        copy(self.block(matrix).view())
    }

    pub fn block<'m>(&self, matrix: &'m Matrix) -> CowArray<'m, f32, Ix2> {
        let columns = take_columns(matrix.view(), &self.columns);
        match is_all(self.places(), matrix.nrows()) {
            true => columns,
            false => take_rows(columns.view(), self.places()).into(),
        }
    }
}

fn is_all(indices: &[usize], count: usize) -> bool {
    indices.iter().copied().eq(0..count)
}

fn take_rows(matrix: ndarray::ArrayView2<f32>, rows: &[usize]) -> Matrix {
    let mut taken = Matrix::zeros((rows.len(), matrix.ncols()));
    for (mut target, &row) in taken.rows_mut().into_iter().zip(rows) {
        target.assign(&matrix.index_axis(Axis(0), row));
    }
    taken
}
