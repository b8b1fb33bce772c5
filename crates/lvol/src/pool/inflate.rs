//! Inflating: giving a volume its own copy of all that it shares, a step at a time.
//!
//! An inflate takes no lock on the pool. It claims places as a guest's writes do, and the commit
//! thread copies to them. A snapshot or a revert between two steps makes the volume share
//! data again, so the inflate ends only after a pass that leaves none.

use std::thread;
use std::time::Duration;

use super::Pool;
use super::volumes::changeable;
use crate::format::Kind;
use crate::map::{Condition, Map, Route};
use crate::{Error, Volume};

/// The most bytes in one step, which bounds how long a snapshot of the volume waits for it.
const MAX_STEP: u64 = 16 << 20;
/// How long a step pauses when it has to wait for a snapshot, a revert or the volume's writes.
const PAUSE: Duration = Duration::from_millis(5);

/// How far the inflate of one volume has come. It does not keep the pool open, and to drop it
/// ends the inflate: the copies that were made stay.
#[derive(Clone, Debug)]
pub struct Inflation {
    /// The next of the volume's clusters to look at.
    cursor: u32,
    /// The volume's [`lineage`] when its shared clusters were counted.
    lineage: (u64, u64),
    left: u64,
    copied: u64,
}

/// Changes whenever a snapshot or a revert may have made the volume share more clusters.
fn lineage(map: &Map) -> (u64, u64) {
    (map.record.parent, map.record.incarnation)
}

impl Inflation {
    /// Counts what `volume` shares, and fails if its pool has no room for a copy of that.
    pub fn new(volume: &Volume) -> Result<Self, Error> {
        let (shared, map) = (volume.shared(), changeable(&volume.state)?);
        let (lineage, is_thick) = (lineage(&map), map.record.kind == Kind::Thick);
        drop(map);
        let mut count = 0;
        volume
            .state
            .for_each_reference(|piece, owned| count += u64::from((piece.mask - owned).count()));
        let left = shared.geometry.offset_of(count);
        // A thick volume has room reserved for all that it does not own.
        match if is_thick { 0 } else { left.saturating_sub(shared.space().available_bytes()) } {
            0 => Ok(Self { cursor: 0, lineage, left, copied: 0 }),
            lacking => Err(Error::NoSpace(lacking)),
        }
    }

    /// About how many bytes are still to be copied.
    pub fn left(&self) -> u64 {
        self.left
    }

    /// How many bytes the last step has copied.
    pub fn copied(&self) -> u64 {
        self.copied
    }

    /// Copies up to `budget` bytes of `volume`, and at least one cluster. Returns true once the
    /// volume shares nothing and has no parent, and that is durable. After an error, the next
    /// step tries again.
    pub fn step(&mut self, volume: &Volume, budget: u64) -> Result<bool, Error> {
        let (pool, losses) = (&volume.pool, volume.shared().health.losses());
        pool.check_base()?;
        if self.lineage != lineage(&*changeable(&volume.state)?) {
            *self = Self::new(volume)?;
        }
        let is_at_end = self
            .copy(volume, budget)
            .and_then(|is_at_end| pool.check_losses(losses).map(|()| is_at_end));
        if !is_at_end? {
            return Ok(false);
        }
        *self = Self { copied: self.copied, ..Self::new(volume)? };
        let mut map = changeable(&volume.state)?;
        if self.left > 0 || self.lineage != lineage(&map) {
            return Ok(false);
        }
        map.record.parent = 0;
        map.touch();
        drop(map);
        pool.commit_and_reclaim().and_then(|()| pool.check_losses(losses)).map(|()| true)
    }

    /// Copies the next shared clusters, and returns whether the cursor has reached the end.
    fn copy(&mut self, volume: &Volume, budget: u64) -> Result<bool, Error> {
        let (shared, mut copied) = (volume.shared(), 0);
        let stop = loop {
            let mut map = volume.state.usable()?;
            self.cursor = map.next_mapped(self.cursor);
            if self.cursor >= map.clusters() {
                break Ok(true);
            } else if copied >= budget.clamp(1, MAX_STEP) {
                break Ok(false);
            } else if map.condition == Condition::Frozen {
                break Err(None);
            }
            match map.start_inflate(self.cursor) {
                Ok(count) => copied += shared.geometry.offset_of(count.into()),
                Err(route) => break Err(Some(route)),
            }
            self.cursor += 1;
        };
        let failed = |cause| Error::Io { action: "copy data on", cause };
        shared.wait_for(None, || Some(volume.state.lock().inflate_outcome()?.map_err(failed)))?;
        (self.left, self.copied) = (self.left.saturating_sub(copied), copied);
        match stop {
            Err(Some(Route::Blocked)) => _ = shared.commit()?,
            Err(Some(Route::Full)) => return Err(Error::NoSpace(volume.pool.cluster_size())),
            Err(Some(Route::Fail(cause))) => return Err(failed(cause)),
            Err(_) if copied == 0 => thread::sleep(PAUSE),
            _ => {}
        }
        Ok(stop == Ok(true))
    }
}

impl Pool {
    /// Gives a volume, in use or not, its own copy of all that it shares, and ends its tie
    /// to its parent. Other changes go on meanwhile. If the pool fills up, the copies that were
    /// made stay. [`Inflation`] does the same in steps.
    pub fn inflate(&self, name: &str) -> Result<(), Error> {
        let volume = self.volume(name)?;
        let mut inflation = Inflation::new(&volume)?;
        while !inflation.step(&volume, MAX_STEP)? {}
        Ok(())
    }
}
