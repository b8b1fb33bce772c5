//! Configuration files in the shapes that SPDK's scripts give them.

use std::fs::{self, File};

use rig::Daemon;
use serde_json::{Value, json};

use crate::{Operator, assert_says, stopped};

fn call(method: &str, params: Value) -> Value {
    json!({ "params": params, "method": method })
}

fn config(calls: &[Value]) -> String {
    json!({ "subsystems": [{ "subsystem": "bdev", "config": calls }] }).to_string()
}

fn aio(name: &str) -> Value {
    call("bdev_aio_create", json!({ "name": name, "filename": name, "block_size": 512 }))
}

fn controller(name: &str, bdev: &str) -> Value {
    call("vhost_create_blk_controller", json!({ "ctrlr": name, "dev_name": bdev }))
}

fn store(name: &str, base: &str) -> Value {
    call("bdev_lvol_create_lvstore", json!({ "bdev_name": base, "lvs_name": name }))
}

fn volume(store: &str, name: &str) -> Value {
    let params =
        json!({ "lvs_name": store, "lvol_name": name, "size_in_mib": 2, "thin_provision": true });
    call("bdev_lvol_create", params)
}

fn key() -> Value {
    let (key, key2) = ("01".repeat(16), "02".repeat(16));
    call(
        "accel_crypto_key_create",
        json!({ "name": "k", "cipher": "AES_XTS", "key": key, "key2": key2 }),
    )
}

fn crypto(base: &str) -> Value {
    call("bdev_crypto_create", json!({ "base_bdev_name": base, "name": "secret", "key_name": "k" }))
}

fn resize(daemon: &Daemon, name: &str, mib: u64) {
    let file = File::options().append(true).create(true).open(daemon.path(name));
    file.unwrap().set_len(mib << 20).unwrap();
}

/// Runs `first`, fills the disk at the socket `vda`, and stops.
fn filled(files: &[&str], first: &str) -> Daemon {
    let mut daemon = stopped();
    files.iter().for_each(|name| resize(&daemon, name, 32));
    daemon.run(first).unwrap();
    daemon.attach("vda").fill(1).unwrap();
    daemon.terminate().unwrap();
    daemon
}

#[track_caller]
fn assert_serves(daemon: &mut Daemon, file: &str) {
    daemon.run(file).unwrap();
    daemon.attach("vda").check(1).unwrap();
    daemon.terminate().unwrap();
}

#[test]
fn one_subsystem_with_calls_in_any_order_runs_again_and_again() {
    let uuid = "2B6601BA-eada-44fb-9a83-a20eb9eb9e90";
    let calls = [
        controller("vda", "lvs/rootp1"),
        call("bdev_split_create", json!({ "base_bdev": "lvs/root", "split_count": 2 })),
        volume("lvs", "root"),
        store("lvs", "secret"),
        crypto(uuid),
        call("bdev_passthru_create", json!({ "base_bdev_name": "a", "name": "pt", "uuid": uuid })),
        call(
            "bdev_xnvme_create",
            json!({ "name": "a", "filename": "a", "io_mechanism": "libaio" }),
        ),
        key(),
        call("nvmf_create_transport", json!({ "trtype": "TCP" })),
        call("ioat_scan_accel_engine", json!({})),
        json!({ "method": "bdev_wait_for_examine" }),
    ];
    let file = format!("// generated\n{{\"subsystem\": \"bdev\", \"config\": {},}}", json!(calls));
    assert_serves(&mut filled(&["a"], &file), &file);
}

