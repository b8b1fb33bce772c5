//! A VMM and its guest's virtio-blk driver, in one.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use driver::{Buffer, Driver, Used};
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vmm_sys_util::poll::PollContext;

pub(crate) const RING_SIZE: u16 = 128;

/// Guest memory holds the rings, then each request's header and status, then data.
pub(crate) const MEMORY_SIZE: u64 = 8 << 20;
const RING_STRIDE: u64 = 64 << 10;
pub(crate) const HEADERS: u64 = 1 << 20;
pub(crate) const DATA: u64 = 2 << 20;

/// Where the VMM pretends to have guest memory mapped.
const USER_BASE: u64 = 0x7f00_0000_0000;

/// VERSION_1, PROTOCOL_FEATURES, and virtio-blk's FLUSH and CONFIG_WCE.
pub(crate) const BASIC: u64 = 1 << 32 | 1 << 30 | FLUSH | CONFIG_WCE;
pub(crate) const FLUSH: u64 = 1 << 9;
pub(crate) const CONFIG_WCE: u64 = 1 << 11;

/// Request types and statuses (virtio 1.2, section 5.2.6).
pub(crate) const T_IN: u32 = 0;
pub(crate) const T_OUT: u32 = 1;
pub(crate) const T_FLUSH: u32 = 4;
pub(crate) const T_GET_ID: u32 = 8;
pub(crate) const T_DISCARD: u32 = 11;
pub(crate) const T_WRITE_ZEROES: u32 = 13;
pub(crate) const S_OK: u8 = 0;
pub(crate) const S_IOERR: u8 = 1;
pub(crate) const S_UNSUPP: u8 = 2;
/// What a status byte holds until the device writes it.
pub(crate) const UNTOUCHED: u8 = 0xee;

pub(crate) struct Ring {
    pub(crate) driver: Driver,
    pub(crate) error: EventFd,
    pub(crate) kick: EventFd,
    pub(crate) call: EventFd,
}

pub(crate) struct Vmm {
    pub(crate) frontend: Frontend,
    pub(crate) file: File,
    pub(crate) memory: Lease,
    pub(crate) rings: Vec<Ring>,
    pub(crate) features: u64,
}

pub(crate) fn memfd(size: u64, flags: MemfdFlags) -> File {
    let file = File::from(memfd_create("guest", flags | MemfdFlags::CLOEXEC).unwrap());
    file.set_len(size).unwrap();
    file
}

/// `size` bytes of `file` from `offset` on, at guest address `start`.
pub(crate) fn region(file: &File, offset: u64, start: u64, size: u64) -> VhostUserMemoryRegionInfo {
    VhostUserMemoryRegionInfo {
        guest_phys_addr: start,
        memory_size: size,
        userspace_addr: USER_BASE + start,
        mmap_offset: offset,
        mmap_handle: file.as_raw_fd(),
    }
}

pub(crate) fn header(kind: u32, sector: u64) -> [u64; 2] {
    [u64::from(kind).to_le(), sector.to_le()]
}

/// Negotiates every protocol feature, and has each message acknowledged.
fn negotiate(socket: UnixStream, features: u64) -> Frontend {
    socket.set_read_timeout(Some(rig::WAIT_TIMEOUT)).unwrap();
    let mut frontend = Frontend::from_stream(socket, 256);
    frontend.set_owner().unwrap();
    assert_eq!(frontend.get_features().unwrap() & features, features);
    frontend.set_features(features).unwrap();
    let protocol = frontend.get_protocol_features().unwrap();
    frontend.set_protocol_features(protocol).unwrap();
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    frontend
}

impl Vmm {
    /// Connects, reads the configuration and starts one queue, with `extra` features.
    pub(crate) fn boot(socket: &Path, extra: u64) -> Self {
        let mut vmm = Self::connect(socket, BASIC | extra);
        vmm.config();
        vmm.add_ring();
        vmm
    }

    /// Negotiates and shares memory.
    pub(crate) fn connect(socket: &Path, features: u64) -> Self {
        Self::on(
            UnixStream::connect(socket).unwrap(),
            features,
            memfd(MEMORY_SIZE, MemfdFlags::empty()),
        )
    }

    pub(crate) fn on(socket: UnixStream, features: u64, file: File) -> Self {
        let mapping =
            Mapping::shared(file.try_clone().unwrap(), 0, MEMORY_SIZE.try_into().unwrap());
        let memory =
            MemoryMap::new().with(Region::new(GuestAddr(0), mapping.unwrap())).unwrap().lease();
        let vmm = Self {
            frontend: negotiate(socket, features),
            file,
            memory,
            rings: Vec::new(),
            features,
        };
        vmm.share_memory();
        vmm
    }

    /// Hangs up and connects to `socket`, leaving the rings to be started again.
    pub(crate) fn reconnect(&mut self, socket: &Path) {
        self.frontend = Frontend::from_stream(UnixStream::pair().unwrap().0, 0);
        self.frontend = negotiate(UnixStream::connect(socket).unwrap(), self.features);
        self.share_memory();
    }

    /// As QEMU does, in regions of one file whose offsets are not aligned to huge pages.
    pub(crate) fn share_memory(&self) {
        let part = |start, end| region(&self.file, start, start, end - start);
        self.frontend.set_mem_table(&[part(0, 0xc_0000), part(0xc_0000, MEMORY_SIZE)]).unwrap();
    }

