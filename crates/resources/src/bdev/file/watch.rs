//! Whether a file that is served for writing is still at its path. Once it is not, whatever is put
//! there lacks the guest's later writes, and a note in the state directory tells the next daemon so.
//!
//! One thread checks all the paths, so that `status` never waits for a mount that hangs. It checks
//! them through the engine's [`Probe`], so that such a mount does not hide changes on the others.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use bdev::Fingerprint;
use engine::Probe;
use engine::topology::Id;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::content::link_to;
use crate::Context;

/// How often all paths are checked. inotify reports neither a folder that moves nor another host.
const INTERVAL: Duration = Duration::from_secs(5);

/// The most paths in one question, so that a healthy filesystem answers it in time.
const BATCH: usize = 64;

/// This keeps a note's name within `NAME_MAX`.
const MAX_INODE_CHARS: usize = 200;

/// The notes about one file, which hold under any bdev's name. Each is empty, so needs no free block.
pub(super) struct Notes {
    /// The file left its path while it was served.
    pub(super) displaced: PathBuf,
    /// The file held no data when the daemon stopped, and has not been served since.
    pub(super) blank: PathBuf,
}

impl Notes {
    pub(super) fn of(file: &Fingerprint, state_dir: &Path) -> Self {
        let inode = file.inode.as_deref().unwrap_or_default();
        let note = |what| state_dir.join(format!("inode-{inode:.MAX_INODE_CHARS$}.{what}"));
        Self { displaced: note("displaced"), blank: note("blank") }
    }
}

struct WatchedPath {
    id: Id,
    path: PathBuf,
    file: Fingerprint,
    filesystem: u64,
    note: PathBuf,
    is_displaced: AtomicBool,
    /// Set when the bdev has stopped, after which a late check must leave the note alone.
    is_closed: AtomicBool,
}

impl WatchedPath {
    fn check(&self) {
        let Self { id, path, note, .. } = self;
        let found = Fingerprint::try_at(path).map_err(|error| Errno::from_io_error(&error));
        let is_displaced = match found {
            _ if self.is_closed.load(Relaxed) => return,
            // These say nothing about the path.
            Err(Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return,
            found => !found.is_ok_and(|found| found.matches(&self.file)),
        };
        let noted = match (is_displaced, note.exists()) {
            (true, false) => fs::File::create(note).and_then(|note| note.sync_all()),
            (false, true) => fs::remove_file(note),
            _ => Ok(()),
        };
        if !self.is_displaced.swap(is_displaced, Relaxed) && is_displaced {
            tracing::warn!("{id}: its file is no longer at {path:?}");
            if let Err(cause) = noted {
                tracing::error!(
                    "a restart may hide that the file of {id} moved: {note:?}: {cause}"
                );
            }
        }
    }
}

/// The watched paths of one engine.
#[derive(Default)]
struct Watcher(Mutex<State>);

#[derive(Default)]
struct State {
    inotify: Option<Arc<OwnedFd>>,
    has_thread: bool,
    /// The paths, each under its inotify watch, if it has one, and a number of its own.
    paths: BTreeMap<Key, Arc<WatchedPath>>,
    next_number: u64,
}

type Key = (Option<i32>, u64);

impl State {
    fn with_watch(&self, watch: i32) -> impl Iterator<Item = &Arc<WatchedPath>> {
        self.paths.range((Some(watch), 0)..=(Some(watch), u64::MAX)).map(|(_, path)| path)
    }
}

/// Keeps a file's path under watch until it is dropped.
pub(super) struct Watch {
    watcher: Arc<Watcher>,
    watched: Arc<WatchedPath>,
    key: Key,
}

impl Watch {
    pub(super) fn new(file: impl AsFd, path: &Path, cx: &Context) -> Self {
        let (watcher, fingerprint) = (cx.engine.shared::<Watcher>(), Fingerprint::of(&file));
        let watched = Arc::new(WatchedPath {
            id: cx.id.clone(),
            path: path.to_owned(),
            note: Notes::of(&fingerprint, cx.state_dir).displaced,
            file: fingerprint,
            filesystem: rustix::fs::fstat(&file).map_or(0, |stat| stat.st_dev),
            is_displaced: false.into(),
            is_closed: false.into(),
        });
        // Adding a watch may wait for the filesystem, so it is done outside the lock.
        let (inotify, flags) = (watcher.start(cx), WatchFlags::ATTRIB | WatchFlags::MOVE_SELF);
        let watch = inotify.and_then(|it| inotify::add_watch(&it, link_to(&file), flags).ok());
        let mut state = watcher.0.lock();
        state.next_number += 1;
        let key = (watch, state.next_number);
        state.paths.insert(key, watched.clone());
        drop(state);
        watched.check();
        Self { watcher, watched, key }
    }

