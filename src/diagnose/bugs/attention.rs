//! Bugs in attention.

use anyhow::{Result, bail};
use ndarray::Array2;

use super::bug::{Bug, Bugs, Description, all_or_one, boxed, in_words, who};
use crate::judge::ReplayContext;
use crate::model::architecture::Attention;
use crate::reference::{Matrix, Op};
use crate::replay::backend::AttentionPlan;
use crate::replay::{Call, Step, Value, put_columns, take_columns};
use crate::support::words::numbered;

pub const MASK_IGNORED: &str = "mask-ignored";

pub fn all(context: &ReplayContext) -> Bugs {
    let offsets = [
        BiasOffset::Rank,
        BiasOffset::Batch,
        BiasOffset::BatchOnFirstRank,
    ];
    // Without a cache, a query at position 0 is the same computation as no bias at all.
    let is_cached = context.recording.is_cached();
    let positions = [
        Positions::TwoSided,
        Positions::Unmasked,
        Positions::PaddingCounted,
    ]
    .into_iter()
    .chain(is_cached.then_some(Positions::QueryAtZero));
    let orders = [Order::Reversed, Order::Rotated, Order::Interleaved];
    let orders =
        all_or_one(context.ranks()).flat_map(|rank| orders.map(|order| HeadOrder { order, rank }));
    [boxed(offsets), boxed(positions), boxed(orders)].concat()
}

pub(super) fn attention<'a>(step: &Step<'a>) -> Result<&'a Attention> {
    match &step.node().op {
        Op::Attend(attention) => Ok(attention),
        _ => bail!("{} is not attention", step.node().name()),
    }
}

/// The plan of an attention with no bug in it.
pub(super) fn right_plan(step: &Step) -> Result<AttentionPlan> {
    step.plan(attention(step)?, step.visible_keys())
}

#[derive(Clone, Copy, PartialEq)]
enum BiasOffset {
    /// A rank's head j uses bias head j.
    Rank,
    /// In batch row b it uses bias head (b·h + j) mod H.
    Batch,
    BatchOnFirstRank,
}

impl BiasOffset {
    /// `[B, H]`: the bias head that each head uses.
    fn table(self, step: &Step, attention: &Attention) -> Array2<usize> {
        let shape = (step.sequence().ids.nrows(), attention.heads);
        let mut table = Array2::from_shape_fn(shape, |(_, head)| head);
        for rank in 0..if self == Self::BatchOnFirstRank {
            1
        } else {
            step.ranks()
        } {
            let heads = step.heads(rank);
            for (b, mut row) in table.rows_mut().into_iter().enumerate() {
                let first = if self == Self::Rank {
                    0
                } else {
                    b * heads.len()
                };
                heads
                    .iter()
                    .enumerate()
                    .for_each(|(j, &head)| row[head] = (first + j) % attention.heads);
            }
        }
        table
    }
}

impl Bug for BiasOffset {
    fn cause(&self) -> &'static str {
        "position-bias-offset"
    }

    fn applies(&self, step: &Step) -> bool {
        let is_distinct = *self == Self::Rank || step.sequence().ids.nrows() > 1;
        step.ranks() > 1
            && is_distinct
            && attention(step).is_ok_and(|attention| attention.bias.is_some())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let attention = attention(step)?;
        let mut plan = step.plan(attention, step.visible_keys())?;
        if let Some(biases) = &mut plan.biases {
            biases.heads = self.table(step, attention);
        }
        Ok(step.attend(calls, &plan))
    }

    fn describe(&self, step: &Step) -> Description {
        let mut examples = Vec::new();
        if let Ok(attention) = attention(step) {
            let table = self.table(step, attention);
            for rank in 0..step.ranks() {
                let heads = step.heads(rank);
                let used = table
                    .rows()
                    .into_iter()
                    .map(|row| heads.iter().map(|&head| row[head]).collect::<Vec<_>>());
                let wrong = used.enumerate().find(|(_, used)| *used != heads);
                examples.extend(wrong.map(|(b, used)| (rank, b, used, heads)));
            }
        }
        let blamed_ranks: Vec<usize> = examples.iter().map(|example| example.0).collect();
        let mistake = examples
            .first()
            .map_or_else(String::new, |(rank, b, used, heads)| {
                let row = if *self == Self::Rank {
                    String::new()
                } else {
                    format!(" in batch row {b}")
                };
                let others = match &blamed_ranks[1..] {
                    [] => String::new(),
                    others => format!(" The same goes for {}.", in_words(step, others)),
                };
                format!(
                    "Rank {} uses position-bias {} in place of {}{row}.{others}",
                    step.global_rank(*rank),
                    numbered("head", used),
                    numbered("head", heads)
                )
            });
        let advice = match self {
            Self::Rank => {
                "Slice the bias table by rank: a rank's head j needs the bias of that rank's first head plus j."
            }
            _ => {
                "Slice the bias table by rank, before it is broadcast over the batch: the bias is indexed as (row · own heads + j) mod all heads, which is right only on one rank."
            }
        };
        Description {
            mistake,
            blamed_ranks,
            advice,
        }
    }
}

