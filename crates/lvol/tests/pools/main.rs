//! Pools and volumes, through the library.

mod changes;
mod conversion;
mod damage;
mod full_base;
mod golden;
mod identity;
mod killed;
mod log;
mod lost_writes;
mod outages;
mod power_loss;
mod snapshots;
mod space;
mod storage;
mod subclusters;
mod volumes;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bdev::{Bdev, BlockSize, Fault, Faulty, IoError, Op, Ram};
use conformance::User;
use lvol::{Options, Pool, Provisioning, Volume};

const MIB: u64 = 1 << 20;
const CLUSTER: u64 = 64 << 10;
/// A subcluster, for clusters of up to 1 MiB.
const BLOCK: u64 = 4096;

fn ram(size: u64) -> Arc<Ram> {
    Arc::new(Ram::new(size, BlockSize::B512).unwrap())
}

fn options() -> Options {
    Pool::options().cluster_size(CLUSTER)
}

/// A pool whose free clusters are not zeros, so that showing one is noticed.
fn pool_on(base: Arc<dyn Bdev>) -> Pool {
    fill(&*base, 0, base.info().size().min(32 * MIB), 0xdd);
    let pool = options().overwrite(base).unwrap();
    pool.set_passes_discards(false);
    pool
}

fn thin(pool: &Pool, name: &str, size: u64) -> Volume {
    pool.create(name, size, Provisioning::Thin).unwrap()
}

fn bytes(len: u64, byte: u8) -> Vec<u8> {
    vec![byte; usize::try_from(len).unwrap()]
}

fn fill(device: &dyn Bdev, offset: u64, len: u64, byte: u8) {
    User::new(device, true).write(offset, &bytes(len, byte)).unwrap();
}

fn read(device: &dyn Bdev, offset: u64, len: u64) -> Vec<u8> {
    User::new(device, false).read(offset, usize::try_from(len).unwrap()).unwrap()
}

fn run(device: &dyn Bdev, op: Op, offset: u64) {
    User::new(device, true).run(op, offset, &[]).unwrap();
}

fn flush(device: &dyn Bdev) -> Result<(), IoError> {
    User::new(device, true).run(Op::Flush, 0, &[]).map(drop)
}

/// Ends a pool so that nothing more reaches its base, or changes in its journal.
fn kill(pool: Pool, base: &Faulty, dir: &Path) {
    base.set_rule(|_| Some(Fault::Hold));
    let journal = fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
    let saved = fs::read(&journal).unwrap();
    base.set_rule(|_| Some(Fault::Fail(IoError::Os(5))));
    drop(pool);
    fs::write(journal, saved).unwrap();
    base.heal();
}

/// Replaces both superblocks with `page`, and gives that its checksum.
fn write_superblocks(base: &dyn Bdev, page: &mut [u8]) {
    page[12..16].fill(0);
    let crc = crc32fast::hash(&page[..512]);
    page[12..16].copy_from_slice(&crc.to_le_bytes());
    [0, 64 << 10].into_iter().for_each(|at| User::new(base, true).write(at, page).unwrap());
}

/// The little-endian number of `len` bytes at `at`.
fn number(page: &[u8], at: usize, len: usize) -> u64 {
    page[at..at + len].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// The format version of each superblock.
fn versions(base: &dyn Bdev) -> [u64; 2] {
    [0, 64 << 10].map(|at| number(&read(base, at, 512), 8, 4))
}

/// Counts the flushes and the bytes that are read, written or zeroed from now on.
fn count_requests(base: &Faulty) -> impl Fn() -> [u64; 3] + use<> {
    let counts = Arc::new([0; 3].map(AtomicU64::new));
    let counted = counts.clone();
    base.set_rule(move |request| {
        let (which, amount) = match request.op() {
            Op::Flush => (0, 1),
            Op::Read => (1, request.size()),
            _ => (2, request.size()),
        };
        counted[which].fetch_add(amount, Relaxed);
        None
    });
    move || counts.each_ref().map(|count| count.swap(0, Relaxed))
}

/// What a device holds from `offset` on, as each run's byte and length.
#[track_caller]
fn assert_runs(device: &dyn Bdev, offset: u64, expected: &[(u8, u64)]) {
    let all = read(device, offset, expected.iter().map(|(_, len)| len).sum());
    let runs: Vec<_> = all.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u64)).collect();
    assert!(runs == expected, "{:?} is not {expected:?}", &runs[..runs.len().min(10)]);
}

#[track_caller]
fn assert_clean(base: &dyn Bdev) {
    assert_eq!(lvol::check(base).unwrap().problems, [""; 0]);
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}
