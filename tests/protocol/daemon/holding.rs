//! Writes that a full filesystem or a full pool holds, as the operator sees them.

use driver::Buffer;
use rig::{SmallFilesystem, require};

use super::*;
use crate::vmm::*;

const SECTOR: [Buffer; 1] = [Buffer { addr: DATA, len: 512, flags: 0 }];

#[test]
fn a_full_filesystem_holds_a_write_through_an_upgrade_and_a_restart_until_there_is_space() {
    let Some(filesystem) = require(SmallFilesystem::new(4 << 20)) else { return };
    let mut daemon = start(&format!(
        "bdev.image = {{ kind = 'file', path = '{}', size = '2M' }}
         blk.vda = {{ bdev = 'image', socket = 'vda' }}",
        filesystem.path("image").display()
    ));
    let mut vmm = Vmm::connect(&daemon.path("vda"), BASIC);
    let inflight = vmm.keep_inflight(1);
    vmm.add_ring();
    filesystem.fill().unwrap();
    vmm.put(DATA, &[7; 512]);
    vmm.submit(0, 1, header(T_OUT, 3000), &SECTOR);
    let is_held = |daemon: &Daemon| await_status(daemon, "/blk/vda/warnings", "are held");
    is_held(&daemon);
    assert_eq!(daemon.log().matches("requests are held").count(), 1);
    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    is_held(&daemon);
    assert!(daemon.terminate().unwrap().success());
    daemon.restart().unwrap();
    vmm.recover(&daemon.path("vda"), &inflight);
    is_held(&daemon);

    filesystem.free().unwrap();
    vmm.reap(0);
    assert_eq!((vmm.status(1), vmm.read(3000, 512)), (S_OK, vec![7; 512]));
    assert!(!daemon.cli(["status"]).unwrap().contains("are held"));
}

#[test]
fn choosing_to_fail_ends_the_wait_of_a_write_in_a_full_pool() {
    let daemon = start(
        "bdev.ram = { kind = 'ram', size = '2M' }
         pool.main = { base = 'ram', cluster_size = '64K' }
         bdev.volume = { kind = 'lvol', pool = 'main', size = '32M' }
         blk.vda = { bdev = 'volume', socket = 'vda' }",
    );
    let mut vmm = Vmm::boot(&daemon.path("vda"), 0);
    vmm.put(DATA, &[7; 512]);
    let data = [Buffer { len: 128 << 10, ..SECTOR[0] }];
    (0..32).for_each(|slot| _ = vmm.submit(0, slot, header(T_OUT, slot << 11), &data));
    await_status(&daemon, "", "are held");
    assert!((0..32).all(|slot| vmm.status(slot) != S_IOERR));
    daemon.cli(["set", "blk", "vda", "--on-error", "fail"]).unwrap();
    (0..32).for_each(|_| _ = vmm.reap(0));
    assert!((0..32).filter(|&slot| vmm.status(slot) == S_IOERR).count() >= 8);
}
