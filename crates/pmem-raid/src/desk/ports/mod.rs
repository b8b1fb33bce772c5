//! Channels to members, opened when first used, which take any number of requests.

mod patience;
mod strays;

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::Instant;

use bdev::{Channel, IoError, Op, Opening, Request};
use executor::Local;

pub(crate) use self::patience::Stake;
use self::strays::Relay;
use crate::clock::Timer;
use crate::member::Device;
use crate::shared::{OUT_OF_TOUCH, View};

struct Port {
    member: usize,
    device: Arc<Device>,
    /// Whether it was in service when the ports last followed a view.
    serves: bool,
    channel: Option<Box<dyn Channel>>,
    /// The channel's waker, if it may be abandoned.
    relay: Option<Arc<Relay>>,
    in_flight: usize,
    waiting: VecDeque<Request>,
}

impl Port {
    fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.waiting.is_empty()
    }

    /// Drops all requests, so that none is sent again to whatever a new connection leads to.
    /// Returns how many there were.
    fn sever(&mut self) -> usize {
        self.channel = None;
        std::mem::take(&mut self.in_flight) + self.waiting.drain(..).len()
    }
}

/// A request that has come back.
pub(crate) struct Outcome<'a> {
    pub(crate) member: usize,
    pub(crate) device: &'a Arc<Device>,
    pub(crate) op: Op,
    pub(crate) tag: u64,
    pub(crate) result: Result<(), IoError>,
}

pub(crate) struct Ports {
    by_member: Vec<Option<Port>>,
    /// Those of devices that have left, until their requests are back.
    leaving: Vec<Port>,
    spare: Vec<Request>,
    done: Vec<Request>,
    pending: usize,
    depth: usize,
    /// Shared by all that serve one channel.
    is_hurried: Rc<Cell<bool>>,
    /// Set if the members are replicas, whose requests may be abandoned.
    timer: Option<Timer>,
    /// A replica out of service that is being written all the same, with its slot.
    pub(crate) visitor: Option<(usize, Arc<Device>)>,
    local: Local,
    waker: Waker,
}

impl Ports {
    pub(crate) fn new(opening: &Opening<'_>) -> Self {
        Self {
            by_member: Vec::new(),
            leaving: Vec::new(),
            spare: Vec::new(),
            done: Vec::new(),
            pending: 0,
            depth: opening.depth(),
            is_hurried: Rc::default(),
            timer: None,
            visitor: None,
            local: opening.local().clone(),
            waker: opening.waker().clone(),
        }
    }

    /// The same ports, for replicas if `are_replicas`.
    pub(crate) fn for_replicas(self, are_replicas: bool) -> Self {
        Self { timer: are_replicas.then(|| self.new_timer()), ..self }
    }

