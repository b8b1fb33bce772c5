//! What all of a controller's queues share: its LUNs, and what its driver has done to them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use virtq::InflightRegion;

use super::command::{self, Action, Cdb, DataOut, Disk, Flag, Sense, State};
use super::events::{Backlog, LunEvent};
use super::lun::Unit;
use super::mailbox::{Completions, Mailbox, Message, Subscribers};
use super::saved_state::SavedState;
use super::wire::{CONTROL_QUEUE, FIXED_QUEUES, Response};
use super::{LunAddress, ScsiError};
use crate::Limit;
use crate::interrupts::Coalescing;
use crate::report::Report;

#[derive(Debug)]
pub(super) struct Controller {
    pub(super) report: Arc<Report>,
    pub(super) coalescing: Coalescing,
    shared: Mutex<Shared>,
    backlog: Mutex<Backlog>,
}

#[derive(Debug, Default)]
struct Shared {
    units: BTreeMap<LunAddress, Arc<Unit>>,
    /// Addresses whose last LUN is still draining.
    leaving: BTreeSet<LunAddress>,
    queues: Subscribers,
    /// The request rings that are set up or have run, and take no messages now.
    paused: BTreeSet<u32>,
    /// The messages that paused rings are to find when they run again, with the rings yet to get each.
    undelivered: Vec<(Message, BTreeSet<u32>)>,
    log: Option<InflightRegion>,
    /// Whether it is settled that the driver has run before this connection.
    is_restored: bool,
    /// The rings that have started since the driver was last new.
    started: BTreeSet<u32>,
}

/// The plan for a command whose target exists.
pub(super) struct Planned {
    pub(super) unit: Option<Arc<Unit>>,
    pub(super) action: Result<Action, Sense>,
}

impl Shared {
    /// Called before the command that made a change completes, so no guest relies on a change that
    /// the log does not have.
    fn record(&self) {
        if let Some(log) = &self.log {
            log.set_device_state(self.saved_state().0);
        }
    }

    fn saved_state(&self) -> SavedState {
        SavedState::of(self.units.values().map(|unit| (unit.address, unit.state())))
    }

    fn change(&self, luns: RangeInclusive<LunAddress>, change: impl Fn(&mut State)) {
        self.units.range(luns).for_each(|(_, unit)| unit.change(&change));
        self.record();
    }

    /// A target has one list, so a driver that has read it need not hear of it from each LUN.
    fn list_was_read(&self, address: LunAddress) {
        self.change(address.siblings(), |state| state.set(Flag::LunsChanged, false));
    }
}

impl Controller {
    pub(super) fn new(name: &str) -> Self {
        let (coalescing, shared, backlog) = Default::default();
        Self { report: Arc::new(Report::new(name)), coalescing, shared, backlog }
    }

