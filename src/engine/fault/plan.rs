//! Which faults go where in one run.

use std::collections::HashMap;
use std::mem::discriminant;

use anyhow::{Result, anyhow, bail, ensure};

use super::Fault;
use super::bug::{Bug, Split};
use super::keys::nearest;
use super::place::Place;
use super::preconditions::Run;
use super::process::{ProcessFault, ProcessFaultKind};
use super::scope::Scope;
use crate::engine::Settings;
use crate::engine::batch::Batch;
use crate::model::Config;

/// A fault at one place.
#[derive(Debug, PartialEq)]
pub struct Injected {
    /// Its index in [`Settings::faults`].
    pub(super) number: usize,
    pub bug: Bug,
    pub scope: Scope,
}

impl Injected {
    pub fn acts(&self, rank: usize, batch: &Batch) -> bool {
        self.scope.has_rank(rank) && self.scope.steps.include(batch.is_cached)
    }
}

/// The faults of each place, the same on every rank. Those that meet on a rank and in a pass
/// change different steps of it.
pub struct Plan {
    places: HashMap<Place, Vec<Injected>>,
    /// A crash or a hang, and the checkpoint that it follows.
    process_fault: Option<(String, ProcessFault)>,
}

impl Plan {
    /// Puts each fault wherever its prefix matches and it can take effect. Fails if that is
    /// nowhere, or if two faults conflict or cancel.
    pub fn new(config: &Config, settings: &Settings, prompts: &[Vec<u32>]) -> Result<Self> {
        let mut plan: HashMap<_, Vec<Injected>> = HashMap::new();
        let (mut of_process, mut process_fault) = (None, None);
        for (number, fault) in settings.faults.iter().enumerate() {
            let run = Run {
                config,
                settings,
                prompts,
                scope: fault.scope,
            };
            let places =
                places(fault, &run).map_err(|why| anyhow!("cannot inject {fault}: {why}"))?;
            if let Bug::Process(own) = fault.bug {
                if let Some(other) = of_process.replace(fault) {
                    bail!(
                        "cannot inject both {other} and {fault}: the first ends the run; drop one"
                    );
                }
                let first = places
                    .first()
                    .filter(|_| own.kind != ProcessFaultKind::AbortAtExit);
                process_fault = first.map(|place| (place.name(config), own));
                continue;
            }
            for place in places {
                let here = plan.entry(place).or_default();
                if let Some(other) = here.iter().find(|o| {
                    o.scope.overlaps(fault.scope) && conflict(o.bug, fault.bug, place, config)
                }) {
                    bail!(
                        "cannot inject both {} and {fault}: they change the same step of {}; \
                         drop one, or give them different @PREFIXes",
                        settings.faults[other.number],
                        place.name(config)
                    );
                }
                here.push(Injected {
                    number,
                    bug: fault.bug,
                    scope: fault.scope,
                });
            }
        }
        for (number, fault) in settings.faults.iter().enumerate() {
            let mut own = plan
                .iter()
                .filter(|(_, here)| here.iter().any(|f| f.number == number));
            ensure!(
                of_process == Some(fault)
                    || own.any(|(&place, here)| !is_cancelled(fault, here, place, config)),
                "cannot inject {fault}: the other faults cancel it wherever it applies; \
                 drop one, or give them different @PREFIXes"
            );
        }
        Ok(Self {
            places: plan,
            process_fault,
        })
    }

    pub fn process_fault_after(&self, checkpoint: &str) -> Option<ProcessFault> {
        let (place, process_fault) = self.process_fault.as_ref()?;
        (place == checkpoint).then_some(*process_fault)
    }

    pub fn at(&self, place: Place) -> &[Injected] {
        self.places.get(&place).map_or(&[], Vec::as_slice)
    }

    /// The faults of all places.
    pub fn bugs(&self) -> impl Iterator<Item = Bug> {
        self.places.values().flatten().map(|fault| fault.bug)
    }
}

