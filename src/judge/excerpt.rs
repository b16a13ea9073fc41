//! Judges one checkpoint again, from an excerpt of its trace.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::audit;
use super::context::{Formats, ReplayContext};
use super::findings::{self, Explain, Suspect, TOKENS, blank, suspect};
use super::recording::{Form, Recording, read_inputs};
use super::sharding::Sharding;
use super::statistics::Comparator;
use super::variations::spared_rows;
use super::walk::Walk;
use crate::model::{Model, Reading, Wanted};
use crate::outcome::{Report, Status};
use crate::quantisation::Scheme;
use crate::reference::{self, Axis, NodeId};
use crate::replay::backend::Cpu;
use crate::replay::{EarlyResidual, Layout, RowBias};
use crate::support::dtype::{Dtype, Precision};
use crate::support::limits;
use crate::trace::Trace;

/// What the judge learnt from a whole trace, and could not learn from an excerpt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inferred {
    compute_dtype: Precision,
    pub weight_dtype: Dtype,
    #[serde(default, skip_serializing_if = "Scheme::is_empty")]
    quantisation: Scheme,
    ranks: usize,
    /// Values in the whole trace, which set the limit for the largest error.
    elements: usize,
    /// By section, where it is not the shard plan's.
    layouts: BTreeMap<String, StoredLayout>,
    /// The checkpoints that hold the residual already, each with the rank that adds all of it.
    early_residuals: BTreeMap<String, Option<usize>>,
    misfits: Vec<String>,
    unplaced: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    readings: Vec<Reading>,
    /// The positions of the prompt's pass, where the excerpt would not show them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    prefill: Option<usize>,
    #[serde(flatten)]
    form: Form,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct StoredLayout {
    /// For each rank, its runs of columns in order, each `[first, last]`.
    columns: Vec<Vec<[usize; 2]>>,
    replicated: bool,
    #[serde(default, skip_serializing_if = "RowBias::is_after_sum")]
    bias: RowBias,
}

impl StoredLayout {
    fn of(layout: &Layout) -> Self {
        let runs = |columns: &Vec<usize>| {
            let runs = columns.chunk_by(|a, b| a + 1 == *b);
            runs.map(|run| [run[0], run[run.len() - 1]]).collect()
        };
        Self {
            columns: layout.columns.iter().map(runs).collect(),
            replicated: layout.replicated,
            bias: layout.bias,
        }
    }

    /// `None` unless it deals columns of `axis` to `ranks`, none of them twice.
    fn layout(&self, axis: Axis, ranks: usize) -> Option<Layout> {
        let mut dealt = BTreeSet::new();
        let mut columns = Vec::new();
        for runs in &self.columns {
            let own = runs.iter().flat_map(|&[first, last]| first..=last);
            let own = own.map(|x| (x < axis.width() && dealt.insert(x)).then_some(x));
            columns.push(own.collect::<Option<_>>()?);
        }
        (columns.len() == ranks).then_some(Layout {
            columns,
            replicated: self.replicated,
            bias: self.bias,
        })
    }
}

impl Inferred {
    /// As far as it bears on `nodes`.
    pub fn of(context: &ReplayContext, nodes: &BTreeSet<NodeId>) -> Self {
        let names = |ids: &BTreeSet<NodeId>| {
            let ids = ids.intersection(nodes);
            ids.map(|&id| context.name(id).to_owned()).collect()
        };
        let unusual = |&id: &NodeId| {
            let (section, layout) = (context.graph.section(id), context.layout(id));
            (*layout != Layout::planned(section.axis?, context.ranks()))
                .then(|| (section.name.clone(), StoredLayout::of(layout)))
        };
        Self {
            compute_dtype: context.precision,
            weight_dtype: context.weights.dtype(),
            quantisation: context.scheme,
            ranks: context.ranks(),
            elements: context.recording.elements,
            layouts: nodes.iter().filter_map(unusual).collect(),
            early_residuals: (context.sharding.early_residuals.values())
                .map(|early| (context.name(early.first).to_owned(), early.holder))
                .collect(),
            misfits: names(&context.sharding.misfits),
            unplaced: names(&(&context.sharding.unplaced | &context.sharding.set_aside)),
            form: Form {
                stages: Some(&context.recording.stages)
                    .filter(|stages| stages.count() > 1)
                    .cloned(),
                ..context.recording.form.clone()
            },
            readings: context.graph.readings.clone(),
            prefill: Some(context.recording.batch.prefill).filter(|&prefill| prefill < usize::MAX),
        }
    }

    /// The weights that the run had.
    pub fn wanted(&self) -> Wanted {
        Wanted {
            layers: self.form.layers.clone(),
            with_ends: false,
        }
    }

