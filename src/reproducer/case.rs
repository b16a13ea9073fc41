//! The case file of a run, with its defaults filled in.

use serde_json::json;

use super::public_name;
use crate::case::{self, Case, Prompts};
use crate::outcome::Report;
use crate::report::json;
use crate::report::privacy::Private;

/// For another engine's run, it gives the model and the tokens, and so runs ours on the same.
pub fn resolved(case: &Case, report: &Report) -> String {
    let run = &report.run;
    let rows = report.generations.iter();
    let prompts = match &case.prompts {
        Some(Prompts::Texts(texts)) => ("prompts", json!(texts)),
        Some(Prompts::Tokens(rows)) if report.generations.is_empty() => ("input_ids", json!(rows)),
        _ if report.generations.is_empty() => ("input_ids", json!(null)),
        _ => (
            "input_ids",
            rows.map(|row| json!(row.prompt_tokens)).collect(),
        ),
    };
    let new_tokens = case.max_new_tokens.unwrap_or(case::DEFAULT_NEW_TOKENS);
    let settings = [
        ("model", json!(public_name(&run.model))),
        ("revision", json!(run.revision)),
        prompts,
        ("max_new_tokens", json!(new_tokens)),
        ("ignore_eos", json!(case.ignore_eos.unwrap_or(false))),
        ("tp", json!(run.world_size)),
        ("dtype", json!(run.dtype.storage())),
        ("inject", json!(case.inject)),
    ];
    let private = Private::of_this_process();
    let line = |(key, mut value)| {
        private.scrub_json(&mut value);
        // A JSON value is YAML too.
        format!("{key}: {value}\n")
    };
    let padding = case.padding.map(|side| ("padding", json!(side)));
    let layers = report
        .coverage
        .layers
        .as_ref()
        .map(|x| ("layers", json!(x)));
    json::defuse(&String::from_iter(
        settings.into_iter().chain(padding).chain(layers).map(line),
    ))
}