    pub(super) fn path(&self) -> &Path {
        &self.watched.path
    }

    /// What the last check has found. This does not block.
    pub(super) fn is_displaced(&self) -> bool {
        self.watched.is_displaced.load(Relaxed)
    }

    /// Checks the path now, which may block.
    pub(super) fn check(&self) {
        self.watched.check();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watched.is_closed.store(true, Relaxed);
        let mut state = self.watcher.0.lock();
        state.paths.remove(&self.key);
        let unused = self.key.0.filter(|&watch| state.with_watch(watch).next().is_none());
        let inotify = state.inotify.clone();
        drop(state);
        if let Some((inotify, watch)) = inotify.zip(unused) {
            // The kernel has removed the watch already if the file is gone.
            let _ = inotify::remove_watch(&inotify, watch);
        }
    }
}

impl Watcher {
    /// Makes the inotify descriptor and the thread, unless an earlier call has. Returns the first.
    fn start(self: &Arc<Self>, cx: &Context) -> Option<Arc<OwnedFd>> {
        let mut state = self.0.lock();
        if state.inotify.is_none() {
            let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
            state.inotify = inotify::init(flags).ok().map(Arc::new);
        }
        if !state.has_thread {
            let (this, probe) = (Arc::downgrade(self), cx.engine.probe().clone());
            match thread::Builder::new().name("paths".into()).spawn(move || run(&this, &probe)) {
                Ok(_) => state.has_thread = true,
                Err(cause) => tracing::warn!(
                    "a file that is replaced is noticed only as it closes: no thread: {cause}"
                ),
            }
        }
        state.inotify.clone()
    }
}

/// Checks the paths that inotify names, and all of them at intervals, until the engine is gone.
fn run(watcher: &Weak<Watcher>, probe: &Probe) {
    let mut round_at = Instant::now() + INTERVAL;
    while let Some(inotify) = watcher.upgrade().map(|it| it.0.lock().inotify.clone()) {
        let mut watches = events(inotify, round_at.saturating_duration_since(Instant::now()));
        watches.dedup();
        let Some(watcher) = watcher.upgrade() else { return };
        let state = watcher.0.lock();
        let due: Vec<_> = if Instant::now() >= round_at {
            round_at = Instant::now() + INTERVAL;
            state.paths.values().cloned().collect()
        } else {
            watches.into_iter().flat_map(|watch| state.with_watch(watch)).cloned().collect()
        };
        drop(state);
        check_all(due, probe);
    }
}

/// Waits at most `timeout` for events, and returns the watch of each.
fn events(inotify: Option<Arc<OwnedFd>>, timeout: Duration) -> Vec<i32> {
    let Some(inotify) = inotify else {
        thread::sleep(timeout);
        return Vec::new();
    };
    let polled =
        poll(&mut [PollFd::new(&inotify, PollFlags::IN)], timeout.try_into().ok().as_ref());
    if polled.is_err() {
        // `poll` fails at once, and again, if the limit on open files is 0.
        thread::sleep(timeout);
    }
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = inotify::Reader::new(&inotify, &mut buffer);
    std::iter::from_fn(|| reader.next().ok().map(|event| event.wd())).collect()
}

fn check_all(paths: Vec<Arc<WatchedPath>>, probe: &Probe) {
    let mut by_filesystem = HashMap::<_, Vec<_>>::new();
    paths.into_iter().for_each(|path| by_filesystem.entry(path.filesystem).or_default().push(path));
    for (filesystem, paths) in by_filesystem {
        for batch in paths.chunks(BATCH).map(<[_]>::to_vec) {
            // Paths that go unchecked are checked in the next round.
            probe.ask(filesystem, move || batch.iter().for_each(|path| path.check()));
        }
    }
}
