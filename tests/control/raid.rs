//! Arrays as an operator meets them: created, degraded, repaired and restarted.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::{Operator, assert_says, start, stopped};

const ARRAY: &str = r#"
[bdev.array]
kind = "raid"
level = "raid5"
members = ["p0", "p1", "p2"]

[blk.vda]
bdev = "array"
socket = "vda.sock"
"#;

/// `keys` are added to each of the members.
fn topology(keys: &str) -> String {
    let member = |n| format!("bdev.p{n} = {{ path = 'p{n}.img', {keys} }}\n");
    (0..3).map(member).collect::<String>() + ARRAY
}

fn mapped() -> String {
    topology("kind = 'pmem', size = '2MiB', persist = 'cpu'")
}

fn report(daemon: &Daemon) -> Value {
    serde_json::from_str::<Value>(&daemon.ok("raid status array --json")).unwrap()["array"].take()
}

fn states(daemon: &Daemon) -> String {
    let state = |member: &Value| member["state"].as_str().unwrap().to_owned();
    report(daemon)["members"].as_array().unwrap().iter().map(state).collect::<Vec<_>>().join(" ")
}

fn await_rest(daemon: &Daemon) -> Value {
    let rests = || Ok(Some(report(daemon)).filter(|report| report["progress"].is_null()));
    wait_until("the array to rest", WAIT_TIMEOUT, rests).unwrap()
}

fn create(daemon: &Daemon, name: &str) {
    let path = daemon.path(format!("{name}.img"));
    daemon.ok(&format!("create pmem {name} --path {} --size 2MiB --persist cpu", path.display()));
}

fn scribble(daemon: &Daemon, name: &str, offset: u64) {
    let file = fs::File::options().write(true).open(daemon.path(name)).unwrap();
    file.write_all_at(b"someone's data", offset).unwrap();
}

#[test]
fn libblkio_verifies_an_array_of_each_kind_of_member_across_a_kill() {
    for (kind, level) in
        [("pmem", "raid5"), ("pmem", "raid1"), ("file", "raid5"), ("file", "raid0")]
    {
        let mut daemon =
            start(&topology(&format!("kind = '{kind}', size = '2MiB'")).replace("raid5", level));
        daemon.attach("vda.sock").verify(1, 100).unwrap();
        daemon.attach("vda.sock").fill(2).unwrap();
        daemon.kill().unwrap();
        daemon.restart().unwrap();
        daemon.attach("vda.sock").check(2).unwrap();
        let status = daemon.status();
        assert_eq!(status["bdev"]["array"]["health"], "healthy");
        assert_eq!(status["bdev"]["p0"]["persistence"] == "msync", kind == "pmem");
    }
}

