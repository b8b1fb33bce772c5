//! What a resource is given to start, change and describe itself with.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bdev::Bdev;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vhost_target::{Cores, Endpoint};

use super::device::SocketKeys;
use super::{Legacy, Running, Section, Survey, Use};
use crate::daemon::pins::Pins;
use crate::daemon::reporter::Reporter;
use crate::daemon::socket::Socket;
use crate::topology::host::Identity;
use crate::topology::{Id, Name, Problem, Topology};

/// A running resource, with what the daemon holds for it.
pub(crate) struct Instance {
    pub(crate) running: Box<dyn Running>,
    /// Shared with a change in progress, which can pass it to a successor.
    pub(crate) socket: Option<Arc<Socket>>,
    /// The file that it has locked, which may since have moved from its path.
    pub(crate) file: Option<Identity>,
}

impl Instance {
    pub(crate) fn downcast<T: Running>(&self) -> Option<&T> {
        (&*self.running as &dyn Any).downcast_ref()
    }
}

/// What a request lets a resource do to the host as it starts. The default allows nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Intent {
    /// It may create what it stands for, if that is missing.
    pub(crate) may_create: bool,
    /// It was declared before, on storage that outlives the daemon, so what it stands for should
    /// be there already.
    pub(crate) is_known: bool,
    /// It keeps state on bases that do not outlive the daemon.
    pub(crate) is_volatile: bool,
    /// `create` or `set` named it and gave `--force`, which no attached VM called for.
    pub(crate) force: bool,
    /// `--erase` named it: it may be made afresh over whatever its storage holds instead.
    pub(crate) erase: bool,
    /// It stands on something that may be made afresh, and so may be too where it finds nothing.
    pub(crate) is_on_erased: bool,
    /// `--adopt` named it: it may serve what its storage holds, though that is not what it had.
    pub(crate) adopt: bool,
    /// It was declared before with a base that it no longer has.
    pub(crate) has_dropped_base: bool,
    /// Its last start has failed, and no request is waiting for this one.
    pub(crate) is_retry: bool,
    /// It is remote, and what stands on it can do without it.
    pub(crate) is_optional: bool,
    /// A saved bdev has had its file, under this or another name or path.
    pub(crate) has_saved_file: bool,
    /// It is a file bdev that only arrays use.
    pub(crate) is_array_member: bool,
    /// It is a file bdev that only pools, arrays and ciphers use, which know their own data.
    pub(crate) is_checked_above: bool,
}

impl Intent {
    /// For what was declared before, and is started again with no request.
    pub(crate) fn to_revive(topology: &Topology, id: &Id) -> Self {
        Self { is_known: true, ..Self::default() }.on_bases(topology, id)
    }

    /// What keeps its state on bases that start blank is made afresh each time.
    pub(crate) fn on_bases(self, topology: &Topology, id: &Id) -> Self {
        let formats = topology.resources.get(id).is_some_and(|it| it.keeps_state_on_bases());
        match formats && topology.is_volatile(id) {
            true => Self { may_create: true, is_known: false, is_volatile: true, ..self },
            false => Self {
                is_optional: topology.is_optional_remote(id),
                is_array_member: super::bdev::file::is_array_member(topology, id),
                is_checked_above: super::bdev::file::is_checked_above(topology, id),
                ..self
            },
        }
    }
}

pub(crate) struct Context<'a> {
    pub(crate) id: &'a Id,
    pub(crate) cores: &'a Cores,
    /// For files of its own that only this daemon and its successors use.
    pub(crate) state_dir: &'a Path,
    pub(crate) pins: &'a Pins,
    pub(crate) reporter: &'a Reporter,
    pub(crate) intent: Intent,
    /// For a resource that is starting: itself and all under it, as they are to be.
    pub(crate) stack: Topology,
    /// Itself and its bases, those that run.
    pub(crate) instances: BTreeMap<Id, Arc<Instance>>,
    /// The socket that was bound for a device that is starting.
    pub(crate) socket: Option<Arc<Socket>>,
    /// What was left to a resource that is starting, if it ran in the last daemon.
    pub(crate) legacy: Option<Legacy>,
}

impl Context<'_> {
    /// The first descriptor of its legacy.
    pub(crate) fn inherited(&self) -> Result<Option<std::os::fd::OwnedFd>, Problem> {
        self.legacy.as_ref().map_or(Ok(None), Legacy::fd)
    }

    /// The identity that it had when it last ran, unless it is new or may take another.
    pub(crate) fn pinned<T: DeserializeOwned>(&self) -> Option<T> {
        let Intent { is_known, adopt, .. } = self.intent;
        self.pins.get(self.id).filter(|_| is_known && !adopt)
    }

    /// Remembers its identity until it is deleted. A change that fails takes that back.
    pub(crate) fn pin(&self, identity: impl Serialize) {
        self.pins.set(self.id, identity);
    }

    /// The resource itself, if it runs.
    pub(crate) fn own<T: Running>(&self) -> Option<&T> {
        self.instances.get(self.id)?.downcast()
    }

    pub(crate) fn own_bdev(&self) -> Option<Arc<dyn Bdev>> {
        self.instances.get(self.id)?.running.bdev()
    }

    /// Has the resource grow with its bases, if it is a bdev that runs.
    pub(crate) fn refresh_own_bdev(&self) -> Result<(), Problem> {
        let refreshed = self.own_bdev().map_or(Ok(()), |bdev| bdev.refresh());
        refreshed.map_err(|error| {
            Problem::new(format_args!("cannot grow: {error}"), "check its storage")
        })
    }

    /// One of the resources that it uses.
    pub(crate) fn base<T: Running>(&self, id: &Id) -> Result<&T, Problem> {
        self.instances.get(id).and_then(|base| base.downcast()).ok_or_else(|| failed(id))
    }

    /// One of the bdevs that it uses.
    pub(crate) fn bdev(&self, name: &Name) -> Result<Arc<dyn Bdev>, Problem> {
        let id = Section::Bdev.id(name);
        self.instances.get(&id).and_then(|base| base.running.bdev()).ok_or_else(|| failed(&id))
    }

    /// Where a device that is starting meets its VMM.
    pub(crate) fn endpoint(&self, keys: SocketKeys) -> Result<Endpoint, Problem> {
        match &self.socket {
            Some(socket) => socket.listener().map(Endpoint::Listen),
            None => Ok(Endpoint::Connect(keys.path.to_owned())),
        }
    }

    /// For a spec with these `uses`, on the bases as they run.
    pub(crate) fn survey(&self, uses: &[Use]) -> Survey {
        let shape = |id| Some(self.instances.get(id)?.running.bdev()?.info());
        let bases = uses.iter().map(|used| shape(&used.base)).collect();
        Survey { bases, intent: self.intent, running: shape(self.id) }
    }

    /// Fails if a base that it cannot do without is not running.
    pub(crate) fn check_bases(&self, uses: &[Use]) -> Result<(), Problem> {
        let is_missing = |used: &&Use| !used.optional && !self.instances.contains_key(&used.base);
        uses.iter().find(is_missing).map_or(Ok(()), |used| Err(failed(&used.base)))
    }
}

fn failed(base: &Id) -> Problem {
    Problem::new(format_args!("{base} has failed"), "mend that first")
}
