//! An array, and random requests to it in the bursts that a queue would bring.

use std::os::fd::AsFd;
use std::sync::{Arc, Barrier};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bdev::{Bdev, Op, Opening, Request};
use executor::{Executor, PollMode};
use guest_mem::Scatter;
use pmem_raid::{Array, Level, Member, Pmem};
use tempfile::TempDir;

use super::{Bench, DEPTH, DISK_LEN, REQUEST_LEN, Shape};

/// What a worker takes from its ring in one turn.
const BURST: usize = 16;

/// More than superblocks and logs take of a member.
const OVERHEAD: u64 = 20 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Read,
    Write,
}

pub(super) struct Subject {
    array: Array,
    members: Vec<Arc<Pmem>>,
    folder: TempDir,
}

impl Subject {
    /// Filled, so that no run pays for a first touch.
    pub(super) fn new(bench: &Bench, (level, members): Shape) -> Result<Self> {
        let carriers = match level {
            Level::Raid1 => 1,
            Level::Raid5 => members - 1,
            Level::Raid6 => members - 2,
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

    /// Requests a second, from a channel on each of `cpus` over the whole array.
    pub(super) fn rate(&self, bench: &Bench, cpus: &[usize], direction: Direction) -> Result<f64> {
        let (schedule, start) = (bench.schedule, Barrier::new(cpus.len()));
        let run = |&cpu: &usize| {
            start.wait();
            rig::cpu::run_on(cpu, || self.run(direction, [schedule.warmup, schedule.length]))
        };
        thread::scope(|scope| {
            let threads: Vec<_> = cpus.iter().map(|cpu| scope.spawn(|| run(cpu))).collect();
            threads.into_iter().map(|thread| thread.join().ok().context("a load panicked")?).sum()
        })
    }

    /// The rate in the second of two periods.
    fn run(&self, direction: Direction, periods: [Duration; 2]) -> Result<f64> {
        let executor = Executor::new(PollMode::Busy)?;
        let mut channel = self.array.open(&Opening::new(executor.local(), Waker::noop(), DEPTH))?;
        let (buffers, mut rng) = (Scatter::allocate(DEPTH * REQUEST_LEN)?, fastrand::Rng::new());
        buffers.write(0, &vec![2; buffers.len()])?;
        let mut idle = std::collections::VecDeque::new();
        for start in (0..buffers.len()).step_by(REQUEST_LEN) {
            let mut request = Request::new();
            request.data_mut().assign(&buffers, start..start + REQUEST_LEN)?;
            idle.push_back(request);
        }
        let op = if direction == Direction::Read { Op::Read } else { Op::Write };
        let (mut done, mut rate) = (Vec::with_capacity(DEPTH), 0.0);
        for period in periods {
            let (start, mut completed) = (Instant::now(), 0);
            while start.elapsed() < period {
                for _ in 0..16 {
                    for mut request in idle.drain(..idle.len().min(BURST)) {
                        request.prepare(
                            op,
                            (rng.usize(..DISK_LEN / REQUEST_LEN) * REQUEST_LEN) as u64,
                        );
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
