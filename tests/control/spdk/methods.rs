//! What a script does, call by call.

use std::fs;
use std::net::TcpListener;

use rig::blk::pattern;
use rig::remote::Ceph;
use rig::{WAIT_TIMEOUT, wait_until};
use serde_json::json;

use super::{Session, column};
use crate::{Operator, assert_says};

#[test]
fn a_clone_has_its_snapshots_data_and_a_store_is_opened_again_or_destroyed() {
    let Some(mut spdk) = Session::start() else { return };
    spdk.blank_file("store.raw", 96);
    assert_eq!(spdk.ok("bdev_aio_create store.raw aio0 512"), "aio0");
    let store = spdk.ok("bdev_lvol_create_lvstore aio0 lvs");
    let volume = spdk.ok(&format!("bdev_lvol_create -t -u {store} root 2"));
    spdk.ok(&format!("vhost_create_blk_controller --cpumask 0x1 vhost.0 {volume}"));
    spdk.daemon.attach("vhost.0").fill(1).unwrap();
    spdk.daemon.await_connected("vhost.0", false);
    let snapshot = spdk.ok("bdev_lvol_snapshot lvs/root monday");
    let clone = spdk.ok(&format!("bdev_lvol_clone {snapshot} copy"));
    spdk.daemon.attach("vhost.0").fill(2).unwrap();
    spdk.ok("vhost_create_blk_controller vhost.1 lvs/copy");
    let mut vm = spdk.daemon.attach("vhost.1");
    vm.check(1).unwrap();

    spdk.ok("bdev_lvol_resize lvs/copy 3\nbdev_lvol_rename lvs/copy other");
    let described = &spdk.json("bdev_get_bdevs -b lvs/other")[0];
    assert_eq!((&described["name"], &described["aliases"]), (&json!(clone), &json!(["lvs/other"])));
    assert_eq!(described["num_blocks"], 6144);
    let particulars = &described["driver_specific"]["lvol"];
    assert_eq!(particulars["base_snapshot"], "monday");
    assert_eq!(particulars["lvol_store_uuid"], store);
    assert_eq!(spdk.json("bdev_get_iostat")["bdevs"][1]["bytes_read"], 2 << 20);
    assert_says(&spdk.refused("bdev_lvol_delete lvs/copy"), &["-19", "No such device"]);
    assert_says(&spdk.refused("bdev_lvol_create -l lvs monday 1"), &["-17", "File exists"]);
    assert_says(&spdk.refused("bdev_lvol_delete_lvstore -l lvs"), &["-16", "vhost.1"]);
    assert_says(&spdk.refused("vhost_delete_controller vhost.1"), &["-16", "a VM is attached"]);
    drop(vm);
    ["vhost.0", "vhost.1"].iter().for_each(|name| spdk.daemon.await_connected(name, false));

    spdk.ok("bdev_lvol_create -l lvs copy 1
        bdev_lvol_inflate lvs/other
        vhost_delete_controller vhost.0
        vhost_delete_controller vhost.1
        bdev_lvol_delete lvs/root
        bdev_lvol_rename_lvstore lvs renamed
        bdev_lvol_grow_lvstore -l renamed
        bdev_aio_delete aio0
        bdev_uring_create store.raw uring0");
    assert_eq!(spdk.ok("bdev_lvol_create_lvstore uring0 again"), store);
    let volumes = spdk.json("bdev_lvol_get_lvols");
    assert_eq!(column(&volumes, "/alias"), json!(["again/copy", "again/monday", "again/other"]));
    assert_eq!(column(&volumes, "/is_thin_provisioned"), json!([false, true, false]));
    assert_eq!(column(&volumes, "/is_clone"), json!([false, false, false]));
    assert_eq!(spdk.json("bdev_lvol_get_lvstores")[0]["base_bdev"], "uring0");
    spdk.ok("vhost_create_blk_controller vhost.2 again/other");
    let options = rig::blk::Options { span: 2 << 20, ..Default::default() };
    rig::blk::Checker::connect(&spdk.daemon.path("vhost.2"), options).unwrap().check(1).unwrap();
    spdk.daemon.await_connected("vhost.2", false);

    spdk.ok("vhost_delete_controller vhost.2\nbdev_lvol_delete_lvstore -l again");
    assert_ne!(spdk.ok("bdev_lvol_create_lvstore -c 65536 uring0 lvs"), store);
    assert_eq!(spdk.json("bdev_lvol_get_lvols"), json!([]));
}

#[test]
fn a_mirror_keeps_its_data_through_a_change_of_members() {
    let Some(mut spdk) = Session::start() else { return };
    assert_eq!(spdk.ok("bdev_malloc_create 48 512"), "Malloc0");
    assert_eq!(spdk.ok("bdev_split_create Malloc0 3"), "Malloc0p0 Malloc0p1 Malloc0p2");
    spdk.ok("bdev_raid_create -n mirror -r 1 -b 'Malloc0p0 Malloc0p1'
        vhost_create_blk_controller vda mirror");
    let options = rig::blk::Options { span: 1 << 20, ..Default::default() };
    let mut vm = rig::blk::Checker::connect(&spdk.daemon.path("vda"), options).unwrap();
    vm.fill(3).unwrap();
    assert_says(&spdk.refused("bdev_split_delete Malloc0"), &["-16", "bdev.mirror"]);

    spdk.ok("bdev_raid_remove_base_bdev Malloc0p0");
    let array = &spdk.json("bdev_raid_get_bdevs online")[0];
    assert_eq!(column(&array["base_bdevs_list"], "/name"), json!([null, "Malloc0p1"]));
    assert_eq!(
        (&array["raid_level"], &array["num_base_bdevs_discovered"]),
        (&json!("raid1"), &json!(1))
    );
    spdk.ok("bdev_raid_add_base_bdev mirror Malloc0p2");
    let is_whole = || {
        let array = &spdk.json("bdev_raid_get_bdevs all")[0];
        Ok((array["num_base_bdevs_discovered"] == 2 && array["process"].is_null()).then_some(()))
    };
    wait_until("the rebuild", WAIT_TIMEOUT, is_whole).unwrap();
    spdk.ok("bdev_raid_remove_base_bdev Malloc0p1");
    vm.check(3).unwrap();
    assert_says(&spdk.refused("bdev_raid_remove_base_bdev Malloc0p2"), &["bdev.mirror"]);
    drop(vm);
    spdk.daemon.await_connected("vda", false);

    spdk.ok("vhost_delete_controller vda
        bdev_raid_delete --clear-sb mirror
        bdev_lvol_create_lvstore -c 65536 Malloc0p2 lvs
        bdev_split_delete Malloc0
        bdev_malloc_delete Malloc0");
    assert_eq!(spdk.json("bdev_get_bdevs"), json!([]));
}

#[test]
fn a_limit_follows_its_bdev_onto_either_kind_of_controller() {
    let Some(mut spdk) = Session::start() else { return };
    spdk.ok("bdev_null_create a 1 512
        bdev_null_create b 1 4096
        bdev_null_create c 1 512
        bdev_set_qos_limit a --rw-ios-per-sec 2000
        vhost_create_blk_controller vda a
        vhost_create_scsi_controller --delay scsi
        vhost_scsi_controller_add_target scsi 3 b
        vhost_start_scsi_controller scsi
        bdev_set_qos_limit a --w-mbytes-per-sec 10
        bdev_set_qos_limit b --r-mbytes-per-sec 20
        vhost_controller_set_coalescing scsi 80 60000");
    assert_eq!(spdk.ok("vhost_scsi_controller_add_target scsi -1 c"), "0");
    let status = spdk.daemon.status();
    assert_eq!(status["limit"]["qos/a"]["rates"], json!({ "iops": 2000, "write_bps": "10MiB" }));
    assert_eq!(status["blk"]["vda"]["limit"], json!({ "group": "qos/a" }));
    assert_eq!(status["blk"]["vda"]["serial"], "a");
    assert_eq!(column(&status["scsi"]["scsi"]["luns"], "/limit/group"), json!([null, "qos/b"]));
    let rates = column(&spdk.json("bdev_get_bdevs"), "/assigned_rate_limits/r_mbytes_per_sec");
    assert_eq!(rates, json!([0, 20, 0]));

    let controllers = spdk.json("vhost_get_controllers");
    assert_eq!(controllers[0]["backend_specific"]["block"]["bdev"], "a");
    assert_eq!(controllers[1]["socket"], spdk.daemon.path("scsi").to_str().unwrap());
    assert_eq!(controllers[1]["delay_base_us"], 80);
    let targets = &controllers[1]["backend_specific"]["scsi"];
    assert_eq!(column(targets, "/scsi_dev_num"), json!([0, 3]));
    assert_eq!(
        column(targets, "/luns/0"),
        json!([{ "id": 0, "bdev_name": "c" }, { "id": 0, "bdev_name": "b" }])
    );
    assert_says(&spdk.refused("vhost_scsi_controller_add_target scsi 3 a"), &["-17"]);
    assert_says(&spdk.refused("vhost_create_scsi_controller vda"), &["-17", "blk.vda"]);

    spdk.ok("bdev_set_qos_limit a --rw-ios-per-sec 0 --w-mbytes-per-sec 0
        vhost_scsi_controller_remove_target scsi 3
        bdev_null_resize b 2
        bdev_null_delete b");
    let status = spdk.daemon.status();
    assert_eq!((&status["limit"], &status["blk"]["vda"]["limit"]), (&json!({}), &json!({})));
}

#[test]
fn a_key_goes_to_a_private_file_and_nowhere_else() {
    let Some(mut spdk) = Session::start() else { return };
    let (key, key2) = ("5e5a3e00".repeat(4), "c0ffee11".repeat(4));
    let give = |key2: &str| format!("accel_crypto_key_create -c AES_XTS -n k -k {key} -e {key2}");
    let mut said = spdk.refused(&give(&key)) + &spdk.refused(&give(&key2.replace('f', "x")));
    spdk.blank_file("disk.raw", 1);
    spdk.ok(&format!(
        "{}
        bdev_aio_create disk.raw aio0
        bdev_crypto_create aio0 secret -n k
        vhost_create_blk_controller vda secret",
        give(&key2)
    ));
    spdk.daemon.attach("vda").fill(4).unwrap();
    assert!(fs::read(spdk.daemon.path("disk.raw")).unwrap()[..512] != pattern(4, 0..512));
    let stored = fs::read(spdk.daemon.path("state/keys/k.key")).unwrap();
    assert_eq!(
        stored,
        [[0x5e, 0x5a, 0x3e, 0].repeat(4), [0xc0, 0xff, 0xee, 0x11].repeat(4)].concat()
    );
    assert_eq!(spdk.daemon.mode_of("state/keys/k.key"), 0o600);

    said += &spdk.refused(&give(&key2.replace('1', "2")));
    said += &spdk.refused("accel_crypto_key_destroy -n k");
    spdk.daemon.kill().unwrap();
    spdk.daemon.restart().unwrap();
    spdk.daemon.attach("vda").check(4).unwrap();
    for query in ["accel_crypto_keys_get", "bdev_get_bdevs", "save_config"] {
        said += &spdk.ok(query);
    }
    said += &(spdk.daemon.log() + &spdk.daemon.ok("config") + &spdk.daemon.ok("status --json"));
    assert_says(
        &said,
        &["\"key_name\": \"k\"", "bdev.secret uses the key", "another key is named"],
    );
    assert!(!said.contains("5e5a3e") && !said.contains("c0ffee") && !said.contains("c0xxee"));
}

#[test]
fn what_cannot_be_honoured_is_refused_with_a_remedy_and_spdks_volumes_are_untouched() {
    let Some(mut spdk) = Session::start() else { return };
    let mut stored = Vec::new();
    for signature in ["SPDKBLOB", "SPDKRAID"] {
        let mut bytes = vec![0; 16 << 20];
        bytes[..8].copy_from_slice(signature.as_bytes());
        spdk.daemon.write(signature, &bytes);
        spdk.ok(&format!("bdev_aio_create {signature} {signature}"));
        stored.push((signature, bytes));
    }
    spdk.ok("bdev_malloc_create -b ram 16 512\nframework_set_scheduler static");
    for (line, words) in [
        ("bdev_nvme_attach_controller -b n -t pcie -a 0000:01:00.0", "bdev_uring_create"),
        ("bdev_lvol_set_read_only lvs/a", "take a snapshot"),
        ("bdev_malloc_create 1 512 --md-size 8", "cannot honour \"md_size\""),
        ("bdev_malloc_create 1 1024", "4096"),
        ("bdev_malloc_create -b ram 1 512", "File exists"),
        ("bdev_null_delete ram", "its kind is ram"),
        ("bdev_split_create rma 2", "did you mean \"ram\""),
        ("bdev_split_create ram 2 -s 17", "too small"),
        ("bdev_lvol_create_lvstore SPDKBLOB lvs", "an SPDK volume store, which is left untouched"),
        ("bdev_lvol_create_lvstore SPDKRAID lvs", "an SPDK array, which is left untouched"),
        ("bdev_raid_create -n r -r 1 -b 'ram SPDKBLOB'", "an SPDK volume store"),
        ("bdev_raid_create -n r -r 1 -b 'ram SPDKRAID'", "an SPDK array"),
        ("vhost_create_blk_controller vda lvs0/vm-root-disk-1", "image import"),
    ] {
        assert_says(&spdk.refused(line), &[words]);
    }
    assert_eq!(
        column(&spdk.json("bdev_get_bdevs"), "/name"),
        json!(["SPDKBLOB", "SPDKRAID", "ram"])
    );
    assert_eq!(spdk.json("spdk_get_version")["fields"]["major"], 26);
    assert!(spdk.daemon.terminate().unwrap().success());
    assert_says(&spdk.daemon.log(), &["ignoring framework_set_scheduler", "bdev.SPDKBLOB holds"]);
    for (name, bytes) in stored {
        assert!(fs::read(spdk.daemon.path(name)).unwrap() == bytes);
    }
}

#[test]
fn a_ceph_image_is_reached_by_options_that_stay_private_or_by_a_cluster() {
    let Some(_) = rig::require(Ceph::find()) else { return };
    let Some(mut spdk) = Session::start() else { return };
    let ceph = Ceph::start(|_| ()).unwrap();
    ceph.run("rbd create rbd/root --size 4M --image-feature layering").unwrap();
    let settings = fs::read_to_string(ceph.config()).unwrap();
    let monitor = settings.lines().find_map(|line| line.strip_prefix("mon_host = ")).unwrap();
    let options = format!("--config mon_host={monitor} --config auth_client_required=none");
    assert_eq!(spdk.ok(&format!("bdev_rbd_create rbd root 512 {options}")), "Ceph0");
    spdk.ok("vhost_create_blk_controller vda Ceph0");
    spdk.daemon.attach("vda").fill(7).unwrap();
    spdk.daemon.await_connected("vda", false);
    assert_eq!(spdk.json("bdev_get_bdevs")[0]["driver_specific"]["rbd"]["rbd_name"], "root");
    assert_eq!(spdk.daemon.mode_of("state/keys/Ceph0.conf"), 0o600);
    assert!(!(spdk.ok("save_config") + &spdk.ok("bdev_get_bdevs")).contains(monitor));

    spdk.ok("vhost_delete_controller vda\nbdev_rbd_delete Ceph0");
    assert!(!spdk.daemon.path("state/keys/Ceph0.conf").exists());
    // The file names the monitor, and only with the option that outranks it can that be joined.
    spdk.daemon.write(
        "ceph.conf",
        format!("[global]\nmon_host = {monitor}\nauth_client_required = cephx\n"),
    );
    let options = "--config-param auth_client_required=none";
    let file = spdk.daemon.path("ceph.conf");
    spdk.ok(&format!("bdev_rbd_register_cluster c --config-file {} {options}", file.display()));
    spdk.ok("bdev_rbd_create -b root -c c rbd root 4096\nvhost_create_blk_controller vda root");
    spdk.daemon.attach("vda").check(7).unwrap();
    assert_eq!(column(&spdk.json("bdev_rbd_get_clusters_info"), "/cluster_name"), json!(["c"]));
}

#[test]
fn a_refused_call_leaves_no_secret_behind() {
    let Some(mut spdk) = Session::start() else { return };
    spdk.ok("bdev_malloc_create -b ram 1 512");
    let (key, key2) = ("0".repeat(32), "1".repeat(32));
    let crypto = json!({
        "name": "ram", "base_bdev_name": "ram", "cipher": "AES_XTS", "key": key, "key2": key2,
    });
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let monitor = format!("[v2:{}]", silent.local_addr().unwrap());
    // Ceph cannot use this key, so it gives up at once.
    let options = json!({ "mon_host": monitor, "key": "no key" });
    let rbd = json!({ "pool_name": "rbd", "rbd_name": "a", "config": options });
    for (method, params) in [("bdev_crypto_create", crypto), ("bdev_rbd_create", rbd)] {
        let calls = json!([{ "method": method, "params": params }]);
        let file = json!({ "subsystems": [{ "subsystem": "bdev", "config": calls }] });
        spdk.daemon.write("calls.json", file.to_string());
        assert_says(&spdk.refused("load_config -j calls.json"), &["bdev."]);
        assert_eq!(fs::read_dir(spdk.daemon.path("state/keys")).unwrap().count(), 0, "{method}");
    }
}
