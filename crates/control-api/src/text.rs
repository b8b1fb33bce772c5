//! Showing users' own words back to them, safely and helpfully.

use std::cmp::Reverse;
use std::fmt::Display;

/// `text` with everything escaped that could move a terminal's cursor or forge a log line.
pub fn printable(text: impl Display) -> String {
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

/// Whether `c` is a control character, a line separator or a mark that reorders the text around them.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` in quotes, cut short if it would swamp a message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

const MAX_QUOTED: usize = 200;

/// Edit distance is quadratic, so among thousands of names only the likeliest are measured.
const MAX_COMPARED: usize = 32;

/// The candidate that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(MAX_QUOTED).flat_map(char::to_lowercase).collect();
    let mut candidates: Vec<_> = candidates.into_iter().collect();
    candidates.sort_by_cached_key(|candidate| Reverse(shared_ends(&word, candidate)));
    candidates
        .into_iter()
        .take(MAX_COMPARED)
        .map(|candidate| (likeness(&word, &candidate.to_lowercase()), candidate))
        .filter(|&(likeness, _)| likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// How many bytes the two have in common at their starts and their ends.
fn shared_ends(a: &str, b: &str) -> usize {
    let same = |(a, b): &(u8, u8)| a.eq_ignore_ascii_case(b);
    a.bytes().zip(b.bytes()).take_while(same).count()
        + a.bytes().rev().zip(b.bytes().rev()).take_while(same).count()
}

fn likeness(word: &str, candidate: &str) -> f64 {
    let by_edits = strsim::normalized_damerau_levenshtein(word, candidate);
    let is_stem = word.len().min(candidate.len()) >= 3
        && (word.starts_with(candidate) || candidate.starts_with(word));
    if is_stem { by_edits.max(0.5) } else { by_edits }
}

/// Advice for a `word` that is none of `choices`.
pub fn suggest(word: &str, choices: &[&str]) -> String {
    match closest(word, choices.iter().copied()) {
        Some(choice) => format!("did you mean {choice:?}?"),
        None => format!("use one of {}", list(choices)),
    }
}

/// The items, separated by commas.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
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
    fn the_intended_name_is_found_among_thousands() {
        let names: Vec<_> = (0..4096).map(|n| format!("vm{n}-root")).collect();
        assert_eq!(closest("vm3071-rot", names.iter().map(String::as_str)), Some("vm3071-root"));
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
