//! Devices for arrays that run as they do for users, and a look behind those arrays' backs.

use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, BlockSize, Fault, Faulty, IoError, Op, Ram, Request};
use conformance::User;

use crate::geometry::{Mask, bit};
use crate::{Array, ArrayOptions, Error, Level, Member, MemberState, Pmem, Status};

pub(super) const MIB: usize = 1 << 20;
pub(super) const EIO: IoError = IoError::Os(libc::EIO);

/// Each level, with enough members to be more than its simplest case.
pub(super) const SHAPES: [(Level, usize); 6] = [
    (Level::Linear, 3),
    (Level::Raid0, 3),
    (Level::Raid1, 3),
    (Level::Raid5, 4),
    (Level::Raid6, 6),
    (Level::Raid10, 4),
];

#[derive(Clone)]
pub(super) enum Disk {
    Mapped(Arc<Pmem>),
    Block(Arc<Faulty>),
}

impl Disk {
    pub(super) fn bdev(&self) -> Arc<dyn Bdev> {
        match self {
            Self::Mapped(pmem) => pmem.clone(),
            Self::Block(faulty) => faulty.clone(),
        }
    }

    pub(super) fn read(&self, offset: u64, len: usize) -> Vec<u8> {
        User::new(&*self.bdev(), false).read(offset, len).unwrap()
    }

    pub(super) fn image(&self) -> Vec<u8> {
        self.read(0, self.bdev().info().size() as usize)
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) {
        User::new(&*self.bdev(), false).write(offset, bytes).unwrap();
    }

    /// Fails the requests that `apply_trust` picks.
    pub(super) fn fail_if(&self, apply_trust: impl FnMut(&Request) -> bool + Send + 'static) {
        self.fail_with(EIO, apply_trust);
    }

    pub(super) fn fail_with(
        &self,
        error: IoError,
        mut apply_trust: impl FnMut(&Request) -> bool + Send + 'static,
    ) {
        let Self::Block(faulty) = self else { panic!("a mapping takes no rule") };
        faulty.set_rule(move |request| apply_trust(request).then_some(Fault::Fail(error)));
    }

    /// Makes a sector unreadable until it is written.
    pub(super) fn spoil(&self, offset: u64) {
        let mut is_bad = true;
        self.fail_if(move |request| {
            let covers = (request.offset()..request.offset() + request.size()).contains(&offset);
            is_bad &= !(covers && request.op() == Op::Write);
            is_bad && covers
        });
    }
}

/// Member `n` is called `n`.
pub(super) struct Disks(pub(super) Vec<Disk>);

impl Disks {
    pub(super) fn mapped(count: usize, size: usize) -> Self {
        Self((0..count).map(|_| Disk::Mapped(Arc::new(Pmem::like_dax(size as u64)))).collect())
    }

    pub(super) fn block(count: usize, size: usize) -> Self {
        let ram = || Arc::new(Ram::new(size as u64, BlockSize::B512).unwrap());
        Self((0..count).map(|_| Disk::Block(Arc::new(Faulty::new(ram())))).collect())
    }

    pub(super) fn both(count: usize, size: usize) -> [Self; 2] {
        [Self::mapped(count, size), Self::block(count, size)]
    }

    pub(super) fn member(&self, n: usize) -> Member {
        match &self.0[n] {
            Disk::Mapped(pmem) => Member::pmem(&n.to_string(), pmem.clone()),
            block => Member::new(&n.to_string(), block.bdev()),
        }
    }

    /// Opens an array on the disks in `which`, the last first.
    pub(super) fn open(&self, options: &ArrayOptions, which: Mask) -> Result<Array, Error> {
        options
            .open((0..self.0.len()).rev().filter(|&n| which & bit(n) != 0).map(|n| self.member(n)))
    }

    /// Creates an array on the first `count` disks, and fills it.
    pub(super) fn filled(&self, options: &ArrayOptions, count: usize) -> (Array, Vec<u8>) {
        let array = options.open((0..count).map(|n| self.member(n))).unwrap();
        let data = noise(1, array.info().size() as usize);
        array.session().unwrap().write(0, &data).unwrap();
        (array, data)
    }
}

pub(super) fn options(level: Level) -> ArrayOptions {
    Array::options(level).stripe(8192).rebuild_rate(u64::MAX)
}

pub(super) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(super) fn contents(array: &Array) -> Result<Vec<u8>, IoError> {
    let mut bytes = vec![0; array.info().size() as usize];
    array.session().unwrap().read(0, &mut bytes).map(|()| bytes)
}

/// Writes to the array and to its model.
pub(super) fn change(array: &Array, model: &mut [u8], offset: usize, len: usize) {
    model[offset..][..len].iter_mut().for_each(|byte| *byte = byte.wrapping_add(77));
    array.session().unwrap().write(offset as u64, &model[offset..][..len]).unwrap();
}

pub(super) fn await_status(array: &Array, test: impl Fn(&Status) -> bool) -> Status {
    let look = || Ok(Some(array.status()).filter(&test));
    let found = rig::wait_until("the array", Duration::from_secs(120), look);
    found.unwrap_or_else(|error| panic!("{error}: {:#?}", array.status()))
}

pub(super) fn await_rest(array: &Array) -> Status {
    await_status(array, |status| status.progress.is_none())
}

/// The rows in which a scrub finds that members disagree.
pub(super) fn scrub(array: &Array, repair: bool) -> u64 {
    await_rest(array);
    array.scrub(repair).unwrap();
    let report = await_rest(array).scrub.unwrap();
    assert_eq!((report.running, report.unreadable), (false, 0));
    report.mismatched
}

pub(super) fn state(array: &Array, n: usize) -> MemberState {
    array.status().members.iter().find(|member| member.name == n.to_string()).unwrap().state
}

pub(super) fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
