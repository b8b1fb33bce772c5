//! The end of a message, padded to whole blocks (FIPS 180-4, 5.1.1).

use std::ops::Range;

use super::BLOCK;
use crate::secret::wipe;

/// The most that padding adds: a marker, 63 zeros and the length.
const MAX_PADDING: usize = 72;

/// Room for a message's last one or two blocks.
///
/// The message always ends at byte 64, and it is the blocks' start that varies. So
/// filling it takes copies of a fixed size, and no branch that lengths would confound.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Tail {
    pub(super) bytes: [u8; BLOCK + MAX_PADDING],
    /// Where the last message's length ends. The rest of its padding suits any message.
    end: u8,
}

impl Tail {
    pub(super) const EMPTY: Self = {
        let mut bytes = [0; _];
        bytes[BLOCK] = 0x80;
        Self { bytes, end: 8 }
    };

    /// Pads what follows the whole blocks of `message`, before which `prefix` bytes
    /// were hashed. Returns where the blocks are.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "the end is within the bytes")]
    pub(super) fn fill(&mut self, message: &[u8], prefix: usize) -> Range<usize> {
        let spare = message.len() % BLOCK;
        let start = BLOCK - spare;
        let end = start + (spare + MAX_PADDING) / BLOCK * BLOCK;
        let old_end = usize::from(std::mem::replace(&mut self.end, end as u8));
        self.bytes[old_end - 8..old_end].fill(0);
        match message.last_chunk::<BLOCK>() {
            Some(last) => self.bytes[..BLOCK].copy_from_slice(last),
            None => self.bytes[start..BLOCK].copy_from_slice(message),
        }
        let bits = (prefix as u64 + message.len() as u64) * 8;
        self.bytes[end - 8..end].copy_from_slice(&bits.to_be_bytes());
        start..end
    }

    pub(super) fn wipe(&mut self) {
        wipe(&mut self.bytes[..BLOCK], 0);
    }
}