    fn sharding(&self, recording: &Recording) -> Result<Sharding> {
        let (graph, least) = (recording.graph, recording.stages.ranks());
        ensure!(
            (least..=limits::RANKS).contains(&self.ranks),
            "ranks is {}, and must be from {least} to {}",
            self.ranks,
            limits::RANKS
        );
        let mut sharding = Sharding::planned(recording, self.ranks);
        for (section, layout) in graph.sections.iter().zip(&mut sharding.layouts) {
            if let Some((stored, axis)) = self.layouts.get(&section.name).zip(section.axis) {
                *layout = (stored.layout(axis, self.ranks))
                    .with_context(|| format!("the layout of {} is impossible", section.name))?;
            }
        }
        let known = graph.by_name();
        for (name, &holder) in &self.early_residuals {
            let first = known.get(name.as_str());
            let early = first.and_then(|&first| EarlyResidual::at(graph, first, holder));
            let early = early.with_context(|| format!("{name} cannot hold the residual"))?;
            let section = graph.nodes[early.first].section;
            sharding.early_residuals.insert(section, early);
        }
        let ids = |names: &[String]| {
            let ids = names.iter().filter_map(|name| known.get(name.as_str()));
            ids.copied().collect()
        };
        (sharding.misfits, sharding.unplaced) = (ids(&self.misfits), ids(&self.unplaced));
        Ok(sharding)
    }
}

/// A report on `checkpoint` alone, which may be [`TOKENS`].
pub fn judge_excerpt(
    model: &Model,
    trace: &Trace,
    inferred: &Inferred,
    checkpoint: &str,
    explain: &mut Explain,
) -> Result<Report> {
    let read = |config, reading: &Reading| reading.of(&config, &model.weights).unwrap_or(config);
    let graph = reference::graph(&inferred.readings.iter().fold(model.config.clone(), read));
    let batch = read_inputs(trace, &model.config, &graph)?.context("rank 0 has no input_ids")?;
    let mut recording = Recording::new(trace, &graph, &batch, &inferred.form)?;
    recording.elements = inferred.elements;
    recording.batch.prefill = inferred.prefill.unwrap_or(recording.batch.prefill);
    let formats = Formats {
        compute: inferred.compute_dtype,
        weights: inferred.weight_dtype,
        scheme: inferred.quantisation,
    };
    let mut context = ReplayContext::new(
        &Cpu,
        model,
        &recording,
        inferred.sharding(&recording)?,
        formats,
    );
    check_widths(&context)?;

    let mut report = blank(model, trace, context.precision, context.world_size());
    report.coverage.operations = graph.logits() + 1;
    let mut is_judged = true;
    if checkpoint == TOKENS {
        ensure!(
            batch.chosen.iter().any(Option::is_some),
            "rank 0 has no {TOKENS}"
        );
        let mut walk = Walk::new(context);
        let tokens = walk.wrong_tokens()?;
        if let Some(mut finding) = findings::wrong_tokens(&walk.context, &tokens) {
            audit::tokens(&walk.context, &tokens)?;
            explain(&walk.context, Suspect::Tokens(&tokens), &mut finding)?;
            report.findings.push(finding);
        }
    } else {
        let id = recording.named(checkpoint);
        let id = id.with_context(|| format!("no rank has the tensor {checkpoint}"))?;
        if context.record(id).is_some() {
            spared_rows::settle(&mut context, id)?;
        }
        let assess = |_| Comparator::new(&context, None).assess(&context, id);
        let assessment = context.record(id).map(assess).transpose()?;
        let assessment = assessment.as_ref();
        if let Some((mut finding, suspect)) = suspect(&context, id, assessment) {
            if let Suspect::Values(wrong) = suspect {
                audit::values(&context, wrong)?;
            }
            explain(&context, suspect, &mut finding)?;
            report.findings.push(finding);
        }
        is_judged = assessment.is_some_and(|assessment| assessment.status() == Some(Status::Ok));
        (report.checkpoints).push(findings::checkpoint(&context, id, assessment, None));
        if is_judged || !report.findings.is_empty() {
            let stretch = context.stretch(id).nodes.into_iter();
            report.coverage.operations_judged = stretch.filter(|&id| id <= graph.logits()).count();
        }
    }
    report.verdict = findings::verdict(&report.findings, is_judged);
    Ok(report)
}

/// The layouts were not inferred from these tensors, so they need not fit them.
fn check_widths(context: &ReplayContext) -> Result<()> {
    let records = context.recording.records();
    for (id, record) in records.filter(|&(id, _)| context.is_sharded(id)) {
        for (rank, width) in record.widths() {
            let columns = context.columns(id, rank).len();
            ensure!(
                width >= columns,
                "{} is {width} wide on rank {rank}, which should hold {columns} columns",
                record.name
            );
        }
    }
    Ok(())
}
