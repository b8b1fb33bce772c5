//! `top`, metrics, logs and `doctor`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use rig::{Daemon, Process, Promtool, WAIT_TIMEOUT, wait_until};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};
use serde_json::Value;

use crate::{Operator, RAM, assert_says, start, stopped};

/// One of everything that is shown, with a name that needs escaping.
const HOST: &str = r#"
bdev.m0 = { kind = "ram", size = "32MiB" }
bdev.m1 = { kind = "ram", size = "32MiB" }
bdev.array = { kind = "raid", level = "raid1", members = ["m0", "m1"] }
pool.main = { base = "array", cluster_size = "64KiB" }
bdev.root = { kind = "lvol", pool = "main", size = "4MiB" }
bdev.lun = { kind = "null", size = "1MiB" }
blk.'a "b" \c, with a name that is far too long' = { bdev = "root", socket = "vda.sock" }
scsi.hba = { socket = "hba.sock", luns = ["lun"] }
switch.br0 = {}
port.eth0 = { kind = "vhost-user", switch = "br0", socket = "eth0.sock" }
"#;

fn address(daemon: &Daemon) -> String {
    let url = daemon.status()["metrics"]["main"]["url"].as_str().unwrap().to_owned();
    url.strip_prefix("http://").unwrap().strip_suffix("/metrics").unwrap().to_owned()
}

fn scrape(address: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    let reply = std::io::read_to_string(stream).unwrap();
    let (head, page) = reply.split_once("\r\n\r\n").unwrap();
    assert_says(head, &["200 OK", "version=0.0.4", &format!("Length: {}\r", page.len())]);
    page.to_owned()
}

#[test]
fn promtool_accepts_metrics_that_agree_with_stats() {
    let Some(promtool) = rig::require(Promtool::find()) else { return };
    let daemon = start(&format!("{HOST}metrics.main = {{ listen = 0 }}"));
    daemon.attach("vda.sock").verify(1, 200).unwrap();
    let stats: Value = serde_json::from_str(&daemon.ok("stats --json")).unwrap();
    let reads = &stats["blk"].as_object().unwrap().values().next().unwrap()["reads"];
    let disk = r#"{section="blk",name="a \"b\" \\c, with a name that is far too long",op="read""#;

    for page in [scrape(&address(&daemon)), daemon.ok("metrics")] {
        promtool.check_metrics(&page).unwrap();
        let lines = [
            &format!("disk_requests_total{disk}}} {reads}\n"),
            &format!("disk_latency_seconds_bucket{disk},le=\"+Inf\"}} {reads}\n"),
            "disk_errors_total{section=\"scsi\",name=\"hba\",lun=\"0:0\"} 0\n",
            "raid_active_members{name=\"array\"} 2\n",
            "pool_volumes{name=\"main\"} 1\n",
            "port_up{name=\"eth0\"} 0\n",
            "port_drops_total{name=\"eth0\",reason=",
            "resource_up{section=\"switch\",name=\"br0\"} 1\n",
        ];
        assert_says(&page, &lines);
        let mut series: Vec<_> = page.lines().map(|line| line.rsplit_once(' ')).collect();
        series.sort();
        assert!(series.windows(2).all(|two| two[0].unwrap().0 != two[1].unwrap().0), "{page}");
    }
    assert!(promtool.check_metrics("a{b=\"\"\"} 1\n").is_err());
}

/// Whether the daemon has a TCP socket of any kind.
fn speaks_tcp(daemon: &Daemon) -> bool {
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let tables: String = tables.into_iter().flatten().collect();
    let inodes = tables.lines().filter_map(|line| line.split_whitespace().nth(9));
    let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
    let mut open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
    open.any(|fd| fs::read_link(fd.path()).is_ok_and(|to| sockets.iter().any(|s| to == *s)))
}

#[test]
fn metrics_are_off_until_asked_for_and_then_outlast_idle_clients_and_mistakes() {
    let mut daemon = start(RAM);
    assert!(!speaks_tcp(&daemon));
    daemon.ok("create metrics main --listen 0");
    assert!(speaks_tcp(&daemon) && address(&daemon).starts_with("127.0.0.1:"));
    let served = address(&daemon);
    let idle: Vec<_> = (0..40).map(|_| TcpStream::connect(&served).unwrap()).collect();
    assert_says(&scrape(&served), &["build_info"]);
    drop(idle);

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("set metrics main --listen {}", taken.local_addr().unwrap());
    assert_says(&daemon.refused(&line), &["cannot listen on", "another port"]);
    assert_says(&scrape(&address(&daemon)), &["build_info"]);
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_says(&scrape(&address(&daemon)), &["build_info"]);
    daemon.ok("delete metrics main");
    assert!(!speaks_tcp(&daemon));
}

