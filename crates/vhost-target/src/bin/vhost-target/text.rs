//! Showing users' own words back to them, safely and helpfully.

use std::fmt::Display;

/// `text` with everything escaped that could move a terminal's cursor or forge a log line.
pub(crate) fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for c in text.to_string().chars() {
        if is_unprintable(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Control characters, line separators and the marks that reorder the text around them.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` in quotes, cut short if it would swamp a message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

const MAX_QUOTED: usize = 200;

/// The candidate that `word` is most likely a slip for.
pub(crate) fn closest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word: String = word.chars().take(MAX_QUOTED).flat_map(char::to_lowercase).collect();
    candidates
        .into_iter()
        .map(|candidate| (likeness(&word, &candidate.to_lowercase()), candidate))
        .filter(|&(likeness, _)| likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

fn likeness(word: &str, candidate: &str) -> f64 {
    let by_edits = strsim::normalized_damerau_levenshtein(word, candidate);
    let is_stem = word.len().min(candidate.len()) >= 3
        && (word.starts_with(candidate) || candidate.starts_with(word));
    if is_stem { by_edits.max(0.5) } else { by_edits }
}

/// Advice for a `word` that is none of `choices`.
pub(crate) fn suggest(word: &str, choices: &[&str]) -> String {
    match closest(word, choices.iter().copied()) {
        Some(choice) => format!("did you mean {choice:?}?"),
        None => format!("use one of {}", list(choices)),
    }
}

/// The items, separated by commas.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_newlines_are_shown_and_not_obeyed() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn slips_get_the_intended_word_and_strangers_get_the_list() {
        let keys = ["size", "socket", "socket_mode", "read_only"];
        for (slip, meant) in
            [("szie", "size"), ("SIZE", "size"), ("readonly", "read_only"), ("sock", "socket")]
        {
            assert_eq!(closest(slip, keys), Some(meant));
        }
        assert_eq!(suggest("colour", &keys), "use one of size, socket, socket_mode, read_only");
    }
}
