//! One front end's session: what each of its messages does.

mod transfer;

use std::sync::Arc;

use executor::Local;
use vhost::vhost_user::message::{
    VHOST_USER_CONFIG_OFFSET, VhostUserConfig, VhostUserInflight,
    VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures, VhostUserVringState,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtq::{InflightRegion, Layout};
use vm_memory::ByteValued;

use super::backend_req::ConfigChangeNotifier;
use super::connection::{Frame, Reply};
use super::driver_state::DriverState;
use super::error::Error;
use super::memory::{self, MAX_REGIONS, Memory};
use super::message::{self, Message, Setting};
use super::vrings::{Environment, Vrings};
use crate::device::Device;
use crate::report::Report;
use queue_runtime::{DeviceHandle, RunState};

const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | virtq::FEATURES | VhostUserVirtioFeatures::all().bits();

const PROTOCOL_FEATURES: Protocol = Protocol::MQ
    .union(Protocol::LOG_SHMFD)
    .union(Protocol::REPLY_ACK)
    .union(Protocol::BACKEND_REQ)
    .union(Protocol::RESET_DEVICE);

/// The most configuration space that the protocol carries.
const MAX_CONFIG: usize = 256;

/// What follows a message.
pub(super) enum Outcome {
    Reply(Reply),
    Silence,
    /// The message was refused, and the front end has no way to hear of that.
    HangUp,
}

pub(super) struct Session {
    device: Arc<dyn Device>,
    report: Arc<Report>,
    protocol: Protocol,
    driver_state: DriverState,
    config_notifier: ConfigChangeNotifier,
    environment: Environment,
    rings: Vrings,
}

impl Session {
    pub(super) fn new(
        device: Arc<dyn Device>,
        report: Arc<Report>,
        handle: Arc<DeviceHandle>,
        local: Local,
    ) -> Self {
        report.set_connected(true);
        let rings = Vrings::new(device.clone(), report.clone(), handle, local);
        Self {
            driver_state: DriverState::new(device.clone()),
            device,
            report,
            protocol: Protocol::empty(),
            config_notifier: ConfigChangeNotifier::default(),
            environment: Environment::default(),
            rings,
        }
    }

    pub(super) async fn handle(&mut self, frame: Frame) -> Outcome {
        let Frame { request, needs_reply, payload, fds } = frame;
        let result = match message::decode(request, &payload, fds) {
            Ok(message) => {
                let is_log = matches!(message, Message::SetInflightFd(..));
                let result = self.act(message).await;
                if let Some(log) = self.environment.inflight().filter(|_| is_log) {
                    self.rings.migration.restore(&log.notes());
                    self.save_disks();
                }
                result
            }
            Err(error) => Err(error),
        };
        self.driver_state.save(self.environment.inflight());
        self.rings.resume(&self.environment).await;

        if let Err(error) = &result {
            self.report.error(format_args!("refused {}: {error}", message::name(request)));
        }
        let acknowledge = needs_reply
            && self.protocol.contains(Protocol::REPLY_ACK)
            && !message::has_own_reply(request);
        match result {
            Ok(Some(reply)) => Outcome::Reply(reply),
            _ if acknowledge => Outcome::Reply(Reply::number(result.is_err().into())),
            Ok(None) => Outcome::Silence,
            Err(_) => Outcome::HangUp,
        }
    }

    /// Spreads the rings over the cores that there are now.
    pub(super) async fn place_again(&mut self) {
        self.rings.unplace_all().await;
        self.rings.resume(&self.environment).await;
    }

    pub(super) async fn move_ring(&mut self, index: u16, cpu: usize) {
        self.rings.unplace(index, cpu).await;
        self.rings.resume(&self.environment).await;
    }

    pub(super) async fn set_run_state(&mut self, run_state: RunState) {
        self.rings.set_run_state(run_state).await;
        self.rings.resume(&self.environment).await;
    }

    pub(super) fn config_changed(&mut self) {
        self.config_notifier.config_changed();
    }

    pub(super) fn save_disks(&mut self) {
        self.rings.migration.save(self.environment.inflight());
    }

    /// Drains the rings, and lets go of all that the front end shared.
    pub(super) async fn end(mut self) {
        self.rings.reset().await;
        self.rings.resume(&self.environment).await;
        self.driver_state.save(None);
        self.save_disks();
        let report = self.report.clone();
        drop(self);
        report.set_connected(false);
    }

    /// Carries out a message, which may leave rings paused. A message that is refused changes nothing.
    async fn act(&mut self, message: Message) -> Result<Option<Reply>, Error> {
        let number = |value| Ok(Some(Reply::number(value)));
        let offered = self.offered();
        let protocol = (PROTOCOL_FEATURES | self.device.protocol_features()).bits();
        let allows_duplicates = self.device.tolerates_duplicate_regions();
        match message {
            Message::GetFeatures => return number(offered),
            Message::GetProtocolFeatures => return number(protocol),
            Message::GetQueueNum => return number(self.device.max_queues().into()),
            Message::GetMaxMemSlots => return number(MAX_REGIONS as u64),
            Message::GetConfig(range) => return Ok(Some(self.config(range))),
            Message::GetInflightFd(shape) => {
                let reply = self.new_inflight(shape)?;
                // QEMU drops its log when the driver resets the device, and says nothing else.
                self.rings.migration.seems_reset();
                return Ok(Some(reply));
            }
            Message::GetVringBase { index } => return self.stop_ring(index).await.map(Some),
            Message::SetLogBase(log, file) => {
                let bitmap = memory::dirty_log(log, file)?;
                self.rings.set_dirty_log(bitmap, &mut self.environment).await;
                return Ok(Some(Reply::bytes(log.as_slice())));
            }

            Message::Nothing => {}
            Message::SendRarp(mac) if self.device.announce(mac) => {}
            Message::SendRarp(_) => return Err(Error::Unsupported),
            Message::SetMtu(mtu) => match self.device.max_mtu().ok_or(Error::Unsupported)? {
                most if mtu > most.into() => return Err(Error::Mtu { mtu, most }),
                _ => {}
            },
            Message::SetBackendReqFd(channel) => {
                self.config_notifier.set_channel(channel, self.protocol.contains(Protocol::CONFIG));
            }
            Message::SetVring { index, setting } => {
                if let (0, Setting::Kick(_)) = (index, &setting) {
                    self.config_notifier.notify_if_stale();
                }
                self.rings.set(index, setting).await?;
                if let Some(is_new) = self.rings.take_start(index, &self.environment).await {
                    self.driver_state.ring_starts(index, is_new);
                    self.save_disks();
                }
            }
            // QEMU passes on all that the guest accepted, its own transport's features included.
            Message::SetFeatures(features) if features & offered == self.environment.features => {}
            Message::SetFeatures(features) => {
                self.paused().await.features = features & offered;
                self.report.set_features(features & offered);
            }
            Message::SetProtocolFeatures(bits) => match bits & !protocol {
                0 => self.protocol = Protocol::from_bits_truncate(bits),
                others => return Err(Error::ProtocolFeatures(others)),
            },
            Message::SetConfig { offset, bytes } => {
                if !self.device.write_config(config_offset(offset), &bytes) {
                    return Err(Error::Config);
                }
                self.driver_state.config_was_written();
            }
            // Memory stays: with slots, QEMU does not send it again.
            Message::Reset => {
                self.rings.reset().await;
                self.device.reset();
                self.rings.migration.reset();
                self.save_disks();
                self.environment.inflight = None;
            }
            Message::SetMemTable(regions) => {
                let add = |memory: Memory, (region, file)| memory.with(region, file);
                let memory = regions.into_iter().try_fold(Memory::default(), add)?;
                self.paused().await.memory = memory;
            }
            Message::AddMemReg(region, _)
                if allows_duplicates && self.environment.memory.has(region) => {}
            Message::RemMemReg(region)
                if allows_duplicates && !self.environment.memory.has(region) => {}
            Message::AddMemReg(region, file) => {
                let memory = self.environment.memory.with(region, file)?;
                self.paused().await.memory = memory;
            }
            Message::RemMemReg(region) => {
                let memory = self.environment.memory.without(region)?;
                self.paused().await.memory = memory;
            }
            Message::SetInflightFd(shape, file) => {
                let region = memory::inflight_region(shape, file)?;
                self.driver_state.log_arrived(&region.log);
                self.paused().await.inflight = Some(region);
            }
        }
        Ok(None)
    }

    fn offered(&self) -> u64 {
        self.device.features() | TRANSPORT_FEATURES & !self.device.withheld_features()
    }

    /// The environment, to be changed. The rings take it up when they resume.
    async fn paused(&mut self) -> &mut Environment {
        self.rings.outdate_all().await;
        &mut self.environment
    }

    async fn stop_ring(&mut self, index: u32) -> Result<Reply, Error> {
        let position = u32::from(self.rings.stop(index, &self.environment).await?.0);
        let base = match Layout::of(self.environment.features) {
            Layout::Split => position,
            // The available position, and above it the used one.
            Layout::Packed => position | position << u16::BITS,
        };
        Ok(Reply::bytes(VhostUserVringState::new(index, base).as_slice()))
    }

    /// Fields newer than ours read as zeros. A reply with no bytes reports a bad range.
    fn config(&mut self, mut range: VhostUserConfig) -> Reply {
        self.config_notifier.config_is_read();
        self.driver_state.config_is_read();
        let mut space = self.device.read_config();
        space.resize(MAX_CONFIG, 0);
        let start = config_offset(range.offset);
        let bytes =
            space.get(start..start.saturating_add(range.size as usize)).unwrap_or_else(|| {
                self.report.error(format_args!("refused GET_CONFIG: {}", Error::Config));
                range.size = 0;
                &[]
            });
        Reply::bytes(&[range.as_slice(), bytes].concat())
    }

    fn new_inflight(&self, shape: VhostUserInflight) -> Result<Reply, Error> {
        let (queues, size, count) = (shape.num_queues, shape.queue_size, self.device.max_queues());
        if queues > count {
            return Err(Error::NoQueue { index: u32::from(queues) - 1, count: count.into() });
        }
        if size > virtq::MAX_SIZE {
            return Err(Error::QueueSize(size.into()));
        }
        let bytes = (InflightRegion::size(queues, size) + InflightRegion::NOTES_BYTES) as u64;
        let file = memory::new_inflight_file(bytes).map_err(Error::Mapping)?;
        let payload = memory::inflight_payload(VhostUserInflight::new(bytes, 0, queues, size));
        Ok(Reply { payload, fd: Some(file.into()) })
    }
}

/// Cloud Hypervisor counts from where an MMIO transport has the space, just past its largest size.
fn config_offset(offset: u32) -> usize {
    offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(offset) as usize
}
