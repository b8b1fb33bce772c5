//! Changes to a file that one thread makes in order, a batch at a time.
//!
//! A filesystem locks the inode for each buffered write and each punched hole, so more threads
//! would only wait for each other. A batch costs one wake-up in each direction, and its adjacent
//! changes become one system call.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use super::FileOp;

/// A batch is half of a common queue depth, so that a driver refills one half while the thread
/// writes the other. Its results are held back until it ends, so its bytes are limited too.
const BATCH_CHANGES: usize = 16;
const BATCH_BYTES: u64 = 256 << 10;

/// No write crosses a multiple of this. Linux caches new data in folios as large as the write, and
/// ext4 walks all of a folio's blocks at each later write to it, which doubles the cost of a
/// 4 KiB write in a folio of 1 MiB.
const FOLIO_BYTES: u64 = 64 << 10;

/// An operation that waits for its batch.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) op: FileOp,
    pub(super) tag: u32,
    /// Whether the written bytes are to start on their way to the disk at once.
    pub(super) write_back: bool,
    offset: u64,
    len: u64,
}

// SAFETY: whoever submits an operation keeps its buffers valid, on any thread, until it is done.
unsafe impl Send for Change {}

impl Change {
    /// # Safety
    ///
    /// The operation's buffers stay valid until the change has been run or dropped.
    pub(super) unsafe fn new(op: FileOp, tag: u32, write_back: bool) -> Self {
        let (offset, len) = match op {
            FileOp::Write { offset, buffers } => {
                // SAFETY: the caller's promise.
                (offset, unsafe { &*buffers }.iter().map(|it| it.iov_len as u64).sum())
            }
            FileOp::PunchHole { offset, len } | FileOp::ZeroRange { offset, len } => (offset, len),
            _ => (0, 0),
        };
        Self { op, tag, write_back, offset, len }
    }

    fn buffers(&self) -> &[libc::iovec] {
        match self.op {
            // SAFETY: the promise made to `new`.
            FileOp::Write { buffers, .. } => unsafe { &*buffers },
            _ => &[],
        }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        std::mem::discriminant(&self.op) == std::mem::discriminant(&next.op)
            && self.len > 0
            && self.offset + self.len == next.offset
    }
}

/// The changes that a thread is making, and the room that it needs for that.
pub(super) struct Batch {
    changes: Vec<Change>,
    buffers: Vec<libc::iovec>,
    pub(super) results: Vec<(u32, i32)>,
}

// SAFETY: `buffers` is only used within a call, and points where the changes do.
unsafe impl Send for Batch {}

impl Batch {
    pub(super) fn new() -> Self {
        Self {
            changes: Vec::with_capacity(BATCH_CHANGES),
            buffers: Vec::with_capacity(2 * BATCH_CHANGES),
            results: Vec::with_capacity(BATCH_CHANGES),
        }
    }

    /// Takes the oldest changes of `waiting`.
    pub(super) fn fill(&mut self, waiting: &mut VecDeque<Change>) {
        let mut bytes = 0;
        self.changes.clear();
        while self.changes.len() < BATCH_CHANGES
            && bytes < BATCH_BYTES
            && let Some(change) = waiting.pop_front()
        {
            bytes += if change.buffers().is_empty() { 0 } else { change.len };
            self.changes.push(change);
        }
    }

    /// Makes the changes, and appends the result of each to `results`.
    ///
    /// # Safety
    ///
    /// `fd` is open.
    pub(super) unsafe fn run(&mut self, fd: RawFd) {
        // SAFETY: the caller's promise, and the one made to `Change::new`.
        self.run_with(|op| unsafe { op.run_with_retries(fd) });
    }

    fn run_with(&mut self, mut call: impl FnMut(FileOp) -> i32) {
        for adjacent in self.changes.chunk_by(Change::is_continued_by) {
            let (offset, len) = (adjacent[0].offset, adjacent.iter().map(|it| it.len).sum());
            let mut merged = |op| if adjacent.len() > 1 && call(op) == 0 { len } else { 0 };
            let done = match adjacent[0].op {
                FileOp::PunchHole { .. } => merged(FileOp::PunchHole { offset, len }),
                FileOp::ZeroRange { .. } => merged(FileOp::ZeroRange { offset, len }),
                FileOp::Write { .. } => write(adjacent, &mut self.buffers, &mut call),
                _ => 0,
            };
            for change in adjacent {
                // A failure may be that of a neighbour, so each change that is left gets a call
                // of its own, which gives its own result.
                let result = if change.len == 0 || change.offset + change.len > offset + done {
                    call(change.op)
                } else if change.buffers().is_empty() {
                    0
                } else {
                    i32::try_from(change.len).unwrap_or(i32::MAX)
                };
                self.results.push((change.tag, result));
            }
            if adjacent.iter().any(|change| change.write_back) {
                // The next sync reports a write-back that fails, and repeats one that never began.
                call(FileOp::StartWriteBack { offset, len });
            }
        }
    }
}

