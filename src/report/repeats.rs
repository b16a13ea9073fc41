//! Findings that differ only in their block, read as one.

use std::collections::HashMap;

use crate::outcome::{Finding, FindingKind};

/// One finding, and its recurrences in later blocks.
pub struct Repeat<'a> {
    pub first: &'a Finding,
    /// Its checkpoint, with `*` for the block if there are several.
    pub name: Option<String>,
    /// The block of each occurrence; empty outside the blocks.
    pub blocks: Vec<usize>,
    pub occurrences: usize,
    /// The largest error, as a multiple of the noise.
    pub worst: Option<f64>,
}

/// The [`group`]s of tensors, and those of processes. The first of each is told in full.
pub fn by_kind(findings: &[Finding]) -> [Vec<Repeat<'_>>; 2] {
    let groups = group(findings).into_iter();
    let (processes, tensors) = groups.partition(|repeat| repeat.first.kind == FindingKind::Process);
    [tensors, processes]
}

/// Groups findings of one operation, mistake and set of ranks, in order of first occurrence.
pub fn group(findings: &[Finding]) -> Vec<Repeat<'_>> {
    let mut groups = Vec::<Repeat>::new();
    let mut places = HashMap::new();
    for finding in findings {
        let (pattern, block) = finding.checkpoint.as_deref().map(without_block).unzip();
        let who = (&finding.ranks, &finding.blamed_ranks);
        let words = (finding.explanation.iter()).flat_map(|own| own.mistake.split(' '));
        let is_name = |word: &str| word.contains('.') && word.starts_with(char::is_alphabetic);
        let masked = |word| {
            if is_name(word) {
                without_block(word).0
            } else {
                word.to_owned()
            }
        };
        let what = (
            &finding.cause,
            &finding.candidates,
            Vec::from_iter(words.map(masked)),
        );
        let key = (pattern.clone(), what, who);
        let place = *places.entry(key).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Repeat {
                first: finding,
                name: finding.checkpoint.clone(),
                blocks: Vec::new(),
                occurrences: 0,
                worst: None,
            });
        } else {
            groups[place].name = pattern;
        }
        let group = &mut groups[place];
        group.occurrences += 1;
        group.blocks.extend(block.flatten());
        let errors = [group.worst, finding.error_over_noise];
        group.worst = errors.into_iter().flatten().reduce(f64::max);
    }
    groups
}

/// A name with `*` for its first number, which is its block, and that number.
fn without_block(name: &str) -> (String, Option<usize>) {
    let mut segments: Vec<&str> = name.split('.').collect();
    let block = segments.iter_mut().find_map(|segment| {
        let block = segment.parse().ok()?;
        *segment = "*";
        Some(block)
    });
    (segments.join("."), block)
}
