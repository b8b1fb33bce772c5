//! The public API of an open array.

mod device;
mod direct;
mod options;
mod scrub;
mod session;
pub(crate) mod status;
pub(crate) mod tasks;

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, io};

use bdev::Opening;
use executor::{Core, Executor, PollMode};
use futures_lite::future::block_on;
use parking_lot::Mutex;

pub use direct::DirectMapping;
pub use options::ArrayOptions;
pub use scrub::Trust;
pub use session::Session;

use crate::geometry::{Mask, ROW_BYTES, bit};
use crate::shared::{Addition, ListedMember, MemberRole, Shared, State};
use crate::stripe::member_io::MemberChannels;
use crate::{Error, Level, Member, Quorum, Status};
use status::state_of;

/// How long a close waits for members. The next start recovers whatever is left undone.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The thread that runs an array's [manager](crate::manager). Dropping it closes the array.
struct ManagerThread {
    shared: Arc<Shared>,
    has_ended: Mutex<mpsc::Receiver<()>>,
    _thread: Core,
}

impl Drop for ManagerThread {
    fn drop(&mut self) {
        self.shared.close();
        let has_ended = self.has_ended.get_mut();
        let _ = has_ended.recv_timeout(CLOSE_TIMEOUT);
    }
}

/// An open array, with a thread of its own for superblocks, rebuilds and scrubs. It is closed
/// once it and its channels are dropped.
///
/// The methods that change the array block until the change is on the members, so they are not for
/// a thread that polls one of the array's channels.
pub struct Array {
    pub(crate) shared: Arc<Shared>,
    pub(crate) manager: Arc<dyn Send + Sync>,
}

impl Array {
    /// Options for an array of this level.
    pub fn options(level: Level) -> ArrayOptions {
        ArrayOptions::new(level)
    }

    /// The random id that the array was given when it was created.
    pub fn id(&self) -> u128 {
        self.shared.state().table.array
    }

    /// Whether the array was created when it was opened.
    pub fn was_created(&self) -> bool {
        self.shared.state().is_new
    }

    /// Closes the array and zeroes its superblocks and logs, so that its data is lost. The members
    /// of an array that was never written are blank again.
    pub fn erase(self) -> Result<(), Error> {
        let (shared, mut executor) = (self.shared.clone(), Executor::new(PollMode::Adaptive)?);
        drop(self);
        let state = shared.state();
        state.leasing.iter().for_each(|leasing| leasing.forget(&state.table));
        drop(state);
        let local = executor.local().clone();
        executor.block_on(async move {
            let waker = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
            let (mut channels, view) = (
                MemberChannels::new(&Opening::new(&local, &waker, 1)),
                shared.state().view.clone(),
            );
            for device in view.devices.iter().flatten() {
                channels.set(0, Some(device));
                channels.zero(0, 0, shared.geometry.data_start);
                let member = device.name.clone();
                channels.finish().await.map_err(|cause| Error::Member {
                    action: "erase",
                    member,
                    cause,
                })?;
            }
            Ok(())
        })
    }

    /// Whether the members that are in sync and in reach hold all the array's data, so that it
    /// could be closed now and [resumed](ArrayOptions::resume).
    pub fn can_resume(&self) -> bool {
        let view = self.shared.state().view.clone();
        let in_reach = view.serving().filter(|(_, device)| device.io().is_reachable());
        let in_reach: Mask = in_reach.map(|(slot, _)| bit(slot)).sum();
        !view.is_cut_off && self.shared.geometry.survives_on(view.readable & in_reach)
    }

    /// Says that the upgrade in which the array was [resumed](ArrayOptions::resume) can no longer
    /// fail. This waits for no I/O.
    pub fn end_upgrade(&self) {
        *self.shared.upgrade_deadline.lock() = None;
    }

    /// The array's health, members and background work. This waits for no I/O.
    pub fn status(&self) -> Status {
        Status::of(&self.shared)
    }

    /// Takes a member out of service until it is [added](Self::add) again, also across restarts.
    /// A spare takes its place, if there is one.
    pub fn fail(&self, member: &str) -> Result<(), Error> {
        self.start_failing(member)?;
        block_on(self.shared.commit())
    }

