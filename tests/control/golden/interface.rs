//! What does not depend on a topology: help, the schema, the methods and the shape of errors.

use rig::Daemon;
use serde_json::json;

use super::{Golden, call, mask};
use crate::{Operator, RAM, start, stopped};

/// The daemon's own methods that take parameters.
const METHODS: &str = "apply create set delete upgrade fsck \
    lvol_list lvol_snapshot lvol_clone lvol_revert lvol_inflate lvol_rename lvol_resize lvol_delete \
    image_begin_import image_write image_finish_import image_begin_export image_read image_discard \
    raid_status raid_fail raid_add raid_scrub job_status job_wait job_cancel \
    switch_fdb switch_capture_start switch_capture_read switch_capture_stop";

/// The commands or kinds that a page of help lists.
fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let list = help.lines().skip_while(|line| !["Commands:", "Kinds:"].contains(line)).skip(1);
    let names = list.map_while(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|&name| !name.is_empty() && name != "help")
}

/// The help of `command`, and then that of each of its subcommands.
fn help_pages(cli: &Daemon, command: &str) -> String {
    let page = cli.ok(&format!("{command} --help"));
    let below = subcommands(&page).map(|name| help_pages(cli, &format!("{command} {name}")));
    format!("$ vhost-target {command} --help\n{page}\n{}", below.collect::<String>())
}

#[test]
fn the_help_of_every_command_and_the_schema() {
    let (mut cli, mut golden) = (stopped(), Golden::default());
    // Help shows the values of the variables that flags fall back on.
    cli.configure(|command| _ = command.env_clear().env("COLUMNS", "100"));
    let overview = cli.ok("--help");
    golden.compare("help/vhost-target.txt", &overview);
    for command in subcommands(&overview) {
        golden.compare(&format!("help/{command}.txt"), &help_pages(&cli, command));
    }
    golden.compare("schema.json", &cli.ok("schema"));
    golden.finish();
}

#[test]
fn the_methods_and_their_parameters() {
    let (daemon, mut golden) = (start(""), Golden::default());
    // The refusal of an unknown parameter lists those that the method has.
    let own = METHODS.split(' ').map(|method| {
        let error = call(&daemon, method, json!({ "unknown": 0 }))["error"].take();
        format!("{method}: {} {}\n", error["code"], error["message"].as_str().unwrap())
    });
    golden.compare("methods.txt", &own.collect::<String>());

    let spdk = call(&daemon, "rpc_get_methods", json!({}))["result"].take();
    let mut spdk: Vec<String> = serde_json::from_value(spdk).unwrap();
    spdk.sort();
    golden.compare("spdk-methods.txt", &(spdk.join("\n") + "\n"));
    golden.finish();
}

#[test]
fn errors_over_rpc_and_on_the_command_line() {
    let (daemon, mut golden) = (start(RAM), Golden::default());
    let bdev = |name, spec| json!({ "kind": "bdev", "name": name, "spec": spec });
    let calls = [
        ("staus", json!({})),
        ("create", json!({})),
        ("create", bdev("new", json!({ "kind": "ram", "size": "big" }))),
        ("create", bdev("ram", json!({ "kind": "ram", "size": "1MiB" }))),
        ("delete", json!({ "kind": "bdev", "name": "ram" })),
        ("bdev_malloc_delete", json!({ "name": "absent" })),
        ("bdev_nvme_attach_controller", json!({})),
    ];
    let replies = calls.map(|(method, params)| call(&daemon, method, params));
    golden.compare("errors.json", &mask::json(&daemon, json!(replies)));

    daemon.write("bad.toml", "version = 1\n[bdev.a]\nkind = 'ram'\nsise = '1M'\n");
    let lines = ["check bad.toml", "apply bad.toml", "delete bdev ram", "lvol delete absent"];
    let printed = lines.map(|line| format!("$ vhost-target {line}\n{}", daemon.refused(line)));
    golden.compare("errors.txt", &mask::text(&daemon, &printed.concat()));
    golden.finish();
}
