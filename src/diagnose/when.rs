//! Says in which passes and requests a checkpoint is wrong.

use std::collections::BTreeSet;

use super::clues::Clues;
use crate::support::words::{count, numbered, ordinal};

pub fn when(clues: &Clues) -> String {
    let (passes, wrong) = (clues.own_passes(), &clues.wrong);
    let rows = (clues.assessment.wrong()).flat_map(|comparison| &comparison.view.rows);
    let mut compared =
        BTreeSet::from_iter(rows.map(|row| (row / passes.ncols(), row % passes.ncols())));
    let [requests, wrong_requests] =
        [&compared, wrong].map(|tokens| BTreeSet::from_iter(tokens.iter().map(|&(b, _)| b)));
    compared.retain(|(b, _)| wrong_requests.contains(b));
    let of_phase = |tokens: &BTreeSet<(usize, usize)>, is_cached: bool| {
        let tokens = tokens
            .iter()
            .filter(|&&at| passes[at].is_cached == is_cached);
        BTreeSet::from_iter(tokens.map(|&(_, t)| t)).len()
    };
    let [prompt, steps] = [false, true].map(|is_cached| of_phase(&compared, is_cached));
    let [wrong_prompt, wrong_steps] = [false, true].map(|is_cached| of_phase(wrong, is_cached));

    let (first, onset) = (clues.first_column(), onset(clues, &compared));
    let sentence = match (wrong_prompt, wrong_steps) {
        (0, _) if prompt > 0 && wrong_steps == steps => {
            "The prompt is right and every cached step is wrong.".to_owned()
        }
        (0, _) if prompt > 0 => format!(
            "The prompt is right, and it goes wrong in {wrong_steps} of {}, first at position {first}.",
            count(steps, "cached step")
        ),
        (_, 0) if steps > 0 => format!("The prompt is wrong {onset}. Every cached step is right."),
        _ if steps > 0 && prompt > 0 => format!("It is wrong {onset}, in cached steps too."),
        _ => format!("It is wrong {onset}."),
    };
    match Vec::from_iter(wrong_requests)[..] {
        ref all if all.len() == requests.len() => sentence,
        [b] => format!("Only the {} request is wrong. {sentence}", ordinal(b + 1)),
        ref some => format!("Only {} are wrong. {sentence}", numbered("batch row", some)),
    }
}

/// Where the wrong tokens begin, of those `compared` in the requests that have any.
fn onset(clues: &Clues, compared: &BTreeSet<(usize, usize)>) -> String {
    let (passes, wrong) = (clues.own_passes(), &clues.wrong);
    let (first, index) = (clues.first_column(), clues.first_index());
    let starts = BTreeSet::from_iter(passes.iter().map(|pass| pass.columns.start));
    let has_wrong_step = wrong.iter().any(|&at| passes[at].is_cached);
    let counted = (compared.iter()).filter(|&&at| has_wrong_step || !passes[at].is_cached);
    let later = counted.clone().filter(|at| at.1 >= first).count();
    // Padding puts the requests' tokens at different positions.
    let step = clues.step();
    let at_first = wrong.iter().filter(|at| at.1 == first);
    let before =
        |&(b, _): &(usize, usize)| step.sequence().places(b).take_while(|&t| t < first).count();
    let before = at_first.map(before).min().unwrap_or(0);
    let is_earliest = compared.iter().all(|&(_, t)| t >= first);
    if 2 * wrong.len() < later {
        let positions = count(counted.count(), "position");
        format!(
            "at {} of {positions}, first at position {first}",
            wrong.len()
        )
    } else if index == 0 || is_earliest {
        "from the start".to_owned()
    } else if starts.contains(&first) {
        let chunk = ordinal(starts.range(..=first).count());
        format!("from position {first}, where the {chunk} chunk begins")
    } else if before == first {
        format!("from position {first}")
    } else {
        format!(
            "from position {first}, after {} of its request",
            count(before, "token")
        )
    }
}
