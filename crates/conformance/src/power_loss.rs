//! A disk with a volatile cache, which can show what any past moment's power failure had left.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, Op, Opening, Request, checked};
use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use crate::user::bytes_of;

type Rule = Box<dyn FnMut(&Request) -> bool + Send>;

/// A disk that promises nothing but whole sectors and flushes. It starts as zeros.
///
/// Requests in flight together take effect in a random order. Each is a tick of a clock, which
/// [`now`](Self::now) reads, and all that each sector ever held is kept. So a test runs its work
/// once, and then looks at as many [cuts](Self::cut) as it likes.
///
/// ```
/// use bdev::{BlockSize, Info, Op};
/// use conformance::{PowerLoss, User};
///
/// let disk = PowerLoss::new(Info::new(1 << 20, BlockSize::B512)?, 1);
/// let mut user = User::new(&disk, true);
/// user.write(0, &[1; 4096])?;
/// user.run(Op::Flush, 0, &[])?;
/// user.write(0, &[2; 4096])?;
///
/// let left = |seed| User::new(&disk.cut(disk.now(), seed), true).read(0, 4096).unwrap();
/// assert!((0..20).all(|seed| !left(seed).contains(&0)), "a flushed write is never lost");
/// assert!((0..20).any(|seed| left(seed).contains(&1) && left(seed).contains(&2)), "torn");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct PowerLoss {
    info: Info,
    history: Arc<Mutex<History>>,
}

struct History {
    now: u64,
    rng: Rng,
    /// The versions of each sector, by its offset, oldest first.
    sectors: HashMap<u64, Vec<Version>>,
    /// When each flush ended, and up to when it made changes durable. Both rise.
    flushes: Vec<(u64, u64)>,
    /// The disk and the cut that left what has not been written since.
    origin: Option<(PowerLoss, Cut)>,
    ignore: Option<Rule>,
}

#[derive(Clone, Copy)]
struct Cut {
    time: u64,
    /// Up to when flushes had made changes durable.
    flushed: u64,
    seed: u64,
}

struct Version {
    time: u64,
    is_durable: bool,
    /// A whole write and this sector's place in it, or zeros.
    data: Option<(Arc<[u8]>, usize)>,
}

impl PowerLoss {
    /// A disk whose sectors are the blocks of `info`. `seed` orders its requests.
    pub fn new(info: Info, seed: u64) -> Self {
        let history = History {
            now: 0,
            rng: Rng::with_seed(seed),
            sectors: HashMap::new(),
            flushes: Vec::new(),
            origin: None,
            ignore: None,
        };
        Self { info, history: Arc::new(Mutex::new(history)) }
    }

    /// How many changes and flushes have taken effect.
    pub fn now(&self) -> u64 {
        self.lock().now
    }

    /// A new disk that holds what this one would, had the power failed at `time`. Each sector has
    /// its last durable content or any later one, as `seed` chooses.
    pub fn cut(&self, time: u64, seed: u64) -> Self {
        let history = self.lock();
        assert!(time <= history.now, "a cut in the future");
        let flush = history.flushes.iter().rfind(|&&(end, _)| end <= time);
        let flushed = flush.map_or(0, |&(_, covered)| covered);
        let disk = Self::new(self.info, seed);
        disk.lock().origin = Some((self.clone(), Cut { time, flushed, seed }));
        disk
    }

    /// Shows `rule` every request as it is submitted. A flush for which it returns true completes
    /// but makes nothing durable, and so does a durable write. This shows that a test
    /// notices a missing flush.
    pub fn ignore_flushes(&self, rule: impl FnMut(&Request) -> bool + Send + 'static) {
        self.lock().ignore = Some(Box::new(rule));
    }

    fn lock(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }
}

