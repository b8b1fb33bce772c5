//! Files as people really have them, and files that trade places.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::process::Command;

use rig::remote::{NbdClient, NbdRequest};
use rig::{Daemon, Process, WAIT_TIMEOUT, program, require, wait_until};
use serde_json::json;

use super::{MIB, export, file, get, put};
use crate::{Operator, assert_says, start};

const MIRROR: &str = "bdev.r = { kind = 'raid', level = 'raid1', members = ['a', 'b'] }\n";

fn disks(names: &[&str]) -> String {
    names.iter().map(|name| file(name) + &export(name)).collect()
}

fn cut(daemon: &Daemon, name: &str, length: u64) {
    File::options().write(true).open(daemon.path(name)).unwrap().set_len(length).unwrap();
}

fn swap(daemon: &Daemon, a: &str, b: &str) {
    for (from, to) in [(a, "aside"), (b, a), ("aside", b)] {
        fs::rename(daemon.path(from), daemon.path(to)).unwrap();
    }
}

fn error_of(daemon: &Daemon, bdev: &str) -> String {
    daemon.status()["bdev"][bdev]["error"].to_string()
}

fn tool(daemon: &Daemon, line: &str) {
    let mut words = line.split(' ');
    let mut command = Command::new(program(words.next().unwrap()).unwrap());
    command.args(words).current_dir(daemon.dir());
    Process::stdout_of(command, WAIT_TIMEOUT).expect(line);
}

#[test]
fn a_mirror_member_that_is_cut_short_is_neither_read_nor_extended() {
    let daemon = start(&[&file("a"), &file("b"), MIRROR, &export("r")].concat());
    put(&daemon, "r", 1);
    cut(&daemon, "a.raw", 0);
    let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
    client.call(50 << 20, NbdRequest::Write(&[2; 4096])).unwrap();
    drop(client);
    assert_eq!(get(&daemon, "r"), Some(vec![1]));
    assert_eq!(daemon.path("a.raw").metadata().unwrap().len(), 0);
}

#[test]
fn a_file_that_is_copied_over_while_served_is_served_again_only_if_adopted() {
    let mut daemon = start(&disks(&["a"]));
    put(&daemon, "a", 1);
    fs::copy(daemon.path("a.raw"), daemon.path("old")).unwrap();
    put(&daemon, "a", 2);
    fs::copy(daemon.path("old"), daemon.path("a.raw")).unwrap();
    assert_eq!(get(&daemon, "a"), None);
    assert_says(&daemon.ok("status"), &["cut short or copied over"]);
    daemon.ok("set file a --adopt a --force");
    assert_eq!(get(&daemon, "a"), Some(vec![1]));

    cut(&daemon, "a.raw", 0);
    cut(&daemon, "a.raw", 64 << 20);
    assert_eq!(get(&daemon, "a"), None);
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&error_of(&daemon, "a"), &["while it was served", "--adopt"]);
}

#[test]
fn a_saved_file_that_has_become_shorter_is_refused_until_it_is_adopted() {
    for (has_size, size) in [(true, 64 * MIB), (false, 2 * MIB)] {
        let mut daemon = start(&disks(&["a"]));
        put(&daemon, "a", 1);
        if !has_size {
            daemon.ok("set file a --unset size");
        }
        daemon.kill().unwrap();
        cut(&daemon, "a.raw", 2 << 20);
        daemon.run_without_file().unwrap();
        assert_says(&error_of(&daemon, "a"), &["cut short", "--adopt"]);
        assert_says(&daemon.refused("set file a --unset size --force"), &["cut short"]);
        daemon.ok("set file a --adopt a");
        assert_eq!(daemon.status()["bdev"]["a"]["size"], size);
        assert_eq!(get(&daemon, "a"), Some(vec![1]));

        daemon.kill().unwrap();
        cut(&daemon, "a.raw", 0);
        daemon.run_without_file().unwrap();
        assert_says(&daemon.refused("set file a --size 64M --adopt a"), &["is empty"]);
    }
}

