//! A disk inside a VMM: its memory, its `virtio_queue::Queue` and its loop, with no socket and no
//! thread. In place of a guest, a few lines of driver write a sector and read it back.
//!
//! ```sh
//! cargo run --example in_process_queue --features virtio-queue
//! ```

use std::error::Error;
use std::sync::Arc;

use bdev::{BlockSize, Ram};
use executor::{Executor, PollMode};
use rustix::event::{EventfdFlags, eventfd};
use vhost_target::{Blk, QueueSetup};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryMmap};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

// Where the driver keeps things in guest memory.
const TABLE: GuestAddress = GuestAddress(0x1000);
const AVAILABLE: GuestAddress = GuestAddress(0x2000);
const USED: GuestAddress = GuestAddress(0x3000);
const HEADER: GuestAddress = GuestAddress(0x4000);
const STATUS: GuestAddress = GuestAddress(0x5000);
const WRITTEN: GuestAddress = GuestAddress(0x6000);
const READ: GuestAddress = GuestAddress(0x7000);

fn main() -> Result<()> {
    // What a VMM has: guest memory, and a queue that its transport set up as the driver asked.
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
    let mut queue = Queue::new(16)?;
    queue.try_set_desc_table_address(TABLE)?;
    queue.try_set_avail_ring_address(AVAILABLE)?;
    queue.try_set_used_ring_address(USED)?;
    queue.set_ready(true);
    // Under KVM, these would be an ioeventfd and an irqfd.
    let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let call = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;

    // The transport shows the driver these features, and this configuration space.
    let disk = Blk::new(Arc::new(Ram::new(64 << 20, BlockSize::B512)?)).in_process("vda")?;
    let accepted = disk.features() & 1 << VIRTIO_F_VERSION_1;
    let mut capacity = [0; 8];
    disk.read_config(0, &mut capacity);
    println!("the disk has {} sectors", u64::from_le_bytes(capacity));

    let mut executor = Executor::new(PollMode::Adaptive)?;
    let setup = QueueSetup::new(0, queue, accepted, &memory);
    let setup = setup.kick(kick.try_clone()?).call(call.try_clone()?);
    let served = disk.start(executor.local(), setup)?;

    memory.write_slice(b"hello", WRITTEN)?;
    for (count, kind, data) in [(1, VIRTIO_BLK_T_OUT, WRITTEN), (2, VIRTIO_BLK_T_IN, READ)] {
        offer(&memory, count, kind, data)?;
        rustix::io::write(&kick, &1_u64.to_ne_bytes())?;

        // The VMM's loop. `wait` sleeps until there is work, and `turn` never blocks.
        while memory.read_obj::<u16>(USED.unchecked_add(2))? != count.to_le() {
            executor.wait(None);
            executor.turn();
        }
        rustix::io::read(&call, &mut [0; 8])?;
        assert_eq!(memory.read_obj::<u8>(STATUS)?, 0);
    }
    assert_eq!(&memory.read_obj::<[u8; 5]>(READ)?, b"hello");

    // For a reset, a snapshot or a change of memory, take the queue back.
    let queue = executor.block_on(served.stop()).ok_or("the executor has gone")?;
    println!("read back what was written; the queue is at {}", queue.next_avail());
    assert_eq!((queue.next_avail(), disk.stats().reads.count), (2, 1));
    Ok(())
}

/// The driver's side: makes its `count`th request, for sector 7 (virtio 1.2, 2.7.13 and 5.2.6).
fn offer(memory: &GuestMemoryMmap, count: u16, kind: u32, data: GuestAddress) -> Result<()> {
    const NEXT: u16 = 1;
    const WRITE: u16 = 2;
    memory.write_obj([u64::from(kind).to_le(), 7_u64.to_le()], HEADER)?;
    memory.write_obj(u8::MAX, STATUS)?;
    let direction = if kind == VIRTIO_BLK_T_IN { WRITE } else { 0 };
    let chain = [(HEADER, 16, NEXT), (data, 512, NEXT | direction), (STATUS, 1, WRITE)];
    for (index, (buffer, len, flags)) in (0_u16..).zip(chain) {
        let descriptor = Descriptor::new(buffer.0, len, flags, index + 1);
        memory.write_obj(descriptor, TABLE.unchecked_add(16 * u64::from(index)))?;
    }
    // Each chain starts at descriptor 0, which is what the ring's entries hold already.
    Ok(memory.write_obj(count.to_le(), AVAILABLE.unchecked_add(2))?)
}

#[test]
fn a_sector_that_was_written_reads_back() {
    main().unwrap();
}
