//! `check`, and the mistakes that depend on the host.

use std::fs;
use std::os::unix::fs::symlink;

use crate::{FILE, Operator, RAM, assert_says, start, stopped};

#[test]
fn check_needs_no_daemon_and_creates_nothing() {
    let dir = stopped();
    dir.write("t.toml", [RAM, FILE].concat());
    assert_eq!(dir.ok("check t.toml"), "t.toml: ok, 4 resources\n");
    assert_eq!(fs::read_dir(dir.dir()).unwrap().count(), 1);
}

#[test]
fn each_mistake_gets_its_line_from_check_apply_and_run_alike() {
    let daemon = start("");
    daemon.write("odd.raw", [0; 1000]);
    daemon.write("four.raw", [0; 4096]);
    fs::hard_link(daemon.path("four.raw"), daemon.path("link.raw")).unwrap();
    symlink(".", daemon.path("here")).unwrap();

    let ram = "bdev.r = { kind = 'ram', size = '1M' }";
    let file = |name: &str, keys: &str| format!("bdev.{name} = {{ kind = 'file', {keys} }}");
    let split = |keys: &str| format!("{ram}\nbdev.s = {{ kind = 'split', base = 'r', {keys} }}");
    let blk = |name: &str, keys: &str| format!("blk.{name} = {{ bdev = 'r', {keys} }}");
    let device = |keys: &str| format!("{ram}\n{}", blk("a", keys));
    let two_devices = |a, b| format!("{}\n{}", device(a), blk("b", b));
    for (topology, words) in [
        ("cores = [4000]".to_owned(), "core 4000 does not exist"),
        (ram.replace("1M", "1000"), "use 512B or 1KiB"),
        (ram.replace("1M", "0"), "the size is 0"),
        (file("f", "path = 'absent.raw'"), "give a size to have it created"),
        (file("f", "path = 'no/f.raw', size = '1M'"), "cannot use the folder"),
        (file("f", "path = 'odd.raw', size = '1M'"), "holds 1000"),
        (file("f", "path = 'four.raw', size = '8K'"), "holds 4KiB, not 8KiB"),
        (file("f", "path = 'here'"), "no regular file"),
        (file("f", "path = 'four.raw'") + "\n" + &file("g", "path = 'link.raw'"), "used by bdev.f"),
        (split("offset = '1M'"), "starts past the end"),
        (split("offset = '512K', size = '1M'"), "give at most 512KiB"),
        (device(&format!("socket = '{}'", "s".repeat(108))), "Linux allows 107"),
        (device("socket = 'four.raw'"), "is not a socket"),
        (device("socket = 's', socket_group = 'no-such-group'"), "there is no group"),
        (device("socket = 's', mode = 'client', socket_mode = 660"), "the VMM makes the socket"),
        (two_devices("socket = 's'", "socket = 't'"), "writable bdev.r is already used by blk.a"),
        (
            two_devices("socket = 's', read_only = true", "socket = 'here/s', read_only = true"),
            "is already used by blk.a",
        ),
    ] {
        daemon.write("t.toml", format!("# The last line is wrong.\n{topology}"));
        let place = format!("t.toml:{}: ", topology.lines().count() + 1);
        assert_says(&daemon.refused("check t.toml"), &[&place, words]);
        assert_says(&daemon.refused("apply t.toml"), &[&place, words]);
        let run = format!("run {} --state-dir state", daemon.path("t.toml").display());
        assert_says(&stopped().refused(&run), &[&place, words]);
    }
}

#[test]
fn a_file_saved_on_windows_is_the_same_topology() {
    let daemon = start(RAM);
    let json = r#"{ "bdev": { "ram": { "kind": "RAM", "size": 1048576 } },
                    "blk": { "vda": { "bdev": "ram", "socket": "./vda.sock" } } }"#;
    for text in [RAM.replace("1MiB", "1 m").as_str(), json] {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
            daemon.write("saved.txt", bytes);
            assert_eq!(daemon.ok("apply saved.txt --prune"), "no changes\n");
        }
    }
}

#[test]
fn an_endless_or_absent_file_is_refused() {
    assert_says(&stopped().refused("check /dev/zero"), &["limit of 2 MiB"]);
    assert_says(&stopped().refused("check absent.toml"), &["cannot read \"absent.toml\""]);
}

#[test]
fn usage_errors_exit_with_2() {
    for line in ["frobnicate", "check", "create disk a", "create ram a --size much", "run --prune"]
    {
        assert_eq!(stopped().try_cli(line.split(' ')).unwrap().status.code(), Some(2), "{line}");
    }
}
