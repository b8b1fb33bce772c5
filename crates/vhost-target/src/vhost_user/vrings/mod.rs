//! A device's rings as the front end has described them, and their workers ("Ring states").
//!
//! A ring runs while it is started and enabled. To change anything that a running ring depends
//! on, the session pauses it, makes the change and resumes. A ring that other queues fill would
//! lose what they have for it meanwhile, so it is only *outdated*: it runs on as it was until it
//! resumes, which is before the front end has its answer.

mod export;
mod start;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use guest_mem::{DirtyLog, GuestAddr};
use vhost::vhost_user::message::{
    VhostUserVirtioFeatures, VhostUserVringAddr, VhostUserVringAddrFlags,
};
use virtq::{Areas, InflightRegion, Layout, Position, QueueConfig};

use super::error::Error;
use super::eventfd::EventFd;
use super::memory::{Log, Memory};
use super::message::Setting;
use super::migration::Residence;
use crate::cores::{Gate, Seat, Tenant, Wish};
use crate::device::Device;
use crate::report::{QueueStatus, Report};
use crate::running::{Halt, Running};
use crate::worker::Assignment;

/// The bytes of a descriptor, of an element of a used ring, and of that ring's other fields
/// (virtio 1.2, 2.7).
const DESCRIPTOR: usize = 16;
const USED_ELEMENT: usize = 8;
const USED_FIELDS: usize = 6;

/// What all of a device's rings depend on.
#[derive(Default)]
pub(super) struct Environment {
    pub(super) features: u64,
    pub(super) memory: Memory,
    pub(super) dirty_log: Option<Log<DirtyLog>>,
    pub(super) inflight: Option<Log<InflightRegion>>,
}

impl Environment {
    pub(super) fn inflight(&self) -> Option<&InflightRegion> {
        self.inflight.as_ref().map(|inflight| &inflight.log)
    }

    fn has(&self, feature: VhostUserVirtioFeatures) -> bool {
        self.features & feature.bits() != 0
    }

    /// Whether the front end has asked for a ring's writes to be logged, and not yet said where.
    fn awaits_log(&self, ring: VhostUserVringAddr) -> bool {
        ring.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits() != 0
            && self.has(VhostUserVirtioFeatures::LOG_ALL)
            && self.dirty_log.is_none()
    }
}

#[derive(Default)]
struct Vring {
    size: Option<u16>,
    addresses: Option<VhostUserVringAddr>,
    position: Option<Position>,
    /// The front end has given the position, and the ring has yet to start from it.
    is_placed: bool,
    /// From `SET_VRING_KICK` to `GET_VRING_BASE`.
    started: bool,
    enabled: bool,
    kick: Option<EventFd>,
    call: Option<EventFd>,
    error: Option<EventFd>,
    /// The front end stopped the ring, so it, not the in-flight log, knows where it goes on.
    log_is_stale: bool,
    /// Whether it has run since this front end connected.
    has_run: bool,
    /// Kept over a pause, so that the ring stays on its core.
    seat: Option<Seat>,
    /// Where its next seat is to be.
    destination: Option<usize>,
    worker: Option<Running>,
    /// Its worker is to be replaced.
    is_outdated: bool,
}

pub(super) struct Vrings {
    rings: Vec<Vring>,
    gate: Gate,
    device: Arc<dyn Device>,
    report: Arc<Report>,
    tenant: Arc<Tenant>,
    residence: Residence,
    /// A ring has stopped since the dirty log came, so the front end may have stopped reading that.
    is_log_abandoned: bool,
}

impl Vrings {
    pub(super) fn new(device: Arc<dyn Device>, report: Arc<Report>, tenant: Arc<Tenant>) -> Self {
        let rings = (0..device.max_queues()).map(|_| Vring::default()).collect();
        let residence = Residence::new(device.clone());
        Self { rings, gate: Gate::Open, device, report, tenant, residence, is_log_abandoned: false }
    }

    /// Drains the rings that are not to run, and keeps them from resuming.
    pub(super) async fn set_gate(&mut self, gate: Gate) {
        self.gate = gate;
        match gate {
            Gate::Open => self.residence.resume(),
            Gate::Receiving => self.outdate_all(Halt::Pause).await,
            Gate::Shut => self.pause(0..self.rings.len(), Halt::Pause).await,
        }
    }

    /// Drains the rings that are polled, and has the others start afresh when they resume.
    pub(super) async fn outdate_all(&mut self, halt: Halt) {
        self.outdate(0..self.rings.len(), halt).await;
    }

    /// Drains the rings and frees their seats, so that they are placed afresh when they resume.
    pub(super) async fn unseat_all(&mut self) {
        self.outdate_all(Halt::Pause).await;
        self.rings.iter_mut().for_each(|ring| ring.seat = None);
    }

