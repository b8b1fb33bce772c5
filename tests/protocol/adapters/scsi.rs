//! A SCSI controller on a VMM's own queues.

use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, Op};
use driver::{Buffer, Driver};
use executor::{Executor, PollMode};
use futures_lite::future::{block_on, poll_once};
use vhost_target::{InProcessScsi, Lun, QueueSetup, Scsi, ScsiError, ServedQueue};
use virtio_queue::Queue;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{machine, run_until_used};
use crate::scsi::{at, ten};
use crate::target::ram;

const REQUESTS: u16 = 2;
const HEADER: u64 = 0x8_0000;
const RESPONSE: u64 = 0x8_1000;
const DATA: u64 = 0x9_0000;

const TEST_UNIT_READY: [u8; 1] = [0];
const MODE_SENSE_CACHING: [u8; 6] = [0x1a, 0x08, 0x08, 0, 64, 0];
const GOOD: u8 = 0;
const CHECK_CONDITION: u8 = 2;

struct Vmm {
    memory: GuestMemoryMmap,
    driver: Driver,
    executor: Executor,
}

impl Vmm {
    fn new() -> (Self, Queue) {
        let (memory, driver, queue) = machine();
        (Self { memory, driver, executor: Executor::new(PollMode::Adaptive).unwrap() }, queue)
    }

    fn start(&self, scsi: &InProcessScsi, queue: Queue) -> ServedQueue {
        let setup = QueueSetup::new(REQUESTS, queue, scsi.features(), &self.memory);
        scsi.start(self.executor.local(), setup).unwrap()
    }

    /// Offers LUN 0 a command that reads up to `len` bytes.
    fn offer(&mut self, cdb: &[u8], len: u32) {
        let mut header = [&[1, 0, 0x40, 0][..], &[0; 15], cdb].concat();
        header.resize(51, 0);
        self.memory.write_slice(&header, GuestAddress(HEADER)).unwrap();
        let chain = [
            Buffer::readable(HEADER, 51),
            Buffer::writable(RESPONSE, 108),
            Buffer::writable(DATA, len),
        ];
        self.driver.offer(&chain[..if len == 0 { 2 } else { 3 }]).unwrap();
    }

    /// Runs a command, and returns its status.
    fn run(&mut self, cdb: &[u8], len: u32) -> u8 {
        self.offer(cdb, len);
        run_until_used(&mut self.executor, &mut self.driver);
        self.memory.read_obj(GuestAddress(RESPONSE + 10)).unwrap()
    }

    fn has_write_cache(&mut self) -> bool {
        assert_eq!(self.run(&MODE_SENSE_CACHING, 64), GOOD);
        self.memory.read_obj::<u8>(GuestAddress(DATA + 6)).unwrap() & 4 != 0
    }
}

fn controller(bdev: Arc<dyn Bdev>) -> InProcessScsi {
    Scsi::new().queues(1).lun(at(0, 0), Lun::new(bdev, "root")).in_process("scsi").unwrap()
}

#[test]
fn a_removal_waits_for_the_luns_commands_on_the_same_executor_and_then_flushes() {
    let (faults, (flushed, flushes)) = (Arc::new(Faulty::new(ram())), std::sync::mpsc::channel());
    let (scsi, (mut vmm, queue)) = (controller(faults.clone()), Vmm::new());
    let _served = vmm.start(&scsi, queue);
    faults.set_rule(|_| Some(Fault::Hold));
    vmm.offer(&ten(0x28, 0, 0, 1), 512);
    vmm.executor.turn();

    let mut removed = Box::pin(scsi.remove_lun(vmm.executor.local(), at(0, 0)));
    for _ in 0..10 {
        vmm.executor.turn();
        assert!(block_on(poll_once(&mut removed)).is_none());
    }
    let again = scsi.add_lun(at(0, 0), Lun::new(ram(), "other"));
    assert!(matches!(again, Err(ScsiError::Occupied(_))));
    faults.heal();
    faults.set_rule(move |request| {
        (request.op() == Op::Flush).then(|| flushed.send(()));
        None
    });
    vmm.executor.block_on(removed).unwrap();
    assert!(vmm.driver.take().is_some());
    assert_eq!((flushes.try_iter().count(), Arc::strong_count(&faults)), (1, 1));
    let absent = scsi.remove_lun(vmm.executor.local(), at(0, 0));
    assert!(matches!(vmm.executor.block_on(absent), Err(ScsiError::Vacant(_))));
}

#[test]
fn a_snapshot_keeps_the_cache_mode_with_its_state_and_gets_the_safe_one_without() {
    let (first, (mut vmm, queue)) = (controller(ram()), Vmm::new());
    let served = vmm.start(&first, queue);
    assert!(vmm.has_write_cache());
    let queue = vmm.executor.block_on(served.stop()).unwrap();

    let restored = controller(ram());
    restored.restore_state(first.save_state());
    let served = vmm.start(&restored, queue);
    assert!(vmm.has_write_cache());
    let queue = vmm.executor.block_on(served.stop()).unwrap();

    let _served = vmm.start(&controller(ram()), queue);
    assert_eq!(vmm.run(&TEST_UNIT_READY, 0), CHECK_CONDITION);
    assert!(!vmm.has_write_cache());
}

#[test]
fn a_queue_that_the_controller_lacks_is_refused() {
    let (scsi, (vmm, queue)) = (controller(ram()), Vmm::new());
    let setup = QueueSetup::new(scsi.num_queues(), queue, 0, &vmm.memory);
    let error = scsi.start(vmm.executor.local(), setup).unwrap_err();
    assert_eq!(error.to_string(), "there is no queue 3; the device has 3");
    assert!(!scsi.status().connected);
}
