//! A device's rings as the front end has described them, and their workers ("Ring states").
//!
//! A ring runs while it is started and enabled. To change anything that a running ring depends
//! on, the session pauses it, makes the change and resumes. A ring that other queues fill would
//! lose what they have for it meanwhile, so it is only *outdated*: it runs on as it was until it
//! resumes, which is before the front end has its answer.

mod environment;
mod export;
mod start;
mod stop;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use executor::Local;
use guest_mem::DirtyLog;
use vhost::vhost_user::message::{VhostUserVirtioFeatures, VhostUserVringAddr};
use virtq::{Layout, Position};

pub(super) use self::environment::Environment;
use self::environment::areas;
use super::error::Error;
use super::eventfd::EventFd;
use super::memory::Log;
use super::message::Setting;
use super::migration::MigrationState;
use crate::device::Device;
use crate::report::{QueueStatus, Report};
use crate::running::Running;
use crate::worker::QueueStart;
use queue_runtime::{DeviceHandle, PlacementHint, QueuePlacement, RunState};

/// The bytes of a descriptor, of an element of a used ring, and of a split ring's other fields
/// (virtio 1.2, 2.7).
const DESCRIPTOR: usize = 16;
const USED_ELEMENT: usize = 8;
const RING_FIELDS: usize = 6;

#[derive(Default)]
struct Vring {
    size: Option<u16>,
    addresses: Option<VhostUserVringAddr>,
    position: Option<Position>,
    /// The front end has given the position, and the ring has yet to start from it.
    is_placed: bool,
    /// Set from `SET_VRING_KICK` to `GET_VRING_BASE`.
    started: bool,
    enabled: bool,
    kick: Option<EventFd>,
    call: Option<EventFd>,
    error: Option<EventFd>,
    /// The front end stopped the ring, so it, not the in-flight log, knows where it goes on.
    log_is_stale: bool,
    /// `GET_VRING_BASE` has stopped the ring, and other rings have yet to stop.
    awaits_token: bool,
    /// The ring was stopped after it had been used, so if it starts as new the device has been reset.
    was_used: bool,
    /// Whether the ring has run since this front end connected.
    has_run: bool,
    /// The ring's core, which it keeps over a pause.
    placement: Option<QueuePlacement>,
    /// The CPU on which the ring is to be placed next.
    destination: Option<usize>,
    worker: Option<Running>,
    /// The ring's worker is to be replaced.
    is_outdated: bool,
}

pub(super) struct Vrings {
    rings: Vec<Vring>,
    run_state: RunState,
    device: Arc<dyn Device>,
    report: Arc<Report>,
    handle: Arc<DeviceHandle>,
    pub(super) migration: MigrationState,
    /// A ring has stopped since the dirty log came, so the front end may have stopped reading that.
    is_log_abandoned: bool,
}

impl Vrings {
    pub(super) fn new(
        device: Arc<dyn Device>,
        report: Arc<Report>,
        handle: Arc<DeviceHandle>,
        local: Local,
    ) -> Self {
        let rings = (0..device.max_queues()).map(|_| Vring::default()).collect();
        let migration = MigrationState::new(device.clone(), report.clone(), handle.clone(), local);
        Self {
            rings,
            run_state: RunState::Running,
            device,
            report,
            handle,
            migration,
            is_log_abandoned: false,
        }
    }

    /// Drains the rings that are not to run, and keeps them from resuming.
    pub(super) async fn set_run_state(&mut self, run_state: RunState) {
        self.run_state = run_state;
        match run_state {
            RunState::Running => self.migration.resume(),
            RunState::ReceiveOnly => self.outdate_all().await,
            RunState::Stopped => self.pause(0..self.rings.len()).await,
        }
    }

    /// Drains the rings that are polled, and has the others start afresh when they resume.
    pub(super) async fn outdate_all(&mut self) {
        self.outdate(0..self.rings.len()).await;
    }

    /// Drains the rings and frees their placements, so that they are placed afresh when they resume.
    pub(super) async fn unplace_all(&mut self) {
        self.outdate_all().await;
        self.rings.iter_mut().for_each(|ring| ring.placement = None);
    }

    /// Drains one ring and frees its placement, so that it resumes on `cpu`.
    pub(super) async fn unplace(&mut self, index: u16, cpu: usize) {
        let at = usize::from(index);
        if self.rings.get(at).is_some_and(|ring| ring.placement.is_some()) {
            self.pause(at..at + 1).await;
            (self.rings[at].placement, self.rings[at].destination) = (None, Some(cpu));
        }
    }

