//! Holding every device still, so that another process can go on with its VMM.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::Cores;
use super::Handover;
use super::device::{Command, Mailbox, RunState};

/// How long senders wait for receivers to be ready, if one is stuck.
const THAW_TIMEOUT: Duration = Duration::from_millis(100);

/// Why devices cannot be handed over. Each is named as `blk.NAME`, `scsi.NAME` or `port.NAME`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandoverError {
    /// These devices did not come to rest in time.
    #[error("requests of {} are still unfinished", .0.join(", "))]
    Busy(Vec<String>),
    /// This device's VMM cannot be passed on, or taken up.
    #[error("{0} cannot be handed over: {1}")]
    Device(String, io::Error),
    /// It is not what [`Frozen::export`] gives.
    #[error("the description of the VMMs is malformed")]
    Malformed,
}

/// While this lasts no queue runs and no VMM is answered, also for devices that start meanwhile.
#[derive(Debug)]
#[must_use]
pub struct Frozen(Cores);

impl Cores {
    /// Stops every queue, once its requests in flight are done or are left in the in-flight log.
    /// If that takes longer than `timeout`, all go on.
    ///
    /// This blocks, as do the other steps of a handover, so none is for the cores' own threads.
    #[doc(hidden)]
    pub fn freeze(&self, timeout: Duration) -> Result<Frozen, HandoverError> {
        let (frozen, start) = (Frozen(self.clone()), Instant::now());
        let mut pool = self.pool.lock();
        pool.freezes += 1;
        let devices = pool.devices().clone();
        drop(pool);
        for run_state in [RunState::ReceiveOnly, RunState::Stopped] {
            let busy =
                self.set_run_states(&devices, run_state, timeout.saturating_sub(start.elapsed()));
            if !busy.is_empty() {
                return Err(HandoverError::Busy(busy));
            }
        }
        Ok(frozen)
    }

    /// Has each device go on with the VMM that one of its kind and name had, unless it has had one.
    /// A VMM that has spoilt the memory that it shared is left out, as its device's status says.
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

    /// Returns the names of those that have not obeyed in time.
    fn set_run_states(
        &self,
        devices: &[Mailbox],
        run_state: RunState,
        timeout: Duration,
    ) -> Vec<String> {
        let start = Instant::now();
        let mut replies = self.ask(devices, |sender| Command::SetRunState(run_state, sender));
        replies.retain(|(_, reply)| {
            reply.recv_timeout(timeout.saturating_sub(start.elapsed()))
                == Err(RecvTimeoutError::Timeout)
        });
        replies.into_iter().rev().map(|(name, _)| name.to_string()).collect()
    }

    /// The last to be asked comes first, so that waiting for each in turn takes few wake-ups.
    fn ask<T>(
        &self,
        devices: &[Mailbox],
        command: impl Fn(mpsc::Sender<T>) -> Command,
    ) -> Vec<(Arc<str>, Receiver<T>)> {
        let ask = |device: &Mailbox| {
            let (sender, reply) = mpsc::channel();
            ((device.clone(), command(sender)), (device.name.clone(), reply))
        };
        let (commands, mut replies): (_, Vec<_>) = devices.iter().map(ask).unzip();
        self.deliver(commands);
        replies.reverse();
        replies
    }

    /// From the devices' own thread, which then wakes once for all of them.
    fn deliver(&self, commands: Vec<(Mailbox, Command)>) {
        let send = |(device, command): (Mailbox, _)| device.send(command);
        self.control.handle().send(move |_| commands.into_iter().for_each(send));
    }
}

impl Frozen {
    /// All that [`Cores::import`] needs to go on with the VMMs. They stay connected here too: once
    /// another process serves them, this one must end without dropping `self`.
    pub fn export(&self) -> Result<Handover, HandoverError> {
        let (devices, mut all) = (self.0.pool.lock().devices().clone(), Handover::default());
        for (name, reply) in self.0.ask(&devices, Command::Export) {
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
        let mut pool = self.0.pool.lock();
        pool.freezes -= 1;
        let devices = if pool.freezes == 0 { pool.devices().clone() } else { return };
        drop(pool);
        self.0.set_run_states(&devices, RunState::ReceiveOnly, THAW_TIMEOUT);
        self.0.set_run_states(&devices, RunState::Running, THAW_TIMEOUT);
    }
}
