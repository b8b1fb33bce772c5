//! `[export.NAME]`, under libnbd's tools and QEMU's.

use std::process::Command;

use rig::remote::{free_port, make_certificates};
use rig::{Daemon, Process, WAIT_TIMEOUT};

use crate::{Operator, assert_says, start, stopped};

const POOL: &str = r#"
version = 1
bdev.image = { kind = "file", path = "pool.raw", size = "64MiB" }
pool.main = { base = "image", cluster_size = "64KiB" }
bdev.root = { kind = "lvol", pool = "main", size = "8MiB" }
bdev.other = { kind = "lvol", pool = "main", size = "8MiB" }
export.root = { bdev = "root", socket = "root.sock" }
export.backup = { pool = "main", volume = "root", socket = "backup.sock" }
"#;

fn has_tools() -> bool {
    rig::require(rig::program("nbdcopy").and(rig::program("qemu-img"))).is_some()
}

/// Runs a script in the daemon's folder, where `uri NAME` is that export of `backup.sock`.
fn sh(daemon: &Daemon, script: &str) -> String {
    let prelude = r#"uri() { echo "nbd+unix:///$1?socket=backup.sock"; }
                     root='nbd+unix:///?socket=root.sock'"#;
    let mut command = Command::new("sh");
    command.arg("-ec").arg(format!("{prelude}\n{script}")).current_dir(daemon.dir());
    Process::stdout_of(command, WAIT_TIMEOUT).unwrap()
}

/// The runs of a context that have these flags, as offsets and lengths in KiB.
fn runs(daemon: &Daemon, arguments: &str, flags: u64) -> Vec<[u64; 2]> {
    let map = sh(daemon, &format!("nbdinfo --json {arguments}"));
    let map: Vec<serde_json::Value> = serde_json::from_str(&map).unwrap();
    let chosen = map.iter().filter(|run| run["type"] == flags);
    chosen.map(|run| ["offset", "length"].map(|key| run[key].as_u64().unwrap() >> 10)).collect()
}

