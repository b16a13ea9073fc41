//! A report as text for a terminal.

mod findings;
mod map;
mod outputs;
mod page;
#[cfg(test)]
pub(super) mod tests;

use super::document::{Block, Document};
use super::summary;
use crate::outcome::{Report, Verdict};
use crate::support::text::clip;
use crate::support::words::count;
use page::{BAD, BOLD, DOUBTFUL, FAINT, GOOD, PLAIN, Page};

/// The text, with ANSI styles. It loses nothing when they are stripped.
pub fn render(report: &Report) -> String {
    let mut page = Page::default();
    let (headline, about) = (summary::headline(report), summary::about(report));
    verdict(&mut page, report.verdict, &headline, &about);
    findings::write(&mut page, report);
    doubts(&mut page, report);
    map::write(&mut page, report);
    outputs::write(&mut page, report);
    coverage(&mut page, report);
    notes(&mut page, report);
    page.finish()
}

/// Things that are usable or not, each with its name and what is known of it.
pub fn checklist<'a>(rows: impl Iterator<Item = (&'a str, bool, &'a str)>) -> String {
    let mut page = Page::default();
    for (name, is_usable, detail) in rows {
        let (style, mark) = if is_usable {
            (GOOD, "yes")
        } else {
            (DOUBTFUL, "no")
        };
        page.hanging((style, &format!("{mark:4} {name:15} ")), PLAIN, detail);
    }
    page.finish()
}

/// A document that has no figures, as text.
pub fn document(document: &Document) -> String {
    let mut page = Page::default();
    verdict(
        &mut page,
        document.verdict,
        &document.headline,
        &document.about,
    );
    for section in &document.sections {
        page.heading(section.title);
        for block in &section.blocks {
            match block {
                Block::Paragraph(text) => page.hanging((PLAIN, "  "), FAINT, text),
                Block::Bullets(items) => bullets(&mut page, items),
                Block::Facts(facts) => page.facts(facts),
                // Not wrapped, which would break a command or a table.
                Block::Command(text) | Block::Log(text) => {
                    (text.lines()).for_each(|line| page.line(&[(PLAIN, "    "), (PLAIN, line)]));
                }
                Block::Figure(_) => {}
            }
        }
    }
    page.finish()
}

fn verdict(page: &mut Page, verdict: Verdict, headline: &str, about: &str) {
    let style = match verdict {
        Verdict::Consistent => GOOD,
        Verdict::Diverged | Verdict::Failed => BAD,
        Verdict::Inconclusive => DOUBTFUL,
    };
    let word = format!("{}  ", verdict.to_string().to_uppercase());
    page.hanging((style, &word), BOLD, headline);
    page.hanging((PLAIN, &" ".repeat(word.len())), FAINT, about);
}

fn doubts(page: &mut Page, report: &Report) {
    if !report.doubts.is_empty() {
        page.heading("Doubts");
        bullets(page, &report.doubts);
    }
}

fn coverage(page: &mut Page, report: &Report) {
    if report.quantisation.is_some() {
        page.heading("Quantisation");
        page.facts(&summary::quantisation(report));
    }
    let (heading, facts) = summary::coverage(report);
    page.heading(heading);
    page.facts(&facts);
}

fn notes(page: &mut Page, report: &Report) {
    let unknown = summary::unknown_names(report);
    if report.notes.is_empty() && unknown.is_none() {
        return;
    }
    page.heading("Notes");
    bullets(page, &report.notes);
    if let Some(unknown) = unknown {
        page.bullet(PLAIN, &unknown);
    }
}

fn bullets(page: &mut Page, sentences: &[String]) {
    const MOST: usize = 8;
    for sentence in sentences.iter().take(MOST) {
        page.bullet(PLAIN, &clip(sentence, 1000));
    }
    left_out(page, sentences.len().saturating_sub(MOST), "item");
}

/// Says how many things of a list are not shown, if any.
fn left_out(page: &mut Page, hidden: usize, noun: &str) {
    if hidden > 0 {
        let more = count(hidden, &format!("more {noun}"));
        page.line(&[(FAINT, &format!("  … and {more}: see --format json"))]);
    }
}
