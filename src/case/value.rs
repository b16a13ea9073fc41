//! The values of settings, read the same way from a flag and from a case file.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{Device, Transport};
use crate::engine::Padding;
use crate::launch::Launcher;
use crate::model::ReferenceKind;
use crate::outcome::Verdict;
use crate::support::dtype::Precision;
use crate::support::limits;

pub fn ranks(text: &str) -> Result<usize> {
    count(text, limits::RANKS)
}

pub fn new_tokens(text: &str) -> Result<usize> {
    count(text, limits::POSITIONS)
}

/// One prompt may take them all.
pub fn capture_tokens(text: &str) -> Result<usize> {
    count(text, limits::POSITIONS)
}

pub fn effort(text: &str) -> Result<usize> {
    count(text, 1000)
}

pub fn mebibytes(text: &str) -> Result<usize> {
    count(text, 1 << 20)
}

pub fn count(text: &str, limit: usize) -> Result<usize> {
    whole(text)
        .filter(|count| (1..=limit).contains(count))
        .with_context(|| format!("use a whole number from 1 to the limit of {limit}, not {text:?}"))
}

/// Spreadsheets and scripts often write a whole number as `2.0`.
fn whole<T: std::str::FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

pub fn seconds(text: &str) -> Result<Duration> {
    let number = text.trim().trim_end_matches('s').trim_end().parse::<f64>();
    let limit = limits::TIMEOUT_SECONDS;
    match number {
        Ok(seconds) if seconds > 0.0 && seconds <= limit => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("use a number of seconds above 0 and up to the limit of {limit}, not {text:?}"),
    }
}

/// One prompt's token ids, parted by commas or spaces.
pub fn token_ids(text: &str) -> Result<Vec<u32>> {
    let list = text.trim().trim_start_matches('[').trim_end_matches(']');
    let words = list.split(|c: char| c == ',' || c.is_whitespace());
    let words = words.filter(|word| !word.is_empty());
    let ids = words.map(token_id).collect::<Result<Vec<_>>>()?;
    ensure!(!ids.is_empty(), "give at least one token id, as in 1,2,3");
    Ok(ids)
}

pub fn token_id(text: &str) -> Result<u32> {
    whole(text).with_context(|| format!("{text:?} is no token id: use whole numbers, as in 1,2,3"))
}

pub fn precision(text: &str) -> Result<Precision> {
    text.parse().map_err(anyhow::Error::msg)
}

pub fn activations(text: &str) -> Result<String> {
    crate::quantisation::activations(text).map(|_| text.trim().to_owned())
}

pub fn kv_cache(text: &str) -> Result<String> {
    crate::quantisation::cache(text).map(|_| text.trim().to_owned())
}

pub fn switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => bail!("use true or false, not {text:?}"),
    }
}

pub fn device(text: &str) -> Result<Device> {
    use Device::*;
    choice(text, &[("auto", Auto), ("cpu", Cpu), ("cuda", Cuda)])
}

pub fn reference(text: &str) -> Result<ReferenceKind> {
    use ReferenceKind::*;
    choice(
        text,
        &[
            ("auto", Auto),
            ("native", Native),
            ("transformers", Transformers),
        ],
    )
}

pub fn transport(text: &str) -> Result<Transport> {
    use Transport::*;
    choice(text, &[("threads", Threads), ("mpi", Mpi)])
}

pub fn padding(text: &str) -> Result<Padding> {
    choice(text, &[("left", Padding::Left), ("right", Padding::Right)])
}

pub fn launcher(text: &str) -> Result<Launcher> {
    text.parse()
}

pub fn verdict(text: &str) -> Result<Verdict> {
    let verdicts = [
        ("consistent", Verdict::Consistent),
        ("diverged", Verdict::Diverged),
        ("failed", Verdict::Failed),
        ("inconclusive", Verdict::Inconclusive),
    ];
    choice(text, &verdicts)
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let mut all = choices.iter();
    match all.find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        Some(&(_, value)) => Ok(value),
        None => {
            let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
            bail!("use one of {}, not {text:?}", names.join(", "))
        }
    }
}
