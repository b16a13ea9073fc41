//! Recomputes checkpoints from the engine's earlier ones, several ways at once.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::jitter::Jitter;
use super::sample::{self, Rows, Sample};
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

    /// The earlier node that its calls at `id` need as one more input.
    fn extra_input(&self, _graph: &Graph, _id: NodeId) -> Option<NodeId> {
        None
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
    sample: Option<Sample>,
    /// With a sample, the nodes that are computed for all tokens.
    whole: BTreeSet<NodeId>,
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
            sample: None,
            whole: BTreeSet::new(),
        }
    }

    /// With a sample, it computes one checkpoint, and gives only those rows of it.
    pub fn on(self, sample: Option<Sample>) -> Self {
        Self { sample, ..self }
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
    pub fn capacity(
        run: &dyn Recorded,
        nodes: impl Iterator<Item = NodeId>,
        sample: Option<&Sample>,
    ) -> usize {
        let size = |id: NodeId| {
            let step = run.step(id);
            let terms = if step.node().placement == Placement::Partial {
                step.ranks()
            } else {
                1
            };
            let (all, width) = (step.sequence().ids.len(), step.node().width);
            match (sample, &step.node().op) {
                (Some(_), Op::Attend(_)) => all * width / 4,
                _ => sample.map_or(all, |sample| sample.0.len()) * width * terms,
            }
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
        if self.sample.is_some() {
            let nodes = Vec::from_iter(order.iter().copied());
            self.whole = sample::whole_nodes(run, &nodes, |id| self.inputs(run, id));
        }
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
            if !run.is_known(id) && (self.sample.is_none() || id != target) {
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

    /// The sample that a node is computed for.
    fn sample_at(&self, id: NodeId) -> Option<&Sample> {
        self.sample.as_ref().filter(|_| !self.whole.contains(&id))
    }

    /// Each variant's value of a step's input of this index.
    fn input(
        &self,
        run: &dyn Recorded,
        step: &Step,
        (index, input): (usize, NodeId),
        is_unmoved: bool,
    ) -> Result<Vec<Value>> {
        let recorded = || {
            Ok(vec![
                run.engine_value(input, None, &Arc::clone)?;
                self.variants.len()
            ])
        };
        let (held, is_whole) = (self.held.get(&input), self.whole.contains(&input));
        let (sample, mut values): (_, Vec<Value>) = match (self.sample_at(step.id), held) {
            (Some(sample), Some(values)) if is_whole => (sample, values.clone()),
            (Some(sample), None) => (sample, recorded()?),
            (_, Some(values)) => return Ok(values.clone()),
            (None, None) if is_unmoved => return recorded(),
            (None, None) => return self.continued(run, input, None),
        };
        let is_attended = sample::is_attended(&step.node().op, index);
        if !is_attended {
            let all = std::mem::take(&mut values);
            for value in &all {
                let twin = all[..values.len()].iter().position(|other| other.is(value));
                values.push(twin.map_or_else(|| sample.cut(value), |twin| values[twin].clone()));
            }
        }
        let moved = |(value, variant): (&Value, &ReplayVariant)| {
            let jitter = variant.jitter(run.precision_of(input), input, 1);
            match (is_whole, is_attended) {
                _ if jitter.is_exact() || is_unmoved => value.clone(),
                (true, true) => value.map(|x| sample::as_product(x, jitter)),
                (true, false) => value.map(|x| jitter.at(0).round_all(jitter.rounded(x))),
                (false, _) => value.map(|x| jitter.rounded(x)),
            }
        };
        Ok(values.par_iter().zip(&self.variants).map(moved).collect())
    }

    /// A change knows tokens by their rows among all, so it gets matrices of all rows.
    fn run_changed(
        &self,
        change: &dyn OpOverride,
        step: &Step,
        calls: &[Call],
    ) -> Result<Vec<Value>> {
        let Some(sample) = self.sample_at(step.id) else {
            return change.run(step, calls);
        };
        let (rows, count) = (Rows::Wanted(&sample.0), step.sequence().ids.len());
        let expand = |call: &Call| Call {
            inputs: Vec::from_iter(call.inputs.iter().enumerate().map(|(index, value)| {
                match sample::is_attended(&step.node().op, index) {
                    true => value.clone(),
                    false => sample.expand(value, count),
                }
            })),
            jitter: call.jitter,
        };
        let widths = (calls[0].inputs.iter()).map(|value| value.rank(0).ncols());
        let size = count * widths.fold(step.node().width, usize::max);
        let mut values = Vec::new();
        for calls in calls.chunks((VALUES_AT_ONCE / size.max(1)).max(1)) {
            let calls = Vec::from_iter(calls.iter().map(expand));
            let all = change.run(&Step { rows, ..*step }, &calls)?;
            values.extend(all.iter().map(|value| sample.cut(value)));
        }
        Ok(values)
    }

    fn step(&self, run: &dyn Recorded, id: NodeId) -> Result<Vec<Value>> {
        let (is_shared, is_whole) = (self.shares_product(run, id), self.whole.contains(&id));
        let rows = self
            .sample_at(id)
            .map_or(Rows::All, |sample| Rows::Only(&sample.0));
        let (step, mut inputs) = (
            Step {
                rows,
                ..run.step(id)
            },
            Vec::new(),
        );
        let covers_inputs = is_shared || (step.node().op.is_linear() && step.takes_as_recorded(0));
        let (sources, own) = (self.inputs(run, id), step.node().inputs.len());
        for (index, &input) in sources.iter().enumerate() {
            let is_unmoved = is_shared || is_whole || step.takes_as_recorded(index);
            inputs.push(self.input(run, &step, (index, input), is_unmoved)?);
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
                jitter: match covers_inputs {
                    _ if is_whole => Jitter::EXACT,
                    true => jitter.covering_inputs(),
                    false => jitter,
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
            Some(change) => self.run_changed(*change, &step, calls),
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