fn places(fault: &Fault, run: &Run) -> Result<Vec<Place>> {
    run.check_family(fault.bug)?;
    run.check_ranks(fault.bug)?;
    let shown = |place: Place| Some((place, place.shows(fault.bug, run.config)?));
    let candidates = Vec::from_iter(Place::all(run.config).into_iter().filter_map(shown));
    let Some((_, example)) = candidates.first() else {
        ensure!(
            !matches!(fault.bug, Bug::MissingBias(_)),
            "no weight that it names has a bias: name another, or use a model with biases, such as \
             seeded:small-llama,bias=true"
        );
        bail!(
            "it fits no weight of this model: ungated models have wi, gated ones have wi_0 and wi_1 \
             (gate_proj and up_proj), and variant=head-dim needs one of q, k, v and o"
        );
    };

    let (mut places, mut unmet) = (Vec::new(), Vec::new());
    // A decoder-only model's norms are named outside their sublayers.
    let is_selected = |(place, name): &&(Place, String)| {
        fault.selects(name)
            || matches!(place, Place::Norm(at) | Place::PostNorm(at) if fault.selects(&at.of(run.config).name))
    };
    for (place, _) in candidates.iter().filter(is_selected) {
        match run.check(fault.bug, *place).map_err(|why| why.to_string()) {
            Ok(()) => places.push(*place),
            Err(why) if unmet.contains(&why) => {}
            Err(why) => unmet.push(why),
        }
    }
    if places.is_empty() {
        ensure!(unmet.is_empty(), "{}", unmet.join("; and "));
        let names = candidates.iter().map(|(_, name)| name.as_str());
        let near = fault
            .prefix
            .as_ref()
            .and_then(|prefix| nearest(prefix, names));
        let blocks = match &run.config.stacks[..] {
            [only] => only.blocks().to_string(),
            stacks => Vec::from_iter(
                stacks
                    .iter()
                    .map(|own| format!("{} {}", own.blocks(), own.name)),
            )
            .join(" and "),
        };
        bail!(
            "the prefix matches no checkpoint where this fault first shows, such as {}; the model \
             has {blocks} blocks, counted from 0",
            near.unwrap_or(example)
        );
    }
    Ok(places)
}

/// Whether two faults at one place each replace the same computation.
fn conflict(a: Bug, b: Bug, place: Place, config: &Config) -> bool {
    if let Place::Weights(at) = place {
        let taken = a.weights(at.of(config));
        return b
            .weights(at.of(config))
            .iter()
            .any(|name| taken.contains(name));
    }
    discriminant(&a) == discriminant(&b) || (a.rope().is_some() && b.rope().is_some())
}

/// Whether `own` would matter alone, but not among all the `faults` of its place.
fn is_cancelled(own: &Fault, faults: &[Injected], place: Place, config: &Config) -> bool {
    let has = |wanted: Bug| faults.iter().any(|fault| fault.bug == wanted);
    match place {
        // Hidden columns may come in any order that all of the weights agree on.
        Place::Weights(at) if at.of(config).attention().is_none() => {
            let reordered = |fault: &Injected| match fault.bug {
                Bug::WrongSplitAxis {
                    variant: Split::RoundRobin,
                    ..
                } => fault.bug.weights(at.of(config)).len(),
                _ => 0,
            };
            faults.iter().map(reordered).sum::<usize>() == at.of(config).linears().count()
        }
        // From position 0 all keys share one bucket, and softmax ignores a constant bias.
        Place::Attention(_) => {
            let covers = |fault: &Injected| {
                fault.bug == Bug::CachePosition
                    && [None, own.scope.rank].contains(&fault.scope.rank)
            };
            matches!(own.bug, Bug::PositionBiasOffset(_))
                && faults.iter().any(covers)
                && !has(Bug::BucketDirection)
        }
        _ => false,
    }
}
