//! Pools, the `lvol` commands and `fsck`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rig::blk::{Checker, Options};
use rig::remote::{NbdClient, NbdRequest};
use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::{Value, json};

use crate::{Operator, assert_says, start, stopped};

const MIB: u64 = 1 << 20;

const POOL: &str = r#"
[bdev.image]
kind = "file"
path = "pool.raw"
size = "16MiB"

[pool.main]
base = "image"
"#;

const ROOT: &str = r#"
[bdev.root]
kind = "lvol"
pool = "main"
size = "2MiB"

[blk.vda]
bdev = "root"
socket = "vda.sock"
"#;

fn with_root() -> Daemon {
    let daemon = start(&[POOL, ROOT].concat());
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.await_connected("vda", false);
    daemon
}

/// The given members of each volume in `lvol list`.
fn listed(daemon: &Daemon, keys: &[&str]) -> Value {
    let all: Vec<Value> = serde_json::from_str(&daemon.ok("lvol list --json")).unwrap();
    all.iter().map(|volume| keys.iter().map(|key| volume[key].clone()).collect::<Value>()).collect()
}

fn check_first_2_mib(daemon: &Daemon, socket: &str, seed: u64) {
    let options = Options { span: 2 << 20, ..Options::default() };
    Checker::connect(&daemon.path(socket), options).unwrap().check(seed).unwrap();
}

#[test]
fn volumes_are_snapshotted_cloned_reverted_inflated_renamed_and_deleted() {
    let mut daemon = with_root();
    daemon.ok("create lvol data --pool main --size 1M --thick");
    let taken = daemon.ok("lvol snapshot root monday data data-monday");
    assert_eq!(taken, "create volume main/monday\ncreate volume main/data-monday\n");
    assert_says(&daemon.ok("lvol clone monday copy"), &["volume main/copy", "create bdev.copy"]);
    daemon.ok("create blk vdb --bdev copy --socket vdb.sock");
    check_first_2_mib(&daemon, "vdb.sock", 1);

    let mut vm = daemon.attach("vda.sock");
    vm.fill(2).unwrap();
    assert_says(&daemon.refused("lvol revert root monday"), &["blk.vda", "stop the VM"]);
    assert_says(&daemon.refused("lvol delete root"), &["in use by blk.vda"]);
    daemon.ok("lvol rename root system");
    daemon.ok("lvol resize root 3M");
    vm.check(2).unwrap();
    drop(vm);
    daemon.await_connected("vda", false);
    daemon.ok("lvol revert system monday");
    daemon.ok("lvol inflate copy");
    daemon.ok("lvol delete data");

    daemon.ok("create lvol view --pool main --volume monday");
    assert_eq!(daemon.status()["bdev"]["view"]["read_only"], true);
    daemon.ok("delete lvol view");

    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    check_first_2_mib(&daemon, "vda.sock", 1);
    let expected = json!([
        ["copy", "thin", 2 * MIB, 2 * MIB, null, "copy"],
        ["data-monday", "snapshot", MIB, 0, null, null],
        ["monday", "snapshot", 2 * MIB, 0, null, null],
        ["system", "thin", 3 * MIB, 0, "monday", "root"],
    ]);
    assert_eq!(listed(&daemon, &["name", "kind", "size", "exclusive", "parent", "bdev"]), expected);
    assert_says(&daemon.ok("lvol list"), &["POOL", "system", "3MiB"]);
    assert_says(&daemon.ok("status"), &["POOL", "16MiB"]);
    assert_eq!(daemon.status()["pool"]["main"]["used"], 4 * MIB);
}

