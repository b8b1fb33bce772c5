//! The `blk` suite: 4 KiB random I/O on one core, driven by libblkio.

pub(super) mod backend;
mod copy;
pub(super) mod encrypted;
mod external;
mod fio;
pub(super) mod idle;
mod limits;
pub(super) mod remote;
mod upgrade;

use anyhow::Result;

use self::backend::{Backend, Storage};
pub(super) use self::external::PeerOptions;
use super::pairs::Pair;
use super::{Bench, Comparison};

const DISK_LEN: usize = 256 << 20;
const REQUEST_LEN: usize = 4096;
const DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Read,
    Write,
}

impl Direction {
    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

#[derive(Clone, Copy)]
struct Workload {
    direction: Direction,
    depth: usize,
}

#[derive(Clone, Copy)]
enum Peer {
    /// `memcpy` alone: a RAM disk with no ring and no tuning.
    PlainCopy,
    StorageDaemon(Storage),
    /// fio on the product's own file.
    Fio,
    /// The same daemon with `poll = "busy"`. Another's RAM disk would lie in other memory.
    BusyPolling,
}

impl Peer {
    fn name(self) -> &'static str {
        match self {
            Self::PlainCopy => "plain 4 KiB copies",
            Self::StorageDaemon(Storage::Tmpfs) => "qemu-storage-daemon, tmpfs file",
            Self::StorageDaemon(_) => "qemu-storage-daemon",
            Self::Fio => "fio, io_uring",
            Self::BusyPolling => "busy polling",
        }
    }
}

pub(super) fn comparisons(options: &PeerOptions) -> Vec<Comparison> {
    use Direction::{Read, Write};
    use Peer::{BusyPolling, Fio, PlainCopy, StorageDaemon};
    use Storage::{Direct, Null, Ram, Tmpfs};

    if let Some(comparisons) = external::comparisons(options) {
        return comparisons;
    }
    let both = &[Read, Write][..];
    // Name, directions, depth, the product's storage, peer, floor, goal.
    let cases = [
        ("ram", &[Read][..], DEPTH, Ram, PlainCopy, 0.95, 1.5),
        ("ram", &[Write], DEPTH, Ram, PlainCopy, 1.2, 2.5),
        ("null", both, DEPTH, Null, StorageDaemon(Null), 1.5, 3.0),
        ("tmpfs", both, DEPTH, Tmpfs, StorageDaemon(Tmpfs), 2.2, 5.0),
        ("direct", both, DEPTH, Direct, Fio, 0.85, 1.0),
        ("depth1", both, 1, Ram, StorageDaemon(Tmpfs), 4.0, 8.0),
        ("adaptive", both, DEPTH, Ram, BusyPolling, 0.97, 1.0),
    ];
    let mut all = Vec::new();
    for (name, directions, depth, storage, peer, floor, goal) in cases {
        all.extend(directions.iter().map(|&direction| Comparison {
            name: format!("{name}-{}", direction.name()),
            against: peer.name(),
            unit: "IOPS",
            floor,
            goal,
            measure: Box::new(move |bench| {
                measure(bench, storage, peer, Workload { direction, depth })
            }),
        }));
    }
    all.extend(limits::comparisons());
    all.extend(upgrade::comparisons());
    all.extend(idle::comparisons());
    all
}

fn measure(bench: &Bench, storage: Storage, peer: Peer, work: Workload) -> Result<Vec<Pair>> {
    let product = Backend::product(bench, storage)?;
    let ours = || product.iops(bench, work);
    match peer {
        Peer::PlainCopy => {
            let mut memory = copy::Memory::new(bench)?;
            bench.schedule.alternate(ours, || memory.copy_rate(bench, work.direction))
        }
        Peer::StorageDaemon(storage) => {
            let peer = Backend::storage_daemon(bench, storage)?;
            bench.schedule.alternate(ours, || peer.iops(bench, work))
        }
        Peer::Fio => {
            xtask::setup::program("fio", "fio")?;
            let image = product.image()?;
            bench.schedule.alternate(ours, || fio::iops(bench, &image, work))
        }
        Peer::BusyPolling => {
            let polling = |mode| product.set_poll(mode).and_then(|()| ours());
            bench.schedule.alternate(|| polling("adaptive"), || polling("busy"))
        }
    }
}