#[test]
fn a_replacement_lasts_through_a_kill_and_the_old_file_being_applied_again() {
    let mut daemon = start(&mapped());
    daemon.attach("vda.sock").fill(1).unwrap();
    assert_says(&daemon.ok("raid fail array p1"), &["degraded, 2 of 3", "failed on request"]);
    assert_says(&daemon.refused("raid fail array p0"), &["would lose data"]);
    assert_says(&daemon.ok("status"), &["running, degraded", "running, cpu", "\"p1\" is failed"]);
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(states(&daemon), "active failed active");

    create(&daemon, "p3");
    daemon.ok("set raid array --rebuild-rate 4KiB");
    assert_says(&daemon.ok("raid add array p3 --detach"), &["rebuilding, 2 of 3", "rebuild: 0."]);
    let has_outlook = || Ok(report(&daemon)["progress"]["seconds_left"].as_u64());
    assert!(wait_until("a time left", WAIT_TIMEOUT, has_outlook).unwrap() > 100);
    daemon.kill().unwrap();
    // Under another name, all of the file is applied.
    daemon.write("old.toml", mapped());
    daemon.run_file(&daemon.path("old.toml")).unwrap();
    assert_eq!(await_rest(&daemon)["health"], "healthy");
    assert_eq!(states(&daemon), "active replaced active active");

    assert_says(&daemon.refused("set raid array --members p0,p1,p3"), &["\"p2\" is in service"]);
    daemon.ok("set raid array --members p0,p3,p2");
    daemon.ok("delete pmem p1");
    assert!(!daemon.ok("config").contains("added"));
    daemon.ok("raid fail array p0");
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn an_array_starts_without_a_missing_file_and_takes_it_back_later() {
    let mut daemon = start(&mapped());
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.terminate().unwrap();
    fs::rename(daemon.path("p2.img"), daemon.path("away")).unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(states(&daemon), "active active missing");
    daemon.terminate().unwrap();
    daemon.run(&topology("kind = 'pmem', persist = 'cpu'")).unwrap();
    assert_says(&daemon.ok("status"), &["running, degraded", "p2.img\" does not exist"]);
    daemon.attach("vda.sock").check(1).unwrap();
    daemon.attach("vda.sock").fill(2).unwrap();

    fs::rename(daemon.path("away"), daemon.path("p2.img")).unwrap();
    daemon.ok("raid add array p2");
    assert_eq!(await_rest(&daemon)["health"], "healthy");
    daemon.ok("raid fail array p0");
    daemon.attach("vda.sock").check(2).unwrap();
}

#[test]
fn a_spare_takes_over_from_a_file_that_is_cut_short() {
    let daemon = start(&mapped());
    create(&daemon, "spare");
    daemon.ok("set raid array --spares spare");
    daemon.attach("vda.sock").fill(1).unwrap();
    fs::File::create(daemon.path("p0.img")).unwrap();
    daemon.attach("vda.sock").check(1).unwrap();
    let is_done = || Ok((states(&daemon) == "replaced active active active").then_some(()));
    wait_until("the spare", WAIT_TIMEOUT, is_done).unwrap();
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn data_is_overwritten_only_by_force_and_a_known_array_is_never_made_afresh() {
    let mut daemon = start("");
    ["a", "b", "c"].into_iter().for_each(|name| create(&daemon, name));
    ["b.img", "c.img"].into_iter().for_each(|name| scribble(&daemon, name, 1 << 20));
    let line = "create raid array --level raid1 --members a,b";
    assert_says(&daemon.refused(line), &["\"b\" is not blank", "byte 1048576"]);
    daemon.ok(&format!("{line} --force"));
    assert_says(&daemon.refused("raid add array c"), &["\"c\" is not blank"]);
    daemon.ok("create split part --base c");
    assert_says(&daemon.refused("raid add array c --force"), &["bdev.c"]);
    assert_eq!(fs::read(daemon.path("c.img")).unwrap()[1 << 20], b's');

    daemon.terminate().unwrap();
    ["a.img", "b.img"].into_iter().for_each(|name| daemon.write(name, vec![0; 2 << 20]));
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("raid status"), &["array: failed", "not made afresh"]);
    assert_says(&daemon.refused("set raid array --force"), &["not made afresh"]);
}

#[test]
fn a_change_that_fails_leaves_the_members_of_its_new_array_blank() {
    let daemon = start("");
    ["a", "b", "c", "d"].into_iter().for_each(|name| create(&daemon, name));
    scribble(&daemon, "d.img", 0);
    let array = |name, members| {
        format!("bdev.{name} = {{ kind = 'raid', level = 'raid1', members = {members} }}\n")
    };
    let members = ["a", "b", "c", "d"].map(|n| {
        format!(
            "bdev.{n} = {{ kind = 'pmem', path = '{n}.img', size = '2MiB', persist = 'cpu' }}\n"
        )
    });
    daemon.write(
        "two.toml",
        format!("version = 1\n{}", members.concat())
            + &array("first", "['a', 'b']")
            + &array("second", "['c', 'd']"),
    );
    assert_says(
        &daemon.refused(&format!("apply {}", daemon.path("two.toml").display())),
        &["not blank"],
    );
    assert!(fs::read(daemon.path("a.img")).unwrap() == vec![0; 2 << 20]);
}

#[test]
fn diverged_mirrors_are_explained_and_one_side_can_be_chosen() {
    let mut daemon = start(&mapped().replace("raid5", "raid1").replace(", \"p2\"]", "]"));
    for (seed, away) in [(1, "p0.img"), (2, "p1.img")] {
        daemon.terminate().unwrap();
        fs::rename(daemon.path(away), daemon.path("away")).unwrap();
        daemon.run_without_file().unwrap();
        daemon.ok("set raid array --adopt array");
        daemon.attach("vda.sock").fill(seed).unwrap();
        fs::rename(daemon.path("away"), daemon.path(away)).unwrap();
    }
    daemon.terminate().unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["have diverged", "`exclude`"]);
    assert_says(&daemon.refused("set raid array --exclude p0"), &["older than", "--adopt"]);
    daemon.ok("set raid array --exclude p0 --adopt array");
    assert_says(&daemon.refused("raid add array p0"), &["have diverged"]);
    daemon.ok("raid add array p0 --force");
    await_rest(&daemon);
    daemon.ok("raid fail array p1");
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn an_array_whose_paths_lead_to_another_is_refused_until_it_is_created_again() {
    let mut daemon = start(&mapped());
    daemon.attach("vda.sock").fill(1).unwrap();
    ["q0", "q1", "q2"].into_iter().for_each(|name| create(&daemon, name));
    daemon.ok("create raid other --level raid5 --members q0,q1,q2");
    let swap = |daemon: &mut Daemon| {
        daemon.terminate().unwrap();
        for (p, q) in (0..3).map(|n| (format!("p{n}.img"), format!("q{n}.img"))) {
            for (from, to) in [(&*p, "away"), (&q, &p), ("away", &q)] {
                fs::rename(daemon.path(from), daemon.path(to)).unwrap();
            }
        }
        daemon.run_without_file().unwrap();
    };
    swap(&mut daemon);
    assert_says(&daemon.ok("raid status array"), &["array: failed", "holds another"]);
    assert_says(&daemon.refused("set raid array --force"), &["holds another"]);
    daemon.ok("delete raid other");
    daemon.ok("create raid other --level raid5 --members q0,q1,q2");
    daemon.ok("create blk vdb --bdev other --socket vdb.sock");
    daemon.attach("vdb.sock").check(1).unwrap();
}

#[test]
fn a_member_is_put_to_another_use_only_once_it_is_out_of_service() {
    let daemon = start(&mapped().replace("raid5", "raid1"));
    daemon.attach("vda.sock").fill(1).unwrap();
    let moved = mapped().replace("raid5", "raid1").replace(", \"p2\"]", "]")
        + "[bdev.other]\nkind = 'raid'\nlevel = 'raid0'\nmembers = ['p2']\n";
    daemon.write("moved.toml", format!("version = 1\n{moved}"));
    let apply = format!("apply {} --erase other", daemon.path("moved.toml").display());
    let before = fs::read(daemon.path("p2.img")).unwrap();
    for line in [format!("{apply} --dry-run"), apply.clone()] {
        assert_says(&daemon.refused(&line), &["\"p2\" is in service"]);
    }
    assert!(fs::read(daemon.path("p2.img")).unwrap() == before);
    daemon.ok("raid fail array p2");
    daemon.ok(&apply);
    assert_eq!(states(&daemon), "active active");
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn a_new_volume_shows_nothing_of_a_deleted_one_though_the_array_ignores_discards() {
    fill_and_delete_volumes("kind = 'pmem', size = '8MiB', persist = 'cpu'");
}

#[test]
fn a_pool_on_an_array_gives_the_space_of_deleted_volumes_back_to_the_members_files() {
    let daemon = fill_and_delete_volumes("kind = 'file', size = '8MiB'");
    let allocated = |n| fs::metadata(daemon.path(format!("p{n}.img"))).unwrap().blocks() * 512;
    let is_freed = || Ok((0..3).all(|n| allocated(n) < 2 << 20).then_some(()));
    wait_until("the files to shrink", WAIT_TIMEOUT, is_freed).unwrap();
}

/// Checks that each new volume on an array reads as zeros. `keys` are added to each member.
fn fill_and_delete_volumes(keys: &str) -> Daemon {
    let pool = "[pool.main]\nbase = 'array'\ncluster_size = '64K'\n";
    let daemon = start(&(topology(keys).split("[blk").next().unwrap().to_owned() + pool));
    // The third volume cannot but get clusters that an earlier one had.
    for provisioning in ["", "", " --thick"] {
        daemon.ok(&format!("create lvol data --pool main --size 6M{provisioning}"));
        daemon.ok("create blk vda --bdev data --socket vda.sock");
        assert!(rig::blk::read_whole(&daemon.path("vda.sock")).unwrap() == vec![0; 6 << 20]);
        daemon.attach("vda.sock").fill(2).unwrap();
        daemon.await_connected("vda", false);
        ["delete blk vda", "lvol delete data"].into_iter().for_each(|line| _ = daemon.ok(line));
    }
    daemon
}

#[test]
fn a_scrub_reports_damage_and_then_repairs_it() {
    let daemon = start(&mapped());
    scribble(&daemon, "p1.img", 1 << 20);
    for (flag, found, warns) in
        [(" --check", 1, true), ("", 1, true), (" --distrust p1", 1, false), ("", 0, false)]
    {
        daemon.ok(&format!("raid scrub array{flag}"));
        assert_eq!(await_rest(&daemon)["scrub"]["mismatched"], found);
        assert_eq!(daemon.ok("status").contains("1 rows that disagree"), warns);
    }
    assert_says(&daemon.refused("raid scrub p0"), &["it is not an array"]);
    assert_says(&daemon.refused("raid status aray"), &["did you mean \"array\""]);
}

#[test]
fn mistakes_in_an_array_are_found_by_check() {
    let daemon = stopped();
    for (from, to, says) in [
        ("\"raid5\"", "5", "write \"raid5\""),
        ("raid5", "raid6", "raid6 takes 4 to 32 members, not 3"),
        ("\"p2\"]", "\"p0\"]", "listed twice"),
        ("\"p2\"]", "\"p2\"]\nstripe = '48K'", "a power of two from 4KiB to 2MiB"),
        ("\"raid5\"", "'raid0'\nspares = ['x']", "no redundancy"),
        ("\"raid5\"", "'raid5'\nwrite_quorum = 2", "a quorum is for raid1"),
        ("\"raid5\"", "'raid1'\nwrite_quorum = 4", "give from 1 to 3"),
        ("\"raid5\"", "'raid1'\nmax_lag = '1s'", "give write_quorum too"),
        ("\"raid5\"", "'raid1'\nwrite_quorum = 2\nwrite_timeout = '2h'", "out of range"),
        ("persist = 'cpu'", "persist = 'cup'", "\"cpu\""),
    ] {
        daemon.write("bad.toml", format!("version = 1\n{}", mapped().replace(from, to)));
        assert_says(
            &daemon.refused(&format!("check {}", daemon.path("bad.toml").display())),
            &[says],
        );
    }
}
