//! Writes the claims that volumes have left to the commit thread.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::CommitThread;
use crate::format::{Geometry, PAGE};
use crate::map::CopyOrder;
use crate::shared::backoff;
use crate::store::{Disk, Transfer, checksum_of};

impl CommitThread {
    /// Makes the copies that are due, and returns whether there were any or are more.
    pub(super) fn copy(&mut self) -> bool {
        let (shared, mut is_busy) = (self.shared.clone(), false);
        self.copies_at = None;
        if shared.copying.lock().is_empty() {
            return false;
        }
        let may_compact = shared.health.is_marked_open()
            && shared.health.failure().is_none()
            && !shared.is_draining.load(Ordering::Acquire);
        let volumes = self.catalog.lock().listed(&shared.copying);
        let work = Vec::from_iter(volumes.iter().map(|(_, it)| it.lock().take_copies(may_compact)));

        let orders =
            (0..).zip(&work).flat_map(|(volume, orders)| orders.iter().map(move |it| (volume, it)));
        let steps =
            orders.flat_map(|it| steps_of(it.1, shared.geometry).map(move |step| (it, step)));
        let steps = Vec::from_iter(steps);
        // The copies for one cluster end alike, since a thick volume has no room for half of them.
        let (mut errors, mut checksums) = (HashMap::new(), HashMap::new());
        self.disk.run(steps.iter().map(|(_, step)| *step), |number, outcome| {
            let (volume, order): (usize, _) = steps[number].0;
            match outcome {
                Ok(data) if data.len() as u64 == shared.geometry.offset_of(order.len.into()) => {
                    checksums.extend(order.wants_checksum.then(|| (order.to, checksum_of(data))));
                }
                Ok(_) => {}
                Err(error) => _ = errors.insert((volume, order.index), error),
            }
        });

        for (number, ((_, volume), orders)) in volumes.iter().zip(&work).enumerate() {
            let mut map = volume.lock();
            for order in orders {
                let error = errors.get(&(number, order.index)).copied();
                map.end_copy(order, error.map_or(Ok(checksums.remove(&order.to)), Err));
            }
            if !orders.is_empty() {
                map.claims_ended();
            }
            let (has_more, waits_since) = map.copies_left(may_compact);
            is_busy |= has_more || !orders.is_empty();
            let look_at = waits_since.map(|since| Instant::now() + backoff(since));
            self.copies_at = self.copies_at.into_iter().chain(look_at).min();
        }
        is_busy
    }

    /// Has the relatives of deleted volumes compacted, once what those held is free.
    pub(super) fn compact_after_deletions(&mut self) {
        if !self.store.thinned_families.is_empty() && self.reclaim.is_idle() {
            let families: HashSet<u32> = mem::take(&mut self.store.thinned_families);
            for (_, volume) in self.catalog.lock().all() {
                let mut map = volume.lock();
                families.contains(&map.record.family).then(|| map.scan_for_compaction());
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "an order is of at most one cluster")]
fn steps_of(order: &CopyOrder, geometry: Geometry) -> impl Iterator<Item = Transfer<'static>> {
    let [from, to, len] = [order.from, order.to, order.len.into()].map(|it| geometry.offset_of(it));
    let step = if from == 0 { len as usize } else { Disk::STEP };
    (0..len).step_by(step).map(move |skip| match from {
        // A filesystem writes one block faster than it zeroes it.
        0 if step == PAGE => Transfer::Write { at: to, page: &[0; PAGE] },
        0 => Transfer::zero(to..to + len),
        _ => Transfer::Copy {
            from: from + skip,
            to: to + skip,
            len: step.min((len - skip) as usize),
        },
    })
}
