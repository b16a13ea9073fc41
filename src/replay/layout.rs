//! How the ranks share out one sublayer.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::model::shard::share;
use crate::reference::{Axis, Graph, NodeId};

/// Which columns of a section's split values each rank holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    /// For each rank, the model's index of each of its columns.
    pub columns: Vec<Vec<usize>>,
    /// Every rank computes all columns from its own input. Of experts, it has a slice of each.
    pub replicated: bool,
    pub bias: RowBias,
}

impl Layout {
    /// Runs of the given widths in rank order, cut off at `limit`.
    pub fn contiguous(widths: impl IntoIterator<Item = usize>, limit: usize) -> Self {
        let mut end = 0_usize;
        let run = |width| {
            let start = end;
            end = start.saturating_add(width).min(limit);
            (start..end).collect()
        };
        Self {
            columns: widths.into_iter().map(run).collect(),
            replicated: false,
            bias: RowBias::default(),
        }
    }

    /// The shard plan's layout.
    pub fn planned(axis: Axis, ranks: usize) -> Self {
        let widths = (0..ranks).map(|rank| share(axis.units, ranks, rank).len() * axis.unit_width);
        Self::contiguous(widths, axis.width())
    }

    /// The shard plan's; that of `torch.chunk`, which leaves the last ranks short; and the one with
    /// the whole remainder on the last rank.
    pub fn customary(axis: Axis, ranks: usize) -> [Self; 3] {
        let runs = |widths: Vec<usize>| Self::contiguous(widths, axis.width());
        let chunks = vec![axis.units.div_ceil(ranks) * axis.unit_width; ranks];
        let mut rest_last = vec![axis.units / ranks * axis.unit_width; ranks - 1];
        rest_last.push(axis.width());
        [Self::planned(axis, ranks), runs(chunks), runs(rest_last)]
    }

    pub fn widths(&self) -> Vec<usize> {
        self.columns.iter().map(Vec::len).collect()
    }

    /// A rank's columns of a value each of whose heads serves `group` of the section's: it holds
    /// just those that its own heads need.
    pub fn grouped(&self, rank: usize, group: usize, head_width: usize) -> Cow<'_, [usize]> {
        if group == 1 {
            return Cow::Borrowed(&self.columns[rank]);
        }
        let heads = self.units(rank, head_width * group).into_iter();
        heads
            .flat_map(|head| head * head_width..(head + 1) * head_width)
            .collect()
    }

    /// A rank's columns of a split node in this layout's section.
    pub fn of_node(&self, graph: &Graph, id: NodeId, rank: usize) -> Cow<'_, [usize]> {
        let (node, axis) = (&graph.nodes[id], graph.section(id).axis);
        let Some(axis) = axis.filter(|_| !node.parts.is_empty()) else {
            return self.grouped(rank, node.group, axis.map_or(1, |axis| axis.unit_width));
        };
        let (mut columns, mut start) = (Vec::new(), 0);
        for &width in &node.parts {
            let (group, own) = axis.dealing(width);
            for unit in self.units(rank, axis.unit_width * group) {
                columns.extend(start + unit * own..start + (unit + 1) * own);
            }
            start += width;
        }
        columns.into()
    }

    /// The runs of `width` columns that a rank has any of, in its own order.
    fn units(&self, rank: usize, width: usize) -> Vec<usize> {
        let mut units = Vec::from_iter(self.columns[rank].iter().map(|column| column / width));
        units.dedup();
        let mut seen = HashSet::new();
        units.retain(|&unit| seen.insert(unit));
        units
    }
}

/// Where an engine adds a row-parallel layer's bias. Each way counts it once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowBias {
    #[default]
    AfterSum,
    /// In this rank's partial sum.
    OnRank(usize),
    /// An equal share in each rank's partial sum.
    Shared,
}

impl RowBias {
    pub fn is_after_sum(&self) -> bool {
        *self == Self::AfterSum
    }

    /// How much of the bias a rank's partial sum holds.
    pub fn share(self, rank: usize, ranks: usize) -> f32 {
        match self {
            Self::AfterSum => 0.0,
            Self::OnRank(holder) => f32::from(holder == rank),
            Self::Shared => 1.0 / ranks as f32,
        }
    }
}
