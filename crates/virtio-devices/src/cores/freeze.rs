//! Holding every device still, so that another process can go on with its VMM.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::Cores;
use super::tenant::{Address, Gate, Order};
use crate::Handover;

/// How long senders wait for receivers to be ready, if one is stuck.
const THAW_PATIENCE: Duration = Duration::from_millis(100);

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
    /// If that takes longer than `patience`, all go on.
    ///
    /// This blocks, as do the other steps of a handover, so none is for the cores' own threads.
    #[doc(hidden)]
    pub fn freeze(&self, patience: Duration) -> Result<Frozen, HandoverError> {
        let (frozen, start) = (Frozen(self.clone()), Instant::now());
        let mut members = self.pool.lock();
        members.freezes += 1;
        let tenants = members.tenants().clone();
        drop(members);
        for gate in [Gate::Receiving, Gate::Shut] {
            let busy = self.set_gates(&tenants, gate, patience.saturating_sub(start.elapsed()));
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
        let tenants = self.pool.lock().tenants().clone();
        let tenants: BTreeMap<_, _> = tenants.iter().map(|it| (&*it.name, it)).collect();
        let (mut orders, mut replies, mut missing) = (Vec::new(), Vec::new(), None);
        for (name, device) in handover.into_devices().ok_or(HandoverError::Malformed)? {
            let Some(&tenant) = tenants.get(&*name) else {
                missing = Some(HandoverError::Device(name, io::Error::other("it is not served")));
                continue;
            };
            let (sender, reply) = mpsc::channel();
            orders.push((tenant.clone(), Order::Import(device, sender)));
            replies.push((name, reply));
        }
        self.deliver(orders);
        let outcomes = replies.into_iter().map(|(name, reply)| match reply.recv() {
            Ok(Err(cause)) => Err(HandoverError::Device(name, cause)),
            _ => Ok(()),
        });
        outcomes.fold(missing.map_or(Ok(()), Err), Result::and)
    }

    /// Returns the names of those that have not obeyed in time.
    fn set_gates(&self, tenants: &[Address], gate: Gate, patience: Duration) -> Vec<String> {
        let start = Instant::now();
        let mut replies = self.ask(tenants, |sender| Order::Gate(gate, sender));
        replies.retain(|(_, reply)| {
            reply.recv_timeout(patience.saturating_sub(start.elapsed()))
                == Err(RecvTimeoutError::Timeout)
        });
        replies.into_iter().rev().map(|(name, _)| name.to_string()).collect()
    }

    /// The last to be asked comes first, so that waiting for each in turn takes few wake-ups.
    fn ask<T>(
        &self,
        tenants: &[Address],
        order: impl Fn(mpsc::Sender<T>) -> Order,
    ) -> Vec<(Arc<str>, Receiver<T>)> {
        let ask = |tenant: &Address| {
            let (sender, reply) = mpsc::channel();
            ((tenant.clone(), order(sender)), (tenant.name.clone(), reply))
        };
        let (orders, mut replies): (_, Vec<_>) = tenants.iter().map(ask).unzip();
        self.deliver(orders);
        replies.reverse();
        replies
    }

    /// From the devices' own thread, which then wakes once for all of them.
    fn deliver(&self, orders: Vec<(Address, Order)>) {
        let send = |(tenant, order): (Address, _)| tenant.send(order);
        self.control.handle().send(move |_| orders.into_iter().for_each(send));
    }
}

impl Frozen {
    /// All that [`Cores::import`] needs to go on with the VMMs. They stay connected here too: once
    /// another process serves them, this one must end without dropping `self`.
    pub fn export(&self) -> Result<Handover, HandoverError> {
        let (tenants, mut all) = (self.0.pool.lock().tenants().clone(), Handover::default());
        for (name, reply) in self.0.ask(&tenants, Order::Export) {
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
        let mut members = self.0.pool.lock();
        members.freezes -= 1;
        let tenants = if members.freezes == 0 { members.tenants().clone() } else { return };
        drop(members);
        self.0.set_gates(&tenants, Gate::Receiving, THAW_PATIENCE);
        self.0.set_gates(&tenants, Gate::Open, THAW_PATIENCE);
    }
}
