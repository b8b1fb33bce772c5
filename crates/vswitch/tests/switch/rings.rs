//! From one guest's ring to another's.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use driver::{Buffer, Driver, INDIRECT, PACKED};
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use virtq::{Areas, QueueConfig, RingError};
use vswitch::virtio::{Receive, Transmit, Transport};
use vswitch::{Attached, Port, PortConfig, Reason, Source, Switch};

use crate::fixture::{BROADCAST, frame, hosts, mac, switch};

const VERSION_1: u64 = 1 << 32;
const MERGES: u64 = 1 << 15;
const DATA: u64 = 1 << 20;
const STRIDE: u64 = 16 << 10;

#[derive(Clone, Default)]
struct Signals(Arc<Mutex<(usize, Option<RingError>)>>);

impl Transport for Signals {
    fn interrupt(&mut self) {
        self.0.lock().unwrap().0 += 1;
    }

    fn failed(&mut self, cause: RingError) {
        self.0.lock().unwrap().1 = Some(cause);
    }
}

/// A guest with one ring.
struct Guest {
    port: Port,
    map: MemoryMap,
    memory: Lease,
    driver: Driver,
    config: QueueConfig,
    signals: Signals,
    header_len: usize,
    /// The buffers of each chain that is on offer, oldest first.
    chains: std::collections::VecDeque<Vec<Buffer>>,
    next_place: u64,
}

impl Guest {
    fn new(switch: &Switch, name: &str, features: u64) -> Self {
        let ram = Region::new(GuestAddr(0), Mapping::anonymous(64 << 20).unwrap());
        let map = MemoryMap::new().with(ram).unwrap();
        let (memory, port) = (map.lease(), switch.add_port(name, PortConfig::new()).unwrap());
        let driver = Driver::new(&memory, 0, 1024, features);
        let [descriptors, driver_area, device_area] = driver.areas();
        let config =
            QueueConfig::new(1024, Areas::new(descriptors, driver_area, device_area), features);
        let header_len = if features & (VERSION_1 | MERGES) == 0 { 10 } else { 12 };
        let (signals, chains) = Default::default();
        Self { port, map, memory, driver, config, signals, header_len, chains, next_place: 0 }
    }

    fn listen(&self) -> Attached<Receive<Signals>> {
        self.port.attach(0, Receive::new(&self.config, &self.map, self.signals.clone()).unwrap())
    }

    /// Buffers of these lengths, with gaps between them.
    fn place(&mut self, lens: &[usize], buffer: fn(u64, u32) -> Buffer) -> Vec<Buffer> {
        self.next_place = (self.next_place + 1) % 2048;
        let mut at = DATA + self.next_place * STRIDE + 256;
        let next = |&len: &usize| {
            at += len as u64 + 3;
            buffer(at - len as u64 - 3, len.try_into().unwrap())
        };
        lens.iter().map(next).collect()
    }

    fn offer_room(&mut self, lens: &[usize]) {
        let buffers = self.place(lens, Buffer::writable);
        self.driver.offer(&buffers).unwrap();
        self.chains.push_back(buffers);
    }

    /// Offers a frame that is cut into buffers at `cuts`, through a table if there are several.
    fn offer_frame(&mut self, frame: &[u8], cuts: &[usize]) {
        let bytes = [&vec![0; self.header_len], frame].concat();
        let ends: Vec<_> =
            [0].iter().chain(cuts).chain([&bytes.len()]).map(|&at| at.min(bytes.len())).collect();
        let lens: Vec<_> = ends.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let mut buffers = self.place(&lens, Buffer::readable);
        for (buffer, pair) in buffers.iter().zip(ends.windows(2)) {
            self.memory.write(GuestAddr(buffer.addr), &bytes[pair[0]..pair[1]]).unwrap();
        }
        if cuts.len() > 1 {
            buffers = vec![self.driver.table(buffers[0].addr - 256, &buffers)];
        }
        self.driver.offer(&buffers).unwrap();
    }

    fn take_chain(&mut self) -> Option<Vec<u8>> {
        let len = self.driver.take()?.len as usize;
        let addresses =
            self.chains.pop_front()?.into_iter().flat_map(|b| b.addr..b.addr + u64::from(b.len));
        Some(addresses.take(len).map(|at| self.memory.read::<u8>(GuestAddr(at)).unwrap()).collect())
    }

    fn take_frame(&mut self) -> Option<Vec<u8>> {
        let mut bytes = self.take_chain()?;
        assert_eq!(bytes[..10], [0; 10]);
        for _ in 1..if self.header_len == 12 { bytes[10] } else { 1 } {
            bytes.extend(self.take_chain().unwrap());
        }
        Some(bytes.split_off(self.header_len))
    }
}

