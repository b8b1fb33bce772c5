//! This build takes over from the released binary: from its running daemon, and from what it stored.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rig::blk::{Checker, Options};
use rig::remote::{NbdClient, NbdRequest, NbdServer};
use rig::{Cryptsetup, Daemon, Release, WAIT_TIMEOUT, require, wait_until};
use serde_json::Value;

use super::{pid, status, under_load};
use crate::{BINARY, connect};

/// The bytes of each disk that are written and checked.
const SPAN: usize = 256 << 10;

const LEVELS: [(&str, usize); 6] =
    [("linear", 2), ("raid0", 2), ("raid1", 2), ("raid5", 3), ("raid6", 4), ("raid10", 4)];

/// The bdevs that store their data and have a `blk` device of the same name.
const DISKS: [&str; 15] = [
    "file", "part", "plain", "luks", "remote", "replicas", "linear", "raid0", "raid1", "raid5",
    "raid6", "raid10", "thin", "thick", "faraway",
];

const TOPOLOGY: &str = "
    limit.shared = { iops = 100000 }
    bdev.ram = { kind = 'ram', size = '1M' }
    blk.ram = { bdev = 'ram', socket = 'ram.sock', limit = { group = 'shared' } }
    bdev.null = { kind = 'null', size = '1M' }
    bdev.file = { kind = 'file', path = 'file.raw', size = '1M' }
    bdev.whole = { kind = 'file', path = 'whole.raw', size = '2M' }
    bdev.part = { kind = 'split', base = 'whole', offset = '1M' }
    bdev.cipher = { kind = 'file', path = 'cipher.raw', size = '1M' }
    bdev.plain = { kind = 'crypt', base = 'cipher', key_file = 'key' }
    bdev.image = { kind = 'file', path = 'luks.raw' }
    bdev.luks = { kind = 'crypt', format = 'luks2', base = 'image', key_file = 'passphrase' }
    bdev.remote = { kind = 'nbd', uri = 'nbd+unix:///?socket=n0' }
    bdev.r0 = { kind = 'file', path = 'r0.raw', size = '16M' }
    bdev.r1 = { kind = 'nbd', uri = 'nbd+unix:///?socket=n1' }
    bdev.r2 = { kind = 'nbd', uri = 'nbd+unix:///?socket=n2' }
    bdev.replicas = { kind = 'raid', level = 'raid1', members = ['r0', 'r1', 'r2'], write_quorum = 2 }
    bdev.near = { kind = 'file', path = 'pool.raw', size = '16M' }
    pool.main = { base = 'near', cluster_size = '64K' }
    bdev.thin = { kind = 'lvol', pool = 'main', size = '1M' }
    bdev.thick = { kind = 'lvol', pool = 'main', size = '1M', thick = true }
    bdev.lun = { kind = 'lvol', pool = 'main', size = '1M' }
    bdev.far = { kind = 'nbd', uri = 'nbd+unix:///?socket=n3' }
    pool.far = { base = 'far', cluster_size = '64K' }
    bdev.faraway = { kind = 'lvol', pool = 'far', size = '1M' }
    bdev.exported = { kind = 'lvol', pool = 'main', size = '1M' }
    export.out = { bdev = 'exported', socket = 'out' }
    scsi.bus = { socket = 'bus.sock', luns = ['lun', 'null'] }
    metrics.page = { listen = 0 }
    switch.br0 = {}
    port.nic = { kind = 'vhost-user', switch = 'br0', socket = 'nic.sock' }
";

const VXLAN_PORT: u16 = 14790;
const ESP_PORT: u16 = 14510;

/// A daemon of the release with every kind of resource that needs no privilege, and data in each.
struct Host {
    daemon: Daemon,
    _servers: [NbdServer; 4],
    address: Ipv4Addr,
    /// The peer of a plain tunnel, through which frames enter the switch.
    sender: UdpSocket,
    /// The peer of the tunnel that is protected by ESP.
    receiver: UdpSocket,
}

