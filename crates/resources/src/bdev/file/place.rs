//! Whether a file that is served for writing is still at its path. Once it is not, whatever is put
//! there lacks the guest's later writes, and a note in the state directory tells the next daemon so.
//!
//! One thread looks at all the paths, so that `status` never waits for a mount that hangs.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use bdev::Fingerprint;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::content::link_to;
use crate::Context;
use engine::topology::Id;

/// inotify tells of neither a folder that moves nor what another host does.
const LOOK_SECONDS: u8 = 5;

/// This keeps a note's name within `NAME_MAX`.
const MAX_INODE_CHARS: usize = 200;

static PLACES: Mutex<Vec<Weak<Place>>> = Mutex::new(Vec::new());
static WATCHER: Once = Once::new();
static EVENTS: LazyLock<Option<OwnedFd>> =
    LazyLock::new(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok());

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

struct Place {
    id: Id,
    path: PathBuf,
    file: Fingerprint,
    note: PathBuf,
    is_displaced: AtomicBool,
}

impl Place {
    fn look(&self) {
        let Self { id, path, note, .. } = self;
        let is_displaced = !Fingerprint::at(path).matches(&self.file);
        let noted = match (is_displaced, note.exists()) {
            (true, false) => fs::File::create(note).and_then(|note| note.sync_all()),
            (false, true) => fs::remove_file(note),
            _ => Ok(()),
        };
        if !self.is_displaced.swap(is_displaced, Relaxed) && is_displaced {
            tracing::warn!("{id}: its file is no longer at {path:?}");
            if let Err(cause) = noted {
                tracing::error!("a restart may hide that: {note:?}: {cause}");
            }
        }
    }
}

/// Keeps a file's path under watch until it is dropped.
pub(super) struct Watch {
    place: Arc<Place>,
    descriptor: Option<i32>,
}

impl Watch {
    pub(super) fn new(file: impl AsFd, path: &Path, cx: &Context) -> Self {
        let flags = WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let descriptor =
            EVENTS.as_ref().and_then(|it| inotify::add_watch(it, link_to(&file), flags).ok());
        let file = Fingerprint::of(file);
        let place = Arc::new(Place {
            id: cx.id.clone(),
            path: path.to_owned(),
            note: Notes::of(&file, cx.state_dir).displaced,
            file,
            is_displaced: false.into(),
        });
        places().push(Arc::downgrade(&place));
        place.look();
        WATCHER.call_once(|| {
            if let Err(cause) = thread::Builder::new().name("paths".into()).spawn(watch) {
                tracing::warn!("a file that is replaced is noticed only as it closes: {cause}");
            }
        });
        Self { place, descriptor }
    }

    pub(super) fn path(&self) -> &Path {
        &self.place.path
    }

    /// What the last look has found. This does not block.
    pub(super) fn is_displaced(&self) -> bool {
        self.place.is_displaced.load(Relaxed)
    }

    /// Looks now, which may block.
    pub(super) fn look(&self) {
        self.place.look();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((events, descriptor)) = EVENTS.as_ref().zip(self.descriptor) {
            // The kernel has removed the watch already if the file is gone.
            let _ = inotify::remove_watch(events, descriptor);
        }
    }
}

fn places() -> MutexGuard<'static, Vec<Weak<Place>>> {
    let mut places = PLACES.lock().unwrap_or_else(PoisonError::into_inner);
    places.retain(|place| place.strong_count() > 0);
    places
}

fn watch() {
    loop {
        if let Some(events) = EVENTS.as_ref() {
            let timeout = Timespec { tv_sec: LOOK_SECONDS.into(), tv_nsec: 0 };
            // Whatever ends the wait, and whichever file an event is of, all paths are looked at.
            let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&timeout));
            let _ = rustix::io::read(events, &mut [0_u8; 4096]);
        } else {
            thread::sleep(Duration::from_secs(LOOK_SECONDS.into()));
        }
        let all = places().clone();
        all.iter().filter_map(Weak::upgrade).for_each(|place| place.look());
    }
}
