//! An array, and requests to it in the bursts that a queue would bring.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bdev::{Bdev, Op, Opening, Request};
use executor::{Executor, PollMode};
use guest_mem::Scatter;
use pmem_raid::{Array, Level, Member, Pmem};
use tempfile::TempDir;

use super::{Bench, DEPTH, DISK_LEN, REQUEST_LEN, Shape};
use crate::cpus::total_rate;
use crate::pairs::Schedule;

/// The requests that a worker takes from its ring in one turn.
const BURST: usize = 16;

/// More than superblocks and logs take of a member.
const OVERHEAD: u64 = 20 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) direction: Direction,
    /// Whether each thread goes on from a random place, instead of choosing one for each request.
    pub(crate) is_sequential: bool,
    pub(crate) len: usize,
}

pub(crate) struct Subject {
    array: Array,
    members: Vec<Arc<Pmem>>,
    folder: TempDir,
}

impl Subject {
    /// Filled, so that no run pays for a first touch.
    pub(crate) fn new(bench: &Bench, (level, members): Shape) -> Result<Self> {
        let carriers = match level {
            Level::Raid1 => 1,
            Level::Raid5 => members - 1,
            Level::Raid6 => members - 2,
            Level::Raid10 => members / 2,
            _ => members,
        };
        let size = ((DISK_LEN / carriers) as u64 + OVERHEAD).next_multiple_of(2 << 20);
        let (options, folder) =
            (Pmem::options().size(size).create(true).assume_persistent(true), rig::tmpfs_dir()?);
        let open = |n: usize| Ok(Arc::new(options.open(&folder.path().join(n.to_string()))?));
        let members = (0..members).map(open).collect::<Result<Vec<_>>>()?;
        let array = assemble(level, &members)?;
        rig::cpu::run_on(bench.backend_cpu, || {
            let (mut session, mut noise) = (array.session()?, vec![0; 1 << 20]);
            fastrand::Rng::with_seed(1).fill(&mut noise);
            (0..DISK_LEN)
                .step_by(noise.len())
                .try_for_each(|at| Ok(session.write(at as u64, &noise)?))
        })?;
        Ok(Self { array, members, folder })
    }

    /// Hands the array to new mappings of its members, and returns how long it took no write.
    pub(super) fn restart(self) -> Result<(Self, Duration)> {
        let Self { array, members: old, folder } = self;
        let adopt = |pmem: &Arc<Pmem>| {
            let fd = pmem.as_fd().try_clone_to_owned()?;
            Ok(Arc::new(Pmem::options().assume_persistent(true).adopt(fd, folder.path())?))
        };
        let members = old.iter().map(adopt).collect::<Result<Vec<_>>>()?;
        let (level, start) = (array.status().level, Instant::now());
        drop(array);
        let array = assemble(level, &members)?;
        array.session()?.write(0, &[1; REQUEST_LEN])?;
        Ok((Self { array, members, folder }, start.elapsed()))
    }

    /// Random requests of the usual length a second.
    pub(super) fn rate(&self, bench: &Bench, cpus: &[usize], direction: Direction) -> Result<f64> {
        self.rate_of(
            bench.schedule,
            cpus,
            Work { direction, is_sequential: false, len: REQUEST_LEN },
        )
    }

    /// Requests a second, from a channel on each of `cpus` over the whole array.
    pub(crate) fn rate_of(&self, schedule: Schedule, cpus: &[usize], work: Work) -> Result<f64> {
        let periods = [schedule.warmup, schedule.length];
        total_rate(cpus.iter().map(|&cpu| (cpu, work)), |work| self.run(work, periods))
    }

    /// The rate in the second of two periods.
    fn run(&self, work: Work, periods: [Duration; 2]) -> Result<f64> {
        let (Work { direction, is_sequential, len }, places) = (work, DISK_LEN / work.len);
        let executor = Executor::new(PollMode::Busy)?;
        let mut channel = self.array.open(&Opening::new(executor.local(), Waker::noop(), DEPTH))?;
        let (buffers, mut rng) = (Scatter::allocate(DEPTH * len)?, fastrand::Rng::new());
        buffers.write(0, &vec![2; buffers.len()])?;
        let mut idle = std::collections::VecDeque::new();
        for start in (0..buffers.len()).step_by(len) {
            let mut request = Request::new();
            request.data_mut().assign(&buffers, start..start + len)?;
            idle.push_back(request);
        }
        let op = if direction == Direction::Read { Op::Read } else { Op::Write };
        let (mut done, mut rate) = (Vec::with_capacity(DEPTH), 0.0);
        let mut place = rng.usize(..places);
        for period in periods {
            let (start, mut completed) = (Instant::now(), 0);
            while start.elapsed() < period {
                for _ in 0..16 {
                    for mut request in idle.drain(..idle.len().min(BURST)) {
                        place =
                            if is_sequential { (place + 1) % places } else { rng.usize(..places) };
                        request.prepare(op, (place * len) as u64);
                        channel.submit(request);
                    }
                    channel.poll(&mut done);
                    ensure!(
                        done.iter().all(|request| request.result().is_ok()),
                        "a request failed"
                    );
                    completed += done.len();
                    idle.extend(done.drain(..));
                }
            }
            rate = completed as f64 / start.elapsed().as_secs_f64();
        }
        Ok(rate)
    }
}

fn assemble(level: Level, members: &[Arc<Pmem>]) -> Result<Array> {
    let member = |(n, pmem): (usize, &Arc<Pmem>)| Member::pmem(&n.to_string(), pmem.clone());
    Ok(Array::options(level).open(members.iter().enumerate().map(member))?)
}
