//! The ways in which one trace and one model's files can be read, and the choice among them.

use anyhow::Result;

use super::context::{Formats, ReplayContext};
use super::options::Options;
use super::recording::{Form, Recording};
use super::sharding::Sharding;
use super::statistics::{Assessment, Comparator};
use super::variations::residual_apart::{self, Shown};
use super::variations::{formats, quantisation, undeclared, uneven_split};
use super::walk::Walk;
use crate::model::{Config, Model, Reading};
use crate::outcome::Status;
use crate::quantisation::Scheme;
use crate::reference::{self, Batch, Graph, NodeId};
use crate::replay::resources;
use crate::support::dtype::{Dtype, Precision};
use crate::trace::Trace;

/// A hybrid model may have its first attention this far in.
const EARLY_BLOCKS: usize = 8;

/// What is judged.
pub struct Subject<'a> {
    pub model: &'a Model,
    pub trace: &'a Trace,
    /// All of the trace's tokens.
    pub batch: &'a Batch,
    pub options: &'a Options,
    /// What is said to be quantised.
    pub declared: Scheme,
}

#[derive(Clone)]
pub struct Interpretation {
    pub config: Config,
    pub form: Form,
    /// Without one, it is the variant of the declared scheme that fits.
    pub scheme: Option<Scheme>,
    /// The engine never rounds a dequantised weight, as a kernel that scales its sums does not.
    pub has_exact_weights: bool,
    /// What it takes for granted that the trace does not show.
    pub doubts: Vec<String>,
}

impl<'a> Subject<'a> {
    pub fn recording(&self, graph: &'a Graph, form: &Form) -> Result<Recording<'a>> {
        Recording::new(self.trace, graph, self.batch, form)
    }

    /// A doubt, if only some blocks are to be judged, and the trace lacks an input of theirs.
    pub fn missing_input(&self, recording: &'a Recording) -> Result<Option<String>> {
        if recording.form.layers.is_none() {
            return Ok(None);
        }
        let formats = formats::candidates(recording, Some(Precision::F32), Scheme::default())?[0];
        let context = self.context(recording, Sharding::infer(recording)?, formats);
        Ok(super::coverage::missing_input(&context))
    }

    /// Infers how the run was sharded and what it was computed in. Also gives the formats that the
    /// trace suggests.
    pub fn fit(
        &self,
        recording: &'a Recording,
        scheme: Option<Scheme>,
        has_exact_weights: bool,
    ) -> Result<(ReplayContext<'a>, Formats)> {
        let inferred = Sharding::infer(recording)?;
        resources::for_judging(&recording.size())?;
        let declared = self.options.precision.or(self.trace.metadata.compute_dtype);
        let mut candidates =
            formats::candidates(recording, declared, scheme.unwrap_or(self.declared))?;
        if has_exact_weights {
            (candidates.iter_mut()).for_each(|formats| formats.weights = Dtype::F32);
        }
        let context = |sharding, formats| self.context(recording, sharding, formats);
        if scheme.is_none() {
            let settled = quantisation::settle(&context(inferred.clone(), candidates[0]))?;
            (candidates.iter_mut())
                .for_each(|formats| formats.scheme = settled.beyond(formats.compute));
        }
        let sharding = uneven_split::settle(context(inferred, candidates[0]))?;
        let chosen = formats::choose(recording, &candidates, |formats| {
            Walk::new(context(sharding.clone(), formats)).first_wrong()
        })?;
        Ok((context(sharding, chosen), candidates[0]))
    }

    fn context(
        &self,
        recording: &'a Recording,
        sharding: Sharding,
        formats: Formats,
    ) -> ReplayContext<'a> {
        ReplayContext::new(
            &*self.options.backend,
            self.model,
            recording,
            sharding,
            formats,
        )
    }

    /// Another interpretation, if there is one under which the first wrong checkpoint is right.
    pub fn better(
        &self,
        current: &Interpretation,
        context: &ReplayContext,
        wrong: &Assessment,
    ) -> Result<Option<Interpretation>> {
        for add in residual_apart::suspects(context, wrong) {
            let mut other = current.clone();
            other
                .form
                .residual_apart
                .push(context.graph.section(add).kind.to_owned());
            let recording = self.recording(context.graph, &other.form)?;
            let apart = self.context(&recording, context.sharding.clone(), context.formats());
            if !recording.records().all(|(id, _)| apart.has_weights(id)) {
                continue;
            }
            match residual_apart::is_shown(context, &apart, add, wrong.id)? {
                Shown::No => continue,
                Shown::Yes => {}
                Shown::Perhaps => other.doubts.push(format!(
                    "{} lacks the residual, which the engine has either lost or carries beside it: record lm_head too, which would tell.",
                    context.name(add)
                )),
            }
            return Ok(Some(other));
        }
        let logits = context.graph.logits();
        if wrong.id == context.graph.head()
            && wrong.id != logits
            && context.record(logits).is_none()
        {
            let mut other = current.clone();
            other.form.is_head_capped = true;
            let recording = self.recording(context.graph, &other.form)?;
            let capped = self.context(&recording, context.sharding.clone(), context.formats());
            if Comparator::new(&capped, None)
                .assess(&capped, logits)?
                .status()
                != Some(Status::Wrong)
            {
                return Ok(Some(other));
            }
        }
        // Under one scale a weight takes few values, whose roundings do not average out.
        if self.model.weights.is_quantised() && context.formats().weights != Dtype::F32 {
            let formats = Formats {
                weights: Dtype::F32,
                ..context.formats()
            };
            let exact = self.context(context.recording, context.sharding.clone(), formats);
            let status = Comparator::new(&exact, None)
                .assess(&exact, wrong.id)?
                .status();
            if status == Some(Status::Ok) && Walk::new(exact).passes_through(wrong.id)? {
                return Ok(Some(Interpretation {
                    has_exact_weights: true,
                    ..current.clone()
                }));
            }
        }
        let found = match quantisation::refine(context, wrong)? {
            Some(scheme) => Some((scheme, None)),
            None => match undeclared::find(context, wrong)? {
                Some((scheme, doubt)) => Some((scheme, Some(doubt))),
                None => quantisation::with_more_digits(context, wrong)?,
            },
        };
        if let Some((scheme, doubt)) = found
            && (Walk::new(context.quantising(scheme)).passes_through(wrong.id))?
        {
            let mut other = current.clone();
            other.scheme = Some(scheme);
            other.doubts.extend(doubt);
            return Ok(Some(other));
        }
        let untried = Reading::ALL
            .into_iter()
            .filter(|reading| !current.config.readings.contains(reading))
            .filter(|&reading| match reading {
                Reading::WindowCountsPadding => self.batch.sequences[0].has_gap(),
                // Other positions would have shown by the end of the first blocks.
                Reading::OwnPositions => {
                    let is_early =
                        |&start: &NodeId| context.graph.section(start).block < Some(EARLY_BLOCKS);
                    wrong.stretch.starts.iter().all(is_early)
                }
                _ => true,
            });
        for config in untried.filter_map(|reading| reading.of(&current.config, &self.model.weights))
        {
            let graph = reference::graph(&config);
            let recording = self.recording(&graph, &current.form)?;
            let (fitted, _) =
                self.fit(&recording, Some(context.scheme), current.has_exact_weights)?;
            let first_wrong = Walk::new(fitted).first_wrong()?;
            if first_wrong.is_none_or(|id| id > wrong.id) {
                return Ok(Some(Interpretation {
                    config,
                    ..current.clone()
                }));
            }
        }
        Ok(None)
    }
}
