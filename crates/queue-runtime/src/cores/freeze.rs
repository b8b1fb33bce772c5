//! Holding devices still, so that another process can go on with their clients.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use super::Cores;
use super::Handover;
use super::device::{Command, Mailbox, RunState};

/// How long senders wait for receivers to be ready, if one is stuck.
const THAW_TIMEOUT: Duration = Duration::from_millis(100);

/// How long devices that have drained wait for the next one, before they run again meanwhile.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(50);

/// Why devices cannot be handed over. Each is named by its kind and name, as in `blk.vda`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandoverError {
    /// These devices did not drain in time.
    #[error("requests of {} are still unfinished", .0.join(", "))]
    Busy(Vec<String>),
    /// This device's client cannot be exported or imported.
    #[error("{0} cannot be handed over: {1}")]
    Device(String, io::Error),
    /// The handover is not one that [`Frozen::export`] has made.
    #[error("the description of the VMMs is malformed")]
    Malformed,
}

/// The names of the devices that a freeze covers, or `None` for all devices.
type Scope = Option<BTreeSet<String>>;

/// The freezes and trial drains that are in effect.
#[derive(Debug, Default)]
pub(super) struct Freezes {
    of_all: usize,
    by_name: BTreeMap<String, usize>,
    trials: usize,
}

impl Freezes {
    pub(super) fn is_empty(&self) -> bool {
        self.of_all == 0 && self.by_name.is_empty()
    }

    pub(super) fn covers(&self, device: &str) -> bool {
        self.of_all > 0 || self.by_name.contains_key(device)
    }

    /// Whether something waits, or soon will, for the device to take its commands.
    pub(super) fn awaits(&self, device: &str) -> bool {
        self.trials > 0 || self.covers(device)
    }

    fn add(&mut self, scope: &Scope) {
        self.of_all += usize::from(scope.is_none());
        scope.iter().flatten().for_each(|name| *self.by_name.entry(name.clone()).or_default() += 1);
    }

    fn remove(&mut self, scope: &Scope) {
        self.of_all -= usize::from(scope.is_none());
        for name in scope.iter().flatten() {
            if let Some(count) = self.by_name.remove(name).filter(|&count| count > 1) {
                self.by_name.insert(name.clone(), count - 1);
            }
        }
    }
}

/// While this lasts, its devices run no queue and answer no client. That also holds for those that
/// start meanwhile.
#[derive(Debug)]
#[must_use]
pub struct Frozen {
    cores: Cores,
    scope: Scope,
    has_drained: bool,
}

/// Devices that were given a command, each with the channel of its reply.
type Replies<T> = Vec<(Mailbox, Receiver<T>)>;

impl Cores {
    /// Stops every queue, once its requests in flight are done or are left in the in-flight log.
    /// Devices that drain at once run on while a slow one drains, and stop after it. If that takes
    /// longer than `timeout`, all go on.
    ///
    /// This blocks, as do the other steps of a handover, so none is for the cores' own threads.
    #[doc(hidden)]
    pub fn freeze(&self, timeout: Duration) -> Result<Frozen, HandoverError> {
        self.freeze_scope(None, timeout)
    }

    /// Freezes only the devices with these names, such as `blk.vda`, as [`Self::freeze`] does.
    #[doc(hidden)]
    pub fn freeze_devices(
        &self,
        names: BTreeSet<String>,
        timeout: Duration,
    ) -> Result<Frozen, HandoverError> {
        self.freeze_scope(Some(names), timeout)
    }

    /// Finds the devices that a freeze would wait for in vain. Each device that is not frozen
    /// drains and goes on at once, so none waits for another.
    #[doc(hidden)]
    pub fn check_drain(&self, timeout: Duration) -> Result<(), HandoverError> {
        let mut pool = self.pool.lock();
        pool.freezes.trials += 1;
        let devices = pool.running_devices(|_| true);
        drop(pool);
        let drain = |device: &Mailbox| {
            let (sender, reply) = mpsc::channel();
            let commands =
                [(RunState::ReceiveOnly, sender), (RunState::Running, mpsc::channel().0)]
                    .map(|(state, sender)| (device.clone(), Command::SetRunState(state, sender)));
            (commands, (device.clone(), reply))
        };
        let (commands, replies): (Vec<_>, _) = devices.iter().map(drain).unzip();
        self.deliver(commands.into_iter().flatten().collect());
        let drained = await_all(replies, Instant::now(), timeout);
        self.pool.lock().freezes.trials -= 1;
        drained
    }

    fn freeze_scope(&self, scope: Scope, timeout: Duration) -> Result<Frozen, HandoverError> {
        let (start, mut pool) = (Instant::now(), self.pool.lock());
        let devices = pool.running_devices(|name| includes(&scope, name));
        pool.freezes.add(&scope);
        drop(pool);
        let mut frozen = Frozen { cores: self.clone(), scope, has_drained: false };
        let mut running = devices.clone();
        loop {
            let (drained, stragglers) =
                split_off_stragglers(self.set_run_states(&running, RunState::ReceiveOnly));
            if stragglers.is_empty() {
                break;
            }
            self.set_run_states(&drained, RunState::Running);
            await_all(stragglers, start, timeout)?;
            running = drained;
        }
        await_all(self.set_run_states(&devices, RunState::Stopped), start, timeout)?;
        frozen.has_drained = true;
        Ok(frozen)
    }

