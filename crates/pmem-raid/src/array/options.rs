//! How to open an array.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use executor::{Core, PollMode};

use super::tasks::TaskCallback;
use super::{Array, ManagerThread};
use crate::geometry::ROW_BYTES;
use crate::{Error, Level, Member, Quorum, manager};

const DEFAULT_RATE: u64 = 256 << 20;

/// How to assemble or create an [`Array`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ArrayOptions {
    pub(crate) level: Level,
    pub(crate) name: String,
    pub(crate) stripe: Option<u64>,
    pub(crate) atomic_sectors: bool,
    pub(crate) rebuild_rate: u64,
    pub(crate) force: bool,
    pub(crate) existing: bool,
    pub(crate) id: Option<u128>,
    pub(crate) spares: Vec<Member>,
    pub(crate) quorum: Option<Quorum>,
    pub(crate) last_primary: Option<PathBuf>,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) adopt: bool,
    pub(crate) resumes: bool,
    pub(crate) has_delisted: bool,
    pub(crate) on_task: Option<TaskCallback>,
}

impl ArrayOptions {
    pub(super) fn new(level: Level) -> Self {
        Self {
            level,
            name: level.to_string(),
            stripe: None,
            atomic_sectors: false,
            rebuild_rate: DEFAULT_RATE,
            force: false,
            existing: false,
            id: None,
            spares: Vec::new(),
            quorum: None,
            last_primary: None,
            state_dir: None,
            adopt: false,
            resumes: false,
            has_delisted: false,
            on_task: None,
        }
    }

    /// The array's name in the log.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The bytes that go to one member before the next: a power of two from 4 KiB to 2 MiB.
    /// The default is what an existing array has, and 64 KiB for a new one.
    pub fn stripe(self, bytes: u64) -> Self {
        Self { stripe: Some(bytes), ..self }
    }

    /// Makes a crash leave each block wholly old or wholly new, by logging all data first.
    pub fn atomic_sectors(self, atomic_sectors: bool) -> Self {
        Self { atomic_sectors, ..self }
    }

    /// The most bytes a second that a rebuild or a scrub does on each member: 256 MiB by default,
    /// and at least 4 KiB.
    pub fn rebuild_rate(self, bytes: u64) -> Self {
        Self { rebuild_rate: bytes.max(ROW_BYTES), ..self }
    }

    /// Destroys what the members hold, unless that is an array that can be assembled as asked. This
    /// has no effect with [`existing`](Self::existing).
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Says that the array exists, so that none is ever created. A member that holds something
    /// else is then left out, where it is otherwise an error.
    pub fn existing(self, existing: bool) -> Self {
        Self { existing, ..self }
    }

    /// Says that the array is [`existing`](Self::existing), and has this [id](Array::id). Members
    /// of any other array are left out, however many they are.
    pub fn id(self, id: u128) -> Self {
        Self { id: Some(id), ..self }
    }

    /// A blank device that takes the place of the first member to fail or be missing.
    pub fn spare(mut self, spare: Member) -> Self {
        self.spares.push(spare);
        self
    }

    /// Makes the members of a RAID 1 replicas, for good. The default is what the array has.
    pub fn quorum(self, quorum: Quorum) -> Self {
        Self { quorum: Some(quorum), ..self }
    }

    /// The file in which this host records that its local replicas are current. It matters for a
    /// quorum of half the replicas or fewer: with the file, the array starts without the remote
    /// replicas.
    pub fn last_primary_file(self, path: impl Into<PathBuf>) -> Self {
        Self { last_primary: Some(path.into()), ..self }
    }

    /// The folder in which this host records the array's latest commit. With a folder, an older
    /// member is never served, and each member has a [`lease`] that keeps out other hosts.
    pub fn state_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(folder.into()), ..self }
    }

    /// Accepts older members if there are too few current ones, and another array if no member has
    /// the [`id`](Self::id).
    pub fn adopt(self, adopt: bool) -> Self {
        Self { adopt, ..self }
    }

    /// Says that this host was running the array until a moment ago, as in an upgrade. Replicas
    /// then go on with any members that the [state directory](Self::state_dir) shows to be current.
    /// Until [`Array::end_upgrade`], or for ten minutes, the array stores nothing that an earlier
    /// release refuses, so with parity a discard costs as much as a write.
    pub fn resume(self, resumes: bool) -> Self {
        Self { resumes, ..self }
    }

    /// Says that a device which the array was given last time is not given now. The array then
    /// refuses to start without a member that is in service, unless that member is
    /// [excluded](Member::excluded).
    pub fn delisted(self, has_delisted: bool) -> Self {
        Self { has_delisted, ..self }
    }

    /// Has `callback` called whenever the array has a new [task](Array::tasks), also one that it
    /// finds as it opens. It is called on the array's thread, so it must not block, and it is dropped
    /// when the array closes.
    pub fn on_task(self, callback: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_task: Some(TaskCallback(Arc::new(callback))), ..self }
    }

    /// Assembles the array that the members hold, in any order, and finishes what a crash left. If
    /// all members are blank, creates an array. A blank member among others is a spare.
    pub fn open(&self, members: impl IntoIterator<Item = Member>) -> Result<Array, Error> {
        let thread = Core::spawn("raid", None, PollMode::Adaptive)?;
        let options = self.clone().existing(self.existing || self.id.is_some());
        let members = members.into_iter().collect();
        let ((ready, opened), (ended, has_ended)) = (mpsc::channel(), mpsc::channel());
        thread.handle().send(move |local| {
            let manage =
                manager::manage(local.clone(), options, members, move |r| drop(ready.send(r)));
            local.spawn(async move {
                manage.await;
                drop(ended);
            });
        });
        let shared = opened.recv().map_err(std::io::Error::other)??;
        let manager =
            ManagerThread { shared: shared.clone(), has_ended: has_ended.into(), _thread: thread };
        Ok(Array { shared, manager: Arc::new(manager) })
    }
}