#[test]
fn mistakes_are_refused_and_change_nothing() {
    let daemon = with_root();
    daemon.ok("create ram memory --size 32M");
    daemon.ok("create pool other --base memory --cluster-size 64K");
    daemon.ok("create lvol twin --pool other --size 1M --volume root");
    daemon.ok("lvol snapshot root monday --pool main");
    let before = (daemon.ok("config"), listed(&daemon, &["name", "size", "kind"]));
    for (line, words) in [
        ("lvol snapshot root s", &["main/root", "other/root", "--pool"][..]),
        ("lvol snapshot monday s", &["is a snapshot"]),
        ("lvol snapshot twin s monday t", &["different pools"]),
        ("lvol snapshot root monday --pool main", &["already has"]),
        ("lvol delete mondya", &["did you mean \"monday\""]),
        ("lvol delete monday --pool mian", &["did you mean \"main\""]),
        ("lvol clone twin c", &["not a snapshot"]),
        ("lvol clone monday image", &["bdev.image", "already exists"]),
        ("lvol resize root 1M --pool main", &["2MiB", "shrinking"]),
        ("lvol resize monday 4M", &["is a snapshot"]),
        ("set lvol root --size 1G --thick", &["short"]),
        ("set lvol root --volume typo", &["no volume \"typo\"", "correct its name"]),
        ("set pool main --cluster-size 64K", &["1MiB", "cannot change"]),
        ("create lvol again --pool main --volume root", &["another bdev"]),
        ("create lvol big --pool main --size 1G --thick", &["short"]),
        ("create lvol sizeless --pool main", &["give a size"]),
        ("create blk raw --bdev image --socket raw.sock", &["already used by pool.main"]),
        ("create pool third --base twin --cluster-size 3K", &["power of two"]),
        ("fsck pool.raw", &["in use"]),
        ("fsck --bdev image", &["in use by"]),
    ] {
        assert_says(&daemon.refused(line), words);
    }
    assert_eq!(daemon.try_cli(["lvol", "snapshot", "a", "b", "c"]).unwrap().status.code(), Some(2));

    // The volume is made, and then the device cannot start.
    daemon.write(
        "more.toml",
        ROOT.replace("root", "new").replace("vda", "vdn")
            + "[bdev.z]\nkind = 'split'\nbase = 'twin'\nsize = '2M'",
    );
    daemon.refused("apply more.toml");
    assert_eq!((daemon.ok("config"), listed(&daemon, &["name", "size", "kind"])), before);
}

#[test]
fn neither_prune_nor_delete_removes_data_and_an_older_file_still_starts() {
    let mut daemon = with_root();
    daemon.write("pool.toml", POOL);
    daemon.ok("apply pool.toml --prune");
    assert_eq!(listed(&daemon, &["name", "bdev"]), json!([["root", null]]));
    daemon.ok("lvol resize root 4M");
    daemon.ok("delete pool main");
    assert_says(&daemon.ok("fsck --bdev image"), &["clean, 1 volume, 2MiB of 16MiB used"]);

    assert!(daemon.terminate().unwrap().success());
    // Under another name, all of the file is applied.
    daemon.write("old.toml", [POOL, ROOT].concat());
    daemon.run_file(&daemon.path("old.toml")).unwrap();
    assert_eq!(daemon.status()["bdev"]["root"]["size"], 4 * MIB);
    check_first_2_mib(&daemon, "vda.sock", 1);
}

#[test]
fn a_file_from_before_a_rename_still_means_the_renamed_volume() {
    let mut daemon = with_root();
    daemon.ok("lvol rename root system");
    daemon.write("old.toml", [POOL, ROOT].concat());
    daemon.ok("apply old.toml --force --prune");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(listed(&daemon, &["name", "bdev"]), json!([["system", "root"]]));
    daemon.ok("lvol rename system root");
    assert_eq!(listed(&daemon, &["name", "bdev"]), json!([["root", "root"]]));
    check_first_2_mib(&daemon, "vda.sock", 1);
}

#[test]
fn nothing_is_formatted_over_data_or_made_afresh_without_consent() {
    let mut daemon = stopped();
    let spdk = [&b"SPDKBLOB"[..], &vec![0; (16 << 20) - 8]].concat();
    daemon.write("pool.raw", &spdk);
    let refusal = format!("{:#}", daemon.run(POOL).unwrap_err());
    assert_says(&refusal, &["pool.main.base", "an SPDK volume store", "left untouched"]);
    assert_says(&daemon.refused("fsck pool.raw"), &["an SPDK volume store"]);
    assert!(fs::read(daemon.path("pool.raw")).unwrap() == spdk);

    daemon.run("").unwrap();
    daemon.write("all.toml", [POOL, ROOT].concat());
    assert_says(&daemon.refused("apply all.toml --force"), &["an SPDK volume store"]);
    daemon.ok("apply all.toml --erase main");
    daemon.kill().unwrap();
    File::create(daemon.path("pool.raw")).unwrap().set_len(16 * MIB).unwrap();
    daemon.run(&[POOL, ROOT].concat()).unwrap();
    assert_says(&daemon.ok("status"), &["now blank"]);
    assert_eq!(daemon.status()["pool"]["main"]["state"], "failed");
    daemon.ok("set pool main --force");
    assert_says(&daemon.refused("apply all.toml"), &["no volume \"root\""]);
    daemon.ok("set lvol root --force");
    assert_eq!(daemon.status()["blk"]["vda"]["state"], "running");
}

#[test]
fn a_pool_in_memory_starts_empty_each_time() {
    let mut daemon = start(&[&POOL.replace("file\"\npath = \"pool.raw", "ram"), ROOT].concat());
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(listed(&daemon, &["name", "allocated"]), json!([["root", 0]]));
    let mut files = fs::read_dir(daemon.state_dir()).unwrap().map(|it| it.unwrap().file_name());
    assert!(!files.any(|name| name.to_string_lossy().ends_with(".journal")), "it needs none");
}

