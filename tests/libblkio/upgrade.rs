//! `upgrade` under load. libblkio cannot reconnect, so it would notice any help that was needed.

mod hung;
mod release;
mod stacks;

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use rig::blk::Options;
use rig::impostor::{HELLO, impostor};
use rig::remote::{NbdServer, make_certificates};
use rig::{Cryptsetup, Daemon, WAIT_TIMEOUT, require, wait_until};
use serde_json::Value;

use crate::{BINARY, SOCKET, connect, one_disk, ram};

const DISKS: [&str; 4] = ["ram", "file", "secret", "volume"];

/// Stacks that overlap with their successors, and one that must stop.
fn stacks(dir: &Path) -> Daemon {
    let mut daemon = Daemon::new(BINARY).unwrap();
    fs::write(daemon.path("key"), rig::blk::pattern(1, 0..64)).unwrap();
    let mut topology = format!(
        "bdev.ram = {{ kind = 'ram', size = '3M' }}
         bdev.file = {{ kind = 'file', path = '{}', size = '1M', direct = true }}
         bdev.plain = {{ kind = 'ram', size = '1M' }}
         bdev.secret = {{ kind = 'crypt', base = 'plain', key_file = 'key' }}
         bdev.array = {{ kind = 'raid', level = 'raid5', members = ['p0', 'p1', 'p2'] }}
         bdev.cipher = {{ kind = 'crypt', base = 'array', key_file = 'key' }}
         pool.main = {{ base = 'cipher', cluster_size = '64K' }}
         bdev.volume = {{ kind = 'lvol', pool = 'main', size = '1M' }}\n",
        dir.join("disk.raw").display()
    );
    for member in ["p0", "p1", "p2"] {
        topology +=
            &format!("bdev.{member} = {{ kind = 'pmem', path = '{member}', size = '32M' }}\n");
    }
    for disk in DISKS {
        topology += &format!("blk.{disk} = {{ bdev = '{disk}', socket = '{disk}.sock' }}\n");
    }
    daemon.run(&topology).unwrap();
    daemon
}

/// Does each step while every disk is being verified, and lets each get on between them.
fn under_load(daemon: &Daemon, disks: &[&str], steps: usize, mut step: impl FnMut(usize)) {
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = &AtomicBool::new(false);
    let rounds: Vec<_> = disks.iter().map(|_| AtomicUsize::new(0)).collect();
    std::thread::scope(|scope| {
        for (name, rounds) in disks.iter().zip(&rounds) {
            let options = Options { queues: 2, depth: 8, span: 1 << 19, ..Options::default() };
            scope.spawn(move || {
                let _ending = Ending(is_over);
                let mut disk = connect(daemon, &format!("{name}.sock"), options);
                while !is_over.load(SeqCst) {
                    disk.verify(rounds.fetch_add(1, SeqCst) as u64, 100).unwrap();
                }
            });
        }
        let _ending = Ending(is_over);
        for nth in 0..=steps {
            let before: Vec<_> = rounds.iter().map(|rounds| rounds.load(SeqCst)).collect();
            let have_gone_on =
                || rounds.iter().zip(&before).all(|(now, then)| now.load(SeqCst) > *then);
            let waited = || Ok((is_over.load(SeqCst) || have_gone_on()).then_some(()));
            wait_until("every disk to go on", WAIT_TIMEOUT, waited).unwrap();
            (nth < steps).then(|| step(nth));
        }
    });
}

fn status(daemon: &Daemon) -> Value {
    serde_json::from_str(&daemon.cli(["status", "--json"]).unwrap()).unwrap()
}

fn pid(daemon: &Daemon) -> u64 {
    status(daemon)["pid"].as_u64().unwrap()
}

fn await_end(pid: u64) {
    let has_ended = || {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
        Ok(stat.map_or(true, |stat| stat.contains(") Z ")).then_some(()))
    };
    wait_until("the process to end", WAIT_TIMEOUT, has_ended).unwrap();
}

#[test]
fn every_kind_of_stack_is_handed_over_under_load_even_with_its_files_gone() {
    let Some(dir) = require(rig::disk_dir()) else { return };
    let daemon = stacks(dir.path());
    let config = daemon.cli(["config"]).unwrap();
    fs::remove_file(daemon.path("key")).unwrap();
    fs::remove_file(dir.path().join("disk.raw")).unwrap();
    under_load(&daemon, &DISKS, 4, |_| {
        let before = pid(&daemon);
        let said = daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
        assert!(pid(&daemon) != before && said.contains(&pid(&daemon).to_string()), "{said}");
    });
    assert_eq!(daemon.cli(["config"]).unwrap(), config);
    assert!(!daemon.log().contains("ERROR"), "{}", daemon.log());
}

