//! Numbers and lists as a person would write them.

/// `1 rank`, `2 ranks`.
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// Sorted numbers as runs, each `[first, last]`.
pub fn runs(numbers: &[usize]) -> Vec<[usize; 2]> {
    let mut numbers = numbers.to_vec();
    numbers.sort_unstable();
    numbers.dedup();
    let runs = numbers.chunk_by(|a, b| b - a == 1);
    runs.map(|run| [run[0], run[run.len() - 1]]).collect()
}

/// `rank 1`, `ranks 0-2, 5`. Past `most` runs, the rest are only counted.
pub fn spans(noun: &str, runs: &[[usize; 2]], most: usize) -> String {
    let lengths = runs.iter().map(|[first, last]| last.saturating_sub(*first));
    let total = lengths.fold(runs.len(), usize::saturating_add);
    let shown = runs
        .iter()
        .take(most)
        .map(|[first, last]| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        });
    let mut text = shown.collect::<Vec<_>>().join(", ");
    if runs.len() > most {
        text += &format!(", … ({total} in all)");
    }
    format!("{noun}{} {text}", if total == 1 { "" } else { "s" })
}

/// [`spans`] of single numbers.
pub fn numbered(noun: &str, numbers: &[usize]) -> String {
    spans(noun, &runs(numbers), 6)
}

pub fn ranks(numbers: &[usize]) -> String {
    numbered("rank", numbers)
}

/// The first few items, and a count of the rest.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    some_of(&items, 3)
}

/// The first `most` items, and a count of the rest.
pub fn some_of(items: &[String], most: usize) -> String {
    let text = items[..items.len().min(most)].join(", ");
    match items.len().saturating_sub(most) {
        0 => text,
        rest => format!("{text} and {rest} more"),
    }
}

/// Such as "second", or "21st".
pub fn ordinal(n: usize) -> String {
    let words = ["first", "second", "third", "fourth", "fifth"];
    let suffix = match (n % 10, n % 100) {
        (_, 11..=13) => "th",
        (1, _) => "st",
        (2, _) => "nd",
        (3, _) => "rd",
        _ => "th",
    };
    (words.get(n.wrapping_sub(1))).map_or(format!("{n}{suffix}"), |&word| word.to_owned())
}

/// Two significant digits, or all that stand before the point.
pub fn figure(x: f64) -> String {
    let size = x.abs();
    if size == 0.0 || !size.is_finite() {
        format!("{size}")
    } else if (1e-3..1e6).contains(&size) {
        let decimals = (1.0 - (size * 1.005).log10().floor()).max(0.0) as usize;
        format!("{x:.decimals$}")
    } else {
        format!("{x:.1e}")
    }
}

/// A relative error, as a percentage unless it is tiny.
pub fn percent(fraction: f64) -> String {
    if fraction != 0.0 && fraction.abs() < 1e-5 {
        return figure(fraction);
    }
    format!("{}%", figure(fraction * 100.0))
}

/// An error as a multiple of the noise. Near 1, where the verdict turns, it gets a third digit.
pub fn multiple(ratio: f64) -> String {
    if (0.95..1.1).contains(&ratio) {
        return format!("{ratio:.2}×");
    }
    format!("{}×", figure(ratio))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_two_digits() {
        let shown = [0.0, 0.04149, -2.34, 9.99, 180.4, 3.2e7, 4.1e-6].map(figure);
        assert_eq!(
            shown,
            ["0", "0.041", "-2.3", "10", "180", "3.2e7", "4.1e-6"]
        );
        assert_eq!([0.046, 2e-7].map(percent), ["4.6%", "2.0e-7"]);
        assert_eq!([1.02, 6.24].map(multiple), ["1.02×", "6.2×"]);
    }

    #[test]
    fn numbers_read_as_runs() {
        assert_eq!(numbered("rank", &[3]), "rank 3");
        assert_eq!(numbered("rank", &[5, 0, 1, 2, 2]), "ranks 0-2, 5");
        assert_eq!(
            spans("head", &runs(&[0, 2, 4, 5]), 2),
            "heads 0, 2, … (4 in all)"
        );
    }
}
