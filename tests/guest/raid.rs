//! Arrays under a guest's disk, and on a guest's own emulated NVDIMMs.

use std::fs;

use rig::guest::Qemu;
use rig::{Daemon, WAIT_TIMEOUT, require, wait_until};

use crate::{BINARY, Ring, guest};

#[test]
fn fio_verification_runs_through_fail_replace_rebuild_and_a_kill() {
    let Some(qemu) = require(Qemu::backports()) else { return };
    let Some(mut guest) = guest(&qemu, Ring::Split, &["fio"]) else { return };
    let Some(dir) = require(rig::tmpfs_dir()) else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    let mut topology = String::from("version = 1\n");
    let arrays =
        [("mapped", "pmem", "raid5"), ("block", "file", "raid6"), ("mirror", "pmem", "raid10")];
    for (name, kind, level) in arrays {
        for n in 0..5 {
            let path = dir.path().join(format!("{name}{n}"));
            let path = path.display();
            topology += &format!(
                "bdev.{name}{n} = {{ kind = '{kind}', path = '{path}', size = '4MiB' }}\n"
            );
        }
        topology += &format!(
            "bdev.{name} = {{ kind = 'raid', level = '{level}', rebuild_rate = '4KiB', \
                members = ['{name}0', '{name}1', '{name}2', '{name}3'] }}
             blk.vd-{name} = {{ bdev = '{name}', socket = '{name}.sock' }}\n"
        );
        guest.disk(name, &daemon.path(format!("{name}.sock")), &[qemu.reconnect_option()], &[]);
    }
    daemon.run(&topology).unwrap();

    let mut guest = guest.start(include_str!("scripts/raid_fio.sh")).unwrap();
    let mut rounds = 0..;
    // Each step is taken while fio runs, and fio gets further before the next.
    let mut step = |daemon: &Daemon, line: &str, goal: &str| {
        guest.wait_for(&format!("busy {}", rounds.next().unwrap())).unwrap();
        for (name, ..) in arrays {
            daemon.cli(line.replace('@', name).split(' ')).unwrap();
            let has = || Ok(daemon.cli(["raid", "status", name])?.contains(goal).then_some(()));
            wait_until(goal, WAIT_TIMEOUT, has).unwrap();
        }
        guest.send(if line.contains("scrub") { "stop" } else { "again" }).unwrap();
    };
    step(&daemon, "raid fail @ @1", "degraded");
    step(&daemon, "raid add @ @4 --detach", "rebuilding");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    step(&daemon, "set raid @ --rebuild-rate 16MiB", "healthy");
    step(&daemon, "raid fail @ @0", "degraded");
    step(&daemon, "raid add @ @0", "healthy");
    step(&daemon, "raid scrub @ --check", "last scrub: 0 rows mismatched");
    guest.finish().unwrap();
}

/// The daemon and libblkio's load run inside the guest, which has two nodes with two NVDIMMs each.
#[test]
fn arrays_on_fsdax_and_devdax_survive_bad_blocks_and_keep_to_their_nodes() {
    let Some(qemu) = require(Qemu::backports()) else { return };
    let Some(mut guest) = guest(&qemu, Ring::Split, &["debugfs", "mke2fs", "ndctl"]) else {
        return;
    };
    let Some(dir) = require(rig::tmpfs_dir()) else { return };
    let mut line = String::from("-machine q35,nvdimm=on -m 768,slots=4,maxmem=8G");
    for node in 0..2 {
        line += &format!(
            " -object memory-backend-memfd,id=m{node},size=384M -numa node,nodeid={node},cpus={node},memdev=m{node}"
        );
    }
    for dimm in 0..4 {
        let (path, node) = (dir.path().join(dimm.to_string()), dimm % 2);
        fs::File::create(&path).unwrap().set_len(128 << 20).unwrap();
        line += &format!(
            " -object memory-backend-file,id=p{dimm},mem-path='{}',size=128M,share=on,align=2M \
              -device nvdimm,memdev=p{dimm},node={node}",
            path.display()
        );
    }
    guest
        .modules(&["nfit", "nd_pmem", "dax_pmem", "device_dax", "hwpoison_inject"])
        .paste_arguments(&line);
    guest.program_at(BINARY, "vhost-target").unwrap();
    guest.program_at(std::env::current_exe().unwrap(), "client").unwrap();
    println!("{}", guest.run(include_str!("scripts/raid_nvdimm.sh")).unwrap());
}

/// What `raid_nvdimm.sh` runs as `client`: `ORDER` is `fill` or `check`, a seed, and sockets.
#[test]
#[ignore = "it runs inside a guest"]
fn client() {
    let Ok(order) = std::env::var("ORDER") else { return };
    let words: Vec<_> = order.split(' ').collect();
    let [action, seed, sockets @ ..] = &words[..] else { panic!("{order}") };
    for socket in sockets {
        let options = rig::blk::Options { span: 1 << 20, ..Default::default() };
        let mut disk = rig::blk::Checker::connect(socket.as_ref(), options).unwrap();
        match *action {
            "fill" => disk.fill(seed.parse().unwrap()).unwrap(),
            _ => disk.check(seed.parse().unwrap()).unwrap(),
        }
    }
}
