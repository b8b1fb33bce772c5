//! A VM's load in small steps, so that one CPU can keep several VMs busy.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use driver::{Buffer, Driver, INDIRECT};
use fastrand::Rng;
use guest_mem::GuestAddr;
use vmm_sys_util::eventfd::EventFd;

use crate::front_end::{FrontEnd, RING_BYTES, RING_SIZE};

/// Guest memory has the rings, then each request's table, header and status, then the data.
const PLACES: u64 = 1 << 20;
const PLACE_BYTES: u64 = 128;
const DATA: u64 = 2 << 20;

/// The most chains that one step takes back and offers again.
const STEP: usize = 16;

/// A frame of the largest usual size, after virtio-net's header.
const NET_HEADER: u32 = 12;
const FRAME: u32 = NET_HEADER + 1514;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    /// Reads of this many bytes at random places.
    Read(u32),
    /// Frames to [`RECEIVER`].
    Send,
    Receive,
}

/// The address of whoever receives.
pub(super) const RECEIVER: [u8; 6] = [2, 0, 0, 0, 0, 2];

struct Ring {
    driver: Driver,
    kick: EventFd,
    /// The slot of each chain in flight.
    slots: [usize; RING_SIZE as usize],
    idle: Vec<usize>,
}

pub(super) struct Vm {
    work: Work,
    disk_len: u64,
    rings: Vec<Ring>,
    next_ring: usize,
    /// Each slot's one descriptor.
    chains: Vec<Buffer>,
    rng: Rng,
    front_end: FrontEnd,
    /// The requests or frames that have come back.
    pub(super) completed: u32,
}

fn place(slot: usize) -> u64 {
    PLACES + PLACE_BYTES * slot as u64
}

impl Vm {
    pub(super) fn connect(
        socket: &Path,
        work: Work,
        queues: u16,
        depth: usize,
        disk_len: u64,
    ) -> Result<Self> {
        let len = if let Work::Read(len) = work { len } else { FRAME };
        let data = |slot: usize| DATA + u64::from(len.next_multiple_of(2048)) * slot as u64;
        let mut front_end = FrontEnd::connect(socket, INDIRECT, data(usize::from(queues) * depth))?;
        if let Work::Read(_) = work {
            front_end.keep_inflight_log(queues)?;
        }
        let (mut rings, mut chains) = (Vec::new(), Vec::new());
        for queue in 0..queues {
            let index = queue + u16::from(work == Work::Send);
            let (mut driver, kick) = front_end.start_ring(index, RING_BYTES * u64::from(queue))?;
            driver.want_interrupts(false);
            let idle: Vec<_> = (chains.len()..chains.len() + depth).collect();
            for &slot in &idle {
                let (at, buffer) = (place(slot), Buffer::writable(data(slot), len));
                let head = [RECEIVER, [2, 0, 0, 0, 0, 1]];
                front_end.memory.write(GuestAddr(buffer.addr + u64::from(NET_HEADER)), &head)?;
                chains.push(match work {
                    Work::Read(_) => driver.table(
                        at + 64,
                        &[Buffer::readable(at, 16), buffer, Buffer::writable(at + 16, 1)],
                    ),
                    Work::Send => Buffer::readable(buffer.addr, len),
                    Work::Receive => buffer,
                });
            }
            rings.push(Ring { driver, kick, slots: [0; _], idle });
        }
        Ok(Self {
            work,
            disk_len,
            rings,
            next_ring: 0,
            chains,
            rng: Rng::with_seed(1),
            front_end,
            completed: 0,
        })
    }

    /// Takes back some of what one queue has done, and fills that queue up again.
    pub(super) fn step(&mut self) -> Result<()> {
        self.next_ring = if self.next_ring + 1 < self.rings.len() { self.next_ring + 1 } else { 0 };
        let (ring, memory) = (&mut self.rings[self.next_ring], &self.front_end.memory);
        for used in std::iter::from_fn(|| ring.driver.take()).take(STEP) {
            if let Work::Read(len) = self.work {
                ensure!(used.len == len + 1, "a read failed");
            }
            ring.idle.push(ring.slots[usize::from(used.id)]);
            self.completed += 1;
        }
        if ring.idle.is_empty() {
            return Ok(());
        }
        for slot in ring.idle.drain(..) {
            if let Work::Read(len) = self.work {
                let offset = self.rng.u64(..self.disk_len / u64::from(len)) * u64::from(len);
                memory.write(GuestAddr(place(slot)), &[0, (offset / 512).to_le()])?;
            }
            let id = ring.driver.offer(&[self.chains[slot]]).context("the ring is full")?;
            ring.slots[usize::from(id)] = slot;
        }
        if ring.driver.must_kick() {
            ring.kick.write(1)?;
        }
        Ok(())
    }
}
