//! A key's replay window, which outlives the process.
//!
//! Reserving ahead, as a sender does, would leave a receiver deaf after a crash until its peer had
//! caught up. So the highest number goes to a mapped page before its packet is used, which is exact
//! whatever ends the process. It goes to the disk once a second, which is what a power cut leaves.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use guest_mem::{Mapping, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::counter::END;
use super::record::{self, Error, Owner, Record, Role};
use super::window::{SavedWindow, Window};
use crate::handover::pass;
use crate::{Reason, Saved};

/// After this many failures in a row, other high halves are tried too (RFC 4303, A3).
const RESYNC_AFTER: u64 = 8;

/// Numbers from here on do not fit the mapped word. At ten million a second they take ten months.
const LIMIT: u64 = 1 << 48;

const WORD_BYTES: usize = size_of::<u64>();

struct State {
    window: Window,
    /// Packets refused since the last that was taken.
    failures: u64,
    /// Whether another process still receives with the key, and so keeps its record.
    is_standby: bool,
}

pub(crate) struct ReplayGuard {
    pub(crate) owner: Owner,
    state: Mutex<State>,
    latest: Shared<AtomicU64>,
    record: Mutex<Record>,
    /// The files of `record` and `latest`, for a handover that must not wait for the disk.
    files: (Arc<File>, File),
    failure: Mutex<Option<String>>,
}

/// A guard as it is passed to another process. Numbers index the descriptors.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SavedGuard {
    record: usize,
    latest: usize,
    /// The highest number received, when the guard was saved.
    top: u64,
}

/// The number under a check, in one word, since a process can die between two stores.
#[inline]
fn pack(top: u64) -> u64 {
    (top | top.wrapping_mul(0x9e37_79b9_7f4a_7c15) & !(LIMIT - 1)).to_le()
}

fn unpack(word: u64) -> Option<u64> {
    Some(u64::from_le(word) % LIMIT).filter(|&top| pack(top) == word)
}

impl ReplayGuard {
    pub(super) fn open(owner: Owner, folder: &Path) -> Result<Self, Error> {
        let record = match Record::find(folder, owner, Role::Seen)? {
            Some(record) => record,
            None => Record::create(folder, owner, Role::Seen, 0)?,
        };
        let path = record.path().with_extension("latest");
        let top = record.mark();
        open_word(&path)
            .and_then(|latest| Self::new(owner, record, latest, top))
            .map_err(|cause| Error::io(&path, &cause))
    }

    /// Shares the files of another process's guard. `folder` only names the record in messages.
    pub(super) fn adopt<T>(
        owner: Owner,
        folder: &Path,
        saved: &SavedGuard,
        from: &Saved<T>,
    ) -> io::Result<Self> {
        let record = Record::adopt(from.fd(saved.record)?, folder, owner, Role::Seen);
        let mut guard = Self::new(owner, record, from.fd(saved.latest)?.into(), saved.top)?;
        guard.state.get_mut().is_standby = true;
        Ok(guard)
    }

    /// A guard that refuses all numbers up to `top`, and up to the number in `file`.
    fn new(owner: Owner, record: Record, file: File, top: u64) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::shared(file.try_clone()?, 0, WORD_BYTES)?);
        let latest = Shared::<AtomicU64>::new(&mapping, 0, 1).map_err(io::Error::other)?;
        let top = top.max(unpack(latest[0].load(Relaxed)).unwrap_or(0)).min(LIMIT);
        let state = State { window: Window::after(top), failures: 0, is_standby: false }.into();
        let files = (record.file(), file);
        Ok(Self { owner, state, latest, record: record.into(), files, failure: None.into() })
    }

    pub(crate) fn save(&self, fds: &mut Vec<OwnedFd>) -> io::Result<SavedGuard> {
        let (record, latest) = (pass(fds, &self.files.0)?, pass(fds, &self.files.1)?);
        Ok(SavedGuard { record, latest, top: self.state.lock().window.top() })
    }

    pub(crate) fn save_window(&self) -> SavedWindow {
        self.state.lock().window.save()
    }

    /// Takes over from the other process. Without a window that is up to date, every number up to
    /// the highest that it received counts as seen.
    pub(crate) fn restore_window(&self, saved: Option<&SavedWindow>) {
        let state = &mut *self.state.lock();
        let top = state.window.top().max(unpack(self.latest[0].load(Relaxed)).unwrap_or(0));
        let saved = saved.and_then(Window::restore).filter(|it| (top..=LIMIT).contains(&it.top()));
        (state.window, state.is_standby) = (saved.unwrap_or(Window::after(top)), false);
    }

    /// The number that a packet with this low half has, unless it is a replay. After many failures,
    /// also one that it would have if more than 2³¹ packets had passed us by.
    #[inline]
    pub(super) fn expect(&self, low: u32, is_extended: bool) -> (Option<u64>, Option<u64>) {
        let state = &mut *self.state.lock();
        let sequence = if is_extended { state.window.extend(low) } else { low.into() };
        let resync = state.failures.checked_sub(RESYNC_AFTER).filter(|_| is_extended);
        // The next high half is the likeliest by far, so it has every other turn.
        let ahead =
            resync.map(|nth| if nth % 2 == 0 { 1 } else { 2 + nth / 2 % (END >> u32::BITS) });
        let is_new = state.window.is_new(sequence);
        state.failures += u64::from(!is_new);
        (is_new.then_some(sequence), ahead.map(|ahead| sequence + (ahead << u32::BITS)))
    }

    #[cold]
    pub(super) fn note_forgery(&self) {
        self.state.lock().failures += 1;
    }

    /// Takes the number of an authentic packet.
    #[inline]
    pub(super) fn accept(&self, sequence: u64) -> Result<(), Reason> {
        let state = &mut *self.state.lock();
        if sequence >= LIMIT || !state.window.insert(sequence) {
            return Err(Reason::Replayed);
        }
        state.failures = 0;
        self.latest[0].store(pack(state.window.top()), Relaxed);
        Ok(())
    }

    /// Whether many packets have been refused, and none taken since.
    pub(crate) fn is_failing(&self) -> bool {
        self.state.lock().failures >= RESYNC_AFTER
    }

    /// Writes the highest number to the disk, if it has changed.
    pub(crate) fn record(&self) {
        let (mut record, state) = (self.record.lock(), self.state.lock());
        let (top, is_standby) = (state.window.top(), state.is_standby);
        drop(state);
        if top > record.mark() && !is_standby {
            let outcome = record.raise(top, u64::MAX);
            *self.failure.lock() = outcome.err().map(|error| error.to_string());
        }
    }

    /// Why the last [`record`](Self::record) failed.
    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}

/// The mapped word has a file of its own, since after each sync a store waits for a page fault.
fn open_word(path: &Path) -> io::Result<File> {
    let file = record::private().create(true).open(path)?;
    if file.metadata()?.len() < WORD_BYTES as u64 {
        // Written, not left as a hole, so that a full disk is found now.
        io::Write::write_all(&mut &file, &[0; WORD_BYTES])?;
    }
    Ok(file)
}
