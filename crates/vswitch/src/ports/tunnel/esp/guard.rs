//! A key's replay window, which outlives the process.
//!
//! Reserving ahead, as a sender does, would leave a receiver deaf after a crash until its peer had
//! caught up. So the highest number goes to a mapped page before its packet is used, which is exact
//! whatever ends the process. It goes to the disk once a second, which is what a power cut leaves.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use guest_mem::{Mapping, Shared};

use super::counter::END;
use super::record::{self, Error, Owner, Record, Role};
use super::window::Window;
use crate::{Reason, lock};

/// After this many failures in a row, other high halves are tried too (RFC 4303, A3).
const DOUBT_AFTER: u64 = 8;

/// Numbers from here on do not fit the mapped word. At ten million a second they take ten months.
const LIMIT: u64 = 1 << 48;

struct State {
    window: Window,
    /// Packets refused since the last that was taken.
    failures: u64,
}

pub(crate) struct Guard {
    pub(super) owner: Owner,
    state: Mutex<State>,
    latest: Shared<AtomicU64>,
    record: Mutex<Record>,
    failure: Mutex<Option<String>>,
}

/// The number under a check, in one word, since a process can die between two stores.
#[inline]
fn pack(top: u64) -> u64 {
    (top | top.wrapping_mul(0x9e37_79b9_7f4a_7c15) & !(LIMIT - 1)).to_le()
}

fn unpack(word: u64) -> Option<u64> {
    Some(u64::from_le(word) % LIMIT).filter(|&top| pack(top) == word)
}

impl Guard {
    pub(super) fn open(owner: Owner, folder: &Path) -> Result<Self, Error> {
        let record = match Record::find(folder, owner, Role::Seen)? {
            Some(record) => record,
            None => Record::create(folder, owner, Role::Seen, 0)?,
        };
        let path = record.path().with_extension("latest");
        let latest = map_word(&path).map_err(|cause| Error::io(&path, &cause))?;
        let top = record.mark().max(unpack(latest[0].load(Relaxed)).unwrap_or(0)).min(LIMIT);
        let state = State { window: Window::after(top), failures: 0 }.into();
        Ok(Self { owner, state, latest, record: record.into(), failure: None.into() })
    }

    /// The number that a packet with this low half has, unless it is a replay. After many failures,
    /// also one that it would have if more than 2³¹ packets had passed us by.
    #[inline]
    pub(super) fn expect(&self, low: u32, is_extended: bool) -> (Option<u64>, Option<u64>) {
        let state = &mut *lock(&self.state);
        let sequence = if is_extended { state.window.extend(low) } else { low.into() };
        let doubt = state.failures.checked_sub(DOUBT_AFTER).filter(|_| is_extended);
        // The next high half is the likeliest by far, so it has every other turn.
        let ahead =
            doubt.map(|nth| if nth % 2 == 0 { 1 } else { 2 + nth / 2 % (END >> u32::BITS) });
        let is_new = state.window.is_new(sequence);
        state.failures += u64::from(!is_new);
        (is_new.then_some(sequence), ahead.map(|ahead| sequence + (ahead << u32::BITS)))
    }

    #[cold]
    pub(super) fn note_forgery(&self) {
        lock(&self.state).failures += 1;
    }

    /// Takes the number of an authentic packet.
    #[inline]
    pub(super) fn accept(&self, sequence: u64) -> Result<(), Reason> {
        let state = &mut *lock(&self.state);
        if sequence >= LIMIT || !state.window.insert(sequence) {
            return Err(Reason::Replayed);
        }
        state.failures = 0;
        self.latest[0].store(pack(state.window.top()), Relaxed);
        Ok(())
    }

    /// Whether many packets have been refused, and none taken since.
    pub(crate) fn is_failing(&self) -> bool {
        lock(&self.state).failures >= DOUBT_AFTER
    }

    /// Writes the highest number to the disk, if it has changed.
    pub(crate) fn save(&self) {
        let (mut record, top) = (lock(&self.record), lock(&self.state).window.top());
        if top > record.mark() {
            let outcome = record.raise(top, u64::MAX);
            *lock(&self.failure) = outcome.err().map(|error| error.to_string());
        }
    }

    /// Why the last [`save`](Self::save) failed.
    pub(crate) fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }
}

/// It is a file of its own, since each sync would have the next store wait for a page fault.
fn map_word(path: &Path) -> io::Result<Shared<AtomicU64>> {
    const BYTES: usize = size_of::<u64>();
    let file = record::private().create(true).open(path)?;
    if file.metadata()?.len() < BYTES as u64 {
        // Written, not left as a hole, so that a full disk is found now.
        io::Write::write_all(&mut &file, &[0; BYTES])?;
    }
    Shared::new(&Arc::new(Mapping::shared(file, 0, BYTES)?), 0, 1).map_err(io::Error::other)
}
