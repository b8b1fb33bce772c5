//! Finds where each JSON value in a byte stream ends, looking at every byte once.
//!
//! serde_json cannot resume a parse, so retrying it as bytes arrive would be quadratic. This
//! follows strings and brackets only, and leaves the rest of the grammar to the one real parse.

use crate::{Error, Limits};

/// Why a stream cannot be followed any further.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum FrameError {
    #[error("the request is longer than the limit of {0} bytes")]
    TooLong(usize),
    #[error("the request nests deeper than the limit of {0} levels")]
    TooDeep(usize),
    #[error("the request is not JSON: unexpected '{}' at byte {at}", .byte.escape_ascii())]
    Unexpected { byte: u8, at: usize },
}

impl From<FrameError> for Error {
    fn from(error: FrameError) -> Self {
        let code = match error {
            FrameError::TooLong(_) | FrameError::TooDeep(_) => Self::LIMIT,
            FrameError::Unexpected { .. } => Self::PARSE,
        };
        Self::new(code, error.to_string())
    }
}

#[derive(Clone, Copy)]
enum LexState {
    Structure,
    String,
    Escape,
}

pub(crate) struct Framer {
    limits: Limits,
    message: Vec<u8>,
    /// The closing brackets still owed, innermost last.
    closers: Vec<u8>,
    state: LexState,
}

impl Framer {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { limits, message: Vec::new(), closers: Vec::new(), state: LexState::Structure }
    }

    pub(crate) fn is_mid_message(&self) -> bool {
        !self.message.is_empty()
    }

    /// Takes the bytes gathered so far, for when the stream has ended.
    pub(crate) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.message)
    }

    /// Consumes `input` up to the end of the next message, and returns that message if it ends.
    pub(crate) fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, FrameError> {
        while let Some(&byte) = input.split_off_first() {
            if self.message.is_empty() && byte.is_ascii_whitespace() {
                continue;
            }
            if self.message.len() == self.limits.message_bytes {
                return Err(FrameError::TooLong(self.limits.message_bytes));
            }
            self.message.push(byte);
            if self.may_end_with(byte)? && self.closers.is_empty() {
                return Ok(Some(self.take()));
            }
        }
        Ok(None)
    }

    /// Advances by one byte, and says whether a value can end there.
    fn may_end_with(&mut self, byte: u8) -> Result<bool, FrameError> {
        match (self.state, byte) {
            (LexState::String | LexState::Escape, ..b' ') => return Err(self.unexpected(byte)),
            (LexState::Escape, _) | (LexState::Structure, b'"') => self.state = LexState::String,
            (LexState::String, b'\\') => self.state = LexState::Escape,
            (LexState::String, b'"') => {
                self.state = LexState::Structure;
                return Ok(true);
            }
            (LexState::String, _) => {}
            (LexState::Structure, b'{' | b'[') => {
                if self.closers.len() == self.limits.nesting {
                    return Err(FrameError::TooDeep(self.limits.nesting));
                }
                self.closers.push(if byte == b'{' { b'}' } else { b']' });
            }
            (LexState::Structure, b'}' | b']') if self.closers.last() == Some(&byte) => {
                self.closers.pop();
                return Ok(true);
            }
            (LexState::Structure, _) if byte.is_ascii_whitespace() => return Ok(true),
            // Separators, and all that numbers, `true`, `false` and `null` are made of.
            (LexState::Structure, _) if b",:0123456789+-.Eaeflnrstu".contains(&byte) => {}
            (LexState::Structure, _) => return Err(self.unexpected(byte)),
        }
        Ok(false)
    }

    fn unexpected(&self, byte: u8) -> FrameError {
        FrameError::Unexpected { byte, at: self.message.len() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn frames(limits: Limits, stream: &[u8], chunk: usize) -> Result<Vec<Vec<u8>>, FrameError> {
        let mut framer = Framer::new(limits);
        let mut found = Vec::new();
        for mut input in stream.chunks(chunk) {
            while let Some(message) = framer.feed(&mut input)? {
                found.push(message);
            }
        }
        Ok(found)
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<Option<bool>>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            r#"[\[\]{}"\\\n é]{0,6}"#.prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((r#"[}"\\]{0,3}"#, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn messages_are_found_however_the_stream_is_cut(
            values in prop::collection::vec(any_json(), 1..4),
            gap in "[ \r\n]{0,2}",
            chunk in 1..40usize,
        ) {
            let texts: Vec<_> =
                values.iter().map(|value| serde_json::to_vec_pretty(&[value]).unwrap()).collect();
            let stream = texts.join(gap.as_bytes());
            prop_assert_eq!(frames(Limits::default(), &stream, chunk), Ok(texts));
        }
    }

    #[test]
    fn limits_admit_their_bound_and_refuse_one_more() {
        let limits = Limits::default().nesting(2).message_bytes(6);
        assert_eq!(frames(limits, b" [[12]]", 1), Ok(vec![b"[[12]]".to_vec()]));
        assert_eq!(frames(limits, b"[[[", 1), Err(FrameError::TooDeep(2)));
        assert_eq!(frames(limits, b"[123456", 1), Err(FrameError::TooLong(6)));
    }

    #[test]
    fn bytes_that_cannot_be_json_are_refused_without_waiting_for_more() {
        for (stream, byte, at) in [("GET /", b'G', 1), ("[{]", b']', 3), ("{\"a\n", b'\n', 4)] {
            let found = frames(Limits::default(), stream.as_bytes(), 1);
            assert_eq!(found, Err(FrameError::Unexpected { byte, at }));
        }
    }
}
