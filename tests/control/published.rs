//! What others' tools are given: the JSON Schema, the example topologies and libvirt's XML.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rig::blk::{Checker, Options};
use rig::net::Namespace;
use rig::{Daemon, Process, WAIT_TIMEOUT};

use crate::{Operator, assert_says, start, stopped};

/// Debian's own Python, which is the one that has its `python3-jsonschema`.
fn python() -> Result<Command> {
    let mut probe = Command::new("/usr/bin/python3");
    probe.args(["-c", "import jsonschema, tomllib"]);
    Process::stdout_of(probe, WAIT_TIMEOUT).map(|_| Command::new("/usr/bin/python3"))
}

/// The validator's verdict on each file.
fn validate(mut python: Command, daemon: &Daemon, files: &[PathBuf]) -> Vec<String> {
    daemon.write("schema.json", daemon.ok("schema"));
    python.args(["-c", include_str!("validate.py")]).arg(daemon.path("schema.json")).args(files);
    let verdicts = Process::stdout_of(python, WAIT_TIMEOUT).unwrap();
    assert_eq!(verdicts.lines().count(), files.len());
    verdicts.lines().map(str::to_owned).collect()
}

fn examples() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|e| e == "toml")).collect();
    assert!(files.len() >= 4);
    files
}

/// A copy of an example in a folder of its own, with the keys that its comments say to make.
fn prepared(example: &Path) -> Daemon {
    let (daemon, text) = (stopped(), fs::read_to_string(example).unwrap());
    daemon.write("example.toml", &text);
    for recipe in text.lines().filter_map(|line| line.split_once("head -c ")) {
        let (length, file) = recipe.1.trim_end_matches(')').split_once(" /dev/urandom >").unwrap();
        let key: Vec<u8> = (0..length.parse().unwrap()).collect();
        daemon.write(file, key);
        fs::set_permissions(daemon.path(file), fs::Permissions::from_mode(0o600)).unwrap();
    }
    daemon
}

#[test]
fn every_example_passes_the_schema() {
    let Some(python) = rig::require(python()) else { return };
    for (example, verdict) in examples().iter().zip(validate(python, &stopped(), &examples())) {
        assert_eq!(verdict, "ok", "{example:?}");
    }
}

/// A network namespace stands in for the host that an example describes.
fn host(script: &str) -> Option<Namespace> {
    let host = rig::require(rig::program("ip").and_then(|_| Namespace::new()))?;
    host.run(&format!("ip link set lo up\n{script}")).unwrap();
    Some(host)
}

/// Checks and runs the example `name`, and uses each of its disks.
fn serve(name: &str, host: &Namespace) -> Daemon {
    let example = examples().into_iter().find(|path| path.ends_with(name)).unwrap();
    let mut daemon = prepared(&example);
    daemon.configure(host.entrance());
    assert_says(&daemon.ok("check example.toml"), &[": ok, "]);
    daemon.run(&fs::read_to_string(example).unwrap()).unwrap();
    for disk in daemon.status()["blk"].as_object().unwrap().values() {
        let socket = Path::new(disk["socket"].as_str().unwrap());
        let options = Options { span: 1 << 20, ..Options::default() };
        Checker::connect(socket, options).unwrap().verify(1, 20).unwrap();
    }
    daemon
}

#[test]
fn each_example_for_one_host_serves() {
    let Some(host) = host("ip link add eth1 type veth peer wire") else { return };
    for name in ["first-vm.toml", "cloud-host.toml", "encrypted-array.toml", "service-chain.toml"] {
        assert!(serve(name, &host).terminate().unwrap().success(), "{name}");
    }
}

const BASE: &str = "bdev.a = { kind = 'ram', size = '1M' }\nswitch.s = {}\n";

const GOOD: &[&str] = &[
    "version = 1\npoll = 'BUSY'",
    "bdev.b = { kind = 'Null', size = '1.5 GiB', block_size = '4k' }",
    "bdev.'b c' = { kind = 'file', path = 'b', size = 4096, direct = 'no' }",
    "blk.b = { bdev = 'a', socket = 'b', queues = '4', socket_mode = 660, limit = 'iops=5' }",
    "blk.b = { bdev = 'a', socket = 'b', limit = { bps = '1M', burst = '1s' }, serial = 'x y' }",
    "scsi.b = { socket = 'b', luns = [{ bdev = 'a', lun = 5, read_only = true }] }",
    "port.b = { kind = 'vhost-user', switch = 's', socket = 'b', trunk = [10, '100-199'] }",
    "port.b = { kind = 'vhost-user', switch = 's', socket = 'b', macs = '02:00:00:00:00:01' }",
    "metrics.b = { listen = '[::1]:9464' }",
    "bdev.b = { kind = 'nbd', uri = 'NBD+unix:///?socket=b', timeout = '1.5s' }",
];

const BAD: &[&str] = &[
    "version = 2",
    "poll = 'fast'",
    "cores = [-1]",
    "disk.b = {}",
    "bdev.b = { size = '1M' }",
    "bdev.b = { kind = 'rma', size = '1M' }",
    "bdev.b = { kind = 'ram' }",
    "bdev.b = { kind = 'ram', size = 'big' }",
    "bdev.b = { kind = 'ram', size = '1M', path = 'b' }",
    "bdev.b = { kind = 'ram', size = '1M', block_size = 1024 }",
    "bdev.' b' = { kind = 'ram', size = '1M' }",
    "bdev.b = { kind = 'raid', level = 5, members = ['a'] }",
    "blk.b = { bdev = 'a' }",
    "blk.b = { bdev = 'a', socket = 'b', queues = 0 }",
    "blk.b = { bdev = 'a', socket = 'b', read_only = 'maybe' }",
    "blk.b = { bdev = 'a', socket = 'b', serial = 'more than twenty characters' }",
    "blk.b = { bdev = 'a', socket = 'b', limit = { iop = 5 } }",
    "blk.b = { bdev = 'a', socket = 'b', interrupt_interval = '50' }",
    "scsi.b = { socket = 'b', luns = [{ bdev = 'a', lun = 16384 }] }",
    "port.b = { kind = 'vhost-user', switch = 's', socket = 'b', vlan = 4095 }",
    "port.b = { kind = 'vhost-user', switch = 's', socket = 'b', macs = ['02:00'] }",
    "metrics.b = { listen = 'example' }",
    "bdev.b = { kind = 'nbd', uri = 'http://127.0.0.1/b' }",
];

