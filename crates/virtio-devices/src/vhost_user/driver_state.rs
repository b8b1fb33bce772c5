//! Keeps track of what a driver has configured, such as a disk's cache mode.
//!
//! A front end reports only changes. So after a reconnection or a migration it does not say what
//! its driver chose before, and a wrong guess could lose a guest's writes.

use std::collections::BTreeSet;
use std::sync::Arc;

use virtq::InflightRegion;
use zerocopy::{FromBytes, IntoBytes};

use super::handover::{Handover, request};
use crate::device::Device;

const UNKNOWN: u64 = 0;

pub(super) struct DriverState {
    device: Arc<dyn Device>,
    /// Whether the state is known, and not guessed.
    is_known: bool,
    /// The rings that have been started.
    seen: BTreeSet<u32>,
}

impl DriverState {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        device.set_driver_state(UNKNOWN);
        Self { device, is_known: false, seen: BTreeSet::new() }
    }

    fn is_settled(&self) -> bool {
        self.is_known || !self.seen.is_empty()
    }

    /// A front end reads the configuration when it sets up a machine, which is probably new.
    pub(super) fn config_is_read(&self) {
        if !self.is_settled() {
            self.device.set_driver_state(self.device.initial_driver_state());
        }
    }

    pub(super) fn config_was_written(&mut self) {
        self.is_known = true;
    }

    /// What an earlier process logged is better than a guess.
    pub(super) fn log_arrived(&mut self, log: &InflightRegion) {
        if !self.is_settled() && log.device_state() != UNKNOWN {
            self.device.set_driver_state(log.device_state());
            self.is_known = true;
        }
    }

    /// A ring that is not new when it is first seen has run elsewhere, so the machine is not new.
    pub(super) fn ring_starts(&mut self, index: u32, is_new: bool) {
        let is_guessed = !self.is_known && self.device.initial_driver_state() != UNKNOWN;
        if self.seen.insert(index) && !is_new && is_guessed {
            self.device.set_driver_state(UNKNOWN);
        }
        self.device.ring_starts(index, is_new);
    }

    /// The record ends with the `notes` on the driver's disks.
    pub(super) fn export(&self, handover: &mut Handover, notes: &[u64]) {
        let words = [&[self.device.driver_state(), self.is_settled().into()], notes].concat();
        handover.add(request::DRIVER, words.as_bytes());
    }

    /// Takes up an exported record, and returns its notes on the driver's disks.
    pub(super) fn import(&mut self, record: &[u8]) -> Option<Vec<u64>> {
        let ([state, settled], notes) = <[u64; 2]>::read_from_prefix(record).ok()?;
        self.device.set_driver_state(state);
        self.is_known = settled != 0;
        Some(notes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    pub(super) fn save(&self, log: Option<&InflightRegion>) {
        self.device.save_driver_state(log);
    }
}
