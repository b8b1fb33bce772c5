//! The changes of maps since the last commit, in a mapped file that outlives the process.
//!
//! A guest does not notice that its daemon was killed, so it counts on unflushed writes as well.
//! Their data is in the base's cache, and this says where. It is never synced, and is believed
//! only within one boot. A running pool only writes it, and each entry counts from its last store.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use guest_mem::{Mapping, Shared};
use uuid::Uuid;

use crate::Error;
use crate::format::{Geometry, Superblock};
use crate::map::Sectors;
use crate::shared::lock;

const MAGIC: u64 = u64::from_le_bytes(*b"VHTJRNL\x01");

/// The header's words: the magic number, the boot's identity in two, and the generation.
const HEADER: usize = 8;
const GENERATION: usize = 3;

/// An entry's words, before its bitmap.
const ENTRY: usize = 8;
const SEQUENCE: usize = 0;
const VOLUME: usize = 1;
const START: usize = 2;
const END: usize = 3;
const CLUSTER: usize = 4;

/// The sequence number of a cluster that is still being filled.
pub(crate) const OPEN: u64 = u64::MAX;

/// The index of an entry that is in use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot(usize);

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) sequence: u64,
    pub(crate) volume: u64,
    /// Clusters of the volume: one, unless they are unmapped.
    pub(crate) range: Range<u32>,
    /// Where it now is in the pool, or 0.
    pub(crate) cluster: u32,
}

pub(crate) struct Journal {
    /// Without it, only the number of uncommitted changes is kept.
    file: Option<(PathBuf, Shared<AtomicU64>)>,
    pub(crate) session: u64,
    stride: usize,
    slots: usize,
    free: Mutex<Vec<Slot>>,
    /// Set under the lock above.
    was_short: AtomicBool,
}

impl Journal {
    pub(crate) fn detached(geometry: Geometry) -> Self {
        let stride = ENTRY + Sectors::words_for(geometry);
        let slots = ((1 << 18) / stride).min(2048);
        let free = Mutex::new((0..slots).rev().map(Slot).collect());
        Self {
            file: None,
            session: Uuid::new_v4().as_u64_pair().1,
            stride,
            slots,
            free,
            was_short: false.into(),
        }
    }

    /// Takes over the journal of the pool's last user if that can be believed, or starts one.
    pub(crate) fn open(dir: &Path, pool: &Superblock, geometry: Geometry) -> Result<Self, Error> {
        let mut this = Self::detached(geometry);
        let failed = |cause| Error::Journal { path: dir.to_owned(), cause };
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(failed)?;
        let boot = Uuid::parse_str(boot.trim()).map_err(|e| failed(io::Error::other(e)))?;
        let header = [MAGIC, boot.as_u64_pair().0, boot.as_u64_pair().1];

        let old = path_of(dir, pool.session.get());
        if let Some(file) = take_over(&old).map_err(failed)? {
            let words = this.map(file).ok().filter(|words| {
                let word = |index: usize| words[index].load(Ordering::Acquire);
                // The process may have died between a commit and noting it.
                let lag = pool.generation.get().wrapping_sub(word(GENERATION));
                [0, 1, 2].map(word) == header && lag <= 1
            });
            if let Some(words) = words {
                (this.file, this.session) = (Some((old, words)), pool.session.get());
                this.note_commit(pool.generation.get());
                return Ok(this);
            }
            fs::remove_file(&old).map_err(failed)?;
        }

        let path = path_of(dir, this.session);
        let words = this.create(&path).inspect_err(|_| drop(fs::remove_file(&path)));
        let words = words.map_err(failed)?;
        words.iter().zip(header).for_each(|(word, value)| word.store(value, Ordering::Release));
        this.file = Some((path, words));
        Ok(this)
    }

    /// Removes the journal of the pool's last user, whose writes the base may have dropped.
    pub(crate) fn forget(dir: &Path, pool: &Superblock) {
        let path = path_of(dir, pool.session.get());
        // What cannot be opened is not believed either.
        if let Ok(Some(_locked)) = take_over(&path) {
            let _ = fs::remove_file(&path);
        }
    }

    fn create(&self, path: &Path) -> io::Result<Shared<AtomicU64>> {
        let mut file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        file.try_lock()?;
        // Written, so that no store into the mapping needs space.
        file.write_all(&vec![0; self.words() * size_of::<u64>()])?;
        self.map(file)
    }

