//! Gives out a key's sequence numbers, none of them twice.
//!
//! A number is given only once the disk says that it may have been. A maintenance task keeps that
//! mark well ahead, and a process that starts afresh begins at it.
//!
//! The counter is in shared memory, which a process that takes over maps too. So the two cannot
//! give the same number, whichever of them goes on. They take turns to write the records.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;
use std::time::{Duration, Instant};

use guest_mem::{Mapping, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::record::{Error, Owner, Record, Role};
use crate::Saved;
use crate::handover::{memfd, pass};

/// Where extended numbers end. That is as much as one AES key should encrypt, and it leaves room in
/// an IV for random bits.
pub(super) const END: u64 = 1 << 40;

/// How far ahead the mark is set, which is what a restart skips: at first, and at most. The most is
/// part of the stored format.
pub(super) const FIRST_LEAD: u64 = 1 << 20;
pub(super) const MAX_LEAD: u64 = 1 << 24;

/// The lead doubles whenever half of it lasts for less than this.
const FAST_USE: Duration = Duration::from_secs(10);

/// The words of the shared memory.
#[derive(Clone, Copy)]
enum Word {
    /// The next number to give.
    Next,
    /// The numbers below this one may be given.
    Reserved,
    /// The number at which to reserve more.
    Low,
    /// How far ahead of `Next` the mark is set.
    Lead,
}

const WORDS: usize = 4;
const BYTES: usize = WORDS * size_of::<u64>();

pub(crate) struct Counter {
    pub(crate) owner: Owner,
    has_second_record: AtomicBool,
    words: Shared<AtomicU64>,
    /// The memfd of `words`. A process holds a `flock` on it while it writes the records.
    memory: File,
    /// Held while the records are written.
    state: Mutex<SeqState>,
    /// The records' files, for a handover that must not wait for `state`.
    files: Mutex<Vec<Arc<File>>>,
    failure: Mutex<Option<String>>,
}

struct SeqState {
    /// The first record, and then any second ones.
    records: Vec<Record>,
    raised: Instant,
}

/// A counter as it is passed to another process. Numbers index the descriptors.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SavedCounter {
    memory: usize,
    records: Vec<usize>,
    has_second_record: bool,
}

fn first_unused(record: &Record) -> u64 {
    // A half that is lost may have been the newer one.
    record.mark().saturating_add(if record.is_whole() { 0 } else { MAX_LEAD }).min(END)
}

impl Counter {
    pub(super) fn open(owner: Owner, folder: &Path, second: Option<&Path>) -> Result<Self, Error> {
        let first = Record::find(folder, owner, Role::Sent)?;
        let other = second.map(|folder| Record::find(folder, owner, Role::Sent));
        let other = other.transpose()?.flatten();
        let found = || first.iter().chain(&other);
        if let Some(copy) = found().next().filter(|_| found().all(Record::is_copy)) {
            let cause =
                "was copied or restored, so the key may have been used since; replace the key";
            return Err(Error::new(copy.path(), cause));
        }
        // There is no packet 0 (RFC 4303, 3.3.3).
        let next = found().map(first_unused).max().unwrap_or(0).max(1);

        let create = |folder| Record::create(folder, owner, Role::Sent, next);
        let first = first.map_or_else(|| create(folder), Ok)?;
        let other = match other.map(Ok).or_else(|| second.map(create)) {
            Some(Err(error)) if error.is_forbidden => None,
            other => other.transpose()?,
        };
        let (has_second_record, path) = (other.is_some(), first.path().to_owned());
        let records = [first].into_iter().chain(other).collect();
        let counter = memfd("esp-counter", BYTES)
            .and_then(|memory| Self::new(owner, memory, records, has_second_record))
            .map_err(|error| Error::io(&path, &error))?;
        counter.word(Word::Next).store(next, Relaxed);
        counter.word(Word::Lead).store(FIRST_LEAD, Relaxed);
        counter.exclusively(&mut counter.state.lock(), |state| counter.reserve(state))?;
        Ok(counter)
    }

    /// Shares the counter of another process. The folders only name the records in messages.
    pub(super) fn adopt<T>(
        owner: Owner,
        (folder, second): (&Path, Option<&Path>),
        saved: &SavedCounter,
        from: &Saved<T>,
    ) -> io::Result<Self> {
        let folders = [folder].into_iter().chain(std::iter::repeat(second.unwrap_or(folder)));
        let adopt = |(&fd, folder)| Ok(Record::adopt(from.fd(fd)?, folder, owner, Role::Sent));
        let records = saved.records.iter().zip(folders).map(adopt);
        let records = records.collect::<io::Result<Vec<_>>>()?;
        if records.is_empty() {
            return Err(io::Error::other("a key has no record"));
        }
        Self::new(owner, from.fd(saved.memory)?.into(), records, saved.has_second_record)
    }

