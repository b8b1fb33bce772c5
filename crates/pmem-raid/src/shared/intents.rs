//! The extents in which a lane lets mirrors with caches differ.
//!
//! Each new extent costs a durable write of the lane's header, and each extent costs recovery a
//! comparison. So extents are narrow until a lane has many that lie close together. They are then
//! wide, until the lane has too many of those or has become quiet.

use super::RowId;
use crate::format::record::{EXTENT, Entry, MAX_ENTRIES, WIDE_EXTENT};
use crate::geometry::{Geometry, MAX_LANE_ROWS, ROW_BYTES, bytes};

/// The flush number of an extent that is being written.
const UNFLUSHED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IntentLimits {
    /// The most extents in a lane's header, which bounds what recovery compares after a crash.
    /// Any transaction fits in this many.
    pub(crate) count: usize,
    /// The bytes in a narrow extent.
    pub(crate) narrow: u64,
    /// The bytes in a wide extent.
    pub(crate) wide: u64,
}

impl IntentLimits {
    const DEFAULT: Self = Self { count: 2 * MAX_LANE_ROWS, narrow: EXTENT, wide: WIDE_EXTENT };

    #[inline]
    pub(crate) fn get() -> Self {
        #[cfg(test)]
        if let Some(limits) = crate::tests::INTENT_LIMITS.get() {
            return limits;
        }
        Self::DEFAULT
    }
}

const _: () = assert!(IntentLimits::DEFAULT.count <= MAX_ENTRIES);

#[derive(Debug, Default)]
pub(crate) struct Intents {
    /// The extents, oldest first, each with the number of the first flush that covers it.
    extents: Vec<(Entry, u64)>,
    is_wide: bool,
    /// Whether the extents have changed since that was last [asked](Self::take_change).
    has_changed: bool,
    /// The header to write next. The other must last until that is durable.
    pub(crate) next: usize,
}

/// The extent of `size` bytes, a power of two, that holds a member's byte at `offset`.
fn extent(geometry: &Geometry, group: usize, offset: u64, size: u64) -> Entry {
    let start = offset & !(size - 1);
    Entry::new(start, bytes(size.min(geometry.rows[0] * ROW_BYTES - start)), group)
}

impl Intents {
    pub(crate) fn is_wide(&self) -> bool {
        self.is_wide
    }

    pub(crate) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry> {
        self.extents.iter().map(|&(extent, _)| extent)
    }

    /// The extents with writes that flush number `flushed` has not covered.
    pub(crate) fn unflushed(&self, flushed: u64) -> impl Iterator<Item = Entry> {
        self.extents.iter().filter(move |(_, flush)| *flush > flushed).map(|&(extent, _)| extent)
    }

    /// Adds the extents of `rows`, and returns whether all of them had room.
    pub(crate) fn add(&mut self, geometry: &Geometry, rows: &[RowId]) -> bool {
        let limits = IntentLimits::get();
        let (size, mut last) = (if self.is_wide { limits.wide } else { limits.narrow }, None);
        for extent in rows.iter().map(|id| extent(geometry, id.group, id.row * ROW_BYTES, size)) {
            if last.replace(extent) == Some(extent) {
            } else if let Some(known) = self.extents.iter_mut().find(|(it, _)| *it == extent) {
                known.1 = UNFLUSHED;
            } else if self.extents.len() == limits.count {
                return false;
            } else {
                self.extents.push((extent, UNFLUSHED));
                self.has_changed = true;
            }
        }
        true
    }

    /// Says that the writes under way have ended, so that flush number `next` will cover them.
    pub(crate) fn end_writes(&mut self, next: u64) {
        let written = self.extents.iter_mut().filter(|(_, flush)| *flush == UNFLUSHED);
        written.for_each(|(_, flush)| *flush = next);
    }

    /// Makes the extents wide if there are many, and at least a quarter would merge with others.
    /// Returns whether it has.
    pub(crate) fn widen(&mut self, geometry: &Geometry) -> bool {
        let limits = IntentLimits::get();
        if self.is_wide || self.extents.len() < limits.count / 2 {
            return false;
        }
        let wide = |it: Entry| extent(geometry, it.subject(), it.offset(), limits.wide);
        let is_first = |&(index, it): &(usize, Entry)| {
            !self.entries().take(index).any(|earlier| wide(earlier) == wide(it))
        };
        if 4 * self.entries().enumerate().filter(is_first).count() > 3 * self.extents.len() {
            return false;
        }
        self.widen_with(geometry, &[]);
        true
    }

    /// Makes the extents wide, and adds the wide extents of another lane while half of the room is
    /// left.
    pub(crate) fn widen_with(&mut self, geometry: &Geometry, others: &[Entry]) {
        let limits = IntentLimits::get();
        for (it, _) in &mut self.extents {
            *it = extent(geometry, it.subject(), it.offset(), limits.wide);
        }
        let room = (limits.count / 2).saturating_sub(self.extents.len());
        self.extents.extend(others.iter().take(room).map(|&it| (it, 0)));
        self.extents.sort_unstable_by_key(|&(it, flush)| (it.subject(), it.offset(), !flush));
        self.extents.dedup_by_key(|(it, _)| *it);
        (self.is_wide, self.has_changed) = (true, true);
    }

    /// Drops the older half of the extents, or all if they are wide. A flush must have covered them.
    pub(crate) fn make_room(&mut self) {
        if self.is_wide {
            self.clear();
        }
        self.extents.drain(..self.extents.len().div_ceil(2));
        self.has_changed = true;
    }

    /// Drops all extents. A flush must have covered them.
    pub(crate) fn clear(&mut self) {
        self.extents.clear();
        (self.is_wide, self.has_changed) = (false, true);
    }
}
