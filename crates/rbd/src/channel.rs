//! One core's calls to librbd, and their results.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Channel, IoError, Op, Opening, Request};
use executor::Local;
use guest_mem::Scatter;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::image::Image;
use crate::library::{Handle, Library, THICK};

/// The most in one call. librbd copies each write, and counts bytes in an `int`.
const MAX_TRANSFER: u64 = 1 << 20;
const MAX_RANGE: u64 = 1 << 30;

/// The bytes that one poll has librbd copy, where each call counts as at least `CALL_COST`.
const BUDGET: u64 = 256 << 10;
const CALL_COST: u64 = 8 << 10;

/// How long reads that show no sign of it go without asking whether their image has been removed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The error number that Ceph calls `EBLOCKLISTED`.
const BLOCKLISTED: i32 = libc::ESHUTDOWN;

/// Where librbd's threads leave results, each with its slot.
struct Inbox {
    library: &'static Library,
    results: Mutex<Vec<(usize, isize)>>,
    /// Lets a poll skip the lock.
    has_any: AtomicBool,
    /// Each signal is a system call, so there is none until the channel waits to be dropped.
    arrival: Condvar,
    is_awaited: AtomicBool,
    waker: Waker,
}

impl Inbox {
    fn results(&self) -> MutexGuard<'_, Vec<(usize, isize)>> {
        self.results.lock()
    }

    fn post(&self, slot: usize, result: isize) {
        self.results().push((slot, result));
        self.has_any.store(true, Ordering::Release);
        if self.is_awaited.load(Ordering::Relaxed) {
            self.arrival.notify_one();
        }
        self.waker.wake_by_ref();
    }
}

/// A call's argument to its callback.
struct Ticket {
    inbox: Arc<Inbox>,
    slot: usize,
}

/// # Safety
///
/// `ticket` is a [`Ticket`] that lives until its result is posted, and `completion` has ended.
unsafe extern "C" fn completed(completion: Handle, ticket: *mut c_void) {
    // SAFETY: the caller's promise. The channel may be gone as soon as the result is posted, so
    // the inbox is cloned.
    unsafe {
        let Ticket { inbox, slot } = &*ticket.cast::<Ticket>();
        let (inbox, slot) = (inbox.clone(), *slot);
        let result = (inbox.library.rbd_aio_get_return_value)(completion);
        (inbox.library.rbd_aio_release)(completion);
        inbox.post(slot, result);
    }
}

/// The callback of a call to librados.
///
/// # Safety
///
/// As for [`completed`].
unsafe extern "C" fn checked(completion: Handle, ticket: *mut c_void) {
    // SAFETY: as in `completed`.
    unsafe {
        let Ticket { inbox, slot } = &*ticket.cast::<Ticket>();
        let (inbox, slot) = (inbox.clone(), *slot);
        let result = (inbox.library.rados_aio_get_return_value)(completion);
        (inbox.library.rados_aio_release)(completion);
        inbox.post(slot, result as isize);
    }
}

/// A request, which is done one part after another.
struct Slot {
    request: Option<Request>,
    /// The bytes that are done, and those of the call in flight, with its buffers.
    done: u64,
    len: u64,
    part: Scatter,
    /// Whether the call has ended, and its image's presence is being checked.
    is_checking: bool,
    /// Shared, and so at a fixed address whatever becomes of the slot.
    ticket: Arc<Ticket>,
}

impl Slot {
    /// Makes the next call, whose result is posted unless this returns an error number, negated.
    fn call(&mut self, image: &Image) -> c_int {
        let Some(request) = &self.request else { return -libc::EINVAL };
        // The blocklist forgets a client after a while.
        if image.is_blocklisted.load(Ordering::Relaxed) {
            return -BLOCKLISTED;
        }
        if let Some(presence) = image.presence.as_ref().filter(|_| self.is_checking) {
            let ticket = ptr::from_ref(&*self.ticket).cast_mut().cast();
            // SAFETY: the ticket lives until the result is posted, and the channel waits for that.
            return unsafe { presence.start(image, checked, ticket) };
        }
        let is_transfer = matches!(request.op(), Op::Read | Op::Write);
        let most = if is_transfer { MAX_TRANSFER } else { MAX_RANGE };
        self.len = most.min(request.size() - self.done);
        let [start, len] = [self.done, self.len].map(|it| usize::try_from(it).unwrap_or(0));
        if is_transfer && self.part.assign(request.data(), start..start + len).is_err() {
            return -libc::EINVAL;
        }
        let (library, image, buffers) = (image.library, image.handle(), self.part.as_iovecs());
        let (offset, count) = (request.offset().wrapping_add(self.done), buffers.len());
        let (buffers, count) = (buffers.as_ptr(), c_int::try_from(count).unwrap_or(0));
        let (ticket, mut end) = (ptr::from_ref(&*self.ticket).cast_mut().cast(), null_mut());
        // SAFETY: the image is open. The ticket and the list of buffers, which keeps their memory
        // mapped, are left alone until the result is posted, and the channel waits for that.
        unsafe {
            let status = (library.rbd_aio_create_completion)(ticket, completed, &mut end);
            if status < 0 {
                return status;
            }
            let status = match request.op() {
                Op::Read => (library.rbd_aio_readv)(image, buffers, count, offset, end),
                Op::Write => (library.rbd_aio_writev)(image, buffers, count, offset, end),
                Op::Flush => (library.rbd_aio_flush)(image, end),
                Op::Discard { .. } => (library.rbd_aio_discard)(image, offset, self.len, end),
                Op::WriteZeroes { unmap, .. } => {
                    let flags = if unmap { 0 } else { THICK };
                    (library.rbd_aio_write_zeroes)(image, offset, len, end, flags, 0)
                }
                _ => -libc::EOPNOTSUPP,
            };
            if status < 0 {
                (library.rbd_aio_release)(end);
            }
            status
        }
    }

