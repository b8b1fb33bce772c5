//! Gives out a key's sequence numbers, none of them twice.
//!
//! A number is given only once the disk says that it may have been. Another thread keeps that mark
//! well ahead, and a new process starts at it.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::record::{Error, Owner, Record, Role};
use crate::lock;

/// Where extended numbers end. That is as much as one AES key should encrypt, and it leaves room in
/// an IV for random bits.
pub(super) const END: u64 = 1 << 40;

/// How far ahead the mark is set, which is what a restart skips: at first, and at most. The most is
/// part of the stored format.
pub(super) const FIRST_LEAD: u64 = 1 << 20;
pub(super) const MAX_LEAD: u64 = 1 << 24;

/// The lead doubles whenever half of it lasts for less than this.
const BRIEF: Duration = Duration::from_secs(10);

pub(crate) struct Counter {
    pub(super) owner: Owner,
    has_second_record: AtomicBool,
    next: AtomicU64,
    /// The numbers below this are ours.
    reserved: AtomicU64,
    /// The number at which to reserve more.
    low: AtomicU64,
    books: Mutex<Books>,
    failure: Mutex<Option<String>>,
}

struct Books {
    records: Vec<Record>,
    lead: u64,
    raised: Instant,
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
        let has_second_record = other.is_some().into();
        let records = [first].into_iter().chain(other).collect();
        let counter = Self {
            owner,
            has_second_record,
            next: next.into(),
            reserved: next.into(),
            low: next.into(),
            books: Books { records, lead: FIRST_LEAD, raised: Instant::now() }.into(),
            failure: None.into(),
        };
        counter.reserve(&mut lock(&counter.books))?;
        Ok(counter)
    }

    /// Has a record in `second` from now on too, since that is where the next start will look.
    pub(super) fn keep_record_in(&self, second: &Path) -> Result<(), Error> {
        let books = &mut *lock(&self.books);
        if !books.records.iter().any(|record| record.is_in(second)) {
            let create = || Record::create(second, self.owner, Role::Sent, self.peek());
            let record = match Record::find(second, self.owner, Role::Sent)?.map_or_else(create, Ok)
            {
                Err(error) if error.is_forbidden => {
                    self.has_second_record.store(false, Relaxed);
                    return Ok(());
                }
                record => record?,
            };
            self.next.fetch_max(first_unused(&record), Relaxed);
            books.records.push(record);
            // A record that is behind must not pass for one that is kept.
            self.reserve(books).inspect_err(|_| drop(books.records.pop()))?;
            books.records.retain(Record::exists);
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
        self.next.load(Relaxed)
    }

    /// A number below `end`, unless the disk has fallen behind. It never waits.
    #[inline]
    pub(super) fn take(&self, end: u64, keeper: &Thread) -> Option<u64> {
        let end = end.min(self.reserved.load(Acquire));
        let taken =
            self.next.fetch_update(Relaxed, Relaxed, |next| (next < end).then_some(next + 1));
        if taken == Ok(self.low.load(Relaxed)) {
            keeper.unpark();
        }
        taken.ok()
    }

    /// Reserves more numbers, if it is time to.
    pub(crate) fn top_up(&self) {
        let books = &mut *lock(&self.books);
        // The sender rings only as it passes the new low mark, which it may have done already.
        while self.peek() >= self.low.load(Relaxed) && self.reserved.load(Relaxed) < END {
            if books.raised.elapsed() < BRIEF {
                books.lead = (2 * books.lead).min(MAX_LEAD);
            }
            let failure = self.reserve(books).err().map(|error| error.to_string());
            *lock(&self.failure) = failure.clone();
            if failure.is_some() {
                return;
            }
        }
    }

    fn reserve(&self, books: &mut Books) -> Result<(), Error> {
        let mark = (self.peek() + books.lead).min(END);
        books.records.iter_mut().try_for_each(|record| record.raise(mark, MAX_LEAD))?;
        books.raised = Instant::now();
        self.low.store(mark - books.lead / 2, Relaxed);
        self.reserved.store(mark, Release);
        Ok(())
    }

    /// Why the last [`top_up`](Self::top_up) failed.
    pub(crate) fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }
}
