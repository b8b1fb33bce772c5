//! How full a pool is.

use std::sync::atomic::Ordering;

use bdev::IoError;

use crate::shared::Shared;

/// How a pool's bytes are used, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The pool's size: the sum of `used`, `reserved`, `metadata`, `free` and `overcommitted`.
    pub size: u64,
    /// Clusters that hold data.
    pub used: u64,
    /// The space that is reserved for thick volumes.
    pub reserved: u64,
    /// Metadata, and the space that is reserved for it.
    pub metadata: u64,
    /// What thin volumes can still take.
    pub free: u64,
    /// The space that would be free if the storage under a sparse base had room for it.
    pub overcommitted: u64,
    /// Whether the pool has reached the [warning level](crate::Pool::set_warning_level).
    pub is_low: bool,
    /// Whether the storage under the pool has no room for all that is reserved for thick volumes.
    pub lacks_reserve: bool,
    /// Whether the journal's folder is full, so that writes to new clusters wait for a commit.
    pub lacks_journal: bool,
    /// Why the pool's last commit failed, if it did. The pool keeps trying.
    pub failure: Option<IoError>,
}

impl Usage {
    pub(crate) fn of(shared: &Shared) -> Self {
        let (geometry, space) = (shared.geometry, shared.space());
        let (total, used, unused) = (u64::from(space.total()), space.data(), space.available());
        let reserved = space.promised().min(total - used - unused);
        let has_promises = reserved > 0 && (space.unbacked_promises() > 0 || space.needs_audit);
        let (unbacked, needed) = (space.unbacked_promises(), u64::from(space.free_unbacked()));
        drop(space);
        let room = shared.backing.free_space().map_or(u64::MAX, |it| it / geometry.bytes(1_u32));
        let free = if room >= needed { unused } else { unused.min(room.saturating_sub(unbacked)) };
        let usage = Self {
            size: geometry.bytes(total),
            used: geometry.bytes(used),
            reserved: geometry.bytes(reserved),
            metadata: geometry.bytes(total - used - reserved - unused),
            free: geometry.bytes(free),
            overcommitted: geometry.bytes(unused - free),
            is_low: false,
            lacks_reserve: has_promises && shared.backing.is_short.load(Ordering::Relaxed),
            lacks_journal: shared.journal.is_missing(),
            failure: shared.health.failure(),
        };
        Self { is_low: usage.percent() >= shared.warning_level.load(Ordering::Relaxed), ..usage }
    }

    /// How much the pool can really hold.
    pub fn capacity(&self) -> u64 {
        self.size - self.overcommitted
    }

    /// How much of the pool's [capacity](Self::capacity) is not free, rounded down.
    pub fn percent(&self) -> u8 {
        let taken = u128::from(self.capacity() - self.free);
        u8::try_from(taken * 100 / u128::from(self.capacity().max(1))).unwrap_or(u8::MAX)
    }

    /// Advice on how to give the pool more room.
    pub fn remedy(&self) -> &'static str {
        match self.overcommitted {
            0 => "grow its base, or delete or discard something",
            _ => "free some space on the storage under it, or delete or discard something",
        }
    }
}
