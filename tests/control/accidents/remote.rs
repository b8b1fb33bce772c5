//! NBD servers that go away, lose their cache or are full, and exports that hold requests.

use std::fs::{self, File};
use std::time::Duration;

use rig::remote::{NbdClient, NbdRequest, NbdServer};
use rig::{Daemon, WAIT_TIMEOUT, wait_until};

use super::{MIB, export, file, get, put, volume};
use crate::{Operator, assert_says, start, stopped};

const REMOTE: &str = "version = 1\nbdev.n = { kind = 'nbd', uri = 'nbd+unix:///?socket=server' }\n";
const EIO: Option<i32> = Some(5);
const ENOSPC: Option<i32> = Some(28);

/// Killing it loses all that was not flushed. It has no space while the file `full` exists.
fn serve(daemon: &Daemon) -> NbdServer {
    let line = "--filter=error --filter=cache file n.raw cache=writeback error=ENOSPC \
                error-pwrite-rate=1 --log=null";
    let full = format!("error-pwrite-file={}", daemon.path("full").display());
    NbdServer::nbdkit(&daemon.path("server"), line.split(' ').chain([&full[..]])).unwrap()
}

/// A daemon that exports a remote disk, which has flushed ones in its first MiB.
fn site() -> Option<(Daemon, NbdServer)> {
    rig::require(rig::program("nbdkit"))?;
    let mut daemon = stopped();
    File::create(daemon.path("n.raw")).unwrap().set_len(16 << 20).unwrap();
    let server = serve(&daemon);
    daemon.run(&format!("{REMOTE}{}", export("n"))).unwrap();
    put(&daemon, "n", 1);
    Some((daemon, server))
}

fn connect(daemon: &Daemon) -> NbdClient {
    NbdClient::connect(&daemon.path("n")).unwrap()
}

fn write(daemon: &Daemon, byte: u8) -> NbdClient {
    let mut client = connect(daemon);
    client.call(0, NbdRequest::Write(&vec![byte; MIB as usize])).unwrap();
    client
}

fn flush(daemon: &Daemon) -> Result<(), Option<i32>> {
    connect(daemon).call(0, NbdRequest::Flush).map(drop).map_err(|error| error.raw_os_error())
}

fn await_status(daemon: &Daemon, words: &str) {
    wait_until(words, WAIT_TIMEOUT, || Ok(daemon.ok("status").contains(words).then_some(())))
        .unwrap();
}

/// A client whose flush is held, since the server has gone with its unflushed twos.
fn hold_flush(daemon: &Daemon, server: NbdServer) -> NbdClient {
    let mut client = write(daemon, 2);
    drop(server);
    client.send(0, NbdRequest::Flush).unwrap();
    await_status(daemon, "requests are held");
    client
}

fn assert_closed_unanswered(mut client: NbdClient) {
    let error = client.reply_within(WAIT_TIMEOUT).unwrap().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::UnexpectedEof);
}

#[test]
fn an_export_holds_a_flush_until_the_server_is_back() {
    let Some((daemon, server)) = site() else { return };
    let mut client = hold_flush(&daemon, server);
    let _server = serve(&daemon);
    client.reply_within(WAIT_TIMEOUT).unwrap().unwrap();
    assert_eq!(fs::read(daemon.path("n.raw")).unwrap()[0], 2);
}

#[test]
fn an_export_holds_writes_on_a_full_server_unless_it_is_told_to_fail() {
    let Some((daemon, _server)) = site() else { return };
    let (mut client, data) = (connect(&daemon), vec![2; MIB as usize]);
    daemon.write("full", "");
    client.send(0, NbdRequest::Write(&data)).unwrap();
    await_status(&daemon, "requests are held");
    assert_eq!(get(&daemon, "n"), Some(vec![1]));
    fs::remove_file(daemon.path("full")).unwrap();
    client.reply_within(WAIT_TIMEOUT).unwrap().unwrap();

    daemon.write("full", "");
    daemon.ok("set export n --on-error fail");
    assert_eq!(client.call(0, NbdRequest::Write(&data)).unwrap_err().raw_os_error(), ENOSPC);
}

#[test]
fn the_held_writes_of_a_client_that_has_left_never_land() {
    // The second client fills its queue, so that its export does not read up to the socket's end.
    for count in [1, 140] {
        let Some((daemon, _server)) = site() else { return };
        daemon.write("full", "");
        let mut client = connect(&daemon);
        (0..count).for_each(|_| client.send(0, NbdRequest::Write(&[2; 512])).unwrap());
        await_status(&daemon, "requests are held");
        assert!(client.reply_within(Duration::from_millis(50)).is_none());
        drop(client);
        let has_left = || Ok((daemon.status()["export"]["n"]["connections"] == 0).then_some(()));
        wait_until("the client to be gone", WAIT_TIMEOUT, has_left).unwrap();
        fs::remove_file(daemon.path("full")).unwrap();
        assert_eq!((flush(&daemon), get(&daemon, "n")), (Ok(()), Some(vec![1])));
    }
}

