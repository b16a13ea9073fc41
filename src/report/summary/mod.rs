//! A report in words. The terminal, the Markdown and the page all say these.

mod findings;
mod outputs;
mod quantisation;

use super::document::Fact;
use crate::outcome::{FindingKind, Report, Verdict};
use crate::support::reference_kind::ReferenceKind;
use crate::support::text::clip;
use crate::support::words::{count, numbered, percent, some_of};

pub use findings::{further, heading, in_full};
pub use outputs::{continuations, fork, prompt, telling_prompts};
pub use quantisation::facts as quantisation;

/// The verdict in a sentence or two.
pub fn headline(report: &Report) -> String {
    match swept(report) {
        Some(swept) => format!("{} {swept}", verdict(report)),
        None => verdict(report),
    }
}

/// What `--sweep` found.
fn swept(report: &Report) -> Option<String> {
    let runs = report
        .coverage
        .sweep
        .iter()
        .filter(|run| run.verdict.is_some());
    let last = runs.clone().next_back()?;
    if last.verdict == Some(Verdict::Consistent) {
        let ranks: Vec<usize> = runs.clone().map(|run| run.ranks).collect();
        return Some(format!(
            "The sweep's {} on {} were all consistent; this is the last.",
            count(runs.count(), "run"),
            numbered("rank count", &ranks)
        ));
    }
    Some(format!(
        "The smallest setting that is not consistent is {} on {} (prompt lengths {:?}, {}).",
        last.condition,
        count(last.ranks, "rank"),
        last.prompt_lengths,
        count(last.new_tokens, "new token")
    ))
}

fn verdict(report: &Report) -> String {
    let sentence = match report.verdict {
        Verdict::Consistent => {
            let pass = "Rounding explains everything that was compared with the f32 reference.";
            let limits = report.coverage.limits.iter().map(String::as_str);
            return Vec::from_iter([pass].into_iter().chain(limits)).join(" ");
        }
        Verdict::Diverged => return divergence(report),
        Verdict::Failed => "Nothing compared is wrong, but a rank did not end well.",
        Verdict::Inconclusive => "No bug was found, but this run cannot rule one out.",
    };
    sentence.to_owned()
}

fn divergence(report: &Report) -> String {
    let mut findings = report.findings.iter();
    let Some(first) = findings.find(|finding| finding.kind == FindingKind::Tensor) else {
        return "This is a bug, not rounding.".to_owned();
    };
    let mut sentence = "A bug, not rounding. It first shows".to_owned();
    match findings::checkpoint(report, first) {
        Some(checkpoint) if checkpoint.block.is_some() => {
            sentence += &format!(" in {}", findings::place(checkpoint));
        }
        _ => sentence += &format!(" at {}", first.checkpoint.as_deref().unwrap_or("a tensor")),
    }
    if !first.ranks.is_empty() {
        sentence += &format!(", on {}", numbered("rank", &first.ranks));
    }
    let layers = report.coverage.layers.iter();
    let only = layers.map(|layers| format!(" It was looked for only in {}.", layers.in_words()));
    sentence + "." + &String::from_iter(only)
}

/// The model, the precision and the ranks.
pub fn setup(report: &Report) -> String {
    format!("{} {}", clip(&report.run.model, 80), layout(report))
}

fn layout(report: &Report) -> String {
    let run = &report.run;
    let ranks = count(run.world_size, "rank");
    match run.is_dtype_guessed {
        true => format!("in an undeclared precision on {ranks}"),
        false => format!("in {} on {ranks}", run.dtype),
    }
}

/// [`setup`], with the revision and the engine.
pub fn about(report: &Report) -> String {
    let run = &report.run;
    let mut about = clip(&run.model, 200);
    if let Some(revision) = &run.revision {
        let is_hash = revision.len() == 40 && revision.bytes().all(|b| b.is_ascii_hexdigit());
        let short = if is_hash { &revision[..7] } else { revision };
        about += &format!(" ({})", clip(short, 40));
    }
    about += &format!(" {}", layout(report));
    if let Some(engine) = &run.engine {
        about += &format!("; engine: {}", clip(engine, 120));
    }
    if run.reference != ReferenceKind::Native {
        about += &format!("; reference: {}", run.reference);
    }
    about
}

/// What a pass is worth, with a heading.
pub fn coverage(report: &Report) -> (&'static str, Vec<Fact>) {
    let coverage = &report.coverage;
    let heading = match report.verdict {
        Verdict::Consistent => "What this pass is worth",
        _ => "Coverage",
    };
    let judged = format!(
        "{} of {}, from {}",
        coverage.operations_judged,
        count(coverage.operations, "operation"),
        count(report.checkpoints.len(), "recorded checkpoint")
    );
    let mut facts = vec![Fact::plain("judged", judged)];
    if coverage.positions_judged < coverage.positions {
        let positions = count(coverage.positions, "position");
        facts.push(Fact::plain(
            "",
            format!("{} of {positions}", coverage.positions_judged),
        ));
    }
    if let Some(decoding) = coverage
        .decoding
        .as_ref()
        .filter(|&decoding| decoding != "greedy")
    {
        facts.push(Fact::plain(
            "tokens",
            format!("not checked against the logits, since decoding is {decoding}"),
        ));
    }
    if let Some(typical) = coverage.typical_detectable_error {
        let text = format!("an error of {} at a typical checkpoint", percent(typical));
        facts.push(Fact::plain("would see", text));
    }
    if let Some(worst) = coverage.worst_detectable_error {
        let name = coverage.least_sensitive_checkpoint.as_deref();
        let name = name.unwrap_or("the least sensitive checkpoint");
        facts.push(Fact::plain(
            "at worst",
            format!("{} at {name}", percent(worst)),
        ));
    }
    if !coverage.untried.is_empty() {
        facts.push(Fact::plain("not tried", coverage.untried.join("; ")));
    }
    if !coverage.unseen.is_empty() {
        facts.push(Fact::plain("would miss", coverage.unseen.join("; ")));
    }
    drift(&mut facts, report);
    (heading, facts)
}

fn drift(facts: &mut Vec<Fact>, report: &Report) {
    let all = report.checkpoints.iter();
    let drifts = all.filter_map(|checkpoint| Some((checkpoint.drift?, &checkpoint.name)));
    let largest = drifts.clone().max_by(|a, b| a.0.total_cmp(&b.0));
    let (Some(last), Some(largest)) = (drifts.clone().next_back(), largest) else {
        return;
    };
    let text = format!(
        "{} from a plain f32 run at {} (end to end; it does not decide)",
        percent(last.0),
        last.1
    );
    facts.push(Fact::plain("drift", text));
    if largest.0 > last.0 {
        let text = format!("{} at most, at {}", percent(largest.0), largest.1);
        facts.push(Fact::plain("", text));
    }
}

pub fn unknown_names(report: &Report) -> Option<String> {
    let names: Vec<String> = report
        .unknown_names
        .iter()
        .map(|name| clip(name, 80))
        .collect();
    let passed = count(names.len(), "unknown name");
    (!names.is_empty()).then(|| format!("Passed over {passed}: {}.", some_of(&names, 3)))
}
