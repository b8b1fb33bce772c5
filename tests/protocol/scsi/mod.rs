//! A SCSI controller served from this process, and a guest's driver for it.

mod commands;
mod holding;
mod hotplug;
mod identity;
mod management;
mod recovery;

use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use bdev::{Bdev, Fault, Faulty, Op};
use driver::Buffer;
use executor::PollMode;
use tempfile::TempDir;
use vhost_target::{Cores, Endpoint, Lun, LunAddress, Scsi, ScsiServer};

use crate::target::ram;
use crate::vmm::{DATA, HEADERS, UNTOUCHED, Vmm};

/// VERSION_1, PROTOCOL_FEATURES, and virtio-scsi's HOTPLUG and CHANGE.
pub(crate) const FEATURES: u64 = 1 << 32 | 1 << 30 | 0b110;

const CONTROL: usize = 0;
const EVENTS: usize = 1;
/// The two request queues.
pub(crate) const A: usize = 2;
const B: usize = 3;

const HEADER: u32 = 51;
const RESPONSE: u32 = 108;

const TEST_UNIT_READY: [u8; 1] = [0];
const READ: u8 = 0x28;
const WRITE: u8 = 0x2a;

/// How a command ended (virtio 1.2, section 5.6.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Good,
    /// The sense key, and the additional sense code with its qualifier.
    Check(u8, u16),
    Status(u8),
    Response(u8),
}

const OVERRUN: End = End::Response(1);
const ABORTED: End = End::Response(2);
const BAD_TARGET: End = End::Response(3);
const POWER_ON: End = End::Check(6, 0x2900);
const NO_SUCH_LUN: End = End::Check(5, 0x2500);
const MISCOMPARE: End = End::Check(0xe, 0x1d00);

pub(crate) fn at(target: u8, lun: u16) -> LunAddress {
    LunAddress::new(target, lun).unwrap()
}

/// As Linux spells it.
fn nexus(lun: LunAddress) -> [u8; 8] {
    let [high, low] = lun.lun().to_be_bytes();
    [1, lun.target(), high | 0x40, low, 0, 0, 0, 0]
}

pub(crate) fn ten(opcode: u8, flags: u8, lba: u32, length: u16) -> Vec<u8> {
    [&[opcode, flags][..], &lba.to_be_bytes(), &[0], &length.to_be_bytes()].concat()
}

fn sixteen(opcode: u8, lba: u64, length: u32) -> Vec<u8> {
    [&[opcode, 0][..], &lba.to_be_bytes(), &length.to_be_bytes()].concat()
}

fn header(lun: LunAddress, tag: u64, cdb: &[u8]) -> Vec<u8> {
    let mut header = [&nexus(lun)[..], &tag.to_le_bytes(), &[0; 3], cdb].concat();
    header.resize(HEADER as usize, 0);
    header
}

struct Controller {
    server: ScsiServer,
    cores: Cores,
    /// One for each LUN that it started with.
    faults: Vec<Arc<Faulty>>,
    dir: TempDir,
}

impl Controller {
    /// RAM disks at these addresses.
    fn new(luns: &[LunAddress]) -> Self {
        Self::with(luns.iter().map(|&address| (address, ram())))
    }

    /// The two request queues get a core each, where there are two.
    fn with(luns: impl IntoIterator<Item = (LunAddress, Arc<dyn Bdev>)>) -> Self {
        let cpus: Vec<_> = executor::allowed_cpus().unwrap().into_iter().take(2).collect();
        let cores = Cores::start(&cpus, PollMode::Adaptive).unwrap();
        let (mut scsi, mut faults) = (Scsi::new().queues(2), Vec::new());
        for (address, bdev) in luns {
            let faulty = Arc::new(Faulty::new(bdev));
            scsi = scsi.lun(address, Lun::new(faulty.clone(), &address.to_string()));
            faults.push(faulty);
        }
        let dir = rig::scratch_dir().unwrap();
        let endpoint = Endpoint::Listen(UnixListener::bind(dir.path().join("socket")).unwrap());
        Self { server: scsi.serve("scsi", &cores, endpoint).unwrap(), cores, faults, dir }
    }

    fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    fn boot(&self, extra: u64) -> Guest {
        Guest::boot(&self.socket(), extra)
    }

    /// Holds back the first LUN's requests for `op` until it is healed, and announces each.
    fn hold(&self, op: Op) -> Receiver<()> {
        let (announce, held) = mpsc::channel();
        self.faults[0].set_rule(move |request| {
            (request.op() == op).then(|| announce.send(())).map(|_| Fault::Hold)
        });
        held
    }
}