    /// The same for one ring, which is to go to `cpu`.
    pub(super) async fn unseat(&mut self, index: u16, cpu: usize) {
        let at = usize::from(index);
        if self.rings.get(at).is_some_and(|ring| ring.seat.is_some()) {
            self.pause(at..at + 1, Halt::Pause).await;
            (self.rings[at].seat, self.rings[at].destination) = (None, Some(cpu));
        }
    }

    /// Leaves the ring paused or outdated.
    pub(super) async fn set(&mut self, index: u32, setting: Setting) -> Result<(), Error> {
        let at = self.find(index)?;
        match setting {
            Setting::Size(_) | Setting::Base(_) => self.pause(at..at + 1, Halt::Stop).await,
            Setting::Call(_) | Setting::Error(_) => self.outdate(at..at + 1, Halt::Pause).await,
            _ => self.outdate(at..at + 1, Halt::Stop).await,
        }
        let ring = &mut self.rings[at];
        match setting {
            Setting::Size(size) => ring.size = Some(size),
            Setting::Addresses(addresses) => ring.addresses = Some(addresses),
            Setting::Base(base) => (ring.position, ring.is_placed) = (Some(Position(base)), true),
            Setting::Enabled(enabled) => ring.enabled = enabled,
            Setting::Kick(kick) => (ring.kick, ring.started) = (kick, true),
            Setting::Call(call) => ring.call = call,
            Setting::Error(error) => ring.error = error,
        }
        Ok(())
    }

    /// Stops a ring until its next `SET_VRING_KICK`, and returns where it got to.
    pub(super) async fn stop(
        &mut self,
        index: u32,
        environment: &Environment,
    ) -> Result<Position, Error> {
        let at = self.find(index)?;
        self.pause(at..at + 1, Halt::Stop).await;
        let ring = &mut self.rings[at];
        ring.stop();
        let position = ring.position.unwrap_or(Position(0));
        self.is_log_abandoned = true;
        if environment.has(VhostUserVirtioFeatures::LOG_ALL)
            && self.rings.iter().all(|ring| !ring.started)
        {
            self.residence.depart(&self.tenant, &self.report).await;
        }
        Ok(position)
    }

    /// QEMU starts a device's rings before it sends a new log, so the last may have marks that it
    /// has not seen.
    pub(super) async fn set_dirty_log(
        &mut self,
        log: Log<DirtyLog>,
        environment: &mut Environment,
    ) {
        self.outdate_all(Halt::Pause).await;
        let (bitmap, last) = (log.log.clone(), environment.dirty_log.replace(log));
        self.resume(environment).await;
        if std::mem::take(&mut self.is_log_abandoned) {
            last.inspect(|last| bitmap.absorb(&last.log));
        }
    }

    /// Stops and disables every ring. Call descriptors stay, as QEMU sends some only once.
    pub(super) async fn reset(&mut self, halt: Halt) {
        self.pause(0..self.rings.len(), halt).await;
        for ring in &mut self.rings {
            ring.stop();
            ring.enabled = false;
        }
    }

    /// Runs every ring that should run and does not.
    pub(super) async fn resume(&mut self, environment: &Environment) {
        // Without protocol features there is no message to enable a ring with.
        let always_enabled = !environment.has(VhostUserVirtioFeatures::PROTOCOL_FEATURES);
        for index in 0..self.device.max_queues() {
            let at = usize::from(index);
            let ring = &mut self.rings[at];
            let is_outdated = std::mem::take(&mut ring.is_outdated);
            let is_held = match self.gate {
                Gate::Open => false,
                Gate::Receiving => self.device.is_polled(index),
                Gate::Shut => true,
            };
            match (ring.size, ring.addresses) {
                _ if ring.worker.is_some() && !is_outdated || is_held && ring.started => {}
                // Most of a device's rings are never used.
                (None, _) => {}
                (_, Some(addresses)) if environment.awaits_log(addresses) => {
                    self.pause(at..at + 1, Halt::Stop).await;
                    self.report.queue_stopped(index);
                }
                (Some(size), Some(addresses))
                    if ring.started && (ring.enabled || always_enabled) =>
                {
                    if let Err(cause) = self.run(index, size, addresses, environment).await {
                        self.pause(at..at + 1, Halt::Stop).await;
                        self.report.queue_failed(index, cause);
                    }
                }
                _ => {
                    self.pause(at..at + 1, Halt::Stop).await;
                    self.report.queue_stopped(index);
                }
            }
        }
    }

