//! Recomputes checkpoints from the engine's earlier ones, several ways at once.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::jitter::Jitter;
use super::step::{Call, Step};
use super::value::Value;
use crate::reference::{Graph, Matrix, NodeId, Op, Placement};
use crate::support::dtype::Precision;

/// The variants of one replay hold at most about this many values of one node.
const VALUES_AT_ONCE: usize = 16 << 20;

/// An engine's run, as far as it was recorded. Replay goes on from its values.
pub trait Recorded: Sync {
    fn graph(&self) -> &Graph;

    fn step(&self, id: NodeId) -> Step<'_>;

    /// Whether the trace has any of a node.
    fn is_recorded(&self, id: NodeId) -> bool;

    /// Whether it has all of it, so that replay need not compute it.
    fn is_known(&self, id: NodeId) -> bool;

    /// What the run was computed in.
    fn precision(&self) -> Precision;

    /// Whether its kernels are known to cut results toward zero.
    fn cuts_toward_zero(&self) -> bool;

    /// The precision of a recorded value: the run's, unless it was saved more coarsely.
    fn precision_of(&self, id: NodeId) -> Precision;

    /// The engine's value of a node. What the trace lacks of it is taken from `replayed`, and
    /// `adjust` sees each matrix that comes from the trace.
    fn engine_value(&self, id: NodeId, replayed: Option<&Value>, adjust: &Adjust) -> Result<Value>;

    /// Another correct way in which the engine computes the node's section.
    fn variation(&self, id: NodeId) -> Option<&dyn OpOverride>;
}

pub type Adjust<'a> = dyn Fn(&Arc<Matrix>) -> Arc<Matrix> + 'a;

/// A suspected bug or a correct variation, which replaces some of the reference's operations.
pub trait OpOverride: Sync {
    fn replaces(&self, id: NodeId) -> bool;

    /// Whether its calls need the section's residual, as one more input.
    fn reads_residual(&self) -> bool {
        false
    }

    /// The earlier node that its calls at `id` need as one more input.
    fn extra_input(&self, graph: &Graph, id: NodeId) -> Option<NodeId> {
        graph.section(id).residual.filter(|_| self.reads_residual())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>>;
}

/// One way to replay.
#[derive(Clone, Copy, Default)]
pub struct ReplayVariant<'m> {
    /// Rounds wherever an engine might, with this seed. Exact without one.
    pub seed: Option<u64>,
    pub change: Option<&'m dyn OpOverride>,
}

impl<'m> ReplayVariant<'m> {
    fn jitter(&self, precision: Precision, id: NodeId, place: u64) -> Jitter {
        self.seed.map_or(Jitter::EXACT, |seed| {
            Jitter::rounding(precision, seed).at(id as u64).at(place)
        })
    }

    /// What replaces an operation: the variant's change, or else the engine's own correct variation.
    fn override_at<'s>(&self, run: &'s dyn Recorded, id: NodeId) -> Option<&'s dyn OpOverride>
    where
        'm: 's,
    {
        [self.change, run.variation(id)]
            .into_iter()
            .flatten()
            .find(|change| change.replaces(id))
    }
}

/// Variants that go through the graph together, and so share each load of a weight.
pub struct Replay<'m> {
    variants: Vec<ReplayVariant<'m>>,
    /// For each variant, the values that the trace lacks and a later checkpoint may need.
    held: HashMap<NodeId, Vec<Value>>,
    shares_products: bool,
    /// Is shown each node that the first variant computes, with its inputs.
    observer: Option<&'m Observer<'m>>,
}

pub type Observer<'a> = dyn Fn(&Step, &Call, &Value) -> Result<()> + Sync + 'a;

/// Runs beside each node that a replay computes, while that node's weight is loaded.
pub type Along<'a> = dyn FnMut(NodeId) -> Result<()> + Send + 'a;

impl<'m> Replay<'m> {
    pub fn new(variants: Vec<ReplayVariant<'m>>) -> Self {
        Self {
            variants,
            held: HashMap::new(),
            shares_products: false,
            observer: None,
        }
    }

    /// One replay, with no jitter and no change.
    pub fn exact() -> Self {
        Self::new(vec![ReplayVariant::default()])
    }