    pub(crate) fn start_failing(&self, name: &str) -> Result<(), Error> {
        let (mut state, member) = (self.shared.state(), name.to_owned());
        match find(&state, name)?.clone() {
            ListedMember { role: MemberRole::Failed(_), .. } => Ok(()),
            ListedMember { role: MemberRole::Serving(slot), .. }
                if state.table.in_sync() & bit(slot) != 0
                    && state.table.quorum == Some(state.table.in_sync().count_ones() as usize) =>
            {
                Err(Error::InQuorum { member })
            }
            ListedMember {
                role: MemberRole::Serving(_) | MemberRole::Away(_),
                device: Some(device),
                ..
            } => {
                let is_out = self.shared.take_out(&mut state, &device, "it was failed on request");
                if is_out { Ok(()) } else { Err(Error::Indispensable { member }) }
            }
            listed => Err(Error::NotInService { member, state: state_of(&listed, &state.table) }),
        }
    }

    /// Takes a former member back, which then copies only what has changed. Any other device must
    /// be blank, or is wiped if `force` allows it; it replaces a member that is out, or else waits
    /// as a spare. The rebuild goes on after this returns.
    pub fn add(&self, member: Member, force: bool) -> Result<(), Error> {
        self.start_adding(member, force).recv().map_err(io::Error::other)?
    }

    pub(crate) fn start_adding(
        &self,
        member: Member,
        force: bool,
    ) -> mpsc::Receiver<Result<(), Error>> {
        let ((reply, answer), mut state) = (mpsc::channel(), self.shared.state());
        state.additions.push_back(Addition { member, force, reply });
        state.manager.wake_by_ref();
        answer
    }

    /// Removes a device that is not in service from the array's list, and closes it.
    pub fn remove(&self, member: &str) -> Result<(), Error> {
        self.detach(member)?;
        self.shared.state().member_list.retain(|listed| listed.name != member);
        Ok(())
    }

    /// Closes a device that is not in service, and lists it as missing.
    pub fn detach(&self, member: &str) -> Result<(), Error> {
        let mut state = self.shared.state();
        if matches!(find(&state, member)?.role, MemberRole::Serving(_)) {
            return Err(Error::InService { member: member.into() });
        }
        for listed in state.member_list.iter_mut().filter(|listed| listed.name == member) {
            (listed.role, listed.device) = (MemberRole::Missing, None);
            listed.note = "its bdev was closed".into();
        }
        state.departures += 1;
        state.manager.wake_by_ref();
        Ok(())
    }

    /// Changes the [`rebuild_rate`](ArrayOptions::rebuild_rate).
    pub fn set_rebuild_rate(&self, bytes: u64) {
        let mut state = self.shared.state();
        state.rate = bytes.max(ROW_BYTES);
        state.manager.wake_by_ref();
    }

    /// Changes the quorum of an array that was opened with one. Replicas that are away keep the old
    /// quorum, so after it is lowered they must not be started by themselves.
    pub fn set_quorum(&self, quorum: Quorum) -> Result<(), Error> {
        let (geometry, mut state) = (&self.shared.geometry, self.shared.state());
        quorum.check(geometry.level, geometry.members(), self.shared.atomic_sectors)?;
        let Some(before) = state.view.quorum else {
            return Err(Error::Quorum("it has none; open it again with one".into()));
        };
        if before != quorum {
            (state.table.quorum, state.quorum_timing) = (Some(quorum.members), quorum);
            self.shared.change(&mut state);
        }
        Ok(())
    }

    /// Blocking reads and writes, for the calling thread.
    pub fn session(&self) -> io::Result<Session> {
        Session::new(self)
    }

    /// Maps all of a linear or RAID 0 array of [`Pmem`](crate::Pmem) members as one range.
    pub fn map(&self) -> Result<DirectMapping, Error> {
        DirectMapping::new(self)
    }
}

fn find<'a>(state: &'a State, name: &str) -> Result<&'a ListedMember, Error> {
    state.member_list.iter().find(|listed| listed.name == name).ok_or_else(|| {
        let names: Vec<_> =
            state.member_list.iter().map(|listed| format!("{:?}", listed.name)).collect();
        Error::NoSuchMember { member: name.into(), members: names.join(", ") }
    })
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("name", &self.shared.name).finish_non_exhaustive()
    }
}
