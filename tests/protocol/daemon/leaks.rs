//! What is left in the daemon after many guests have come and gone.

use std::fs;

use driver::Buffer;
use rustix::fs::MemfdFlags;
use vhost::vhost_user::VhostUserFrontend;

use super::*;
use crate::LAYOUTS;
use crate::net::nic;
use crate::scsi::{self, at, ten};
use crate::vmm::*;

const WARM_UP: usize = 60;
const CYCLES: usize = 1000;
const HOTPLUG: u64 = 1 << 40;
const BATCH: u64 = 4;

#[derive(Debug)]
struct Holdings {
    descriptors: usize,
    mappings: usize,
    guest_mappings: usize,
    heap_kib: usize,
}

impl Holdings {
    fn of(daemon: &Daemon) -> Self {
        for device in ["/blk/blk", "/scsi/scsi", "/port/nic"] {
            await_status(daemon, &format!("{device}/connected"), "false");
        }
        let place = format!("/proc/{}", daemon.pid());
        let [maps, status] =
            ["maps", "status"].map(|name| fs::read_to_string(format!("{place}/{name}")).unwrap());
        let heap = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        Self {
            descriptors: fs::read_dir(format!("{place}/fd")).unwrap().count(),
            mappings: maps.lines().count(),
            guest_mappings: maps.matches("memfd:guest").chain(maps.matches("-inflight")).count(),
            heap_kib: heap.trim_end_matches("kB").trim().parse().unwrap(),
        }
    }
}

/// One guest's life. Each change finds a batch that `load` has just offered to `ring`.
fn live<G>(mut guest: G, vmm: fn(&mut G) -> &mut Vmm, ring: usize, load: fn(&mut G, u64)) {
    let rings = vmm(&mut guest).rings.len();
    let more = memfd(1 << 20, MemfdFlags::empty());
    let more = region(&more, 0, HOTPLUG, 1 << 20);
    let mut under_load = |buffers, change: &dyn Fn(&mut Vmm)| {
        (0..BATCH).for_each(|slot| load(&mut guest, buffers + 4096 * slot));
        change(vmm(&mut guest));
    };
    let reap = |vmm: &mut Vmm| (0..BATCH).for_each(|_| _ = vmm.reap(ring));
    let set_up_anew = |vmm: &mut Vmm| {
        vmm.rings.clear();
        (0..rings).for_each(|_| vmm.add_ring());
    };
    under_load(DATA, &|vmm| {
        vmm.frontend.add_mem_region(&more).unwrap();
        reap(vmm);
    });
    under_load(HOTPLUG, &|vmm| {
        vmm.start_logging();
        reap(vmm);
    });
    under_load(DATA, &|vmm| {
        vmm.frontend.remove_mem_region(&more).unwrap();
        reap(vmm);
    });
    under_load(DATA, &|vmm| {
        vmm.frontend.reset_device().unwrap();
        set_up_anew(vmm);
    });
    // A reboot, into a driver that chooses the other layout.
    under_load(DATA, &|vmm| {
        vhost::VhostBackend::set_features(&vmm.frontend, vmm.features).unwrap();
        vmm.stop_rings();
        vmm.features ^= driver::PACKED;
        vhost::VhostBackend::set_features(&vmm.frontend, vmm.features).unwrap();
        vmm.keep_inflight_if_offered();
        set_up_anew(vmm);
    });
    under_load(DATA, &reap);
    // To the daemon, a VMM that is killed only closes its socket.
    under_load(DATA, &|_| {});
}

impl Vmm {
    fn keep_inflight_if_offered(&mut self) {
        use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
        if self.frontend.get_protocol_features().unwrap().contains(Protocol::INFLIGHT_SHMFD) {
            self.keep_inflight(4);
        }
    }
}

fn connect(daemon: &Daemon, socket: &str, features: u64, rings: usize) -> Vmm {
    let mut vmm = Vmm::connect(&daemon.path(socket), features);
    (0..rings).for_each(|_| vmm.add_ring());
    vmm
}

#[test]
fn a_thousand_guests_that_plug_memory_reset_reboot_and_die_under_load_leave_nothing_behind() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let daemon = start(&format!(
        "bdev.file = {{ kind = 'file', path = '{}', size = '1M', direct = true }}
         bdev.ram = {{ kind = 'ram', size = '1M' }}
         blk.blk = {{ bdev = 'file', socket = 'blk', queues = 4 }}
         scsi.scsi = {{ socket = 'scsi', luns = ['ram'], queues = 2 }}
         switch.br0 = {{}}
         port.nic = {{ kind = 'vhost-user', switch = 'br0', socket = 'nic', queues = 1 }}",
        dir.path().join("image").display()
    ));
    let cycle = |nth: usize| match (nth % 3, LAYOUTS[nth % 2]) {
        (0, layout) => live(
            connect(&daemon, "blk", BASIC | layout, 1),
            |vmm| vmm,
            0,
            |vmm, at| {
                vmm.submit(0, 0, header(T_IN, 0), &[Buffer::writable(at, 4096)]);
            },
        ),
        (1, layout) => {
            let guest = scsi::Guest::boot(&daemon.path("scsi"), layout);
            live(
                guest,
                |guest| &mut **guest,
                scsi::A,
                |guest, addr| {
                    let buffer = [Buffer::writable(addr, 4096)];
                    guest.send(scsi::A, 0, at(0, 0), &ten(0x28, 0, 0, 8), &buffer);
                },
            );
        }
        (_, layout) => live(
            connect(&daemon, "nic", nic::BASIC | layout, 2),
            |v| v,
            1,
            |vmm, at| {
                vmm.offer(1, &[Buffer::readable(at, 76)]);
            },
        ),
    };
    // The three devices side by side, since a cycle is mostly waiting for replies.
    let run = |cycles: usize| {
        std::thread::scope(|scope| {
            for first in 0..3 {
                scope.spawn(move || (first..cycles).step_by(3).for_each(cycle));
            }
        });
    };
    run(WARM_UP);
    let before = Holdings::of(&daemon);
    run(CYCLES);
    let after = Holdings::of(&daemon);

    // The allocator keeps some arenas and stacks for threads that come and go, and the last
    // command's connection may still be open. A leak would show in each third cycle at least.
    let report = format!("{before:?} became {after:?}");
    eprintln!("{report}");
    assert!(after.descriptors <= before.descriptors + 1 && after.guest_mappings == 0, "{report}");
    assert!(after.mappings < before.mappings + 30, "{report}");
    assert!(after.heap_kib < before.heap_kib + 1024, "{report}");
    for device in ["/blk/blk", "/scsi/scsi", "/port/nic"] {
        assert_eq!(status(&daemon).pointer(device).unwrap()["last_error"], Value::Null);
    }
}
