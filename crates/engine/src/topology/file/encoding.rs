//! From the bytes that an editor saved to text with `\n` line ends.

#[derive(Debug)]
pub(super) struct Decoded {
    pub(super) text: String,
    /// Whether a U+FFFD in the text may stand for bytes that were lost.
    pub(super) is_lossy: bool,
}

/// Decodes UTF-8, or UTF-16 in either byte order, with or without a byte order mark.
///
/// Bytes that fit neither become U+FFFD. That is harmless in a comment, and refused elsewhere.
pub(super) fn decode(bytes: &[u8]) -> Decoded {
    // Without a mark, UTF-16 shows in its first character, which in a topology is ASCII.
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // DOS tools end a file with Ctrl-Z.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
    let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    Decoded { text, is_lossy: str::from_utf8(bytes).is_err() }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, _) = bytes.as_chunks();
    String::from_utf16_lossy(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_and_line_end_gives_the_same_text() {
        for mark in ["", "\u{feff}"] {
            for end in ["\n", "\r\n", "\r"] {
                let text = format!("{mark}a = 'é'{end}b = 1{end}");
                let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [text.as_bytes(), &little, &big] {
                    assert_eq!(decode(bytes).text, "a = 'é'\nb = 1\n");
                }
            }
        }
    }
}
