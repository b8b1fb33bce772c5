//! A disk under rust-vmm's own `VhostUserDaemon`, and each device on a VMM's own queues.

mod net;
mod scsi;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bdev::{Fault, Faulty};
use driver::{Buffer, Driver, EVENT_IDX};
use executor::{Core, Executor, PollMode};
use futures_lite::future::{block_on, poll_once};
use guest_mem::{GuestAddr, MemoryMap};
use rig::blk::{Checker, Notify, Options};
use vhost::vhost_user::Listener;
use vhost_target::{Blk, QueueSetup};
use vhost_user_backend::VhostUserDaemon;
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryAtomic, GuestMemoryMmap};

use crate::target::ram;

#[test]
fn libblkio_reads_back_what_it_wrote_through_the_backend() {
    let core = Arc::new(Core::spawn("disks", None, PollMode::Adaptive).unwrap());
    for notify in [Notify::Eventfd, Notify::Poll] {
        let dir = rig::scratch_dir().unwrap();
        let file = bdev::File::options()
            .size(8 << 20)
            .create(true)
            .open(&dir.path().join("disk.raw"))
            .unwrap();
        let backend = Arc::new(Blk::new(Arc::new(file)).into_backend("vda", core.clone()).unwrap());
        let guest_memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let mut daemon = VhostUserDaemon::new("vda".into(), backend.clone(), guest_memory).unwrap();
        let mut listener = Listener::new(dir.path().join("socket"), false).unwrap();
        let server = thread::spawn(move || daemon.start(&mut listener).map(|()| daemon.wait()));

        let options = Options { queues: 2, notify, ..Options::default() };
        Checker::connect(&dir.path().join("socket"), options).unwrap().verify(1, 300).unwrap();
        assert!(server.join().unwrap().is_ok());
        assert!(backend.stats().writes.count > 0);
        assert_eq!((backend.stats().errors, backend.status().last_error), (0, None));
    }
}

/// A VMM's memory, with a driver in it and the queue that it has set up.
fn machine() -> (GuestMemoryMmap, Driver, Queue) {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap();
    let driver = Driver::new(&MemoryMap::try_from(&memory).unwrap().lease(), 0, 8, EVENT_IDX);
    let [table, available, used] = driver.areas().map(|GuestAddr(at)| GuestAddress(at));
    let mut queue = Queue::new(8).unwrap();
    queue.try_set_desc_table_address(table).unwrap();
    queue.try_set_avail_ring_address(available).unwrap();
    queue.try_set_used_ring_address(used).unwrap();
    queue.set_ready(true);
    (memory, driver, queue)
}

/// Turns the executor until the device returns a chain.
fn run_until_used(executor: &mut Executor, driver: &mut Driver) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while driver.take().is_none() {
        assert!(Instant::now() < deadline, "no chain came back");
        executor.turn();
    }
}

/// A header of zeros asks for sector 0.
fn read_into(data: u64) -> [Buffer; 2] {
    [Buffer::readable(0x8_0000, 16), Buffer::writable(data, 513)]
}

#[test]
fn a_queue_comes_back_only_once_it_is_drained_and_where_rust_vmm_can_go_on() {
    let (memory, mut driver, queue) = machine();
    let faults = Arc::new(Faulty::new(ram()));
    faults.set_rule(|_| Some(Fault::Hold));
    let disk = Blk::new(faults.clone()).in_process("vda").unwrap();
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let served = disk.start(executor.local(), QueueSetup::new(0, queue, EVENT_IDX, &memory));
    driver.offer(&read_into(0x9_0000)).unwrap();
    executor.turn();

    let mut stopped = Box::pin(served.unwrap().stop());
    for _ in 0..10 {
        assert!(block_on(poll_once(&mut stopped)).is_none());
        executor.turn();
    }
    let later = driver.offer(&read_into(0xa_0000)).unwrap();
    faults.heal();
    let mut queue = executor.block_on(stopped).unwrap();
    assert_eq!(driver.take().map(|used| used.len), Some(513));
    assert_eq!(queue.pop_descriptor_chain(&memory).map(|chain| chain.head_index()), Some(later));
}

#[test]
fn a_queue_that_is_not_ready_is_refused_and_a_bad_chain_stops_one_that_is() {
    let (memory, mut driver, queue) = machine();
    let disk = Blk::new(ram()).in_process("vda").unwrap();
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let start = |queue| disk.start(executor.local(), QueueSetup::new(0, queue, 0, &memory));
    assert!(start(Queue::new(8).unwrap()).unwrap_err().to_string().contains("not ready"));

    let served = start(queue).unwrap();
    driver.offer(&read_into(1 << 40)).unwrap();
    executor.turn();
    assert!(disk.status().queues[0].error.as_ref().unwrap().contains("not in guest memory"));
    assert_eq!(executor.block_on(served.stop()).unwrap().next_used(), 0);
}