#[test]
fn a_stop_while_the_server_is_away_fails_nothing_and_loses_nothing() {
    let Some((mut daemon, server)) = site() else { return };
    let client = hold_flush(&daemon, server);
    assert!(daemon.terminate().unwrap().success());
    assert_closed_unanswered(client);
    daemon.restart().unwrap();
    let _server = serve(&daemon);
    assert_eq!((flush(&daemon), get(&daemon, "n")), (Ok(()), Some(vec![2])));
}

#[test]
fn an_upgrade_while_the_server_is_away_fails_nothing_and_loses_nothing() {
    let Some((daemon, server)) = site() else { return };
    let mut client = hold_flush(&daemon, server);
    daemon.ok("upgrade --drain-timeout 60s");
    let _server = serve(&daemon);
    client.reply_within(WAIT_TIMEOUT).unwrap().unwrap();
    assert_eq!((flush(&daemon), get(&daemon, "n")), (Ok(()), Some(vec![2])));
}

#[test]
fn a_blank_disk_at_the_same_uri_is_served_only_once_it_is_adopted() {
    let Some((daemon, server)) = site() else { return };
    drop(server);
    File::create(daemon.path("n.raw")).unwrap().set_len(16 << 20).unwrap();
    let _server = serve(&daemon);
    await_status(&daemon, "accept this one with --adopt");
    assert_eq!(get(&daemon, "n"), None);
    daemon.ok("apply topology.toml --adopt n");
    assert_eq!(get(&daemon, "n"), Some(vec![0]));
}

#[test]
fn a_disk_that_a_vm_has_left_may_be_written_by_another_daemon() {
    let Some((daemon, server)) = site() else { return };
    let disk = "blk.vda = { bdev = 'n', socket = 'vda' }";
    daemon.ok("delete export n --force");
    daemon.ok("create blk vda --bdev n --socket vda");
    daemon.attach("vda").fill(1).unwrap();
    daemon.await_connected("vda", false);
    let uri = format!("socket={}", daemon.path("server").display());
    let mut other = crate::start(&format!("{}{disk}", REMOTE.replace("socket=server", &uri)));
    other.attach("vda").fill(2).unwrap();
    other.terminate().unwrap();
    drop(server);
    let _server = serve(&daemon);
    daemon.attach("vda").check(2).unwrap();
}

#[test]
fn a_pool_keeps_its_writes_through_a_stop_without_its_server_and_opens_after_losing_them() {
    let Some((mut daemon, server)) = site() else { return };
    daemon.terminate().unwrap();
    drop(server);
    fs::remove_dir_all(daemon.state_dir()).unwrap();
    File::create(daemon.path("n.raw")).unwrap().set_len(64 << 20).unwrap();
    let server = serve(&daemon);
    let volume = "bdev.v = { kind = 'lvol', pool = 'p', size = '16M' }";
    let export = "export.n = { bdev = 'v', socket = 'n' }";
    daemon.run(&format!("{REMOTE}pool.p.base = 'n'\n{volume}\n{export}")).unwrap();
    put(&daemon, "n", 1);
    let _client = hold_flush(&daemon, server);
    daemon.terminate().unwrap();
    let server = serve(&daemon);
    daemon.restart().unwrap();
    assert_eq!((flush(&daemon), get(&daemon, "n")), (Ok(()), Some(vec![2])));

    let _client = write(&daemon, 3);
    daemon.kill().unwrap();
    drop(server);
    let _server = serve(&daemon);
    daemon.restart().unwrap();
    assert_eq!(get(&daemon, "n"), Some(vec![2]));
    assert_eq!([flush(&daemon), flush(&daemon)], [Err(EIO), Ok(())]);
}

#[test]
fn an_export_that_holds_requests_can_be_deleted() {
    let Some((daemon, server)) = site() else { return };
    let client = hold_flush(&daemon, server);
    daemon.ok("delete export n --force");
    assert_closed_unanswered(client);
}

#[test]
fn a_kill_is_invisible_unless_the_server_loses_its_cache_and_then_one_flush_fails() {
    let Some((mut daemon, server)) = site() else { return };
    let _client = write(&daemon, 2);
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!((flush(&daemon), get(&daemon, "n")), (Ok(()), Some(vec![2])));

    let _client = write(&daemon, 3);
    daemon.kill().unwrap();
    drop(server);
    daemon.restart().unwrap();
    let _server = serve(&daemon);
    await_status(&daemon, "the next flush will fail");
    daemon.terminate().unwrap();
    daemon.restart().unwrap();
    assert_eq!([flush(&daemon), flush(&daemon)], [Err(EIO), Ok(())]);
}

