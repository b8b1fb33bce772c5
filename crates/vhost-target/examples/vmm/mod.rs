//! Stands in for a VMM's transport and its guest's driver, in the examples of in-process devices.
//! `in_process_queue` spells out the same steps for a disk.

use std::error::Error;
use std::os::fd::OwnedFd;

use driver::{Buffer, Driver};
use executor::Executor;
use guest_mem::MemoryMap;
use rustix::event::{EventfdFlags, eventfd};
use vhost_target::QueueSetup;
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryMmap};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

const QUEUE_SIZE: u16 = 16;

/// The guest's memory below this address holds its rings, and the rest is for buffers.
pub(crate) const BUFFERS: u64 = 0x8_0000;

pub(crate) fn guest_memory() -> Result<GuestMemoryMmap> {
    Ok(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)])?)
}

/// The guest's end of one queue.
pub(crate) struct GuestQueue {
    driver: Driver,
    kick: OwnedFd,
}

impl GuestQueue {
    /// Sets up queue `index`, and returns with it what the transport has when the driver is ready.
    pub(crate) fn new(
        memory: &GuestMemoryMmap,
        index: u16,
        features: u64,
    ) -> Result<(Self, QueueSetup)> {
        let lease = MemoryMap::try_from(memory)?.lease();
        let driver = Driver::new(&lease, u64::from(index) << 16, QUEUE_SIZE, features);
        let [table, available, used] = driver.areas().map(|area| GuestAddress(area.0));
        let mut queue = Queue::new(QUEUE_SIZE)?;
        queue.try_set_desc_table_address(table)?;
        queue.try_set_avail_ring_address(available)?;
        queue.try_set_used_ring_address(used)?;
        queue.set_ready(true);

        // Under KVM, these would be an ioeventfd and an irqfd.
        let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let call = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let setup = QueueSetup::new(index, queue, features, memory);
        let setup = setup.kick(kick.try_clone()?).call(call);
        Ok((Self { driver, kick }, setup))
    }

    /// Gives the device a chain of buffers, and notifies it.
    pub(crate) fn offer(&mut self, chain: &[Buffer]) -> Result<()> {
        self.driver.offer(chain).ok_or("the ring is full")?;
        rustix::io::write(&self.kick, &1_u64.to_ne_bytes())?;
        Ok(())
    }

    /// Runs the VMM's loop until a chain comes back, and returns the bytes that were written to it.
    pub(crate) fn wait(&mut self, executor: &mut Executor) -> u32 {
        loop {
            if let Some(used) = self.driver.take() {
                return used.len;
            }
            // `wait` sleeps until there is work, and `turn` never blocks.
            executor.wait(None);
            executor.turn();
        }
    }
}