/// A command is known by its slot, which is also its tag.
pub(crate) struct Guest(Vmm);

impl Guest {
    pub(crate) fn boot(socket: &Path, extra: u64) -> Self {
        let mut vmm = Vmm::connect(socket, FEATURES | extra);
        (CONTROL..=B).for_each(|_| vmm.add_ring());
        Self(vmm)
    }

    /// Offers a command laid out as Linux does it.
    pub(crate) fn send(
        &mut self,
        ring: usize,
        slot: u64,
        lun: LunAddress,
        cdb: &[u8],
        data: &[Buffer],
    ) -> u16 {
        let place = HEADERS + 256 * slot;
        self.put(place, &header(lun, slot, cdb));
        self.put(place + 64, &[UNTOUCHED; RESPONSE as usize]);
        let mut chain =
            vec![Buffer::readable(place, HEADER), Buffer::writable(place + 64, RESPONSE)];
        chain.extend(data);
        chain.sort_by_key(|buffer| buffer.flags);
        self.offer(ring, &chain)
    }

    pub(crate) fn end(&self, slot: u64) -> End {
        match self.get(HEADERS + 256 * slot + 64, 32)[..] {
            [0, 0, 0, 0, _, _, _, _, 0, 0, 0, 0, ..] => End::Good,
            [18, 0, 0, 0, _, _, _, _, 0, 0, 2, 0, ref sense @ ..] => {
                End::Check(sense[2], u16::from_be_bytes([sense[12], sense[13]]))
            }
            [_, _, _, _, _, _, _, _, _, _, status, 0, ..] => End::Status(status),
            ref other => End::Response(other[11]),
        }
    }

    fn residual(&self, slot: u64) -> u32 {
        u32::from_le_bytes(self.get(HEADERS + 256 * slot + 68, 4).try_into().unwrap())
    }

    /// Runs one command in slot 0, and returns its end and its used length.
    fn execute(&mut self, lun: LunAddress, cdb: &[u8], data: &[Buffer]) -> (End, u32) {
        let id = self.send(A, 0, lun, cdb, data);
        let used = self.reap(A);
        assert_eq!(used.id, id);
        (self.end(0), used.len)
    }

    /// Runs a command with `data` for the disk.
    fn tell(&mut self, lun: LunAddress, cdb: &[u8], data: &[u8]) -> End {
        self.put(DATA, data);
        let buffer = [Buffer::readable(DATA, data.len().try_into().unwrap())];
        self.execute(lun, cdb, if data.is_empty() { &[] } else { &buffer }).0
    }

    /// Runs a command that must succeed, and returns its data.
    #[track_caller]
    fn ask(&mut self, lun: LunAddress, cdb: &[u8], room: u32) -> Vec<u8> {
        let (end, used) = self.execute(lun, cdb, &[Buffer::writable(DATA, room)]);
        assert_eq!((end, used), (End::Good, RESPONSE + room - self.residual(0)));
        self.get(DATA, (used - RESPONSE).into())
    }

    #[track_caller]
    fn blocks(&mut self, lun: LunAddress, lba: u32, count: u16) -> Vec<u8> {
        self.ask(lun, &ten(READ, 0, lba, count), 512 * u32::from(count))
    }

    fn ready(&mut self, lun: LunAddress) -> End {
        self.tell(lun, &TEST_UNIT_READY, &[])
    }

    /// Sets a byte of a mode page.
    fn select(&mut self, lun: LunAddress, page: u8, byte: usize, value: u8) {
        let mut list = self.ask(lun, &[0x1a, 8, page, 0, 255], 255);
        list[4 + byte] = value;
        let cdb = [0x15, 0x10, 0, 0, list.len().try_into().unwrap()];
        assert_eq!(self.tell(lun, &cdb, &list), End::Good);
    }

    /// Gives the event queue a buffer, and returns the event's type, LUN and reason.
    fn next_event(&mut self) -> (u32, [u8; 8], u32) {
        self.offer(EVENTS, &[Buffer::writable(DATA - 16, 16)]);
        self.take_event()
    }

    fn take_event(&mut self) -> (u32, [u8; 8], u32) {
        assert_eq!(self.reap(EVENTS).len, 16);
        let event = self.get(DATA - 16, 16);
        let word = |at: usize| u32::from_le_bytes(event[at..at + 4].try_into().unwrap());
        (word(0), event[4..12].try_into().unwrap(), word(12))
    }
}

impl Deref for Guest {
    type Target = Vmm;

    fn deref(&self) -> &Vmm {
        &self.0
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Vmm {
        &mut self.0
    }
}
