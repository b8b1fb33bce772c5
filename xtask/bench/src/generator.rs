//! Random 4 KiB I/O, for virtio-blk and virtio-scsi alike, on as many disks as a CPU can serve.
//!
//! It polls one split ring a disk. Each request is an indirect table that is written once, so sending
//! it costs only its header and one descriptor, and the generator is not what limits the rate.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use driver::{Buffer, Driver, EVENT_IDX, INDIRECT};
use fastrand::Rng;
use guest_mem::{GuestAddr, Lease};
use vmm_sys_util::eventfd::EventFd;

use super::front_end::{FrontEnd, RING_SIZE};
use super::pairs::Schedule;

pub(super) const MOST_DEPTH: usize = 64;
pub(super) const REQUEST_LEN: u32 = 4096;
const REQUEST_SECTORS: u32 = REQUEST_LEN / 512;

/// The most requests that one step takes back and sends again.
const STEP: u32 = 16;

/// Guest memory has the ring, then each slot's tables for a read and for a write, its header and
/// status, and its data.
const TABLES: [u64; 2] = [64 << 10, 96 << 10];
const HEADERS: u64 = 128 << 10;
const DATA: u64 = 256 << 10;
const MEMORY_SIZE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Blk,
    Scsi,
}

/// The load on each disk.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) depth: usize,
    pub(super) read_percent: u32,
}

/// One disk's driver. It has nothing in flight between runs.
pub(super) struct Generator {
    protocol: Protocol,
    /// How many requests' worth the disk has.
    places: u32,
    memory: Lease,
    driver: Driver,
    kick: EventFd,
    rng: Rng,
    /// The slot of each chain in flight.
    slots: [usize; RING_SIZE as usize],
    in_flight: usize,
    tables: [[Buffer; 2]; MOST_DEPTH],
    _front_end: FrontEnd,
}

impl Protocol {
    /// A slot's header and its response, as far apart as in Linux's own structures.
    fn ends(self, slot: usize) -> [Buffer; 2] {
        let at = HEADERS + 256 * slot as u64;
        match self {
            Self::Blk => [Buffer::readable(at, 16), Buffer::writable(at + 16, 1)],
            Self::Scsi => [Buffer::readable(at + 16, 51), Buffer::writable(at + 75, 108)],
        }
    }

    fn chain(self, slot: usize, buffer: usize, writes: bool) -> [Buffer; 3] {
        let [header, response] = self.ends(slot);
        let data = DATA + u64::from(REQUEST_LEN) * buffer as u64;
        match (self, writes) {
            (_, true) => [header, Buffer::readable(data, REQUEST_LEN), response],
            (Self::Blk, false) => [header, Buffer::writable(data, REQUEST_LEN), response],
            (Self::Scsi, false) => [header, response, Buffer::writable(data, REQUEST_LEN)],
        }
    }
}

/// The requests a second of all `disks`, from this thread. Any request that fails is an error.
pub(super) fn iops(disks: &mut [Generator], load: Load, schedule: Schedule) -> Result<f64> {
    for disk in disks.iter_mut() {
        (0..load.depth).try_for_each(|slot| disk.send_random(slot, load))?;
        disk.notify()?;
    }
    run(disks, load, schedule.warmup)?;
    let rate = run(disks, load, schedule.length)?;
    disks.iter_mut().try_for_each(Generator::drain)?;
    ensure!(rate > 0.0, "no request completed");
    Ok(rate)
}

fn run(disks: &mut [Generator], load: Load, length: Duration) -> Result<f64> {
    let (start, mut completed, rounds) = (Instant::now(), 0, 64_usize.div_ceil(disks.len()));
    while start.elapsed() < length {
        for _ in 0..rounds {
            for disk in disks.iter_mut() {
                completed += disk.step(load)?;
            }
        }
    }
    Ok(f64::from(completed) / start.elapsed().as_secs_f64())
}

/// Writes every place of `disks`, which have one size, all at the same time.
pub(super) fn fill(disks: &mut [Generator]) -> Result<()> {
    let places: Vec<_> = (0..disks[0].places).collect();
    for batch in places.chunks(MOST_DEPTH) {
        for disk in disks.iter_mut() {
            batch.iter().enumerate().try_for_each(|(slot, &place)| disk.send(slot, place, true))?;
            disk.notify()?;
        }
        disks.iter_mut().try_for_each(Generator::drain)?;
    }
    Ok(())
}

