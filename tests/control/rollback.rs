//! A change that fails, early or late, leaves everything as it was.

use std::fs;
use std::os::unix::net::UnixListener;

use crate::{FILE, Operator, RAM, assert_says, start};

#[test]
fn a_failed_apply_keeps_the_vm_and_its_ram_disk_and_takes_back_what_it_made() {
    let daemon = start(RAM);
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();
    let before = (daemon.ok("config"), fs::read(daemon.path("state/topology.json")).unwrap());

    let _taken = UnixListener::bind(daemon.path("taken.sock")).unwrap();
    daemon.write("empty.raw", "");
    let last = "[bdev.z]\nkind = 'file'\npath = 'empty.raw'\nsize = '1M'\n\
                [blk.z]\nbdev = 'z'\nsocket = 'taken.sock'\n";
    let replaced = RAM.replace("1MiB", "2MiB") + "socket_mode = '0666'\n";
    daemon.write("next.toml", [&replaced, FILE, last].concat());
    assert_says(
        &daemon.refused("apply next.toml --force --erase ram"),
        &["blk.z.socket", "in use"],
    );

    vm.check(1).unwrap();
    assert_eq!(daemon.mode_of("vda.sock"), 0o600);
    assert!(!daemon.path("disk.raw").exists() && !daemon.path("vdb.sock").exists());
    assert_eq!(fs::metadata(daemon.path("empty.raw")).unwrap().len(), 0);
    assert_eq!(
        (daemon.ok("config"), fs::read(daemon.path("state/topology.json")).unwrap()),
        before
    );
}

#[test]
fn a_change_that_cannot_be_saved_disturbs_no_vm() {
    let daemon = start(RAM);
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();
    fs::create_dir(daemon.path("state/topology.json.new")).unwrap();
    assert_says(&daemon.refused("delete blk vda --force"), &["cannot write"]);
    vm.check(1).unwrap();
}

#[test]
fn a_failure_at_the_very_last_step_brings_the_old_disks_back_with_their_data() {
    let daemon = start(&[RAM, FILE].concat());
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.attach("vdb.sock").fill(2).unwrap();
    let (config, cores) = (daemon.ok("config"), daemon.status()["cores"][0]["cpu"].clone());

    fs::remove_file(daemon.path("state/topology.json")).unwrap();
    fs::create_dir(daemon.path("state/topology.json")).unwrap();
    let first_cpu = rig::cpu::allowed().unwrap()[0];
    let disks = [RAM, FILE].concat().replace("\"1MiB\"", "\"1MiB\"\nblock_size = 4096");
    let new = FILE.replace("image", "new").replace("vdb", "new").replace("disk", "new");
    daemon.write("next.toml", format!("cores = {first_cpu}\n{disks}{new}"));
    assert_says(&daemon.refused("apply next.toml --force --erase ram"), &["cannot replace"]);

    assert_eq!((daemon.ok("config"), daemon.status()["cores"][0]["cpu"].clone()), (config, cores));
    assert!(!daemon.path("new.raw").exists() && !daemon.path("new.sock").exists());
    for (socket, seed) in [("vda.sock", 1), ("vdb.sock", 2)] {
        let mut vm = daemon.attach(socket);
        assert_eq!(vm.block_size(), 512);
        vm.check(seed).unwrap();
    }
}
