//! Neighbours that misbehave, and storage that hangs.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use driver::{Buffer, F_NEXT, INDIRECT};
use guest_mem::GuestAddr;
use rig::blk::{Checker, Notify, Options};
use rustix::fs::MemfdFlags;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vmm_sys_util::eventfd::EventFd;
use zerocopy::IntoBytes;

use super::*;
use crate::net::nic;
use crate::scsi::{self, End, at, ten};
use crate::vmm::*;

/// The most that an eventfd's counter holds.
const FULL: u64 = u64::MAX - 1;
const GET_FEATURES: [u32; 3] = [1, 1, 0];

/// Each kind of device, with its place in `status`, its features, and the ring that is polled.
const DEVICES: [(&str, u64, usize); 3] =
    [("blk", BASIC, 0), ("scsi", scsi::FEATURES, scsi::A), ("port", nic::BASIC, 1)];

type Spoil = fn(&mut Vmm, usize);

/// What a guest or its VMM does to a ring, and what `status` then says.
const SPOILERS: [(Spoil, &str); 5] = [
    (
        |vmm, ring| {
            let looped = Buffer { flags: F_NEXT, ..Buffer::readable(DATA + 64, 1) };
            let table = vmm.rings[ring].driver.table(DATA, &[looped]);
            vmm.put(DATA + 14, &[0; 2]);
            vmm.offer(ring, &[table]);
        },
        "chain loops",
    ),
    (|vmm, ring| _ = vmm.offer(ring, &[Buffer::readable(1 << 50, 16)]), "not in guest memory"),
    (
        |vmm, ring| {
            let buffers = [Buffer::readable(DATA, 1); 1025];
            let table = vmm.rings[ring].driver.table(DATA, &buffers);
            vmm.offer(ring, &[table]);
        },
        "or is longer than",
    ),
    (
        |vmm, ring| {
            let index = GuestAddr(vmm.rings[ring].driver.areas()[1].0 + 2);
            vmm.memory.write(index, &30_000_u16).unwrap();
            vmm.rings[ring].kick.write(1).unwrap();
        },
        "more than the ring holds",
    ),
    (
        |vmm, ring| {
            vmm.file.set_len(0).unwrap();
            vmm.rings[ring].kick.write(1).unwrap();
        },
        "cut guest memory short",
    ),
];

fn spoil_rings(daemon: &Daemon) {
    for (kind, features, ring) in DEVICES {
        for (spoil, complaint) in SPOILERS {
            let mut vmm = Vmm::connect(&daemon.path(kind), features | INDIRECT);
            (0..=ring).for_each(|_| vmm.add_ring());
            spoil(&mut vmm, ring);
            await_status(daemon, &format!("/{kind}/bad/queues/{ring}/error"), complaint);
        }
    }
}

fn stall(daemon: &Daemon) {
    let mut silent = UnixStream::connect(daemon.path("scsi")).unwrap();
    silent.write_all(&GET_FEATURES.as_bytes()[..7]).unwrap();
    let mut deaf = UnixStream::connect(daemon.path("port")).unwrap();
    deaf.write_all(&GET_FEATURES.as_bytes().repeat(5000)).unwrap();
    await_status(daemon, "/scsi/bad/last_error", "stalled in the middle of a message");
    await_status(daemon, "/port/bad/last_error", "stalled with its replies unread");
}

fn pass_bad_descriptors(daemon: &Daemon) {
    let mut vmm = Vmm::boot(&daemon.path("blk"), 0);
    let epoll = vmm_sys_util::epoll::Epoll::new().unwrap();
    for fd in [disguised(&io::pipe().unwrap().1), disguised(&epoll)] {
        assert!(vmm.frontend.set_vring_call(0, &fd).is_err());
    }
    await_status(daemon, "/blk/bad/last_error", "no eventfd");
    let vast = memfd(1 << 46, MemfdFlags::empty());
    assert!(vmm.frontend.add_mem_region(&region(&vast, 0, 1 << 40, 1 << 46)).is_err());
    await_status(daemon, "/blk/bad/last_error", "guest memory may take at most");

    // The first time catches the core, and the second only the thread that stands in for it.
    vmm.rings[0].call = EventFd::new(0).unwrap();
    vmm.frontend.set_vring_call(0, &vmm.rings[0].call).unwrap();
    for _ in 0..2 {
        await_signal(&vmm.rings[0].call);
        vmm.rings[0].call.write(FULL).unwrap();
        vmm.submit(0, 0, header(T_FLUSH, 0), &[]);
        let call = format!("/proc/self/fdinfo/{}", vmm.rings[0].call.as_raw_fd());
        let has_room = || Ok((!std::fs::read_to_string(&call)?.contains("fffffffe")).then_some(()));
        wait_until("the signal to get through", WAIT_TIMEOUT, has_room).unwrap();
        assert!(vmm.rings[0].driver.take().is_some());
    }
    await_status(daemon, "/blk/bad/last_error", "filled an eventfd's counter");
    vmm.assert_works();
}

