//! A NIC on a VMM's own queues.

use std::time::Instant;

use driver::Buffer;
use executor::{Executor, PollMode};
use vhost_target::{Nic, QueueSetup};
use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_ANNOUNCE, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MQ};
use virtio_queue::QueueT;
use vm_memory::{Bytes, GuestAddress};
use vswitch::{Frame, PortConfig, Switch, SwitchConfig};

use super::machine;

#[test]
fn a_nic_offers_nothing_that_needs_a_control_queue_and_an_address_only_if_it_has_one() {
    let switch = Switch::new(SwitchConfig::new()).unwrap();
    let nic = |name| Nic::new(switch.add_port(name, PortConfig::new()).unwrap());
    let (mac, mask) =
        (1 << VIRTIO_NET_F_MAC, 1 << VIRTIO_NET_F_MQ | 1 << VIRTIO_NET_F_GUEST_ANNOUNCE);
    assert_eq!(nic("a").in_process("a").unwrap().features() & (mac | mask), 0);

    let device = nic("b").mac([2, 0, 0, 0, 0, 9]).queue_pairs(1).in_process("b").unwrap();
    let mut config = [0xff; 14];
    device.read_config(0, &mut config);
    let [low, high] = device.port().mtu().to_le_bytes();
    assert_eq!(device.features() & (mac | mask), mac);
    assert_eq!(config, [2, 0, 0, 0, 0, 9, 1, 0, 1, 0, low, high, 0, 0]);
    assert!(nic("c").queue_pairs(0).in_process("c").is_err());
}

#[test]
fn a_receive_queue_is_filled_by_the_sender_and_only_while_it_is_served() {
    let switch = Switch::new(SwitchConfig::new()).unwrap();
    let [port, sender] = ["vm", "sender"].map(|it| switch.add_port(it, PortConfig::new()).unwrap());
    let nic = Nic::new(port).in_process("vm").unwrap();
    let (memory, mut driver, queue) = machine();
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let send = |fill: u8| {
        let mut frame = [&[0xff; 6][..], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5], &[fill; 46]].concat();
        sender.ingress(0).forward([Frame::from(&mut frame[..])], Instant::now());
    };
    let start = |executor: &Executor, queue| {
        nic.start(executor.local(), QueueSetup::new(0, queue, nic.features(), &memory)).unwrap()
    };
    for buffer in [0x8_0000, 0x9_0000] {
        driver.offer(&[Buffer::writable(buffer, 2048)]).unwrap();
    }

    let served = start(&executor, queue);
    send(1);
    let queue = executor.block_on(served.stop()).unwrap();
    assert_eq!((queue.next_used(), nic.port().is_attached()), (1, false));
    send(2);
    let served = start(&executor, queue);
    send(3);
    let lengths: Vec<_> = std::iter::from_fn(|| driver.take()).map(|used| used.len).collect();
    let fills = [0x8_0020, 0x9_0020].map(|at| memory.read_obj::<u8>(GuestAddress(at)).unwrap());
    assert_eq!((lengths, fills), (vec![72, 72], [1, 3]));
    drop(served);
    assert!(!nic.port().is_attached() && !nic.status().connected);
}
