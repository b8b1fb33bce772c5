//! What a driver and its VMM see of a controller: its features, configuration space and queues.

use std::io;
use std::sync::Arc;

use bdev::Opening;
use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use virtio_bindings::virtio_config::VIRTIO_F_IN_ORDER;
use virtq::InflightRegion;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::LunAddress;
use super::control::ControlHandler;
use super::controller::Controller;
use super::events::EventHandler;
use super::request::RequestHandler;
use super::saved_state::SavedState;
use super::wire::{
    CDB_SIZE, CONTROL_QUEUE, Config, EVENT_QUEUE, Event, F_CHANGE, F_HOTPLUG, FIXED_QUEUES,
    SENSE_SIZE,
};
use crate::device::{Device, Handler};
use crate::disk::GuestDisk;
use crate::interrupts::Coalescing;

/// All of QEMU's largest ring, so that one LUN's waiting commands keep no other's out.
const REQUEST_DEPTH: u16 = 1024;

/// Enough for the control queue's functions, and for a burst of events.
const OTHER_DEPTH: u16 = 32;

pub(super) struct ScsiDevice {
    pub(super) controller: Arc<Controller>,
    pub(super) request_queues: u16,
}

impl Device for ScsiDevice {
    fn kind(&self) -> &'static str {
        "scsi"
    }

    fn features(&self) -> u64 {
        F_HOTPLUG | F_CHANGE
    }

    /// A slow LUN would hold back the completions of all others.
    fn withheld_features(&self) -> u64 {
        1 << VIRTIO_F_IN_ORDER
    }

    fn max_queues(&self) -> u16 {
        FIXED_QUEUES + self.request_queues
    }

    fn depth(&self, index: u16) -> u16 {
        if index < FIXED_QUEUES { OTHER_DEPTH } else { REQUEST_DEPTH }
    }

    fn is_light(&self, index: u16) -> bool {
        index < FIXED_QUEUES
    }

    fn is_near(&self, node: u32) -> bool {
        self.controller.is_near(node)
    }

    fn disks(&self) -> Vec<GuestDisk> {
        self.controller.units().iter().map(|unit| unit.disk()).collect()
    }

    fn protocol_features(&self) -> Protocol {
        Protocol::INFLIGHT_SHMFD | Protocol::CONFIGURE_MEM_SLOTS
    }

    /// QEMU's defaults, for a front end that asks all the same.
    fn read_config(&self) -> Vec<u8> {
        let size = |bytes: usize| U32::new(bytes.try_into().unwrap_or_default());
        let config = Config {
            num_queues: U32::new(self.request_queues.into()),
            seg_max: 126.into(),
            max_sectors: 0xffff.into(),
            cmd_per_lun: 128.into(),
            event_info_size: size(size_of::<Event>()),
            sense_size: size(SENSE_SIZE),
            cdb_size: size(CDB_SIZE),
            max_channel: 0.into(),
            max_target: u16::from(u8::MAX).into(),
            max_lun: U32::new(LunAddress::MAX_LUN.into()),
        };
        config.as_bytes().into()
    }

    /// A driver may write the sizes of sense data and commands, but only as they are.
    fn write_config(&self, offset: usize, bytes: &[u8]) -> bool {
        self.read_config().get(offset..).is_some_and(|rest| rest.starts_with(bytes))
    }

    fn driver_state(&self) -> u64 {
        self.controller.saved_state().0
    }

    fn set_driver_state(&self, state: u64) {
        if state == 0 {
            self.controller.forget_driver(false);
        } else {
            self.controller.restore(SavedState(state));
        }
    }

    fn initial_driver_state(&self) -> u64 {
        0
    }

    fn save_driver_state(&self, log: Option<&InflightRegion>) {
        self.controller.record_in(log);
    }

    fn ring_starts(&self, index: u32, is_new: bool) {
        self.controller.ring_starts(index, is_new);
    }

    fn reset(&self) {
        self.controller.forget_driver(true);
    }

    fn coalescing(&self) -> Coalescing {
        self.controller.coalescing.clone()
    }

    fn open_queue(
        &self,
        index: u16,
        features: u64,
        opening: &Opening<'_>,
    ) -> io::Result<Box<dyn Handler>> {
        let controller = self.controller.clone();
        Ok(match index {
            CONTROL_QUEUE => Box::new(ControlHandler::new(controller, opening)),
            EVENT_QUEUE => Box::new(EventHandler::new(controller, features, opening.waker())),
            _ => Box::new(RequestHandler::new(controller, index, opening)),
        })
    }
}
