//! Serving a request or a frame allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bdev::{Bdev, BlockSize, Channel, Cipher, Crypt, File, Info, Null, Opening, Split};
use driver::{Buffer, EVENT_IDX, INDIRECT};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost_target::{Blk, Endpoint, HostPort, Lun, Scsi};
use vswitch::PortConfig;
use vswitch::host::Interface;
use vswitch::tunnel::{self, Binding, Esp, Tunnel, TunnelConfig, Underlay};

use crate::LAYOUTS;
use crate::net::nic::{Net, datagram};
use crate::scsi::{self, End, Guest, at, ten};
use crate::target::{DISK_SIZE, Target, one_core, ram};
use crate::vmm::*;

thread_local! {
    /// Set on a core whose allocations are being counted.
    static COUNTER: Cell<Option<&'static AtomicU64>> = const { Cell::new(None) };
}

struct Counting;

// SAFETY: it is the system's allocator, whose reallocation by default goes through these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(counter) = COUNTER.get() {
            counter.fetch_add(1, Ordering::SeqCst);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Starts counting on the core that opens it.
#[derive(Debug)]
struct Counted(Arc<dyn Bdev>, OnceLock<&'static AtomicU64>);

impl Counted {
    /// Pools grow to the most requests that were ever in flight, which depends on timing. They are
    /// bounded, so a stretch of requests with no allocation at all must come.
    fn assert_settles(&self, mut stretch: impl FnMut()) {
        stretch();
        let count = || self.1.get().unwrap().load(Ordering::SeqCst);
        assert!(count() > 0, "the counter must see the queue's own set-up");
        let allocations = |_| {
            let before = count();
            stretch();
            count() - before
        };
        assert!((0..20).map(allocations).any(|count| count == 0), "{:?} allocates", self.0);
    }
}

impl Bdev for Counted {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        COUNTER.set(Some(self.1.get_or_init(|| Box::leak(Box::default()))));
        self.0.open(opening)
    }
}

/// Rounds of 32 requests of all shapes, with the core left to fall asleep now and then.
pub(crate) fn load(vmm: &mut Vmm, rounds: u64) {
    for round in 0..rounds {
        for slot in 0..32 {
            // Every fourth is unaligned, so direct I/O bounces it.
            let at = DATA + slot * 16384 + u64::from(slot % 4 == 0);
            let sector = 32 * slot;
            match (slot + round) % 16 {
                0 => vmm.submit(0, slot, header(T_FLUSH, 0), &[]),
                1..4 => vmm.submit(
                    0,
                    slot,
                    header(T_OUT, sector),
                    &[0, 8192].map(|gap| Buffer::readable(at + gap, 4096)),
                ),
                4..8 => vmm.submit(0, slot, header(T_OUT, sector), &[Buffer::readable(at, 4096)]),
                _ => vmm.submit(0, slot, header(T_IN, sector), &[Buffer::writable(at, 4096)]),
            };
        }
        (0..32).for_each(|_| _ = vmm.reap(0));
        (0..32).for_each(|slot| assert_eq!(vmm.status(slot), S_OK));
        if round % 16 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

fn assert_no_allocation(bdev: Arc<dyn Bdev>) {
    for layout in LAYOUTS {
        let (dir, cores) = (rig::scratch_dir().unwrap(), one_core());
        let counted = Arc::new(Counted(bdev.clone(), OnceLock::new()));
        let socket = dir.path().join("socket");
        let endpoint = Endpoint::Listen(UnixListener::bind(&socket).unwrap());
        let _server = Blk::new(counted.clone()).serve("disk", &cores, endpoint).unwrap();
        let mut vmm = Vmm::boot(&socket, layout | EVENT_IDX | INDIRECT);
        let (shape, log) =
            vmm.frontend.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, RING_SIZE)).unwrap();
        vmm.frontend.set_inflight_fd(&shape, std::os::fd::AsRawFd::as_raw_fd(&log)).unwrap();

        counted.assert_settles(|| load(&mut vmm, 64));
    }
}

#[test]
fn memory_back_ends_and_layers_allocate_nothing_per_request() {
    assert_no_allocation(Arc::new(Null::new(DISK_SIZE, BlockSize::B512).unwrap()));
    assert_no_allocation(Arc::new(Split::new(ram(), 4096, None).unwrap()));
}

#[test]
fn encryption_allocates_nothing_per_request() {
    for cipher in [Cipher::AesXtsPlain64, Cipher::AesCbcEssivSha256] {
        let key = [[1; 16], [2; 16]].concat();
        assert_no_allocation(Arc::new(Crypt::options().open(ram(), cipher, &key).unwrap()));
    }
}

#[test]
fn volumes_allocate_nothing_per_request() {
    let base = Arc::new(bdev::Ram::new(4 * DISK_SIZE, BlockSize::B512).unwrap());
    let pool = lvol::Pool::options().cluster_size(16 << 10).create(base).unwrap();
    assert_no_allocation(Arc::new(pool.create("a", DISK_SIZE, lvol::Provisioning::Thin).unwrap()));
}

#[test]
fn files_allocate_nothing_per_request() {
    for (dir, direct) in
        [(rig::tmpfs_dir(), false), (rig::disk_dir(), false), (rig::disk_dir(), true)]
    {
        let Some(dir) = rig::require(dir) else { continue };
        let options = File::options().size(DISK_SIZE).create(true).block_size(BlockSize::B4096);
        assert_no_allocation(Arc::new(
            options.direct(direct).open(&dir.path().join("image")).unwrap(),
        ));
    }
}