    pub(super) fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock()
    }

    pub(super) fn unit(&self, address: LunAddress) -> Option<Arc<Unit>> {
        self.shared.lock().units.get(&address).cloned()
    }

    pub(super) fn units(&self) -> Vec<Arc<Unit>> {
        self.shared.lock().units.values().cloned().collect()
    }

    pub(super) fn add(&self, unit: Unit) -> Result<(), ScsiError> {
        let (mut shared, address) = (self.shared.lock(), unit.address);
        if shared.units.contains_key(&address) || shared.leaving.contains(&address) {
            return Err(ScsiError::Occupied(address));
        }
        if let Some(twin) = shared.units.values().find(|other| other.serial == unit.serial) {
            return Err(ScsiError::SameSerial(unit.serial, twin.address));
        }
        // A driver that knew another disk here must not go on as if this were the same.
        unit.change(|state| state.set(Flag::PowerOn, true));
        shared.change(address.siblings(), |state| state.set(Flag::LunsChanged, true));
        shared.units.insert(address, Arc::new(unit));
        shared.record();
        self.backlog().push(address, LunEvent::Added);
        Ok(())
    }

    /// Takes a LUN out, and ends once no queue has a command for it or holds on to it.
    pub(super) async fn remove(&self, address: LunAddress) -> Option<Arc<Unit>> {
        let (completion, completions) = Completions::new();
        let unit = {
            let mut shared = self.shared.lock();
            let unit = shared.units.remove(&address)?;
            shared.leaving.insert(address);
            shared.change(address.siblings(), |state| state.set(Flag::LunsChanged, true));
            shared.queues.broadcast(Message::RemoveLun(address, completion));
            self.backlog().push(address, LunEvent::Removed);
            unit
        };
        completions.wait().await;
        self.shared.lock().leaving.remove(&address);
        Some(unit)
    }

    pub(super) fn set_limits(
        &self,
        address: LunAddress,
        limits: &[Limit],
    ) -> Result<(), ScsiError> {
        self.unit(address).ok_or(ScsiError::Vacant(address))?.meter.set_limits(limits);
        Ok(())
    }

    /// Takes out every LUN of a controller whose queues have stopped.
    pub(super) fn remove_all(&self) -> impl Iterator<Item = Arc<Unit>> + use<> {
        std::mem::take(&mut self.shared.lock().units).into_values()
    }

    /// Tells the driver of each LUN that has grown.
    pub(super) fn refresh(&self) {
        let shared = self.shared.lock();
        for unit in shared.units.values().filter(|unit| unit.resize()) {
            unit.change(|state| state.set(Flag::CapacityChanged, true));
            self.backlog().push(unit.address, LunEvent::Resized);
        }
        shared.record();
    }

    pub(super) fn join(&self, ring: u16, mailbox: &Arc<Mailbox>) {
        let mut shared = self.shared.lock();
        shared.queues.join(mailbox);
        shared.paused.remove(&ring.into());
        shared.undelivered.retain_mut(|(message, rings)| {
            if message.is_awaited() && rings.remove(&ring.into()) {
                mailbox.post(message.clone());
            }
            message.is_awaited() && !rings.is_empty()
        });
    }

    /// Marks a ring as paused. No task management function reaches its mailbox after this.
    pub(super) fn leave(&self, ring: u16) {
        self.shared.lock().paused.insert(ring.into());
    }

    /// Sends the message to every request queue. One that is paused has commands in its ring too, and
    /// gets the message before it looks at any.
    pub(super) fn broadcast(&self, message: Message) {
        let mut shared = self.shared.lock();
        shared.queues.broadcast(message.clone());
        shared.undelivered.retain(|(message, _)| message.is_awaited());
        if !shared.paused.is_empty() {
            let rings = shared.paused.clone();
            shared.undelivered.push((message, rings));
        }
    }

    /// `Ok` if there is a LUN at `address`, and otherwise what is missing.
    pub(super) fn find(&self, address: LunAddress) -> Response {
        let shared = self.shared.lock();
        if shared.units.contains_key(&address) {
            Response::Ok
        } else if shared.units.range(address.siblings()).next().is_some() {
            Response::IncorrectLun
        } else {
            Response::BadTarget
        }
    }

    /// Whether cores on `node` are near the data of every LUN.
    pub(super) fn is_near(&self, node: u32) -> bool {
        self.shared.lock().units.values().all(|unit| unit.bdev.is_near(node))
    }

    /// Puts LUNs back to their default settings, with `attention` for their next command.
    pub(super) fn reset(&self, luns: RangeInclusive<LunAddress>, attention: Flag) {
        self.shared.lock().change(luns, |state| {
            state.reset();
            state.set(attention, true);
        });
    }

    /// Decodes any command, and makes the changes of state that it asks for. `None` if there is
    /// no such target.
    ///
    /// A command with the LUN's `mark` was accepted before its ring last stopped, so it gets no unit
    /// attention. Linux would fail it for one if it had been held for a few minutes.
    pub(super) fn plan(
        &self,
        address: LunAddress,
        cdb: &Cdb,
        out: DataOut<'_>,
        mark: Option<u64>,
    ) -> Option<Planned> {
        let shared = self.shared.lock();
        let siblings = shared.units.range(address.siblings());
        siblings.clone().next()?;
        let luns = || siblings.map(|(address, _)| address.lun()).collect();
        let Some(unit) = shared.units.get(&address) else {
            let mut state = State(Flag::LunsChanged as u16);
            let action = command::plan(cdb, out, None, &mut state, luns);
            if !state.has(Flag::LunsChanged) {
                shared.list_was_read(address);
            }
            return Some(Planned { unit: None, action });
        };
        let disk = Disk {
            geometry: unit.geometry(),
            serial: &unit.serial,
            granule: unit.bdev.info().granule().into(),
            write_cache: unit.write_cache,
            extent: &|offset| {
                let extent = unit.bdev.extent(offset);
                (!extent.is_allocated(), extent.size())
            },
        };
        let before = unit.state();
        let plan = |state: &mut State| command::plan(cdb, out, Some(&disk), state, luns);
        let is_resumed = before.needs_attention() && mark == Some(unit.mark());
        let action =
            unit.change(
                |state| if is_resumed { state.deferring_attentions(plan) } else { plan(state) },
            );
        if unit.state() != before {
            shared.record();
        }
        if before.has(Flag::LunsChanged) && !unit.state().has(Flag::LunsChanged) {
            shared.list_was_read(address);
        }
        Some(Planned { unit: Some(unit.clone()), action })
    }

    /// Forgets the driver's settings and events, since a new driver scans everything.
    ///
    /// After a reset of the same machine, a cache that it knew of stays: a guest that resumes from
    /// suspension does not ask again, and would be slow for no reason.
    pub(super) fn forget_driver(&self, is_same_machine: bool) {
        let mut shared = self.shared.lock();
        for unit in shared.units.values() {
            unit.change(|state| {
                state.reset();
                state.clear_attentions();
                state.set_cache(state.cache().filter(|&on| on && is_same_machine));
            });
        }
        shared.record();
        (shared.log, shared.is_restored, shared.started, shared.paused) = Default::default();
        self.backlog().clear();
    }

    /// Restores the state of a driver that has run before, and has missed whatever happened since.
    pub(super) fn restore(&self, saved_state: SavedState) {
        let mut shared = self.shared.lock();
        let all = shared.units.keys().copied();
        for unit in shared.units.values() {
            unit.change(|state| saved_state.restore(unit.address, all.clone(), state));
        }
        self.backlog().mark_missed(all);
        shared.is_restored = true;
        shared.record();
    }

    /// A ring that has been used, and not here, gives away a driver that has run elsewhere.
    pub(super) fn ring_starts(&self, index: u32, is_new: bool) {
        let mut shared = self.shared.lock();
        // A VMM sets the control ring up first, and then each that the driver has now.
        if index == u32::from(CONTROL_QUEUE) {
            shared.paused.clear();
        } else if index >= FIXED_QUEUES.into() {
            shared.paused.insert(index);
        }
        if shared.started.insert(index) && !is_new && !shared.is_restored {
            drop(shared);
            self.restore(SavedState::WORST);
        }
    }

    pub(super) fn saved_state(&self) -> SavedState {
        self.shared.lock().saved_state()
    }

    /// Keeps the saved state in `log` from now on.
    pub(super) fn record_in(&self, log: Option<&InflightRegion>) {
        let mut shared = self.shared.lock();
        shared.log = log.cloned();
        shared.record();
    }
}
