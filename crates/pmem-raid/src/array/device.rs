//! The [`Bdev`] implementation of an array, which combines what its members report.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bdev::{Bdev, Channel, Info, Opening, checked};

use super::Array;
use crate::channel::ArrayChannel;
use crate::geometry::each;
use crate::member::Device;

impl Array {
    /// The members in service, each with its slot.
    fn serving(&self) -> Vec<(usize, Arc<Device>)> {
        let view = self.shared.state().view.clone();
        view.serving().map(|(slot, device)| (slot, device.clone())).collect()
    }

    /// The members in service, each with the bytes of it that hold or protect `range`.
    fn shares(&self, range: Range<u64>) -> impl Iterator<Item = (Arc<Device>, Range<u64>)> {
        let share = move |(slot, device)| (device, self.shared.geometry.cover(slot, range.clone()));
        self.serving().into_iter().map(share).filter(|(_, share)| !share.is_empty())
    }
}

impl Bdev for Array {
    fn info(&self) -> Info {
        self.shared.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let channel = ArrayChannel::new(&self.shared, self.manager.clone(), opening)?;
        Ok(checked(self.shared.info, opening, channel))
    }

    fn is_near(&self, node: u32) -> bool {
        let view = self.shared.state().view.clone();
        let mut nodes =
            each(view.readable).filter_map(|m| view.devices[m].as_ref()?.node).peekable();
        nodes.peek().is_none() || nodes.any(|own| own == node)
    }

    fn is_remote(&self) -> bool {
        let view = self.shared.state().view.clone();
        !self.shared.geometry.survives_on(view.readable & view.local)
    }

    fn unmaps_zeroes(&self) -> bool {
        match self.shared.guards_writes() {
            true => self.shared.passes_discards,
            false => self.serving().iter().all(|(_, device)| device.bdev.unmaps_zeroes()),
        }
    }

    fn is_exclusive(&self) -> bool {
        self.serving().iter().all(|(_, device)| device.io().is_exclusive())
    }

    /// Writes spread over all members, so the one with the least space sets the limit.
    fn free_space(&self) -> Option<u64> {
        let geometry = &self.shared.geometry;
        let free: Vec<_> =
            self.serving().iter().filter_map(|(_, it)| it.bdev.free_space()).collect();
        let data_members = (geometry.groups().len() * geometry.needed()) as u64;
        let least = free.iter().map(|&own| {
            // Members with equal figures most likely share one filesystem.
            own / free.iter().filter(|&&other| other == own).count() as u64
        });
        least.min().map(|each| each.saturating_mul(data_members))
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        let logs = 0..self.shared.geometry.data_start;
        self.shares(range).try_for_each(|(device, share)| {
            device.bdev.reserve(logs.clone()).and_then(|()| device.bdev.reserve(share))
        })
    }

    fn has_failed_flush(&self) -> bool {
        self.shared.state().flush_failure.is_some()
    }

    fn clear_flush_failure(&self) {
        // A member may forget a loss that no flush has reported. No transaction that began before
        // or during that may be retired without a replay.
        self.shared.note_lost_cache();
        self.serving().iter().for_each(|(_, device)| device.bdev.clear_flush_failure());
        self.shared.note_lost_cache();
        let mut state = self.shared.state();
        if state.flush_failure.take().is_some() {
            self.shared.publish(&mut state);
        }
    }

    /// A takeover that gives up later writes changes the id, so running guests see another disk.
    fn disk_id(&self) -> Option<u64> {
        let takeovers = self.shared.state().table.commit / crate::manager::TAKEOVER_JUMP;
        u64::try_from(self.id() >> u64::BITS).ok().map(|id| id ^ takeovers)
    }

    fn cache_epoch(&self) -> u64 {
        self.shared.state().cache_epoch
    }
}
