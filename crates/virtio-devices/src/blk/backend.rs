//! A disk for a daemon that is built on the `vhost-user-backend` crate.
//!
//! That crate speaks the protocol and owns the kick and call descriptors, which it replaces without
//! saying so. So each ring runs as an [`InProcessBlk`] queue on eventfds of its own, and
//! notifications are relayed both ways.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use executor::{Core, Local, Watch};
use futures_channel::oneshot;
use futures_lite::future::{block_on, or};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};
use vhost::vhost_user::message::{VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VringRwLock, VringState, VringT};
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{self, EventConsumer, EventFlag, EventNotifier};

use super::in_process::InProcessBlk;
use super::{Blk, ServeError};
use crate::{DeviceStatus, DiskStats, QueueSetup, ServedQueue};

/// `vhost-user-backend` assigns queues to its threads with a mask of this many bits.
const MAX_QUEUES: u16 = 64;

impl Blk {
    /// Makes a back end for a `VhostUserDaemon`, of at most 64 queues, which `core` serves. `name`
    /// identifies it in the log.
    pub fn into_backend(self, name: &str, core: Arc<Core>) -> Result<BlkBackend, ServeError> {
        let queues = self.queues.min(MAX_QUEUES);
        let disk = self.queues(queues).in_process(name)?;
        Ok(BlkBackend { disk, core, state: Mutex::default() })
    }
}

/// Any bdev as a [`VhostUserBackend`]. Dropping it waits for the requests in flight.
///
/// Its methods block, so they are not for its own core's thread. It has what that crate has: split
/// rings, and neither an in-flight log nor a dirty log.
#[derive(Debug)]
pub struct BlkBackend {
    disk: InProcessBlk,
    core: Arc<Core>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    features: u64,
    memory: Option<GuestMemoryAtomic<GuestMemoryMmap>>,
    rings: BTreeMap<u16, Ring>,
}

/// A ring that has been kicked since it was set up.
struct Ring {
    vring: VringRwLock,
    served: ServedQueue,
    kick: OwnedFd,
    /// Dropping this sender ends the relay of interrupts.
    _relay: oneshot::Sender<()>,
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.served.fmt(f)
    }
}

impl Ring {
    /// Returns where the ring had been, with its position brought up to date.
    fn stop(self) -> VringRwLock {
        if let Some(queue) = block_on(self.served.stop()) {
            self.vring.set_queue_next_avail(queue.next_avail());
            self.vring.set_queue_next_used(queue.next_used());
        }
        // The relay may not have had its turn, and the descriptor is about to go.
        drop(self.vring.signal_used_queue());
        self.vring
    }
}

impl BlkBackend {
    /// The queues that are served, and why any has stopped.
    pub fn status(&self) -> DeviceStatus {
        self.disk.status()
    }

    /// The disk's counters.
    pub fn stats(&self) -> DiskStats {
        self.disk.stats()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// An error is the front end's, and must not end the thread that all queues share.
    fn start(&self, state: &mut State, index: u16, vring: &VringRwLock) {
        // A kick can arrive just after its ring was stopped.
        let is_live = |ring: &VringState| ring.is_enabled() && ring.get_queue().ready();
        if is_live(&vring.get_ref()) {
            match self.hand_over(state, index, vring) {
                Ok(ring) => drop(state.rings.insert(index, ring)),
                Err(cause) => self.disk.0.report.queue_failed(index, cause),
            }
        }
    }

    fn hand_over(&self, state: &State, index: u16, vring: &VringRwLock) -> io::Result<Ring> {
        let memory = state.memory.as_ref().ok_or_else(|| io::Error::other("there is no memory"))?;
        let queue =
            Queue::try_from(vring.get_ref().get_queue().state()).map_err(io::Error::other)?;
        let own_eventfd = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (kick, call) = (own_eventfd()?, own_eventfd()?);
        let setup = QueueSetup::new(index, queue, state.features, &memory.memory());
        let setup = setup.kick(kick.try_clone()?).call(call.try_clone()?);

        let ((relay, ended), (reply, started)) = (oneshot::channel(), mpsc::channel());
        let (disk, interrupted) = (self.disk.clone(), vring.clone());
        self.core.handle().send(move |local| {
            let relayed = relay_calls(local, call, interrupted, ended);
            drop(reply.send(relayed.and_then(|()| disk.start(local, setup))));
        });
        let served = started.recv().map_err(io::Error::other)??;
        Ok(Ring { vring: vring.clone(), served, kick, _relay: relay })
    }

    fn stop_all(state: &mut State) -> Vec<(u16, VringRwLock)> {
        let rings = std::mem::take(&mut state.rings);
        rings.into_iter().map(|(index, ring)| (index, ring.stop())).collect()
    }
}

/// Passes each write to `call` on to whichever descriptor the ring has by then.
fn relay_calls(
    local: &Local,
    call: OwnedFd,
    vring: VringRwLock,
    ended: oneshot::Receiver<()>,
) -> io::Result<()> {
    let call = Watch::socket(local, call)?;
    let relay = async move {
        while call.retry(|call| Ok(rustix::io::read(call, &mut [0; 8])?)).await.is_ok() {
            // The signal fails only on a counter that is full, and so signalled already.
            drop(vring.signal_used_queue());
        }
    };
    local.spawn(or(relay, async { _ = ended.await }));
    Ok(())
}

impl VhostUserBackend for BlkBackend {
    type Bitmap = ();
    type Vring = VringRwLock;

    fn num_queues(&self) -> usize {
        self.disk.num_queues().into()
    }

    fn queues_per_thread(&self) -> Vec<u64> {
        vec![u64::MAX]
    }

    fn max_queue_size(&self) -> usize {
        virtq::MAX_SIZE.into()
    }

    fn features(&self) -> u64 {
        self.disk.features() | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn acked_features(&self, features: u64) {
        self.lock().features = features;
    }

    fn protocol_features(&self) -> Protocol {
        Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::CONFIG
            | Protocol::CONFIGURE_MEM_SLOTS
            | Protocol::RESET_DEVICE
    }

    /// Does nothing, since the negotiated features say whether `EVENT_IDX` is on.
    fn set_event_idx(&self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let mut bytes = vec![0; size as usize];
        self.disk.read_config(offset as usize, &mut bytes);
        bytes
    }

    fn update_memory(&self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        let mut state = self.lock();
        state.memory = Some(memory);
        for (index, vring) in Self::stop_all(&mut state) {
            self.start(&mut state, index, &vring);
        }
        Ok(())
    }

    fn reset_device(&self) {
        Self::stop_all(&mut self.lock());
    }

    fn stop_vring(&self, index: u32) -> io::Result<()> {
        let mut state = self.lock();
        u16::try_from(index).ok().and_then(|index| state.rings.remove(&index)).map(Ring::stop);
        Ok(())
    }

    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        event::new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
    }

    fn handle_event(
        &self,
        index: u16,
        _events: EventSet,
        vrings: &[VringRwLock],
        _thread: usize,
    ) -> io::Result<()> {
        let mut state = self.lock();
        match (state.rings.get(&index), vrings.get(usize::from(index))) {
            (Some(ring), _) => _ = rustix::io::write(&ring.kick, &1_u64.to_ne_bytes()),
            (None, Some(vring)) => self.start(&mut state, index, vring),
            (None, None) => {}
        }
        Ok(())
    }
}

impl Drop for BlkBackend {
    fn drop(&mut self) {
        Self::stop_all(&mut self.lock());
    }
}
