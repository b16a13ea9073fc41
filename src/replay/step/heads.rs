//! Attention, with each head on its rank.

use anyhow::Result;
use ndarray::{ArrayView2, s};

use super::call::{Call, Step, each_rank};
use crate::model::architecture::Attention;
use crate::reference::Matrix;
use crate::reference::attention::{Keys, positions};
use crate::replay::backend::{AttentionPlan, Positions};
use crate::replay::sample::Rows;
use crate::replay::value::Value;

impl<'a> Step<'a> {
    /// `visible` is `[B, Tk]`, false at padding.
    pub fn plan(&self, attention: &Attention, visible: ArrayView2<bool>) -> Result<AttentionPlan> {
        let table = attention
            .bias
            .as_ref()
            .map(|bias| self.weights.get(&bias.table))
            .transpose()?;
        let keys = Keys {
            live: visible.view(),
            prefill: self.batch.prefill,
            table: table.as_deref().map(|table| table.view()),
        };
        Ok(AttentionPlan {
            sums_in_f16: self.sums_attention_in_f16,
            cache: self.cache_plan(),
            ..AttentionPlan::new(attention, &keys)
        })
    }

    /// `[B, Tk]`, for an attention node.
    pub fn visible_keys(&self) -> ArrayView2<'a, bool> {
        let keys = &self.graph.nodes[self.node().inputs[1]];
        self.batch.sequences[keys.sequence].live.view()
    }

    /// The keys' rotary positions, for an attention node.
    pub fn positions(&self) -> Positions {
        positions(self.visible_keys()).mapv(|position| position as f64)
    }

    pub fn attend(&self, calls: &[Call], plan: &AttentionPlan) -> Vec<Value> {
        // Where ranks have their own copies, one pass still serves all: each head gets its rank's.
        let group = self.graph.nodes[self.node().inputs[1]].group;
        let gather = |call: &Call| {
            let agree = call.inputs[1..].iter().all(Value::is_shared);
            if agree || group == 1 || self.layout.replicated {
                return call.clone();
            }
            self.paired(call, |_, head| head / group)
        };
        let length = self.sequence().ids.ncols();
        let plan = match self.rows {
            Rows::All => plan,
            Rows::Wanted(rows) | Rows::Only(rows) => &AttentionPlan {
                queries: Some(
                    rows.iter()
                        .map(|row| (row / length, row % length))
                        .collect(),
                ),
                ..plan.clone()
            },
        };
        each_rank(&Vec::from_iter(calls.iter().map(gather)), |call, rank| {
            let [q, k, v] = [0, 1, 2].map(|i| call.input(i, rank));
            self.on_wanted_rows(q, |q| self.backend.attend(plan, [q, k, v], call.jitter))
        })
    }

    /// The model's index of each of a rank's query heads.
    pub fn heads(&self, rank: usize) -> Vec<usize> {
        let width = self.head_width();
        let firsts = self.layout.columns[rank].iter().step_by(width);
        firsts.map(|column| column / width).collect()
    }

    /// An attention call with keys and values `[B·T, H·D]`, where each query head has its rank's
    /// copy of the key/value head `partner(rank, head)`.
    pub fn paired(&self, call: &Call, partner: impl Fn(usize, usize) -> usize) -> Call {
        let d = self.head_width();
        let columns = |head: usize| s![.., head * d..(head + 1) * d];
        let spread = |value: &Value| {
            let mut by_head = Matrix::zeros((value.rank(0).nrows(), self.node().width));
            for rank in 0..self.ranks() {
                for head in self.heads(rank) {
                    let own = value.rank(rank).slice(columns(partner(rank, head)));
                    by_head.slice_mut(columns(head)).assign(&own);
                }
            }
            Value::shared(by_head)
        };
        Call {
            inputs: vec![
                call.inputs[0].clone(),
                spread(&call.inputs[1]),
                spread(&call.inputs[2]),
            ],
            jitter: call.jitter,
        }
    }
}