#[test]
fn scsi_allocates_nothing_for_the_commands_that_filesystems_send() {
    let (dir, cores) = (rig::scratch_dir().unwrap(), one_core());
    let counted = Arc::new(Counted(ram(), OnceLock::new()));
    let socket = dir.path().join("socket");
    let endpoint = Endpoint::Listen(UnixListener::bind(&socket).unwrap());
    let controller = Scsi::new().lun(at(0, 0), Lun::new(counted.clone(), "disk"));
    let _server = controller.serve("scsi", &cores, endpoint).unwrap();
    let mut guest = Guest::boot(&socket, EVENT_IDX);
    guest.put(DATA, &[0x0016_0010, 0, 0, 64, 8, 0].map(u32::to_be_bytes).concat());
    // READ, WRITE, SYNCHRONIZE CACHE, UNMAP, and WRITE SAME of zeros.
    let commands = [
        (ten(0x28, 0, 0, 8), vec![Buffer::writable(DATA + 4096, 4096)]),
        (ten(0x2a, 0, 8, 8), vec![Buffer::readable(DATA + 8192, 4096)]),
        (ten(0x35, 0, 0, 0), vec![]),
        (ten(0x42, 0, 0, 24), vec![Buffer::readable(DATA, 24)]),
        (ten(0x41, 0, 16, 8), vec![Buffer::readable(DATA + 512, 512)]),
    ];
    counted.assert_settles(|| {
        for _ in 0..16 {
            for (slot, (cdb, data)) in (0..30).zip(commands.iter().cycle()) {
                guest.send(scsi::A, slot, at(0, 0), cdb, data);
            }
            (0..30).for_each(|_| _ = guest.reap(scsi::A));
            (0..30).for_each(|slot| assert_eq!(guest.end(slot), End::Good));
        }
    });
}

#[test]
fn frames_allocate_nothing_whether_flooded_tagged_limited_or_dropped() {
    for layout in LAYOUTS {
        // A disk's queue starts the count on the core that they share.
        let (net, counted) = (Net::new(), Arc::new(Counted(ram(), OnceLock::new())));
        let disk = Target::with(counted.clone(), &net.cores, |blk| blk);
        let _vmm = Vmm::boot(&disk.socket(), 0);
        let limited = PortConfig::new().vlan(3).frame_rate(50_000.try_into().ok());
        let (_a, mut a) = net.guest("a", limited, layout, 1);
        let (_b, mut b) = net.guest("b", PortConfig::new().vlan(3), layout, 1);
        let (_stalled, _guest) = net.guest("c", PortConfig::new().trunk([3]), layout, 2);
        let mut stranger = 100;
        counted.assert_settles(|| {
            a.assert_reaches(&mut b, 2000);
            stranger += 1;
            b.send(0, &datagram(1, stranger, 0, 0));
            assert_eq!(a.receive(), datagram(1, stranger, 0, 0));
        });
    }
}

#[test]
fn tunnels_allocate_nothing_per_frame_whether_plain_or_protected() {
    let ends: [IpAddr; 2] = [[127, 0, 0, 1].into(), [127, 0, 0, 2].into()];
    for (cipher, words) in
        [(None, 1), (Some(tunnel::Cipher::AesGcm), 1), (Some(tunnel::Cipher::AesCbcHmacSha256), 2)]
    {
        let (net, counted) = (Net::new(), Arc::new(Counted(ram(), OnceLock::new())));
        let disk = Target::with(counted.clone(), &net.cores, |blk| blk);
        let _vmm = Vmm::boot(&disk.socket(), 0);
        let add = |name: String, vlan| net.switch.add_port(&name, PortConfig::new().vlan(vlan));
        let bind = |kind: fn(_) -> Binding| {
            let probe = std::net::UdpSocket::bind((ends[0], 0)).unwrap();
            let port = probe.local_addr().unwrap().port();
            drop(probe);
            ends.map(|end| Underlay::bind(kind((end, port).into())).unwrap())
        };
        let (plain, sealed) = (bind(Binding::Vxlan), bind(Binding::EspInUdp));
        let secret = |digit: &str| (digit.repeat(16 + 24 * words) + " ").repeat(words);
        let [a, b] = ends;
        let keys = format!("{a} {b} 256 {}\n{b} {a} 256 {}", secret("1"), secret("2"));
        let records = net.socket("records");

        // Only the tunnel leads from one VLAN to the other.
        let _ends = [(0, 3), (1, 4)].map(|(nth, vlan)| {
            let mut config = TunnelConfig::new(&plain[nth], 1).peers([ends[1 - nth]]);
            if let Some(cipher) = cipher {
                config = config
                    .protect(&sealed[nth], Esp::new(keys.as_bytes(), &records).cipher(cipher));
            }
            let tunnel = Tunnel::open(add(format!("tunnel{nth}"), vlan).unwrap(), &config).unwrap();
            let underlay = if cipher.is_some() { &sealed } else { &plain }[nth].clone();
            let (port, open) =
                (add(format!("socket{nth}"), 9), move |_: &_| Ok(Interface::tunnels(&underlay)));
            (tunnel, HostPort::serve(port.unwrap(), &net.cores, open).unwrap())
        });
        let (_a, mut a) = net.guest("a", PortConfig::new().vlan(3), 0, 1);
        let (_b, mut b) = net.guest("b", PortConfig::new().vlan(4), 0, 1);
        counted.assert_settles(|| a.assert_reaches(&mut b, 1000));
    }
}
