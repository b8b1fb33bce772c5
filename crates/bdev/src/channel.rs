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
    /// Its size and limits. The size may grow, and nothing else changes.
    fn info(&self) -> Info;

    /// Opens a channel for the calling thread.
    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>>;

    /// If it is a layer, the device directly under it, which then answers for where its storage is,
    /// whether that is in reach, and who may write it.
    fn base(&self) -> Option<&dyn Bdev> {
        None
    }

    /// Grows with what is directly under it, if that has grown and this device follows its size.
    /// It may block, so it is not for a polling core.
    fn refresh(&self) -> io::Result<()> {
        Ok(())
    }

    /// What lies at `offset`, and for at least how long. Never blocks: a device that would have to
    /// ask its storage calls everything allocated.
    fn extent(&self, offset: u64) -> Extent {
        Extent::allocated(self.info().size().saturating_sub(offset))
    }

    /// Its bytes, if it is plain memory that cannot fail. A layer may read them in place of making
    /// requests, to save a copy.
    #[doc(hidden)]
    fn memory(&self) -> Option<Shared<AtomicU64>> {
        None
    }

    /// If it is encrypted, the same range as it is stored. What was never written reads as noise
    /// through a cipher, so only this tells whether the device is blank.
    #[doc(hidden)]
    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        None
    }

    /// If its storage passes between processes as guests migrate, asks for it and keeps it here.
    /// Reads may be stale until the claim is granted, and changes wait. Never blocks. A layer that
    /// caches is not to be put on such storage.
    fn claim_writing(&self) -> Option<WriteClaim> {
        self.base()?.claim_writing()
    }

    /// Whether cores on this NUMA node are as near to its data as any.
    #[doc(hidden)]
    fn is_near(&self, node: u32) -> bool {
        self.base().is_none_or(|base| base.is_near(node))
    }

    /// Whether its data is on another host, or behind another process. Only then does a mirror ask
    /// the next two.
    fn is_remote(&self) -> bool {
        self.base().is_some_and(Bdev::is_remote)
    }

    /// Whether it is in touch with its storage. Never blocks. While it is not, requests wait for a
    /// limited time and then fail, and the device keeps trying by itself. One that has never been
    /// in touch may claim a single block, and grow when it learns better.
    fn is_reachable(&self) -> bool {
        self.base().is_none_or(Bdev::is_reachable)
    }

    /// How many times it has got in touch with its storage. After this has risen, another disk may
    /// be there, or the same without its cache. Never blocks.
    fn connections(&self) -> u64 {
        self.base().map_or(0, Bdev::connections)
    }

    /// Says that the user has given up the changes to `range` that were not flushed, as a mirror
    /// does when it drops a member. A device that is out of touch then does not send them again
    /// on its return, by when the storage may have another owner. A layer passes it on.
    fn forget_unflushed(&self, _range: Range<u64>) {}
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

    /// Has the channel polled again.
    pub fn waker(&self) -> &'a Waker {
        self.waker
    }

    /// The most requests in flight. A channel sets aside room for them when it is opened.
    pub fn depth(&self) -> usize {
        self.depth
    }
}
