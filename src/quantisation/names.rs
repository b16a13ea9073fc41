//! The FORMAT of `--activations` and `--kv-cache`, and of a trace's metadata.

use std::fmt;

use anyhow::{Context, Result};

use super::cache::Cache;
use super::grid::Grid;
use super::quantiser::{Quantiser, Rule, Span};
use super::scheme::Activations;
use crate::support::dtype::Precision;

const fn ggml(grid: Grid, rule: Rule) -> Quantiser {
    Quantiser::new(grid, Span::Group(32), rule)
}

const NAMED: [(&str, Quantiser); 9] = [
    ("f16", Quantiser::plain(Grid::F16, Span::Static)),
    ("bf16", Quantiser::plain(Grid::Bf16, Span::Static)),
    ("q8_0", Quantiser::Q8_0),
    ("q8_k", Quantiser::Q8_K),
    ("q4_0", ggml(Grid::Int4, Rule::GgmlSigned)),
    ("q5_0", ggml(Grid::Int5, Rule::GgmlSigned)),
    ("q4_1", ggml(Grid::Int4, Rule::GgmlRange)),
    ("q5_1", ggml(Grid::Int5, Rule::GgmlRange)),
    ("nvfp4", Quantiser::NVFP4),
];
/// Each with its spellings, ours first. ROCm's e4m3fnuz is e4m3 at half the scale.
const GRIDS: [(Grid, &[&str]); 3] = [
    (
        Grid::E4m3,
        &[
            "fp8",
            "e4m3",
            "fp8_e4m3",
            "float8_e4m3fn",
            "float8_e4m3fnuz",
        ],
    ),
    (Grid::E5m2, &["fp8_e5m2", "e5m2", "float8_e5m2"]),
    (Grid::Int8, &["int8"]),
];

/// `None` for a format that changes nothing. `span` stands for one that is not named.
fn quantiser(text: &str, span: Span) -> Result<Option<Quantiser>> {
    let lower = text.trim().to_ascii_lowercase();
    let name = match lower.parse::<Precision>() {
        Ok(Precision::Bf16) => "bf16",
        Ok(Precision::F16) => "f16",
        Ok(_) => "none",
        Err(_) => lower.trim_start_matches("torch."),
    };
    if name == "none" {
        return Ok(None);
    }
    let named = NAMED.iter().find(|(known, _)| *known == name);
    // As vLLM has them.
    let name = name.replace("_per_token_head", "-token");
    let composed = || {
        let (grid, span) = match name.split_once('-') {
            None => (&*name, span),
            Some((grid, "static")) => (grid, Span::Static),
            Some((grid, "tensor")) => (grid, Span::Tensor),
            Some((grid, "token")) => (grid, Span::Token),
            Some((grid, group)) => {
                let width = group
                    .strip_prefix("group")?
                    .parse::<std::num::NonZeroUsize>();
                (grid, Span::Group(width.ok()?.get()))
            }
        };
        let (grid, _) = GRIDS.iter().find(|(_, names)| names.contains(&grid))?;
        Some(Quantiser::plain(*grid, span))
    };
    let found = named.map(|(_, quantiser)| *quantiser).or_else(composed);
    found.map(Some).with_context(|| {
        format!(
            "unknown format {text:?}: use none, {}, or fp8, fp8_e5m2 or int8 with an optional \
             -static, -tensor, -token or -group128",
            NAMED.map(|(name, _)| name).join(", ")
        )
    })
}

/// With `ggml`, each layer has the quantiser that goes with its weight's type.
pub fn activations(text: &str) -> Result<Option<Activations>> {
    if text.trim().eq_ignore_ascii_case("ggml") {
        return Ok(Some(Activations::default()));
    }
    Ok(quantiser(text, Span::Token)?.map(|given| Activations {
        given: Some(given),
        ..Activations::default()
    }))
}

/// One format, or that of the keys and that of the values with a comma between.
pub fn cache(text: &str) -> Result<Option<Cache>> {
    let (keys, values) = text.split_once(',').unwrap_or((text, text));
    let [keys, values] = [keys, values].map(|text| quantiser(text, Span::Static));
    let (keys, values) = (keys?, values?);
    Ok(keys.or(values).map(|_| Cache {
        keys,
        values,
        ..Cache::default()
    }))
}

/// As a FORMAT, which leaves out its variants.
impl fmt::Display for Quantiser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_named = |named: &Self| {
            (named.grid, named.span) == (self.grid, self.span)
                && (named.rule == self.rule || self.span == Span::Static)
        };
        if let Some((name, _)) = NAMED.iter().find(|(_, named)| is_named(named)) {
            return f.write_str(name);
        }
        let names = GRIDS.iter().find(|(grid, _)| *grid == self.grid);
        f.write_str(names.map_or("float", |(_, names)| names[0]))?;
        match self.span {
            Span::Static => f.write_str("-static"),
            Span::Tensor => f.write_str("-tensor"),
            Span::Token => f.write_str("-token"),
            Span::Group(width) => write!(f, "-group{width}"),
        }
    }
}

impl fmt::Display for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [keys, values] = [self.keys, self.values].map(|quantiser| {
            quantiser.map_or("none".to_owned(), |x| x.to_string().replace("-static", ""))
        });
        match keys == values {
            true => f.write_str(&keys),
            false => write!(f, "{keys},{values}"),
        }
    }
}
