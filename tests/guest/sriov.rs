//! The daemon inside a guest that has QEMU's emulated igb and an IOMMU.

use rig::guest::Qemu;
use rig::net::Dpdk;
use rig::require;

use crate::{BINARY, Ring, guest};

/// The card, and on the same hub a virtio NIC, which stands for the far end of its wire.
const DEVICES: &str = "-device intel-iommu,intremap=on,caching-mode=on \
    -device pcie-root-port,id=bay,chassis=1 \
    -netdev hubport,id=card,hubid=0 -device igb,bus=bay,netdev=card,romfile= \
    -netdev hubport,id=wire,hubid=0 -device virtio-net-pci,netdev=wire,romfile=";

#[test]
fn vfs_are_set_up_passed_through_and_used_as_ports_on_an_emulated_igb() {
    let Some(qemu) = require(Qemu::backports()) else { return };
    let Some(dpdk) = require(Dpdk::find()) else { return };
    let Some(mut guest) = guest(&qemu, Ring::Split, &["ip"]) else { return };
    guest.arguments(DEVICES.split_whitespace()).env("intel_iommu", "on");
    guest.modules(&["igb", "igbvf", "virtio_net", "vfio-pci", "vfio_iommu_type1", "8021q", "tun"]);
    guest.program_at(BINARY, "vhost-target").unwrap();
    dpdk.carry_testpmd(&mut guest, &["mempool_ring", "net_e1000", "net_virtio"]).unwrap();
    println!("{}", guest.run(include_str!("scripts/sriov.sh")).unwrap());
}