impl Generator {
    /// Sets a disk of `size` bytes up as QEMU would, in-flight log included. Its requests share so
    /// many `buffers`.
    pub(super) fn connect(
        socket: &Path,
        protocol: Protocol,
        size: u64,
        buffers: usize,
    ) -> Result<Self> {
        let mut front_end = FrontEnd::connect(socket, INDIRECT | EVENT_IDX, MEMORY_SIZE)?;
        let ring = if protocol == Protocol::Scsi { 2 } else { 0 };
        front_end.keep_inflight_log(ring + 1)?;
        let (mut driver, kick) = front_end.start_ring(ring, 0)?;
        driver.want_interrupts(false);
        let memory = front_end.memory.clone();

        let (mut rng, mut data) = (Rng::new(), vec![0; REQUEST_LEN as usize * MOST_DEPTH]);
        rng.fill(&mut data);
        memory.write(GuestAddr(DATA), &data[..])?;
        let tables = std::array::from_fn(|slot| {
            [false, true].map(|writes| {
                let at = TABLES[usize::from(writes)] + 64 * slot as u64;
                driver.table(at, &protocol.chain(slot, slot % buffers, writes))
            })
        });
        Ok(Self {
            protocol,
            places: u32::try_from(size / 512)? / REQUEST_SECTORS,
            memory,
            driver,
            kick,
            rng,
            slots: [0; _],
            in_flight: 0,
            tables,
            _front_end: front_end,
        })
    }

    /// Replaces some of the requests that have completed, and returns how many.
    fn step(&mut self, load: Load) -> Result<u32> {
        let mut completed = 0;
        while completed < STEP
            && let Some(slot) = self.take()?
        {
            self.send_random(slot, load)?;
            completed += 1;
        }
        if completed > 0 {
            self.notify()?;
        }
        Ok(completed)
    }

    fn drain(&mut self) -> Result<()> {
        let start = Instant::now();
        while self.in_flight > 0 {
            ensure!(
                self.take()?.is_some() || start.elapsed() < rig::WAIT_TIMEOUT,
                "a request hangs"
            );
        }
        Ok(())
    }

    fn notify(&mut self) -> Result<()> {
        if self.driver.must_kick() {
            self.kick.write(1)?;
        }
        Ok(())
    }

    /// The slot of a request that has completed.
    fn take(&mut self) -> Result<Option<usize>> {
        let Some(used) = self.driver.take() else { return Ok(None) };
        let slot = self.slots[usize::from(used.id)];
        // SCSI has the transport's response after its status.
        let [status, response]: [u8; 2] = self.memory.read(self.status(slot))?;
        ensure!(
            status == 0 && (self.protocol == Protocol::Blk || response == 0),
            "a request failed"
        );
        self.in_flight -= 1;
        Ok(Some(slot))
    }

    fn send_random(&mut self, slot: usize, load: Load) -> Result<()> {
        let (place, writes) =
            (self.rng.u32(..self.places), self.rng.u32(..100) >= load.read_percent);
        self.send(slot, place, writes)
    }

    /// Writes the header, and a status that is no success.
    fn send(&mut self, slot: usize, place: u32, writes: bool) -> Result<()> {
        let (sector, header) =
            (place * REQUEST_SECTORS, GuestAddr(self.protocol.ends(slot)[0].addr));
        match self.protocol {
            Protocol::Blk => {
                self.memory.write(header, &[writes.into(), sector.into()].map(u64::to_le))?;
            }
            Protocol::Scsi => {
                // The LUN, the tag, then three bytes of zeros and a READ (10) or WRITE (10).
                let opcode: u64 = if writes { 0x2a } else { 0x28 };
                let (tag, lba) = (slot as u64, u64::from(sector.swap_bytes()));
                let words = [0x40_0001, tag, opcode << 24 | lba << 40, lba >> 24 | 8 << 24, 0, 0];
                for (at, word) in (header.0..).step_by(8).zip(words) {
                    self.memory.write(GuestAddr(at), &word.to_le())?;
                }
            }
        }
        self.memory.write(self.status(slot), &u8::MAX)?;
        let table = self.tables[slot][usize::from(writes)];
        self.slots[usize::from(self.driver.offer(&[table]).context("the ring is full")?)] = slot;
        self.in_flight += 1;
        Ok(())
    }

    fn status(&self, slot: usize) -> GuestAddr {
        let response = self.protocol.ends(slot)[1].addr;
        GuestAddr(if self.protocol == Protocol::Scsi { response + 10 } else { response })
    }
}