/// A copy of a descriptor, as the type that the front end passes.
fn disguised(fd: &impl AsRawFd) -> EventFd {
    // SAFETY: the copy is ours, and is only passed on and closed.
    unsafe { EventFd::from_raw_fd(libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 0)) }
}

#[test]
fn beside_misbehaving_neighbours_on_its_core_a_disks_data_stays_correct_and_status_names_them() {
    let daemon = start(
        "bdev.ram = { kind = 'ram', size = '3M' }
         bdev.good = { kind = 'split', base = 'ram', offset = '1M', size = '1M' }
         bdev.below = { kind = 'split', base = 'ram', size = '1M' }
         bdev.above = { kind = 'split', base = 'ram', offset = '2M' }
         blk.good = { bdev = 'good', socket = 'good' }
         blk.bad = { bdev = 'below', socket = 'blk' }
         scsi.bad = { socket = 'scsi', luns = ['above'] }
         switch.br0 = {}
         port.bad = { kind = 'vhost-user', switch = 'br0', socket = 'port' }",
    );
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let victim = scope.spawn(|| {
            let options = Options { notify: Notify::Eventfd, ..Options::default() };
            let mut disk = Checker::connect(&daemon.path("good"), options).unwrap();
            for seed in 0.. {
                let is_last = is_over.load(Relaxed);
                disk.verify(seed, 100).unwrap();
                if is_last {
                    break;
                }
            }
        });
        let offences = [spoil_rings, stall, pass_bad_descriptors];
        let outcome = catch_unwind(AssertUnwindSafe(|| offences.map(|offence| offence(&daemon))));
        is_over.store(true, Relaxed);
        outcome.and(victim.join()).unwrap();
    });
    assert_eq!(status(&daemon)["blk"]["good"]["last_error"], Value::Null);
}

/// From now on this process's `fdatasync` never returns, as on a file server that has gone: the
/// call waits for the answer of a listener that no one reads.
fn make_syncs_hang() -> io::Result<()> {
    let step =
        |code: u32, jf, k| libc::sock_filter { code: code.to_le_bytes()[0].into(), jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_fdatasync.try_into().unwrap_or_default()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program outlives the call that copies it, and the others take only numbers.
    let kept = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        libc::fcntl(listener.try_into().unwrap_or(-1), libc::F_SETFD, 0)
    };
    if kept == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[test]
fn storage_that_hangs_shows_in_status_and_holds_up_no_other_device_and_no_change() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let file =
        |name| format!("kind = 'file', path = '{}', size = '1M'", dir.path().join(name).display());
    let mut daemon = Daemon::new(BINARY).unwrap();
    // SAFETY: the function makes three system calls, and neither allocates nor locks.
    daemon.configure(|command| _ = unsafe { command.pre_exec(make_syncs_hang) });
    let topology = format!(
        "bdev.disk = {{ {} }}
         bdev.lun = {{ {} }}
         bdev.ram = {{ kind = 'ram', size = '1M' }}
         bdev.other = {{ kind = 'ram', size = '1M' }}
         blk.hung = {{ bdev = 'disk', socket = 'hung' }}
         blk.good = {{ bdev = 'ram', socket = 'good' }}
         scsi.vm = {{ socket = 'scsi', luns = ['lun', 'other'] }}",
        file("disk"),
        file("lun")
    );
    daemon.run(&on_one_core(&topology)).unwrap();
    let (mut hung, mut good) =
        (Vmm::boot(&daemon.path("hung"), 0), Vmm::boot(&daemon.path("good"), 0));
    let mut guest = scsi::Guest::boot(&daemon.path("scsi"), 0);
    hung.submit(0, 1, header(T_FLUSH, 0), &[]);
    guest.send(scsi::A, 1, at(0, 0), &ten(0x35, 0, 0, 0), &[]);
    await_status(&daemon, "/blk/hung/warnings", "its storage has not answered");
    await_status(&daemon, "/scsi/vm/warnings", "LUN 0:0: its storage has not answered");
    assert_eq!(status(&daemon)["blk"]["good"]["warnings"].to_string(), "[]");

    for (line, sign, name) in [
        ("delete blk hung --force", ("/blk/hung/state", "changing"), "disk"),
        ("set scsi vm --luns other", ("/scsi/vm/luns/0/present", "false"), "lun"),
    ] {
        thread::scope(|scope| {
            let stuck = scope.spawn(|| daemon.try_cli(line.split(' ')).unwrap());
            await_status(&daemon, sign.0, sign.1);
            daemon.cli(["create", "ram", &format!("after-{name}"), "--size", "1M"]).unwrap();
            let warning = String::from_utf8(stuck.join().unwrap().stderr).unwrap();
            assert!(warning.contains("goes on in the background"), "{warning}");
        });
        let complaint = refusal(&daemon, &format!("create blk next --bdev {name} --socket next"));
        assert!(complaint.contains("still waits for its storage"), "{complaint}");
    }
    good.assert_works();
    let ends = [(); 2].map(|()| {
        guest.send(scsi::A, 2, at(0, 1), &ten(0x35, 0, 0, 0), &[]);
        guest.reap(scsi::A);
        guest.end(2)
    });
    assert_eq!(ends[1], End::Good, "after the event of a LUN that has gone");
}
