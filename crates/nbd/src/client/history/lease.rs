//! The contents that a [lease](bdev::Bdev::set_lease_range) can have if no one else writes it.
//!
//! Each sector is judged alone, since a write that was cut off may have landed in part.

use std::ops::Range;

use super::{SECTOR, checksum};
use crate::wire::{Order, command};

/// A sector with this many versions calls for a flush, which a heartbeat takes an hour to reach.
const MAX_VERSIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// The newest content, or that of a write whose fate is unknown.
    Current,
    /// A later write has been acknowledged, which the server could still lose.
    Replaced,
    /// The flush on the wire covers that later write.
    Flushing,
}

pub(super) struct Lease {
    pub(super) range: Range<u64>,
    /// Whether the user still relies on the lease.
    pub(super) is_held: bool,
    pub(super) is_crowded: bool,
    /// The checksums that each sector may have. A sector with none may hold anything.
    sectors: Vec<Vec<(u64, Age)>>,
    /// The changes on the wire that touch the lease, with their data.
    sent: Vec<(Order, Vec<u8>)>,
    /// Once the lease has been written, whatever else a read finds is another writer's.
    was_written: bool,
}

impl Lease {
    pub(super) fn new(range: Range<u64>) -> Self {
        let sectors = range.clone().step_by(SECTOR).map(|_| Vec::new()).collect();
        let sent = Vec::new();
        Self { range, is_held: false, is_crowded: false, sectors, sent, was_written: false }
    }

    /// A lease that a process has saved, with the [`versions`](Self::versions) that it had.
    pub(super) fn restore(range: Range<u64>, versions: impl Iterator<Item = (u64, u64)>) -> Self {
        let mut lease = Self { was_written: true, ..Self::new(range) };
        for (index, sum) in versions {
            let sector = usize::try_from(index).ok().and_then(|it| lease.sectors.get_mut(it));
            sector.into_iter().for_each(|sector| sector.push((sum, Age::Current)));
        }
        lease
    }

    /// Each checksum that a sector may have, after the sector's index.
    pub(super) fn versions(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..).zip(&self.sectors).flat_map(|(index, all)| all.iter().map(move |it| (index, it.0)))
    }

    /// The read that fetches the lease's blocks.
    pub(super) fn order(&self) -> Order {
        let len = u32::try_from(self.range.end - self.range.start).unwrap_or(u32::MAX);
        Order { command: command::READ, flags: 0, offset: self.range.start, len }
    }

    pub(super) fn forget_content(&mut self) {
        self.sectors.iter_mut().for_each(Vec::clear);
    }

    pub(super) fn hold(&mut self) {
        (self.is_held, self.was_written) = (true, false);
    }

    #[inline]
    pub(super) fn is_touched_by(&self, order: Order) -> bool {
        order.offset < self.range.end && self.range.start < order.range().end
    }

    /// Calls `visit` for each sector that `order` covers, with the checksum that it has in `data`.
    /// An order with no data stands for zeros.
    fn each(&mut self, order: Order, data: &[u8], visit: impl Fn(&mut Vec<(u64, Age)>, u64)) {
        for (offset, versions) in self.range.clone().step_by(SECTOR).zip(&mut self.sectors) {
            if order.range().contains(&offset) {
                let at = usize::try_from(offset - order.offset).unwrap_or(data.len());
                visit(versions, checksum(data.get(at..at + SECTOR).unwrap_or(&[0; SECTOR])));
                self.is_crowded |= versions.len() >= MAX_VERSIONS;
            }
        }
    }

    #[cold]
    pub(super) fn observe(&mut self, order: Order, data: &[u8]) {
        let was_written = self.was_written;
        self.each(order, data, |versions, sum| {
            if !was_written || versions.is_empty() {
                add(versions, sum);
            }
        });
    }

    #[cold]
    pub(super) fn begin(&mut self, order: Order, data: &[u8]) {
        self.was_written = true;
        self.sent.push((order, data.to_vec()));
        // A sector whose old content is unknown may go on to hold anything, until this is durable.
        self.each(order, data, |versions, sum| {
            if !versions.is_empty() {
                add(versions, sum);
            }
        });
    }

    /// Returns the change's data, if it has succeeded.
    #[cold]
    pub(super) fn settle(
        &mut self,
        order: Order,
        has_succeeded: bool,
        is_durable: bool,
    ) -> Option<Vec<u8>> {
        let (_, data) = self.sent.remove(self.sent.iter().position(|it| it.0 == order)?);
        // A discard may have left the sectors as they were.
        if has_succeeded && order.command != command::TRIM {
            self.each(order, &data, |versions, sum| {
                versions.retain(|_| !is_durable);
                mark(versions, Age::Current, Age::Replaced);
                add(versions, sum);
            });
        }
        has_succeeded.then_some(data)
    }

    pub(super) fn begin_flush(&mut self) {
        self.sectors.iter_mut().for_each(|versions| mark(versions, Age::Replaced, Age::Flushing));
    }

    pub(super) fn end_flush(&mut self) {
        self.sectors.iter_mut().for_each(|versions| versions.retain(|it| it.1 != Age::Flushing));
        self.is_crowded = false;
    }

    /// Whether the range can hold `found` with no other writer.
    pub(super) fn accepts(&self, found: &[u8]) -> bool {
        self.sectors.iter().zip(found.chunks(SECTOR)).all(|(versions, sector)| {
            let sum = checksum(sector);
            versions.is_empty() || versions.iter().any(|it| it.0 == sum)
        })
    }

    /// Notes that the range holds `found` and will go on to, as no replay is to change it.
    pub(super) fn confirm(&mut self, order: Order, found: &[u8]) {
        self.each(order, found, add);
    }
}

fn add(versions: &mut Vec<(u64, Age)>, sum: u64) {
    versions.retain(|it| it.0 != sum);
    versions.push((sum, Age::Current));
}

fn mark(versions: &mut [(u64, Age)], from: Age, to: Age) {
    versions.iter_mut().filter(|it| it.1 == from).for_each(|it| it.1 = to);
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEAT: Order = Order { command: command::WRITE, flags: 0, offset: 4096, len: 1024 };

    fn write(lease: &mut Lease, byte: u8, has_succeeded: bool) {
        lease.begin(BEAT, &[byte; 1024]);
        lease.settle(BEAT, has_succeeded, false);
    }

    fn accepted(lease: &Lease) -> Vec<u8> {
        (0..9).filter(|&byte| lease.accepts(&[byte; 1024])).collect()
    }

    #[test]
    fn it_accepts_the_last_flushed_write_and_all_later_ones_whatever_their_fate() {
        let mut lease = Lease::new(BEAT.range());
        lease.observe(BEAT, &[1; 1024]);
        write(&mut lease, 2, true);
        write(&mut lease, 3, true);
        assert_eq!(accepted(&lease), [1, 2, 3]);
        lease.begin_flush();
        write(&mut lease, 4, true);
        lease.end_flush();
        write(&mut lease, 5, false);
        assert_eq!(accepted(&lease), [3, 4, 5]);
        assert!(lease.accepts(&[[5; 512], [4; 512]].concat()), "a torn write is ours");

        lease.observe(BEAT, &[8; 1024]);
        assert_eq!(accepted(&lease), [3, 4, 5], "another writer's block stays foreign");
    }
}
