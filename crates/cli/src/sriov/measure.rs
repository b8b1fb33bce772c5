//! Times the switch between two virtio rings, whose frames are written and read on another CPU.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use executor::{Core, PollMode};
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use sriov::advisor::Cost;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use virtq::{Areas, QueueConfig, RingError};
use vswitch::virtio::{Receive, Transmit, Transport};
use vswitch::{PortConfig, Source, Switch, SwitchConfig};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use crate::Failure;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SIZES: [u16; 2] = [64, 1518];
const ROUNDS: u16 = 100;
const RING: u16 = 1024;

/// The virtio header's bytes, and an odd number of cache lines for each buffer.
const HEADER: u16 = 12;
const BUFFER: u32 = 33 * 64;

/// Each ring has this much memory: its areas, and then its buffers.
const SPAN: u64 = 4 << 20;
const AVAILABLE: u64 = 16 << 10;
const USED: u64 = 32 << 10;
const BUFFERS: u64 = 64 << 10;
const RINGS: [u64; 2] = [0, SPAN];

/// Where an available ring has its index and its entries (virtio 1.2, 2.7.6).
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

const FROM: [u8; 6] = [2, 0, 0, 0, 0, 1];
const TO: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// A descriptor of a split ring (virtio 1.2, 2.7.5).
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Descriptor {
    address: U64,
    len: U32,
    flags: U16,
    next: U16,
}

/// The simulated guests poll, so they need no interrupts, and they never break a ring.
struct Polled;

impl Transport for Polled {
    fn interrupt(&mut self) {}

    fn failed(&mut self, _: RingError) {}
}

/// The line through the costs of the shortest frames and the longest.
pub(super) fn switch() -> Result<Cost, Failure> {
    let time = |size| time(size).map_err(|error| format!("cannot time the switch: {error}"));
    let ([short, long], quick, slow) = (SIZES.map(f64::from), time(SIZES[0])?, time(SIZES[1])?);
    let per_byte = ((slow - quick) / (long - short)).clamp(0.0, quick / short);
    Ok(Cost::new((quick - per_byte * short).max(0.0), per_byte))
}

/// Nanoseconds a frame, in the median round.
fn time(size: u16) -> Outcome<f64> {
    let memory = Mapping::anonymous_huge(usize::try_from(2 * SPAN)?)?;
    let memory = MemoryMap::new().with(Region::new(GuestAddr(0), memory))?;
    let cpus = executor::allowed_cpus()?;
    let core = |cpu: Option<&usize>| Core::spawn("measure", cpu.copied(), PollMode::Adaptive);
    let (guests, switch) = (core(cpus.first())?, core(cpus.last())?);
    let ((offered, offers), (moved, moves)) = (mpsc::channel(), mpsc::channel());
    let ((report, result), shared) = (mpsc::channel(), memory.clone());
    // If the guests fail, the switch reports that they have gone.
    guests.handle().send(move |_| drop(play_guests(&shared.lease(), size, &offered, &moves)));
    switch.handle().send(move |_| drop(report.send(forward(&memory, &offers, &moved))));
    result.recv()?
}

fn buffer(ring: u64, nth: u16) -> GuestAddr {
    GuestAddr(ring + BUFFERS + u64::from(nth) * u64::from(BUFFER))
}

fn play_guests(
    memory: &Lease,
    size: u16,
    offered: &Sender<()>,
    moves: &Receiver<()>,
) -> Outcome<()> {
    let [sender, receiver] = RINGS;
    let kinds = [(sender, u32::from(HEADER + size), 0), (receiver, BUFFER, VRING_DESC_F_WRITE)];
    for (nth, (ring, len, flags)) in (0..RING).flat_map(|nth| kinds.map(|kind| (nth, kind))) {
        let (address, flags) = (buffer(ring, nth).0.into(), u16::try_from(flags)?.into());
        let descriptor = Descriptor { address, len: len.into(), flags, next: 0.into() };
        let place = |size: usize| u64::from(nth) * size as u64;
        memory.write(GuestAddr(ring + place(size_of::<Descriptor>())), &descriptor)?;
        let entry = ring + AVAILABLE + ENTRIES + place(size_of::<u16>());
        memory.write(GuestAddr(entry), &U16::new(nth))?;
    }
    let mut frame = [&[0; HEADER as usize][..], &TO, &FROM].concat();
    frame.resize(usize::from(HEADER + size), 0);
    for round in 1..=ROUNDS {
        for nth in 0..RING {
            std::hint::black_box(memory.read::<[u8; 64]>(buffer(receiver, nth))?);
            memory.write(buffer(sender, nth), &frame[..])?;
        }
        for ring in RINGS {
            memory
                .write(GuestAddr(ring + AVAILABLE + INDEX), &U16::new(round.wrapping_mul(RING)))?;
        }
        offered.send(())?;
        moves.recv()?;
    }
    Ok(())
}

fn forward(memory: &MemoryMap, offers: &Receiver<()>, moved: &Sender<()>) -> Outcome<f64> {
    let [sender, receiver] = RINGS.map(|ring| {
        let [descriptors, driver, device] = [0, AVAILABLE, USED].map(|at| GuestAddr(ring + at));
        QueueConfig::new(RING, Areas::new(descriptors, driver, device), 1 << VIRTIO_F_VERSION_1)
    });
    let switch = Switch::new(SwitchConfig::new())?;
    let from = switch.add_port("from", PortConfig::new())?;
    let to = switch.add_port("to", PortConfig::new())?;
    to.announce(TO.into());
    let _attached = to.attach(0, Receive::new(&receiver, memory, Polled)?);
    let (mut queue, mut ingress) = (Transmit::new(&sender, memory, Polled)?, from.ingress(0));
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        offers.recv()?;
        let start = Instant::now();
        while ingress.quota(start).is_ok_and(|quota| queue.pull(&mut ingress, quota, start)) {}
        times.push(start.elapsed());
        moved.send(())?;
    }
    if to.stats().frames_out != u64::from(ROUNDS) * u64::from(RING) {
        return Err("frames were lost".into());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e9 / f64::from(RING))
}
