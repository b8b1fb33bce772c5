//! What survives a restart, and what happens when it cannot.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{FILE, Operator, RAM, assert_says, start, stopped};

const SAVED: &str = "state/topology.json";

#[test]
fn acknowledged_changes_survive_kill_9() {
    let mut daemon = start(&[RAM, FILE].concat());
    daemon.ok("create null extra --size 1G");
    daemon.ok("set blk vdb --serial 123");
    daemon.ok("create null \u{fffd}\u{1f4be}\\\"//\u{feff}. --size 1G");
    daemon.ok("delete blk vda");
    let config = daemon.ok("config");
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(daemon.ok("config"), config);
    assert_eq!(daemon.status()["blk"]["vdb"]["state"], "running");
}

#[test]
fn the_first_format_of_the_state_is_read_and_written_unchanged() {
    let mut daemon = stopped();
    let golden = include_str!("state-v1.json").replace("/DIR", daemon.dir().to_str().unwrap());
    fs::create_dir(daemon.state_dir()).unwrap();
    daemon.write(SAVED, &golden);
    daemon.write("disk.raw", [0; 16384]);
    daemon.run_without_file().unwrap();
    assert!(daemon.stdout().starts_with("ready: 2 devices,"));
    assert_eq!(daemon.status()["bdev"]["part"]["size"], 8192);
    daemon.ok("create null extra --size 1G");
    daemon.ok("delete bdev extra");
    assert_eq!(fs::read_to_string(daemon.path(SAVED)).unwrap(), golden);
}

/// `state-v1` is a whole directory. Its array is made first, since it names one by its random id.
#[test]
fn the_first_format_of_the_files_beside_it_is_read() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/control/state-v1");
    let mut daemon = stopped();
    let dir = daemon.dir().display().to_string();
    let read = |path: &Path| fs::read_to_string(path).unwrap().replace("/DIR", &dir);
    let server = start(&format!(
        "bdev.ram = {{ kind = 'ram', size = '2M' }}
         export.far = {{ bdev = 'ram', socket = '{dir}/far.sock' }}"
    ));
    daemon.run("").unwrap();
    daemon.write("first.json", read(&golden.join("topology.json")));
    daemon.ok("apply first.json");
    let id = daemon.status()["bdev"]["mirror"]["raid"]["id"].as_str().unwrap().replace('-', "");
    daemon.terminate().unwrap();
    drop(server);

    fs::remove_dir_all(daemon.state_dir()).unwrap();
    for folder in ["", "keys"] {
        let copy = daemon.state_dir().join(folder);
        fs::create_dir(&copy).unwrap();
        let files = golden.join(folder).read_dir().unwrap().map(Result::unwrap);
        for file in files.filter(|it| it.path().is_file()) {
            let text = read(&file.path()).replace("ARRAY", &id);
            fs::write(copy.join(file.file_name()), text).unwrap();
        }
    }
    daemon.run_without_file().unwrap();
    let bdevs = &daemon.status()["bdev"];
    assert_eq!([&bdevs["far away"]["size"], &bdevs["mirror"]["raid"]["active"]], [2 << 20, 1]);
    let mut client = rpc::Client::connect(daemon.control_socket()).unwrap();
    let mut first = |method| client.call::<Value>(method, json!({})).unwrap()[0].take();
    assert_eq!(first("accel_crypto_keys_get")["name"], "disk");
    assert_eq!(first("bdev_rbd_get_clusters_info")["user_id"], "admin");

    daemon.kill().unwrap();
    daemon.write("state/raid-mirror.id", format!("{:032x}\n", 1));
    daemon.run_without_file().unwrap();
    assert_eq!(daemon.status()["bdev"]["mirror"]["state"], "failed");
}

#[test]
fn an_edited_file_wins_over_the_saved_spec_and_keeps_the_rest() {
    let mut daemon = start(RAM);
    daemon.ok("create null extra --size 1G");
    daemon.terminate().unwrap();
    daemon.run(&RAM.replace("1MiB", "2MiB")).unwrap();
    let bdevs = &daemon.status()["bdev"];
    assert_eq!([&bdevs["ram"]["size"], &bdevs["extra"]["size"]], [2 << 20, 1 << 30]);
}

#[test]
fn a_file_that_clashes_with_the_saved_state_is_told_of_prune() {
    let mut daemon = start(RAM);
    daemon.terminate().unwrap();
    let complaint = daemon.run_unapplied(&RAM.replace("blk.vda", "blk.new"));
    assert_says(&complaint, &["blk.vda comes from the saved state", "--prune"]);

    daemon.configure(|command| {
        command.arg("--prune");
    });
    daemon.run(&RAM.replace("blk.vda", "blk.new")).unwrap();
    assert!(!fs::read_to_string(daemon.path(SAVED)).unwrap().contains("\"vda\""));
}

