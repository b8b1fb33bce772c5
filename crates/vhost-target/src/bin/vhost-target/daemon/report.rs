//! What the daemon tells its clients. These types are the JSON of `--json` and of the RPC results.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::live::{Inventory, Live};
use super::observe;
use crate::text::list;
use crate::topology::bdev::BdevSpec;
use crate::topology::blk::BlkSpec;
use crate::topology::plan::{Action, Plan};
use crate::topology::{Id, Problem, Resource, Section};

/// What a change did, or in a dry run would do.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Outcome {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Problem>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Change {
    action: Action,
    /// Such as `blk.vm1`, or `daemon` for the top-level keys.
    resource: String,
    keys: Vec<String>,
}

impl Change {
    pub(super) fn new(action: Action, resource: impl Display, keys: &[String]) -> Self {
        Self { action, resource: resource.to_string(), keys: keys.to_vec() }
    }

    pub(super) fn of(plan: &Plan) -> Vec<Self> {
        let settings = (!plan.settings.is_empty())
            .then(|| Self::new(Action::Update, super::api::DAEMON, &plan.settings));
        let steps = plan.steps.iter().map(|step| Self::new(step.action, &step.id, &step.keys));
        settings.into_iter().chain(steps).collect()
    }
}

impl Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", format!("{:?}", self.action).to_lowercase(), self.resource)?;
        if self.keys.is_empty() { Ok(()) } else { write!(f, " ({})", list(&self.keys)) }
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) poll: String,
    pub(crate) cores: Vec<CoreStatus>,
    pub(crate) cores_error: Option<String>,
    pub(crate) bdev: BTreeMap<String, BdevStatus>,
    pub(crate) blk: BTreeMap<String, BlkStatus>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct CoreStatus {
    pub(crate) cpu: usize,
    pub(crate) queues: usize,
    pub(crate) io_uring: bool,
    pub(crate) io_uring_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    /// Being drained or replaced.
    Changing,
    Failed,
}