#[test]
fn files_that_trade_paths_are_refused_and_a_restored_copy_is_served() {
    let mut daemon = start(&disks(&["a", "b"]));
    put(&daemon, "a", 1);
    put(&daemon, "b", 2);
    daemon.kill().unwrap();
    swap(&daemon, "a.raw", "b.raw");
    daemon.run_without_file().unwrap();
    assert_eq!([get(&daemon, "a"), get(&daemon, "b")], [None, None]);
    assert_says(&error_of(&daemon, "a"), &["what bdev.b had"]);
    daemon.ok("set file a --adopt a");
    assert_says(&daemon.refused("set file b"), &["what bdev.a had"]);
    daemon.ok("set file b --adopt b");

    daemon.kill().unwrap();
    for name in ["a.raw", "b.raw"] {
        fs::copy(daemon.path(name), daemon.path("copy")).unwrap();
        fs::rename(daemon.path("copy"), daemon.path(name)).unwrap();
    }
    daemon.run_without_file().unwrap();
    assert_eq!([get(&daemon, "a"), get(&daemon, "b")], [Some(vec![2]), Some(vec![1])]);
}

#[test]
fn files_that_have_traded_paths_are_served_once_the_topology_says_so() {
    for kind in ["file", "pmem"] {
        let topology = disks(&["a", "b"]).replace("'file'", &format!("'{kind}'"));
        let mut daemon = start(&topology);
        put(&daemon, "a", 1);
        daemon.kill().unwrap();
        swap(&daemon, "a.raw", "b.raw");
        daemon.run_without_file().unwrap();
        assert_eq!(get(&daemon, "b"), None);
        let traded = topology.replace("a.raw", "?").replace("b.raw", "a.raw").replace('?', "b.raw");
        daemon.write("traded.toml", traded);
        daemon.ok("apply traded.toml");
        assert_eq!([get(&daemon, "a"), get(&daemon, "b")], [Some(vec![1]), Some(vec![0])]);
    }
}

/// Puts a copy in the place of `a.raw` as rsync does, and then writes 2 over the 1 that it holds.
fn replace_while_served() -> Daemon {
    let daemon = start(&disks(&["a"]));
    put(&daemon, "a", 1);
    fs::copy(daemon.path("a.raw"), daemon.path("copy")).unwrap();
    fs::rename(daemon.path("copy"), daemon.path("a.raw")).unwrap();
    put(&daemon, "a", 2);
    assert_says(&daemon.ok("status"), &["the only copy", "rescued"]);
    daemon
}

#[test]
fn a_file_that_is_replaced_while_served_is_saved_by_a_clean_stop() {
    let mut daemon = replace_while_served();
    daemon.write("a.raw.rescued-1", "earlier");
    daemon.ok("upgrade --drain-timeout 60s");
    assert_says(&daemon.ok("status"), &["the only copy"]);
    assert!(daemon.terminate().unwrap().success());
    assert_says(&daemon.log(), &["a.raw.rescued-2"]);
    let copy = daemon.path("a.raw.rescued-2").metadata().unwrap();
    assert_eq!((copy.mode() & 0o777, copy.len()), (0o600, 64 << 20));
    assert!(copy.blocks() * 512 < 8 << 20);
    daemon.restart().unwrap();
    assert_says(&error_of(&daemon, "a"), &["may lack writes", "--adopt"]);
    daemon.ok("set file a --path a.raw.rescued-2");
    assert_eq!(get(&daemon, "a"), Some(vec![2]));
}

#[test]
fn a_file_that_replaced_a_served_one_is_refused_after_a_kill_until_it_is_adopted() {
    let mut daemon = replace_while_served();
    let is_noticed = || Ok(daemon.log().contains("no longer at").then_some(()));
    wait_until("the note", WAIT_TIMEOUT, is_noticed).unwrap();
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(get(&daemon, "a"), None);
    daemon.ok("set file a --adopt a");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(get(&daemon, "a"), Some(vec![1]));
}

#[test]
fn a_stop_that_cannot_save_the_only_copy_fails() {
    let mut daemon = start("");
    fs::create_dir(daemon.path("folder")).unwrap();
    daemon.ok("create file a --path folder/a.raw --size 1M");
    fs::remove_dir_all(daemon.path("folder")).unwrap();
    assert_eq!(daemon.terminate().unwrap().code(), Some(1));
    assert_says(&daemon.log(), &["was not saved"]);
}

