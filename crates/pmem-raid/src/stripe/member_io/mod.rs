//! Channels to members, opened when first used, which take any number of requests.

mod abandoned;
mod timeout;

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

use self::abandoned::WakerRelay;
pub(crate) use self::timeout::WaitKind;
use crate::clock::Timer;
use crate::member::Device;
use crate::shared::{DISCONNECTED, View};

struct MemberChannel {
    member: usize,
    device: Arc<Device>,
    /// Whether the device was in service when the channels last followed a view.
    serves: bool,
    channel: Option<Box<dyn Channel>>,
    /// The channel's waker, if the channel may be abandoned.
    relay: Option<Arc<WakerRelay>>,
    in_flight: usize,
    waiting: VecDeque<Request>,
}

impl MemberChannel {
    fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.waiting.is_empty()
    }

    /// Drops all requests, so that none is sent again to whatever a new connection leads to.
    /// Returns how many there were.
    fn disconnect(&mut self) -> usize {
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

pub(crate) struct MemberChannels {
    by_member: Vec<Option<MemberChannel>>,
    /// The channels of devices that have left, until their requests are back.
    leaving: Vec<MemberChannel>,
    spare: Vec<Request>,
    done: Vec<Request>,
    pending: usize,
    depth: usize,
    /// Whether requests are to stop waiting. All siblings share the flag.
    is_draining: Rc<Cell<bool>>,
    /// Set if the members are replicas, whose requests may be abandoned.
    timer: Option<Timer>,
    /// A replica that is out of service and is being precopied to, with its slot.
    pub(crate) precopy_target: Option<(usize, Arc<Device>)>,
    local: Local,
    waker: Waker,
}

impl MemberChannels {
    pub(crate) fn new(opening: &Opening<'_>) -> Self {
        Self {
            by_member: Vec::new(),
            leaving: Vec::new(),
            spare: Vec::new(),
            done: Vec::new(),
            pending: 0,
            depth: opening.depth(),
            is_draining: Rc::default(),
            timer: None,
            precopy_target: None,
            local: opening.local().clone(),
            waker: opening.waker().clone(),
        }
    }

    /// Lets requests be abandoned, if the members `are_replicas`.
    pub(crate) fn for_replicas(self, are_replicas: bool) -> Self {
        Self { timer: are_replicas.then(|| self.new_timer()), ..self }
    }

    /// When the executor's turn began. This does not read the clock.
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
        let entry = &mut self.by_member[member];
        if entry.as_ref().map(|entry| Arc::as_ptr(&entry.device)) != device.map(Arc::as_ptr) {
            self.leaving.extend(entry.take().filter(MemberChannel::is_busy));
            *entry = device.cloned().map(|device| MemberChannel {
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
            let precopy_target = self.precopy_target.clone().filter(|(slot, _)| *slot == member);
            self.set(
                member,
                device
                    .as_ref()
                    .or(precopy_target.as_ref().map(|(_, precopy_target)| precopy_target)),
            );
            self.by_member[member].iter_mut().for_each(|entry| entry.serves = device.is_some());
        }
    }

    pub(crate) fn device(&self, member: usize) -> Option<&Arc<Device>> {
        Some(&self.by_member.get(member)?.as_ref()?.device)
    }

    pub(crate) fn pending(&self) -> usize {
        self.pending
    }

    /// A request to fill in and [`submit`](Self::submit). The request fails where it would wait
    /// without limit, since the array may be able to go on without that member.
    pub(crate) fn request(&mut self, op: Op, offset: u64, tag: u64) -> Request {
        let mut request = self.spare.pop().unwrap_or_default();
        request.prepare(op, offset);
        request.set_failfast(true);
        request.set_tag(tag);
        request.data_mut().clear();
        request
    }

    /// Queues a request for `member`, which must have a device.
    pub(crate) fn submit(&mut self, member: usize, request: Request) {
        let entry = self.by_member[member].as_mut().expect("only members in service get requests");
        entry.waiting.push_back(request);
        self.pending += 1;
    }

    /// Starts what was submitted, and reports what has finished.
    pub(crate) fn poll(&mut self, mut report: impl FnMut(Outcome<'_>)) {
        let are_replicas = self.timer.is_some();
        for entry in self.by_member.iter_mut().flatten().chain(&mut self.leaving) {
            if !entry.is_busy() {
                continue;
            }
            if are_replicas && !entry.device.is_connected() {
                self.pending -= entry.disconnect();
                let (member, device) = (entry.member, &entry.device);
                report(Outcome { member, device, op: Op::Read, tag: 0, result: Err(DISCONNECTED) });
                continue;
            }
            if entry.channel.is_none() {
                entry.relay = are_replicas.then(|| WakerRelay::to(&self.waker));
                let waker = entry.relay.clone().map_or_else(|| self.waker.clone(), Waker::from);
                match entry.device.io().open(&Opening::new(&self.local, &waker, self.depth)) {
                    Ok(channel) => entry.channel = Some(channel),
                    Err(error) => {
                        let error = IoError::from(error);
                        entry.waiting.iter_mut().for_each(|request| request.set_result(Err(error)));
                        self.done.extend(entry.waiting.drain(..));
                    }
                }
            }
            if let Some(channel) = &mut entry.channel {
                if self.is_draining.get() {
                    channel.hurry();
                }
                let room = entry.waiting.len().min(self.depth - entry.in_flight);
                let is_gone = entry.device.is_remote && !entry.device.bdev.is_reachable();
                for mut request in entry.waiting.drain(..room) {
                    if is_gone && request.is_failfast() {
                        request.set_result(Err(DISCONNECTED));
                        self.done.push(request);
                    } else {
                        channel.submit(request);
                    }
                }
                channel.poll(&mut self.done);
                entry.in_flight = entry.in_flight + room - self.done.len();
                if !self.done.is_empty() && !entry.waiting.is_empty() {
                    self.waker.wake_by_ref();
                }
            }
            self.pending -= self.done.len();
            let is_suspect =
                are_replicas && !self.done.is_empty() && entry.device.has_reconnected();
            for request in self.done.drain(..) {
                let (op, tag) = (request.op(), request.tag());
                if request.result() == Err(IoError::Fenced) {
                    entry.device.is_fenced.store(true, SeqCst);
                }
                let result = if is_suspect { Err(DISCONNECTED) } else { request.result() };
                report(Outcome { member: entry.member, device: &entry.device, op, tag, result });
                self.spare.push(request);
            }
        }
        self.leaving.retain(MemberChannel::is_busy);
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

    /// Another set of channels for the same user, which drains when this set does.
    pub(crate) fn sibling(&self) -> Self {
        let opening = Opening::new(&self.local, &self.waker, self.depth);
        Self { is_draining: self.is_draining.clone(), ..Self::new(&opening) }
    }

    pub(crate) fn hurry(&self) {
        self.is_draining.set(true);
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.get()
    }
}
