//! From the way that a run's processes ended to a finding.

use std::time::Duration;

use anyhow::Result;

use crate::collectives::known;
use crate::judge::RANKS_DISAGREE;
use crate::launch::{Failure, Status, last_lines};
use crate::outcome::{Explanation, Extent, Finding, FindingKind, Process, Report, Run, Verdict};
use crate::support::words;
use crate::trace::Trace;

/// A run whose processes did not end well.
pub struct Ending {
    pub failure: Failure,
    pub timeout: Duration,
    /// The last checkpoint of each rank, from difftest's own engine. Absent for a command, of which
    /// only the trace is known.
    pub reached: Option<Vec<Option<String>>>,
}

impl Ending {
    /// Adds the finding to the report of whatever trace was left. If that could not be judged, the
    /// failure is still the news: it is then reported of `run`, with the error as a doubt.
    pub fn report(self, judged: Result<Report>, trace: Option<&Trace>, run: Run) -> Report {
        let mut report = judged.unwrap_or_else(|error| {
            Report::unjudged(
                run,
                format!("What the run left could not be judged: {error:#}."),
            )
        });
        let mut finding = self.finding(&report, trace);
        if report
            .findings
            .iter()
            .any(|earlier| earlier.cause == RANKS_DISAGREE)
        {
            finding.blamed_ranks.clear();
            finding.evidence = vec!["The ranks had gone on with different tokens, so one may have waited for a step that another never ran: mend that first.".into()];
        }
        // Whatever a rank recorded, it recorded before it failed.
        report.findings.push(finding);
        if report.verdict != Verdict::Diverged {
            report.verdict = Verdict::Failed;
        }
        report
    }

    fn finding(&self, report: &Report, trace: Option<&Trace>) -> Finding {
        let (done, unfinished) = marks(report, trace);
        let (mut ranks, status) = (self.failure.ranks.clone(), self.failure.status);
        let mut evidence = Vec::new();
        if ranks.is_empty() && self.reached.is_none() && !done.is_empty() && unfinished.len() == 1 {
            ranks.clone_from(&unfinished);
            evidence.push("It alone left no mark that it had finished.".to_owned());
        } else if ranks.is_empty() {
            evidence.push(self.why_no_rank().to_owned());
        }
        let has_finished = match &ranks[..] {
            [] => unfinished.is_empty(),
            ranks => unfinished.is_empty() || ranks.iter().all(|rank| done.contains(rank)),
        };
        let may_have_finished = self.reached.is_none() && done.is_empty() && looks_whole(report);
        if self.reached.is_none() && done.is_empty() && trace.is_some() {
            evidence.push(match may_have_finished {
                true => "The trace reaches the model's output, but no rank left a rank<N>.done, so \
                         whether the work was finished is not known. Write that mark after a rank's \
                         last tensor.",
                false => "No rank left a rank<N>.done, and the trace does not reach the model's \
                          output on every rank.",
            }.to_owned());
        }
        if let Some(Status::Code(code @ 129..=159)) = status {
            let signal = Status::Signal(code - 128).signal_name().unwrap_or_default();
            evidence.push(format!(
                "Shells and launchers exit with {code} when a child gets {signal}."
            ));
        }
        if status == Some(Status::Signal(signal_hook::consts::SIGKILL)) {
            evidence.push("SIGKILL comes from outside: from a user, a scheduler, or the kernel when memory runs out.".to_owned());
        }

        let who = match (&ranks[..], &self.reached) {
            ([], None) => "The command".to_owned(),
            ([], Some(_)) => "The engine".to_owned(),
            (ranks, _) => words::numbered("Rank", ranks),
        };
        let (cause, symptom) = match status {
            None => ("hang", self.hang(&who, has_finished)),
            Some(status) if has_finished => (
                "abort-at-exit",
                format!("{who} {status} after it had finished its work."),
            ),
            Some(status) if may_have_finished => ("ambiguous", format!("{who} {status}.")),
            Some(status) => (
                "crash",
                format!("{who} {status} before it had finished its work."),
            ),
        };
        if status.is_none() {
            evidence.push("If it was only slow, raise --timeout.".to_owned());
        }
        let known = known::in_log(&self.failure.stderr).filter(|_| status.is_some());
        let cause = known.as_ref().map_or(cause, |known| known.cause);
        let explanation = known.map(|known| {
            evidence.extend(known.evidence);
            Explanation {
                mistake: known.meaning.to_owned(),
                site: "the communication library".to_owned(),
                error_over_noise_after: None,
                advice: known.remedies.join(" "),
            }
        });
        let candidates = ["crash", "abort-at-exit"].map(str::to_owned);
        Finding {
            kind: FindingKind::Process,
            checkpoint: None,
            error_over_noise: None,
            cause: cause.to_owned(),
            candidates: Vec::from_iter(candidates.into_iter().filter(|_| cause == "ambiguous")),
            blamed_ranks: ranks.clone(),
            symptom,
            when: None,
            keys: None,
            replayed_from: Vec::new(),
            extent: Extent::default(),
            explanation,
            evidence: evidence.into_iter().map(Into::into).collect(),
            process: Some(Process {
                signal: status.and_then(Status::signal_name),
                exit_code: status.and_then(Status::code),
                last_checkpoint: self.last_checkpoint(report, trace, ranks.first().copied()),
                stderr: last_lines(&self.failure.stderr),
            }),
            ranks,
        }
    }

