//! Reading the `KEY=VALUE` pairs of a fault.

use anyhow::{Context, Result, ensure};

use super::bug::{Bug, Span, Weights};
use super::process::{ProcessFault, ProcessFaultKind};
use super::scope::{Scope, Steps};
use crate::model::architecture::Projection;

/// A variant's name, its keys, and how they are read.
type Variant<T> = (
    &'static str,
    &'static [&'static str],
    fn(&mut Keys) -> Result<T>,
);

/// The entry called `name`, or an error that gives the nearest name and all the others.
pub fn lookup<T: Copy>(
    what: &str,
    name: &str,
    table: &[(&'static str, T)],
) -> Result<(&'static str, T)> {
    table
        .iter()
        .find(|entry| entry.0 == name)
        .copied()
        .with_context(|| {
            let names = Vec::from_iter(table.iter().map(|entry| entry.0));
            let hint =
                nearest(name, names.iter().copied()).map(|near| format!(" (did you mean {near}?)"));
            format!(
                "unknown {what} {name:?}{}: use {}",
                hint.unwrap_or_default(),
                names.join(", ")
            )
        })
}

/// The most similar of `names`, if any is similar.
pub fn nearest<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name
        .chars()
        .take(100)
        .flat_map(char::to_lowercase)
        .collect();
    let scored = names.map(|other| (strsim::jaro_winkler(&name, &other.to_lowercase()), other));
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.filter(|(score, _)| *score > 0.75)
        .map(|(_, name)| name)
}

/// The keys of one fault. Asking for a key makes it known.
pub struct Keys {
    given: Vec<(String, String)>,
    known: Vec<(&'static str, ())>,
}

impl Keys {
    pub fn new(given: Vec<(String, String)>) -> Self {
        let known = Vec::new();
        Self { given, known }
    }

    /// The keys that were given, if all of them have been asked for.
    pub fn finish(self, cause: &str) -> Result<Vec<(String, String)>> {
        for (key, _) in &self.given {
            ensure!(!self.known.is_empty(), "{cause} takes no keys");
            lookup("key", key, &self.known)?;
        }
        Ok(self.given)
    }

    /// `rank` and `steps`, as far as `bug` takes them.
    pub fn scope(&mut self, bug: Bug) -> Result<Scope> {
        let rank = match bug.is_local() {
            true => self.number("rank")?,
            false => None,
        };
        let table = [
            ("all", Steps::All),
            ("prefill", Steps::Prefill),
            ("cached", Steps::Cached),
        ];
        let steps = match bug.steps() {
            Some(own) => own
                .shared_with(self.choice("steps", &table)?.unwrap_or(Steps::All))
                .context("it never acts in those steps: leave out steps")?,
            None => Steps::All,
        };
        Ok(Scope { rank, steps })
    }

    pub fn get(&mut self, key: &'static str) -> Option<&str> {
        self.known.push((key, ()));
        let (_, value) = self.given.iter().find(|(given, _)| given == key)?;
        Some(value)
    }

    pub fn number(&mut self, key: &'static str) -> Result<Option<usize>> {
        let parse = |value: &str| {
            let number = value.parse().ok();
            number.with_context(|| format!("{key} is {value:?}: give a whole number, 0 or more"))
        };
        self.get(key).map(parse).transpose()
    }

    pub fn positive(&mut self, key: &'static str) -> Result<Option<usize>> {
        let number = self.number(key)?;
        ensure!(number != Some(0), "{key} is 0: give 1 or more");
        Ok(number)
    }

    /// A number that f32 can hold and that `fits`, which `wanted` puts into words.
    pub fn real(
        &mut self,
        key: &'static str,
        wanted: &str,
        fits: fn(f64) -> bool,
    ) -> Result<Option<f64>> {
        let parse = |value: &str| {
            let number = (value.parse().ok()).filter(|&x: &f64| (x as f32).is_finite() && fits(x));
            number.with_context(|| format!("{key} is {value:?}: give a finite number {wanted}"))
        };
        self.get(key).map(parse).transpose()
    }

    pub fn factor(&mut self) -> Result<f64> {
        let fits = |x| x as f32 > 0.0 && x as f32 != 1.0;
        Ok((self.real("factor", "above 0, other than 1", fits)?).unwrap_or(2.0))
    }

    pub fn span(&mut self) -> Result<Span> {
        Ok(Span {
            start: self.number("start")?,
            count: self.positive("count")?,
        })
    }

    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        table: &[(&'static str, T)],
    ) -> Result<Option<T>> {
        self.get(key)
            .map(|value| Ok(lookup(key, value, table)?.1))
            .transpose()
    }

    /// The first of `table` is the default.
    pub fn variant<T: Copy>(&mut self, table: &[(&'static str, T)]) -> Result<T> {
        Ok(self.choice("variant", table)?.unwrap_or(table[0].1))
    }

    /// As [`Self::variant`], where some keys belong to some variants.
    pub fn variant_with_keys<T>(&mut self, table: &[Variant<T>]) -> Result<T> {
        let by_name = Vec::from_iter(table.iter().map(|variant| (variant.0, variant)));
        let (_, own, read) = self.variant(&by_name)?;
        for (key, _) in &self.given {
            let takers = table.iter().filter(|other| other.1.contains(&key.as_str()));
            let takers = Vec::from_iter(takers.map(|other| other.0));
            ensure!(
                takers.is_empty() || own.contains(&key.as_str()),
                "{key} needs variant={}",
                takers.join(" or ")
            );
        }
        read(self)
    }

    pub fn process_fault(&mut self, kind: ProcessFaultKind) -> Result<Bug> {
        let rank = self.number("rank")?;
        Ok(Bug::Process(ProcessFault { kind, rank }))
    }

    pub fn weights(&mut self) -> Result<Weights> {
        use Projection::*;
        let table = [
            ("q", Weights::Named(&[Query])),
            ("k", Weights::Named(&[Key])),
            ("v", Weights::Named(&[Value])),
            ("o", Weights::Named(&[Out])),
            ("wi", Weights::Up { is_gated: false }),
            ("wi_0", Weights::Named(&[Gate])),
            ("wi_1", Weights::Up { is_gated: true }),
            ("wo", Weights::Named(&[Down])),
            ("q_proj", Weights::Named(&[Query])),
            ("k_proj", Weights::Named(&[Key])),
            ("v_proj", Weights::Named(&[Value])),
            ("o_proj", Weights::Named(&[Out])),
            ("gate_proj", Weights::Named(&[Gate])),
            ("up_proj", Weights::Up { is_gated: true }),
            ("down_proj", Weights::Named(&[Down])),
            ("qkv", Weights::Named(&[Query, Key, Value])),
            ("all", Weights::All),
        ];
        Ok(self.choice("weight", &table)?.unwrap_or(Weights::First))
    }
}
