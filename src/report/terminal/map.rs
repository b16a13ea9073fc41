//! The map of layers by rank: a column for each block, a row for each set of like ranks.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::page::{BAD, DOUBTFUL, FAINT, GOOD, PLAIN, Page, WIDTH};
use crate::outcome::{Checkpoint, Report, Status};
use crate::support::limits;
use crate::support::text::{clip, escape};
use crate::support::words::{runs, spans};

/// Up to this many ranks, each has a row of its own.
const FEW_RANKS: usize = 4;
const MOST_ROWS: usize = 8;
/// Blank columns before a stack.
const GAP: usize = 2;

/// The worst that a rank's checkpoints in a column fared; none if it recorded none.
type Cell = Option<Status>;

struct Column<'a> {
    stack: &'a str,
    label: String,
    ranks: BTreeMap<usize, Status>,
}

struct Row {
    label: String,
    cells: Vec<Cell>,
}

/// Columns of one stack that are printed side by side, under its name.
struct Group {
    title: String,
    columns: std::ops::Range<usize>,
    width: usize,
}

fn look(cell: Cell) -> (Style, &'static str, &'static str) {
    match cell {
        None => (FAINT, "-", "not recorded"),
        Some(Status::Ok) => (GOOD, ".", "within rounding"),
        Some(Status::Inherited) => (FAINT, "~", "inputs not finite"),
        Some(Status::Unjudged) => (DOUBTFUL, "?", "too noisy to judge"),
        Some(Status::Wrong) => (BAD, "X", "wrong"),
    }
}

pub fn write(page: &mut Page, report: &Report) {
    let mut columns = columns(&report.checkpoints);
    columns.extend(token_column(report));
    let rows = rows(&columns, report.run.world_size.min(limits::RANKS));
    if columns.is_empty() || rows.is_empty() {
        return;
    }
    page.heading("Layers by rank");
    let longest = rows.iter().map(|row| row.label.width()).max().unwrap_or(0);
    let margin = 2 + longest.max(9);
    let room = WIDTH.saturating_sub(margin);
    let mut band = Vec::<Group>::new();
    for group in groups(&columns, room) {
        if band.iter().map(|group| group.width).sum::<usize>() + group.width > room {
            write_band(page, &std::mem::take(&mut band), &columns, &rows, margin);
            page.line(&[]);
        }
        band.push(group);
    }
    write_band(page, &band, &columns, &rows, margin);

    let used: BTreeSet<Cell> = rows.iter().flat_map(|row| row.cells.clone()).collect();
    let mut legend = Vec::new();
    for (style, symbol, meaning) in used.into_iter().rev().map(look) {
        let symbol = [(PLAIN, "  "), (style, symbol), (PLAIN, " ")];
        legend.extend(symbol.into_iter().chain([(FAINT, meaning), (PLAIN, " ")]));
    }
    page.line(&legend);
}

fn columns(checkpoints: &[Checkpoint]) -> Vec<Column<'_>> {
    let mut columns = Vec::<Column>::new();
    for checkpoint in checkpoints {
        let label = match checkpoint.block {
            Some(block) => block.to_string(),
            None if checkpoint.operation.starts_with("embedding") => "embed".to_owned(),
            None if checkpoint.operation.starts_with("final norm") => "norm".to_owned(),
            None => "head".to_owned(),
        };
        let stack = checkpoint.stack.as_str();
        let same = |column: &Column| column.stack == stack && column.label == label;
        let place = columns.iter().rposition(same).unwrap_or(columns.len());
        if place == columns.len() {
            columns.push(Column {
                stack,
                label,
                ranks: BTreeMap::new(),
            });
        }
        for result in &checkpoint.ranks {
            let worst = columns[place]
                .ranks
                .entry(result.rank)
                .or_insert(Status::Ok);
            *worst = result.status.max(*worst);
        }
    }
    columns
}

