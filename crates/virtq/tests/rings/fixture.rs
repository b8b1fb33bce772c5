//! Guest memory with a ring in it.

use std::fs::File;

use driver::{Buffer, Driver, Used};
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region, Scatter};
use virtq::{Areas, ChainId, Queue, QueueConfig};

/// Memory is two regions that meet here, with the ring at the start of the first.
pub(crate) const BORDER: u64 = 2 << 20;
pub(crate) const END: u64 = 2 * BORDER;
/// Buffers go from here on.
pub(crate) const DATA: u64 = BORDER - (64 << 10);

pub(crate) const LAYOUTS: [u64; 2] = [0, driver::PACKED];

pub(crate) struct Guest {
    pub(crate) file: File,
    pub(crate) map: MemoryMap,
    pub(crate) memory: Lease,
    pub(crate) driver: Driver,
    pub(crate) config: QueueConfig,
}

impl Guest {
    pub(crate) fn new(size: u16, features: u64) -> Self {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len(END).unwrap();
        let half = |start| {
            let mapping =
                Mapping::shared(file.try_clone().unwrap(), start, BORDER.try_into().unwrap());
            Region::new(GuestAddr(start), mapping.unwrap())
        };
        let map = MemoryMap::new().with(half(0)).unwrap().with(half(BORDER)).unwrap();
        let memory = map.lease();
        let driver = Driver::new(&memory, 0, size, features);
        let [descriptors, driver_area, device_area] = driver.areas();
        let config =
            QueueConfig::new(size, Areas::new(descriptors, driver_area, device_area), features);
        Self { file, map, memory, driver, config }
    }

    pub(crate) fn queue(&self) -> Queue {
        self.config.activate(&self.memory, u16::MAX).unwrap()
    }

    /// Offers a chain of one readable and one writable byte.
    pub(crate) fn offer(&mut self) -> u16 {
        self.driver.offer(&[Buffer::readable(DATA, 1), Buffer::writable(DATA + 1, 1)]).unwrap()
    }

    pub(crate) fn take_all(&mut self) -> Vec<Used> {
        std::iter::from_fn(|| self.driver.take()).collect()
    }
}

pub(crate) fn pop_all(queue: &mut Queue) -> Vec<ChainId> {
    let mut popped = Vec::new();
    queue.pop(usize::MAX, &mut popped).unwrap();
    popped
}

/// Pops, completes and publishes all that is on offer, and returns how many that was.
pub(crate) fn serve(queue: &mut Queue) -> usize {
    let popped = pop_all(queue);
    popped.iter().for_each(|&id| queue.complete(id, 1));
    queue.publish();
    popped.len()
}

pub(crate) fn bytes(list: &Scatter) -> Vec<u8> {
    let mut bytes = vec![0; list.len()];
    list.read_into(0, &mut bytes).unwrap();
    bytes
}
