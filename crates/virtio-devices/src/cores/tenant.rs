//! A device among the others: the orders that it takes, and the choice of its queues' cores.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use executor::Team;
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_lite::StreamExt;
use futures_lite::future::pending;

use super::Cores;
use super::pool::{PollingCore, Pool};
use super::seat::{Distance, Place, Seat};
use crate::Handover;

/// Which of a device's queues may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gate {
    Open,
    /// Only those that other devices' cores fill. Senders stop before receivers and start after
    /// them, so that no frame is dropped.
    Receiving,
    Shut,
}

/// A device that has no use for an order drops it, and with it any sender.
#[derive(Debug)]
pub(crate) enum Order {
    /// Place every queue afresh.
    Reseat,
    Move {
        queue: u16,
        cpu: usize,
    },
    /// Have the front end read the configuration space again.
    ConfigChanged,
    /// Bring up to date what the in-flight log says of the guest's disks.
    DisksChanged,
    /// Let these queues run, and drop the sender once no others do. Unless the gate is open, leave
    /// the front end's messages unread.
    Gate(Gate, mpsc::Sender<()>),
    /// Describe the front end, if there is one. The gate is shut.
    Export(mpsc::Sender<io::Result<Handover>>),
    /// Go on with this front end, unless there has been one.
    Import(Handover, mpsc::Sender<io::Result<()>>),
}

/// Where a device's orders go.
#[derive(Clone, Debug)]
pub(super) struct Address {
    /// Such as `blk.vda`.
    pub(super) name: Arc<str>,
    orders: UnboundedSender<Order>,
}

impl Address {
    pub(super) fn send(&self, order: Order) {
        // A device that has stopped has nothing left to do.
        let _ = self.orders.unbounded_send(order);
    }

    pub(super) fn has_left(&self) -> bool {
        self.orders.is_closed()
    }
}

/// A device's end of its orders.
#[derive(Debug)]
pub(crate) struct Orders {
    receiver: UnboundedReceiver<Order>,
    /// As of the last order.
    pub(crate) gate: Gate,
}

impl Orders {
    pub(crate) async fn next(&mut self) -> Order {
        let Some(order) = self.receiver.next().await else { return pending().await };
        if let Order::Gate(gate, _) = order {
            self.gate = gate;
        }
        order
    }
}

/// What a queue asks of its core.
#[derive(Default)]
pub(crate) struct Wish<'a> {
    pub(crate) queue: u16,
    /// The CPUs of the device's other queues, apart from light ones.
    pub(crate) siblings: &'a [usize],
    /// It has work only now and then, and is not counted as a load.
    pub(crate) is_light: bool,
    /// The CPU that it was told to move to.
    pub(crate) cpu: Option<usize>,
    /// Whether a NUMA node is near the device's data.
    pub(crate) is_near: Option<&'a dyn Fn(u32) -> bool>,
    /// The NUMA node of its ring.
    pub(crate) home: Option<&'a dyn Fn() -> Option<u32>>,
}

#[derive(Debug, Default)]
struct Preferences {
    cpus: Vec<usize>,
    teams: BTreeMap<usize, Team>,
}

#[derive(Debug)]
pub(crate) struct Tenant {
    pool: Arc<Pool>,
    address: Address,
    preferences: Mutex<Preferences>,
}

impl Tenant {
    /// `kind` and `name` are what a successor knows the device by.
    pub(crate) fn join(cores: &Cores, kind: &str, name: &str) -> (Arc<Self>, Orders) {
        let (orders, receiver) = unbounded();
        let address = Address { name: format!("{kind}.{name}").into(), orders };
        let mut members = cores.pool.lock();
        members.tenants().push(address.clone());
        let gate = if members.freezes == 0 { Gate::Open } else { Gate::Shut };
        let tenant = Self { pool: cores.pool.clone(), address, preferences: Mutex::default() };
        (Arc::new(tenant), Orders { receiver, gate })
    }

    pub(crate) fn send(&self, order: Order) {
        self.address.send(order);
    }

    /// What sends [`Order::DisksChanged`] from any thread, without keeping the cores alive.
    pub(crate) fn disks_changed(&self) -> impl Fn() + Send + use<> {
        let address = self.address.clone();
        move || address.send(Order::DisksChanged)
    }

    /// Whether a handover is waiting, or will be, for this device to take its orders.
    pub(crate) fn is_frozen(&self) -> bool {
        self.pool.lock().freezes > 0
    }

    /// Keeps its queues to those of the cores that are on `cpus`, if any is.
    pub(crate) fn set_cpus(&self, cpus: &[usize]) {
        if std::mem::replace(&mut self.preferences().cpus, cpus.into()) != cpus {
            self.send(Order::Reseat);
        }
    }

    /// A seat on the nearest core, and among those on the one with the fewest of the device's
    /// queues, then with the fewest of all.
    pub(crate) fn seat(&self, wish: &Wish) -> io::Result<Seat> {
        let mut preferences = self.preferences();
        let mut cores = self.pool.lock().cores.clone();
        if cores.iter().any(|core| preferences.cpus.contains(&core.cpu)) {
            cores.retain(|core| preferences.cpus.contains(&core.cpu));
        }
        let choices = distances(&cores, wish);
        let rank = |core: &Arc<PollingCore>| {
            let siblings = wish.siblings.iter().filter(|&&cpu| cpu == core.cpu).count();
            (Some(core.cpu) != wish.cpu, choices.get(&core.cpu), siblings, core.queues())
        };
        let core = cores.into_iter().min_by_key(rank);
        let core = core.ok_or_else(|| io::Error::other("there is no core"))?;

        let place = Arc::new(Place {
            tenant: self.address.clone(),
            queue: wish.queue,
            cpu: core.cpu,
            choices,
            team: preferences.teams.entry(core.cpu).or_default().timed_apart(),
            counted: 0.into(),
        });
        self.pool.lock().add_place(&place);
        Ok(Seat::new(core, place, wish.is_light))
    }

    fn preferences(&self) -> MutexGuard<'_, Preferences> {
        self.preferences.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Being far from the data counts for more than being far from the ring.
fn distances(cores: &[Arc<PollingCore>], wish: &Wish) -> BTreeMap<usize, Distance> {
    let has_choice = cores.windows(2).any(|pair| pair[0].node != pair[1].node);
    let home = wish.home.filter(|_| has_choice).and_then(|home| home());
    let distance = |node| {
        2 * Distance::from(wish.is_near.is_some_and(|is_near| !is_near(node)))
            + Distance::from(home.is_some_and(|home| home != node))
    };
    cores
        .iter()
        .map(|core| (core.cpu, core.node.filter(|_| has_choice).map_or(0, distance)))
        .collect()
}
