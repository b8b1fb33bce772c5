//! Decides which blocking operations get a thread, so that storage which hangs starves no other.
//!
//! An operation that hangs keeps its thread. So a file gets a second thread only while the pool is
//! lightly used, and the rest of the pool is kept for files that have none. The files of one
//! filesystem hang together, so only some of them are served at a time.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use slab::Slab;

/// The most operations that run at once in the process.
const MAX_RUNNING: usize = 256;
/// The most that run on one file, from all of its queues together.
const MAX_PER_FILE: usize = 16;
/// Once this many run, a file that already has a thread gets no more.
const MAX_SHARED: usize = 64;
/// The most files of one filesystem that have threads.
const MAX_FILES_PER_FILESYSTEM: usize = 64;

/// Tells a file from all others, through whichever descriptor it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    /// The number of the filesystem's device, or of the block device that the file is.
    pub(super) device: u64,
    pub(super) inode: u64,
}

/// Names a file from [`Admission::open`] until [`Admission::close`].
#[derive(Clone, Copy, Debug)]
pub(super) struct FileKey(usize);

struct FileState<J> {
    filesystem: usize,
    running: usize,
    waiting: VecDeque<J>,
}

/// Jobs of type `J` that wait for their file's share of the pool, and those that have it.
pub(super) struct Admission<J> {
    files: Table<FileId, FileState<J>>,
    /// For each filesystem, how many of its files have jobs running.
    filesystems: Table<u64, usize>,
    /// The files that have waiting jobs, the least recently served first.
    backlog: VecDeque<usize>,
    /// The jobs that count as running, and that no thread has taken yet.
    pub(super) admitted: VecDeque<J>,
    running: usize,
}

impl<J> Admission<J> {
    pub(super) fn new() -> Self {
        let (backlog, admitted) = (VecDeque::new(), VecDeque::with_capacity(MAX_RUNNING));
        Self { files: Table::new(), filesystems: Table::new(), backlog, admitted, running: 0 }
    }

    /// Registers one more user of a file, and makes room for `depth` of its jobs.
    pub(super) fn open(&mut self, id: FileId, depth: usize) -> FileKey {
        let key = self.files.acquire(id, || {
            let filesystem = self.filesystems.acquire(id.device, || 0);
            FileState { filesystem, running: 0, waiting: VecDeque::new() }
        });
        self.files.get_mut(key).waiting.reserve(depth);
        self.backlog.reserve(self.files.entries.len());
        FileKey(key)
    }

    /// Ends a user of a file, which has no unfinished job.
    pub(super) fn close(&mut self, FileKey(key): FileKey) {
        if let Some(file) = self.files.release(key) {
            self.filesystems.release(file.filesystem);
        }
    }

    /// Whether a job on this file would get its share at once.
    pub(super) fn admits(&self, FileKey(key): FileKey) -> bool {
        self.files.get(key).waiting.is_empty() && self.has_room_for(key)
    }

    pub(super) fn submit(&mut self, FileKey(key): FileKey, job: J) {
        if self.admits(FileKey(key)) {
            return self.admit(key, job);
        }
        let is_first = self.files.get(key).waiting.is_empty();
        self.files.get_mut(key).waiting.push_back(job);
        if is_first {
            self.backlog.push_back(key);
        }
    }

    /// Records the end of a job on this file, and admits the jobs for which that makes room.
    pub(super) fn finish(&mut self, FileKey(key): FileKey) {
        let file = self.files.get_mut(key);
        file.running -= 1;
        self.running -= 1;
        *self.filesystems.get_mut(file.filesystem) -= usize::from(file.running == 0);
        while let Some(next) = self.backlog.iter().position(|&key| self.has_room_for(key))
            && let Some(key) = self.backlog.remove(next)
            && let Some(job) = self.files.get_mut(key).waiting.pop_front()
        {
            self.admit(key, job);
            if !self.files.get(key).waiting.is_empty() {
                self.backlog.push_back(key);
            }
        }
    }