    fn new(owner: Owner, memory: File, records: Vec<Record>, has_second: bool) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::shared(memory.try_clone()?, 0, BYTES)?);
        Ok(Self {
            owner,
            has_second_record: has_second.into(),
            words: Shared::new(&mapping, 0, WORDS).map_err(io::Error::other)?,
            memory,
            files: Mutex::new(records.iter().map(Record::file).collect()),
            state: SeqState { records, raised: Instant::now() }.into(),
            failure: None.into(),
        })
    }

    pub(crate) fn save(&self, fds: &mut Vec<OwnedFd>) -> io::Result<SavedCounter> {
        // A duplicate would share our `flock`, so the memfd is opened anew.
        let path = format!("/proc/self/fd/{}", self.memory.as_raw_fd());
        let memory = pass(fds, File::options().read(true).write(true).open(path)?)?;
        let records = self.files.lock().iter().map(|it| pass(fds, it)).collect::<Result<_, _>>()?;
        Ok(SavedCounter { memory, records, has_second_record: self.has_second_record() })
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        &self.words[word as usize]
    }

    /// Keeps a record in `second` too from now on, since that is where the next start will look.
    pub(super) fn keep_record_in(&self, second: &Path) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        if !state.records.iter().any(|record| record.is_in(second)) {
            let create = || Record::create(second, self.owner, Role::Sent, self.peek());
            let record = match Record::find(second, self.owner, Role::Sent)?.map_or_else(create, Ok)
            {
                Err(error) if error.is_forbidden => {
                    self.has_second_record.store(false, Relaxed);
                    return Ok(());
                }
                record => record?,
            };
            self.word(Word::Next).fetch_max(first_unused(&record), Relaxed);
            state.records.push(record);
            // A record that is behind must not pass for one that is kept.
            self.exclusively(state, |state| self.reserve(state))
                .inspect_err(|_| drop(state.records.pop()))?;
            state.records.retain(Record::exists);
            *self.files.lock() = state.records.iter().map(Record::file).collect();
        }
        self.has_second_record.store(true, Relaxed);
        Ok(())
    }

    pub(crate) fn has_second_record(&self) -> bool {
        self.has_second_record.load(Relaxed)
    }

    /// The next number.
    #[inline]
    pub(super) fn peek(&self) -> u64 {
        self.word(Word::Next).load(Relaxed)
    }

    /// Gives a number below `end`, unless the disk has fallen behind. This never waits for the disk.
    #[inline]
    pub(super) fn take(&self, end: u64, top_up: &Waker) -> Option<u64> {
        let end = end.min(self.word(Word::Reserved).load(Acquire));
        let step = |next| (next < end).then_some(next + 1);
        let taken = self.word(Word::Next).fetch_update(Relaxed, Relaxed, step);
        if taken == Ok(self.word(Word::Low).load(Relaxed)) {
            top_up.wake_by_ref();
        }
        taken.ok()
    }

    fn is_low(&self) -> bool {
        self.peek() >= self.word(Word::Low).load(Relaxed)
            && self.word(Word::Reserved).load(Relaxed) < END
    }

    /// Reserves more numbers, if few are left.
    pub(crate) fn top_up(&self) {
        let raise = |state: &mut SeqState| {
            // The sender wakes the task only as it passes the new low mark, which it may have done.
            while self.is_low() {
                if state.raised.elapsed() < FAST_USE {
                    let lead = self.word(Word::Lead);
                    lead.store((2 * lead.load(Relaxed)).min(MAX_LEAD), Relaxed);
                }
                self.reserve(state)?;
            }
            Ok(())
        };
        let outcome = self.is_low().then(|| self.exclusively(&mut self.state.lock(), raise));
        *self.failure.lock() = outcome.and_then(Result::err).map(|error| error.to_string());
    }

    /// Does `work` while no other process writes the records, whose marks could otherwise fall.
    fn exclusively(
        &self,
        state: &mut SeqState,
        work: impl FnOnce(&mut SeqState) -> Result<(), Error>,
    ) -> Result<(), Error> {
        durable_file::lock(&self.memory, durable_file::LOCK_TIMEOUT).map_err(|_| {
            let path = state.records.first().map_or(Path::new(""), Record::path);
            Error::new(path, "is still being written by another daemon; check its storage")
        })?;
        let outcome = work(state);
        let _ = self.memory.unlock();
        outcome
    }

    fn reserve(&self, state: &mut SeqState) -> Result<(), Error> {
        let lead = self.word(Word::Lead).load(Relaxed);
        let mark = (self.peek() + lead).min(END);
        state.records.iter_mut().try_for_each(|record| record.raise(mark, MAX_LEAD))?;
        state.raised = Instant::now();
        self.word(Word::Low).store(mark - lead / 2, Relaxed);
        self.word(Word::Reserved).store(mark, Release);
        Ok(())
    }

    /// Why the last [`top_up`](Self::top_up) failed.
    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}
