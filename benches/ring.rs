//! The device's cost of one three-descriptor chain, on one core, beside `virtio-queue`'s.

use std::fs::File;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use driver::{Buffer, Driver, EVENT_IDX, PACKED};
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use virtio_queue::QueueT;
use virtq::{Areas, QueueConfig};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

const MEMORY: usize = 1 << 20;
const RING_SIZE: u16 = 256;
const BURST: u64 = 32;
const HEADERS: u64 = 0x1_0000;
const DATA: u64 = 0x2_0000;

fn guest(features: u64) -> (File, Lease, Driver) {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(MEMORY as u64).unwrap();
    let mapping = Mapping::shared(file.try_clone().unwrap(), 0, MEMORY).unwrap();
    let memory = MemoryMap::new().with(Region::new(GuestAddr(0), mapping)).unwrap().lease();
    let driver = Driver::new(&memory, 0, RING_SIZE, features);
    (file, memory, driver)
}

/// The time that `serve` takes over `bursts` bursts of reads, without the driver's.
fn time(driver: &mut Driver, bursts: u64, mut serve: impl FnMut()) -> Duration {
    let burst = |_| {
        for slot in 0..BURST {
            let header = HEADERS + 32 * slot;
            let data = Buffer::writable(DATA + 4096 * slot, 4096);
            driver
                .offer(&[Buffer::readable(header, 16), data, Buffer::writable(header + 16, 1)])
                .unwrap();
        }
        let start = Instant::now();
        serve();
        let elapsed = start.elapsed();
        (0..BURST).for_each(|_| assert_eq!(driver.take().unwrap().len, 4097));
        elapsed
    };
    (0..bursts).map(burst).sum()
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("ring");
    group.throughput(Throughput::Elements(BURST));

    for (name, features) in [("split", EVENT_IDX), ("packed", EVENT_IDX | PACKED)] {
        let (_file, memory, mut driver) = guest(features);
        let [descriptors, driver_area, device_area] = driver.areas();
        let config = QueueConfig::new(
            RING_SIZE,
            Areas::new(descriptors, driver_area, device_area),
            features,
        );
        let (mut queue, mut popped) = (config.activate(&memory, RING_SIZE).unwrap(), Vec::new());
        let mut serve = || {
            queue.pop(usize::MAX, &mut popped).unwrap();
            for id in popped.drain(..) {
                black_box(queue.chain(id).readable().read::<[u64; 2]>(0).unwrap());
                queue.chain(id).writable().write(4096, &[0]).unwrap();
                queue.complete_with_status(id, 4097);
            }
            queue.publish();
            black_box(queue.needs_interrupt());
        };
        group.bench_function(name, |b| {
            b.iter_custom(|bursts| time(&mut driver, bursts, &mut serve))
        });
    }

    let (file, _memory, mut driver) = guest(EVENT_IDX);
    let ranges = [(GuestAddress(0), MEMORY, Some(FileOffset::new(file, 0)))];
    let memory = GuestMemoryMmap::<()>::from_ranges_with_files(ranges).unwrap();
    let [table, avail, used] = driver.areas().map(|area| GuestAddress(area.0));
    let mut queue = virtio_queue::Queue::new(RING_SIZE).unwrap();
    queue.try_set_desc_table_address(table).unwrap();
    queue.try_set_avail_ring_address(avail).unwrap();
    queue.try_set_used_ring_address(used).unwrap();
    queue.set_event_idx(true);
    queue.set_ready(true);
    let mut serve = || {
        while let Some(mut chain) = queue.pop_descriptor_chain(&memory) {
            let head = chain.head_index();
            let [header, data, status] = [(); 3].map(|()| chain.next().unwrap());
            black_box((memory.read_obj::<[u64; 2]>(header.addr()).unwrap(), data));
            memory.write_obj(0_u8, status.addr()).unwrap();
            queue.add_used(&memory, head, 4097).unwrap();
        }
        black_box(queue.needs_notification(&memory).unwrap());
    };
    group.bench_function("virtio-queue", |b| {
        b.iter_custom(|bursts| time(&mut driver, bursts, &mut serve))
    });
    group.finish();
    criterion.final_summary();
}
