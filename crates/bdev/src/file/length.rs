//! The length that a file must keep, and noticing that it was cut short.
//!
//! A write past the end of a file that was cut would fill the gap with zeros, and hide the loss.
//! A [`Canary`] on the last page tells of any cut before that page, for the cost of a load. A
//! request that reaches into the page asks for the length first, as all do where there is no
//! canary.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fmt, io};

use guest_mem::Canary;
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::cache;
use super::probe::Medium;
use crate::{Channel, IoError, Opening, Request};

/// The lowest multiple of every host's page size.
const LARGEST_PAGE: u64 = 64 << 10;

#[derive(Clone, Default)]
struct State {
    canary: Option<Canary>,
    is_cut: bool,
}

impl State {
    #[inline]
    fn shows_cut(&self) -> bool {
        self.is_cut || self.canary.as_ref().is_some_and(|canary| !canary.is_intact())
    }
}

/// What all of a file's channels share.
pub(super) struct Length {
    file: Arc<File>,
    medium: Medium,
    /// The file has been at least this long. The rest of its last block reads as zeros.
    known: AtomicU64,
    /// A request that ends at or before this need not ask for the length.
    watched: AtomicU64,
    /// Rises with each change to `state`, of which channels keep a copy.
    version: AtomicU64,
    state: Mutex<State>,
    /// Lets a report skip `state`, which stays locked while the callback writes to storage.
    was_cut: AtomicBool,
    callback: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl fmt::Debug for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Length").field("known", &self.known).finish_non_exhaustive()
    }
}

impl Length {
    /// `is_idle` says that the file is writable, and that no process has I/O in flight on it.
    pub(super) fn new(file: Arc<File>, medium: Medium, length: u64, is_idle: bool) -> Arc<Self> {
        // A write cannot lengthen a block device.
        let watched = if medium.is_device() { u64::MAX } else { 0 };
        let this = Self {
            file,
            medium,
            known: 0.into(),
            watched: watched.into(),
            version: 0.into(),
            state: Mutex::default(),
            was_cut: false.into(),
            callback: Mutex::default(),
        };
        this.grow(length, is_idle);
        Arc::new(this)
    }

    /// Records that the file is now `length` bytes long. `is_idle` is about its last page.
    pub(super) fn grow(&self, length: u64, is_idle: bool) {
        self.reach(length);
        let Some(canary) = self.make_canary(length, is_idle) else { return };
        let mut state = self.state.lock();
        // An old canary that is gone stays, for `is_cut` to find.
        if !state.shows_cut() {
            self.watched.store(canary.offset(), Ordering::Relaxed);
            state.canary = Some(canary);
            self.version.fetch_add(1, Ordering::Release);
        }
    }

    /// Leaves neither a cached page, which would slow direct I/O, nor a filled hole on tmpfs.
    fn make_canary(&self, length: u64, is_idle: bool) -> Option<Canary> {
        let (file, last) = (&self.file, length.checked_sub(1)?);
        if self.medium.is_device() {
            return None;
        }
        let is_hole = is_idle
            && self.medium.is_tmpfs()
            && rustix::fs::seek(file, rustix::fs::SeekFrom::Data(last))
                == Err(rustix::io::Errno::NXIO);
        let canary = Canary::new(file.clone(), length).ok()?;
        if is_hole {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, one page stays allocated.
            let _ = rustix::fs::fallocate(file, mode, canary.offset(), LARGEST_PAGE);
        } else if self.medium.direct.is_some() {
            // Recognising the file's format has cached its start, and one page slows every write.
            cache::drop_clean_pages(file, 0..length);
        }
        Some(canary)
    }

    /// Records that a write has ended at `end`.
    pub(super) fn reach(&self, end: u64) {
        self.known.fetch_max(end, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn known(&self) -> u64 {
        self.known.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn watched(&self) -> u64 {
        self.watched.load(Ordering::Relaxed)
    }

    /// Asks for the file's length, which may block, and fails if it is or was cut short.
    pub(super) fn measure(&self) -> io::Result<u64> {
        let known = self.known();
        let length = (&*self.file).seek(SeekFrom::End(0))?;
        if length < known {
            self.mark_cut();
        }
        if self.is_cut() { Err(io::Error::other(IoError::Truncated)) } else { Ok(length) }
    }

    pub(super) fn is_cut(&self) -> bool {
        if self.was_cut.load(Ordering::Relaxed) {
            return true;
        }
        let is_cut = self.state.lock().shows_cut();
        if is_cut {
            self.mark_cut();
        }
        is_cut
    }

    #[cold]
    pub(super) fn mark_cut(&self) {
        let mut state = self.state.lock();
        if !state.is_cut {
            *state = State { canary: None, is_cut: true };
            self.was_cut.store(true, Ordering::Relaxed);
            self.version.fetch_add(1, Ordering::Release);
            self.callback.lock().take().into_iter().for_each(|callback| callback());
        }
    }

    pub(super) fn set_callback(&self, callback: Box<dyn FnOnce() + Send>) {
        *self.callback.lock() = Some(callback);
    }
}

/// Fails every request once the file was cut short, also one that was in flight by then.
pub(super) struct LengthCheck<C> {
    inner: C,
    length: Arc<Length>,
    state: State,
    version: u64,
    refused: Vec<Request>,
}

impl<C> LengthCheck<C> {
    pub(super) fn new(inner: C, length: &Arc<Length>, opening: &Opening<'_>) -> Self {
        let (length, refused) = (length.clone(), Vec::with_capacity(opening.depth()));
        let mut this = Self { inner, length, state: State::default(), version: 0, refused };
        this.renew();
        this
    }

    #[inline]
    fn is_cut(&mut self) -> bool {
        (self.length.version.load(Ordering::Relaxed) != self.version || self.state.shows_cut())
            && self.renew()
    }

    #[cold]
    fn renew(&mut self) -> bool {
        self.version = self.length.version.load(Ordering::Acquire);
        self.length.is_cut();
        self.state = self.length.state.lock().clone();
        self.state.is_cut
    }
}

impl<C: Channel> Channel for LengthCheck<C> {
    #[inline]
    fn submit(&mut self, request: Request) {
        if self.is_cut() { self.refused.push(request) } else { self.inner.submit(request) }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let before = done.len();
        self.inner.poll(done);
        if (done.len() > before || !self.refused.is_empty()) && self.is_cut() {
            done.append(&mut self.refused);
            for request in &mut done[before..] {
                request.set_result(Err(IoError::Truncated));
            }
        }
    }
}
