//! Frames for a switch, at a fraction of testpmd's cost, so that the switch is the limit.
//!
//! Like testpmd, it writes the header of each frame that it sends and reads that of each that it
//! receives, so those cross between the CPUs.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use vhost::vhost_user::Frontend;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::ring::{Memory, Ring, SIZE};

/// `VERSION_1` and `MRG_RXBUF`; `RING_PACKED` and `IN_ORDER`.
const SPLIT: u64 = 1 << 32 | 1 << 15;
const PACKED: u64 = SPLIT | 1 << 34 | 1 << 35;

const MEMORY_BYTES: usize = size_of::<[Memory; 2]>().next_multiple_of(2 << 20);
const FRAME_BYTES: u16 = 64;

/// The frames on their way in each direction, and in one burst.
const WINDOW: usize = SIZE / 2;
pub(super) const BURST: usize = 64;

/// A guest with one queue pair, which sends 64-byte frames.
pub struct Station {
    /// Not really static: they are in `memory`, and never leave this structure.
    pub(super) receive: Ring<'static>,
    pub(super) transmit: Ring<'static>,
    pub(super) kick: EventFd,
    _frontend: Frontend,
    _memory: Mapped,
}

struct Mapped(*mut std::ffi::c_void);

// SAFETY: the pages hold only atomics.
unsafe impl Send for Mapped {}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the rings that point into it are gone.
        let _ = unsafe { munmap(self.0, MEMORY_BYTES) };
    }
}

impl Station {
    /// Attaches to a back end, with packed rings in order or with split ones.
    pub fn connect(socket: &Path, packed: bool, huge_pages: bool) -> Result<Self> {
        Self::sending(FRAME_BYTES, socket, packed, huge_pages)
    }

    /// A generator for frames of up to 2 KiB.
    pub fn sending(frame_len: u16, socket: &Path, packed: bool, huge_pages: bool) -> Result<Self> {
        let pages = if huge_pages { MemfdFlags::HUGETLB } else { MemfdFlags::empty() };
        let file = File::from(memfd_create("station", MemfdFlags::CLOEXEC | pages)?);
        file.set_len(MEMORY_BYTES as u64)?;
        let (len, access) = (MEMORY_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: it is a new mapping, of a file that no one shortens.
        let memory = Mapped(unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, &file, 0)? });
        // SAFETY: it is large enough and aligned, and any bits are valid atomics.
        let [receive, transmit] = unsafe { &*memory.0.cast::<[Memory; 2]>() };
        let mut receive = Ring::new(receive, packed, None);
        let transmit = Ring::new(transmit, packed, Some(frame_len));
        receive.offer(SIZE, |_| {});

        let frontend = Frontend::connect(socket, 2)?;
        let features = if packed { PACKED } else { SPLIT };
        frontend.set_owner()?;
        ensure!(frontend.get_features()? & features == features, "the back end lacks a feature");
        frontend.set_features(features)?;
        let start = memory.0.addr() as u64;
        frontend.set_mem_table(&[VhostUserMemoryRegionInfo {
            guest_phys_addr: start,
            memory_size: MEMORY_BYTES as u64,
            userspace_addr: start,
            mmap_offset: 0,
            mmap_handle: file.as_raw_fd(),
        }])?;
        let kick = EventFd::new(EFD_NONBLOCK)?;
        for (index, ring) in [&receive, &transmit].into_iter().enumerate() {
            let [desc_table_addr, avail_ring_addr, used_ring_addr] = ring.areas();
            let areas = VringConfigData {
                desc_table_addr,
                avail_ring_addr,
                used_ring_addr,
                ..Default::default()
            };
            frontend.set_vring_num(index, SIZE.try_into()?)?;
            frontend.set_vring_base(index, if packed { 0x8000 } else { 0 })?;
            frontend.set_vring_addr(index, &areas)?;
            frontend.set_vring_call(index, &EventFd::new(EFD_NONBLOCK)?)?;
            frontend.set_vring_kick(index, &kick)?;
        }
        // The answer shows that all of the above is done.
        frontend.get_features()?;
        Ok(Self { receive, transmit, kick, _frontend: frontend, _memory: memory })
    }
}

/// Two stations that keep frames going to each other.
pub struct Generator {
    stations: [Station; 2],
    /// How many addresses each has.
    macs: u64,
    frames: u64,
}

/// The `nth` address of a station, with its first byte lowest.
pub(super) fn mac(station: usize, nth: u64) -> u64 {
    2 | (station as u64 + 1) << 8 | nth << 16
}

impl Generator {
    /// Each station sends from `macs` addresses, to as many at the other, in a scattered order.
    pub fn new(stations: [Station; 2], macs: u32) -> Self {
        Self { stations, macs: macs.into(), frames: 0 }
    }

    /// Changes how many addresses each station uses.
    pub fn set_macs(&mut self, macs: u32) {
        self.macs = macs.into();
    }

    /// Runs for `warmup` and then for `length`, and returns the frames received a second in that.
    pub fn run(&mut self, warmup: Duration, length: Duration) -> Result<f64> {
        // A switch that was not ready may have lost frames, which would shrink the window.
        let mut in_flight = [0; 2];
        self.exchange(warmup / 2, &mut in_flight, WINDOW)?;
        self.exchange(warmup / 8, &mut in_flight, 0)?;
        in_flight = [0; 2];
        self.exchange(warmup / 4, &mut in_flight, WINDOW)?;
        let rate = self.exchange(length, &mut in_flight, WINDOW)?;
        self.exchange(warmup / 8, &mut in_flight, 0)?;
        Some(rate).filter(|&rate| rate > 0.0).context("no frames cross the switch")
    }

    /// All the frames that have been received.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    fn exchange(
        &mut self,
        time: Duration,
        in_flight: &mut [usize; 2],
        window: usize,
    ) -> Result<f64> {
        let (start, before, macs) = (Instant::now(), self.frames, self.macs);
        let (mut random, mut strays) = (self.frames, 0);
        while start.elapsed() < time {
            for (own, other) in [(0, 1), (1, 0)].into_iter().cycle().take(32) {
                let Station { receive, transmit, kick, .. } = &mut self.stations[own];
                let received = receive.take(BURST, |buffer| {
                    strays += u64::from(buffer.frame[0].load(Relaxed) & 0xffff != mac(own, 0));
                });
                if received > 0 {
                    receive.offer(received, |_| {});
                    in_flight[own] = in_flight[own].saturating_sub(received);
                    self.frames += received as u64;
                }
                if transmit.room() < BURST {
                    transmit.take(SIZE, |_| {});
                }
                if in_flight[other] + BURST <= window && transmit.room() >= BURST {
                    transmit.offer(BURST, |buffer| {
                        random = random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                        let pick = |shift: u32| ((random >> shift & 0xff_ffff) * macs) >> 24;
                        buffer.address(mac(other, pick(40)), mac(own, pick(16)));
                    });
                    in_flight[other] += BURST;
                }
                if window > 0 && transmit.must_kick() {
                    kick.write(1)?;
                }
            }
        }
        ensure!(strays == 0, "{strays} frames came to the wrong station");
        Ok((self.frames - before) as f64 / start.elapsed().as_secs_f64())
    }
}
