//! Two NICs inside a VMM, on one switch, with no socket and no thread. In place of their guests, a
//! few lines of driver send a frame from one to the other.
//!
//! ```sh
//! cargo run --example in_process_nic --features virtio-queue
//! ```

mod vmm;

use driver::Buffer;
use executor::{Executor, PollMode};
use vhost_target::{InProcessNic, Nic, ServedQueue};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm::{BUFFERS, GuestQueue, Result};
use vswitch::{PortConfig, Switch, SwitchConfig};

/// The header before each frame (virtio 1.2, 5.1.6), which is zeros if no offload is asked for.
const VIRTIO_HEADER: usize = 12;

/// IEEE 802's EtherType for experiments.
const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];

struct Vm {
    nic: InProcessNic,
    memory: GuestMemoryMmap,
    served: [ServedQueue; 2],
    receive: GuestQueue,
    transmit: GuestQueue,
}

impl Vm {
    fn boot(switch: &Switch, executor: &Executor, name: &str, mac: [u8; 6]) -> Result<Self> {
        let port = switch.add_port(name, PortConfig::new())?;
        let nic = Nic::new(port).queue_pairs(1).mac(mac).in_process(name)?;

        // The driver is ready, so the VMM starts the receive queue and the transmit queue.
        let memory = vmm::guest_memory()?;
        let (receive, first) = GuestQueue::new(&memory, 0, nic.features())?;
        let (transmit, second) = GuestQueue::new(&memory, 1, nic.features())?;
        let served = [nic.start(executor.local(), first)?, nic.start(executor.local(), second)?];
        Ok(Self { nic, memory, served, receive, transmit })
    }

    /// The address that the driver finds in the configuration space.
    fn mac(&self) -> [u8; 6] {
        let mut mac = [0; 6];
        self.nic.read_config(0, &mut mac);
        mac
    }
}

fn main() -> Result<()> {
    // A `HostPort` on the same switch would join the guests to the host's network.
    let switch = Switch::new(SwitchConfig::new())?;
    let mut executor = Executor::new(PollMode::Adaptive)?;
    let mut alice = Vm::boot(&switch, &executor, "alice", [2, 0, 0, 0, 0, 1])?;
    let mut bob = Vm::boot(&switch, &executor, "bob", [2, 0, 0, 0, 0, 2])?;

    bob.receive.offer(&[Buffer::writable(BUFFERS, 2048)])?;
    let frame = [&bob.mac()[..], &alice.mac(), &ETHER_TYPE, &[b'!'; 46]].concat();
    let sent = [&[0; VIRTIO_HEADER][..], &frame].concat();
    alice.memory.write_slice(&sent, GuestAddress(BUFFERS))?;
    alice.transmit.offer(&[Buffer::readable(BUFFERS, sent.len().try_into()?)])?;

    let mut received = vec![0; bob.receive.wait(&mut executor) as usize];
    bob.memory.read_slice(&mut received, GuestAddress(BUFFERS))?;
    assert_eq!(received[VIRTIO_HEADER..], frame);
    println!("alice sent {} frame, and bob got it", alice.nic.port().stats().frames_in);

    // For a reset, a snapshot or a change of memory, take the queues back.
    let mut positions = Vec::new();
    for queue in alice.served.into_iter().chain(bob.served) {
        let queue = executor.block_on(queue.stop()).ok_or("the executor has gone")?;
        positions.push(virtio_queue::QueueT::next_used(&queue));
    }
    assert_eq!(positions, [0, 1, 1, 0]);
    Ok(())
}

#[test]
fn a_frame_goes_from_one_guest_to_the_other() {
    main().unwrap();
}