    /// When the thread's turn began, which takes no reading of the clock.
    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.local.now()
    }

    pub(crate) fn new_timer(&self) -> Timer {
        Timer::new(&self.local, &self.waker)
    }

    pub(crate) fn set(&mut self, member: usize, device: Option<&Arc<Device>>) {
        if member >= self.by_member.len() {
            self.by_member.resize_with(member + 1, || None);
        }
        let port = &mut self.by_member[member];
        if port.as_ref().map(|port| Arc::as_ptr(&port.device)) != device.map(Arc::as_ptr) {
            self.leaving.extend(port.take().filter(Port::is_busy));
            *port = device.cloned().map(|device| Port {
                member,
                device,
                serves: false,
                channel: None,
                relay: None,
                in_flight: 0,
                waiting: VecDeque::new(),
            });
        }
    }

    pub(crate) fn follow(&mut self, view: &View) {
        for (member, device) in view.devices.iter().enumerate() {
            let visitor = self.visitor.clone().filter(|(slot, _)| *slot == member);
            self.set(member, device.as_ref().or(visitor.as_ref().map(|(_, visitor)| visitor)));
            self.by_member[member].iter_mut().for_each(|port| port.serves = device.is_some());
        }
    }

    pub(crate) fn device(&self, member: usize) -> Option<&Arc<Device>> {
        Some(&self.by_member.get(member)?.as_ref()?.device)
    }

    pub(crate) fn pending(&self) -> usize {
        self.pending
    }

    /// A request to fill in and [`submit`](Self::submit). It fails where it would wait without
    /// limit, since the array may be able to go on without that member.
    pub(crate) fn request(&mut self, op: Op, offset: u64, tag: u64) -> Request {
        let mut request = self.spare.pop().unwrap_or_default();
        request.prepare(op, offset);
        request.set_failfast(true);
        request.set_tag(tag);
        request.data_mut().clear();
        request
    }

    /// `member` has a device.
    pub(crate) fn submit(&mut self, member: usize, request: Request) {
        let port = self.by_member[member].as_mut().expect("only members in service get requests");
        port.waiting.push_back(request);
        self.pending += 1;
    }

    /// Starts what was submitted, and reports what has finished.
    pub(crate) fn poll(&mut self, mut report: impl FnMut(Outcome<'_>)) {
        let are_replicas = self.timer.is_some();
        for port in self.by_member.iter_mut().flatten().chain(&mut self.leaving) {
            if !port.is_busy() {
                continue;
            }
            if are_replicas && !port.device.is_in_touch() {
                self.pending -= port.sever();
                let (member, device) = (port.member, &port.device);
                report(Outcome { member, device, op: Op::Read, tag: 0, result: Err(OUT_OF_TOUCH) });
                continue;
            }
            if port.channel.is_none() {
                port.relay = are_replicas.then(|| Relay::to(&self.waker));
                let waker = port.relay.clone().map_or_else(|| self.waker.clone(), Waker::from);
                match port.device.io().open(&Opening::new(&self.local, &waker, self.depth)) {
                    Ok(channel) => port.channel = Some(channel),
                    Err(error) => {
                        let error = IoError::from(error);
                        port.waiting.iter_mut().for_each(|request| request.set_result(Err(error)));
                        self.done.extend(port.waiting.drain(..));
                    }
                }
            }
            if let Some(channel) = &mut port.channel {
                if self.is_hurried.get() {
                    channel.hurry();
                }
                let room = port.waiting.len().min(self.depth - port.in_flight);
                let is_gone = port.device.is_remote && !port.device.bdev.is_reachable();
                for mut request in port.waiting.drain(..room) {
                    if is_gone && request.is_failfast() {
                        request.set_result(Err(OUT_OF_TOUCH));
                        self.done.push(request);
                    } else {
                        channel.submit(request);
                    }
                }
                channel.poll(&mut self.done);
                port.in_flight = port.in_flight + room - self.done.len();
                if !self.done.is_empty() && !port.waiting.is_empty() {
                    self.waker.wake_by_ref();
                }
            }
            self.pending -= self.done.len();
            let is_suspect = are_replicas && !self.done.is_empty() && port.device.has_reconnected();
            for request in self.done.drain(..) {
                let (op, tag) = (request.op(), request.tag());
                if request.result() == Err(IoError::Fenced) {
                    port.device.is_fenced.store(true, SeqCst);
                }
                let result = if is_suspect { Err(OUT_OF_TOUCH) } else { request.result() };
                report(Outcome { member: port.member, device: &port.device, op, tag, result });
                self.spare.push(request);
            }
        }
        self.leaving.retain(Port::is_busy);
    }

    /// Waits for all that was submitted. Only the waker that this was opened with is woken.
    pub(crate) async fn drain(&mut self, mut report: impl FnMut(Outcome<'_>)) {
        poll_fn(|_| {
            self.poll(&mut report);
            if self.pending == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Waits for all that was submitted, and returns the first error.
    pub(crate) async fn finish(&mut self) -> Result<(), IoError> {
        let mut first = Ok(());
        self.drain(|outcome| first = first.and(outcome.result)).await;
        first
    }

    /// More ports for the same user, which hurry when these do.
    pub(crate) fn sibling(&self) -> Self {
        let opening = Opening::new(&self.local, &self.waker, self.depth);
        Self { is_hurried: self.is_hurried.clone(), ..Self::new(&opening) }
    }

    pub(crate) fn hurry(&self) {
        self.is_hurried.set(true);
    }

    pub(crate) fn is_hurried(&self) -> bool {
        self.is_hurried.get()
    }
}
