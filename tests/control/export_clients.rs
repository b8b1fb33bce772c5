//! An export's client that stays connected while the export is limited, moved and upgraded.

use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::process::Command;

use rig::impostor::{HELLO, impostor};
use rig::remote::{free_port, make_certificates};
use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};
use serde_json::{Value, json};

use crate::{Operator, assert_says, start, stopped};

/// A `qemu-io` that never reconnects, and takes its commands as they come.
struct Client {
    process: Process,
    input: Option<PipeWriter>,
    log: tempfile::NamedTempFile,
}

impl Client {
    fn connect(daemon: &Daemon, image: &str) -> Option<Self> {
        rig::require(rig::program("qemu-io"))?;
        let (log, (output, input)) =
            (tempfile::NamedTempFile::new().unwrap(), std::io::pipe().unwrap());
        let mut command = Command::new("qemu-io");
        command.args(image.split_whitespace()).current_dir(daemon.dir()).stdin(output);
        let file = File::options().append(true).open(log.path()).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let mut client =
            Self { process: Process::spawn(command).unwrap(), input: Some(input), log };
        client.run("read 0 512", "read 512/512 bytes at offset 0\n");
        Some(client)
    }

    fn send(&mut self, line: &str) {
        self.input.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn await_output(&self, text: &str) {
        let said = || fs::read_to_string(self.log.path()).unwrap();
        let has_ended = || Ok(Some(said()).filter(|it| it.contains(text) || it.contains("fail")));
        let said = wait_until(text, WAIT_TIMEOUT, has_ended).unwrap();
        assert!(!said.contains("fail"), "{said}");
    }

    fn run(&mut self, line: &str, output: &str) {
        self.send(line);
        self.await_output(output);
    }

    /// Starts to fill the `n`th MiB with the byte `n`.
    fn start_write(&mut self, n: u64) {
        self.send(&format!("write -P {n} {n}M 1M"));
    }

    /// Waits for that write, and reads it back.
    fn verify(&mut self, n: u64) {
        let extent = format!("1048576/1048576 bytes at offset {}\n", n << 20);
        self.await_output(&format!("wrote {extent}"));
        self.run(&format!("read -P {n} {n}M 1M"), &format!("read {extent}"));
    }

    /// Flushes and disconnects. Any command that has failed shows in the exit status.
    fn finish(mut self) {
        self.send("flush");
        self.input = None;
        assert!(self.process.wait(WAIT_TIMEOUT).unwrap().success());
    }
}

fn stats(daemon: &Daemon, export: &str) -> Value {
    serde_json::from_str::<Value>(&daemon.ok("stats --json")).unwrap()["export"][export].take()
}

fn await_that(what: &str, holds: impl Fn() -> bool) {
    wait_until(what, WAIT_TIMEOUT, || Ok(holds().then_some(()))).unwrap();
}

fn unix(socket: &str) -> String {
    format!("-f raw nbd+unix:///?socket={socket}")
}

#[test]
fn plain_clients_stay_connected_through_good_and_failed_upgrades_and_keep_their_data() {
    let port = free_port().unwrap();
    let rest = format!(
        "version = 1
         bdev.ram = {{ kind = 'ram', size = '8M' }}
         bdev.file = {{ kind = 'file', path = 'file.raw', size = '8M' }}
         export.ram = {{ bdev = 'ram', socket = 'ram.sock' }}
         export.file = {{ bdev = 'file', listen = '127.0.0.1:{port}', plaintext = true }}"
    );
    let daemon = start(&format!(
        "{rest}
         bdev.image = {{ kind = 'file', path = 'pool.raw', size = '64M' }}
         pool.main = {{ base = 'image' }}
         bdev.volume = {{ kind = 'lvol', pool = 'main', size = '8M' }}
         export.volume = {{ bdev = 'volume', socket = 'volume.sock' }}
         export.backup = {{ pool = 'main', socket = 'backup.sock' }}"
    ));
    let images = [unix("ram.sock"), format!("-f raw nbd://127.0.0.1:{port}"), unix("volume.sock")];
    let clients = images.iter().map(|image| Client::connect(&daemon, image));
    let Some(mut clients) = clients.collect::<Option<Vec<_>>>() else { return };
    let impostor = impostor(&daemon, &[HELLO, r#""prepared""#]);
    let fail_to_upgrade = || {
        let line = format!("upgrade --drain-timeout 60s --binary {}", impostor.display());
        assert_says(&daemon.refused(&line), &["ended early"]);
    };
    for n in 1..=3 {
        clients.iter_mut().for_each(|client| client.start_write(n));
        if n == 2 {
            fail_to_upgrade()
        } else {
            drop(daemon.ok("upgrade --drain-timeout 60s"))
        }
        clients.iter_mut().for_each(|client| client.verify(n));
    }

    // The reader keeps its snapshot, although another has taken that name.
    daemon.ok("lvol snapshot volume monday");
    let mut reader =
        Client::connect(&daemon, "-r -f raw nbd+unix:///monday?socket=backup.sock").unwrap();
    clients[2].run("write -P 9 1M 4K", "wrote 4096/4096");
    daemon.ok("lvol rename monday older");
    daemon.ok("lvol snapshot volume monday");
    daemon.ok("upgrade --drain-timeout 60s");
    reader.run("read -P 1 1M 4K", "read 4096/4096");
    clients.pop().into_iter().chain([reader]).for_each(Client::finish);

    // With no pool to fail at, the upgrade gets as far as the pause of the other exports.
    daemon.write("rest.toml", rest);
    daemon.ok("apply rest.toml --prune --force");
    clients.iter_mut().for_each(|client| client.start_write(4));
    fail_to_upgrade();
    clients.iter_mut().for_each(|client| client.verify(4));
    clients.into_iter().for_each(Client::finish);
}

#[test]
fn a_client_under_tls_is_dropped_by_an_upgrade_and_can_connect_again() {
    let (mut daemon, port) = (stopped(), free_port().unwrap());
    let Some(()) = rig::require(make_certificates(&daemon.path("pki"))) else { return };
    let topology = format!(
        "version = 1
         bdev.ram = {{ kind = 'ram', size = '8M' }}
         export.ram = {{ bdev = 'ram', listen = '127.0.0.1:{port}', tls_certificates = 'pki' }}"
    );
    daemon.run(&topology).unwrap();
    let image = format!(
        "--object tls-creds-x509,id=tls,endpoint=client,dir=pki --image-opts \
         driver=nbd,host=127.0.0.1,port={port},tls-creds=tls,reconnect-delay=60"
    );
    let Some(mut client) = Client::connect(&daemon, &image) else { return };
    client.start_write(1);
    client.await_output("wrote");
    daemon.ok("upgrade --drain-timeout 60s");
    client.verify(1);
    client.finish();
}

#[test]
fn a_connection_is_a_queue_that_is_moved_limited_and_counted() {
    let daemon = start(
        "version = 1
         limit.slow = { write_bps = '4KiB' }
         bdev.ram = { kind = 'ram', size = '8M' }
         export.ram = { bdev = 'ram', socket = 'ram.sock' }",
    );
    let Some(mut client) = Client::connect(&daemon, &unix("ram.sock")) else { return };
    let cpus = executor::allowed_cpus().unwrap();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    daemon.ok(&format!("set daemon --cores {first},{last}"));
    for (n, cpu) in [(1, last), (2, first)] {
        client.start_write(n);
        daemon.ok(&format!("set export ram --cores {cpu}"));
        let queues = json!([{ "index": 0, "cpu": cpu }]);
        await_that("the move", || daemon.status()["export"]["ram"]["queues"] == queues);
        client.verify(n);
    }
    assert_eq!(daemon.status()["cores"][0]["queues"], 1);

    // The first write uses up minutes of each limit, so the second waits until it is lifted.
    for (n, key, value, throttled) in [(3, "limit", "group=slow", 1), (5, "bandwidth", "4K", 2)] {
        daemon.ok(&format!("set export ram --{key} {value}"));
        client.start_write(n);
        client.await_output(&format!("wrote 1048576/1048576 bytes at offset {}\n", n << 20));
        client.start_write(n + 1);
        await_that("the limit", || stats(&daemon, "ram")["throttled"] == throttled);
        assert_eq!(stats(&daemon, "ram")["writes"], n);
        daemon.ok(&format!("set export ram --unset {key}"));
        client.verify(n + 1);
    }
    client.finish();

    let stats = stats(&daemon, "ram");
    let counted =
        ["reads", "writes", "bytes_read", "bytes_written", "errors"].map(|key| &stats[key]);
    assert_eq!(json!(counted), json!([5, 6, 512 + (4 << 20), 6 << 20, 0]));
    assert_eq!(stats["requests"], 11 + stats["flushes"].as_u64().unwrap());
    assert!(stats["latency"]["writes"]["p50_ns"].is_u64(), "{stats}");
    await_that("the queue to go", || daemon.status()["cores"][0]["queues"] == 0);
}