#[test]
fn a_server_that_cannot_flush_is_refused_unless_it_is_said_to_need_none() {
    let Some((daemon, _server)) = site() else { return };
    let script = ["eval", "get_size=echo 1M", "pread=:", "pwrite=:"];
    let _other = NbdServer::nbdkit(&daemon.path("other"), script).unwrap();
    let line = "create nbd other --uri nbd+unix:///?socket=other";
    assert_says(&daemon.refused(line), &["bdev.other.uri", "cannot flush", "needs_flush = false"]);
    daemon.ok(&format!("{line} --needs-flush false"));
}

#[test]
fn an_export_that_has_shrunk_while_the_daemon_was_down_is_served_only_once_it_is_adopted() {
    let Some((mut daemon, server)) = site() else { return };
    daemon.terminate().unwrap();
    drop(server);
    File::options().write(true).open(daemon.path("n.raw")).unwrap().set_len(8 << 20).unwrap();
    let _server = serve(&daemon);
    daemon.restart().unwrap();
    await_status(&daemon, "accept this one with --adopt");
    assert_eq!(daemon.status()["bdev"]["n"]["reachable"], false);
    daemon.ok("apply topology.toml --adopt n");
    assert_eq!(get(&daemon, "n"), Some(vec![1]));
}

#[test]
fn an_upgrade_leaves_the_report_of_lost_writes_to_the_client_of_an_encrypted_disk() {
    let Some((mut daemon, server)) = site() else { return };
    daemon.write("key", Vec::from_iter(0..64));
    let crypt = "bdev.c = { kind = 'crypt', base = 'n', key_file = 'key' }";
    daemon.write(
        "topology.toml",
        format!("{REMOTE}{crypt}\nexport.n = {{ bdev = 'c', socket = 'n' }}"),
    );
    daemon.ok("apply topology.toml --force");
    let _client = write(&daemon, 2);
    daemon.kill().unwrap();
    drop(server);
    let _server = serve(&daemon);
    daemon.restart().unwrap();
    await_status(&daemon, "the next flush will fail");
    daemon.ok("upgrade --drain-timeout 60s");
    assert_eq!([flush(&daemon), flush(&daemon)], [Err(EIO), Ok(())]);
}

#[test]
fn the_bdev_under_a_pool_can_be_renamed_and_a_fenced_pool_can_be_adopted() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let mut daemon = stopped();
    File::create(daemon.path("n.raw")).unwrap().set_len(64 << 20).unwrap();
    let server = serve(&daemon);
    let topology = format!("{REMOTE}pool.p.base = 'n'\n{}", volume("v"));
    daemon.run(&topology).unwrap();
    put(&daemon, "v", 1);
    daemon.write("topology.toml", topology.replace("bdev.n", "bdev.m").replace("'n'", "'m'"));
    daemon.ok("apply topology.toml --prune --force");
    assert_eq!(get(&daemon, "v"), Some(vec![1]));

    let backup = fs::read(daemon.path("n.raw")).unwrap();
    put(&daemon, "v", 2);
    drop(server);
    daemon.write("n.raw", backup);
    let _server = serve(&daemon);
    await_status(&daemon, "no lease on its base: another host");
    assert_eq!(get(&daemon, "v"), None);
    daemon.ok("apply topology.toml --adopt p --force");
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn a_running_pool_goes_over_to_a_copy_of_its_file_only_if_it_is_adopted() {
    let topology = file("f") + "pool.p.base = 'f'\n" + &volume("v");
    let daemon = start(&topology);
    put(&daemon, "v", 1);
    fs::copy(daemon.path("f.raw"), daemon.path("copy.raw")).unwrap();
    put(&daemon, "v", 2);
    daemon.write("copy.toml", topology.replace("f.raw", "copy.raw"));
    assert_says(&daemon.refused("apply copy.toml --force"), &["--adopt"]);
    assert_eq!(get(&daemon, "v"), Some(vec![2]));
    daemon.ok("apply copy.toml --force --adopt p");
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn servers_that_trade_sockets_while_the_daemon_is_stopped_are_not_served_crosswise() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let (mut daemon, names) = (stopped(), ["a", "b"]);
    let socket = |daemon: &Daemon, name| daemon.path(format!("{name}.sock"));
    let _servers =
        names.map(|it| NbdServer::nbdkit(&socket(&daemon, it), ["memory", "4M"]).unwrap());
    let disk = |it| {
        format!(
            "bdev.{it} = {{ kind = 'nbd', uri = 'nbd+unix:///?socket={it}.sock' }}\n{}",
            export(it)
        )
    };
    daemon.run(&names.map(disk).concat()).unwrap();
    put(&daemon, "a", 1);
    put(&daemon, "b", 2);
    for expected in [[None, None], [Some(vec![1]), Some(vec![2])]] {
        daemon.terminate().unwrap();
        for (from, to) in [("a", "c"), ("b", "a"), ("c", "b")] {
            fs::rename(socket(&daemon, from), socket(&daemon, to)).unwrap();
        }
        daemon.restart().unwrap();
        assert_eq!(names.map(|it| get(&daemon, it)), expected);
    }
}