#[test]
fn a_lost_file_fails_alone_is_not_recreated_and_comes_back_when_retried() {
    let mut daemon = start(&[RAM, FILE].concat());
    daemon.attach("vdb.sock").fill(1).unwrap();
    daemon.terminate().unwrap();
    fs::rename(daemon.path("disk.raw"), daemon.path("away.raw")).unwrap();

    daemon.run_without_file().unwrap();
    daemon.attach("vda.sock").verify(1, 10).unwrap();
    assert_says(&daemon.ok("status"), &["disk.raw\" does not exist", "bdev.image has failed"]);
    assert_eq!(daemon.status()["blk"]["vdb"]["state"], "failed");
    assert_says(&daemon.refused("set bdev image"), &["does not exist"]);
    daemon.ok("create null unrelated --size 1G");
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert!(!daemon.path("disk.raw").exists());

    fs::rename(daemon.path("away.raw"), daemon.path("disk.raw")).unwrap();
    assert_eq!(daemon.ok("set bdev image"), "create bdev.image\ncreate blk.vdb\n");
    daemon.attach("vdb.sock").check(1).unwrap();
    assert!(!daemon.ok("status").contains("failed"));
}

#[test]
fn a_failed_resource_can_be_deleted_or_made_anew_by_its_file() {
    let mut daemon = start(FILE);
    daemon.terminate().unwrap();
    fs::remove_file(daemon.path("disk.raw")).unwrap();
    daemon.run_without_file().unwrap();
    daemon.ok("delete blk vdb");
    assert!(!daemon.ok("config").contains("vdb"));
    assert_eq!(
        daemon.ok("apply topology.toml --erase image"),
        "create bdev.image\ncreate blk.vdb\n"
    );
    daemon.attach("vdb.sock").verify(1, 10).unwrap();
}

#[test]
fn a_saved_core_that_is_gone_is_reported_remembered_and_stood_in_for() {
    let mut daemon = start(RAM);
    daemon.terminate().unwrap();
    let saved = fs::read_to_string(daemon.path(SAVED)).unwrap();
    daemon.write(SAVED, saved.replacen('{', r#"{ "cores": [4000],"#, 1));
    daemon.run_without_file().unwrap();
    daemon.attach("vda.sock").verify(1, 10).unwrap();
    daemon.ok("set daemon --poll adaptive");
    assert_says(&daemon.ok("status"), &["cores: core 4000 does not exist"]);
    assert_says(&daemon.ok("config"), &["cores = [4000]"]);
    daemon.ok("set daemon --unset cores");
    assert!(daemon.status()["cores_error"].is_null());
}

#[test]
fn damaged_or_newer_state_stops_the_daemon_and_is_never_overwritten() {
    let mut daemon = start(RAM);
    daemon.terminate().unwrap();
    let good = fs::read_to_string(daemon.path(SAVED)).unwrap();
    for (bad, cause) in [
        (&good[..good.len() / 2], "damaged"),
        ("", "damaged"),
        ("{}", "damaged"),
        (&good.replace("\"bdev\": \"ram\"", "\"bdev\": \"rom\""), "damaged"),
        (&good.replace("\"version\": 1", "\"version\": 2"), "newer"),
    ] {
        daemon.write(SAVED, bad);
        for line in ["run --state-dir state", "run topology.toml --prune --state-dir state"] {
            assert_says(&daemon.refused(line), &[SAVED, cause]);
        }
        assert_eq!(fs::read_to_string(daemon.path(SAVED)).unwrap(), bad);
    }
}

#[test]
fn edited_state_may_have_a_byte_order_mark_and_a_mistake_gets_its_line() {
    let mut daemon = start(RAM);
    daemon.terminate().unwrap();
    let good = format!("\u{feff}{}", fs::read_to_string(daemon.path(SAVED)).unwrap());
    daemon.write(SAVED, good.replace("\"size\"", "\"szie\""));
    let complaint = daemon.refused("run --state-dir state");
    assert_says(&complaint, &["topology.json:6: bdev.ram.szie", "did you mean \"size\"?"]);
    daemon.write(SAVED, good);
    daemon.run_without_file().unwrap();
    assert_eq!(daemon.status()["blk"]["vda"]["state"], "running");
}

#[test]
fn a_second_daemon_cannot_have_the_state_directory() {
    let first = start(RAM);
    let complaint = stopped().refused(&format!("run --state-dir {}", first.state_dir().display()));
    assert_says(&complaint, &["in use by another daemon"]);
}

#[test]
fn the_demo_is_served_until_something_is_saved_and_is_never_saved_itself() {
    let mut daemon = stopped();
    daemon.run_without_file().unwrap();
    let stdout = daemon.stdout();
    let printed: Vec<_> = stdout.lines().map(str::trim).filter(|l| l.starts_with('-')).collect();
    let [disk, first, second] = ["demo", "demo-net0 --no-memory", "demo-net1"]
        .map(|words| daemon.ok(&format!("vmm-args {words}")).trim_end().to_owned());
    assert_eq!(printed, [format!("{disk} {first}"), second]);
    daemon.attach("demo.sock").verify(1, 10).unwrap();
    assert!(!daemon.path(SAVED).exists());

    daemon.ok("create null mine --size 1G");
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(
        daemon.ok("config"),
        "version = 1\n\n[bdev.mine]\nkind = \"null\"\nsize = \"1GiB\"\n"
    );
}
