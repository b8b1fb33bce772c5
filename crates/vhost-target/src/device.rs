//! What a kind of virtio device gives the vhost-user server and the queue workers.

use std::io;

use bdev::Opening;
use virtq::{ChainId, Queue};

use crate::interrupts::Coalescing;

/// A virtio device, apart from its transport.
pub(crate) trait Device: Send + Sync + 'static {
    /// The feature bits of its own kind. The server adds those of rings and transport.
    fn features(&self) -> u64;

    fn max_queues(&self) -> u16;

    /// The whole configuration space.
    fn read_config(&self) -> Vec<u8>;

    /// Returns false if those bytes are not the driver's to write.
    fn write_config(&self, offset: usize, bytes: &[u8]) -> bool;

    /// What the driver has configured and a front end does not repeat when it reconnects.
    /// 0 means that nothing is known, which is how each connection starts.
    fn driver_state(&self) -> u64;

    fn set_driver_state(&self, state: u64);

    /// The driver's state on a machine that has just been switched on.
    fn initial_driver_state(&self) -> u64;

    /// The least time between a queue's interrupts.
    fn coalescing(&self) -> Coalescing {
        Coalescing::default()
    }

    /// Called on the core that will serve the queue.
    fn open_queue(
        &self,
        index: u16,
        features: u64,
        opening: &Opening<'_>,
    ) -> io::Result<Box<dyn Handler>>;
}

/// Serves one queue's requests, on one core.
pub(crate) trait Handler {
    /// Starts the chains just popped, and completes those that are done.
    /// Returns whether it completed any.
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool;

    /// Whether the first chains may be popped. If not, the handler has the queue woken when they may.
    fn is_open(&mut self) -> bool;

    /// Called once, when the queue starts to drain: see [`bdev::Channel::hurry`].
    fn hurry(&mut self);
}