    fn has_room_for(&self, key: usize) -> bool {
        match self.files.get(key) {
            FileState { running: 0, filesystem, .. } => {
                self.running < MAX_RUNNING
                    && *self.filesystems.get(*filesystem) < MAX_FILES_PER_FILESYSTEM
            }
            file => file.running < MAX_PER_FILE && self.running < MAX_SHARED,
        }
    }

    fn admit(&mut self, key: usize, job: J) {
        let file = self.files.get_mut(key);
        *self.filesystems.get_mut(file.filesystem) += usize::from(file.running == 0);
        file.running += 1;
        self.running += 1;
        self.admitted.push_back(job);
    }
}

/// Values that last while they have users. They are found by id once, and then by index.
struct Table<I, V> {
    indices: HashMap<I, usize>,
    /// Each value, with its id and the number of its users.
    entries: Slab<(I, usize, V)>,
}

impl<I: Copy + Eq + Hash, V> Table<I, V> {
    fn new() -> Self {
        Self { indices: HashMap::new(), entries: Slab::new() }
    }

    fn acquire(&mut self, id: I, make: impl FnOnce() -> V) -> usize {
        let index = *self.indices.entry(id).or_insert_with(|| self.entries.insert((id, 0, make())));
        self.entries[index].1 += 1;
        index
    }

    /// Returns the value if this was its last user.
    fn release(&mut self, index: usize) -> Option<V> {
        self.entries[index].1 -= 1;
        (self.entries[index].1 == 0).then(|| {
            let (id, _, value) = self.entries.remove(index);
            self.indices.remove(&id);
            value
        })
    }

    fn get(&self, index: usize) -> &V {
        &self.entries[index].2
    }

    fn get_mut(&mut self, index: usize) -> &mut V {
        &mut self.entries[index].2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens a queue on a file, and submits `count` jobs.
    fn load(pool: &mut Admission<FileKey>, device: u64, inode: u64, count: usize) -> FileKey {
        let key = pool.open(FileId { device, inode }, count);
        (0..count).for_each(|_| pool.submit(key, key));
        key
    }

    /// Runs jobs until none is admitted, and returns the file of each.
    fn run_all(pool: &mut Admission<FileKey>) -> Vec<usize> {
        let next = || pool.admitted.pop_front().inspect(|&key| pool.finish(key));
        std::iter::from_fn(next).map(|key| key.0).collect()
    }

    #[test]
    fn all_the_queues_of_a_file_have_one_share() {
        let mut pool = Admission::new();
        let queues: Vec<_> = (0..32).map(|_| load(&mut pool, 1, 1, 128)).collect();
        assert_eq!(pool.admitted.len(), MAX_PER_FILE);
        assert_eq!(run_all(&mut pool).len(), 32 * 128);
        queues.into_iter().for_each(|key| pool.close(key));
        assert!(pool.files.indices.is_empty() && pool.filesystems.indices.is_empty());
    }

    #[test]
    fn hung_files_and_whole_hung_filesystems_leave_threads_for_the_others() {
        let mut pool = Admission::new();
        (0..40).for_each(|inode| _ = load(&mut pool, 1, inode, 32));
        (0..2000).for_each(|inode| _ = load(&mut pool, 2 + inode % 2, inode, 32));
        // Threads take these jobs, and never return.
        pool.admitted.clear();
        let healthy = [load(&mut pool, 1, 99, 3).0, load(&mut pool, 4, 1, 3).0];
        assert_eq!(run_all(&mut pool), healthy.repeat(3));
    }

    #[test]
    fn the_pool_is_bounded_however_many_files_there_are_and_serves_them_in_turn() {
        let mut pool = Admission::new();
        (0..2000).for_each(|device| _ = load(&mut pool, device, 1, 1));
        assert_eq!(pool.admitted.len(), MAX_RUNNING);
        assert_eq!(run_all(&mut pool), Vec::from_iter(0..2000));
    }
}
