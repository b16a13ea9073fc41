//! What a run quantises, what that costs, and whether the engine does it rightly.

use crate::outcome::{Report, Verdict};
use crate::report::document::Fact;
use crate::support::words::percent;

/// None, for a run with no quantisation.
pub fn facts(report: &Report) -> Vec<Fact> {
    let Some(run) = &report.quantisation else {
        return Vec::new();
    };
    let formats = [
        ("weights", run.weights.join(", ")),
        ("activations", run.activations.join(", ")),
        ("cache", run.kv_cache.clone().unwrap_or_default()),
        ("how", run.variants.join(" ")),
    ];
    let stated = formats.into_iter().filter(|(_, text)| !text.is_empty());
    let mut facts = Vec::from_iter(stated.map(|(label, text)| Fact::plain(label, text)));
    facts.extend(run.cost.map(|cost| match cost > 0.0 {
        true => Fact::plain("costs", format!(
            "{} of the logits, against f32 arithmetic on the same weights (by design; it does not decide)",
            percent(cost)
        )),
        false => Fact::plain("costs", "nothing beyond the stored weights, which the reference has too"),
    }));
    let computed = match report.verdict {
        Verdict::Consistent => {
            "rightly: with the quantisation replayed, rounding explains the rest"
        }
        Verdict::Diverged => "with a bug, which shows although the quantisation is replayed",
        Verdict::Failed | Verdict::Inconclusive => return facts,
    };
    facts.push(Fact::plain("computed", computed));
    facts
}
