//! Rate limits, coalescing and what `stats` says of them.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Operator, RAM, assert_says, start};

#[test]
fn limits_come_change_and_go_while_a_vm_runs_and_are_saved() {
    let mut daemon = start(RAM);
    let mut vm = daemon.attach("vda.sock");
    daemon.ok("create limit tenant --iops 1000000 --burst 2s");
    for line in [
        "set blk vda --limit read-iops=500000,bps=10G",
        "set blk vda --limit group=tenant --interrupt-interval 50us",
        "set limit tenant --write-bps 20G",
        "set limit tenant --unset iops",
    ] {
        assert!(daemon.ok(line).starts_with("update "), "{line}");
        vm.fill(1).unwrap();
        vm.check(1).unwrap();
    }
    assert_says(&daemon.refused("delete limit tenant"), &["in use by blk.vda"]);
    drop(vm);

    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    let status = daemon.status();
    assert_eq!(status["limit"]["tenant"]["rates"], json!({ "write_bps": "20GiB", "burst": "2s" }));
    assert_eq!(status["blk"]["vda"]["limit"], json!({ "group": "tenant" }));
    assert_says(&daemon.ok("status"), &["write_bps=20GiB, burst=2s", "waiting, limited"]);
    assert_eq!(daemon.ok("set blk vda --unset limit"), "update blk.vda (limit)\n");
    daemon.ok("delete limit tenant");
}

#[test]
fn a_change_of_the_groups_rate_reaches_its_members() {
    let daemon = start(&format!("limit.all = {{}}\n{RAM}limit = {{ group = 'all' }}"));
    let mut vm = daemon.attach("vda.sock");
    let start = Instant::now();
    daemon.ok("set limit all --bps 8M");
    (0..3).for_each(|seed| vm.fill(seed).unwrap());
    // The last mebibyte may have gone on credit.
    assert!(start.elapsed() >= Duration::from_millis(240), "{:?}", start.elapsed());

    let stats: Value = serde_json::from_str(&daemon.ok("stats --json")).unwrap();
    let (disk, writes) = (&stats["blk"]["vda"], &stats["blk"]["vda"]["latency"]["writes"]);
    let buckets = writes["histogram"].as_array().unwrap().iter();
    assert_eq!(disk["writes"], buckets.map(|bucket| bucket[1].as_u64().unwrap()).sum::<u64>());
    assert_eq!(disk["bytes_written"], 3 << 20);
    assert!(disk["throttled"].as_u64() > Some(0) && writes["p99_ns"].as_u64() > Some(1_000_000));
    assert_says(&daemon.ok("stats"), &["WRITE_P99", "THROTTLED"]);
}

#[test]
fn mistakes_in_a_limit_get_their_place_and_a_remedy() {
    let daemon = start(RAM);
    for (keys, words) in [
        ("limit = { iosp = 5 }", ["blk.vda.limit.iosp", "did you mean \"iops\""]),
        ("limit = { iops = -5 }", ["blk.vda.limit.iops", "0 for no limit"]),
        ("limit = { burst = 5 }", ["blk.vda.limit.burst", "with its unit"]),
        ("limit = { burst = '2days' }", ["blk.vda.limit.burst", "at most 24h"]),
        ("limit = 10000", ["blk.vda.limit", "{ iops = 10000 }"]),
        ("limit = { group = 'none' }", ["blk.vda.limit", "no limit named \"none\""]),
        ("interrupt_interval = '2s'", ["blk.vda.interrupt_interval", "at most 1s"]),
    ] {
        daemon.write("bad.toml", format!("{RAM}{keys}"));
        assert_says(&daemon.refused("check bad.toml"), &[&words[..], &["bad.toml:9"]].concat());
    }
}