#[test]
fn stores_and_volumes_are_found_as_if_by_examining() {
    let vda = controller("vda", "lvs/root");
    let first = config(&[aio("a"), store("lvs", "a"), volume("lvs", "root"), vda.clone()]);
    let mut daemon = filled(&["a"], &first);
    let bare = config(&[aio("a"), vda.clone()]);
    let more = config(&[aio("a"), controller("vdb", "lvs/new"), volume("lvs", "new"), vda.clone()]);
    for file in [&bare, &more, &more] {
        assert_serves(&mut daemon, file);
    }
    for file in [&bare, &config(&[aio("a"), store("lvs", "a"), vda.clone()])] {
        fs::remove_dir_all(daemon.state_dir()).unwrap();
        assert_serves(&mut daemon, file);
    }
    let typo = daemon.run_unapplied(&config(&[aio("a"), controller("vda", "lvs/rot")]));
    assert_says(&typo, &["has no volume \"rot\""]);

    // Which of two stores has the name cannot be told.
    fs::remove_dir_all(daemon.state_dir()).unwrap();
    fs::copy(daemon.path("a"), daemon.path("b")).unwrap();
    let complaint = daemon.run(&config(&[aio("a"), aio("b"), vda])).unwrap_err().to_string();
    assert_says(&complaint, &["bdev_lvol_create_lvstore opens"]);
}

#[test]
fn a_file_can_make_a_store_with_a_clone_but_no_blank_clone_of_data() {
    let snapshot = json!({ "lvol_name": "lvs/root", "snapshot_name": "first" });
    let file = config(&[
        aio("a"),
        store("lvs", "a"),
        volume("lvs", "root"),
        call("bdev_lvol_snapshot", snapshot),
        call("bdev_lvol_clone", json!({ "snapshot_name": "lvs/first", "clone_name": "copy" })),
        controller("vda", "lvs/copy"),
    ]);
    let mut daemon = filled(&["a"], &file);
    assert_serves(&mut daemon, &file);
    fs::remove_dir_all(daemon.state_dir()).unwrap();
    let complaint = daemon.run(&file.replace("copy", "other")).unwrap_err().to_string();
    assert_says(&complaint, &["has no volume \"other\""]);
}

#[test]
fn clusters_that_only_spdk_takes_become_the_nearest_that_fit() {
    for asked in [8 << 10, 8 << 20] {
        let mut store = store("lvs", "a");
        store["params"]["cluster_sz"] = asked.into();
        let file = config(&[aio("a"), store, volume("lvs", "root"), controller("vda", "lvs/root")]);
        let mut daemon = filled(&["a"], &file);
        resize(&daemon, "a", 256);
        assert_serves(&mut daemon, &file);
    }
}

#[test]
fn a_saved_array_is_found_as_if_by_its_superblocks() {
    let params =
        json!({ "name": "r", "raid_level": "raid1", "base_bdevs": ["a", "b"], "superblock": true });
    let calls = [aio("a"), aio("b"), controller("vda", "r"), call("bdev_raid_create", params)];
    assert_serves(&mut filled(&["a", "b"], &config(&calls)), &config(&calls[..3]));
}

#[test]
fn splits_stay_where_they_are_when_their_base_has_grown() {
    let split = call("bdev_split_create", json!({ "base_bdev": "a", "split_count": 16 }));
    let file = config(&[aio("a"), split, controller("vda", "ap1")]);
    let mut daemon = filled(&["a"], &file);
    resize(&daemon, "a", 64);
    assert_serves(&mut daemon, &file);
}

#[test]
fn no_file_takes_away_or_changes_the_key_of_a_saved_disk() {
    let split = call("bdev_split_create", json!({ "base_bdev": "a", "split_count": 16 }));
    let file = config(&[key(), aio("a"), split, crypto("ap0"), controller("vda", "secret")]);
    let mut daemon = filled(&["a"], &file);
    let destroy = call("accel_crypto_key_destroy", json!({ "key_name": "k" }));
    let complaint = daemon.run_unapplied(&config(&[destroy]));
    assert_says(&complaint, &["bdev.secret uses the key"]);
    let other = file.replace("\"k\"", "\"other\"").replace("0202", "0303");
    assert_says(&daemon.run_unapplied(&other), &["another key"]);
    assert_serves(&mut daemon, &file);
    daemon.run_without_file().unwrap();
    assert_eq!(daemon.status()["bdev"]["secret"]["state"], "running");
}
