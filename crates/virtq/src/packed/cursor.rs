//! A place in a packed ring, with its wrap counter (2.8.1).

use crate::descriptor::Flags;
use crate::{Position, RingError};

const WRAP: u16 = 1 << 15;
const F_WRITE: u16 = 1 << 1;
const F_AVAIL: u16 = 1 << 7;
const F_USED: u16 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// The place in the ring, which is below `size`.
    index: u16,
    wrap: bool,
    size: u16,
}

impl Cursor {
    /// A cursor at `position`, or where a new ring starts.
    pub(crate) fn new(position: Option<Position>, size: u16) -> Result<Self, RingError> {
        let bits = position.map_or(WRAP, |position| position.0);
        let cursor = Self { index: bits & !WRAP, wrap: bits & WRAP != 0, size };
        if cursor.index < size { Ok(cursor) } else { Err(RingError::Position(bits)) }
    }

    #[inline]
    pub(crate) fn position(self) -> Position {
        Position(self.index | if self.wrap { WRAP } else { 0 })
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.index.into()
    }

    /// The cursor `count` places on, which is at most the ring's size.
    #[inline]
    pub(crate) fn advanced(self, count: u16) -> Self {
        match self.index + count {
            index if index < self.size => Self { index, ..self },
            index => Self { index: index - self.size, wrap: !self.wrap, ..self },
        }
    }

    /// Whether a descriptor here with these flags is on offer in this lap.
    #[inline]
    pub(crate) fn sees_available(self, flags: Flags) -> bool {
        flags.0 & (F_AVAIL | F_USED) == if self.wrap { F_AVAIL } else { F_USED }
    }

    /// Which flags to look at, and what they are, in a descriptor of this `kind` that is on offer
    /// in this lap.
    #[inline]
    pub(crate) fn offer_of(self, kind: Flags) -> (u16, u16) {
        (Flags::KIND | F_AVAIL | F_USED, kind.0 | if self.wrap { F_AVAIL } else { F_USED })
    }

    /// These flags, changed to offer a descriptor here in this lap.
    pub(crate) fn offering(self, flags: Flags) -> Flags {
        Flags(flags.0 & !(F_AVAIL | F_USED) | if self.wrap { F_AVAIL } else { F_USED })
    }

    /// Whether a descriptor here with these flags was used in this lap.
    pub(crate) fn sees_used(self, flags: Flags) -> bool {
        flags.0 & (F_AVAIL | F_USED) == self.used_flags(false).0
    }

    /// The cursor at `index` for which a descriptor with these flags is yet to be used.
    pub(crate) fn awaiting(index: u16, flags: Flags, size: u16) -> Self {
        Self { index, wrap: flags.0 & F_USED == 0, size }
    }

    /// The cursor one place back.
    #[inline]
    pub(crate) fn previous(self) -> Self {
        match self.index.checked_sub(1) {
            Some(index) => Self { index, ..self },
            None => Self { index: self.size - 1, wrap: !self.wrap, ..self },
        }
    }

    /// The flags of a used descriptor here.
    #[inline]
    pub(crate) fn used_flags(self, wrote: bool) -> Flags {
        Flags(if self.wrap { F_AVAIL | F_USED } else { 0 } | if wrote { F_WRITE } else { 0 })
    }

    /// Whether `event` is among the `count` places before this one.
    #[inline]
    pub(crate) fn just_passed(self, event: Position, count: usize) -> bool {
        // The wrap counter makes the ring repeat every two laps.
        let size = usize::from(self.size);
        let linear =
            |bits: u16| usize::from(bits & !WRAP) % size + if bits & WRAP == 0 { size } else { 0 };
        (linear(self.position().0) + 2 * size - linear(event.0) - 1) % (2 * size) < count
    }
}