/// Monday has 2 MiB of data. Tuesday overwrites, zeroes and discards some, and adds more.
fn two_days() -> Daemon {
    let daemon = start(POOL);
    let mut noise = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    daemon.write("noise", noise);
    sh(&daemon, r#"nbdcopy --flush noise "$root""#);
    daemon.ok("lvol snapshot root monday other secret");
    daemon.ok("lvol resize root 10M");
    sh(
        &daemon,
        r#"qemu-io -f raw -d unmap "$root" -c 'write -P 1 68K 4K' -c 'write -P 0 256K 64K' \
               -c 'discard 512K 128K' -c 'write -z 1M 4K' -c 'write -f -P 2 9M 64K'"#,
    );
    daemon.ok("lvol snapshot root tuesday");
    daemon
}

#[test]
fn a_full_and_an_incremental_backup_restore_byte_for_byte() {
    if !has_tools() {
        return;
    }
    let daemon = two_days();
    let changed = [[68, 4], [256, 64], [512, 128], [1024, 4], [9216, 64]];
    assert_eq!(runs(&daemon, "--map=qemu:dirty-bitmap:monday $(uri tuesday)", 1), changed);
    assert_eq!(runs(&daemon, "--map=qemu:dirty-bitmap:monday $root", 1), changed);
    assert_eq!(
        runs(&daemon, "--map $(uri tuesday)", 0),
        [[0, 512], [640, 384], [1028, 1020], [9216, 64]]
    );

    // These are the recipes of docs/backup.md.
    let read = || {
        let stats: serde_json::Value = serde_json::from_str(&daemon.ok("stats --json")).unwrap();
        stats["export"]["backup"]["bytes_read"].as_u64().unwrap()
    };
    sh(&daemon, "qemu-img convert -f raw -O qcow2 $(uri monday) monday.qcow2");
    sh(&daemon, "nbdcopy $(uri monday) mirror.raw; cmp -n 2097152 mirror.raw noise");
    let before = read();
    sh(
        &daemon,
        "qemu-img convert -f raw -O qcow2 -B monday.qcow2 -F qcow2 \
             $(uri tuesday/overlay/monday) tuesday.qcow2
         truncate -s $(nbdinfo --size $(uri tuesday)) mirror.raw
         nbdcopy --destination-is-zero --sparse=0 --flush -- \
             $(uri tuesday/patch/monday) [ qemu-nbd -f raw mirror.raw ]",
    );
    // nbdcopy reads 256 KiB around each of the five changes.
    assert!(read() - before <= (384 + 5 * 256) << 10, "only what has changed may be read");
    daemon.ok("create lvol restored --pool main --size 10M");
    daemon.ok("create export restore --bdev restored --socket restore.sock");
    sh(
        &daemon,
        "restored='nbd+unix:///?socket=restore.sock'
         qemu-img convert -n --target-is-zero -f qcow2 -O raw tuesday.qcow2 $restored
         qemu-img compare -f raw -F raw $restored $root
         nbdcopy $restored - | cmp - mirror.raw",
    );
}

#[test]
fn snapshots_come_and_go_and_no_other_volume_is_shown() {
    if !has_tools() {
        return;
    }
    let daemon = two_days();
    let listing = sh(&daemon, "nbdinfo --list $(uri)");
    assert_says(&listing, &["\"monday\"", "\"tuesday\"", "qemu:dirty-bitmap:monday"]);
    assert!(!listing.contains("secret") && !listing.contains("is_read_only: false"), "{listing}");
    daemon.ok("lvol delete monday");
    for name in ["''", "root", "other", "secret", "monday", "tuesday/patch/secret"] {
        sh(&daemon, &format!("if nbdinfo $(uri {name}); then exit 1; fi"));
    }
    assert_says(&daemon.ok("status"), &["snapshots of root", "listening, read-only"]);
}

#[test]
fn a_file_is_served_over_tls_with_its_holes_and_again_after_a_kill() {
    if !has_tools() {
        return;
    }
    let (mut daemon, port) = (stopped(), free_port().unwrap());
    make_certificates(&daemon.path("pki")).unwrap();
    let topology = format!(
        "version = 1
         bdev.disk = {{ kind = 'file', path = 'disk.raw', size = '4MiB' }}
         export.disk = {{ bdev = 'disk', listen = '127.0.0.1:{port}', tls_certificates = 'pki' }}"
    );
    daemon.run(&topology).unwrap();
    let qemu = format!(
        "--object tls-creds-x509,id=tls,endpoint=client,dir=pki --image-opts \
         driver=nbd,server.type=inet,server.host=127.0.0.1,server.port={port},tls-creds=tls"
    );
    sh(&daemon, &format!("qemu-io {qemu} -c 'write -P 1 1M 1M'"));
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    sh(&daemon, &format!("qemu-img compare -U {qemu} driver=file,filename=disk.raw,locking=off"));
    let map = sh(&daemon, &format!("qemu-img map --output=json {qemu}"));
    let map: Vec<serde_json::Value> = serde_json::from_str(&map).unwrap();
    assert_eq!(map.iter().map(|run| run["data"] == true).collect::<Vec<_>>(), [false, true, false]);
    sh(&daemon, &format!("if nbdinfo nbd://127.0.0.1:{port}; then exit 1; fi"));

    daemon.ok(&format!("create nbd back --uri nbds://127.0.0.1:{port} --tls-certificates pki"));
    assert_eq!(daemon.status()["export"]["disk"]["connections"], 1);
}

#[test]
fn plain_text_over_tcp_must_be_asked_for() {
    let (daemon, port) = (start("version = 1"), free_port().unwrap());
    daemon.ok("create ram disk --size 1M");
    let create = format!("create export disk --bdev disk --listen 127.0.0.1:{port}");
    assert_says(&daemon.refused(&create), &["export.disk.listen", "tls_certificates", "plaintext"]);
    assert_says(&daemon.refused("create export disk --bdev disk"), &["give either socket"]);
    daemon.ok(&format!("{create} --plaintext"));
    daemon.ok(&format!("create nbd back --uri nbd://127.0.0.1:{port}/disk"));
    daemon.ok("create blk vda --bdev back --socket vda.sock");
    daemon.attach("vda.sock").verify(1, 200).unwrap();
}
