//! The public face of an array.

mod direct;
mod options;
mod session;
pub(crate) mod status;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, Opening, checked};
use executor::{Core, Executor, PollMode};
use futures_lite::future::block_on;

pub use direct::DirectMapping;
pub use options::ArrayOptions;
pub use session::Session;

use crate::channel::ArrayChannel;
use crate::desk::ports::Ports;
use crate::format::table::{Scrub, ScrubMode};
use crate::geometry::{ROW_BYTES, bit, each};
use crate::keeper::check_redundant;
use crate::shared::{Addition, Listed, Shared, Standing, State};
use crate::{Error, Level, Member, Quorum, Status};
use status::state_of;

/// How long closing may wait for members. What it leaves undone, the next start does.
const PATIENCE: Duration = Duration::from_secs(10);

/// The thread that keeps an array. Dropping it closes the array.
struct Keeper {
    shared: Arc<Shared>,
    has_ended: Mutex<mpsc::Receiver<()>>,
    _thread: Core,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.shared.close();
        let has_ended = self.has_ended.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = has_ended.recv_timeout(PATIENCE);
    }
}

/// An open array, with a thread of its own for superblocks, rebuilds and scrubs. It is closed
/// once it and its channels are dropped.
///
/// The methods that change it block until the change is on the members, so they are not for a
/// thread that polls one of its channels.
pub struct Array {
    pub(crate) shared: Arc<Shared>,
    pub(crate) keeper: Arc<dyn Send + Sync>,
}

impl Array {
    /// Options for an array of this level.
    pub fn options(level: Level) -> ArrayOptions {
        ArrayOptions::new(level)
    }

    /// The random number that it was given at its creation.
    pub fn id(&self) -> u128 {
        self.shared.state().table.array
    }

    /// Whether opening it created it.
    pub fn was_created(&self) -> bool {
        self.shared.state().is_new
    }

    /// Closes it and zeroes its superblocks and logs, so that its data is lost. The members of one
    /// that was never written are blank again.
    pub fn erase(self) -> Result<(), Error> {
        let (shared, mut executor) = (self.shared.clone(), Executor::new(PollMode::Adaptive)?);
        drop(self);
        let local = executor.local().clone();
        executor.block_on(async move {
            let waker = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
            let (mut ports, view) =
                (Ports::new(&Opening::new(&local, &waker, 1)), shared.state().view.clone());
            for device in view.devices.iter().flatten() {
                ports.set(0, Some(device));
                ports.zero(0, 0, shared.geometry.payload(shared.geometry.lanes));
                let member = device.name.clone();
                ports.finish().await.map_err(|cause| Error::Member {
                    action: "erase",
                    member,
                    cause,
                })?;
            }
            Ok(())
        })
    }

    /// Its health, its members and what it is doing.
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
            Listed { standing: Standing::Failed(_), .. } => Ok(()),
            Listed { standing: Standing::Serving(slot), .. }
                if state.table.in_sync() & bit(slot) != 0
                    && state.table.quorum == Some(state.table.in_sync().count_ones() as usize) =>
            {
                Err(Error::InQuorum { member })
            }
            Listed {
                standing: Standing::Serving(_) | Standing::Away(_),
                device: Some(device),
                ..
            } => {
                let dismissed =
                    self.shared.dismiss(&mut state, &device, "it was failed on request");
                if dismissed { Ok(()) } else { Err(Error::Indispensable { member }) }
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
        state.keeper.wake_by_ref();
        answer
    }

    /// Forgets a device that is not in service, and lets go of it.
    pub fn remove(&self, member: &str) -> Result<(), Error> {
        let mut state = self.shared.state();
        if matches!(find(&state, member)?.standing, Standing::Serving(_)) {
            return Err(Error::InService { member: member.into() });
        }
        state.roster.retain(|listed| listed.name != member);
        state.departures += 1;
        state.keeper.wake_by_ref();
        Ok(())
    }

    /// Starts reading and comparing everything, in the background and across restarts. What
    /// cannot be read is written again. With `repair`, so is what disagrees: RAID 6 and three
    /// mirrors find out who is wrong; otherwise the data is believed, or the first mirror.
    pub fn scrub(&self, repair: bool) -> Result<(), Error> {
        self.start_scrubbing(repair)?;
        block_on(self.shared.commit())
    }

    pub(crate) fn start_scrubbing(&self, repair: bool) -> Result<(), Error> {
        check_redundant(self.shared.geometry.level, "scrub")?;
        let mut state = self.shared.state();
        if state.table.in_service() != self.shared.geometry.all() {
            return Err(Error::Degraded);
        }
        let mode = if repair { ScrubMode::Repair } else { ScrubMode::Check };
        if state.table.scrub.mode != mode {
            state.table.scrub = Scrub { mode, ..Scrub::default() };
            self.shared.change(&mut state);
        }
        Ok(())
    }

    /// Ends a scrub early, if one is running.
    pub fn stop_scrub(&self) -> Result<(), Error> {
        let mut state = self.shared.state();
        if !state.table.scrub.is_running() {
            return Ok(());
        }
        state.table.scrub.mode = ScrubMode::Ended;
        self.shared.change(&mut state);
        drop(state);
        block_on(self.shared.commit())
    }

    /// Changes the [`rebuild_rate`](ArrayOptions::rebuild_rate).
    pub fn set_rebuild_rate(&self, bytes: u64) {
        let mut state = self.shared.state();
        state.rate = bytes.max(ROW_BYTES);
        state.keeper.wake_by_ref();
    }

    /// Changes the quorum of an array that was opened with one. Replicas that are away keep the
    /// old one, so after lowering it, those must not be started by themselves.
    pub fn set_quorum(&self, quorum: Quorum) -> Result<(), Error> {
        let (geometry, mut state) = (&self.shared.geometry, self.shared.state());
        quorum.check(geometry.level, geometry.members(), self.shared.atomic_sectors)?;
        let Some(before) = state.view.quorum else {
            return Err(Error::Quorum("it has none; open it again with one".into()));
        };
        if before != quorum {
            (state.table.quorum, state.patience) = (Some(quorum.members), quorum);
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

fn find<'a>(state: &'a State, name: &str) -> Result<&'a Listed, Error> {
    state.roster.iter().find(|listed| listed.name == name).ok_or_else(|| {
        let names: Vec<_> =
            state.roster.iter().map(|listed| format!("{:?}", listed.name)).collect();
        Error::NoSuchMember { member: name.into(), members: names.join(", ") }
    })
}

impl Bdev for Array {
    fn info(&self) -> Info {
        self.shared.info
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

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let channel = ArrayChannel::new(&self.shared, self.keeper.clone(), opening)?;
        Ok(checked(self.shared.info, opening, channel))
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("name", &self.shared.name).finish_non_exhaustive()
    }
}
