//! Power fails at thousands of moments of random work, and what is left is held against a model.
//!
//! Each moment is judged by a model that has every request begun by then, and only completions
//! from before it. The commit thread is a thread, so a seed does not fix the order of all events.

mod base;
mod cases;
mod model;
mod troubles;
mod viewer;
mod workload;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bdev::{Bdev, BlockSize, Info, IoError, Op};
use conformance::{PowerLoss, User};
use fastrand::Rng;
use lvol::{Error, Pool, Provisioning, Volume};

use crate::{BLOCK, bytes};
use base::Base;
use model::{Model, Stamp};
use viewer::Viewer;
use workload::{Models, Workload};

const CLUSTER: u64 = 16 << 10;
/// The work is on four clusters of each volume, which lie in two leaves.
const START: u64 = 1022 * CLUSTER;
const SECTORS: usize = 128;
const SIZE: u64 = START + 4 * CLUSTER;
/// The size of a pool that has room for few volumes.
const SMALL_POOL: u64 = 56 * CLUSTER;
/// A volume that has no model, and takes up a small pool's space.
const FILLER: &str = "filler";

type Contents = BTreeMap<String, Vec<Stamp>>;

struct Simulation {
    disk: Base,
    pool: Pool,
    work: Workload,
    rng: Rng,
    /// The time up to which moments have been judged, and how many were.
    judged: u64,
    points: usize,
    names: u32,
    /// How many cuts are judged for every four moments.
    density: u32,
    /// How often a change was refused for lack of space.
    refusals: usize,
    /// Changes what a power failure has left, before the pool is opened.
    tamper: fn(&Base),
}

fn stamps(volume: &Volume) -> Vec<Stamp> {
    thread_local!(static VIEWER: RefCell<Viewer> = RefCell::new(Viewer::new()));
    VIEWER.with_borrow_mut(|viewer| viewer.stamps(volume))
}

