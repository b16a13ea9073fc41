//! What each bug that diagnosis can name provides.

use std::sync::Arc;

use anyhow::Result;

use crate::outcome::Evidence;
use crate::reference::{Graph, NodeId};
use crate::replay::{Call, Step, Value};
use crate::support::words;

pub trait Bug: Send + Sync {
    fn cause(&self) -> &'static str;

    /// Whether the bug could be in this operation.
    fn applies(&self, step: &Step) -> bool;

    /// Whether it is this bug when it is at just these operations, and not a bug of another name.
    fn suits(&self, _graph: &Graph, _sites: &[NodeId]) -> bool {
        true
    }

    /// The operation, with the bug in it.
    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>>;

    /// In words, for an operation that it applies to.
    fn describe(&self, step: &Step) -> Description;

    /// What it rests on elsewhere in the trace or the model.
    fn evidence(&self, _step: &Step) -> Option<Evidence> {
        None
    }

    /// Whether its calls need the section's residual, as one more input.
    fn reads_residual(&self) -> bool {
        false
    }

    /// The earlier node that its calls at `id` need as one more input.
    fn extra_input(&self, graph: &Graph, id: NodeId) -> Option<NodeId> {
        graph.section(id).residual.filter(|_| self.reads_residual())
    }

    /// Whether, beginning at this operation, it is only the second half of the bug. Then it counts
    /// only if the first half was found in the same sublayer.
    fn is_sequel(&self, _first: &Step) -> bool {
        false
    }

    /// From 0 up: rarer variants are tried later, and dropped first when time is short.
    fn rarity(&self) -> usize {
        0
    }

    /// Whether it may be in some of a sublayer's weights and not in the others.
    fn picks_weights(&self) -> bool {
        false
    }

    /// Whether it is made as the weights are loaded, and so is the same in every pass.
    fn is_in_loading(&self) -> bool {
        false
    }

    /// Whether it is this bug only where every rank has it.
    fn is_on_all_ranks(&self) -> bool {
        false
    }

    /// The operation with the bug at just these of its `B·T` tokens, where that is other than taking
    /// their rows of [`Self::run`]: a key that is rotated wrongly stays so for later queries.
    fn run_at(&self, _step: &Step, _calls: &[Call], _rows: &[bool]) -> Option<Result<Vec<Value>>> {
        None
    }

    /// Sets apart the variants of a cause that no fit leads from one to another.
    fn form(&self) -> &'static str {
        ""
    }

    /// The same bug with one of its free parts moved. Each `level` halves the stride.
    fn moved(&self, _step: &Step, _level: u32) -> Bugs {
        Vec::new()
    }

    /// The same bug with rounder values, the roundest first.
    fn rounded(&self, _step: &Step) -> Bugs {
        Vec::new()
    }

    /// Whether it has a free part for each row, head or column. Then any other fit is preferred.
    fn is_flexible(&self) -> bool {
        false
    }

    /// Whether, in attention, it changes how a head weighs its own keys.
    fn reweighs(&self) -> bool {
        true
    }
}

pub struct Description {
    pub mistake: String,
    /// Counted within their stage.
    pub blamed_ranks: Vec<usize>,
    pub advice: &'static str,
}

impl Description {
    pub fn of_all_ranks(step: &Step, mistake: String, advice: &'static str) -> Self {
        Self {
            mistake,
            blamed_ranks: (0..step.ranks()).collect(),
            advice,
        }
    }

    /// A scope that holds only some ranks puts them in place of this subject.
    pub const ENGINE: &str = "The engine";

    /// `does` goes on from the subject, and has no full stop.
    pub fn of_engine(step: &Step, does: impl std::fmt::Display, advice: &'static str) -> Self {
        Self::of_all_ranks(step, format!("{} {does}.", Self::ENGINE), advice)
    }
}

pub type Bugs = Vec<Arc<dyn Bug>>;

pub fn boxed<B: Bug + 'static>(bugs: impl IntoIterator<Item = B>) -> Bugs {
    bugs.into_iter()
        .map(|bug| Arc::new(bug) as Arc<dyn Bug>)
        .collect()
}

/// `None` for every rank, and then each rank alone.
pub fn all_or_one(ranks: usize) -> impl Iterator<Item = Option<usize>> {
    [None]
        .into_iter()
        .chain((0..ranks).filter(move |_| ranks > 1).map(Some))
}

/// The ranks that `all_or_one` stands for, and the subject of a sentence about them.
pub fn who(step: &Step, rank: Option<usize>) -> (Vec<usize>, String) {
    match rank {
        Some(rank) => (vec![rank], format!("Rank {}", step.global_rank(rank))),
        None if step.ranks() == 1 => (vec![0], Description::ENGINE.to_owned()),
        None => ((0..step.ranks()).collect(), "Every rank".to_owned()),
    }
}

/// Such as "ranks 4-5", by their numbers in the trace.
pub fn in_words(step: &Step, ranks: &[usize]) -> String {
    words::ranks(&Vec::from_iter(
        ranks.iter().map(|&rank| step.global_rank(rank)),
    ))
}
