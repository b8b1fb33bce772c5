//! The descriptors that carry notifications.
//!
//! Linux has no way to signal an eventfd that is sure not to block: its flags and its counter are
//! the front end's too. So the [watchdog](super::watchdog) frees a thread that is caught on a full one, and from
//! then on that device's signals go by an [`InterruptThread`], which has nothing else to do.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FsWord, fstatfs};
use rustix::io::{ReadWriteFlags, preadv2};

use super::error::Error;
use crate::report::Report;

/// `ANON_INODE_FS_MAGIC` of `<linux/magic.h>`.
const ANONYMOUS_INODE: FsWord = 0x0904_1934;

/// The offset that has `preadv2` act as `readv`.
const NO_OFFSET: u64 = u64::MAX;

/// A front end's eventfd. Its flags are shared with the front end, so they are left alone.
#[derive(Clone, Debug)]
pub(crate) struct EventFd(Arc<Notifier>);

#[derive(Debug)]
pub(super) struct Notifier {
    fd: OwnedFd,
    /// The device that the eventfd belongs to, once it is watched.
    device: OnceLock<Arc<Report>>,
    is_writing: AtomicBool,
    is_queued: AtomicBool,
}

impl EventFd {
    /// Refuses a file, a pipe or a socket, where writing could block a core or fill a disk.
    pub(crate) fn new(fd: OwnedFd) -> Result<Self, Error> {
        let is_eventfd = match fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())) {
            Ok(name) => name.as_os_str() == "anon_inode:[eventfd]",
            Err(_) => fstatfs(&fd).is_ok_and(|stat| stat.f_type == ANONYMOUS_INODE),
        };
        let (device, is_writing, is_queued) = Default::default();
        let notifier = Notifier { fd, device, is_writing, is_queued };
        is_eventfd.then(|| Self(Arc::new(notifier))).ok_or(Error::NotEventFd)
    }

    /// Has the watchdog guard the eventfd, so that a core can safely signal it.
    pub(super) fn watch_for(&self, device: &Arc<Report>) {
        if let (Ok(()), Some(watchdog)) = (self.0.device.set(device.clone()), device.watchdog.get())
        {
            watchdog.watch(&self.0);
        }
        if self.0.is_full() {
            self.0.use_interrupt_thread();
        }
    }

    #[inline]
    pub(crate) fn signal(&self) {
        match self.0.device.get().and_then(|device| device.interrupt_thread.get()) {
            None => self.0.write(),
            Some(interrupt_thread) => interrupt_thread.signal(&self.0),
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl Notifier {
    #[inline]
    fn write(&self) {
        // The watchdog disarms, then reads this flag: one of us sees the other's store.
        self.is_writing.store(true, Ordering::SeqCst);
        if let Some(watchdog) = self.device.get().and_then(|device| device.watchdog.get()) {
            watchdog.arm();
        }
        // This fails only on a counter that is full, and so signalled already.
        let _ = rustix::io::write(&self.fd, &1_u64.to_ne_bytes());
        self.is_writing.store(false, Ordering::Relaxed);
    }

    pub(super) fn is_writing(&self) -> bool {
        self.is_writing.load(Ordering::SeqCst)
    }

    /// Whether the counter is at its maximum, which only a front end's own write can cause.
    pub(super) fn is_full(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::OUT)];
        poll(&mut fds, Some(&Timespec::default())).is_ok()
            && !fds[0].revents().contains(PollFlags::OUT)
    }

    /// Empties the counter, so that a blocked write goes through and signals it again.
    pub(super) fn make_room(&self) {
        let mut count = [0; size_of::<u64>()];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        // The counter may have been emptied meanwhile.
        let _ = preadv2(&self.fd, buffers, NO_OFFSET, ReadWriteFlags::NOWAIT);
    }

    /// Moves all of the device's signals to a thread of its own, for good. Returns false if they were
    /// there already.
    pub(super) fn use_interrupt_thread(&self) -> bool {
        let Some(device) =
            self.device.get().filter(|device| device.interrupt_thread.get().is_none())
        else {
            return false;
        };
        device.error(
            "the VMM filled an eventfd's counter, which could stall a core; \
             this device's interrupts now take a slower way",
        );
        device.interrupt_thread.get_or_init(InterruptThread::start);
        true
    }
}

/// A thread that signals one device's descriptors. It ends when this is dropped.
#[derive(Debug)]
pub(crate) struct InterruptThread(mpsc::Sender<Arc<Notifier>>);

impl InterruptThread {
    fn start() -> Self {
        let (sender, queued) = mpsc::channel::<Arc<Notifier>>();
        let run = move || {
            for notifier in queued {
                notifier.is_queued.swap(false, Ordering::AcqRel);
                notifier.write();
            }
        };
        // With no thread to be had, the device goes without interrupts.
        let _ = thread::Builder::new().name("interrupts".into()).spawn(run);
        Self(sender)
    }

    #[cold]
    fn signal(&self, notifier: &Arc<Notifier>) {
        if !notifier.is_queued.swap(true, Ordering::AcqRel) {
            let _ = self.0.send(notifier.clone());
        }
    }
}
