//! The two traits that every device implements.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;
use std::{fmt, io};

use executor::Local;
use guest_mem::Shared;

use crate::{Extent, Info, Request, WriteClaim};

/// A block device, shared between cores.
pub trait Bdev: Send + Sync + fmt::Debug {
    /// The device's size and limits. The size may grow, and nothing else changes.
    fn info(&self) -> Info;

    /// Opens a channel for the calling thread.
    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>>;

    /// For a layer, the device directly under it. That one answers by default where the storage is,
    /// whether that is in reach, and who may write it.
    fn base(&self) -> Option<&dyn Bdev> {
        None
    }

    /// Where a layer's first byte is in its [`base`](Self::base), if the rest follow in order. The
    /// methods that take a range then pass it on by default.
    fn offset_in_base(&self) -> Option<u64> {
        None
    }

    /// Grows this device if it follows the size of its base or file, and that has grown.
    /// This may block, so never call it on a polling core.
    fn refresh(&self) -> io::Result<()> {
        Ok(())
    }

    /// What lies at `offset`, and for at least how long. Never blocks: a device that would have to
    /// ask its storage calls everything allocated.
    fn extent(&self, offset: u64) -> Extent {
        Extent::allocated(self.info().size().saturating_sub(offset))
    }

    /// The device's bytes, if it is plain memory that cannot fail. A layer may read them in place
    /// of making requests, to save a copy.
    #[doc(hidden)]
    fn memory(&self) -> Option<Shared<AtomicU64>> {
        None
    }

    /// For an encrypted device, the same range as it is stored. What was never written reads as
    /// noise through a cipher, so only this tells whether the device is blank.
    #[doc(hidden)]
    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        None
    }

    /// If the device's storage passes between processes as guests migrate, asks for it and keeps it
    /// here. Reads may be stale until the claim is granted, and changes wait. Never blocks. A layer
    /// that caches is not to be put on such storage.
    fn claim_writing(&self) -> Option<WriteClaim> {
        self.base()?.claim_writing()
    }

    /// Whether cores on this NUMA node are as near to the device's data as any.
    #[doc(hidden)]
    fn is_near(&self, node: u32) -> bool {
        self.base().is_none_or(|base| base.is_near(node))
    }

    /// Whether the device's data is on another host, or behind another process. Only then does a
    /// mirror ask whether it is reachable and whether it has reconnected.
    fn is_remote(&self) -> bool {
        self.base().is_some_and(Bdev::is_remote)
    }

    /// Whether the device is connected to its storage. Never blocks. While it is not, requests wait
    /// for a limited time and then fail, and the device keeps trying by itself. A device that has
    /// never been connected may claim a single block, and grow when it learns better.
    fn is_reachable(&self) -> bool {
        self.base().is_none_or(Bdev::is_reachable)
    }

    /// How many times the device has connected to its storage. After this has risen, another disk
    /// may be there, or the same without its cache. Never blocks.
    fn reconnect_generation(&self) -> u64 {
        self.base().map_or(0, Bdev::reconnect_generation)
    }

    /// Says that the user has given up the changes to `range` that were not flushed, as a mirror
    /// does when it drops a member. A device that is disconnected then does not send them again
    /// on its return, by when the storage may have another owner.
    fn forget_unflushed(&self, range: Range<u64>) {
        if let Some((base, range)) = in_base(self, range) {
            base.forget_unflushed(range);
        }
    }

    /// Whether other hosts cannot write the device's storage, by a lock or because it is local.
    /// That is not so for a server's disk or a block device.
    fn is_exclusive(&self) -> bool {
        self.base().map_or(!self.is_remote(), Bdev::is_exclusive)
    }

    /// Writes out and forgets what this host has cached of `range`, so that other hosts see its
    /// writes there and it sees theirs. It may block.
    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        in_base(self, range).map_or(Ok(()), |(base, range)| base.drop_cache(range))
    }

    /// Names a few blocks that every writer of the storage changes when it takes over. A device
    /// that reconnects reads them first. If they hold what it has neither read nor written there,
    /// it sends nothing more, and fails every request with [`IoError::Fenced`](crate::IoError).
    /// Users of different parts of one device each name their own blocks.
    fn set_lease_range(&self, range: Range<u64>) {
        if let Some((base, range)) = in_base(self, range) {
            base.set_lease_range(range);
        }
    }

    /// Gives up the [lease ranges](Self::set_lease_range) that start `within` these bytes. A
    /// fenced device is usable again once all its users have done so, since each must learn of it.
    fn clear_lease_ranges(&self, within: Range<u64>) {
        if let Some((base, within)) = in_base(self, within) {
            base.clear_lease_ranges(within);
        }
    }

    /// Whether a [`WriteZeroes`](crate::Op::WriteZeroes) that may unmap is done without writing
    /// the zeros. Only then can it stand in for a discard whose result must be known. It may block.
    fn unmaps_zeroes(&self) -> bool {
        self.base().is_none_or(Bdev::unmaps_zeroes)
    }

    /// How many more bytes the device's storage can allocate, if it is sparse and that is known. It
    /// may block.
    fn free_space(&self) -> Option<u64> {
        self.base()?.free_space()
    }

    /// At most how many of the device's bytes its storage has yet to allocate, if that is known. It
    /// may block.
    fn unallocated(&self) -> Option<u64> {
        self.base()?.unallocated()
    }

    /// Allocates `range` without changing it, so that writes there find space until it is
    /// discarded. It succeeds where the storage is not sparse, or cannot be asked. It may block.
    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        in_base(self, range).map_or(Ok(()), |(base, range)| base.reserve(range))
    }

    /// Whether every flush fails until that is [cleared](Self::clear_flush_failure).
    fn has_failed_flush(&self) -> bool {
        self.base().is_some_and(Bdev::has_failed_flush)
    }

    /// Says that the user has dealt with the writes that a failed flush has lost, so that a device
    /// which fails every flush after such a one may let them succeed again. It may block.
    fn clear_flush_failure(&self) {
        if let Some(base) = self.base() {
            base.clear_flush_failure();
        }
    }

    /// Tells this disk from all others, if it has an identity. That lasts as long as its data: a
    /// RAM disk that is made anew has another. Never blocks.
    fn disk_id(&self) -> Option<u64> {
        self.base()?.disk_id()
    }

    /// Differs from the value that the last process saw if writes that it had not flushed may have
    /// been lost since. It does not change while the device is open. Never blocks.
    fn cache_epoch(&self) -> u64 {
        self.base().map_or(0, Bdev::cache_epoch)
    }

    /// Names the data that the device holds now, if it keeps track. A snapshot or a clone of that
    /// data has the same id, on any host, and the next change gives the device another. Never
    /// blocks.
    fn content_id(&self) -> Option<u64> {
        self.base()?.content_id()
    }
}