#[test]
fn what_was_stored_before_an_upgrade_is_there_after_it_and_stays_locked() {
    let Some(dir) = require(rig::disk_dir()) else { return };
    let daemon = stacks(dir.path());
    let disks = || DISKS.map(|name| connect(&daemon, &format!("{name}.sock"), Options::default()));
    disks().iter_mut().for_each(|disk| disk.fill(7).unwrap());
    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    disks().iter_mut().for_each(|disk| disk.check(7).unwrap());

    let refusal = daemon.try_cli(["set", "ram", "ram", "--size", "8M"]).unwrap();
    assert!(!refusal.status.success(), "the RAM disk is known to hold data");
    let rival = Daemon::start(
        BINARY,
        &one_disk(&format!("kind = 'file', path = '{}'", daemon.path("p0").display())),
    );
    assert!(rival.err().unwrap().to_string().contains("is in use"));
}

#[test]
fn remote_disks_an_export_and_luks2_go_on_through_upgrades_even_with_a_replica_lost() {
    let mut daemon = Daemon::new(BINARY).unwrap();
    let tools = rig::program("nbdkit").and_then(|_| Cryptsetup::new(daemon.dir()));
    let Some(cryptsetup) = require(tools) else { return };
    fs::write(daemon.path("key"), "sesame").unwrap();
    cryptsetup.format("luks.raw", 1 << 20, &format!("-d key {}", Cryptsetup::PBKDF2)).unwrap();
    let [_far, _r1, mut r2] = ["far", "r1", "r2"]
        .map(|name| NbdServer::nbdkit(&daemon.path(name), ["memory", "2M"]).unwrap());
    let mut topology = String::from(
        "bdev.remote = { kind = 'nbd', uri = 'nbd+unix:///?socket=far' }
         bdev.r0 = { kind = 'file', path = 'r0', size = '2M' }
         bdev.r1 = { kind = 'nbd', uri = 'nbd+unix:///?socket=r1' }
         bdev.r2 = { kind = 'nbd', uri = 'nbd+unix:///?socket=r2', timeout = '1s' }
         bdev.mirror = { kind = 'raid', level = 'raid1', members = ['r0', 'r1', 'r2'], write_quorum = 2 }
         bdev.image = { kind = 'file', path = 'luks.raw' }
         bdev.luks = { kind = 'crypt', format = 'luks2', base = 'image', key_file = 'key' }
         bdev.ram = { kind = 'ram', size = '1M' }
         export.out = { bdev = 'ram', socket = 'out' }
         metrics.page = { listen = 0 }\n",
    );
    for disk in ["remote", "mirror", "luks"] {
        topology += &format!("blk.{disk} = {{ bdev = '{disk}', socket = '{disk}.sock' }}\n");
    }
    daemon.run(&topology).unwrap();
    fs::remove_file(daemon.path("key")).unwrap();
    let uri = format!("kind = 'nbd', uri = 'nbd+unix:///?socket={}'", daemon.path("out").display());
    let client = Daemon::start(BINARY, &one_disk(&uri)).unwrap();
    let await_status = |pointer, wanted: Value| {
        let is_so = || Ok((status(&daemon).pointer(pointer) == Some(&wanted)).then_some(()));
        wait_until(pointer, WAIT_TIMEOUT, is_so).unwrap();
    };

    let exported = client.path(SOCKET).with_extension("");
    under_load(&daemon, &["remote", "mirror", "luks", exported.to_str().unwrap()], 3, |nth| {
        if nth == 2 {
            r2.set_frozen(true).unwrap();
            await_status("/bdev/r2/reachable", false.into());
        }
        eprintln!("{}", daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap());
    });
    assert!(daemon.log().contains("bdev.r2: out of touch with its server: it has yet to connect"));
    r2.set_frozen(false).unwrap();
    await_status("/bdev/mirror/health", "healthy".into());
    assert!(status(&daemon)["metrics"]["page"]["url"].is_string());
}

