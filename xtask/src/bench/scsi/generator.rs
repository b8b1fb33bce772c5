//! Random 4 KiB I/O at depth 32, for virtio-blk and virtio-scsi alike.
//!
//! It polls one split ring. Each request is an indirect table that is written once, so sending it
//! costs only its header and one descriptor, and the generator is not what limits the rate.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use driver::{Buffer, Driver, EVENT_IDX, INDIRECT};
use fastrand::Rng;
use guest_mem::{GuestAddr, Lease};
use vmm_sys_util::eventfd::EventFd;

use super::DISK_LEN;
use crate::bench::front_end::{FrontEnd, RING_SIZE};
use crate::bench::pairs::Schedule;

const DEPTH: u64 = 32;
const REQUEST_LEN: u32 = 4096;

/// Guest memory has the ring, then each request's table, its header and status, and its data.
const TABLES: u64 = 64 << 10;
const HEADERS: u64 = 128 << 10;
const DATA: u64 = 256 << 10;
const MEMORY_SIZE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Blk,
    Scsi,
}

pub(super) struct Generator {
    protocol: Protocol,
    writes: bool,
    memory: Lease,
    driver: Driver,
    kick: EventFd,
    rng: Rng,
    /// The slot of each chain in flight.
    slots: [u64; RING_SIZE as usize],
    tables: Vec<Buffer>,
    _front_end: FrontEnd,
}

impl Protocol {
    /// A slot's header and its response, as far apart as in Linux's own structures.
    fn ends(self, slot: u64) -> [Buffer; 2] {
        let at = HEADERS + 256 * slot;
        match self {
            Self::Blk => [Buffer::readable(at, 16), Buffer::writable(at + 16, 1)],
            Self::Scsi => [Buffer::readable(at + 16, 51), Buffer::writable(at + 75, 108)],
        }
    }

    fn chain(self, slot: u64, writes: bool) -> [Buffer; 3] {
        let ([header, response], data) = (self.ends(slot), DATA + u64::from(REQUEST_LEN) * slot);
        match (self, writes) {
            (_, true) => [header, Buffer::readable(data, REQUEST_LEN), response],
            (Self::Blk, false) => [header, Buffer::writable(data, REQUEST_LEN), response],
            (Self::Scsi, false) => [header, response, Buffer::writable(data, REQUEST_LEN)],
        }
    }
}

impl Generator {
    /// Sets a device up as QEMU would, in-flight log included.
    pub(super) fn connect(socket: &Path, protocol: Protocol, writes: bool) -> Result<Self> {
        let mut front_end = FrontEnd::connect(socket, INDIRECT | EVENT_IDX, MEMORY_SIZE)?;
        let ring = if protocol == Protocol::Scsi { 2 } else { 0 };
        front_end.keep_inflight_log(ring + 1)?;
        let (driver, kick) = front_end.start_ring(ring, 0)?;
        let memory = front_end.memory.clone();

        let (mut rng, mut data) =
            (Rng::with_seed(1), vec![0; (u64::from(REQUEST_LEN) * DEPTH).try_into()?]);
        rng.fill(&mut data);
        memory.write(GuestAddr(DATA), &data[..])?;
        let table = |slot| driver.table(TABLES + 64 * slot, &protocol.chain(slot, writes));
        let (tables, slots) = ((0..DEPTH).map(table).collect(), [0; _]);
        Ok(Self {
            protocol,
            writes,
            memory,
            driver,
            kick,
            rng,
            slots,
            tables,
            _front_end: front_end,
        })
    }

    /// Any request that fails is an error.
    pub(super) fn iops(mut self, schedule: Schedule) -> Result<f64> {
        self.driver.want_interrupts(false);
        (0..DEPTH).try_for_each(|slot| self.send(slot))?;
        self.kick.write(1)?;
        self.run(schedule.warmup)?;
        self.run(schedule.length)
    }

    fn run(&mut self, length: Duration) -> Result<f64> {
        let (start, mut completed) = (Instant::now(), 0_u32);
        while start.elapsed() < length {
            for _ in 0..64 {
                let before = completed;
                while let Some(used) = self.driver.take() {
                    let slot = self.slots[usize::from(used.id)];
                    ensure!(self.succeeded(slot)?, "a request failed");
                    self.send(slot)?;
                    completed += 1;
                    if completed - before == 16 {
                        break;
                    }
                }
                if completed != before && self.driver.must_kick() {
                    self.kick.write(1)?;
                }
            }
        }
        ensure!(completed > 0, "no request completed");
        Ok(f64::from(completed) / start.elapsed().as_secs_f64())
    }

    /// Writes the header, and a status that is no success.
    fn send(&mut self, slot: u64) -> Result<()> {
        let sector = u32::try_from(self.rng.usize(..DISK_LEN / REQUEST_LEN as usize))? * 8;
        let header = GuestAddr(self.protocol.ends(slot)[0].addr);
        match self.protocol {
            Protocol::Blk => {
                self.memory.write(header, &[self.writes.into(), sector.into()].map(u64::to_le))?;
            }
            Protocol::Scsi => {
                // The LUN, the tag, then three bytes of zeros and a READ (10) or WRITE (10).
                let opcode: u64 = if self.writes { 0x2a } else { 0x28 };
                let lba = u64::from(sector.swap_bytes());
                let words = [0x40_0001, slot, opcode << 24 | lba << 40, lba >> 24 | 8 << 24, 0, 0];
                for (at, word) in (header.0..).step_by(8).zip(words) {
                    self.memory.write(GuestAddr(at), &word.to_le())?;
                }
            }
        }
        self.memory.write(self.status(slot), &u8::MAX)?;
        let table = self.tables[usize::try_from(slot)?];
        self.slots[usize::from(self.driver.offer(&[table]).context("the ring is full")?)] = slot;
        Ok(())
    }

    fn status(&self, slot: u64) -> GuestAddr {
        let response = self.protocol.ends(slot)[1].addr;
        GuestAddr(if self.protocol == Protocol::Scsi { response + 10 } else { response })
    }

    /// SCSI has the transport's response after its status.
    fn succeeded(&self, slot: u64) -> Result<bool> {
        let [status, response]: [u8; 2] = self.memory.read(self.status(slot))?;
        Ok(status == 0 && (self.protocol == Protocol::Blk || response == 0))
    }
}