impl Host {
    fn of_the_release() -> Option<Self> {
        let mut daemon = Daemon::new(require(Release::binary())?).unwrap();
        let tools = rig::program("nbdkit").and_then(|_| Cryptsetup::new(daemon.dir()));
        let cryptsetup = require(tools)?;
        fs::write(daemon.path("key"), rig::blk::pattern(1, 0..64)).unwrap();
        fs::write(daemon.path("passphrase"), "sesame").unwrap();
        let keyslot = format!("-d passphrase {}", Cryptsetup::PBKDF2);
        cryptsetup.format("luks.raw", 1 << 20, &keyslot).unwrap();
        let servers = ["n0", "n1", "n2", "n3"]
            .map(|name| NbdServer::nbdkit(&daemon.path(name), ["memory", "16M"]).unwrap());

        let [address, plain, protected] = loopback_addresses();
        let [out, back] = ["11", "22"].map(|byte| byte.repeat(20));
        let keys =
            format!("{address} {protected} 1000 0x{out}\n{protected} {address} 1001 0x{back}");
        fs::write(daemon.path("esp.keys"), keys).unwrap();
        let tunnel =
            format!("kind = 'vxlan', switch = 'br0', local = '{address}', udp_port = {VXLAN_PORT}");
        let esp = format!("key_file = 'esp.keys', esp_port = {ESP_PORT}");
        let mut topology = format!(
            "{TOPOLOGY}
             port.plain = {{ {tunnel}, vni = 1, peers = '{plain}' }}
             port.esp = {{ {tunnel}, vni = 2, peers = '{protected}', {esp} }}\n"
        );
        for (level, count) in LEVELS {
            let members: Vec<_> = (0..count).map(|nth| format!("{level}-{nth}")).collect();
            for name in &members {
                topology +=
                    &format!("bdev.{name} = {{ kind = 'pmem', path = '{name}', size = '16M' }}\n");
            }
            topology += &format!(
                "bdev.{level} = {{ kind = 'raid', level = '{level}', members = {members:?} }}\n"
            );
        }
        for disk in DISKS {
            topology += &format!("blk.{disk} = {{ bdev = '{disk}', socket = '{disk}.sock' }}\n");
        }
        let [sender, receiver] = [(plain, VXLAN_PORT), (protected, ESP_PORT)]
            .map(|address| UdpSocket::bind(address).unwrap());
        receiver.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        daemon.run(&topology).unwrap();
        let host = Self { daemon, _servers: servers, address, sender, receiver };
        host.fill();
        Some(host)
    }

    fn disk(&self, name: &str) -> Checker {
        let options = Options { span: SPAN, ..Options::default() };
        connect(&self.daemon, &format!("{name}.sock"), options)
    }

    fn cli(&self, line: &str) -> String {
        self.daemon.cli(line.split(' ')).unwrap()
    }

    fn export(&self) -> NbdClient {
        NbdClient::connect(&self.daemon.path("out")).unwrap()
    }

    /// Gives each disk its own data. `thin` gets a snapshot with a clone, and `old` stays as the
    /// snapshot is while `new` is written.
    fn fill(&self) {
        self.disk("thin").fill(100).unwrap();
        self.cli("lvol snapshot thin monday");
        for clone in ["old", "new"] {
            self.cli(&format!("lvol clone monday {clone}"));
            self.cli(&format!("create blk {clone} --bdev {clone} --socket {clone}.sock"));
        }
        self.disk("new").fill(101).unwrap();
        (0..).zip(DISKS).for_each(|(seed, name)| self.disk(name).fill(seed).unwrap());
        // This write is not flushed, so after a kill only the pool's journal says where it is.
        self.export().call(0, NbdRequest::Write(&[7; 4096])).unwrap();
    }

    fn check_data(&self) {
        for (seed, name) in (0..).zip(DISKS).chain([(100, "old"), (101, "new")]) {
            self.disk(name).check(seed).unwrap_or_else(|error| panic!("{name}: {error:#}"));
        }
        assert_eq!(self.export().call(0, NbdRequest::Read(4096)).unwrap(), [7; 4096]);
    }