    fn find(&self, index: u32) -> Result<usize, Error> {
        let (at, count) = (index as usize, self.rings.len());
        if at < count { Ok(at) } else { Err(Error::NoQueue { index, count }) }
    }

    async fn outdate(&mut self, which: Range<usize>, halt: Halt) {
        let workers = self.rings[which.clone()].iter().filter_map(|ring| ring.worker.as_ref());
        workers.for_each(|worker| worker.request(halt));
        for at in which {
            match self.rings[at].worker {
                Some(Running::Lent(_)) => self.rings[at].is_outdated = true,
                Some(_) => self.pause(at..at + 1, halt).await,
                None => {}
            }
        }
    }

    async fn pause(&mut self, which: Range<usize>, halt: Halt) {
        let rings = &mut self.rings[which];
        rings.iter().filter_map(|ring| ring.worker.as_ref()).for_each(|it| it.request(halt));
        for ring in rings {
            if let Some(worker) = ring.worker.take() {
                ring.position = worker.stopped().await.or(ring.position);
            }
        }
    }

    async fn run(
        &mut self,
        index: u16,
        size: u16,
        addresses: VhostUserVringAddr,
        environment: &Environment,
    ) -> io::Result<()> {
        let seats = self.rings.iter().filter_map(|ring| ring.seat.as_ref());
        let siblings: Vec<_> = seats.filter(|seat| !seat.is_light).map(Seat::cpu).collect();
        let ring = &mut self.rings[usize::from(index)];
        if ring.seat.is_none() && self.device.is_polled(index) {
            let memory = &environment.memory;
            ring.seat = Some(self.tenant.seat(&Wish {
                queue: index,
                siblings: &siblings,
                is_light: self.device.is_light(index),
                cpu: ring.destination.take(),
                is_near: Some(&|node| self.device.is_near(node)),
                home: Some(&|| memory.map.node_of(memory.guest_address(addresses.descriptor)?)),
            })?);
        }
        let cpu = ring.seat.as_ref().map(Seat::cpu);
        let features = environment.features;
        let packed = Layout::of(features) == Layout::Packed;
        self.report.queue_started(QueueStatus { index, size, packed, cpu, error: None });

        self.residence.arrive();
        ring.call.iter().chain(&ring.error).for_each(|fd| fd.watch_for(&self.report));

        let [descriptors, driver, device] = areas(addresses, &environment.memory)?;
        let mut config = QueueConfig::new(size, Areas::new(descriptors, driver, device), features);
        let is_first_run = !std::mem::replace(&mut ring.has_run, true);
        if let Some(position) = ring.position {
            config = config.position(position);
        }
        if let Some(Log { log, .. }) = &environment.dirty_log
            && environment.has(VhostUserVirtioFeatures::LOG_ALL)
        {
            config = config.dirty_log(log.clone());
            // An earlier process may have been killed between a store to the ring and its mark.
            if is_first_run {
                match Layout::of(features) {
                    Layout::Split => {
                        log.mark(device, USED_FIELDS + USED_ELEMENT * usize::from(size))
                    }
                    Layout::Packed => log.mark(descriptors, DESCRIPTOR * usize::from(size)),
                }
            }
        }
        match environment.inflight().map(|region| region.log(index, size)) {
            Some(Some(log)) => {
                if std::mem::take(&mut ring.log_is_stale) {
                    log.forget();
                }
                config = config.inflight(log);
            }
            Some(None) => self.report.error(format_args!(
                "queue {index} does not fit the in-flight log, and would not survive a crash"
            )),
            None => {}
        }

        let assignment = Assignment {
            device: self.device.clone(),
            report: self.report.clone(),
            team: ring.seat.as_ref().map(Seat::team).unwrap_or_default(),
            index,
            features,
            config,
            memory: environment.memory.map.clone(),
            kick: ring.kick.clone(),
            call: ring.call.clone(),
            error: ring.error.clone(),
        };
        let device = self.device.clone();
        ring.worker = Some(match &ring.seat {
            Some(seat) => seat.run(move |core| device.start_queue(assignment, Some(core))).await?,
            None => device.start_queue(assignment, None)?,
        });
        Ok(())
    }
}

impl Vring {
    fn stop(&mut self) {
        self.log_is_stale |= self.started;
        (self.started, self.kick, self.seat) = (false, None, None);
    }
}

fn areas(addresses: VhostUserVringAddr, memory: &Memory) -> io::Result<[GuestAddr; 3]> {
    let locate = |address: u64| {
        let outside =
            || io::Error::other(format!("ring address {address:#x} is not in shared memory"));
        memory.guest_address(address).ok_or_else(outside)
    };
    Ok([locate(addresses.descriptor)?, locate(addresses.available)?, locate(addresses.used)?])
}
