//! `save_config`, `load_config`, and `run` on such a file.

use serde_json::{Value, json};

use super::{Session, column};
use crate::{Operator, assert_says, start, stopped};

/// As SPDK saves it: tuning first, a batch, and layers before their bases.
const FROM_SPDK: &str = r#"{"subsystems": [
  {"subsystem": "scheduler", "config": [{"method": "framework_set_scheduler", "params": {"name": "static"}}]},
  {"subsystem": "vmd", "config": []},
  {"subsystem": "scsi", "config": null},
  {"subsystem": "accel", "config": [
    {"method": "accel_set_options", "params": {"small_cache_size": 128}},
    {"method": "accel_crypto_key_create", "params": {"name": "k", "cipher": "AES_XTS",
      "key": "00112233445566778899aabbccddeeff", "key2": "ffeeddccbbaa99887766554433221100"}}]},
  {"subsystem": "bdev", "config": [
    {"method": "bdev_set_options", "params": {"bdev_io_pool_size": 65535, "bdev_auto_examine": true}},
    {"method": "bdev_crypto_create", "params": {"base_bdev_name": "Malloc0p1", "name": "secret", "key_name": "k"}},
    {"method": "bdev_split_create", "params": {"base_bdev": "Malloc0", "split_count": 2, "split_size_mb": 0}},
    {"method": "bdev_nvme_set_options", "params": {"timeout_us": 0}},
    [{"method": "bdev_malloc_create", "params": {"name": "Malloc0", "num_blocks": 512, "block_size": 4096,
      "physical_block_size": 4096, "uuid": "2b6601ba-eada-44fb-9a83-a20eb9eb9e90", "optimal_io_boundary": 0,
      "md_size": 0, "dif_type": 0, "dif_is_head_of_md": false, "numa_id": -1}}],
    {"method": "bdev_set_qos_limit", "params": {"name": "secret", "rw_ios_per_sec": 50000}},
    {"method": "bdev_wait_for_examine"}]},
  {"subsystem": "vhost_blk", "config": [
    {"method": "vhost_create_blk_controller", "params": {"ctrlr": "vhost.0", "dev_name": "secret",
      "cpumask": "1", "readonly": false, "transport": "vhost_user_blk"}}]},
  {"subsystem": "vhost_scsi", "config": [
    {"method": "vhost_create_scsi_controller", "params": {"ctrlr": "vhost.1", "cpumask": "1", "delay": true}},
    {"method": "vhost_scsi_controller_add_target", "params": {"ctrlr": "vhost.1", "scsi_target_num": 0, "bdev_name": "Malloc0p0"}},
    {"method": "vhost_start_scsi_controller", "params": {"ctrlr": "vhost.1"}}]}
]}"#;

/// A daemon's topology, with its own folder taken out of the paths.
fn config(daemon: &rig::Daemon) -> Value {
    let text = daemon.ok("config --json").replace(daemon.dir().to_str().unwrap(), "");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn save_config_and_load_config_rebuild_everything_in_another_daemon() {
    let Some(mut spdk) = Session::start() else { return };
    spdk.blank_file("store.raw", 32);
    spdk.ok("bdev_malloc_create 48 512
        bdev_split_create Malloc0 3
        bdev_raid_create -n array -r raid5f -z 64 -b 'Malloc0p0 Malloc0p1 Malloc0p2'
        bdev_lvol_create_lvstore -c 65536 array fleeting
        bdev_lvol_create -l fleeting root 1
        bdev_lvol_snapshot fleeting/root first
        bdev_lvol_clone fleeting/first copy
        bdev_lvol_resize fleeting/copy 2
        bdev_lvol_snapshot fleeting/copy also
        bdev_aio_create store.raw aio0
        bdev_lvol_create_lvstore aio0 lasting
        bdev_lvol_create -t -l lasting root 1
        vhost_create_blk_controller vhost.0 lasting/root
        bdev_set_qos_limit fleeting/copy --rw-mbytes-per-sec 100
        vhost_create_scsi_controller vhost.1
        vhost_scsi_controller_add_target vhost.1 2 fleeting/copy");
    spdk.daemon.ok("create switch br0");
    spdk.daemon.attach("vhost.0").fill(5).unwrap();
    spdk.ok("bdev_lvol_snapshot lasting/root monday");
    let (saved, before) = (spdk.ok("save_config"), config(&spdk.daemon));
    assert_says(&saved, &["bdev_split_create", "bdev_raid_create", "bdev_set_qos_limit"]);
    assert_says(&saved, &["vhost_create_blk_controller", "vhost_scsi_controller_add_target"]);
    let relations = |volumes: &str| {
        let volumes = serde_json::from_str(volumes).unwrap();
        ["/alias", "/is_snapshot", "/is_clone"].map(|key| column(&volumes, key))
    };
    let volumes = relations(&spdk.ok("bdev_lvol_get_lvols"));
    spdk.daemon.write("saved.json", &saved);
    spdk.daemon.terminate().unwrap();

    // The file and the sockets are where they were, and only the sockets are ours to place.
    let as_before = |daemon: &rig::Daemon, first: &rig::Daemon| {
        let text = config(daemon).to_string().replace(first.dir().to_str().unwrap(), "");
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), before);
        daemon.attach("vhost.0").check(5).unwrap();
    };
    let mut loaded = start("");
    spdk.try_on(Some(&loaded), "load_config -j saved.json").unwrap();
    assert_eq!(spdk.try_on(Some(&loaded), "save_config").unwrap().trim(), saved);
    assert_eq!(relations(&spdk.try_on(Some(&loaded), "bdev_lvol_get_lvols").unwrap()), volumes);
    as_before(&loaded, &spdk.daemon);
    loaded.terminate().unwrap();
    as_before(&start(&saved), &spdk.daemon);
}