#[test]
fn nothing_is_closed_that_could_not_be_opened_again() {
    let mut daemon = Daemon::new(BINARY).unwrap();
    let Some(()) = require(make_certificates(&daemon.path("pki"))) else { return };
    let topology = "bdev.ram = { kind = 'ram', size = '1M' }
                    export.out = { bdev = 'ram', socket = 'out', tls_certificates = 'pki' }";
    daemon.run(topology).unwrap();
    fs::remove_file(daemon.path("pki/server-key.pem")).unwrap();
    let said = format!("{:#}", daemon.cli(["upgrade"]).unwrap_err());
    assert!(said.contains("export.out.tls_certificates") && said.contains("not exist"), "{said}");
    assert_eq!(status(&daemon)["export"]["out"]["state"], "running");
}

#[test]
fn a_lun_whose_file_is_back_returns_with_an_upgrade() {
    let topology = "bdev.late = { kind = 'file', path = 'late.raw' }
                    scsi.bus = { socket = 'bus.sock', luns = [{ bdev = 'late' }] }";
    let mut daemon = Daemon::new(BINARY).unwrap();
    fs::write(daemon.path("late.raw"), vec![0; 1 << 20]).unwrap();
    daemon.run(topology).unwrap();
    let whole = status(&daemon)["scsi"].clone();
    daemon.kill().unwrap();
    fs::rename(daemon.path("late.raw"), daemon.path("away")).unwrap();
    daemon.run_without_file().unwrap();
    assert_ne!(status(&daemon)["scsi"], whole);

    fs::rename(daemon.path("away"), daemon.path("late.raw")).unwrap();
    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    assert_eq!(status(&daemon)["scsi"], whole);
}

#[test]
fn the_old_daemon_goes_on_at_whichever_step_the_new_one_fails() {
    let cases: [(&[&str], &str); 5] = [
        (&[], "ended early (exit status: 3)"),
        (&[r#"{"hello":{"version":"9","protocols":[1]}}"#], "cannot take over from this version"),
        (&[HELLO, r#"{"failed":"no room"}"#], "has failed: no room"),
        (&[HELLO, r#""prepared""#, r#"{"failed":"too late"}"#], "has failed: too late"),
        (&[HELLO, r#""prepared""#], "ended early"),
    ];
    let Some(dir) = require(rig::disk_dir()) else { return };
    let daemon = stacks(dir.path());
    let refusal = |binary: &Path| {
        let args = ["upgrade", "--drain-timeout", "60s", "--binary", binary.to_str().unwrap()];
        let output = daemon.try_cli(args).unwrap();
        assert_eq!((output.status.code(), pid(&daemon)), (Some(1), daemon.pid().into()));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal(&daemon.path("absent")).contains("cannot start"));
    fs::remove_file(daemon.path("key")).unwrap();
    under_load(&daemon, &DISKS, cases.len() + 1, |nth| match cases.get(nth) {
        Some((answers, cause)) => {
            let said = refusal(&impostor(&daemon, answers));
            assert!(said.contains(cause), "{said}");
        }
        None => drop(daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap()),
    });
}

#[test]
fn the_first_process_id_still_stops_the_daemon_and_kills_it() {
    let mut daemon = Daemon::start(BINARY, &one_disk(&ram())).unwrap();
    for is_orderly in [false, true] {
        (0..2).for_each(|_| drop(daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap()));
        let last = pid(&daemon);
        if is_orderly {
            assert!(daemon.terminate().unwrap().success());
            assert!(!daemon.path(SOCKET).exists() && !daemon.control_socket().exists());
        } else {
            daemon.kill().unwrap();
            daemon.restart().unwrap();
        }
        await_end(last);
    }
}

#[test]
fn a_service_manager_hears_who_serves_and_no_process_stands_by() {
    let mut daemon = Daemon::new(BINARY).unwrap();
    let path = daemon.path("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let hear = || {
        let mut message = [0; 64];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).trim_end().to_owned()
    };
    daemon.configure(move |command| _ = command.env("NOTIFY_SOCKET", &path));
    daemon.run(&one_disk(&ram())).unwrap();
    assert_eq!(hear(), "READY=1");

    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    let new = pid(&daemon);
    let (mut heard, old) = ([hear(), hear()], daemon.process().wait(WAIT_TIMEOUT));
    let mut kill = std::process::Command::new("sh");
    kill.args(["-c", &format!("kill {new}")]).status().unwrap();
    heard.sort();
    assert_eq!(heard, [format!("MAINPID={new}"), "READY=1".into()]);
    assert!(old.unwrap().success());
    assert_eq!(hear(), "STOPPING=1");
    await_end(new);
}