#[test]
fn top_shows_the_load_and_every_table_within_the_width() {
    let (daemon, is_done) = (start(HOST), AtomicBool::new(false));
    let busy_view = || {
        let view = daemon.ok("top --interval 200ms --width 80");
        let row = view.lines().find(|line| line.starts_with("a \"b\"")).map(str::to_owned);
        Ok(row.is_some_and(|row| !row.contains(" - ")).then_some(view))
    };
    let view = thread::scope(|scope| {
        scope.spawn(|| {
            let mut disk = daemon.attach("vda.sock");
            while !is_done.load(Relaxed) {
                disk.verify(1, 50).unwrap();
            }
        });
        let view = wait_until("latencies in top", WAIT_TIMEOUT, busy_view);
        is_done.store(true, Relaxed);
        view.unwrap()
    });
    assert!(view.lines().all(|line| line.chars().count() <= 80), "{view}");
    assert_says(&view, &["USEFUL", "P99", "connected", "hba 0:0", "DROPS/s", "main", "2/2"]);
    assert_says(&daemon.ok("top -d 0.1"), &["far too long", "FLUSH_P99"]);
}

#[test]
fn top_outlives_the_daemon_and_gives_the_terminal_back() {
    for is_signalled in [false, true] {
        let mut daemon = start(RAM);
        let size = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).and_then(|()| tcsetwinsize(&master, size)).unwrap();
        let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
        let modes = || tcgetattr(&terminal).unwrap().local_modes;
        let (before, end) = (modes(), || terminal.try_clone().unwrap());
        let mut command = daemon.command(["top", "-d", "100ms"]);
        command.env("TERM", "xterm").stdin(end()).stdout(end());
        let mut top = Process::spawn(command).unwrap();

        let (shown, mut keyboard) = (Arc::new(Mutex::new(Vec::new())), File::from(master));
        let (written, mut screen) = (shown.clone(), keyboard.try_clone().unwrap());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                written.lock().unwrap().extend(&bytes[..count]);
            }
        });
        let await_text = |text: &str| {
            let is_shown = || String::from_utf8_lossy(&shown.lock().unwrap()).contains(text);
            wait_until(text, WAIT_TIMEOUT, || Ok(is_shown().then_some(()))).unwrap();
        };
        await_text("q quit");
        assert_ne!(modes(), before);
        daemon.kill().unwrap();
        await_text("out of date");
        daemon.restart().unwrap();
        await_text(&format!("pid {}", daemon.pid()));

        match is_signalled {
            true => top.signal(Signal::TERM).unwrap(),
            false => keyboard.write_all(b"q").unwrap(),
        }
        assert!(top.wait(WAIT_TIMEOUT).unwrap().success());
        await_text("\x1b[?1049l");
        assert_eq!(modes(), before);
    }
}

#[test]
fn every_line_of_a_json_log_is_an_object_even_the_last_complaint() {
    let mut daemon = stopped();
    daemon.configure(|command| _ = command.env("VHOST_TARGET_LOG_FORMAT", "json"));
    daemon.run(HOST).unwrap();
    drop(daemon.attach("vda.sock"));
    let second = daemon.refused("run --state-dir state");
    daemon.terminate().unwrap();

    let log = daemon.log() + &second;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for line in &lines {
        assert!(
            ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()),
            "{line}"
        );
    }
    let connected = lines.iter().find(|line| line["message"] == "VMM connected").unwrap();
    assert!(connected["device"].as_str().unwrap().starts_with(r#"a "b" \c"#));
    assert_eq!(lines.last().unwrap()["level"], "ERROR");
}

#[test]
fn doctor_gives_a_remedy_for_all_that_is_not_ok_and_fails_only_if_no_daemon_could_run() {
    let daemon = start(RAM);
    let report: Value =
        serde_json::from_str(&daemon.ok("doctor --json --state-dir state")).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| (check["level"] == "ok") == check["remedy"].is_null()));
    let io_uring = checks.iter().find(|check| check["check"] == "io_uring").unwrap();
    assert_eq!(io_uring["level"] == "ok", daemon.status()["cores"][0]["io_uring"]);
    let text = daemon.ok("doctor --state-dir state");
    assert_says(&text, &["open files", "CPU features", "NUMA", "IOMMU", "answers"]);

    let nothing = stopped();
    nothing.write("file", "");
    let output = nothing.try_cli(["doctor", "--state-dir", "file/state"]).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&String::from_utf8(output.stdout).unwrap(), &["fail state folder", "--state-dir"]);
}