#[test]
fn a_blank_file_does_not_stand_in_for_one_that_held_data() {
    let make_blank = |daemon: &Daemon| {
        File::create(daemon.path("new")).unwrap().set_len(64 << 20).unwrap();
        fs::rename(daemon.path("new"), daemon.path("a.raw")).unwrap();
    };
    let mut daemon = start(&disks(&["a"]));
    daemon.terminate().unwrap();
    make_blank(&daemon);
    daemon.restart().unwrap();
    for consent in ["--adopt", "--erase"] {
        put(&daemon, "a", 1);
        daemon.kill().unwrap();
        make_blank(&daemon);
        daemon.restart().unwrap();
        assert_says(&error_of(&daemon, "a"), &["is a blank file", "--adopt"]);
        daemon.ok(&format!("set file a {consent} a"));
        assert_eq!(get(&daemon, "a"), Some(vec![0]));
    }
    put(&daemon, "a", 1);
    daemon.terminate().unwrap();
    cut(&daemon, "a.raw", 0);
    cut(&daemon, "a.raw", 64 << 20);
    daemon.restart().unwrap();
    assert_eq!(get(&daemon, "a"), Some(vec![0]));
}

#[test]
fn paths_that_are_swapped_in_the_topology_are_refused_and_renamed_bdevs_are_not() {
    let topology = disks(&["a", "b"]);
    let mut daemon = start(&topology);
    put(&daemon, "a", 1);
    put(&daemon, "b", 2);
    let swapped = topology.replace("a.raw", "?").replace("b.raw", "a.raw").replace('?', "b.raw");
    daemon.write("swapped.toml", &swapped);
    for flag in ["--dry-run", "--force", "--force --adopt b"] {
        let refusal = daemon.refused(&format!("apply swapped.toml {flag}"));
        assert_says(&refusal, &["is the file of bdev.b", "--adopt bdev.a"]);
    }
    daemon.terminate().unwrap();
    assert_says(&daemon.run_unapplied(&swapped), &["is the file of bdev.b"]);
    daemon.run(&topology).unwrap();
    assert_eq!([get(&daemon, "a"), get(&daemon, "b")], [Some(vec![1]), Some(vec![2])]);
    daemon.ok("apply swapped.toml --force --adopt a --adopt b");
    assert_eq!([get(&daemon, "a"), get(&daemon, "b")], [Some(vec![2]), Some(vec![1])]);

    let renamed = [file("b"), file("a").replace("bdev.a", "bdev.c"), export("b"), export("c")];
    daemon.write("renamed.toml", renamed.concat());
    daemon.ok("apply renamed.toml --prune --force");
    assert_eq!([get(&daemon, "b"), get(&daemon, "c")], [Some(vec![2]), Some(vec![1])]);
}

#[test]
fn a_saved_bdev_starts_by_itself_once_its_file_is_back() {
    let mut daemon = start(&disks(&["a"]));
    put(&daemon, "a", 1);
    daemon.kill().unwrap();
    fs::rename(daemon.path("a.raw"), daemon.path("away")).unwrap();
    daemon.restart().unwrap();
    assert_says(&error_of(&daemon, "a"), &["put the file back"]);
    fs::rename(daemon.path("away"), daemon.path("a.raw")).unwrap();
    assert_eq!(wait_until("the disk", WAIT_TIMEOUT, || Ok(get(&daemon, "a"))).unwrap(), [1]);
}

#[test]
fn the_members_of_an_array_may_trade_paths() {
    let mut daemon = start(&[&file("a"), &file("b"), MIRROR, &export("r")].concat());
    put(&daemon, "r", 1);
    daemon.terminate().unwrap();
    swap(&daemon, "a.raw", "b.raw");
    daemon.run_without_file().unwrap();
    assert_eq!([error_of(&daemon, "a"), error_of(&daemon, "b")], ["null", "null"]);
    assert_eq!(get(&daemon, "r"), Some(vec![1]));
}