    /// The sequence number with which the ESP tunnel sends its next frame.
    fn next_sequence_number(&self) -> u32 {
        let frame = [&[8, 0, 0, 0, 0, 0, 1, 0][..], &[0xff; 6], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5]];
        let datagram = [&frame.concat()[..], &[0; 46]].concat();
        self.sender.send_to(&datagram, (self.address, VXLAN_PORT)).unwrap();
        let mut packet = [0; 256];
        self.receiver.recv(&mut packet).unwrap();
        u32::from_be_bytes(*packet[4..].first_chunk().unwrap())
    }

    /// What must be the same under every build: the topology, the volumes and the LUNs.
    fn inventory(&self) -> (String, Vec<Value>, Vec<Value>) {
        let pick = |rows: &Value, members: &[&str]| -> Vec<Value> {
            let row =
                |row: &Value| members.iter().map(|key| row.get(key).unwrap().clone()).collect();
            rows.as_array().unwrap().iter().map(row).collect()
        };
        let volumes = serde_json::from_str(&self.cli("lvol list --json")).unwrap();
        let volumes = pick(&volumes, &["pool", "name", "uuid", "size", "parent"]);
        let luns = &status(&self.daemon)["scsi"]["bus"]["luns"];
        (self.cli("config"), volumes, pick(luns, &["bdev", "target", "lun", "serial", "wwn"]))
    }

    /// Waits until every resource runs and every array has all of its members in service.
    fn await_whole(&self) {
        let mut last = Value::Null;
        let whole = wait_until("every resource to run", WAIT_TIMEOUT, || {
            last = status(&self.daemon);
            let sections = last.as_object().unwrap().values().filter_map(Value::as_object);
            let mut resources = sections.flat_map(|section| section.values());
            let is_well = |it: &Value| {
                it.get("state").is_none_or(|state| state == "running")
                    && (it["kind"] != "raid" || it["health"] == "healthy")
            };
            Ok(resources.all(is_well).then_some(()))
        });
        assert!(whole.is_ok(), "{last:#}");
    }
}

/// Addresses that no other test has, in this process or in another.
fn loopback_addresses() -> [Ipv4Addr; 3] {
    static TAKEN: AtomicU8 = AtomicU8::new(0);
    let ([.., high, low], first) = (std::process::id().to_be_bytes(), TAKEN.fetch_add(3, Relaxed));
    [1, 2, 3].map(|nth| Ipv4Addr::new(127, high | 0x80, low, first + nth))
}

#[test]
fn the_release_hands_over_every_kind_of_resource_under_load() {
    let Some(host) = Host::of_the_release() else { return };
    let (inventory, sent) = (host.inventory(), host.next_sequence_number());
    let mut ram = host.disk("ram");
    ram.fill(9).unwrap();
    let upgrade = || {
        let before = pid(&host.daemon);
        host.daemon.cli(["upgrade", "--drain-timeout", "60s", "--binary", BINARY]).unwrap();
        assert_ne!(pid(&host.daemon), before);
    };
    let mut attached: Vec<_> = DISKS.map(|name| host.disk(name)).into();
    host.cli("create ram busy --size 1M");
    host.cli("lvol clone monday cloned");
    for name in ["busy", "cloned"] {
        host.cli(&format!("create blk {name} --bdev {name} --socket {name}.sock"));
    }
    // The second upgrade shows that what was taken over can be passed on.
    under_load(&host.daemon, &["busy", "cloned"], 2, |_| upgrade());
    ram.check(9).unwrap();
    (0..).zip(&mut attached).for_each(|(seed, disk)| disk.check(seed).unwrap());
    drop(attached);
    for line in ["blk busy", "bdev busy", "blk cloned"] {
        host.cli(&format!("delete {line} --force"));
    }
    host.cli("lvol delete cloned");

    host.await_whole();
    host.check_data();
    assert_eq!(host.inventory(), inventory);
    assert!(host.next_sequence_number() > sent);
    assert!(!host.daemon.log().contains("ERROR"), "{}", host.daemon.log());
}

fn opens_whole_after(end: impl FnOnce(&mut Daemon), restart: impl FnOnce(&mut Daemon)) {
    let Some(mut host) = Host::of_the_release() else { return };
    let (inventory, sent) = (host.inventory(), host.next_sequence_number());
    end(&mut host.daemon);
    host.daemon.set_binary(BINARY).unwrap();
    restart(&mut host.daemon);
    host.await_whole();
    host.check_data();
    assert_eq!(host.inventory(), inventory);
    assert!(host.next_sequence_number() > sent, "a sequence number was used twice");
    assert!(!host.daemon.log().contains("ERROR"), "{}", host.daemon.log());
}

#[test]
fn what_the_release_stored_opens_whole_after_kill_9() {
    opens_whole_after(|daemon| daemon.kill().unwrap(), |daemon| daemon.restart().unwrap());
}

#[test]
fn what_the_release_stored_opens_whole_after_a_clean_stop() {
    let stop = |daemon: &mut Daemon| assert!(daemon.terminate().unwrap().success());
    opens_whole_after(stop, |daemon| daemon.run_without_file().unwrap());
}