    pub(crate) fn config(&mut self) -> Vec<u8> {
        self.frontend.get_config(0, 96, VhostUserConfigFlags::empty(), &[0; 96]).unwrap().1
    }

    /// Sets up and starts the next ring.
    pub(crate) fn add_ring(&mut self) {
        let index = self.rings.len();
        let [kick, call, error] = [(); 3].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let driver =
            Driver::new(&self.memory, index as u64 * RING_STRIDE, RING_SIZE, self.features);
        self.rings.push(Ring { driver, kick, call, error });
        self.start_ring(index, if self.features & driver::PACKED == 0 { 0 } else { 0x8000 });
    }

    pub(crate) fn set_addresses(&self, index: usize, flags: u32) {
        let ring = &self.rings[index];
        let [desc_table_addr, avail_ring_addr, used_ring_addr] =
            ring.driver.areas().map(|a| USER_BASE + a.0);
        let addresses = VringConfigData {
            desc_table_addr,
            avail_ring_addr,
            used_ring_addr,
            flags,
            log_addr: Some(used_ring_addr - USER_BASE),
            ..Default::default()
        };
        self.frontend.set_vring_addr(index, &addresses).unwrap();
    }

    pub(crate) fn start_ring(&mut self, index: usize, base: u16) {
        let ring = &self.rings[index];
        self.frontend.set_vring_num(index, RING_SIZE).unwrap();
        self.frontend.set_vring_base(index, base).unwrap();
        self.set_addresses(index, 0);
        self.frontend.set_vring_kick(index, &ring.kick).unwrap();
        self.frontend.set_vring_call(index, &ring.call).unwrap();
        self.frontend.set_vring_err(index, &ring.error).unwrap();
        self.frontend.set_vring_enable(index, true).unwrap();
    }

    pub(crate) fn put(&self, addr: u64, bytes: &[u8]) {
        self.memory.write(GuestAddr(addr), bytes).unwrap();
    }

    pub(crate) fn get(&self, addr: u64, len: u64) -> Vec<u8> {
        (addr..addr + len).map(|addr| self.memory.read::<u8>(GuestAddr(addr)).unwrap()).collect()
    }

    /// Offers a chain, and kicks only if the device has asked for that.
    pub(crate) fn offer(&mut self, ring: usize, buffers: &[Buffer]) -> u16 {
        let ring = &mut self.rings[ring];
        let id = ring.driver.offer(buffers).unwrap();
        if ring.driver.must_kick() {
            ring.kick.write(1).unwrap();
        }
        id
    }

    /// Offers a request laid out as Linux does it, with the header and status of `slot`.
    pub(crate) fn submit(
        &mut self,
        ring: usize,
        slot: u64,
        header: [u64; 2],
        data: &[Buffer],
    ) -> u16 {
        let at = HEADERS + 32 * slot;
        self.memory.write(GuestAddr(at), &header).unwrap();
        self.put(at + 16, &[UNTOUCHED]);
        self.offer(
            ring,
            &[&[Buffer::readable(at, 16)], data, &[Buffer::writable(at + 16, 1)]].concat(),
        )
    }

    pub(crate) fn status(&self, slot: u64) -> u8 {
        self.get(HEADERS + 32 * slot + 16, 1)[0]
    }

    /// The next completion. It sleeps until an interrupt, so a lost one fails the test.
    pub(crate) fn reap(&mut self, ring: usize) -> Used {
        let ring = &mut self.rings[ring];
        loop {
            if let Some(used) = ring.driver.take() {
                return used;
            }
            await_signal(&ring.call);
        }
    }

    /// Runs one request on the first ring, and returns its status and its used length.
    pub(crate) fn run(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> (u8, u32) {
        let id = self.submit(0, 0, header(kind, sector), data);
        let used = self.reap(0);
        assert_eq!(used.id, id);
        (self.status(0), used.len)
    }

    pub(crate) fn write(&mut self, sector: u64, data: &[u8]) -> (u8, u32) {
        self.put(DATA, data);
        self.run(T_OUT, sector, &[Buffer::readable(DATA, data.len().try_into().unwrap())])
    }

    /// A read that must succeed.
    #[track_caller]
    pub(crate) fn read(&mut self, sector: u64, len: u32) -> Vec<u8> {
        self.put(DATA, &vec![UNTOUCHED; len as usize]);
        assert_eq!(self.run(T_IN, sector, &[Buffer::writable(DATA, len)]), (S_OK, len + 1));
        self.get(DATA, len.into())
    }

    /// Shows that the first ring carries data both ways.
    #[track_caller]
    pub(crate) fn assert_works(&mut self) {
        let data = [self.read(77, 512)[0].wrapping_add(1); 512];
        assert_eq!(self.write(77, &data), (S_OK, 1));
        assert_eq!(self.read(77, 512), data);
    }
}

pub(crate) fn await_signal(event: &EventFd) {
    let poll = PollContext::<u8>::new().unwrap();
    poll.add(event, 0).unwrap();
    assert_eq!(poll.wait_timeout(rig::WAIT_TIMEOUT).unwrap().iter().count(), 1, "no signal came");
    event.read().unwrap();
}
