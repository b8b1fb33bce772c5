//! Preallocates in a sparse base the space that metadata and thick volumes count on.
//!
//! A free cluster that the base has allocated is *backed*.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bdev::Bdev;
use parking_lot::{Mutex, MutexGuard};

use crate::Error;
use crate::shared::Shared;

/// The most that is allocated at once, which bounds how long the commit thread is kept from commits.
const STEP: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Backing {
    /// Held by whoever is backing clusters, so that no two back the same shortfall.
    pub(crate) turn: Mutex<()>,
    /// Whether the commit thread's last attempt found the base full.
    pub(crate) is_short: AtomicBool,
    /// What the base could still allocate when it was last asked.
    free_space: Mutex<Option<u64>>,
}

impl Backing {
    pub(crate) fn free_space(&self) -> Option<u64> {
        *self.free_space.lock()
    }
}

/// Asks the base how much more the pool can put on it, which may block. Free clusters that the base
/// has already allocated count too, as in a file that was preallocated.
pub(crate) fn measure(base: &dyn Bdev, shared: &Shared) -> Option<u64> {
    let measured = base.free_space().map(|free| {
        let holes = base.unallocated().unwrap_or(u64::MAX);
        let unbacked = shared.space().free_unbacked();
        free.saturating_add(unbacked.saturating_sub(holes))
    });
    *shared.backing.free_space.lock() = measured;
    measured
}

/// Backs some more free clusters, and returns false if none were lacking. A base that is too small
/// for the thick volumes is not filled up in vain.
pub(crate) fn back_some(
    base: &dyn Bdev,
    shared: &Shared,
    _turn: &MutexGuard<'_, ()>,
) -> io::Result<bool> {
    let (geometry, all) = (shared.geometry, shared.space().unbacked());
    if all == 0 {
        return Ok(false);
    }
    let count = match measure(base, shared) {
        None => all,
        Some(left) if left >= geometry.bytes(all) => all.min(geometry.locate(STEP).0),
        Some(left) => {
            let space = shared.space();
            let promised = u32::try_from(space.unbacked_promises()).unwrap_or(u32::MAX);
            let fits = promised > 0 && left >= geometry.bytes(promised);
            if fits { promised.min(geometry.locate(STEP).0) } else { space.unbacked_metadata() }
        }
    };
    let run = shared.space().lend_lowest(count).ok_or(io::ErrorKind::StorageFull)?;
    back(base, shared, run).map(|()| true)
}

/// Backs clusters that were [lent](crate::space::Space::lend), and returns them to the free list.
pub(crate) fn back(base: &dyn Bdev, shared: &Shared, run: Range<u32>) -> io::Result<()> {
    let outcome = base.reserve(shared.geometry.span(&run));
    shared.space().give_back(run, outcome.is_ok());
    outcome
}

/// Backs all that is promised to thick volumes.
pub(crate) fn back_promises(base: &dyn Bdev, shared: &Shared) -> Result<(), Error> {
    let turn = shared.backing.turn.lock();
    let wanted = shared.space().unbacked_promises();
    while shared.space().unbacked_promises() > 0 {
        let backed = back_some(base, shared, &turn);
        backed.map_err(|_| Error::BaseFull(shared.geometry.bytes(wanted)))?;
    }
    shared.backing.is_short.store(false, Ordering::Relaxed);
    Ok(())
}

/// Allocates clusters that are backed or in use, in case the base has holes there.
pub(crate) fn fill_holes(
    base: &dyn Bdev,
    shared: &Shared,
    mut runs: impl Iterator<Item = Range<u32>>,
) -> io::Result<()> {
    runs.try_for_each(|run| base.reserve(shared.geometry.span(&run)))
}
