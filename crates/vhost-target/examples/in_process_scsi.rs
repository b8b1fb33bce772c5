//! A SCSI controller inside a VMM, with no socket and no thread. In place of a guest, a few lines
//! of driver write a block, read it back, and hear of a disk that is plugged in.
//!
//! ```sh
//! cargo run --example in_process_scsi --features virtio-queue
//! ```

mod vmm;

use std::sync::Arc;

use bdev::{BlockSize, Ram};
use driver::Buffer;
use executor::{Executor, PollMode};
use vhost_target::{Lun, LunAddress, Scsi};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm::{BUFFERS, GuestQueue, Result};

// Where the driver keeps things in guest memory.
const COMMAND: u64 = BUFFERS;
const RESPONSE: u64 = BUFFERS + 0x1000;
const EVENT: u64 = BUFFERS + 0x2000;
const WRITTEN: u64 = BUFFERS + 0x3000;
const READ: u64 = BUFFERS + 0x4000;

const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;

fn main() -> Result<()> {
    let disk =
        |serial| Ram::new(64 << 20, BlockSize::B512).map(|it| Lun::new(Arc::new(it), serial));
    let address = |lun| LunAddress::new(0, lun).ok_or("there is no such LUN");
    let scsi = Scsi::new().queues(1).lun(address(0)?, disk("root")?).in_process("scsi0")?;

    // The driver is ready, so the VMM starts the control, event and request queues.
    let (memory, mut executor) = (vmm::guest_memory()?, Executor::new(PollMode::Adaptive)?);
    let (mut guest, mut served) = (Vec::new(), Vec::new());
    for index in 0..scsi.num_queues() {
        let (queue, setup) = GuestQueue::new(&memory, index, scsi.features())?;
        served.push(scsi.start(executor.local(), setup)?);
        guest.push(queue);
    }
    let [_control, events, requests] = &mut guest[..] else { return Err("not 3 queues".into()) };

    memory.write_slice(b"hello", GuestAddress(WRITTEN))?;
    for opcode in [WRITE_10, READ_10] {
        requests.offer(&command(&memory, opcode)?)?;
        requests.wait(&mut executor);
        let [status, response]: [u8; 2] = memory.read_obj(GuestAddress(RESPONSE + 10))?;
        assert_eq!((status, response), (0, 0));
    }
    assert_eq!(&memory.read_obj::<[u8; 5]>(GuestAddress(READ))?, b"hello");
    println!("read back what was written to LUN 0");

    // Disks come and go while the guest runs, and the event queue tells it.
    scsi.add_lun(address(1)?, disk("scratch")?)?;
    events.offer(&[Buffer::writable(EVENT, 16)])?;
    events.wait(&mut executor);
    let lun: u8 = memory.read_obj(GuestAddress(EVENT + 7))?;
    println!("the guest has heard of LUN {lun}");
    assert_eq!(lun, 1);
    let removal = scsi.remove_lun(executor.local(), address(1)?);
    executor.block_on(removal)?;

    // The driver resets the device, so the VMM takes the queues back.
    for queue in served {
        executor.block_on(queue.stop()).ok_or("the executor has gone")?;
    }
    scsi.reset();
    Ok(())
}

/// The driver's side: a chain that reads or writes block 7 of LUN 0 (virtio 1.2, 5.6.6).
fn command(memory: &GuestMemoryMmap, opcode: u8) -> Result<[Buffer; 3]> {
    let (lun, tag_and_attributes) = ([1, 0, 0x40, 0, 0, 0, 0, 0], [0; 11]);
    let cdb = [opcode, 0, 0, 0, 0, 7, 0, 0, 1, 0];
    memory.write_slice(&[&lun[..], &tag_and_attributes, &cdb].concat(), GuestAddress(COMMAND))?;
    memory.write_slice(&[u8::MAX; 108], GuestAddress(RESPONSE))?;
    let (header, response) = (Buffer::readable(COMMAND, 51), Buffer::writable(RESPONSE, 108));
    Ok(match opcode {
        WRITE_10 => [header, Buffer::readable(WRITTEN, 512), response],
        _ => [header, response, Buffer::writable(READ, 512)],
    })
}

#[test]
fn a_block_reads_back_and_the_guest_hears_of_a_new_lun() {
    main().unwrap();
}
