//! The simulated host: a daemon with every kind of storage, its servers, and a client of each disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rig::remote::NbdServer;
use rig::{Daemon, SmallFilesystem, WAIT_TIMEOUT, wait_until};

use super::Guard;
use super::disk::{BLOCKS, Disk, Io, Model, Service};
use crate::{BINARY, Operator};

/// `{small}` is a filesystem that fills up.
const STORAGE: &str = "
bdev.raw = { kind = 'file', path = '{small}raw', size = '2M' }

bdev.store = { kind = 'file', path = '{small}store', size = '16M' }
pool.thin = { base = 'store', cluster_size = '64K' }
bdev.first = { kind = 'lvol', pool = 'thin', size = '2M' }
bdev.second = { kind = 'lvol', pool = 'thin', size = '2M' }

bdev.m0 = { kind = 'file', path = 'm0', size = '16M' }
bdev.m1 = { kind = 'file', path = 'm1', size = '16M' }
bdev.mirror = { kind = 'raid', level = 'raid1', members = ['m0', 'm1'] }

bdev.p0 = { kind = 'file', path = 'p0', size = '8M' }
bdev.p1 = { kind = 'file', path = 'p1', size = '8M' }
bdev.p2 = { kind = 'file', path = 'p2', size = '8M' }
bdev.parity = { kind = 'raid', level = 'raid5', members = ['p0', 'p1', 'p2'] }
bdev.cipher = { kind = 'crypt', base = 'parity', key_file = 'key' }
pool.vault = { base = 'cipher', cluster_size = '64K' }
bdev.secret = { kind = 'lvol', pool = 'vault', size = '2M' }

bdev.local = { kind = 'file', path = 'local', size = '8M' }
bdev.x = { kind = 'nbd', uri = 'nbd+unix:///?socket=x.sock' }
bdev.y = { kind = 'nbd', uri = 'nbd+unix:///?socket=y.sock' }
bdev.replicas = { kind = 'raid', level = 'raid1', members = ['local', 'x', 'y'], write_quorum = 2 }
pool.far = { base = 'replicas', cluster_size = '64K' }
bdev.replicated = { kind = 'lvol', pool = 'far', size = '2M' }

bdev.remote = { kind = 'nbd', uri = 'nbd+unix:///?socket=z.sock' }
";

const DISKS: [&str; 7] = ["raw", "first", "second", "mirror", "secret", "replicated", "remote"];
pub(super) const SERVERS: [&str; 3] = ["x", "y", "z"];
const ARRAYS: [&str; 3] = ["mirror", "parity", "replicas"];

pub(super) struct Host {
    pub(super) daemon: Daemon,
    pub(super) small: SmallFilesystem,
    pub(super) servers: BTreeMap<&'static str, NbdServer>,
    pub(super) disks: Vec<Disk>,
    /// The disks that owe less than full service just now.
    pub(super) troubled: BTreeMap<&'static str, Service>,
    /// Each volume's snapshot, if it has one.
    pub(super) snapshots: BTreeMap<&'static str, Model>,
    pub(super) topology: String,
    pub(super) without: Option<Guard>,
    pub(super) rng: fastrand::Rng,
    pub(super) steps: u32,
    /// What has happened, besides I/O.
    pub(super) history: Vec<String>,
}

impl Host {
    pub(super) fn new(seed: u64, without: Option<Guard>) -> Result<Self> {
        let (daemon, small) = (Daemon::new(BINARY)?, SmallFilesystem::new(24 << 20)?);
        let on_error = if without == Some(Guard::Holding) { "fail" } else { "wait" };
        let export = |it| {
            format!(
                "export.{it} = {{ bdev = '{it}', socket = '{it}.nbd', on_error = '{on_error}' }}\n"
            )
        };
        let topology = STORAGE.replace("{small}", small.path("").to_str().unwrap())
            + &DISKS.map(export).concat();
        daemon.write("key", Vec::from_iter(0..64));
        daemon.write("wrong-key", Vec::from_iter(1..65));
        let mut host = Self {
            disks: DISKS.map(|name| Disk::new(name, daemon.path(format!("{name}.nbd")))).into(),
            servers: BTreeMap::new(),
            troubled: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            rng: fastrand::Rng::with_seed(seed),
            steps: 0,
            history: Vec::new(),
            daemon,
            small,
            topology,
            without,
        };
        for name in SERVERS {
            fs::File::create(host.daemon.path(name))?.set_len(8 << 20)?;
            host.start_server(name)?;
        }
        host.daemon.run(&host.topology)?;
        host.recover()?;
        Ok(host)
    }

    /// Only `z` has a cache, which it loses when it is killed.
    pub(super) fn start_server(&mut self, name: &'static str) -> Result<()> {
        let cached = ["--filter=cache", "file", name, "cache=writeback"];
        let args = if name == "z" { &cached[..] } else { &cached[1..3] };
        let server = NbdServer::nbdkit(&self.daemon.path(format!("{name}.sock")), args)?;
        self.servers.insert(name, server);
        Ok(())
    }