#[test]
fn spdks_own_file_means_the_same_to_run_and_to_load_config() {
    let Some(mut spdk) = Session::start() else { return };
    spdk.daemon.write("spdk.json", FROM_SPDK);
    spdk.ok("load_config -j spdk.json");
    let mut daemon = start(FROM_SPDK);
    assert_eq!(config(&daemon), config(&spdk.daemon));
    assert_eq!(config(&daemon)["bdev"]["Malloc0p1"]["offset"], "1MiB");
    assert_eq!(config(&daemon)["blk"]["vhost.0"]["limit"], json!({ "group": "qos/secret" }));
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    daemon.attach("vhost.0").verify(6, 50).unwrap();

    spdk.ok("bdev_set_options -p 8\nbdev_split_create absent 2");
    assert_says(&spdk.refused("bdev_wait_for_examine"), &["bdev_split_create", "\"absent\""]);
}

#[test]
fn run_names_each_call_that_it_cannot_make_and_saves_nothing() {
    let mut daemon = stopped();
    let file = FROM_SPDK.replace("bdev_nvme_set_options", "bdev_nvme_attach_controller");
    let complaint = daemon.run(&file.replace("\"readonly\": false", "\"read_only\": true"));
    let words =
        ["call 4 of \"bdev\", bdev_nvme_attach_controller", "nvme driver", "mean \"readonly\""];
    assert_says(&complaint.unwrap_err().to_string(), &words);
    assert!(!daemon.path("state/topology.json").exists());
    assert!(!daemon.path("state/keys/k.key").exists());
    assert_says(&daemon.refused("check topology.toml"), &["an SPDK configuration", "`run`"]);
    let complaint = daemon.run(r#"{"subsystems": [7]}"#).unwrap_err().to_string();
    assert_says(&complaint, &["does not have the shape"]);
}

#[test]
fn a_refused_file_leaves_a_clusters_options_as_they_were() {
    let file = |key: &str, next: &str| {
        let params = json!({ "name": "c", "config_param": { "key": key } });
        let calls = json!([{ "method": "bdev_rbd_register_cluster", "params": params }, { "method": next }]);
        json!({ "subsystems": [{ "subsystem": "bdev", "config": calls }] }).to_string()
    };
    let mut daemon = start(&file("first", "bdev_wait_for_examine"));
    daemon.terminate().unwrap();
    let complaint = daemon.run(&file("second", "bdev_rbd_resize")).unwrap_err().to_string();
    assert_says(&complaint, &["Operation not supported: "]);
    let options = std::fs::read_to_string(daemon.path("state/keys/c.cluster-conf")).unwrap();
    assert_eq!(options, "[global]\nkey = \"first\"\n");
}

#[test]
fn the_folder_for_sockets_outlasts_an_upgrade() {
    let Some(mut spdk) = Session::start() else { return };
    let mut daemon = stopped();
    std::fs::create_dir(daemon.path("sockets")).unwrap();
    daemon.configure(|command| {
        if command.get_args().next().is_some_and(|first| first == "run") {
            command.args(["-S", "sockets"]);
        }
    });
    daemon.run("").unwrap();
    daemon.ok("upgrade --drain-timeout 60s");
    spdk.try_on(Some(&daemon), "vhost_create_scsi_controller vhost.0").unwrap();
    assert!(daemon.path("sockets/vhost.0").exists());
}