/// A wrong choice of token is a finding, but no checkpoint.
fn token_column(report: &Report) -> Option<Column<'_>> {
    let mut findings = report.findings.iter();
    let finding = findings.find(|finding| finding.checkpoint.as_deref() == Some("output_ids"))?;
    let wrong = finding.ranks.iter().map(|&rank| (rank, Status::Wrong));
    Some(Column {
        stack: &report.checkpoints.last()?.stack,
        label: "token".to_owned(),
        ranks: wrong.collect(),
    })
}

fn rows(columns: &[Column], world_size: usize) -> Vec<Row> {
    let mut sets = Vec::<(Vec<usize>, Vec<Cell>)>::new();
    for rank in 0..world_size {
        let cells = columns
            .iter()
            .map(|c| c.ranks.get(&rank).copied())
            .collect();
        match sets.iter_mut().find(|(_, other)| *other == cells) {
            Some((ranks, _)) if world_size > FEW_RANKS => ranks.push(rank),
            _ => sets.push((vec![rank], cells)),
        }
    }
    let mut rest = Vec::new();
    if sets.len() > MOST_ROWS {
        // Keep the ranks that go wrong first.
        let wrong = Some(Status::Wrong);
        sets.sort_by_key(|(_, cells)| cells.iter().take_while(|&&cell| cell != wrong).count());
        rest = sets.split_off(MOST_ROWS - 1);
        sets.sort();
    }
    let row = |(ranks, cells): (Vec<usize>, _)| Row {
        label: spans("rank", &runs(&ranks), 2),
        cells,
    };
    let mut rows: Vec<Row> = sets.into_iter().map(row).collect();
    if !rest.is_empty() {
        let others: usize = rest.iter().map(|(ranks, _)| ranks.len()).sum();
        let worst = |column| rest.iter().filter_map(|(_, cells)| cells[column]).max();
        rows.push(Row {
            label: format!("worst of {others} more"),
            cells: (0..columns.len()).map(worst).collect(),
        });
    }
    rows
}

/// Cuts the columns at each new stack, and where a stack is wider than `room`.
fn groups(columns: &[Column], room: usize) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    for (index, column) in columns.iter().enumerate() {
        let width = 1 + column.label.len();
        let same_stack = index > 0 && columns[index - 1].stack == column.stack;
        match groups.last_mut() {
            Some(group) if same_stack && group.width + width <= room => {
                group.columns.end += 1;
                group.width += width;
            }
            _ => groups.push(Group {
                title: clip(&escape(column.stack), 20),
                columns: index..index + 1,
                width: GAP + width,
            }),
        }
    }
    for group in &mut groups {
        group.width = group.width.max(GAP + 1 + group.title.width());
    }
    groups
}

fn write_band(page: &mut Page, band: &[Group], columns: &[Column], rows: &[Row], margin: usize) {
    let mut titles = " ".repeat(margin);
    for group in band {
        let width = group.width - GAP - 1;
        titles += &format!("{:GAP$} {:width$}", "", group.title);
    }
    page.line(&[(PLAIN, &titles)]);

    let mut line = |label: &str, cell: &dyn Fn(usize) -> (Style, String)| {
        let mut spans = vec![(PLAIN, format!("  {label:width$}", width = margin - 2))];
        for group in band {
            let mut filled = GAP;
            spans.push((PLAIN, " ".repeat(GAP)));
            for index in group.columns.clone() {
                let ((style, text), width) = (cell(index), columns[index].label.len());
                // Under a number's last digit, or the middle of a word.
                spans.push(match width {
                    ..=3 => (style, format!(" {text:>width$}")),
                    _ => (style, format!(" {text:^width$}")),
                });
                filled += 1 + width;
            }
            spans.push((PLAIN, " ".repeat(group.width - filled)));
        }
        let spans: Vec<_> = spans
            .iter()
            .map(|(style, text)| (*style, &**text))
            .collect();
        page.line(&spans);
    };
    line("", &|index| (FAINT, columns[index].label.clone()));
    for row in rows {
        line(&row.label, &|index| {
            let (style, symbol, _) = look(row.cells[index]);
            (style, symbol.to_owned())
        });
    }
}