#[test]
fn the_schema_and_check_agree_on_odd_spellings_and_on_mistakes() {
    let Some(python) = rig::require(python()) else { return };
    let json =
        r#"{ "$schema": "schema.json", "cores": null, "switch": { "s": { "ageing": null } } }"#;
    let mut cases = vec![("t.json".to_owned(), json.to_owned(), true)];
    for (lines, is_good) in [(GOOD, true), (BAD, false)] {
        for line in lines {
            cases.push((format!("{}.toml", cases.len()), format!("{BASE}{line}"), is_good));
        }
    }
    let daemon = stopped();
    cases.iter().for_each(|(name, text, _)| daemon.write(name, text));
    let files: Vec<_> = cases.iter().map(|(name, ..)| daemon.path(name)).collect();
    for ((name, text, is_good), verdict) in cases.iter().zip(validate(python, &daemon, &files)) {
        let checked = daemon.try_cli(["check", name]).unwrap();
        let verdicts = (checked.status.success(), verdict == "ok");
        assert_eq!(verdicts, (*is_good, *is_good), "{text}\n{verdict}\n{checked:?}");
    }
}

/// `check` would want the card.
#[test]
fn the_schema_knows_vfs_and_both_uses_of_a_vf_port() {
    let Some(python) = rig::require(python()) else { return };
    let manual = include_str!("../../docs/sriov.md");
    let example = manual.split_once("```toml").unwrap().1.split_once("```").unwrap().0;
    let texts =
        [example, &example.replace("vlan = 7", "vlan = 4095"), &example.replace("pf =", "fp =")];
    let daemon = stopped();
    let files = ["0.toml", "1.toml", "2.toml"];
    files.iter().zip(texts).for_each(|(name, text)| daemon.write(name, text));
    let verdicts = validate(python, &daemon, &files.map(|name| daemon.path(name)));
    assert!(verdicts.iter().map(|it| it == "ok").eq([true, false, false]), "{verdicts:?}");
}

#[test]
fn libvirt_accepts_the_xml_of_every_kind_of_device_whatever_its_name() {
    let Some(validator) = rig::require(rig::program("virt-xml-validate")) else { return };
    let awkward = r#"it's "a", <b> & --c"#;
    let nic = "kind = 'vhost-user', switch = 's'";
    let devices = [
        ("blk", "bdev = 'b'".to_owned()),
        ("blk", "bdev = 'b', queues = 4, serial = \"a'<\"".to_owned()),
        ("scsi", "luns = ['b']".to_owned()),
        ("scsi", "luns = ['b'], queues = 2, mode = 'client'".to_owned()),
        ("port", nic.to_owned()),
        ("port", format!("{nic}, queues = 2, mtu = 9000, mode = 'client'")),
    ];
    let mut topology =
        "bdev.b = { kind = 'file', path = 'b', read_only = true }\nswitch.s = {}\n".to_owned();
    for (n, (section, keys)) in devices.iter().enumerate() {
        let name = format!("{awkward}{n}");
        topology += &format!("{section}.{name:?} = {{ socket = {name:?}, {keys} }}\n");
    }
    let mut daemon = stopped();
    daemon.write("b", [0; 4096]);
    daemon.run(&topology).unwrap();

    let output_of = |program: &Path, args: &[&str], file: &str| {
        let mut command = Command::new(program);
        command.args(args).arg(daemon.path(file));
        Process::stdout_of(command, WAIT_TIMEOUT)
    };
    for (n, (section, _)) in devices.iter().enumerate() {
        let name = format!("{awkward}{n}");
        let printed = daemon.cli(["vmm-args", &name, "--format", "libvirt"]).unwrap();
        // The comment at its start has what the domain needs besides.
        let memory = printed.split_once("needs:").unwrap().1.split_once("-->").unwrap().0;
        let (inside, after) = if *section == "scsi" { ("", &*printed) } else { (&*printed, "") };
        let domain = format!(
            "<domain type='kvm'><name>vm</name><memory>1048576</memory>{memory}\
             <os><type>hvm</type></os><devices>{inside}</devices>{after}</domain>"
        );
        daemon.write("domain.xml", &domain);
        output_of(&validator, &[], "domain.xml").unwrap_or_else(|error| panic!("{error}{domain}"));

        let xpath = ["--xpath", "string(//@path | //@value[starts-with(., 'socket,')])"];
        let read = output_of(&rig::program("xmllint").unwrap(), &xpath, "domain.xml").unwrap();
        let socket = daemon.path(&name).display().to_string();
        assert_says(&read, &[&if *section == "scsi" { socket.replace(',', ",,") } else { socket }]);
    }
    daemon.write("bad.xml", "<domain type='kvm'><name>vm</name><disc/></domain>");
    assert!(output_of(&validator, &[], "bad.xml").is_err());
}

#[test]
fn a_disk_name_that_libvirt_would_refuse_is_a_usage_error() {
    let output = start(crate::RAM).try_cli(["vmm-args", "vda", "--target", "a'b"]).unwrap();
    assert_eq!(output.status.code(), Some(2));
}
