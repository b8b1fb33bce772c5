//! All that changes about an array, under one lock that is off the data path.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::task::Waker;

use bdev::IoError;

use super::{ChannelHandle, Orphan, RowId, View};
use crate::format::regions::Regions;
use crate::format::table::Table;
use crate::geometry::{Mask, bit, each};
use crate::manager::Leasing;
use crate::member::Device;
use crate::{Error, Member, Progress, Quorum};

/// The role that a device has in the array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemberRole {
    Serving(usize),
    /// The device has left this slot, and is about to be taken back.
    Returning(usize),
    /// The device is taken back once it works again, and if it is a replica, once it has caught up.
    Away(Option<usize>),
    Failed(Option<usize>),
    /// The device takes any slot that becomes free, once it is known to be blank.
    Spare {
        is_checked: bool,
    },
    Missing,
    /// Another device has taken this device's slot.
    Replaced,
    Foreign,
}

impl MemberRole {
    /// Whether the device stays out until the operator does something.
    pub(crate) fn has_left(self) -> bool {
        matches!(self, Self::Failed(_) | Self::Replaced | Self::Foreign)
    }

    pub(crate) fn slot(self) -> Option<usize> {
        match self {
            Self::Serving(slot) | Self::Returning(slot) => Some(slot),
            Self::Failed(slot) | Self::Away(slot) => slot,
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ListedMember {
    pub(crate) name: String,
    pub(crate) device: Option<Arc<Device>>,
    pub(crate) role: MemberRole,
    /// The reason for the role, or an empty string.
    pub(crate) note: String,
}

impl ListedMember {
    pub(crate) fn is(&self, device: &Arc<Device>) -> bool {
        self.device.as_ref().is_some_and(|own| Arc::ptr_eq(own, device))
    }
}

/// A request to the manager to add a device.
#[derive(Debug)]
pub(crate) struct Addition {
    pub(crate) member: Member,
    pub(crate) force: bool,
    pub(crate) reply: mpsc::Sender<Result<(), Error>>,
}

#[derive(Debug)]
pub(crate) struct State {
    /// What the next commit will write.
    pub(crate) table: Table,
    pub(crate) member_list: Vec<ListedMember>,
    pub(crate) view: Arc<View>,
    /// The ticket of the last commit that was requested. An array writes nothing until the first
    /// request, so that a member may come and go meanwhile.
    pub(crate) requested: u64,
    /// The last ticket that a commit has covered.
    pub(crate) written: u64,
    /// The ticket of the last change of membership. Writes wait until a commit has covered it.
    pub(crate) barrier: u64,
    /// The changed regions of the last commit.
    pub(crate) changed: Regions,
    pub(crate) stopped: Option<String>,
    /// The transient error that keeps a commit from finishing.
    pub(crate) commit_stall: Option<IoError>,
    /// The transient error that keeps an orphan from being finished.
    pub(crate) orphan_stall: Option<IoError>,
    /// The error that every flush gets, once a member that cannot be spared has lost writes.
    pub(crate) flush_failure: Option<IoError>,
    /// Whether the lost writes were the last run's. Then only one flush fails, as it does on a
    /// member.
    pub(crate) is_loss_inherited: bool,
    /// Whether another host may have taken an array without a quorum over. Nothing is committed,
    /// and so nothing is written, until the member that said so has been examined.
    pub(crate) is_contested: bool,
    pub(crate) leasing: Option<Leasing>,
    /// The members that cannot have lost their caches since the last run.
    pub(crate) kept_cache: Mask,
    pub(crate) cache_epoch: u64,
    /// The lag and the timeout of the quorum. Its count is not used: the table has that.
    pub(crate) quorum_timing: Quorum,
    /// Whether the last current replica is out of reach. Nothing is written meanwhile.
    pub(crate) is_cut_off: bool,
    /// The slots whose mirrors have served in this run, so that their own logs tell nothing new.
    pub(crate) served_this_run: Mask,
    /// The slots of the replicas that are in the last steps of catching up. No resync runs
    /// meanwhile.
    pub(crate) rejoining: Mask,
    /// Counts the replicas that are no longer expected back, each of which may free a slot.
    pub(crate) departures: u64,
    pub(crate) closing: bool,
    /// Whether commits go on with the last run's numbers, since another host may start the next
    /// run.
    pub(crate) continues_run: bool,
    /// Whether the array was created when it was opened.
    pub(crate) is_new: bool,
    pub(crate) orphans: VecDeque<Orphan>,
    pub(crate) additions: VecDeque<Addition>,
    /// The limit for a resync, in bytes a second on each member.
    pub(crate) rate: u64,
    /// The progress of the resync, with the barrier under which it began.
    pub(crate) progress: Option<(u64, Progress)>,
    pub(crate) rebuilt: u64,
    pub(crate) manager: Waker,
    pub(crate) handles: Vec<Arc<ChannelHandle>>,
    /// The local and remote accesses of channels that are gone.
    pub(crate) past_accesses: [u64; 2],
}

impl State {
    pub(crate) fn new(
        table: Table,
        member_list: Vec<ListedMember>,
        rate: u64,
        manager: Waker,
    ) -> Self {
        let mut state = Self {
            view: Arc::new(View::empty(&table.changed)),
            changed: table.changed.clone(),
            table,
            member_list,
            requested: 0,
            written: 0,
            barrier: 1,
            stopped: None,
            commit_stall: None,
            orphan_stall: None,
            flush_failure: None,
            is_loss_inherited: false,
            is_contested: false,
            leasing: None,
            kept_cache: 0,
            cache_epoch: 0,
            quorum_timing: Quorum::new(1),
            is_cut_off: false,
            served_this_run: 0,
            rejoining: 0,
            departures: 0,
            closing: false,
            continues_run: false,
            is_new: false,
            orphans: VecDeque::new(),
            additions: VecDeque::new(),
            rate,
            progress: None,
            rebuilt: 0,
            manager,
            handles: Vec::new(),
            past_accesses: [0; 2],
        };
        state.view = Arc::new(state.new_view());
        state
    }

    /// Requests a commit of the table, and returns its ticket.
    pub(crate) fn request_commit(&mut self) -> u64 {
        self.requested += 1;
        self.manager.wake_by_ref();
        self.requested
    }

    /// Marks `rows` as changed and requests a commit, unless they are marked already.
    pub(super) fn mark(&mut self, rows: &[RowId]) {
        let changed = &mut self.table.changed;
        if rows.iter().fold(false, |changed_any, id| changed.mark(id.row..id.row + 1) | changed_any)
        {
            self.request_commit();
        }
    }

    /// Why requests that have to wait for the manager would wait without limit.
    pub(crate) fn stall(&self) -> Option<IoError> {
        self.commit_stall.or(self.orphan_stall)
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.table.in_sync() == self.table.geometry.all()
    }

    /// Whether writes can be acknowledged.
    pub(crate) fn has_quorum(&self) -> bool {
        let in_sync = self.table.in_sync().count_ones() as usize;
        !self.is_cut_off && self.table.quorum.is_none_or(|quorum| in_sync >= quorum)
    }

    /// Whether enough replicas are in reach that those which lag can make up a quorum.
    pub(crate) fn has_quorum_in_reach(&self) -> bool {
        let is_in_reach = |listed: &&ListedMember| {
            !listed.role.has_left()
                && listed.device.as_ref().is_some_and(|device| device.bdev.is_reachable())
        };
        let in_reach = self.member_list.iter().filter(is_in_reach).count();
        !self.is_cut_off && self.table.quorum.is_none_or(|quorum| in_reach >= quorum)
    }

    pub(crate) fn role_of(&self, device: &Arc<Device>) -> Option<MemberRole> {
        self.member_list.iter().find(|listed| listed.is(device)).map(|listed| listed.role)
    }

    pub(super) fn new_view(&self) -> View {
        let mut devices = vec![None; self.table.slots.len()];
        for listed in &self.member_list {
            if let MemberRole::Serving(member) = listed.role {
                devices[member].clone_from(&listed.device);
            }
        }
        let is_direct = |device: &Arc<Device>| device.media.as_ref().is_some_and(|m| m.is_direct);
        let is_local = |&member: &usize| devices[member].as_ref().is_some_and(|d| !d.is_remote);
        View {
            local: each(self.table.in_service()).filter(is_local).map(bit).sum(),
            quorum: self.table.quorum.map(|members| Quorum { members, ..self.quorum_timing }),
            has_quorum: self.has_quorum(),
            is_cut_off: self.is_cut_off,
            version: self.view.version + 1,
            barrier: self.barrier,
            readable: self.table.in_sync(),
            writable: self.table.in_service(),
            is_direct: self.table.quorum.is_none() && devices.iter().flatten().all(is_direct),
            has_extended_log: self.table.has_extended_log,
            is_unwritten: self.requested == 0,
            is_committed: self.written >= self.barrier,
            is_stopped: self.stopped.is_some(),
            stall: self.stall(),
            flush_failure: self.flush_failure,
            synced: self.table.synced,
            changed: self.changed.clone(),
            devices,
        }
    }
}
