//! Disks with volatile caches that lose power together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bdev::{Bdev, BlockSize, Fault, Faulty, Info, IoError};
use conformance::PowerLoss;
use fastrand::Rng;

use super::crashes::Medium;
use crate::Member;

pub(super) struct Sectors {
    disks: Vec<PowerLoss>,
    /// Every disk's time before each request was submitted to any. Between two of these, the disks
    /// go their own ways.
    moments: Option<Arc<Mutex<Vec<Vec<u64>>>>>,
    /// A bit for each disk that fails everything.
    broken: Arc<AtomicUsize>,
}

fn note(disks: &[PowerLoss], moments: &Mutex<Vec<Vec<u64>>>) -> usize {
    let (now, mut moments) = (disks.iter().map(PowerLoss::now).collect(), moments.lock().unwrap());
    if moments.last() != Some(&now) {
        moments.push(now);
    }
    moments.len() - 1
}

impl Sectors {
    pub(super) fn bdev(&self, device: usize) -> Arc<dyn Bdev> {
        let disk = Arc::new(self.disks[device].clone());
        let Some(moments) = self.moments.clone() else { return disk };
        let (watched, disks, broken) = (Faulty::new(disk), self.disks.clone(), self.broken.clone());
        watched.set_rule(move |_| {
            note(&disks, &moments);
            (broken.load(Relaxed) >> device & 1 == 1).then_some(Fault::Fail(IoError::Os(libc::EIO)))
        });
        Arc::new(watched)
    }

    fn of(disks: Vec<PowerLoss>) -> Self {
        Self { disks, moments: None, broken: Arc::default() }
    }
}

thread_local! {
    /// Whether the disks of the next workload only pretend to make a write to this range durable.
    pub(super) static PRETEND: std::cell::RefCell<std::ops::Range<u64>> = const { std::cell::RefCell::new(0..0) };
}

impl Medium for Sectors {
    const NEEDS_FLUSH: bool = true;
    const ATOM: usize = 512;

    fn blank(count: usize, size: usize, seed: u64) -> Self {
        let info = Info::new(size as u64, BlockSize::B512).unwrap();
        let disks: Vec<_> =
            (0..count as u64).map(|n| PowerLoss::new(info, seed * 64 + n)).collect();
        for disk in &disks {
            let range = PRETEND.with_borrow(Clone::clone);
            disk.ignore_flushes(move |request| range.contains(&request.offset()));
        }
        Self::of(disks)
    }

    fn member(&self, device: usize) -> Member {
        Member::new(&device.to_string(), self.bdev(device))
    }

    fn record(&mut self) {
        self.moments = Some(Arc::default());
    }

    fn moment(&self) -> usize {
        note(&self.disks, self.moments.as_ref().unwrap())
    }

    fn cut(&mut self, moment: usize, rng: &mut Rng) -> Self {
        let moments = self.moments.as_ref().unwrap().lock().unwrap();
        let (from, to) = (&moments[moment], moments.get(moment + 1).unwrap_or(&moments[moment]));
        let cut = |(n, disk): (usize, &PowerLoss)| disk.cut(rng.u64(from[n]..=to[n]), rng.u64(..));
        Self::of(self.disks.iter().enumerate().map(cut).collect())
    }

    fn set_broken(&self, device: usize, broken: bool) -> bool {
        let others = self.broken.load(Relaxed) & !(1 << device);
        self.broken.store(others | usize::from(broken) << device, Relaxed);
        true
    }
}
