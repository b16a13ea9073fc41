//! A stored tensor, as `[batch, position, feature]`.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use ndarray::{Array3, Axis, s};

use super::stored::{Element, Stored};
use crate::support::dtype::Dtype;
use crate::support::limits;

/// The one checkpoint that has no feature axis.
const LOGPROBS: &str = "token_logprobs";
/// Ends the name of the one kind of checkpoint that holds integers: a router's choice of experts.
const IDS: &str = ".ids";

/// One stored tensor: a whole checkpoint, or the positions from `start` on.
#[derive(Debug, Clone)]
pub struct Piece {
    pub start: usize,
    /// `[batch, position, feature]`.
    pub shape: [usize; 3],
    /// The format on disk; f64 counts as f32.
    pub dtype: Dtype,
    pub(super) stored: Stored,
    /// The width of a head, if the heads' axis comes before the positions'.
    heads_first: Option<usize>,
    /// The stored columns that it consists of, if not all.
    columns: Option<Vec<usize>>,
    /// The shape before any positions or columns were dropped.
    stored_shape: [usize; 3],
    is_step: bool,
}

/// The shapes that a checkpoint may have besides `[batch, position, feature]`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Axes {
    pub heads: Option<HeadAxis>,
    /// The batch's rows, where two axes mean `[batch · position, feature]`.
    pub flattened: Option<usize>,
}

/// How a checkpoint with heads may have a fourth axis.
#[derive(Debug, Clone, Copy)]
pub struct HeadAxis {
    /// Of one head.
    pub width: usize,
    /// `[batch, head, position, channel]`, and not `[batch, position, head, channel]`.
    pub is_first: bool,
}

impl std::fmt::Display for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stored.fmt(f)
    }
}

impl Piece {
    /// Whether its position is given, as that of a step of cached decoding is.
    pub fn is_step(&self) -> bool {
        self.is_step
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.shape[1]
    }

    /// Takes its first positions to be these, and drops the rest.
    pub fn place(&mut self, positions: Range<usize>) {
        (self.start, self.is_step) = (positions.start, true);
        self.shape[1] = self.shape[1].min(positions.len());
    }

    /// Narrows it to these of its columns.
    pub fn keep_columns(&mut self, columns: impl IntoIterator<Item = usize>) {
        let stored = |column: usize| self.columns.as_ref().map_or(column, |kept| kept[column]);
        let columns = Vec::from_iter(columns.into_iter().map(stored));
        (self.shape[2], self.columns) = (columns.len(), Some(columns));
    }

    pub(super) fn values(&self) -> Result<Array3<f32>> {
        let shape @ [batch, positions, _] = self.stored_shape;
        let mut values = match self.stored.element {
            Element::Integer { .. } => self.stored.integers(shape)?.mapv(|id| id as f32),
            _ => self.stored.floats(shape)?,
        };
        if let Some(d) = self.heads_first {
            let by_head = values.into_shape_with_order([batch, shape[2] / d, positions, d])?;
            values = by_head
                .permuted_axes([0, 2, 1, 3])
                .to_shape(shape)?
                .into_owned();
        }
        if self.shape[1] < positions {
            values = values.slice(s![.., ..self.shape[1], ..]).to_owned();
        }
        if let Some(columns) = &self.columns {
            values = values.select(Axis(2), columns);
        }
        Ok(match values.is_standard_layout() {
            true => values,
            false => values.as_standard_layout().into_owned(),
        })
    }

    pub(super) fn of(name: &str, stored: &Stored, axes: Axes) -> Result<Self> {
        let heads = axes.heads;
        let is_ids = name.ends_with(IDS) && matches!(stored.element, Element::Integer { .. });
        let Some(dtype) = stored.element.dtype().or(is_ids.then_some(Dtype::F32)) else {
            bail!(
                "it holds {} values: save checkpoints as bf16, f16, f32 or f64",
                stored.element
            );
        };
        let shape = match (name, &stored.shape[..]) {
            (LOGPROBS, &[positions]) => [1, positions, 1],
            (LOGPROBS, &[batch, positions] | &[batch, positions, 1]) => [batch, positions, 1],
            (LOGPROBS, other) => bail!("its shape is {other:?}: save it as [batch, position]"),
            (_, &[tokens, width])
                if let Some(rows) = axes
                    .flattened
                    .filter(|&rows| rows > 0 && tokens % rows == 0 && !stored.column_major) =>
            {
                [rows, tokens / rows, width]
            }
            (_, &[positions, width]) => [1, positions, width],
            (_, &[batch, positions, width]) => [batch, positions, width],
            (_, &[batch, a, b, d])
                if let Some(heads) =
                    heads.filter(|heads| heads.width == d && !stored.column_major) =>
            {
                let (positions, count) = if heads.is_first { (b, a) } else { (a, b) };
                [batch, positions, count.saturating_mul(d)]
            }
            (_, other) => bail!("its shape is {other:?}: save it as [batch, position, feature]"),
        };
        check_size(stored.start, shape)?;
        Ok(Self {
            start: stored.start,
            shape,
            dtype,
            stored: stored.clone(),
            heads_first: heads
                .filter(|heads| heads.is_first && stored.shape.len() == 4)
                .map(|heads| heads.width),
            columns: None,
            stored_shape: shape,
            is_step: stored.is_step(),
        })
    }
}

/// Holds a tensor whose first position is `start` to the limits.
pub fn check_size(start: usize, [batch, positions, width]: [usize; 3]) -> Result<()> {
    ensure!(
        batch > 0 && positions > 0 && width > 0,
        "it is empty: leave it out of the trace"
    );
    let end = start.saturating_add(positions);
    let values = batch.saturating_mul(positions).saturating_mul(width);
    for (count, limit, what) in [
        (batch, limits::BATCH, "batch rows"),
        (end, limits::POSITIONS, "positions"),
        (batch.saturating_mul(end), limits::TOKENS, "tokens"),
        (values, limits::TENSOR_VALUES, "values"),
    ] {
        ensure!(
            count <= limit,
            "it reaches {count} {what}, and the limit is {limit}: record a smaller run"
        );
    }
    Ok(())
}

/// Checks that `next` can be a later piece of the same tensor as `last`.
pub fn check_follows(
    last: &Stored,
    last_shape: [usize; 3],
    next: &Stored,
    next_shape: [usize; 3],
) -> Result<()> {
    ensure!(
        next.start >= last.start + last_shape[1],
        "position {} is recorded twice, as {last} and as {next}: name each step of decoding \
         <name>@<first position>, leave out any padding after a pass, and keep one run in \
         a folder",
        next.start
    );
    ensure!(
        (last_shape[0], last_shape[2]) == (next_shape[0], next_shape[2]),
        "{last} has shape {:?}, but {next} has shape {:?}: pieces of one tensor may differ only \
         in their positions",
        last.shape,
        next.shape
    );
    Ok(())
}
