//! Where one node's value is in a trace.

use std::sync::OnceLock;

use crate::support::dtype::Dtype;
use crate::trace::Piece;

pub const OTHER_MODEL: &str =
    "the trace is of another model: pass the one that it was made with as --model";

/// Ranks in order, each with its pieces in order. None of those lists is empty.
pub type Held = Vec<(usize, Vec<Piece>)>;

pub struct Record {
    /// The innermost of the node's names that the trace has.
    pub name: String,
    /// Ranks count within their pipeline stage.
    pub ranks: Held,
    /// The ranks hold different positions of it, as in sequence parallelism.
    pub is_cut_by_rows: bool,
    pub(super) is_finite: OnceLock<bool>,
}

impl Record {
    pub(super) fn new(name: &str, ranks: Held) -> Self {
        Self {
            name: name.to_owned(),
            ranks,
            is_cut_by_rows: false,
            is_finite: OnceLock::new(),
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.ranks.iter().flat_map(|(_, pieces)| pieces)
    }

    /// `(rank, width)` for each rank that recorded it.
    pub fn widths(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        self.ranks
            .iter()
            .map(|(rank, pieces)| (*rank, pieces[0].shape[2]))
    }

    /// The widths of all ranks that recorded it, added up.
    pub fn total_width(&self) -> usize {
        self.widths().map(|(_, width)| width).sum()
    }

    /// A rank's pieces; none if it did not record it.
    pub fn of(&self, rank: usize) -> &[Piece] {
        let own = self.ranks.iter().find(|(other, _)| *other == rank);
        own.map_or(&[], |(_, pieces)| pieces)
    }

    /// The positions that any rank has, in order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let mut held = vec![
            false;
            self.pieces()
                .map(|piece| piece.positions().end)
                .max()
                .unwrap_or(0)
        ];
        self.pieces()
            .for_each(|piece| held[piece.positions()].fill(true));
        (0..held.len()).filter(move |&t| held[t])
    }

    /// Whether a rank has fewer positions than all ranks together.
    pub fn lacks_positions(&self) -> impl Fn(usize) -> bool {
        let all = self.positions().count();
        move |rank| {
            self.of(rank)
                .iter()
                .map(|piece| piece.shape[1])
                .sum::<usize>()
                < all
        }
    }

    /// The coarsest format that it was saved in.
    pub fn storage(&self) -> Dtype {
        let coarsest = [Dtype::Bf16, Dtype::F16]
            .into_iter()
            .find(|&dtype| self.pieces().any(|piece| piece.dtype == dtype));
        coarsest.unwrap_or(Dtype::F32)
    }
}
