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
pub(crate) struct Tail(pub(crate) [u8; 3 * BLOCK]);

impl Tail {
    pub(super) const EMPTY: Self = Self([0; _]);

    /// Pads what follows the whole blocks of `message`, before which `prefix` bytes
    /// were hashed. Returns where the blocks are.
    #[inline(always)]
    pub(super) fn fill(&mut self, message: &[u8], prefix: usize) -> Range<usize> {
        const PADDING: [u8; MAX_PADDING] = {
            let mut padding = [0; _];
            padding[0] = 0x80;
            padding
        };
        let spare = message.len() % BLOCK;
        let start = BLOCK - spare;
        match message.last_chunk::<BLOCK>() {
            Some(last) => self.0[..BLOCK].copy_from_slice(last),
            None => self.0[start..BLOCK].copy_from_slice(message),
        }
        self.0[BLOCK..][..MAX_PADDING].copy_from_slice(&PADDING);
        let end = start + (spare + MAX_PADDING) / BLOCK * BLOCK;
        let bits = (prefix as u64 + message.len() as u64) * 8;
        self.0[end - 8..end].copy_from_slice(&bits.to_be_bytes());
        start..end
    }

    pub(super) fn wipe(&mut self) {
        wipe(&mut self.0[..BLOCK], 0);
    }
}