/// The base of a layer that keeps its bytes in order, and where `range` is in it.
fn in_base(layer: &(impl Bdev + ?Sized), range: Range<u64>) -> Option<(&dyn Bdev, Range<u64>)> {
    let (offset, size) = (layer.offset_in_base()?, layer.info().size());
    Some((layer.base()?, offset + range.start.min(size)..offset + range.end.min(size)))
}

/// One thread's queue of requests to a device. Dropping it waits for the host's I/O, if any is in
/// flight, and drops the requests that it holds.
pub trait Channel {
    /// Takes a request, without blocking. The caller keeps at most the channel's depth in flight.
    /// Requests that are in flight together take effect in any order.
    fn submit(&mut self, request: Request);

    /// Does a bounded amount of work, and appends finished requests to `done`.
    ///
    /// Call this after submitting, and after each wake-up: a channel that still holds requests
    /// wakes its waker when it can go on.
    fn poll(&mut self, done: &mut Vec<Request>);

    /// Says that the user is draining the channel, to drop it. From the next poll on, a request
    /// that waits for what may never come, such as free space, goes ahead or fails instead.
    /// A layer passes this on to its bases.
    fn hurry(&mut self) {}
}

/// Where a channel is opened, and for whom.
#[derive(Clone, Copy, Debug)]
pub struct Opening<'a> {
    local: &'a Local,
    waker: &'a Waker,
    depth: usize,
}

impl<'a> Opening<'a> {
    /// For a user on `local`, woken by `waker`, with at most `depth` requests in flight.
    pub fn new(local: &'a Local, waker: &'a Waker, depth: usize) -> Self {
        Self { local, waker, depth: depth.max(1) }
    }

    /// The executor of the channel's thread.
    pub fn local(&self) -> &'a Local {
        self.local
    }

    /// The waker that makes the channel's user poll it again.
    pub fn waker(&self) -> &'a Waker {
        self.waker
    }

    /// The most requests in flight. A channel sets aside room for them when it is opened.
    pub fn depth(&self) -> usize {
        self.depth
    }
}
