//! Answers `NBD_CMD_BLOCK_STATUS` off the polling cores.
//!
//! One answer takes thousands of look-ups, and those in a file wait for its filesystem. So a server
//! has a thread for them while it is being asked, and a file that hangs holds up no other server.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{mem, thread};

use bdev::Request;
use executor::Handle;
use parking_lot::{Condvar, Mutex, MutexGuard};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::replies::chunk_header;
use super::selection::{Context, Negotiated, Selection};
use super::slots::Slots;
use crate::buffer::Buffer;
use crate::wire::{Descriptor, Order, chunk, errno, flag, length};

/// The most look-ups for one context in one reply. The client asks again for the rest.
const MAX_RUNS: usize = 1024;

/// How long the thread waits for another question before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// One connection's block status requests, which are answered one at a time.
pub(super) struct BlockStatus {
    /// The first request is with the thread, if `turn` says so.
    pub(super) waiting: VecDeque<Request>,
    turn: Turn,
    question: Arc<Question>,
}

/// Who has the connection's [`Question`].
#[derive(PartialEq)]
enum Turn {
    Nobody,
    Thread,
    Replies,
}

struct Question {
    negotiated: Arc<Negotiated>,
    poller: Waker,
    is_answered: AtomicBool,
    body: Mutex<Body>,
}

#[derive(Default)]
struct Body {
    cookie: u64,
    order: Order,
    /// The whole reply. It stays empty if there was no thread to make it.
    reply: Vec<u8>,
    runs: Vec<Descriptor>,
}

impl BlockStatus {
    pub(super) fn new(negotiated: Arc<Negotiated>, poller: Waker) -> Self {
        let (is_answered, body) = Default::default();
        let question = Arc::new(Question { negotiated, poller, is_answered, body });
        Self { waiting: VecDeque::new(), turn: Turn::Nobody, question }
    }

    /// Asks about the next request, and returns one whose reply is ready.
    #[inline]
    pub(super) fn poll(
        &mut self,
        thread: &Arc<StatusThread>,
        slots: &mut Slots,
    ) -> Option<Request> {
        let slot = slots.of(self.waiting.front()?);
        match self.turn {
            Turn::Nobody => {
                let mut body = self.question.body.lock();
                (body.cookie, body.order) = (slot.cookie, slot.order);
                body.reply.clear();
                drop(body);
                self.turn = Turn::Thread;
                thread.ask(Arc::downgrade(&self.question));
                None
            }
            Turn::Thread if self.question.is_answered.swap(false, Ordering::Acquire) => {
                slot.error = self.question.body.lock().reply.is_empty().then_some(errno::IO);
                self.turn = if slot.error.is_some() { Turn::Nobody } else { Turn::Replies };
                self.waiting.pop_front()
            }
            _ => None,
        }
    }

    /// Moves the reply that is ready to `out`, and returns whether there was room.
    pub(super) fn write_reply(&mut self, out: &mut Buffer) -> bool {
        let body = self.question.body.lock();
        let fits = body.reply.len() <= out.room();
        if fits {
            out.push(&body.reply[..]);
            self.turn = Turn::Nobody;
        }
        fits
    }
}

impl Question {
    fn answer(&self) {
        let Negotiated { disk, contexts, .. } = &*self.negotiated;
        let Body { cookie, order, reply, runs } = &mut *self.body.lock();
        for (id, context) in contexts.iter().enumerate() {
            find_runs(runs, disk, context, *order);
            let flags = if id + 1 == contexts.len() { chunk::DONE } else { 0 };
            let len = size_of::<U32>() + runs.as_bytes().len();
            reply.extend(chunk_header((chunk::BLOCK_STATUS, flags), *cookie, len).as_bytes());
            reply.extend(length(id).as_bytes());
            reply.extend(runs.as_bytes());
        }
    }

    fn give_back(&self) {
        self.is_answered.store(true, Ordering::Release);
        self.poller.wake_by_ref();
    }
}

fn find_runs(runs: &mut Vec<Descriptor>, disk: &Selection, context: &Context, order: Order) {
    runs.clear();
    let mut covered = 0;
    for _ in 0..MAX_RUNS {
        let (flags, len) = disk.status(context, order.offset + u64::from(covered));
        let len = u32::try_from(len).unwrap_or(u32::MAX).clamp(1, order.len - covered);
        match runs.last_mut() {
            Some(last) if last.flags == flags => last.len += len,
            Some(_) if order.flags & flag::REQ_ONE != 0 => return,
            _ => runs.push(Descriptor { len: len.into(), flags: flags.into() }),
        }
        covered += len;
        if covered == order.len {
            return;
        }
    }
}

/// The thread that answers one server's questions, whenever there are any.
pub(super) struct StatusThread {
    /// The thread is started from the background thread, whose CPUs and priority it inherits.
    background: Handle,
    label: String,
    state: Mutex<ThreadState>,
    changed: Condvar,
}

#[derive(Default)]
struct ThreadState {
    questions: VecDeque<Weak<Question>>,
    is_running: bool,
    is_answering: bool,
}

impl StatusThread {
    pub(super) fn new(background: Handle, label: String) -> Arc<Self> {
        Arc::new(Self { background, label, state: Mutex::default(), changed: Condvar::new() })
    }

    /// Waits until the thread has let go of the disk. The server's connections have ended.
    pub(super) fn wait_until_idle(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| state.is_answering);
    }

    fn ask(self: &Arc<Self>, question: Weak<Question>) {
        let mut state = self.state.lock();
        // Clients that come and go while a file hangs must not make the queue grow.
        state.questions.retain(|question| question.strong_count() > 0);
        state.questions.push_back(question);
        let was_running = mem::replace(&mut state.is_running, true);
        drop(state);
        if was_running {
            self.changed.notify_all();
        } else {
            let this = self.clone();
            self.background.send(move |_| this.spawn());
        }
    }

    fn spawn(self: Arc<Self>) {
        let this = self.clone();
        if let Err(cause) =
            thread::Builder::new().name("block-status".into()).spawn(move || this.run())
        {
            tracing::debug!("{}: cannot start a thread for block status: {cause}", self.label);
            let mut state = self.state.lock();
            state.is_running = false;
            state.questions.drain(..).filter_map(|it| it.upgrade()).for_each(|it| it.give_back());
        }
    }

    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            self.changed.wait_while_for(&mut state, |it| it.questions.is_empty(), IDLE_TIMEOUT);
            let Some(question) = state.questions.pop_front() else { break };
            state.is_answering = true;
            MutexGuard::unlocked(&mut state, || {
                if let Some(question) = question.upgrade() {
                    question.answer();
                    question.give_back();
                }
            });
            state.is_answering = false;
            self.changed.notify_all();
        }
        state.is_running = false;
    }
}
