//! Keeps track of what a driver has configured, such as a disk's cache mode.
//!
//! A front end reports only changes. So after a reconnection or a migration it does not say what
//! its driver chose before, and a wrong guess could lose a guest's writes.

use std::sync::Arc;

use virtq::{InflightRegion, Layout, Position};
use zerocopy::{FromBytes, IntoBytes};

use super::handover::{Handover, request};
use crate::device::Device;

const UNKNOWN: u64 = 0;

/// Where a new packed ring starts. Some front ends say 0 for that too.
const PACKED_START: Position = Position(0x8000);

pub(super) struct DriverState {
    device: Arc<dyn Device>,
    /// Whether the guessing is over.
    settled: bool,
}

impl DriverState {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        device.set_driver_state(UNKNOWN);
        Self { device, settled: false }
    }

    /// A front end reads the configuration when it sets up a machine, which is probably new.
    pub(super) fn config_is_read(&self) {
        if !self.settled {
            self.device.set_driver_state(self.device.initial_driver_state());
        }
    }

    pub(super) fn config_was_written(&mut self) {
        self.settled = true;
    }

    /// What an earlier process logged is better than a guess.
    pub(super) fn log_arrived(&mut self, log: &InflightRegion) {
        if !self.settled && log.device_state() != UNKNOWN {
            self.device.set_driver_state(log.device_state());
            self.settled = true;
        }
    }

    /// A first ring that is not at its start has run elsewhere, so the machine is not new.
    pub(super) fn ring_starts_at(&mut self, index: u32, base: Position, layout: Layout) {
        let is_new = base == Position(0) || (base, layout) == (PACKED_START, Layout::Packed);
        if !self.settled && !is_new {
            self.device.set_driver_state(UNKNOWN);
        }
        self.settled = true;
        self.device.ring_starts(index, is_new);
    }

    pub(super) fn export(&self, handover: &mut Handover) {
        handover.add(request::DRIVER, [self.device.driver_state(), self.settled.into()].as_bytes());
    }

    pub(super) fn import(&mut self, record: &[u8]) -> Option<()> {
        let ([state, settled], _) = <[u64; 2]>::read_from_prefix(record).ok()?;
        self.device.set_driver_state(state);
        self.settled = settled != 0;
        Some(())
    }

    pub(super) fn save(&self, log: Option<&InflightRegion>) {
        self.device.save_driver_state(log);
    }
}
