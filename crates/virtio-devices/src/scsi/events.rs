//! The event queue (virtio 1.2, 5.6.6.3).
//!
//! A driver leaves its buffers in this ring for good. One is taken only when there is an event for
//! it, so none is ever in flight to hold up a drain or to be lost in a migration.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_EVT_RESET_REMOVED, VIRTIO_SCSI_EVT_RESET_RESCAN, VIRTIO_SCSI_T_EVENTS_MISSED,
    VIRTIO_SCSI_T_PARAM_CHANGE, VIRTIO_SCSI_T_TRANSPORT_RESET,
};
use virtq::{ChainId, Queue};
use zerocopy::IntoBytes;

use super::LunAddress;
use super::command::Sense;
use super::controller::Controller;
use super::wire::{Event, F_CHANGE, F_HOTPLUG};
use crate::device::Handler;

/// With more arrivals and departures than this waiting, the driver is told to look for itself.
const MAX_BACKLOG: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LunEvent {
    Added,
    Removed,
    Resized,
}

/// The events that the driver has not been sent yet.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// The events, each at most once. A driver that rescans finds no new sizes, so those are never
    /// dropped.
    events: VecDeque<(LunAddress, LunEvent)>,
    missed: bool,
    waker: Option<Waker>,
}

impl Backlog {
    pub(super) fn push(&mut self, address: LunAddress, event: LunEvent) {
        self.events.retain(|&waiting| waiting != (address, event));
        self.events.push_back((address, event));
        if self.events.iter().filter(|(_, event)| *event != LunEvent::Resized).count() > MAX_BACKLOG
        {
            self.events.retain(|(_, event)| *event == LunEvent::Resized);
            self.missed = true;
        }
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    /// Has the driver rescan, and read the sizes of these LUNs again, since it may have missed events.
    pub(super) fn mark_missed(&mut self, luns: impl Iterator<Item = LunAddress>) {
        self.events = luns.map(|address| (address, LunEvent::Resized)).collect();
        self.missed = true;
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn clear(&mut self) {
        (self.events, self.missed) = Default::default();
    }

    fn take(&mut self) -> Option<Event> {
        if mem::take(&mut self.missed) {
            return Some(Event { kind: VIRTIO_SCSI_T_EVENTS_MISSED.into(), ..Event::default() });
        }
        let (address, event) = self.events.pop_front()?;
        let (kind, reason) = match event {
            LunEvent::Added => (VIRTIO_SCSI_T_TRANSPORT_RESET, VIRTIO_SCSI_EVT_RESET_RESCAN),
            LunEvent::Removed => (VIRTIO_SCSI_T_TRANSPORT_RESET, VIRTIO_SCSI_EVT_RESET_REMOVED),
            LunEvent::Resized => {
                let code = u16::from_le_bytes(Sense::CAPACITY_CHANGED.code());
                (VIRTIO_SCSI_T_PARAM_CHANGE, code.into())
            }
        };
        Some(Event { kind: kind.into(), nexus: address.into(), reason: reason.into() })
    }

    /// Forgets the events that a driver with these features does not take, and counts the rest.
    fn count(&mut self, features: u64) -> usize {
        let feature = |event| if event == LunEvent::Resized { F_CHANGE } else { F_HOTPLUG };
        self.events.retain(|&(_, event)| features & feature(event) != 0);
        self.events.len() + usize::from(self.missed)
    }
}

pub(super) struct EventHandler {
    controller: Arc<Controller>,
    features: u64,
}

impl EventHandler {
    pub(super) fn new(controller: Arc<Controller>, features: u64, waker: &Waker) -> Self {
        controller.backlog().waker = Some(waker.clone());
        Self { controller, features }
    }
}

impl Handler for EventHandler {
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        for &id in popped {
            let buffer = queue.chain(id).writable();
            // A buffer that is too small gets no event, which waits for the next.
            let fits = buffer.len() >= size_of::<Event>();
            let mut backlog = self.controller.backlog();
            let is_due = fits && backlog.count(self.features) > 0;
            let event = is_due.then(|| backlog.take()).flatten().unwrap_or_default();
            let written = buffer.write(0, event.as_bytes()).map_or(0, |()| size_of::<Event>());
            queue.complete(id, u32::try_from(written).unwrap_or(u32::MAX));
        }
        !popped.is_empty()
    }

    fn budget(&self) -> usize {
        self.controller.backlog().count(self.features)
    }
}
