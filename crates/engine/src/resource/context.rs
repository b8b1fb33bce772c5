//! What a resource is given to start, change and describe itself with.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bdev::Bdev;
use queue_runtime::Cores;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{HandoverState, Instance, PreflightInput, Running, StartOptions, Use};
use crate::socket::Socket;
use crate::topology::{Id, Problem, Topology};
use crate::{Engine, Pins};

/// What the engine gives to each method of a [`ResourceSpec`](super::ResourceSpec).
pub struct Context<'a> {
    /// The resource's id.
    pub id: &'a Id,
    /// The polling cores.
    pub cores: &'a Cores,
    /// The folder for the resource's own files, which only this daemon and its successors use.
    pub state_dir: &'a Path,
    /// The identities of all resources' storage.
    pub pins: &'a Pins,
    /// The whole engine. Its changes may be waiting for this resource, so make none.
    pub engine: &'a Engine,
    /// What the request lets the resource do as it starts.
    pub options: StartOptions,
    /// The specs of a resource that is starting and of all under it.
    pub stack: Topology,
    /// The resource and its bases, as far as they run.
    pub instances: BTreeMap<Id, Arc<Instance>>,
    /// The socket that was bound for a device that is starting.
    pub socket: Option<Arc<Socket>>,
    /// The state that the last daemon saved for a resource that is starting.
    pub handover: Option<HandoverState>,
}

impl Context<'_> {
    /// The first descriptor of [`Self::handover`].
    pub fn inherited(&self) -> Result<Option<std::os::fd::OwnedFd>, Problem> {
        self.handover.as_ref().map_or(Ok(None), HandoverState::fd)
    }

    /// The identity that the resource had when it last ran, unless it is new or may take another.
    pub fn pinned<T: DeserializeOwned>(&self) -> Option<T> {
        let StartOptions { is_known, adopt, .. } = self.options;
        self.pins.get(self.id).filter(|_| is_known && !adopt)
    }

    /// Remembers the resource's identity until it is deleted. A change that fails takes that back.
    pub fn pin(&self, identity: impl Serialize) {
        self.pins.set(self.id, identity);
    }

    /// The resource itself, if it runs.
    pub fn own<T: Running>(&self) -> Option<&T> {
        self.instances.get(self.id)?.downcast()
    }

    /// The resource's own bdev, if it runs and has one.
    pub fn own_bdev(&self) -> Option<Arc<dyn Bdev>> {
        self.instances.get(self.id)?.running.bdev()
    }

    /// Has the resource grow with its bases, if it is a bdev that runs.
    pub fn refresh_own_bdev(&self) -> Result<(), Problem> {
        let refreshed = self.own_bdev().map_or(Ok(()), |bdev| bdev.refresh());
        refreshed.map_err(|error| {
            Problem::new(format_args!("cannot grow: {error}"), "check its storage")
        })
    }

    /// One of the resource's bases.
    pub fn base<T: Running>(&self, id: &Id) -> Result<&T, Problem> {
        self.instances.get(id).and_then(|base| base.downcast()).ok_or_else(|| failed(id))
    }

    /// The bdev of one of the resource's bases.
    pub fn base_bdev(&self, id: &Id) -> Result<Arc<dyn Bdev>, Problem> {
        self.instances.get(id).and_then(|base| base.running.bdev()).ok_or_else(|| failed(id))
    }

    /// The input to the preflight of a spec with these `uses`, on the bases as they run.
    pub fn preflight(&self, uses: &[Use]) -> PreflightInput {
        let shape = |id| Some(self.instances.get(id)?.running.bdev()?.info());
        let bases = uses.iter().map(|used| shape(&used.base)).collect();
        PreflightInput { bases, options: self.options, running: shape(self.id) }
    }

    /// Fails if a base that the resource cannot do without is not running.
    pub fn check_bases(&self, uses: &[Use]) -> Result<(), Problem> {
        let is_missing = |used: &&Use| !used.optional && !self.instances.contains_key(&used.base);
        uses.iter().find(is_missing).map_or(Ok(()), |used| Err(failed(&used.base)))
    }
}

fn failed(base: &Id) -> Problem {
    Problem::new(format_args!("{base} has failed"), "fix that first")
}
