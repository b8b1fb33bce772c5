//! Taking a lease.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use bdev::{Bdev, Blocking, IoError};

use crate::block::{Block, BlockIo, HELD_UNDER_LOCK, HELD_WITH_HEARTBEAT};
use crate::heartbeat::Heartbeat;
use crate::record::Record;
use crate::shared::Shared;
use crate::timing::Timing;
use crate::{BLOCK_BYTES, Error, Leased};

/// The most that a stored block can make a host wait.
const LONGEST_TAKEOVER: Duration = Duration::from_secs(60);

/// How to take a lease.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    offset: u64,
    subject: [u8; 16],
    record: Option<PathBuf>,
    label: String,
    interval: Duration,
    adopt: bool,
    is_known: bool,
    resumes: bool,
}

impl Options {
    /// Options for the lease block at `offset`, on the storage of the pool or member whose identity is `subject`.
    pub fn new(offset: u64, subject: [u8; 16]) -> Self {
        let (label, interval) = ("storage".to_owned(), Duration::from_secs(1));
        let (adopt, is_known, resumes) = (false, false, false);
        Self { offset, subject, record: None, label, interval, adopt, is_known, resumes }
    }

    /// A file for this subject alone, in which this host remembers the lease. Without one, an older
    /// copy goes unnoticed, and a restart after a crash waits as another host would.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: Some(path.into()), ..self }
    }

    /// The name of the storage in the log.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// The time between heartbeats, from which all waits follow: one second by default. Every
    /// host must use the same.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Accepts storage that is [older](Error::Older) or [was not closed](Error::NotClosed).
    pub fn adopt(self, adopt: bool) -> Self {
        Self { adopt, ..self }
    }

    /// Says that this host has used the storage before, so that it need not wait for rivals if
    /// there is no lease block yet.
    pub fn known(self, is_known: bool) -> Self {
        Self { is_known, ..self }
    }

    /// Says that a process on this host had the storage until a moment ago, as in an upgrade. A
    /// [record](Self::record) that cannot be opened is then done without.
    pub fn resume(self, resumes: bool) -> Self {
        Self { resumes, ..self }
    }

    /// Takes the lease. The last holder gets it at once. Another is refused within about an
    /// interval if the holder lives, and otherwise waits for the lease to run out.
    ///
    /// Data that was read from `base` before this may be out of date.
    pub fn acquire(&self, base: Arc<dyn Bdev>) -> Result<Arc<Leased>, Error> {
        let record = match self.record.as_deref().map_or(Ok(Record::none()), Record::open) {
            Err(error @ Error::Record { .. }) if self.resumes => {
                tracing::warn!("{} {error}; until then an older copy goes unnoticed", self.label);
                Record::none()
            }
            record => record?,
        };
        let (timing, is_shared) = (self.timing(&*base), !base.is_exclusive());
        let mut io = BlockIo::new(&base, self.offset, || false)?;
        clear_fence(&base);
        let (mut start, found) = (Instant::now(), io.read()?);
        let own = found.filter(|found| found.subject == self.subject);
        let counter = own.map_or(0, |own| own.counter.get());
        if counter < record.flushed() && !self.adopt {
            return Err(Error::Older);
        }
        let rival = found.filter(|found| found.holder != record.holder);
        let predecessor = rival.filter(|rival| rival.mode == HELD_WITH_HEARTBEAT);
        if let Some(rival) = rival {
            start = self.await_end(rival, &*base, &mut io)?.unwrap_or(start);
        }

        let block = self.claim(found, counter.max(record.written()), &record, timing, is_shared);
        if counter < record.written() {
            record.set_loss(true);
            record.set_flushed(counter.min(record.flushed()));
            record.set_written(counter);
            record.sync().map_err(IoError::from)?;
        }
        let shared =
            Arc::new(Shared::new(base.clone(), self.offset, self.label.clone(), record, block));
        if !is_shared {
            match io.write(block) {
                // The lock protects it, and its user must be able to make room.
                Err(IoError::NoSpace) => {}
                written => written.map(|()| shared.end_write(Some(block.counter.get())))?,
            }
            return Ok(Arc::new(Leased { shared, thread: None }));
        }

        io.write(block)?;
        let predecessor = predecessor.map(|it| it.holder.get());
        let mut heartbeat =
            Heartbeat { shared: shared.clone(), timing, last: start, predecessor: None };
        if rival.is_none() && (found.is_some() || self.is_known) {
            shared.renew(Ok(start + timing.probation()));
        } else {
            // A slow claim may have replaced that of a rival who is under way by now.
            let is_prompt = start.elapsed() < timing.claim();
            io.flush()?;
            thread::sleep(if is_prompt {
                timing.settle()
            } else {
                timing.validity() + timing.settle()
            });
            heartbeat.last = Instant::now();
            match heartbeat.beat(&mut io) {
                Err(IoError::Fenced) => return Err(in_use(io.read()?)),
                renewed => shared.renew(Ok(renewed?)),
            }
            base.drop_cache(0..u64::MAX).map_err(IoError::from)?;
        }
        shared.end_write(Some(block.counter.get()));
        base.set_lease_range(io.range());
        // The device learns what the range holds by seeing it read.
        io.read()?;
        heartbeat.predecessor = predecessor;
        let thread = thread::Builder::new().name("lease".into()).spawn(|| heartbeat.run());
        Ok(Arc::new(Leased { shared, thread: Some(thread.map_err(IoError::from)?) }))
    }

    /// Fails if a daemon is using `base`, whatever its subject. This writes nothing, and is for
    /// storage that is about to be formatted.
    pub fn check_unused(&self, base: &Arc<dyn Bdev>) -> Result<(), Error> {
        let mut io = BlockIo::new(base, self.offset, || false)?;
        clear_fence(base);
        io.read()?.map_or(Ok(()), |found| self.await_end(found, &**base, &mut io).map(drop))
    }

    fn timing(&self, base: &dyn Bdev) -> Timing {
        Timing { interval: self.interval, is_cached: !base.is_remote() }
    }

    /// Waits until the lease of another holder has run out, and then returns when the last look at
    /// it began. A lease that has been released takes no wait.
    fn await_end(
        &self,
        rival: Block,
        base: &dyn Bdev,
        io: &mut BlockIo,
    ) -> Result<Option<Instant>, Error> {
        if rival.mode == HELD_UNDER_LOCK && !base.is_exclusive() && !self.adopt {
            return Err(Error::NotClosed { host: rival.host() });
        }
        if rival.mode != HELD_WITH_HEARTBEAT {
            return Ok(None);
        }
        let wait = Duration::from_millis(rival.takeover_ms.get().into()).min(LONGEST_TAKEOVER);
        let (label, host, end) = (&self.label, rival.host(), Instant::now() + wait);
        tracing::info!(
            "{label}: host {host:?} has its lease; waiting up to {wait:?} for that to run out"
        );
        loop {
            thread::sleep(self.timing(base).claim());
            let start = Instant::now();
            match io.read()? {
                found if found != Some(rival) => return Err(in_use(found)),
                _ if start >= end => return Ok(Some(start)),
                _ => {}
            }
        }
    }

    fn claim(
        &self,
        found: Option<Block>,
        counter: u64,
        record: &Record,
        timing: Timing,
        is_shared: bool,
    ) -> Block {
        let host = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let mut block = Block::new(self.subject, record.holder, host.trim_ascii());
        if let Some(found) = found {
            let is_new = found.holder != record.holder;
            block.generation = found.generation.get().saturating_add(is_new.into()).into();
        }
        block.counter = counter.saturating_add(1).into();
        block.mode = if is_shared { HELD_WITH_HEARTBEAT } else { HELD_UNDER_LOCK }.into();
        block.takeover_ms = timing.takeover().as_millis().try_into().unwrap_or(u32::MAX).into();
        block
    }
}

/// Makes a device that has [stopped for another writer](Bdev::set_lease_range) readable again. This
/// blocks. Any other device goes on watching, since it may still have writes to send again.
pub fn clear_fence(base: &Arc<dyn Bdev>) {
    let read = |io: Blocking| io.hurry_when(|| true).read(0, BLOCK_BYTES);
    if Blocking::new(base.clone()).map(read).is_ok_and(|read| read == Err(IoError::Fenced)) {
        base.clear_lease_ranges(0..u64::MAX);
    }
}

fn in_use(found: Option<Block>) -> Error {
    Error::InUse { host: found.map(|found| found.host()).unwrap_or_default() }
}