    /// Whether the read that has just succeeded counts only if its image is still there.
    fn needs_check(&self, image: &Image, is_due: bool) -> bool {
        let (Some(presence), Some(request)) = (&image.presence, &self.request) else {
            return false;
        };
        request.op() == Op::Read
            && (is_due
                || image.is_removed.load(Ordering::Relaxed)
                || presence.has_hole(request.offset() + self.done, &self.part))
    }

    /// Takes a call's result, and gives the request back if it has ended. A change is durable when
    /// the cluster acknowledges it, so none needs a flush of its own.
    fn advance(&mut self, image: &Image, result: isize) -> Option<Request> {
        let request = self.request.as_mut()?;
        self.done += self.len;
        let was_checking = std::mem::take(&mut self.is_checking);
        if was_checking {
            image.note_presence(c_int::try_from(result).unwrap_or(0));
        }
        if result == -(BLOCKLISTED as isize) {
            image.is_blocklisted.store(true, Ordering::Relaxed);
            request.set_result(Err(IoError::Fenced));
        } else if result < 0 {
            let errno = i32::try_from(result.unsigned_abs()).unwrap_or(libc::EIO);
            request.set_result(Err(std::io::Error::from_raw_os_error(errno).into()));
        } else if request.op() == Op::Read
            && !was_checking
            && (result.unsigned_abs() as u64) < self.len
        {
            request.set_result(Err(IoError::Truncated));
        } else if self.done < request.size() {
            return None;
        }
        self.request.take()
    }
}

pub(crate) struct RbdChannel {
    image: Arc<Image>,
    inbox: Arc<Inbox>,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// Slots whose next call is due.
    ready: VecDeque<usize>,
    in_flight: usize,
    /// Swapped with the inbox's list, so that both keep their capacity.
    results: Vec<(usize, isize)>,
    local: Local,
    next_check: Instant,
}

impl RbdChannel {
    pub(crate) fn new(image: Arc<Image>, opening: &Opening<'_>) -> Self {
        let depth = opening.depth();
        let inbox = Arc::new(Inbox {
            library: image.library,
            results: Vec::with_capacity(depth).into(),
            has_any: false.into(),
            arrival: Condvar::new(),
            is_awaited: false.into(),
            waker: opening.waker().clone(),
        });
        Self {
            image,
            inbox,
            slots: Vec::with_capacity(depth),
            free: Vec::with_capacity(depth),
            ready: VecDeque::with_capacity(depth),
            in_flight: 0,
            results: Vec::with_capacity(depth),
            local: opening.local().clone(),
            next_check: opening.local().now(),
        }
    }
}

impl Channel for RbdChannel {
    fn submit(&mut self, request: Request) {
        let index = self.free.pop().unwrap_or_else(|| {
            let ticket = Arc::new(Ticket { inbox: self.inbox.clone(), slot: self.slots.len() });
            let part = Scatter::new();
            self.slots.push(Slot {
                request: None,
                done: 0,
                len: 0,
                part,
                is_checking: false,
                ticket,
            });
            self.slots.len() - 1
        });
        (self.slots[index].request, self.slots[index].done) = (Some(request), 0);
        self.ready.push_back(index);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let has_any = &self.inbox.has_any;
        if has_any.load(Ordering::Relaxed) && has_any.swap(false, Ordering::Acquire) {
            std::mem::swap(&mut self.results, &mut self.inbox.results());
        }
        for (index, result) in self.results.drain(..) {
            self.in_flight -= 1;
            let (slot, now) = (&mut self.slots[index], self.local.now());
            let is_whole = !slot.is_checking && u64::try_from(result) == Ok(slot.len);
            if is_whole && slot.needs_check(&self.image, now >= self.next_check) {
                (slot.is_checking, self.next_check) = (true, now + CHECK_INTERVAL);
                self.ready.push_back(index);
                continue;
            }
            match slot.advance(&self.image, result) {
                Some(request) => {
                    done.push(request);
                    self.free.push(index);
                }
                None => self.ready.push_back(index),
            }
        }
        let mut spent = 0;
        while let Some(index) = self.ready.pop_front_if(|_| spent < BUDGET) {
            self.in_flight += 1;
            let status = self.slots[index].call(&self.image);
            if status < 0 {
                self.inbox.post(index, status as isize);
            }
            spent += self.slots[index].len.max(CALL_COST);
        }
        if !self.ready.is_empty() {
            self.inbox.waker.wake_by_ref();
        } else if self.in_flight > 0 {
            self.local.give_way();
        }
    }
}

/// librbd cannot take a call back, and may still write to its buffers.
impl Drop for RbdChannel {
    fn drop(&mut self) {
        // The lock orders this before any result that the wait does not find at once.
        self.inbox.is_awaited.store(true, Ordering::Relaxed);
        self.inbox.arrival.wait_while(&mut self.inbox.results(), |it| it.len() < self.in_flight);
    }
}