    fn why_no_rank(&self) -> &'static str {
        match (&self.reached, self.failure.status) {
            (None, _) => "Neither the launcher nor the trace tells which rank failed first.",
            (Some(_), None) => "No rank was seen to keep the others waiting.",
            (Some(_), Some(_)) => {
                "It was the process or launcher that holds all ranks, not one rank."
            }
        }
    }

    fn hang(&self, who: &str, has_finished: bool) -> String {
        let seconds = self.timeout.as_secs_f64();
        let what = match &self.reached {
            _ if has_finished => "had finished its work, but did not end within",
            None => "did not finish within",
            Some(_) if self.failure.ranks.is_empty() => "made no progress for",
            Some(_) => "did not reach the next collective within",
        };
        format!("{who} {what} {seconds} s.")
    }

    /// That of `rank`, or else of rank 0.
    fn last_checkpoint(
        &self,
        report: &Report,
        trace: Option<&Trace>,
        rank: Option<usize>,
    ) -> Option<String> {
        let rank = rank.unwrap_or(0);
        if let Some(reached) = &self.reached {
            return reached.get(rank)?.clone();
        }
        let steps = report.checkpoints.iter().filter_map(|checkpoint| {
            let last = trace?
                .stored(&checkpoint.name)
                .filter(|(own, _)| *own == rank)
                .last()?
                .1;
            Some((last.start, &checkpoint.name, last.is_step()))
        });
        // Of equals this takes the last, and checkpoints are in execution order.
        Some(match steps.max_by_key(|(start, ..)| *start)? {
            (start, name, true) => format!("{name}@{start}"),
            (_, name, false) => name.clone(),
        })
    }
}

/// Of the ranks that were meant to write, those that left `rank<N>.done` and those that did not.
fn marks(report: &Report, trace: Option<&Trace>) -> (Vec<usize>, Vec<usize>) {
    let recorded = trace.and_then(|trace| trace.metadata.recorded_ranks.clone());
    let all = || Vec::from_iter(0..report.run.world_size.max(1));
    let ranks = recorded
        .filter(|ranks| !ranks.is_empty())
        .unwrap_or_else(all);
    let is_done = |&rank: &usize| trace.is_some_and(|trace| trace.is_done(rank));
    ranks.into_iter().partition(is_done)
}

/// Whether the trace lacks nothing, and goes as far as the logits or their like.
fn looks_whole(report: &Report) -> bool {
    let mut names = report
        .checkpoints
        .iter()
        .map(|checkpoint| &*checkpoint.name);
    report.doubts.is_empty()
        && names.any(|name| ["lm_head", "logits", "token_logprobs"].contains(&name))
}
