//! A switch served from this process, and a virtio-net driver for it.

use std::collections::VecDeque;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use driver::Buffer;
use guest_mem::{GuestAddr, Scatter};
use tempfile::TempDir;
use vhost_target::{Cores, Endpoint, Nic, NicServer};
use vswitch::{PortConfig, Switch, SwitchConfig};

use crate::target::one_core;
use crate::vmm::{DATA, RING_SIZE, Vmm, await_signal};

/// VERSION_1, PROTOCOL_FEATURES, MQ and MRG_RXBUF.
pub(crate) const BASIC: u64 = 1 << 32 | 1 << 30 | 1 << 22 | 1 << 15;

const HEADER: u32 = 12;
const BUFFER: u32 = 2048;

pub(crate) struct Net {
    pub(crate) switch: Switch,
    pub(crate) cores: Cores,
    dir: TempDir,
}

impl Net {
    pub(crate) fn new() -> Self {
        Self::on(one_core())
    }

    pub(crate) fn on(cores: Cores) -> Self {
        Self {
            switch: Switch::new(SwitchConfig::new()).unwrap(),
            cores,
            dir: rig::scratch_dir().unwrap(),
        }
    }

    pub(crate) fn socket(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn nic(&self, name: &str, config: PortConfig) -> Nic {
        Nic::new(self.switch.add_port(name, config).unwrap())
    }

    pub(crate) fn listen(&self, name: &str, nic: Nic) -> NicServer {
        let _ = std::fs::remove_file(self.socket(name));
        nic.serve(
            name,
            &self.cores,
            Endpoint::Listen(UnixListener::bind(self.socket(name)).unwrap()),
        )
        .unwrap()
    }

    /// A port, and a guest on it with `extra` features.
    pub(crate) fn guest(
        &self,
        name: &str,
        config: PortConfig,
        extra: u64,
        pairs: usize,
    ) -> (NicServer, Guest) {
        let server = self.listen(name, self.nic(name, config));
        (server, Guest::boot(&self.socket(name), extra, pairs))
    }
}

pub(crate) fn mac(last: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, last]
}

/// The `nth` UDP datagram of a flow, of a length and with a payload that follow from those.
pub(crate) fn datagram(to: u8, from: u8, flow: u8, nth: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(u64::from(nth) << 8 | u64::from(flow));
    let ip = [8, 0, 0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    let udp = [9, flow, 0, 7, 0, 0, 0, 0];
    let mut frame = [&mac(to)[..], &mac(from), &ip, &udp, &nth.to_le_bytes()].concat();
    let start = frame.len();
    frame.resize([60, 64, 65, 512, 1514][random.usize(..5)], 0);
    random.fill(&mut frame[start..]);
    frame
}

/// The flow and the number of a [`datagram`].
pub(crate) fn identify(frame: &[u8]) -> (u8, u32) {
    (frame[35], u32::from_le_bytes(frame[42..46].try_into().unwrap()))
}

pub(crate) struct Guest {
    pub(crate) vmm: Vmm,
    /// For each ring, the addresses of the buffers on offer, oldest first.
    offered: Vec<VecDeque<u64>>,
}

fn place(ring: usize, nth: u64) -> u64 {
    DATA + (ring as u64 * u64::from(RING_SIZE) + nth % u64::from(RING_SIZE)) * u64::from(BUFFER)
}

impl Guest {
    pub(crate) fn boot(socket: &Path, extra: u64, pairs: usize) -> Self {
        let mut vmm = Vmm::connect(socket, BASIC | extra);
        (0..2 * pairs).for_each(|_| vmm.add_ring());
        let mut guest = Self { vmm, offered: vec![VecDeque::new(); 2 * pairs] };
        for (ring, nth) in
            (0..pairs).flat_map(|pair| (0..RING_SIZE).map(move |nth| (2 * pair, nth)))
        {
            guest.offer(ring, Buffer::writable(place(ring, nth.into()), BUFFER));
        }
        guest
    }

    fn offer(&mut self, ring: usize, buffer: Buffer) {
        self.offered[ring].push_back(buffer.addr);
        self.vmm.offer(ring, &[buffer]);
    }

    /// Waits for room in the ring if need be.
    pub(crate) fn send(&mut self, pair: usize, frame: &[u8]) {
        let ring = 2 * pair + 1;
        let addr = if self.offered[ring].len() < RING_SIZE.into() {
            place(ring, self.offered[ring].len() as u64)
        } else {
            self.vmm.reap(ring);
            self.offered[ring].pop_front().unwrap()
        };
        self.vmm.put(addr + u64::from(HEADER), frame);
        self.offer(ring, Buffer::readable(addr, HEADER + u32::try_from(frame.len()).unwrap()));
    }

    pub(crate) fn try_receive(&mut self, pair: usize) -> Option<Vec<u8>> {
        let len = self.vmm.rings[2 * pair].driver.take()?.len as usize;
        let addr = self.offered[2 * pair].pop_front().unwrap();
        let (mut buffer, mut bytes) = (Scatter::new(), vec![0; len]);
        buffer.reset(&self.vmm.memory);
        buffer.push(GuestAddr(addr), len).unwrap();
        buffer.read_into(0, &mut bytes).unwrap();
        self.offer(2 * pair, Buffer::writable(addr, BUFFER));
        assert_eq!(bytes[..HEADER as usize], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]);
        Some(bytes.split_off(HEADER as usize))
    }

    /// From the first queue. It sleeps until an interrupt, so a lost one fails the test.
    pub(crate) fn receive(&mut self) -> Vec<u8> {
        loop {
            if let Some(frame) = self.try_receive(0) {
                return frame;
            }
            await_signal(&self.vmm.rings[0].call);
        }
    }

    /// Shows that `count` frames get from here to `other`, intact and in order.
    #[track_caller]
    pub(crate) fn assert_reaches(&mut self, other: &mut Self, count: u32) {
        for window in (0..count).step_by(100).map(|first| first..count.min(first + 100)) {
            window.clone().for_each(|nth| self.send(0, &datagram(99, 1, 0, nth)));
            window.for_each(|nth| assert_eq!(other.receive(), datagram(99, 1, 0, nth)));
        }
    }
}