impl History {
    /// Fills `sector`, which is zeros, as it is now or as a cut leaves it.
    fn read(&self, offset: u64, cut: Option<Cut>, sector: &mut [u8]) {
        let versions = self.sectors.get(&offset).map_or(&[][..], Vec::as_slice);
        let kept = cut.map_or(versions.len(), |cut| Self::survivors(versions, offset, cut));
        match (versions[..kept].last(), &self.origin) {
            (Some(Version { data: Some((bytes, start)), .. }), _) => {
                sector.copy_from_slice(&bytes[*start..][..sector.len()]);
            }
            (None, Some((disk, cut))) => disk.lock().read(offset, Some(*cut), sector),
            _ => {}
        }
    }

    /// How many of a sector's versions have reached the medium.
    fn survivors(versions: &[Version], offset: u64, Cut { time, flushed, seed }: Cut) -> usize {
        // Most cuts are recent.
        let most = versions.iter().rposition(|v| v.time <= time).map_or(0, |index| index + 1);
        let durable = versions[..most]
            .iter()
            .rposition(|v| v.is_durable && v.time < time || v.time <= flushed);
        let least = durable.map_or(0, |index| index + 1);
        if least == most {
            return most;
        }
        let dice = |key: u64| Rng::with_seed(Rng::with_seed(seed).u64(..) ^ key.rotate_left(32));
        match dice(0).u8(..8) {
            0 => least,
            1 => most,
            // Whole requests survive or are dropped, so that long ones can overtake others.
            2..5 => {
                (least..most).rfind(|&n| dice(versions[n].time).bool()).map_or(least, |n| n + 1)
            }
            _ => dice(offset + 1).usize(least..=most),
        }
    }

    fn apply(&mut self, Waiting { request, since, is_ignored }: &Waiting, sector: usize) {
        let starts = (0..usize::try_from(request.size()).unwrap()).step_by(sector);
        let bytes: Option<Arc<[u8]>> = match request.op() {
            Op::Read => {
                let mut bytes = vec![0; request.data().len()];
                for (start, sector) in starts.zip(bytes.chunks_mut(sector)) {
                    self.read(request.offset() + start as u64, None, sector);
                }
                return request.data().write(0, &bytes).unwrap();
            }
            Op::Write => Some(bytes_of(request.data()).into()),
            _ => None,
        };
        self.now += 1;
        if request.op() == Op::Flush && !is_ignored {
            let before = self.flushes.last().map_or(0, |&(_, covered)| covered);
            self.flushes.push((self.now, before.max(*since)));
        }
        // A discard may leave the data, and only then is stale data there to be seen.
        if matches!(request.op(), Op::Discard { .. }) && self.rng.bool() {
            return;
        }
        for start in starts {
            self.sectors.entry(request.offset() + start as u64).or_default().push(Version {
                time: self.now,
                is_durable: request.is_fua() && !is_ignored,
                data: bytes.clone().map(|bytes| (bytes, start)),
            });
        }
        // A durable write takes a second tick. A cut between the two can tear it.
        self.now += u64::from(request.is_fua());
    }
}

impl Bdev for PowerLoss {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let waker = opening.waker().clone();
        Ok(checked(self.info, opening, Queue { disk: self.clone(), waiting: Vec::new(), waker }))
    }
}

impl fmt::Debug for PowerLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PowerLoss").field("info", &self.info).finish_non_exhaustive()
    }
}

struct Waiting {
    request: Request,
    since: u64,
    is_ignored: bool,
}

struct Queue {
    disk: PowerLoss,
    waiting: Vec<Waiting>,
    waker: Waker,
}

impl Channel for Queue {
    fn submit(&mut self, request: Request) {
        let mut history = self.disk.lock();
        let is_ignored = history.ignore.as_mut().is_some_and(|rule| rule(&request));
        self.waiting.push(Waiting { request, since: history.now, is_ignored });
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let mut history = self.disk.lock();
        for _ in 0..history.rng.usize(..=self.waiting.len()) {
            let next = self.waiting.swap_remove(history.rng.usize(..self.waiting.len()));
            history.apply(&next, self.disk.info.block_size().bytes() as usize);
            done.push(next.request);
        }
        if !self.waiting.is_empty() {
            self.waker.wake_by_ref();
        }
    }
}