    /// The path of a `file` bdev.
    pub(super) fn path(&self, bdev: &str) -> PathBuf {
        if matches!(bdev, "raw" | "store") { self.small.path(bdev) } else { self.daemon.path(bdev) }
    }

    pub(super) fn note(&mut self, event: impl ToString) {
        self.steps += 1;
        self.history.push(event.to_string());
    }

    pub(super) fn command(&mut self, line: &str) -> Result<()> {
        self.note(line);
        self.daemon.cli(line.split(' ')).map(drop)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub(super) fn disk(&mut self, name: &str) -> &mut Disk {
        self.disks.iter_mut().find(|disk| disk.name == name).unwrap()
    }

    pub(super) fn trouble(&mut self, disks: &[&'static str], service: Service) {
        self.troubled.extend(disks.iter().map(|&disk| (disk, service)));
    }

    fn service(&self, disk: &str) -> Service {
        self.troubled.get(disk).copied().unwrap_or(Service::Full)
    }

    /// Some dozens of requests, to any disks.
    pub(super) fn work(&mut self) -> Result<()> {
        for _ in 0..self.rng.u32(30..90) {
            let name = self.pick(&DISKS);
            let most = self.pick(&[1, 4, 48]);
            let count = self.rng.usize(1..=most);
            let first = self.rng.usize(..=BLOCKS - count);
            self.steps += 1;
            let io = match self.rng.u8(..20) {
                0..8 => Io::Read { first, count },
                8..16 => Io::Write { first, count, word: self.steps },
                16 => Io::Zero { first, count },
                17 => Io::Trim { first, count },
                _ => Io::Flush,
            };
            let service = self.service(name);
            self.disk(name).run(io, service)?;
        }
        Ok(())
    }

    /// Writes to a disk and flushes, so that a copy from before is out of date.
    pub(super) fn advance(&mut self, name: &str) -> Result<()> {
        self.steps += 2;
        let (write, service) =
            (Io::Write { first: 0, count: 1, word: self.steps }, self.service(name));
        [write, Io::Flush].into_iter().try_for_each(|io| self.disk(name).run(io, service))
    }

    /// Reads all of each disk, and gives those that may refuse the time to answer.
    pub(super) fn read_all(&mut self) -> Result<()> {
        for name in DISKS {
            let service = self.service(name);
            self.disk(name).read_all(service)?;
            if service == Service::Refused {
                std::thread::sleep(Duration::from_millis(50));
                self.disk(name).settle(service)?;
            }
        }
        Ok(())
    }

    pub(super) fn hang_up(&mut self) {
        self.disks.iter_mut().for_each(Disk::leave);
    }

    /// Waits, with no command but `status`, until all is served again, and reads all of it.
    pub(super) fn recover(&mut self) -> Result<()> {
        let is_whole = || {
            let status = self.daemon.status();
            let is_served = DISKS.iter().all(|name| status["export"][name]["state"] == "running");
            let is_healthy = ARRAYS.iter().all(|name| status["bdev"][name]["health"] == "healthy");
            Ok((is_served && is_healthy).then_some(()))
        };
        wait_until("everything to be served again", WAIT_TIMEOUT, is_whole)
            .with_context(|| self.daemon.ok("status"))?;
        self.troubled.clear();
        self.read_all()
    }

    /// Ends the daemon by SIGTERM or SIGKILL.
    pub(super) fn stop(&mut self) -> Result<()> {
        // A server's lost cache and a killed daemon's lost copy of it are a power failure.
        let may_kill = self.servers.contains_key("z") || !self.disk("remote").is_dirty;
        if may_kill && self.rng.bool() {
            self.note("kill -9");
            self.daemon.kill()?;
        } else {
            self.note("SIGTERM");
            let status = self.daemon.terminate()?;
            let may_fail = self.troubled.values().any(|&service| service == Service::Refused);
            ensure!(status.success() || may_fail, "the daemon has ended with {status}");
        }
        self.hang_up();
        Ok(())
    }

    pub(super) fn start(&mut self) -> Result<()> {
        let forgotten = match self.without {
            Some(Guard::Age) => &["lease-"][..],
            Some(Guard::Identity) => &["pins.json", "topology.json"],
            _ => &[],
        };
        for entry in fs::read_dir(self.daemon.state_dir())?.flatten() {
            if forgotten.iter().any(|it| entry.file_name().to_string_lossy().starts_with(it)) {
                fs::remove_file(entry.path())?;
            }
        }
        let has_file = self.rng.bool() || self.without == Some(Guard::Identity);
        self.note(if has_file { "run FILE" } else { "run" });
        if has_file { self.daemon.restart() } else { self.daemon.run_without_file() }?;
        if self.servers.contains_key("z") {
            // What the last daemon wrote is now known to the server alone.
            self.disk("remote").run(Io::Flush, Service::Full)?;
        }
        Ok(())
    }
}
