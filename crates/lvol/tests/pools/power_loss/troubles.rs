//! Random work and power failures on a base that goes away, fills up and drops writes.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bdev::IoError;
use fastrand::Rng;
use lvol::{Pool, Provisioning};

use super::model::Model;
use super::workload::Workload;
use super::{CLUSTER, SECTORS, SIZE, agree, recover, stamps};
use crate::storage::Storage;
use crate::{MIB, eventually, fill, flush};

const CAPACITY: u64 = 4 * MIB;

struct Simulation {
    disk: Arc<Storage>,
    pool: Pool,
    work: Workload,
    rng: Rng,
    loses_writes: bool,
}

impl Simulation {
    fn new(seed: u64, loses_writes: bool) -> Self {
        let disk = Storage::new(CAPACITY);
        if loses_writes {
            fill(&*disk, 0, MIB, 0xdd);
            disk.state().ignores_discards = true;
        }
        let pool = Pool::options().cluster_size(CLUSTER).overwrite(disk.clone()).unwrap();
        let mut errors = vec![IoError::Unavailable, IoError::TimedOut];
        errors.extend(match loses_writes {
            true => vec![IoError::WritesLost, IoError::Os(5)],
            false => vec![IoError::NoSpace],
        });
        let mut work = Workload::default();
        work.errors = errors.into_iter().map(|error| (error, 0)).collect();
        for name in ["a", "b"] {
            work.attach(name, &pool.create(name, SIZE, Provisioning::Thin).unwrap());
            work.models.insert(name.to_owned(), Model::holding(&[0; SECTORS], false, 0));
        }
        Self { disk, pool, work, rng: Rng::with_seed(seed), loses_writes }
    }

    fn poll(&mut self) {
        self.work.poll();
        self.work.acknowledge();
        thread::sleep(Duration::from_micros(20));
    }

    fn make_trouble(&mut self) {
        let mut disk = self.disk.state();
        match (self.rng.u8(..4), self.loses_writes) {
            (0, _) => disk.outage = self.rng.choice([IoError::Unavailable, IoError::TimedOut]),
            (_, false) => disk.fill_up(),
            (1, true) => disk.drop_writes(),
            (2, true) => disk.failure_in = Some(self.rng.u32(..3)),
            (_, true) => disk.evict(),
        }
    }

    fn end_trouble(&self) {
        let mut disk = self.disk.state();
        (disk.outage, disk.capacity) = (None, CAPACITY);
    }

    /// Replaces the snapshot, so that writes have clusters to copy. Either command may fail.
    fn share(&mut self) {
        let name = self.rng.choice(["a", "b"]).unwrap();
        let pool = self.pool.clone();
        let manager =
            thread::spawn(move || drop((pool.delete("s"), pool.snapshot(&[(name, "s")]))));
        while !manager.is_finished() {
            self.poll();
        }
    }

    fn cut_power(&mut self) {
        let (_, mut contents) = recover(&*self.disk.cut(&mut self.rng)).unwrap();
        let foreign = contents.remove("s").into_iter().flatten().find(|&stamp| stamp > 1 << 24);
        assert_eq!(foreign, None, "the snapshot has what no one wrote");
        agree(&self.work.models, &contents).unwrap();
    }

    /// Returns how often each error was met.
    fn run(mut self, steps: usize) -> Vec<(IoError, usize)> {
        for _ in 0..steps {
            match self.rng.u16(..400) {
                ..8 => self.make_trouble(),
                8..20 => self.end_trouble(),
                20..22 => self.share(),
                22..26 => self.cut_power(),
                26..200 => self.work.issue(&mut self.rng),
                _ => self.poll(),
            }
        }
        self.end_trouble();
        self.disk.state().failure_in = None;
        while self.work.is_busy(None) {
            self.poll();
        }
        eventually(|| self.pool.flush().is_ok());
        for (name, model) in &mut self.work.models {
            let volume = self.pool.volume(name).unwrap();
            flush(&volume).unwrap_or_else(|error| {
                assert!(self.loses_writes && error == IoError::WritesLost, "{error}");
                model.writes_lost();
            });
            assert_eq!(flush(&volume), Ok(()));
            self.disk.state().evict();
            model.allows_now(0, &stamps(&volume)).unwrap();
        }
        self.cut_power();
        self.work.errors
    }
}

fn simulate(loses_writes: bool, must_meet: IoError) {
    let errors = Vec::from_iter((0..3).flat_map(|it| Simulation::new(it, loses_writes).run(5000)));
    assert!(errors.iter().any(|&(error, count)| error == must_meet && count > 0), "{errors:?}");
}

#[test]
fn outages_and_a_full_base_lose_nothing_and_end_by_themselves() {
    simulate(false, IoError::NoSpace);
}

#[test]
fn dropped_writes_are_reported_and_show_nothing_foreign() {
    simulate(true, IoError::WritesLost);
}
