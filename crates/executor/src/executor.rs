//! The run list and the turn.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io, mem, thread};

use slab::Slab;

use crate::eventfd::EventFd;
use crate::fair_share::FairShare;
use crate::mailbox::{Mail, Mailbox, Signal};
use crate::poller::{Next, Polled, Task, Turn, Work};
use crate::reactor::Reactor;
use crate::timer::Timers;
use crate::uring::Uring;
use crate::yielding::Yielding;
use crate::{Handle, PollMode, Poller, SchedulingGroup, Sleep};

/// A poller or task with its waker.
struct Entry {
    slot: usize,
    work: Box<dyn Work>,
    signal: Arc<Signal>,
    waker: Waker,
    woke_itself: bool,
}

enum Slot {
    /// The entry is on the run list, or about to be.
    Running {
        woken: bool,
    },
    Waiting(Entry),
}

pub(crate) struct Services {
    pub(crate) reactor: RefCell<Reactor>,
    pub(crate) timers: RefCell<Timers>,
    slots: RefCell<Slab<Slot>>,
    /// The entries that join the run list on the next turn.
    ready: RefCell<Vec<Entry>>,
    mailbox: Arc<Mailbox>,
    now: Cell<Instant>,
    mode: Cell<PollMode>,
    stopped: Cell<bool>,
    gives_way: Cell<bool>,
    yielding: RefCell<Yielding>,
}

/// Reaches an executor from its own thread.
#[derive(Clone)]
pub struct Local(pub(crate) Rc<Services>);

impl Local {
    /// Runs a future until it ends or the executor is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let Ok(()) = self.add(|_| Ok::<_, std::convert::Infallible>(Task(Box::pin(task))));
    }

    /// Runs the poller that `build` makes, given the waker that unparks it.
    pub fn spawn_poller<P: Poller + 'static, E>(
        &self,
        group: &SchedulingGroup,
        build: impl FnOnce(&Waker) -> Result<P, E>,
    ) -> Result<(), E> {
        self.add(|waker| build(waker).map(|poller| Polled::new(poller, group)))
    }

    /// A future that ends once `time` has passed.
    pub fn sleep(&self, time: Duration) -> Sleep {
        Sleep::new(self.clone(), time)
    }

    /// When this turn began. This costs less than reading the clock.
    #[inline]
    pub fn now(&self) -> Instant {
        self.0.now.get()
    }

    /// A handle for other threads.
    pub fn handle(&self) -> Handle {
        Handle(self.0.mailbox.clone())
    }

    /// Says that the poller being polled waits for slow storage, or for threads which may need
    /// this CPU. If it has found no work, it then parks at once, unless the mode is
    /// [`PollMode::Busy`].
    #[doc(hidden)]
    #[inline]
    pub fn give_way(&self) {
        self.0.gives_way.set(true);
    }

    /// Says that a thread has been given work, for which the executor yields once it is idle.
    pub(crate) fn yield_when_idle(&self) {
        self.0.yielding.borrow_mut().request(self.now());
    }

    #[inline]
    pub(crate) fn is_about_to_yield(&self) -> bool {
        self.0.yielding.borrow().is_due
    }

    pub(crate) fn stop(&self) {
        self.0.stopped.set(true);
    }

    pub(crate) fn set_mode(&self, mode: PollMode) {
        self.0.mode.set(mode);
        for (_, slot) in self.0.slots.borrow().iter() {
            if let Slot::Waiting(entry) = slot {
                entry.waker.wake_by_ref();
            }
        }
    }

    fn add<W: Work + 'static, E>(
        &self,
        build: impl FnOnce(&Waker) -> Result<W, E>,
    ) -> Result<(), E> {
        let slot = self.0.slots.borrow_mut().insert(Slot::Running { woken: false });
        let signal = Arc::new(Signal::new(slot, self.0.mailbox.clone()));
        let waker = Waker::from(signal.clone());
        let work = build(&waker).inspect_err(|_| drop(self.0.slots.borrow_mut().remove(slot)))?;
        self.0.ready.borrow_mut().push(Entry {
            slot,
            work: Box::new(work),
            signal,
            waker,
            woke_itself: false,
        });
        Ok(())
    }

    /// A slot may have changed hands since it was woken, which only costs a needless run.
    fn wake(&self, slot: usize) {
        if let Some(state) = self.0.slots.borrow_mut().get_mut(slot)
            && let Slot::Waiting(entry) = mem::replace(state, Slot::Running { woken: true })
        {
            self.0.ready.borrow_mut().push(entry);
        }
    }

    fn take_woken(&self, slot: usize) -> bool {
        match &mut self.0.slots.borrow_mut()[slot] {
            Slot::Running { woken } => mem::take(woken),
            Slot::Waiting(_) => false,
        }
    }
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local").finish_non_exhaustive()
    }
}

/// Runs pollers and tasks on the thread that made it.
pub struct Executor {
    local: Local,
    running: Vec<Entry>,
    mail: Mail,
    shares: FairShare,
    /// When the last turn began, if it did work.
    busy_since: Option<Instant>,
    last_work: Instant,
}

impl Executor {
    /// Makes an executor, with io_uring if the host allows it: see [`Handle::io_uring_error`].
    pub fn new(mode: PollMode) -> io::Result<Self> {
        Self::build(mode, Uring::new())
    }