    /// Changes a ring's setting, and leaves the ring paused or outdated.
    pub(super) async fn set(&mut self, index: u32, setting: Setting) -> Result<(), Error> {
        let at = self.find(index)?;
        match setting {
            Setting::Size(_) | Setting::Base(_) => self.pause(at..at + 1).await,
            Setting::Call(_) | Setting::Error(_) => self.outdate(at..at + 1).await,
            _ => self.outdate(at..at + 1).await,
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

    /// QEMU starts a device's rings before it sends a new log, so the last may have marks that it
    /// has not seen.
    pub(super) async fn set_dirty_log(
        &mut self,
        log: Log<DirtyLog>,
        environment: &mut Environment,
    ) {
        self.outdate_all().await;
        let (bitmap, last) = (log.log.clone(), environment.dirty_log.replace(log));
        self.resume(environment).await;
        if std::mem::take(&mut self.is_log_abandoned) {
            last.inspect(|last| bitmap.absorb(&last.log));
        }
    }

    /// Stops and disables every ring. Call descriptors stay, as QEMU sends some only once.
    pub(super) async fn reset(&mut self) {
        self.pause(0..self.rings.len()).await;
        for ring in &mut self.rings {
            ring.stop();
            (ring.enabled, ring.awaits_token) = (false, false);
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
            let is_held = match self.run_state {
                RunState::Running => false,
                RunState::ReceiveOnly => self.device.is_polled(index),
                RunState::Stopped => true,
            };
            match (ring.size, ring.addresses) {
                _ if ring.worker.is_some() && !is_outdated || is_held && ring.started => {}
                // Most of a device's rings are never used.
                (None, _) => {}
                (_, Some(addresses)) if environment.awaits_log(addresses) => {
                    self.pause(at..at + 1).await;
                    self.report.queue_stopped(index);
                }
                (Some(size), Some(addresses))
                    if ring.started && (ring.enabled || always_enabled) =>
                {
                    if let Err(cause) = self.run(index, size, addresses, environment).await {
                        self.pause(at..at + 1).await;
                        self.report.queue_failed(index, cause);
                    }
                }
                _ => {
                    self.pause(at..at + 1).await;
                    self.report.queue_stopped(index);
                }
            }
        }
    }

    fn find(&self, index: u32) -> Result<usize, Error> {
        let (at, count) = (index as usize, self.rings.len());
        if at < count { Ok(at) } else { Err(Error::NoQueue { index, count }) }
    }

    async fn outdate(&mut self, which: Range<usize>) {
        let workers = self.rings[which.clone()].iter().filter_map(|ring| ring.worker.as_ref());
        workers.for_each(|worker| worker.request_stop());
        for at in which {
            match self.rings[at].worker {
                Some(Running::Attached(_)) => self.rings[at].is_outdated = true,
                Some(_) => self.pause(at..at + 1).await,
                None => {}
            }
        }
    }

    async fn pause(&mut self, which: Range<usize>) {
        let rings = &mut self.rings[which];
        rings.iter().filter_map(|ring| ring.worker.as_ref()).for_each(|it| it.request_stop());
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
        let placements = self.rings.iter().filter_map(|ring| ring.placement.as_ref());
        let siblings: Vec<_> =
            placements.filter(|placement| !placement.is_light()).map(QueuePlacement::cpu).collect();
        let ring = &mut self.rings[usize::from(index)];
        if ring.placement.is_none() && self.device.is_polled(index) {
            let memory = &environment.memory;
            ring.placement = Some(self.handle.place(&PlacementHint {
                queue: index,
                siblings: &siblings,
                is_light: self.device.is_light(index),
                cpu: ring.destination.take(),
                is_near: Some(&|node| self.device.is_near(node)),
                home: Some(&|| memory.map.node_of(memory.guest_address(addresses.descriptor)?)),
            })?);
        }
        let cpu = ring.placement.as_ref().map(QueuePlacement::cpu);
        let features = environment.features;
        let packed = Layout::of(features) == Layout::Packed;
        self.report.queue_started(QueueStatus { index, size, packed, cpu, error: None });

        self.migration.arrive();
        ring.call.iter().chain(&ring.error).for_each(|fd| fd.watch_for(&self.report));

        let [descriptors, driver, device] = areas(addresses, &environment.memory)?;
        let mut config = environment.config(size, addresses, ring.position)?;
        let is_first_run = !std::mem::replace(&mut ring.has_run, true);
        // An earlier process may have been killed between a store to the ring and its mark.
        if let Some(log) = environment.dirty_log().filter(|_| is_first_run) {
            let size = usize::from(size);
            match Layout::of(features) {
                Layout::Split => {
                    log.mark(driver, RING_FIELDS + size_of::<u16>() * size);
                    log.mark(device, RING_FIELDS + USED_ELEMENT * size);
                }
                Layout::Packed => log.mark(descriptors, DESCRIPTOR * size),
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

        let start = QueueStart {
            device: self.device.clone(),
            report: self.report.clone(),
            group: ring.placement.as_ref().map(QueuePlacement::group).unwrap_or_default(),
            index,
            features,
            config,
            memory: environment.memory.map.clone(),
            kick: ring.kick.clone(),
            call: ring.call.clone(),
            error: ring.error.clone(),
        };
        let device = self.device.clone();
        ring.worker = Some(match &ring.placement {
            Some(placement) => {
                placement.run(move |core| device.start_queue(start, Some(core))).await?
            }
            None => device.start_queue(start, None)?,
        });
        Ok(())
    }
}

impl Vring {
    fn stop(&mut self) {
        self.log_is_stale |= self.started;
        (self.started, self.kick, self.placement) = (false, None, None);
    }
}
