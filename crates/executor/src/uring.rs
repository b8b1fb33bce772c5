//! The executor's io_uring, entered only when there is something to submit or reap.

use std::io;
use std::time::Duration;

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode, squeue};

const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 4096;

/// The most threads on which the kernel runs transfers that would block. Its default is four for
/// each CPU, all of which one slow file could occupy.
const WORKERS: u32 = 1024;

pub(crate) struct Uring {
    ring: IoUring,
}

impl Uring {
    pub(crate) fn new() -> io::Result<Self> {
        let base = || {
            let mut builder = IoUring::builder();
            builder.setup_cqsize(COMPLETIONS);
            builder
        };
        // Best first: from Linux 6.1, completions wait for us instead of interrupting a burst.
        let deferred = || {
            base()
                .setup_single_issuer()
                .setup_defer_taskrun()
                .setup_taskrun_flag()
                .build(SUBMISSIONS)
        };
        let mut ring: IoUring = deferred().or_else(|_| base().build(SUBMISSIONS))?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::other("it needs Linux 5.11 or later"));
        }

        // A filter may allow making a ring and still forbid using it.
        // SAFETY: the entry refers to no memory.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        ring.submit()?;
        ring.completion().for_each(drop);
        // Before Linux 5.15 the limit cannot be changed, which only makes it easier to reach.
        let _ = ring.submitter().register_iowq_max_workers(&mut [WORKERS, 0]);
        Ok(Self { ring })
    }

    /// Queues an entry for the next [`enter`](Self::enter). Returns false if there is no room.
    ///
    /// # Safety
    ///
    /// What the entry refers to stays valid until its completion is reaped.
    #[inline]
    pub(crate) unsafe fn push(&mut self, entry: &squeue::Entry) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.ring.submission().push(entry) }.is_ok()
    }

    pub(crate) fn queued(&mut self) -> usize {
        self.ring.submission().len()
    }

    /// Submits what is queued and has the kernel post what is complete, if there is either.
    #[inline]
    pub(crate) fn enter(&mut self) {
        let queue = self.ring.submission();
        let needed = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if needed {
            self.call(0, &SubmitArgs::new());
        }
    }

    /// Submits what is queued, and waits for a completion.
    pub(crate) fn block(&mut self, timeout: Option<Duration>) {
        match timeout.map(Timespec::from) {
            Some(timeout) => self.call(1, &SubmitArgs::new().timespec(&timeout)),
            None => self.call(1, &SubmitArgs::new()),
        }
    }

    /// Passes on the user data and result of each completion.
    #[inline]
    pub(crate) fn reap(&mut self, mut each: impl FnMut(u64, i32)) {
        self.ring.completion().for_each(|entry| each(entry.user_data(), entry.result()));
    }

    /// What can go wrong (a signal, the timeout, no memory, a full completion queue) leaves the
    /// entries queued, and the next turn tries again.
    fn call(&mut self, wait_for: u32, args: &SubmitArgs<'_, '_>) {
        let queued = u32::try_from(self.queued()).unwrap_or(SUBMISSIONS);
        let flags = (EnterFlags::GETEVENTS | EnterFlags::EXT_ARG).bits();
        // SAFETY: `SubmitArgs` is the argument that `EXT_ARG` announces.
        let _ = unsafe { self.ring.submitter().enter(queued, wait_for, flags, Some(args)) };
    }
}
