//! The control socket, as a program other than ours uses it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Operator, RAM, start};

/// Sends a call on several lines with no terminator, and returns what waits for its reply.
fn send(daemon: &Daemon, method: &str, params: Value) -> impl FnOnce() -> Value + use<> {
    let mut stream = UnixStream::connect(daemon.control_socket()).unwrap();
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    stream.write_all(format!("{call:#}").as_bytes()).unwrap();
    move || serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
}

/// Starts an apply that cannot finish saving until the returned pipe is read.
fn stall_a_change(daemon: &Daemon) -> (File, impl FnOnce() -> Value + use<>) {
    let staged = daemon.path("state/topology.json.new");
    mkfifoat(CWD, &staged, Mode::RWXU).unwrap();
    let more_than_a_pipe_holds =
        (0..1000).map(|n| (format!("{n:0100}"), json!({ "kind": "null", "size": "1M" })));
    let topology = json!({ "bdev": Value::from_iter(more_than_a_pipe_holds) });
    let reply = send(daemon, "apply", json!({ "topology": topology }));
    (File::open(staged).unwrap(), reply)
}

#[test]
fn specs_are_the_parameters_and_mistakes_say_where_they_are() {
    let daemon = start("");
    let create =
        |spec| send(&daemon, "create", json!({ "kind": "bdev", "name": "a", "spec": spec }))();

    let error = &create(json!({ "kind": "file", "path": "relative.raw" }))["error"];
    assert_eq!(error["code"], -32602);
    assert_eq!(error["data"]["problems"][0]["place"], json!(["bdev", "a", "path"]));

    let spec = json!({ "kind": "ram", "size": "1MiB" });
    let changes = json!([{ "action": "create", "resource": "bdev.a", "keys": [] }]);
    assert_eq!(create(spec.clone())["result"]["changes"], changes);
    assert_eq!(create(spec.clone())["error"]["code"], -32001);
    assert_eq!(send(&daemon, "config", json!({}))()["result"]["bdev"]["a"], spec);
    assert_eq!(send(&daemon, "staus", json!({}))()["error"]["code"], -32601);
}

#[test]
fn of_many_racing_creates_of_one_name_exactly_one_wins() {
    let daemon = start("");
    let params = json!({ "kind": "bdev", "name": "a", "spec": { "kind": "null", "size": "1M" } });
    let replies: Vec<_> = (0..20).map(|_| send(&daemon, "create", params.clone())).collect();
    assert_eq!(
        replies.into_iter().map(|reply| reply()).filter(|r| r["error"].is_null()).count(),
        1
    );
}

#[test]
fn status_answers_during_a_slow_change_and_while_a_stop_waits_for_it() {
    let mut daemon = start(RAM);
    let (mut pipe, reply) = stall_a_change(&daemon);
    assert_eq!(daemon.status()["blk"]["vda"]["state"], "running");
    daemon.process().signal(Signal::TERM).unwrap();
    daemon.ok("stats");

    io::copy(&mut pipe, &mut io::sink()).unwrap();
    assert_eq!(reply()["error"]["code"], -32001, "a pipe cannot be synced");
    assert!(daemon.process().wait(WAIT_TIMEOUT).unwrap().success());
}

#[test]
fn a_second_signal_gives_up_on_a_stop_that_is_stuck() {
    let mut daemon = start(RAM);
    let _stalled = stall_a_change(&daemon);
    daemon.process().signal(Signal::TERM).unwrap();
    let seen = || Ok(daemon.log().contains("signal again").then_some(()));
    wait_until("the first signal to be seen", WAIT_TIMEOUT, seen).unwrap();
    assert_eq!(daemon.terminate().unwrap().code(), Some(1));
}