#[test]
fn a_pool_is_made_on_a_blank_encrypted_base_and_a_wrong_key_destroys_nothing() {
    let secret = "[bdev.secret]\nkind = 'crypt'\nbase = 'image'\ncipher = 'aes-xts-plain64'\n\
                  key_file = 'key'\n";
    let topology = [&POOL.replace("base = \"image", "base = \"secret"), ROOT, secret].concat();
    let (mut daemon, key) = (stopped(), Vec::from_iter(0..64));
    daemon.write("key", &key);
    daemon.run(&topology).unwrap();
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.kill().unwrap();

    daemon.write("key", Vec::from_iter(1..65));
    daemon.restart().unwrap();
    assert_eq!(daemon.status()["pool"]["main"]["state"], "failed");
    daemon.kill().unwrap();
    daemon.write("key", &key);
    daemon.restart().unwrap();
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn a_full_pool_warns_and_holds_writes_until_it_is_grown() {
    let topology =
        |size| [&POOL.replace("16MiB", size), &ROOT.replace("2MiB", "24MiB")[..]].concat();
    let mut daemon = start(&topology("16MiB"));
    let is_holding = |daemon: &Daemon| {
        let holds =
            || Ok((daemon.status()["pool"]["main"]["holding_writes"] == true).then_some(()));
        wait_until("the pool to fill", WAIT_TIMEOUT, holds).unwrap();
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| daemon.attach("vda.sock").fill(1));
        // A held write does not count as such while it is being tried again.
        let held = || Ok(Some(daemon.ok("status")).filter(|it| it.contains("are held")));
        let status = wait_until("the pool to fill", WAIT_TIMEOUT, held).unwrap();
        assert_says(&status, &["100% full", "writes to \"root\" are held"]);
        daemon.write("more.toml", topology("32MiB"));
        daemon.ok("apply more.toml");
        writer.join().unwrap().unwrap();
    });
    daemon.attach("vda.sock").check(1).unwrap();
    assert_says(&daemon.log(), &["pool.main: full"]);
    assert_eq!(daemon.status()["pool"]["main"]["low"], true);
    daemon.ok("set pool main --warn-at 95%");
    assert_eq!(daemon.status()["pool"]["main"]["warnings"], json!([]));

    // Held writes do not keep the daemon from stopping.
    daemon.ok("lvol snapshot root all");
    daemon.ok("delete blk vda --force");
    daemon.ok("create export root --bdev root --socket root.sock");
    let mut client = NbdClient::connect(&daemon.path("root.sock")).unwrap();
    client.send(0, NbdRequest::Write(&vec![2; 16 << 20])).unwrap();
    is_holding(&daemon);
    assert!(daemon.terminate().unwrap().success());
    assert!(client.reply_within(WAIT_TIMEOUT).is_none_or(|reply| reply.is_err()));
    daemon.ok("fsck pool.raw");
}

#[test]
fn a_damaged_volume_fails_alone_and_is_not_made_afresh() {
    let mut daemon = with_root();
    daemon.write("more.toml", ROOT.replace("root", "victim").replace("vda", "vdb"));
    daemon.ok("apply more.toml");
    daemon.attach("vdb.sock").fill(2).unwrap();
    assert!(daemon.terminate().unwrap().success());

    let image = File::options().write(true).open(daemon.path("pool.raw")).unwrap();
    for (page, offset) in
        fs::read(daemon.path("pool.raw")).unwrap().chunks(4096).zip((0..).step_by(4096))
    {
        if page.starts_with(b"VHT-LVOL") && page[105..].starts_with(b"victim") {
            image.write_all_at(&[0xee; 512], offset).unwrap();
        }
    }
    assert_says(&daemon.refused("fsck pool.raw"), &["damaged-1", "delete it"]);

    let more = fs::read_to_string(daemon.path("more.toml")).unwrap();
    daemon.run(&[POOL, ROOT, &more].concat()).unwrap();
    daemon.attach("vda.sock").verify(3, 100).unwrap();
    assert!(daemon.attach("vdb.sock").check(2).is_err());
    assert_says(&daemon.ok("status"), &["bdev victim: its volume is damaged", "\"damaged-1\""]);

    daemon.await_connected("vdb", false);
    daemon.ok("lvol delete damaged-1");
    daemon.ok("set lvol victim --force");
    daemon.attach("vdb.sock").verify(4, 100).unwrap();
    assert!(daemon.terminate().unwrap().success());
    daemon.ok("fsck pool.raw");
}
