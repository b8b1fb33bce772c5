//! The cost of one random 4 KiB request in a channel, with no ring in front of it.

use std::sync::Arc;
use std::task::Waker;

use bdev::{Bdev, BlockSize, Null, Op, Opening, Ram, Request, Split};
use criterion::{Criterion, Throughput};
use executor::{Executor, PollMode};
use guest_mem::Scatter;

const BLOCK: u64 = 4096;
const BLOCKS: u64 = 65536;
const BURST: usize = 16;

fn main() {
    let size = BLOCKS * BLOCK;
    let null: Arc<dyn Bdev> = Arc::new(Null::new(size, BlockSize::B512).unwrap());
    let split = |base| -> Arc<dyn Bdev> { Arc::new(Split::new(base, 0, None).unwrap()) };
    let ram: Arc<dyn Bdev> = Arc::new(Ram::new(size, BlockSize::B512).unwrap());
    let cases = [
        ("null", null.clone(), Op::Read),
        ("null-under-two-splits", split(split(null)), Op::Read),
        ("ram-write", ram.clone(), Op::Write),
        ("ram-read", ram, Op::Read),
    ];

    let executor = Executor::new(PollMode::Busy).unwrap();
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("channel");
    group.throughput(Throughput::Elements(BURST as u64));
    for (name, bdev, op) in cases {
        let mut channel = bdev.open(&Opening::new(executor.local(), Waker::noop(), BURST)).unwrap();
        let mut idle: Vec<_> = (0..BURST).map(|_| Request::new()).collect();
        for request in &mut idle {
            *request.data_mut() = Scatter::allocate(4096).unwrap();
            request.data().write(0, &[1; 4096]).unwrap();
        }
        let mut burst = |op, block: &mut dyn FnMut() -> u64| {
            for mut request in idle.drain(..) {
                request.prepare(op, block() * BLOCK);
                channel.submit(request);
            }
            while idle.len() < BURST {
                channel.poll(&mut idle);
            }
        };
        // Untouched pages would all be the kernel's one page of zeros.
        let mut blocks = 0..BLOCKS;
        while !blocks.is_empty() {
            burst(Op::Write, &mut || blocks.next().unwrap());
        }
        let mut rng = fastrand::Rng::with_seed(1);
        group.bench_function(name, |b| b.iter(|| burst(op, &mut || rng.u64(..BLOCKS))));
    }
    group.finish();
    criterion.final_summary();
}