    /// A quicker replay, whose variants share the product of a recorded value and a weight. It gives
    /// the size of the noise, but not all of its correlations, so it must not set a limit that can
    /// raise an alarm.
    pub fn sharing_products(variants: Vec<ReplayVariant<'m>>) -> Self {
        Self {
            shares_products: true,
            ..Self::new(variants)
        }
    }

    /// An exact replay that shows `observer` each operation that no variation replaces.
    pub(super) fn observed(observer: &'m Observer<'m>) -> Self {
        Self {
            observer: Some(observer),
            ..Self::exact()
        }
    }

    /// How many variants fit in one replay of these nodes.
    pub fn capacity(run: &dyn Recorded, nodes: impl Iterator<Item = NodeId>) -> usize {
        let size = |id: NodeId| {
            let step = run.step(id);
            let terms = if step.node().placement == Placement::Partial {
                step.ranks()
            } else {
                1
            };
            step.sequence().ids.len() * step.node().width * terms
        };
        (VALUES_AT_ONCE / nodes.map(size).max().unwrap_or(0).max(1)).clamp(1, 64)
    }

    /// What each variant computes for `target`, whatever the trace says of it.
    pub fn compute(&mut self, run: &dyn Recorded, target: NodeId) -> Result<Vec<Value>> {
        self.compute_along(run, target, None)
    }

    pub fn compute_along(
        &mut self,
        run: &dyn Recorded,
        target: NodeId,
        mut along: Option<&mut Along>,
    ) -> Result<Vec<Value>> {
        let order = self.missing(run, target);
        let mut last_use = HashMap::new();
        for &id in &order {
            last_use.extend(self.inputs(run, id).into_iter().map(|input| (input, id)));
        }

        let mut values = Vec::new();
        for &id in &order {
            values = match &mut along {
                Some(along) => {
                    run.step(id).load()?;
                    let (values, beside) = rayon::join(|| self.step(run, id), || along(id));
                    beside.and(values)?
                }
                None => self.step(run, id)?,
            };
            if !run.is_known(id) {
                let continued = self.continued(run, id, Some(&values))?;
                self.held.insert(id, continued);
            }
            let is_read_later = |held: NodeId| run.graph().nodes[held].last_reader > target;
            self.held.retain(|&held, _| {
                last_use.get(&held).is_some_and(|&user| user > id) || is_read_later(held)
            });
        }

        let saved = run.precision_of(target);
        if saved != run.precision() && run.graph().nodes[target].op != Op::Choose {
            for (value, variant) in values.iter_mut().zip(&self.variants) {
                *value = value.map(|x| variant.jitter(saved, target, 2).rounded(x));
            }
        }
        Ok(values)
    }

    /// The value that replay goes on with at a node: the engine's, as far as the trace has it.
    pub fn resolve(&mut self, run: &dyn Recorded, id: NodeId) -> Result<Vec<Value>> {
        let replayed = if run.is_known(id) {
            None
        } else {
            Some(self.compute(run, id)?)
        };
        self.continued(run, id, replayed.as_deref())
    }

    fn inputs(&self, run: &dyn Recorded, id: NodeId) -> Vec<NodeId> {
        let changes = (self.variants.iter()).filter_map(|variant| variant.override_at(run, id));
        let extra = changes.filter_map(|change| change.extra_input(run.graph(), id));
        let own = run.graph().nodes[id].inputs.iter().copied();
        own.chain(BTreeSet::from_iter(extra)).collect()
    }

    /// The target and those of its ancestors that are neither in the trace nor held, in order.
    fn missing(&self, run: &dyn Recorded, target: NodeId) -> BTreeSet<NodeId> {
        let (mut found, mut pending) = (BTreeSet::from([target]), vec![target]);
        while let Some(id) = pending.pop() {
            let lacking = self
                .inputs(run, id)
                .into_iter()
                .filter(|input| !run.is_known(*input) && !self.held.contains_key(input));
            pending.extend(lacking.filter(|&input| found.insert(input)));
        }
        found
    }

