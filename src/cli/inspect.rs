//! `difftest inspect`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{Exit, Format, print, shorten};
use crate::judge::inspect::{Inspection, Tensor, block, inspect};
use crate::model::{Opening, ReferenceKind};
use crate::report::json;
use crate::support::text::escape;
use crate::support::words::{count, numbered, ranks, some_of};

/// Lines of one list in the text. The JSON has them all.
const LINES: usize = 100;

/// Show what a trace holds, and which of its names are checkpoints of the model
#[derive(Args)]
pub struct Arguments {
    /// The trace's folder
    #[arg(value_name = "DIR")]
    trace: PathBuf,
    /// A hub id, a folder or seeded:NAME [default: the trace's]
    #[arg(long, value_name = "ID|DIR")]
    model: Option<String>,
    /// The branch, tag or commit of a hub model
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Let transformers run the code in the model's repository
    #[arg(long)]
    trust_remote_code: bool,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let (model, revision) = (arguments.model.as_deref(), arguments.revision.as_deref());
    let opening = Opening {
        reference: ReferenceKind::Auto,
        trust_remote_code: arguments.trust_remote_code,
        ..Opening::default()
    };
    let found = inspect(&arguments.trace, model, revision, &opening)?;
    print(&match arguments.format {
        Format::Text => render(&found),
        Format::Json => json::render(&found)?,
    })?;
    Ok(Exit::Success)
}

fn render(found: &Inspection) -> String {
    let mut text = String::new();
    let mut section = |title: String, lines: Vec<String>| {
        if !lines.is_empty() {
            text += &format!("\n{}\n", escape(&title));
        }
        for line in lines.iter().take(LINES) {
            text += &format!("  {}\n", escape(&shorten(line)));
        }
        if lines.len() > LINES {
            text += &format!("  and {} more: see --format json\n", lines.len() - LINES);
        }
    };

    let metadata = found.metadata.iter();
    let mut facts: Vec<_> = metadata
        .map(|(key, value)| format!("{key}: {value}"))
        .collect();
    if !found.finished_ranks.is_empty() {
        facts.push(format!("finished: {}", ranks(&found.finished_ranks)));
    }
    section(
        format!("Trace of {}", count(found.world_size, "rank")),
        facts,
    );
    section("Inputs".to_owned(), table(found.inputs.iter()));
    let model = found.model.as_deref().unwrap_or_default();
    for (matched, title) in [
        (None, "Tensors".to_owned()),
        (Some(true), format!("Checkpoints of {model}")),
        (Some(false), "Not matched".to_owned()),
    ] {
        let tensors = found.tensors.iter().filter(|t| t.matched == matched);
        let names = count(tensors.clone().count(), "name");
        section(format!("{title}: {names}"), table(tensors));
    }
    let absent = found
        .not_recorded
        .iter()
        .map(|name| (&**name, String::new()));
    let absent = by_block(absent).into_iter().map(|(name, _)| name);
    let absent = some_of(&absent.collect::<Vec<_>>(), 3);
    section(
        format!(
            "Not recorded: {}",
            count(found.not_recorded.len(), "checkpoint")
        ),
        Vec::from_iter((!absent.is_empty()).then_some(absent)),
    );
    section("Notes".to_owned(), found.notes.clone());
    section("Problems".to_owned(), found.problems.clone());
    text.trim_start().to_owned()
}

fn table<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<String> {
    let rows = by_block(tensors.map(|tensor| (&*tensor.name, details(tensor))));
    let lengths = rows.iter().map(|(name, _)| name.chars().count());
    let width = lengths.max().unwrap_or(0).min(64);
    let line = |(name, details)| format!("{name:width$}  {details}");
    rows.into_iter().map(line).collect()
}

fn details(tensor: &Tensor) -> String {
    let shapes: Vec<_> = tensor.shapes.iter().map(|s| format!("{s:?}")).collect();
    let formats = Vec::from_iter(tensor.formats.iter().cloned());
    let mut parts = vec![
        some_of(&formats, 3),
        some_of(&shapes, 3),
        ranks(&tensor.ranks),
    ];
    let steps = Vec::from_iter(tensor.steps.iter().copied());
    if steps != [0] {
        let (pieces, starts) = (count(steps.len(), "step"), numbered("position", &steps));
        parts.push(format!("{pieces} at {starts}"));
    }
    if let Some(nearest) = &tensor.nearest {
        parts.push(format!("nearest: {}", with_block(nearest, "<i>")));
    }
    parts.join("  ")
}

/// Makes one row of names that differ only in their block and have the same details.
fn by_block<'a>(rows: impl Iterator<Item = (&'a str, String)>) -> Vec<(String, String)> {
    let mut places = HashMap::new();
    let mut groups: Vec<(&str, String, Vec<usize>)> = Vec::new();
    for (name, details) in rows {
        let key = (with_block(name, "<i>"), details.clone());
        let place = *places.entry(key).or_insert(groups.len());
        if place == groups.len() {
            groups.push((name, details, Vec::new()));
        }
        groups[place].2.extend(block(name));
    }
    let row = |(name, details, blocks): (&str, String, Vec<usize>)| match blocks[..] {
        [] => (name.to_owned(), details),
        [only] => (name.to_owned(), details.replace("<i>", &only.to_string())),
        _ => {
            let all = numbered("block", &blocks);
            let all = all.trim_start_matches("blocks ");
            (with_block(name, &format!("<{all}>")), details)
        }
    };
    groups.into_iter().map(row).collect()
}

fn with_block(name: &str, label: &str) -> String {
    let mut segments: Vec<&str> = name.split('.').collect();
    if let Some(number) = segments.iter_mut().find(|s| block(s).is_some()) {
        *number = label;
    }
    segments.join(".")
}