#[test]
fn a_new_file_in_another_format_is_refused_with_the_command_for_it() {
    let Some(_) = require(program("qemu-img")) else { return };
    let daemon = start("bdev.ram = { kind = 'ram', size = '64M' }\npool.p = { base = 'ram' }");
    daemon.write("raw", vec![7; MIB as usize]);
    let mut cases = vec![("raw.gz".to_owned(), "gzip -dk".to_owned())];
    tool(&daemon, "gzip -k raw");
    for (number, format) in
        ["qcow", "qcow2", "qed", "vdi", "vhdx", "vpc", "vpc -o subformat=fixed", "vmdk"]
            .into_iter()
            .chain(["vmdk -o subformat=streamOptimized", "vmdk -o subformat=monolithicFlat"])
            .enumerate()
    {
        tool(&daemon, &format!("qemu-img convert -f raw -O {format} raw image{number}"));
        let remedy = format!("qemu-img convert -f {} ", format.split(' ').next().unwrap());
        cases.push((format!("image{number}"), remedy));
    }
    for (name, remedy) in &cases {
        daemon.write("new.toml", format!("bdev.new = {{ kind = 'file', path = '{name}' }}"));
        let import = format!("image import {name} new -f raw");
        let params = json!({ "name": "new", "filename": daemon.path(name) });
        let call =
            json!({ "jsonrpc": "2.0", "id": 1, "method": "bdev_aio_create", "params": params });
        let (mut control, mut reply) =
            (UnixStream::connect(daemon.control_socket()).unwrap(), String::new());
        writeln!(control, "{call}").unwrap();
        BufReader::new(control).read_line(&mut reply).unwrap();
        assert_says(&reply, &["not a raw disk", remedy]);
        for line in ["check new.toml", "apply new.toml", &import] {
            assert_says(&daemon.refused(line), &["not a raw disk", remedy]);
        }
    }
    daemon.ok("image import image1 imported -f raw --force");
    daemon.ok("create file new --path image1 --format raw");
    daemon.ok("delete bdev new");
    assert_says(&daemon.refused("create file new --path image1"), &["image import"]);
}

#[test]
fn a_saved_disk_is_never_judged_by_what_its_guest_wrote() {
    let mut daemon = start(&disks(&["a"]));
    File::options()
        .write(true)
        .open(daemon.path("a.raw"))
        .unwrap()
        .write_at(b"QFI\xfb", 0)
        .unwrap();
    let has_mark = rustix::fs::listxattr(daemon.path("a.raw"), &mut [0; 256]).is_ok_and(|n| n > 0);
    if has_mark {
        daemon.ok("check topology.toml");
        rustix::fs::removexattr(daemon.path("a.raw"), "user.vhost-target.raw").unwrap();
    }
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    daemon.ok("set file a --block-size 4096");
    daemon.write("renamed.toml", file("a").replace("bdev.a", "bdev.b"));
    daemon.ok("apply renamed.toml --prune");
    fs::rename(daemon.path("a.raw"), daemon.path("moved.raw")).unwrap();
    daemon.ok("set file b --path moved.raw");
    assert_eq!(daemon.status()["bdev"]["b"]["state"], "running");
}

#[test]
fn a_file_of_any_length_is_served_whole() {
    let mut daemon = start("");
    daemon.write("odd.raw", vec![7; MIB as usize - 100]);
    daemon.ok("create file a --path odd.raw");
    daemon.ok("create export a --bdev a --socket a");
    assert_eq!(get(&daemon, "a"), Some(vec![0, 7]));
    put(&daemon, "a", 1);
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "a"), Some(vec![1]));
}

#[test]
fn a_new_file_that_cannot_be_written_is_read_only_and_a_saved_one_never_turns_so() {
    let mut daemon = start(&disks(&["a"]));
    daemon.write("golden.raw", vec![7; MIB as usize]);
    for name in ["a.raw", "golden.raw"] {
        fs::set_permissions(daemon.path(name), Permissions::from_mode(0o444)).unwrap();
    }
    assert_says(&daemon.warned("create file golden --path golden.raw"), &["read-only"]);
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    let status = daemon.status();
    assert_eq!(status["bdev"]["golden"]["state"], "running");
    assert_eq!(
        [&status["bdev"]["golden"]["read_only"], &status["bdev"]["a"]["read_only"]],
        [true, false]
    );
    if !rustix::process::geteuid().is_root() {
        assert_says(&error_of(&daemon, "a"), &["cannot be written"]);
    }
}