    fn continued(
        &self,
        run: &dyn Recorded,
        id: NodeId,
        replayed: Option<&[Value]>,
    ) -> Result<Vec<Value>> {
        if let (false, Some(replayed)) = (run.is_recorded(id), replayed) {
            return Ok(replayed.to_vec());
        }
        let exact = replayed
            .is_none()
            .then(|| run.engine_value(id, None, &Arc::clone))
            .transpose()?;
        let of_lane = |(i, variant): (usize, &ReplayVariant)| {
            // The engine may have gone on with more digits than it saved, or with fewer.
            let jitter = match run.graph().nodes[id].op {
                Op::Choose => Jitter::EXACT,
                _ => variant.jitter(run.precision_of(id), id, 1),
            };
            let round = |x: &Matrix| jitter.rounded(x);
            match &exact {
                Some(exact) if jitter.is_exact() => Ok(exact.clone()),
                Some(exact) => Ok(exact.map(round)),
                None => run.engine_value(id, replayed.map(|values| &values[i]), &|x| {
                    Arc::new(round(x))
                }),
            }
        };
        self.variants.par_iter().enumerate().map(of_lane).collect()
    }

    /// Whether all variants can multiply the engine's own input, unmoved.
    fn shares_product(&self, run: &dyn Recorded, id: NodeId) -> bool {
        let node = &run.graph().nodes[id];
        let is_as_used = |&x: &NodeId| run.is_known(x) && run.precision_of(x) == run.precision();
        self.shares_products
            && node.op.is_linear()
            && node.inputs.iter().all(is_as_used)
            && (self.variants.iter()).all(|variant| variant.override_at(run, id).is_none())
    }

    fn step(&self, run: &dyn Recorded, id: NodeId) -> Result<Vec<Value>> {
        let is_shared = self.shares_product(run, id);
        let (step, mut inputs) = (run.step(id), Vec::new());
        let covers_inputs = is_shared || (step.node().op.is_linear() && step.takes_as_recorded(0));
        let (sources, own) = (self.inputs(run, id), step.node().inputs.len());
        for (index, &input) in sources.iter().enumerate() {
            inputs.push(match self.held.get(&input) {
                Some(values) => values.clone(),
                None if is_shared || step.takes_as_recorded(index) => {
                    vec![run.engine_value(input, None, &Arc::clone)?; self.variants.len()]
                }
                None => self.continued(run, input, None)?,
            });
        }

        // Calls are grouped by change. Exact variants that have not parted yet share one call.
        let mut groups: Vec<(Option<&dyn OpOverride>, Vec<Call>)> = Vec::new();
        let mut places = Vec::new();
        for (i, variant) in self.variants.iter().enumerate() {
            let change = variant.override_at(run, id);
            let extra = change.and_then(|change| change.extra_input(run.graph(), id));
            let is_taken = |&index: &usize| index < own || Some(sources[index]) == extra;
            let jitter = (variant.jitter(run.precision(), id, 0)).shrinking(run.cuts_toward_zero());
            let call = Call {
                inputs: ((0..sources.len()).filter(is_taken))
                    .map(|index| inputs[index][i].clone())
                    .collect(),
                jitter: if covers_inputs {
                    jitter.covering_inputs()
                } else {
                    jitter
                },
            };
            let address = |change: Option<&dyn OpOverride>| {
                change.map(|change| std::ptr::from_ref(change).addr())
            };
            let group = groups
                .iter()
                .position(|group| address(group.0) == address(change))
                .unwrap_or_else(|| {
                    groups.push((change, Vec::new()));
                    groups.len() - 1
                });
            let calls = &mut groups[group].1;
            let is_twin = |other: &Call| {
                call.jitter.is_exact()
                    && other.jitter.is_exact()
                    && other.inputs.iter().zip(&call.inputs).all(|(a, b)| a.is(b))
            };
            let place = calls.iter().position(is_twin).unwrap_or(calls.len());
            if place == calls.len() {
                calls.push(call);
            }
            places.push((group, place));
        }

        if groups.len() > 1 {
            step.load()?;
        }
        let run = |(change, calls): &(Option<&dyn OpOverride>, Vec<Call>)| match change {
            Some(change) => change.run(&step, calls),
            None => step.run(calls),
        };
        let results: Vec<Vec<Value>> = groups.par_iter().map(run).collect::<Result<_>>()?;
        if let (Some(observer), [(None, calls), ..]) = (self.observer, &groups[..]) {
            observer(&step, &calls[0], &results[0][0])?;
        }
        Ok(places
            .into_iter()
            .map(|(group, place)| results[group][place].clone())
            .collect())
    }
}
