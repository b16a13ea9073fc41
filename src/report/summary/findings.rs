//! The first finding in full, and the others in brief.

use crate::outcome::{Checkpoint, Finding, FindingKind, Report};
use crate::report::document::{Fact, Kind};
use crate::report::repeats::Repeat;
use crate::support::words::{count, multiple, numbered, runs, some_of, spans};

pub struct Brief<'a> {
    pub title: String,
    pub facts: String,
    /// The mistake, unless an earlier finding has told it.
    pub detail: Option<&'a String>,
}

pub(super) fn checkpoint<'a>(report: &'a Report, finding: &Finding) -> Option<&'a Checkpoint> {
    let name = finding.checkpoint.as_ref()?;
    report.checkpoints.iter().find(|c| c.name == *name)
}

pub fn heading(first: &Finding) -> &'static str {
    match first.kind {
        FindingKind::Tensor => "First divergence",
        FindingKind::Process => "First failure",
    }
}

pub fn in_full(report: &Report, repeat: &Repeat) -> Vec<Fact> {
    let finding = repeat.first;
    let checkpoint = checkpoint(report, finding);
    let mut facts = Vec::new();
    if let Some(name) = &finding.checkpoint {
        facts.push(Fact::new("checkpoint", Kind::Literal, name));
    }
    if let Some(checkpoint) = checkpoint {
        let place = place(checkpoint);
        facts.push(Fact::plain(
            "operation",
            format!("{place}, {}", checkpoint.operation),
        ));
    }
    let extent = extent(finding);
    if !extent.is_empty() {
        facts.push(Fact::plain("where", extent.join("; ")));
    }
    facts.extend(finding.when.iter().map(|when| Fact::plain("when", when)));
    if let Some(ratio) = finding.error_over_noise {
        let text = format!("{} the rounding noise", multiple(ratio));
        facts.push(Fact::new("error", Kind::Alarm, text));
    }
    facts.push(Fact::plain("symptom", &finding.symptom));
    // After a long stretch, the checkpoint is only where the mistake came to light.
    if let Some(checkpoint) = checkpoint.filter(|checkpoint| checkpoint.stretch > 1) {
        let start = match &finding.replayed_from[..] {
            [] => "the inputs".to_owned(),
            names => some_of(&siblings(names), 4),
        };
        let text = format!("the {} operations since {start}", checkpoint.stretch);
        facts.push(Fact::plain("arises in", text));
    }
    if let Some(later) = repeat.blocks.get(1..).filter(|later| !later.is_empty()) {
        let (times, blocks) = (count(later.len(), "more time"), numbered("block", later));
        facts.push(Fact::plain("repeats", format!("{times}, in {blocks}")));
    }
    if let Some(name) = finding
        .process
        .as_ref()
        .and_then(|p| p.last_checkpoint.as_ref())
    {
        facts.push(Fact::new("reached", Kind::Literal, name));
    }
    diagnosis(&mut facts, finding);
    facts
}

/// Names without the module that they share with the first: `a.b.q`, `.k`, `.v`.
fn siblings(names: &[String]) -> Vec<String> {
    let module = |name: &str| Some(name.rsplit_once('.')?.0.len());
    let shared = names.first().and_then(|first| first.get(..=module(first)?));
    let mut short = names.to_vec();
    for name in short.iter_mut().skip(1) {
        match shared.and_then(|shared| name.strip_prefix(shared)) {
            Some(rest) => *name = format!(".{rest}"),
            // A short form after another module's name would seem to belong to that one.
            None => break,
        }
    }
    short
}

fn extent(finding: &Finding) -> Vec<String> {
    let extent = &finding.extent;
    let features = match &extent.heads[..] {
        [] => ("column", extent.columns.clone()),
        heads => ("head", runs(heads)),
    };
    let parts = [
        ("rank", runs(&finding.ranks)),
        features,
        ("expert", runs(&extent.experts)),
        ("position", extent.positions.clone()),
        ("batch row", runs(&extent.batch_rows)),
    ];
    let known = parts.iter().filter(|(_, runs)| !runs.is_empty());
    known.map(|(noun, runs)| spans(noun, runs, 4)).collect()
}

fn diagnosis(facts: &mut Vec<Fact>, finding: &Finding) {
    facts.push(Fact::new("cause", Kind::Strong, cause(finding)));
    if let Some(explanation) = &finding.explanation {
        facts.push(Fact::plain("mistake", &explanation.mistake));
        if Some(&explanation.site) != finding.checkpoint.as_ref() {
            facts.push(Fact::plain("made at", &explanation.site));
        }
        let errors = (finding.error_over_noise, explanation.error_over_noise_after);
        let fall = match (errors.0.map(multiple), errors.1.map(multiple)) {
            (Some(before), Some(after)) => Some(format!("falls from {before} to {after}")),
            (None, Some(after)) => Some(format!("is {after}")),
            (_, None) => None,
        };
        if let Some(fall) = fall {
            let text = format!("With that mistake in the reference, the error {fall} the noise.");
            facts.push(Fact::plain("proof", text));
        }
        facts.push(Fact::plain("to fix", &explanation.advice));
    }
    for (index, sentence) in finding.evidence.iter().map(ToString::to_string).enumerate() {
        facts.push(Fact::plain(
            if index == 0 { "evidence" } else { "" },
            sentence,
        ));
    }
}

fn cause(finding: &Finding) -> String {
    let mut text = finding.cause.clone();
    if !finding.candidates.is_empty() {
        text += &format!(": {}", finding.candidates.join(" or "));
    }
    if !finding.blamed_ranks.is_empty() {
        text += &format!(", blamed on {}", numbered("rank", &finding.blamed_ranks));
    }
    text
}

/// All groups but the first.
pub fn further<'a>(groups: &[Repeat<'a>]) -> impl Iterator<Item = Brief<'a>> {
    let mut explained = Vec::new();
    let briefs = groups.iter().map(move |repeat| {
        let mistake = repeat.first.explanation.as_ref().map(|e| &e.mistake);
        let detail = match mistake {
            Some(_) if explained.contains(&mistake) => None,
            Some(_) => mistake,
            // With no error to quote, the symptom is all that there is.
            None => repeat.worst.is_none().then_some(&repeat.first.symptom),
        };
        explained.push(mistake);
        in_brief(repeat, detail)
    });
    briefs.skip(1)
}

fn in_brief<'a>(repeat: &Repeat, detail: Option<&'a String>) -> Brief<'a> {
    let finding = repeat.first;
    let repeats = repeat.occurrences > 1;
    let mut title = repeat.name.clone().unwrap_or_else(|| "process".to_owned());
    if repeats {
        title += &format!(", {} times", repeat.occurrences);
        if !repeat.blocks.is_empty() {
            title += &format!(" ({})", numbered("block", &repeat.blocks));
        }
    }
    let mut facts = Vec::new();
    if !finding.ranks.is_empty() {
        facts.push(numbered("rank", &finding.ranks));
    }
    if let Some(worst) = repeat.worst {
        let bound = if repeats { "up to " } else { "" };
        facts.push(format!("{bound}{} the noise", multiple(worst)));
    }
    facts.push(cause(finding));
    Brief {
        title,
        facts: facts.join("; "),
        detail,
    }
}

/// Such as "encoder block 3". A model with one stack has just "block 3".
pub fn place(checkpoint: &Checkpoint) -> String {
    let stack = &checkpoint.stack;
    match checkpoint.block {
        Some(block) if stack == "model" => format!("block {block}"),
        Some(block) => format!("{stack} block {block}"),
        None => stack.clone(),
    }
}
