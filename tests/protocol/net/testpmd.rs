//! DPDK's virtio-user sends back whatever it gets, and what returns is checked byte for byte.

use rig::net::{Dpdk, Testpmd, VirtioUser};
use rig::{WAIT_TIMEOUT, wait_until};
use vhost_target::Endpoint;
use vswitch::PortConfig;

use super::nic::{Net, datagram, identify, mac};

const FLOWS: u8 = 24;
const ROUNDS: u32 = 400;

/// Four frames of each flow fit in our own receive ring.
const WINDOW: u32 = 4;

fn frames_return_intact_and_in_order(listens: bool, packed: bool) {
    let Some(dpdk) = rig::require(Dpdk::find()) else { return };
    let (net, config) = (Net::new(), PortConfig::new().macs([mac(2).into()]));
    let (nic, socket) = (net.nic("dpdk", config), &net.socket("dpdk"));
    let server = match listens {
        true => nic.serve("dpdk", &net.cores, Endpoint::Connect(socket.clone())).unwrap(),
        false => net.listen("dpdk", nic),
    };
    let (_own, mut guest) = net.guest("own", PortConfig::new(), 0, 2);

    // The second testpmd finds the port as the first left it.
    for _ in 0..2 {
        let mut eal = Dpdk::eal_options(128, false);
        eal.push(
            VirtioUser { socket, mac: "02:00:00:00:00:02", listens, packed, queues: 2 }.option(0),
        );
        let options = "--forward-mode=macswap --port-topology=loop --rxq=2 --txq=2 --rxd=1024 --txd=1024 \
                       --total-num-mbufs=6000";
        let cpu = *executor::allowed_cpus().unwrap().last().unwrap();
        let mut testpmd = Testpmd::start(&dpdk, cpu, &eal, options).unwrap();
        testpmd.ask("start").unwrap();
        wait_until("four queues", WAIT_TIMEOUT, || {
            Ok((server.status().queues.len() == 4).then_some(()))
        })
        .unwrap();
        assert_eq!(server.status().queues[0].packed, packed);

        let mut next = [0; FLOWS as usize];
        for first in (0..ROUNDS).step_by(WINDOW as usize) {
            for (nth, flow) in
                (first..first + WINDOW).flat_map(|nth| (0..FLOWS).map(move |f| (nth, f)))
            {
                guest.send(usize::from(flow % 2), &datagram(2, 1, flow, nth));
            }
            wait_until("the frames to return", WAIT_TIMEOUT, || {
                while let Some(frame) = guest.try_receive(0).or_else(|| guest.try_receive(1)) {
                    let flow = identify(&frame).0;
                    assert_eq!(frame, datagram(1, 2, flow, next[usize::from(flow)]));
                    next[usize::from(flow)] += 1;
                }
                Ok(next.iter().all(|&count| count == first + WINDOW).then_some(()))
            })
            .unwrap();
        }
        drop(testpmd);
        wait_until(
            "testpmd to go",
            WAIT_TIMEOUT,
            || Ok((!server.status().connected).then_some(())),
        )
        .unwrap();
        if listens {
            std::fs::remove_file(socket).unwrap();
        }
    }
    assert!(server.port().stats().drops.iter().all(|&(_, count)| count == 0));
}

#[test]
fn testpmd_connects_on_split_rings() {
    frames_return_intact_and_in_order(false, false);
}

#[test]
fn testpmd_connects_on_packed_rings() {
    frames_return_intact_and_in_order(false, true);
}

#[test]
fn testpmd_listens_on_split_rings() {
    frames_return_intact_and_in_order(true, false);
}

#[test]
fn testpmd_listens_on_packed_rings() {
    frames_return_intact_and_in_order(true, true);
}
