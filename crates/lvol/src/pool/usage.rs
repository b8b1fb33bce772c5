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
    /// The subclusters that hold data, and the rest of the clusters that thick volumes have begun.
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
    /// Whether the journal's folder is full, so that first writes wait for a commit.
    pub lacks_journal: bool,
    /// Why the pool's last commit failed, if it did. The pool keeps trying.
    pub failure: Option<IoError>,
}

impl Usage {
    pub(crate) fn of(shared: &Shared) -> Self {
        let (geometry, space) = (shared.geometry, shared.space());
        let (size, used, unused) =
            (geometry.bytes(space.total()), space.data_bytes(), space.available_bytes());
        let reserved = geometry.bytes(space.promised()).min(size - used - unused);
        let has_promises = reserved > 0 && (space.unbacked_promises() > 0 || space.needs_audit);
        let (unbacked, needed) = (geometry.bytes(space.unbacked_promises()), space.free_unbacked());
        drop(space);
        let free = match shared.backing.free_space().filter(|&room| room < needed) {
            Some(room) => {
                unused.min((room - room % geometry.bytes(1_u32)).saturating_sub(unbacked))
            }
            None => unused,
        };
        let usage = Self {
            size,
            used,
            reserved,
            metadata: size - used - reserved - unused,
            free,
            overcommitted: unused - free,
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
