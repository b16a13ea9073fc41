//! A weight from its codes, scales and zero points.

use std::ops::Range;

use anyhow::Result;

use super::table::Table;
use crate::model::decoded::Quantised;
use crate::model::weights::{Part, Source};

/// A matrix `[out, in]`, or those of several experts one after the other.
pub struct Affine {
    pub codes: Table,
    /// One for each block, as are the zero points.
    pub scales: Table,
    pub zeros: Option<Table>,
    /// The rows of one matrix.
    pub height: usize,
    /// The rows and columns that share a scale.
    pub block: [usize; 2],
    /// Each column's block, where they are not in order, as with GPTQ's act-order.
    pub groups: Option<Vec<u32>>,
    /// The factor and the divisor of every scale.
    pub global: [f32; 2],
    pub about: Quantised,
}

impl Source for Affine {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        self.read_part(Part::Values, rows, columns, out)
    }

    fn read_part(
        &self,
        part: Part,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let down = |row: usize| {
            row / self.height * self.height.div_ceil(self.block[0])
                + row % self.height / self.block[0]
        };
        let across = Vec::from_iter(columns.clone().map(|column| match &self.groups {
            Some(groups) => groups[column] as usize,
            None => column / self.block[1],
        }));
        let (first, width) = (
            down(rows.start),
            across.iter().max().map_or(0, |last| last + 1),
        );
        let of_blocks = |table: &Table| table.read(first..down(rows.end - 1) + 1, 0..width);
        let scales = of_blocks(&self.scales)? * self.global[0] / self.global[1];
        let zeros = self.zeros.as_ref().map(of_blocks).transpose()?;
        let codes = self.codes.read(rows.clone(), columns.clone())?;
        for ((row, codes), out) in rows.zip(codes.rows()).zip(out.chunks_mut(columns.len())) {
            let block_row = down(row) - first;
            for ((out, code), &block) in out.iter_mut().zip(codes).zip(&across) {
                let zero = zeros
                    .as_ref()
                    .map_or(0.0, |zeros| zeros[[block_row, block]]);
                *out = match part {
                    Part::Values => (code - zero) * scales[[block_row, block]],
                    Part::Scales => scales[[block_row, block]],
                    Part::Zeros => zero,
                };
            }
        }
        Ok(())
    }

    fn quantised(&self) -> Option<&Quantised> {
        Some(&self.about)
    }
}
