//! From a trace to its report.

use std::ops::ControlFlow::{self, Break, Continue};

use anyhow::{Result, ensure};

use super::coverage::{self, ModelMismatch, Tally, Unreplayed, Unseen};
use super::findings::{self, Explain, Suspect, UNEXPLAINED, blank, suspect};
use super::interpretation::{Interpretation, Subject};
use super::options::Options;
use super::recording::{self, Form, Names, Recording};
use super::sharding::Sharding;
use super::walk::Walk;
use super::{audit, declared, drift, tokens};
use crate::model::Model;
use crate::outcome::{Report, Status};
use crate::reference::{self, Graph};
use crate::support::dtype::Precision;
use crate::support::layers::Layers;
use crate::trace::Trace;

/// Fails as [`judge`] would on a trace whose inputs or shapes do not fit the model.
pub fn admit(model: &Model, trace: &Trace) -> Result<()> {
    let graph = reference::graph(&model.config);
    if let Some(batch) = recording::read_inputs(trace, &model.config, &graph)? {
        Sharding::infer(&Recording::new(trace, &graph, &batch, &Form::default())?)?;
    }
    Ok(())
}

/// `progress` is told how many operations are done, of how many.
pub fn judge(
    model: &Model,
    trace: &Trace,
    options: &Options,
    explain: &mut Explain,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Report> {
    let declared = match declared::scheme(model, trace, options) {
        Ok(scheme) => scheme,
        Err(doubt) => {
            let dtype = options.precision.or(trace.metadata.compute_dtype);
            let report = blank(
                model,
                trace,
                dtype.unwrap_or(Precision::F32),
                trace.world_size,
            );
            return Ok(Report::unjudged(report.run, doubt));
        }
    };
    let graph = reference::graph(&model.config);
    let (disagreement, unread) = tokens::find_disagreement(trace, &graph);
    let batch = recording::read_inputs(trace, &model.config, &graph)?;
    let form = Form {
        end: disagreement.as_ref().map(|found| found.end),
        layers: layers(&graph, trace, options)?,
        ..Form::default()
    };
    let mut report = match batch {
        Some(batch)
            if form
                .end
                .is_none_or(|end| recording::holds_prompts(trace, &graph, &batch, end)) =>
        {
            let subject = Subject {
                model,
                trace,
                batch: &batch,
                options,
                declared,
            };
            let mut attempt = Continue(Interpretation {
                config: model.config.clone(),
                form,
                scheme: None,
                has_exact_weights: false,
                doubts: Vec::new(),
            });
            loop {
                match attempt {
                    Continue(next) => attempt = judge_as(&subject, &next, explain, progress)?,
                    Break(report) => break report,
                }
            }
        }
        _ => without_checkpoints(model, trace, &graph, options)?,
    };
    report.doubts.extend(unread);
    report
        .findings
        .extend(disagreement.as_ref().map(findings::disagreement));
    report.verdict = findings::verdict(&report.findings, report.doubts.is_empty());
    Ok(report)
}

/// The blocks to judge, if not all: those that are asked for, or else those that were recorded.
fn layers(graph: &Graph, trace: &Trace, options: &Options) -> Result<Option<Layers>> {
    let recorded = trace.metadata.layers.as_ref();
    let Some(layers) = options.layers.as_ref().or(recorded) else {
        return Ok(None);
    };
    let blocks = graph.sections.iter().filter_map(|section| section.block);
    layers.check(blocks.max().map_or(0, |last| last + 1))?;
    if let Some(recorded) = recorded {
        ensure!(
            layers.is_within(recorded),
            "--layers {layers} goes beyond the trace, which was recorded with --layers {recorded}"
        );
    }
    Ok(Some(layers.clone()))
}

/// The report on a trace that has no prompts, or none that its ranks agree on.
fn without_checkpoints(
    model: &Model,
    trace: &Trace,
    graph: &Graph,
    options: &Options,
) -> Result<Report> {
    let (names, absent) = (Names::of(trace, graph), trace.missing_ranks());
    ensure!(
        names.stored.is_empty() || trace.inputs.input_ids.is_some() || absent.contains(&0),
        "the trace has no input_ids: record the prompt's tokens on rank 0, as [batch, position]"
    );
    let declared = options.precision.or(trace.metadata.compute_dtype);
    let mut report = blank(
        model,
        trace,
        declared.unwrap_or(Precision::F32),
        trace.world_size,
    );
    report.run.is_dtype_guessed = declared.is_none();
    report.doubts = coverage::doubts_of_files(trace, &[], &absent);
    report.doubts.extend(
        names
            .stored
            .is_empty()
            .then(|| coverage::NOTHING_TO_COMPARE.to_owned()),
    );
    report.unknown_names = names.unknown.into_iter().map(str::to_owned).collect();
    Ok(report)
}

/// A report but for its verdict, or else a better interpretation to start again with.
fn judge_as(
    subject: &Subject,
    interpretation: &Interpretation,
    explain: &mut Explain,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<ControlFlow<Report, Interpretation>> {
    let graph = reference::graph(&interpretation.config);
    let recording = subject.recording(&graph, &interpretation.form)?;
    if let Some(doubt) = subject.missing_input(&recording)? {
        let (model, trace) = (subject.model, subject.trace);
        let run = without_checkpoints(model, trace, &graph, subject.options)?.run;
        return Ok(Break(Report::unjudged(run, doubt)));
    }
    let (context, suggested) = subject.fit(
        &recording,
        interpretation.scheme,
        interpretation.has_exact_weights,
    )?;
    let chosen = context.formats();
    let mut report = match conduct(
        Walk::new(context),
        subject,
        interpretation,
        explain,
        progress,
    )? {
        Break(report) => report,
        better => return Ok(better),
    };
    report.doubts.extend_from_slice(&interpretation.doubts);
    if chosen.compute != suggested.compute {
        report.run.is_dtype_guessed = true;
        report.doubts.push(format!(
            "The trace declares no precision. Its values fit {}, but are not as exact as that, so it was judged as {}: say what the run was computed in with --dtype bf16, f16, tf32 or f32.",
            suggested.compute, chosen.compute
        ));
    } else if chosen != suggested {
        report.notes.push(format!(
            "The engine's weights are rounded to {}.",
            chosen.weights
        ));
    }
    Ok(Break(report))
}

/// Goes through the checkpoints and the tokens.
fn conduct(
    mut walk: Walk,
    subject: &Subject,
    interpretation: &Interpretation,
    explain: &mut Explain,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<ControlFlow<Report, Interpretation>> {
    let &Subject { batch, options, .. } = subject;
    let (model, recording) = (walk.context.model, walk.context.recording);
    let mut report = blank(
        model,
        recording.trace,
        walk.context.precision,
        walk.context.world_size(),
    );
    // Some blocks alone give no f32 run of the model, and so no drift and no text.
    let is_whole = recording.form.layers.is_none();
    let start = is_whole
        .then(|| drift::start(&walk.context, options))
        .flatten();
    let mut passes = Vec::new();
    if is_whole {
        let (pass, scheme) = (|| drift::pass(&walk.context, options), walk.context.scheme);
        passes.push(start.map_or_else(pass, |start| pass().starting_at(start)));
        passes.extend((!scheme.is_empty()).then(|| pass().quantising(scheme)));
    }
    let (mut unreplayed, mut unseen) = (Unreplayed::default(), Unseen::default());
    let (mut tally, mut mismatch) = (Tally::default(), ModelMismatch::default());

    let mut spoilt = None;

    let (total, logits) = (recording.graph.nodes.len(), recording.graph.logits());
    for (id, _) in recording.records() {
        if let Some(pass) = passes.first_mut() {
            drift::supply(&walk.context, pass, id)?;
        }
        // The f32 pass keeps up with the replay, so that each weight is loaded once for both.
        let mut along = |node| {
            progress(node, total);
            (passes.iter_mut()).try_for_each(|pass| pass.advance(node.min(logits)))
        };
        // On one of the pool's threads, which shares out work without a wait each time.
        let assessment = rayon::scope(|_| walk.assess(id, Some(&mut along)))?;
        if let Some(wrong) = assessment
            .as_ref()
            .filter(|own| own.status() == Some(Status::Wrong))
        {
            if report.findings.is_empty()
                && let Some(better) = subject.better(interpretation, &walk.context, wrong)?
            {
                return Ok(Continue(better));
            }
            walk.set_aside(wrong, |context| {
                let mut finding = findings::wrong_values(context, wrong);
                explain(context, Suspect::Harmless(wrong), &mut finding)?;
                Ok(finding.cause != UNEXPLAINED)
            })?;
        }
        let (context, assessment) = (&walk.context, assessment.as_ref());
        if context.sharding.set_aside.contains(&id) {
            continue;
        }
        let mut is_explained = false;
        if let Some((mut finding, suspect)) = suspect(context, id, assessment) {
            if let (Suspect::Values(wrong), []) = (&suspect, &report.findings[..]) {
                audit::values(context, wrong)?;
                report.closeup = Some(findings::closeup(context, wrong));
            }
            explain(context, suspect, &mut finding)?;
            is_explained = finding.cause != UNEXPLAINED;
            report.findings.push(finding);
        }
        if let Some(assessment) = assessment {
            mismatch.observe(context, assessment, is_explained)?;
            unreplayed.observe(context, assessment)?;
            tally.add(assessment);
            if report.findings.is_empty() {
                unseen.observe(context, assessment)?;
                spoilt = spoilt.or_else(|| coverage::spoilt_reference(context, assessment));
            }
        }
        // The walk stops at the logits, which the comparison of texts reads next.
        let pass = passes.first_mut().filter(|_| id <= logits);
        let exact = pass.map(|pass| anyhow::Ok((pass.walk_to(id)?, pass.sample())));
        report.checkpoints.push(findings::checkpoint(
            context,
            id,
            assessment,
            exact.transpose()?,
        ));
    }

    let tokens = if is_whole {
        walk.wrong_tokens()?
    } else {
        Vec::new()
    };
    let context = &walk.context;
    if let Some(mut finding) = findings::wrong_tokens(context, &tokens) {
        if report.findings.is_empty() {
            audit::tokens(context, &tokens)?;
        }
        explain(context, Suspect::Tokens(&tokens), &mut finding)?;
        report.findings.push(finding);
    }

    let declared = subject.declared.beyond(context.precision);
    report.quantisation = findings::quantisation(context, declared, &mut passes)?;
    let mut was_stopped = false;
    if let Some(pass) = passes.first_mut() {
        drift::supply(context, pass, logits)?;
        if !report.findings.is_empty() {
            audit::outline(context, pass)?;
        }
        (report.generations, was_stopped) = tokens::compare(context, batch, pass, options)?;
    }
    if let Some(tokenizer) = &model.tokenizer {
        let texts = report.generations.iter().map(|text| {
            (
                tokenizer.decode(&text.reference.tokens),
                tokenizer.decode(&text.engine.tokens),
            )
        });
        (report.outputs.reference, report.outputs.engine) = texts.unzip();
    }
    tally.conclude(context, batch, &options.require, &mut report);
    if report.findings.is_empty() {
        report.coverage.unseen = unseen.conclude();
    }
    unreplayed.conclude(&mut report);
    report.doubts.extend(spoilt);
    report.unknown_names.clone_from(&recording.unknown_names);

    report.notes.extend(findings::notes(
        context,
        &walk.reordered,
        report.findings.first(),
    ));
    report.notes.extend(start.map(drift::note));
    if was_stopped {
        report.notes.push(
            "The reference's text is cut short, some way after it parts from the engine's."
                .to_owned(),
        );
    }
    progress(total, total);
    Ok(Break(report))
}