fn recover(disk: &(impl Bdev + Clone + 'static)) -> Result<(Pool, Contents), String> {
    let problems = lvol::check(disk).map_err(|error| error.to_string())?.problems;
    if !problems.is_empty() {
        return Err(problems.join("; "));
    }
    let pool = Pool::options().open(Arc::new(disk.clone())).map_err(|error| error.to_string())?;
    let modelled = pool.volumes().into_iter().filter(|volume| volume.name() != FILLER);
    let contents = modelled.map(|volume| (volume.name(), stamps(&volume))).collect();
    Ok((pool, contents))
}

/// Writes until the pool is full, and then discards the first `freed` bytes.
fn fill_up(filler: &Volume, freed: u64) -> Result<(), Error> {
    let (mut user, data) = (User::new(filler, true), bytes(2 * BLOCK, 0xff));
    user.hurry();
    let mut offsets = (0..2 * SMALL_POOL / BLOCK).map(|n| 2 * n * BLOCK);
    assert_eq!(offsets.find_map(|offset| user.write(offset, &data).err()), Some(IoError::NoSpace));
    user.run(Op::Discard { len: freed }, 0, &[]).unwrap();
    filler.pool().flush()
}

fn agree(models: &Models, contents: &Contents) -> Result<(), String> {
    if !models.keys().eq(contents.keys()) {
        return Err(format!("there are {:?}, not {:?}", contents.keys(), models.keys()));
    }
    models.iter().try_for_each(|(name, model)| {
        if contents[name].len() < model.len {
            return Err(format!("{name} has {} sectors, not {}", contents[name].len(), model.len));
        }
        model.allows_after_loss(0, &contents[name]).map_err(|error| format!("{name}: {error}"))
    })
}

impl Simulation {
    /// A simulation on a pool that has no volume yet. In a small one, writes and changes may fail.
    fn new(seed: u64, size: u64) -> Self {
        let disk =
            Base::new(PowerLoss::new(Info::new(1 << 30, BlockSize::B512).unwrap(), seed), size);
        let pool = Pool::options().cluster_size(CLUSTER).overwrite(Arc::new(disk.clone())).unwrap();
        pool.create(FILLER, 4 * SMALL_POOL, Provisioning::Thin).unwrap();
        let (mut work, rng, judged) = (Workload::default(), Rng::with_seed(seed), disk.now());
        work.is_failfast = size == SMALL_POOL;
        work.errors.extend(work.is_failfast.then_some((IoError::NoSpace, 0)));
        Self {
            disk,
            pool,
            work,
            rng,
            judged,
            points: 0,
            names: 0,
            density: 1,
            refusals: 0,
            tamper: |_| {},
        }
    }

    /// What the volumes hold if the power fails at `time`.
    fn cut(&mut self, time: u64) -> Result<Contents, String> {
        let left = self.disk.cut(time, self.rng.u64(..));
        (self.tamper)(&left);
        self.points += 1;
        Ok(recover(&left)?.1)
    }

    /// Cuts the power at moments since the last call. A manager's change may have been under way,
    /// which must then be wholly as `before` or wholly as now.
    fn judge(&mut self, before: Option<&Models>) -> Result<(), String> {
        let (first, last) = (self.judged + 1, self.disk.now());
        self.judged = last;
        for time in first..=last {
            for _ in 0..(self.density + self.rng.u32(..4)) / 4 {
                let contents = self.cut(time)?;
                let verdict = agree(&self.work.models, &contents);
                verdict.or_else(|error| {
                    before.and_then(|it| agree(it, &contents).ok()).ok_or(error)
                })?;
            }
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<(), String> {
        self.work.poll();
        self.judge(None)?;
        if self.work.acknowledge() && self.rng.u8(..4) == 0 {
            // The hardest moment for a flush is the one at which it completes.
            let contents = self.cut(self.judged)?;
            agree(&self.work.models, &contents)?;
        }
        Ok(())
    }

    fn drain(&mut self, name: Option<&str>) -> Result<(), String> {
        while self.work.is_busy(name) {
            self.poll()?;
            thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    fn pick(&mut self, is_wanted: impl Fn(&Model) -> bool) -> Option<String> {
        let names: Vec<_> = self.work.models.iter().filter(|(_, it)| is_wanted(it)).collect();
        self.rng.choice(names).map(|(name, _)| name.clone())
    }

    fn new_name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    /// Makes a change while the requests in flight go on.
    /// Returns false if the pool had no room for it.
    fn change<T: Send>(&mut self, change: impl FnOnce(&Pool) -> Result<T, Error> + Send) -> bool {
        let outcome = thread::scope(|scope| {
            let manager = scope.spawn(|| change(&self.pool));
            while !manager.is_finished() {
                self.work.poll();
                thread::sleep(Duration::from_micros(20));
            }
            manager.join().unwrap()
        });
        let is_refused = self.work.is_failfast && matches!(outcome, Err(Error::NoSpace(_)));
        self.refusals += usize::from(is_refused);
        !is_refused && outcome.map(|_| true).unwrap()
    }

    /// Starts using a volume that has what `origin` has, or zeros.
    fn adopt(&mut self, name: &str, origin: Option<&str>, is_snapshot: bool) {
        let volume = self.pool.volume(name).unwrap();
        let blank = Model::holding(&[0; SECTORS], false, self.names);
        let (origin, stamps) = (origin.map_or(&blank, |it| &self.work.models[it]), stamps(&volume));
        origin.allows_now(0, &stamps).unwrap();
        let model = Model::holding(&stamps, is_snapshot, origin.family);
        self.work.models.insert(name.to_owned(), model);
        self.work.attach(name, &volume);
    }

    fn manage(&mut self) -> Result<(), String> {
        let (volume, snapshot) = (self.pick(|it| !it.is_snapshot), self.pick(|it| it.is_snapshot));
        let how = if self.rng.u8(..4) == 0 { Provisioning::Thick } else { Provisioning::Thin };
        let family = snapshot.as_ref().map(|name| self.work.models[name].family);
        let relative = self.pick(|it| !it.is_snapshot && Some(it.family) == family);
        let choice = if self.work.models.len() > 4 { 0 } else { self.rng.u8(1..12) };
        let leaving = match choice {
            0 => self.pick(|_| true),
            1 | 2 => relative,
            _ => None,
        };
        if let Some(name) = &leaving {
            self.drain(Some(name))?;
            self.work.detach(name);
        }

        let (before, new) = (self.work.models.clone(), self.new_name());
        match (choice, leaving, volume, snapshot) {
            (0, Some(name), ..) => {
                self.change(|pool| pool.delete(&name));
                self.work.models.remove(&name);
            }
            (_, Some(name), _, Some(snapshot)) => {
                match self.change(|pool| pool.revert(&name, &snapshot)) {
                    true => self.adopt(&name, Some(&snapshot), false),
                    false => self.work.attach(&name, &self.pool.volume(&name).unwrap()),
                }
            }
            (3 | 4, _, _, Some(snapshot)) => {
                if self.change(|pool| pool.create_clone(&snapshot, &new, how)) {
                    self.adopt(&new, Some(&snapshot), false);
                }
            }
            (5, _, Some(name), _) => _ = self.change(|pool| pool.inflate(&name)),
            (10, _, Some(name), _) => {
                let len = self.rng.usize(self.work.models[&name].len..=SECTORS);
                let size =
                    (START + 512 * len as u64).max(self.pool.volume(&name).unwrap().info().size());
                if self.change(|pool| pool.resize(&name, size)) {
                    self.work.models.get_mut(&name).unwrap().len = len;
                }
            }
            (9, ..) if self.work.is_failfast => {
                let freed = if self.rng.bool() { SMALL_POOL } else { self.rng.u64(1..8) * BLOCK };
                self.change(|pool| fill_up(&pool.volume(FILLER)?, freed));
            }
            (11, ..) if self.work.is_failfast && self.rng.u8(..4) == 0 => {
                self.disk.grow(CLUSTER);
                self.change(Pool::refresh);
            }
            (..=8, _, Some(name), _) => {
                let other = self.pick(|it| !it.is_snapshot).filter(|other| *other != name);
                let newer = self.new_name();
                let pairs =
                    [(&*name, &*new)].into_iter().chain(other.as_deref().zip(Some(&*newer)));
                let pairs: Vec<_> = pairs.collect();
                if self.change(|pool| pool.snapshot(&pairs)) {
                    pairs.iter().for_each(|(name, new)| self.adopt(new, Some(name), true));
                }
            }
            _ => {
                let size = SIZE - 512 * self.rng.u64(..50);
                if self.change(|pool| pool.create(&new, size, how)) {
                    self.adopt(&new, None, false);
                }
            }
        }
        self.judge(Some(&before))?;
        let contents = self.cut(self.judged)?;
        agree(&self.work.models, &contents)
    }

    /// Loses power for real, and goes on with what is left.
    fn restart(&mut self) -> Result<(), String> {
        self.drain(None)?;
        self.disk = self.disk.cut(self.judged, self.rng.u64(..));
        let (pool, contents) = recover(&self.disk)?;
        agree(&self.work.models, &contents)?;
        (self.pool, self.judged) = (pool, 0);
        for (name, stamps) in contents {
            self.work.attach(&name, &self.pool.volume(&name).unwrap());
            let old = &self.work.models[&name];
            let model = Model::holding(&stamps, old.is_snapshot, old.family);
            self.work.models.insert(name, model);
        }
        self.pool.set_passes_discards(self.rng.bool());
        Ok(())
    }

    fn run(&mut self, points: usize, restarts: bool) -> Result<usize, String> {
        while self.points < points {
            match self.rng.u16(..400) {
                0 if restarts => self.restart()?,
                ..10 => self.manage()?,
                10..250 => self.work.issue(&mut self.rng),
                _ => self.poll()?,
            }
        }
        Ok(self.points)
    }
}