/// What is reported of every kind of resource.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Health {
    pub(crate) state: State,
    /// Why it has failed, or why it runs and cannot be reached.
    pub(crate) error: Option<String>,
    pub(crate) demo: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct BdevStatus {
    pub(crate) kind: String,
    #[serde(flatten)]
    pub(crate) health: Health,
    pub(crate) size: Option<u64>,
    pub(crate) block_size: Option<u32>,
    pub(crate) read_only: bool,
    /// The path of its file, or the names of its bases.
    pub(crate) source: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct BlkStatus {
    pub(crate) bdev: String,
    #[serde(flatten)]
    pub(crate) health: Health,
    pub(crate) socket: PathBuf,
    pub(crate) mode: String,
    pub(crate) serial: String,
    pub(crate) read_only: bool,
    pub(crate) connected: bool,
    pub(crate) features: u64,
    pub(crate) queues: Vec<QueueStatus>,
    /// The latest fault of a front end.
    pub(crate) last_error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct QueueStatus {
    pub(crate) index: u16,
    pub(crate) size: u16,
    pub(crate) packed: bool,
    pub(crate) cpu: usize,
    pub(crate) error: Option<String>,
}

impl Status {
    pub(super) fn of(live: &Live) -> Self {
        let cores = live.cores.status().into_iter().map(|core| CoreStatus {
            cpu: core.cpu,
            queues: core.queues,
            io_uring: core.io_uring.is_ok(),
            io_uring_error: core.io_uring.err(),
        });
        let lost_sockets = observe::lost_sockets(live);
        let inventory = live.lock();
        let topology = &inventory.declared.topology;
        let mut status = Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            poll: topology.settings.poll().word().to_owned(),
            cores: cores.collect(),
            cores_error: inventory.cores_failure.clone(),
            bdev: BTreeMap::new(),
            blk: BTreeMap::new(),
        };
        for (id, resource) in &topology.resources {
            let name = id.name.as_str().to_owned();
            match resource {
                Resource::Bdev(spec) => {
                    status.bdev.insert(name, BdevStatus::of(&inventory, id, spec));
                }
                Resource::Blk(spec) => {
                    status.blk.insert(name, BlkStatus::of(&inventory, id, spec));
                }
            }
        }
        for (id, loss) in lost_sockets {
            if let Some(blk) = status.blk.get_mut(id.name.as_str()) {
                let remedy = "bind it again with `set blk NAME` or `apply`";
                blk.health.error = Some(Problem::new(loss, remedy).message);
            }
        }
        status
    }
}

impl Health {
    fn of(inventory: &Inventory, id: &Id) -> Self {
        let (state, error) = match inventory.failures.get(id) {
            _ if inventory.is_running(id) => (State::Running, None),
            Some(reason) => (State::Failed, Some(reason.clone())),
            None => (State::Changing, None),
        };
        Self { state, error, demo: inventory.declared.demo.contains(id) }
    }
}

impl BdevStatus {
    fn of(inventory: &Inventory, id: &Id, spec: &BdevSpec) -> Self {
        let info = inventory.bdevs.get(id).map(|open| open.opened.bdev.info());
        let file = spec.backend().claim().map(|claim| claim.path.display().to_string());
        let bases = list(spec.backend().uses().iter().map(|used| used.bdev.name.as_str()));
        Self {
            kind: spec.kind().to_owned(),
            health: Health::of(inventory, id),
            size: info.map(|info| info.size()),
            block_size: info.map(|info| info.block_size().bytes()),
            read_only: info.map_or(spec.backend().is_read_only(), |info| info.read_only()),
            source: file.or(Some(bases).filter(|bases| !bases.is_empty())),
        }
    }
}

impl BlkStatus {
    fn of(inventory: &Inventory, id: &Id, spec: &BlkSpec) -> Self {
        let device = inventory.devices.get(id).map(|device| device.server.status());
        let bdev = inventory.bdevs.get(&Section::Bdev.id(&spec.bdev));
        let queues = device.iter().flat_map(|device| &device.queues).map(|queue| QueueStatus {
            index: queue.index,
            size: queue.size,
            packed: queue.packed,
            cpu: queue.cpu,
            error: queue.error.clone(),
        });
        Self {
            bdev: spec.bdev.as_str().to_owned(),
            health: Health::of(inventory, id),
            socket: spec.socket.clone(),
            mode: spec.mode.word().to_owned(),
            serial: spec.serial(&id.name),
            read_only: spec.read_only || bdev.is_some_and(|b| b.opened.bdev.info().read_only()),
            connected: device.as_ref().is_some_and(|device| device.connected),
            features: device.as_ref().map_or(0, |device| device.features),
            queues: queues.collect(),
            last_error: device.and_then(|device| device.last_error),
        }
    }
}

/// Counters since each core or device started.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Stats {
    pub(crate) cores: Vec<CoreStats>,
    pub(crate) blk: BTreeMap<String, BlkStats>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct CoreStats {
    pub(crate) cpu: usize,
    pub(crate) busy_seconds: f64,
    pub(crate) sleeps: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct BlkStats {
    pub(crate) reads: u64,
    pub(crate) writes: u64,
    pub(crate) flushes: u64,
    pub(crate) discards: u64,
    pub(crate) write_zeroes: u64,
    pub(crate) bytes_read: u64,
    pub(crate) bytes_written: u64,
    pub(crate) errors: u64,
    pub(crate) ring_errors: u64,
}

impl Stats {
    pub(super) fn of(live: &Live) -> Self {
        let cores = live.cores.status().into_iter().map(|core| CoreStats {
            cpu: core.cpu,
            busy_seconds: core.busy.as_secs_f64(),
            sleeps: core.sleeps,
        });
        let inventory = live.lock();
        let blk = inventory.devices.iter().map(|(id, device)| {
            let stats = device.server.stats();
            let stats = BlkStats {
                reads: stats.reads.count,
                writes: stats.writes.count,
                flushes: stats.flushes.count,
                discards: stats.discards.count,
                write_zeroes: stats.write_zeroes.count,
                bytes_read: stats.reads.bytes,
                bytes_written: stats.writes.bytes,
                errors: stats.errors,
                ring_errors: device.server.status().ring_errors,
            };
            (id.name.as_str().to_owned(), stats)
        });
        Self { cores: cores.collect(), blk: blk.collect() }
    }
}
