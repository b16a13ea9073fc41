//! What the Markdown and the page of a layer-by-layer run say, and in which order.

use super::document::{Block, Document, Fact, Kind};
use super::files::{Filed, Reproducer};
use super::html::figures::{CLOSEUP, DEPTH, MAP};
use super::{repeats, summary};
use crate::case::Case;
use crate::outcome::{Continuation, FindingKind, Report, Verdict};
use crate::support::text::clip;

/// Prompts, and items of a list, that are shown. report.json has them all.
const MOST_PROMPTS: usize = 16;
const MOST_ITEMS: usize = 200;

pub fn document(filed: &Filed, case: &Case) -> Document {
    let report = &filed.report;
    let mut document = Document {
        verdict: report.verdict,
        title: title(report),
        headline: summary::headline(report),
        about: summary::about(report),
        sections: Vec::new(),
    };
    let [groups, failures] = repeats::by_kind(&report.findings);
    for first in groups.first().into_iter().chain(&failures) {
        let mut blocks = vec![Block::Facts(summary::in_full(report, first))];
        let process = first.first.process.iter().filter(|p| !p.stderr.is_empty());
        blocks.extend(process.flat_map(|process| Block::output(&process.stderr)));
        document.section(summary::heading(first.first), blocks);
    }
    document.section("Doubts", [bullets(report.doubts.clone())]);
    if !report.checkpoints.is_empty() {
        document.section("Checkpoints by rank", [Block::Figure(MAP)]);
        document.section("Error against noise, by depth", [Block::Figure(DEPTH)]);
    }
    let closeup = report.closeup.as_ref().map(|_| Block::Figure(CLOSEUP));
    document.section("Inside the first wrong tensor", closeup);
    document.section("Expected and actual output", outputs(filed));
    let further = summary::further(&groups).map(|brief| {
        let detail = brief.detail.map(|detail| format!(" {detail}"));
        format!(
            "{}: {}.{}",
            brief.title,
            brief.facts,
            detail.unwrap_or_default()
        )
    });
    document.section("Further findings", [bullets(further.collect())]);
    document.section("To reproduce", reproduction(filed, case));
    let quantisation = report.quantisation.as_ref();
    document.section(
        "Quantisation",
        quantisation.map(|_| Block::Facts(summary::quantisation(report))),
    );
    let (heading, coverage) = summary::coverage(report);
    document.section(heading, [Block::Facts(coverage)]);
    let notes = report
        .notes
        .iter()
        .cloned()
        .chain(summary::unknown_names(report));
    document.section("Notes", [bullets(notes.collect())]);
    document.section("Environment", [model(report), filed.environment.block()]);
    document
}

fn title(report: &Report) -> String {
    let run = summary::setup(report);
    let Some(first) = report.findings.first() else {
        return match report.verdict {
            Verdict::Consistent => format!("{run} is consistent with the f32 reference"),
            verdict => format!("{run}: {verdict}"),
        };
    };
    match (first.kind, &first.checkpoint, &first.explanation) {
        (FindingKind::Tensor, Some(name), Some(_)) => {
            format!("{run} diverges at {name}: {}", first.cause)
        }
        (FindingKind::Tensor, Some(name), None) => format!("{run} diverges at {name}"),
        _ => format!("{run} fails: {}", first.cause),
    }
}

fn bullets(mut items: Vec<String>) -> Block {
    if items.len() > MOST_ITEMS {
        let rest = items.split_off(MOST_ITEMS).len();
        items.push(format!("… and {rest} more: see report.json."));
    }
    Block::Bullets(items.iter().map(|item| clip(item, 2000)).collect())
}

fn outputs(filed: &Filed) -> Vec<Block> {
    let report = &filed.report;
    if filed.redacted {
        return vec![Block::Paragraph("Left out by --redact.".to_owned())];
    }
    let shown = summary::telling_prompts(report, MOST_PROMPTS);
    let hidden = report.generations.len() - shown.len();
    let mut blocks = Vec::new();
    for (row, generation) in shown {
        let side = |label: &str, text: &str, side: &Continuation| match side.tokens[..] {
            [] => Fact::plain(label, "no tokens recorded"),
            _ => Fact::new(label, Kind::Literal, text),
        };
        let (label, prompt) = summary::prompt(report, row, 2000);
        let [expected, actual] = summary::continuations(report, row, 2000);
        let mut facts = vec![
            Fact::new(&label, Kind::Literal, prompt),
            side("expected (f32)", &expected, &generation.reference),
            side("actual", &actual, &generation.engine),
        ];
        if let (Some(expected), Some(actual)) =
            (generation.reference.score, generation.engine.score)
        {
            facts.push(Fact::plain(
                "scores",
                format!("{expected:.2} expected, {actual:.2} actual"),
            ));
        }
        facts.extend(
            generation
                .fork
                .iter()
                .flat_map(|fork| summary::fork(fork, report.verdict)),
        );
        blocks.push(Block::Facts(facts));
    }
    if hidden > 0 {
        blocks.push(Block::Paragraph(format!(
            "… and {hidden} more: see report.json."
        )));
    }
    blocks
}

fn reproduction(filed: &Filed, case: &Case) -> Vec<Block> {
    let say = |text: &str| Block::Paragraph(text.to_owned());
    let mut blocks = vec![Block::Command(filed.command.clone())];
    if case.trace.is_some() {
        blocks.push(say(
            "It needs the recorded trace, which is not in the report's folder.",
        ));
    }
    if case.command.as_ref().is_some_and(|c| c.folder.is_some()) {
        blocks.push(say("Run it in the folder of the case file."));
    }
    if filed.redacted {
        blocks.push(say(match case.prompts {
            _ if case.command.is_some() => {
                "The arguments after -- are left out, since they may hold prompts."
            }
            Some(_) => "The prompts are left out of this command: add them to repeat the same run.",
            None => "This report leaves out prompts, generated text and weights.",
        }));
    }
    let reproducer = match filed.reproducer {
        Reproducer::None => return blocks,
        Reproducer::WithWeights => {
            "The report's folder holds the failing operation, with the prompts and a part of the \
             model's weights. From within it, this reaches the same finding with no model and no \
             network:"
        }
        Reproducer::WeightsByHash => {
            "The report's folder holds the failing operation, with the prompts. Its weights are \
             named by their hashes, so this needs the model: add --model if that is not on the hub. \
             From within the folder, it reaches the same finding:"
        }
    };
    blocks.extend([
        say(reproducer),
        Block::Command("difftest replay .".to_owned()),
    ]);
    blocks
}

fn model(report: &Report) -> Block {
    let run = &report.run;
    let facts = [
        ("model", Kind::Literal, Some(&run.model)),
        ("revision", Kind::Literal, run.revision.as_ref()),
        ("engine", Kind::Plain, run.engine.as_ref()),
    ];
    let known = facts.into_iter();
    let known =
        known.filter_map(|(label, kind, text)| Some(Fact::new(label, kind, clip(text?, 2000))));
    Block::Facts(known.collect())
}
