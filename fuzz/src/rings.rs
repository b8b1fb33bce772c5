//! Queues and streams of both layouts, under a driver that may scribble on the ring and the log.
//!
//! Until it does, no call fails, and each chain comes back exactly once through any crashes.

use std::os::unix::fs::FileExt;

use driver::{Buffer, Driver};
use guest_mem::{GuestAddr, Mapping};
use virtq::{Access, Areas, ChainId, InflightRegion, Queue, QueueConfig, RingError, Stream};

use crate::front_end::{map, memfd};
use crate::input::Input;

const MEMORY: usize = 0x8000;
const SIZE: u16 = 8;

enum Device {
    Queue(Box<Queue>, Vec<ChainId>),
    Stream(Box<Stream>),
}

impl Device {
    fn take(&mut self, max: usize) -> Result<(), RingError> {
        match self {
            Self::Queue(queue, held) => {
                let before = held.len();
                let result = queue.pop(max, held);
                assert!(held.len() <= (before + max).min(queue.depth()));
                assert!((1..held.len()).all(|nth| !held[..nth].contains(&held[nth])));
                result
            }
            Self::Stream(stream) => {
                let result = stream.fetch(max, |_| ());
                for (spans, len) in (0..stream.fetched()).map(|nth| stream.chain(nth).unwrap()) {
                    assert_eq!(spans.iter().map(|span| span.len()).sum::<usize>(), len);
                }
                result
            }
        }
    }

    fn finish(&mut self, choice: usize) {
        match self {
            Self::Queue(queue, held) => {
                if !held.is_empty() {
                    queue.complete(held.remove(choice % held.len()), 0);
                }
                queue.publish();
                queue.needs_interrupt();
            }
            Self::Stream(stream) => {
                stream.release(choice.min(stream.fetched()));
                stream.needs_interrupt();
            }
        }
    }
}

pub(crate) fn run(mut input: Input<'_>) {
    let (features, kind) = (input.layout(), input.byte() % 3);
    let log_size = InflightRegion::size(1, SIZE);
    let (map, log) = (map(&memfd(MEMORY), MEMORY), memfd(log_size));
    let memory = map.lease();
    let mut driver = Driver::new(&memory, 0, SIZE, features);
    if kind == 1 && features & driver::IN_ORDER != 0 {
        driver.accept_batches();
    }
    let [descriptors, available, used] = driver.areas();
    let config = || QueueConfig::new(SIZE, Areas::new(descriptors, available, used), features);
    let start = |config: QueueConfig| -> Option<Device> {
        if kind > 0 {
            let access = if kind == 1 { Access::Read } else { Access::Write };
            return Some(Device::Stream(config.stream(&map, access).ok()?.into()));
        }
        let mapping = Mapping::shared(log.try_clone().unwrap(), 0, log_size).unwrap();
        let log = InflightRegion::open(mapping, 1, SIZE).ok()?.log(0, SIZE)?;
        Some(Device::Queue(config.inflight(log).activate(&memory, SIZE).ok()?.into(), Vec::new()))
    };
    let (mut device, mut is_honest, mut owed) = (start(config()).unwrap(), true, 0);
    while let Some(step) = input.step() {
        let choice = input.byte();
        match step % 8 {
            0 | 1 if is_honest => {
                let buffer = |nth| match kind == 1 || kind == 0 && nth == 0 {
                    true => Buffer::readable(0x6000, 1 + u32::from(choice)),
                    false => Buffer::writable(0x7000, 1 + u32::from(choice)),
                };
                let mut chain: Vec<_> = (0..=choice % 4).map(buffer).collect();
                if step % 8 == 1 && features & driver::INDIRECT != 0 {
                    chain = vec![driver.table(0x3000 + 64 * u64::from(choice % 4), &chain)];
                }
                owed += usize::from(driver.offer(&chain).is_some());
            }
            2 => assert!(device.take(choice.into()).is_ok() || !is_honest),
            3 => device.finish(choice.into()),
            4 => {
                let position = match &mut device {
                    Device::Queue(queue, _) => (queue.enable_notifications(), queue.position()).1,
                    Device::Stream(stream) => (stream.enable_notifications(), stream.position()).1,
                };
                match start(config().position(position)) {
                    Some(next) => device = next,
                    None => return assert!(!is_honest),
                }
            }
            5 => {
                is_honest = false;
                let at = u64::from(step >> 3 & 3) << 12 | u64::from(choice);
                memory.write(GuestAddr(at), input.piece()).unwrap();
            }
            6 => {
                is_honest = false;
                let at = (usize::from(step >> 3) << 8 | usize::from(choice)) % log_size;
                log.write_all_at(&[input.byte()], at as u64).unwrap();
            }
            _ if is_honest => owed -= std::iter::from_fn(|| driver.take()).count(),
            _ => {}
        }
    }
    if is_honest {
        for _ in 0..2 * SIZE {
            device.take(SIZE.into()).unwrap();
            device.finish(SIZE.into());
        }
        assert_eq!(std::iter::from_fn(|| driver.take()).count(), owed);
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let round = [0, 1, 1, 2, 0, 0, 2, 8, 3, 1, 4, 0, 2, 8, 3, 2, 7, 0];
    (0..48).map(|n| [vec![n % 16, n / 16], round.repeat(3)].concat()).collect()
}