#[test]
fn frames_cross_whole_however_either_driver_cuts_its_buffers() {
    let mut random = fastrand::Rng::with_seed(1);
    let kinds = [VERSION_1 | MERGES, VERSION_1 | MERGES | PACKED, VERSION_1 | PACKED, 0];
    for (sends, receives) in kinds.into_iter().flat_map(|a| kinds.map(|b| (a, b))) {
        let switch = switch();
        let (mut from, mut to) =
            (Guest::new(&switch, "from", sends | INDIRECT), Guest::new(&switch, "to", receives));
        let mut queue = Transmit::new(&from.config, &from.map, from.signals.clone()).unwrap();
        let (mut ingress, _attached) = (from.port.ingress(0), to.listen());
        for _ in 0..12 {
            while to.chains.len() < 300 {
                let shapes: [&[usize]; 4] = match receives & MERGES {
                    0 => [&[9026], &[12, 9014], &[5, 70, 9000], &[10_000]],
                    _ => [&[2048], &[12, 1500], &[76], &[4096]],
                };
                to.offer_room(shapes[random.usize(..4)]);
            }
            let lens = [14, 31, 32, 60, 63, 64, 65, 96, 128, 129, 300, 1514, 2036, 2037, 9014];
            let frames: Vec<_> = (0..random.usize(1..70))
                .map(|_| frame(BROADCAST, mac(1), lens[random.usize(..15)]))
                .collect();
            for frame in &frames {
                let cuts: [&[usize]; 5] = [&[], &[], &[12], &[4, 20, 20, 90], &[76, 77]];
                from.offer_frame(frame, cuts[random.usize(..5)]);
            }
            let now = Instant::now();
            while let Ok(quota) = ingress.quota(now)
                && queue.pull(&mut ingress, quota, now)
            {}
            assert_eq!(std::iter::from_fn(|| from.driver.take()).count(), frames.len());
            assert_eq!(std::iter::from_fn(|| to.take_frame()).collect::<Vec<_>>(), frames);
        }
        let (sent, got) = (from.port.stats(), to.port.stats());
        assert_eq!((got.frames_out, got.bytes_out), (sent.frames_in, sent.bytes_in));
    }
}

#[test]
fn a_receiver_that_is_full_cramped_or_malformed_costs_only_its_own_frames() {
    for layout in [VERSION_1, VERSION_1 | PACKED] {
        let switch = switch();
        let [mut sender, healthy] = hosts(&switch);
        let mut guests = [("full", MERGES), ("cramped", 0), ("malformed", 0)]
            .map(|(name, features)| Guest::new(&switch, name, layout | features));
        let _attached = guests.each_ref().map(Guest::listen);
        let [full, cramped, malformed] = &mut guests;
        (0..3).for_each(|_| full.offer_room(&[600]));
        (0..9).for_each(|_| cramped.offer_room(&[100]));
        malformed.offer_room(&[2048]);
        malformed.driver.offer(&[Buffer::writable(1 << 40, 2048)]);

        let frames = [1000, 1000, 60, 60].map(|len| frame(BROADCAST, mac(1), len));
        sender.send(frames.clone());
        assert_eq!(healthy.inbox.take(), frames);
        let expected =
            [(&[0, 2][..], Reason::Full), (&[2, 3], Reason::SmallBuffer), (&[0], Reason::Broken)];
        for (guest, (got, reason)) in guests.iter_mut().zip(expected) {
            assert!(
                std::iter::from_fn(|| guest.take_frame())
                    .eq(got.iter().map(|&nth| frames[nth].clone()))
            );
            assert_eq!(guest.port.stats().dropped(reason), 4 - got.len() as u64);
            let (interrupts, failure) = *guest.signals.0.lock().unwrap();
            assert!(interrupts > 1);
            assert_eq!(failure.is_some(), reason == Reason::Broken);
        }
    }
}

#[test]
fn frames_that_ask_for_thousands_of_segments_take_a_burst_each() {
    const CSUM: u64 = 1;
    for (segment_size, per_burst) in [(1_u16, 1), (1448, 20)] {
        let switch = switch();
        let mut guest = Guest::new(&switch, "guest", VERSION_1 | CSUM);
        let mut queue = Transmit::new(&guest.config, &guest.map, guest.signals.clone()).unwrap();
        let [low, high] = segment_size.to_le_bytes();
        guest.memory.write(GuestAddr(DATA), &[1, 1, 54, 0, low, high, 34, 0, 16, 0_u8]).unwrap();
        (0..20).for_each(|_| _ = guest.driver.offer(&[Buffer::readable(DATA, 2000)]).unwrap());
        let (mut ingress, now) = (guest.port.ingress(0), Instant::now());
        let quota = ingress.quota(now).unwrap();
        queue.pull(&mut ingress, quota, now);
        assert_eq!(guest.port.stats().frames_in, per_burst);
    }
}

#[test]
fn a_burst_may_fill_more_buffers_than_are_fetched_at_one_time() {
    let switch = switch();
    let [mut sender] = hosts(&switch);
    let mut guest = Guest::new(&switch, "guest", VERSION_1 | MERGES);
    let _attached = guest.listen();
    (0..1024).for_each(|_| guest.offer_room(&[100]));
    let frames = vec![frame(BROADCAST, mac(1), 9000); 12];
    sender.send(frames.clone());
    assert_eq!(std::iter::from_fn(|| guest.take_frame()).collect::<Vec<_>>(), frames[..11]);
    assert_eq!(guest.port.stats().dropped(Reason::Full), 1);
}