/// Bugs in which keys a query sees, and how far away it takes them to be.
#[derive(Clone, Copy, PartialEq)]
enum Positions {
    QueryAtZero,
    TwoSided,
    Unmasked,
    /// The same where the mask is also what rotary positions are counted from.
    PaddingCounted,
}

impl Positions {
    fn sees_padding(self) -> bool {
        matches!(self, Self::Unmasked | Self::PaddingCounted)
    }
}

impl Bug for Positions {
    fn cause(&self) -> &'static str {
        match self {
            Self::QueryAtZero => "cache-position",
            Self::TwoSided => "bucket-direction",
            Self::Unmasked | Self::PaddingCounted => MASK_IGNORED,
        }
    }

    fn applies(&self, step: &Step) -> bool {
        // A causal query sees only the padding that comes before it.
        let meets_padding = |attention: &Attention| {
            step.visible_keys().rows().into_iter().any(|row| {
                let mut from_padding = row.iter().skip_while(|visible| **visible);
                from_padding.any(|visible| *visible || !attention.causal)
            })
        };
        attention(step).is_ok_and(|attention| match self {
            Self::Unmasked => meets_padding(attention),
            Self::PaddingCounted => attention.rope.is_some() && meets_padding(attention),
            _ => attention.causal && attention.bias.is_some(),
        })
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let mut attention = attention(step)?.clone();
        if let Some(bias) = &mut attention.bias {
            bias.two_sided |= *self == Self::TwoSided;
        }
        let visible = step
            .visible_keys()
            .mapv(|visible| visible || self.sees_padding());
        let mut plan = step.plan(&attention, visible.view())?;
        if let Some(biases) = &mut plan.biases {
            biases.queries_at_zero = *self == Self::QueryAtZero;
        }
        if let Some(rotation) = plan
            .rotation
            .as_mut()
            .filter(|_| *self != Self::PaddingCounted)
        {
            rotation.positions = step.positions();
        }
        Ok(step.attend(calls, &plan))
    }

    fn describe(&self, step: &Step) -> Description {
        let (mistake, advice) = match self {
            Self::QueryAtZero => (
                "Each cached step takes its query to be at position 0, so every key gets the same position bias, which is as good as none.",
                "Offset the query's position by the length of the cache when you compute the position bias.",
            ),
            Self::TwoSided => (
                "The decoder buckets distances the encoder's way, with half of the buckets kept for later keys.",
                "Compute the decoder's relative-position buckets with bidirectional=False.",
            ),
            Self::Unmasked | Self::PaddingCounted if step.graph.stacks.len() == 1 => (
                "Attention sees the padding.",
                "Combine the attention mask with the causal one, for the prompt and for every cached step.",
            ),
            Self::Unmasked | Self::PaddingCounted => (
                "Attention sees the padding.",
                "Pass the attention mask on, to the encoder's self-attention and to cross-attention.",
            ),
        };
        Description::of_all_ranks(step, mistake.to_owned(), advice)
    }
}

#[derive(Clone, Copy)]
enum Order {
    Reversed,
    Rotated,
    Interleaved,
}

struct HeadOrder {
    order: Order,
    rank: Option<usize>,
}

impl HeadOrder {
    fn shuffle(&self, step: &Step, width: usize, right: &Matrix) -> Matrix {
        let mut wrong = right.clone();
        for rank in who(step, self.rank).0 {
            let columns = &step.layout.columns[rank];
            let heads = columns.len() / width;
            let slot = |column: usize| {
                let (j, i) = (column / width, column % width);
                match self.order {
                    Order::Reversed => (heads - 1 - j) * width + i,
                    Order::Rotated => (j + 1) % heads * width + i,
                    Order::Interleaved => i * heads + j,
                }
            };
            let (own, slots): (Vec<usize>, Vec<usize>) = (0..heads * width)
                .map(|column| (columns[column], columns[slot(column)]))
                .unzip();
            put_columns(
                wrong.view_mut(),
                &slots,
                take_columns(right.view(), &own).view(),
            );
        }
        wrong
    }
}

impl Bug for HeadOrder {
    fn cause(&self) -> &'static str {
        super::head_map::HEAD_ORDER
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok()
            && who(step, self.rank)
                .0
                .into_iter()
                .any(|rank| step.heads(rank).len() > 1)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let width = step.head_width();
        Ok(step
            .run(calls)?
            .iter()
            .map(|value| value.map(|right| self.shuffle(step, width, right)))
            .collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let (mut blamed_ranks, subject) = who(step, self.rank);
        blamed_ranks.retain(|&rank| step.heads(rank).len() > 1);
        let how = match self.order {
            Order::Reversed => "in reverse order",
            Order::Rotated => "each one slot too late",
            Order::Interleaved => "interleaved, as [d_kv, heads] in place of [heads, d_kv]",
        };
        Description {
            mistake: format!("{subject} hands its heads to the output projection {how}."),
            blamed_ranks,
            advice: "Check the transpose and reshape between attention and the output projection.",
        }
    }

    fn reweighs(&self) -> bool {
        false
    }

    fn rarity(&self) -> usize {
        usize::from(self.rank.is_some())
    }
}