    /// Makes an executor that never calls io_uring, for a sandbox that would kill it for trying.
    pub fn without_io_uring(mode: PollMode) -> io::Result<Self> {
        Self::build(mode, Err(io::Error::other("turned off by the program")))
    }

    fn build(mode: PollMode, uring: io::Result<Uring>) -> io::Result<Self> {
        let (uring, error) = uring.map_or_else(|e| (None, Some(e)), |uring| (Some(uring), None));
        let eventfd = EventFd::new()?;
        let services = Services {
            reactor: RefCell::new(Reactor::new(uring, &eventfd)?),
            timers: RefCell::default(),
            slots: RefCell::default(),
            ready: RefCell::default(),
            mailbox: Arc::new(Mailbox::new(eventfd, error)),
            now: Cell::new(Instant::now()),
            mode: Cell::new(mode),
            stopped: Cell::new(false),
            gives_way: Cell::new(false),
            yielding: RefCell::default(),
        };
        let local = Local(Rc::new(services));
        let (running, mail, shares) = Default::default();
        Ok(Self { local, running, mail, shares, busy_since: None, last_work: Instant::now() })
    }

    /// This executor's services.
    pub fn local(&self) -> &Local {
        &self.local
    }

    /// Gives each poller that is not parked, and each woken task, one go. Never blocks.
    /// Returns whether any of them did work.
    pub fn turn(&mut self) -> bool {
        let (now, has_worked) = (Instant::now(), self.busy_since.is_some());
        self.account(now);
        let services = &self.local.0;
        services.now.set(now);
        services.reactor.borrow_mut().poll(now);
        services.timers.borrow_mut().fire(now);
        if services.mailbox.has_mail() {
            services.mailbox.collect(&mut self.mail);
            self.mail.woken.drain(..).for_each(|slot| self.local.wake(slot));
            self.mail.jobs.drain(..).for_each(|job| job(&self.local));
        }
        if !services.ready.borrow().is_empty() {
            self.running.append(&mut services.ready.borrow_mut());
        }

        self.shares.begin_turn(now, has_worked);
        let (shares, reactor, gives_way) = (&self.shares, &services.reactor, &services.gives_way);
        let (mut index, mut any_worked) = (0, false);
        while let Some(entry) = self.running.get_mut(index) {
            let woken = self.local.take_woken(entry.slot);
            if woken {
                entry.signal.acknowledge();
            }
            let woken = woken || entry.woke_itself;
            let mode = services.mode.get();
            gives_way.set(false);
            let (last_work, waker) = (self.last_work, &entry.waker);
            let turn = Turn { now, last_work, mode, waker, woken, shares, reactor, gives_way };
            let (next, woke_itself) = entry.signal.run(|| entry.work.run(&turn));
            entry.woke_itself = woke_itself;
            match next {
                Next::Again { .. } | Next::WhenWoken { .. } if woke_itself => {
                    any_worked = true;
                    index += 1;
                }
                Next::Again { worked } => {
                    any_worked |= worked;
                    index += 1;
                }
                Next::WhenWoken { worked } => {
                    any_worked |= worked;
                    let entry = self.running.swap_remove(index);
                    let slot = entry.slot;
                    services.slots.borrow_mut()[slot] = Slot::Waiting(entry);
                }
                Next::Never => {
                    any_worked = true;
                    let entry = self.running.swap_remove(index);
                    services.slots.borrow_mut().remove(entry.slot);
                }
            }
        }
        self.busy_since = any_worked.then_some(now);
        any_worked
    }

    /// Sleeps until there is something for [`turn`](Self::turn) to do, or for at most `limit`.
    #[inline]
    pub fn wait(&mut self, limit: Option<Duration>) {
        if self.running.is_empty() && self.local.0.ready.borrow().is_empty() {
            self.sleep(limit);
        } else if self.local.is_about_to_yield() && self.busy_since.is_none() {
            thread::yield_now();
            self.local.0.yielding.borrow_mut().done(self.local.now(), Instant::now());
        }
    }

    /// Runs this executor until `task` ends.
    pub fn block_on<T: 'static>(&mut self, task: impl Future<Output = T> + 'static) -> T {
        let output = Rc::new(Cell::new(None));
        let sender = output.clone();
        self.local.spawn(async move { sender.set(Some(task.await)) });
        loop {
            self.turn();
            match output.take() {
                Some(output) => return output,
                None => self.wait(None),
            }
        }
    }

    pub(crate) fn run(&mut self) {
        while !self.local.0.stopped.get() {
            self.wait(None);
            self.turn();
        }
    }

    fn sleep(&mut self, limit: Option<Duration>) {
        let now = Instant::now();
        self.account(now);
        let services = &self.local.0;
        services.yielding.borrow_mut().is_due = false;
        let timeout = limit.into_iter().chain(services.timers.borrow().time_to_next(now)).min();
        services.mailbox.sleep(|| services.reactor.borrow_mut().block(timeout));
    }

    #[inline]
    fn account(&mut self, now: Instant) {
        if let Some(since) = self.busy_since.take() {
            self.last_work = now;
            self.local.0.mailbox.add_busy(now.saturating_duration_since(since));
        }
    }
}

impl Drop for Executor {
    /// Work holds a `Local`, which holds the work: this breaks the cycle.
    fn drop(&mut self) {
        let services = &self.local.0;
        services.mailbox.close();
        self.running.clear();
        drop(services.ready.take());
        drop(services.slots.take());
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}
