//! The cores that queues can go to, and the devices and queues that use them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use executor::{Core, PollMode};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::{Mutex, MutexGuard};

use super::device::{Command, Mailbox};
use super::freeze::Freezes;
use super::placement::PlacedQueue;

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
pub(super) struct PoolState {
    /// The polling cores, of which there is always one once the pool has started.
    pub(super) cores: Vec<Arc<PollingCore>>,
    pub(super) mode: PollMode,
    pub(super) freezes: Freezes,
    devices: Vec<Mailbox>,
    places: Vec<Weak<PlacedQueue>>,
    is_balancing: bool,
    balancer: UnboundedSender<()>,
}

impl PoolState {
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
            self.devices().iter().for_each(|device| device.send(Command::PlaceAgain));
            self.set_balancing(self.is_balancing);
        }
        Ok(())
    }

    pub(super) fn set_balancing(&mut self, is_balancing: bool) {
        self.is_balancing = is_balancing;
        // The balancer ends only with its thread.
        let _ = self.balancer.unbounded_send(());
    }

    pub(super) fn needs_balancing(&self) -> bool {
        self.is_balancing && self.cores.len() > 1
    }

    pub(super) fn devices(&mut self) -> &mut Vec<Mailbox> {
        self.devices.retain(|device| !device.has_left());
        &mut self.devices
    }

    /// The devices that are not frozen, of those whose names are `wanted`.
    pub(super) fn running_devices(&self, wanted: impl Fn(&str) -> bool) -> Vec<Mailbox> {
        let is_running =
            |device: &&Mailbox| !device.has_left() && !self.freezes.covers(&device.name);
        self.devices
            .iter()
            .filter(|device| wanted(&device.name))
            .filter(is_running)
            .cloned()
            .collect()
    }

    pub(super) fn add_place(&mut self, place: &Arc<PlacedQueue>) {
        if self.places.len() == self.places.capacity() {
            self.places.retain(|place| place.strong_count() > 0);
        }
        self.places.push(Arc::downgrade(place));
    }

    pub(super) fn places(&self) -> Vec<Arc<PlacedQueue>> {
        self.places.iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Debug)]
pub(super) struct Pool(Mutex<PoolState>);

impl Pool {
    /// A pool with no cores yet, and a stream that yields whenever its need of balancing may have changed.
    pub(super) fn new(mode: PollMode) -> (Arc<Self>, UnboundedReceiver<()>) {
        let (balancer, changes) = unbounded();
        let (cores, freezes, devices, places) = Default::default();
        let pool =
            PoolState { cores, mode, freezes, devices, places, is_balancing: true, balancer };
        (Arc::new(Self(Mutex::new(pool))), changes)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.0.lock()
    }
}
