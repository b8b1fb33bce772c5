//! Takes the part of a daemon that speaks version 1 of the upgrade protocol, as `docs/formats.md`
//! specifies it. Every later binary must take over from that, so the golden files never change.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::sync::Arc;

use rig::Process;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals};
use rustix::process::Signal;
use serde_json::json;
use vhost::VhostBackend;
use vhost::vhost_user::Frontend;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::*;
use crate::target::{DISK_SIZE, Seen, Target, ram};
use crate::vmm::*;

const CHUNK: u64 = 2 << 20;
const SOCKETS: [&str; 3] = ["control.sock", "disk", "other"];

const SESSIONS: &str = include_str!("sessions-v1.txt");

fn sessions(text: &str) -> Vec<u8> {
    let lines = text.lines();
    let words = lines.flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    words.flat_map(|word| u32::from_str_radix(word, 16).unwrap().to_ne_bytes()).collect()
}

/// The VMM that [`SESSIONS`] describes, and its in-flight log.
fn guest(target: &Target) -> (Vmm, File) {
    let mut vmm = Vmm::connect(&target.socket(), BASIC);
    vmm.config();
    let (_, log) = vmm.keep_inflight(2);
    (0..2).for_each(|_| vmm.add_ring());
    vmm.assert_works();
    vmm.frontend.get_vring_base(1).unwrap();
    (vmm, log)
}

fn manifest(daemon: &Daemon) -> String {
    let mut manifest =
        include_str!("manifest-v1.json").replace("/DIR", daemon.dir().to_str().unwrap());
    for name in SOCKETS {
        let (file, inode) = (daemon.path(name).metadata().unwrap(), format!("INODE of {name}"));
        for (key, n) in [("DEVICE", file.dev()), ("GROUP", file.gid().into()), (&inode, file.ino())]
        {
            manifest = manifest.replace(&format!("{key:?}"), &n.to_string());
        }
    }
    manifest
}

/// Two chunks start with sevens, and the second is marked as standing for zeros.
fn ram_disk() -> File {
    let ram = memfd(DISK_SIZE + DISK_SIZE / CHUNK, MemfdFlags::ALLOW_SEALING);
    fcntl_add_seals(&ram, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).unwrap();
    [0, CHUNK].into_iter().for_each(|at| ram.write_all_at(&[7; 512], at).unwrap());
    ram.write_all_at(&[1], DISK_SIZE).unwrap();
    ram
}

fn say(mut wire: &UnixStream, json: &str, bytes: &[u8], fds: &[RawFd]) {
    let counts =
        [json.len(), bytes.len(), fds.len()].map(|n| u32::try_from(n).unwrap().to_ne_bytes());
    wire.write_all(&[b"VHTU", &counts.concat()[..], json.as_bytes(), bytes].concat()).unwrap();
    if !fds.is_empty() {
        wire.send_with_fds(&[&[0_u8][..]], fds).unwrap();
    }
}

fn hear(mut wire: &UnixStream) -> Value {
    let mut header = [0; 16];
    wire.read_exact(&mut header).unwrap();
    assert_eq!((&header[..4], &header[8..]), (&b"VHTU"[..], &[0; 8][..]));
    let len = u32::from_ne_bytes(header[4..8].try_into().unwrap());
    serde_json::from_reader(wire.take(len.into())).unwrap()
}

#[test]
fn sessions_are_exported_as_in_version_1_with_notes_on_the_disks() {
    let target = Target::on(Arc::new(Seen { disk_id: None, cache_epoch: 5, ..Seen::of(&ram()) }));
    let _guest = guest(&target);
    let (bytes, _) = target.cores.freeze(WAIT_TIMEOUT).unwrap().export().unwrap().into_parts();
    // The in-flight log has room for notes, and the last record ends with the disk's identity and
    // its last written block.
    let text = SESSIONS.replace(" 20c0 ", " a0c0 ").replace("80000003 0 10 ", "80000003 0 30 ");
    assert_eq!(bytes, sessions(&(text + "11000000 0 2dc2d10d 0  13000000 1 9 0")));
}

#[test]
fn the_binary_takes_over_from_version_1() {
    let (old, daemon) = (Target::new(), Daemon::new(BINARY).unwrap());
    let (mut vmm, log) = guest(&old);
    let frozen = old.cores.freeze(WAIT_TIMEOUT).unwrap();
    let flush = vmm.submit(0, 1, header(T_FLUSH, 0), &[]);

    fs::create_dir(daemon.state_dir()).unwrap();
    let lock = File::create(daemon.path("state/lock")).unwrap();
    let [control, disk, other] = SOCKETS.map(|name| UnixListener::bind(daemon.path(name)).unwrap());
    let [(wire, input), (mut lifeline, followed), (front, back)] =
        [(); 3].map(|()| UnixStream::pair().unwrap());
    let (image, ram) = (memfd(1 << 20, MemfdFlags::empty()), ram_disk());
    let (key, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&rig::blk::pattern(1, 0..64)).unwrap();
    vmm.frontend = Frontend::from_stream(front, 2);
    wire.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();

    let mut command = daemon.command(["run"]);
    command.env("VHOST_TARGET_TAKE_OVER", "1").stdin(OwnedFd::from(input));
    command.stderr(File::create(daemon.path("log")).unwrap());
    let mut new = Process::spawn(command).unwrap();
    assert!(hear(&wire)["hello"]["protocols"].as_array().unwrap().contains(&json!(1)));
    let fds: [&dyn AsRawFd; _] = [&lock, &control, &followed, &image, &ram, &key, &disk, &other];
    say(&wire, &manifest(&daemon), &[], &fds.map(AsRawFd::as_raw_fd));
    assert_eq!(hear(&wire), "prepared");

    let paused = r#"{"postscripts":[[["bdev","image"],{"flush_error":5,"has_lock":true}]]}"#;
    let (memory, a, b) = (&vmm.file, &vmm.rings[0], &vmm.rings[1]);
    let fds: [&dyn AsRawFd; _] =
        [&back, memory, memory, &log, &a.call, &a.error, &a.kick, &b.call, &b.error];
    say(&wire, paused, &sessions(SESSIONS), &fds.map(AsRawFd::as_raw_fd));
    assert_eq!((hear(&wire), vmm.status(1)), (json!("ready"), UNTOUCHED));
    say(&wire, "{}", &[], &[]);
    assert_eq!(hear(&wire), "serving");

    assert_eq!((vmm.reap(0).id, vmm.status(1)), (flush, S_OK));
    assert_eq!([0, CHUNK / 512].map(|sector| vmm.read(sector, 512)[0]), [7, 0]);
    assert_eq!(vmm.stop_rings(), [6, 0]);
    let mut second = Vmm::boot(&daemon.path("other"), 0);
    second.assert_works();
    assert_eq!(second.run(T_FLUSH, 0, &[]).0, S_IOERR);
    let note = fs::read_link(daemon.path("state/flush-image.failed")).unwrap();
    assert!(note.to_str().unwrap().ends_with(":5"), "{note:?}");
    assert_eq!(status(&daemon)["bdev"]["far"]["reachable"], false);

    lifeline.write_all(&[Signal::TERM.as_raw().try_into().unwrap()]).unwrap();
    assert_eq!(new.wait(WAIT_TIMEOUT).unwrap().code(), Some(1), "its last flush fails too");
    let mut stand_by = Command::new(BINARY);
    stand_by.arg("stand-by").stdin(OwnedFd::from(lifeline));
    assert!(Process::spawn(stand_by).unwrap().wait(WAIT_TIMEOUT).unwrap().success());
    drop((old, frozen));
}
