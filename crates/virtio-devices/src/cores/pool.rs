//! The cores that queues can go to, and who is on them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use executor::{Core, PollMode};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

use super::seat::Place;
use super::tenant::{Address, Order};

#[derive(Debug)]
pub(super) struct PollingCore {
    pub(super) cpu: usize,
    pub(super) node: Option<u32>,
    pub(super) thread: Core,
    pub(super) queues: AtomicUsize,
}

impl PollingCore {
    fn spawn(cpu: usize, mode: PollMode) -> io::Result<Arc<Self>> {
        let thread = Core::spawn(&format!("core-{cpu}"), Some(cpu), mode)?;
        Ok(Arc::new(Self { cpu, node: node_of(cpu), thread, queues: AtomicUsize::new(0) }))
    }

    pub(super) fn queues(&self) -> usize {
        self.queues.load(Relaxed)
    }
}

/// The NUMA node of a CPU, if Linux says.
fn node_of(cpu: usize) -> Option<u32> {
    let mut entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[derive(Debug)]
pub(super) struct Members {
    /// Never empty, once started.
    pub(super) cores: Vec<Arc<PollingCore>>,
    pub(super) mode: PollMode,
    /// How many [`Frozen`](super::Frozen) there are.
    pub(super) freezes: usize,
    tenants: Vec<Address>,
    places: Vec<Weak<Place>>,
    is_balancing: bool,
    balancer: UnboundedSender<()>,
}

impl Members {
    pub(super) fn set_cpus(&mut self, cpus: &[usize]) -> io::Result<()> {
        let mut cores: Vec<Arc<PollingCore>> = Vec::new();
        for &cpu in cpus {
            if !cores.iter().any(|core| core.cpu == cpu) {
                let running = self.cores.iter().find(|core| core.cpu == cpu).cloned();
                cores.push(running.map_or_else(|| PollingCore::spawn(cpu, self.mode), Ok)?);
            }
        }
        if !cores.iter().map(|core| core.cpu).eq(self.cores.iter().map(|core| core.cpu)) {
            self.cores = cores;
            self.tenants().iter().for_each(|tenant| tenant.send(Order::Reseat));
            self.set_balancing(self.is_balancing);
        }
        Ok(())
    }

    pub(super) fn set_balancing(&mut self, is_balancing: bool) {
        self.is_balancing = is_balancing;
        // It ends only with its thread.
        let _ = self.balancer.unbounded_send(());
    }

    pub(super) fn needs_balancing(&self) -> bool {
        self.is_balancing && self.cores.len() > 1
    }

    pub(super) fn tenants(&mut self) -> &mut Vec<Address> {
        self.tenants.retain(|tenant| !tenant.has_left());
        &mut self.tenants
    }

    pub(super) fn add_place(&mut self, place: &Arc<Place>) {
        if self.places.len() == self.places.capacity() {
            self.places.retain(|place| place.strong_count() > 0);
        }
        self.places.push(Arc::downgrade(place));
    }

    pub(super) fn places(&self) -> Vec<Arc<Place>> {
        self.places.iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Debug)]
pub(super) struct Pool(Mutex<Members>);

impl Pool {
    /// A pool with no cores yet, and what yields whenever its need of balancing may have changed.
    pub(super) fn new(mode: PollMode) -> (Arc<Self>, UnboundedReceiver<()>) {
        let (balancer, changes) = unbounded();
        let (cores, tenants, places) = Default::default();
        let members =
            Members { cores, mode, freezes: 0, tenants, places, is_balancing: true, balancer };
        (Arc::new(Self(Mutex::new(members))), changes)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