/// Writes adjacent changes until a call fails or is short. Returns the bytes of the whole calls.
fn write(
    changes: &[Change],
    list: &mut Vec<libc::iovec>,
    call: &mut impl FnMut(FileOp) -> i32,
) -> u64 {
    let start = changes[0].offset;
    let mut buffers = changes.iter().flat_map(Change::buffers).copied();
    let (mut offset, mut rest) = (start, None);
    loop {
        let (room, mut len) = (usize::try_from(FOLIO_BYTES - offset % FOLIO_BYTES).unwrap_or(1), 0);
        list.clear();
        while len < room
            && list.len() < libc::UIO_MAXIOV as usize
            && let Some(libc::iovec { iov_base, iov_len }) = rest.take().or_else(|| buffers.next())
        {
            let taken = iov_len.min(room - len);
            list.push(libc::iovec { iov_base, iov_len: taken });
            len += taken;
            rest = (taken < iov_len).then(|| libc::iovec {
                iov_base: iov_base.wrapping_byte_add(taken),
                iov_len: iov_len - taken,
            });
        }
        let buffers = std::ptr::from_ref(list.as_slice());
        if len == 0 || usize::try_from(call(FileOp::Write { offset, buffers })) != Ok(len) {
            return offset - start;
        }
        offset += len as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const K: u64 = 1024;

    /// A write whose buffer's address is its offset. Nothing reads that memory.
    fn write_at(offset: u64, len: u64) -> FileOp {
        let iov_base = std::ptr::without_provenance_mut(offset.try_into().unwrap());
        let buffers = vec![libc::iovec { iov_base, iov_len: len.try_into().unwrap() }].leak();
        FileOp::Write { offset, buffers }
    }

    /// The calls that one batch makes and its results, on a disk that is full from `limit` on.
    fn trace(ops: &[FileOp], write_back: bool, limit: u64) -> (Vec<(char, u64, u64)>, Vec<i32>) {
        // SAFETY: the lists of buffers are never freed.
        let change = |op| unsafe { Change::new(op, 0, write_back) };
        let (mut batch, mut calls) = (Batch::new(), Vec::new());
        batch.fill(&mut ops.iter().copied().map(change).collect());
        batch.run_with(|op| {
            let whole = change(op);
            let (kind, offset, len, result) = match op {
                FileOp::Write { .. } => ('w', whole.offset, whole.len, whole.len),
                FileOp::StartWriteBack { offset, len } => ('b', offset, len, 0),
                _ => ('h', whole.offset, whole.len, 0),
            };
            whole.buffers().iter().fold(offset, |at, buffer| {
                assert_eq!(buffer.iov_base.addr() as u64, at);
                at + buffer.iov_len as u64
            });
            calls.push((kind, offset / K, len / K));
            if offset + len > limit { -libc::ENOSPC } else { result.try_into().unwrap() }
        });
        (calls, batch.results.iter().map(|&(_, result)| result).collect())
    }

    #[test]
    fn adjacent_writes_are_merged_and_no_call_crosses_a_folio() {
        let ops = [write_at(56 * K, 4 * K), write_at(60 * K, 72 * K), write_at(0, 4 * K)];
        let (calls, results) = trace(&ops, false, u64::MAX);
        assert_eq!(calls, [('w', 56, 8), ('w', 64, 64), ('w', 128, 4), ('w', 0, 4)]);
        assert_eq!(results, [4096, 72 << 10, 4096]);
    }

    #[test]
    fn adjacent_holes_are_merged_with_each_other_and_with_nothing_else() {
        let hole = |offset| FileOp::PunchHole { offset, len: 4 * K };
        let ops = [hole(0), hole(4 * K), write_at(8 * K, K), hole(9 * K)];
        let calls = vec![('h', 0, 8), ('w', 8, 1), ('h', 9, 4)];
        assert_eq!(trace(&ops, false, u64::MAX), (calls, vec![0, 0, 1024, 0]));
    }

    #[test]
    fn a_change_never_fails_or_succeeds_for_its_neighbour() {
        let writes = [56, 60, 64, 68].map(|at| write_at(at * K, 4 * K));
        assert_eq!(trace(&writes, false, 68 * K).1, [4096, 4096, 4096, -libc::ENOSPC]);
        let zeros = [0, K].map(|offset| FileOp::ZeroRange { offset, len: K });
        assert_eq!(trace(&zeros, false, K).1, [0, -libc::ENOSPC]);
    }

    #[test]
    fn write_back_starts_once_for_adjacent_writes() {
        let (calls, _) = trace(&[write_at(0, K), write_at(K, K)], true, u64::MAX);
        assert_eq!(calls, [('w', 0, 2), ('b', 0, 2)]);
    }

    #[test]
    fn large_writes_end_a_batch_early() {
        let ops = [0, 1, 2].map(|nth| write_at(nth << 20, BATCH_BYTES / 2));
        assert_eq!(trace(&ops, false, u64::MAX).1.len(), 2);
    }
}