    fn words(&self) -> usize {
        HEADER + self.slots * self.stride
    }

    fn map(&self, file: File) -> io::Result<Shared<AtomicU64>> {
        let mapping = Mapping::shared(file, 0, self.words() * size_of::<u64>())?;
        Shared::new(&Arc::new(mapping), 0, self.words()).map_err(io::Error::other)
    }

    /// What the last user left, in the order in which it happened. Those slots are then in use.
    pub(crate) fn recover(&self) -> Vec<(Slot, Entry)> {
        let Some((_, words)) = &self.file else { return Vec::new() };
        let mut entries = Vec::new();
        lock(&self.free).retain(|&slot| {
            let word = |index: usize| words[self.start_of(slot) + index].load(Ordering::Acquire);
            let number = |index| u32::try_from(word(index)).unwrap_or(u32::MAX);
            let (sequence, volume, cluster) = (word(SEQUENCE), word(VOLUME), number(CLUSTER));
            let entry = Entry { sequence, volume, range: number(START)..number(END), cluster };
            entries.extend((sequence != 0).then_some((slot, entry)));
            sequence == 0
        });
        entries.sort_by_key(|(_, entry)| entry.sequence);
        entries
    }

    /// The words of the bitmap of a recovered entry.
    pub(crate) fn written(&self, slot: Slot) -> impl Iterator<Item = u64> {
        let bitmap = self.start_of(slot) + ENTRY..self.start_of(slot) + self.stride;
        let words = self.file.as_ref().map_or(&[][..], |(_, words)| &words[bitmap]);
        words.iter().map(|word| word.load(Ordering::Acquire))
    }

    pub(crate) fn take(&self) -> Option<Slot> {
        let mut free = lock(&self.free);
        if free.is_empty() {
            self.was_short.store(true, Ordering::Relaxed);
        }
        free.pop()
    }

    /// Whether anyone has found no slot since the last call.
    pub(crate) fn take_shortage(&self) -> bool {
        self.was_short.swap(false, Ordering::Relaxed)
    }

    /// Whether it is time for a commit, so that no one has to wait for a slot.
    pub(crate) fn is_crowded(&self) -> bool {
        lock(&self.free).len() < self.slots / 2
    }

    pub(crate) fn record(&self, slot: Slot, entry: &Entry) {
        let start = self.start_of(slot);
        (ENTRY..self.stride).for_each(|index| self.store(start + index, 0));
        self.store(start + VOLUME, entry.volume);
        self.store(start + START, entry.range.start.into());
        self.store(start + END, entry.range.end.into());
        self.store(start + CLUSTER, entry.cluster.into());
        self.set_sequence(slot, entry.sequence);
    }

    #[inline]
    pub(crate) fn set_written(&self, slot: Slot, index: usize, word: u64) {
        self.store(self.start_of(slot) + ENTRY + index, word);
    }

    pub(crate) fn set_sequence(&self, slot: Slot, sequence: u64) {
        self.store(self.start_of(slot) + SEQUENCE, sequence);
    }

    pub(crate) fn release(&self, slot: Slot) {
        self.set_sequence(slot, 0);
        lock(&self.free).push(slot);
    }

    pub(crate) fn note_commit(&self, generation: u64) {
        self.store(GENERATION, generation);
    }

    /// Has no one believe it any more.
    pub(crate) fn void(&self) {
        self.store(0, 0);
    }

    /// Removes the file, unless it holds something that the pool does not.
    pub(crate) fn close(&self) {
        if let Some((path, _)) = &self.file
            && lock(&self.free).len() == self.slots
        {
            // One that stays is empty, and harmless.
            let _ = fs::remove_file(path);
        }
    }

    #[inline]
    fn start_of(&self, slot: Slot) -> usize {
        HEADER + slot.0 * self.stride
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        if let Some((_, words)) = &self.file {
            words[index].store(value, Ordering::Release);
        }
    }
}

fn path_of(dir: &Path, session: u64) -> PathBuf {
    dir.join(format!("pool-{session:016x}.journal"))
}

/// `None` if there is no such file, or if it stays locked: then this pool is a copy of an open one.
fn take_over(path: &Path) -> io::Result<Option<File>> {
    let file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    // A process that is being killed may let go of its base first.
    for _ in 0..200 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
            locked => return locked.map(|()| Some(file)).map_err(Into::into),
        }
    }
    Ok(None)
}
