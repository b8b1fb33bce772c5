//! A registered device: the commands that it takes, and the choice of its queues' cores.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, mpsc};

use executor::SchedulingGroup;
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_lite::StreamExt;
use futures_lite::future::pending;
use parking_lot::Mutex;

use super::Cores;
use super::Handover;
use super::placement::{Distance, PlacedQueue, QueuePlacement};
use super::pool::{PollingCore, Pool};

/// Which of a device's queues may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    /// All queues run.
    Running,
    /// Only the queues that other devices' cores fill run. Senders stop before receivers and start
    /// after them, so that no frame is dropped.
    ReceiveOnly,
    /// No queue runs.
    Stopped,
}

/// What the runtime asks of a device. A device that has no use for a command drops it, and
/// with it any sender.
#[derive(Debug)]
pub enum Command {
    /// Place every queue afresh.
    PlaceAgain,
    /// Stop one queue, and place it again with this [hint](PlacementHint::cpu).
    Move {
        /// The queue, as its [hint](PlacementHint::queue) numbered it.
        queue: u16,
        /// The CPU that the queue is to run on.
        cpu: usize,
    },
    /// Tell the client that the device's configuration, such as its size, has changed.
    ConfigChanged,
    /// Bring up to date what is saved about the client's disks.
    DisksChanged,
    /// Let these queues run, and drop the sender once no others do. Unless the device is running, leave
    /// the client's messages unread.
    SetRunState(RunState, mpsc::Sender<()>),
    /// Describe the client, if there is one. The run state is `Stopped`.
    Export(mpsc::Sender<io::Result<Handover>>),
    /// Go on with this client, unless there has been one.
    Import(Handover, mpsc::Sender<io::Result<()>>),
}

/// Where a device's commands go.
#[derive(Clone, Debug)]
pub(super) struct Mailbox {
    /// Such as `blk.vda`.
    pub(super) name: Arc<str>,
    commands: UnboundedSender<Command>,
}

impl Mailbox {
    pub(super) fn send(&self, command: Command) {
        // A device that has stopped has nothing left to do.
        let _ = self.commands.unbounded_send(command);
    }

    pub(super) fn has_left(&self) -> bool {
        self.commands.is_closed()
    }
}

/// A device's end of its commands.
#[derive(Debug)]
pub struct Commands {
    receiver: UnboundedReceiver<Command>,
    run_state: RunState,
}

impl Commands {
    /// Which queues may run, as of the last command. A device that is registered while the cores
    /// are frozen starts as [`RunState::Stopped`].
    pub fn run_state(&self) -> RunState {
        self.run_state
    }

    /// Waits for the next command. Dropping the future loses none.
    pub async fn next(&mut self) -> Command {
        let Some(command) = self.receiver.next().await else { return pending().await };
        if let Command::SetRunState(run_state, _) = command {
            self.run_state = run_state;
        }
        command
    }
}

/// What a queue asks of its core.
#[derive(Default)]
pub struct PlacementHint<'a> {
    /// The queue's number within its device.
    pub queue: u16,
    /// The CPUs of the device's other queues, apart from light ones.
    pub siblings: &'a [usize],
    /// The queue has work only now and then, and is not counted as a load.
    pub is_light: bool,
    /// The CPU that the queue was told to move to.
    pub cpu: Option<usize>,
    /// Whether a NUMA node is near the device's data.
    pub is_near: Option<&'a dyn Fn(u32) -> bool>,
    /// The NUMA node of the queue's ring.
    pub home: Option<&'a dyn Fn() -> Option<u32>>,
}

#[derive(Debug, Default)]
struct Preferences {
    cpus: Vec<usize>,
    groups: BTreeMap<usize, SchedulingGroup>,
}

/// A device that is [registered](Cores::register) with the cores, and can have its queues placed.
#[derive(Debug)]
pub struct DeviceHandle {
    pool: Arc<Pool>,
    mailbox: Mailbox,
    preferences: Mutex<Preferences>,
}

impl Cores {
    /// Registers a device, until its [`Commands`] are dropped. `kind` and `name` identify it in a
    /// handover.
    pub fn register(&self, kind: &str, name: &str) -> (Arc<DeviceHandle>, Commands) {
        let (commands, receiver) = unbounded();
        let mailbox = Mailbox { name: format!("{kind}.{name}").into(), commands };
        let mut pool = self.pool.lock();
        pool.devices().push(mailbox.clone());
        let run_state =
            if pool.freezes.covers(&mailbox.name) { RunState::Stopped } else { RunState::Running };
        let device =
            DeviceHandle { pool: self.pool.clone(), mailbox, preferences: Mutex::default() };
        (Arc::new(device), Commands { receiver, run_state })
    }
}

impl DeviceHandle {
    /// Sends the device a command of its own, from any thread.
    pub fn send(&self, command: Command) {
        self.mailbox.send(command);
    }

    /// Returns a function that sends [`Command::DisksChanged`] from any thread, without keeping the cores alive.
    pub fn disks_changed(&self) -> impl Fn() + Send + use<> {
        let mailbox = self.mailbox.clone();
        move || mailbox.send(Command::DisksChanged)
    }

    /// Whether a handover is waiting, or will be, for this device to take its commands.
    pub fn is_frozen(&self) -> bool {
        self.pool.lock().freezes.awaits(&self.mailbox.name)
    }

    /// Keeps the device's queues to those of the cores that are on `cpus`, if any is.
    pub fn set_cpus(&self, cpus: &[usize]) {
        if std::mem::replace(&mut self.preferences.lock().cpus, cpus.into()) != cpus {
            self.send(Command::PlaceAgain);
        }
    }

    /// Places a queue on the nearest core, and among those on the one with the fewest of the device's
    /// queues, then with the fewest of all.
    pub fn place(&self, hint: &PlacementHint) -> io::Result<QueuePlacement> {
        let mut preferences = self.preferences.lock();
        let mut cores = self.pool.lock().cores.clone();
        if cores.iter().any(|core| preferences.cpus.contains(&core.cpu)) {
            cores.retain(|core| preferences.cpus.contains(&core.cpu));
        }
        let choices = distances(&cores, hint);
        let rank = |core: &Arc<PollingCore>| {
            let siblings = hint.siblings.iter().filter(|&&cpu| cpu == core.cpu).count();
            (Some(core.cpu) != hint.cpu, choices.get(&core.cpu), siblings, core.queues())
        };
        let core = cores.into_iter().min_by_key(rank);
        let core = core.ok_or_else(|| io::Error::other("there is no core"))?;

        let place = Arc::new(PlacedQueue {
            device: self.mailbox.clone(),
            queue: hint.queue,
            cpu: core.cpu,
            choices,
            group: preferences.groups.entry(core.cpu).or_default().timed_apart(),
            counted: 0.into(),
        });
        self.pool.lock().add_place(&place);
        Ok(QueuePlacement::new(core, place, hint.is_light))
    }
}

/// Being far from the data counts for more than being far from the ring.
fn distances(cores: &[Arc<PollingCore>], hint: &PlacementHint) -> BTreeMap<usize, Distance> {
    let has_choice = cores.windows(2).any(|pair| pair[0].node != pair[1].node);
    let home = hint.home.filter(|_| has_choice).and_then(|home| home());
    let distance = |node| {
        2 * Distance::from(hint.is_near.is_some_and(|is_near| !is_near(node)))
            + Distance::from(home.is_some_and(|home| home != node))
    };
    cores
        .iter()
        .map(|core| (core.cpu, core.node.filter(|_| has_choice).map_or(0, distance)))
        .collect()
}
