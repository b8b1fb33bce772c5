//! An immutable snapshot of the state for the data path, and the rule by which writes wait for a
//! commit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker};

use bdev::IoError;

use super::{AGAIN, LOST, RowId, Shared};
use crate::Quorum;
use crate::format::regions::Regions;
use crate::geometry::{Mask, Place, bit};
use crate::member::Device;
use crate::pmem::media::Media;

#[derive(Debug)]
pub(crate) struct View {
    pub(super) version: u64,
    pub(crate) barrier: u64,
    /// The devices in service, by slot.
    pub(crate) devices: Vec<Option<Arc<Device>>>,
    pub(crate) readable: Mask,
    pub(crate) writable: Mask,
    /// The members in service that are on this host.
    pub(crate) local: Mask,
    pub(crate) quorum: Option<Quorum>,
    pub(crate) has_quorum: bool,
    pub(crate) is_cut_off: bool,
    /// Whether every device is a mapping that needs only a fence, and none is a replica.
    pub(crate) is_direct: bool,
    pub(crate) has_extended_log: bool,
    /// Whether nothing has been written since the array was opened.
    pub(crate) is_unwritten: bool,
    /// Whether the members' superblocks say who is in service.
    pub(crate) is_committed: bool,
    pub(crate) is_stopped: bool,
    pub(crate) stall: Option<IoError>,
    pub(super) flush_failure: Option<IoError>,
    pub(crate) synced: u64,
    pub(super) changed: Regions,
}

impl View {
    pub(super) fn empty(changed: &Regions) -> Self {
        Self {
            version: 0,
            barrier: 0,
            devices: Vec::new(),
            readable: 0,
            writable: 0,
            local: 0,
            quorum: None,
            has_quorum: false,
            is_cut_off: false,
            is_direct: false,
            has_extended_log: false,
            is_unwritten: true,
            is_committed: false,
            is_stopped: false,
            stall: None,
            flush_failure: None,
            synced: 0,
            changed: changed.clone(),
        }
    }

    /// The members in service, each with its slot.
    pub(crate) fn serving(&self) -> impl Iterator<Item = (usize, &Arc<Device>)> {
        self.devices.iter().enumerate().filter_map(|(slot, device)| Some((slot, device.as_ref()?)))
    }

    /// The mapping of a member in service, in a view that is direct.
    #[inline]
    pub(crate) fn media(&self, member: usize) -> &Media {
        let media = self.devices[member].as_ref().and_then(|device| device.media.as_deref());
        media.expect("a direct view has a mapping for each member in service")
    }
}

/// One channel, as other threads reach it.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct ChannelHandle {
    pub(super) waker: Waker,
    node: Option<u32>,
    /// The counts of local and remote NUMA accesses. Only the channel's thread writes them.
    accesses: [AtomicU64; 2],
}

impl ChannelHandle {
    pub(super) fn new(waker: &Waker, node: Option<u32>) -> Self {
        Self { waker: waker.clone(), node, accesses: Default::default() }
    }

    pub(crate) fn accesses(&self) -> [u64; 2] {
        self.accesses.each_ref().map(|count| count.load(Relaxed))
    }
}

/// One user's copy of the view.
#[derive(Clone)]
pub(crate) struct CachedView {
    pub(crate) shared: Arc<Shared>,
    pub(crate) view: Arc<View>,
    handle: Option<Arc<ChannelHandle>>,
    /// The members known to be on the user's NUMA node.
    pub(crate) near: Mask,
    /// The members known to be on other nodes.
    far: Mask,
}

impl CachedView {
    pub(crate) fn new(shared: &Arc<Shared>, handle: Option<&Arc<ChannelHandle>>) -> Self {
        let view = shared.state().view.clone();
        let mut cached =
            Self { shared: shared.clone(), view, handle: handle.cloned(), near: 0, far: 0 };
        cached.renew();
        cached
    }

    /// Takes the current view, and returns whether the cached one was out of date.
    #[inline]
    pub(crate) fn refresh(&mut self) -> bool {
        let stale = self.shared.version.load(SeqCst) != self.view.version;
        if stale {
            self.renew();
        }
        stale
    }

    #[cold]
    fn renew(&mut self) {
        let view = self.shared.state().view.clone();
        (self.view, self.near, self.far) = (view, 0, 0);
        let here = self.handle.as_ref().and_then(|handle| handle.node);
        for (member, device) in self.view.devices.iter().enumerate() {
            if let Some((here, there)) = here.zip(device.as_ref().and_then(|device| device.node)) {
                *(if here == there { &mut self.near } else { &mut self.far }) |= bit(member);
            }
        }
    }

    /// The member of `readable` to read `place` from: on this node if possible, or else on this
    /// host.
    pub(crate) fn source(&self, place: &Place, readable: Mask) -> Option<usize> {
        let geometry = &self.shared.geometry;
        let local = geometry.source(place, readable & self.view.local, self.near);
        local.or_else(|| geometry.source(place, readable, 0))
    }

    /// The error of a flush that is about to complete, if writes have been lost.
    #[inline]
    pub(crate) fn lost_writes(&mut self) -> Option<IoError> {
        self.refresh();
        self.view.flush_failure.and_then(|_| self.shared.report_loss())
    }

    /// Counts one access to each of `members`.
    #[inline]
    pub(crate) fn count(&self, members: Mask) {
        if let Some(handle) = self.handle.as_ref().filter(|_| self.near | self.far != 0) {
            for (count, members_there) in handle.accesses.iter().zip([self.near, self.far]) {
                count.store(
                    count.load(Relaxed) + u64::from((members & members_there).count_ones()),
                    Relaxed,
                );
            }
        }
    }

    /// Ready once a crash could hide nothing: the superblocks record every member that has left,
    /// and mark `rows` as changed unless the write has `reached` every member.
    ///
    /// Nothing is written in place, acknowledged or retired from the log before that. Replicas give
    /// [`AGAIN`] without a quorum, or if one that is in sync was not reached. Any array gives the
    /// transient error that keeps its superblocks from being written.
    #[inline]
    pub(crate) fn poll_settled(
        &mut self,
        rows: &[RowId],
        reached: Mask,
        waker: &Waker,
    ) -> Poll<Result<(), IoError>> {
        loop {
            self.refresh();
            let (view, all) = (&self.view, self.shared.geometry.all());
            if view.is_stopped {
                return Poll::Ready(Err(LOST));
            }
            let missed = view.readable != all && reached & view.writable != all;
            let rows = if missed { rows } else { &[] };
            if view.quorum.is_some() && (!view.has_quorum || view.readable & !reached != 0) {
                self.shared.state().mark(rows);
                return Poll::Ready(Err(AGAIN));
            }
            if view.is_committed && rows.iter().all(|id| view.changed.has(id.row)) {
                return Poll::Ready(Ok(()));
            }
            self.shared.waiters.add(waker);
            let mut state = self.shared.state();
            if state.view.version == view.version {
                state.mark(rows);
                if state.requested == 0 {
                    state.request_commit();
                }
                return state.commit_stall.map_or(Poll::Pending, |error| Err(error).into());
            }
        }
    }
}
