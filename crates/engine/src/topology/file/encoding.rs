//! From the bytes that an editor saved to text.

/// Decodes UTF-8, or the encoding that a byte order mark names: UTF-8, or UTF-16 in either order.
///
/// The error is the number of the first line that is not text in that encoding.
pub(super) fn decode(bytes: &[u8]) -> Result<String, usize> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // No topology has a NUL, and UTF-16 that lacks its mark is full of them.
    let is_bad = |c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER;
    match text.lines().position(|line| line.contains(is_bad)) {
        Some(index) => Err(index + 1),
        None => Ok(text.into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn a_byte_order_mark_names_the_encoding() {
        let (text, marked) = ("a = 'é\u{fffd}'\r\n", "\u{feff}a = 'é\u{fffd}'\r\n");
        let [little, big] = [u16::to_le_bytes, u16::to_be_bytes].map(|order| utf16(marked, order));
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode(bytes).unwrap(), text);
        }
    }

    #[test]
    fn nothing_else_is_guessed() {
        assert_eq!(decode(b"a = 1\n# caf\xe9\n"), Err(2));
        assert_eq!(decode(&utf16("a = 1", u16::to_le_bytes)), Err(1));
        assert_eq!(decode(b"\xff\xfea\0\n\0b"), Err(2));
    }
}