    /// Gives each device the client that the device of the same kind and name had, unless it has
    /// had a client already. A VMM that has damaged the memory that it shared is left out, as its
    /// device's status says.
    #[doc(hidden)]
    pub fn import(&self, handover: Handover) -> Result<(), HandoverError> {
        let devices = self.pool.lock().devices().clone();
        let devices: BTreeMap<_, _> = devices.iter().map(|it| (&*it.name, it)).collect();
        let (mut commands, mut replies, mut missing) = (Vec::new(), Vec::new(), None);
        for (name, records) in handover.into_devices().ok_or(HandoverError::Malformed)? {
            let Some(&device) = devices.get(&*name) else {
                missing = Some(HandoverError::Device(name, io::Error::other("it is not served")));
                continue;
            };
            let (sender, reply) = mpsc::channel();
            commands.push((device.clone(), Command::Import(records, sender)));
            replies.push((name, reply));
        }
        self.deliver(commands);
        let outcomes = replies.into_iter().map(|(name, reply)| match reply.recv() {
            Ok(Err(cause)) => Err(HandoverError::Device(name, cause)),
            _ => Ok(()),
        });
        outcomes.fold(missing.map_or(Ok(()), Err), Result::and)
    }

    fn set_run_states(&self, devices: &[Mailbox], run_state: RunState) -> Replies<()> {
        self.ask(devices, |sender| Command::SetRunState(run_state, sender))
    }

    /// The last device to be asked comes first, so that waiting for each in turn takes few wake-ups.
    fn ask<T>(
        &self,
        devices: &[Mailbox],
        command: impl Fn(mpsc::Sender<T>) -> Command,
    ) -> Replies<T> {
        let ask = |device: &Mailbox| {
            let (sender, reply) = mpsc::channel();
            ((device.clone(), command(sender)), (device.clone(), reply))
        };
        let (commands, mut replies): (_, Vec<_>) = devices.iter().map(ask).unzip();
        self.deliver(commands);
        replies.reverse();
        replies
    }

    /// Sends the commands from the devices' own thread, which then wakes once for all of them.
    fn deliver(&self, commands: Vec<(Mailbox, Command)>) {
        let send = |(device, command): (Mailbox, _)| device.send(command);
        self.control.handle().send(move |_| commands.into_iter().for_each(send));
    }
}

fn includes(scope: &Scope, device: &str) -> bool {
    scope.as_ref().is_none_or(|names| names.contains(device))
}

/// Waits for as long as devices keep obeying. Returns those that have, and the replies of the rest.
fn split_off_stragglers(mut replies: Replies<()>) -> (Vec<Mailbox>, Replies<()>) {
    let mut obeyed = Vec::new();
    while let Some((_, first)) = replies.first() {
        let _ = first.recv_timeout(STRAGGLER_TIMEOUT);
        let before = obeyed.len();
        let done =
            replies.extract_if(.., |(_, reply)| reply.try_recv() != Err(TryRecvError::Empty));
        obeyed.extend(done.map(|(device, _)| device));
        if obeyed.len() == before {
            break;
        }
    }
    (obeyed, replies)
}

/// Fails with the names of the devices that have not obeyed within `timeout` of `start`.
fn await_all(
    mut replies: Replies<()>,
    start: Instant,
    timeout: Duration,
) -> Result<(), HandoverError> {
    replies.retain(|(_, reply)| {
        reply.recv_timeout(timeout.saturating_sub(start.elapsed()))
            == Err(RecvTimeoutError::Timeout)
    });
    let mut busy: Vec<_> = replies.iter().map(|(device, _)| device.name.to_string()).collect();
    busy.sort();
    if busy.is_empty() { Ok(()) } else { Err(HandoverError::Busy(busy)) }
}

impl Frozen {
    /// Gives all that [`Cores::import`] needs to go on with the frozen devices' clients. They stay
    /// connected here too: once another process serves them, this one must end without dropping
    /// `self`, or stop the devices first.
    pub fn export(&self) -> Result<Handover, HandoverError> {
        let (mut devices, mut all) =
            (self.cores.pool.lock().devices().clone(), Handover::default());
        devices.retain(|device| includes(&self.scope, &device.name));
        for (Mailbox { name, .. }, reply) in self.cores.ask(&devices, Command::Export) {
            let failed = |cause| HandoverError::Device(name.to_string(), cause);
            if let Ok(device) = reply.recv() {
                all.add_device(&name, device.map_err(failed)?);
            }
        }
        Ok(all)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let mut pool = self.cores.pool.lock();
        pool.freezes.remove(&self.scope);
        let devices = pool.running_devices(|name| includes(&self.scope, name));
        drop(pool);
        if !self.has_drained {
            // Most of them run again already, and must not wait for the one that is stuck.
            self.cores.set_run_states(&devices, RunState::Running);
            return;
        }
        for run_state in [RunState::ReceiveOnly, RunState::Running] {
            let replies = self.cores.set_run_states(&devices, run_state);
            // A device that is late takes the command all the same.
            let _ = await_all(replies, Instant::now(), THAW_TIMEOUT);
        }
    }
}

#[cfg(test)]
mod tests;
